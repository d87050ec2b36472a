//! Takes a message back from a receive that has been given up, at whatever stage. It then waits again,
//! ahead of the messages that no receive has matched.

use super::{Label, Message, MessageId, Place, Tags};
use crate::memory::buffer::Buffer;
use crate::net::allowance::ENVELOPE;
use crate::net::{Control, Net};
use crate::request::{Completion, Op, Outcome, PeerId, Precedence, RequestId, canceled};
use crate::transfer::rendezvous::Envelope;
use std::ptr::NonNull;
use ucs::slab::Handle;
use uct::WorkerId;

/// An offer that no sender has.
const NO_OFFER: u64 = u64::MAX;

fn label(outcome: &Outcome) -> Label {
    let (tag, sender) = (outcome.value, WorkerId(outcome.sender));
    Label { tag, sender }
}

impl Tags {
    /// The precedence for a receive of `tag` under `mask` that is about to begin.
    #[inline]
    pub fn precedence(&mut self, tag: u64, mask: u64) -> Precedence {
        let found = self
            .unexpected
            .has_returned()
            .then(|| self.unexpected.find(tag, mask));
        self.unexpected.precedence(found.flatten())
    }

    /// A copy of the first `len` of a message's `total` bytes.
    fn copy(&mut self, net: &mut Net, from: Buffer, len: usize, total: usize) -> Option<Vec<u8>> {
        let room = (self.unexpected.reserve(true)).and_then(|()| net.tools.pool.take(total));
        let lost = |cause: &_| ucs::log!(WARN, "a receive cannot give its message back: {cause}");
        let mut bytes = room.inspect_err(lost).ok()?;
        from.append_to(len, &mut bytes);
        Some(bytes)
    }

    fn restore(&mut self, net: &mut Net, place: (Label, Precedence), message: Message) -> Handle {
        let id = self.keep(net, place.0, || message);
        self.unexpected.promote(id, place.1);
        id
    }

    /// Takes back the message that a receive has stored whole in `from`.
    pub fn take_back_whole(
        &mut self,
        net: &mut Net,
        (from, outcome): (Buffer, &Outcome),
        precedence: Precedence,
    ) -> Option<MessageId> {
        let (peer, total, sync) = (PeerId::NONE, outcome.length, None);
        let bytes = self.copy(net, from, total, total)?;
        let message = Message::Eager {
            peer,
            bytes,
            total,
            sync,
        };
        Some(MessageId(self.restore(
            net,
            (label(outcome), precedence),
            message,
        )))
    }

    /// Takes back the message that the request `id` is receiving, which is then cancelled. One that
    /// has lost bytes, to truncation or to a callback, goes on.
    pub fn take_back(
        &mut self,
        net: &mut Net,
        id: RequestId,
        precedence: Precedence,
    ) -> Option<MessageId> {
        let request = net
            .requests
            .active(id)
            .filter(|it| it.outcome.error.is_none())?;
        let (from, peer, moved, total) =
            (request.buffer, request.peer, request.moved, request.until);
        let place = (label(&request.outcome), precedence);
        let message = match request.op {
            _ if from.has_callbacks() => return None,
            // The sender still has it all. It is pulled from now on, which the next receive that is
            // given up would not undo.
            Op::Reading { ref mut offer, .. } => {
                self.unexpected.reserve(true).ok()?;
                // The end of the request then lets go of nothing, but still gives the control queue a turn.
                let offer = std::mem::replace(offer, NO_OFFER);
                net.peers
                    .get_mut(peer)
                    .map(|peer| peer.served.remove(&offer));
                net.peers.post(peer, Control::Drain(id));
                net.keep(peer, ENVELOPE);
                let message = self.restore(
                    net,
                    place,
                    Message::Envelope(Envelope::plain(peer, offer, total)),
                );
                self.deposit(net, peer, offer);
                message
            }
            _ if matches!(self.fragments.place(peer), Some(&mut Place::Receive(it)) if it == id) => {
                let (bytes, sync) = (self.copy(net, from, moved, total)?, None);
                let message = self.restore(
                    net,
                    place,
                    Message::Eager {
                        peer,
                        bytes,
                        total,
                        sync,
                    },
                );
                self.fragments
                    .place(peer)
                    .map(|it| std::mem::replace(it, Place::Unexpected(message)));
                message
            }
            // Frames name the request that has pulled, so that goes on, as a deposit.
            ref op => {
                let puller = if let &Op::Inheriting(deposit) = op {
                    deposit
                } else {
                    id
                };
                net.requests.active(puller)?;
                let bytes = self.copy(net, from, moved, total)?;
                let deposit = Box::new((Envelope::plain(peer, NO_OFFER, total), bytes, puller));
                let message = self.restore(net, place, Message::Deposit(deposit));
                net.dismiss(puller, canceled().into());
                let request = net.requests.active(puller)?;
                (request.op, request.buffer) = (Op::Deposit(message), Buffer::EMPTY);
                if puller == id {
                    return Some(MessageId(message));
                }
                message
            }
        };
        net.abort(id, canceled());
        Some(MessageId(message))
    }

    /// Takes the oldest posted receive that a message which has been taken back fits: its buffer and
    /// its cell, which inherits the message's precedence.
    pub fn take_posted(&mut self, id: MessageId) -> Option<(Buffer, Option<NonNull<Completion>>)> {
        let receive = self.posted.take(self.unexpected.describe(id.0)?.0.tag)?;
        if let Some(cell) = receive.cell {
            // SAFETY: a cell is valid until its status is published.
            (unsafe { cell.as_ref() }.precedence).set(Some(self.unexpected.precedence(Some(id.0))));
        }
        Some((receive.buffer, receive.cell))
    }
}
