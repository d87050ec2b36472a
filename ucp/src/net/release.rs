//! Frees a link that no endpoint on either side uses any more.
//!
//! The side whose last endpoint has been gone for a while offers that, and holds new endpoints back.
//! The other ends the link, or answers that it keeps it. It ends it only if the offer must have come after
//! all that it sent itself: it has never had an endpoint, or its own offer has been answered since.
//! The numbering of endpoints carries over: every later link to that peer starts from there.

use super::pairing::Pairing;
use super::peer::Peer;
use super::{LISTENED, Net, opposite};
use crate::address::Address;
use crate::request::PeerId;
use crate::wire::Frame;
use foldhash::HashMap;
use std::collections::VecDeque;
use std::time::{Duration, Instant};
use ucs::{Error, error};
use uct::WorkerId;

/// How long a link stays unused before it is offered.
const LINGER: Duration = Duration::from_secs(2);
/// For how many peers a numbering is kept. Further links that have one are not freed.
const REMEMBERED: usize = 4096;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Use {
    /// The peer has seen all that this side's endpoints have sent.
    #[default]
    Quiet,
    Used,
    UnusedSince(Instant),
    /// This side has offered the link, when it had `made` so many endpoints by address. It will do so
    /// `again` if the peer's offer has crossed that.
    Offered {
        made: u32,
        again: bool,
    },
    /// It has offered the link, and has seen that the peer will keep that.
    Declining,
}

/// A peer's name.
type Name = (WorkerId, u32);

#[derive(Default)]
pub(super) struct Releases {
    /// When to look at each peer that is `lingering`.
    due: VecDeque<(Instant, PeerId)>,
    /// What a new link starts with: always that numbering, and once the endpoints that were held back.
    numberings: HashMap<Name, Pairing>,
    held: HashMap<Name, Pairing>,
    /// The links that have ended since the last turn, with endpoints held back for them.
    rejoining: Vec<(Name, Option<Address>, Error)>,
}

impl Releases {
    /// Keeps what outlasts a peer whose link has ended, if that was offered.
    pub fn succeed(&mut self, peer: &mut Peer, cause: &Error) {
        let Use::Offered { made, .. } = peer.usage else {
            return;
        };
        let name = (peer.worker, peer.channel);
        let pairing = std::mem::take(&mut peer.pairing);
        let numbering = pairing.as_of(made);
        if numbering.has_begun() {
            self.numberings.insert(name, numbering);
        }
        if !pairing.endpoints.is_empty() {
            (self.rejoining).push((name, peer.address.clone(), cause.clone()));
            self.held.insert(name, pairing);
        }
    }

    /// What a new peer of this name starts with.
    pub fn pairing(&mut self, name: Name) -> Pairing {
        let numbering = || Some(self.numberings.get(&name)?.as_of(u32::MAX));
        let held = self.held.remove(&name);
        held.or_else(numbering).unwrap_or_default()
    }

    /// Whether nothing would be lost with the peer's link.
    fn can_free(&self, peer: &Peer) -> bool {
        let is_known = self.numberings.contains_key(&(peer.worker, peer.channel));
        let fits = is_known || self.numberings.len() < REMEMBERED || !peer.pairing.has_begun();
        fits && peer.is_idle()
    }
}

impl Peer {
    fn offer(&mut self) {
        let (made, again) = (self.pairing.made(), false);
        self.usage = Use::Offered { made, again };
    }
}

impl Net {
    /// Starts the wait of a peer that has no endpoint.
    pub(super) fn note_unused(&mut self, id: PeerId) {
        let (own, now) = (self.address.worker(), Instant::now());
        if let Some(peer) = self.peers.slots.get_mut(id.0)
            && peer.pairing.endpoints.is_empty()
            && !matches!(peer.usage, Use::Offered { .. } | Use::Declining)
            && peer.worker != own
            // Where peers have no helper, an offer could hold new endpoints back for as long as those compute.
            && self.context.settings().helper_thread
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
                Use::UnusedSince(since) if since.elapsed() < LINGER || !peer.is_idle() => {
                    peer.lingering = true;
                    (self.peers.releases.due).push_back((Instant::now() + LINGER, id));
                }
                Use::UnusedSince(_) if self.peers.releases.can_free(peer) => {
                    peer.offer();
                    self.peers.tell(id, Frame::Release {});
                }
                _ => {}
            }
        }
    }

    /// The peer offers to end the link.
    pub fn offered(&mut self, id: PeerId) {
        let own = self.address.worker();
        let Some(peer) = self.peers.slots.get_mut(id.0) else {
            return;
        };
        match peer.usage {
            Use::Quiet if self.peers.releases.can_free(peer) => {
                peer.offer();
                let cause = error!(Closed, "no endpoint uses the link any more");
                return self.peers.dismiss(id, cause);
            }
            Use::Quiet => self.note_unused(id),
            Use::Offered { ref mut again, .. } => *again = own < peer.worker,
            _ => {}
        }
        self.peers.tell(id, Frame::Keep {});
    }

    /// A frame names an endpoint of the peer's, so an offer that is under way will be declined.
    pub(super) fn foresee_keep(&mut self, id: PeerId) {
        if let Some(peer) = self.peers.get_mut(id)
            && matches!(peer.usage, Use::Offered { .. })
        {
            peer.usage = Use::Declining;
            self.bind_held(id);
        }
    }

    /// The peer keeps the link that this side has offered.
    pub fn kept(&mut self, id: PeerId) {
        let Some(peer) = self.peers.get_mut(id) else {
            return;
        };
        peer.usage = match peer.usage {
            Use::Offered { again: false, .. } => Use::Quiet,
            Use::Offered { .. } | Use::Declining => Use::Used,
            _ => return,
        };
        let is_used = peer.usage == Use::Used;
        self.bind_held(id);
        is_used.then(|| self.note_unused(id));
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
            let peer = match address {
                Some(address) => self.reach(&address, name.1, |_| true),
                None => self.peers.find(name.0, name.1).ok_or(cause),
            };
            match peer {
                Ok(peer) => self.bind_held(peer),
                Err(cause) => {
                    let held = self.peers.releases.held.remove(&name).unwrap_or_default();
                    for id in held.endpoints.into_values() {
                        self.fail_endpoint(id, &cause);
                    }
                }
            }
        }
    }
}
