//! A link whose handshake is over: its socket, the bytes on their way in and out, and its fate.
//!
//! Whatever goes wrong shuts the socket down, so a link always ends the same way: its input is
//! read to the end, and only then is the cause reported.

use super::inbox::{End, Inbox};
use super::outbox::Outbox;
use super::spares::Spares;
use crate::inet::socket::Socket;
use crate::inet::timeout::PeerTimeout;
use crate::{Link, WorkerId};
use std::io;
use std::time::Instant;
use ucs::event::Interest;
use ucs::{Error, Result};

pub struct Connection {
    pub socket: Socket,
    pub inbox: Inbox,
    pub outbox: Outbox,
    /// Since when it has been quiet although its peer has dialled anew.
    pub doubted: Option<Instant>,
    /// Whether every poll reads it, so that the event set need not speak for its input.
    pub read_directly: bool,
    /// Whether it has had no room, and is left alone until the event set says that it has.
    pub full: bool,
    link: Link,
    peer: WorkerId,
    loopback: bool,
    fate: Option<Error>,
}

impl Connection {
    pub fn new(
        mut socket: Socket,
        link: Link,
        peer: WorkerId,
        timeout: PeerTimeout,
    ) -> Result<Self> {
        let tune = |socket: &Socket| {
            timeout.apply(socket)?;
            socket.set_tcp_user_timeout(None)?;
            socket.set_tcp_nodelay(true)?;
            socket.local_addr()
        };
        let local = tune(&socket).map_err(|cause| Error::os("set up a socket", cause))?;
        // A lower limit, which a system may set for all, would cut zcopy frames short.
        socket.suggest(libc::TCP_NOTSENT_LOWAT, i32::MAX);
        let loopback = local.ip().is_loopback();
        if loopback {
            // Loopback has no congestion, and an algorithm that paces only slows it down.
            let _ = socket.set_tcp_congestion(b"reno");
        }
        socket.watch(Interest::Read, link.0.into())?;
        Ok(Self {
            socket,
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            doubted: None,
            read_directly: false,
            full: false,
            link,
            peer,
            loopback,
            fate: None,
        })
    }

    #[inline]
    pub fn is_doomed(&self) -> bool {
        self.fate.is_some()
    }

    /// Makes it end, for this cause unless it has an earlier one.
    #[cold]
    pub fn doom(&mut self, cause: Error) {
        self.fate.get_or_insert(cause);
        self.socket.shut_down();
    }

    /// [`Connection::doom`] for a failure of the socket.
    #[cold]
    pub fn lose(&mut self, cause: io::Error) {
        self.doom(self.cause(End::Socket(cause)));
    }

    /// What to report, now that the input has ended.
    #[cold]
    pub fn cause(&self, end: End) -> Error {
        self.fate.clone().unwrap_or_else(|| match end {
            End::Socket(cause) => crate::inet::loss(format_args!("worker {}", self.peer), cause),
            End::Damaged(cause) => cause,
        })
    }

    /// Has the event set watch for what it waits for, and says whether that worked. If not, it is doomed.
    pub fn watch(&mut self) -> bool {
        let interest = match (self.read_directly, self.full) {
            (false, false) => Interest::Read,
            (false, true) => Interest::Both,
            (true, true) => Interest::Write,
            (true, false) => {
                self.socket.unwatch();
                return true;
            }
        };
        let watched = self.socket.watch(interest, self.link.0.into());
        watched.map_err(|cause| self.doom(cause)).is_ok()
    }

    /// Writes what has gathered, and says whether all has left.
    #[inline]
    pub fn flush(&mut self, spares: &mut Spares) -> bool {
        if !self.is_doomed()
            && let Err(cause) = self.outbox.flush(&self.socket, spares)
        {
            self.lose(cause);
        }
        self.outbox.is_empty()
    }

    /// Whether the peer's kernel has every frame. On loopback it has what was sent, and its
    /// acknowledgement may be delayed by 40 ms.
    pub fn is_delivered(&self) -> bool {
        self.outbox.is_empty()
            && !match self.loopback {
                true => self.socket.has_unsent(),
                false => self.socket.has_unacknowledged(),
            }
    }
}
