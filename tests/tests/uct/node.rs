//! Opens a lane, and drives one of `tcp`.

use crate::bare::{Kind, visit};
use crate::heard::Heard;
use rucx_tests::{wait_for, wait_until};
use siphasher::sip128::SipHasher24;
use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::time::Duration;
use ucs::event::wait_readable;
use ucs::{Error, Settings};
use uct::{Armed, Header, Identity, Lane, Link, Sent};

/// A new worker's lane of this name.
pub fn open(name: &str, mut settings: Settings) -> (Box<dyn Lane>, Identity) {
    settings.set("TLS", name).unwrap();
    let probe = uct::probe(&settings).into_iter().find(|it| it.name == name);
    let owner = Identity::generate().unwrap();
    (probe.unwrap().driver.unwrap().open(&owner).unwrap(), owner)
}

pub const HEADER: Header = Header {
    words: [1, 2, 3, 4],
    kind: 7,
    count: 2,
};

pub struct Node {
    pub me: Identity,
    pub lane: Box<dyn Lane>,
    pub log: Heard,
}

impl Node {
    pub fn new() -> Self {
        Self::with(&Settings::default())
    }

    pub fn with(settings: &Settings) -> Self {
        let (lane, me) = open("tcp", settings.clone());
        let log = Heard::default();
        Self { me, lane, log }
    }

    /// Two nodes, the lower id first.
    pub fn two() -> [Self; 2] {
        let mut nodes = [Self::new(), Self::new()];
        nodes.sort_by_key(|node| node.me.id);
        nodes
    }

    pub fn port(&self) -> SocketAddr {
        let port = u16::from_le_bytes(*self.lane.address().first_chunk().unwrap());
        (Ipv4Addr::LOCALHOST, port).into()
    }

    pub fn link_to(&mut self, peer: &Self) -> Link {
        self.link_via(&peer.me, peer.port())
    }

    pub fn link_via(&mut self, peer: &Identity, at: SocketAddr) -> Link {
        let [low, high] = at.port().to_le_bytes();
        self.lane.connect(peer, &[low, high, 0], 0).unwrap()
    }

    pub fn turn(&mut self) {
        self.lane.poll(&mut self.log);
        self.lane.service(&mut self.log, true);
    }

    pub fn offer(&mut self, link: Link, body: &[u8]) -> Sent {
        self.lane.send_bcopy(link, &HEADER, body.into())
    }

    /// Sends a frame, turning both nodes until it is taken.
    #[track_caller]
    pub fn say(&mut self, link: Link, body: &[u8], peer: &mut Self) {
        wait_until("the other side", || {
            peer.turn();
            self.turn();
            self.offer(link, body) == Sent::Done
        });
    }

    #[track_caller]
    pub fn until(&mut self, holds: impl Fn(&Heard) -> bool) {
        wait_until("the other side", || {
            self.turn();
            holds(&self.log)
        });
    }

    /// Why the link that it tries to send on goes down.
    #[track_caller]
    pub fn failure(&mut self, link: Link, mut turn: impl FnMut()) -> Error {
        assert_eq!(self.offer(link, b"x"), Sent::NoRoom);
        wait_for("the other side", || {
            turn();
            self.turn();
            Some(self.log.downs.pop()?.1)
        })
    }

    /// Arms the lane, and says whether its descriptor wakes a sleeper within `limit`.
    pub fn wakes_within(&mut self, limit: Duration) -> bool {
        self.lane.arm() == Armed::Busy
            || wait_readable(self.lane.descriptor().unwrap(), Some(limit))
    }

    /// The hello of a made-up worker.
    pub fn hello(&self, dialler: u64, serial: u64) -> Vec<u8> {
        self.hello_at(self.port().port(), dialler, serial)
    }

    /// The same, meant for this port. It is for channel 0 and epoch 0, and refuses no dial.
    pub fn hello_at(&self, port: u16, dialler: u64, serial: u64) -> Vec<u8> {
        let fields = [self.me.id.0, dialler, 0, serial, 0, port.into(), 0];
        let fields = fields.map(u64::to_le_bytes).concat();
        let signed = [&[Kind::Hello as u8], &fields[..], &[0; 8]].concat();
        let signature = SipHasher24::new_with_key(&self.me.secret.0).hash(&signed);
        Kind::Hello.with(&[&fields[..], &signature.as_bytes()].concat())
    }

    /// A bare connection that has passed the handshake, and its link.
    pub fn admit(&mut self, dialler: u64, serial: u64) -> (TcpStream, Link) {
        let mut stream = visit(self.port(), &self.hello(dialler, serial));
        let before = self.log.ups.len();
        self.until(|log| log.ups.len() > before);
        let mut answer = [0; 32];
        stream.read_exact(&mut answer).unwrap();
        assert_eq!(answer[5], Kind::Accept as u8);
        (stream, self.log.ups[before])
    }
}

/// A frame of [`HEADER`] whose body is said to be `claimed` bytes long.
pub fn wire(body: &[u8], claimed: u32, zcopy: bool) -> Vec<u8> {
    let form = [HEADER.kind, HEADER.count, zcopy.into(), 0];
    let words = Vec::from_iter(HEADER.used().iter().flat_map(|it| it.to_le_bytes()));
    [&claimed.to_le_bytes(), &form, &words[..], body].concat()
}
