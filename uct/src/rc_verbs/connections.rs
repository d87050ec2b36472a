//! Connects a link's queue pairs on first use, and retires them.
//!
//! Each side sends one offer, with its address and its queue pairs, when it first needs the link or
//! gets the other's. Having the other's, it connects and says that it is ready. It sends once both
//! are. The steps are the same when both start at once, and when a worker talks to itself.

use super::pair;
use super::side::Side;
use crate::verbs::{
    Farewell, Grant, LaneAddress, PathSettings, Rails, Report, Route, Transport, sender_of,
};
use crate::{Armed, Caps, Identity, Link, Sink};
use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};
use ucs::codec::Reader;
use ucs::slab::Handle;
use ucs::{Result, Settings, error, random};

const OFFER: u8 = 0;
const READY: u8 = 1;
/// Queue-pair and packet numbers have 24 bits.
const NUMBER_MASK: u32 = 0xff_ffff;
/// How long a halted queue pair is kept if its device never says that it has let go of the shared
/// receive queue, as Soft-RoCE does not.
const RETIREMENT: Duration = Duration::from_millis(200);

/// How far a link has come.
#[derive(Default)]
pub(super) struct Connection {
    first_packet: u32,
    offer_due: bool,
    connected: bool,
    ready_due: bool,
    peer_ready: bool,
    side_down: bool,
}

impl Route for Connection {
    const SHARED: bool = false;
}

type Engine = crate::verbs::Engine<Connection>;

pub(super) struct Connections {
    side: Side,
    paths: PathSettings,
    /// Halted queues, and since when.
    retiring: VecDeque<(Handle, Instant)>,
}

fn rails_to(engine: &Engine, theirs: &LaneAddress) -> Result<Rails> {
    let rails = Rails::choose(&engine.address, theirs, |_, _| Ok(()))?;
    engine.check(&rails).map(|()| rails)
}

/// Makes the link's queue pairs and has them offered, unless it has them or has no rails yet.
fn prepare(engine: &mut Engine, link: Link) -> Result<()> {
    let peer = engine.links.get_mut(link);
    let Some(peer) = peer.filter(|it| it.rails.first().is_some_and(|it| it.queue == Handle::NONE))
    else {
        return Ok(());
    };
    // A random start keeps late packets of an earlier pair with the same number out.
    peer.route.first_packet = u32::from_ne_bytes(random::bytes()?) & NUMBER_MASK;
    for (index, rail) in peer.rails.iter_mut().enumerate() {
        let create = |port: &_, depth| pair::create(port, depth, engine.inline).map(|made| made.0);
        rail.queue = (engine.queues).add(rail.ends.0.into(), Some((link, index)), create)?;
    }
    peer.route.offer_due = true;
    engine.links.schedule(link);
    Ok(())
}

impl Connections {
    pub fn new(engine: &mut Engine, owner: &Identity, settings: &Settings) -> Result<Self> {
        let (mut ports, depth) = (engine.queues.ports.iter(), engine.queues.sizes.depth);
        engine.inline =
            ports.try_fold(usize::MAX, |most, it| pair::inline_limit(it, depth, most))?;
        Ok(Self {
            side: Side::open(owner, settings)?,
            paths: PathSettings::new(settings),
            retiring: VecDeque::new(),
        })
    }

    #[cold]
    fn start(&mut self, engine: &mut Engine, link: Link) {
        match prepare(engine, link) {
            Ok(()) => _ = self.speak(engine, link),
            Err(cause) => engine.links.fail(link, cause),
        }
    }

    fn accept_offer(&self, engine: &mut Engine, link: Link, body: &[u8]) -> Result<()> {
        let mut offer = Reader::new("offer of queue pairs", body);
        let theirs = LaneAddress::read(&mut offer)?;
        let rails = rails_to(engine, &theirs)?;
        let Some(peer) = engine.links.get_mut(link) else {
            return Ok(());
        };
        let known = peer.rails.iter().map(|rail| rail.ends);
        if peer.rails.is_empty() {
            engine.join(link, &theirs, &rails);
        } else if peer.route.connected || !known.eq(rails.ends) {
            let why = "the peer's offer of queue pairs contradicts what it said before";
            return Err(error!(Malformed, "{why}"));
        }
        prepare(engine, link)?;
        let peer = engine.peer(link);
        (peer.route.connected, peer.route.ready_due) = (true, true);
        let first_packets = (peer.route.first_packet, offer.u32()? & NUMBER_MASK);
        for rail in peer.rails.clone() {
            let Some(queue) = engine.queue(rail.queue) else {
                continue;
            };
            let ours = &*engine.queues.ports[queue.port].port;
            let ports = (ours, &theirs.ports[usize::from(rail.ends.1)]);
            let number = offer.u32()? & NUMBER_MASK;
            pair::connect(&queue.pair, ports, number, first_packets, &self.paths)?;
            let sender = sender_of(queue.port, queue.pair.number());
            engine.links.senders.insert(sender, link);
        }
        engine.links.schedule(link);
        Ok(())
    }

    /// Acts on a report of the side channel, and returns how many things it reported in turn.
    #[cold]
    fn handle(
        &mut self,
        engine: &mut Engine,
        link: Link,
        report: Report,
        sink: &mut dyn Sink,
    ) -> usize {
        match (report, engine.links.get_mut(link)) {
            (Report::Up(peer, channel), _) => {
                engine.links.add(link, None, Connection::default());
                sink.up(link, peer, channel);
                return 1;
            }
            (Report::Down(cause), Some(peer)) => {
                peer.route.side_down = true;
                engine.links.fail(link, cause);
            }
            (Report::Frame(READY, _), Some(peer)) => {
                peer.route.peer_ready = true;
                engine.wake(link);
            }
            (Report::Room, _) => engine.links.schedule(link),
            (Report::Frame(_, offer), Some(_)) => {
                if let Err(cause) = self.accept_offer(engine, link, &offer) {
                    engine.links.fail(link, cause);
                }
            }
            (_, None) => {}
        }
        0
    }
}

impl Transport for Connections {
    type Route = Connection;

    fn describe(&self, caps: &mut Caps) {
        caps.latency_ns = 1000;
    }

    fn address(&self, engine: &Engine) -> Vec<u8> {
        let mut address = Vec::new();
        engine.address.write(&mut address);
        let side = self.side.lane.address();
        address.extend((side.len() as u32).to_le_bytes());
        address.extend(side);
        address
    }

    fn connect(
        &mut self,
        engine: &mut Engine,
        peer: &Identity,
        address: &[u8],
        channel: u32,
    ) -> Result<Link> {
        let mut address = Reader::new("rc_verbs address", address);
        let theirs = LaneAddress::read(&mut address)?;
        let rails = rails_to(engine, &theirs)?;
        let len = address.u32()? as usize;
        let side_address = address.bytes(len)?;
        let link = self.side.woken().connect(peer, side_address, channel)?;
        if engine.links.get(link).is_none() {
            engine.links.add(link, None, Connection::default());
        }
        if engine.peer(link).rails.is_empty() {
            engine.join(link, &theirs, &rails);
        }
        Ok(link)
    }

    #[inline(always)]
    fn admit(&mut self, engine: &mut Engine, link: Link, rail: usize) -> Option<Grant> {
        let peer = engine.links.get(link)?;
        // A message from the peer may overtake its word that it is ready.
        if peer.route.connected && (peer.route.peer_ready || peer.heard) {
            return engine.grant(link, rail);
        }
        // Without the peer's address we do not know which pairs to make. Its offer is on its way.
        self.start(engine, link);
        None
    }

    /// What the side channel has no room for waits for its report of room, not for the next turn.
    fn speak(&mut self, engine: &mut Engine, link: Link) -> bool {
        if let Some(peer) = engine.links.get(link).filter(|peer| peer.route.offer_due) {
            let mut offer = Vec::new();
            engine.address.write(&mut offer);
            offer.extend(peer.route.first_packet.to_le_bytes());
            for queue in peer.rails.iter().filter_map(|it| engine.queue(it.queue)) {
                offer.extend(queue.pair.number().to_le_bytes());
            }
            if !self.side.send(link, OFFER, &offer) {
                return true;
            }
        }
        let Some(peer) = engine.links.get_mut(link) else {
            return true;
        };
        peer.route.offer_due = false;
        peer.route.ready_due = peer.route.ready_due && !self.side.send(link, READY, &[]);
        true
    }

    fn close(&mut self, engine: &mut Engine, link: Link, farewell: Farewell) {
        let Some(queues) = engine.links.get(link).map(|peer| peer.queues()) else {
            return;
        };
        for handle in queues {
            if farewell == Farewell::Orderly {
                engine.linger(handle);
            }
            let Some(queue) = engine.queues.sends.get_mut(handle) else {
                continue;
            };
            queue.owner = None;
            let sender = sender_of(queue.port, queue.pair.number());
            engine.links.senders.remove(sender);
            engine.queues.halt(handle);
            self.retiring.push_back((handle, Instant::now()));
        }
        let peer = engine.remove(link, farewell == Farewell::Abrupt);
        if peer.is_some_and(|peer| !peer.route.side_down) {
            self.side.disconnect(link);
        }
    }

    #[inline(always)]
    fn is_awake(&self) -> bool {
        self.side.is_awake()
    }

    #[inline]
    fn poll(&mut self, engine: &mut Engine, sink: &mut dyn Sink) -> usize {
        self.side.poll();
        let mut reported = 0;
        // A link that has gone down is reported before the next report, which may reuse its index.
        while !engine.links.any_failed()
            && let Some((link, report)) = self.side.inbox.queue.pop_front()
        {
            reported += self.handle(engine, link, report, sink);
        }
        reported
    }

    #[inline]
    fn service(&mut self, engine: &mut Engine, _sink: &mut dyn Sink, readable: bool) {
        self.side.service(readable);
        // A pair that is destroyed while it fills a receive buffer takes that buffer with it.
        while let Some(&(handle, since)) = self.retiring.front()
            && engine.queue(handle).is_none_or(|queue| {
                queue.pair.receives_ended() && queue.is_idle() || since.elapsed() >= RETIREMENT
            })
        {
            self.retiring.pop_front();
            engine.queues.destroy(handle);
            engine.links.relieve();
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.side.lane.descriptor()
    }

    fn arm(&mut self, _engine: &mut Engine) -> Armed {
        let retiring = self.retiring.front().map(|_| Instant::now() + RETIREMENT);
        self.side.arm().and(Armed::until(retiring))
    }
}
