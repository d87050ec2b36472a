//! The lane that both RDMA transports are: it checks an operation, asks the transport for a queue
//! and has the engine post it.

use super::buffers::SEGMENT;
use super::engine::LINGER;
use super::queues::Waiter;
use super::sizes::Sizes;
use super::wire::{Prefix, Purpose};
use super::{Engine, Fabric, Farewell, Grant, Peer, Rail, Reports, Route, Transport, Verb, Work};
use crate::{Armed, Atomic, Caps, Features, Header, Identity, Lane, Limits, Link, MAX_RAILS};
use crate::{MemoryKey, Sent, Sink, Target, Token};
use smallvec::SmallVec;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;
use ucs::event::{EventSet, Interest};
use ucs::{ErrorKind, Result, Settings, View, ViewMut};

/// The token of the transport's descriptor. Rail `n` has `2n` for completions and `2n + 1` for events.
const TRANSPORT: u64 = u64::MAX;

pub(crate) struct VerbsLane<T: Transport> {
    /// First, since it may hold a queue pair that must go before the engine's queues.
    pub(super) transport: T,
    pub(super) engine: Engine<T::Route>,
    events: EventSet,
    caps: Caps,
}

impl<T: Transport> VerbsLane<T> {
    /// Opens a lane around the transport that `make` returns. While memory is short it tries
    /// again with smaller queues.
    pub fn open(
        fabric: &Fabric,
        settings: &Settings,
        make: impl Fn(&mut Engine<T::Route>) -> Result<T>,
    ) -> Result<Self> {
        let mut sizes = Sizes::new(fabric, settings);
        loop {
            let opened = Engine::new(fabric, sizes).and_then(|mut it| Ok((make(&mut it)?, it)));
            match (opened, sizes.halved()) {
                (Ok((transport, engine)), _) => return Self::assemble(engine, transport),
                (Err(cause), Some(less)) if cause.kind() == ErrorKind::Exhausted => sizes = less,
                (Err(cause), _) => return Err(cause),
            }
        }
    }

    fn assemble(engine: Engine<T::Route>, transport: T) -> Result<Self> {
        let (events, rails) = (EventSet::new()?, &engine.queues.rails);
        for (rail, token) in rails.iter().zip((0..).step_by(2)) {
            events.add(rail.completions.descriptor(), Interest::Read, token)?;
            events.add(rail.port.event_descriptor(), Interest::Read, token + 1)?;
        }
        if let Some(descriptor) = transport.descriptor() {
            events.add(descriptor, Interest::Read, TRANSPORT)?;
        }
        let (port, limits) = (&rails[0].port, rails.iter().map(|it| it.port.max_message));
        let zcopy = limits.fold(1 << 30, usize::min);
        let short = (engine.inline).saturating_sub(Prefix::len(T::Route::SHARED, 1));
        let mut caps = Caps {
            send: Limits::new(short, SEGMENT, 0),
            put: Limits::new(engine.inline, SEGMENT, zcopy),
            get: Limits::new(0, SEGMENT, zcopy),
            zcopy_from: 16 << 10,
            rendezvous_from: 64 << 10,
            bytes_per_ns: 12,
            ..Caps::default()
        };
        caps.features.set(Features::ATOMICS, port.has_atomics());
        transport.describe(&mut caps);
        ucs::log!(
            DEBUG,
            "a lane on {} has {:?}",
            port.name,
            engine.queues.sizes
        );
        Ok(Self {
            transport,
            engine,
            events,
            caps,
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
        let Some(peer) = self.peer(link).filter(|peer| fits && rail < peer.rails) else {
            return Sent::Invalid;
        };
        let may_post = !peer.has_failed() && (!credit || peer.credits > 0);
        let queue = may_post.then(|| self.transport.admit(&mut self.engine, link, rail));
        if let Some(Some(queue)) = queue
            && post(&mut self.engine, queue)
        {
            return taken;
        }
        // A queue pair of the link's own is withheld only until the peer has connected it.
        match queue.is_some_and(|queue| queue.is_some() || T::Route::SHARED) {
            true => _ = self.engine.links.refused.insert(link),
            false => self.engine.peer(link).awaits_peer = true,
        }
        Sent::NoRoom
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
    fn fetch(&mut self, at: &Target, verb: Verb<'_>, len: usize, fits: bool, token: Token) -> Sent {
        let masked = matches!(verb, Verb::Atomic(it) if !is_plain(it));
        self.attempt(path(at), fits, false, Sent::Later, |engine, on| {
            let reversed = masked && engine.peer(on.link).route.reverses_result(len);
            let waiter = Waiter::Fetcher(token, len as u32, reversed);
            let room = engine.queues.has_room(on.queue, 1, true);
            room.then(|| engine.post_bounced(on, Work::at(verb, at), &[], len, waiter));
            room
        })
    }

    /// Fails every link if a rail is beyond use.
    fn check_rails(&mut self) {
        let Engine { queues, links, .. } = &mut self.engine;
        if let Some(cause) = queues.rails.iter().find_map(Rail::fault) {
            links.numbers().for_each(|it| links.fail(it, cause.clone()));
        }
    }
}

#[inline(always)]
fn path(target: &Target) -> (Link, usize) {
    (target.link, target.rail)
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

    fn await_room(&mut self, link: Link) -> bool {
        let known = self.peer(link).is_some();
        if known {
            self.engine.links.room.promise(link);
        }
        known
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> usize {
        self.turn(sink)
    }

    fn service(&mut self, sink: &mut dyn Sink, readable: bool) -> usize {
        let mut transport_readable = false;
        for token in readable.then(|| self.events.ready()).into_iter().flatten() {
            match self.engine.queues.rails.get(token as usize / 2) {
                Some(rail) if token % 2 == 0 => rail.completions.clear(),
                Some(rail) => rail.port.read_events(),
                None => transport_readable = true,
            }
        }
        self.check_rails();
        self.transport.service(&mut self.engine, transport_readable);
        if self.engine.queues.are_credits_short() {
            let sends = self.engine.queues.sends.iter();
            let idle = sends.filter(|(_, queue)| queue.is_idle() && queue.has_silent_tail());
            for queue in idle.map(|(handle, _)| handle).collect::<Vec<_>>() {
                self.engine.signal_tail(queue);
            }
        }
        self.poll(sink)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.events.as_fd())
    }

    fn arm(&mut self) -> Armed {
        if self.engine.links.room.keep_awake() {
            return Armed::Busy;
        }
        for rail in &mut self.engine.queues.rails {
            if let Err(cause) = rail.completions.arm() {
                rail.fail("wait for completions", cause);
            }
            // What completed before the request raises no event.
            rail.poll();
            if !rail.polled.is_empty() {
                return Armed::Busy;
            }
        }
        self.check_rails();
        if self.engine.links.any_failed() {
            return Armed::Busy;
        }
        self.transport.arm(&mut self.engine)
    }

    fn is_delivered(&mut self, link: Link) -> bool {
        let queues = self.engine.links.get(link).map(|peer| peer.queues);
        let delivering = |&queue: &_| self.engine.is_delivering(queue);
        queues.into_iter().flatten().filter(delivering).count() == 0
    }

    fn rails(&self, link: Link) -> usize {
        self.engine.links.get(link).map_or(1, |peer| peer.rails)
    }

    fn put_short(&mut self, to: &Target, data: View<'_>, notify: Option<u32>) -> Sent {
        let (fits, credit) = (data.len() <= self.caps.put.short, notify.is_some());
        self.attempt(path(to), fits, credit, Sent::Done, |engine, on| {
            let post = |engine: &mut Engine<_>, work| engine.post_inline(on, work, &[data]);
            engine.put(on, to, false, notify, post)
        })
    }

    fn put_bcopy(&mut self, to: &Target, data: View<'_>, notify: Option<u32>) -> Sent {
        let (fits, credit) = (data.len() <= SEGMENT, notify.is_some());
        self.attempt(path(to), fits, credit, Sent::Done, |engine, on| {
            engine.put(on, to, true, notify, |engine, work| {
                engine.post_bounced(on, work, &[data], data.len(), Waiter::Nobody);
            })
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
        let (fits, credit) = (data.len() <= self.caps.put.zcopy, notify.is_some());
        self.attempt(path(to), fits, credit, Sent::Later, |engine, on| {
            engine.put(on, to, false, notify, |engine, work| {
                let work = work.with(data, &key, on.rail);
                // SAFETY: the caller keeps `data` registered and valid until the token completes.
                unsafe { engine.post(on, &work, None, Waiter::Borrower(token)) }
            })
        })
    }

    fn get_bcopy(&mut self, from: &Target, len: usize, token: Token) -> Sent {
        self.fetch(from, Verb::Read, len, len <= SEGMENT, token)
    }

    unsafe fn get_zcopy(
        &mut self,
        from: &Target,
        into: ViewMut<'_>,
        key: MemoryKey,
        token: Token,
    ) -> Sent {
        let fits = into.len() <= self.caps.get.zcopy;
        self.attempt(path(from), fits, false, Sent::Later, |engine, on| {
            let work = Work::at(Verb::Read, from).with(into.view(), &key, on.rail);
            let room = engine.queues.has_room(on.queue, 1, false);
            // SAFETY: the caller keeps `into` registered and valid until the token completes.
            room.then(|| unsafe { engine.post(on, &work, None, Waiter::Borrower(token)) });
            room
        })
    }

    fn atomic(&mut self, at: &Target, atomic: &Atomic, token: Token) -> Sent {
        let width = atomic.width();
        let known = match is_plain(atomic) {
            true => self.caps.features.contains(Features::ATOMICS),
            false => width.is_power_of_two() && self.caps.masked_widths & width != 0,
        };
        let fits = known && at.rail == 0 && at.address.is_multiple_of(width as u64);
        self.fetch(at, Verb::Atomic(atomic), width, fits, token)
    }

    fn flush(&mut self, link: Link, token: Token) -> Sent {
        let Some(peer) = self.peer(link) else {
            return Sent::Invalid;
        };
        let busy = |rail: &usize| peer.unflushed & 1 << rail != 0 || peer.tokens[*rail] > 0;
        let rails: SmallVec<[usize; MAX_RAILS]> = (0..peer.rails).filter(busy).collect();
        if rails.is_empty() && peer.flushes.is_empty() {
            return Sent::Done;
        }
        let mut queues = SmallVec::<[Grant; MAX_RAILS]>::new();
        for rail in rails {
            let sent = self.attempt((link, rail), true, false, Sent::Later, |engine, on| {
                queues.push(on);
                engine.queues.has_room(on.queue, 1, false)
            });
            if sent != Sent::Later {
                return sent;
            }
        }
        self.engine.flush(link, &queues, token);
        Sent::Later
    }
}

impl<T: Transport> Drop for VerbsLane<T> {
    fn drop(&mut self) {
        if self.engine.queues.rails[0].completions.queue.is_inherited() {
            return;
        }
        // A connected link must stay open until its frames have left. On shared queue pairs the
        // goodbye follows them, and nothing else would tell the peer.
        let start = Instant::now();
        loop {
            self.poll(&mut Reports::default());
            if T::Route::SHARED {
                (self.engine.links.numbers()).for_each(|link| self.disconnect(link));
            }
            let links = self.engine.links.numbers();
            // A link that is gone has yet to say goodbye.
            let leaving = links.filter(|&link| {
                !self.is_delivered(link) || self.engine.links.get(link).is_some_and(|it| it.gone)
            });
            if leaving.count() == 0 || start.elapsed() > 2 * LINGER {
                break;
            }
            std::thread::yield_now();
        }
    }
}
