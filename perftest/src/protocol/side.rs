//! What every `ucp` test has: a worker, an endpoint to the peer, and the counters of both.

use crate::input::{Operation, Spec};
use crate::measure::{Carrier, Meter, Peer, Spin, Traffic};
use std::time::{Duration, Instant};
use ucp::{Address, Endpoint, Memory, Mode, Result, Scope, Worker};

/// The control connection cannot wake a sleeping worker, so between rounds it only naps.
const NAP: Duration = Duration::from_millis(2);

pub struct Side<M: Mode> {
    pub endpoint: Endpoint<M>,
    pub worker: Worker<M>,
    pub window: usize,
    /// `-E sleep`.
    pub sleeps: bool,
    /// Whether this is the target under `-o`.
    absent: bool,
    pub operation: Operation,
    /// The header of every active message.
    pub header: Vec<u8>,
}

impl<M: Mode> Side<M> {
    pub fn connect(worker: Worker<M>, spec: &Spec, peer: Peer<'_>) -> Result<Self> {
        let theirs = peer.exchange(worker.address().as_bytes().into())?;
        Ok(Self {
            endpoint: worker.connect(&Address::from_bytes(&theirs)?)?,
            worker,
            window: spec.window,
            sleeps: spec.sleep,
            absent: spec.absent_target && matches!(peer, Peer::Client(_)),
            operation: spec.test.operation,
            header: (0..spec.header).map(|at| (at % 251) as u8 + 1).collect(),
        })
    }

    /// Makes progress until `done` holds. Under `-E sleep` it sleeps at once, without spinning first.
    #[inline(always)]
    pub fn wait(&self, mut done: impl FnMut() -> bool) -> Result<()> {
        if !self.sleeps {
            return self.worker.progress_until(None, done);
        }
        while !done() {
            if self.worker.progress() == 0 {
                self.worker.wait(None);
            }
        }
        Ok(())
    }

    /// Begins an operation for each iteration, and waits for them after each window.
    #[inline(always)]
    pub fn burst(
        &self,
        scope: &Scope<'_, '_, M>,
        meter: &mut Meter<'_>,
        mut begin: impl FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        let (window, mut room) = (self.window, self.window);
        meter.run(
            #[inline(always)]
            move |number| {
                begin(number)?;
                room -= 1;
                if room == 0 {
                    room = window;
                    scope.wait()?;
                }
                Ok(())
            },
        )
    }
}

impl<M: Mode> Carrier for Side<M> {
    #[inline]
    fn progress(&mut self) -> Result<bool> {
        Ok(self.worker.progress() > 0)
    }

    fn idle(&mut self, spin: &mut Spin) -> Result<()> {
        match !self.absent && self.progress()? {
            // It keeps its CPU, as a program that computes does.
            _ if self.absent => std::hint::spin_loop(),
            false if self.sleeps => self.worker.wait(Some(Instant::now() + NAP)),
            busy => spin.turn(busy),
        }
        Ok(())
    }

    fn traffic(&self) -> Traffic {
        let counted = match self.operation {
            Operation::Put => ucp::Operation::Put,
            Operation::Get => ucp::Operation::Get,
            Operation::Tag | Operation::TagSync => ucp::Operation::Tag,
            Operation::ActiveMessage => ucp::Operation::ActiveMessage,
            Operation::Stream => ucp::Operation::Stream,
            _ => ucp::Operation::Atomic,
        };
        let lane = self.endpoint.lane().unwrap_or_default();
        let counters = self.worker.counters();
        let counts = counters.iter().filter(|count| count.0 == counted);
        let used = counts.map(|(_, protocol, count)| (protocol.to_string(), count));
        let plans = self.worker.lanes().iter().filter(|it| it.name() == lane);
        let ranges = plans.flat_map(|plan| plan.ranges(counted, Memory::Library));
        let starts = ranges.map(|(sizes, protocol)| (protocol.to_string(), *sizes.start()));
        Traffic {
            lane: lane.into(),
            used: used.collect(),
            ranges: starts.collect(),
        }
    }
}
