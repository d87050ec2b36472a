//! Descriptors to sleep on: a set of them, a signal and a timer. All close on exec.

use crate::{Error, Result};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;

/// Takes ownership of what a call that makes a descriptor has just returned.
///
/// # Safety
/// `fd` is negative, or open and owned by nobody.
unsafe fn own(fd: libc::c_int, action: &str) -> Result<OwnedFd> {
    if fd < 0 {
        return Err(Error::last_os(action));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Resets an event or timer descriptor, and says whether it had fired.
fn drain(fd: &OwnedFd) -> bool {
    let mut count = 0u64;
    // SAFETY: `count` has room for the eight bytes.
    unsafe { libc::read(fd.as_raw_fd(), (&raw mut count).cast(), 8) == 8 }
}

/// Sleeps until `fd` is readable, `timeout` has passed or a signal handler has run, and says
/// whether it is readable.
pub fn wait_readable(fd: BorrowedFd<'_>, timeout: Option<Duration>) -> bool {
    let mut entry = libc::pollfd {
        fd: fd.as_raw_fd(),
        events: libc::POLLIN,
        revents: 0,
    };
    let timeout = timeout.map(timespec);
    let timeout = timeout
        .as_ref()
        .map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: there is one entry, and the time-out is null or valid.
    unsafe { libc::ppoll(&mut entry, 1, timeout, std::ptr::null()) > 0 }
}

fn timespec(span: Duration) -> libc::timespec {
    libc::timespec {
        tv_sec: span.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: span.subsec_nanos().into(),
    }
}

/// What to watch a descriptor for. Errors and hang-ups are always reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Data to read, or the end of it.
    Read,
    /// Room to write.
    Write,
    /// Either.
    Both,
}

/// Level-triggered readiness of many descriptors. It is itself readable while any of them is ready.
#[derive(Debug)]
pub struct EventSet(OwnedFd);

impl EventSet {
    /// The most tokens that one call of [`EventSet::ready`] yields.
    pub const BATCH: usize = 64;

    /// An empty set.
    pub fn new() -> Result<Self> {
        // SAFETY: the descriptor is new.
        unsafe {
            own(
                libc::epoll_create1(libc::EPOLL_CLOEXEC),
                "create an event set",
            )
        }
        .map(Self)
    }

    /// Starts watching `fd`, which [`EventSet::ready`] will call `token`.
    pub fn add(&self, fd: BorrowedFd<'_>, interest: Interest, token: u64) -> Result<()> {
        self.control(libc::EPOLL_CTL_ADD, fd, interest, token)
    }

    /// Changes how a watched `fd` is watched.
    pub fn modify(&self, fd: BorrowedFd<'_>, interest: Interest, token: u64) -> Result<()> {
        self.control(libc::EPOLL_CTL_MOD, fd, interest, token)
    }

    /// Stops watching `fd`. Closing it is not enough while a forked child holds a copy.
    pub fn remove(&self, fd: BorrowedFd<'_>) {
        // It fails only if the descriptor was not in the set, which is the state that we want.
        let _ = self.control(libc::EPOLL_CTL_DEL, fd, Interest::Read, 0);
    }

    fn control(&self, op: i32, fd: BorrowedFd<'_>, interest: Interest, token: u64) -> Result<()> {
        let events = match interest {
            Interest::Read => libc::EPOLLIN,
            Interest::Write => libc::EPOLLOUT,
            Interest::Both => libc::EPOLLIN | libc::EPOLLOUT,
        };
        let mut event = libc::epoll_event {
            events: events as u32,
            u64: token,
        };
        // SAFETY: both descriptors are open, and `event` is valid.
        if unsafe { libc::epoll_ctl(self.0.as_raw_fd(), op, fd.as_raw_fd(), &mut event) } < 0 {
            return Err(Error::last_os("watch a descriptor"));
        }
        Ok(())
    }

    /// The tokens of descriptors that are ready now. It never waits.
    pub fn ready(&self) -> impl Iterator<Item = u64> + use<> {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; Self::BATCH];
        // SAFETY: `events` has room for `BATCH` entries.
        let count = unsafe {
            libc::epoll_wait(
                self.0.as_raw_fd(),
                events.as_mut_ptr(),
                Self::BATCH as i32,
                0,
            )
        };
        events
            .into_iter()
            .take(count.max(0) as usize)
            .map(|event| event.u64)
    }
}

/// A descriptor that any thread can make readable.
#[derive(Debug)]
pub struct Signal(OwnedFd);

impl Signal {
    /// A signal that is not raised.
    pub fn new() -> Result<Self> {
        // SAFETY: the descriptor is new.
        unsafe {
            own(
                libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK),
                "create an event",
            )
        }
        .map(Self)
    }

    /// Makes it readable until it is cleared.
    pub fn raise(&self) {
        // SAFETY: the descriptor is open. It can fail only if it is raised already.
        unsafe { libc::eventfd_write(self.0.as_raw_fd(), 1) };
    }

    /// Lowers it, and says whether it was raised.
    pub fn clear(&self) -> bool {
        drain(&self.0)
    }
}

/// A descriptor that becomes readable after a set time.
#[derive(Debug)]
pub struct Timer(OwnedFd);

impl Timer {
    /// A timer that is not running.
    pub fn new() -> Result<Self> {
        let flags = libc::TFD_CLOEXEC | libc::TFD_NONBLOCK;
        // SAFETY: the descriptor is new.
        unsafe {
            own(
                libc::timerfd_create(libc::CLOCK_MONOTONIC, flags),
                "create a timer",
            )
        }
        .map(Self)
    }

    /// Makes it unreadable until `after` has passed; with `None`, for good.
    pub fn set(&self, after: Option<Duration>) {
        let after = after.map_or(Duration::ZERO, |after| after.max(Duration::from_nanos(1)));
        let value = libc::itimerspec {
            it_interval: timespec(Duration::ZERO),
            it_value: timespec(after),
        };
        // SAFETY: the descriptor is a timer and `value` is valid, so the call cannot fail.
        unsafe { libc::timerfd_settime(self.0.as_raw_fd(), 0, &value, std::ptr::null_mut()) };
    }
}

macro_rules! descriptors {
    ($($name:ty),*) => {$(
        impl AsFd for $name {
            fn as_fd(&self) -> BorrowedFd<'_> {
                self.0.as_fd()
            }
        }
    )*};
}
descriptors!(EventSet, Signal, Timer);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_reports_a_signal_and_a_timer_until_they_are_reset() {
        let (set, signal, timer) = (
            EventSet::new().unwrap(),
            Signal::new().unwrap(),
            Timer::new().unwrap(),
        );
        set.add(signal.as_fd(), Interest::Read, 1).unwrap();
        set.add(timer.as_fd(), Interest::Read, 2).unwrap();
        signal.raise();
        assert_eq!(set.ready().collect::<Vec<_>>(), [1]);
        assert!(signal.clear() && !signal.clear());
        timer.set(Some(Duration::ZERO));
        assert!(wait_readable(set.as_fd(), Some(Duration::from_secs(30))));
        timer.set(None);
        assert_eq!(set.ready().count(), 0);
    }
}
