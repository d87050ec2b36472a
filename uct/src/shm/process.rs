//! The processes behind sockets: whether they are our user's, and when they end.
//!
//! A link may have no socket, or one that the peer's forked child holds too. Where the kernel has
//! process descriptors (Linux 5.3; across PID namespaces, 6.5) those report a death.

use super::socket::Socket;
use super::wire::gone;
use crate::{accept, inet::socket::read_option};
use foldhash::HashMap;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, geteuid, pidfd_open};
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use ucs::event::{Interest, Watched, failed, wait_readable};
use ucs::sync::lock;
use ucs::{Result, error};

/// Checks that the other end of `socket` belongs to our user.
pub fn check_user(socket: &Socket) -> Result<()> {
    let (theirs, ours) = (socket.credentials()?.uid, geteuid().as_raw());
    let why = match u64::from(theirs) == UNMAPPED.load(Relaxed) {
        true => "the peer's user has no id in this user namespace".into(),
        false if theirs != ours => format!("the two sides run as users {ours} and {theirs}"),
        false => return Ok(()),
    };
    let rule = "memory is shared only within one user";
    Err(error!(PermissionDenied, "{why}, and {rule}"))
}

/// The one id as which all users show that our namespace does not map, and which so proves nothing; or no id.
static UNMAPPED: AtomicU64 = AtomicU64::new(65534);

/// Finds that id, which takes a descriptor.
pub fn learn_users() {
    let read = std::fs::read_to_string;
    if let Ok(map) = read("/proc/self/uid_map") {
        let overflow = read("/proc/sys/kernel/overflowuid").unwrap_or_default();
        let maps_all = map.split_whitespace().eq(["0", "0", "4294967295"]);
        let id = overflow.trim().parse().unwrap_or(65534);
        UNMAPPED.store(if maps_all { u64::MAX } else { id }, Relaxed);
    }
}

/// A watched process, and its event token.
pub struct Process(pub Watched<Arc<OwnedFd>>, pub u64);

/// By process id, the descriptors that the workers of a context share.
pub type Descriptors = Mutex<HashMap<i32, Weak<OwnedFd>>>;

/// The processes that a lane watches. Their tokens are above the accept queue's.
pub struct Processes {
    descriptors: Arc<Descriptors>,
    by_pid: HashMap<i32, Weak<Process>>,
    made: u64,
}

/// What `table` has for a process that lives, or else a new entry.
fn shared<T>(
    table: &mut HashMap<i32, Weak<T>>,
    pid: i32,
    has_ended: impl Fn(&T) -> bool,
    make: impl FnOnce() -> Result<T>,
) -> Result<Arc<T>> {
    // Zero stands for any process outside our namespace, and a dead one's id may be reused.
    let known = table.get(&pid).and_then(Weak::upgrade);
    if let Some(known) = known.filter(|known| pid != 0 && !has_ended(known)) {
        return Ok(known);
    }
    if table.len() == table.capacity() {
        table.retain(|_, known| known.strong_count() > 0);
    }
    let made = Arc::new(make()?);
    table.insert(pid, Arc::downgrade(&made));
    Ok(made)
}

impl Processes {
    pub fn new(descriptors: Arc<Descriptors>) -> Self {
        Self {
            descriptors,
            by_pid: HashMap::default(),
            made: 0,
        }
    }

    /// Watches the process `pid`, which is behind `socket`. If that has ended, the error is `PeerFailed`.
    pub fn watch(&mut self, socket: &Socket, pid: i32) -> Result<Arc<Process>> {
        let has_ended = |fd: &OwnedFd| wait_readable(fd.as_fd(), Some(Duration::ZERO));
        let descriptor = || match open(socket, pid) {
            Err(Errno::SRCH) => Err(gone()),
            other => other.map_err(failed("watch a process")),
        };
        let watched = || {
            let fd = shared(&mut lock(&self.descriptors), pid, has_ended, descriptor)?;
            self.made += 1;
            let (mut fd, token) = (Watched::new(fd, socket.events()), accept::TOKEN + self.made);
            fd.watch(Interest::Read, token).map(|()| Process(fd, token))
        };
        shared(&mut self.by_pid, pid, |it| has_ended(&it.0), watched)
    }
}

fn open(socket: &Socket, pid: i32) -> rustix::io::Result<OwnedFd> {
    // SAFETY: this option yields an integer.
    match unsafe { read_option(socket.as_fd(), libc::SOL_SOCKET, libc::SO_PEERPIDFD) } {
        // SAFETY: it is a new descriptor, closed on exec, that nobody owns.
        Ok(fd) => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
        Err(cause) if cause.raw_os_error() == Some(libc::ESRCH) => Err(Errno::SRCH),
        Err(_) => pidfd_open(Pid::from_raw(pid).ok_or(Errno::NOSYS)?, PidfdFlags::empty()),
    }
}
