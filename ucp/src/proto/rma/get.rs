//! Get: a copy out of a mapping, a device's read, a read of the owner's process, or one frame that
//! the owner's worker answers in fragments.

use super::initiator::{awaited_mapping, device_key};
use super::{Initiator, Place};
use crate::memory::buffer::Buffer;
use crate::net::allowance::QUESTION;
use crate::net::{Net, Step, Turn};
use crate::plan::{Operation, Protocol};
use crate::request::{Listener, Op, Path, Request, RequestId};
use crate::transfer::device;
use crate::transfer::single_copy::{self, LARGE_GET};
use crate::wire::{Ask, Frame};
use std::sync::atomic::{Ordering, fence};
use ucs::memory::Rights;
use ucs::{Result, View, ViewMut};

impl Initiator {
    /// A get from a mapping, if that applies: a bounds check and a copy.
    #[inline(always)]
    pub fn get_mapped(&self, net: &mut Net, into: ViewMut<'_>, at: Place<'_>) -> Option<()> {
        net.is_direct(at.endpoint).then_some(())?;
        let from = at.key.direct(at.address, into.len(), Rights::READ)?.view();
        let counters = &mut net.tools.counters;
        match into.len() < self.mapped.zcopy_from {
            true => counters.immediate(Operation::Get, Protocol::Bcopy, into.copy_from(from)),
            false => counters.immediate(Operation::Get, Protocol::Zcopy, into.stream_from(from)),
        }
        // A get that has completed comes before the accesses that follow it.
        fence(Ordering::Acquire);
        Some(())
    }

    pub fn get(&mut self, net: &mut Net, into: Buffer, at: Place<'_>) -> Result<RequestId> {
        let remote = self.locate_bytes(net, at, Operation::Get, &into)?;
        let facts = at.key.description.facts;
        net.submit(
            at.endpoint,
            || Request::new(Op::Get { remote, facts }, into),
            step,
        )
    }
}

/// Has a device fetch a few bytes at once, or does nothing.
#[inline(always)]
pub(crate) fn attempt_on_device(
    net: &mut Net,
    (into, at): (Buffer, Place<'_>),
    listen: impl FnOnce(RequestId) -> Listener,
) -> Option<RequestId> {
    into.as_flat().filter(|_| !at.key.is_direct())?;
    net.attempt_fetch((at.endpoint, at.key, at.address), (into, None), listen)
}

/// Asks at once for a few bytes that come in a frame, or does nothing.
#[inline(always)]
pub(crate) fn attempt(net: &mut Net, into: Buffer, at: Place<'_>) -> Option<RequestId> {
    let (endpoint, key, address) = (at.endpoint, at.key, at.address);
    let len = into.as_flat()?.len();
    let framed = !key.is_direct()
        && awaited_mapping(net, at).is_none()
        && device_key(net, endpoint, key).is_none();
    let may_read =
        key.description.facts.is_some() && (len >= LARGE_GET || net.is_peer_away(endpoint));
    (framed && !may_read && len > 0 && key.allows(address, len, Rights::READ)).then_some(())?;
    let (region, zcopy, last) = (key.region(), false, false);
    let ask = Ask { len, zcopy, last };
    net.attempt_question(endpoint, into, |token| Frame::Get {
        region,
        address,
        ask,
        token,
    })
}

pub(crate) fn step(turn: &mut Turn<'_>) -> Result<Step> {
    if let Some(step) = single_copy::get(turn) {
        return Ok(step);
    }
    let Turn {
        out,
        tools,
        endpoint,
        request,
        id,
    } = turn;
    let (Op::Get { remote, .. }, len) = (&request.op, request.until) else {
        return Ok(Step::Issued);
    };
    if let Path::Device(_) = remote.path {
        return device::step_access(turn);
    } else if let Some(from) = remote.mapped(len) {
        request.tally.kind = Some((Operation::Get, out.plan.mapped.for_get().pick(len)));
        request.buffer.write(0, from.view(), &mut tools.scratch)?;
        tools.moved(request, len);
        fence(Ordering::Acquire);
        return Ok(Step::Issued);
    }
    let (region, address, protocol) = (remote.region, remote.address, out.plan.reply_protocol(len));
    request.tally.kind = Some((Operation::Get, protocol));
    if len > 0 {
        let ask = Ask {
            len,
            zcopy: protocol == Protocol::Zcopy,
            last: false,
        };
        let frame = Frame::Get {
            region,
            address,
            ask,
            token: id.token(),
        };
        if let Some(wait) = out.paid(QUESTION, frame, View::EMPTY)? {
            return Ok(wait);
        }
        request.op = Op::Receiving;
        endpoint.order.await_answer(request);
    }
    Ok(Step::Issued)
}
