//! What atomics mean, and how a CPU performs them.

use std::borrow::Borrow;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

/// What an atomic does with its operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AtomicOp {
    /// Wrapping addition.
    Add,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
    /// Replacement.
    Swap,
}

/// An atomic on one 32- or 64-bit word.
#[derive(Clone, Copy, Debug)]
pub struct WordAtomic {
    /// `None` is compare-and-swap.
    pub op: Option<AtomicOp>,
    /// Whether the word has 64 bits.
    pub wide: bool,
    /// The operand, or the new value of a compare-and-swap.
    pub operand: u64,
    /// The value that a compare-and-swap expects.
    pub compare: u64,
}

impl WordAtomic {
    /// The operations by their number on the wire.
    pub(crate) const OPS: [Option<AtomicOp>; 6] = [
        Some(AtomicOp::Add),
        Some(AtomicOp::And),
        Some(AtomicOp::Or),
        Some(AtomicOp::Xor),
        Some(AtomicOp::Swap),
        None,
    ];

    #[inline]
    pub(crate) fn width(&self) -> usize {
        if self.wide { 8 } else { 4 }
    }

    /// Performs it, and returns the old value.
    ///
    /// # Safety
    /// `word` is aligned to the width, and valid for reads and writes.
    #[inline(always)]
    pub(crate) unsafe fn perform(&self, word: *mut u8) -> u64 {
        macro_rules! on {
            ($atomic:ty) => {{
                // SAFETY: the caller's promise.
                let word = unsafe { <$atomic>::from_ptr(word.cast()) };
                let operand = self.operand as _;
                match self.op {
                    Some(AtomicOp::Add) => word.fetch_add(operand, SeqCst),
                    Some(AtomicOp::And) => word.fetch_and(operand, SeqCst),
                    Some(AtomicOp::Or) => word.fetch_or(operand, SeqCst),
                    Some(AtomicOp::Xor) => word.fetch_xor(operand, SeqCst),
                    Some(AtomicOp::Swap) => word.swap(operand, SeqCst),
                    None => word
                        .compare_exchange(self.compare as _, operand, SeqCst, SeqCst)
                        .unwrap_or_else(|old| old),
                }
            }};
        }
        match self.wide {
            true => on!(AtomicU64),
            false => on!(AtomicU32).into(),
        }
    }

    /// Performs it on a copy of the 64-bit word that holds `address`: the new word and the old value.
    pub(crate) fn within(&self, mut word: u64, address: u64) -> (u64, u64) {
        let offset = if self.wide { 0 } else { address as usize & 4 };
        // SAFETY: the offset is a multiple of the width inside `word`, which is aligned to 8.
        let old = unsafe { self.perform((&raw mut word).cast::<u8>().add(offset)) };
        (word, old)
    }
}

/// Any atomic. In a request a masked one is boxed, so that it does not make every request large.
pub(crate) enum AnyAtomic<M = Box<uct::Atomic>> {
    Word(WordAtomic),
    Masked(M),
}

impl<M: Borrow<uct::Atomic>> AnyAtomic<M> {
    pub fn width(&self) -> usize {
        match self {
            Self::Word(word) => word.width(),
            Self::Masked(masked) => masked.borrow().width(),
        }
    }

    /// Performs it, and returns the old value.
    ///
    /// # Safety
    /// `start` is aligned to the width, and valid for reads and writes of that many bytes.
    pub unsafe fn perform(&self, start: *mut u8) -> uct::Wide {
        // SAFETY: both ask no more of `start` than our caller promises.
        unsafe {
            match self {
                Self::Word(word) => [word.perform(start), 0, 0, 0],
                Self::Masked(masked) => perform_masked(masked.borrow(), start),
            }
        }
    }
}

/// Performs a masked atomic, and returns the old value. One of 8 bytes is atomic by itself; wider
/// ones need the region's lock.
///
/// # Safety
/// `start` is aligned to 8, and valid for reads and writes of the atomic's width.
unsafe fn perform_masked(atomic: &uct::Atomic, start: *mut u8) -> uct::Wide {
    // SAFETY: the caller's promise, for each `i` below the width in words.
    let word = |i: usize| unsafe { AtomicU64::from_ptr(start.cast::<u64>().add(i)) };
    let (mut old, words) = ([0; 4], (atomic.width() / 8).min(4));
    if words == 1 {
        let update = |old| Some(atomic.apply([old, 0, 0, 0])[0]);
        let (Ok(old) | Err(old)) = word(0).fetch_update(SeqCst, SeqCst, update);
        return [old, 0, 0, 0];
    }
    (0..words).for_each(|i| old[i] = word(i).load(SeqCst));
    let new = atomic.apply(old);
    (0..words)
        .filter(|&i| new[i] != old[i])
        .for_each(|i| word(i).store(new[i], SeqCst));
    old
}
