//! What every `ucp` test has: a worker, an endpoint to the peer, and the counters of both.

use super::active::Handler;
use crate::input::catalog::Operation;
use crate::input::spec::Spec;
use crate::measure::meter::Meter;
use crate::measure::{Alarm, Carrier, Peer, Spin, Traffic, Usage};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};
use ucp::{Address, Context, Endpoint, Local, Memory, Mode, Result, Scope, Shared, Worker};

/// The control connection cannot wake a sleeping worker, so between rounds it only naps.
const NAP: Duration = Duration::from_millis(2);

/// The calls that `ucp` types by a worker's mode, which `-M` chooses at run time.
pub trait Threading: Mode + Sized {
    fn worker(context: &Context) -> Result<Worker<Self>>;
    fn on_failure(endpoint: &Endpoint<Self>, alarm: Alarm) -> Result<()>;
    fn on_message(worker: &Worker<Self>, id: u16, handler: Arc<Handler<Self>>) -> Result<()>;
}

macro_rules! threading {
    ($mode:ty, $constructor:ident) => {
        impl Threading for $mode {
            fn worker(context: &Context) -> Result<Worker<Self>> {
                context.$constructor()
            }

            fn on_failure(endpoint: &Endpoint<Self>, alarm: Alarm) -> Result<()> {
                endpoint.on_failure(alarm)
            }

            fn on_message(
                worker: &Worker<Self>,
                id: u16,
                handler: Arc<Handler<Self>>,
            ) -> Result<()> {
                worker.on_message_or_rendezvous(id, move |message| handler.take(message))
            }
        }
    };
}
threading!(Local, worker);
threading!(Shared, shared_worker);

pub struct Side<M: Threading> {
    pub endpoint: Endpoint<M>,
    pub worker: Worker<M>,
    pub window: usize,
    /// `-E sleep`.
    pub sleeps: bool,
    counted: ucp::Operation,
}

impl<M: Threading> Side<M> {
    pub fn connect(spec: &Spec, peer: Peer<'_>, alarm: Alarm) -> Result<Self> {
        let worker = M::worker(&Context::new()?)?;
        let theirs = peer.exchange(worker.address().as_bytes().into())?;
        let endpoint = worker.connect(&Address::from_bytes(&theirs)?)?;
        M::on_failure(&endpoint, alarm)?;
        Ok(Self {
            endpoint,
            worker,
            window: spec.window,
            sleeps: spec.sleep,
            counted: match spec.test.operation {
                Operation::Put => ucp::Operation::Put,
                Operation::Get => ucp::Operation::Get,
                Operation::Tag | Operation::TagSync => ucp::Operation::Tag,
                Operation::ActiveMessage => ucp::Operation::ActiveMessage,
                Operation::Stream => ucp::Operation::Stream,
                _ => ucp::Operation::Atomic,
            },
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

    /// Begins an operation for each iteration of `round`, and waits for them after each window.
    #[inline(always)]
    pub fn burst(
        &self,
        scope: &Scope<'_, '_, M>,
        round: &Range<u64>,
        meter: &mut Meter<'_>,
        mut begin: impl FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        let (window, mut room) = (self.window, self.window);
        meter.run(
            round.clone(),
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

impl<M: Threading> Carrier for Side<M> {
    #[inline]
    fn progress(&mut self) -> Result<bool> {
        Ok(self.worker.progress() > 0)
    }

    fn idle(&mut self, spin: &mut Spin) -> Result<()> {
        match self.progress()? {
            false if self.sleeps => self.worker.wait(Some(Instant::now() + NAP)),
            busy => spin.turn(busy),
        }
        Ok(())
    }

    fn traffic(&self) -> Traffic {
        let lane = self.endpoint.lane().unwrap_or_default();
        let counters = self.worker.counters();
        let counts = counters.iter().filter(|count| count.0 == self.counted);
        let used = counts.map(|(_, protocol, count)| Usage {
            protocol: protocol.to_string(),
            operations: count.operations,
            bytes: count.bytes,
            fragments: count.fragments,
            queued: count.queued,
        });
        let plans = self
            .worker
            .lanes()
            .iter()
            .filter(|plan| plan.name() == lane);
        let ranges = plans.flat_map(|plan| plan.ranges(self.counted, Memory::Library));
        Traffic {
            lane: lane.into(),
            used: used.collect(),
            ranges: ranges
                .map(|(sizes, protocol)| (protocol.to_string(), *sizes.start()))
                .collect(),
        }
    }
}
