//! Runs a closure as several real processes, by starting the test binary again for the current test.
//!
//! The test's own process only referees. It fails the test as soon as one rank fails or the
//! deadline passes, and no rank outlives it.

mod channel;
mod process;
mod rank;
mod referee;

pub use rank::Rank;

use process::Process;
use referee::Referee;
use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// Tells a process which call of [`Ranks::run`] it serves, and as which rank.
const ROLE: &str = "RUCX_TEST_ROLE";

thread_local! {
    static RUNS: Cell<usize> = const { Cell::new(0) };
}

static IN_CLOSURE: AtomicBool = AtomicBool::new(false);

/// Whether this is a rank's process on its way through the test to the closure that it will run.
pub(crate) fn is_replaying() -> bool {
    std::env::var_os(ROLE).is_some() && !IN_CLOSURE.load(Ordering::Relaxed)
}

#[derive(Clone, Debug, Default)]
struct Launch {
    wrapper: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
}

/// A set of processes to run. Use it on the thread of a `#[test]` function.
///
/// ```no_run
/// rucx_tests::Ranks::new(2).run(|rank| {
///     rank.send(1 - rank.id(), b"hello");
///     assert_eq!(rank.recv(1 - rank.id()), b"hello");
/// });
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Ranks {
    launches: Vec<Launch>,
    deadline: Duration,
    threads: bool,
}

impl Ranks {
    /// `count` processes, with two minutes to finish.
    pub fn new(count: usize) -> Self {
        Self {
            launches: vec![Launch::default(); count],
            deadline: 2 * crate::PATIENCE,
            threads: false,
        }
    }

    /// Makes the ranks threads of one new process, which is started as rank 0's would be.
    pub fn in_one_process(mut self) -> Self {
        self.threads = true;
        self
    }

    /// How long they may take in all.
    pub fn deadline(mut self, limit: Duration) -> Self {
        self.deadline = limit;
        self
    }

    /// Sets a variable for one rank.
    pub fn env(mut self, rank: usize, name: &str, value: impl AsRef<OsStr>) -> Self {
        let variable = (name.into(), value.as_ref().into());
        self.launches[rank].variables.push(variable);
        self
    }

    /// Sets a variable for every rank.
    pub fn env_all(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        (0..self.launches.len()).fold(self, |ranks, rank| ranks.env(rank, name, &value))
    }

    /// Starts one rank through a command such as `["prlimit", "--nofile=32"]`. A later wrapper
    /// runs inside an earlier one.
    pub fn wrap(mut self, rank: usize, words: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        let words = words.into_iter().map(|word| word.as_ref().into());
        self.launches[rank].wrapper.extend(words);
        self
    }

    /// Runs `body` once as each rank, and panics unless each returns from it or is killed on request.
    ///
    /// Each process runs the test from its start up to this call, skipping earlier calls, so that
    /// part must come out the same every time and have no effect outside the process.
    #[track_caller]
    pub fn run(self, body: impl Fn(&Rank) + Sync) {
        let run = RUNS.replace(RUNS.get() + 1);
        match std::env::var(ROLE) {
            Err(_) => self.referee(run),
            Ok(role) => {
                assert!(is_replaying(), "a rank cannot run ranks");
                if let Some(rank) = role.strip_prefix(&format!("{run} ")) {
                    self.play(rank.parse().expect("a rank's number"), body);
                }
            }
        }
    }

    #[track_caller]
    fn referee(&self, run: usize) {
        let count = if self.threads { 1 } else { self.launches.len() };
        let mut referee = Referee::default();
        for (rank, launch) in self.launches[..count].iter().enumerate() {
            let mut command = launch.command();
            command.env(ROLE, format!("{run} {rank}"));
            let process = Process::start(command, referee.admit());
            referee.processes.push(process);
        }
        let verdict = referee.watch(self.deadline);
        for (rank, process) in referee.processes.iter().enumerate() {
            for line in process.output().lines() {
                eprintln!("[{rank}] {line}");
            }
        }
        if let Err(why) = verdict {
            panic!("{why}");
        }
    }

    fn play(&self, id: usize, body: impl Fn(&Rank) + Sync) -> ! {
        // Again, because a wrapper may have forked or changed user.
        process::die_with_parent();
        IN_CLOSURE.store(true, Ordering::Relaxed);
        let size = self.launches.len();
        let socket = std::io::stdin().as_fd().try_clone_to_owned();
        let rank = Rank::new(id, size, socket.expect("the referee's socket").into());
        let perform = |rank: Rank| match catch_unwind(AssertUnwindSafe(|| body(&rank))) {
            Ok(()) => rank.finish(),
            Err(_) => std::process::exit(101),
        };
        if self.threads {
            let mut referee = Referee::default();
            std::thread::scope(|scope| {
                for id in 0..size {
                    let rank = Rank::new(id, size, referee.admit());
                    let thread = std::thread::Builder::new().name(format!("rank {id}"));
                    thread
                        .spawn_scoped(scope, || perform(rank))
                        .expect("a thread");
                }
                if let Err(why) = referee.watch(self.deadline) {
                    eprintln!("{why}");
                    std::process::exit(101);
                }
            });
            rank.finish();
        } else {
            perform(rank);
        }
        std::process::exit(0)
    }
}

impl Launch {
    fn command(&self) -> Command {
        let thread = std::thread::current();
        let test = thread.name().expect("the thread of a test");
        let binary = std::env::current_exe().expect("the test binary").into();
        let words: Vec<_> = self.wrapper.iter().chain([&binary]).collect();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]);
        command.args([test, "--exact", "--include-ignored", "--nocapture", "-q"]);
        command.envs(self.variables.iter().cloned());
        command.envs(crate::network::variable());
        command
    }
}
