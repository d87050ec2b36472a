//! What a worker knows about each of its links, and the table of them.

use super::bell::{BellArea, Button};
use super::distance::Distance;
use super::message::{End, Hello, Message};
use super::pool::{Loans, PoolArea};
use super::ring::{Receiver, Sender};
use super::socket::{Attachment, Next, Socket};
use crate::WorkerId;
use std::collections::HashMap;
use std::time::Instant;
use ucs::event::Interest;
use ucs::{Error, Result};

/// A peer and a channel.
pub type Key = (WorkerId, u32);

pub enum State {
    /// The peer's backlog was full: the name of its listener, and what to say to it.
    Dialling(u64, Hello),
    Open,
    /// A message cannot be taken for lack of descriptors or memory: since when, and why.
    Stalled(Instant, Error),
    /// About to be reported down.
    Ending(Error),
    /// Gone for the layer above, but the peer may still be reading chunks of our pool.
    Lingering,
}

/// How far two dials that crossed have come. The one by the worker with the lower id survives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Crossing {
    /// We dialled, and have seen no dial from the peer's end.
    Possible,
    /// There was none, or our dial survives and `spare` holds what the peer sent before it knew.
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

/// How the incoming ring is looked after.
#[derive(Default)]
pub struct Attention {
    /// Whether it is in the polled set.
    pub listed: bool,
    /// If the sender announces its frames, from when on it is sure to.
    pub announced: Option<Instant>,
    /// How many frames had been consumed at the last review.
    pub consumed: u32,
}

pub struct Connection {
    pub tx: Option<Sender>,
    pub rx: Option<Receiver>,
    pub state: State,
    pub key: Key,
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
    pub peer_pool: Option<PoolArea>,
    pub loans: Loans,
    pub distance: Distance,
    pub has_our_pool: bool,
    pub wants: Wants,
    pub attention: Attention,
}

impl Connection {
    pub fn new(key: Key, end: End) -> Self {
        Self {
            tx: None,
            rx: None,
            state: State::Open,
            key,
            end,
            peer_serial: None,
            main: None,
            spare: None,
            crossing: Crossing::Settled,
            welcomed: false,
            button: None,
            peer_pool: None,
            loans: Loans::new(),
            distance: Distance::default(),
            has_our_pool: false,
            wants: Wants::default(),
            attention: Attention::default(),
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

    /// Maps the peer's bell. Without one, every announcement goes by socket.
    pub fn attach_bell(&mut self, peer: End, bell: Attachment) {
        if self.button.is_none()
            && let Ok(area) = bell.open().and_then(|file| BellArea::map(&file))
        {
            self.button = Some(Button::new(area, peer.link));
        }
    }

    /// Tells the peer that a ring which it may not be looking at has a frame, or has room.
    pub fn announce(&mut self) -> Result<()> {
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

/// Connections by number and by peer.
#[derive(Default)]
pub struct Links {
    slots: Vec<Option<Connection>>,
    free: Vec<u32>,
    by_key: HashMap<Key, u32>,
    made: u64,
}

impl Links {
    #[inline(always)]
    pub fn get(&mut self, link: u32) -> Option<&mut Connection> {
        self.slots.get_mut(link as usize)?.as_mut()
    }

    /// Whether a frame waits in the link's ring.
    #[inline(always)]
    pub fn has_frame(&mut self, link: u32) -> bool {
        matches!(self.get(link), Some(Connection { rx: Some(ring), .. }) if ring.is_ready())
    }

    pub fn find(&self, key: Key) -> Option<u32> {
        self.by_key.get(&key).copied()
    }

    /// One more than the highest number in use, at least.
    pub fn bound(&self) -> u32 {
        self.slots.len() as u32
    }

    pub fn iter(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.slots.iter_mut().flatten()
    }

    /// Adds a connection that has no socket yet, and returns its number.
    pub fn insert(&mut self, key: Key) -> u32 {
        let link = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.bound() - 1
        });
        self.made += 1;
        self.by_key.insert(key, link);
        self.slots[link as usize] = Some(Connection::new(
            key,
            End {
                serial: self.made,
                link,
            },
        ));
        link
    }

    /// Lets a new connection have this key.
    pub fn release_key(&mut self, key: Key) {
        self.by_key.remove(&key);
    }

    /// Frees the number of a connection whose key has been released.
    pub fn remove(&mut self, link: u32) -> Option<Connection> {
        let connection = self.slots.get_mut(link as usize)?.take()?;
        self.free.push(link);
        Some(connection)
    }
}
