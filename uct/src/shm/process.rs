//! The processes behind sockets: whether they are our user's, and when they end.
//!
//! A socket alone does not report the death of a peer whose forked child still holds it. Where the
//! kernel has process descriptors (Linux 5.3; across PID namespaces, 6.5) those report it.

use super::socket::Socket;
use crate::{accept, inet::socket::read_option};
use foldhash::HashMap;
use rustix::io::Errno;
use rustix::net::Shutdown;
use rustix::process::{Pid, PidfdFlags, geteuid, pidfd_open};
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Weak};
use ucs::event::{Interest, Watched};
use ucs::{Result, error};

/// Checks that the other end of `socket` belongs to our user.
pub fn check_user(socket: &Socket) -> Result<()> {
    let (theirs, ours) = (socket.credentials()?.uid, geteuid().as_raw());
    let why = match may_be_unmapped(theirs) {
        true => "the peer's user has no id in this user namespace".into(),
        false if theirs != ours => format!("the two sides run as users {ours} and {theirs}"),
        false => return Ok(()),
    };
    let rule = "memory is shared only within one user";
    Err(error!(PermissionDenied, "{why}, and {rule}"))
}

/// All users that a namespace does not map show as one overflow id, which proves nothing.
fn may_be_unmapped(uid: u32) -> bool {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let overflow = read("/proc/sys/kernel/overflowuid").trim().parse();
    let maps_all = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    uid == overflow.unwrap_or(65534) && !maps_all(read("/proc/self/uid_map"))
}

/// A watched process, and its event token.
pub struct Process(pub Watched<OwnedFd>, pub u64);

/// Gives all sockets to one process the same descriptor. Their tokens are above the accept queue's.
#[derive(Default)]
pub struct Processes {
    by_pid: HashMap<i32, Weak<Process>>,
    made: u64,
}

impl Processes {
    /// Watches the process behind `socket`, if that can be done.
    pub fn watch(&mut self, socket: &mut Socket) {
        let Ok(libc::ucred { pid, .. }) = socket.credentials() else {
            return;
        };
        if pid as u32 == std::process::id() {
            return;
        }
        // Zero stands for any process outside our namespace, and a dead one's id may be reused.
        let known = self.by_pid.get(&pid).and_then(Weak::upgrade);
        socket.process = known.filter(|known| pid != 0 && !known.0.is_readable());
        if socket.process.is_some() {
            return;
        }
        self.made += 1;
        let token = accept::TOKEN + self.made;
        let mut fd = match open(socket, pid) {
            Ok(fd) => Some(Watched::new(fd, socket.events())),
            Err(Errno::SRCH) => return socket.shut(Shutdown::Read),
            Err(_) => None,
        };
        let Some(fd) = fd.take_if(|fd| fd.watch(Interest::Read, token).is_ok()) else {
            return ucs::log!(
                DEBUG,
                "only its socket will report the death of process {pid}"
            );
        };
        if self.by_pid.len() == self.by_pid.capacity() {
            self.by_pid.retain(|_, known| known.strong_count() > 0);
        }
        let process = socket.process.insert(Arc::new(Process(fd, token)));
        self.by_pid.insert(pid, Arc::downgrade(process));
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
