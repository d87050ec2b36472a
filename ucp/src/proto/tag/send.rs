//! The sending side of tagged messages: at once against credit, or as an envelope.

use crate::memory::buffer::Buffer;
use crate::net::{Attempt, Net, OVERHEAD, Step, Turn, Wait};
use crate::plan::{Operation, Protocol};
use crate::request::{EndpointId, Offer, Op, Request, RequestId, SendMode};
use crate::transfer::eager::{self, Frames};
use crate::transfer::rendezvous;
use crate::wire::{self, Frame};
use ucs::{Result, View};

#[inline(always)]
pub(crate) fn attempt(
    net: &mut Net,
    endpoint: EndpointId,
    tag: u64,
    data: View<'_>,
    prompt: bool,
) -> Attempt {
    net.attempt(endpoint, (Operation::Tag, prompt), data, move |_| {
        Frame::Tag { tag }
    })
}

pub(crate) fn enqueue(
    net: &mut Net,
    endpoint: EndpointId,
    tag: u64,
    data: Buffer,
    mode: SendMode,
) -> Result<RequestId> {
    let protocol = None;
    net.endpoints.usable(endpoint)?;
    wire::check_length(data.len())?;
    net.submit(
        endpoint,
        || {
            Request::new(
                Op::Tag {
                    tag,
                    mode,
                    protocol,
                },
                data,
            )
        },
        step,
    )
}

pub(crate) fn step(turn: &mut Turn<'_>) -> Result<Step> {
    let Op::Tag {
        tag,
        mode,
        protocol: chosen,
    } = turn.request.op
    else {
        return Ok(Step::Issued);
    };
    let (request, plan) = (&mut *turn.request, turn.out.plan);
    let (total, (credit, refused)) = (request.until, turn.out.credit());
    let (cost, whole) = (total + OVERHEAD, total < plan.whole_message().below);
    let (sync, large) = (
        mode == SendMode::Sync,
        total >= plan.rendezvous_from && mode != SendMode::Eager,
    );
    let protocol = match chosen {
        Some(chosen) if request.started || chosen == Protocol::Rendezvous => chosen,
        _ if large || (credit < cost && refused) => Protocol::Rendezvous,
        _ if sync && (!whole || request.buffer.has_callbacks()) => Protocol::Rendezvous,
        _ if credit < cost => return Ok(Step::Waits(Wait::Credit(cost))),
        _ => plan.eager(total, !sync),
    };
    request.op = Op::Tag {
        tag,
        mode,
        protocol: Some(protocol),
    };
    request.tally.kind = Some((Operation::Tag, protocol));
    if protocol == Protocol::Rendezvous {
        let offer = if sync {
            Offer::SyncMessage
        } else {
            Offer::Message
        };
        return rendezvous::send(turn, Frame::TagEnvelope { tag }, offer);
    }
    let whole = match sync {
        true => Frame::TagSync {
            tag,
            token: turn.id.token(),
        },
        false => Frame::Tag { tag },
    };
    let (first, more) = (Frame::TagFirst { tag, total }, Frame::TagMore {});
    let step = eager::step(turn, protocol, cost, Frames { whole, first, more })?;
    match step {
        Step::Issued if sync => turn.request.offer(Offer::Sync),
        Step::Issued => turn.out.hold_until_written(turn.id, turn.request),
        _ => {}
    }
    Ok(step)
}
