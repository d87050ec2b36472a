//! The server's end: a port that yields each client's greeting once.

use crate::accept::AcceptQueue;
use crate::inet::message::Kind;
use crate::inet::port::{Port, dismiss};
use crate::inet::socket::Socket;
use crate::inet::time_until;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use ucs::event::{EventSet, wait_readable};
use ucs::{Error, Result, Settings, error};

/// The most batches of connections in one poll, so that a flood of strangers cannot hold it.
const MAX_ROUNDS: usize = 64;

/// A listening port. Strangers and clients that stay silent never come out of it.
#[derive(derive_more::Debug)]
#[debug("Acceptor({})", self.local_addr())]
pub struct Acceptor(AcceptQueue<Port>);

impl Acceptor {
    /// Listens at `address`, even if a server has just left it. `[::]` takes IPv4 too.
    pub fn bind(address: SocketAddr, settings: &Settings) -> Result<Self> {
        let events = Arc::new(EventSet::new()?);
        let listener = Socket::listen(address, &events)
            .map_err(|cause| Error::os(format_args!("listen at {address}"), cause))?;
        Port::queue(listener, Kind::Greeting, settings).map(Self)
    }

    /// Where it listens, with the port that the system chose for port 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.listener.address
    }

    /// Readable when [`Acceptor::poll`] has work. It never changes.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.listener.events().as_fd()
    }

    /// How soon to poll even if the descriptor stays quiet.
    pub fn wake_in(&self) -> Option<Duration> {
        let held = (!self.0.arrivals.is_empty()).then_some(Duration::ZERO);
        held.or_else(|| time_until(self.0.wake_at()))
    }

    /// The next client. Call it until there is none.
    pub fn poll(&mut self) -> Option<Caller> {
        for _ in 0..MAX_ROUNDS {
            if let Some(caller) = self.next() {
                return Some(caller);
            }
            let is_due = self.0.is_due(Instant::now());
            let has_work = is_due || wait_readable(self.descriptor(), Some(Duration::ZERO));
            if !has_work || !self.0.admit() {
                break;
            }
        }
        self.next()
    }

    fn next(&mut self) -> Option<Caller> {
        // A connection that has no addresses any more has been reset.
        std::iter::from_fn(|| self.0.arrivals.pop_front()).find_map(|(socket, greeting)| {
            Some(Caller {
                local: socket.local_addr().ok()?,
                peer: socket.peer_addr().ok()?,
                socket: Some(socket),
                greeting,
                pid: std::process::id(),
            })
        })
    }
}

/// A client that waits for its answer, for as long as it takes. Dropping it rejects the client.
#[derive(derive_more::Debug)]
#[debug("Caller({peer})")]
pub struct Caller {
    /// Gone once the client is answered.
    socket: Option<Socket>,
    greeting: Vec<u8>,
    local: SocketAddr,
    peer: SocketAddr,
    pid: u32,
}

impl Caller {
    /// What the client sent. It is untrusted.
    pub fn greeting(&self) -> &[u8] {
        &self.greeting
    }

    /// Where the client dialled from.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// The address of this host that it reached.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// Has the client dial again in a while, for as long as it takes.
    pub fn put_off(mut self) {
        (self.socket.take().into_iter()).for_each(|socket| dismiss(socket, Kind::Again, &[]));
    }

    /// Sends the reply, which needs no further call to arrive. It fails with `PeerFailed` if the
    /// client is known to have left. A reply that is too long rejects the client.
    pub fn accept(mut self, reply: &[u8]) -> Result<()> {
        let message = super::wrap(Kind::Accept, "reply", reply)?;
        match self.socket.take().filter(|socket| !socket.is_readable()) {
            Some(socket) => socket.send_whole(&message),
            None => Err(error!(
                PeerFailed,
                "the client at {} left before it was accepted", self.peer
            )),
        }
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        match self.socket.take() {
            Some(socket) if self.pid == std::process::id() => dismiss(socket, Kind::Reject, &[]),
            // A forked child shares the connection, which is its parent's to answer.
            inherited => std::mem::forget(inherited),
        }
    }
}
