//! Opens links and keeps them: dialling, accepting, and reading its sockets.
//!
//! When two dials cross, each side may already have sent its ring on its own socket. Both adopt
//! the other's socket into the link that they have. The worker with the higher id then moves to the
//! socket that it accepted and shuts its own, which the other reads to its end and closes.

use super::address::{Address, BACKLOG};
use super::bell::{BellArea, Button};
use super::inbound::Inbound;
use super::link::{Connection, Crossing, Links, State};
use super::listener::UnixListener;
use super::message::{End, Hello, Message};
use super::pool::PoolArea;
use super::process::{Processes, check_user};
use super::ring::{self, Receiver, RingArea};
use super::socket::{Attachment, Next, Passed, Reserve, Socket, refused};
use super::traffic::Traffic;
use super::{RETRY, STALL_TIMEOUT};
use crate::accept::{self, AcceptQueue};
use crate::links::{Key, LinkSet};
use crate::{Identity, Link, Sink, board};
use rustix::net::Shutdown;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;
use ucs::event::EventSet;
use ucs::memory::SharedFile;
use ucs::{ErrorKind, Result, Settings, error};

/// The most packets that are read from a socket in one go.
pub const MAX_PACKETS: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Which {
    Main,
    Spare,
}

impl Which {
    fn of(self, connection: &Connection) -> Option<&Socket> {
        match self {
            Self::Main => connection.main.as_ref(),
            Self::Spare => connection.spare.as_ref(),
        }
    }
}

/// How reading a socket ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Read {
    Drained,
    /// There is more, or another socket has taken this one's place.
    Again,
    Ended,
}

/// Where the files that come over a link's sockets go.
struct Reader<'a> {
    inbound: &'a mut Inbound,
    reserve: &'a mut Reserve,
    sink: &'a mut dyn Sink,
    reported: usize,
}

pub struct Setup {
    pub owner: Identity,
    pub events: Arc<EventSet>,
    pub queue: AcceptQueue<UnixListener>,
    pub bell_file: SharedFile,
    processes: Processes,
    /// The links that are dialling or stalled. Some of them may have moved on since.
    retrying: LinkSet,
    next_retry: Instant,
}

impl Setup {
    pub fn open(owner: &Identity, settings: &Settings) -> Result<Self> {
        let events = Arc::new(EventSet::new()?);
        Ok(Self {
            owner: *owner,
            bell_file: SharedFile::create(c"rucx-bell", board::FILE_SIZE)?,
            queue: UnixListener::queue(*owner, &events, settings)?,
            events,
            processes: Processes::default(),
            retrying: LinkSet::default(),
            next_retry: Instant::now(),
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
            if peer.id == self.owner.id {
                self.loop_back(connection, peer)
            } else if self.adopt(connection, key, u64::MAX) {
                Ok(())
            } else {
                self.dial(connection, at, peer, channel)
            }
        });
        outcome.transpose().inspect_err(|_| traffic.close(link))?;
        Ok(link)
    }

    /// Makes a link on which what we send comes back to us.
    fn loop_back(&self, connection: &mut Connection, peer: &Identity) -> Result<()> {
        self.owner.check(peer.secret)?;
        [connection.main, connection.spare] = Socket::pair(&self.events)?.map(Some);
        let bell = BellArea::map(&self.bell_file)?;
        connection.button = Some(Button::new(bell, connection.end.link));
        connection.watch()
    }

    pub fn dial(
        &mut self,
        connection: &mut Connection,
        at: Address,
        peer: &Identity,
        channel: u32,
    ) -> Result<()> {
        let hello = Hello {
            from: self.owner.id.0,
            to: peer.id.0,
            secret: peer.secret.0,
            channel,
            end: connection.end,
        };
        connection.state = State::Dialling(at, hello);
        connection.crossing = Crossing::Possible((peer.id, channel));
        self.try_dial(connection, at, hello)
    }

    fn try_dial(&mut self, connection: &mut Connection, at: Address, hello: Hello) -> Result<()> {
        if let Some(mut socket) = at.dial()?.map(|fd| Socket::new(fd, &self.events)) {
            // Anyone may take the name of a worker that has ended, and must not learn its secret.
            check_user(&socket)?;
            if socket.greet(&Message::Hello(hello), &self.bell_file)? == Passed::Yes {
                self.processes.watch(&mut socket);
                connection.pid = socket.pid();
                (connection.main, connection.state) = (Some(socket), State::Open);
                return connection.watch();
            }
            if let Next::Message(Message::Refusal(kind, why), _) = socket.peek()? {
                return Err(refused(kind, &why));
            }
        }
        self.retrying.insert(connection.link());
        Ok(())
    }

    /// Accepts every waiting connection.
    fn admit(&mut self) {
        (0..=2 * BACKLOG / accept::BATCH).all(|_| self.queue.admit());
    }

    /// Makes the peer's oldest dial part of a link, which is new or has dialled too. Says whether
    /// there was one whose serial is at most `newest`.
    fn adopt(&mut self, connection: &mut Connection, key: Key, newest: u64) -> bool {
        let arrivals = &mut self.queue.arrivals;
        let wanted = |(_, hello): &(_, Hello)| hello.key() == key && hello.end.serial <= newest;
        let position = arrivals.iter().position(wanted);
        let Some((mut socket, hello)) = position.and_then(|at| arrivals.remove(at)) else {
            return false;
        };
        if let Ok(Next::Message(_, bell)) = socket.peek() {
            connection.pid = socket.pid();
            connection.attach_bell(hello.end, bell);
        }
        socket.consume();
        self.processes.watch(&mut socket);
        let welcomed = socket.greet(&Message::Welcome(connection.end), &self.bell_file);
        (connection.peer_serial, connection.crossing) = (Some(hello.end.serial), Crossing::Settled);
        match &connection.main {
            None => (connection.main, connection.state) = (Some(socket), State::Open),
            Some(_) if self.owner.id.0 < hello.from => connection.spare = Some(socket),
            Some(ours) => {
                ours.shut(Shutdown::Write);
                connection.spare = connection.main.replace(socket);
                connection.crossing = Crossing::Lost;
            }
        }
        if let Err(cause) = welcomed.and_then(|_| connection.watch()) {
            connection.end(cause);
        }
        true
    }

    /// Adopts the peer's dial if it crossed ours, which it did unless its serial is above `newest`.
    fn adopt_crossing(&mut self, connection: &mut Connection, newest: u64) -> bool {
        let Crossing::Possible(key) = connection.crossing else {
            return false;
        };
        self.admit();
        self.adopt(connection, key, connection.peer_serial.unwrap_or(newest))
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
        for token in readable.then(|| self.events.ready()).into_iter().flatten() {
            match u32::try_from(token) {
                Ok(link) => reported += self.attend(traffic, Link(link), sink),
                Err(_) if token == accept::TOKEN => dialled = true,
                Err(_) => process_ended(&mut traffic.links, token),
            }
        }
        if now >= self.next_retry {
            self.next_retry = now + RETRY / 2;
            for link in std::mem::take(&mut self.retrying) {
                reported += self.retry(traffic, link, sink);
            }
        }
        if dialled {
            let reserve = &mut traffic.outbound.reserve;
            reserve.restore();
            self.admit();
            if let Some((since, cause)) = &self.queue.starved
                && since.elapsed() >= STALL_TIMEOUT
            {
                reserve.release();
                self.queue.listener.refuse_all(cause);
                reserve.restore();
            }
        }
        reported + traffic.report_ends(sink) + self.report_arrivals(traffic, sink)
    }

    /// When [`Setup::service`] has work even if no event says so.
    pub fn wake_at(&self) -> Option<Instant> {
        let retry = (!self.retrying.is_empty()).then(|| Instant::now() + RETRY);
        retry.into_iter().chain(self.queue.wake_at()).min()
    }

    /// Turns the connections that have said hello into links.
    fn report_arrivals(&mut self, traffic: &mut Traffic, sink: &mut dyn Sink) -> usize {
        let mut reported = 0;
        // An arrival takes a second round if it first has to end an old link.
        for _ in 0..2 * self.queue.arrivals.len() {
            let Some(&(_, hello)) = self.queue.arrivals.front() else {
                break;
            };
            let (key, known) = (hello.key(), traffic.links.find(hello.key()));
            let link = known.unwrap_or_else(|| traffic.links.add(key));
            if known.is_none() {
                let adopt = |it: &mut _| self.adopt(it, key, u64::MAX);
                traffic.links.update(link, adopt);
                sink.up(link, key.0, key.1);
                reported += 1;
            } else {
                // What the peer said on our own dial shows whether this one crossed it.
                reported += self.attend(traffic, link, sink);
                traffic.links.update(link, |connection| {
                    self.adopt_crossing(connection, u64::MAX);
                    if self.queue.arrivals.front().is_some_and(|it| it.1 == hello) {
                        connection.end(match &connection.state {
                            State::Stalled(_, cause) => cause.clone(),
                            _ => error!(PeerFailed, "the peer has connected anew"),
                        });
                    }
                });
            }
            reported += self.attend(traffic, link, sink) + traffic.report_ends(sink);
        }
        reported
    }

    /// Tries again what had to wait.
    fn retry(&mut self, traffic: &mut Traffic, link: Link, sink: &mut dyn Sink) -> usize {
        let Some(&State::Dialling(at, hello)) = traffic.links.state(link) else {
            return self.attend(traffic, link, sink);
        };
        traffic.links.update(link, |connection| {
            // The peer may have dialled us and sent frames before it left.
            if let Err(cause) = self.try_dial(connection, at, hello)
                && !self.adopt_crossing(connection, u64::MAX)
            {
                connection.end(cause);
            }
        });
        0
    }

    /// Looks for the pools that frames refer to. Each was sent before its frame.
    pub fn fetch_pools(&mut self, traffic: &mut Traffic, sink: &mut dyn Sink) -> usize {
        let mut reported = 0;
        while let Some(link) = traffic.links.lacking_pool.pop() {
            reported += self.attend(traffic, link, sink);
            traffic.links.update(link, |it| {
                let lacks = matches!(it.state, State::Open) && it.peer_pool.is_none();
                if lacks && !it.sockets().any(|socket| socket.is_readable()) {
                    it.end(ring::damaged("a frame lies in a pool that was not sent"));
                }
            });
        }
        reported
    }

    /// Acts on all that has come over a link's sockets.
    fn attend(&mut self, traffic: &mut Traffic, link: Link, sink: &mut dyn Sink) -> usize {
        let stalled_since = match traffic.links.state(link) {
            Some(State::Open) => Instant::now(),
            Some(&State::Stalled(since, _)) => since,
            Some(State::Lingering) => {
                traffic.linger(link);
                return 0;
            }
            _ => return 0,
        };
        let mut reader = Reader {
            inbound: &mut traffic.inbound,
            reserve: &mut traffic.outbound.reserve,
            sink,
            reported: 0,
        };
        let read = |it: &mut _| self.read_sockets(it, &mut reader);
        let outcome = traffic.links.update(link, read).unwrap_or(Ok(()));
        reader.reserve.restore();
        let reported = reader.reported;
        // A peer without our bell announces its frames and its room by socket.
        traffic.inbound.ring(link);
        traffic.outbound.blocked.look_at(&mut traffic.links, link);
        traffic.links.update(link, |connection| {
            match outcome.and_then(|()| connection.watch()) {
                _ if !connection.is_open() => {}
                Ok(()) => connection.state = State::Open,
                Err(cause)
                    if cause.kind() == ErrorKind::Exhausted
                        && stalled_since.elapsed() < STALL_TIMEOUT =>
                {
                    connection.sockets().for_each(|socket| socket.unwatch());
                    connection.state = State::Stalled(stalled_since, cause);
                    self.retrying.insert(link);
                }
                Err(cause) => connection.end(cause),
            }
        });
        reported
    }

    fn read_sockets(&mut self, connection: &mut Connection, to: &mut Reader<'_>) -> Result<()> {
        let mut main = self.read(connection, Which::Main, to)?;
        if main == Read::Ended && matches!(connection.crossing, Crossing::Possible(_)) {
            // The peer's frames may be behind a dial of its own.
            if self.adopt_crossing(connection, u64::MAX) {
                main = Read::Again;
            } else if let (Some((_, cause)), None) =
                (&self.queue.starved, to.inbound.ring(connection.link()))
            {
                return Err(cause.clone());
            }
        }
        let spare = self.read(connection, Which::Spare, to)?;
        if main == Read::Again || spare == Read::Ended {
            main = self.read(connection, Which::Main, to)?;
        }
        if spare == Read::Ended {
            connection.spare = None;
            // A peer that moves to our socket says so there first.
            if connection.crossing != Crossing::Lost && !connection.welcomed {
                main = Read::Ended;
            }
        }
        let gone = || error!(PeerFailed, "the peer has died or closed the connection");
        let lives = main != Read::Ended || spare == Read::Again;
        lives.then_some(()).ok_or_else(gone)
    }

    fn read(
        &mut self,
        connection: &mut Connection,
        which: Which,
        to: &mut Reader<'_>,
    ) -> Result<Read> {
        let link = connection.link();
        for _ in 0..MAX_PACKETS {
            let Some(socket) = which.of(connection) else {
                return Ok(Read::Drained);
            };
            let (message, file) = match socket.peek()? {
                Next::Nothing => return Ok(Read::Drained),
                Next::End => return Ok(Read::Ended),
                Next::Message(
                    Message::Ring | Message::Pool | Message::File(_),
                    Attachment::Withheld,
                ) if to.reserve.release() => continue,
                Next::Message(message, file) => (message, file),
            };
            match message {
                Message::Refusal(kind, why) => {
                    connection.end(refused(kind, &why));
                    return Ok(Read::Ended);
                }
                _ if which == Which::Spare && connection.crossing == Crossing::Lost => drop(file),
                Message::Welcome(peer) if which == Which::Main => {
                    if let Some(stop) = self.take_welcome(connection, peer, file) {
                        return Ok(stop);
                    }
                }
                Message::Ring if to.inbound.ring(link).is_none() => {
                    let area = RingArea::map(&file.open()?)?;
                    to.inbound.attach(link, Receiver::new(area)?);
                }
                Message::Pool if connection.peer_pool.is_none() => {
                    connection.peer_pool = Some(PoolArea::map(&file.open()?)?);
                }
                Message::File(name) => {
                    to.sink.file(link, name, file.open()?);
                    to.reported += 1;
                }
                Message::Wake => {}
                _ => return Err(error!(Malformed, "the peer sent a message out of turn")),
            }
            which.of(connection).map(Socket::consume);
            to.reserve.restore();
        }
        Ok(Read::Again)
    }

    /// Notes the answer to our dial, or says why the socket must not be read further.
    fn take_welcome(
        &mut self,
        connection: &mut Connection,
        peer: End,
        bell: Attachment,
    ) -> Option<Read> {
        // If the peer dialled too, it did so before it answered.
        if self.adopt_crossing(connection, peer.serial) {
            return Some(Read::Again);
        }
        if *connection.peer_serial.get_or_insert(peer.serial) != peer.serial {
            // The end whose dial we adopted is gone, and a later one took ours.
            return Some(Read::Ended);
        }
        if connection.crossing != Crossing::Lost && self.queue.starved.is_none() {
            connection.crossing = Crossing::Settled;
        }
        connection.welcomed = true;
        connection.attach_bell(peer, bell);
        None
    }
}

/// Gives the sockets of a process that has ended their end, even if its child holds them.
fn process_ended(links: &mut Links, token: u64) {
    for socket in links.iter_mut().flat_map(Connection::sockets) {
        if let Some(process) = socket.process.take_if(|process| process.1 == token) {
            // Its events would repeat for ever.
            socket.events().remove(process.0.as_fd());
            socket.shut(Shutdown::Read);
        }
    }
}
