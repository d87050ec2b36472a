//! Where a lane listens, and how to get there.
//!
//! Its first socket has an abstract name, which only its own network namespace sees. A process that can
//! open its `/proc` entry reaches a second one, whose file has been removed: so neither leaves anything
//! behind. Only for containers that share nothing but `/dev/shm` does that file keep its name.
//! Both names have a fixed prefix, so no other service can be dialled.

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;
use ucs::event::failed;
use ucs::{Result, error};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
pub const BACKLOG: usize = 4096;
const PREFIX: &str = "rucx-shm-";
const FOLDER: &str = "/dev/shm";

/// In the byte order of the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Address {
    pub name: u64,
    /// The process, and its descriptor for the second socket's file; or zeroes.
    pub pid: u32,
    pub fd: u32,
}

fn socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
        .map_err(failed("open a socket"))
}

fn open_path(path: &str) -> rustix::io::Result<OwnedFd> {
    fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
}

/// Whether this process has the host's IPC namespace and not its PID namespace. Linux fixes their numbers.
pub fn shares_only_ipc() -> bool {
    let number = |kind| std::fs::metadata(format!("/proc/self/ns/{kind}")).map(|it| it.ino());
    matches!((number("ipc"), number("pid")), (Ok(0xEFFF_FFFF), Ok(pid)) if pid != 0xEFFF_FFFC)
}

/// Removes the names that killed workers have left. A new one may be about to be listened on.
pub fn sweep() {
    for entry in std::fs::read_dir(FOLDER).into_iter().flatten().flatten() {
        let modified = entry.metadata().and_then(|it| it.modified());
        let age = modified.map(|it| it.elapsed());
        if entry.file_name().to_string_lossy().starts_with(PREFIX)
            && matches!(age, Ok(Ok(age)) if age > Duration::from_secs(60))
            && let (Ok(fd), Ok(name)) = (socket(), SocketAddrUnix::new(entry.path()))
            && net::connect(&fd, &name) == Err(Errno::CONNREFUSED)
        {
            let _ = fs::unlink(entry.path());
        }
    }
}

impl Address {
    fn label(&self) -> String {
        format!("{PREFIX}{:016x}", self.name)
    }

    /// Of the second socket's file, while that has a name.
    pub fn path(&self) -> String {
        format!("{FOLDER}/{}", self.label())
    }

    /// A new socket, and the abstract name.
    pub fn unconnected(&self) -> Result<(OwnedFd, SocketAddrUnix)> {
        let name = SocketAddrUnix::new_abstract_name(self.label().as_bytes());
        Ok((socket()?, name.map_err(failed("name a socket"))?))
    }

    /// The first socket.
    pub fn listen(&self) -> Result<OwnedFd> {
        let (fd, name) = self.unconnected()?;
        net::bind(&fd, &name).map_err(failed("bind a socket"))?;
        net::listen(&fd, BACKLOG as i32).map_err(failed("listen on a socket"))?;
        Ok(fd)
    }

    /// The second socket and its file, which the address names from now on.
    pub fn listen_again(&mut self, named: bool) -> Result<(OwnedFd, OwnedFd)> {
        let (fd, path) = (socket()?, self.path());
        let bound = SocketAddrUnix::new(&*path).and_then(|name| net::bind(&fd, &name));
        bound.map_err(failed("bind a socket in /dev/shm"))?;
        let file = open_path(&path);
        let removed = (!named || file.is_err()).then(|| fs::unlink(&*path));
        let file = (removed.transpose().and(file)).map_err(failed("hold a socket's file"))?;
        net::listen(&fd, BACKLOG as i32).map_err(failed("listen on a socket"))?;
        (self.pid, self.fd) = (std::process::id(), file.as_raw_fd() as u32);
        Ok((fd, file))
    }

    /// The second socket's file. In another PID namespace the numbers may name anything.
    fn file(&self) -> Result<Option<OwnedFd>> {
        let file = match open_path(&format!("/proc/{}/fd/{}", self.pid, self.fd)) {
            Err(cause @ (Errno::MFILE | Errno::NFILE)) => {
                Err(failed("find the peer's socket")(cause))?
            }
            found => found.ok(),
        };
        let removed = format!("/{} (deleted)", self.label());
        Ok(file.filter(|file| {
            let name = fs::readlink(format!("/proc/self/fd/{}", file.as_raw_fd()), []);
            name.is_ok_and(|name| name.as_bytes().ends_with(removed.as_bytes()))
        }))
    }

    /// Connects to either socket, unless its backlog is full.
    pub fn dial(&self) -> Result<Option<OwnedFd>> {
        let (fd, name) = self.unconnected()?;
        let mut outcome = net::connect(&fd, &name);
        if outcome == Err(Errno::CONNREFUSED) {
            let file = self.file()?;
            let held = (file.as_ref()).map(|it| format!("/proc/self/fd/{}", it.as_raw_fd()));
            let name = SocketAddrUnix::new(held.unwrap_or_else(|| self.path()));
            outcome = name.and_then(|name| net::connect(&fd, &name));
        }
        match outcome {
            Ok(()) => Ok(Some(fd)),
            Err(Errno::AGAIN | Errno::INTR) => Ok(None),
            Err(Errno::CONNREFUSED | Errno::NOENT | Errno::ACCESS | Errno::NOTDIR) => Err(error!(
                Unreachable,
                "the peer's socket is not there: its worker has ended, or is in another network namespace and its /proc entry is closed to us; with a shared /dev/shm, set UCX_POSIX_USE_PROC_LINK=n"
            )),
            Err(cause) => Err(failed("connect to the peer's socket")(cause)),
        }
    }
}
