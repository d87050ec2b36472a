//! Waiting on a condition with a deadline, without keeping a core from the process waited for.

use std::panic::Location;
use std::time::{Duration, Instant};

/// How long a wait lasts before it fails. It allows for an emulated or overloaded machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Paces one polling loop, and fails the test when it has got nowhere for too long.
#[derive(Debug)]
pub struct Patience<'a> {
    what: &'a str,
    place: &'static Location<'static>,
    limit: Duration,
    since: Option<Instant>,
    turns: u32,
}

impl<'a> Patience<'a> {
    /// Waits up to [`PATIENCE`] for `what`.
    #[track_caller]
    pub fn new(what: &'a str) -> Self {
        Self::lasting(PATIENCE, what)
    }

    /// Waits up to `limit` for `what`.
    #[track_caller]
    pub fn lasting(limit: Duration, what: &'a str) -> Self {
        Self {
            what,
            place: Location::caller(),
            limit,
            since: None,
            turns: 0,
        }
    }

    /// Ends a turn in which `events` things happened. Any event starts the wait afresh.
    pub fn turn(&mut self, events: usize) {
        if events > 0 {
            (self.since, self.turns) = (None, 0);
            return;
        }
        self.turns += 1;
        if self.turns < 32 {
            return;
        }
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        assert!(
            waited < self.limit,
            "{}: waited {waited:.1?} in vain for {}",
            self.place,
            self.what
        );
        // On a busy machine `sched_yield` gives away a whole time slice; a short sleep does not.
        std::thread::sleep((waited / 16).clamp(Duration::from_micros(1), Duration::from_millis(1)));
    }
}

/// Calls `poll` until it gives a value. Fails the test after [`PATIENCE`].
#[track_caller]
pub fn wait_for<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let mut patience = Patience::new(what);
    loop {
        if let Some(value) = poll() {
            return value;
        }
        patience.turn(0);
    }
}

/// Calls `holds` until it is true. Fails the test after [`PATIENCE`].
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}
