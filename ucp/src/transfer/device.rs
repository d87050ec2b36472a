//! Puts and gets that an RDMA device performs: short, bounced or registered, in fragments, over rails.

use crate::memory::blocks::Block;
use crate::net::allowance::NOTIFICATION;
use crate::net::{Flow, Net, Outlet, Served, Step, Tools, Turn, flush::FLUSHED};
use crate::plan::{MOST_STAGED, Operation, Protocol};
use crate::request::{Op, Path, Remote, Request, RequestId, Requests, Stage};
use ucs::memory::Rights;
use ucs::slab::Handle;
use ucs::{Result, View};
use uct::{MemoryKey, Token};

/// A token's second word is the offset of a bcopy get's fragment, one of these, `FLUSHED` or `WHOLE`.
pub(super) const PINNED: u64 = u64::MAX;
pub(crate) const FETCHED: u64 = u64::MAX - 2;

/// The least that is worth a rail of its own.
const STRIPE: usize = 32 << 10;
/// A buffer is not registered for blocks that make up less than one part in so many of it.
const SPARSE: usize = 4;

/// Posts the next fragment of a put, a get, or the read of a rendezvous.
fn step(
    out: &mut Outlet<'_>,
    tools: &mut Tools,
    id: RequestId,
    request: &mut Request,
) -> Result<Step> {
    let (put, remote, notify) = match &request.op {
        Op::Put { remote, notify } => (true, remote, *notify),
        Op::Get { remote, .. } | Op::Reading { remote, .. } => (false, remote, None),
        Op::Blocks(batch) => {
            let put = batch.operation == Operation::Put;
            (put, &batch.remote, batch.blocks.notify.filter(|_| put))
        }
        _ => return Ok(Step::Issued),
    };
    let &Remote {
        address,
        path: Path::Device(key),
        ..
    } = remote
    else {
        return Ok(Step::Issued);
    };
    let (len, at, plan) = (request.until, request.moved, out.plan);
    let (operation, ranges, limits) = match put {
        true => (Operation::Put, plan.device, plan.caps.put),
        false => (Operation::Get, plan.device.for_get(), plan.caps.get),
    };
    // What is left of the block under way, which is all there is unless it has several.
    let (mut next, mut block_len, mut index) = (
        Block {
            local: at,
            remote: at,
            len: len - at,
        },
        len,
        None,
    );
    if let Op::Blocks(batch) = &request.op
        && let Some(rest) = batch.issued.rest(&batch.blocks.list).next()
    {
        (next, block_len) = (rest, batch.blocks.list[batch.issued.index].len);
        index = Some(batch.issued.index);
    }
    let mut protocol = ranges.pick(block_len);
    if protocol == Protocol::Zcopy {
        let (registrar, buffer) = (&tools.registrar, &request.buffer);
        let register = || match index.is_some() && buffer.len() / SPARSE > len {
            true => registrar
                .regions
                .covering(buffer.as_flat()?, !put, Rights::empty()),
            false => registrar.buffer(plan, buffer, !put, Rights::empty()),
        };
        if request.registration.get_or_insert_with(register).is_none() {
            protocol = Protocol::Bcopy;
        }
    }
    request.tally.kind = Some((operation, protocol));
    if len == 0 && notify.is_none() {
        return Ok(Step::Issued);
    }
    // Only one rail orders a notification behind its data.
    let striped = protocol == Protocol::Zcopy && notify.is_none();
    let most = match request.op {
        _ if !striped => 1,
        Op::Reading { .. } => plan.rails.1,
        _ => plan.rails.0,
    };
    let rails = most.min(len / STRIPE).min(out.rails()).max(1);
    let size = match protocol {
        Protocol::Short => block_len.max(1),
        Protocol::Zcopy => limits.zcopy.min(len.div_ceil(rails)),
        _ => limits.bcopy.min(MOST_STAGED),
    };
    let rail = index.unwrap_or(at / size) % rails;
    let target = out.target(rail, address.wrapping_add(next.remote as u64), key);
    let size = size.min(next.len);
    let notify = notify.filter(|_| at + size == len);
    let cost = notify.map_or(0, |_| NOTIFICATION);
    if let Some(wait) = out.lacks(cost) {
        return Ok(wait);
    }
    let pinned = request
        .registered()
        .map(|registration| registration.local_key());
    let taken = match pinned {
        Some(local) => {
            let (bytes, token) = (
                request.buffer.run(next.local).take(size),
                Token(id.token(), PINNED),
            );
            // SAFETY: the registration holds the buffer, and a request with a pinned hold ends only
            // when its token has completed or its link is gone.
            unsafe { out.zcopy(put.then_some(notify), &target, (bytes, local), token) }
        }
        None if put => {
            let data = request
                .buffer
                .read(next.local, size, id.token(), &mut tools.scratch)?;
            out.put_copy(protocol == Protocol::Short, &target, data, notify)
        }
        None => out.get_copy(&target, size, Token(id.token(), next.local as u64)),
    };
    if !taken? {
        return Ok(Step::NoRoom);
    }
    out.pay(cost);
    request.holds += u32::from(pinned.is_some() || !put);
    // The sender of a rendezvous is let go, and drops its key, only when no read is under way.
    request.pinned += u32::from(pinned.is_some() || matches!(request.op, Op::Reading { .. }));
    if let Op::Blocks(batch) = &mut request.op {
        batch.issued.advance(&batch.blocks.list, size);
    }
    tools.moved(request, size);
    Ok(if request.moved < len {
        Step::More
    } else {
        Step::Issued
    })
}

/// The local key of a message's buffer, if the device can read it in place. Otherwise it counts as copied.
pub(super) fn lendable(
    Turn {
        out,
        tools,
        request,
        ..
    }: &mut Turn<'_>,
) -> Option<MemoryKey> {
    // It may yet become a rendezvous, which its receiver reads.
    let register = || (tools.registrar).buffer(out.plan, &request.buffer, false, Rights::READ);
    let key = (request.registration.get_or_insert_with(register).as_ref()).map(|it| it.local_key());
    if let (None, Some((_, protocol))) = (key, &mut request.tally.kind) {
        *protocol = Protocol::Bcopy;
    }
    key
}

/// [`step`] for a put or a get, which the endpoint's next flush must cover.
#[inline(never)]
pub(crate) fn step_access(turn: &mut Turn<'_>) -> Result<Step> {
    let step = step(&mut turn.out, turn.tools, turn.id, turn.request)?;
    if step != Step::NoRoom {
        turn.endpoint.order.posted_to_device();
    }
    Ok(step)
}

/// Posts the next read of the rendezvous that `id` receives.
pub(crate) fn read(
    out: &mut Outlet<'_>,
    tools: &mut Tools,
    requests: &mut Requests,
    id: RequestId,
) -> Served {
    match requests
        .active(id)
        .map(|request| step(out, tools, id, request))
    {
        None => Served::Done,
        Some(Ok(Step::More)) => Served::Stays(Flow::Moved),
        Some(Ok(Step::NoRoom)) => Served::Stays(Flow::NoRoom),
        Some(Ok(_)) => Served::Releases(id),
        Some(Err(cause)) => Served::Fails(id, cause),
    }
}

/// A device has done a piece of work. Returns its request if that is an atomic, which is left to the caller.
pub(crate) fn completed(net: &mut Net, token: Token, fetched: View<'_>) -> Option<RequestId> {
    let id = RequestId(Handle::from_bits(token.0));
    let request = net.requests.unfinished(id)?;
    if token.1 == PINNED || matches!(request.op, Op::Reading { .. }) {
        request.pinned = request.pinned.saturating_sub(1);
    }
    match (request.stage, token.1) {
        (Stage::Active, FETCHED) => return Some(id),
        (Stage::Active, PINNED | FLUSHED) => net.release_piece(id),
        (Stage::Active, offset) => {
            match request
                .buffer
                .write(offset as usize, fetched, &mut net.tools.scratch)
            {
                Ok(()) => net.release_piece(id),
                Err(cause) => net.abort(id, cause),
            }
        }
        _ if request.pinned == 0 => net.finish(id),
        _ => {}
    }
    None
}
