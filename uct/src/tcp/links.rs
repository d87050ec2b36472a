//! What the lane keeps for each link, from its first mention until it is open.

use super::connection::Connection;
use super::handshake::Hello;
use crate::inet::dial::Dial;
use crate::links::{Key, LinkTable};
use crate::{Link, Secret, WorkerId};
use std::net::SocketAddr;
use std::time::Instant;
use ucs::Error;

/// The way to a peer.
#[derive(Clone)]
pub struct Destination {
    pub secret: Secret,
    pub targets: Vec<SocketAddr>,
    /// That of the peer's memory of hellos, so far as is known.
    pub epoch: u64,
}

pub struct Dialling {
    pub destination: Destination,
    pub hello: Hello,
    pub dial: Dial,
    pub began: Instant,
    /// When a dial of the peer's was last turned away for this one.
    pub crossed: Option<Instant>,
}

pub enum State {
    /// Nothing has been sent yet.
    Recorded(Destination),
    Dialling(Box<Dialling>),
    /// Our dial failed. That is reported at the given time, unless the peer's gets through first.
    Failing(Error, Instant),
    Open(Connection),
}

pub struct Entry {
    pub peer: WorkerId,
    pub channel: u32,
    pub state: State,
    /// The peer's dials up to this serial are settled: accepted, abandoned or turned away.
    pub settled: u64,
}

pub type Links = LinkTable<Entry>;

impl Links {
    /// Adds a link to a channel of a peer, under a vacant number.
    pub fn add(&mut self, link: Link, (peer, channel): Key, state: State) -> &mut Entry {
        let entry = Entry {
            peer,
            channel,
            state,
            settled: 0,
        };
        self.insert(link, Some((peer, channel)), entry)
    }

    /// The link's connection, if it is open.
    #[inline]
    pub fn open(&mut self, link: Link) -> Option<&mut Connection> {
        match &mut self.get_mut(link)?.state {
            State::Open(connection) => Some(connection),
            _ => None,
        }
    }
}
