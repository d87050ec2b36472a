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
use super::pool::InitiatorPool;
use super::session::{Engine, Session};
use super::target::{self, Address};
use crate::links::Key;
use crate::verbs::sys::ibv_wc_status as Status;
use crate::verbs::{Farewell, Grant, PathSettings, Peer, QueuePair, Transport, end};
use crate::{Armed, Caps, Identity, Link, Sink, WorkerId};
use foldhash::HashMap;
use std::mem::take;
use std::time::{Duration, Instant};
use ucs::codec::Reader;
use ucs::slab::Handle;
use ucs::{Error, Result, Settings, error, random};

/// The most ends that may be saying goodbye when one more is made only to refuse a stranger.
const MAX_REFUSALS: usize = 64;

pub(super) struct Sessions {
    _target: QueuePair,
    address: Address,
    owner: Party,
    pool: InitiatorPool,
    widths: Widths,
    min_peers: usize,
    /// How many ends are saying goodbye, for each key that has any. They have released it.
    leaving: HashMap<Key, usize>,
    interval: Duration,
    next_check: Instant,
    /// After how many silent intervals the peer is asked whether it still has its end.
    silence_limit: u32,
}

fn refused(peer: WorkerId) -> Error {
    error!(
        PermissionDenied,
        "worker {peer} refused the link: its address is out of date or has the wrong secret"
    )
}

impl Sessions {
    pub fn new(
        engine: &mut Engine,
        mlx5: &'static Mlx5,
        widths: Widths,
        owner: &Identity,
        settings: &Settings,
    ) -> Result<Self> {
        let recipe = Recipe {
            mlx5,
            paths: PathSettings::new(settings),
            raw: widths.working != 0,
        };
        let key = random::id()?;
        let target = target::create(mlx5, &engine.queues.rails[0], &recipe.paths, key)?;
        let interval = settings.keepalive_interval.max(Duration::from_millis(1));
        engine.inline = INLINE;
        Ok(Self {
            address: Address {
                lane: engine.address(),
                number: target.number(),
                key,
            },
            _target: target,
            owner: Party::of(owner),
            pool: InitiatorPool::new(engine, recipe, settings)?,
            widths,
            min_peers: settings.dc_min_peers as usize,
            leaving: HashMap::default(),
            interval,
            next_check: Instant::now() + interval,
            silence_limit: (settings.peer_timeout.div_duration_f64(interval) as u32).max(1),
        })
    }

    /// Makes an end, which has its key unless it is made only to turn the peer down.
    fn add(
        &self,
        engine: &mut Engine,
        (peer, channel): (Party, u32),
        address: &Address,
        keyed: bool,
    ) -> Result<Link> {
        let (link, port) = (engine.links.vacant(), &engine.queues.rails[0].port);
        let destination = Destination::new(&self.pool.recipe, port, address)?;
        let session = Session::new(link, peer, channel, destination, self.widths.reversed)?;
        let key = keyed.then_some(session.key());
        engine.links.add(link, key, session).learn(&address.lane, 1);
        Ok(link)
    }

    fn say(&self, engine: &mut Engine, on: Grant, word: Word) -> bool {
        let session = &engine.peer(on.link).route;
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
        engine.send_control(on, &greeting.write())
    }

    /// Answers a greeting that belongs to no link of ours, through an end made for the purpose.
    fn turn_down(&mut self, engine: &mut Engine, sender: u64, greeting: &Greeting, word: Word) {
        let from = (greeting.from, greeting.channel);
        if (word != Word::Refusal || self.leaving.values().sum::<usize>() < MAX_REFUSALS)
            && let Ok(link) = self.add(engine, from, &greeting.address, false)
        {
            let peer = engine.peer(link);
            (peer.gone, peer.route.told) = (true, true);
            (peer.route.theirs, peer.route.due) = (sender, Some(word));
            *self.leaving.entry(peer.route.key()).or_default() += 1;
            engine.links.schedule(link);
        }
    }

    /// Joins the peer's end `sender` to ours, making ours if need be. `ours` is the end that it answers.
    fn welcome(
        &mut self,
        engine: &mut Engine,
        sender: u64,
        hello: &Greeting,
        ours: Option<Link>,
        sink: &mut dyn Sink,
    ) -> usize {
        let ((id, channel), mut reported) = ((hello.from.id, hello.channel), 0);
        let link = engine.links.find((id, channel));
        let mut link = link.filter(|&link| hello.answers == 0 || ours == Some(link));
        if let Some(old) = link.take_if(|&mut link| engine.peer(link).route.theirs != 0) {
            engine.peer(old).route.told = true;
            let cause = error!(PeerFailed, "worker {id} dropped the link and dialled anew");
            reported += end(self, engine, old, cause, sink);
        }
        if link.is_none() && hello.answers == 0 {
            let warn = |cause: &Error| ucs::log!(WARN, "cannot accept a DC link: {cause}");
            let added = self.add(engine, (hello.from, channel), &hello.address, true);
            link = added.inspect_err(warn).ok();
            if let Some(link) = link {
                sink.up(link, id, channel);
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
    fn tidy(&mut self, engine: &mut Engine, link: Link) {
        self.pool.release(engine, link);
        let finished = |peer: &Peer<Session>| {
            let said_all = peer.route.due.is_none() && peer.queues[0] == Handle::NONE;
            peer.gone && said_all && !peer.has_failed()
        };
        if engine.links.get(link).is_some_and(finished) {
            self.pool.leave_line(engine, link);
            let key = engine.peer(link).route.key();
            if let Some(count) = self.leaving.remove(&key).filter(|&count| count > 1) {
                self.leaving.insert(key, count - 1);
            }
            engine.links.remove(link);
            engine.links.relieve();
        }
    }

    /// Has the links that showed no life since the last check probed.
    fn check_links(&mut self, engine: &mut Engine) {
        for link in engine.links.numbers() {
            let peer = engine.links.get_mut(link);
            let Some(peer) = peer.filter(|peer| peer.route.started && !peer.gone) else {
                continue;
            };
            let (heard, acknowledged) = (take(&mut peer.heard), take(&mut peer.acknowledged));
            let session = &mut peer.route;
            session.reached |= heard || acknowledged;
            session.silence = u32::from(!heard) * session.silence.saturating_add(1);
            // It is asked only once, since questions would pile up at a peer that is stopped.
            if session.silence == self.silence_limit {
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
        (caps.latency_ns, caps.masked_widths) = (1100, self.widths.working);
        caps.preferred_from_peers = self.min_peers;
    }

    fn address(&self, _engine: &Engine) -> Vec<u8> {
        let mut out = Vec::new();
        self.address.write(&self.owner.secret, &mut out);
        out
    }

    fn connect(
        &mut self,
        engine: &mut Engine,
        peer: &Identity,
        address: &[u8],
        channel: u32,
    ) -> Result<Link> {
        let address = Address::read(&peer.secret, &mut Reader::new("dc address", address))?;
        match engine.links.find((peer.id, channel)) {
            Some(link) => Ok(link),
            None => self.add(engine, (Party::of(peer), channel), &address, true),
        }
    }

    #[inline]
    fn admit(&mut self, engine: &mut Engine, link: Link, _rail: usize) -> Option<Grant> {
        let session = &engine.links.get(link)?.route;
        if session.said_hello {
            return self.pool.acquire(engine, link);
        }
        if self.leaving.contains_key(&session.key()) {
            return None;
        }
        let queue = self.pool.acquire(engine, link);
        let queue = queue.filter(|&queue| self.say(engine, queue, Word::Hello))?;
        let peer = engine.peer(link);
        (peer.route.said_hello, peer.route.started) = (true, true);
        (!peer.has_failed()).then_some(queue)
    }

    fn speak(&mut self, engine: &mut Engine, link: Link) -> bool {
        let Some(peer) = engine.links.get(link).filter(|peer| !peer.has_failed()) else {
            return true;
        };
        let (gone, due, probe_due) = (peer.gone, peer.route.due, peer.route.probe_due);
        let hello_due = !gone && peer.route.started && !peer.route.said_hello;
        if due.is_none() && !probe_due && !hello_due {
            return true;
        }
        let queue = match gone {
            true => self.pool.acquire(engine, link),
            false => self.admit(engine, link, 0),
        };
        let said = queue.is_some_and(|queue| match due {
            Some(word) => self.say(engine, queue, word),
            None => hello_due || engine.probe(queue),
        });
        if said {
            let session = &mut engine.peer(link).route;
            (session.due, session.probe_due) = (None, false);
        }
        said
    }

    fn hear(
        &mut self,
        engine: &mut Engine,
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
        let link = Session::link_of(greeting.answers);
        let ours = (engine.links.get(link))
            .and_then(|it| (it.route.ours == greeting.answers).then_some(link));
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
    fn drained(&mut self, engine: &mut Engine, queue: Handle) {
        if let Some(link) = engine.queue(queue).and_then(|queue| queue.link) {
            self.tidy(engine, link);
        }
    }

    fn close(&mut self, engine: &mut Engine, link: Link, farewell: Farewell) {
        let peer = engine.peer(link);
        let (handle, session) = (peer.queues[0], &mut peer.route);
        // A goodbye that is lost with a failing initiator is tried once more.
        session.due = (session.started && !session.told).then_some(Word::Goodbye);
        session.told |= farewell == Farewell::Abrupt;
        session.probe_due = false;
        let theirs = session.theirs;
        if let Some(key) = engine.links.release_key(link) {
            engine.links.senders.remove(&theirs);
            *self.leaving.entry(key).or_default() += 1;
        }
        let queue = engine.queue(handle).filter(|queue| !queue.is_idle());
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
    fn poll(&mut self, engine: &mut Engine, _sink: &mut dyn Sink) -> usize {
        for link in self.pool.take_unused(engine) {
            self.tidy(engine, link);
        }
        0
    }

    fn service(&mut self, engine: &mut Engine, _readable: bool) {
        let now = engine.links.has_keys().then(Instant::now);
        if let Some(now) = now.filter(|&now| now >= self.next_check) {
            self.next_check = now + self.interval;
            self.check_links(engine);
        }
    }

    fn arm(&mut self, engine: &mut Engine) -> Armed {
        match (self.pool.needs_polls(), engine.links.has_keys()) {
            (true, _) => Armed::Busy,
            (false, has_links) => Armed::until(has_links.then_some(self.next_check)),
        }
    }
}
