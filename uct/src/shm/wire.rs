//! The sockets of one link: how a message gets to the other end, and which sockets are kept.
//!
//! A socket only carries messages, and a link may have none or several. Either end may *leave* one:
//! it says so, refuses further input, reads what is there and closes it. Whoever then has something
//! to say dials again. That settles two dials that cross, and lets a process that is short of
//! descriptors hold one for each peer process, however many links it has.
//!
//! So a link ends by a goodbye, by the death of the peer's process, or by a socket that ends without
//! having been left. Where one side could not watch or dial the other, a link is *pinned* to a socket.

use super::STALL_TIMEOUT;
use super::address::Address;
use super::home::Home;
use super::message::{AGAIN, End, Hello, Message, PARTING, PINNED};
use super::process::{Process, check_user};
use super::socket::{Next, Passed, Socket, refused};
use crate::Secret;
use crate::links::Key;
use smallvec::SmallVec;
use std::sync::Arc;
use std::time::Instant;
use ucs::event::{EventSet, Interest};
use ucs::memory::SharedFile;
use ucs::{Error, ErrorKind, Result, error};

pub struct Wire {
    pub home: Arc<Home>,
    pub key: Key,
    pub end: End,
    /// Where the peer listens, and its secret if we dialled first.
    pub address: Address,
    pub secret: Secret,
    /// The serial of the peer's end, once that has spoken.
    pub peer_serial: Option<u64>,
    pub peer_link: u32,
    /// All are read. Messages go to the first that is not being left.
    pub sockets: SmallVec<[Socket; 1]>,
    pub process: Option<Arc<Process>>,
    /// The peer's process, or zero if that has no id here.
    pub pid: i32,
    pub pinned: bool,
    /// Whether the peer has our hello, or will find it.
    introduced: bool,
    /// How many sockets it has had, and whether one has been left, so that messages may wait in the accept queue.
    joined: u64,
    pub has_moved: bool,
    /// Whether the peer has yet to get some word from us, for which there was no way.
    pub owes: bool,
    /// Since when there has been no descriptor to dial with.
    starved: Option<Instant>,
    /// Why the link is to end, once all that the peer has sent is read.
    pub doubt: Option<Error>,
}

pub fn gone() -> Error {
    error!(PeerFailed, "the peer has died or closed the connection")
}

/// Dials, unless the backlog is full, and checks who is there.
fn call(address: Address, events: &Arc<EventSet>) -> Result<Option<Socket>> {
    let socket = address.dial()?.map(|fd| Socket::new(fd, events));
    // Anyone may take the name of a worker that has ended, and must not learn its secret.
    socket.iter().try_for_each(check_user).map(|()| socket)
}

/// Tells the end that said `hello` on `socket` why it has no link, even if it has left that socket.
pub fn turn_away(socket: Socket, hello: &Hello, cause: &Error) {
    let events = socket.events().clone();
    if hello.has(PARTING) || (!socket.leaving && socket.refuse(cause)) {
        return;
    }
    drop(socket);
    let parting = Message::Hello(Hello {
        from: hello.to,
        to: hello.from,
        channel: hello.channel,
        meant_for: hello.end.serial,
        flags: PARTING,
        ..Hello::default()
    });
    if let Ok(Some(socket)) = call(hello.address, &events)
        && socket.send(&parting, None).is_ok()
    {
        socket.refuse(cause);
    }
}

impl Wire {
    pub fn new(home: Arc<Home>, key: Key, end: End) -> Self {
        Self {
            home,
            key,
            end,
            address: Address::default(),
            secret: Secret([0; 16]),
            peer_serial: None,
            peer_link: end.link,
            sockets: SmallVec::new(),
            process: None,
            pid: 0,
            pinned: false,
            introduced: false,
            joined: 0,
            has_moved: false,
            owes: false,
            starved: None,
            doubt: None,
        }
    }

    /// Makes it a link on which what we send comes back to us.
    pub fn loop_back(&mut self) -> Result<()> {
        self.sockets.extend(Socket::pair(&self.home.events)?);
        (self.pinned, self.introduced) = (true, true);
        self.peer_serial = Some(self.end.serial);
        Ok(())
    }

    pub fn main(&self) -> Option<&Socket> {
        self.sockets.iter().find(|socket| !socket.leaving)
    }

    /// Makes input on its sockets an event, and `room` in the main one. The token is the link's number.
    pub fn watch(&mut self, mut room: bool) -> Result<()> {
        self.sockets.iter_mut().try_for_each(|socket| {
            let interest = match !socket.leaving && std::mem::take(&mut room) {
                true => Interest::Both,
                false => Interest::Read,
            };
            socket.watch(interest, self.end.link.into())
        })
    }

    /// Learns from a socket whose process the peer is, and watches that.
    pub fn identify(&mut self, socket: &Socket) {
        if self.introduced || self.process.is_some() {
            return;
        }
        self.pid = socket.pid();
        if self.pid as u32 != std::process::id() {
            match self.home.processes().watch(socket, self.pid) {
                Ok(process) => self.process = Some(process),
                Err(cause) if cause.kind() == ErrorKind::PeerFailed => self.doubt = Some(gone()),
                Err(cause) => {
                    ucs::log!(DEBUG, "only its socket will report a peer's death: {cause}");
                    self.pinned = true;
                }
            }
        }
    }

    fn hello(&self, flags: u32) -> Message {
        Message::Hello(Hello {
            meant_for: self.peer_serial.unwrap_or(0),
            flags: flags | if self.pinned { PINNED } else { 0 },
            ..self.home.hello(self.key, self.secret, self.end)
        })
    }

    /// Adds a socket that has said hello with these flags, and says whether the peer had room for it.
    pub fn dial(&mut self, flags: u32) -> Result<bool> {
        if let Some(mut socket) = call(self.address, &self.home.events)? {
            self.identify(&socket);
            let again = if self.introduced { AGAIN } else { 0 };
            if socket.send(&self.hello(flags | again), None)? == Passed::Yes {
                socket.watch(Interest::Read, self.end.link.into())?;
                self.sockets.push(socket);
                self.introduced = true;
                self.joined += 1;
                return Ok(true);
            }
            if let Next::Message(Message::Refusal(kind, why), _) = socket.peek()? {
                return Err(refused(kind, &why));
            }
        }
        Ok(false)
    }

    /// Whether `hello` comes from its other end, or from one that may be that.
    pub fn matches(&self, hello: &Hello) -> bool {
        let (from, meant_for) = (hello.end.serial, hello.meant_for);
        let is_from_peer = match self.peer_serial {
            Some(known) => from == known || (from == 0 && hello.has(PARTING)),
            None => meant_for != 0 || !hello.has(AGAIN),
        };
        hello.key() == self.key && [0, self.end.serial].contains(&meant_for) && is_from_peer
    }

    /// Takes note of a hello that [matches](Self::matches), and says whether it is the first.
    pub fn meet(&mut self, hello: &Hello) -> bool {
        self.pinned |= hello.has(PINNED);
        let first = self.peer_serial.is_none() && !hello.has(PARTING);
        if first {
            (self.peer_serial, self.address) = (Some(hello.end.serial), hello.address);
            self.peer_link = hello.end.link;
        }
        first
    }

    /// Adds a socket that the peer has dialled. If ours crossed it, that of the lower id stays.
    pub fn adopt(&mut self, mut socket: Socket, hello: &Hello) {
        socket.consume();
        if hello.meant_for == 0 && !hello.has(PARTING) {
            self.introduced |= matches!(socket.send(&self.hello(0), None), Ok(Passed::Yes));
        }
        if socket.hushed {
            socket.leave();
            self.has_moved = true;
        } else if self.home.owner.id > self.key.0 {
            self.has_moved |= !self.sockets.is_empty();
            self.sockets.iter_mut().for_each(Socket::leave);
        }
        self.sockets.push(socket);
        self.joined += 1;
    }

    /// Whether no end can still be reading what it has sent. Of several sockets, one may have reached a later end.
    pub fn is_unread(&self) -> bool {
        self.key.0 == self.home.owner.id || (self.doubt.is_some() && self.joined == 1)
    }

    /// Leaves the sockets that the process cannot spare, and drops the last if nothing is left in it.
    pub fn shed(&mut self) {
        if self.pinned || self.doubt.is_some() {
            return;
        }
        // Beside one that the peer has left, more would pile up until that is read.
        let pressed = self.home.is_drained() || self.sockets.iter().any(|it| it.deaf);
        for socket in (self.sockets.iter_mut()).filter(|it| pressed || it.is_scarce()) {
            socket.leave();
            self.has_moved = true;
        }
        let is_spent = |it: &Socket| it.leaving && matches!(it.peek(), Ok(Next::End));
        if self.sockets.last().is_some_and(is_spent) {
            self.sockets.pop();
        }
    }

    /// Sends a message on the main socket, or on a new one if there is none.
    pub fn say(&mut self, message: &Message, file: Option<&SharedFile>) -> Result<Passed> {
        match self.main() {
            Some(socket) => socket.send(message, file),
            None => self.call_with(message, file),
        }
    }

    fn call_with(&mut self, message: &Message, file: Option<&SharedFile>) -> Result<Passed> {
        let (home, flags) = (self.home.clone(), u32::from(message.is_last()) * PARTING);
        let passed = match home.with_reserve(|| Ok(self.doubt.is_none() && self.dial(flags)?)) {
            Ok(true) => {
                self.starved = None;
                let socket = self.sockets.last().ok_or_else(gone);
                let passed = socket.and_then(|it| it.send(message, file));
                self.shed();
                passed
            }
            Ok(false) => Ok(Passed::Later),
            Err(cause) if cause.kind() == ErrorKind::Unreachable => {
                self.doubt = Some(gone());
                Ok(Passed::Later)
            }
            Err(cause)
                if cause.kind() == ErrorKind::Exhausted
                    && self.starved.get_or_insert_with(Instant::now).elapsed() < STALL_TIMEOUT =>
            {
                Ok(Passed::Later)
            }
            Err(cause) => Err(cause),
        };
        home.restore_reserve();
        passed
    }

    /// Sends a message that needs no order and cannot wait for a later call. A full socket is as
    /// good as a wake-up.
    pub fn insist(&mut self, message: &Message) -> Result<()> {
        for socket in self.sockets.iter_mut().filter(|it| !it.leaving && !it.deaf) {
            match socket.send(message, None)? {
                Passed::Gone => socket.deaf = true,
                Passed::Full if message.is_last() => {}
                _ => return Ok(()),
            }
        }
        self.owes = self.call_with(message, None)? != Passed::Yes;
        Ok(())
    }

    /// Gives the peer the hello, the socket or the wake-up that it still lacks.
    pub fn make_good(&mut self) -> Result<()> {
        let unpinned = self.pinned && self.main().is_none();
        if !self.introduced {
            self.owes = self.call_with(&Message::Wake, None)? != Passed::Yes;
        } else if std::mem::take(&mut self.owes) || unpinned {
            self.insist(&Message::Wake)?;
        }
        Ok(())
    }

    /// Tells the peer that the link ends, if it knows of it and has not ended it itself.
    pub fn part(&mut self, last: &Message) {
        if self.introduced && self.doubt.is_none() {
            // Otherwise the peer learns of it when it next dials, as it does at times while it waits.
            let _ = self.insist(last);
        }
    }
}
