//! What a worker knows about each of its links, and the table of them.

use super::address::Address;
use super::bell::{BellArea, Button};
use super::distance::Distance;
use super::message::{End, Hello, Message};
use super::pool::{Loans, PoolArea};
use super::ring::Sender;
use super::socket::{Attachment, Next, Socket};
use crate::links::{Key, LinkSet, LinkTable};
use crate::{Link, Neighbour, Sent};
use derive_more::{Deref, DerefMut};
use std::time::Instant;
use ucs::event::Interest;
use ucs::{Error, Result};

#[derive(Default)]
pub enum State {
    /// The peer's backlog was full: where it listens, and what to say to it.
    Dialling(Address, Hello),
    #[default]
    Open,
    /// A message cannot be taken for lack of descriptors or memory: since when, and why.
    Stalled(Instant, Error),
    /// About to be reported down.
    Ending(Error),
    /// Gone for the layer above, but the peer may still be reading chunks of our pool.
    Lingering,
}

/// How far two dials that crossed have come. The one by the worker with the lower id survives.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Crossing {
    /// We dialled this peer and channel, and have seen no dial from there.
    Possible(Key),
    /// There was none, or our dial survives and `spare` holds what the peer sent before it knew.
    #[default]
    Settled,
    /// The peer's dial survives. `spare` is ours, kept until the peer has read it.
    Lost,
}

/// What a link lacked when it last answered "no room".
#[derive(Default)]
pub struct Wants {
    /// Room in the ring, of whose frames this many were consumed.
    pub ring: Option<u32>,
    pub socket: bool,
}

#[derive(Default)]
pub struct Connection {
    pub tx: Option<Sender>,
    pub state: State,
    pub end: End,
    /// The serial of the peer's end.
    pub peer_serial: Option<u64>,
    /// The socket that we write to.
    pub main: Option<Socket>,
    pub spare: Option<Socket>,
    pub crossing: Crossing,
    /// Whether the peer has answered our dial.
    pub welcomed: bool,
    pub button: Option<Button>,
    pub neighbour: Option<Neighbour>,
    /// The peer's process, or zero if that has no id here.
    pub pid: i32,
    pub peer_pool: Option<PoolArea>,
    pub loans: Loans,
    pub distance: Distance,
    pub has_our_pool: bool,
    pub wants: Wants,
}

impl Connection {
    pub fn link(&self) -> Link {
        Link(self.end.link)
    }

    pub fn is_lingering(&self) -> bool {
        matches!(self.state, State::Lingering)
    }

    /// Whether it takes frames and reads its sockets.
    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open | State::Stalled(..))
    }

    /// Marks it for [`Links::update`] to have reported down. The first cause counts.
    #[cold]
    pub fn end(&mut self, cause: Error) {
        if !matches!(self.state, State::Ending(_) | State::Lingering) {
            self.state = State::Ending(cause);
            self.tx.iter_mut().for_each(Sender::forget_room);
        }
    }

    pub fn sockets(&mut self) -> impl Iterator<Item = &mut Socket> {
        self.main.iter_mut().chain(&mut self.spare)
    }

    /// Makes input on its sockets an event, and room too if that is wanted. The token is the link's number.
    pub fn watch(&mut self) -> Result<()> {
        let token = self.end.link.into();
        let main = match self.wants.socket {
            true => Interest::Both,
            false => Interest::Read,
        };
        (self.main.iter_mut()).try_for_each(|socket| socket.watch(main, token))?;
        (self.spare.iter_mut()).try_for_each(|socket| socket.watch(Interest::Read, token))
    }

    /// Maps the peer's bell and board, which share a file. Without it, every announcement goes by socket.
    pub fn attach_bell(&mut self, peer: End, bell: Attachment) {
        if self.button.is_none()
            && let Ok(file) = bell.open()
            && let Ok(area) = BellArea::map(&file)
        {
            self.button = Some(Button::new(area, peer.link));
            self.neighbour = Neighbour::new(&file, self.pid).ok();
        }
    }

    /// As [`Lane::nudge`](crate::Lane::nudge).
    pub fn nudge(&self) -> bool {
        let invited = self
            .neighbour
            .as_ref()
            .is_some_and(Neighbour::take_invitation);
        // Whatever is wrong with the socket shows when it is read.
        invited && (self.main.iter()).any(|socket| socket.send(&Message::Wake, None).is_ok())
    }

    /// Tells the peer that a ring which it may not be looking at has a frame, or has room.
    fn announce(&mut self) -> Result<()> {
        // The peer answered our dial before it took our ring, but we may not have looked yet.
        if self.button.is_none()
            && !self.welcomed
            && let Some(Ok(Next::Message(Message::Welcome(peer), bell))) =
                self.main.as_ref().map(Socket::peek)
        {
            self.attach_bell(peer, bell);
        }
        match &self.main {
            // If the socket is full, the peer's descriptor is readable already.
            Some(socket) if self.button.as_mut().is_none_or(Button::press) => {
                socket.send(&Message::Wake, None).map(drop)
            }
            _ => Ok(()),
        }
    }
}

/// The table of connections, and which of them need more than a look at their ring.
#[derive(Default, Deref, DerefMut)]
pub struct Links {
    #[deref]
    #[deref_mut]
    table: LinkTable<Connection>,
    made: u64,
    /// Those that are about to be reported down.
    pub ending: LinkSet,
    /// Those whose next frame lies in a pool that is still in their socket.
    pub lacking_pool: LinkSet,
    /// Set by whoever leaves the next poll such work, or room to look for or to report.
    pub chores: bool,
}

impl Links {
    /// Adds a connection that has no socket yet.
    pub fn add(&mut self, key: Key) -> Link {
        let link = self.vacant();
        self.made += 1;
        let connection = self.table.insert(link, Some(key), Default::default());
        (connection.end.serial, connection.end.link) = (self.made, link.0);
        link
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
        if matches!(connection.state, State::Ending(_)) {
            self.ending.insert(link);
            self.chores = true;
        }
        Some(outcome)
    }

    #[cold]
    pub fn end(&mut self, link: Link, cause: Error) {
        self.update(link, |connection| connection.end(cause));
    }

    /// Tells the peer of a frame that has been sent, or of room.
    #[cold]
    pub fn announce(&mut self, link: Link) -> Sent {
        self.update(link, |it| it.announce().map_err(|cause| it.end(cause)));
        Sent::Done
    }
}
