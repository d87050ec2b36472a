//! Messages by rank, singly and in batches. Those of one sender and tag keep their order.

use super::Job;
use super::peers::{Peers, blame};
use super::tag::{self, Topic};
use crate::{
    Destination, Error, ErrorKind, OwnedDestination, OwnedSource, Request, Result, Source, TagInfo,
};
use std::rc::Rc;
use ucs::error;

/// The sender and length of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// Who sent it.
    pub rank: usize,
    /// Its length in bytes.
    pub len: usize,
}

/// Why a receive from `rank` has failed. The failure of the wait for it, such as the rank's loss, counts only
/// if that has cancelled it: what a rank that has left was sending still arrives, or fails by itself.
fn explain(rank: usize, waited: impl FnOnce() -> Option<Error>, cause: Error) -> Error {
    let cancelled_by = (cause.kind() == ErrorKind::Canceled).then(waited).flatten();
    cancelled_by.unwrap_or_else(|| blame(rank)(cause))
}

/// A [`Job::recv`] under way. Dropping it gives its message to the next receive, as for a [`Request`].
#[derive(derive_more::Debug)]
#[debug("Receiving(from rank {rank})")]
#[must_use = "it holds the buffer"]
pub struct Receiving<B: 'static> {
    peers: Rc<Peers>,
    rank: usize,
    request: Request<TagInfo, B>,
}

impl<B> Receiving<B> {
    /// Whether the message has come, or its rank is gone. It makes progress, but does not wait.
    /// A message that it has reported is not given back.
    pub fn test(&mut self) -> bool {
        self.peers.poll();
        self.request.is_done() || self.peers.gone(self.rank).is_some()
    }

    /// Waits for the message, and gives its length in bytes, or what [`Job::recv`] would fail with, and the buffer.
    pub fn wait(mut self) -> (Result<usize>, B) {
        let (peers, rank, request) = (&self.peers, self.rank, &mut self.request);
        let ended = || request.is_done().then_some(());
        let waited = peers.wait_for(rank, peers.deadline(), ended).err();
        if waited.as_ref().map(Error::kind) == Some(ErrorKind::TimedOut) {
            request.give_up();
        }
        let (info, buffer) = self.request.cancel();
        let info = info.map_err(|cause| explain(rank, || waited, cause));
        (info.map(|info| info.len), buffer)
    }
}

impl Job {
    /// Sends a message to `rank`. On return the buffer is free. A large one waits for its receive,
    /// so ranks that send to each other at once use [`Job::exchange`].
    pub fn send<'a>(&self, rank: usize, tag: u32, data: impl Into<Source<'a>>) -> Result<()> {
        let endpoint = self.peers.recipient(rank)?;
        let sent = endpoint.send(Topic::User(tag).by(self.rank()), data);
        sent.map_err(blame(rank))
    }

    /// Begins a [`Job::send`].
    pub fn start_send<B: OwnedSource>(
        &self,
        rank: usize,
        tag: u32,
        data: B,
    ) -> Result<Request<(), B>> {
        let endpoint = self.peers.recipient(rank)?;
        Ok(endpoint.start_send(Topic::User(tag).by(self.rank()), data))
    }

    /// Receives the oldest message of `rank` with this tag, and returns its length. A longer one
    /// than the buffer fails with `Truncated`. What a rank sent before it ended is still received.
    pub fn recv<'a>(
        &self,
        rank: usize,
        tag: u32,
        into: impl Into<Destination<'a>>,
    ) -> Result<usize> {
        let peers = &self.peers;
        peers.check_rank(rank).and(peers.check_present())?;
        peers.watch(rank);
        let attend = |ended: &dyn Fn() -> bool| {
            peers.wait_for(rank, peers.deadline(), || ended().then_some(()))
        };
        let which = Topic::User(tag).by(rank).into();
        let (waited, received) = peers.worker.recv_attended(which, into.into(), attend);
        let len = received.into_result().map(|done| done.length);
        len.map_err(|cause| explain(rank, || waited, cause))
    }

    /// Begins a [`Job::recv`], whose data then comes while this rank computes.
    pub fn start_recv<B: OwnedDestination>(
        &self,
        rank: usize,
        tag: u32,
        into: B,
    ) -> Result<Receiving<B>> {
        let peers = self.peers.clone();
        peers.check_rank(rank).and(peers.check_present())?;
        peers.watch(rank);
        let request = peers.worker.start_recv(Topic::User(tag).by(rank), into);
        Ok(Receiving {
            peers,
            rank,
            request,
        })
    }

    /// Receives the oldest message with this tag from any rank.
    ///
    /// If it has to wait, it connects to every rank. With no message there, it fails with
    /// `PeerFailed` once for each rank that has died, and always when all others are gone.
    pub fn recv_any<'a>(&self, tag: u32, into: impl Into<Destination<'a>>) -> Result<Received> {
        let peers = &self.peers;
        if peers.is_alone() {
            peers.settle();
        }
        peers.check_present()?;
        // A death is reported only if no message has matched meanwhile.
        let attend = |ended: &dyn Fn() -> bool| {
            let news = || {
                peers.watch_all();
                !peers.unreported.borrow().is_empty() || peers.is_alone()
            };
            let awaited = || "a message from any rank".into();
            let ready = || (ended() || news()).then_some(Ok(()));
            peers.wait(peers.deadline(), awaited, ready).map_err(Some)?;
            ended().then_some(()).ok_or(None)
        };
        let loss = || match peers.unreported.borrow_mut().pop_front() {
            Some(rank) => error!(PeerFailed, "rank {rank} has died"),
            None => error!(PeerFailed, "no other rank is left to send"),
        };
        let which = Topic::User(tag).by_anyone();
        let (waited, received) = peers.worker.recv_attended(which, into.into(), attend);
        let (rank, len) = (tag::sender(received.value), received.length);
        let waited = || waited.map(|it| it.unwrap_or_else(loss));
        match received.error {
            None => Ok(Received { rank, len }),
            Some(cause) => Err(explain(rank, waited, cause)),
        }
    }

    /// Sends each rank its own message, with all of them in flight at once.
    pub fn scatter<'a, S: Into<Source<'a>>>(
        &self,
        tag: u32,
        sends: impl IntoIterator<Item = (usize, S)>,
    ) -> Result<()> {
        self.exchange(tag, sends, None::<(_, Destination<'a>)>)?;
        Ok(())
    }

    /// Sends the same message to each of `ranks`.
    pub fn multicast<'a>(
        &self,
        tag: u32,
        ranks: impl IntoIterator<Item = usize>,
        data: impl Into<Source<'a>> + Copy,
    ) -> Result<()> {
        self.scatter(tag, ranks.into_iter().map(|rank| (rank, data)))
    }

    /// Receives a message from each rank into its own buffer, and returns their lengths.
    pub fn gather<'a, D: Into<Destination<'a>>>(
        &self,
        tag: u32,
        receives: impl IntoIterator<Item = (usize, D)>,
    ) -> Result<Vec<usize>> {
        self.exchange(tag, None::<(_, Source<'a>)>, receives)
    }

    /// A [`Job::scatter`] and a [`Job::gather`] at once. At the first failure the rest is given up.
    pub fn exchange<'s, 'd, S: Into<Source<'s>>, D: Into<Destination<'d>>>(
        &self,
        tag: u32,
        sends: impl IntoIterator<Item = (usize, S)>,
        receives: impl IntoIterator<Item = (usize, D)>,
    ) -> Result<Vec<usize>> {
        let (peers, topic) = (&*self.peers, Topic::User(tag));
        // A bad rank is found before anything has moved.
        let sending = |(rank, data): (_, S)| Ok((rank, peers.recipient(rank)?, data.into()));
        let sends = sends.into_iter().map(sending).collect::<Result<Vec<_>>>()?;
        let receiving = |(rank, into): (_, D)| peers.check_rank(rank).map(|()| (rank, into.into()));
        let receives: Vec<_> = receives.into_iter().map(receiving).collect::<Result<_>>()?;
        let deadline = peers.deadline();
        peers.worker.scope_with(deadline, |scope| {
            let mut tickets = Vec::new();
            for (rank, into) in receives {
                peers.watch(rank);
                let ticket = scope.recv(topic.by(rank), into).map_err(blame(rank))?;
                tickets.push((rank, ticket));
            }
            for (rank, endpoint, data) in sends {
                let sent = scope.send(endpoint, topic.by(peers.rank), data);
                sent.map_err(blame(rank))?;
            }
            let (mut lengths, mut tickets) = (Vec::new(), tickets.into_iter());
            while let Some((rank, ticket)) = tickets.next() {
                let awaited = || format!("rank {rank}");
                peers.wait(deadline, awaited, || {
                    if ticket.is_done() {
                        return Some(Ok(()));
                    }
                    let mut later = tickets.as_slice().iter();
                    let lost = peers.gone(rank).or_else(|| {
                        later.find_map(|(rank, it)| peers.gone(*rank).filter(|_| !it.is_done()))
                    });
                    lost.cloned().map(Err)
                })?;
                lengths.push(ticket.wait().map_err(blame(rank))?.len);
            }
            Ok(lengths)
        })
    }
}
