//! The table and the CSV, column for column those of `ucx_perftest`, so that its users' scripts
//! read them. A sweep, which it lacks, has a row per size that also names lane and protocol.

use super::{MEBIBYTE, note, print};
use crate::input::{Command, Form, Layer, Mode, Operation, Spec};
use crate::measure::{Figures, Traffic};
use indicatif::HumanCount;
use ucs::Result;
use ucs::settings::format_size;

const GROUPS: [usize; 5] = [14, 14, 30, 21, 23];
const COLUMNS: [usize; 9] = [14, 14, 10, 9, 9, 10, 10, 11, 11];
/// The widths of a row's figures, which do not quite follow the rules above them.
const FIGURES: [usize; 8] = [18, 10, 9, 9, 11, 10, 11, 11];
const INNER: usize = 106;

fn rule(widths: &[usize]) -> String {
    let cells: Vec<_> = widths.iter().map(|&width| "-".repeat(width)).collect();
    format!("+{}+", cells.join("+"))
}

/// The box that describes a test.
pub fn banner(spec: &Spec) -> String {
    let lists = spec.lists.map(|list| if list { "iov" } else { "contig" });
    let form = spec.form.map_or("(automatic)", Form::name);
    let (api, layout) = match spec.test.layer {
        Layer::Lane => ("transport layer", form.into()),
        Layer::Protocol => ("protocol layer", lists.join(",")),
    };
    let mut facts = vec![
        ("API:", api.into()),
        ("Test:", spec.test.title.into()),
        ("Data layout:", layout),
        ("Send memory:", "host".into()),
        ("Recv memory:", "host".into()),
        ("Message size:", spec.size.to_string()),
        ("Window size:", spec.window.to_string()),
    ];
    if spec.test.operation == Operation::ActiveMessage {
        facts.push(("AM header size:", spec.header.to_string()));
    }
    let line = |(name, value)| format!("\n|{:INNER$}|", format!(" {name:13} {value}"));
    rule(&[INNER]) + &facts.into_iter().map(line).collect::<String>()
}

/// Prints rows as results come.
pub struct Table<'a> {
    command: &'a Command,
    sweep: bool,
    /// Whether every test measures a latency.
    latency: bool,
    /// The last header printed. It is repeated when a test needs another.
    header: String,
}

impl<'a> Table<'a> {
    pub fn new(command: &'a Command, specs: &[Spec]) -> Self {
        Self {
            command,
            sweep: command.sweep.is_some() || command.is_tour(),
            latency: specs.iter().all(|spec| spec.measures_latency()),
            header: String::new(),
        }
    }

    pub fn begin(&mut self, spec: &Spec) -> Result<()> {
        let alone = !matches!(self.command.mode, Mode::Client(_));
        let plain = !self.command.csv && !self.sweep;
        if plain && alone && spec.draft.names.is_empty() {
            print(banner(spec))?;
        }
        let header = match (self.command.csv, self.sweep) {
            (true, _) => self.csv_header(spec),
            (false, true) => sweep_header(spec),
            (false, false) => self.table_header(spec),
        };
        let is_first = self.header.is_empty();
        if is_first || (!self.command.csv && header != self.header) {
            let gap = if self.sweep && !is_first { "\n" } else { "" };
            print(format_args!("{gap}{header}"))?;
            self.header = header;
        }
        if plain && !spec.draft.names.is_empty() && !self.command.final_only {
            let title = spec.title();
            let rest = rule(&COLUMNS).split_off((title.chars().count() + 1).min(INNER + 1));
            print(format_args!("+{title}{rest}"))?;
        }
        Ok(())
    }

    pub fn interim(&self, spec: &Spec, thread: usize, figures: &Figures) -> Result<()> {
        if self.command.final_only || self.sweep {
            return Ok(());
        }
        print(self.row(spec, &format!("[thread {thread}]"), figures))
    }

    pub fn result(&self, spec: &Spec, figures: &Figures, traffic: &Traffic) -> Result<()> {
        let (lane, size) = (&traffic.lane, spec.size);
        let protocol = traffic.protocol(size);
        if self.sweep && self.command.csv {
            let (title, row) = (quoted(&spec.title()), self.cells(spec, figures).join(","));
            return print(format_args!("{title},{size},{row},{lane},{protocol}"));
        }
        if self.sweep {
            let [count, percentile, _, overall, _, bandwidth, _, rate] = self.cells(spec, figures);
            let size = format_size(size);
            return print(format_args!(
                "{size:>8} {count:>12} {percentile:>12} {overall:>12} {bandwidth:>12} {rate:>13}  {lane:8} {protocol}"
            ));
        }
        let stage = match self.command.final_only {
            true => format!("{}{:10}", spec.draft.names.join("/"), ""),
            false => "Final:".into(),
        };
        print(self.row(spec, &stage, figures))?;
        let mut way = format!("lane {lane}");
        for (name, usage) in &traffic.used {
            way += &format!(
                "; {name}: {} operations, {} fragments, {} queued",
                usage.operations, usage.fragments, usage.queued
            );
        }
        if traffic.used.is_empty() {
            way += &format!("; {protocol}");
        }
        if spec.verify {
            way += "; verified";
        }
        // Scripts take the last line of `-f` for the result, as they do each line of a CSV.
        if self.command.csv || self.command.final_only {
            note(way);
            return Ok(());
        }
        print(format_args!("# {way}"))
    }

    fn csv_header(&self, spec: &Spec) -> String {
        let figures = format!(
            "iterations,{:.1}_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr",
            spec.rank
        );
        if self.sweep {
            return format!("test,size,{figures},lane,protocol");
        }
        let files = self.command.batches.iter().flat_map(|it| it.file_name());
        let names = files.map(|name| quoted(&name.to_string_lossy()) + ",");
        names.chain([figures]).collect()
    }

    fn table_header(&self, spec: &Spec) -> String {
        let time = match self.latency {
            true => " latency (usec)",
            false => "overhead (usec)",
        };
        let final_only = self.command.final_only;
        let first = if final_only { " Test" } else { "Stage" };
        let rank = format!("{:4.1}%ile", spec.rank);
        let (blank, groups, columns) = ("", rule(&GROUPS), rule(&COLUMNS));
        format!(
            "{groups}\n|{blank:14}|{blank:14}|{time:^30}|   bandwidth (MB/s)  |  message rate (msg/s) |\n\
             {columns}\n|{first:^14}| # iterations |{rank:^10}| average | overall |  average |  overall |  average  |  overall  |\n\
             {columns}"
        )
    }

    fn row(&self, spec: &Spec, stage: &str, figures: &Figures) -> String {
        let cells = self.cells(spec, figures);
        if self.command.csv {
            let names = spec.draft.names.iter().map(|name| quoted(name));
            return names.chain(cells).collect::<Vec<_>>().join(",");
        }
        let padded = std::iter::zip(cells, FIGURES).map(|(cell, width)| format!("{cell:>width$}"));
        format!("{stage:10}{}", padded.collect::<Vec<_>>().join(" "))
    }

    fn cells(&self, spec: &Spec, figures: &Figures) -> [String; 8] {
        let time = |seconds: f64| format!("{:.3}", seconds * 1e6);
        let bandwidth = |rate: f64| format!("{:.2}", rate * spec.size as f64 / MEBIBYTE);
        let count = |count: f64| match self.command.separators && !self.command.csv {
            true => HumanCount(count.round_ties_even() as u64).to_string(),
            false => format!("{count:.0}"),
        };
        [
            count(figures.iterations as f64),
            time(figures.percentile),
            time(figures.recent_seconds),
            time(figures.seconds),
            bandwidth(figures.recent_rate),
            bandwidth(figures.rate),
            count(figures.recent_rate),
            count(figures.rate),
        ]
    }
}

fn sweep_header(spec: &Spec) -> String {
    let (name, title) = (spec.title(), spec.test.title);
    let rank = format!("{:.1}%ile us", spec.rank);
    format!(
        "{name}: {title}\n    size   iterations {rank:>12}   overall us         MB/s         msg/s  lane     protocol"
    )
}

fn quoted(field: &str) -> String {
    match field.contains([',', '"', '\n']) {
        true => format!("\"{}\"", field.replace('"', "\"\"")),
        false => field.into(),
    }
}
