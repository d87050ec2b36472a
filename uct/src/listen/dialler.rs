//! The client's end: delivers a greeting at most once, and waits for the server's decision.

use crate::inet::dial::{Dial, Request};
use crate::inet::message::{Kind, Message};
use crate::inet::time_until;
use crate::inet::timeout::PeerTimeout;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;
use ucs::event::{EventSet, failed};
use ucs::{Result, Settings, error};

/// A server's acceptance.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answer {
    /// What the server sent. It is untrusted.
    pub reply: Vec<u8>,
    /// Where we dialled from.
    pub local: SocketAddr,
    /// The target that answered.
    pub peer: SocketAddr,
}

/// A greeting on its way to a server. Dropping it gives up.
#[derive(derive_more::Debug)]
#[debug("Dialler({:?})", self.addresses())]
pub struct Dialler {
    /// Gone once there is an outcome.
    dial: Option<Dial>,
    outcome: Option<Result<Answer>>,
    events: Arc<EventSet>,
}

impl Dialler {
    /// Starts to try `targets` in turn, from `source` if one is given.
    pub fn start(
        targets: Vec<SocketAddr>,
        source: Option<SocketAddr>,
        greeting: Vec<u8>,
        settings: &Settings,
    ) -> Result<Self> {
        if targets.is_empty() {
            return Err(error!(InvalidInput, "there is no address to connect to"));
        }
        let events = Arc::new(EventSet::new()?);
        let request = Request {
            message: super::wrap(Kind::Greeting, "greeting", &greeting)?,
            once: true,
            source,
            timeout: PeerTimeout::new(settings.peer_timeout),
            events: events.clone(),
            token: 0,
        };
        let mut dialler = Self {
            dial: Some(Dial::new(&targets, request)),
            outcome: None,
            events,
        };
        dialler.outcome = dialler.poll();
        Ok(dialler)
    }

    /// Readable when [`Dialler::poll`] has work. It never changes.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// How soon to poll even if the descriptor stays quiet. It is zero if the outcome is known at
    /// the start, as a refusal on this host is.
    pub fn wake_in(&self) -> Option<Duration> {
        match &self.dial {
            Some(dial) => time_until(dial.wake_at()),
            None => self.outcome.as_ref().map(|_| Duration::ZERO),
        }
    }

    /// The local and the remote address of the current attempt.
    pub fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        self.dial.as_ref()?.addresses()
    }

    /// The outcome, once. The error's kind is `Rejected` if the server said no, `Unreachable` if
    /// nobody listens, `PeerFailed` if the server died before it decided, and `TimedOut` if the
    /// network went silent meanwhile. A server may take as long as it likes.
    pub fn poll(&mut self) -> Option<Result<Answer>> {
        let Some(dial) = &mut self.dial else {
            return self.outcome.take();
        };
        let outcome = dial.advance(judge)?;
        self.dial = None;
        Some(outcome.and_then(|(socket, peer, reply)| {
            let rejected = || error!(Rejected, "the listener at {peer} rejected the connection");
            let (reply, local) = (reply.ok_or_else(rejected)?, socket.local_addr());
            let local = local.map_err(failed("find the local address"))?;
            Ok(Answer { reply, local, peer })
        }))
    }
}

/// The reply, or none for a rejection.
fn judge(answer: Message) -> Result<Option<Vec<u8>>> {
    match answer.kind {
        Kind::Accept => Ok(Some(answer.payload)),
        Kind::Reject => Ok(None),
        _ => Err(error!(Unreachable, "a worker is there, not a listener")),
    }
}
