//! Turns messages, puts, gets and atomics into work requests on a queue that has been granted.
//!
//! Each call either takes nothing and answers `false`, or posts. A request that the device refuses
//! counts as taken, and fails its link.

use super::buffers::Buffers;
use super::links::{Links, Peer, Rail};
use super::queues::{Queues, SendQueue, Waiter};
use super::sizes::Sizes;
use super::wire::{Prefix, PrefixBytes, Purpose};
use super::{Fabric, LaneAddress, Rails, Route, Verb, Work};
use crate::{Header, Link, MemoryKey, Target, Token, WorkerId};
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
    /// The index of our port and of the peer's.
    pub ends: (u8, u8),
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
    /// A bit for each port that a link has used. The others are polled only by a service.
    pub(super) in_use: u8,
}

impl<R: Route> Engine<R> {
    pub(super) fn new(fabric: &Arc<Fabric>, worker: WorkerId, sizes: Sizes) -> Result<Self> {
        let beacon = Buffers::new(fabric, fabric.all(), (2, 8), Rights::READ)?;
        let key = beacon.registration.remote_key();
        Ok(Self {
            queues: Queues::new(fabric, sizes, R::SHARED)?,
            links: Links::new(),
            address: LaneAddress {
                worker,
                ports: fabric.ports.iter().map(|port| port.address).collect(),
                stripes: fabric.stripes,
                window: sizes.window(),
                beacon: (beacon.get(0).as_ptr() as u64).wrapping_add(key.shift),
                beacon_key: key.rails,
            },
            beacon,
            inline: 0,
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
        self.in_use = ends.fold(self.in_use, |bits, ends| bits | 1 << ends.0);
        let receives = self.receives_per_link();
        self.queues.ports[usize::from(rails.ends[0].0)].claim(receives);
    }

    /// Removes a link. If it is `torn`, its device may never give back the receive that it was filling.
    pub fn remove(&mut self, link: Link, torn: bool) -> Option<Peer<R>> {
        let (peer, receives) = (self.links.remove(link)?, self.receives_per_link());
        if let Some(rail) = peer.rails.first() {
            self.queues.ports[usize::from(rail.ends.0)].claim(i32::from(torn) - receives);
        }
        Some(peer)
    }

    /// The send queue that a rail holds, which may be none.
    #[inline(always)]
    pub fn grant(&self, link: Link, rail: usize) -> Option<Grant> {
        let &Rail { queue, ends, .. } = self.links.get(link)?.rails.get(rail)?;
        Some(Grant {
            link,
            rail,
            queue,
            ends,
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

    /// Posts a request for which there is room.
    ///
    /// # Safety
    /// The pieces of `work` are as [`Route::post`] needs them.
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        on: Grant,
        work: &Work<'_>,
        buffer: Option<u32>,
        waiter: Waiter,
    ) {
        let Some(peer) = self.links.get_mut(on.link) else {
            return;
        };
        let fetches = matches!(waiter, Waiter::Reader(_) | Waiter::Fetcher(..));
        peer.fetches += u32::from(fetches);
        peer.rails[on.rail].tokens += u32::from(fetches || matches!(waiter, Waiter::Borrower(_)));
        // SAFETY: the caller vouches for the pieces, and the transport granted the queue.
        let post = |pair: &_, id, signalled| unsafe {
            peer.route.post(pair, on.rail, work, id, signalled)
        };
        if let Err(cause) = self.queues.submit(on.queue, buffer, waiter, post) {
            let cause = Error::os("post a work request", cause);
            self.links.fail(on.link, cause);
        }
    }

    /// Posts a request whose local memory is copied as it is posted.
    #[inline(always)]
    pub(super) fn post_inline(&mut self, on: Grant, work: Work<'_>, pieces: &[View<'_>]) {
        let no_key = MemoryKey::default();
        let mut work = (pieces.iter()).fold(work, |work, &it| work.with(it, &no_key, 0));
        work.inline = true;
        // SAFETY: the pieces are views, which are readable until this returns.
        unsafe { self.post(on, &work, None, Waiter::Nobody) }
    }

    /// Takes a bounce buffer for which there is room, and adds to `work` `len` bytes of it that
    /// start with `pieces`. It stays taken until its request has completed.
    #[inline(always)]
    fn bounce<'a>(
        &mut self,
        on: Grant,
        work: Work<'a>,
        pieces: &[View<'_>],
        len: usize,
    ) -> (Work<'a>, u32) {
        let buffer = self.queues.free.pop().expect("the caller saw room");
        let (bytes, key) = self.queues.bounces.get(buffer);
        (pieces.iter()).fold(bytes, |rest, &piece| rest.skip(rest.copy_from(piece)));
        (work.with(bytes.view().take(len), key, on.ends.0), buffer)
    }

    /// Posts a request whose local memory is a bounce buffer: `len` bytes that start with `pieces`.
    #[inline]
    pub(super) fn post_bounced(
        &mut self,
        on: Grant,
        work: Work<'_>,
        pieces: &[View<'_>],
        len: usize,
        waiter: Waiter,
    ) {
        let (work, buffer) = self.bounce(on, work, pieces, len);
        // SAFETY: the buffer is registered, and stays taken until the request has completed.
        unsafe { self.post(on, &work, Some(buffer), waiter) }
    }

    /// The start of a message, with all the credits that the peer is owed.
    #[inline(always)]
    fn prefix(&mut self, link: Link, purpose: Purpose, header: &Header) -> Prefix {
        let peer = self.peer(link);
        Prefix {
            purpose,
            // A control message may be what tells the peer whose credits these would be.
            credits: match purpose {
                Purpose::Control => 0,
                _ => std::mem::take(&mut peer.owed),
            },
            signature: peer.route.signature(),
            header: *header,
        }
    }

    /// Sends a frame whose body the device reads in place.
    ///
    /// # Safety
    /// `body` lies in the registration of `key`, until `token` completes or the link is gone.
    pub(super) unsafe fn send_registered(
        &mut self,
        on: Grant,
        header: &Header,
        (body, key): (View<'_>, &MemoryKey),
        token: Token,
    ) -> bool {
        if !self.queues.has_room(on.queue, 1, true) {
            return false;
        }
        let (mut bytes, work) = (PrefixBytes::default(), Work::new(Verb::Send, 0, 0));
        let prefix = (self.prefix(on.link, Purpose::Frame, header)).write(R::SHARED, &mut bytes);
        let (work, buffer) = self.bounce(on, work, &[prefix], prefix.len());
        let work = work.with(body, key, on.ends.0);
        // SAFETY: the bounce buffer stays taken, and our caller vouches for the body.
        unsafe { self.post(on, &work, Some(buffer), Waiter::Borrower(token)) };
        self.spend_credit(on);
        true
    }

    /// Sends a message whose body is copied.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        on: Grant,
        purpose: Purpose,
        header: &Header,
        body: View<'_>,
    ) -> bool {
        let len = Prefix::len(R::SHARED, header.used().len()) + body.len();
        let bounced = (len > self.inline).then_some(len);
        let has_room = self.queues.has_room(on.queue, 1, bounced.is_some());
        if has_room {
            self.post_message(on, purpose, header, body, bounced);
        }
        has_room
    }

    /// Posts a message for which there is room: inline, or in the `bounced` bytes of a buffer.
    #[inline(always)]
    fn post_message(
        &mut self,
        on: Grant,
        purpose: Purpose,
        header: &Header,
        body: View<'_>,
        bounced: Option<usize>,
    ) {
        let prefix = self.prefix(on.link, purpose, header);
        let (mut bytes, work) = (PrefixBytes::default(), Work::new(Verb::Send, 0, 0));
        let pieces = [prefix.write(R::SHARED, &mut bytes), body];
        match bounced {
            Some(len) => self.post_bounced(on, work, &pieces, len, Waiter::Nobody),
            None => self.post_inline(on, work, &pieces),
        }
        if matches!(purpose, Purpose::Frame | Purpose::Notice) {
            self.spend_credit(on);
        }
    }

    #[inline(always)]
    fn spend_credit(&mut self, on: Grant) {
        self.peer(on.link).credits -= 1;
        if let Some(queue) = self.queues.sends.get_mut(on.queue) {
            queue.undelivered = queue.outstanding;
        }
    }

    /// Sends a body to the peer's [`Transport::hear`](super::Transport::hear).
    pub fn send_control(&mut self, on: Grant, body: &[u8]) -> bool {
        self.send(on, Purpose::Control, &Header::new(0, []), body.into())
    }

    /// Has `post` complete and post a write, and follows it with its notification if that is a message.
    #[inline(always)]
    pub(super) fn put(
        &mut self,
        on: Grant,
        to: &Target,
        bounce: bool,
        notify: Option<u32>,
        post: impl FnOnce(&mut Self, Work<'static>),
    ) -> bool {
        let slots = 1 + u32::from(R::SHARED && notify.is_some());
        if !self.queues.has_room(on.queue, slots, bounce) {
            return false;
        }
        let immediate = notify.filter(|_| !R::SHARED);
        let verb = immediate.map_or(Verb::Write, Verb::WriteAndNotify);
        post(self, Work::at(verb, to, on.ends.1));
        self.peer(on.link).rails[on.rail].unconfirmed = true;
        match notify {
            Some(_) if !R::SHARED => self.spend_credit(on),
            // Its room was seen above. It must not announce a write that was refused.
            Some(value) if !self.peer(on.link).has_failed() => {
                let header = Header::new(0, [value.into()]);
                self.post_message(on, Purpose::Notice, &header, View::EMPTY, None);
            }
            _ => {}
        }
        true
    }

    /// Reads the peer's beacon. Unlike that of a write, a read's completion proves that the
    /// requests before it have reached the peer's memory.
    fn read_beacon(&mut self, on: Grant, waiter: Waiter) -> bool {
        if !self.queues.has_room(on.queue, 1, false) {
            return false;
        }
        let (address, keys) = self.peer(on.link).beacon;
        let work = Work::new(Verb::Read, address, keys[usize::from(on.ends.1)]);
        let work = work.with(self.beacon.get(1).view(), &self.beacon.key, on.ends.0);
        // SAFETY: our beacon is registered, and outlives the queue pairs.
        unsafe { self.post(on, &work, None, waiter) };
        true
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

    /// Whether the queue has messages that the peer's device is not known to have taken. If so, it
    /// will become known.
    pub(super) fn is_delivering(&mut self, handle: Handle) -> bool {
        let Some(queue) = self.queue(handle).filter(|queue| queue.undelivered > 0) else {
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
        if (self.queue(handle)).is_some_and(|queue| queue.undelivered > 0 && !queue.broken) {
            self.signal_tail(handle);
            self.queues.wait_for(handle, LINGER);
        }
    }
}
