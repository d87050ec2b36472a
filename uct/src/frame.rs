//! Frames, the active messages of a lane: a small header for the layer above, and a body.

use ucs::{View, ViewMut};

/// A kind and up to four words, which a lane carries without reading them.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    /// Only the first `count` travel. On arrival the others hold anything.
    pub words: [u64; Self::MAX_WORDS],
    /// What the frame means to the layer above.
    pub kind: u8,
    /// How many words are used. Lanes treat more than [`Header::MAX_WORDS`] as that many.
    pub count: u8,
}

impl Header {
    /// The most words in a header.
    pub const MAX_WORDS: usize = 4;

    /// A header of these words.
    #[inline(always)]
    pub fn new<const N: usize>(kind: u8, used: [u64; N]) -> Self {
        const { assert!(N <= Self::MAX_WORDS) };
        let mut words = [0; Self::MAX_WORDS];
        words[..N].copy_from_slice(&used);
        Self {
            words,
            kind,
            count: N as u8,
        }
    }

    /// The words that travel.
    #[inline(always)]
    pub fn used(&self) -> &[u64] {
        &self.words[..usize::from(self.count).min(Self::MAX_WORDS)]
    }
}

/// The rest of a zcopy frame's body, some of which may still be on its way.
pub trait Incoming {
    /// How many bytes of the body came before these.
    fn offset(&self) -> usize;

    /// How many bytes of the body are left.
    fn remaining(&self) -> usize;

    /// Moves bytes that have arrived to the start of `to` without waiting, and returns how many.
    fn read(&mut self, to: ViewMut<'_>) -> usize;

    /// [`Incoming::read`] into one range after another.
    fn read_list(&mut self, to: &[ViewMut<'_>]) -> usize {
        let mut total = 0;
        for &range in to {
            let got = self.read(range);
            total += got;
            if got < range.len() {
                break;
            }
        }
        total
    }

    /// Passes over the next `len` bytes and shows them, if they have arrived in one piece.
    #[doc(hidden)]
    fn in_place(&mut self, _len: usize) -> Option<View<'_>> {
        None
    }

    /// Throws the rest of the body away, now or as it comes.
    fn discard(&mut self);
}
