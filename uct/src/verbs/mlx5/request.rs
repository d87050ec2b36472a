//! The bytes of a work request: segments of 16 bytes, in blocks of 64 that may wrap around a ring.
//!
//! A control segment comes first. A DC request then has its destination, any but a send its remote
//! address, and an atomic its operands. The local bytes or their addresses come last.

use crate::Atomic;
use crate::verbs::{Aim, Data, Verb, Work, sys};
use ucs::ViewMut;

pub(super) const BLOCK: usize = 64;

const WRITE: u32 = 0x08;
const WRITE_WITH_IMMEDIATE: u32 = 0x09;
const SEND_WITH_IMMEDIATE: u32 = 0x0b;
const READ: u32 = 0x10;
const COMPARE_SWAP: u32 = 0x11;
const ADD: u32 = 0x12;
const MASKED_COMPARE_SWAP: u32 = 0x14;
const MASKED_ADD: u32 = 0x15;
/// In the top byte of a masked opcode, beside the logarithm of the width in 4-byte words.
const EXTENDED_OPERANDS: u32 = 0x08;
/// In the control segment's third word.
const SIGNALLED: u32 = 0x08;
const INLINE_SEGMENT: u32 = 1 << 31;

/// A ring of blocks.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    pub start: *mut u8,
    /// One less than their number, which is a power of two.
    pub mask: u32,
}

/// A queue pair's number, as the control segment's second word holds it.
pub(super) struct Owner(u32);

impl Owner {
    pub fn new(pair: u32) -> Self {
        Self((pair << 8).to_be())
    }
}

/// A request while it is written.
struct Cursor {
    blocks: Blocks,
    first: u32,
    len: usize,
}

impl Cursor {
    #[inline(always)]
    fn place(&self) -> *mut u8 {
        let block = self.first.wrapping_add((self.len / BLOCK) as u32);
        self.blocks.get(block).wrapping_add(self.len % BLOCK)
    }

    /// # Safety
    /// The value ends within the current block, which is the caller's to write.
    #[inline(always)]
    unsafe fn push<T>(&mut self, value: T) {
        // SAFETY: the caller's promise.
        unsafe { self.place().cast::<T>().write_unaligned(value) };
        self.len += size_of::<T>();
    }

    /// # Safety
    /// For this and the next: the current block is the caller's to write.
    #[inline(always)]
    unsafe fn push_piece(&mut self, piece: sys::ibv_sge) {
        if piece.length > 0 {
            let length_and_key = u64::from(piece.length) << 32 | u64::from(piece.lkey);
            // SAFETY: the caller's promise; a segment does not cross a block's end.
            unsafe { self.push_segment([length_and_key, piece.addr]) };
        }
    }

    #[inline(always)]
    unsafe fn push_segment(&mut self, [first, second]: [u64; 2]) {
        // SAFETY: as above.
        unsafe { self.push([first.to_be(), second.to_be()]) };
    }
}

impl Blocks {
    pub fn new(start: *mut u8, count: u32) -> Self {
        let mask = count - 1;
        Self { start, mask }
    }

    #[inline(always)]
    pub fn get(self, index: u32) -> *mut u8 {
        self.start
            .wrapping_add((index & self.mask) as usize * BLOCK)
    }

    /// Whether the request at `index` asks for a completion.
    ///
    /// # Safety
    /// The blocks are live.
    pub unsafe fn is_signalled(self, index: u32) -> bool {
        // SAFETY: the caller's promise; a block is aligned.
        u32::from_be(unsafe { self.get(index).cast::<u32>().add(2).read() }) & SIGNALLED != 0
    }

    /// Writes a request from block `first` on, and returns how many blocks it takes.
    ///
    /// # Safety
    /// As many blocks as it takes are the caller's to write. A masked atomic has 8, 16 or 32 bytes.
    #[inline(always)]
    #[allow(
        clippy::manual_div_ceil,
        reason = "`div_ceil` hides that a small request has one block"
    )]
    pub unsafe fn write(
        self,
        (owner, first): (&Owner, u32),
        work: &Work<'_>,
        to: Option<&Aim>,
        signalled: bool,
    ) -> u32 {
        let (blocks, len, control) = (self, 16, self.get(first).cast::<u32>());
        let mut at = Cursor { blocks, first, len };
        // SAFETY: the caller's promise. The destination fills the first block, and no other segment
        // crosses a block's end but an inline one. That starts at most 32 bytes into its block, and
        // at most 16 if it has a prefix, which with its length takes at most 44.
        unsafe {
            if let Some(to) = to {
                at.push(to.vector);
            }
            if !matches!(work.verb, Verb::Send(_)) {
                at.push_segment([work.remote_address, u64::from(work.remote_key) << 32]);
            }
            let (opcode, immediate) = match work.verb {
                Verb::Send(label) => (SEND_WITH_IMMEDIATE, label),
                Verb::Write => (WRITE, 0),
                Verb::WriteAndNotify(value) => (WRITE_WITH_IMMEDIATE, value),
                Verb::Read => (READ, 0),
                Verb::Atomic(&Atomic::Add(addend)) => {
                    at.push_segment([addend, 0]);
                    (ADD, 0)
                }
                Verb::Atomic(&Atomic::CompareSwap { compare, swap }) => {
                    at.push_segment([swap, compare]);
                    (COMPARE_SWAP, 0)
                }
                Verb::Atomic(masked) => (push_masked(&mut at, masked), 0),
            };
            control.write((opcode | u32::from(first as u16) << 8).to_be());
            let flags = u32::from(signalled) * SIGNALLED;
            control.add(2).write(flags.to_be());
            control.add(3).write(immediate.to_le());
            match work.data {
                Data::Registered(first, second) => {
                    at.push_piece(first);
                    if let Some(second) = second {
                        at.push_piece(second);
                    }
                }
                Data::Inline(prefix, body) if prefix.len() + body.len() > 0 => {
                    at.push(((prefix.len() + body.len()) as u32 | INLINE_SEGMENT).to_be());
                    prefix.write(at.place());
                    at.len += prefix.len();
                    let room = match body.len() <= BLOCK - at.len % BLOCK {
                        true => body.len(),
                        false => self.get(self.mask).addr() + BLOCK - at.place().addr(),
                    };
                    let copied = ViewMut::from_raw(at.place(), room).copy_from(body);
                    if copied < body.len() {
                        ViewMut::from_raw(self.start, body.len()).copy_from(body.skip(copied));
                    }
                    at.len += body.len();
                }
                Data::Inline(..) => {}
            }
            let segments = u32::from(((at.len as u32 + 15) / 16) as u8);
            control.add(1).write(owner.0 | segments.to_be());
            ((at.len + BLOCK - 1) / BLOCK) as u32
        }
    }
}

/// Writes the operands of a masked atomic, and returns its opcode.
///
/// # Safety
/// As [`Blocks::write`].
#[inline]
unsafe fn push_masked(at: &mut Cursor, atomic: &Atomic) -> u32 {
    // SAFETY: the caller's promise; no word crosses a block's end.
    let mut push = |word: &u64| unsafe { at.push(word.to_be()) };
    let (opcode, operands): (_, &[_]) = match atomic {
        Atomic::Add(_) | Atomic::CompareSwap { .. } => unreachable!("it is not masked"),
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
    };
    let width = atomic.width();
    (operands.iter()).for_each(|operand| operand.iter().take(width / 8).for_each(&mut push));
    opcode | (EXTENDED_OPERANDS | (width.ilog2() - 2)) << 24
}

/// A masked atomic, which no verb offers, for libmlx5 to copy into its ring.
#[repr(C, align(64))]
pub(in crate::verbs) struct RawRequest([u8; 4 * BLOCK]);

impl RawRequest {
    /// # Safety
    /// `work` is a masked atomic of 8, 16 or 32 bytes, with one piece.
    pub unsafe fn new(pair: u32, work: &Work<'_>, to: Option<&Aim>) -> Self {
        let mut request = Self([0; 4 * BLOCK]);
        let blocks = Blocks::new(request.0.as_mut_ptr(), 4);
        // SAFETY: the longest, a compare-and-swap of 32 bytes on DC, takes 224 bytes.
        unsafe { blocks.write((&Owner::new(pair), 0), work, to, true) };
        request
    }
}
