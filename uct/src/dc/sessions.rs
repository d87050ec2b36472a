//! Makes, watches and ends DC links.
//!
//! Each end has a random signature, which its messages carry. Its first message is a hello, and
//! anything may follow at once; what comes from a signature without a good hello is dropped. An end
//! that the layer above has let go of lives on until its goodbye has left, and a new link to the
//! same worker and channel waits for that, so that it cannot overtake the old one's frames.

use super::greeting::{Greeting, Party, Word};
use super::initiator::{Destination, INLINE, Recipe};
use super::masked::Widths;
use super::mlx5::Mlx5;
use super::pool::Pool;
use super::session::Session;
use super::target::{self, Address};
use crate::verbs::sys::ibv_wc_status as Status;
use crate::verbs::{Engine, Farewell, Peer, QueuePair, Transport, Tuning, end};
use crate::{Armed, Caps, Identity, Link, Sink, WorkerId};
use std::collections::HashMap;
use std::time::{Duration, Instant};
use ucs::codec::Reader;
use ucs::slab::Handle;
use ucs::{Error, Result, Settings, error, random};

/// The most ends that may be saying goodbye when one more is made only to refuse a stranger.
const MAX_REFUSALS: usize = 64;

type Name = (WorkerId, u32);

pub(super) struct Sessions {
    _target: QueuePair,
    address: Address,
    owner: Party,
    pool: Pool,
    widths: Widths,
    min_peers: usize,
    /// The links that the layer above has.
    named: HashMap<Name, Link>,
    /// How many ends are saying goodbye, for each name that has any.
    leaving: HashMap<Name, usize>,
    free_indices: Vec<Link>,
    interval: Duration,
    next_check: Instant,
    /// After how many silent intervals the peer is asked whether it still has its end.
    patience: u32,
}

fn refused(peer: WorkerId) -> Error {
    error!(
        PermissionDenied,
        "worker {peer} refused the link: its address is out of date or has the wrong secret"
    )
}

impl Sessions {
    pub fn new(
        engine: &mut Engine<Session>,
        mlx5: &'static Mlx5,
        widths: Widths,
        owner: &Identity,
        settings: &Settings,
    ) -> Result<Self> {
        let recipe = Recipe {
            mlx5,
            tuning: Tuning::new(settings),
            raw: widths.working != 0,
        };
        let key = random::id()?;
        let target = target::create(mlx5, &engine.queues.rails[0], &recipe.tuning, key)?;
        let interval = settings.keepalive_interval.max(Duration::from_millis(1));
        engine.inline = INLINE;
        Ok(Self {
            address: Address {
                card: engine.card(),
                number: target.number(),
                key,
            },
            _target: target,
            owner: Party {
                id: owner.id,
                secret: owner.secret,
            },
            pool: Pool::new(engine, recipe, settings)?,
            widths,
            min_peers: settings.dc_min_peers as usize,
            named: HashMap::new(),
            leaving: HashMap::new(),
            free_indices: Vec::new(),
            interval,
            next_check: Instant::now() + interval,
            patience: (settings.peer_timeout.div_duration_f64(interval) as u32).max(1),
        })
    }

    /// Makes an end that has no name yet.
    fn add(
        &mut self,
        engine: &mut Engine<Session>,
        (peer, channel): (Party, u32),
        address: &Address,
    ) -> Result<Link> {
        let destination =
            Destination::new(&self.pool.recipe, &engine.queues.rails[0].port, address)?;
        let link = self
            .free_indices
            .last()
            .copied()
            .unwrap_or(Link(engine.links.indices().len() as u32));
        let session = Session::new(link, peer, channel, destination, self.widths.reversed)?;
        self.free_indices.pop();
        engine.links.insert(link, session).learn(&address.card, 1);
        Ok(link)
    }

    fn say(&self, engine: &mut Engine<Session>, link: Link, queue: Handle, word: Word) -> bool {
        let session = &engine.peer(link).route;
        // A stranger must not learn our secret, nor does it need more than that it was refused.
        let mut greeting = Greeting {
            word,
            from: self.owner,
            to: session.peer,
            channel: session.channel,
            answers: session.theirs,
            address: self.address.clone(),
        };
        if word == Word::Refusal {
            (greeting.from.secret.0, greeting.address.key) = ([0; 16], 0);
        }
        engine.send_control(link, queue, &greeting.write())
    }

    /// Answers a greeting that belongs to no link of ours, through an end made for the purpose.
    fn turn_down(
        &mut self,
        engine: &mut Engine<Session>,
        sender: u64,
        greeting: &Greeting,
        word: Word,
    ) {
        let name = (greeting.from.id, greeting.channel);
        let leaving = engine.links.indices().len() - self.free_indices.len() - self.named.len();
        if (word != Word::Refusal || leaving < MAX_REFUSALS)
            && let Ok(link) = self.add(engine, (greeting.from, greeting.channel), &greeting.address)
        {
            let peer = engine.peer(link);
            (
                peer.gone,
                peer.route.theirs,
                peer.route.due,
                peer.route.told,
            ) = (true, sender, Some(word), true);
            *self.leaving.entry(name).or_default() += 1;
            engine.links.schedule(link);
        }
    }

    /// Joins the peer's end `sender` to ours, making ours if need be. `ours` is the end that it answers.
    fn welcome(
        &mut self,
        engine: &mut Engine<Session>,
        sender: u64,
        hello: &Greeting,
        ours: Option<Link>,
        sink: &mut dyn Sink,
    ) -> usize {
        let (name, mut reported) = ((hello.from.id, hello.channel), 0);
        let mut link = self
            .named
            .get(&name)
            .copied()
            .filter(|&link| hello.answers == 0 || ours == Some(link));
        if let Some(old) = link.take_if(|&mut link| engine.peer(link).route.theirs != 0) {
            engine.peer(old).route.told = true;
            reported += end(
                self,
                engine,
                old,
                error!(
                    PeerFailed,
                    "worker {} dropped the link and dialled anew", name.0
                ),
                sink,
            );
        }
        if link.is_none() && hello.answers == 0 {
            link = self
                .add(engine, (hello.from, hello.channel), &hello.address)
                .inspect_err(|cause| tracing::warn!("cannot accept a DC link: {cause}"))
                .ok();
            if let Some(link) = link {
                self.named.insert(name, link);
                sink.up(link, name.0, name.1);
                reported += 1;
            }
        }
        let Some(link) = link else {
            self.turn_down(engine, sender, hello, Word::Goodbye);
            return reported;
        };
        let session = &mut engine.peer(link).route;
        (session.theirs, session.started) = (sender, true);
        engine.links.senders.insert(sender, link);
        engine.links.schedule(link);
        reported
    }

    /// Frees the link's initiator if it is idle, and the link itself if it has left and said so.
    fn tidy(&mut self, engine: &mut Engine<Session>, link: Link) {
        self.pool.release(engine, link);
        let finished = |peer: &Peer<Session>| {
            peer.gone
                && peer.route.due.is_none()
                && peer.queues[0] == Handle::NONE
                && !peer.has_failed()
        };
        if engine.links.get(link).is_some_and(finished) {
            self.pool.leave_line(engine, link);
            let session = &engine.peer(link).route;
            let name = (session.peer.id, session.channel);
            if let Some(count) = self.leaving.remove(&name).filter(|&count| count > 1) {
                self.leaving.insert(name, count - 1);
            }
            engine.links.remove(link);
            engine.links.relieve();
            self.free_indices.push(link);
        }
    }

    /// Has the links that showed no life since the last check probed.
    fn check_links(&mut self, engine: &mut Engine<Session>) {
        for link in engine.links.indices() {
            let Some(peer) = engine
                .links
                .get_mut(link)
                .filter(|peer| peer.route.started && !peer.gone)
            else {
                continue;
            };
            let (heard, acknowledged) = (
                std::mem::take(&mut peer.heard),
                std::mem::take(&mut peer.acknowledged),
            );
            let session = &mut peer.route;
            session.reached |= heard || acknowledged;
            session.silence = if heard {
                0
            } else {
                session.silence.saturating_add(1)
            };
            // It is asked only once, since questions would pile up at a peer that is stopped.
            if session.silence == self.patience {
                session.due = Some(Word::Question);
            }
            // A request that is outstanding fails by itself if the peer is gone.
            session.probe_due |= !heard && !acknowledged && peer.queues[0] == Handle::NONE;
            if session.probe_due || session.due.is_some() {
                engine.links.schedule(link);
            }
        }
    }
}

impl Transport for Sessions {
    type Route = Session;

    fn describe(&self, caps: &mut Caps) {
        (
            caps.latency_ns,
            caps.preferred_from_peers,
            caps.masked_widths,
        ) = (1100, self.min_peers, self.widths.working);
    }

    fn address(&self, _engine: &Engine<Session>) -> Vec<u8> {
        let mut out = Vec::new();
        self.address.write(&self.owner.secret, &mut out);
        out
    }

    fn connect(
        &mut self,
        engine: &mut Engine<Session>,
        peer: &Identity,
        address: &[u8],
        channel: u32,
    ) -> Result<Link> {
        let address = Address::read(&peer.secret, &mut Reader::new("dc address", address))?;
        if let Some(&link) = self.named.get(&(peer.id, channel)) {
            return Ok(link);
        }
        let link = self.add(
            engine,
            (
                Party {
                    id: peer.id,
                    secret: peer.secret,
                },
                channel,
            ),
            &address,
        )?;
        self.named.insert((peer.id, channel), link);
        Ok(link)
    }

    #[inline]
    fn admit(&mut self, engine: &mut Engine<Session>, link: Link, _rail: usize) -> Option<Handle> {
        let session = &engine.links.get(link)?.route;
        if session.said_hello {
            return self.pool.acquire(engine, link);
        }
        if self
            .leaving
            .contains_key(&(session.peer.id, session.channel))
        {
            return None;
        }
        let queue = self
            .pool
            .acquire(engine, link)
            .filter(|&queue| self.say(engine, link, queue, Word::Hello))?;
        let peer = engine.peer(link);
        (peer.route.said_hello, peer.route.started) = (true, true);
        (!peer.has_failed()).then_some(queue)
    }

    fn speak(&mut self, engine: &mut Engine<Session>, link: Link) -> bool {
        let Some(peer) = engine.links.get(link).filter(|peer| !peer.has_failed()) else {
            return true;
        };
        let (gone, due, probe_due) = (peer.gone, peer.route.due, peer.route.probe_due);
        let hello_due = !gone && peer.route.started && !peer.route.said_hello;
        if due.is_none() && !probe_due && !hello_due {
            return true;
        }
        let queue = if gone {
            self.pool.acquire(engine, link)
        } else {
            self.admit(engine, link, 0)
        };
        let said = queue.is_some_and(|queue| match due {
            Some(word) => self.say(engine, link, queue, word),
            None => hello_due || engine.probe(link, queue),
        });
        if said {
            let session = &mut engine.peer(link).route;
            (session.due, session.probe_due) = (None, false);
        }
        said
    }

    fn hear(
        &mut self,
        engine: &mut Engine<Session>,
        sender: u64,
        body: &[u8],
        sink: &mut dyn Sink,
    ) -> usize {
        let Some(greeting) = Greeting::read(body).ok().filter(|_| sender != 0) else {
            return 0;
        };
        if greeting.to != self.owner {
            if greeting.word == Word::Hello {
                self.turn_down(engine, sender, &greeting, Word::Refusal);
            }
            return 0;
        }
        let is_answered = |&link: &Link| {
            engine
                .links
                .get(link)
                .is_some_and(|peer| peer.route.ours == greeting.answers)
        };
        let ours = Some(Session::link_of(greeting.answers)).filter(is_answered);
        let known = engine.links.senders.get(&sender).copied();
        let leaving = ours.is_some_and(|link| engine.peer(link).gone);
        match (greeting.word, known) {
            // That end's own goodbye is on its way, and another would overtake its last frames.
            (Word::Hello | Word::Question, _) if leaving => {}
            (Word::Hello, None) => return self.welcome(engine, sender, &greeting, ours, sink),
            (Word::Question, None) => self.turn_down(engine, sender, &greeting, Word::Goodbye),
            (Word::Hello | Word::Question | Word::Answer, Some(link)) => {
                let peer = engine.peer(link);
                peer.heard = true;
                if greeting.word == Word::Question {
                    peer.route.due = Some(Word::Answer);
                    engine.links.schedule(link);
                }
            }
            (Word::Answer, None) => {}
            (Word::Goodbye | Word::Refusal, _) => {
                let Some(link) = known.or(ours) else { return 0 };
                let session = &mut engine.peer(link).route;
                session.told = true;
                let cause = match greeting.word {
                    Word::Refusal => refused(session.peer.id),
                    _ => error!(PeerFailed, "worker {} closed the link", session.peer.id),
                };
                return end(self, engine, link, cause, sink);
            }
        }
        0
    }

    fn explain(peer: &Peer<Session>, status: Status::Type) -> Option<Error> {
        // The first request is the hello, which names no memory: it was the target's key.
        let first = !peer.route.reached && !peer.acknowledged;
        (first && status == Status::IBV_WC_REM_ACCESS_ERR).then(|| refused(peer.route.peer.id))
    }

    #[inline]
    fn drained(&mut self, engine: &mut Engine<Session>, queue: Handle) {
        if let Some(link) = engine.queues.sends.get(queue).and_then(|queue| queue.link) {
            self.tidy(engine, link);
        }
    }

    fn close(&mut self, engine: &mut Engine<Session>, link: Link, farewell: Farewell) {
        let peer = engine.peer(link);
        let (handle, session) = (peer.queues[0], &mut peer.route);
        // A goodbye that is lost with a failing initiator is tried once more.
        session.due = (session.started && !session.told).then_some(Word::Goodbye);
        session.told |= farewell == Farewell::Abrupt;
        session.probe_due = false;
        let (name, theirs) = ((session.peer.id, session.channel), session.theirs);
        if self.named.get(&name) == Some(&link) {
            self.named.remove(&name);
            engine.links.senders.remove(&theirs);
            *self.leaving.entry(name).or_default() += 1;
        }
        let queue = engine
            .queues
            .sends
            .get(handle)
            .filter(|queue| !queue.is_idle());
        if queue.is_some_and(|queue| farewell == Farewell::Abrupt || queue.borrows()) {
            if farewell == Farewell::Orderly {
                engine.linger(handle);
            }
            engine.queues.halt(handle);
        }
        if !self.speak(engine, link) {
            engine.links.schedule(link);
        }
        self.tidy(engine, link);
    }

    #[inline]
    fn poll(&mut self, engine: &mut Engine<Session>, _sink: &mut dyn Sink) -> usize {
        for link in self.pool.take_unused(engine) {
            self.tidy(engine, link);
        }
        0
    }

    fn service(&mut self, engine: &mut Engine<Session>, _readable: bool) {
        if let Some(now) = (!self.named.is_empty())
            .then(Instant::now)
            .filter(|&now| now >= self.next_check)
        {
            self.next_check = now + self.interval;
            self.check_links(engine);
        }
    }

    fn arm(&mut self, _engine: &mut Engine<Session>) -> Armed {
        match (self.pool.needs_polls(), self.named.is_empty()) {
            (true, _) => Armed::Busy,
            (false, true) => Armed::Idle,
            (false, false) => Armed::For(self.next_check.saturating_duration_since(Instant::now())),
        }
    }
}
