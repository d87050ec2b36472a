//! The messages that came before their receives, in the order of their arrival.
//!
//! A receive looks at the first few. If there are more, they are indexed under its mask, and that
//! index is kept up until none is left. So reading many in any order costs the same for each.

use crate::net::OVERHEAD;
use crate::request::{PeerId, Precedence, RequestId, out_of_memory};
use crate::transfer::rendezvous::Envelope;
use foldhash::HashMap;
use std::collections::BTreeMap;
use std::num::NonZeroI64;
use ucs::Result;
use ucs::list::{Chains, Links, List};
use ucs::slab::{Handle, Slab};
use uct::WorkerId;

/// How many are looked at without an index.
const NEAR: usize = 8;
/// The most masks that have an index. The oldest makes way.
const INDEXES: usize = 8;

/// A sender, and its name for a message.
type Offer = (PeerId, u64);

pub(super) enum Message {
    /// `bytes` grows to `total`. `sync` is the sender's request, if it awaits the receive.
    Eager {
        peer: PeerId,
        bytes: Vec<u8>,
        total: usize,
        sync: Option<u64>,
    },
    Envelope(Envelope),
    /// The data of an envelope whose sender is closing, and the request that fetches it.
    Deposit(Box<(Envelope, Vec<u8>, RequestId)>),
}

impl Message {
    /// What it counts as in the budget.
    #[inline]
    pub fn footprint(&self) -> usize {
        match self {
            Self::Eager { bytes, .. } => OVERHEAD + bytes.capacity(),
            Self::Envelope(_) => OVERHEAD,
            Self::Deposit(deposit) => OVERHEAD + deposit.1.capacity(),
        }
    }

    /// The name under which its sender may revoke it.
    #[inline]
    fn offer(&self) -> Option<Offer> {
        match *self {
            Self::Eager { peer, sync, .. } => Some((peer, sync?)),
            Self::Envelope(envelope) => Some((envelope.peer, envelope.offer)),
            Self::Deposit(ref deposit) => Some((deposit.0.peer, deposit.0.offer)),
        }
    }
}

/// What a receive learns of a message, besides its length.
#[derive(Clone, Copy)]
pub(crate) struct Label {
    pub tag: u64,
    pub sender: WorkerId,
}

struct Entry {
    label: Label,
    claimed: bool,
    /// Only one that a receive has given back has this.
    precedence: Option<Precedence>,
    message: Message,
}

#[derive(Default)]
pub(super) struct Unexpected {
    entries: Slab<Entry>,
    /// These hold only the messages that no probe has claimed.
    arrivals: List,
    links: Links,
    indexes: Vec<(u64, Chains<u64>)>,
    offers: HashMap<Offer, Handle>,
    /// A new index would cost as much as the largest backlog that there has ever been.
    spare: Vec<Chains<u64>>,
    /// Those that have been given back, which stand before all the others.
    returned: BTreeMap<Precedence, Handle>,
    /// How many precedences have been handed out.
    clock: i64,
}

impl Unexpected {
    /// Makes room for one more in its large tables, whose growth would otherwise abort the process.
    #[inline(always)]
    pub fn reserve(&mut self, is_offer: bool) -> Result<()> {
        let has_room =
            self.entries.try_reserve() && (!is_offer || self.offers.try_reserve(1).is_ok());
        has_room.then_some(()).ok_or_else(out_of_memory)
    }

    /// The message is made in its place, since a copy would wait for the stores that had just made it.
    #[inline(always)]
    pub fn push(&mut self, label: Label, make: impl FnOnce() -> Message) -> (Handle, &mut Message) {
        let id = self.entries.insert_with(|| Entry {
            label,
            claimed: false,
            precedence: None,
            message: make(),
        });
        self.links.push(&mut self.arrivals, id);
        for (mask, index) in &mut self.indexes {
            index.push(label.tag & *mask, id);
        }
        let entry = self.entries.get_mut(id).expect("it has just been inserted");
        if let Some(offer) = entry.message.offer() {
            self.offers.insert(offer, id);
        }
        (id, &mut entry.message)
    }

    /// The precedence for a receive that is about to take the message `id`, or else to wait for one.
    #[inline]
    pub fn precedence(&mut self, id: Option<Handle>) -> Precedence {
        self.clock += 1;
        let inherited = id.and_then(|id| self.entries.get(id)?.precedence);
        inherited.unwrap_or(NonZeroI64::new(self.clock).map_or(Precedence::FIRST, Precedence))
    }

    #[inline]
    pub fn has_returned(&self) -> bool {
        !self.returned.is_empty()
    }

    /// Moves the newest message to its place among those that have been given back. The indexes
    /// cannot take it there, and are made anew on demand.
    pub fn promote(&mut self, id: Handle, mut precedence: Precedence) {
        if precedence == Precedence::FIRST {
            let first = self
                .returned
                .keys()
                .next()
                .map_or(0, |it| it.0.get().min(0));
            precedence = NonZeroI64::new(first.saturating_sub(1)).map_or(precedence, Precedence);
        }
        let before = self
            .returned
            .range(..precedence)
            .next_back()
            .map(|it| *it.1);
        self.links.unlink(&mut self.arrivals, id);
        self.links.insert(&mut self.arrivals, before, id);
        self.returned.insert(precedence, id);
        self.entries
            .get_mut(id)
            .map(|it| it.precedence.insert(precedence));
        self.drop_indexes();
    }

    fn drop_indexes(&mut self) {
        (self.spare).extend(self.indexes.drain(..).map(|(_, index)| index));
    }

    /// Whether no unclaimed message waits.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.arrivals.is_empty()
    }

    /// The oldest unclaimed message that fits.
    #[inline(always)]
    pub fn find(&mut self, tag: u64, mask: u64) -> Option<Handle> {
        self.arrivals
            .first()
            .and_then(|first| self.search(first, tag, mask))
    }

    #[inline(always)]
    fn search(&mut self, mut id: Handle, tag: u64, mask: u64) -> Option<Handle> {
        for _ in 0..NEAR {
            if (self.entries.get(id)?.label.tag ^ tag) & mask == 0 {
                return Some(id);
            }
            id = self.links.after(id);
        }
        self.index(mask)?.first(tag & mask)
    }

    #[inline(never)]
    fn index(&mut self, mask: u64) -> Option<&Chains<u64>> {
        if self.indexes.iter().all(|(known, _)| *known != mask) {
            let oldest = self.indexes.drain(self.indexes.len().min(INDEXES - 1)..);
            self.spare.extend(oldest.map(|(_, index)| index));
            let mut index = self.spare.pop().unwrap_or_default();
            index.clear();
            for id in self.links.iter(self.arrivals) {
                index.push(self.entries.get(id)?.label.tag & mask, id);
            }
            self.indexes.insert(0, (mask, index));
        }
        self.indexes
            .iter()
            .find(|(known, _)| *known == mask)
            .map(|(_, index)| index)
    }

    /// The unclaimed message that its sender calls `offer`.
    pub fn offered(&self, peer: PeerId, offer: u64) -> Option<Handle> {
        self.offers.get(&(peer, offer)).copied()
    }

    /// Hides a message from [`Unexpected::find`].
    #[inline(always)]
    pub fn claim(&mut self, id: Handle) {
        let Some(entry) = self.entries.get_mut(id).filter(|entry| !entry.claimed) else {
            return;
        };
        entry.claimed = true;
        self.links.unlink(&mut self.arrivals, id);
        for (mask, index) in &mut self.indexes {
            index.unlink(entry.label.tag & *mask, id);
        }
        if let Some(offer) = entry.message.offer() {
            self.offers.remove(&offer);
        }
        if let Some(precedence) = entry.precedence {
            self.returned.remove(&precedence);
        }
        if self.arrivals.is_empty() && !self.indexes.is_empty() {
            self.drop_indexes();
        }
    }

    /// A message's label and whole length.
    #[inline]
    pub fn describe(&self, id: Handle) -> Option<(Label, usize)> {
        self.entries.get(id).map(|entry| match entry.message {
            Message::Eager { total, .. } => (entry.label, total),
            Message::Envelope(envelope) => (entry.label, envelope.len),
            Message::Deposit(ref deposit) => (entry.label, deposit.0.len),
        })
    }

    pub fn get_mut(&mut self, id: Handle) -> Option<&mut Message> {
        Some(&mut self.entries.get_mut(id)?.message)
    }

    /// What has arrived of a message.
    pub fn bytes(&mut self, id: Handle) -> Option<&mut Vec<u8>> {
        match self.get_mut(id)? {
            Message::Eager { bytes, .. } => Some(bytes),
            Message::Deposit(deposit) => Some(&mut deposit.1),
            Message::Envelope(_) => None,
        }
    }

    /// Removes a message that is all here, without the cost of moving more than is returned: its label,
    /// its bytes, and who awaits its receive.
    #[inline(always)]
    pub fn remove_whole(&mut self, id: Handle) -> Option<(Label, Vec<u8>, Option<Offer>)> {
        let Entry { label, message, .. } = self.entries.get(id)?;
        let (label, offer) = (*label, message.offer());
        matches!(message, Message::Eager { bytes, total, .. } if bytes.len() == *total)
            .then_some(())?;
        self.claim(id);
        let bytes = std::mem::take(self.bytes(id)?);
        self.entries.forget(id);
        Some((label, bytes, offer))
    }

    #[inline(always)]
    pub fn remove(&mut self, id: Handle) -> Option<(Label, Message)> {
        self.claim(id);
        self.entries
            .remove(id)
            .map(|entry| (entry.label, entry.message))
    }
}
