//! A link's Unix socket: packets with a descriptor each, and who is at the other end.
//!
//! No call waits or raises `SIGPIPE`. A packet is looked at before it is consumed, so one whose
//! descriptor cannot be taken yet is not lost.

use super::address::FLAGS;
use super::message::{MAX_LEN, Message, USUAL_LEN};
use crate::inet::socket::read_option;
use derive_more::{Deref, DerefMut};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketType};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use ucs::event::{EventSet, Watched, failed, leaves_free};
use ucs::memory::SharedFile;
use ucs::{Error, ErrorKind, Result, error};

/// What became of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Passed {
    Yes,
    /// The socket is full. It turns writable when it no longer is.
    Full,
    /// This user has too many descriptors on their way. Nothing announces the end of that.
    Crowded,
    /// The peer has closed or left its end.
    Gone,
    /// There is no socket, and none is to be had now.
    Later,
}

/// What is at the head of a socket's queue.
pub enum Next {
    Nothing,
    End,
    /// A message with its file, or why there is none.
    Message(Message, Attachment),
}

pub enum Attachment {
    None,
    /// The kernel had no descriptor to give it.
    Withheld,
    File(OwnedFd),
}

impl Attachment {
    pub fn open(self) -> Result<SharedFile> {
        match self {
            Self::None => Err(error!(
                Malformed,
                "the peer sent no descriptor, but one was due"
            )),
            Self::Withheld => Err(failed("receive shared memory")(Errno::MFILE)),
            Self::File(fd) => SharedFile::adopt(fd),
        }
    }
}

/// A connected socket. Dropping it ends the connection, even if a forked child has a copy.
#[derive(Deref, DerefMut)]
pub struct Socket {
    #[deref]
    #[deref_mut]
    fd: Watched<OwnedFd>,
    /// Whether we have left it, and whether the peer has been found to take nothing more.
    pub leaving: bool,
    pub deaf: bool,
    /// Whether its input was shut before it had a link.
    pub hushed: bool,
}

impl Socket {
    pub fn new(fd: OwnedFd, events: &Arc<EventSet>) -> Self {
        Self {
            fd: Watched::new(fd, events),
            leaving: false,
            deaf: false,
            hushed: false,
        }
    }

    /// Whether half of the process's descriptors were in use when it was made.
    pub fn is_scarce(&self) -> bool {
        !leaves_free(self.as_fd(), 2)
    }

    /// Takes nothing more, if the peer can be told. What it has sent is still to be read.
    pub fn leave(&mut self) {
        if !self.leaving && matches!(self.send(&Message::Leave, None), Ok(Passed::Yes)) {
            self.shut(Shutdown::Read);
            self.leaving = true;
        }
    }

    /// Two sockets that are connected to each other.
    pub fn pair(events: &Arc<EventSet>) -> Result<[Self; 2]> {
        let fds = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None);
        let (one, other) = fds.map_err(failed("open a socket"))?;
        Ok([one, other].map(|fd| Self::new(fd, events)))
    }

    /// Ends one direction. What was sent before can still be read.
    pub fn shut(&self, how: Shutdown) {
        // It cannot fail on a Unix socket.
        let _ = net::shutdown(self, how);
    }

    pub fn send(&self, message: &Message, file: Option<&SharedFile>) -> Result<Passed> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let fd = file.map(AsFd::as_fd);
        if fd.is_some() {
            control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
        }
        let bytes = message.encode();
        let parts = [IoSlice::new(&bytes)];
        match net::sendmsg(self, &parts, &mut control, SendFlags::NOSIGNAL) {
            Ok(_) => Ok(Passed::Yes),
            Err(Errno::AGAIN) => Ok(Passed::Full),
            Err(Errno::TOOMANYREFS) => Ok(Passed::Crowded),
            Err(Errno::PIPE | Errno::CONNRESET | Errno::NOTCONN) => Ok(Passed::Gone),
            Err(cause) => Err(failed("write to the peer's socket")(cause)),
        }
    }

    /// Tells the peer why the connection ends, and says whether it still listens.
    pub fn refuse(&self, cause: &Error) -> bool {
        matches!(self.send(&Message::refusal(cause), None), Ok(Passed::Yes))
    }

    /// Looks at the next packet, and leaves it there.
    pub fn peek(&self) -> Result<Next> {
        self.peek_into(&mut [0; USUAL_LEN])
    }

    fn peek_into(&self, bytes: &mut [u8]) -> Result<Next> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
        let mut parts = [IoSliceMut::new(bytes)];
        let mut receive = || past_reset(|| net::recvmsg(self, &mut parts, &mut control, flags));
        // Linux looks at the queue and then for the end, and so may miss the packets in between.
        let first = receive();
        let ends = matches!(&first, Ok(got) if got.bytes == 0);
        let got = match if ends { receive() } else { first } {
            Ok(got) if got.bytes == 0 => return Ok(Next::End),
            Ok(got) => got,
            Err(Errno::AGAIN) => return Ok(Next::Nothing),
            Err(cause) => return Err(failed("read from the peer's socket")(cause)),
        };
        if got.flags.contains(ReturnFlags::TRUNC) && bytes.len() < MAX_LEN {
            return self.peek_into(&mut vec![0; MAX_LEN]);
        }
        let mut attachment = match got.flags.contains(ReturnFlags::CTRUNC) {
            true => Attachment::Withheld,
            false => Attachment::None,
        };
        for part in control.drain() {
            if let RecvAncillaryMessage::ScmRights(fds) = part {
                fds.for_each(|fd| attachment = Attachment::File(fd));
            }
        }
        Message::parse(&bytes[..got.bytes]).map(|message| Next::Message(message, attachment))
    }

    /// Throws the next packet away. Says whether there was one, or `None` at the end.
    pub fn consume(&self) -> Option<bool> {
        match past_reset(|| net::recv(self, &mut [0u8; 1], RecvFlags::empty())) {
            Ok((1.., _)) => Some(true),
            Err(Errno::AGAIN) => Some(false),
            _ => None,
        }
    }

    /// The peer's process, or zero if that has no id in our namespace.
    pub fn pid(&self) -> i32 {
        self.credentials().map_or(0, |peer| peer.pid)
    }

    /// The peer's process and user, as numbered in our namespaces.
    pub fn credentials(&self) -> Result<libc::ucred> {
        // SAFETY: this option yields a `ucred`, for which any bytes are valid.
        unsafe { read_option(self.as_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED) }
            .map_err(failed("identify the peer"))
    }
}

/// A peer that closes with packets unread causes one reset, ahead of the packets that it sent.
fn past_reset<T>(mut receive: impl FnMut() -> rustix::io::Result<T>) -> rustix::io::Result<T> {
    match receive() {
        Err(Errno::CONNRESET) => receive(),
        other => other,
    }
}

/// The error that a peer's refusal stands for.
pub fn refused(kind: ErrorKind, why: &str) -> Error {
    Error::new(kind, format_args!("the peer ended the connection: {why}"))
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.shut(Shutdown::Both);
    }
}
