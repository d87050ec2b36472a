//! How an atomic travels. The frame's `form` holds its code (8 bits), its width (8), whether it
//! fetches (1) and, in the upper half, the endpoint. The body holds the operands.

use crate::memory::atomic::{AnyAtomic, WordAtomic};
use ucs::View;
use uct::{Atomic, Wide};

/// The codes of the word atomics are their index in [`WordAtomic::OPS`].
const MASKED_COMPARE_SWAP: u8 = 16;
const MASKED_ADD: u8 = 17;
const FETCH: u64 = 1 << 16;

/// The frame's form, the operands one after another, and how many of those words travel.
pub(crate) fn encode(atomic: &AnyAtomic, fetch: bool, endpoint: u32) -> (u64, [u64; 16], usize) {
    let (mut body, words) = ([0; 16], (atomic.width() / 8).max(1));
    let rest =
        (atomic.width() as u64) << 8 | (u64::from(fetch) * FETCH) | u64::from(endpoint) << 32;
    let mut lay = |code: u8, operands: &[Wide]| {
        for (to, from) in body.chunks_mut(words).zip(operands) {
            to.copy_from_slice(&from[..words]);
        }
        (u64::from(code) | rest, body, words * operands.len())
    };
    match atomic {
        AnyAtomic::Word(word) => {
            let code = WordAtomic::OPS.iter().position(|op| *op == word.op);
            lay(
                code.unwrap_or(0) as u8,
                &[[word.operand; 4], [word.compare; 4]],
            )
        }
        AnyAtomic::Masked(masked) => match **masked {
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

/// The atomic, whether it fetches, and the endpoint.
pub(crate) fn decode(form: u64, body: View<'_>) -> Option<(AnyAtomic<Atomic>, bool, u32)> {
    let (code, width) = (form as u8, usize::from((form >> 8) as u8));
    let operand = |index: usize| super::decode::<4>(body.skip(index * width).take(width));
    let atomic = match (code, width) {
        (MASKED_COMPARE_SWAP, 8 | 16 | 32) => {
            let [compare, compare_mask, swap, swap_mask] = [0, 1, 2, 3].map(operand);
            AnyAtomic::Masked(Atomic::MaskedCompareSwap {
                width,
                compare,
                compare_mask,
                swap,
                swap_mask,
            })
        }
        (MASKED_ADD, 8 | 16 | 32) => {
            let [addend, boundaries] = [0, 1].map(operand);
            AnyAtomic::Masked(Atomic::MaskedAdd {
                width,
                addend,
                boundaries,
            })
        }
        (_, 4 | 8) => {
            let [operand, compare] = super::decode(body);
            let (op, wide) = (*WordAtomic::OPS.get(usize::from(code))?, width == 8);
            AnyAtomic::Word(WordAtomic {
                op,
                wide,
                operand,
                compare,
            })
        }
        _ => return None,
    };
    Some((atomic, form & FETCH != 0, (form >> 32) as u32))
}
