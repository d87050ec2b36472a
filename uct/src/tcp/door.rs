//! A listening port, and the connections on it that have not yet sent their request.
//!
//! Those are capped and timed out. One that is put out is told to dial again, and only after a
//! last look at it, so neither a slow dialler nor a slow owner of the port loses anything.

use super::message::{Collector, Fault, Kind};
use super::socket::Socket;
use std::collections::{BTreeMap, VecDeque};
use std::io::ErrorKind::{ConnectionAborted, Interrupted, WouldBlock};
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use ucs::event::{EventSet, Interest};
use ucs::{Error, Result, Settings};

/// The most connections that wait to send their request.
pub const MAX_VISITORS: usize = 128;
/// How long the port is left alone when no connection can be accepted.
const PAUSE: Duration = Duration::from_millis(100);
/// Less would leave a dialler on another host no time to speak.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(10);

struct Visitor {
    socket: Socket,
    request: Collector,
    since: Instant,
}

pub struct Door {
    listener: Socket,
    address: SocketAddr,
    wanted: Kind,
    timeout: Duration,
    /// By token, and so the oldest first.
    visitors: BTreeMap<u64, Visitor>,
    last_token: u64,
    arrived: VecDeque<(Socket, Vec<u8>)>,
    paused_until: Option<Instant>,
    warned_of_limit: bool,
    warned_of_version: bool,
}

impl Door {
    /// The listener's token in the event set. All from here up are the door's.
    pub const TOKEN: u64 = 1 << 32;

    /// Waits for requests of the kind `wanted`.
    pub fn new(mut listener: Socket, wanted: Kind, settings: &Settings) -> Result<Self> {
        listener.watch(Interest::Read, Self::TOKEN)?;
        let address = listener.local_addr();
        Ok(Self {
            address: address.map_err(|cause| Error::os("find the listening port", cause))?,
            listener,
            wanted,
            timeout: (settings.handshake_timeout)
                .clamp(SHORTEST_TIMEOUT, Duration::from_secs(86_400)),
            visitors: BTreeMap::new(),
            last_token: Self::TOKEN,
            arrived: VecDeque::new(),
            paused_until: None,
            warned_of_limit: false,
            warned_of_version: false,
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The next connection with a whole request, and its payload. It is in no event set.
    pub fn next(&mut self) -> Option<(Socket, Vec<u8>)> {
        self.arrived.pop_front()
    }

    /// When [`Door::expire`] has work.
    pub fn wake_at(&self) -> Option<Instant> {
        self.oldest()
            .map(|since| since + self.timeout)
            .into_iter()
            .chain(self.paused_until)
            .min()
    }

    fn oldest(&self) -> Option<Instant> {
        self.visitors.values().next().map(|visitor| visitor.since)
    }

    /// Acts on one of its tokens.
    pub fn on_event(&mut self, token: u64) {
        if token == Self::TOKEN {
            self.accept();
        } else if let Some(visitor) = self.visitors.remove(&token) {
            let waiting = self.hear(visitor);
            self.visitors
                .extend(waiting.map(|visitor| (token, visitor)));
        }
    }

    /// Does what is due at `now`.
    pub fn expire(&mut self, now: Instant) {
        while self.oldest().is_some_and(|at| at + self.timeout <= now) {
            self.put_out_oldest();
        }
        if self.paused_until.take_if(|until| *until <= now).is_some() {
            match self.listener.watch(Interest::Read, Self::TOKEN) {
                Ok(()) => self.accept(),
                Err(cause) => self.pause(&cause),
            }
        }
    }

    fn accept(&mut self) {
        for _ in 0..EventSet::BATCH {
            match self.listener.accept() {
                Ok(socket) => self.let_in(socket),
                Err(cause) if cause.kind() == WouldBlock => {
                    self.warned_of_limit = false;
                    return;
                }
                Err(cause) if matches!(cause.kind(), ConnectionAborted | Interrupted) => {}
                // The kernel looks for a free descriptor before it looks for a connection.
                Err(_) if !self.listener.is_readable() => return,
                Err(_) if self.oldest().is_some_and(|since| since.elapsed() >= PAUSE) => {
                    self.put_out_oldest();
                }
                Err(cause) => return self.pause(&Error::os("accept a connection", cause)),
            }
        }
    }

    fn pause(&mut self, cause: &Error) {
        if !std::mem::replace(&mut self.warned_of_limit, true) {
            tracing::warn!("peers wait at {}: {cause}", self.address);
        }
        self.listener.unwatch();
        self.paused_until = Some(Instant::now() + PAUSE);
    }

    fn let_in(&mut self, socket: Socket) {
        let Some(mut visitor) = self.hear(Visitor {
            socket,
            request: Collector::default(),
            since: Instant::now(),
        }) else {
            return;
        };
        if self.visitors.len() >= MAX_VISITORS {
            self.put_out_oldest();
        }
        self.last_token += 1;
        match visitor.socket.watch(Interest::Read, self.last_token) {
            Ok(()) => drop(self.visitors.insert(self.last_token, visitor)),
            Err(_) => dismiss(visitor.socket, Kind::Again, &[]),
        }
    }

    fn put_out_oldest(&mut self) {
        let oldest = self.visitors.pop_first();
        if let Some(visitor) = oldest.and_then(|(_, visitor)| self.hear(visitor)) {
            dismiss(visitor.socket, Kind::Again, &[]);
        }
    }

    /// Reads from a visitor, and hands it back if its request is not whole yet.
    fn hear(&mut self, mut visitor: Visitor) -> Option<Visitor> {
        match visitor.request.collect(&visitor.socket) {
            Ok(None) => return Some(visitor),
            Ok(Some(request)) if request.kind != self.wanted => {
                dismiss(visitor.socket, Kind::Elsewhere, &[]);
            }
            // A dialler says nothing more until it is answered, so this one has given up.
            Ok(Some(_)) if visitor.socket.is_readable() => {}
            Ok(Some(request)) => {
                visitor.socket.unwatch();
                self.arrived.push_back((visitor.socket, request.payload));
            }
            Err(Fault::Version(cause)) => {
                if !std::mem::replace(&mut self.warned_of_version, true) {
                    tracing::warn!("turned a connection to {} away: {cause}", self.address);
                }
                // Any message of ours shows the dialler our version.
                dismiss(visitor.socket, Kind::Elsewhere, &[]);
            }
            Err(fault) => tracing::debug!("dropped a stranger at {}: {fault:?}", self.address),
        }
        None
    }
}

/// Gives a dialler its answer and hangs up.
pub fn dismiss(socket: Socket, answer: Kind, payload: &[u8]) {
    // A dialler that has left needs no answer.
    let _ = socket.send_whole(&answer.with(payload));
}
