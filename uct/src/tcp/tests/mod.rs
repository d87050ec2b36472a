//! Lanes in one process, facing each other or a bare socket that the test plays by hand.

mod handshakes;
mod transfers;

use super::handshake::Hello;
use crate::inet::message::Kind;
use crate::tests::*;
use crate::{Armed, Header, Identity, Lane, Link, Sent, WorkerId};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::time::{Duration, Instant};
use ucs::event::wait_readable;
use ucs::{Error, Settings, View};

const HEADER: Header = Header {
    words: [1, 2, 3, 4],
    kind: 7,
    count: 2,
};

struct Node {
    me: Identity,
    lane: Box<dyn Lane>,
    log: Heard,
}

impl Node {
    fn new() -> Self {
        Self::with(&Settings::default())
    }

    fn with(settings: &Settings) -> Self {
        let me = Identity::generate().unwrap();
        let lane = super::side_channel(&me, settings).unwrap();
        let log = Heard::default();
        Self { me, lane, log }
    }

    /// Two nodes, the lower id first.
    fn two() -> [Self; 2] {
        let mut nodes = [Self::new(), Self::new()];
        nodes.sort_by_key(|node| node.me.id);
        nodes
    }

    fn port(&self) -> SocketAddr {
        let port = u16::from_le_bytes(*self.lane.address().first_chunk().unwrap());
        (Ipv4Addr::LOCALHOST, port).into()
    }

    fn link_to(&mut self, peer: &Self) -> Link {
        self.link_via(&peer.me, peer.port())
    }

    fn link_via(&mut self, peer: &Identity, at: SocketAddr) -> Link {
        let [low, high] = at.port().to_le_bytes();
        self.lane.connect(peer, &[low, high, 0], 0).unwrap()
    }

    fn turn(&mut self) {
        self.lane.poll(&mut self.log);
        self.lane.service(&mut self.log, true);
    }

    fn offer(&mut self, link: Link, body: &[u8]) -> Sent {
        self.lane.send_bcopy(link, &HEADER, body.into())
    }

    /// Sends a frame, turning both nodes until it is taken.
    #[track_caller]
    fn say(&mut self, link: Link, body: &[u8], peer: &mut Self) {
        wait_until(|| {
            peer.turn();
            self.turn();
            self.offer(link, body) == Sent::Done
        });
    }

    #[track_caller]
    fn until(&mut self, holds: impl Fn(&Heard) -> bool) {
        wait_until(|| {
            self.turn();
            holds(&self.log)
        });
    }

    /// Why the link that it tries to send on goes down.
    #[track_caller]
    fn failure(&mut self, link: Link, mut turn: impl FnMut()) -> Error {
        assert_eq!(self.offer(link, b"x"), Sent::NoRoom);
        wait_for(|| {
            turn();
            self.turn();
            Some(self.log.downs.pop()?.1)
        })
    }

    /// Arms the lane, and says whether its descriptor wakes a sleeper within `limit`.
    fn wakes_within(&mut self, limit: Duration) -> bool {
        self.lane.arm() == Armed::Busy
            || wait_readable(self.lane.descriptor().unwrap(), Some(limit))
    }

    /// The hello of a made-up worker.
    fn hello(&self, dialler: u64, serial: u64) -> Vec<u8> {
        let hello = Hello {
            target: self.me.id,
            dialler: WorkerId(dialler),
            channel: 0,
            serial,
            refuses: 0,
            port: self.port().port(),
            epoch: 0,
        };
        hello.message(self.me.secret)
    }

    /// A bare connection that has passed the handshake, and its link.
    fn admit(&mut self, dialler: u64, serial: u64) -> (TcpStream, Link) {
        let mut stream = visit(self.port(), &self.hello(dialler, serial));
        let before = self.log.ups.len();
        self.until(|log| log.ups.len() > before);
        let mut answer = [0; 32];
        stream.read_exact(&mut answer).unwrap();
        assert_eq!(answer[5], Kind::Accept as u8);
        (stream, self.log.ups[before])
    }
}

fn wire(body: &[u8], claimed: usize, zcopy: bool) -> Vec<u8> {
    let mut bytes = Vec::new();
    super::frame::write_head(&mut bytes, &HEADER, claimed, zcopy);
    [&bytes, body].concat()
}
