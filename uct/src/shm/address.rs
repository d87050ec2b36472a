//! Where a lane listens, and how to get there.
//!
//! Its first socket has an abstract name, which only its own network namespace sees. A process that can
//! open its `/proc` entry reaches a second one, whose file has been removed: so neither leaves anything
//! behind. Both names have a fixed prefix, so no other service can be dialled.

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use std::os::fd::{AsRawFd, OwnedFd};
use ucs::event::failed;
use ucs::{Result, error};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
pub const BACKLOG: usize = 4096;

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

impl Address {
    fn label(&self) -> String {
        format!("rucx-shm-{:016x}", self.name)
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
    pub fn listen_again(&mut self) -> Result<(OwnedFd, OwnedFd)> {
        let (fd, path) = (socket()?, format!("/dev/shm/{}", self.label()));
        let bound = SocketAddrUnix::new(&*path).and_then(|name| net::bind(&fd, &name));
        bound.map_err(failed("bind a socket in /dev/shm"))?;
        let file = open_path(&path);
        let file = (fs::unlink(&*path).and(file)).map_err(failed("hold a socket's file"))?;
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
        if outcome == Err(Errno::CONNREFUSED)
            && let Some(file) = self.file()?
        {
            let name = SocketAddrUnix::new(format!("/proc/self/fd/{}", file.as_raw_fd()));
            outcome = name.and_then(|name| net::connect(&fd, &name));
        }
        match outcome {
            Ok(()) => Ok(Some(fd)),
            Err(Errno::AGAIN | Errno::INTR) => Ok(None),
            Err(Errno::CONNREFUSED | Errno::NOENT) => Err(error!(
                Unreachable,
                "the peer's socket is not there: its worker has ended, or is in another network namespace and its /proc entry is closed to us"
            )),
            Err(cause) => Err(failed("connect to the peer's socket")(cause)),
        }
    }
}
