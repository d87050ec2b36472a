//! Descriptors to sleep on: a set of them, a signal and a timer. All close on exec.

use crate::{Error, Result};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::process::{Resource, getrlimit};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

/// For `map_err` on a system call that was to do `action`.
pub fn failed<E: Into<std::io::Error>>(action: &str) -> impl Fn(E) -> Error {
    move |cause| Error::os(action, cause.into())
}

fn wait(fd: BorrowedFd<'_>, flags: PollFlags, timeout: Option<Duration>) -> bool {
    // A time that is too long to express is as good as none.
    let timeout = timeout.and_then(|span| Timespec::try_from(span).ok());
    poll(&mut [PollFd::new(&fd, flags)], timeout.as_ref()) == Ok(1)
}

/// Sleeps until `fd` is readable, `timeout` has passed or a signal handler has run, and says
/// whether it is readable.
pub fn wait_readable(fd: BorrowedFd<'_>, timeout: Option<Duration>) -> bool {
    wait(fd, PollFlags::IN, timeout)
}

/// Whether one in `share` of the process's descriptors may have been free when `fd` was made. The kernel
/// hands out the lowest.
pub fn leaves_free(fd: BorrowedFd<'_>, share: u64) -> bool {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (fd.as_raw_fd() as u64) < limit - limit / share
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

impl Interest {
    fn flags(self) -> EventFlags {
        match self {
            Self::Read => EventFlags::IN,
            Self::Write => EventFlags::OUT,
            Self::Both => EventFlags::IN | EventFlags::OUT,
        }
    }
}

/// Level-triggered readiness of many descriptors. It is itself readable while any of them is ready.
#[derive(Debug)]
pub struct EventSet(OwnedFd);

impl EventSet {
    /// The most tokens that one call of [`EventSet::ready`] yields.
    pub const BATCH: usize = 64;

    /// An empty set.
    pub fn new() -> Result<Self> {
        let fd = epoll::create(epoll::CreateFlags::CLOEXEC);
        fd.map(Self).map_err(failed("create an event set"))
    }

    /// Starts watching `fd`, which [`EventSet::ready`] will call `token`.
    pub fn add(&self, fd: BorrowedFd<'_>, interest: Interest, token: u64) -> Result<()> {
        epoll::add(self, fd, EventData::new_u64(token), interest.flags())
            .map_err(failed("watch a descriptor"))
    }

    /// Stops watching `fd`. Closing it is not enough while a forked child holds a copy.
    pub fn remove(&self, fd: BorrowedFd<'_>) {
        // It fails only if the descriptor was not in the set, which is the state that we want.
        let _ = epoll::delete(self, fd);
    }

    /// The tokens of descriptors that are ready now. It never waits.
    pub fn ready(&self) -> impl Iterator<Item = u64> + use<> {
        let (mut tokens, mut count) = ([0; Self::BATCH], 0);
        self.each_ready(|token| (tokens[count], count) = (token, count + 1));
        tokens.into_iter().take(count)
    }

    /// Calls `each` with the tokens that [`EventSet::ready`] would yield.
    #[inline]
    pub fn each_ready(&self, each: impl FnMut(u64)) {
        let mut space = [MaybeUninit::uninit(); Self::BATCH];
        if let Ok((events, _)) = epoll::wait(self, &mut space, Some(&Timespec::default())) {
            events.iter().map(|event| event.data.u64()).for_each(each);
        }
    }
}

/// A descriptor that knows its place in an event set, and leaves the set when it is dropped.
#[derive(derive_more::Deref, derive_more::DerefMut)]
pub struct Watched<T: AsFd> {
    #[deref]
    #[deref_mut]
    fd: T,
    events: Arc<EventSet>,
    place: Option<(Interest, u64)>,
}

impl<T: AsFd> Watched<T> {
    /// It is not in `events` yet.
    pub fn new(fd: T, events: &Arc<EventSet>) -> Self {
        let (events, place) = (events.clone(), None);
        Self { fd, events, place }
    }

    /// The set that it belongs to.
    pub fn events(&self) -> &Arc<EventSet> {
        &self.events
    }

    /// Enters the set, or changes how it is watched there.
    pub fn watch(&mut self, interest: Interest, token: u64) -> Result<()> {
        let data = EventData::new_u64(token);
        match self.place {
            Some(place) if place == (interest, token) => {}
            Some(_) => epoll::modify(&self.events, &self.fd, data, interest.flags())
                .map_err(failed("watch a descriptor"))?,
            None => self.events.add(self.fd.as_fd(), interest, token)?,
        }
        self.place = Some((interest, token));
        Ok(())
    }

    /// Leaves the set, if it is in it.
    pub fn unwatch(&mut self) {
        if self.place.take().is_some() {
            self.events.remove(self.fd.as_fd());
        }
    }

    /// Whether there is something to read or accept, or an end to report.
    pub fn is_readable(&self) -> bool {
        wait(self.fd.as_fd(), PollFlags::IN, Some(Duration::ZERO))
    }

    /// Whether there is room to write, or a write would fail.
    pub fn is_writable(&self) -> bool {
        wait(self.fd.as_fd(), PollFlags::OUT, Some(Duration::ZERO))
    }
}

impl<T: AsFd> Drop for Watched<T> {
    fn drop(&mut self) {
        self.unwatch();
    }
}

/// A descriptor that any thread can make readable.
#[derive(Debug)]
pub struct Signal(OwnedFd);

impl Signal {
    /// A signal that is not raised.
    pub fn new() -> Result<Self> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        fd.map(Self).map_err(failed("create an event"))
    }

    /// Makes it readable until it is cleared.
    pub fn raise(&self) {
        // It can fail only if it is raised already.
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }

    /// Lowers it, and says whether it was raised.
    pub fn clear(&self) -> bool {
        self.take() > 0
    }

    /// Lowers it, and says how often it was raised.
    pub fn take(&self) -> u64 {
        let mut count = [0; 8];
        rustix::io::read(self, &mut count).map_or(0, |_| u64::from_ne_bytes(count))
    }
}

/// A descriptor that becomes readable after a set time.
#[derive(Debug)]
pub struct Timer(OwnedFd);

impl Timer {
    /// A timer that is not running.
    pub fn new() -> Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let fd = time::timerfd_create(TimerfdClockId::Monotonic, flags);
        fd.map(Self).map_err(failed("create a timer"))
    }

    /// Makes it unreadable until `after` has passed; with `None`, for good.
    pub fn set(&self, after: Option<Duration>) {
        let after = after.and_then(|after| after.max(Duration::from_nanos(1)).try_into().ok());
        let value = Itimerspec {
            it_interval: Timespec::default(),
            it_value: after.unwrap_or_default(),
        };
        // The descriptor is a timer and `value` is valid, so this cannot fail.
        let _ = time::timerfd_settime(self, TimerfdTimerFlags::empty(), &value);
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
