//! Fetches the data of a rendezvous for a handler that takes only whole messages, a bounded amount at a time.

use super::label::Label;
use super::{ActiveMessage, retire, weight};
use crate::memory::buffer::Buffer;
use crate::net::{Net, OVERHEAD};
use crate::request::{Listener, PeerId};
use crate::transfer::rendezvous;
use foldhash::HashMap;
use std::collections::VecDeque;
use ucs::slab::{Handle, Slab};

/// No further fetch from a peer starts while so many bytes of its others are under way.
const UNDER_WAY: usize = 8 << 20;

#[derive(Default)]
pub(crate) struct Fetches {
    /// Those whose data is being fetched.
    started: Slab<ActiveMessage>,
    /// For each peer that has any: their bytes, and the messages that wait for their turn.
    by_peer: HashMap<PeerId, (usize, VecDeque<ActiveMessage>)>,
}

impl Fetches {
    pub fn add(&mut self, net: &mut Net, message: ActiveMessage) {
        let peer = message.peer;
        match self.by_peer.get_mut(&peer) {
            Some((UNDER_WAY.., waiting)) => {
                net.keep(peer, weight(&message));
                waiting.push_back(message);
            }
            _ => self.start(net, message),
        }
    }

    /// The message whose fetching has ended, if well. One that its sender gave up was never sent.
    pub fn finish(&mut self, net: &mut Net, id: Handle, well: bool) -> Option<ActiveMessage> {
        let mut message = self.started.remove(id)?;
        self.by_peer.get_mut(&message.peer)?.0 -= OVERHEAD + message.heap.len();
        while let Some((..UNDER_WAY, waiting)) = self.by_peer.get_mut(&message.peer)
            && let Some(next) = waiting.pop_front()
        {
            net.hand_over(message.peer, weight(&next));
            self.start(net, next);
        }
        if let Some((0, _)) = self.by_peer.get(&message.peer) {
            self.by_peer.remove(&message.peer);
        }
        if well {
            return Some(message);
        }
        retire(net, &mut message);
        None
    }

    fn start(&mut self, net: &mut Net, mut message: ActiveMessage) {
        let peer = message.peer;
        let envelope = message.envelope().filter(|_| net.peers.get(peer).is_some());
        let room = envelope.and_then(|it| make_room(net, &mut message, it.len));
        let Some((envelope, room)) = envelope.zip(room) else {
            return retire(net, &mut message);
        };
        self.by_peer.entry(peer).or_default().0 += OVERHEAD + message.heap.len();
        let listener = Listener::Message(self.started.insert(message));
        rendezvous::receive(net, &envelope, room, 0, listener);
    }
}

/// Replaces a message's envelope by room for its `len` bytes, which lasts as long as the message.
fn make_room(net: &mut Net, message: &mut ActiveMessage, len: usize) -> Option<Buffer> {
    let room = net.tools.pool.take(len + message.header().len());
    let mut bytes = room.map_err(|it| net.peers.expel(message.peer, it)).ok()?;
    bytes.resize(len, 0);
    bytes.extend_from_slice(message.header());
    (net.tools.pool).give(std::mem::replace(&mut message.heap, bytes));
    message.label.0 &= !Label::RENDEZVOUS;
    // SAFETY: the bytes are on the heap, where they stay until the fetching has ended.
    Some(unsafe { Buffer::flat(message.heap.as_mut_ptr(), len) })
}
