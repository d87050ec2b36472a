//! The lane that both RDMA transports are: it checks an operation, asks the transport for a queue
//! and has the engine post it.

use super::buffers::SEGMENT;
use super::engine::LINGER;
use super::queues::Waiter;
use super::sizes::Sizes;
use super::wire::{Prefix, Purpose};
use super::{Engine, Fabric, Farewell, Route, Transport, Verb, Work, progress};
use crate::{
    Armed, Atomic, Caps, Features, Header, Identity, Incoming, Lane, Limits, Link, MAX_RAILS,
    MemoryKey, Sent, Sink, Target, Token, WorkerId,
};
use smallvec::SmallVec;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;
use ucs::event::{EventSet, Interest};
use ucs::memory::SharedFile;
use ucs::slab::Handle;
use ucs::{Error, ErrorKind, Result, Settings, View, ViewMut, error};

/// The token of the transport's descriptor. Rail `n` has `2n` for completions and `2n + 1` for events.
const TRANSPORT: u64 = u64::MAX;

pub(crate) struct VerbsLane<T: Transport> {
    /// First, since it may hold a queue pair that must go before the engine's queues.
    transport: T,
    engine: Engine<T::Route>,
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
            let opened =
                Engine::new(fabric, sizes).and_then(|mut engine| Ok((make(&mut engine)?, engine)));
            match (opened, sizes.halved()) {
                (Err(cause), Some(smaller)) if cause.kind() == ErrorKind::Exhausted => {
                    sizes = smaller
                }
                (opened, _) => {
                    return opened
                        .and_then(|(transport, engine)| Self::assemble(engine, transport));
                }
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
        let zcopy = rails
            .iter()
            .map(|rail| rail.port.max_message)
            .fold(1 << 30, usize::min);
        let short = engine
            .inline
            .saturating_sub(Prefix::len(T::Route::SHARED, 1));
        let mut caps = Caps {
            send: Limits {
                short,
                bcopy: SEGMENT,
                zcopy: 0,
            },
            put: Limits {
                short: engine.inline,
                bcopy: SEGMENT,
                zcopy,
            },
            get: Limits {
                short: 0,
                bcopy: SEGMENT,
                zcopy,
            },
            zcopy_from: 16 << 10,
            rendezvous_from: 64 << 10,
            bytes_per_ns: 12,
            ..Caps::default()
        };
        caps.features
            .set(Features::ATOMICS, rails[0].port.has_atomics());
        transport.describe(&mut caps);
        tracing::debug!(
            "an RDMA lane on {} has {:?}",
            rails[0].port.name,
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
        post: impl FnOnce(&mut Engine<T::Route>, Handle) -> bool,
    ) -> Sent {
        let Some(peer) = self
            .engine
            .links
            .get(link)
            .filter(|peer| fits && !peer.gone && rail < peer.rails)
        else {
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

    #[inline(always)]
    fn send(&mut self, link: Link, header: &Header, body: View<'_>, fits: bool) -> Sent {
        self.attempt((link, 0), fits, true, Sent::Done, |engine, queue| {
            engine.send(link, queue, Purpose::Frame, header, body)
        })
    }

    /// A get or an atomic whose result comes through a bounce buffer.
    fn fetch(&mut self, at: &Target, verb: Verb<'_>, len: usize, fits: bool, token: Token) -> Sent {
        self.attempt(
            (at.link, at.rail),
            fits,
            false,
            Sent::Later,
            |engine, queue| {
                let room = engine.queues.has_room(queue, 1, true);
                if room {
                    let peer = engine.peer(at.link);
                    peer.tokens[at.rail] += 1;
                    let masked = matches!(
                        verb,
                        Verb::Atomic(Atomic::MaskedAdd { .. } | Atomic::MaskedCompareSwap { .. })
                    );
                    let waiter = Waiter::Fetcher {
                        token,
                        len: len as u32,
                        swapped: masked && peer.route.reverses_result(len),
                    };
                    engine.post_bounced(
                        at.link,
                        (queue, at.rail),
                        Work::at(verb, at),
                        &[],
                        len,
                        waiter,
                    );
                }
                room
            },
        )
    }

    /// Fails every link if a rail is beyond use.
    fn check_rails(&mut self) {
        let cause = self.engine.queues.rails.iter().find_map(|rail| {
            let dead = || {
                rail.port
                    .is_dead()
                    .then(|| error!(Io, "the RDMA device {} has failed", rail.port.name))
            };
            rail.failure.clone().or_else(dead)
        });
        if let Some(cause) = cause {
            self.engine
                .links
                .indices()
                .for_each(|link| self.engine.links.fail(link, cause.clone()));
        }
    }

    /// Whether a link has yet to deliver a message, or to say goodbye.
    fn is_leaving(&mut self) -> bool {
        let links = self.engine.links.indices();
        links
            .filter(|&link| {
                !self.is_delivered(link)
                    || self.engine.links.get(link).is_some_and(|peer| peer.gone)
            })
            .count()
            > 0
    }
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
            let farewell = peer
                .failure
                .take()
                .map_or(Farewell::Orderly, |_| Farewell::Abrupt);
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
        let known = self.engine.links.get(link).is_some_and(|peer| !peer.gone);
        if known {
            self.engine.links.room.promise(link);
        }
        known
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> usize {
        progress::turn(&mut self.transport, &mut self.engine, sink)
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
            let idle = self
                .engine
                .queues
                .sends
                .iter()
                .filter(|(_, queue)| queue.is_idle() && queue.has_silent_tail());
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
                rail.failure = Some(Error::os(
                    format_args!("wait for completions on {}", rail.port.name),
                    cause,
                ));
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
        let queues = self
            .engine
            .links
            .get(link)
            .map_or([Handle::NONE; MAX_RAILS], |peer| peer.queues);
        queues
            .into_iter()
            .filter(|&queue| self.engine.is_delivering(queue))
            .count()
            == 0
    }

    fn rails(&self, link: Link) -> usize {
        self.engine.links.get(link).map_or(1, |peer| peer.rails)
    }

    fn put_short(&mut self, to: &Target, data: View<'_>, notify: Option<u32>) -> Sent {
        let fits = data.len() <= self.caps.put.short;
        self.attempt(
            (to.link, to.rail),
            fits,
            notify.is_some(),
            Sent::Done,
            |engine, queue| {
                engine.put(to, queue, false, notify, |engine, work| {
                    // SAFETY: the one piece is a view.
                    unsafe {
                        engine.post(
                            to.link,
                            queue,
                            &work.with_inline(data),
                            None,
                            Waiter::Nobody,
                        )
                    }
                })
            },
        )
    }

    fn put_bcopy(&mut self, to: &Target, data: View<'_>, notify: Option<u32>) -> Sent {
        self.attempt(
            (to.link, to.rail),
            data.len() <= SEGMENT,
            notify.is_some(),
            Sent::Done,
            |engine, queue| {
                engine.put(to, queue, true, notify, |engine, work| {
                    engine.post_bounced(
                        to.link,
                        (queue, to.rail),
                        work,
                        &[data],
                        data.len(),
                        Waiter::Nobody,
                    );
                })
            },
        )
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
        self.attempt(
            (to.link, to.rail),
            fits,
            notify.is_some(),
            Sent::Later,
            |engine, queue| {
                engine.put(to, queue, false, notify, |engine, work| {
                    engine.peer(to.link).tokens[to.rail] += 1;
                    // SAFETY: the caller's promise.
                    unsafe {
                        engine.post(
                            to.link,
                            queue,
                            &work.with(data, &key, to.rail),
                            None,
                            Waiter::Borrower(token),
                        )
                    }
                })
            },
        )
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
        self.attempt(
            (from.link, from.rail),
            fits,
            false,
            Sent::Later,
            |engine, queue| {
                let room = engine.queues.has_room(queue, 1, false);
                if room {
                    engine.peer(from.link).tokens[from.rail] += 1;
                    let work = Work::at(Verb::Read, from).with(into.view(), &key, from.rail);
                    // SAFETY: the caller's promise.
                    unsafe { engine.post(from.link, queue, &work, None, Waiter::Borrower(token)) }
                }
                room
            },
        )
    }

    fn atomic(&mut self, at: &Target, atomic: &Atomic, token: Token) -> Sent {
        let width = atomic.width();
        let known = match atomic {
            Atomic::Add(_) | Atomic::CompareSwap { .. } => {
                self.caps.features.contains(Features::ATOMICS)
            }
            _ => width.is_power_of_two() && self.caps.masked_widths & width != 0,
        };
        let fits = known && at.rail == 0 && at.address.is_multiple_of(width as u64);
        self.fetch(at, Verb::Atomic(atomic), width, fits, token)
    }

    fn flush(&mut self, link: Link, token: Token) -> Sent {
        let Some(peer) = self.engine.links.get(link).filter(|peer| !peer.gone) else {
            return Sent::Invalid;
        };
        let busy = |rail: &usize| peer.unflushed & 1 << rail != 0 || peer.tokens[*rail] > 0;
        let rails: SmallVec<[usize; MAX_RAILS]> = (0..peer.rails).filter(busy).collect();
        if rails.is_empty() && peer.flushes.is_empty() {
            return Sent::Done;
        }
        let mut queues = SmallVec::<[(usize, Handle); MAX_RAILS]>::new();
        for rail in rails {
            let sent = self.attempt((link, rail), true, false, Sent::Later, |engine, queue| {
                queues.push((rail, queue));
                engine.queues.has_room(queue, 1, false)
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
            self.poll(&mut Deaf);
            if T::Route::SHARED {
                self.engine
                    .links
                    .indices()
                    .for_each(|link| self.disconnect(link));
            }
            if !self.is_leaving() || start.elapsed() > 2 * LINGER {
                break;
            }
            std::thread::yield_now();
        }
    }
}

/// The sink of a lane that is being dropped.
struct Deaf;

impl Sink for Deaf {
    fn up(&mut self, _: Link, _: WorkerId, _: u32) {}
    fn down(&mut self, _: Link, _: Error) {}
    fn frame(&mut self, _: Link, _: &Header, _: View<'_>) {}
    fn piece(&mut self, _: Link, _: &Header, _: &mut dyn Incoming) {}
    fn written(&mut self, _: Link) {}
    fn completed(&mut self, _: Token, _: View<'_>) {}
    fn notified(&mut self, _: Link, _: u32) {}
    fn file(&mut self, _: Link, _: u64, _: SharedFile) {}
}
