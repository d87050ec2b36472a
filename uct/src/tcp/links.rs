//! The table of a lane's links.

use super::connection::Connection;
use super::dial::Dial;
use super::handshake::Hello;
use crate::{Link, Secret, WorkerId};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Instant;
use ucs::Error;

/// The way to a peer.
#[derive(Clone)]
pub struct Route {
    pub secret: Secret,
    pub targets: Vec<SocketAddr>,
}

pub struct Dialling {
    pub route: Route,
    pub hello: Hello,
    pub dial: Dial,
    /// When a dial of the peer's was last turned away for this one.
    pub crossed: Option<Instant>,
}

pub enum State {
    /// Nothing has been sent yet.
    Recorded(Route),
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

#[derive(Default)]
pub struct Links {
    entries: Vec<Option<Entry>>,
    free: Vec<Link>,
    by_peer: HashMap<(WorkerId, u32), Link>,
}

impl Links {
    pub fn find(&self, peer: WorkerId, channel: u32) -> Option<Link> {
        self.by_peer.get(&(peer, channel)).copied()
    }

    /// The link that the next insertion returns.
    pub fn vacant(&self) -> Link {
        let fresh = Link(self.entries.len() as u32);
        self.free.last().copied().unwrap_or(fresh)
    }

    pub fn insert(&mut self, peer: WorkerId, channel: u32, state: State) -> Link {
        let link = self.vacant();
        if self.free.pop().is_none() {
            self.entries.push(None);
        }
        self.entries[link.0 as usize] = Some(Entry {
            peer,
            channel,
            state,
            settled: 0,
        });
        self.by_peer.insert((peer, channel), link);
        link
    }

    pub fn remove(&mut self, link: Link) -> Option<Entry> {
        let entry = self.entries.get_mut(link.0 as usize)?.take()?;
        self.by_peer.remove(&(entry.peer, entry.channel));
        self.free.push(link);
        Some(entry)
    }

    #[inline]
    pub fn get(&mut self, link: Link) -> Option<&mut Entry> {
        self.entries.get_mut(link.0 as usize)?.as_mut()
    }

    /// The link's connection, if it is open.
    #[inline]
    pub fn open(&mut self, link: Link) -> Option<&mut Connection> {
        match &mut self.get(link)?.state {
            State::Open(connection) => Some(connection),
            _ => None,
        }
    }

    pub fn into_connections(self) -> impl Iterator<Item = Connection> {
        (self.entries.into_iter()).filter_map(|entry| match entry?.state {
            State::Open(connection) => Some(connection),
            _ => None,
        })
    }
}
