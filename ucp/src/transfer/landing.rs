//! Stores what has arrived in the buffer of its receive.

use crate::memory::buffer::{Arrived, Buffer, Scratch};
use crate::net::{Net, Tools};
use crate::request::{EndpointId, Listener, Op, OperationId, Outcome, PeerId, Request, RequestId};
use crate::wire;
use ucs::{Result, View};
use uct::Incoming;

/// Stores a message that is all here, as far as it fits. The outcome reports `value`.
#[inline(always)]
pub(crate) fn store(
    mut into: Buffer,
    body: View<'_>,
    value: u64,
    scratch: &mut Scratch,
) -> Outcome {
    let mut outcome = Outcome::received(body.len(), value, into.len());
    if let Err(cause) = into.write(0, body, scratch) {
        outcome.error = Some(cause);
    }
    outcome
}

/// The request of a receive that has matched a message of `total` bytes, which are still to come.
pub(crate) fn expect(
    net: &mut Net,
    peer: PeerId,
    into: Buffer,
    (total, value): (usize, u64),
    listener: Listener,
) -> RequestId {
    let sender = net.peers.worker(peer);
    let make = || Request {
        peer,
        listener,
        ..Request::receiving(into, total, value, sender)
    };
    let id = net.adopt(EndpointId::NONE, make);
    if let Listener::Cell(cell) = listener {
        // SAFETY: a cell is valid until its operation has ended, and this one goes on.
        unsafe { cell.as_ref() }
            .operation()
            .set(Some(OperationId::Request(id)));
    }
    id
}

/// Stores what has arrived of `body` up to the request's `until`. After a failed unpack the bytes
/// are still counted, so that the request ends with its error.
#[inline(always)]
pub(crate) fn absorb(request: &mut Request, body: &mut impl Incoming, tools: &mut Tools) {
    let (before, room) = (body.remaining(), request.until - request.moved);
    let stored = if tools.must_defer(&request.buffer) {
        tools.stage(request, room, body)
    } else {
        if request.staged.is_some() && !tools.helping {
            tools.unpack_staged(request);
        }
        // A stream's receive may get much less than it has room for.
        let total = match request.op {
            Op::StreamReceive { .. } => request.moved,
            _ => request.until,
        };
        (request.buffer).fill((request.moved, room), total, body, &mut tools.scratch)
    };
    if let Err(cause) = stored {
        (request.outcome.error, request.buffer) = (Some(cause), Buffer::EMPTY);
    }
    if request.buffer.is_empty() {
        body.discard();
    }
    request.moved += (before - body.remaining()).min(room);
}

/// [`absorb`] for the request `id` and bytes that are all here.
pub(crate) fn absorb_arrived(net: &mut Net, id: RequestId, bytes: View<'_>) {
    if let Some(request) = net.requests.active(id) {
        absorb(request, &mut Arrived::new(bytes), &mut net.tools);
    }
}

/// Stores the next bytes that a get or a pull has asked for, and says whether they were the last.
#[inline(always)]
pub(crate) fn answer(net: &mut Net, id: RequestId, body: &mut impl Incoming) -> Result<bool> {
    let asked =
        |request: &&mut Request| body.remaining() <= request.until.saturating_sub(request.moved);
    let request = net.requests.active(id).filter(asked).ok_or_else(unasked)?;
    absorb(request, body, &mut net.tools);
    if let (0, Some((operation, protocol))) = (body.remaining(), request.tally.kind) {
        net.tools.counters.fragment(operation, protocol);
    }
    Ok(request.moved == request.until)
}

#[cold]
pub(crate) fn unasked() -> ucs::Error {
    wire::violation("data that nobody asked for")
}
