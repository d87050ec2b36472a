//! What a worker knows about each of its links, and the table of them.

use super::bell::{BellArea, Button};
use super::distance::Distance;
use super::home::Home;
use super::message::{End, Hello, Message};
use super::pool::{Loans, PoolArea};
use super::ring::Sender;
use super::socket::{Next, Passed, Socket};
use super::wire::Wire;
use crate::links::{Key, LinkSet, LinkTable};
use crate::{Link, Neighbour, Sent};
use derive_more::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Instant;
use ucs::memory::SharedFile;
use ucs::{Error, Result};

#[derive(Default)]
pub enum State {
    #[default]
    Open,
    /// A message cannot be taken for lack of descriptors or memory, since then.
    Stalled(Instant),
    /// About to be reported down.
    Ending(Error),
}

/// What a link lacked when it last answered "no room".
#[derive(Default)]
pub struct Wants {
    /// Room in the ring, of whose frames this many were consumed.
    pub ring: Option<u32>,
    pub socket: bool,
}

/// Which bells have to be passed by socket.
#[derive(Default)]
pub struct Bells {
    pub to_ask_for: bool,
    pub to_pass: bool,
}

pub struct Connection {
    pub tx: Option<Sender>,
    pub state: State,
    pub wire: Wire,
    /// How many frames have gone and come by socket.
    pub told: u32,
    pub heard: u32,
    pub button: Option<Button>,
    pub neighbour: Option<Neighbour>,
    pub bells: Bells,
    /// With its generation.
    pub peer_pool: Option<(u32, PoolArea)>,
    /// Whether the next frame lies in a pool that has not been read from a socket.
    pub lacks_pool: bool,
    pub loans: Loans,
    pub distance: Distance,
    /// The generation of the pool that the peer has, and that the loans are from; or zero.
    pub our_pool: u32,
    pub wants: Wants,
}

impl Connection {
    pub fn link(&self) -> Link {
        Link(self.wire.end.link)
    }

    /// Whether it takes frames and reads its sockets.
    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open | State::Stalled(..))
    }

    /// Marks it for [`Links::update`] to have reported down. The first cause counts.
    #[cold]
    pub fn end(&mut self, cause: Error) {
        if !matches!(self.state, State::Ending(_)) {
            self.state = State::Ending(cause);
            self.tx.iter_mut().for_each(Sender::forget_room);
        }
    }

    pub fn watch(&mut self) -> Result<()> {
        self.wire.watch(self.wants.socket)
    }

    /// Maps the bell and the board of the peer's end, which share a file. Without it, every
    /// announcement goes by socket.
    pub fn attach_bell(&mut self, file: Result<SharedFile>) {
        if let Ok(file) = file
            && let Ok(area) = BellArea::map(&file)
        {
            self.button = Some(Button::new(area, self.wire.peer_link));
            self.neighbour = Neighbour::new(&file, self.wire.pid).ok();
        }
    }

    /// Takes note of a hello that matches it.
    pub fn meet(&mut self, hello: &Hello) {
        if self.wire.meet(hello) && self.button.is_none() {
            self.attach_bell(SharedFile::open(hello.bell.into()));
            self.bells.to_ask_for = self.button.is_none();
        }
    }

    /// Makes a socket that the peer has dialled part of the link.
    pub fn adopt(&mut self, socket: Socket, hello: &Hello) {
        self.wire.identify(&socket);
        self.meet(hello);
        self.wire.adopt(socket, hello);
    }

    /// Whether the peer has taken the link, even if its answer has not been read.
    pub fn is_answered(&mut self) -> bool {
        if self.wire.peer_serial.is_none()
            && self.button.is_none()
            && let Some(Ok(Next::Message(Message::Hello(hello), _))) =
                self.wire.main().map(Socket::peek)
        {
            self.wire.peer_link = hello.end.link;
            self.attach_bell(SharedFile::open(hello.bell.into()));
            return true;
        }
        self.wire.peer_serial.is_some() || self.button.is_some()
    }

    /// Says what the peer is still owed, and keeps only the sockets that it should.
    pub fn settle(&mut self) -> Result<()> {
        let (wire, bells) = (&mut self.wire, &mut self.bells);
        wire.make_good()?;
        if bells.to_ask_for {
            bells.to_ask_for = wire.say(&Message::WantBell, None)? != Passed::Yes;
        }
        if bells.to_pass {
            let home = wire.home.clone();
            let passed = wire.say(&Message::Bell, Some(&home.bell))?;
            bells.to_pass = !matches!(passed, Passed::Yes | Passed::Crowded);
        }
        wire.shed();
        self.watch()
    }

    /// As [`Lane::nudge`](crate::Lane::nudge).
    pub fn nudge(&mut self) -> bool {
        let invited = (self.neighbour.as_ref()).is_some_and(Neighbour::take_invitation);
        // Whatever is wrong with the socket shows when it is read.
        invited && self.wire.insist(&Message::Wake).is_ok()
    }

    /// Tells the peer that a ring which it may not be looking at has a frame, or has room.
    fn announce(&mut self) -> Result<()> {
        self.is_answered();
        match self.button.as_mut().is_none_or(Button::press) {
            true => self.wire.insist(&Message::Wake),
            false => Ok(()),
        }
    }
}

/// The table of connections, and which of them need more than a look at their ring.
#[derive(Deref, DerefMut)]
pub struct Links {
    #[deref]
    #[deref_mut]
    table: LinkTable<Connection>,
    home: Arc<Home>,
    /// The serial of the latest end.
    made: u64,
    /// Those that are about to be reported down.
    pub ending: LinkSet,
    /// Those whose next frame lies in a pool that is still in a socket.
    pub lacking_pool: LinkSet,
    /// Those that need a look for which no event will come. Some may have moved on since.
    pub retrying: LinkSet,
    /// Whether any may have no socket.
    pub any_bare: bool,
    /// Set by whoever leaves the next poll such work, or room to look for or to report.
    pub chores: bool,
}

impl Links {
    pub fn new(home: Arc<Home>) -> Result<Self> {
        Ok(Self {
            table: LinkTable::default(),
            home,
            made: ucs::random::id()? >> 1,
            ending: LinkSet::default(),
            lacking_pool: LinkSet::default(),
            retrying: LinkSet::default(),
            any_bare: false,
            chores: false,
        })
    }

    /// Adds a connection that has no socket yet.
    pub fn add(&mut self, key: Key) -> Link {
        // A peer must not guess the serial of another's link.
        self.made += 1 + (ucs::random::id().unwrap_or(0) >> 34);
        let (link, serial) = (self.vacant().0, self.made);
        let connection = Connection {
            tx: None,
            state: State::Open,
            wire: Wire::new(self.home.clone(), key, End { serial, link }),
            told: 0,
            heard: 0,
            button: None,
            neighbour: None,
            bells: Bells::default(),
            peer_pool: None,
            lacks_pool: false,
            loans: Loans::new(),
            distance: Distance::default(),
            our_pool: 0,
            wants: Wants::default(),
        };
        self.table.insert(Link(link), Some(key), connection).link()
    }

    pub fn state(&self, link: Link) -> Option<&State> {
        Some(&self.get(link)?.state)
    }

    /// Acts on a connection. If that ends it, the next poll or service reports it down.
    pub fn update<T>(
        &mut self,
        link: Link,
        action: impl FnOnce(&mut Connection) -> T,
    ) -> Option<T> {
        let connection = self.table.get_mut(link)?;
        let outcome = action(connection);
        self.any_bare |= connection.wire.sockets.is_empty();
        if matches!(connection.state, State::Ending(_)) {
            self.ending.insert(link);
            self.chores = true;
        } else if connection.wire.owes || connection.wire.doubt.is_some() {
            self.retrying.insert(link);
        }
        Some(outcome)
    }

    #[cold]
    pub fn end(&mut self, link: Link, cause: Error) {
        self.update(link, |connection| connection.end(cause));
    }

    /// The outcome of a frame that has been written, once it is announced if it `must` be.
    #[inline(always)]
    pub fn announce_if(&mut self, must: bool, link: Link) -> Sent {
        if must {
            self.announce(link)
        } else {
            Sent::Done
        }
    }

    /// Tells the peer of a frame that has been sent, or of room.
    #[cold]
    pub fn announce(&mut self, link: Link) -> Sent {
        self.update(link, |it| it.announce().map_err(|cause| it.end(cause)));
        Sent::Done
    }
}
