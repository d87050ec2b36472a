//! Turns messages, puts, gets and atomics into work requests on a queue that has been granted.
//!
//! Each call either takes nothing and answers `false`, or posts. A request that the device refuses
//! counts as taken, and fails its link.

use super::buffers::Buffers;
use super::links::{Links, Peer};
use super::queues::{Queues, SendQueue, Waiter};
use super::sizes::Sizes;
use super::wire::{Prefix, PrefixBytes, Purpose};
use super::{Fabric, LaneAddress, Route, Verb, Work};
use crate::{Header, Link, MemoryKey, Target, Token};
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
}

/// The state of a lane that does not depend on its transport. The order of the fields is the order
/// of teardown: queue pairs go before the address handles and the memory that their requests name.
pub(crate) struct Engine<R> {
    pub queues: Queues,
    pub links: Links<R>,
    /// The word that peers read, and the word where our reads of theirs land.
    beacon: Buffers,
    /// The most bytes in an inline request. The transport sets it when it opens.
    pub inline: usize,
}

impl<R: Route> Engine<R> {
    pub(super) fn new(fabric: &Fabric, sizes: Sizes) -> Result<Self> {
        Ok(Self {
            queues: Queues::new(fabric, sizes, R::SHARED)?,
            links: Links::new(),
            beacon: Buffers::new(fabric, 2, 8, Rights::READ)?,
            inline: 0,
        })
    }

    /// What peers need to know of this lane.
    pub fn address(&self) -> LaneAddress {
        let (key, rails) = (self.beacon.registration.remote_key(), &self.queues.rails);
        LaneAddress {
            ports: rails.iter().map(|rail| rail.port.address).collect(),
            window: self.queues.sizes.window(),
            beacon: (self.beacon.get(0).as_ptr() as u64).wrapping_add(key.shift),
            beacon_key: key.rails,
        }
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
        peer.tokens[on.rail] +=
            u32::from(matches!(waiter, Waiter::Borrower(_) | Waiter::Fetcher(..)));
        // SAFETY: the caller vouches for the pieces, and the transport granted the queue.
        let post = |pair: &_, id, signalled| unsafe { peer.route.post(pair, work, id, signalled) };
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
        let buffer = self.queues.free.pop().expect("the caller saw room");
        let bytes = self.queues.bounces.get(buffer).take(len);
        (pieces.iter()).fold(bytes, |rest, &piece| rest.skip(rest.copy_from(piece)));
        let work = work.with(bytes.view(), &self.queues.bounces.key, on.rail);
        // SAFETY: the buffer is registered, and stays taken until the request has completed.
        unsafe { self.post(on, &work, Some(buffer), waiter) }
    }

    /// Sends a message, with all the credits that the peer is owed.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        on: Grant,
        purpose: Purpose,
        header: &Header,
        body: View<'_>,
    ) -> bool {
        let len = Prefix::len(R::SHARED, header.used().len()) + body.len();
        let bounce = len > self.inline;
        if !self.queues.has_room(on.queue, 1, bounce) {
            return false;
        }
        let peer = self.peer(on.link);
        let prefix = Prefix {
            purpose,
            // A control message may be what tells the peer whose credits these would be.
            credits: match purpose {
                Purpose::Control => 0,
                _ => std::mem::take(&mut peer.owed),
            },
            signature: peer.route.signature(),
            header: *header,
        };
        let (mut bytes, work) = (PrefixBytes::default(), Work::new(Verb::Send, 0, 0));
        let pieces = [prefix.write(R::SHARED, &mut bytes), body];
        match bounce {
            true => self.post_bounced(on, work, &pieces, len, Waiter::Nobody),
            false => self.post_inline(on, work, &pieces),
        }
        if matches!(purpose, Purpose::Frame | Purpose::Notice) {
            self.spend_credit(on);
        }
        true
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
        post(self, Work::at(verb, to));
        self.peer(on.link).unflushed |= 1 << on.rail;
        match notify {
            Some(_) if !R::SHARED => self.spend_credit(on),
            // It is inline, so it has room. It must not announce a write that was refused.
            Some(value) if !self.peer(on.link).has_failed() => {
                let header = Header::new(0, [value.into()]);
                self.send(on, Purpose::Notice, &header, View::EMPTY);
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
        let work = Work::new(Verb::Read, address, keys[on.rail]);
        let work = work.with(self.beacon.get(1).view(), &self.beacon.key, on.rail);
        // SAFETY: our beacon is registered, and outlives the queue pairs.
        unsafe { self.post(on, &work, None, waiter) };
        true
    }

    /// Posts a request that fails if the peer is gone, and needs nothing from its CPU.
    pub fn probe(&mut self, on: Grant) -> bool {
        self.read_beacon(on, Waiter::Lane)
    }

    /// Starts a flush on those of the link's queues that are given. All have room.
    pub(super) fn flush(&mut self, link: Link, queues: &[Grant], token: Token) {
        let mut rails = 0;
        for &on in queues {
            self.read_beacon(on, Waiter::Flush);
            rails |= 1 << on.rail;
        }
        let peer = self.peer(link);
        peer.unflushed = 0;
        peer.flushes.push_back((token, rails));
    }

    /// Sees to it that a completion follows the queue's last request, if there is room for that.
    pub(super) fn signal_tail(&mut self, queue: Handle) {
        let silent = self.queue(queue).filter(|it| it.has_silent_tail());
        if let Some((Some(link), rail)) = silent.map(|it| (it.link, it.rail)) {
            self.probe(Grant { link, rail, queue });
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
