//! Makes, watches and ends DC links.
//!
//! Each end has a random signature, which its messages carry. Its first message is a hello, and
//! anything may follow at once; what comes from a signature without a good hello is dropped. An end
//! that the layer above has let go of lives on until its goodbye has left, and a new link to the
//! same worker and channel waits for that, so that it cannot overtake the old one's frames.

use super::destination::Destination;
use super::greeting::{Greeting, Party, Word};
use super::initiator::Recipe;
use super::keepalive::Keepalive;
use super::pool::InitiatorPool;
use super::session::{Engine, Session};
use super::target::{self, Address};
use crate::links::Key;
use crate::verbs::mlx5::INLINE;
use crate::verbs::sys::ibv_wc_status as Status;
use crate::verbs::{Farewell, Grant, Peer, QueuePair, Rails, Transport, end};
use crate::{Armed, Caps, Identity, Link, MAX_RAILS, Sink, WorkerId};
use foldhash::HashMap;
use std::sync::Arc;
use std::time::Instant;
use ucs::codec::Reader;
use ucs::slab::Handle;
use ucs::{Error, Result, Settings, error, random};

/// The most ends that may be saying goodbye when one more is made only to refuse a stranger.
const MAX_REFUSALS: usize = 64;

pub(super) struct Sessions {
    _targets: Vec<QueuePair>,
    address: Address,
    owner: Party,
    /// One for each port that has DC.
    pools: Vec<Option<InitiatorPool>>,
    min_peers: usize,
    /// How many ends are saying goodbye, for each key that has any. They have released it.
    leaving: HashMap<Key, usize>,
    keepalive: Keepalive,
}

fn refused(peer: WorkerId) -> Error {
    error!(
        PermissionDenied,
        "worker {peer} refused the link: its address is out of date or has the wrong secret"
    )
}

impl Sessions {
    /// There is a recipe for each port that has DC.
    pub fn new(
        engine: &mut Engine,
        recipes: &[Option<Arc<Recipe>>],
        owner: &Identity,
        settings: &Settings,
    ) -> Result<Self> {
        let (key, mut numbers) = (random::id()?, [0; MAX_RAILS]);
        let (mut targets, mut pools) = (Vec::new(), Vec::new());
        for (port, recipe) in recipes.iter().enumerate() {
            engine.address.ports[port].read_depth = recipe.as_ref().map_or(0, |it| it.read_depth);
            if let Some(recipe) = recipe {
                let target = target::create(recipe, &engine.queues.ports[port], key)?;
                numbers[port] = target.number();
                targets.push(target);
            }
            let pool = |recipe| InitiatorPool::new(engine, port, recipe, settings);
            pools.push(recipe.clone().map(pool).transpose()?);
        }
        engine.inline = INLINE;
        let lane = engine.address.clone();
        Ok(Self {
            address: Address { lane, numbers, key },
            _targets: targets,
            owner: Party::of(owner),
            pools,
            min_peers: settings.dc_min_peers as usize,
            leaving: HashMap::default(),
            keepalive: Keepalive::new(settings),
        })
    }

    /// The pool of a port at which a rail starts.
    #[inline]
    fn pool(&mut self, port: u8) -> &mut InitiatorPool {
        let pool = self.pools[usize::from(port)].as_mut();
        pool.expect("no rail starts at a port whose read depth is zero")
    }

    /// The rail's initiator, if it may post now.
    #[inline]
    fn acquire(&mut self, engine: &mut Engine, link: Link, rail: usize) -> Option<Grant> {
        let peer = engine.links.get_mut(link)?;
        let port = peer.rails[rail].ends.0;
        if let Err(cause) = peer.route.destinations[rail].prepare() {
            engine.links.fail(link, cause);
            return None;
        }
        self.pool(port).acquire(engine, link, rail)
    }

    /// Makes an end, which has its key unless it is made only to turn the peer down.
    fn add(
        &mut self,
        engine: &mut Engine,
        (peer, channel): (Party, u32),
        address: &Address,
        keyed: bool,
    ) -> Result<Link> {
        let Address { lane, numbers, key } = address;
        let rails = Rails::choose(&engine.address, lane, target::check_alike)?;
        engine.check(&rails)?;
        let destination = |&(ours, theirs): &(u8, u8)| {
            let (recipe, theirs) = (self.pool(ours).recipe.clone(), usize::from(theirs));
            Destination::new(recipe, lane.ports[theirs], numbers[theirs], *key)
        };
        let (link, destinations) = (engine.links.vacant(), rails.ends.iter().map(destination));
        let session = Session::new(link, peer, channel, destinations.collect())?;
        let key = keyed.then_some(session.key());
        engine.links.add(link, key, session);
        engine.join(link, lane, &rails);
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

    /// Frees the link's initiators that are idle, and the link itself if it has left and said so.
    fn tidy(&mut self, engine: &mut Engine, link: Link) {
        let rails = 0..engine.links.get(link).map_or(0, |peer| peer.rails.len());
        for rail in rails.clone() {
            let port = engine.peer(link).rails[rail].ends.0;
            self.pool(port).release(engine, link, rail);
        }
        let finished = |peer: &Peer<Session>| {
            peer.gone && peer.route.due.is_none() && peer.queues().is_empty() && !peer.has_failed()
        };
        if engine.links.get(link).is_some_and(finished) {
            for rail in rails {
                let port = engine.peer(link).rails[rail].ends.0;
                self.pool(port).leave_line(engine, link, rail);
            }
            let key = engine.peer(link).route.key();
            if let Some(count @ 2..) = self.leaving.remove(&key) {
                self.leaving.insert(key, count - 1);
            } else if let Some(next) = engine.links.find(key) {
                engine.wake(next);
            }
            engine.remove(link, false);
        }
    }
}

impl Transport for Sessions {
    type Route = Session;

    fn describe(&self, caps: &mut Caps) {
        (caps.latency_ns, caps.preferred_from_peers) = (1100, self.min_peers);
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
    fn admit(&mut self, engine: &mut Engine, link: Link, rail: usize) -> Option<Grant> {
        let session = &engine.links.get(link)?.route;
        if !session.said_hello {
            (!self.leaving.contains_key(&session.key())).then_some(())?;
            let queue = self.acquire(engine, link, 0)?;
            if !self.say(engine, queue, Word::Hello) {
                engine.wake_after_completion(link);
                return None;
            }
            let peer = engine.peer(link);
            (peer.route.said_hello, peer.route.started) = (true, true);
            if rail == 0 || peer.has_failed() {
                return (!peer.has_failed()).then_some(queue);
            }
        }
        self.acquire(engine, link, rail)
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
            true => self.acquire(engine, link, 0),
            false => self.admit(engine, link, 0),
        };
        let Some(queue) = queue else { return true };
        let said = match due {
            Some(word) => self.say(engine, queue, word),
            None => hello_due || engine.probe(queue),
        };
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
        let known = engine.links.senders.get(sender);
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
        let first = !peer.route.reached && !peer.route.acknowledged;
        (first && status == Status::IBV_WC_REM_ACCESS_ERR).then(|| refused(peer.route.peer.id))
    }

    #[inline]
    fn drained(&mut self, engine: &mut Engine, queue: Handle) {
        if let Some((link, _)) = engine.queue(queue).and_then(|queue| queue.owner) {
            self.tidy(engine, link);
        }
    }

    fn close(&mut self, engine: &mut Engine, link: Link, farewell: Farewell) {
        let peer = engine.peer(link);
        let (handles, session) = (peer.queues(), &mut peer.route);
        // A goodbye that is lost with a failing initiator is tried once more.
        session.due = (session.started && !session.told).then_some(Word::Goodbye);
        session.told |= farewell == Farewell::Abrupt;
        session.probe_due = false;
        let theirs = session.theirs;
        if let Some(key) = engine.links.release_key(link) {
            engine.links.senders.remove(theirs);
            *self.leaving.entry(key).or_default() += 1;
        }
        for handle in handles {
            let queue = engine.queue(handle).filter(|queue| !queue.is_idle());
            if queue.is_some_and(|queue| farewell == Farewell::Abrupt || queue.borrows()) {
                if farewell == Farewell::Orderly {
                    engine.linger(handle);
                }
                engine.queues.halt(handle);
            }
        }
        // Whatever it waited for, the goodbye must have another try.
        engine.links.schedule(link);
        self.speak(engine, link);
        self.tidy(engine, link);
    }

    #[inline(always)]
    fn is_awake(&self) -> bool {
        self.pools.iter().flatten().any(InitiatorPool::has_granted)
    }

    #[inline]
    fn poll(&mut self, engine: &mut Engine, _sink: &mut dyn Sink) -> usize {
        for port in 0..self.pools.len() {
            let pool = self.pools[port].as_mut();
            for link in pool.map_or(Vec::new(), |pool| pool.take_unused(engine)) {
                self.tidy(engine, link);
            }
        }
        0
    }

    fn service(&mut self, engine: &mut Engine, sink: &mut dyn Sink, _readable: bool) {
        if engine.links.bound() > 0 {
            let now = Instant::now();
            self.keepalive.service(engine, sink, now);
            (self.pools.iter_mut().flatten()).for_each(|pool| pool.count_stalled(engine, now));
        }
    }

    fn arm(&mut self, engine: &mut Engine) -> Armed {
        let probes = Armed::until(engine.links.has_keys().then(|| self.keepalive.next()));
        (self.pools.iter().flatten()).fold(probes, |armed, pool| armed.and(pool.arm()))
    }
}
