//! The lane that both RDMA transports are: it checks an operation, finds it a way and posts it.

use super::buffers::SEGMENT;
use super::engine::LINGER;
use super::links::Rail;
use super::queues::Needs;
use super::send_queue::{Record, SendQueue, Waiter};
use super::way::{Source, Way};
use super::wire::{Prefix, Purpose};
use super::work::remote;
use super::{Engine, Farewell, Peer, PortQueues, Reports, Route, Transport, Verb, events};
use crate::{Armed, Atomic, Caps, Features, Header, Identity, Lane, Limits, Link};
use crate::{MemoryKey, Sent, Sink, Target, Token};
use std::mem::take;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;
use ucs::event::{EventSet, Interest};
use ucs::{Result, View, ViewMut};

/// The token of the transport's descriptor. Port `n` has `2n` for completions and `2n + 1` for events.
const TRANSPORT: u64 = u64::MAX;
/// Bodies of frames and of puts up to these sizes end in the block of an mlx5 request in which they
/// start. On an open rail they are posted by code that calls nothing, and so saves few registers.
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
    pub(super) caps: Caps,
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
        let has_atomics = ports.iter().all(|it| it.port.has_atomics());
        caps.features.set(Features::ATOMICS, has_atomics);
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
        #[inline(never)]
        fn in_general(
            lane: &mut impl Lane,
            link: Link,
            kind: u8,
            word: u64,
            body: View<'_>,
        ) -> Sent {
            lane.send_short(link, &Header::new(kind, [word]), body)
        }
        let header = Header::new(kind, [word]);
        let posted = body.len() <= SMALL_FRAME
            && (DIRECT || !self.engine.bounces(&header, body))
            && self.post_if_open(
                (link, 0),
                Needs::new(false, true),
                #[inline(always)]
                // SAFETY: it fits, as any small frame does a ring.
                |way| unsafe { way.send((Purpose::Frame, &header), body, false) },
            );
        if posted {
            return Sent::Done;
        }
        in_general(self, link, kind, word, body)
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
        // The ports in use are left to a caller that polls them, unless a shared queue would seem stalled.
        let first = if take(&mut self.polled) && !readable && !T::Route::SHARED {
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

    fn devices(&self, link: Link) -> Vec<String> {
        let peer = self.engine.links.get(link);
        let rails = peer.iter().flat_map(|it| it.rails.iter().take(it.striped));
        let ports = rails.map(|rail| &self.engine.queues.ports[usize::from(rail.ends.0)]);
        ports.map(|it| it.port.name.clone()).collect()
    }

    fn rails(&self, link: Link) -> usize {
        self.engine.links.get(link).map_or(1, |peer| peer.striped)
    }

    #[inline(never)]
    fn put_short(&mut self, to: &Target, data: View<'_>, notify: Option<u32>) -> Sent {
        // SAFETY: that much fits inline.
        unsafe { self.put(to, (data, Source::Inline, self.caps.put.short), notify) }
    }

    fn put_plain(&mut self, link: Link, address: u64, key: &MemoryKey, data: View<'_>) -> Sent {
        #[inline(never)]
        fn in_general(
            lane: &mut impl Lane,
            link: Link,
            address: u64,
            key: &MemoryKey,
            data: View<'_>,
        ) -> Sent {
            lane.put_short(&Target::first_rail(link, address, key), data, None)
        }
        let posted = data.len() <= SMALL_PUT
            && (DIRECT || data.len() <= self.caps.put.short)
            && self.post_if_open(
                (link, 0),
                Needs::new(false, false),
                #[inline(always)]
                // SAFETY: it fits, as any small put does a ring.
                |way| unsafe { way.put((address, key), (data, Source::Inline), None) },
            );
        if posted {
            return Sent::Done;
        }
        in_general(self, link, address, key, data)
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
        let record = Record::new(Waiter::Fetcher, token);
        let posted = (1..=SEGMENT).contains(&len)
            && from.rail == 0
            && self.post_if_open(
                (from.link, 0),
                Needs::FETCH,
                #[inline(always)]
                // SAFETY: it is no atomic.
                |way| unsafe { way.fetch(from, (Verb::Read, len), record) },
            );
        if posted {
            return Sent::Later;
        }
        self.any_get(from, len, token)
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
            let from = remote((from.address, &from.key), way.ends.1);
            // SAFETY: the caller keeps `into` registered and valid until the token completes.
            unsafe { way.read(from, into, Record::new(Waiter::Reader, token)) }
        })
    }

    fn masked_widths(&self, link: Link) -> usize {
        let served = self.engine.links.get(link).map(|peer| peer.masked_widths);
        self.caps.masked_widths & usize::from(served.unwrap_or(0))
    }

    fn atomic(&mut self, at: &Target, atomic: &Atomic, token: Token) -> Sent {
        let record = Record::new(Waiter::Fetcher, token);
        let posted = !atomic.is_masked()
            && (at.rail as u64 | (at.address % 8)) == 0
            && self.caps.features.contains(Features::ATOMICS)
            && (self.engine.links.get(at.link)).is_some_and(|it| it.atomic_rail == Some(0))
            && self.post_if_open(
                (at.link, 0),
                Needs::FETCH,
                #[inline(always)]
                // SAFETY: every queue takes a plain atomic.
                |way| unsafe { way.fetch(at, (Verb::Atomic(atomic), 8), record) },
            );
        if posted {
            return Sent::Later;
        }
        self.any_atomic(at, atomic, token)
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
        let Some(rails) = self.peer(link).map(|peer| peer.rails.len()) else {
            return Sent::Invalid;
        };
        let (mut wanted, mut settled) = ([0; crate::MAX_RAILS], true);
        for (rail, wanted) in wanted.iter_mut().enumerate().take(rails) {
            let Engine { links, queues, .. } = &self.engine;
            if let Some(peer) = (links.get(link)).filter(|it| it.rails[rail].is_busy(&queues.sends))
                && (peer.has_failed() || !self.post(link, rail, Engine::confirm))
            {
                return Sent::NoRoom;
            }
            let rail = &self.engine.peer(link).rails[rail];
            (*wanted, settled) = (rail.asked, settled && rail.asked == rail.confirmed);
        }
        if settled {
            return Sent::Done;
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
