//! The life of a link: dialling, accepting, reading its socket, and ending.
//!
//! When two dials cross, each side may already have sent its ring on its own socket. Both adopt
//! the other's socket into the link that they have. The worker with the higher id then moves to the
//! socket that it accepted and shuts its own, which the other reads to its end and closes.

use super::PATIENCE;
use super::bell::{BellArea, Button};
use super::lane::Shm;
use super::link::{Connection, Crossing, State};
use super::lobby::Arrival;
use super::message::{End, Hello, Message};
use super::pool::PoolArea;
use super::process::check_user;
use super::ring::{self, Receiver, RingArea, SLOTS};
use super::socket::{Attachment, Next, Passed, Socket, refused};
use crate::{Identity, Link, Sink};
use rustix::net::Shutdown;
use std::time::Instant;
use ucs::{ErrorKind, Result, error};

/// The most packets that are read from a socket in one go.
const MAX_PACKETS: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Which {
    Main,
    Spare,
}

/// How reading a socket ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Read {
    Drained,
    /// There is more, or another socket has taken this one's place.
    Again,
    Ended,
}

impl Shm {
    /// The link to a peer: the one that there is, the one that the peer has dialled, or a new one.
    pub fn link_to(&mut self, peer: &Identity, name: u64, channel: u32) -> Result<u32> {
        let key = (peer.id, channel);
        if let Some(link) = self.links.find(key) {
            return Ok(link);
        }
        self.lobby.admit();
        let link = self.links.insert(key);
        let outcome = if peer.id == self.owner.id {
            self.loop_back(link, peer)
        } else if let Some(arrival) = self.lobby.take(key, u64::MAX) {
            self.adopt(link, arrival);
            Ok(())
        } else {
            self.dial(link, name, peer)
        };
        outcome.map(|()| link).inspect_err(|_| self.close(link))
    }

    /// Makes a link on which what we send comes back to us.
    fn loop_back(&mut self, link: u32, peer: &Identity) -> Result<()> {
        if peer.secret != self.owner.secret {
            return Err(error!(PermissionDenied, "the address has the wrong secret"));
        }
        let Some(connection) = self.links.get(link) else {
            return Ok(());
        };
        [connection.main, connection.spare] = Socket::pair(&self.events)?.map(Some);
        connection.button = Some(Button::new(BellArea::map(&self.bell_file)?, link));
        connection.watch()
    }

    pub fn dial(&mut self, link: u32, name: u64, peer: &Identity) -> Result<()> {
        let Some(connection) = self.links.get(link) else {
            return Ok(());
        };
        let hello = Hello {
            from: self.owner.id,
            to: peer.id,
            secret: peer.secret,
            channel: connection.key.1,
            end: connection.end,
        };
        (connection.state, connection.crossing) =
            (State::Dialling(name, hello), Crossing::Possible);
        self.try_dial(link, name, hello)
    }

    fn try_dial(&mut self, link: u32, name: u64, hello: Hello) -> Result<()> {
        if let Some(mut socket) = Socket::dial(name, &self.events)? {
            // Anyone may take the name of a worker that has ended, and must not learn its secret.
            check_user(&socket)?;
            if socket.greet(&Message::Hello(hello), &self.bell_file)? == Passed::Yes
                && let Some(connection) = self.links.get(link)
            {
                self.processes.watch(&mut socket, &self.events);
                (connection.main, connection.state) = (Some(socket), State::Open);
                return connection.watch();
            }
            if let Next::Message(Message::Refusal(kind, why), _) = socket.peek()? {
                return Err(refused(kind, &why));
            }
        }
        self.retrying.push(link);
        Ok(())
    }

    /// Makes an accepted socket part of a link, which is new or has dialled too.
    fn adopt(&mut self, link: u32, Arrival { mut socket, hello }: Arrival) {
        let Some(connection) = self.links.get(link) else {
            return;
        };
        if let Ok(Next::Message(_, bell)) = socket.peek() {
            connection.attach_bell(hello.end, bell);
        }
        socket.consume();
        self.processes.watch(&mut socket, &self.events);
        let welcomed = socket.greet(&Message::Welcome(connection.end), &self.bell_file);
        (connection.peer_serial, connection.crossing) = (Some(hello.end.serial), Crossing::Settled);
        match &connection.main {
            None => (connection.main, connection.state) = (Some(socket), State::Open),
            Some(_) if self.owner.id < hello.from => connection.spare = Some(socket),
            Some(ours) => {
                ours.shut(Shutdown::Write);
                connection.spare = connection.main.replace(socket);
                connection.crossing = Crossing::Lost;
            }
        }
        if let Err(cause) = welcomed.and_then(|_| connection.watch()) {
            self.end(link, cause);
        }
    }

    /// Adopts the peer's dial if it crossed ours, which it did unless its serial is above `newest`.
    fn adopt_crossing(&mut self, link: u32, newest: u64) -> bool {
        let connection = self
            .links
            .get(link)
            .filter(|found| found.crossing == Crossing::Possible);
        let arrival = connection.and_then(|found| {
            self.lobby
                .take(found.key, found.peer_serial.unwrap_or(newest))
        });
        arrival.map(|arrival| self.adopt(link, arrival)).is_some()
    }

    /// Turns the connections that have said hello into links.
    pub fn report_arrivals(&mut self, sink: &mut dyn Sink) -> usize {
        let mut reported = 0;
        // An arrival takes a second round if it first has to end an old link.
        for _ in 0..2 * self.lobby.arrivals.len() {
            let Some(&Arrival { hello, .. }) = self.lobby.arrivals.front() else {
                break;
            };
            let key = (hello.from, hello.channel);
            if let Some(link) = self.links.find(key) {
                // What the peer said on our own dial shows whether this one crossed it.
                reported += self.attend(link, sink);
                self.adopt_crossing(link, u64::MAX);
                if self
                    .lobby
                    .arrivals
                    .front()
                    .is_some_and(|first| first.hello == hello)
                {
                    let cause = match self.links.get(link).map(|found| &found.state) {
                        Some(State::Stalled(_, cause)) => cause.clone(),
                        _ => error!(PeerFailed, "the peer has connected anew"),
                    };
                    self.end(link, cause);
                }
                reported += self.attend(link, sink) + self.report_ends(sink);
            } else if let Some(arrival) = self.lobby.arrivals.pop_front() {
                let link = self.links.insert(key);
                self.adopt(link, arrival);
                sink.up(Link(link), hello.from, hello.channel);
                reported += 1 + self.attend(link, sink) + self.report_ends(sink);
            }
        }
        reported
    }

    /// Tries again what had to wait.
    pub fn retry(&mut self, sink: &mut dyn Sink) -> usize {
        let mut reported = 0;
        for link in std::mem::take(&mut self.retrying) {
            match self.links.get(link).map(|found| &found.state) {
                Some(&State::Dialling(name, hello)) => {
                    if let Err(cause) = self.try_dial(link, name, hello) {
                        // The peer may have dialled us and sent frames before it left.
                        self.lobby.admit();
                        if !self.adopt_crossing(link, u64::MAX) {
                            self.end(link, cause);
                        }
                    }
                }
                Some(State::Stalled(..)) => reported += self.attend(link, sink),
                _ => {}
            }
        }
        reported
    }

    /// Gives the sockets of a process that has ended their end, even if its child holds them.
    pub fn process_ended(&mut self, token: u64) {
        for socket in self.links.iter().flat_map(Connection::sockets) {
            if let Some(process) = socket.process.take_if(|process| process.token == token) {
                process.unwatch();
                socket.shut(Shutdown::Read);
            }
        }
    }

    /// Looks for the pool that a frame refers to. It was sent before the frame.
    pub fn fetch_pool(&mut self, link: u32, sink: &mut dyn Sink) -> usize {
        let reported = self.attend(link, sink);
        if let Some(connection) = self.links.get(link)
            && matches!(connection.state, State::Open)
            && connection.peer_pool.is_none()
            && !connection.sockets().any(|socket| socket.is_readable())
        {
            self.end(
                link,
                ring::damaged("a frame lies in a pool that the peer has not sent"),
            );
        }
        reported
    }

    /// Acts on all that has come over a link's sockets.
    pub fn attend(&mut self, link: u32, sink: &mut dyn Sink) -> usize {
        let stalled = match self.links.get(link).map(|found| &found.state) {
            Some(State::Open) => None,
            Some(&State::Stalled(since, _)) => Some(since),
            Some(State::Lingering) => {
                self.linger(link);
                return 0;
            }
            _ => return 0,
        };
        let mut reported = 0;
        let outcome = self.with_reserve(|lane| lane.read_sockets(link, sink, &mut reported));
        let Some(connection) = self
            .links
            .get(link)
            .filter(|found| !matches!(found.state, State::Ending(_)))
        else {
            return reported;
        };
        // A peer without our bell announces its frames and its room by socket.
        self.polled.add(connection);
        self.blocked.look(connection);
        match outcome.and_then(|()| connection.watch()) {
            Ok(()) => connection.state = State::Open,
            Err(cause)
                if cause.kind() == ErrorKind::Exhausted
                    && stalled.is_none_or(|since| since.elapsed() < PATIENCE) =>
            {
                connection.sockets().for_each(Socket::unwatch);
                connection.state = State::Stalled(stalled.unwrap_or_else(Instant::now), cause);
                if !self.retrying.contains(&link) {
                    self.retrying.push(link);
                }
            }
            Err(cause) => self.end(link, cause),
        }
        reported
    }

    fn read_sockets(&mut self, link: u32, sink: &mut dyn Sink, reported: &mut usize) -> Result<()> {
        let mut main = self.read(link, Which::Main, sink, reported)?;
        if main == Read::Ended
            && self
                .links
                .get(link)
                .is_some_and(|found| found.crossing == Crossing::Possible)
        {
            // The peer's frames may be behind a dial of its own.
            self.lobby.admit();
            if self.adopt_crossing(link, u64::MAX) {
                main = Read::Again;
            } else if let Some((_, cause)) = &self.lobby.starved
                && self.links.get(link).is_some_and(|found| found.rx.is_none())
            {
                return Err(cause.clone());
            }
        }
        let spare = self.read(link, Which::Spare, sink, reported)?;
        if main == Read::Again || spare == Read::Ended {
            main = self.read(link, Which::Main, sink, reported)?;
        }
        if let (Read::Ended, Some(connection)) = (spare, self.links.get(link)) {
            connection.spare = None;
            // A peer that moves to our socket says so there first.
            if connection.crossing != Crossing::Lost && !connection.welcomed {
                main = Read::Ended;
            }
        }
        if main == Read::Ended && spare != Read::Again {
            return Err(error!(
                PeerFailed,
                "the peer has died or closed the connection"
            ));
        }
        Ok(())
    }

    fn read(
        &mut self,
        link: u32,
        which: Which,
        sink: &mut dyn Sink,
        reported: &mut usize,
    ) -> Result<Read> {
        for _ in 0..MAX_PACKETS {
            let Some(socket) = self.socket(link, which) else {
                return Ok(Read::Drained);
            };
            let (message, file) = match socket.peek()? {
                Next::Nothing => return Ok(Read::Drained),
                Next::End => return Ok(Read::Ended),
                Next::Message(message, file) => (message, file),
            };
            let Some(connection) = self.links.get(link) else {
                break;
            };
            match message {
                Message::Refusal(kind, why) => {
                    self.end(link, refused(kind, &why));
                    return Ok(Read::Ended);
                }
                _ if which == Which::Spare && connection.crossing == Crossing::Lost => {}
                Message::Welcome(peer) if which == Which::Main => {
                    if let Some(stop) = self.take_welcome(link, peer, file) {
                        return Ok(stop);
                    }
                }
                Message::Ring if connection.rx.is_none() => {
                    connection.rx = Some(Receiver::new(RingArea::map(&file.open()?)?)?);
                }
                Message::Pool if connection.peer_pool.is_none() => {
                    connection.peer_pool = Some(PoolArea::map(&file.open()?)?);
                }
                Message::File(name) => {
                    sink.file(Link(link), name, file.open()?);
                    *reported += 1;
                }
                Message::Wake => {}
                _ => {
                    return Err(error!(
                        Malformed,
                        "the peer sent a control message out of turn"
                    ));
                }
            }
            self.socket(link, which).map(Socket::consume);
        }
        Ok(Read::Again)
    }

    fn socket(&mut self, link: u32, which: Which) -> Option<&Socket> {
        let connection = self.links.get(link)?;
        match which {
            Which::Main => connection.main.as_ref(),
            Which::Spare => connection.spare.as_ref(),
        }
    }

    /// Notes the answer to our dial, or says why the socket must not be read further.
    fn take_welcome(&mut self, link: u32, peer: End, bell: Attachment) -> Option<Read> {
        if self.links.get(link)?.crossing == Crossing::Possible {
            // If the peer dialled too, it did so before it answered.
            self.lobby.admit();
            if self.adopt_crossing(link, peer.serial) {
                return Some(Read::Again);
            }
        }
        let connection = self.links.get(link)?;
        if *connection.peer_serial.get_or_insert(peer.serial) != peer.serial {
            // The end whose dial we adopted is gone, and a later one took ours.
            return Some(Read::Ended);
        }
        if connection.crossing == Crossing::Possible && self.lobby.starved.is_none() {
            connection.crossing = Crossing::Settled;
        }
        connection.welcomed = true;
        connection.attach_bell(peer, bell);
        None
    }

    /// Delivers the last frames of the links that have ended, and reports them down.
    pub fn report_ends(&mut self, sink: &mut dyn Sink) -> usize {
        let mut reported = 0;
        while let Some(link) = self.ending.pop() {
            let mut last = 0;
            while last < SLOTS as usize
                && let more @ 1.. = self.drain(link, sink)
            {
                last += more;
            }
            if let Some(Connection {
                state: State::Ending(cause),
                main,
                ..
            }) = self.links.get(link)
            {
                let cause = cause.clone();
                if cause.kind() != ErrorKind::PeerFailed {
                    main.iter().for_each(|socket| socket.refuse(&cause));
                }
                self.close(link);
                sink.down(Link(link), cause);
                reported += last + 1;
            }
        }
        reported
    }

    /// Ends a link for the layer above, and for the peer.
    pub fn close(&mut self, link: u32) {
        let Some(connection) = self
            .links
            .get(link)
            .filter(|found| !matches!(found.state, State::Lingering))
        else {
            return;
        };
        connection.state = State::Lingering;
        (connection.rx, connection.peer_pool, connection.button) = (None, None, None);
        connection
            .sockets()
            .for_each(|socket| socket.shut(Shutdown::Write));
        if let (Some(ring), Some(pool)) = (&mut connection.tx, &mut self.pool)
            && ring.refresh().is_ok()
        {
            pool.collect(&mut connection.loans, ring);
        }
        connection.tx.iter_mut().for_each(|ring| ring.forget_room());
        self.blocked.forget(connection);
        let key = connection.key;
        self.links.release_key(key);
        for list in [&mut self.polled.links, &mut self.ending, &mut self.retrying] {
            list.retain(|&listed| listed != link);
        }
        self.linger(link);
    }

    /// Frees a closed link, unless the peer may yet read chunks that another link would overwrite.
    fn linger(&mut self, link: u32) {
        let Some(connection) = self.links.get(link) else {
            return;
        };
        if !connection.loans.is_empty() {
            for socket in [&mut connection.main, &mut connection.spare] {
                socket.take_if(|socket| {
                    (0..MAX_PACKETS)
                        .map(|_| socket.consume())
                        .find(|&got| got != Some(true))
                        == Some(None)
                });
            }
            if connection.sockets().next().is_some() {
                // Unwatched, it is looked at again only when the pool runs dry.
                let _ = connection.watch();
                return;
            }
        }
        if let (Some(connection), Some(pool)) = (self.links.remove(link), &mut self.pool) {
            pool.collect_all(connection.loans);
        }
    }
}
