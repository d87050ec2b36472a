//! Opens links: dials out, admits dials in, and settles two that cross on one connection.
//!
//! Of two crossing dials, that of the lower id goes first: its owner answers the other `Crossed`.
//! A peer that reads this before it has seen that dial promises to refuse it and dials again, which
//! then wins. So whichever dial can get through does, and no clock decides it.

use super::connection::Connection;
use super::handshake::{Hello, Memory, Verdict};
use super::links::{Destination, Dialling, State};
use super::traffic::Traffic;
use crate::accept::AcceptQueue;
use crate::inet::dial::{Dial, Request};
use crate::inet::message::Kind;
use crate::inet::port::{Port, dismiss};
use crate::inet::socket::Socket;
use crate::{Identity, Link, Sink};
use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};
use ucs::event::EventSet;
use ucs::{Error, ErrorKind, Result, error};

/// How long a failed dial waits for the peer's, after it has turned one away.
const CROSSING_GRACE: Duration = Duration::from_millis(500);
/// How long it waits for that of a peer on another host, which a firewall may let through alone.
const FIREWALL_GRACE: Duration = Duration::from_secs(2);
/// How long an old connection may stay quiet, with its last bytes perhaps still on their way,
/// before a new dial replaces it.
const REPLACE_AFTER: Duration = Duration::from_millis(250);

pub struct Setup {
    pub owner: Identity,
    pub events: Arc<EventSet>,
    pub queue: AcceptQueue<Port>,
    /// The serial of our latest dial.
    serial: u64,
    heard: Memory,
    /// When links that are dialling or failing are next due. Some of them may have moved on since.
    timers: BTreeSet<(Instant, u32)>,
}

/// When a link that is not open yet needs attention, even if no event says so.
fn due_at(traffic: &Traffic, link: Link) -> Option<Instant> {
    match &traffic.links.get(link)?.state {
        State::Dialling(dialling) => dialling.dial.wake_at(),
        State::Failing(_, at) => Some(*at),
        _ => None,
    }
}

impl Setup {
    pub fn new(owner: Identity, queue: AcceptQueue<Port>) -> Self {
        Self {
            owner,
            events: queue.listener.events().clone(),
            queue,
            serial: 0,
            heard: Memory::default(),
            timers: BTreeSet::new(),
        }
    }

    /// Dials, if the link has only been recorded so far.
    #[cold]
    pub fn start(&mut self, traffic: &mut Traffic, link: Link) {
        let Some(entry) = traffic.links.get_mut(link) else {
            return;
        };
        let State::Recorded(destination) = &entry.state else {
            return;
        };
        if entry.peer == self.owner.id {
            entry.state = (self.mirror())
                .and_then(|socket| Connection::new(socket, link, entry.peer, traffic.timeout))
                .map_or_else(|cause| State::Failing(cause, Instant::now()), State::Open);
            traffic.room.gain(link);
            self.set_timer(traffic, link);
        } else {
            let destination = destination.clone();
            self.dial(traffic, link, destination);
        }
        traffic.hot.expect();
    }

    /// A socket connected to itself, which reads what it writes. Nobody else can be at its other
    /// end, so it needs no handshake.
    fn mirror(&self) -> Result<Socket> {
        let open = || {
            let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
            let socket = Socket::new(any_port, &self.events)?;
            socket.bind(&any_port.into())?;
            socket.connect(socket.local_addr()?)?;
            Ok(socket)
        };
        open().map_err(|cause| Error::os("connect the worker to itself over loopback", cause))
    }

    fn dial(&mut self, traffic: &mut Traffic, link: Link, destination: Destination) {
        let Some(entry) = traffic.links.get_mut(link) else {
            return;
        };
        self.serial += 1;
        let hello = Hello {
            target: entry.peer,
            dialler: self.owner.id,
            channel: entry.channel,
            serial: self.serial,
            refuses: entry.settled,
            port: destination.targets.first().map_or(0, SocketAddr::port),
            epoch: destination.epoch,
        };
        let request = Request {
            message: hello.message(destination.secret),
            once: false,
            source: None,
            timeout: traffic.timeout,
            events: self.events.clone(),
            token: link.0.into(),
        };
        entry.state = State::Dialling(Box::new(Dialling {
            dial: Dial::new(&destination.targets, request),
            destination,
            hello,
            began: Instant::now(),
            crossed: None,
        }));
        self.advance(traffic, link);
    }

    /// Moves the link's dial on, if it has one.
    pub fn advance(&mut self, traffic: &mut Traffic, link: Link) {
        let Some(entry) = traffic.links.get_mut(link) else {
            return;
        };
        let State::Dialling(dialling) = &mut entry.state else {
            return;
        };
        let (hello, secret) = (dialling.hello, dialling.destination.secret);
        let opened = match dialling.dial.advance(|answer| hello.judge(secret, &answer)) {
            None => return self.set_timer(traffic, link),
            Some(Ok((socket, _, Verdict::Accepted(serial)))) => {
                entry.settled = serial;
                traffic.hot.expect();
                traffic.room.gain(link);
                Connection::new(socket, link, entry.peer, traffic.timeout)
            }
            // Only the lower id may say this, and only about a dial that we have not settled.
            Some(Ok((_, target, Verdict::Crossed(serial))))
                if entry.peer < self.owner.id && serial > entry.settled =>
            {
                entry.settled = serial;
                let mut destination = dialling.destination.clone();
                destination.targets.sort_by_key(|&other| other != target);
                return self.dial(traffic, link, destination);
            }
            Some(Ok((_, target, Verdict::Stale(epoch)))) => {
                let mut destination = dialling.destination.clone();
                destination.epoch = epoch;
                destination.targets.sort_by_key(|&other| other != target);
                return self.dial(traffic, link, destination);
            }
            Some(Ok(_)) => Err(error!(Malformed, "its handshake is out of order")),
            Some(Err(cause)) => Err(cause),
        };
        entry.state = match opened {
            Ok(connection) => State::Open(connection),
            Err(cause) => {
                let mut due =
                    (dialling.crossed).map_or_else(Instant::now, |at| at + CROSSING_GRACE);
                let mut targets = dialling.destination.targets.iter();
                if cause.kind() == ErrorKind::Unreachable
                    && targets.any(|it| !it.ip().is_loopback())
                {
                    due = due.max(dialling.began + FIREWALL_GRACE);
                }
                let cause =
                    Error::new(cause.kind(), format_args!("worker {}: {cause}", entry.peer));
                State::Failing(cause, due)
            }
        };
        self.set_timer(traffic, link);
    }

    fn set_timer(&mut self, traffic: &Traffic, link: Link) {
        self.timers
            .extend(due_at(traffic, link).map(|at| (at, link.0)));
    }

    /// Accepts dials, answers the hellos that have arrived, and returns how many things it reported.
    pub fn admit(&mut self, traffic: &mut Traffic, sink: &mut dyn Sink) -> usize {
        let mut reports = 0;
        let port = self.queue.listener.address.port();
        self.queue.admit();
        while let Some((socket, payload)) = self.queue.arrivals.pop_front() {
            let hello = match Hello::check(&payload, &self.owner, port) {
                Ok(hello) => hello,
                Err(answer) => {
                    dismiss(socket, answer, &[]);
                    continue;
                }
            };
            let answer = self.decide(traffic, &hello, sink, &mut reports);
            let number = match answer {
                Kind::Stale => self.heard.epoch,
                _ => self.serial,
            };
            let signed = hello.answer(self.owner.secret, answer, number);
            match answer {
                Kind::Accept => reports += accept(traffic, socket, &hello, &signed, sink),
                _ => dismiss(socket, answer, &signed),
            }
        }
        reports
    }

    /// The answer to a true hello. If it is `Accept`, no open link stands in the way any more.
    fn decide(
        &mut self,
        traffic: &mut Traffic,
        hello: &Hello,
        sink: &mut dyn Sink,
        reports: &mut usize,
    ) -> Kind {
        let is_fresh = self.heard.is_fresh(hello, traffic.links.bound());
        let unopposed = if is_fresh { Kind::Accept } else { Kind::Stale };
        let Some(link) = traffic.links.find((hello.dialler, hello.channel)) else {
            return unopposed;
        };
        // The answer to our own dial may be waiting, and would change everything.
        self.advance(traffic, link);
        let Some(entry) = traffic.links.get_mut(link) else {
            return unopposed;
        };
        match &mut entry.state {
            _ if hello.serial <= entry.settled => Kind::Again,
            _ if !is_fresh => Kind::Stale,
            State::Dialling(ours)
                if self.owner.id < hello.dialler
                    && ours.dial.has_spoken()
                    && hello.refuses < ours.hello.serial =>
            {
                (entry.settled, ours.crossed) = (hello.serial, Some(Instant::now()));
                Kind::Crossed
            }
            State::Open(_) => {
                *reports += retire(traffic, link, sink);
                (traffic.links.get_mut(link)).map_or(Kind::Accept, |_| Kind::Again)
            }
            _ => Kind::Accept,
        }
    }

    /// Does what is due at `now`, and returns how many things it reported.
    pub fn tick(&mut self, traffic: &mut Traffic, now: Instant, sink: &mut dyn Sink) -> usize {
        let mut reports = 0;
        if self.queue.is_due(now) {
            reports += self.admit(traffic, sink);
        }
        while let Some((_, link)) = self.next_timer(traffic).filter(|timer| timer.0 <= now) {
            self.timers.pop_first();
            reports += self.wake(traffic, Link(link), sink);
        }
        reports
    }

    fn wake(&mut self, traffic: &mut Traffic, link: Link, sink: &mut dyn Sink) -> usize {
        let failure = |traffic: &Traffic| match &traffic.links.get(link)?.state {
            State::Failing(cause, _) => Some(cause.clone()),
            _ => None,
        };
        if failure(traffic).is_none() {
            self.advance(traffic, link);
            return 0;
        }
        // A peer that we cannot reach may have reached us.
        let reports = self.admit(traffic, sink);
        let Some(cause) = failure(traffic) else {
            return reports;
        };
        traffic.report_down(link, cause, sink);
        reports + 1
    }

    /// When [`Setup::tick`] has work.
    pub fn wake_at(&mut self, traffic: &Traffic) -> Option<Instant> {
        let timer = self.next_timer(traffic).map(|(at, _)| at);
        timer.into_iter().chain(self.queue.wake_at()).min()
    }

    /// The earliest timer that still stands.
    fn next_timer(&mut self, traffic: &Traffic) -> Option<(Instant, u32)> {
        while let Some(&(at, link)) = self.timers.first()
            && due_at(traffic, Link(link)) != Some(at)
        {
            self.timers.pop_first();
        }
        self.timers.first().copied()
    }
}

/// Works towards the end of a link whose peer has dialled anew, without losing what it sent.
fn retire(traffic: &mut Traffic, link: Link, sink: &mut dyn Sink) -> usize {
    // The first reading may stop just short of the end.
    let mut reports = traffic.read(link, sink).reports + traffic.read(link, sink).reports;
    if let Some(old) = traffic.links.open(link)
        && old.doubted.get_or_insert_with(Instant::now).elapsed() >= REPLACE_AFTER
    {
        let cause = error!(PeerFailed, "the peer dropped the link and dialled anew");
        old.doom(cause);
        reports += traffic.read(link, sink).reports;
    }
    reports
}

/// Makes `socket` the link that `hello` asks for. If that fails, the dialler dials again.
fn accept(
    traffic: &mut Traffic,
    socket: Socket,
    hello: &Hello,
    signed: &[u8],
    sink: &mut dyn Sink,
) -> usize {
    let key = (hello.dialler, hello.channel);
    let link = traffic.links.find(key).unwrap_or(traffic.links.vacant());
    let opened = Connection::new(socket, link, hello.dialler, traffic.timeout).and_then(|it| {
        it.socket.send_whole(&Kind::Accept.with(signed))?;
        Ok(State::Open(it))
    });
    let Ok(state) = opened.inspect_err(|cause| ucs::log!(DEBUG, "dropped a dialler: {cause}"))
    else {
        return 0;
    };
    traffic.wrote_to(link);
    if let Some(entry) = traffic.links.get_mut(link) {
        (entry.state, entry.settled) = (state, hello.serial);
        traffic.room.gain(link);
        return 0;
    }
    traffic.links.add(link, key, state).settled = hello.serial;
    sink.up(link, hello.dialler, hello.channel);
    1
}
