//! How endpoints and peers end: by a close, by a failure, or because nobody wants them any more.
//!
//! Every path here ends each affected request once, and frees what the endpoint or peer held.

use super::allowance::ENVELOPE;
use super::peer::{Peer, Peers};
use super::{Endpoint, LISTENED, Net, Notice, Step, closed};
use crate::memory::buffer::Buffer;
use crate::request::{EndpointId, FlushKind, Listener, Offer, Op, PeerId, Request, RequestId};
use crate::wire::{self, Frame};
use foldhash::HashMap;
use std::collections::VecDeque;
use std::time::Instant;
use ucs::{Error, ErrorKind, Result, error};

/// The closes that no longer wait for a request.
#[derive(Default)]
pub(super) struct Closes {
    /// Closing endpoints whose last request has just ended.
    drained: Vec<EndpointId>,
    /// The peers with closes that wait for their link to deliver, which no event announces.
    undelivered: VecDeque<PeerId>,
    /// The synchronous sends that a close does not wait for. They still end if it fails.
    parted: HashMap<EndpointId, Vec<RequestId>>,
    /// Requests that have failed while a device used their buffer, and how long that may last.
    pub draining: VecDeque<(RequestId, Instant)>,
}

impl Closes {
    /// Zero unless one needs a turn.
    #[inline(always)]
    pub fn work(&self) -> usize {
        self.drained.len() | self.undelivered.len()
    }
}

impl Net {
    /// Closes an endpoint, after all its requests have ended and what it sent has left this host.
    /// With a cause it is forced: that ends them now, and waits for nothing but this side's device.
    /// It may follow a close that is under way, which then ends too.
    pub fn close(&mut self, endpoint: EndpointId, force: Option<&Error>) -> Result<RequestId> {
        let forced = force.is_some();
        if !forced {
            self.endpoints.unclosed(endpoint)?;
            self.flush_unheard(endpoint, FlushKind::Plain)?;
            for id in self.requests_of(endpoint) {
                let request = self.requests.active(id);
                if request.is_some_and(|it| matches!(it.op, Op::Watching)) {
                    self.abort(id, closed());
                }
            }
            let has_work = |e: &Endpoint| !e.requests.is_empty() && e.failure().is_none();
            if self.endpoints.get_if(endpoint, has_work).is_some() {
                let parting = || Request {
                    listener: Listener::Nobody,
                    ..Request::new(Op::Parting, Buffer::EMPTY)
                };
                self.submit(endpoint, parting, |_| Ok(Step::Issued))?;
            }
        }
        let closing = self.endpoints.get_mut(endpoint).ok_or_else(closed)?;
        self.requests.reserve()?;
        let request = || Request::new(Op::Close { endpoint, forced }, Buffer::EMPTY);
        let id = self.requests.insert(request);
        closing.close(id);
        match force {
            Some(cause) => self.fail_endpoint(endpoint, cause),
            None => self.review(endpoint),
        }
        Ok(id)
    }

    /// Keeps the sends that await a receive from holding a close up. The receiver is asked to take the
    /// data of each. A synchronous one that it has whole goes on without the endpoint.
    #[cold]
    pub(super) fn part(&mut self, id: EndpointId) {
        for send in self.requests_of(id) {
            let endpoint = self.endpoints.slots.get_mut(id.0);
            let endpoint = endpoint.filter(|endpoint| endpoint.failure().is_none());
            let Some((endpoint, request)) = endpoint.zip(self.requests.active(send)) else {
                continue;
            };
            match (&request.op, self.peers.slots.get_mut(request.peer.0)) {
                (Op::Offered(Offer::Message), _) => {
                    let offer = send.token();
                    self.peers.tell(request.peer, Frame::Parting { offer });
                }
                (Op::Offered(Offer::Sync), Some(peer)) => {
                    (self.endpoints.request_links).unlink(&mut endpoint.requests, send.0);
                    self.peers.request_links.push(&mut peer.requests, send.0);
                    (request.endpoint, request.on_peer) = (EndpointId::NONE, true);
                    self.closes.parted.entry(id).or_default().push(send);
                }
                _ => {}
            }
        }
        self.review(id);
    }

    /// A request that fails when the endpoint does, or is closed.
    pub fn watch(&mut self, endpoint: EndpointId) -> Result<RequestId> {
        self.endpoints.usable(endpoint)?;
        self.requests.reserve()?;
        Ok(self.adopt(endpoint, || Request::new(Op::Watching, Buffer::EMPTY)))
    }

    /// Refuses new operations, and books the error handler if this is the first failure.
    fn mark_failed(&mut self, id: EndpointId, cause: &Error) {
        let endpoint = self.endpoints.get_mut(id);
        if endpoint.is_some_and(|endpoint| endpoint.fail(cause)) {
            self.announce_failure(id);
        }
    }

    /// Books the error handler, if the endpoint has failed and is not being closed.
    pub fn announce_failure(&mut self, id: EndpointId) {
        let endpoint = self.endpoints.get(id);
        if endpoint.is_some_and(|endpoint| endpoint.failure().is_some() && !endpoint.is_closing()) {
            self.retain_endpoint(id);
            self.notices.push_back(Notice::Failed(id));
        }
    }

    fn requests_of(&self, id: EndpointId) -> Vec<RequestId> {
        let list = self.endpoints.get(id).map(|endpoint| endpoint.requests);
        let links = self.endpoints.request_links.iter(list.unwrap_or_default());
        links.map(RequestId).collect()
    }

    /// The requests of a peer that belong to no endpoint.
    pub fn requests_on(&self, id: PeerId) -> Vec<RequestId> {
        let list = self.peers.slots.get(id.0).map(|peer| peer.requests);
        let links = self.peers.request_links.iter(list.unwrap_or_default());
        links.map(RequestId).collect()
    }

    /// Fails an endpoint and all its requests. What its stream has received stays readable.
    #[cold]
    pub fn fail_endpoint(&mut self, id: EndpointId, cause: &Error) {
        self.mark_failed(id, cause);
        if let Some(endpoint) = self.endpoints.get_if(id, |e| e.peer() == PeerId::NONE) {
            let number = endpoint.number();
            self.endpoints.dialling.remove(&number);
        }
        let parted = self.closes.parted.remove(&id).unwrap_or_default();
        for request in self.requests_of(id).into_iter().chain(parted) {
            self.abort(request, cause.clone());
        }
        self.say_goodbye(id);
        self.review(id);
    }

    fn say_goodbye(&mut self, id: EndpointId) {
        // A peer that never got a frame is not connected just to say goodbye.
        if let Some(endpoint) = self.endpoints.get_mut(id)
            && let Some(peer) = self.peers.get(endpoint.peer())
            && (peer.out.spoken.get()
                || endpoint.handshake.hello_sent
                || endpoint.number() & LISTENED != 0)
            && !std::mem::replace(&mut endpoint.handshake.close_sent, true)
        {
            let (peer, endpoint) = (endpoint.peer(), endpoint.opposite());
            self.peers.tell(peer, Frame::Close { endpoint });
        }
    }

    /// Keeps an endpoint that was made on arrival until [`Net::release_endpoint`].
    pub fn retain_endpoint(&mut self, id: EndpointId) {
        if let Some(endpoint) = self.endpoints.get_mut(id) {
            endpoint.holders.users += 1;
        }
    }

    pub fn release_endpoint(&mut self, id: EndpointId) {
        if let Some(endpoint) = self.endpoints.get_mut(id) {
            endpoint.holders.users = endpoint.holders.users.saturating_sub(1);
            self.review(id);
        }
    }

    /// Lets an endpoint with no requests go, if it is closing or nobody can want it any more.
    pub(super) fn review(&mut self, id: EndpointId) {
        let Some(endpoint) = self.endpoints.get_if(id, |e| e.requests.is_empty()) else {
            return;
        };
        let (holders, peer) = (&endpoint.holders, self.peers.get(endpoint.peer()));
        let claimable = peer.is_some_and(|peer| peer.pairing.is_claimable(endpoint.number()));
        let failed = endpoint.failure().is_some();
        match () {
            _ if endpoint.is_closing() => self.closes.drained.push(id),
            _ if holders.owned || holders.users > 0 => {}
            _ if !failed && (!holders.retired || (holders.unread && claimable)) => {}
            // Whoever was given it as a reply endpoint hears of its end first.
            _ if !failed && holders.exposed => {
                self.mark_failed(id, &wire::failure(ErrorKind::PeerFailed))
            }
            _ => self.remove(id),
        }
    }

    fn remove(&mut self, id: EndpointId) {
        let Some(endpoint) = self.endpoints.slots.remove(id.0) else {
            return;
        };
        self.closes.parted.remove(&id);
        if !endpoint.is_closing() || endpoint.peer() == PeerId::NONE {
            self.notices.push_back(Notice::Gone(id));
        }
        if let Some(Peer { pairing, .. }) = self.peers.get_mut(endpoint.peer()) {
            pairing.endpoints.remove(&endpoint.number());
            if endpoint.is_closed_by_peer() {
                pairing.note_closed(endpoint.number());
            }
            self.note_unused(endpoint.peer());
        }
        if let Some(maker) = endpoint.holders.maker {
            self.hand_over(maker, ENVELOPE);
        }
    }

    /// Removes a closing endpoint, and completes its closes. An access that was lost is the concern
    /// of a graceful one, even if a force has lost it.
    fn conclude(&mut self, id: EndpointId) -> usize {
        // A worker's flush may have joined it since it drained.
        let Some(endpoint) = self.endpoints.mut_if(id, |e| e.requests.is_empty()) else {
            return 0;
        };
        let (closes, mut lost) = (endpoint.closes().to_vec(), endpoint.order.take_fault());
        self.say_goodbye(id);
        self.remove(id);
        for close in closes {
            if let Some(Request { op, outcome, .. }) = self.requests.active(close)
                && matches!(op, Op::Close { forced: false, .. })
            {
                outcome.error = outcome.error.take().or(lost.take());
            }
            self.release(close);
        }
        1
    }

    /// Finishes the closes that can, and returns how many. Of the links that have yet to deliver it
    /// asks one, or `all`.
    pub fn finish_closes(&mut self, all: bool) -> usize {
        let mut count = 0;
        while let Some(id) = self.closes.drained.pop() {
            let working = self.endpoints.get_if(id, |e| e.failure().is_none());
            let peer_id = working.map_or(PeerId::NONE, |endpoint| endpoint.peer());
            match self.peers.get_mut(peer_id) {
                Some(peer) if !self.lanes[peer.out.lane].is_delivered(peer.out.link) => {
                    if peer.closing.is_empty() {
                        self.closes.undelivered.push_back(peer_id);
                    }
                    peer.closing.push(id);
                }
                _ => count += self.conclude(id),
            }
        }
        let waiting = self.closes.undelivered.len();
        for _ in 0..if all { waiting } else { waiting.min(1) } {
            let id = self.closes.undelivered.pop_front().unwrap_or_default();
            let Some(peer) = self.peers.get_mut(id) else {
                continue;
            };
            let gone = |forced: &mut EndpointId| self.endpoints.get(*forced).is_none();
            while peer.closing.pop_if(gone).is_some() {}
            if peer.closing.is_empty() || self.lanes[peer.out.lane].is_delivered(peer.out.link) {
                for id in std::mem::take(&mut peer.closing) {
                    count += self.conclude(id);
                }
            } else {
                self.closes.undelivered.push_back(id);
            }
        }
        count
    }

    /// Whether a close waits for something that no event announces.
    pub fn awaits_delivery(&self) -> bool {
        !self.closes.undelivered.is_empty()
    }

    /// Fails the peer of a failed request whose buffer a device has kept for too long, since only the
    /// end of the link takes that back.
    pub fn check_draining(&mut self) {
        while let Some(&(id, deadline)) = self.closes.draining.front() {
            match self.requests.unfinished(id).filter(|it| it.pinned > 0) {
                Some(_) if Instant::now() < deadline => return,
                Some(request) => {
                    let why = "the peer has not taken a transfer for UCX_PEER_TIMEOUT since it was given up";
                    self.peers.fail(request.peer, error!(TimedOut, "{why}"));
                }
                None => {}
            }
            self.closes.draining.pop_front();
        }
    }

    /// When [`Net::check_draining`] is due.
    pub fn draining_until(&self) -> Option<Instant> {
        self.closes.draining.front().map(|first| first.1)
    }

    /// Whether anything waits for the peer, or wants to hear of its death.
    pub fn awaits(&self, id: PeerId) -> bool {
        self.peers.get(id).is_some_and(|peer| {
            let mut endpoints =
                (peer.pairing.endpoints.values()).filter_map(|&id| self.endpoints.get(id));
            let waits = |it: &Endpoint| {
                let watched =
                    it.handshake.hello_sent || it.holders.exposed || it.number() & LISTENED != 0;
                watched || !it.requests.is_empty()
            };
            !peer.requests.is_empty() || endpoints.any(waits)
        })
    }

    /// Ends the links of a peer that has failed, and then its endpoints and requests.
    pub fn tear_down(&mut self, id: PeerId, cause: &Error) {
        for (lane, link) in self.peers.links(id) {
            self.lanes[lane].disconnect(link);
            self.peers.link_down((lane, link));
        }
        let mut requests = self.requests_on(id);
        let Some(peer) = self.peers.slots.remove(id.0) else {
            return;
        };
        ucs::log!(DEBUG, "worker {} is gone: {cause}", peer.worker);
        self.peers.gathering -= usize::from(peer.gathered);
        self.budget.forget(&peer.credit);
        let endpoints = peer.pairing.endpoints.values().copied();
        // The endpoints fail first, so that nothing below takes a lost access for a done one.
        for endpoint in endpoints.clone() {
            self.mark_failed(endpoint, cause);
            requests.extend(self.requests_of(endpoint));
        }
        requests
            .into_iter()
            .for_each(|request| self.end(request, cause));
        endpoints.for_each(|endpoint| self.review(endpoint));
    }

    /// Drops the lanes, and fails every endpoint and request.
    pub fn shut_down(&mut self, cause: &Error) {
        self.lanes = Box::default();
        self.peers = Peers::new(0);
        self.nudges = Default::default();
        for (_, endpoint) in self.endpoints.slots.iter_mut() {
            endpoint.fail(cause);
        }
        for request in self.requests.all() {
            self.end(request, cause);
        }
        self.finish_closes(true);
        self.notices.clear();
    }
}
