//! Finds an operation its [`Way`], and posts the lane's own requests.
//!
//! Asking the transport for a queue and weighing the room takes time, so the answer is kept: a rail
//! and its queue stay open for some requests, until anything happens that could change it.
//!
//! A request that the device refuses counts as taken, and fails its link.

use super::buffers::Buffers;
use super::links::{Links, Peer, Rail};
use super::queues::{Needs, Queues};
use super::send_queue::{Record, SendQueue, Waiter};
use super::sizes::Sizes;
use super::way::Way;
use super::wire::{Prefix, Purpose};
use super::{Fabric, LaneAddress, Method, Rails, Route};
use crate::{Header, Link, Token, WorkerId};
use std::io;
use std::sync::Arc;
use std::time::Duration;
use ucs::memory::Rights;
use ucs::slab::Handle;
use ucs::{Error, Result, View};

/// How long frames that were sent get to leave when their link or lane ends.
pub(super) const LINGER: Duration = Duration::from_millis(500);

/// A send queue that a link may use now, and the rail that it is on.
#[derive(Clone, Copy)]
pub(crate) struct Grant {
    pub link: Link,
    pub rail: usize,
    pub queue: Handle,
    /// How many further requests it may post before it asks again.
    pub allowance: u32,
}

/// The state of a lane that does not depend on its transport. The order of the fields is the order
/// of teardown: queue pairs go before the address handles and the memory that their requests name.
pub(crate) struct Engine<R> {
    pub queues: Queues,
    pub links: Links<R>,
    /// The word that peers read, and the word where our reads of theirs land.
    beacon: Buffers,
    /// What peers need to know of this lane. The transport may amend it when it opens.
    pub address: LaneAddress,
    /// The most bytes in an inline request. The transport sets it when it opens.
    pub inline: usize,
    pub method: Method,
    /// The ports below this are polled on every turn. No link has used the others.
    pub(super) in_use: usize,
}

impl<R: Route> Engine<R> {
    pub(super) fn new(
        fabric: &Arc<Fabric>,
        worker: WorkerId,
        sizes: Sizes,
        method: Method,
    ) -> Result<Self> {
        let beacon = Buffers::new(fabric, fabric.all(), (2, 8), Rights::READ)?;
        let key = beacon.registration.remote_key();
        Ok(Self {
            queues: Queues::new(fabric, sizes, method.direct)?,
            links: Links::new(sizes.window()),
            address: LaneAddress {
                worker,
                ports: fabric.ports.iter().map(|port| port.address).collect(),
                stripes: fabric.stripes,
                masked_widths: method.served_widths(fabric) as u8,
                window: sizes.window(),
                beacon: (beacon.get(0).as_ptr() as u64).wrapping_add(key.shift),
                beacon_key: key.rails,
            },
            beacon,
            inline: 0,
            method,
            in_use: 0,
        })
    }

    /// An error if one of the rails starts at a port that is beyond use.
    pub fn check(&self, rails: &Rails) -> Result<()> {
        let mut ports = rails.ends.iter().map(|ends| usize::from(ends.0));
        (ports.find_map(|port| self.queues.ports[port].fault())).map_or(Ok(()), Err)
    }

    /// How many receives one link may take: its window, and a few for what takes no credit.
    fn receives_per_link(&self) -> i32 {
        i32::from(self.address.window) + 4
    }

    /// Gives a new link its rails and what else the peer's address says.
    pub fn join(&mut self, link: Link, theirs: &LaneAddress, rails: &Rails) {
        let (peer, ends) = (self.peer(link), rails.ends.iter().copied());
        (peer.rails, peer.striped) = (ends.clone().map(Rail::new).collect(), rails.striped);
        (peer.credits, peer.beacon) = (theirs.window.into(), (theirs.beacon, theirs.beacon_key));
        peer.atomic_rail = ends.clone().position(|it| it.1 == 0).map(|rail| rail as u8);
        peer.masked_widths = theirs.masked_widths;
        self.in_use = ends.fold(self.in_use, |most, it| most.max(usize::from(it.0) + 1));
        let receives = self.receives_per_link();
        let first = &mut self.queues.ports[usize::from(rails.ends[0].0)];
        first.receives.claim(receives);
    }

    /// Marks a link as gone, and returns whether it was so already and why it had failed.
    pub(super) fn leave(&mut self, link: Link) -> Option<(bool, Option<Error>)> {
        self.links.room.forget(link);
        let peer = self.links.get_mut(link)?;
        for rail in &peer.rails {
            if let Some(queue) = self.queues.sends.get_mut(rail.queue) {
                queue.abandoned = true;
            }
        }
        Some(peer.leave())
    }

    /// Removes a link. If it is `torn`, its device may never give back the receive that it was filling.
    pub fn remove(&mut self, link: Link, torn: bool) -> Option<Peer<R>> {
        let (peer, receives) = (self.links.remove(link)?, self.receives_per_link());
        if let Some(rail) = peer.rails.first() {
            let first = &mut self.queues.ports[usize::from(rail.ends.0)];
            first.receives.claim(i32::from(torn) - receives);
        }
        Some(peer)
    }

    /// The send queue that a rail holds, which may be none.
    #[inline(always)]
    pub fn grant(&self, link: Link, rail: usize) -> Option<Grant> {
        Some(Grant {
            link,
            rail,
            queue: self.links.get(link)?.rails.get(rail)?.queue,
            allowance: u32::MAX,
        })
    }

    /// Lets whatever found no send queue for the link try again.
    pub fn wake(&mut self, link: Link) {
        self.links.relieve_by_peer(link);
        self.links.schedule(link);
        self.links.has_news = true;
    }

    /// [`Self::wake`], for a link that found its queue full.
    pub fn wake_after_completion(&mut self, link: Link) {
        self.links.refused.insert(link);
        self.links.schedule(link);
    }

    /// The state of a link that the caller has seen to exist.
    #[inline(always)]
    pub fn peer(&mut self, link: Link) -> &mut Peer<R> {
        let peer = self.links.get_mut(link);
        peer.expect("the caller has looked the link up")
    }

    /// A send queue, unless it has been destroyed.
    #[inline(always)]
    pub fn queue(&self, handle: Handle) -> Option<&SendQueue> {
        self.queues.sends.get(handle)
    }

    /// The way of a rail that is open, if it has room. `direct` is as in the queues.
    #[inline(always)]
    pub(super) fn open_way(
        &mut self,
        (link, rail): (Link, usize),
        needs: Needs,
        direct: bool,
    ) -> Option<Way<'_, R>> {
        let (peer, stock) = (self.links.get_mut(link)?, &mut self.queues.stock);
        let &Rail { open, ends, .. } = peer.rails.get(rail)?;
        let queue = self.queues.sends.get_mut(open)?;
        let has_room =
            needs.slots == 1 && queue.is_open() && (!needs.bounce || stock.has_spare_buffer());
        (has_room && (!needs.credit || peer.credits > 0)).then_some(Way {
            peer,
            rail,
            ends,
            queue,
            handle: open,
            stock,
            direct,
            open: true,
        })
    }

    /// Has `post` use a queue that has been granted, and says whether that had room. It is then open
    /// for as long as the grant and its room allow.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        on: Grant,
        (needs, direct): (Needs, bool),
        post: impl FnOnce(&mut Way<'_, R>) -> io::Result<()>,
    ) -> bool {
        let (has_room, share) = (self.queues.has_room(on.queue, needs), self.queues.share());
        let queue = self.queues.sends.get_mut(on.queue).filter(|_| has_room);
        let (Some(queue), Some(peer)) = (queue, self.links.get_mut(on.link)) else {
            return false;
        };
        let posted = post(&mut Way {
            ends: peer.rails[on.rail].ends,
            peer,
            rail: on.rail,
            queue: &mut *queue,
            handle: on.queue,
            stock: &mut self.queues.stock,
            direct,
            open: false,
        });
        match posted {
            Ok(()) => queue.open(on.allowance.min(share), &mut self.queues.stock),
            Err(cause) => self.refused((on.link, on.rail), cause),
        }
        true
    }

    /// The device has refused the last request of a rail.
    #[cold]
    #[inline(never)]
    pub(super) fn refused(&mut self, (link, rail): (Link, usize), cause: io::Error) {
        let handle = self.peer(link).rails[rail].queue;
        if let Some(queue) = self.queues.sends.get_mut(handle) {
            queue.retract(&mut self.queues.stock);
        }
        (self.links).fail(link, Error::os("post a work request", cause));
    }

    /// Whether a message with this header and body needs a bounce buffer.
    #[inline(always)]
    pub(super) fn bounces(&self, header: &Header, body: View<'_>) -> bool {
        Prefix::len_of(R::SHARED, header.used().len()) + body.len() > self.inline
    }

    /// Sends a message that takes no credit.
    pub(super) fn send(&mut self, on: Grant, purpose: Purpose, body: View<'_>) -> bool {
        let header = Header::new(0, []);
        let needs = Needs::new(self.bounces(&header, body), false);
        // SAFETY: it is bounced unless it fits.
        let post =
            |way: &mut Way<'_, R>| unsafe { way.send((purpose, &header), body, needs.bounce) };
        self.post(on, (needs, self.queues.direct), post)
    }

    /// Sends a body to the peer's [`Transport::hear`](super::Transport::hear).
    pub fn send_control(&mut self, on: Grant, body: &[u8]) -> bool {
        self.send(on, Purpose::Control, body.into())
    }

    /// Reads the peer's beacon. Unlike that of a write, a read's completion proves that the
    /// requests before it have reached the peer's memory.
    fn read_beacon(&mut self, on: Grant, waiter: Waiter) -> bool {
        let (into, key) = (self.beacon.get(1).as_ptr(), self.beacon.key);
        self.post(on, (Needs::new(false, false), self.queues.direct), |way| {
            let (address, keys) = way.peer.beacon;
            let from = (address, keys[usize::from(way.ends.1)]);
            let record = Record::new(waiter, Token::default());
            // SAFETY: our beacon is a registered word, and outlives the queue pairs.
            unsafe { way.read(from, (View::from_raw(into, 8), &key), record) }
        })
    }

    /// Posts a request that fails if the peer is gone, and needs nothing from its CPU.
    pub fn probe(&mut self, on: Grant) -> bool {
        self.read_beacon(on, Waiter::Lane)
    }

    /// Asks for a confirmation that the rail's requests so far have taken effect.
    pub(super) fn confirm(&mut self, on: Grant) -> bool {
        if !self.read_beacon(on, Waiter::Confirmation) {
            return false;
        }
        let peer = self.peer(on.link);
        let rail = &mut peer.rails[on.rail];
        (rail.unconfirmed, rail.asked) = (false, rail.asked + 1);
        if let Some(fence) = peer.fence.as_mut().filter(|fence| fence.rail == on.rail) {
            fence.until.get_or_insert(rail.asked);
        }
        true
    }

    /// Sees to it that a completion follows the queue's last request, if there is room for that.
    pub(super) fn signal_tail(&mut self, queue: Handle) {
        let silent = self.queue(queue).filter(|it| it.has_silent_tail());
        if let Some(on) = silent.and_then(|it| self.grant(it.owner?.0, it.owner?.1)) {
            self.probe(on);
        }
    }

    /// Has the credits of idle queues' silent requests come back, and takes back those paid ahead.
    #[cold]
    pub(super) fn recall_credits(&mut self) {
        let sends = self.queues.sends.iter();
        let idle = sends.filter(|(_, queue)| queue.is_idle() && queue.has_silent_tail());
        for queue in idle.map(|(handle, _)| handle).collect::<Vec<_>>() {
            self.signal_tail(queue);
        }
        let Queues { sends, stock, .. } = &mut self.queues;
        sends.iter_mut().for_each(|(_, queue)| queue.shut(stock));
    }

    /// Whether the queue has messages that the peer's device is not known to have taken. If so, it
    /// will become known.
    pub(super) fn is_delivering(&mut self, handle: Handle) -> bool {
        let Some(queue) = self.queue(handle).filter(|queue| queue.has_undelivered()) else {
            return false;
        };
        if queue.is_idle() {
            self.signal_tail(handle);
        }
        true
    }

    /// Gives the messages in a queue that is about to be halted a bounded time to leave. That
    /// takes the peer's device, not its CPU.
    pub fn linger(&mut self, handle: Handle) {
        if (self.queue(handle)).is_some_and(|queue| queue.has_undelivered() && !queue.is_broken()) {
            self.signal_tail(handle);
            self.queues.wait_for(handle, LINGER);
        }
    }
}
