//! The worker's event descriptor: one set that holds every lane, the listeners, a signal and a timer.
//!
//! A turn disarms the lanes. So while anybody may be asleep, either they are armed or the signal is
//! raised. Once the user has armed the worker, that holds for good: the user's sleep cannot be seen.

use super::Core;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use ucs::Result;
use ucs::clock::{MICROSECOND, is_older};
use ucs::event::{EventSet, Interest, Signal, Timer};
use uct::Armed;

/// A lane's token in the set is its index. This is the token of the signal and the timer.
pub(super) const MAX_LANES: usize = 30;
/// How often a sleeping worker asks whether a closing endpoint's frames have left.
const DELIVERY_CHECK: Duration = Duration::from_millis(1);

/// After so long without traffic, progress arms a worker whose user has done so before.
const RENEW_AFTER: u64 = 1000 * MICROSECOND;

pub(crate) struct Sleep {
    /// Any thread may use these two without the worker's lock.
    pub set: Arc<EventSet>,
    pub signal: Arc<Signal>,
    timer: Timer,
    timer_set: bool,
    /// How often the core itself has raised the signal since that was lowered.
    raised: u64,
    /// Whether somebody may be asleep on the set, and has not been woken.
    armed: bool,
    /// Whether the leader of the waits or a driver sleeps, and how many do in a plain sleep.
    guarded: bool,
    sleepers: usize,
    /// Whether the user has ever armed it.
    promised: bool,
    /// Whether anything has happened since `quiet_since`, which is in cycles.
    traffic: bool,
    quiet_since: u64,
}

impl Sleep {
    pub(super) fn new() -> Result<Self> {
        let (set, signal, timer) = (
            Arc::new(EventSet::new()?),
            Arc::new(Signal::new()?),
            Timer::new()?,
        );
        for own in [signal.as_fd(), timer.as_fd()] {
            set.add(own, Interest::Read, MAX_LANES as u64)?;
        }
        Ok(Self {
            set,
            signal,
            timer,
            timer_set: false,
            raised: 0,
            armed: false,
            guarded: false,
            sleepers: 0,
            promised: false,
            traffic: false,
            quiet_since: 0,
        })
    }

    pub(super) fn is_armed(&self) -> bool {
        self.armed
    }

    /// Whether a thread is in a plain sleep.
    pub fn has_sleepers(&self) -> bool {
        self.sleepers > 0
    }

    /// Whether one of the library's own sleepers is known to be there.
    #[inline(always)]
    fn is_slept_on(&self) -> bool {
        self.guarded || self.sleepers > 0
    }

    #[inline(always)]
    pub(super) fn note_traffic(&mut self) {
        self.traffic = true;
    }

    fn raise(&mut self) {
        (self.armed, self.traffic, self.raised) = (false, true, self.raised + 1);
        self.signal.raise();
    }

    /// Lowers the signal, and says whether only the core had raised it.
    fn lower(&mut self) -> bool {
        self.signal.take() <= std::mem::take(&mut self.raised)
    }

    /// Wakes the sleeper, if there may be one, since what it armed for has changed.
    pub fn interrupt(&mut self) {
        if self.armed {
            self.raise();
        }
    }

    /// Says that there is something to collect, each time, since an event loop may wait for an edge.
    pub(super) fn report(&mut self) {
        if self.armed || self.promised {
            self.raise();
        }
    }

    /// Notes that the worker is being progressed.
    pub(super) fn disarm(&mut self) {
        if self.is_slept_on() || self.promised {
            self.interrupt();
        }
        self.armed = false;
    }

    /// While this is set, any other caller's use of an armed worker wakes the sleeper.
    pub fn guard(&mut self, guarded: bool) {
        self.guarded = guarded;
        if !self.is_slept_on() {
            self.disarm();
        }
    }

    /// As [`Sleep::guard`], for one of any number of sleepers.
    pub fn count_sleeper(&mut self, asleep: bool) {
        self.sleepers = if asleep {
            self.sleepers + 1
        } else {
            self.sleepers - 1
        };
        self.guard(self.guarded);
    }

    /// The user has armed the worker, and may sleep at any time from now on.
    pub fn promise(&mut self) {
        self.promised = true;
    }
}

impl Core {
    /// After a call that may have left work: a sleeper must see to it, or arm again.
    #[inline(always)]
    pub(crate) fn wake_sleeper(&mut self) {
        if self.sleep.armed && (self.sleep.is_slept_on() || !self.is_idle()) {
            self.sleep.interrupt();
        }
    }

    /// Whether the worker may now sleep on its descriptor. With `in_handler`, handlers that are
    /// due cannot run yet, and do not count.
    pub(crate) fn arm(&mut self, in_handler: bool) -> bool {
        // Arming lowers the signal, which another sleeper may not have woken for yet.
        let armed = (self.sleep.armed || !self.sleep.is_slept_on())
            && self.settle_down(in_handler)
            && self.sleep.lower();
        self.sleep.armed = armed;
        if !armed && (self.sleep.is_slept_on() || self.sleep.promised) && self.sleep.raised == 0 {
            self.sleep.raise();
        }
        armed
    }

    /// After a service in which `count` things happened: lets a caller that never arms again sleep
    /// too, once the worker is quiet.
    pub(super) fn keep_promise(&mut self, count: usize, now: u64) {
        if !self.sleep.promised {
            return;
        }
        if std::mem::take(&mut self.sleep.traffic) || count > 0 || !self.is_idle() {
            self.sleep.quiet_since = now;
        } else if is_older(self.sleep.quiet_since, RENEW_AFTER, now) && !self.sleep.is_slept_on() {
            self.sleep.quiet_since = now;
            if self.arm_lanes() {
                self.sleep.armed = self.sleep.lower();
                if !self.sleep.armed {
                    // Somebody else's signal stands until an arm.
                    self.sleep.signal.raise();
                }
            }
        }
    }

    fn settle_down(&mut self, in_handler: bool) -> bool {
        self.net.resume();
        let moved = self.finish_turn();
        self.net.review_allowances(self.arrivals.backlog());
        moved + self.finish_turn() == 0
            && self.net.notifier.count() == 0
            && (in_handler || self.calls() == 0)
            && self.arm_lanes()
    }

    /// Whether the set is now sure to become readable for whatever happens on a lane.
    pub(super) fn arm_lanes(&mut self) -> bool {
        self.pacer.hurry();
        self.net.nudge_all();
        let delivery = self.net.awaits_delivery().then_some(DELIVERY_CHECK);
        let [draining, unused] = [self.net.draining_until(), self.net.unused_until()]
            .map(|at| Some(at?.saturating_duration_since(Instant::now())));
        let mut at_most = [self.connections.wake_in(), delivery, draining, unused]
            .into_iter()
            .flatten()
            .min();
        for lane in self.net.lanes() {
            match lane.arm() {
                Armed::Busy => return false,
                Armed::For(span) => at_most = Some(at_most.map_or(span, |other| other.min(span))),
                Armed::Idle => {}
            }
        }
        if std::mem::replace(&mut self.sleep.timer_set, at_most.is_some()) || at_most.is_some() {
            self.sleep.timer.set(at_most);
        }
        true
    }
}
