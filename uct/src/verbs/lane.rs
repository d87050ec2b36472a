//! The lane that both RDMA transports are: it checks an operation, finds it a way and posts it.

use super::buffers::SEGMENT;
use super::engine::LINGER;
use super::links::{Fence, Rail};
use super::queues::Needs;
use super::send_queue::{Record, SendQueue, Waiter};
use super::way::{Source, Way};
use super::wire::{Prefix, Purpose};
use super::work::remote;
use super::{Engine, Farewell, Grant, Peer, PortQueues, Reports, Route, Transport, Verb, events};
use crate::{Armed, Atomic, Caps, Features, Header, Identity, Lane, Limits, Link};
use crate::{MemoryKey, Sent, Sink, Target, Token};
use std::io;
use std::mem::take;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;
use ucs::event::{EventSet, Interest};
use ucs::{Result, View, ViewMut};

/// The token of the transport's descriptor. Port `n` has `2n` for completions and `2n + 1` for events.
const TRANSPORT: u64 = u64::MAX;
/// Bodies of frames and of puts up to these sizes end in the block of an mlx5 request in which they
/// start. They are posted by code that calls nothing, and so saves few registers.
const SMALL_FRAME: usize = 32;
const SMALL_PUT: usize = 28;

/// Keeps a call, and the registers that it needs, out of its caller's common path.
#[inline(never)]
pub(super) fn aside<T>(call: impl FnOnce() -> T) -> T {
    call()
}

/// `DIRECT` is whether its engine's queues are.
pub(crate) struct VerbsLane<T: Transport, const DIRECT: bool> {
    /// First, since it may hold a queue pair that must go before the engine's queues.
    pub(super) transport: T,
    pub(super) engine: Engine<T::Route>,
    events: EventSet,
    caps: Caps,
    /// A bit for each port whose failure has ended its links.
    given_up: u8,
    /// Whether it has been polled since its last service.
    polled: bool,
}

impl<T: Transport, const DIRECT: bool> VerbsLane<T, DIRECT> {
    pub(super) fn new(engine: Engine<T::Route>, transport: T) -> Result<Self> {
        assert_eq!(engine.queues.direct, DIRECT);
        let (events, ports) = (EventSet::new()?, &engine.queues.ports);
        for (queues, token) in ports.iter().zip((0..).step_by(2)) {
            events.add(queues.completions.descriptor(), Interest::Read, token)?;
            events.add(queues.port.event_descriptor(), Interest::Read, token + 1)?;
        }
        if let Some(descriptor) = transport.descriptor() {
            events.add(descriptor, Interest::Read, TRANSPORT)?;
        }
        let zcopy = (ports.iter().map(|it| it.port.max_message)).fold(1 << 30, usize::min);
        let short = (engine.inline).saturating_sub(Prefix::len_of(T::Route::SHARED, 1));
        let mut caps = Caps {
            features: Features::REGISTERED_SENDS,
            send: Limits::new(short, SEGMENT, 0),
            put: Limits::new(engine.inline, SEGMENT, zcopy),
            get: Limits::new(0, SEGMENT, zcopy),
            masked_widths: engine.method.working_widths(),
            zcopy_from: 16 << 10,
            rendezvous_from: 64 << 10,
            bytes_per_ns: 12,
            ..Caps::default()
        };
        caps.features.set(
            Features::ATOMICS,
            ports.iter().all(|it| it.port.has_atomics()),
        );
        transport.describe(&mut caps);
        Ok(Self {
            transport,
            engine,
            events,
            caps,
            given_up: 0,
            polled: false,
        })
    }

    /// Has `post` post an operation, and then answers `taken`.
    #[inline(always)]
    fn attempt(
        &mut self,
        (link, rail): (Link, usize),
        needs: Needs,
        taken: Sent,
        post: impl FnOnce(&mut Way<'_, T::Route>) -> io::Result<()>,
    ) -> Sent {
        if let Some(mut way) = self.engine.open_way((link, rail), needs, DIRECT) {
            post(&mut way).unwrap_or_else(|cause| self.engine.refused((link, rail), cause));
            return taken;
        }
        aside(move || {
            let Some(peer) = self.peer(link) else {
                return Sent::Invalid;
            };
            let may_post = !peer.has_failed() && (!needs.credit || peer.credits > 0);
            let fence = peer.fence.filter(|fence| fence.rail != rail);
            let post = |engine: &mut Engine<_>, on: Grant| {
                // Any fence that the link still has is this rail's own.
                let peer = engine.peer(link);
                if !peer.has_failed() {
                    peer.rails[rail].open = on.queue;
                }
                engine.post(on, (needs, DIRECT), post)
            };
            if !may_post {
                self.engine.peer(link).awaits_peer = true;
            } else if fence.is_none_or(|it| self.pass(link, it)) && self.post(link, rail, post) {
                return taken;
            }
            Sent::NoRoom
        })
    }

    /// Has `post` use the rail's queue, or else notes what the link waits for.
    #[inline(always)]
    fn post(
        &mut self,
        link: Link,
        rail: usize,
        post: impl FnOnce(&mut Engine<T::Route>, Grant) -> bool,
    ) -> bool {
        let on = self.transport.admit(&mut self.engine, link, rail);
        match on.map(|on| post(&mut self.engine, on)) {
            Some(true) => return true,
            Some(false) => _ = self.engine.links.refused.insert(link),
            None => self.engine.peer(link).awaits_peer = true,
        }
        false
    }

    /// Whether another rail may go on. Until then, a confirmation of the fence's rail is under way.
    #[cold]
    fn pass(&mut self, link: Link, Fence { rail, until }: Fence) -> bool {
        let peer = self.engine.peer(link);
        if until.is_some_and(|until| peer.rails[rail].confirmed >= until) {
            peer.fence = None;
            return true;
        }
        if until.is_some() || self.post(link, rail, Engine::confirm) {
            self.engine.links.refused.insert(link);
        }
        false
    }

    /// Whether a target names a rail that its link has. Any has a first, once it is connected.
    #[inline(always)]
    fn has_rail(&self, target: &Target) -> bool {
        let peer = || self.engine.links.get(target.link);
        target.rail == 0 || peer().is_some_and(|peer| target.rail < peer.striped)
    }

    /// [`Self::attempt`] for a put of at `most` so many bytes.
    ///
    /// # Safety
    /// As [`Way::put`], for data within that limit.
    #[inline(always)]
    unsafe fn put(
        &mut self,
        to: &Target,
        (data, source, most): (View<'_>, Source<'_>, usize),
        notify: Option<u32>,
    ) -> Sent {
        if data.len() > most || !self.has_rail(to) {
            return Sent::Invalid;
        }
        let (link, message) = (to.link, T::Route::SHARED && notify.is_some());
        let needs = Needs {
            slots: 1 + u32::from(message),
            bounce: matches!(source, Source::Bounced),
            credit: notify.is_some(),
        };
        let taken = match source {
            Source::InPlace(..) => Sent::Later,
            _ => Sent::Done,
        };
        // A notification that is a message must not overtake the link's hello or miss its goodbye.
        // So its put takes rail 0 too, with a fence on either side.
        let moved = message && to.rail != 0;
        if let Some(peer) = self.engine.links.get_mut(link).filter(|_| moved)
            && peer.fence.is_none()
            && !peer.rails[to.rail].is_settled(&self.engine.queues.sends)
        {
            peer.fence_behind(to.rail);
        }
        let rail = if moved { 0 } else { to.rail };
        self.attempt(
            (link, rail),
            needs,
            taken,
            #[inline(always)]
            move |way| {
                if moved {
                    way.peer.fence_behind(0);
                }
                // SAFETY: the caller's promise.
                unsafe { way.put(to, (data, source), notify) }
            },
        )
    }

    /// A link that the layer above still has.
    #[inline(always)]
    fn peer(&self, link: Link) -> Option<&Peer<T::Route>> {
        self.engine.links.get(link).filter(|peer| !peer.gone)
    }

    /// [`Self::attempt`] for a get or an atomic whose result comes through a bounce buffer.
    ///
    /// # Safety
    /// As [`Way::fetch`].
    #[inline(always)]
    unsafe fn fetch(
        &mut self,
        (at, rail): (&Target, usize),
        what: (Verb<'_>, usize),
        (waiter, token): (Waiter, Token),
    ) -> Sent {
        self.attempt(
            (at.link, rail),
            Needs::new(true, false),
            Sent::Later,
            #[inline(always)]
            // SAFETY: the caller's promise.
            move |way| unsafe { way.fetch(at, what, Record::new(waiter, token)) },
        )
    }

    /// [`Lane::atomic`], whatever its kind and its rail.
    #[inline(never)]
    fn any_atomic(&mut self, at: &Target, atomic: &Atomic, token: Token) -> Sent {
        let width = atomic.width();
        let known = match is_plain(atomic) {
            true => self.caps.features.contains(Features::ATOMICS),
            false => width.is_power_of_two() && self.caps.masked_widths & width != 0,
        };
        let fits = known && at.rail == 0 && at.address.is_multiple_of(width as u64);
        let peer = self.peer(at.link).filter(|_| fits);
        let Some((peer, rail)) = peer.and_then(|it| Some((it, usize::from(it.atomic_rail?))))
        else {
            return Sent::Invalid;
        };
        let reverses = |rail: &Rail| self.engine.method.reverses(rail.ends.0.into(), width);
        let waiter = match !is_plain(atomic) && peer.rails.get(rail).is_some_and(reverses) {
            true => Waiter::Reverser,
            false => Waiter::Fetcher,
        };
        // SAFETY: the queues were made for each width that is known.
        unsafe { self.fetch((at, rail), (Verb::Atomic(atomic), width), (waiter, token)) }
    }

    /// Reads the descriptors that are readable, and says whether the transport's is.
    #[inline(never)]
    fn read_events(&mut self) -> bool {
        let mut transport = false;
        for token in self.events.ready() {
            match self.engine.queues.ports.get_mut(token as usize / 2) {
                Some(queues) if token % 2 == 0 => queues.completions.clear(),
                Some(queues) => events::read(&queues.port),
                None => transport = true,
            }
        }
        transport
    }

    /// Fails the links of each port that has come to be beyond use.
    #[cold]
    fn check_ports(&mut self) {
        let Engine { queues, links, .. } = &mut self.engine;
        for (index, port) in (0..).zip(&queues.ports) {
            if self.given_up & 1 << index == 0
                && let Some(cause) = port.fault()
            {
                self.given_up |= 1 << index;
                for link in links.numbers() {
                    let mut rails = links.get(link).into_iter().flat_map(|peer| &peer.rails);
                    if rails.any(|rail| rail.ends.0 == index) {
                        links.fail(link, cause.clone());
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn is_plain(atomic: &Atomic) -> bool {
    matches!(atomic, Atomic::Add(_) | Atomic::CompareSwap { .. })
}

// SAFETY: a zcopy request holds its token until it completes. `Transport::close` returns only when
// the device has let go of the link's requests, and dropping the engine destroys all queue pairs.
// Every other view is copied before the call returns.
unsafe impl<T: Transport, const DIRECT: bool> Lane for VerbsLane<T, DIRECT> {
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn address(&self) -> Vec<u8> {
        self.transport.address(&self.engine)
    }

    fn connect(&mut self, peer: &Identity, address: &[u8], channel: u32) -> Result<Link> {
        self.transport
            .connect(&mut self.engine, peer, address, channel)
    }

    fn disconnect(&mut self, link: Link) {
        if self.peer(link).is_some()
            && let Some((_, failure)) = self.engine.leave(link)
        {
            let farewell = failure.map_or(Farewell::Orderly, |_| Farewell::Abrupt);
            self.transport.close(&mut self.engine, link, farewell);
        }
    }

    fn send_short(&mut self, link: Link, header: &Header, body: View<'_>) -> Sent {
        match body.len() + 8 * header.used().len().saturating_sub(1) <= self.caps.send.short {
            true => self.send_bcopy(link, header, body),
            false => Sent::Invalid,
        }
    }

    fn send_word(&mut self, link: Link, kind: u8, word: u64, body: View<'_>) -> Sent {
        let header = move || Header::new(kind, [word]);
        if body.len() > SMALL_FRAME || !DIRECT && self.engine.bounces(&header(), body) {
            return self.send_short(link, &header(), body);
        }
        self.attempt(
            (link, 0),
            Needs::new(false, true),
            Sent::Done,
            #[inline(always)]
            // SAFETY: it fits, as any small frame does a ring.
            move |way| unsafe { way.send((Purpose::Frame, &header()), body, false) },
        )
    }

    #[inline(never)]
    fn send_bcopy(&mut self, link: Link, header: &Header, body: View<'_>) -> Sent {
        if body.len() > SEGMENT {
            return Sent::Invalid;
        }
        let bounced = self.engine.bounces(header, body);
        self.attempt(
            (link, 0),
            Needs::new(bounced, true),
            Sent::Done,
            #[inline(always)]
            // SAFETY: it is bounced unless it fits.
            move |way| unsafe { way.send((Purpose::Frame, header), body, bounced) },
        )
    }

    unsafe fn send_registered(
        &mut self,
        link: Link,
        header: &Header,
        body: View<'_>,
        key: MemoryKey,
        token: Token,
    ) -> Sent {
        if body.len() > SEGMENT {
            return Sent::Invalid;
        }
        // SAFETY: the caller keeps `body` registered and valid until the token completes.
        let post = move |way: &mut Way<'_, _>| unsafe { way.lend(header, (body, &key), token) };
        self.attempt((link, 0), Needs::new(true, true), Sent::Later, post)
    }

    fn await_room(&mut self, link: Link) -> bool {
        let known = self.peer(link).is_some();
        if known {
            self.engine.links.room.promise(link);
        }
        known
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> usize {
        self.polled = true;
        self.turn(0..self.engine.in_use, sink)
    }

    fn service(&mut self, sink: &mut dyn Sink, readable: bool) -> usize {
        let transport_readable = readable && self.read_events();
        let ports = &self.engine.queues.ports;
        // The ports in use are left to a caller that polls them.
        let first = if take(&mut self.polled) && !readable {
            self.engine.in_use
        } else {
            0
        };
        let unpolled = first..ports.len();
        if ports.iter().any(PortQueues::is_faulty) {
            self.check_ports();
        }
        let reported = if unpolled.is_empty() {
            0
        } else {
            self.turn(unpolled, sink)
        };
        (self.transport).service(&mut self.engine, sink, transport_readable);
        if self.engine.queues.are_credits_short() {
            self.engine.recall_credits();
        }
        reported + self.finish_turn(sink)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.events.as_fd())
    }

    fn arm(&mut self) -> Armed {
        if self.engine.links.room.keep_awake() || self.engine.links.has_news {
            return Armed::Busy;
        }
        for (index, port) in self.engine.queues.ports.iter_mut().enumerate() {
            if self.given_up & 1 << index == 0
                && let Err(cause) = port.completions.arm()
            {
                port.fail("wait for completions", cause);
            }
            // What completed before the request raises no event.
            if port.poll(DIRECT) || !port.polled.is_empty() {
                self.engine.in_use = self.engine.in_use.max(index + 1);
                return Armed::Busy;
            }
        }
        self.check_ports();
        if self.engine.links.any_failed() {
            return Armed::Busy;
        }
        self.transport.arm(&mut self.engine)
    }

    fn is_delivered(&mut self, link: Link) -> bool {
        let queues = self.engine.links.get(link).map(Peer::queues);
        let delivering = |&queue: &_| self.engine.is_delivering(queue);
        queues.into_iter().flatten().filter(delivering).count() == 0
    }

    fn rails(&self, link: Link) -> usize {
        self.engine.links.get(link).map_or(1, |peer| peer.striped)
    }

    fn put_short(&mut self, to: &Target, data: View<'_>, notify: Option<u32>) -> Sent {
        let most = self.caps.put.short;
        // SAFETY: that much fits inline, as any small put does a ring.
        unsafe {
            if data.len() > SMALL_PUT || to.rail != 0 || notify.is_some() {
                return aside(move || self.put(to, (data, Source::Inline, most), notify));
            }
            self.put(
                to,
                (data, Source::Inline, if DIRECT { SMALL_PUT } else { most }),
                None,
            )
        }
    }

    fn put_bcopy(&mut self, to: &Target, data: View<'_>, notify: Option<u32>) -> Sent {
        // SAFETY: it is bounced.
        unsafe { self.put(to, (data, Source::Bounced, SEGMENT), notify) }
    }

    unsafe fn put_zcopy(
        &mut self,
        to: &Target,
        data: View<'_>,
        key: MemoryKey,
        notify: Option<u32>,
        token: Token,
    ) -> Sent {
        let source = (data, Source::InPlace(&key, token), self.caps.put.zcopy);
        // SAFETY: the caller keeps `data` registered and valid until the token completes.
        unsafe { self.put(to, source, notify) }
    }

    fn get_bcopy(&mut self, from: &Target, len: usize, token: Token) -> Sent {
        let (what, waiter) = ((Verb::Read, len), (Waiter::Fetcher, token));
        // SAFETY: it is no atomic.
        unsafe {
            match from.rail {
                _ if len > SEGMENT || !self.has_rail(from) => Sent::Invalid,
                0 if len > 0 => self.fetch((from, 0), what, waiter),
                rail => aside(move || self.fetch((from, rail), what, waiter)),
            }
        }
    }

    unsafe fn get_zcopy(
        &mut self,
        from: &Target,
        into: ViewMut<'_>,
        key: MemoryKey,
        token: Token,
    ) -> Sent {
        if into.len() > self.caps.get.zcopy || !self.has_rail(from) {
            return Sent::Invalid;
        }
        let (rail, into) = ((from.link, from.rail), (into.view(), &key));
        self.attempt(rail, Needs::new(false, false), Sent::Later, move |way| {
            // SAFETY: the caller keeps `into` registered and valid until the token completes.
            unsafe {
                way.read(
                    remote(from, way.ends.1),
                    into,
                    Record::new(Waiter::Reader, token),
                )
            }
        })
    }

    fn atomic(&mut self, at: &Target, atomic: &Atomic, token: Token) -> Sent {
        let first = self
            .engine
            .links
            .get(at.link)
            .is_some_and(|it| it.atomic_rail == Some(0));
        let usual = first && is_plain(atomic) && at.rail == 0 && at.address.is_multiple_of(8);
        if !usual || !self.caps.features.contains(Features::ATOMICS) {
            return self.any_atomic(at, atomic, token);
        }
        // SAFETY: every queue takes a plain atomic.
        unsafe { self.fetch((at, 0), (Verb::Atomic(atomic), 8), (Waiter::Fetcher, token)) }
    }

    fn fence(&mut self, link: Link) -> bool {
        let sends = &self.engine.queues.sends;
        // What follows a read or an atomic could overtake it.
        let fetches = |rail: &Rail| sends.get(rail.queue).is_some_and(SendQueue::has_fetches);
        let peer = self.engine.links.get_mut(link);
        let Some(peer) = peer.filter(|it| !it.rails.iter().any(fetches)) else {
            return false;
        };
        let mut busy = (0..peer.rails.len()).filter(|&rail| !peer.rails[rail].is_settled(sends));
        let (rail, alone) = (busy.next(), busy.next().is_none());
        match rail {
            Some(rail) if alone => peer.fence_behind(rail),
            Some(_) => {}
            None => peer.fence = None,
        }
        alone
    }

    fn flush(&mut self, link: Link, token: Token) -> Sent {
        let Some(peer) = self.peer(link) else {
            return Sent::Invalid;
        };
        if peer
            .rails
            .iter()
            .all(|rail| rail.is_settled(&self.engine.queues.sends))
        {
            return Sent::Done;
        }
        let mut wanted = [0; crate::MAX_RAILS];
        for (rail, wanted) in wanted.iter_mut().enumerate().take(peer.rails.len()) {
            let busy = self.engine.peer(link).rails[rail];
            let (busy, peer) = (
                busy.is_busy(&self.engine.queues.sends),
                self.engine.peer(link),
            );
            if busy && (peer.has_failed() || !self.post(link, rail, Engine::confirm)) {
                return Sent::NoRoom;
            }
            *wanted = self.engine.peer(link).rails[rail].asked;
        }
        self.engine.peer(link).flushes.push_back((token, wanted));
        Sent::Later
    }
}

impl<T: Transport, const DIRECT: bool> Drop for VerbsLane<T, DIRECT> {
    fn drop(&mut self) {
        if self.engine.queues.ports[0].completions.queue.is_inherited() {
            return;
        }
        // A connected link must stay open until its frames have left. On shared queue pairs the
        // goodbye follows them, and nothing else would tell the peer. It waits while any succeeds.
        let (mut since, mut fewest) = (Instant::now(), usize::MAX);
        loop {
            self.service(&mut Reports::default(), false);
            if T::Route::SHARED {
                (self.engine.links.numbers()).for_each(|link| self.disconnect(link));
            }
            let links = self.engine.links.numbers();
            // A link that is gone has yet to say goodbye.
            let leaving = links.filter(|&link| {
                !self.is_delivered(link) || self.engine.links.get(link).is_some_and(|it| it.gone)
            });
            match leaving.count() {
                0 => break,
                count if count < fewest => (since, fewest) = (Instant::now(), count),
                _ if since.elapsed() > 2 * LINGER => break,
                _ => std::thread::yield_now(),
            }
        }
    }
}
