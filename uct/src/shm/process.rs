//! The processes behind sockets: whether they are our user's, and when they end.
//!
//! A socket alone does not report the death of a peer whose forked child still holds it. Where the
//! kernel has process descriptors (Linux 5.3; across PID namespaces, 6.5) those report it.

use super::socket::Socket;
use rustix::io::Errno;
use rustix::net::Shutdown;
use rustix::process::{Pid, PidfdFlags, geteuid, pidfd_open};
use std::collections::HashMap;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;
use ucs::event::{EventSet, Interest, wait_readable};
use ucs::{Result, error};

/// Event tokens from here up stand for processes.
pub const FIRST_TOKEN: u64 = 1 << 33;

/// Checks that the other end of `socket` belongs to our user.
pub fn check_user(socket: &Socket) -> Result<()> {
    let (theirs, ours) = (socket.credentials()?.uid, geteuid().as_raw());
    if may_be_unmapped(theirs) {
        return Err(error!(
            PermissionDenied,
            "the peer's user has no id in this user namespace, and memory is shared only within one user"
        ));
    }
    if theirs != ours {
        return Err(error!(
            PermissionDenied,
            "the two sides run as users {ours} and {theirs}, and memory is shared only within one user"
        ));
    }
    Ok(())
}

/// All users that a namespace does not map show as one overflow id, which proves nothing.
fn may_be_unmapped(uid: u32) -> bool {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let overflow = read("/proc/sys/kernel/overflowuid")
        .trim()
        .parse()
        .unwrap_or(65534);
    uid == overflow
        && !read("/proc/self/uid_map")
            .split_whitespace()
            .eq(["0", "0", "4294967295"])
}

/// A watched process.
pub struct Process {
    fd: OwnedFd,
    events: Arc<EventSet>,
    pub token: u64,
}

impl Process {
    /// Stops its events, which would repeat for ever once it has ended.
    pub fn unwatch(&self) {
        self.events.remove(self.fd.as_fd());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.unwatch();
    }
}

/// Gives all sockets to one process the same descriptor.
#[derive(Default)]
pub struct Processes {
    by_pid: HashMap<i32, Weak<Process>>,
    made: u64,
}

impl Processes {
    /// Watches the process behind `socket`, if that can be done.
    pub fn watch(&mut self, socket: &mut Socket, events: &Arc<EventSet>) {
        let Ok(libc::ucred { pid, .. }) = socket.credentials() else {
            return;
        };
        if pid as u32 == std::process::id() {
            return;
        }
        // Zero stands for any process outside our namespace, and a dead one's id may be reused.
        let known = self.by_pid.get(&pid).and_then(Weak::upgrade);
        socket.process = known
            .filter(|known| pid != 0 && !wait_readable(known.fd.as_fd(), Some(Duration::ZERO)));
        if socket.process.is_some() {
            return;
        }
        let token = FIRST_TOKEN + self.made;
        match open(socket, pid) {
            Ok(fd) if events.add(fd.as_fd(), Interest::Read, token).is_ok() => {
                let process = Arc::new(Process {
                    fd,
                    events: events.clone(),
                    token,
                });
                self.made += 1;
                if self.by_pid.len() == self.by_pid.capacity() {
                    self.by_pid.retain(|_, known| known.strong_count() > 0);
                }
                self.by_pid.insert(pid, Arc::downgrade(&process));
                socket.process = Some(process);
            }
            Err(Errno::SRCH) => socket.shut(Shutdown::Read),
            _ => {
                tracing::debug!("cannot watch process {pid}; only its socket will report its death")
            }
        }
    }
}

fn open(socket: &Socket, pid: i32) -> rustix::io::Result<OwnedFd> {
    // SAFETY: this option yields an integer: a new descriptor, closed on exec, that nobody owns.
    match unsafe {
        socket
            .option(libc::SO_PEERPIDFD)
            .map(|fd| OwnedFd::from_raw_fd(fd))
    } {
        Ok(fd) => Ok(fd),
        Err(cause) if cause.raw_os_error() == Some(libc::ESRCH) => Err(Errno::SRCH),
        Err(_) => pidfd_open(Pid::from_raw(pid).ok_or(Errno::NOSYS)?, PidfdFlags::empty()),
    }
}
