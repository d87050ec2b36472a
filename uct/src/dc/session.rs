//! This end of one DC link.

use super::greeting::{Party, Word};
use super::initiator::Destination;
use crate::Link;
use crate::links::Key;
use crate::verbs::{QueuePair, Route, Work};
use ucs::{Result, random};

pub(super) type Engine = crate::verbs::Engine<Session>;

/// The low bits of a signature are its link's index. The rest is random.
const INDEX_BITS: u32 = 24;

pub(super) struct Session {
    pub peer: Party,
    pub channel: u32,
    pub destination: Destination,
    /// The masked widths whose old value comes back reversed.
    pub reversed: usize,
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
    /// Whether the peer's device has ever accepted a request.
    pub reached: bool,
    /// For how many keepalive intervals no message has come.
    pub silence: u32,
    /// Whether it is in line for an initiator.
    pub waiting: bool,
    /// The pool's turn in which it last wanted the initiator that it holds.
    pub wanted_at: u64,
}

impl Session {
    pub fn new(
        link: Link,
        peer: Party,
        channel: u32,
        destination: Destination,
        reversed: usize,
    ) -> Result<Self> {
        Ok(Self {
            peer,
            channel,
            destination,
            reversed,
            ours: random::id()? << INDEX_BITS | 1 << 63 | u64::from(link.0),
            theirs: 0,
            started: false,
            said_hello: false,
            due: None,
            told: false,
            probe_due: false,
            reached: false,
            silence: 0,
            waiting: false,
            wanted_at: 0,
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

    fn reverses_result(&self, width: usize) -> bool {
        self.reversed & width != 0
    }

    #[inline]
    unsafe fn post(
        &self,
        pair: &QueuePair,
        work: &Work<'_>,
        id: u64,
        _signalled: bool,
    ) -> std::io::Result<()> {
        // SAFETY: the caller vouches for the pair and the pieces, and a lane has one recipe.
        unsafe { self.destination.post(pair, work, id) }
    }
}
