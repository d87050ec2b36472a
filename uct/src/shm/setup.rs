//! Opens links, and finds the link for each connection that the peer has dialled.
//!
//! Two workers have one link per channel, so two dials that cross join the same one. The serials of
//! the ends tell such a dial from that of a later end, which comes after the old link has gone.

use super::address::{Address, BACKLOG};
use super::bell::BellArea;
use super::home::Home;
use super::link::{Connection, Links};
use super::listener::UnixListener;
use super::message::{AGAIN, Hello};
use super::process::Descriptors;
use super::socket::Socket;
use super::traffic::Traffic;
use super::wire::{gone, turn_away};
use super::{RETRY, STALL_TIMEOUT};
use crate::accept::{self, AcceptQueue, Hearing, Listener};
use crate::{Identity, Link, Sink};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use ucs::event::EventSet;
use ucs::{Error, Result, Settings, error};

/// How often, and how many, awaited links without a socket are dialled. Nothing else shows that a peer has
/// called `exec`, or has found no way to say goodbye.
const PROBE_EVERY: Duration = Duration::from_millis(500);
const PROBES: usize = 32;

pub struct Setup {
    pub home: Arc<Home>,
    pub queue: AcceptQueue<UnixListener>,
    next_retry: Instant,
    /// When probes are next due, and the link after the last that had one.
    next_probe: (Instant, u32),
}

impl Setup {
    pub fn open(owner: &Identity, settings: &Settings, shared: Arc<Descriptors>) -> Result<Self> {
        super::process::learn_users();
        let events = Arc::new(EventSet::new()?);
        let queue = UnixListener::queue(*owner, &events, settings)?;
        Ok(Self {
            home: Home::new(*owner, queue.listener.address, events, shared)?.into(),
            queue,
            next_retry: Instant::now(),
            next_probe: (Instant::now(), 0),
        })
    }

    /// The link to a peer: the one that there is, the one that the peer has dialled, or a new one.
    pub fn link_to(
        &mut self,
        traffic: &mut Traffic,
        peer: &Identity,
        at: Address,
        channel: u32,
    ) -> Result<Link> {
        let key = (peer.id, channel);
        if let Some(link) = traffic.links.find(key) {
            return Ok(link);
        }
        self.admit();
        let link = traffic.links.add(key);
        let outcome = traffic.links.update(link, |connection| {
            if peer.id == self.home.owner.id {
                self.home.owner.check(peer.secret)?;
                connection.wire.loop_back()?;
                let bell = BellArea::map(&self.home.bell)?;
                connection.button = Some(super::bell::Button::new(bell, link.0));
            } else if !self.adopt(connection, u64::MAX) {
                return self.dial(connection, at, peer);
            }
            connection.settle()
        });
        outcome.transpose().inspect_err(|_| traffic.close(link))?;
        Ok(link)
    }

    pub fn dial(&self, connection: &mut Connection, at: Address, peer: &Identity) -> Result<()> {
        let wire = &mut connection.wire;
        (wire.address, wire.secret) = (at, peer.secret);
        // From another network namespace the peer may be unable to dial us.
        wire.pinned = !self.home.owner.host.is_local(&peer.host);
        wire.owes = !wire.dial(0)?;
        wire.shed();
        Ok(())
    }

    /// Accepts the waiting connections that there are descriptors for, and says whether more may wait.
    pub fn admit(&mut self) -> bool {
        for _ in 0..=2 * BACKLOG / accept::BATCH {
            if !self.queue.admit() {
                return false;
            }
            let newest = self.queue.arrivals.back();
            if newest.is_some_and(|it| it.0.is_scarce()) {
                break;
            }
        }
        true
    }

    /// Adds to a link the accepted dials of its peer's end, or of the oldest end with a serial of at
    /// most `newest` if it knows none. Says whether there was one.
    pub fn adopt(&mut self, connection: &mut Connection, newest: u64) -> bool {
        let (arrivals, mut found) = (&mut self.queue.arrivals, false);
        while let Some(at) = arrivals
            .iter()
            .position(|(_, hello)| connection.wire.matches(hello) && hello.end.serial <= newest)
            && let Some((socket, hello)) = arrivals.remove(at)
        {
            connection.adopt(socket, &hello);
            found = true;
        }
        found
    }

    /// Acts on events and timers, and returns how many things it reported.
    pub fn service(
        &mut self,
        traffic: &mut Traffic,
        now: Instant,
        readable: bool,
        sink: &mut dyn Sink,
    ) -> usize {
        let (mut reported, mut dialled) = (0, self.queue.is_due(now));
        let ready = readable.then(|| self.home.events.ready());
        for token in ready.into_iter().flatten() {
            match u32::try_from(token) {
                Ok(link) => reported += self.attend(traffic, Link(link), sink),
                Err(_) if token == accept::TOKEN => dialled = true,
                Err(_) => {
                    for link in bereave(&mut traffic.links, token) {
                        reported += self.attend(traffic, link, sink);
                    }
                }
            }
        }
        if now >= self.next_probe.0 {
            let next = probe(&mut traffic.links, self.next_probe.1, sink);
            self.next_probe = (now + PROBE_EVERY, next);
        }
        if now >= self.next_retry {
            self.next_retry = now + RETRY / 2;
            for link in std::mem::take(&mut traffic.links.retrying) {
                reported += self.attend(traffic, link, sink);
            }
        }
        if dialled {
            self.home.restore_reserve();
            self.admit();
        }
        reported += traffic.report_ends(sink) + self.report_arrivals(traffic, sink);
        if let Some((since, cause)) = &self.queue.starved
            && dialled
            && since.elapsed() >= STALL_TIMEOUT
        {
            reported += self.relieve(traffic, &cause.clone(), sink);
        }
        reported
    }

    /// When [`Setup::service`] has work even if no event says so.
    pub fn wake_at(&self, links: &Links) -> Option<Instant> {
        let retry = (!links.retrying.is_empty()).then(|| Instant::now() + RETRY);
        let probe = links.any_bare.then_some(self.next_probe.0);
        let timers = [retry, probe, self.queue.wake_at()];
        timers.into_iter().flatten().min()
    }

    /// The next connection that waits and has said hello, whatever the queue's state.
    fn take_waiting(&self) -> Option<Option<(Socket, Hello)>> {
        let heard = |socket| match self.queue.listener.hear(socket, true) {
            Hearing::Arrived(arrival) => Some(arrival),
            _ => None,
        };
        Some(self.queue.listener.accept().ok()?.and_then(heard))
    }

    /// With the reserve, hears the links that there are, and tells new diallers why they cannot come in.
    fn relieve(&mut self, traffic: &mut Traffic, cause: &Error, sink: &mut dyn Sink) -> usize {
        let mut reported = 0;
        for _ in 0..BACKLOG {
            self.home.release_reserve();
            match self.take_waiting() {
                Some(Some(arrival)) if traffic.links.find(arrival.1.key()).is_some() => {
                    self.queue.arrivals.push_back(arrival);
                    reported += self.report_arrivals(traffic, sink);
                }
                Some(Some((socket, hello))) => {
                    let lost = "turned a peer away, with whatever it had sent";
                    ucs::log!(WARN, "shm: {lost}: {cause}");
                    turn_away(socket, &hello, cause);
                }
                Some(None) => {}
                None => break,
            }
        }
        self.home.restore_reserve();
        reported
    }

    /// Tells every dialler that has no link yet that it will get none.
    pub fn close(&mut self) {
        self.queue.listener.shut();
        self.queue.hear_last();
        self.home.release_reserve();
        let accepted = std::mem::take(&mut self.queue.arrivals).into_iter();
        let waiting = std::iter::from_fn(|| self.take_waiting()).flatten();
        for (socket, hello) in accepted.chain(waiting) {
            turn_away(socket, &hello, &gone());
        }
    }

    /// Gives each connection that has said hello to its link, which may be a new one.
    fn report_arrivals(&mut self, traffic: &mut Traffic, sink: &mut dyn Sink) -> usize {
        let mut reported = 0;
        // An arrival takes a second round if it first has to end an old link.
        for _ in 0..2 * self.queue.arrivals.len() {
            let Some(&(_, hello)) = self.queue.arrivals.front() else {
                break;
            };
            let (key, known) = (hello.key(), traffic.links.find(hello.key()));
            let opens = hello.meant_for == 0 && hello.end.serial != 0 && !hello.has(AGAIN);
            let Some(link) = known.or_else(|| opens.then(|| traffic.links.add(key))) else {
                self.turn_first_away();
                continue;
            };
            if known.is_none() {
                traffic.links.update(link, |it| self.adopt(it, u64::MAX));
                sink.up(link, key.0, key.1);
                reported += 1;
            } else {
                // The answer to our own dial shows whether this one crossed it.
                reported += self.attend(traffic, link, sink);
                let links = &mut traffic.links;
                links.update(link, |it| self.place_first(it, &hello));
            }
            reported += self.attend(traffic, link, sink) + traffic.report_ends(sink);
        }
        reported
    }

    /// Settles the first arrival, which has the key of a link, if it is still `hello`.
    fn place_first(&mut self, connection: &mut Connection, hello: &Hello) {
        self.adopt(connection, u64::MAX);
        let wire = &mut connection.wire;
        let is_ours = [0, wire.end.serial].contains(&{ hello.meant_for });
        match self.queue.arrivals.front() {
            Some(first) if first.1 != *hello => {}
            Some(_) if is_ours && wire.peer_serial.is_some_and(|it| it < hello.end.serial) => {
                let anew = || error!(PeerFailed, "the peer has connected anew");
                wire.doubt.get_or_insert_with(anew);
            }
            _ => self.turn_first_away(),
        }
    }

    fn turn_first_away(&mut self) {
        if let Some((socket, hello)) = self.queue.arrivals.pop_front() {
            turn_away(socket, &hello, &gone());
        }
    }
}

/// Has some links dial, from the one numbered `start` on, and returns where to go on.
fn probe(links: &mut Links, start: u32, sink: &mut dyn Sink) -> u32 {
    if !std::mem::take(&mut links.any_bare) {
        return start;
    }
    let (mut next, mut left) = (start, PROBES);
    for link in links.numbers_from(start) {
        links.update(link, |connection| {
            if connection.wire.sockets.is_empty() && left > 0 && sink.awaits(link) {
                (connection.wire.owes, next, left) = (true, link.0 + 1, left - 1);
            }
        });
    }
    next
}

/// The links to the process of `token`, which has ended even if its child holds their sockets.
fn bereave(links: &mut Links, token: u64) -> Vec<Link> {
    let bereaved = links.iter_mut().filter_map(|connection| {
        let process = (connection.wire.process).take_if(|process| process.1 == token)?;
        // Its events would repeat for ever.
        process.0.events().remove(process.0.as_fd());
        connection.wire.doubt.get_or_insert_with(gone);
        Some(connection.link())
    });
    bereaved.collect()
}
