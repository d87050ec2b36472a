//! A TCP socket that never blocks, never raises `SIGPIPE` and knows its place in an event set.
//!
//! Dropping it leaves the set and ends the connection, even if a forked child holds a copy.

use crate::fork::Uninherited;
use derive_more::{Deref, DerefMut};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};
use smallvec::SmallVec;
use socket2::{Domain, Type};
use std::io::{self, ErrorKind::Interrupted, ErrorKind::WouldBlock};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use ucs::event::{EventSet, Watched, failed};
use ucs::{Result, View, ViewMut};

/// Where a stream's bytes come from.
pub trait Source {
    /// Moves what has arrived to `to`, which is not empty. Zero means that nothing has; the end of
    /// the stream is an error.
    fn receive(&self, to: ViewMut<'_>) -> io::Result<usize>;

    /// The same into one range after another. This default fills only the first.
    fn receive_list(&self, to: &[ViewMut<'_>]) -> io::Result<usize> {
        self.receive(to[0])
    }
}

/// Gives `call` a message of as many of these ranges as Linux takes.
fn with_message<'a>(
    ranges: impl Iterator<Item = View<'a>>,
    call: impl FnOnce(&mut libc::msghdr) -> isize,
) -> isize {
    let vector = |range: View<'_>| libc::iovec {
        iov_base: range.as_ptr().cast_mut().cast(),
        iov_len: range.len(),
    };
    let ranges = ranges.take(libc::UIO_MAXIOV as usize);
    let mut parts: SmallVec<[_; 258]> = ranges.map(vector).collect();
    // SAFETY: `msghdr` is plain data, for which zeroes are valid.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), parts.len() as _);
    call(&mut message)
}

/// The count that a read returned.
#[inline]
fn received(count: isize) -> io::Result<usize> {
    match count {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        count => moved(count),
    }
}

/// It derefs to its place in the event set, and from there to the options that `socket2` knows.
#[derive(Deref, DerefMut)]
pub struct Socket(Watched<Uninherited>);

/// The count that a read or write returned, with "not now" as zero.
#[inline]
fn moved(count: isize) -> io::Result<usize> {
    usize::try_from(count).or_else(|_| match io::Error::last_os_error() {
        cause if matches!(cause.kind(), WouldBlock | Interrupted) => Ok(0),
        cause => Err(cause),
    })
}

/// The value of any socket's option. It is an error if the kernel's is shorter than a `T`.
///
/// # Safety
/// Zeroes, and whatever the kernel writes for this option, are valid for `T`.
pub unsafe fn read_option<T>(fd: BorrowedFd<'_>, level: i32, name: i32) -> io::Result<T> {
    // SAFETY: `value` has room for `len` bytes, and the caller vouches for what it then holds.
    unsafe {
        let (mut value, mut len) = (std::mem::zeroed::<T>(), size_of::<T>() as u32);
        let start = (&raw mut value).cast();
        match libc::getsockopt(fd.as_raw_fd(), level, name, start, &mut len) {
            0 if len as usize == size_of::<T>() => Ok(value),
            0 => Err(io::ErrorKind::Unsupported.into()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// An IPv4 address as such, even if it came through an IPv6 socket.
fn plain(address: socket2::SockAddr) -> io::Result<SocketAddr> {
    let mut address = address.as_socket().ok_or(io::ErrorKind::Unsupported)?;
    address.set_ip(address.ip().to_canonical());
    Ok(address)
}

impl Socket {
    /// A socket of the family of `address`.
    pub fn new(address: SocketAddr, events: &Arc<EventSet>) -> io::Result<Self> {
        let (domain, kind) = (Domain::for_address(address), Type::STREAM.nonblocking());
        let raw = Uninherited::open(|| socket2::Socket::new(domain, kind, None))?;
        Ok(Self(Watched::new(raw, events)))
    }

    /// A listening socket. `[::]` takes IPv4 too.
    pub fn listen(address: SocketAddr, events: &Arc<EventSet>) -> io::Result<Self> {
        let socket = Self::new(address, events)?;
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        // The kernel cuts this down to its own limit.
        socket.0.listen(i32::MAX)?;
        Ok(socket)
    }

    pub fn accept(&self) -> io::Result<Self> {
        let flags = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        let raw = Uninherited::open(|| Ok(self.accept4(flags)?.0))?;
        Ok(Self(Watched::new(raw, self.events())))
    }

    /// Starts to connect. Sends take nothing until that has worked, and fail if it has not.
    pub fn connect(&self, address: SocketAddr) -> io::Result<()> {
        match self.0.connect(&address.into()) {
            Err(cause) if cause.raw_os_error() == Some(libc::EINPROGRESS) => Ok(()),
            other => other,
        }
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        plain(self.0.local_addr()?)
    }

    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        plain(self.0.peer_addr()?)
    }

    /// Sets a TCP option that only improves matters, and that a kernel may lack.
    pub fn suggest(&self, option: i32, value: i32) {
        let (fd, start) = (self.as_raw_fd(), (&raw const value).cast());
        // SAFETY: the descriptor is open, and `value` is readable for its 4 bytes.
        unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, option, start, 4) };
    }

    /// The first `N` words of an option's value, if the kernel has that many.
    pub fn inspect<const N: usize>(&self, level: i32, option: i32) -> Option<[u32; N]> {
        // SAFETY: any bytes are valid for words.
        unsafe { read_option(self.as_fd(), level, option) }.ok()
    }

    /// Writes as much of the parts as has room.
    #[inline]
    pub fn send(&self, first: &[u8], rest: &[View<'_>]) -> io::Result<usize> {
        let fd = self.as_raw_fd();
        if rest.is_empty() {
            // SAFETY: the descriptor is open, and the slice is readable.
            return moved(unsafe {
                libc::send(fd, first.as_ptr().cast(), first.len(), libc::MSG_NOSIGNAL)
            });
        }
        let parts = [first.into()].into_iter().chain(rest.iter().copied());
        // SAFETY: the descriptor is open, and the kernel only reads the views.
        moved(with_message(parts, |it| unsafe {
            libc::sendmsg(fd, it, libc::MSG_NOSIGNAL)
        }))
    }

    /// Writes a few KiB to a connection that has sent nothing yet, where they always fit.
    pub fn send_whole(&self, bytes: &[u8]) -> Result<()> {
        match self.send(bytes, &[]) {
            Ok(sent) if sent == bytes.len() => Ok(()),
            Ok(_) => Err(io::Error::from_raw_os_error(libc::ENOBUFS)),
            Err(cause) => Err(cause),
        }
        .map_err(failed("answer the peer"))
    }

    /// Throws away what has arrived, and says whether more can come.
    pub fn discard_input(&self) -> bool {
        let mut spare = [0u8; 4096];
        let mut reads = (0..4096).map(|_| net::recv(self.as_fd(), &mut spare, RecvFlags::TRUNC));
        let last = reads.find(|read| !matches!(read, Ok((_, 1..))));
        matches!(last, None | Some(Err(Errno::AGAIN | Errno::INTR)))
    }

    /// The free and the total bytes of the send buffer, the kernel's bookkeeping included.
    pub fn send_buffer(&self) -> Option<(usize, usize)> {
        let [_, _, _, size, _, used] = self.inspect(libc::SOL_SOCKET, libc::SO_MEMINFO)?;
        Some((size.saturating_sub(used) as usize, size as usize))
    }

    /// Whether the kernel holds written bytes that the peer has not acknowledged.
    pub fn has_unacknowledged(&self) -> bool {
        self.has_queued(libc::TIOCOUTQ)
    }

    /// Whether the kernel holds written bytes that it has not sent.
    pub fn has_unsent(&self) -> bool {
        self.has_queued(libc::SIOCOUTQNSD as libc::Ioctl)
    }

    fn has_queued(&self, request: libc::Ioctl) -> bool {
        let mut bytes: libc::c_int = 0;
        // SAFETY: the descriptor is open, and both requests write one `int`.
        unsafe { libc::ioctl(self.as_raw_fd(), request, &mut bytes) };
        bytes > 0
    }

    /// Ends the connection. What has arrived can still be read, and then the stream ends.
    pub fn shut_down(&self) {
        // It fails only if the connection has ended already.
        let _ = self.shutdown(Shutdown::Both);
    }
}

impl Source for Socket {
    #[inline]
    fn receive(&self, to: ViewMut<'_>) -> io::Result<usize> {
        // SAFETY: the descriptor is open, and the view is writable for its length.
        received(unsafe { libc::recv(self.as_raw_fd(), to.as_ptr().cast(), to.len(), 0) })
    }

    fn receive_list(&self, to: &[ViewMut<'_>]) -> io::Result<usize> {
        let parts = to.iter().map(|range| range.view());
        // SAFETY: the descriptor is open, and each view is writable for its length.
        received(with_message(parts, |it| unsafe {
            libc::recvmsg(self.as_raw_fd(), it, 0)
        }))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // Closing with unread input resets the connection, and destroys what has not left yet.
        self.discard_input();
        self.shut_down();
    }
}
