//! The lane's contract, over [`Setup`] for links that are opening and [`Traffic`] for open ones.

use super::address::Interfaces;
use super::frame::{MAX_BCOPY, MAX_SHORT, MAX_ZCOPY};
use super::links::{Destination, State};
use super::setup::Setup;
use super::traffic::Traffic;
use crate::inet::message::Kind;
use crate::inet::port::Port;
use crate::inet::socket::Socket;
use crate::inet::timeout::PeerTimeout;
use crate::{Armed, Caps, Header, Identity, Lane, Limits, Link, Sent, Sink};
use std::io::ErrorKind::{AddrInUse, PermissionDenied};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;
use ucs::event::{EventSet, failed};
use ucs::{ErrorKind, Result, Settings, View, error};

pub struct TcpLane {
    // The port closes before the links linger, so that nobody waits at it meanwhile.
    setup: Setup,
    traffic: Traffic,
    interfaces: Arc<Interfaces>,
    caps: Caps,
    polls: u64,
}

/// Listens on every interface, at a free one of `ports`.
fn listen(ports: &RangeInclusive<u16>, events: &Arc<EventSet>) -> Result<Socket> {
    // The workers of a host would otherwise all try the same ports first.
    let start = ucs::random::id()? as usize % ports.len().max(1);
    for port in ports.clone().cycle().skip(start).take(ports.len()) {
        let made = Socket::listen((Ipv6Addr::UNSPECIFIED, port).into(), events);
        match made.or_else(|cause| match cause.kind() {
            AddrInUse => Err(cause),
            _ => Socket::listen((Ipv4Addr::UNSPECIFIED, port).into(), events),
        }) {
            Err(cause) if port != 0 && matches!(cause.kind(), AddrInUse | PermissionDenied) => {}
            made => return made.map_err(failed("listen for tcp peers")),
        }
    }
    let (first, last) = (ports.start(), ports.end());
    let why = format!("no port of UCX_TCP_PORT_RANGE={first}-{last} is free");
    Err(error!(Exhausted, "cannot listen for tcp peers: {why}"))
}

impl TcpLane {
    pub fn open(
        owner: &Identity,
        interfaces: Arc<Interfaces>,
        settings: &Settings,
    ) -> Result<Self> {
        let events = Arc::new(EventSet::new()?);
        let listener = listen(&settings.tcp_port_range, &events)?;
        let queue = Port::queue(listener, Kind::Hello, settings)?;
        Ok(Self {
            setup: Setup::new(*owner, queue),
            traffic: Traffic::new(PeerTimeout::new(settings.peer_timeout)),
            interfaces,
            caps: Caps {
                send: Limits::new(MAX_SHORT, MAX_BCOPY, MAX_ZCOPY),
                zcopy_from: 16 << 10,
                rendezvous_from: 512 << 10,
                latency_ns: 10_000,
                bytes_per_ns: 3,
                ..Caps::default()
            },
            polls: 0,
        })
    }

    #[inline]
    fn send_copy(&mut self, link: Link, header: &Header, body: View<'_>, limit: usize) -> Sent {
        if body.len() > limit {
            return Sent::Invalid;
        }
        let (sent, _) = self.traffic.send(link, |it, spares, turn| {
            Ok((it.outbox.copy(&it.socket, spares, turn, header, body)?, 0))
        });
        self.dial_if_refused(link, sent);
        sent
    }

    #[inline]
    fn dial_if_refused(&mut self, link: Link, sent: Sent) {
        if sent == Sent::NoRoom {
            self.setup.start(&mut self.traffic, link);
        }
    }

    /// Acts on what the event set has to say.
    fn dispatch(&mut self, sink: &mut dyn Sink) -> usize {
        let (mut reports, mut dialled) = (0, false);
        for token in self.setup.events.ready() {
            match u32::try_from(token).map(Link) {
                Ok(link) => {
                    self.setup.advance(&mut self.traffic, link);
                    reports += self.traffic.on_event(link, sink);
                }
                Err(_) => dialled = true,
            }
        }
        if dialled {
            reports += self.setup.admit(&mut self.traffic, sink);
        }
        reports
    }
}

// SAFETY: no call keeps a view, and the lane has no puts or gets.
unsafe impl Lane for TcpLane {
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn address(&self) -> Vec<u8> {
        self.interfaces.address(self.setup.queue.listener.address)
    }

    fn connect(&mut self, peer: &Identity, address: &[u8], channel: u32) -> Result<Link> {
        let owner = &self.setup.owner;
        let targets = self.interfaces.targets(&owner.host, &peer.host, address);
        let targets = match (targets, self.traffic.links.find((peer.id, channel))) {
            (Err(cause), _) if cause.kind() == ErrorKind::Malformed => return Err(cause),
            // A peer that we could not dial may have dialled us.
            (_, Some(link)) => return Ok(link),
            (targets, None) => targets?,
        };
        let secret = peer.secret;
        if peer.id == owner.id {
            owner.check(secret)?;
        }
        let state = State::Recorded(Destination {
            secret,
            targets,
            epoch: 0,
        });
        let link = self.traffic.links.vacant();
        self.traffic.links.add(link, (peer.id, channel), state);
        Ok(link)
    }

    fn disconnect(&mut self, link: Link) {
        self.traffic.close(link);
    }

    fn send_short(&mut self, link: Link, header: &Header, body: View<'_>) -> Sent {
        let limit = MAX_SHORT - 8 * header.used().len().saturating_sub(1);
        self.send_copy(link, header, body, limit)
    }

    fn send_bcopy(&mut self, link: Link, header: &Header, body: View<'_>) -> Sent {
        self.send_copy(link, header, body, MAX_BCOPY)
    }

    fn send_zcopy(&mut self, link: Link, header: &Header, body: View<'_>) -> (Sent, usize) {
        self.send_list(link, header, &[body])
    }

    fn send_list(&mut self, link: Link, header: &Header, body: &[View<'_>]) -> (Sent, usize) {
        let len = body.iter().fold(0, |sum, it| it.len().saturating_add(sum));
        if !(1..=MAX_ZCOPY).contains(&len) {
            return (Sent::Invalid, 0);
        }
        let outcome = (self.traffic).send(link, |it, spares, _| {
            it.outbox.zcopy(&it.socket, spares, header, (body, len))
        });
        self.dial_if_refused(link, outcome.0);
        outcome
    }

    fn await_room(&mut self, link: Link) -> bool {
        self.traffic.await_room(link)
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> usize {
        let mut reports = self.traffic.push(sink) + self.traffic.read_directly(sink);
        self.polls += 1;
        if self.traffic.hot.is_awake() && self.traffic.hot.asks_the_set(self.polls) {
            reports += self.dispatch(sink);
        }
        reports + self.traffic.room.deliver(sink)
    }

    fn push(&mut self, sink: &mut dyn Sink) {
        self.traffic.push(sink);
    }

    fn service(&mut self, sink: &mut dyn Sink, readable: bool) -> usize {
        let mut reports = self.traffic.push(sink);
        if readable {
            reports += self.dispatch(sink);
        }
        let now = Instant::now();
        self.traffic.tick(now);
        reports + self.setup.tick(&mut self.traffic, now, sink) + self.traffic.room.deliver(sink)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.setup.events.as_fd())
    }

    fn arm(&mut self) -> Armed {
        if !self.traffic.arm() {
            return Armed::Busy;
        }
        let opening = Armed::until(self.setup.wake_at(&self.traffic));
        opening.and(Armed::until(self.traffic.wake_at()))
    }

    fn devices(&self, link: Link) -> Vec<String> {
        let address = match self.traffic.links.get(link).map(|entry| &entry.state) {
            Some(State::Open(connection)) => connection.socket.local_addr().ok(),
            Some(State::Recorded(destination)) => destination.targets.first().copied(),
            Some(State::Dialling(dialling)) => dialling.destination.targets.first().copied(),
            _ => None,
        };
        let name = address.and_then(|it| self.interfaces.towards(it.ip()));
        Vec::from_iter(name.map(String::from))
    }

    fn is_delivered(&mut self, link: Link) -> bool {
        (self.traffic.links.open(link)).is_none_or(|connection| connection.is_delivered())
    }
}
