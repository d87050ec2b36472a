//! The side that chooses the tests, times them and reports.

use crate::control::{Control, Message, dial};
use crate::cpus;
use crate::input::command::{Command, Mode};
use crate::measure::meter::Figures;
use crate::measure::rounds::Course;
use crate::measure::{Peer, Traffic};
use crate::plan::{Job, Plan};
use crate::report::{Outcome, Report};
use crate::supervise::{Event, Events, watch};
use std::process::Child;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};
use ucs::settings::format_size;
use ucs::{Error, ErrorKind, Result, error};

/// How long each size of a sweep is measured.
const SWEEP_BUDGET: Duration = Duration::from_millis(100);
/// The time within which each of the two default sweeps is planned to end.
const TOUR_SHARE: Duration = Duration::from_secs(6);
/// When the default sweeps are cut short, however they stand.
const TOUR_LIMIT: Duration = Duration::from_secs(14);

/// Runs every test of `command`.
pub fn run(command: &Command) -> Result<()> {
    let launched = Instant::now();
    let Plan { jobs, skipped } = Plan::new(command)?;
    let jobs = Arc::new(jobs);
    let mut report = Report::new(command, &jobs)?;
    let threads = jobs.iter().map(|job| job.spec.threads).max().unwrap_or(1);
    let (mut cpus, mut child) = (command.cpus.clone().unwrap_or_default(), None);
    let socket = match &command.mode {
        Mode::Client(host) => Some(dial::connect(host, command)?),
        Mode::Local => {
            let (ours, theirs) = cpus::split(command.cpus.as_deref(), threads);
            let (socket, server) = dial::spawn(&theirs)?;
            (cpus, child) = (ours, Some(server));
            Some(socket)
        }
        _ => None,
    };
    let (events, inbox) = Events::new();
    let left = events.clone();
    let start = |socket| Control::start(socket, "server", move |how| left.post(Event::Left(how)));
    let control = socket.map(start).transpose()?;
    let bounded = command.is_tour() && command.draft.iterations.is_none();
    let runner = Runner {
        control: control.clone(),
        cpus,
        budget: (command.sweep.is_some() || bounded).then_some(SWEEP_BUDGET),
        tour_start: bounded.then(Instant::now),
    };
    skipped
        .into_iter()
        .for_each(|why| events.post(Event::Skipped(why)));
    let planned = jobs.clone();
    events.spawn(move |events| runner.run_all(&planned, events))?;

    let deadline = bounded.then(|| launched + TOUR_LIMIT);
    let mut outcome = watch(&inbox, deadline, |event| report.show(event));
    if let Some(control) = control {
        control.leave(outcome.as_ref().err());
    }
    if let Ok(false) = outcome {
        let why = error!(
            TimedOut,
            "the remaining sizes, for lack of time; name a test with -t and add --sweep"
        );
        outcome = report.show(Event::Skipped(why)).map(|()| false);
    }
    if let Some(child) = child {
        outcome = reap(child, outcome);
    }
    let finished = report.finish(outcome.as_ref().err());
    outcome.and(finished)
}

/// Ends the server of `--local`. If its death is what failed the run, the error says how it died.
fn reap(mut child: Child, outcome: Result<bool>) -> Result<bool> {
    let lost = |cause: &Error| cause.kind() == ErrorKind::PeerFailed;
    // A process that is already exiting keeps its own status.
    if !matches!(outcome, Ok(true)) {
        let _ = child.kill();
    }
    match (outcome, child.wait()) {
        (Err(cause), Ok(status)) if lost(&cause) => Err(error!(PeerFailed, "{cause} ({status})")),
        (outcome, _) => outcome,
    }
}

struct Runner {
    control: Option<Arc<Control>>,
    cpus: Vec<usize>,
    budget: Option<Duration>,
    /// When the default sweeps began, if these are they.
    tour_start: Option<Instant>,
}

impl Runner {
    fn run_all(&self, jobs: &[Job], events: &Events) -> Result<()> {
        let mut place = 0;
        for sweep in jobs.chunk_by(|a, b| a.series == b.series) {
            let mut previous = Duration::ZERO;
            for (index, job) in sweep.iter().enumerate() {
                let due = self
                    .tour_start
                    .map(|start| start + TOUR_SHARE * (job.series as u32 + 1));
                let started = Instant::now();
                // A size takes at most about twice as long as the one before.
                if index > 0 && due.is_some_and(|due| started + previous * 2 > due) {
                    let (name, size) = (job.title(), format_size(job.spec.size));
                    events.post(Event::Skipped(error!(
                        TimedOut,
                        "{name} from {size} up, for lack of time; -t {name} --sweep runs them all"
                    )));
                    break;
                }
                events.post(Event::Begin(place + index));
                events.post(Event::Result(self.run_one(job, events)?.into()));
                previous = started.elapsed();
            }
            place += sweep.len();
        }
        Ok(())
    }

    fn run_one(&self, job: &Job, events: &Events) -> Result<Outcome> {
        let spec = &job.spec;
        if let Some(control) = &self.control {
            control.send(0, &Message::Test(spec.given.clone()))?;
        }
        let start = &Barrier::new(spec.threads);
        let threads = events.each_thread(spec.threads, &self.cpus, |thread| {
            let course = Course {
                spec,
                budget: self.budget,
                start,
                report: &|figures, total| events.post(Event::Interim(thread, figures, total)),
            };
            let channel = self.control.as_ref().map(|control| control.channel(thread));
            course.lead(
                channel.as_ref().map_or(Peer::Itself, Peer::Server),
                events.alarm(),
            )
        })?;
        let (figures, traffic): (Vec<_>, Vec<_>) = threads.into_iter().unzip();
        Ok(Outcome {
            job: job.clone(),
            figures: Figures::combine(&figures),
            traffic: traffic
                .into_iter()
                .reduce(Traffic::merge)
                .unwrap_or_default(),
        })
    }
}
