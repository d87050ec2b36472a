//! The worker's event descriptor: one set that holds every lane, the listeners, a signal and a timer.

use super::Core;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;
use ucs::Result;
use ucs::event::{EventSet, Interest, Signal, Timer};
use uct::Armed;

/// A lane's token in the set is its index. This is the token of the signal and the timer.
pub(super) const MAX_LANES: usize = 30;
/// How often a sleeping worker asks whether a closing endpoint's frames have left.
const DELIVERY_CHECK: Duration = Duration::from_millis(1);

pub(crate) struct Sleep {
    /// Any thread may use these two without the worker's lock.
    pub set: Arc<EventSet>,
    pub signal: Arc<Signal>,
    timer: Timer,
    timer_set: bool,
    /// Whether somebody may be asleep on the set.
    armed: bool,
    /// Whether that sleeper must be woken when anybody else makes progress, which disarms the lanes.
    guarded: bool,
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
            armed: false,
            guarded: false,
        })
    }

    /// Wakes the sleeper, if there may be one, since what it armed for has changed.
    pub fn interrupt(&mut self) {
        if std::mem::take(&mut self.armed) {
            self.signal.raise();
        }
    }

    /// Notes that the worker is being progressed.
    pub(super) fn disarm(&mut self) {
        if self.guarded {
            self.interrupt();
        }
        self.armed = false;
    }

    /// While this is set, any other caller's use of an armed worker wakes the sleeper.
    pub fn guard(&mut self, guarded: bool) {
        self.guarded = guarded;
        self.armed &= guarded;
    }
}

impl Core {
    /// After a call that may have left work: a sleeper must see to it, or arm again.
    #[inline(always)]
    pub(crate) fn wake_sleeper(&mut self) {
        if self.sleep.armed && (self.sleep.guarded || !self.is_idle()) {
            self.sleep.interrupt();
        }
    }

    /// Whether the worker may now sleep on its descriptor. With `in_handler`, handlers that are
    /// due cannot run yet, and do not count.
    pub(crate) fn arm(&mut self, in_handler: bool) -> bool {
        // Arming clears the signal, which another sleeper may not have woken for yet.
        let armed = (self.sleep.armed || !self.sleep.guarded) && self.arm_lanes(in_handler);
        if !armed && self.sleep.guarded {
            self.sleep.signal.raise();
        }
        armed
    }

    fn arm_lanes(&mut self, in_handler: bool) -> bool {
        self.pacer.hurry();
        self.sleep.armed = false;
        if self.sleep.signal.clear() || self.finish_turn() > 0 {
            return false;
        }
        if self.net.notifier.count() > 0 || (!in_handler && self.calls() > 0) {
            return false;
        }
        let delivery = self.net.awaits_delivery().then_some(DELIVERY_CHECK);
        let mut at_most = self.connections.wake_in().into_iter().chain(delivery).min();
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
        self.sleep.armed = true;
        true
    }
}
