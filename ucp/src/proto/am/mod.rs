//! Active messages. Each is copied out of its lane into one queue, since handlers run outside the core.

mod fetching;
mod label;
mod message;
pub(crate) mod send;

pub use label::MAX_AM_HEADER;
pub use message::ActiveMessage;

use crate::memory::buffer::append;
use crate::net::{Net, OVERHEAD};
use crate::request::PeerId;
use crate::transfer::eager::Reassembly;
use crate::wire;
use fetching::Fetches;
use foldhash::HashMap;
use label::Label;
use ucs::{Result, View, ViewMut};
use uct::Incoming;

/// The active messages that have come to a worker, and whose handlers have not run.
#[derive(Default)]
pub(crate) struct Arrivals {
    /// A ring whose length is zero or a power of two. A message is written in its slot and leaves by
    /// an exchange of boxes, since a load could not be forwarded from the stores of a copy.
    #[allow(clippy::vec_box)]
    slots: Vec<Box<ActiveMessage>>,
    /// The position of the oldest, and how many there are.
    first: usize,
    due: usize,
    /// The heap bytes of those.
    heap_bytes: usize,
    fragments: Reassembly<(u64, Vec<u8>)>,
    pub fetches: Fetches,
    /// By id, those that came before their handler.
    parked: HashMap<u16, Vec<ActiveMessage>>,
}

fn weight(message: &ActiveMessage) -> usize {
    OVERHEAD + message.heap.capacity()
}

impl Arrivals {
    /// How many are due.
    #[inline(always)]
    pub fn due(&self) -> usize {
        self.due
    }

    /// About the bytes that those take.
    pub fn backlog(&self) -> usize {
        self.due * OVERHEAD + self.heap_bytes
    }

    /// Tells those that have come so far from later ones.
    #[inline(always)]
    pub fn mark(&self) -> usize {
        self.first.wrapping_add(self.due)
    }

    /// Exchanges a [retired](retire) message for the oldest, if that came before `mark`.
    #[inline(always)]
    pub fn next_before(&mut self, mark: usize, message: &mut Box<ActiveMessage>) -> Option<()> {
        (self.first != mark && self.due > 0).then_some(())?;
        let index = self.first & self.slots.len().wrapping_sub(1);
        std::mem::swap(self.slots.get_mut(index)?, message);
        (self.first, self.due) = (self.first.wrapping_add(1), self.due - 1);
        self.heap_bytes = self.heap_bytes.saturating_sub(message.heap.len());
        Some(())
    }

    /// The free slot at `position`, which is next to those in use.
    #[inline(always)]
    fn slot(&mut self, position: usize) -> &mut ActiveMessage {
        if self.due == self.slots.len() {
            self.grow();
        }
        let index = position & (self.slots.len() - 1);
        &mut self.slots[index]
    }

    #[cold]
    fn grow(&mut self) {
        let old = self.slots.len();
        self.slots.resize_with((2 * old).max(16), Box::default);
        for position in (0..old).map(|age| self.first.wrapping_add(age)) {
            self.slots.swap(position % old, position % (2 * old));
        }
    }

    /// A message that is all in one frame.
    #[inline(always)]
    pub fn arrive(
        &mut self,
        net: &mut Net,
        peer: PeerId,
        label: u64,
        body: View<'_>,
    ) -> Result<()> {
        if body.len() > ActiveMessage::INLINE {
            return self.arrive_large(net, peer, label, body);
        }
        self.push(net, peer, label, |message| {
            message.inline_len = ViewMut::from(&mut message.inline[..]).copy_from(body)
        })
    }

    #[inline(never)]
    fn arrive_large(
        &mut self,
        net: &mut Net,
        peer: PeerId,
        label: u64,
        body: View<'_>,
    ) -> Result<()> {
        let mut bytes = net.tools.pool.take(body.len())?;
        body.append_to(&mut bytes);
        self.push_large(net, peer, label, bytes)
    }

    #[inline(always)]
    fn push_large(
        &mut self,
        net: &mut Net,
        peer: PeerId,
        label: u64,
        bytes: Vec<u8>,
    ) -> Result<()> {
        self.heap_bytes = bytes.len() + if self.due > 0 { self.heap_bytes } else { 0 };
        self.push(net, peer, label, |message| {
            (message.heap, message.inline_len) = (bytes, 0)
        })
    }

    #[inline(always)]
    fn push(
        &mut self,
        net: &mut Net,
        peer: PeerId,
        label: u64,
        fill: impl FnOnce(&mut ActiveMessage),
    ) -> Result<()> {
        let message = self.slot(self.mark());
        (message.label, message.peer) = (Label(label), peer);
        message.sender = net.peers.worker(peer).0;
        fill(message);
        if !Label(label).is_bare() {
            examine(net, message)?;
        }
        self.due += 1;
        Ok(())
    }

    /// The start of a message in fragments.
    pub fn arrive_first(
        &mut self,
        net: &mut Net,
        peer: PeerId,
        label: u64,
        total: usize,
    ) -> Result<()> {
        let bytes = net.tools.pool.take(total)?;
        self.fragments.begin(peer, (label, bytes), total);
        Ok(())
    }

    /// The next bytes of the message under way.
    pub fn arrive_more(
        &mut self,
        net: &mut Net,
        peer: PeerId,
        body: &mut impl Incoming,
    ) -> Result<()> {
        let whole = self
            .fragments
            .feed(peer, body, |(_, bytes), body| _ = append(bytes, body))?;
        whole.map_or(Ok(()), |(label, bytes)| {
            self.push_large(net, peer, label, bytes)
        })
    }

    /// The message under way will not be finished.
    pub fn abort(&mut self, peer: PeerId) {
        self.fragments.abort(peer);
    }

    /// Whether the peer has no message under way in fragments.
    pub fn is_between(&mut self, peer: PeerId) -> bool {
        self.fragments.place(peer).is_none()
    }

    /// Keeps a message until its id has a handler.
    #[cold]
    pub fn park(&mut self, net: &mut Net, message: ActiveMessage) {
        let id = message.id();
        if self.parked.is_empty() {
            ucs::log!(DEBUG, "an active message waits for a handler of id {id}");
        }
        net.budget.hold(weight(&message));
        net.keep(message.peer, weight(&message));
        self.parked.entry(id).or_default().push(message);
    }

    /// Makes the messages that have waited for this id the next ones.
    pub fn unpark(&mut self, net: &mut Net, id: u16) {
        for message in self
            .parked
            .remove(&id)
            .unwrap_or_default()
            .into_iter()
            .rev()
        {
            net.budget.free(weight(&message));
            net.hand_over(message.peer, weight(&message));
            self.heap_bytes += message.heap.len();
            let position = self.first.wrapping_sub(1);
            *self.slot(position) = message;
            (self.first, self.due) = (position, self.due + 1);
        }
    }
}

/// Takes note of a message's envelope and reply endpoint, if it makes sense.
#[inline(never)]
fn examine(net: &mut Net, message: &mut ActiveMessage) -> Result<()> {
    let (label, envelope) = (message.label, message.envelope());
    if label.header_len() > message.bytes().len() || label.is_rendezvous() != envelope.is_some() {
        retire(net, message);
        return Err(wire::violation("a damaged active message"));
    }
    envelope.inspect(|envelope| envelope.note(net));
    if let Some(number) = label.reply() {
        message.reply = Some(net.reply_endpoint(message.peer, number));
    }
    Ok(())
}

/// Frees what a message holds.
#[inline(never)]
pub(crate) fn retire(net: &mut Net, message: &mut ActiveMessage) {
    net.tools.pool.give(std::mem::take(&mut message.heap));
    if let Some(reply) = message.reply.take() {
        net.release_endpoint(reply);
    }
}
