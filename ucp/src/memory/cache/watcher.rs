//! Hears of unmapped memory from the kernel, through one `userfaultfd` for the process.
//!
//! Memory is watched in write-protect mode and never protected, so no fault arrives. A thread that
//! unmaps it sleeps until the event has been read, perhaps inside `malloc`. So the reading thread
//! allocates nothing and takes no lock, and it lasts as long as the process.

use super::{UnmapEvents, areas, unmaps::announce_unmap};
use crate::process::{self, PerProcess};
use linux_raw_sys::general::{self as kernel, uffdio_api, uffdio_range, uffdio_register};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, UserfaultfdFlags, mmap_anonymous, userfaultfd};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use ucs::event::wait_readable;
use ucs::memory::{Mapping, page_size};
use ucs::{Result, error};

const MODE_WRITE_PROTECT: u64 = 2;
/// How often a caller yields to the reader before it gives up on the cache for one operation.
const YIELDS: usize = 4;
/// Half of the mappings that Linux allows a process by default.
const MOST_MAPPINGS: usize = 32_768;
const WATCHES_PER_COUNT: usize = 4096;

pub(super) struct Watcher {
    events: OwnedFd,
    /// Set while an event that has been read may not be in the log.
    busy: AtomicBool,
    watches: AtomicUsize,
    crowded: AtomicBool,
}

impl Watcher {
    /// This process's, or why it has none.
    pub fn get() -> Result<&'static Self> {
        static WATCHER: PerProcess<OnceLock<Result<Arc<Watcher>>>> = PerProcess::new();
        let watcher = WATCHER.get().get_or_init(Self::start);
        watcher.as_deref().map_err(Clone::clone)
    }

    fn open() -> Result<Self> {
        let refused = |cause| error!(Unsupported, "userfaultfd is refused: {cause}");
        let user_only = UserfaultfdFlags::from_bits_retain(kernel::UFFD_USER_MODE_ONLY);
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK | user_only;
        // SAFETY: it only makes a descriptor.
        let events = unsafe { userfaultfd(flags) }.map_err(refused)?;
        let features = kernel::UFFD_FEATURE_EVENT_UNMAP
            | kernel::UFFD_FEATURE_EVENT_REMOVE
            | kernel::UFFD_FEATURE_EVENT_REMAP;
        let watcher = Self {
            events,
            busy: false.into(),
            watches: 0.into(),
            crowded: false.into(),
        };
        let mut wanted = uffdio_api {
            api: kernel::UFFD_API.into(),
            features: features.into(),
            ioctls: 0,
        };
        // SAFETY: that is the request's structure.
        unsafe { watcher.ask(UFFDIO_API as _, &mut wanted) }.map_err(refused)?;
        Ok(watcher)
    }

    fn start() -> Result<Arc<Self>> {
        Self::open()?.check_kernel()?;
        let watcher = Arc::new(Self::open()?);
        let (reader, started) = (watcher.clone(), Arc::new(std::sync::Barrier::new(2)));
        let running = started.clone();
        process::spawn("rucx-unmaps", move || {
            running.wait();
            loop {
                wait_readable(reader.events.as_fd(), None);
                reader.busy.store(true, SeqCst);
                while let Some(range) = reader.read() {
                    announce_unmap(range.start, range.len());
                }
                reader.busy.store(false, SeqCst);
            }
        })?;
        // A thread allocates as it starts, so nothing may be watched until it has.
        started.wait();
        Ok(watcher)
    }

    /// # Safety
    /// `request` takes a `T`, and touches no other memory.
    unsafe fn ask<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<(), Errno> {
        let argument = std::ptr::from_mut(argument);
        // SAFETY: the caller vouches for the argument's type.
        match unsafe { libc::ioctl(self.events.as_raw_fd(), request, argument) } {
            0 => Ok(()),
            _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        }
    }

    /// The range of the next event, if there is one.
    fn read(&self) -> Option<Range<usize>> {
        let mut message = [[0; 8]; 4];
        rustix::io::read(&self.events, message.as_flattened_mut()).ok()?;
        let [_, start, second, len] = message.map(|word| u64::from_ne_bytes(word) as usize);
        Some(match message[0][0].into() {
            kernel::UFFD_EVENT_REMAP => start..start + len,
            _ => start..second,
        })
    }

    /// Whether one more mapping may be watched. Such a one merges with no new neighbour, so a growing
    /// heap could use up all that the process may have.
    pub fn has_room(&self) -> bool {
        let watches = self.watches.fetch_add(1, SeqCst);
        if watches.is_multiple_of(WATCHES_PER_COUNT) {
            self.crowded.store(areas::exceed(MOST_MAPPINGS), SeqCst);
        }
        !self.crowded.load(SeqCst)
    }

    /// Watches whole mappings, and says whether it could. Part of one would be split off, after
    /// which `mremap` of the whole fails.
    pub fn watch(&self, area: &Range<usize>) -> bool {
        let range = uffdio_range {
            start: area.start as u64,
            len: area.len() as u64,
        };
        let mut wanted = uffdio_register {
            range,
            mode: MODE_WRITE_PROTECT,
            ioctls: 0,
        };
        // SAFETY: that is the request's structure.
        unsafe { self.ask(UFFDIO_REGISTER as _, &mut wanted) }.is_ok()
    }

    /// Whether some event has yet to be read. The kernel frees an address before it queues the
    /// event, so another thread may be using it already. But all that while it refuses to
    /// write-protect, before it sees that this range is empty.
    fn is_changing(&self) -> bool {
        let request = libc::_IOWR::<[u64; 3]>(kernel::UFFDIO, 6);
        // SAFETY: the request takes a start, a length and a mode.
        unsafe { self.ask(request, &mut [0u64; 3]) != Err(Errno::INVAL) }
    }

    /// Whether all that had been unmapped before this call is in the log. A program announces an
    /// address before it is free, so then only the calls that have returned matter.
    #[inline]
    pub fn is_current(&self, events: UnmapEvents) -> bool {
        (0..YIELDS).any(|turn| {
            (turn > 0).then(std::thread::yield_now);
            (events == UnmapEvents::Program || !self.is_changing()) && !self.busy.load(SeqCst)
        })
    }

    /// Kernels do not promise what [`Self::is_changing`] relies on, and old ones forget a second
    /// event when the first is read. So two threads replace a page each.
    fn check_kernel(self) -> Result<()> {
        let (page, start) = (page_size(), Instant::now());
        let soon = |done: &dyn Fn() -> bool| {
            while !done() && start.elapsed() < Duration::from_secs(10) {
                std::thread::yield_now();
            }
            done()
        };
        let (pages, go) = (Mapping::private(2 * page, None)?, Arc::new(OnceLock::new()));
        let (ends, mut threads) = ([0, page].map(|at| pages.as_ptr().addr() + at), Vec::new());
        for end in ends {
            let told = go.clone();
            let thread = process::spawn("rucx-check", move || {
                if *told.wait() {
                    let flags = MapFlags::PRIVATE | MapFlags::FIXED;
                    // SAFETY: the page is ours until this thread has been joined.
                    _ = unsafe { mmap_anonymous(end as *mut _, page, ProtFlags::empty(), flags) };
                }
            });
            threads.push(thread.inspect_err(|_| _ = go.set(false))?);
        }
        let watched = ends.iter().all(|&end| self.watch(&(end..end + page)));
        _ = go.set(watched);
        let replaced = |&end: &usize| areas::holding(end).is_some_and(|area| !area.ordinary);
        let ended = |count| soon(&|| threads.iter().filter(|it| it.is_finished()).count() == count);
        let sound = watched
            && soon(&|| ends.iter().all(replaced))
            && [1, 2].into_iter().all(|count| {
                self.is_changing()
                    && wait_readable(self.events.as_fd(), Some(Duration::from_secs(10)))
                    && self.read().is_some()
                    && ended(count)
            })
            && !self.is_changing();
        // It lets the threads go, whatever has happened.
        drop(self);
        threads.into_iter().for_each(|thread| _ = thread.join());
        let why = "this kernel's userfaultfd cannot tell when an unmapping is under way";
        sound
            .then_some(())
            .ok_or_else(|| error!(Unsupported, "{why}"))
    }
}
