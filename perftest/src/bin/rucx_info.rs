//! `rucx_info`: the version, the lanes and their devices, the sizes that each protocol takes, and
//! the settings, all as a program with this environment would find them.

use lexopt::Arg::{Long, Short};
use lexopt::ValueExt;
use std::{fmt::Display, io::Write, iter::zip, process::ExitCode};
use ucp::{Context, LanePlan, Operation, Settings, Worker, raw};
use ucs::settings::format_size;
use uct::{Caps, Features, Limits, Probe};

const HELP: &str = "\
Shows what rucx finds on this machine. With no option it shows all four parts.

  -v, --version  the release, and the version of UCX's API that it implements
  -d             the tuning, the helper thread, single-copy reads, lanes and devices, and why one is unavailable
  -p             the size from which each protocol is chosen
  -c             settings, with their values and meanings
  -t LANE        only this lane, in -d and -p
  -F WORD        only the settings whose name contains it, in -c
  -h, --help";

type Failure = Box<dyn std::error::Error>;

#[derive(Default)]
struct Options {
    /// The letters of the parts that were asked for.
    parts: String,
    lane: Option<String>,
    word: String,
}

fn main() -> ExitCode {
    let text = options().map_err(|cause| (2, format!("{cause}; rucx_info -h lists the options")));
    let text = text.and_then(|options| describe(&options).map_err(|cause| (1, cause.to_string())));
    let written = text.and_then(|text| match writeln!(std::io::stdout(), "{text}") {
        Err(cause) if cause.kind() != std::io::ErrorKind::BrokenPipe => Err((1, cause.to_string())),
        _ => Ok(()),
    });
    let Err((code, cause)) = written else {
        return ExitCode::SUCCESS;
    };
    let _ = writeln!(std::io::stderr(), "rucx_info: {cause}");
    ExitCode::from(code)
}

fn options() -> Result<Options, lexopt::Error> {
    let (mut options, mut parser) = (Options::default(), lexopt::Parser::from_env());
    while let Some(word) = parser.next()? {
        match word {
            Short(part @ ('v' | 'd' | 'p' | 'c' | 'h')) => options.parts.push(part),
            Long("version") => options.parts.push('v'),
            Long("help") => options.parts.push('h'),
            // `ucx_info` needs these to show every setting with its meaning.
            Short('f' | 'a') => {}
            Short('t') => options.lane = Some(parser.value()?.string()?),
            Short('F') => options.word = parser.value()?.string()?.to_lowercase(),
            other => return Err(other.unexpected()),
        }
    }
    if options.parts.is_empty() {
        options.parts = match (&options.lane, options.word.is_empty()) {
            (None, true) => "vdpc".into(),
            (None, false) => "c".into(),
            (Some(_), true) => "dp".into(),
            (Some(_), false) => "dpc".into(),
        };
    }
    Ok(options)
}

fn describe(options: &Options) -> Result<String, Failure> {
    let wants = |part| options.parts.contains(part);
    if wants('h') {
        return Ok(HELP.into());
    }
    let mut blocks = Vec::new();
    if wants('v') {
        blocks.push(format!("rucx {}, with UCX API 1.22", ucp::VERSION));
    }
    if options.parts == "v" {
        return Ok(blocks.concat());
    }
    let settings = Settings::from_env()?;
    ucs::log::start(&settings);
    settings.warn_of_mistakes();
    if wants('d') || wants('p') {
        // With no lane left there is no worker, and each lane's own reason matters most.
        let context = Context::new();
        if wants('d') && options.lane.is_none() {
            let state = |check: fn(&Context) -> ucp::Result<String>| {
                let checked = context.clone().and_then(|context| check(&context));
                checked.unwrap_or_else(|why| format!("unavailable: {why}"))
            };
            let helper = state(|it| raw::check_helper(it).map(|()| "on".into()));
            let single_copy = state(|it| raw::check_single_copy(it).map(|()| "on".into()));
            let cache = state(|it| Ok(format!("on, with {}", it.registration_cache()?.events)));
            let tuning = settings.tuning();
            blocks.push(format!(
                "tuning {tuning}\nhelper thread: {helper}\nsingle-copy reads: {single_copy}\nregistration cache: {cache}"
            ));
        }
        let worker = context.and_then(|context| context.worker());
        for probe in chosen_lanes(&settings, options.lane.as_deref())? {
            let mut block = format!("lane {}", probe.name);
            match plan(&probe, &worker) {
                Ok(plan) => {
                    block.extend(wants('d').then(|| devices(&probe, plan.caps())));
                    block.extend(wants('p').then(|| protocols(plan)));
                }
                Err(why) => block += &format!(": unavailable: {why}"),
            }
            blocks.push(block);
        }
    }
    if wants('c') {
        let mut entries = settings.entries();
        entries.retain(|entry| entry.name.contains(&options.word.to_uppercase()));
        if entries.is_empty() {
            return Err(format!("-F: no setting's name contains {:?}", options.word).into());
        }
        for entry in entries {
            let meaning = comment(&entry.meaning);
            blocks.push(format!("{meaning}\n{}={}", entry.name, entry.value));
        }
    }
    Ok(blocks.join("\n\n"))
}

/// Every lane, or those that `name` stands for in `UCX_TLS`.
fn chosen_lanes(settings: &Settings, name: Option<&str>) -> Result<Vec<Probe>, Failure> {
    let mut probes = uct::probe(settings);
    if let Some(name) = name {
        let mut only = settings.clone();
        only.set("TLS", name)?;
        let all: Vec<_> = probes.iter().map(|probe| probe.name).collect();
        let named = uct::probe(&only);
        probes.retain(|probe| named.iter().any(|it| it.wanted && it.name == probe.name));
        if probes.is_empty() {
            return Err(format!("-t {name}: the lanes are {}", all.join(", ")).into());
        }
    }
    Ok(probes)
}

fn plan<'a>(probe: &Probe, worker: &'a ucp::Result<Worker>) -> Result<&'a LanePlan, String> {
    probe.driver.as_ref().map_err(ToString::to_string)?;
    let worker = worker.as_ref().map_err(ToString::to_string)?;
    let missing = worker.missing_lanes().iter().find(|it| it.0 == probe.name);
    let why = missing.map_or("a worker does not open it".into(), |it| it.1.to_string());
    let plan = worker.lanes().iter().find(|plan| plan.name() == probe.name);
    plan.ok_or(why)
}

/// One line of a lane's block, with the break before it.
fn row(name: impl Display, text: impl Display) -> String {
    let row = format!("\n  {:29} {text}", name.to_string());
    row.trim_end().into()
}

/// A row for each device, and then the lane's limits.
fn devices(probe: &Probe, caps: &Caps) -> String {
    let mut rows = String::new();
    for device in probe.driver.iter().flat_map(|driver| driver.devices()) {
        let facts = device.facts.iter();
        let facts: Vec<_> = facts.map(|(name, fact)| format!("{name} {fact}")).collect();
        rows += &row(format!("device {}", device.name), facts.join("; "));
    }
    let listed = |items: Vec<String>| match caps.features.contains(Features::SHARED_MEMORY) {
        _ if !items.is_empty() => items.join(", "),
        true => "none; library memory is mapped".into(),
        false => "none; carried by messages".into(),
    };
    let forms = |limits: Limits| {
        let limits = [limits.short, limits.bcopy, limits.zcopy];
        let present = zip(["short", "bcopy", "zcopy"], limits).filter(|form| form.1 > 0);
        let offer = |(form, limit)| format!("{form} up to {}", format_size(limit));
        listed(present.map(offer).collect())
    };
    let (mut atomics, masked_widths) = (Vec::new(), caps.masked_widths);
    if caps.features.contains(Features::ATOMICS) {
        atomics.push("64-bit add and compare-and-swap".into());
    }
    let masked = [8, 16, 32].iter().filter(|&it| masked_widths & it != 0);
    atomics.extend(masked.map(|width| format!("masked on {width} bytes")));
    rows += &row("typical latency", format!("{} ns", caps.latency_ns));
    rows += &row("largest frame", forms(caps.send));
    rows += &row("largest put by the device", forms(caps.put));
    rows += &row("largest get by the device", forms(caps.get));
    rows + &row("atomics by the device", listed(atomics))
}

/// A row for each operation, or two where the kind of the peer's memory matters.
fn protocols(plan: &LanePlan) -> String {
    let mut rows = String::new();
    for &operation in Operation::ALL {
        for (whose, protocols) in plan.describe(operation) {
            rows += &row(format!("{operation}{whose}"), protocols);
        }
    }
    rows
}

/// `text` as comment lines.
fn comment(text: &str) -> String {
    const WIDTH: usize = 96;
    let mut lines = vec![String::from("#")];
    for word in text.split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < WIDTH => *line += &format!(" {word}"),
            _ => lines.push(format!("# {word}")),
        }
    }
    lines.join("\n")
}
