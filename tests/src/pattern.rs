//! Seeded data, and buffers between guard bytes. All of it is `memcpy` and `memcmp`, so it is fast
//! in a debug build.

use std::ops::{Deref, DerefMut};

/// The byte that marks memory as untouched. No pattern contains it, or zero.
pub const GUARD: u8 = 0xAA;

/// A prime, so that data misplaced by any fragment size differs from what belongs there.
const PERIOD: usize = 65_521;

const fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 31).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (value ^ value >> 29).wrapping_mul(0xD6E8_FEB8_6659_FD93) >> 32
}

static CYCLE: [u8; PERIOD] = {
    let mut bytes = [0; PERIOD];
    let mut index = 0;
    while index < PERIOD {
        bytes[index] = mix(index as u64) as u8 | 1;
        index += 1;
    }
    bytes
};

/// The first `len` bytes of a pattern, as each piece's offset and bytes.
fn pieces(seed: u64, len: usize) -> impl Iterator<Item = (usize, &'static [u8])> {
    let (phase, mut offset) = (mix(seed) as usize, 0);
    std::iter::from_fn(move || {
        let rest = &CYCLE[(phase + offset) % PERIOD..];
        let (start, piece) = (offset, &rest[..rest.len().min(len - offset)]);
        offset += piece.len();
        (!piece.is_empty()).then_some((start, piece))
    })
}

/// The first `len` bytes of the pattern of `seed`.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(seed, &mut bytes);
    bytes
}

/// Overwrites `bytes` with the pattern of `seed`.
pub fn fill(seed: u64, bytes: &mut [u8]) {
    for (offset, piece) in pieces(seed, bytes.len()) {
        bytes[offset..][..piece.len()].copy_from_slice(piece);
    }
}

/// Fails unless `bytes` is the start of the pattern of `seed`.
#[track_caller]
pub fn assert_pattern(seed: u64, bytes: &[u8]) {
    if !pieces(seed, bytes.len()).all(|(offset, piece)| bytes[offset..].starts_with(piece)) {
        assert_same(bytes, &pattern(seed, bytes.len()));
    }
}

/// Fails, naming the first difference instead of printing everything, unless the two are equal.
#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len(), "the lengths differ");
    if found != expected {
        let same = found.iter().zip(expected).take_while(|(a, b)| a == b);
        let (first, len) = (same.count(), found.len());
        let shown = first..len.min(first + 16);
        panic!(
            "from byte {first} of {len}: found {:02x?}, expected {:02x?}",
            &found[shown.clone()],
            &expected[shown]
        );
    }
}

/// A buffer with guard bytes on both sides, which are checked when it is dropped.
#[derive(Debug)]
pub struct Guarded {
    bytes: Vec<u8>,
    start: usize,
}

impl Guarded {
    const MARGIN: usize = 64;

    /// `len` bytes of [`GUARD`], starting `skew` bytes past an aligned address.
    pub fn new(len: usize, skew: usize) -> Self {
        let start = Self::MARGIN + skew;
        Self {
            bytes: vec![GUARD; start + len + Self::MARGIN],
            start,
        }
    }
}

impl Deref for Guarded {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..self.bytes.len() - Self::MARGIN]
    }
}

impl DerefMut for Guarded {
    fn deref_mut(&mut self) -> &mut [u8] {
        let end = self.bytes.len() - Self::MARGIN;
        &mut self.bytes[self.start..end]
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        let (before, after) = (
            &self.bytes[..self.start],
            &self.bytes[self.start + self.len()..],
        );
        assert!(
            std::thread::panicking() || before.iter().chain(after).all(|&byte| byte == GUARD),
            "the guards of {} bytes were overwritten: {before:02x?} and {after:02x?}",
            self.len()
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_differs_from_others_from_guards_and_from_itself_shifted() {
        let bytes = pattern(1, 3 * PERIOD);
        assert_pattern(1, &bytes);
        assert!(!bytes.contains(&GUARD) && !bytes.contains(&0));
        assert_ne!(bytes[..8], pattern(2, 8));
        assert!((0..17).all(|shift| bytes[..8] != bytes[1 << shift..][..8]));
    }

    #[test]
    #[should_panic(expected = "from byte 70000 of")]
    fn a_wrong_byte_is_named() {
        let mut bytes = pattern(1, 80_000);
        bytes[70_000] ^= 2;
        assert_pattern(1, &bytes);
    }

    #[test]
    #[should_panic(expected = "overwritten")]
    fn an_overrun_is_noticed() {
        let mut buffer = Guarded::new(5, 3);
        buffer.bytes[buffer.start + 5] = 0;
    }
}
