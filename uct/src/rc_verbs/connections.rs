//! Connects a link's queue pairs on first use, and retires them.
//!
//! Each side sends one offer, with its card and its queue pairs, when it first needs the link or
//! gets the other's. Having the other's, it connects and says that it is ready. It sends once both
//! are. The steps are the same when both start at once, and when a worker talks to itself.

use super::pair::{self, End};
use super::side::{Report, Side};
use crate::verbs::{Card, Engine, Farewell, Links, QueuePair, Route, Transport, Tuning, Work};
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

impl Route for Connection {
    const SHARED: bool = false;

    #[inline(always)]
    unsafe fn post(
        &self,
        pair: &QueuePair,
        work: &Work<'_>,
        id: u64,
        signalled: bool,
    ) -> std::io::Result<()> {
        // SAFETY: the caller's promise.
        unsafe { pair::post(pair, work, id, signalled) }
    }
}

pub(super) struct Connections {
    side: Side,
    tuning: Tuning,
    /// Halted queues, and since when.
    retiring: VecDeque<(Handle, Instant)>,
}

/// How many rails lead to a lane with this card: at least one. Both sides get the same answer.
fn rails_to(engine: &Engine<Connection>, card: &Card) -> Result<usize> {
    let pairs = engine.queues.rails.iter().zip(&card.ports);
    let mut checks = pairs.map(|(ours, theirs)| ours.port.address.check_reaches(theirs));
    checks.next().transpose()?;
    Ok(1 + checks.take_while(Result::is_ok).count())
}

/// Makes the link's queue pairs unless it has them, and has them offered.
fn prepare(engine: &mut Engine<Connection>, link: Link) -> Result<()> {
    let Some(peer) = engine
        .links
        .get_mut(link)
        .filter(|peer| peer.queues[0] == Handle::NONE)
    else {
        return Ok(());
    };
    // A random start keeps late packets of an earlier pair with the same number out.
    peer.route.first_packet = u32::from_ne_bytes(random::bytes()?) & NUMBER_MASK;
    for rail in 0..peer.rails {
        let pair = pair::create(
            &engine.queues.rails[rail],
            engine.queues.sizes.depth,
            engine.inline,
        )?;
        peer.queues[rail] = engine.queues.add(pair, rail, Some(link));
    }
    peer.route.offer_due = true;
    engine.links.schedule(link);
    Ok(())
}

impl Connections {
    pub fn new(
        engine: &mut Engine<Connection>,
        owner: &Identity,
        settings: &Settings,
    ) -> Result<Self> {
        let depth = engine.queues.sizes.depth;
        engine.inline = engine
            .queues
            .rails
            .iter()
            .try_fold(INLINE, |most, rail| pair::inline_limit(rail, depth, most))?;
        Ok(Self {
            side: Side::open(owner, settings)?,
            tuning: Tuning::new(settings),
            retiring: VecDeque::new(),
        })
    }

    #[cold]
    fn start(&mut self, engine: &mut Engine<Connection>, link: Link) {
        match prepare(engine, link) {
            Ok(()) => _ = self.speak(engine, link),
            Err(cause) => engine.links.fail(link, cause),
        }
    }

    fn accept_offer(&self, engine: &mut Engine<Connection>, link: Link, body: &[u8]) -> Result<()> {
        let mut offer = Reader::new("offer of queue pairs", body);
        let card = Card::read(&mut offer)?;
        let rails = rails_to(engine, &card)?;
        let Some(peer) = engine.links.get_mut(link) else {
            return Ok(());
        };
        if peer.route.connected || peer.queues[0] != Handle::NONE && peer.rails != rails {
            return Err(error!(
                Malformed,
                "the peer's offer of queue pairs contradicts what it said before"
            ));
        }
        peer.learn(&card, rails);
        prepare(engine, link)?;
        let Some(peer) = engine.links.get_mut(link) else {
            return Ok(());
        };
        (peer.route.connected, peer.route.ready_due) = (true, true);
        let (queues, first_packet, their_first) = (
            peer.queues,
            peer.route.first_packet,
            offer.u32()? & NUMBER_MASK,
        );
        for queue in queues
            .into_iter()
            .filter_map(|queue| engine.queues.sends.get(queue))
        {
            let remote = End {
                number: offer.u32()? & NUMBER_MASK,
                first_packet: their_first,
            };
            let ports = (
                &*engine.queues.rails[queue.rail].port,
                &card.ports[queue.rail],
            );
            pair::connect(&queue.pair, first_packet, ports, remote, &self.tuning)?;
            engine.links.senders.insert(
                Links::<Connection>::sender_of(queue.rail, queue.pair.number()),
                link,
            );
        }
        engine.links.schedule(link);
        Ok(())
    }

    /// Acts on a report of the side channel, and returns how many things it reported in turn.
    #[cold]
    fn handle(
        &mut self,
        engine: &mut Engine<Connection>,
        link: Link,
        report: Report,
        sink: &mut dyn Sink,
    ) -> usize {
        match (report, engine.links.get_mut(link)) {
            (Report::Up(peer, channel), _) => {
                engine.links.insert(link, Connection::default());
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

    fn address(&self, engine: &Engine<Connection>) -> Vec<u8> {
        let mut address = Vec::new();
        engine.card().write(&mut address);
        let side = self.side.lane.address();
        address.extend((side.len() as u32).to_le_bytes());
        address.extend(side);
        address
    }

    fn connect(
        &mut self,
        engine: &mut Engine<Connection>,
        peer: &Identity,
        address: &[u8],
        channel: u32,
    ) -> Result<Link> {
        let mut address = Reader::new("rc_verbs address", address);
        let card = Card::read(&mut address)?;
        let rails = rails_to(engine, &card)?;
        let len = address.u32()? as usize;
        let link = self.side.lane.connect(peer, address.bytes(len)?, channel)?;
        if engine.links.get(link).is_none() {
            let connection = Connection {
                knows_rails: true,
                ..Connection::default()
            };
            engine.links.insert(link, connection).learn(&card, rails);
        }
        Ok(link)
    }

    #[inline(always)]
    fn admit(
        &mut self,
        engine: &mut Engine<Connection>,
        link: Link,
        rail: usize,
    ) -> Option<Handle> {
        let peer = engine.links.get(link)?;
        // A message from the peer may overtake its word that it is ready.
        if peer.route.connected && (peer.route.peer_ready || peer.heard) {
            return Some(peer.queues[rail]);
        }
        // Without the peer's card we do not know how many pairs to make. Its offer is on its way.
        if peer.route.knows_rails {
            self.start(engine, link);
        }
        None
    }

    /// What the side channel has no room for waits for its report of room, not for the next turn.
    fn speak(&mut self, engine: &mut Engine<Connection>, link: Link) -> bool {
        if let Some(peer) = engine.links.get(link).filter(|peer| peer.route.offer_due) {
            let mut offer = Vec::new();
            engine.card().write(&mut offer);
            offer.extend(peer.route.first_packet.to_le_bytes());
            for queue in peer
                .queues
                .iter()
                .filter_map(|&queue| engine.queues.sends.get(queue))
            {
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

    fn close(&mut self, engine: &mut Engine<Connection>, link: Link, farewell: Farewell) {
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
            engine.links.senders.remove(&Links::<Connection>::sender_of(
                queue.rail,
                queue.pair.number(),
            ));
            engine.queues.halt(handle);
            self.retiring.push_back((handle, Instant::now()));
        }
        if engine
            .links
            .remove(link)
            .is_some_and(|peer| !peer.route.side_down)
        {
            self.side.disconnect(link);
        }
    }

    #[inline]
    fn poll(&mut self, engine: &mut Engine<Connection>, sink: &mut dyn Sink) -> usize {
        self.side.poll();
        let mut reported = 0;
        // A link that has gone down is reported before the next report, which may reuse its index.
        while !engine.links.any_failed()
            && let Some((link, report)) = self.side.next_report()
        {
            reported += self.handle(engine, link, report, sink);
        }
        reported
    }

    fn service(&mut self, engine: &mut Engine<Connection>, readable: bool) {
        self.side.service(readable);
        // A pair that is destroyed while it fills a receive buffer takes that buffer with it.
        while let Some(&(handle, since)) = self.retiring.front()
            && engine.queues.sends.get(handle).is_none_or(|queue| {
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

    fn arm(&mut self, _engine: &mut Engine<Connection>) -> Armed {
        match (self.side.arm(), self.retiring.is_empty()) {
            (Armed::Idle, false) => Armed::For(RETIREMENT),
            (Armed::For(limit), false) => Armed::For(limit.min(RETIREMENT)),
            (armed, _) => armed,
        }
    }
}
