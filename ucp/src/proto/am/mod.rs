//! Active messages. Each is copied out of its lane into one queue, since handlers run outside the core.

mod label;
mod message;
pub(crate) mod send;

pub use label::MAX_AM_HEADER;
pub use message::ActiveMessage;

use crate::memory::buffer::{Buffer, append};
use crate::net::{Net, OVERHEAD};
use crate::request::PeerId;
use crate::transfer::eager::Reassembly;
use crate::transfer::rendezvous::Envelope;
use crate::wire;
use foldhash::HashMap;
use label::Label;
use std::collections::VecDeque;
use ucs::slab::{Handle, Slab};
use ucs::{Result, View, ViewMut};
use uct::Incoming;

/// How many spare messages are kept.
const SPARES: usize = 256;

/// A message stays where it was written, since a load could not be forwarded from a copy's stores.
pub(crate) type Boxed = Box<ActiveMessage>;

/// The active messages that have come to a worker, and whose handlers have not run.
#[derive(Default)]
pub(crate) struct Arrivals {
    queue: VecDeque<Boxed>,
    /// Those whose handlers have run, to be filled again.
    spare: Vec<Boxed>,
    /// How many have come so far.
    count: u64,
    fragments: Reassembly<(u64, Vec<u8>)>,
    /// Those whose data is being fetched.
    fetching: Slab<Boxed>,
    /// By id, those that came before their handler, and what they all weigh.
    parked: HashMap<u16, Vec<Boxed>>,
    parked_bytes: usize,
}

fn weight(message: &ActiveMessage) -> usize {
    OVERHEAD + message.heap.capacity()
}

impl Arrivals {
    /// How many are due.
    #[inline(always)]
    pub fn due(&self) -> usize {
        self.queue.len()
    }

    /// Tells those that have come so far from later ones.
    #[inline(always)]
    pub fn mark(&self) -> u64 {
        self.count
    }

    /// The oldest, if it came before `mark`.
    #[inline(always)]
    pub fn next_before(&mut self, mark: u64) -> Option<Boxed> {
        self.queue.front().filter(|first| first.serial < mark)?;
        self.queue.pop_front()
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
        let mut message = self.blank(peer, label);
        message.inline_len = ViewMut::from(&mut message.inline[..]).copy_from(body);
        self.push(net, message)
    }

    #[inline(never)]
    fn arrive_large(
        &mut self,
        net: &mut Net,
        peer: PeerId,
        label: u64,
        body: View<'_>,
    ) -> Result<()> {
        let mut message = self.blank(peer, label);
        message.heap = net.tools.pool.take(body.len())?;
        body.append_to(&mut message.heap);
        self.push(net, message)
    }

    #[inline(always)]
    fn blank(&mut self, peer: PeerId, label: u64) -> Boxed {
        let mut message = self.spare.pop().unwrap_or_default();
        (message.label, message.peer, message.serial) = (Label(label), peer, self.count);
        self.count += 1;
        message
    }

    #[inline(always)]
    fn push(&mut self, net: &mut Net, mut message: Boxed) -> Result<()> {
        if !message.is_bare() && !examine(net, &mut message) {
            return Err(wire::violation("a damaged active message"));
        }
        self.queue.push_back(message);
        Ok(())
    }

    /// Frees what a message holds, and keeps it for another.
    #[inline(always)]
    pub fn retire(&mut self, net: &mut Net, mut message: Boxed) {
        if !message.is_inline() || !message.is_bare() {
            release(net, &mut message);
        }
        if self.spare.len() < SPARES {
            self.spare.push(message);
        }
    }

    /// The start of a message in fragments, unless this is a further piece of that frame.
    pub fn arrive_first(
        &mut self,
        net: &mut Net,
        peer: PeerId,
        label: u64,
        total: usize,
    ) -> Result<()> {
        if self.fragments.place(peer).is_none() {
            self.fragments
                .begin(peer, (label, net.tools.pool.take(total)?), total);
        }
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
            let mut message = self.blank(peer, label);
            message.heap = bytes;
            self.push(net, message)
        })
    }

    /// The message under way will not be finished.
    pub fn abort(&mut self, peer: PeerId) {
        self.fragments.abort(peer);
    }

    /// Makes room for the data of a rendezvous, for a handler that takes only whole messages. The
    /// buffer lasts until [`Arrivals::fetched`].
    pub fn make_room(
        &mut self,
        net: &mut Net,
        mut message: Boxed,
    ) -> Option<(Handle, Envelope, Buffer)> {
        let envelope = message.envelope()?;
        let room = net.tools.pool.take(envelope.len + message.header().len());
        let Ok(mut bytes) = room.map_err(|cause| net.peers.expel(message.peer, cause)) else {
            self.retire(net, message);
            return None;
        };
        bytes.resize(envelope.len, 0);
        bytes.extend_from_slice(message.header());
        net.tools
            .pool
            .give(std::mem::replace(&mut message.heap, bytes));
        message.label.0 &= !Label::RENDEZVOUS;
        // SAFETY: the bytes are on the heap, where they stay until the fetching has ended.
        let room = unsafe { Buffer::flat(message.heap.as_mut_ptr(), envelope.len) };
        Some((self.fetching.insert(message), envelope, room))
    }

    /// The message whose fetching has ended, if well. One that its sender gave up was never sent.
    pub fn fetched(&mut self, net: &mut Net, id: Handle, well: bool) -> Option<Boxed> {
        let message = self.fetching.remove(id)?;
        if well {
            return Some(message);
        }
        self.retire(net, message);
        None
    }

    /// Keeps a message until its id has a handler.
    #[cold]
    pub fn park(&mut self, net: &mut Net, message: Boxed) {
        if self.parked_bytes == 0 {
            tracing::debug!(
                "an active message waits for a handler of id {}",
                message.id()
            );
        }
        if let Err(cause) = net
            .budget
            .check_uncredited(self.parked_bytes, "active messages that have no handler")
        {
            net.peers.expel(message.peer, cause);
            return self.retire(net, message);
        }
        net.budget.hold(weight(&message));
        self.parked_bytes += weight(&message);
        self.parked.entry(message.id()).or_default().push(message);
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
            self.parked_bytes -= weight(&message);
            self.queue.push_front(message);
        }
    }
}

/// Takes note of a message's envelope and reply endpoint, and says whether it makes sense.
#[inline(never)]
fn examine(net: &mut Net, message: &mut ActiveMessage) -> bool {
    let (label, envelope) = (message.label, message.envelope());
    if label.header_len() > message.bytes().len() || label.is_rendezvous() != envelope.is_some() {
        return false;
    }
    envelope.inspect(|envelope| envelope.note(net));
    if let Some(number) = label.reply() {
        message.reply = Some(net.reply_endpoint(message.peer, number));
    }
    true
}

#[inline(never)]
fn release(net: &mut Net, message: &mut ActiveMessage) {
    net.tools.pool.give(std::mem::take(&mut message.heap));
    if let Some(reply) = message.reply.take() {
        net.release_endpoint(reply);
    }
}
