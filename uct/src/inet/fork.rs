//! Sockets that a forked child does not keep open.
//!
//! A peer learns of our death when our sockets close, and a child's copies would prevent that. So
//! `fork` swaps the child's copies for a socket that leads nowhere. Their numbers stay taken, which
//! lets the child drop what it inherited.

use std::cell::Cell;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

type Marks = MutexGuard<'static, Vec<bool>>;

/// Whether each descriptor number belongs to an [`Uninherited`]. It is locked throughout a `fork`.
static MARKS: Mutex<Vec<bool>> = Mutex::new(Vec::new());

thread_local! {
    /// It has no destructor, so a thread that is ending can still fork.
    static FORKING: Cell<Option<ManuallyDrop<Marks>>> = const { Cell::new(None) };
}

fn marks() -> Marks {
    MARKS.lock().unwrap_or_else(PoisonError::into_inner)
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
    // SAFETY: no call takes a pointer. A marked number is open, its owner has agreed to the swap,
    // and `dup3` never leaves it free. `nowhere` is ours to close.
    unsafe {
        let nowhere = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
        if nowhere >= 0 {
            for fd in (0..marks.len()).filter(|&fd| marks[fd]) {
                libc::dup3(nowhere, fd as i32, libc::O_CLOEXEC);
            }
            libc::close(nowhere);
        }
    }
    // The child may close all numbers and use them again before it forks in turn.
    marks.clear();
}

/// Owns a socket that, in a forked child, is connected to nothing.
#[derive(derive_more::Deref)]
#[deref(forward)]
pub struct Uninherited(ManuallyDrop<socket2::Socket>);

impl Uninherited {
    /// No `fork` comes between `open`, which must not block, and the marking of its result.
    pub fn open(open: impl FnOnce() -> io::Result<socket2::Socket>) -> io::Result<Self> {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers do not unwind, and libc forgets them if this library is unloaded.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        let mut marks = marks();
        let socket = open()?;
        let fd = socket.as_raw_fd() as usize;
        if marks.len() <= fd {
            marks.resize(fd + 1, false);
        }
        marks[fd] = true;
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
        if let Some(mark) = marks.get_mut(self.0.as_raw_fd() as usize) {
            *mark = false;
        }
        // SAFETY: the socket is not used again. It closes under the lock, so no child gets a copy.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}
