//! Keeps the main thread free while others measure, so that it can print, and end the process
//! with the true cause whatever those threads are waiting for.

use crate::measure::{Alarm, Figures};
use crate::report::Outcome;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender};
use std::thread::{Builder, ScopedJoinHandle};
use std::time::{Duration, Instant};
use ucs::ErrorKind::{PeerFailed, StaleKey, Unreachable};
use ucs::{Error, Result, error, event::failed};

/// How long a side that lost its peer waits to hear the peer's own account.
const LAST_WORDS: Duration = Duration::from_secs(2);
const START: &str = "start a thread";

/// What the main thread hears.
pub enum Event {
    /// The test at this place in the plan starts.
    Begin(usize),
    /// A thread's figures so far, and the iterations that it will reach.
    Interim(usize, Figures, u64),
    Result(Box<Outcome>),
    Skipped(Error),
    /// This side's work has ended.
    Ended(Result<()>),
    /// The other side has left.
    Left(Result<()>),
}

/// Where threads post events. Once nobody listens the process is ending, so nothing can fail.
#[derive(Clone)]
pub struct Events(Sender<Event>);

impl Events {
    pub fn new() -> (Self, Receiver<Event>) {
        let (sender, receiver) = std::sync::mpsc::channel();
        (Self(sender), receiver)
    }

    pub fn post(&self, event: Event) {
        let _ = self.0.send(event);
    }

    /// A way to post a failure.
    pub fn alarm(&self) -> Alarm {
        let events = self.clone();
        Box::new(move |cause| events.post(Event::Ended(Err(cause))))
    }

    /// Runs `work` on a new thread, and posts how it ended.
    pub fn spawn(&self, work: impl FnOnce(&Self) -> Result<()> + Send + 'static) -> Result<()> {
        let events = self.clone();
        let run = move || events.post(Event::Ended(guarded(|| work(&events))));
        Builder::new().spawn(run).map(drop).map_err(failed(START))
    }

    /// Runs `work` on `count` threads, each pinned to its turn of `cpus`. A failure is posted at
    /// once, since the other threads may wait for the failed one for ever.
    pub fn each_thread<T: Send>(
        &self,
        count: usize,
        cpus: &[usize],
        work: impl Fn(usize) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let post_failure = |cause: &Error| self.post(Event::Ended(Err(cause.clone())));
        let run = &|index| {
            let pinned = || crate::cpus::pin(cpus, index).and_then(|()| work(index));
            guarded(pinned).inspect_err(post_failure)
        };
        std::thread::scope(|scope| {
            let start = |index| Builder::new().spawn_scoped(scope, move || run(index));
            let threads: Result<Vec<_>, _> = (0..count).map(start).collect();
            let threads = threads.map_err(failed(START)).inspect_err(post_failure)?;
            let join = |thread: ScopedJoinHandle<'_, _>| thread.join().expect("it is guarded");
            threads.into_iter().map(join).collect()
        })
    }
}

fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(error!(Io, "a thread panicked")))
}

/// Hands events to `handle` until one side has ended, or `deadline` has passed. Says whether it
/// was in time.
pub fn watch(
    events: &Receiver<Event>,
    deadline: Option<Instant>,
    mut handle: impl FnMut(Event) -> Result<()>,
) -> Result<bool> {
    let next = |until: Option<Instant>| {
        let left = until.map(|until| until.saturating_duration_since(Instant::now()));
        events.recv_timeout(left.unwrap_or(Duration::MAX)).ok()
    };
    while let Some(event) = next(deadline) {
        match event {
            Event::Ended(Err(why)) if matches!(why.kind(), PeerFailed | Unreachable | StaleKey) => {
                let until = Some(Instant::now() + LAST_WORDS);
                while let Some(event) = next(until) {
                    if let Event::Left(how) = event {
                        return how.map(|()| true);
                    }
                }
                return Err(why);
            }
            Event::Ended(how) | Event::Left(how) => return how.map(|()| true),
            other => handle(other)?,
        }
    }
    Ok(false)
}
