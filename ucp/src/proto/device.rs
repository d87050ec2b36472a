//! Puts and gets that an RDMA device performs: short, bounced or registered, in fragments, over rails.

use super::atomic;
use super::rma::{Remote, Route};
use crate::engine::outlet::{Outlet, Step, Tools, taken};
use crate::engine::request::{Op, Request, Stage};
use crate::engine::state::State;
use crate::memory::buffer::{Buffer, MOST_STAGED};
use crate::{Context, LanePlan, Operation, Protocol};
use std::sync::Arc;
use ucs::memory::Rights;
use ucs::slab::Handle;
use ucs::{Result, View};
use uct::{Registration, Target, Token};

/// A token's second word is the offset of a bcopy get's fragment, or one of these.
const PINNED: u64 = u64::MAX;
pub(crate) const FLUSHED: u64 = u64::MAX - 1;
pub(crate) const FETCHED: u64 = u64::MAX - 2;

/// The least that is worth a rail of its own.
const STRIPE: usize = 32 << 10;

/// A registration that holds the buffer: its region's, or for a large one a new one. There is no
/// cache, since nothing would tell it that memory was unmapped.
pub(crate) fn register(
    context: &Context,
    plan: &LanePlan,
    buffer: &Buffer,
    writable: bool,
    remote: Rights,
) -> Option<Arc<dyn Registration>> {
    let bytes = buffer
        .as_flat()
        .filter(|bytes| plan.native && !bytes.is_empty())?;
    context
        .0
        .regions
        .covering(bytes, writable, remote)
        .or_else(|| {
            let domain = context
                .0
                .domain
                .as_ref()
                .filter(|_| bytes.len() >= plan.register_from)?;
            // SAFETY: the request drops the registration before it completes, and peers may only read.
            let registered =
                unsafe { domain.register(bytes.as_ptr(), bytes.len(), writable, remote) };
            let warn = |cause: &ucs::Error| {
                static ONCE: std::sync::Once = std::sync::Once::new();
                ONCE.call_once(|| {
                    tracing::warn!("a buffer is copied instead of registered: {cause}")
                });
            };
            registered.inspect_err(warn).ok().map(Arc::from)
        })
}

/// Posts the next fragment of a put, a get, or the read of a rendezvous.
pub(crate) fn transfer(
    out: &mut Outlet<'_>,
    tools: &mut Tools<'_>,
    id: Handle,
    request: &mut Request,
) -> Result<Step> {
    let (operation, remote, notify) = match &request.op {
        Op::Put { remote, notify } => (Operation::Put, remote, *notify),
        Op::Get { remote } | Op::Reading { remote, .. } => (Operation::Get, remote, None),
        _ => return Ok(Step::Issued),
    };
    let &Remote {
        address,
        route: Route::Device(key),
        ..
    } = remote
    else {
        return Ok(Step::Issued);
    };
    let (len, at, put) = (request.until, request.moved, operation == Operation::Put);
    let (_, protocol) = *request.tally.get_or_insert_with(|| {
        let protocol = if put {
            out.plan.device
        } else {
            out.plan.device.for_get()
        }
        .pick(len);
        if protocol == Protocol::Zcopy {
            request.registration = register(
                tools.context,
                out.plan,
                &request.buffer,
                !put,
                Rights::empty(),
            );
        }
        (
            operation,
            if protocol == Protocol::Zcopy && request.registration.is_none() {
                Protocol::Bcopy
            } else {
                protocol
            },
        )
    });
    if len == 0 && notify.is_none() {
        return Ok(Step::Issued);
    }
    let limits = if put {
        out.plan.caps.put
    } else {
        out.plan.caps.get
    };
    // Only one rail orders a notification behind its data.
    let striped = protocol == Protocol::Zcopy && notify.is_none();
    let rails = if striped {
        out.lane.rails(out.pair.link).min(len / STRIPE).max(1)
    } else {
        1
    };
    let size = match protocol {
        Protocol::Short => len.max(1),
        Protocol::Zcopy => limits.zcopy.min(len.div_ceil(rails)),
        _ => limits.bcopy.min(MOST_STAGED),
    };
    let target = Target {
        link: out.pair.link,
        rail: at / size % rails,
        address: address.wrapping_add(at as u64),
        key,
    };
    let size = size.min(len - at);
    let notify = notify.filter(|_| at + size == len);
    let pinned = request
        .registration
        .as_ref()
        .map(|registration| registration.local_key());
    let sent = match (pinned, put) {
        (Some(local), _) => {
            let (bytes, token) = (
                request.buffer.run(at).take(size),
                Token(id.to_bits(), PINNED),
            );
            // SAFETY: the registration holds the buffer, and a request with a pinned hold ends only
            // when its token has completed or its link is gone.
            unsafe {
                if put {
                    out.lane
                        .put_zcopy(&target, bytes.view(), local, notify, token)
                } else {
                    out.lane.get_zcopy(&target, bytes, local, token)
                }
            }
        }
        (None, true) => {
            let data = request.buffer.read(at, size, id.to_bits(), tools.scratch)?;
            if protocol == Protocol::Short {
                out.lane.put_short(&target, data, notify)
            } else {
                out.lane.put_bcopy(&target, data, notify)
            }
        }
        (None, false) => out
            .lane
            .get_bcopy(&target, size, Token(id.to_bits(), at as u64)),
    };
    if !taken(sent)? {
        return Ok(Step::NoRoom);
    }
    request.holds += u32::from(pinned.is_some() || !put);
    // The sender of a rendezvous is let go, and drops its key, only when no read is under way.
    request.pinned += u32::from(pinned.is_some() || matches!(request.op, Op::Reading { .. }));
    Ok(if tools.sent(request, size) {
        Step::Issued
    } else {
        Step::More
    })
}

pub(crate) fn completed(state: &mut State, token: Token, fetched: View<'_>) {
    let id = Handle::from_bits(token.0);
    let Some(request) = state.requests.slots.get_mut(id) else {
        return;
    };
    if token.1 == PINNED || matches!(request.op, Op::Reading { .. }) {
        request.pinned = request.pinned.saturating_sub(1);
    }
    match (request.stage, token.1) {
        (Stage::Draining, _) if request.pinned == 0 => state.finish(id),
        (Stage::Active, PINNED | FLUSHED) => state.release(id),
        (Stage::Active, FETCHED) => atomic::fetched(state, id, fetched),
        (Stage::Active, offset) => {
            match request
                .buffer
                .write(offset as usize, fetched, &mut state.scratch)
            {
                Ok(()) => state.release(id),
                Err(cause) => state.abort(id, cause),
            }
        }
        _ => {}
    }
}
