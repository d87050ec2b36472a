//! Atomics. On a `cpu` region a CPU performs them: this one on a mapping, else the owner's, on a
//! frame. On a `device` region only the owner's NIC does: as a 64-bit add or compare-and-swap, or
//! else as a masked atomic if it has those, and otherwise in a loop of compare-and-swap.

use super::{Initiator, Place};
use crate::memory::atomic::{AnyAtomic, AtomicOp, WordAtomic};
use crate::memory::buffer::Buffer;
use crate::net::allowance::QUESTION;
use crate::net::{Net, Step, Turn};
use crate::plan::{LanePlan, Operation, Protocol};
use crate::request::{EndpointId, Listener, Op, Path, PeerId, Remote, Request, RequestId};
use crate::transfer::device::FETCHED;
use crate::wire::{self, Frame};
use ucs::memory::Rights;
use ucs::{Result, View, error};
use uct::{Atomic, Features, Incoming, Token, Wide};

/// The channels of the peers that are made only for their devices' atomics, one for each width.
const FIRST_RESERVED_CHANNEL: u32 = u32::MAX - 15;

pub(super) fn operation<M>(atomic: &AnyAtomic<M>) -> Operation {
    match atomic {
        AnyAtomic::Word(_) => Operation::Atomic,
        AnyAtomic::Masked(_) => Operation::MaskedAtomic,
    }
}

/// Stores the old value of a word, if it fits.
#[inline(always)]
pub(crate) fn store(reply: &Buffer, old: u64, width: usize) {
    let Some(to) = reply.as_flat().filter(|to| to.len() >= width) else {
        return;
    };
    // SAFETY: a destination's bytes are ours to write, and there are enough.
    unsafe {
        match width {
            4 => to.as_ptr().cast::<u32>().write_unaligned(old as u32),
            _ => to.as_ptr().cast::<u64>().write_unaligned(old),
        }
    }
}

/// An atomic on a mapping, if that applies. Returns the old value.
#[inline(always)]
pub(crate) fn mapped(net: &mut Net, atomic: WordAtomic, at: Place<'_>) -> Option<u64> {
    let width = atomic.width();
    (at.address & (width as u64 - 1) == 0 && net.is_direct(at.endpoint)).then_some(())?;
    let word = at.key.direct(at.address, width, Rights::ATOMIC)?;
    net.tools
        .counters
        .immediate(Operation::Atomic, Protocol::Direct, width);
    // SAFETY: the word is mapped, and a mapping is aligned as the owner's address is.
    Some(unsafe { atomic.perform(word.as_ptr()) })
}

/// Begins at once an atomic that the device of the endpoint's own lane has as it is, or does nothing.
#[inline(always)]
pub(crate) fn attempt(
    net: &mut Net,
    (word, at, reply): (WordAtomic, Place<'_>, Option<Buffer>),
    listen: impl FnOnce(RequestId) -> Listener,
) -> Option<RequestId> {
    let (reply, atomic) = (reply.unwrap_or(Buffer::EMPTY), plain(&word)?);
    (at.address.is_multiple_of(8) && matches!(reply.as_flat()?.len(), 0 | 8)).then_some(())?;
    net.attempt_fetch(
        (at.endpoint, at.key, at.address),
        (reply, Some(&atomic)),
        listen,
    )
}

impl Initiator {
    /// Checks an atomic and finds its path.
    pub fn locate_atomic(
        &mut self,
        net: &mut Net,
        atomic: &AnyAtomic,
        at: Place<'_>,
    ) -> Result<Remote> {
        let (width, address) = (atomic.width(), at.address);
        if !matches!((atomic, width), (AnyAtomic::Word(_), _) | (_, 8 | 16 | 32)) {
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
        self.locate(net, at, operation(atomic), width)
    }

    /// With `reply`, the old value is the outcome's, and is stored there as far as it fits.
    pub fn atomic(
        &mut self,
        net: &mut Net,
        atomic: AnyAtomic,
        at: Place<'_>,
        reply: Option<Buffer>,
    ) -> Result<RequestId> {
        let (remote, width, mut peer) = (
            self.locate_atomic(net, &atomic, at)?,
            atomic.width(),
            PeerId::NONE,
        );
        if let Path::Device(_) = remote.path {
            // A device has only 64-bit atomics, so a narrower one rewrites the word around it.
            at.key
                .check(at.address & !7, width.max(8), Rights::ATOMIC)?;
            peer = device_peer(
                net,
                at.endpoint,
                matches!(atomic, AnyAtomic::Masked(_)).then_some(width),
            )?;
            if peer != PeerId::NONE {
                net.leave_link(at.endpoint)?;
            }
        }
        let op = Op::Atomic {
            remote,
            atomic,
            fetch: reply.is_some(),
            seen: None,
        };
        let mut request = Request::new(op, reply.unwrap_or(Buffer::EMPTY));
        (request.peer, request.outcome.length) = (peer, width);
        net.submit(at.endpoint, || request, step)
    }
}

/// A second peer for the same worker, unless the device of the endpoint's own lane can do it.
fn device_peer(net: &mut Net, endpoint: EndpointId, masked: Option<usize>) -> Result<PeerId> {
    let able = |plan: &LanePlan| match masked {
        Some(width) => plan.native && plan.caps.masked_widths & width != 0,
        None => plan.native && plan.caps.features.contains(Features::ATOMICS),
    };
    if !net.plans().iter().any(able) {
        let what = masked.map_or("atomics".into(), |width| {
            format!("masked atomics of {width} bytes")
        });
        return Err(error!(
            Unsupported,
            "the region's atomics belong to its device, but no lane here has proved that it does {what}; use a cpu region"
        ));
    }
    let name = net.endpoints.usable(endpoint)?.about.peer;
    // An endpoint that is held back has the name of its peer, and no more.
    let own = name.and_then(|(worker, channel)| net.peers.find(worker, channel.into()));
    let own = own.unwrap_or(PeerId::NONE);
    if net.peer_plan(own).is_some_and(able) {
        return Ok(PeerId::NONE);
    }
    let Some(address) = net.peers.get(own).and_then(|peer| peer.address.clone()) else {
        return Err(error!(
            Unsupported,
            "device atomics need the peer's address: connect to it, or flush a dialled endpoint, first"
        ));
    };
    net.reach(
        &address,
        FIRST_RESERVED_CHANNEL + masked.unwrap_or(0) as u32 / 8,
        able,
    )
}

fn fetch(request: &mut Request, old: Wide) {
    request.outcome.value = old[0];
    match (request.buffer.as_flat(), request.outcome.length) {
        (Some(to), width @ 9..) => {
            _ = to
                .take(width)
                .copy_from(old.map(u64::to_ne_bytes).as_flattened().into())
        }
        (_, width) => store(&request.buffer, old[0], width),
    }
}

/// The same atomic as every device has it, if they do.
#[inline(always)]
fn plain(word: &WordAtomic) -> Option<Atomic> {
    let (compare, swap) = (word.compare, word.operand);
    match (word.op, word.wide) {
        (Some(AtomicOp::Add), true) => Some(Atomic::Add(word.operand)),
        (None, true) => Some(Atomic::CompareSwap { compare, swap }),
        _ => None,
    }
}

/// The same atomic as a masked one on the 64-bit word that holds `address`.
fn masked(word: &WordAtomic, address: u64) -> Atomic {
    let upper = (address & 4 != 0) == cfg!(target_endian = "little");
    let place = |value: u64| match word.wide {
        true => [value, 0, 0, 0],
        false => [u64::from(value as u32) << (32 * u32::from(upper)), 0, 0, 0],
    };
    let (width, operand, all, none) = (8, place(word.operand), place(u64::MAX), [0; 4]);
    let add = |boundaries| Atomic::MaskedAdd {
        width,
        addend: operand,
        boundaries,
    };
    let replace = |compare_mask, swap_mask| Atomic::MaskedCompareSwap {
        width,
        compare: place(word.compare),
        compare_mask,
        swap: operand,
        swap_mask,
    };
    match word.op {
        Some(AtomicOp::Add) => add(place(1 << (8 * word.width() - 1))),
        Some(AtomicOp::Xor) => add(all),
        Some(AtomicOp::And) => replace(none, place(!word.operand)),
        Some(AtomicOp::Or) => replace(none, operand),
        Some(AtomicOp::Swap) => replace(none, all),
        None => replace(all, all),
    }
}

/// What a device is asked for. If that is a turn of a loop, `seen` has the word as last seen.
fn for_device(
    atomic: &AnyAtomic,
    address: u64,
    masked_widths: usize,
    seen: &mut Option<u64>,
) -> Atomic {
    match atomic {
        AnyAtomic::Masked(masked) => **masked,
        AnyAtomic::Word(word) => plain(word).unwrap_or_else(|| {
            if masked_widths & 8 != 0 && seen.is_none() {
                return masked(word, address);
            }
            let compare = *seen.get_or_insert(0);
            let swap = word.within(compare, address).0;
            Atomic::CompareSwap { compare, swap }
        }),
    }
}

pub(crate) fn step(turn: &mut Turn<'_>) -> Result<Step> {
    let Turn {
        out,
        tools,
        endpoint,
        request,
        id,
    } = turn;
    let Op::Atomic {
        ref remote,
        ref atomic,
        fetch: fetches,
        ref mut seen,
    } = request.op
    else {
        return Ok(Step::Issued);
    };
    let (operation, mut step) = (operation(atomic), Step::Issued);
    let protocol = match remote.path {
        Path::Mapped { start, .. } => {
            // SAFETY: the word was checked and is kept mapped; only 8 bytes or fewer come this way.
            let old = unsafe { atomic.perform(start) };
            fetch(request, old);
            Protocol::Direct
        }
        Path::Device(key) => {
            let asked = for_device(atomic, remote.address, out.masked_widths(), seen);
            let target = out.target(0, remote.address & !7, key);
            if !out.atomic(&target, &asked, Token(id.token(), FETCHED))? {
                return Ok(Step::NoRoom);
            }
            request.holds += 1;
            // A flush of the endpoint's own link would cover neither a loop nor another peer.
            match seen.is_some() || request.peer != endpoint.peer() {
                true => step = Step::Barrier,
                false => endpoint.order.posted_to_device(),
            }
            Protocol::Device
        }
        Path::Frames => {
            let (form, operands, count) =
                wire::atomic::encode(atomic, fetches, endpoint.opposite());
            let (region, address, operands) =
                (remote.region, remote.address, wire::encode(operands));
            if 8 * count > out.plan.caps.send.bcopy {
                return Err(error!(
                    Unsupported,
                    "the lane's frames are too small for this atomic"
                ));
            }
            let frame = Frame::Atomic {
                region,
                address,
                form,
                token: id.token(),
            };
            let cost = usize::from(fetches) * QUESTION;
            if let Some(wait) = out.paid(cost, frame, operands[..count].as_flattened().into())? {
                return Ok(wait);
            }
            match fetches {
                true => endpoint.order.await_answer(request),
                false => endpoint.order.sent_unconfirmed(),
            }
            Protocol::Message
        }
    };
    request.tally.kind = Some((operation, protocol));
    tools.moved(request, 0);
    Ok(step)
}

/// The owner's worker has sent the old value.
pub(crate) fn answered(net: &mut Net, id: RequestId, body: &mut impl Incoming) {
    let mut old = [0; 32];
    body.read((&mut old[..]).into());
    body.discard();
    if let Some(request) = net.requests.active(id) {
        fetch(request, wire::decode(old[..].into()));
        request.op = Op::Waiting;
    }
    net.release(id);
}

/// A device has fetched the old value.
pub(crate) fn fetched(net: &mut Net, id: RequestId, old: View<'_>) {
    let Some(request) = net.requests.active(id) else {
        return;
    };
    let mut old = wire::decode::<4>(old).map(u64::to_le);
    if let Op::Atomic {
        remote,
        atomic: AnyAtomic::Word(word),
        seen,
        ..
    } = &mut request.op
    {
        let (wanted, value) = word.within(old[0], remote.address);
        // A loop ends when the swap happened, or when it would have changed nothing.
        if seen.is_some() && seen.replace(old[0]) != Some(old[0]) && old[0] != wanted {
            let owner = request.endpoint;
            return net.repeat(owner, id);
        }
        old[0] = value;
    }
    fetch(request, old);
    net.release(id);
}

#[test]
fn a_masked_atomic_does_what_its_word_atomic_does() {
    let mut dice = fastrand::Rng::with_seed(15);
    for _ in 0..5000 {
        let (old, address, op) = (
            dice.u64(..),
            4 * dice.u64(..2),
            WordAtomic::OPS[dice.usize(..6)],
        );
        let compare = [old, old >> 32, dice.u64(..)][dice.usize(..3)];
        let word = WordAtomic {
            op,
            wide: dice.bool(),
            operand: dice.u64(..),
            compare,
        };
        let left = masked(&word, address).apply([old, 0, 0, 0])[0];
        assert_eq!(left, word.within(old, address).0, "{word:x?} on {old:x}");
    }
}
