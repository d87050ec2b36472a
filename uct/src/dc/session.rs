//! This end of one DC link.

use super::destination::Destination;
use super::greeting::{Party, Word};
use super::keepalive::Silence;
use super::pool::Lease;
use crate::links::Key;
use crate::verbs::{Aim, Route};
use crate::{Link, MAX_RAILS};
use ucs::{Result, random};

pub(super) type Engine = crate::verbs::Engine<Session>;

/// The low bits of a signature are its link's index. The rest is random.
const INDEX_BITS: u32 = 24;

pub(super) struct Session {
    pub peer: Party,
    pub channel: u32,
    /// One for each rail.
    pub destinations: Vec<Destination>,
    /// Names this end, among all that there ever were.
    pub ours: u64,
    /// Names the peer's end, or is zero until its hello has come.
    pub theirs: u64,
    /// Whether either end has said hello.
    pub started: bool,
    pub said_hello: bool,
    /// What is to be said next, besides hello.
    pub due: Option<Word>,
    /// Whether the peer knows that the link has ended, or has had its last chance to learn it.
    pub told: bool,
    pub probe_due: bool,
    /// Set by every initiator that has had a request acknowledged, when it is given back.
    pub acknowledged: bool,
    /// Whether the peer's device has ever accepted a request.
    pub reached: bool,
    pub silence: Silence,
    pub leases: [Lease; MAX_RAILS],
}

impl Session {
    pub fn new(
        link: Link,
        peer: Party,
        channel: u32,
        destinations: Vec<Destination>,
    ) -> Result<Self> {
        Ok(Self {
            peer,
            channel,
            destinations,
            ours: random::id()? << INDEX_BITS | 1 << 63 | u64::from(link.0),
            theirs: 0,
            started: false,
            said_hello: false,
            due: None,
            told: false,
            probe_due: false,
            acknowledged: false,
            reached: false,
            silence: Silence::default(),
            leases: Default::default(),
        })
    }

    pub fn key(&self) -> Key {
        (self.peer.id, self.channel)
    }

    /// The only link that one of our signatures can belong to.
    pub fn link_of(signature: u64) -> Link {
        Link(signature as u32 & ((1 << INDEX_BITS) - 1))
    }
}

impl Route for Session {
    const SHARED: bool = true;

    #[inline]
    fn signature(&self) -> u64 {
        self.ours
    }

    #[inline(always)]
    fn aim(&self, rail: usize) -> Option<&Aim> {
        Some(self.destinations[rail].aim())
    }
}
