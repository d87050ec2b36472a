//! Bare sockets, and the bytes with which they pass for a `tcp` lane or a listener.

use rucx_tests::{PATIENCE, wait_for, wait_until};
use socket2::{Domain, Socket, Type};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use ucs::codec::WIRE_VERSION;

/// The kinds of message that open a connection.
#[derive(Clone, Copy)]
pub enum Kind {
    Hello = 0,
    Accept = 2,
    Again = 4,
    Elsewhere = 5,
    Stale = 7,
}

impl Kind {
    pub fn with(self, payload: &[u8]) -> Vec<u8> {
        let len = (payload.len() as u16).to_le_bytes();
        [&b"rucx"[..], &[WIRE_VERSION, self as u8], &len, payload].concat()
    }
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
    wait_until("the other side", || {
        turn();
        !(stream.read_to_end(&mut words)).is_err_and(|e| e.kind() == std::io::ErrorKind::WouldBlock)
    });
    words
}

/// A port that refuses connections, and the socket that keeps it so.
pub fn closed_port() -> (SocketAddr, Socket) {
    let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&any_port.into()).unwrap();
    (socket.local_addr().unwrap().as_socket().unwrap(), socket)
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
        let mut stream = wait_for("the other side", || {
            turn();
            self.try_accept()
        });
        stream.set_nonblocking(true).unwrap();
        let mut request = [0; 256];
        let len = wait_for("the other side", || {
            turn();
            stream.read(&mut request).ok()
        });
        (stream, request[8..len].to_vec())
    }
}
