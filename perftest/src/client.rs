//! The side that chooses the tests, times them and reports.

use crate::control::{self, Control, Message, dial};
use crate::cpus;
use crate::input::{Command, Mode, Spec};
use crate::measure::{Figures, Leader, Peer, Traffic};
use crate::plan::plan;
use crate::report::{Outcome, Report, note};
use crate::supervise::{Event, Events, watch};
use std::collections::BTreeSet;
use std::sync::Barrier;
use std::time::{Duration, Instant};
use ucs::settings::format_size;
use ucs::{ErrorKind, Result, error};

/// How long each size of a sweep is measured.
const SWEEP_BUDGET: Duration = Duration::from_millis(100);
/// The time within which each of the two default sweeps is planned to end.
const TOUR_SHARE: Duration = Duration::from_secs(6);
/// When the default sweeps are cut short, however they stand.
const TOUR_LIMIT: Duration = Duration::from_secs(14);

/// Runs every test of `command`.
pub fn run(command: &Command) -> Result<()> {
    let launched = Instant::now();
    let (specs, skipped) = plan(command)?;
    let mut report = Report::new(command, &specs)?;
    let readings: BTreeSet<_> = specs.iter().filter_map(Spec::reading_of_size).collect();
    readings.iter().filter(|_| !command.quiet).for_each(note);
    let threads = specs.iter().map(|spec| spec.threads).max().unwrap_or(1);
    let (mut cpus, mut child) = (command.cpus.clone().unwrap_or_default(), None);
    let (events, inbox) = Events::new();
    let start = |socket| control::start(socket, "server", events.clone());
    let control = match &command.mode {
        Mode::Client(host) => Some(start(dial::connect(host, command)?)?),
        Mode::Local => {
            let (ours, theirs) = cpus::split(command.cpus.as_deref(), threads);
            let (socket, server) = dial::spawn(&theirs)?;
            (cpus, child) = (ours, Some(server));
            Some(start(socket)?)
        }
        _ => None,
    };
    let bounded = command.is_tour() && !command.draft.sets('n');
    let runner = Runner {
        control: control.clone(),
        cpus,
        budget: (command.sweep.is_some() || bounded).then_some(SWEEP_BUDGET),
        tour_start: bounded.then(Instant::now),
    };
    for why in skipped {
        events.post(Event::Skipped(why));
    }
    let planned = specs.clone();
    events.spawn(move |events| runner.run_all(&planned, events))?;

    let deadline = bounded.then(|| launched + TOUR_LIMIT);
    let mut outcome = watch(&inbox, deadline, |event| report.show(event));
    if let Some(control) = control {
        control[0].leave(outcome.as_ref().err());
    }
    if let Ok(false) = outcome {
        let why = error!(
            TimedOut,
            "the remaining sizes, for lack of time; name a test with -t and add --sweep"
        );
        outcome = report.show(Event::Skipped(why)).map(|()| false);
    }
    if let Some(mut child) = child {
        // A process that is already exiting keeps its own status.
        if !matches!(outcome, Ok(true)) {
            let _ = child.kill();
        }
        // If the server's death is what failed the run, the error says how it died.
        if let (Err(cause), Ok(status)) = (&outcome, child.wait())
            && cause.kind() == ErrorKind::PeerFailed
        {
            outcome = Err(error!(PeerFailed, "{cause} ({status})"));
        }
    }
    let finished = report.finish(outcome.as_ref().err());
    outcome.and(finished)
}

struct Runner {
    control: Option<Control>,
    cpus: Vec<usize>,
    budget: Option<Duration>,
    /// When the default sweeps began, if these are they.
    tour_start: Option<Instant>,
}

impl Runner {
    fn run_all(&self, specs: &[Spec], events: &Events) -> Result<()> {
        let mut place = 0;
        for sweep in specs.chunk_by(|a, b| a.series == b.series) {
            let share = TOUR_SHARE * (sweep[0].series as u32 + 1);
            let (due, mut previous) = (self.tour_start.map(|start| start + share), Duration::ZERO);
            for (index, spec) in sweep.iter().enumerate() {
                let started = Instant::now();
                // A size takes at most about twice as long as the one before.
                if index > 0 && due.is_some_and(|due| started + previous * 2 > due) {
                    let (name, size) = (spec.title(), format_size(spec.size));
                    events.post(Event::Skipped(error!(
                        TimedOut,
                        "{name} from {size} up, for lack of time; -t {name} --sweep runs them all"
                    )));
                    break;
                }
                events.post(Event::Begin(place + index));
                events.post(Event::Result(self.run_one(spec, events)?.into()));
                previous = started.elapsed();
            }
            place += sweep.len();
        }
        Ok(())
    }

    fn run_one(&self, spec: &Spec, events: &Events) -> Result<Outcome> {
        let control = self.control.as_ref();
        if let Some(control) = control {
            control[0].send(&Message::Test(spec.draft.given.clone()))?;
        }
        let start = &Barrier::new(spec.threads);
        let threads = events.each_thread(spec.threads, &self.cpus, |thread| {
            let peer = control.map_or(Peer::Itself, |control| Peer::Server(&control[thread]));
            let report = |figures, total| events.post(Event::Interim(thread, figures, total));
            Leader::open(spec, peer, events.alarm())?.lead(self.budget, start, report)
        })?;
        let (figures, traffic): (Vec<_>, Vec<_>) = threads.into_iter().unzip();
        let traffic = traffic.into_iter().reduce(Traffic::merge);
        Ok(Outcome {
            spec: spec.clone(),
            figures: Figures::combine(&figures),
            traffic: traffic.unwrap_or_default(),
        })
    }
}
