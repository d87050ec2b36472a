//! Frees a link that no endpoint on either side uses any more.
//!
//! The side whose last endpoint has been gone for a while offers that, and holds new endpoints back.
//! The other ends the link, or answers that it keeps it. It ends it only if the offer must have come after
//! all that it sent itself: it has never had an endpoint, or its own offer has been answered since.
//! The numbering of endpoints carries over to the next link.

use super::pairing::Pairing;
use super::peer::Peer;
use super::{LISTENED, Net, opposite};
use crate::address::Address;
use crate::request::{EndpointId, PeerId};
use crate::wire::Frame;
use std::collections::VecDeque;
use std::time::{Duration, Instant};
use ucs::{Error, Result, error};
use uct::WorkerId;

/// How long a link stays unused before it is offered.
const LINGER: Duration = Duration::from_secs(2);
/// For how many freed links the numbering is kept.
const REMEMBERED: usize = 4096;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Use {
    /// The peer has seen all that this side's endpoints have sent.
    #[default]
    Quiet,
    Used,
    UnusedSince(Instant),
    /// This side has offered the link, and will do so `again` since the peer's offer has crossed that.
    Offered {
        again: bool,
    },
}

/// A peer's name.
type Name = (WorkerId, u32);

#[derive(Default)]
pub(super) struct Releases {
    /// When to look at each peer that is `lingering`.
    due: VecDeque<(Instant, PeerId)>,
    /// The pairings of freed links, oldest first but for those that have moved into a gap.
    pub pairings: indexmap::IndexMap<Name, Pairing, foldhash::fast::FixedState>,
    /// The links that have ended since the last turn, with endpoints held back for them.
    rejoining: Vec<(Name, Option<Address>, Error)>,
}

impl Releases {
    /// Keeps what outlasts a peer whose link has ended, if that was offered.
    pub fn succeed(&mut self, peer: &mut Peer, cause: &Error) {
        if matches!(peer.usage, Use::Offered { .. }) {
            let (name, pairing) = (
                (peer.worker, peer.channel),
                std::mem::take(&mut peer.pairing),
            );
            if !pairing.endpoints.is_empty() {
                (self.rejoining).push((name, peer.address.clone(), cause.clone()));
            }
            self.pairings.insert(name, pairing);
        }
    }
}

impl Net {
    /// Starts the wait of a peer that has no endpoint.
    pub(super) fn note_unused(&mut self, id: PeerId) {
        let (own, now) = (self.address.worker(), Instant::now());
        if let Some(peer) = self.peers.slots.get_mut(id.0)
            && peer.pairing.endpoints.is_empty()
            && peer.worker != own
        {
            peer.usage = Use::UnusedSince(now);
            if !std::mem::replace(&mut peer.lingering, true) {
                self.peers.releases.due.push_back((now + LINGER, id));
            }
        }
    }

    /// When [`Net::offer_unused`] is due.
    pub fn unused_until(&self) -> Option<Instant> {
        self.peers.releases.due.front().map(|first| first.0)
    }

    pub fn offer_unused(&mut self) {
        while self.unused_until().is_some_and(|at| at <= Instant::now())
            && let Some((_, id)) = self.peers.releases.due.pop_front()
        {
            let Some(peer) = self.peers.slots.get_mut(id.0) else {
                continue;
            };
            peer.lingering = false;
            match peer.usage {
                Use::UnusedSince(since) if since.elapsed() >= LINGER && peer.is_idle() => {
                    peer.usage = Use::Offered { again: false };
                    self.peers.tell(id, Frame::Release {});
                }
                Use::UnusedSince(_) => {
                    peer.lingering = true;
                    (self.peers.releases.due).push_back((Instant::now() + LINGER, id));
                }
                _ => {}
            }
        }
    }

    /// The peer offers to end the link.
    pub fn offered(&mut self, id: PeerId) {
        let own = self.address.worker();
        let Some(peer) = self.peers.get_mut(id) else {
            return;
        };
        match peer.usage {
            Use::Quiet if peer.is_idle() => {
                peer.usage = Use::Offered { again: false };
                let cause = error!(Closed, "no endpoint uses the link any more");
                return self.peers.dismiss(id, cause);
            }
            Use::Quiet => self.note_unused(id),
            Use::Offered { .. } => {
                let again = own < peer.worker;
                peer.usage = Use::Offered { again };
            }
            Use::Used | Use::UnusedSince(_) => {}
        }
        self.peers.tell(id, Frame::Keep {});
    }

    /// The peer keeps the link that this side has offered.
    pub fn kept(&mut self, id: PeerId) {
        if let Some(peer) = self.peers.get_mut(id)
            && let Use::Offered { again } = peer.usage
        {
            peer.usage = Use::Quiet;
            self.bind_held(id);
            again.then(|| self.note_unused(id));
        }
    }

    /// Binds the endpoints that were held back, and repeats what they could not say.
    fn bind_held(&mut self, id: PeerId) {
        let Some(peer) = self.peers.get_mut(id) else {
            return;
        };
        for (number, held) in peer.pairing.endpoints.clone() {
            let endpoint = opposite(number);
            match self.endpoints.get(held).filter(|it| it.failure().is_none()) {
                Some(found) if found.peer() != PeerId::NONE => {}
                Some(found) => {
                    let greets = found.handshake.hello_sent || number & LISTENED != 0;
                    self.bind(held, id);
                    greets.then(|| self.peers.tell(id, Frame::Hello { endpoint }));
                }
                None => {
                    (self.peers.get_mut(id)).map(|it| it.pairing.endpoints.remove(&number));
                    self.peers.tell(id, Frame::Close { endpoint });
                    self.note_unused(id);
                }
            }
        }
    }

    /// Gives the endpoints that were held back a new link. No peer may be waiting for its tear-down.
    #[cold]
    pub fn rejoin(&mut self) {
        for (name, address, cause) in std::mem::take(&mut self.peers.releases.rejoining) {
            match self.reach_again(name, address, cause) {
                Ok(peer) => self.bind_held(peer),
                Err(cause) => {
                    let pairing = self.peers.releases.pairings.swap_remove(&name);
                    let held = pairing
                        .into_iter()
                        .flat_map(|it| it.endpoints.into_values());
                    held.for_each(|id: EndpointId| self.fail_endpoint(id, &cause));
                }
            }
        }
        let pairings = &mut self.peers.releases.pairings;
        if pairings.len() > 2 * REMEMBERED {
            pairings.drain(..REMEMBERED);
        }
    }

    fn reach_again(
        &mut self,
        name: Name,
        address: Option<Address>,
        cause: Error,
    ) -> Result<PeerId> {
        match address {
            Some(address) => self.reach(&address, name.1, |_| true),
            None => self.peers.find(name.0, name.1).ok_or(cause),
        }
    }
}
