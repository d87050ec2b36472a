//! Turns messages, puts, gets and atomics into work requests on a queue that has been granted.
//!
//! Each call either takes nothing and answers `false`, or posts. A request that the device refuses
//! counts as taken, and fails its link.

use super::buffers::Buffers;
use super::links::{Links, Peer};
use super::queues::{Queues, Waiter};
use super::sizes::Sizes;
use super::wire::{Prefix, PrefixBytes, Purpose};
use super::{Card, Fabric, Route, Verb, Work};
use crate::{Header, Link, Target, Token};
use std::time::Duration;
use ucs::memory::Rights;
use ucs::slab::Handle;
use ucs::{Error, Result, View};

/// How long frames that were sent get to leave when their link or lane ends.
pub(super) const LINGER: Duration = Duration::from_millis(500);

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
        let rails = if R::SHARED { 1 } else { fabric.ports.len() };
        Ok(Self {
            queues: Queues::new(fabric, rails, sizes, R::SHARED)?,
            links: Links::new(),
            beacon: Buffers::new(fabric, 2, 8, Rights::READ)?,
            inline: 0,
        })
    }

    /// What peers need to know of this lane.
    pub fn card(&self) -> Card {
        let key = self.beacon.registration.remote_key();
        Card {
            ports: self
                .queues
                .rails
                .iter()
                .map(|rail| rail.port.address)
                .collect(),
            window: self.queues.sizes.window(),
            beacon: (self.beacon.get(0).as_ptr() as u64).wrapping_add(key.shift),
            beacon_key: key.rails,
        }
    }

    /// The state of a link that the caller has seen to exist.
    #[inline(always)]
    pub fn peer(&mut self, link: Link) -> &mut Peer<R> {
        self.links
            .get_mut(link)
            .expect("the caller has looked the link up")
    }

    /// Posts a request for which there is room.
    ///
    /// # Safety
    /// The pieces of `work` are as [`Route::post`] needs them.
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        link: Link,
        queue: Handle,
        work: &Work<'_>,
        buffer: Option<u32>,
        waiter: Waiter,
    ) {
        let Some(peer) = self.links.get(link) else {
            return;
        };
        // SAFETY: the caller's promise; the transport granted the queue.
        let post = |pair: &_, id, signalled| unsafe { peer.route.post(pair, work, id, signalled) };
        if let Err(cause) = self.queues.submit(queue, buffer, waiter, post) {
            self.links
                .fail(link, Error::os("post a work request", cause));
        }
    }

    /// Posts a request whose local memory is a bounce buffer: `len` bytes that start with `pieces`.
    #[inline]
    pub(super) fn post_bounced(
        &mut self,
        link: Link,
        (queue, rail): (Handle, usize),
        work: Work<'_>,
        pieces: &[View<'_>],
        len: usize,
        waiter: Waiter,
    ) {
        let buffer = self.queues.take_buffer();
        let bytes = self.queues.bounces.get(buffer).take(len);
        pieces
            .iter()
            .fold(bytes, |rest, &piece| rest.skip(rest.copy_from(piece)));
        let work = work.with(bytes.view(), &self.queues.bounces.key, rail);
        // SAFETY: the buffer is registered, and stays taken until the request has completed.
        unsafe { self.post(link, queue, &work, Some(buffer), waiter) }
    }

    /// Sends a message, with all the credits that the peer is owed.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        link: Link,
        queue: Handle,
        purpose: Purpose,
        header: &Header,
        body: View<'_>,
    ) -> bool {
        let len = Prefix::len(R::SHARED, header.used().len()) + body.len();
        let bounce = len > self.inline;
        if !self.queues.has_room(queue, 1, bounce) {
            return false;
        }
        let peer = self.peer(link);
        // A control message may be what tells the peer whose credits these would be.
        let credits = if purpose == Purpose::Control {
            0
        } else {
            std::mem::take(&mut peer.owed)
        };
        let prefix = Prefix {
            purpose,
            credits,
            signature: peer.route.signature(),
            header: *header,
        };
        let mut bytes = PrefixBytes::default();
        let (prefix, work) = (
            prefix.write(R::SHARED, &mut bytes),
            Work::new(Verb::Send, 0, 0),
        );
        if bounce {
            self.post_bounced(link, (queue, 0), work, &[prefix, body], len, Waiter::Nobody);
        } else {
            // SAFETY: both pieces are views.
            unsafe {
                self.post(
                    link,
                    queue,
                    &work.with_inline(prefix).with_inline(body),
                    None,
                    Waiter::Nobody,
                )
            };
        }
        if matches!(purpose, Purpose::Frame | Purpose::Notice) {
            self.spend_credit(link, queue);
        }
        true
    }

    #[inline(always)]
    fn spend_credit(&mut self, link: Link, queue: Handle) {
        self.peer(link).credits -= 1;
        if let Some(queue) = self.queues.sends.get_mut(queue) {
            queue.mark_message();
        }
    }

    /// Sends a body to the peer's [`Transport::hear`](super::Transport::hear).
    pub fn send_control(&mut self, link: Link, queue: Handle, body: &[u8]) -> bool {
        self.send(
            link,
            queue,
            Purpose::Control,
            &Header::new(0, []),
            body.into(),
        )
    }

    /// Has `post` complete and post a write, and follows it with its notification if that is a message.
    #[inline(always)]
    pub(super) fn put(
        &mut self,
        to: &Target,
        queue: Handle,
        bounce: bool,
        notify: Option<u32>,
        post: impl FnOnce(&mut Self, Work<'static>),
    ) -> bool {
        let by_message = notify.filter(|_| R::SHARED);
        if !self
            .queues
            .has_room(queue, 1 + u32::from(by_message.is_some()), bounce)
        {
            return false;
        }
        let immediate = notify.filter(|_| !R::SHARED);
        post(
            self,
            Work::at(immediate.map_or(Verb::Write, Verb::WriteAndNotify), to),
        );
        self.peer(to.link).unflushed |= 1 << to.rail;
        if let Some(value) = by_message {
            // It is inline, so it has room. It must not announce a write that was refused.
            if !self.peer(to.link).has_failed() {
                self.send(
                    to.link,
                    queue,
                    Purpose::Notice,
                    &Header::new(0, [value.into()]),
                    View::EMPTY,
                );
            }
        } else if immediate.is_some() {
            self.spend_credit(to.link, queue);
        }
        true
    }

    /// Reads the peer's beacon. Unlike that of a write, a read's completion proves that the
    /// requests before it have reached the peer's memory.
    pub(super) fn read_beacon(
        &mut self,
        link: Link,
        queue: Handle,
        rail: usize,
        waiter: Waiter,
    ) -> bool {
        if !self.queues.has_room(queue, 1, false) {
            return false;
        }
        let (address, keys) = self.peer(link).beacon;
        let work = Work::new(Verb::Read, address, keys[rail]).with(
            self.beacon.get(1).view(),
            &self.beacon.key,
            rail,
        );
        // SAFETY: our beacon is registered, and outlives the queue pairs.
        unsafe { self.post(link, queue, &work, None, waiter) };
        true
    }

    /// Posts a request that fails if the peer is gone, and needs nothing from its CPU.
    pub fn probe(&mut self, link: Link, queue: Handle) -> bool {
        self.read_beacon(link, queue, 0, Waiter::Lane)
    }

    /// Starts a flush on those of the link's queues that are given. All have room.
    pub(super) fn flush(&mut self, link: Link, queues: &[(usize, Handle)], token: Token) {
        let mut rails = 0;
        for &(rail, queue) in queues {
            self.read_beacon(link, queue, rail, Waiter::Flush);
            rails |= 1 << rail;
        }
        let peer = self.peer(link);
        peer.unflushed = 0;
        peer.flushes.push_back((token, rails));
    }

    /// Sees to it that a completion follows the queue's last request, if there is room for that.
    pub(super) fn signal_tail(&mut self, handle: Handle) {
        if let Some(queue) = self
            .queues
            .sends
            .get(handle)
            .filter(|queue| queue.has_silent_tail())
            && let Some(link) = queue.link
        {
            self.read_beacon(link, handle, queue.rail, Waiter::Lane);
        }
    }

    /// Whether the queue has messages that the peer's device is not known to have taken. If so, it
    /// will become known.
    pub(super) fn is_delivering(&mut self, handle: Handle) -> bool {
        let Some(queue) = self
            .queues
            .sends
            .get(handle)
            .filter(|queue| queue.undelivered > 0)
        else {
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
        if self
            .queues
            .sends
            .get(handle)
            .is_some_and(|queue| queue.undelivered > 0 && !queue.broken)
        {
            self.signal_tail(handle);
            self.queues.wait_for(handle, LINGER);
        }
    }
}
