//! Connects a link's queue pairs on first use, and retires them.
//!
//! Each side sends one offer, with its address and its queue pairs, when it first needs the link or
//! gets the other's. Having the other's, it connects and says that it is ready. It sends once both
//! are. The steps are the same when both start at once, and when a worker talks to itself.

use super::pair;
use super::side::Side;
use crate::verbs::{Farewell, Grant, LaneAddress, PathSettings, Report, Transport, sender_of};
use crate::{Armed, Caps, Identity, Link, Sink};
use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};
use ucs::codec::Reader;
use ucs::slab::Handle;
use ucs::{Result, Settings, error, random};

const OFFER: u8 = 0;
const READY: u8 = 1;
/// Inline data beyond this makes every slot of a send queue larger, for little gain.
const INLINE: usize = 128;
/// Queue-pair and packet numbers have 24 bits.
const NUMBER_MASK: u32 = 0xff_ffff;
/// How long a halted queue pair is kept if its device never says that it has let go of the shared
/// receive queue, as Soft-RoCE does not.
const RETIREMENT: Duration = Duration::from_millis(200);

/// How far a link has come.
#[derive(Default)]
pub(super) struct Connection {
    knows_rails: bool,
    first_packet: u32,
    offer_due: bool,
    connected: bool,
    ready_due: bool,
    peer_ready: bool,
    side_down: bool,
}

type Engine = crate::verbs::Engine<Connection>;

pub(super) struct Connections {
    side: Side,
    paths: PathSettings,
    /// Halted queues, and since when.
    retiring: VecDeque<(Handle, Instant)>,
}

/// How many rails lead to a lane with this address: at least one. Both sides get the same answer.
fn rails_to(engine: &Engine, address: &LaneAddress) -> Result<usize> {
    let pairs = engine.queues.rails.iter().zip(&address.ports);
    let mut checks = pairs.map(|(ours, theirs)| ours.port.address.check_reaches(theirs));
    checks.next().transpose()?;
    Ok(1 + checks.take_while(Result::is_ok).count())
}

/// Makes the link's queue pairs unless it has them, and has them offered.
fn prepare(engine: &mut Engine, link: Link) -> Result<()> {
    let Some(peer) = (engine.links.get_mut(link)).filter(|it| it.queues[0] == Handle::NONE) else {
        return Ok(());
    };
    // A random start keeps late packets of an earlier pair with the same number out.
    peer.route.first_packet = u32::from_ne_bytes(random::bytes()?) & NUMBER_MASK;
    for rail in 0..peer.rails {
        let queues = &engine.queues;
        let pair = pair::create(&queues.rails[rail], queues.sizes.depth, engine.inline)?;
        peer.queues[rail] = engine.queues.add(pair, rail, Some(link));
    }
    peer.route.offer_due = true;
    engine.links.schedule(link);
    Ok(())
}

impl Connections {
    pub fn new(engine: &mut Engine, owner: &Identity, settings: &Settings) -> Result<Self> {
        let (mut rails, depth) = (engine.queues.rails.iter(), engine.queues.sizes.depth);
        engine.inline = rails.try_fold(INLINE, |most, it| pair::inline_limit(it, depth, most))?;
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
        if peer.route.connected || peer.queues[0] != Handle::NONE && peer.rails != rails {
            let why = "the peer's offer of queue pairs contradicts what it said before";
            return Err(error!(Malformed, "{why}"));
        }
        peer.learn(&theirs, rails);
        prepare(engine, link)?;
        let peer = engine.peer(link);
        (peer.route.connected, peer.route.ready_due) = (true, true);
        let first_packets = (peer.route.first_packet, offer.u32()? & NUMBER_MASK);
        for (handle, port) in peer.queues.into_iter().zip(&theirs.ports) {
            let Some(queue) = engine.queue(handle) else {
                continue;
            };
            let ports = (&*engine.queues.rails[queue.rail].port, port);
            let number = offer.u32()? & NUMBER_MASK;
            pair::connect(&queue.pair, ports, number, first_packets, &self.paths)?;
            let sender = sender_of(queue.rail, queue.pair.number());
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
                engine.links.relieve_by_peer(link);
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
        engine.address().write(&mut address);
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
        let link = self.side.lane.connect(peer, address.bytes(len)?, channel)?;
        if engine.links.get(link).is_none() {
            let peer = engine.links.add(link, None, Connection::default());
            peer.route.knows_rails = true;
            peer.learn(&theirs, rails);
        }
        Ok(link)
    }

    #[inline(always)]
    fn admit(&mut self, engine: &mut Engine, link: Link, rail: usize) -> Option<Grant> {
        let peer = engine.links.get(link)?;
        // A message from the peer may overtake its word that it is ready.
        if peer.route.connected && (peer.route.peer_ready || peer.heard) {
            let queue = peer.queues[rail];
            return Some(Grant { link, rail, queue });
        }
        // Without the peer's address we do not know how many pairs to make. Its offer is on its way.
        if peer.route.knows_rails {
            self.start(engine, link);
        }
        None
    }

    /// What the side channel has no room for waits for its report of room, not for the next turn.
    fn speak(&mut self, engine: &mut Engine, link: Link) -> bool {
        if let Some(peer) = engine.links.get(link).filter(|peer| peer.route.offer_due) {
            let mut offer = Vec::new();
            engine.address().write(&mut offer);
            offer.extend(peer.route.first_packet.to_le_bytes());
            for queue in peer.queues.iter().filter_map(|&it| engine.queue(it)) {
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
        let Some(queues) = engine.links.get(link).map(|peer| peer.queues) else {
            return;
        };
        for handle in queues {
            if farewell == Farewell::Orderly {
                engine.linger(handle);
            }
            let Some(queue) = engine.queues.sends.get_mut(handle) else {
                continue;
            };
            queue.link = None;
            let sender = sender_of(queue.rail, queue.pair.number());
            engine.links.senders.remove(&sender);
            engine.queues.halt(handle);
            self.retiring.push_back((handle, Instant::now()));
        }
        if (engine.links.remove(link)).is_some_and(|peer| !peer.route.side_down) {
            self.side.disconnect(link);
        }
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

    fn service(&mut self, engine: &mut Engine, readable: bool) {
        self.side.lane.service(&mut self.side.inbox, readable);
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
