//! Carries the ranks' messages, releases their barriers, sends their signals and judges their ends.

use super::channel::{self, Channel, Kind, Message};
use super::process::Process;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Running,
    AtBarrier,
    /// Its closure has returned, but its process may still fail on the way out.
    Finished,
    Gone,
}

/// Watches over one run.
#[derive(Debug, Default)]
pub(super) struct Referee {
    channels: Vec<Channel>,
    states: Vec<State>,
    /// One for each rank, or none if the ranks are threads.
    pub processes: Vec<Process>,
}

impl Referee {
    /// Adds a rank, and returns its end of the socket.
    pub fn admit(&mut self) -> UnixStream {
        let (ours, theirs) = UnixStream::pair().expect("free descriptors");
        self.channels.push(Channel::new(ours));
        self.states.push(State::Running);
        theirs
    }

    /// Returns when every rank has ended well, one has not, or `limit` has passed.
    pub fn watch(&mut self, limit: Duration) -> Result<(), String> {
        let start = Instant::now();
        loop {
            let mut nap = Duration::from_millis(200);
            for rank in 0..self.states.len() {
                // Asked first, so that all that it wrote before its end is read below.
                let outcome = self.outcome(rank);
                while let Some(message) = self.channels[rank].receive() {
                    self.obey(rank, message)?;
                }
                match (self.states[rank], outcome) {
                    (State::Gone, _) => {}
                    (_, Some(Err(how))) => return Err(format!("rank {rank} {how}")),
                    (State::Finished, Some(Ok(()))) => self.states[rank] = State::Gone,
                    (_, Some(Ok(()))) => return Err(format!("rank {rank} did not finish")),
                    _ if self.channels[rank].is_open() => {}
                    _ => nap = Duration::from_millis(1),
                }
            }
            if self.states.iter().all(|&state| state == State::Gone) {
                return Ok(());
            }
            if start.elapsed() > limit {
                let states = &self.states;
                return Err(format!("after {limit:?} the ranks were {states:?}"));
            }
            self.release_barrier();
            self.channels.iter_mut().for_each(|to| _ = to.flush());
            channel::wait(&self.channels, nap);
        }
    }

    fn outcome(&self, rank: usize) -> Option<Result<(), String>> {
        match self.processes.get(rank) {
            Some(process) => process.outcome(),
            None => (!self.channels[rank].is_open()).then_some(Ok(())),
        }
    }

    fn obey(&mut self, from: usize, message: Message) -> Result<(), String> {
        let Message { kind, rank, bytes } = message;
        match kind {
            Kind::Bytes => self.channels[rank].queue(kind, from, &bytes),
            _ if self.states[from] == State::Gone => {}
            Kind::Barrier => self.states[from] = State::AtBarrier,
            Kind::Finished => self.states[from] = State::Finished,
            Kind::Signal => {
                let process = self.processes.get(rank).ok_or("a thread takes no signal")?;
                let signal = bytes[0].into();
                // A rank that had already failed must not pass for one that was killed.
                if signal == libc::SIGKILL && process.outcome().is_none() {
                    self.states[rank] = State::Gone;
                }
                process.signal(signal);
                self.channels[from].queue(Kind::Proceed, rank, &[]);
            }
            Kind::Proceed => unreachable!("only the referee sends it"),
        }
        Ok(())
    }

    fn release_barrier(&mut self) {
        if self.states.contains(&State::Running) {
            return;
        }
        for (state, channel) in self.states.iter_mut().zip(&mut self.channels) {
            if *state == State::AtBarrier {
                *state = State::Running;
                channel.queue(Kind::Proceed, 0, &[]);
            }
        }
    }
}
