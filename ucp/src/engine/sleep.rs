//! The worker's event descriptor: one set that holds every lane, the listeners, a signal and a timer.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;
use ucs::Result;
use ucs::event::{EventSet, Interest, Signal, Timer};

/// What a descriptor in the set belongs to.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    Lane(usize),
    Doors,
    Own,
}

impl Source {
    pub const MAX_LANES: usize = 30;

    pub fn bit(self) -> u64 {
        1 << match self {
            Self::Lane(index) => index,
            Self::Doors => Self::MAX_LANES,
            Self::Own => Self::MAX_LANES + 1,
        }
    }
}

/// The parts that any thread may use without the worker's lock.
pub(crate) struct Descriptors {
    pub set: EventSet,
    pub signal: Signal,
}

pub(crate) struct Sleep {
    pub descriptors: Arc<Descriptors>,
    timer: Timer,
    timer_set: bool,
    /// Whether somebody may be asleep on the set.
    pub armed: bool,
    /// Whether that sleeper must be woken when anybody else makes progress, which disarms the lanes.
    pub guarded: bool,
}

impl Sleep {
    pub fn new() -> Result<Self> {
        let descriptors = Arc::new(Descriptors {
            set: EventSet::new()?,
            signal: Signal::new()?,
        });
        let sleep = Self {
            descriptors,
            timer: Timer::new()?,
            timer_set: false,
            armed: false,
            guarded: false,
        };
        sleep.watch(sleep.descriptors.signal.as_fd(), Source::Own)?;
        sleep.watch(sleep.timer.as_fd(), Source::Own)?;
        Ok(sleep)
    }

    pub fn watch(&self, fd: BorrowedFd<'_>, source: Source) -> Result<()> {
        self.descriptors.set.add(fd, Interest::Read, source.bit())
    }

    pub fn forget(&self, fd: BorrowedFd<'_>) {
        self.descriptors.set.remove(fd);
    }

    /// The bits of the sources that are readable.
    pub fn readable(&self) -> u64 {
        self.descriptors.set.ready().fold(0, |bits, bit| bits | bit)
    }

    pub fn arm(&mut self, at_most: Option<Duration>) {
        if at_most.is_some() || self.timer_set {
            self.timer.set(at_most);
        }
        (self.timer_set, self.armed) = (at_most.is_some(), true);
    }

    /// Wakes the sleeper, if there may be one, since what it armed for has changed.
    pub fn interrupt(&mut self) {
        if std::mem::take(&mut self.armed) {
            self.descriptors.signal.raise();
        }
    }

    /// Notes that the worker is being progressed.
    pub fn disarm(&mut self) {
        if self.guarded {
            self.interrupt();
        }
        self.armed = false;
    }
}
