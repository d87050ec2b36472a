//! The writing side of a stream. Bytes travel against credit, and past the reader's cap as an
//! envelope that receives pull from.

use super::closed_by_peer;
use crate::memory::buffer::Buffer;
use crate::net::{Attempt, Endpoint, Net, OVERHEAD, Step, Turn, Wait};
use crate::plan::{Operation, Protocol};
use crate::request::{EndpointId, Offer, Op, Request, RequestId};
use crate::transfer::rendezvous;
use crate::wire::{self, Frame};
use ucs::{Result, View};

/// Less credit than this is topped up before a longer fragment is cut to fit it.
const LEAST_FRAGMENT: usize = 4 << 10;

#[inline(always)]
pub(crate) fn attempt(net: &mut Net, id: EndpointId, data: View<'_>) -> Attempt {
    let writer = net.endpoints.get(id);
    if data.is_empty() || writer.is_none_or(Endpoint::is_closed_by_peer) {
        return Attempt::Declined;
    }
    let frame = |writer: &Endpoint| Frame::Stream {
        endpoint: writer.opposite(),
    };
    net.attempt(id, (Operation::Stream, true), data, frame)
}

pub(crate) fn check(net: &mut Net, id: EndpointId) -> Result<()> {
    match net.endpoints.usable(id)?.is_closed_by_peer() {
        true => Err(closed_by_peer()),
        false => Ok(()),
    }
}

pub(crate) fn enqueue(net: &mut Net, id: EndpointId, data: Buffer) -> Result<RequestId> {
    check(net, id)?;
    wire::check_length(data.len())?;
    net.submit(id, || Request::new(Op::Stream, data), step)
}

pub(crate) fn step(turn: &mut Turn<'_>) -> Result<Step> {
    let Turn {
        out,
        tools,
        endpoint: writer,
        request,
        id,
    } = turn;
    let (len, left) = (request.until, request.until - request.moved);
    let endpoint = writer.opposite();
    let (protocol, (credit, refused)) = (out.plan.message.pick(len), out.credit());
    request.tally.kind = Some((Operation::Stream, protocol));
    let wanted = out.plan.frame_size(protocol, len).min(left);
    let (least, affordable) = (wanted.min(LEAST_FRAGMENT), credit.saturating_sub(OVERHEAD));
    if left == 0 {
        return Ok(Step::Issued);
    } else if writer.is_closed_by_peer() {
        return Err(closed_by_peer());
    } else if affordable < least && refused {
        request.tally.kind = Some((Operation::Stream, Protocol::Rendezvous));
        return rendezvous::send(turn, Frame::StreamEnvelope { endpoint }, Offer::Stream);
    } else if affordable < least {
        return Ok(Step::Waits(Wait::Credit(least + OVERHEAD)));
    }
    let most = if wanted <= affordable {
        wanted
    } else {
        affordable & !63
    };
    let body = request
        .buffer
        .read(request.moved, most, id.token(), &mut tools.scratch)?;
    let Some(sent) = out.data(protocol, Frame::Stream { endpoint }, body)? else {
        return Ok(Step::NoRoom);
    };
    out.spend(sent + OVERHEAD);
    tools.moved(request, sent);
    if sent < left {
        return Ok(Step::More);
    }
    out.hold_until_written(*id, request);
    Ok(Step::Issued)
}
