//! The listener, and the connections that are not links yet.
//!
//! A connection gets out of here by a hello from our user with our id, secret and wire version.
//! Anything else ends that connection alone. One peer's hellos come out in the order of its dials.

use super::message::{Hello, Message};
use super::process::check_user;
use super::socket::{self, FLAGS, Next, Socket, failed};
use super::{PATIENCE, RETRY};
use crate::{Identity, WorkerId};
use rustix::io::Errno;
use rustix::net::{self, Shutdown};
use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use ucs::event::{EventSet, Interest, Signal, wait_readable};
use ucs::{Error, Result, error, random};

/// The event token of the listener and of every connection here.
pub const TOKEN: u64 = 1 << 32;
pub const MAX_SILENT: usize = 64;
const BACKLOG: usize = 4096;
const BATCH: usize = 32;
/// A dialler needs a moment between connecting and saying hello, whatever the settings say.
const MIN_TIMEOUT: Duration = Duration::from_millis(100);

/// A connection with a good hello. That is still unread, so the lane's descriptor stays readable.
pub struct Arrival {
    pub socket: Socket,
    pub hello: Hello,
}

pub struct Lobby {
    pub name: u64,
    pub listener: OwnedFd,
    events: Arc<EventSet>,
    owner: Identity,
    timeout: Duration,
    /// Oldest first, each with its deadline.
    silent: VecDeque<(Socket, Instant)>,
    pub arrivals: VecDeque<Arrival>,
    /// A descriptor to give up for a moment when the process has no other.
    pub reserve: Option<Signal>,
    /// Since when, and why, waiting connections cannot be accepted. The listener is then unwatched.
    pub starved: Option<(Instant, Error)>,
}

impl Lobby {
    pub fn open(owner: &Identity, timeout: Duration, events: &Arc<EventSet>) -> Result<Self> {
        let name = random::id()?;
        let (listener, address) = socket::unconnected(name)?;
        net::bind(&listener, &address).map_err(failed("bind a socket"))?;
        net::listen(&listener, BACKLOG as i32).map_err(failed("listen on a socket"))?;
        events.add(listener.as_fd(), Interest::Read, TOKEN)?;
        Ok(Self {
            name,
            listener,
            events: events.clone(),
            owner: *owner,
            timeout: timeout.max(MIN_TIMEOUT),
            silent: VecDeque::new(),
            arrivals: VecDeque::new(),
            reserve: Some(Signal::new()?),
            starved: None,
        })
    }

    /// When [`Lobby::admit`] is due even if no event says so.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let retry = self.starved.as_ref().map(|_| now + RETRY);
        retry.or(self.silent.front().map(|&(_, deadline)| deadline))
    }

    pub fn restore_reserve(&mut self) {
        if self.reserve.is_none() {
            self.reserve = Signal::new().ok();
        }
    }

    /// Takes the oldest arrival from this peer and channel, if its serial is at most `newest`.
    pub fn take(&mut self, key: (WorkerId, u32), newest: u64) -> Option<Arrival> {
        let wanted = |Arrival { hello, .. }: &Arrival| {
            (hello.from, hello.channel) == key && hello.end.serial <= newest
        };
        self.arrivals.remove(self.arrivals.iter().position(wanted)?)
    }

    /// Accepts every waiting connection, and sorts out those that have spoken or are overdue.
    pub fn admit(&mut self) {
        self.restore_reserve();
        for _ in 0..=BACKLOG / BATCH {
            let more = self.accept_batch();
            self.screen();
            match more {
                Ok(true) => {}
                Ok(false) => {
                    if self.starved.is_some()
                        && self
                            .events
                            .add(self.listener.as_fd(), Interest::Read, TOKEN)
                            .is_ok()
                    {
                        self.starved = None;
                    }
                    return;
                }
                Err(cause) => return self.starve(cause),
            }
        }
    }

    fn accept(&self) -> Result<Option<Socket>> {
        // At the descriptor limit `accept` fails even if nobody waits.
        if !wait_readable(self.listener.as_fd(), Some(Duration::ZERO)) {
            return Ok(None);
        }
        match net::accept_with(&self.listener, FLAGS) {
            Ok(fd) => Ok(Some(Socket::new(fd, &self.events))),
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => Ok(None),
            Err(cause) => Err(failed("accept a connection")(cause)),
        }
    }

    /// Says whether more may be waiting.
    fn accept_batch(&mut self) -> Result<bool> {
        for _ in 0..BATCH {
            let Some(mut socket) = self.accept()? else {
                return Ok(false);
            };
            match check_user(&socket).and_then(|()| socket.watch(Interest::Read, TOKEN)) {
                Ok(()) => self
                    .silent
                    .push_back((socket, Instant::now() + self.timeout)),
                Err(cause) => turn_away(&socket, &cause),
            }
        }
        Ok(true)
    }

    fn screen(&mut self) {
        for _ in 0..self.silent.len() {
            if let Some((socket, deadline)) = self.silent.pop_front()
                && let Some(socket) = self.hear(socket)
            {
                self.silent.push_back((socket, deadline));
            }
        }
        while self
            .silent
            .front()
            .is_some_and(|first| self.silent.len() > MAX_SILENT || first.1 <= Instant::now())
            && let Some((socket, _)) = self.silent.pop_front()
        {
            // From here on a hello fails, and its sender dials again. One just before is still heard.
            socket.shut(Shutdown::Read);
            self.hear(socket);
        }
    }

    /// Gives the socket back if it is still silent.
    fn hear(&mut self, socket: Socket) -> Option<Socket> {
        let verdict = match socket.peek() {
            Ok(Next::Nothing) => return Some(socket),
            Ok(Next::End) => return None,
            Ok(Next::Message(message, _)) => check_hello(message, &self.owner),
            Err(cause) => Err(cause),
        };
        match verdict {
            Ok(hello) => self.arrivals.push_back(Arrival { socket, hello }),
            Err(cause) => turn_away(&socket, &cause),
        }
        None
    }

    /// Leaves diallers waiting for a while, and then tells them why they cannot come in.
    fn starve(&mut self, cause: Error) {
        let (since, _) = self.starved.get_or_insert_with(|| {
            tracing::warn!("shm: peers have to wait: {cause}");
            self.events.remove(self.listener.as_fd());
            (Instant::now(), cause.clone())
        });
        if since.elapsed() >= PATIENCE {
            self.reserve = None;
            for socket in std::iter::from_fn(|| self.accept().ok().flatten()).take(BACKLOG) {
                tracing::warn!("shm: turned a peer away, with whatever it had sent: {cause}");
                socket.refuse(&cause);
            }
            self.restore_reserve();
        }
    }
}

fn turn_away(socket: &Socket, cause: &Error) {
    tracing::debug!("shm: turned a connection away: {cause}");
    socket.refuse(cause);
}

/// The hello, if that is what `message` is and it opens `owner`'s door.
pub fn check_hello(message: Message, owner: &Identity) -> Result<Hello> {
    match message {
        Message::Hello(hello) if hello.to != owner.id || hello.from == owner.id => {
            Err(error!(Unreachable, "the address leads to another worker"))
        }
        Message::Hello(hello) if hello.secret != owner.secret => {
            Err(error!(PermissionDenied, "the address has the wrong secret"))
        }
        Message::Hello(hello) => Ok(hello),
        _ => Err(error!(Malformed, "the first message is no hello")),
    }
}

impl Drop for Lobby {
    /// A forked child may hold the listener, and would keep diallers waiting.
    fn drop(&mut self) {
        let _ = net::shutdown(&self.listener, Shutdown::Both);
        self.reserve = None;
        while let Ok(Some(_)) = self.accept() {}
    }
}
