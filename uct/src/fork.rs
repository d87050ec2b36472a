//! Sockets and devices that a forked child does not keep open.
//!
//! A peer learns of our death when our sockets close or our queues stop answering, and a child's copies
//! would prevent that. So `fork` swaps the child's copies for a socket that leads nowhere. Their numbers
//! stay taken, which lets the child drop what it inherited.

use std::cell::Cell;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once};

type Marks = MutexGuard<'static, Vec<bool>>;

/// Whether each descriptor number is one that a child must not keep. It is locked throughout a `fork`.
static MARKS: Mutex<Vec<bool>> = Mutex::new(Vec::new());

thread_local! {
    /// It has no destructor, so a thread that is ending can still fork.
    static FORKING: Cell<Option<ManuallyDrop<Marks>>> = const { Cell::new(None) };
}

fn marks() -> Marks {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the handlers do not unwind, and libc forgets them if this library is unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
    ucs::sync::lock(&MARKS)
}

fn set(marks: &mut Marks, fd: RawFd, mark: bool) {
    let len = marks.len().max(fd as usize + 1);
    marks.resize(len, false);
    marks[fd as usize] = mark;
}

/// Marks a descriptor that something else owns.
///
/// # Safety
/// The mark is taken back before it is closed, and no child relies on it or on a mapping of its file.
#[cfg(any(test, feature = "verbs", feature = "verbs-dlopen"))]
pub unsafe fn mark(fd: BorrowedFd<'_>, mark: bool) {
    set(&mut marks(), fd.as_raw_fd(), mark);
}

extern "C" fn before_fork() {
    FORKING.set(Some(ManuallyDrop::new(marks())));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(mut marks) = FORKING.take().map(ManuallyDrop::into_inner) else {
        return;
    };
    let marked = (0..marks.len() as RawFd).filter(|&fd| marks[fd as usize]);
    // SAFETY: no call takes a pointer. A marked number is open and its owner has agreed to the swap. The
    // only thread takes it again at once if it has to be freed for `nowhere`, which is otherwise ours to close.
    unsafe {
        let facts = (marked.clone()).flat_map(|fd| rustix::fs::fstat(BorrowedFd::borrow_raw(fd)));
        // What is no socket is a device, whose mappings keep it open too.
        let devices = facts.filter(|it| it.st_mode & libc::S_IFMT != libc::S_IFSOCK);
        let files = Vec::from_iter(devices.map(|it| (it.st_dev, it.st_ino)));
        let open = || libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        let mut nowhere = open();
        if nowhere < 0
            && io::Error::last_os_error().raw_os_error() == Some(libc::EMFILE)
            && let Some(first) = marked.clone().next()
            && limit.is_none_or(|it| (first as u64) < it)
        {
            libc::close(first);
            nowhere = open();
        }
        for fd in marked.clone().filter(|&fd| nowhere >= 0 && fd != nowhere) {
            libc::dup3(nowhere, fd, libc::O_CLOEXEC);
        }
        if marked.clone().all(|fd| fd != nowhere) {
            libc::close(nowhere);
        }
        if !files.is_empty() {
            blank_mappings(&files);
        }
    }
    // The child may close all numbers and use them again before it forks in turn.
    marks.clear();
}

/// Puts plain memory in the place of each mapping of these files, which are given by device and inode.
///
/// # Safety
/// Nothing relies on what those hold. A device's are the parent's doorbells and queues, whichever library made them.
unsafe fn blank_mappings(files: &[(u64, u64)]) {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let number = |text: &str| usize::from_str_radix(text, 16).ok();
    let pair = |text: &str, mark| {
        let (first, second) = text.split_once(mark)?;
        number(first).zip(number(second))
    };
    let range_of = |line: &str| {
        let mut columns = line.split(' ');
        let (range, (major, minor)) = (pair(columns.next()?, '-')?, pair(columns.nth(2)?, ':')?);
        let device = rustix::fs::makedev(major as u32, minor as u32);
        (files.contains(&(device, columns.next()?.parse().ok()?))).then_some(range)
    };
    for (start, end) in String::from_utf8_lossy(&maps).lines().filter_map(range_of) {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let kind = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: the caller gives the range up, and it stays mapped.
        unsafe { libc::mmap(start as _, end - start, access, kind, -1, 0) };
    }
}

/// Owns a socket that, in a forked child, is connected to nothing.
#[derive(derive_more::Deref)]
#[deref(forward)]
pub struct Uninherited(ManuallyDrop<socket2::Socket>);

impl Uninherited {
    /// No `fork` comes between `open`, which must not block, and the marking of its result.
    pub fn open(open: impl FnOnce() -> io::Result<socket2::Socket>) -> io::Result<Self> {
        let mut marks = marks();
        let socket = open()?;
        set(&mut marks, socket.as_raw_fd(), true);
        Ok(Self(ManuallyDrop::new(socket)))
    }
}

impl AsFd for Uninherited {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        let mut marks = marks();
        set(&mut marks, self.0.as_raw_fd(), false);
        // SAFETY: the socket is not used again. It closes under the lock, so no child gets a copy.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::wait_until;
    use rustix::fs::{FlockOperation::NonBlockingLockExclusive, flock};
    use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
    use ucs::memory::SharedFile;

    /// A lock lasts, as a device's queues do, until the last descriptor and mapping of its file have gone.
    #[test]
    fn a_child_keeps_neither_the_descriptor_nor_the_mappings_of_a_device() {
        let original = SharedFile::create(c"device", 4096).unwrap();
        let device = SharedFile::open(original.location().unwrap()).unwrap();
        // SAFETY: the mark is taken back below, and the child only sleeps.
        unsafe { mark(device.as_fd(), true) };
        flock(&device, NonBlockingLockExclusive).unwrap();
        let mapping = device.map(0, 4096, None).unwrap();
        // SAFETY: the child only sleeps, and ends without running anything.
        let child = unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::sleep(120);
                libc::_exit(0);
            }
            Pid::from_raw(child).unwrap()
        };
        // SAFETY: this mark does nothing.
        unsafe { mark(device.as_fd(), false) };
        drop((device, mapping));
        wait_until(|| flock(&original, NonBlockingLockExclusive).is_ok());
        kill_process(child, Signal::KILL).unwrap();
        waitpid(Some(child), WaitOptions::empty()).unwrap();
    }
}
