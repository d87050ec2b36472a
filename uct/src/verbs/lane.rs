//! The lane that both RDMA transports are: it checks an operation, asks the transport for a queue
//! and has the engine post it.

use super::buffers::SEGMENT;
use super::engine::LINGER;
use super::links::Fence;
use super::queues::Waiter;
use super::sizes::Sizes;
use super::wire::{Prefix, Purpose};
use super::{Engine, Fabric, Farewell, Grant, Peer, Reports, Route, Transport, Verb, Work, events};
use crate::{Armed, Atomic, Caps, Features, Header, Identity, Lane, Limits, Link};
use crate::{MemoryKey, Sent, Sink, Target, Token, WorkerId};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;
use ucs::event::{EventSet, Interest};
use ucs::{Result, Settings, View, ViewMut};

/// The token of the transport's descriptor. Port `n` has `2n` for completions and `2n + 1` for events.
const TRANSPORT: u64 = u64::MAX;
const ALL_PORTS: u8 = u8::MAX;

pub(crate) struct VerbsLane<T: Transport> {
    /// First, since it may hold a queue pair that must go before the engine's queues.
    pub(super) transport: T,
    pub(super) engine: Engine<T::Route>,
    events: EventSet,
    caps: Caps,
    /// A bit for each port whose failure has ended its links.
    given_up: u8,
}

impl<T: Transport> VerbsLane<T> {
    /// Opens a lane around the transport that `make` returns. While memory is short it tries
    /// again with smaller queues.
    pub fn open(
        fabric: &Arc<Fabric>,
        worker: WorkerId,
        settings: &Settings,
        make: impl Fn(&mut Engine<T::Route>) -> Result<T>,
    ) -> Result<Self> {
        let open =
            |sizes| Engine::new(fabric, worker, sizes).and_then(|mut it| Ok((make(&mut it)?, it)));
        let opened =
            Sizes::new(fabric, settings).shrink_to_fit(|it| crate::lock_memory(|| open(it)));
        let ((transport, engine), sizes) = opened?;
        ucs::log!(DEBUG, "a lane on {} has {sizes:?}", fabric.ports[0].name);
        Self::assemble(engine, transport)
    }

    fn assemble(engine: Engine<T::Route>, transport: T) -> Result<Self> {
        let (events, ports) = (EventSet::new()?, &engine.queues.ports);
        for (queues, token) in ports.iter().zip((0..).step_by(2)) {
            events.add(queues.completions.descriptor(), Interest::Read, token)?;
            events.add(queues.port.event_descriptor(), Interest::Read, token + 1)?;
        }
        if let Some(descriptor) = transport.descriptor() {
            events.add(descriptor, Interest::Read, TRANSPORT)?;
        }
        let zcopy = (ports.iter().map(|it| it.port.max_message)).fold(1 << 30, usize::min);
        let short = (engine.inline).saturating_sub(Prefix::len(T::Route::SHARED, 1));
        let mut caps = Caps {
            features: Features::REGISTERED_SENDS,
            send: Limits::new(short, SEGMENT, 0),
            put: Limits::new(engine.inline, SEGMENT, zcopy),
            get: Limits::new(0, SEGMENT, zcopy),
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
        })
    }

    /// Runs an operation that `fits` the caps, and takes a `credit` or not. `post` says whether it
    /// had room on the queue, and the answer is then `taken`.
    #[inline(always)]
    fn attempt(
        &mut self,
        (link, rail): (Link, usize),
        fits: bool,
        credit: bool,
        taken: Sent,
        post: impl FnOnce(&mut Engine<T::Route>, Grant) -> bool,
    ) -> Sent {
        let Some(peer) = self.peer(link).filter(|_| fits) else {
            return Sent::Invalid;
        };
        let may_post = !peer.has_failed() && (!credit || peer.credits > 0);
        let fence = peer.fence.filter(|fence| fence.rail != rail);
        if !may_post {
            self.engine.peer(link).awaits_peer = true;
        } else if fence.is_none_or(|fence| self.pass(link, fence)) && self.post(link, rail, post) {
            return taken;
        }
        Sent::NoRoom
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

    /// Whether a target names a rail that its link has.
    #[inline(always)]
    fn has_rail(&self, target: &Target) -> bool {
        (self.peer(target.link)).is_some_and(|peer| target.rail < peer.striped)
    }

    /// [`Self::attempt`] for a put, which `post` completes and posts.
    #[inline(always)]
    fn put(
        &mut self,
        to: &Target,
        (fits, bounce): (bool, bool),
        notify: Option<u32>,
        taken: Sent,
        post: impl FnOnce(&mut Engine<T::Route>, Grant, Work<'static>),
    ) -> Sent {
        let fits = fits && self.has_rail(to);
        // A notification that is a message must not overtake the link's hello or miss its goodbye.
        // So its put takes rail 0 too, with a fence on either side.
        let moved = T::Route::SHARED && fits && notify.is_some() && to.rail != 0;
        let (link, rail, until) = (to.link, if moved { 0 } else { to.rail }, None);
        if moved && !self.engine.peer(link).rails[to.rail].is_settled() {
            let (fence, rail) = (&mut self.engine.peer(link).fence, to.rail);
            fence.get_or_insert(Fence { rail, until });
        }
        self.attempt((link, rail), fits, notify.is_some(), taken, |engine, on| {
            let posted = engine.put(on, to, bounce, notify, |engine, work| {
                post(engine, on, work)
            });
            if moved && posted {
                engine.peer(link).fence = Some(Fence { rail, until });
            }
            posted
        })
    }

    /// A link that the layer above still has.
    #[inline(always)]
    fn peer(&self, link: Link) -> Option<&Peer<T::Route>> {
        self.engine.links.get(link).filter(|peer| !peer.gone)
    }

    #[inline(always)]
    fn send(&mut self, link: Link, header: &Header, body: View<'_>, fits: bool) -> Sent {
        let post = |engine: &mut Engine<_>, on| engine.send(on, Purpose::Frame, header, body);
        self.attempt((link, 0), fits, true, Sent::Done, post)
    }

    /// A get or an atomic whose result comes through a bounce buffer.
    fn fetch(
        &mut self,
        (at, rail): (&Target, usize),
        (verb, len): (Verb<'_>, usize),
        fits: bool,
        token: Token,
    ) -> Sent {
        let masked = matches!(verb, Verb::Atomic(it) if !is_plain(it));
        self.attempt((at.link, rail), fits, false, Sent::Later, |engine, on| {
            let reversed = masked && engine.peer(on.link).route.reverses_result(rail, len);
            let waiter = Waiter::Fetcher(token, len as u32, reversed);
            let (room, work) = (
                engine.queues.has_room(on.queue, 1, true),
                Work::at(verb, at, on.ends.1),
            );
            room.then(|| engine.post_bounced(on, work, &[], len, waiter));
            room
        })
    }

    /// Fails the links of each port that has come to be beyond use.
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

fn is_plain(atomic: &Atomic) -> bool {
    matches!(atomic, Atomic::Add(_) | Atomic::CompareSwap { .. })
}

// SAFETY: a zcopy request holds its token until it completes. `Transport::close` returns only when
// the device has let go of the link's requests, and dropping the engine destroys all queue pairs.
// Every other view is copied before the call returns.
unsafe impl<T: Transport> Lane for VerbsLane<T> {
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
        if let Some(peer) = self.engine.links.get_mut(link).filter(|peer| !peer.gone) {
            peer.gone = true;
            let failure = peer.failure.take();
            let farewell = failure.map_or(Farewell::Orderly, |_| Farewell::Abrupt);
            self.engine.links.room.forget(link);
            self.transport.close(&mut self.engine, link, farewell);
        }
    }

    fn send_short(&mut self, link: Link, header: &Header, body: View<'_>) -> Sent {
        let fits = body.len() + 8 * header.used().len().saturating_sub(1) <= self.caps.send.short;
        self.send(link, header, body, fits)
    }

    fn send_bcopy(&mut self, link: Link, header: &Header, body: View<'_>) -> Sent {
        self.send(link, header, body, body.len() <= SEGMENT)
    }

    unsafe fn send_registered(
        &mut self,
        link: Link,
        header: &Header,
        body: View<'_>,
        key: MemoryKey,
        token: Token,
    ) -> Sent {
        self.attempt(
            (link, 0),
            body.len() <= SEGMENT,
            true,
            Sent::Later,
            |engine, on| {
                // SAFETY: the caller keeps `body` registered and valid until the token completes.
                unsafe { engine.send_registered(on, header, (body, &key), token) }
            },
        )
    }

    fn await_room(&mut self, link: Link) -> bool {
        let known = self.peer(link).is_some();
        if known {
            self.engine.links.room.promise(link);
        }
        known
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> usize {
        self.turn(self.engine.in_use, sink)
    }

    fn service(&mut self, sink: &mut dyn Sink, readable: bool) -> usize {
        let mut transport_readable = false;
        for token in readable.then(|| self.events.ready()).into_iter().flatten() {
            match self.engine.queues.ports.get(token as usize / 2) {
                Some(queues) if token % 2 == 0 => queues.completions.clear(),
                Some(queues) => events::read(&queues.port),
                None => transport_readable = true,
            }
        }
        self.check_ports();
        let reported = self.turn(ALL_PORTS, sink);
        (self.transport).service(&mut self.engine, sink, transport_readable);
        if self.engine.queues.are_credits_short() {
            let sends = self.engine.queues.sends.iter();
            let idle = sends.filter(|(_, queue)| queue.is_idle() && queue.has_silent_tail());
            for queue in idle.map(|(handle, _)| handle).collect::<Vec<_>>() {
                self.engine.signal_tail(queue);
            }
        }
        reported + self.poll(sink)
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
            port.poll();
            if !port.polled.is_empty() {
                self.engine.in_use |= 1 << index;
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
        let post = |engine: &mut Engine<_>, on, work| engine.post_inline(on, work, &[data]);
        let fits = data.len() <= self.caps.put.short;
        self.put(to, (fits, false), notify, Sent::Done, post)
    }

    fn put_bcopy(&mut self, to: &Target, data: View<'_>, notify: Option<u32>) -> Sent {
        let fits = data.len() <= SEGMENT;
        self.put(to, (fits, true), notify, Sent::Done, |engine, on, work| {
            engine.post_bounced(on, work, &[data], data.len(), Waiter::Nobody);
        })
    }

    unsafe fn put_zcopy(
        &mut self,
        to: &Target,
        data: View<'_>,
        key: MemoryKey,
        notify: Option<u32>,
        token: Token,
    ) -> Sent {
        let fits = data.len() <= self.caps.put.zcopy;
        self.put(
            to,
            (fits, false),
            notify,
            Sent::Later,
            |engine, on, work| {
                let work = work.with(data, &key, on.ends.0);
                // SAFETY: the caller keeps `data` registered and valid until the token completes.
                unsafe { engine.post(on, &work, None, Waiter::Borrower(token)) }
            },
        )
    }

    fn get_bcopy(&mut self, from: &Target, len: usize, token: Token) -> Sent {
        let fits = len <= SEGMENT && self.has_rail(from);
        self.fetch((from, from.rail), (Verb::Read, len), fits, token)
    }

    unsafe fn get_zcopy(
        &mut self,
        from: &Target,
        into: ViewMut<'_>,
        key: MemoryKey,
        token: Token,
    ) -> Sent {
        let fits = into.len() <= self.caps.get.zcopy && self.has_rail(from);
        self.attempt(
            (from.link, from.rail),
            fits,
            false,
            Sent::Later,
            |engine, on| {
                let work = Work::at(Verb::Read, from, on.ends.1).with(into.view(), &key, on.ends.0);
                let room = engine.queues.has_room(on.queue, 1, false);
                // SAFETY: the caller keeps `into` registered and valid until the token completes.
                room.then(|| unsafe { engine.post(on, &work, None, Waiter::Reader(token)) });
                room
            },
        )
    }

    fn atomic(&mut self, at: &Target, atomic: &Atomic, token: Token) -> Sent {
        let width = atomic.width();
        let known = match is_plain(atomic) {
            true => self.caps.features.contains(Features::ATOMICS),
            false => width.is_power_of_two() && self.caps.masked_widths & width != 0,
        };
        // A link that has yet to learn its rails has no room on any.
        let rail = self.peer(at.link).and_then(|peer| {
            let to_first = peer.rails.iter().position(|rail| rail.ends.1 == 0);
            to_first.or(peer.rails.is_empty().then_some(0))
        });
        let fits = known && at.rail == 0 && at.address.is_multiple_of(width as u64);
        let fetch = |rail| self.fetch((at, rail), (Verb::Atomic(atomic), width), fits, token);
        rail.map_or(Sent::Invalid, fetch)
    }

    fn fence(&mut self, link: Link) -> bool {
        // What follows a read or an atomic could overtake it.
        let Some(peer) = self.engine.links.get_mut(link).filter(|it| it.fetches == 0) else {
            return false;
        };
        let mut busy = (0..peer.rails.len()).filter(|&rail| !peer.rails[rail].is_settled());
        let (rail, alone) = (busy.next(), busy.next().is_none());
        if alone {
            peer.fence = rail.map(|rail| Fence { rail, until: None });
        }
        alone
    }

    fn flush(&mut self, link: Link, token: Token) -> Sent {
        let Some(peer) = self.peer(link) else {
            return Sent::Invalid;
        };
        if peer.rails.iter().all(|rail| rail.is_settled()) {
            return Sent::Done;
        }
        let mut wanted = [0; crate::MAX_RAILS];
        for (rail, wanted) in wanted.iter_mut().enumerate().take(peer.rails.len()) {
            let peer = self.engine.peer(link);
            let busy = peer.rails[rail].is_busy();
            if busy && (peer.has_failed() || !self.post(link, rail, Engine::confirm)) {
                return Sent::NoRoom;
            }
            *wanted = self.engine.peer(link).rails[rail].asked;
        }
        self.engine.peer(link).flushes.push_back((token, wanted));
        Sent::Later
    }
}

impl<T: Transport> Drop for VerbsLane<T> {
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
