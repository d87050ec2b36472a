//! Atomics. On a `cpu` region a CPU performs them: this one on a mapping, else the owner's, on a
//! frame. On a `device` region only the owner's NIC does, through a compare-and-swap loop for what
//! it lacks.

use super::rma::{self, Route};
use super::{device, put, wire};
use crate::engine::control::Control;
use crate::engine::endpoint::Endpoint;
use crate::engine::outlet::{Outlet, Step, Tools, taken};
use crate::engine::request::{Op, Request, Started};
use crate::engine::state::State;
use crate::engine::{Engine, connect, lifecycle, pending};
use crate::memory::atomic::{AtomicOp, WordAtomic, perform_masked};
use crate::memory::{buffer::Buffer, key::Key};
use crate::{LanePlan, Operation, Protocol};
use ucs::memory::Rights;
use ucs::settings::AtomicMode;
use ucs::slab::Handle;
use ucs::{ErrorKind, Result, View, error};
use uct::{Atomic, Features, Header, Target, Token, Wide};

/// In a frame's form, below the width (bits 8 to 15) and the endpoint (32 to 63). The word
/// atomics are their index in [`WordAtomic::OPS`].
const MASKED_COMPARE_SWAP: u8 = 16;
const MASKED_ADD: u8 = 17;
const FETCH: u64 = 1 << 16;

#[derive(Clone, Copy)]
pub(crate) enum Form<M> {
    Word(WordAtomic),
    Masked(M),
}

/// A masked atomic is boxed, so that it does not make every request large.
pub(crate) type AnyAtomic = Form<Box<Atomic>>;

impl<M: std::borrow::Borrow<Atomic>> Form<M> {
    fn width(&self) -> usize {
        match self {
            Self::Word(word) => word.width(),
            Self::Masked(masked) => masked.borrow().width(),
        }
    }

    fn operation(&self) -> Operation {
        if matches!(self, Self::Word(_)) {
            Operation::Atomic
        } else {
            Operation::MaskedAtomic
        }
    }

    /// # Safety
    /// As [`perform_masked`].
    unsafe fn perform(&self, start: *mut u8) -> Wide {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Word(word) => [word.perform(start), 0, 0, 0],
                Self::Masked(masked) => perform_masked(masked.borrow(), start),
            }
        }
    }
}

/// The fast path on a mapping. It returns the old value, if it applied.
#[inline(always)]
pub(crate) fn direct(
    state: &mut State,
    endpoint: Handle,
    atomic: WordAtomic,
    key: &Key,
    address: u64,
) -> Option<u64> {
    if address & (atomic.width() as u64 - 1) != 0 || !state.endpoints.is_direct(endpoint) {
        return None;
    }
    let word = key.direct(address, atomic.width(), Rights::ATOMIC)?;
    state
        .counters
        .immediate(Operation::Atomic, Protocol::Direct, atomic.width());
    // SAFETY: the word is mapped, and a mapping is aligned as the owner's address is.
    Some(unsafe { atomic.perform(word.as_ptr()) })
}

/// Begins an atomic. With `reply`, the old value is the completion's, and is stored there as far as
/// it fits. Without, it may report done while it is still queued.
#[inline(never)]
pub(crate) fn begin(
    engine: &mut Engine,
    endpoint: Handle,
    atomic: AnyAtomic,
    key: &Key,
    address: u64,
    reply: Option<Buffer>,
) -> Result<Started> {
    let width = atomic.width();
    if !matches!((&atomic, width), (Form::Word(_), _) | (_, 8 | 16 | 32)) {
        return Err(error!(
            InvalidInput,
            "a masked atomic has 8, 16 or 32 bytes, not {width}"
        ));
    }
    if !address.is_multiple_of(width as u64) {
        return Err(error!(
            Misaligned,
            "the address {address:#x} of an atomic of {width} bytes is not a multiple of {width}"
        ));
    }
    let remote = rma::locate(engine, endpoint, key, atomic.operation(), address, width)?;
    let mut pair = Handle::NONE;
    if let Route::Device(_) = remote.route {
        // A device has only 64-bit atomics, so a narrower one rewrites the word around it.
        key.check(address & !7, width.max(8), Rights::ATOMIC)?;
        pair = device_pair(
            engine,
            endpoint,
            matches!(atomic, Form::Masked(_)).then_some(width),
        )?;
    }
    let mut request = Request::new(
        Op::Atomic {
            remote,
            atomic,
            fetch: reply.is_some(),
        },
        reply.unwrap_or(Buffer::EMPTY),
    );
    (request.pair, request.outcome.length) = (pair, width);
    let started = pending::submit(engine, endpoint, request);
    if reply.is_some() {
        started
    } else {
        lifecycle::detach(&mut engine.state, started)
    }
}

/// A pair whose lane's device can do it: the endpoint's own, or a second one to the same worker.
fn device_pair(engine: &mut Engine, endpoint: Handle, masked: Option<usize>) -> Result<Handle> {
    let able = |plan: &LanePlan| {
        plan.native
            && masked.map_or(plan.caps.features.contains(Features::ATOMICS), |width| {
                plan.caps.masked_widths & width != 0
            })
    };
    let state = &mut engine.state;
    if !state.plans.iter().any(able) {
        let what = masked.map_or("atomics".into(), |width| {
            format!("masked atomics of {width} bytes")
        });
        return Err(error!(
            Unsupported,
            "the region's atomics belong to its device, but no lane here has proved that it does {what}; use a cpu region"
        ));
    }
    let own = state.endpoints.usable(endpoint)?.pair;
    let address = match state.pairs.slots.get(own) {
        Some(pair) if able(&state.plans[pair.lane]) => return Ok(own),
        pair => pair.and_then(|pair| pair.address.clone()),
    };
    let address = address.ok_or_else(|| error!(Unsupported, "device atomics need the peer's address: connect to it, or flush a dialled endpoint, first"))?;
    connect::reach(
        engine,
        &address,
        connect::FIRST_RESERVED_CHANNEL + masked.unwrap_or(0) as u32 / 8,
        able,
    )
}

fn store_old(request: &mut Request, old: Wide) {
    request.outcome.value = old[0];
    let Some(to) = request.buffer.as_flat() else {
        return;
    };
    match request.outcome.length {
        4 => to.copy_from((old[0] as u32).to_ne_bytes()[..].into()),
        width => to
            .take(width)
            .copy_from(old.map(u64::to_ne_bytes).as_flattened().into()),
    };
}

/// What a device is asked for, and whether that is a turn of a loop. `guess` is the word as last seen.
fn for_device(atomic: &AnyAtomic, address: u64, guess: u64) -> (Atomic, bool) {
    match atomic {
        Form::Masked(masked) => (**masked, false),
        &Form::Word(WordAtomic {
            op: Some(AtomicOp::Add),
            wide: true,
            operand,
            ..
        }) => (Atomic::Add(operand), false),
        &Form::Word(WordAtomic {
            op: None,
            wide: true,
            operand,
            compare,
        }) => (
            Atomic::CompareSwap {
                compare,
                swap: operand,
            },
            false,
        ),
        Form::Word(word) => (
            Atomic::CompareSwap {
                compare: guess,
                swap: word.within(guess, address).0,
            },
            true,
        ),
    }
}

pub(crate) fn step(
    out: &mut Outlet<'_>,
    tools: &mut Tools<'_>,
    endpoint: &mut Endpoint,
    id: Handle,
    request: &mut Request,
) -> Result<Step> {
    let &Op::Atomic {
        ref remote,
        ref atomic,
        fetch,
    } = &request.op
    else {
        return Ok(Step::Issued);
    };
    let (operation, mut step) = (atomic.operation(), Step::Issued);
    let protocol = match remote.route {
        Route::Mapped { start, .. } => {
            // SAFETY: the word was checked and is kept mapped; only 8 bytes or fewer come this way.
            let old = unsafe { atomic.perform(start) };
            store_old(request, old);
            Protocol::Direct
        }
        Route::Device(key) => {
            let (asked, looping) = for_device(atomic, remote.address, request.outcome.value);
            let target = Target {
                link: out.pair.link,
                rail: 0,
                address: remote.address & !7,
                key,
            };
            if !taken(
                out.lane
                    .atomic(&target, &asked, Token(id.to_bits(), device::FETCHED)),
            )? {
                return Ok(Step::NoRoom);
            }
            request.holds += 1;
            // A flush of the endpoint's own link would cover neither a loop nor another pair.
            if looping || request.pair != endpoint.pair {
                step = Step::Barrier;
            } else {
                endpoint.device_posts += 1;
            }
            Protocol::Device
        }
        Route::Frames => {
            let (code, operands, count) = encode(atomic);
            let form = u64::from(code)
                | (atomic.width() as u64) << 8
                | if fetch { FETCH } else { 0 }
                | endpoint.opposite() << 32;
            let (header, operands) = (
                Header::new(
                    wire::ATOMIC,
                    [remote.region, remote.address, form, id.to_bits()],
                ),
                wire::encode(operands),
            );
            if 8 * count > out.plan.caps.send.bcopy {
                return Err(error!(
                    Unsupported,
                    "the lane's frames are too small for this atomic"
                ));
            }
            if !out.control(&header, operands[..count].as_flattened().into())? {
                return Ok(Step::NoRoom);
            }
            if fetch {
                endpoint.await_answer(request);
            } else {
                endpoint.unflushed = true;
            }
            Protocol::Message
        }
    };
    request.tally = Some((operation, protocol));
    tools.sent(request, 0);
    Ok(step)
}

/// The operation's code, its operands one after another, and how many words those are.
fn encode(atomic: &AnyAtomic) -> (u8, [u64; 16], usize) {
    let (mut out, words) = ([0; 16], (atomic.width() / 8).max(1));
    let mut lay = |code: u8, operands: &[Wide]| {
        out.chunks_mut(words)
            .zip(operands)
            .for_each(|(to, from)| to.copy_from_slice(&from[..words]));
        (code, out, words * operands.len())
    };
    match atomic {
        Form::Word(word) => {
            let code = WordAtomic::OPS
                .iter()
                .position(|op| *op == word.op)
                .unwrap_or(0);
            lay(code as u8, &[[word.operand; 4], [word.compare; 4]])
        }
        Form::Masked(masked) => match **masked {
            Atomic::MaskedCompareSwap {
                compare,
                compare_mask,
                swap,
                swap_mask,
                ..
            } => lay(
                MASKED_COMPARE_SWAP,
                &[compare, compare_mask, swap, swap_mask],
            ),
            Atomic::MaskedAdd {
                addend, boundaries, ..
            } => lay(MASKED_ADD, &[addend, boundaries]),
            _ => lay(u8::MAX, &[]),
        },
    }
}

fn decode(code: u8, width: usize, body: View<'_>) -> Option<Form<Atomic>> {
    let operand =
        |index: usize| wire::decode::<4>(body.skip(index * width.max(8)).take(width.max(8)));
    Some(match (code, width) {
        (MASKED_COMPARE_SWAP, 8 | 16 | 32) => {
            let [compare, compare_mask, swap, swap_mask] = [0, 1, 2, 3].map(operand);
            Form::Masked(Atomic::MaskedCompareSwap {
                width,
                compare,
                compare_mask,
                swap,
                swap_mask,
            })
        }
        (MASKED_ADD, 8 | 16 | 32) => Form::Masked(Atomic::MaskedAdd {
            width,
            addend: operand(0),
            boundaries: operand(1),
        }),
        (_, 4 | 8) => {
            let [operand, compare] = wire::decode(body);
            Form::Word(WordAtomic {
                op: *WordAtomic::OPS.get(usize::from(code))?,
                wide: width == 8,
                operand,
                compare,
            })
        }
        _ => return None,
    })
}

pub(crate) fn arrive(
    state: &mut State,
    pair: Handle,
    [region, address, form, to]: [u64; 4],
    body: View<'_>,
) -> Result<()> {
    let width = usize::from((form >> 8) as u8);
    let atomic =
        decode(form as u8, width, body).ok_or_else(|| wire::violation("an unknown atomic"))?;
    let old = state
        .access
        .enter(
            &state.context.0.regions,
            region,
            address,
            width,
            Rights::ATOMIC,
        )
        .and_then(|entered| {
            if !address.is_multiple_of(width as u64) {
                return Err(ErrorKind::Misaligned);
            }
            if entered.facts.atomics != AtomicMode::Cpu {
                return Err(ErrorKind::Unsupported);
            }
            let _lock = (width > 8).then(|| entered.facts.wide.lock());
            // SAFETY: the bytes are aligned, and entered for the atomic's width.
            Ok(unsafe { atomic.perform(entered.bytes.as_ptr()) })
        });
    match (old, form & FETCH != 0) {
        (Ok(old), true) => state.pairs.post(pair, Control::Value { to, old, width }),
        (Ok(_), false) => {}
        (Err(kind), true) => state.pairs.post(pair, Control::fail(to, kind)),
        (Err(kind), false) => put::refuse(state, pair, form >> 32, kind),
    }
    Ok(())
}

/// The owner's worker has sent the old value.
pub(crate) fn answered(request: &mut Request, old: View<'_>) {
    store_old(request, wire::decode(old));
    request.op = Op::Waiting;
}

/// A device has fetched the old value.
pub(crate) fn fetched(state: &mut State, id: Handle, old: View<'_>) {
    let Some(request) = state.requests.active(id) else {
        return;
    };
    let Op::Atomic { remote, atomic, .. } = &request.op else {
        return;
    };
    let mut old = wire::decode::<4>(old).map(u64::to_le);
    if let (Form::Word(word), (_, true)) = (atomic, for_device(atomic, remote.address, 0)) {
        let (seen, (wanted, value)) = (old[0], word.within(old[0], remote.address));
        // The loop ends when the swap happened, or when it would have changed nothing.
        if seen != request.outcome.value && seen != wanted {
            let owner = request.endpoint;
            request.outcome.value = seen;
            if let Some(endpoint) = state.endpoints.slots.get_mut(owner) {
                endpoint.blocked_on = Handle::NONE;
                endpoint.queue.push_front(id);
            }
            return state.schedule(owner);
        }
        old[0] = value;
    }
    store_old(request, old);
    state.release(id);
}
