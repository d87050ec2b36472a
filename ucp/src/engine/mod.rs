//! The single-threaded core of a worker. It queues what is due to the user and never calls the
//! user itself, pack and unpack callbacks aside.

pub(crate) mod connect;
pub(crate) mod control;
pub(crate) mod endpoint;
pub(crate) mod lifecycle;
pub(crate) mod listen;
pub(crate) mod outlet;
pub(crate) mod pair;
pub(crate) mod pending;
pub(crate) mod receive;
pub(crate) mod request;
pub(crate) mod sleep;
pub(crate) mod state;

use crate::memory::buffer::Buffer;
use crate::proto::light;
use crate::{Address, Context, LanePlan};
use receive::Receiver;
use request::{Op, Request, RequestId, Started};
use sleep::{Sleep, Source};
use state::State;
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;
use ucs::clock::Pacer;
use ucs::slab::Handle;
use ucs::{Error, Result, error};
use uct::{Armed, Identity, Lane, Sent};

/// How often a sleeping worker asks whether a closing endpoint's frames have left.
const DELIVERY_CHECK: Duration = Duration::from_millis(1);

pub(crate) struct Engine {
    pub state: State,
    /// In the order of `state.plans`. Empty once the worker has been shut down.
    pub lanes: Vec<Box<dyn Lane>>,
    pacer: Pacer,
    /// Whether an operation that no fast path takes is refused instead of queued.
    pub hasty: bool,
    pub sleep: Sleep,
    pub doors: listen::Doors,
    pub address: Address,
    /// The lanes of the context that this worker could not open.
    pub missing: Vec<(&'static str, Error)>,
}

impl Engine {
    pub fn new(context: &Context) -> Result<Self> {
        let (identity, sleep) = (Identity::generate()?, Sleep::new()?);
        let (mut lanes, mut plans, mut missing) = (Vec::new(), Vec::new(), Vec::new());
        for driver in context.0.drivers.iter().take(Source::MAX_LANES) {
            match driver.open(&identity) {
                Ok(lane) => {
                    lane.descriptor()
                        .map(|fd| sleep.watch(fd, Source::Lane(lanes.len())))
                        .transpose()?;
                    let native = driver
                        .domain()
                        .zip(context.0.domain.as_ref())
                        .is_some_and(|(its, ours)| Arc::ptr_eq(&its, ours));
                    plans.push(LanePlan::new(
                        driver.name(),
                        lane.caps().clone(),
                        native,
                        context.settings(),
                    ));
                    lanes.push(lane);
                }
                // A worker that quietly lacks a lane every machine has would fail far from the cause.
                Err(cause)
                    if cause.kind() == ucs::ErrorKind::Exhausted && driver.domain().is_none() =>
                {
                    return Err(cause);
                }
                Err(cause) => {
                    match cause.kind() {
                        ucs::ErrorKind::Unsupported => {
                            tracing::debug!("the lane {} is unavailable: {cause}", driver.name())
                        }
                        _ => tracing::warn!("the lane {} is unavailable: {cause}", driver.name()),
                    }
                    missing.push((driver.name(), cause));
                }
            }
        }
        if let (true, Some((_, first))) = (lanes.is_empty(), missing.first()) {
            let causes: Vec<_> = missing
                .iter()
                .map(|(name, cause)| format!("{name}: {cause}"))
                .collect();
            return Err(Error::new(
                first.kind(),
                format_args!("no lane could be opened; {}", causes.join("; ")),
            ));
        }
        let address = Address::new(
            identity,
            plans
                .iter()
                .zip(&lanes)
                .map(|(plan, lane)| (plan.name, lane.address())),
        )?;
        let state = State::new(context.clone(), plans);
        Ok(Self {
            state,
            lanes,
            pacer: Pacer::default(),
            hasty: false,
            sleep,
            doors: listen::Doors::default(),
            address,
            missing,
        })
    }

    #[inline]
    pub fn check_open(&self) -> Result<()> {
        if self.lanes.is_empty() {
            Err(shut_down())
        } else {
            Ok(())
        }
    }

    /// One turn: takes what has arrived, sends what waits, and returns how much happened.
    #[inline(always)]
    pub fn progress(&mut self) -> usize {
        let mut count = if self.pacer.due() { self.service() } else { 0 };
        let mut linked = self.state.pairs.linked;
        while linked != 0 {
            let lane = linked.trailing_zeros() as usize;
            count += self.lanes[lane].poll(&mut Receiver {
                state: &mut self.state,
                lane,
            });
            linked &= linked - 1;
        }
        if self.has_work() {
            count += self.work();
        }
        count
    }

    #[inline(always)]
    fn has_work(&self) -> bool {
        let pairs = &self.state.pairs;
        let others = self.state.closing.len() | usize::from(self.state.requests.unreported);
        pairs.agenda.len() | pairs.broken.len() | pairs.gathering | others != 0
    }

    /// The work that needs a system call, done by the clock.
    #[inline(never)]
    fn service(&mut self) -> usize {
        self.sleep.disarm();
        let (readable, mut count) = (self.sleep.readable(), 0);
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            let mut sink = Receiver {
                state: &mut self.state,
                lane: index,
            };
            count += lane.service(&mut sink, readable & Source::Lane(index).bit() != 0);
            count += lane.poll(&mut sink);
        }
        count + self.bury() + listen::service(self, readable & Source::Doors.bit() != 0)
    }

    fn bury(&mut self) -> usize {
        if self.state.pairs.broken.is_empty() {
            0
        } else {
            lifecycle::bury(self)
        }
    }

    #[inline(never)]
    fn work(&mut self) -> usize {
        let mut count = self.bury();
        loop {
            count += pending::run(&mut self.state, &mut self.lanes) + self.push() + self.bury();
            // A close that finishes has a goodbye to send before its caller stops making progress.
            match lifecycle::sweep(self) {
                0 => return count + usize::from(take(&mut self.state.requests.unreported)),
                closed => count += closed,
            }
        }
    }

    /// Whether a hook, a waker or a handler is due.
    #[inline(always)]
    pub fn has_calls(&self) -> bool {
        self.state.smalls.end() != 0 || self.has_other_calls()
    }

    /// Whether anything but small active messages is due.
    #[inline(always)]
    pub fn has_other_calls(&self) -> bool {
        self.state.requests.due.len() | self.state.events.len() | self.state.removed.len() != 0
    }

    /// After a call that may have left work: a sleeper must see to it, or arm again.
    #[inline]
    pub fn rouse(&mut self) {
        if self.sleep.armed && (self.sleep.guarded || self.has_work() || self.has_calls()) {
            self.sleep.interrupt();
        }
    }

    /// Takes what has arrived on the lanes of `pair`, ahead of the next progress.
    pub fn hear(&mut self, pair: Handle) {
        let found = self.state.pairs.slots.get(pair);
        for (lane, _) in found.map(|pair| pair.links.clone()).unwrap_or_default() {
            let state = &mut self.state;
            if self.lanes[lane].poll(&mut Receiver { state, lane }) > 0 {
                self.state.requests.unreported = true;
                self.sleep.interrupt();
            }
        }
        self.bury();
    }

    /// Sends now what a call has queued for the peer of `pair`, as far as there is room.
    #[inline]
    pub fn answer(&mut self, pair: Handle) {
        // The peer waits for it, and our caller may have no reason to make progress again.
        if control::drain(&mut self.state, &mut self.lanes, pair) {
            self.push();
            self.bury();
        }
        self.rouse();
    }

    /// The outcome of an operation that a fast path sent whole. One that the lane has only
    /// gathered stays incomplete until it is written.
    #[inline(always)]
    pub fn left_as(&mut self, sent: Sent, endpoint: Handle, len: usize) -> Started {
        if sent == Sent::Done {
            Started::done(len, 0)
        } else {
            self.gathered(endpoint, len)
        }
    }

    #[inline(never)]
    fn gathered(&mut self, endpoint: Handle, len: usize) -> Started {
        let mut request = Request::new(Op::Waiting, Buffer::EMPTY);
        (request.outcome.length, request.started) = (len, true);
        let state = &mut self.state;
        let id = state.adopt(endpoint, request);
        if let Some(pair) = state
            .endpoints
            .slots
            .get(endpoint)
            .and_then(|endpoint| state.pairs.slots.get_mut(endpoint.pair))
        {
            pair.unwritten.push(id);
        }
        state.endpoints.touch(endpoint);
        self.rouse();
        Started::Pending(RequestId(id))
    }

    /// Writes what the lanes have gathered, which may complete `started`.
    pub fn pushed(&mut self, started: Started) -> Started {
        let Started::Pending(id) = started else {
            return started;
        };
        self.push();
        self.bury();
        self.rouse();
        self.state.requests.started(id.0)
    }

    fn push(&mut self) -> usize {
        let before = self.state.pairs.gathering;
        for (index, lane) in self.lanes.iter_mut().enumerate().filter(|_| before > 0) {
            lane.push(&mut Receiver {
                state: &mut self.state,
                lane: index,
            });
        }
        before.saturating_sub(self.state.pairs.gathering)
    }

    /// Whether the worker may now sleep on its descriptor. With `in_handler`, handlers that are
    /// due cannot run yet, and do not count.
    pub fn arm(&mut self, in_handler: bool) -> bool {
        // Arming clears the signal, which another sleeper may not have woken for yet.
        let armed = (self.sleep.armed || !self.sleep.guarded) && self.arm_lanes(in_handler);
        if !armed && self.sleep.guarded {
            self.sleep.descriptors.signal.raise();
        }
        armed
    }

    fn arm_lanes(&mut self, in_handler: bool) -> bool {
        self.pacer.hurry();
        self.sleep.armed = false;
        if self.sleep.descriptors.signal.clear() || (self.has_work() && self.work() > 0) {
            return false;
        }
        if !self.state.requests.due.is_empty()
            || (!in_handler && self.state.smalls.end() + self.state.events.len() > 0)
        {
            return false;
        }
        let delivery = lifecycle::awaits_delivery(&self.state).then_some(DELIVERY_CHECK);
        let mut at_most = self.doors.wake_in().into_iter().chain(delivery).min();
        for lane in &mut self.lanes {
            match lane.arm() {
                Armed::Busy => return false,
                Armed::For(span) => at_most = Some(at_most.map_or(span, |other| other.min(span))),
                Armed::Idle => {}
            }
        }
        self.sleep.arm(at_most);
        true
    }

    /// Ends every link and fails every request. Their hooks become due.
    pub fn shut_down(&mut self) {
        if self.has_work() {
            self.work();
        }
        self.end(shut_down());
    }

    /// As [`Engine::shut_down`], and sends nothing more.
    #[cold]
    pub fn end(&mut self, cause: Error) {
        self.state.access.leave();
        self.doors = listen::Doors::default();
        self.lanes.clear();
        light::firm_up(&mut self.state);
        self.state.light = light::Light::default();
        self.state.pairs = pair::Pairs::new(0);
        lifecycle::end_all(&mut self.state, &cause, |_| true);
        self.state.closing.clear();
        self.state.smalls = Default::default();
        self.state.events.clear();
        for (_, endpoint) in self.state.endpoints.slots.iter_mut() {
            endpoint.failure.get_or_insert(cause.clone());
            endpoint.refresh();
        }
        self.sleep.interrupt();
    }
}

#[cold]
fn shut_down() -> Error {
    error!(Closed, "the worker has been dropped, or ended by a panic")
}
