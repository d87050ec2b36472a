//! The table of a lane's links, and sets of them, so that no work grows with idle links.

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
    /// Whether the last send found no room.
    pub refused: bool,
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
            refused: false,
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

/// Links that may need some kind of attention. Whoever goes through it drops those that do not.
#[derive(Default)]
pub struct LinkSet {
    members: Vec<Link>,
    is_member: Vec<bool>,
}

impl LinkSet {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    #[inline]
    pub fn insert(&mut self, link: Link) {
        if self.is_member.get(link.0 as usize) != Some(&true) {
            self.add(link);
        }
    }

    fn add(&mut self, link: Link) {
        let index = link.0 as usize;
        (self.is_member).resize(self.is_member.len().max(index + 1), false);
        self.is_member[index] = true;
        self.members.push(link);
    }

    #[inline]
    pub fn retain(&mut self, mut keep: impl FnMut(Link) -> bool) {
        self.members.retain(|&link| {
            let kept = keep(link);
            self.is_member[link.0 as usize] = kept;
            kept
        });
    }
}
