//! Masked atomics, which no verb offers, as raw work requests of a DC initiator. All is big-endian.

use super::mlx5::AddressVector;
use crate::Atomic;
use crate::verbs::Work;

const MASKED_COMPARE_SWAP: u32 = 0x14;
const MASKED_ADD: u32 = 0x15;
const EXTENDED_OPERANDS: u32 = 0x08;
const SIGNALLED: u32 = 0x08;
const EXTENDED_VECTOR: u32 = 1 << 31;

/// The widths in bytes, ORed together, that the device performs as [`Atomic::apply`] does.
#[derive(Clone, Copy, Default)]
pub(super) struct Widths {
    pub working: usize,
    /// Those whose old value comes back with each word's bytes reversed.
    pub reversed: usize,
}

impl Widths {
    pub const EACH: [usize; 3] = [8, 16, 32];

    /// The working ones, as listings show them.
    pub fn describe(self) -> String {
        let working = Self::EACH.iter().filter(|&width| self.working & width != 0);
        match Vec::from_iter(working.map(usize::to_string)) {
            none if none.is_empty() => "none".into(),
            list => list.join(", ") + " bytes",
        }
    }
}

/// Completes an address handle's vector with a target's key and number.
pub(super) fn aim(mut vector: AddressVector, target: u32, key: u64) -> AddressVector {
    vector[..8].copy_from_slice(&key.to_be_bytes());
    vector[8..12].copy_from_slice(&(target | EXTENDED_VECTOR).to_be_bytes());
    vector
}

/// Whole 64-byte blocks, enough for a 32-byte compare-and-swap.
#[repr(C, align(16))]
pub(super) struct Request([u8; 256]);
static_assertions::const_assert!(
    16 + size_of::<AddressVector>() + 16 + 4 * 32 + 16 <= size_of::<Request>()
);

/// The request for a masked atomic of 8, 16 or 32 bytes, whose old value goes to the piece of `work`.
pub(super) fn request(
    atomic: &Atomic,
    pair: u32,
    to: &AddressVector,
    work: &Work<'_>,
) -> Option<Request> {
    let (opcode, operands): (_, &[_]) = match atomic {
        Atomic::MaskedCompareSwap {
            compare,
            compare_mask,
            swap,
            swap_mask,
            ..
        } => (
            MASKED_COMPARE_SWAP,
            &[swap, compare, swap_mask, compare_mask],
        ),
        Atomic::MaskedAdd {
            addend, boundaries, ..
        } => (MASKED_ADD, &[addend, boundaries]),
        _ => return None,
    };
    let (width, result) = (atomic.width(), work.pieces().first()?);
    let (mut request, mut len) = (Request([0; 256]), 16);
    let mut push = |bytes: &[u8]| {
        request.0[len..][..bytes.len()].copy_from_slice(bytes);
        len += bytes.len();
    };
    push(to);
    push(&work.remote_address.to_be_bytes());
    push(&work.remote_key.to_be_bytes());
    push(&[0; 4]);
    for word in operands.iter().flat_map(|it| it.iter().take(width / 8)) {
        push(&word.to_be_bytes());
    }
    push(&result.length.to_be_bytes());
    push(&result.lkey.to_be_bytes());
    push(&result.addr.to_be_bytes());
    let modifier = EXTENDED_OPERANDS | (width.ilog2() - 2);
    let units = len as u32 / 16;
    let control = [modifier << 24 | opcode, pair << 8 | units, SIGNALLED, 0];
    request.0[..16].copy_from_slice(control.map(u32::to_be_bytes).as_flattened());
    Some(request)
}
