//! Lanes in one process, facing each other or a bare socket that the test plays by hand.

mod handshakes;
mod transfers;

use super::handshake::Hello;
use super::message::Kind;
use super::socket::Socket;
use crate::{Armed, Header, Identity, Incoming, Lane, Link, Sent, Sink, Token, WorkerId};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};
use ucs::event::{EventSet, wait_readable};
use ucs::memory::SharedFile;
use ucs::{Error, Settings, View, ViewMut};

pub const PATIENCE: Duration = Duration::from_secs(60);

/// Calls `poll` until it gives a value.
#[track_caller]
pub fn wait_for<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    for turn in 0u64.. {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "waited in vain");
        std::thread::sleep(Duration::from_micros((turn / 8).min(1000)));
    }
    unreachable!("the deadline comes first")
}

#[track_caller]
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    wait_for(|| holds().then_some(()));
}

/// A bare connection that has said `bytes`.
pub fn visit(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(bytes).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

/// All that comes until the other side hangs up, while `turn` keeps that side going.
#[track_caller]
pub fn last_words(mut stream: &TcpStream, mut turn: impl FnMut()) -> Vec<u8> {
    let mut words = Vec::new();
    stream.set_nonblocking(true).unwrap();
    wait_until(|| {
        turn();
        !(stream.read_to_end(&mut words)).is_err_and(|e| e.kind() == std::io::ErrorKind::WouldBlock)
    });
    words
}

/// A port that refuses connections, and the socket that keeps it so.
pub fn closed_port() -> (SocketAddr, Socket) {
    let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    let socket = Socket::new(any_port, &EventSet::new().unwrap().into()).unwrap();
    socket.bind(any_port).unwrap();
    (socket.local_addr().unwrap(), socket)
}

/// A bare port on loopback.
pub struct Mock(TcpListener);

impl Mock {
    pub fn new() -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    pub fn try_accept(&self) -> Option<TcpStream> {
        Some(self.0.accept().ok()?.0)
    }

    /// The next connection and the payload of its request, while `turn` keeps the dialler going.
    pub fn answer(&self, mut turn: impl FnMut()) -> (TcpStream, Vec<u8>) {
        let mut stream = wait_for(|| {
            turn();
            self.try_accept()
        });
        stream.set_nonblocking(true).unwrap();
        let mut request = [0; 256];
        let len = wait_for(|| {
            turn();
            stream.read(&mut request).ok()
        });
        (stream, request[8..len].to_vec())
    }
}

/// What a sink does with a zcopy body.
#[derive(Clone, Copy, Default)]
enum Appetite {
    #[default]
    Read,
    Ignore,
    Unmapped,
}

#[derive(Default)]
struct Log {
    ups: Vec<Link>,
    downs: Vec<Error>,
    /// `u` and `d` for each up and down, and `f` for each whole frame.
    order: String,
    bytes: Vec<u8>,
    written: usize,
    appetite: Appetite,
}

impl Sink for Log {
    fn up(&mut self, link: Link, _: WorkerId, _: u32) {
        self.ups.push(link);
        self.order.push('u');
    }

    fn down(&mut self, _: Link, cause: Error) {
        self.downs.push(cause);
        self.order.push('d');
    }

    fn frame(&mut self, _: Link, _: &Header, body: View<'_>) {
        body.append_to(&mut self.bytes);
        self.order.push('f');
    }

    fn piece(&mut self, _: Link, _: &Header, body: &mut dyn Incoming) {
        let mut part = vec![0; body.remaining().min(256 << 10)];
        let got = match self.appetite {
            Appetite::Read => body.read((&mut part[..]).into()),
            Appetite::Ignore => 0,
            // SAFETY: only the kernel meets the pointer, since the tests that ask for this have
            // emptied the batch first.
            Appetite::Unmapped => body.read(unsafe { ViewMut::from_raw(8 as *mut u8, 8) }),
        };
        self.bytes.extend_from_slice(&part[..got]);
    }

    fn written(&mut self, _: Link) {
        self.written += 1;
    }

    fn completed(&mut self, token: Token, _: View<'_>) {
        panic!("{token:?} completed");
    }

    fn notified(&mut self, _: Link, value: u32) {
        panic!("{value} was notified");
    }

    fn file(&mut self, _: Link, name: u64, _: SharedFile) {
        panic!("file {name} came");
    }
}

const HEADER: Header = Header {
    words: [1, 2, 3, 4],
    kind: 7,
    count: 2,
};

struct Node {
    me: Identity,
    lane: Box<dyn Lane>,
    log: Log,
}

impl Node {
    fn new() -> Self {
        Self::with(&Settings::default())
    }

    fn with(settings: &Settings) -> Self {
        let me = Identity::generate().unwrap();
        Self {
            lane: super::side_channel(&me, settings).unwrap(),
            me,
            log: Log::default(),
        }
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
    fn until(&mut self, holds: impl Fn(&Log) -> bool) {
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
            self.log.downs.pop()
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
