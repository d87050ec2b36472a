//! What the tests of the lanes share: waiting, a sink that keeps all it hears, and bare sockets.

use crate::inet::socket::Socket;
use crate::{Header, Incoming, Link, Sink, Token, WorkerId};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};
use ucs::event::EventSet;
use ucs::memory::SharedFile;
use ucs::{Error, ErrorKind, View, ViewMut};

pub const DEADLINE: Duration = Duration::from_secs(60);

/// Calls `poll` until it gives a value.
#[track_caller]
pub fn wait_for<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    for turn in 0u64.. {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < DEADLINE, "waited in vain");
        std::thread::sleep(Duration::from_micros((turn / 8).min(1000)));
    }
    unreachable!("the deadline comes first")
}

#[track_caller]
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    wait_for(|| holds().then_some(()));
}

/// Checks an error's kind, and that its message has these words.
#[track_caller]
pub fn assert_says(cause: &Error, kind: ErrorKind, words: &str) {
    let says = cause.to_string().contains(words);
    assert!(cause.kind() == kind && says, "{cause:?}");
}

/// A bare connection that has said `bytes`.
pub fn visit(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(bytes).unwrap();
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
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
    socket.bind(&any_port.into()).unwrap();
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
pub enum Appetite {
    #[default]
    Read,
    Ignore,
    Unmapped,
}

/// All that a lane has reported.
#[derive(Default)]
pub struct Heard {
    /// `u` for up, `f` for a whole frame and `d` for down, in order.
    pub order: String,
    pub ups: Vec<Link>,
    pub rooms: Vec<Link>,
    pub downs: Vec<(Link, Error)>,
    pub frames: Vec<(Link, u8, Vec<u64>, Vec<u8>)>,
    /// The bodies of all frames and pieces.
    pub bytes: Vec<u8>,
    pub files: Vec<(u64, SharedFile)>,
    pub written: usize,
    pub appetite: Appetite,
}

impl Sink for Heard {
    fn up(&mut self, link: Link, _: WorkerId, _: u32) {
        self.ups.push(link);
        self.order.push('u');
    }

    fn down(&mut self, link: Link, cause: Error) {
        self.downs.push((link, cause));
        self.order.push('d');
    }

    fn frame(&mut self, link: Link, header: &Header, body: View<'_>) {
        let words = header.used().to_vec();
        self.frames.push((link, header.kind, words, body.to_vec()));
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

    fn file(&mut self, _: Link, name: u64, file: SharedFile) {
        self.files.push((name, file));
    }

    fn room(&mut self, link: Link) {
        self.rooms.push(link);
    }
}
