//! A frame on the wire: a prefix, the header's words, and the body, with no padding.
//!
//! The prefix is the body's length (4 bytes), the kind, the number of words, whether the frame is
//! zcopy, and a zero. Numbers are little-endian.

use crate::Header;
use static_assertions::const_assert;
use ucs::{Result, error};

const PREFIX_LEN: usize = 8;

/// The most bytes before a body.
pub const MAX_HEAD: usize = PREFIX_LEN + 8 * Header::MAX_WORDS;
/// The longest body of each form.
pub const MAX_SHORT: usize = 1 << 10;
pub const MAX_BCOPY: usize = 32 << 10;
pub const MAX_ZCOPY: usize = 4 << 20;

const_assert!(MAX_SHORT <= MAX_BCOPY && MAX_ZCOPY <= u32::MAX as usize);

/// All of a frame but its body.
#[derive(Clone, Copy)]
pub struct Head {
    pub header: Header,
    pub len: usize,
    pub zcopy: bool,
}

/// Appends the head of a frame whose body is `len` bytes long.
#[inline]
pub fn write_head(out: &mut Vec<u8>, header: &Header, len: usize, zcopy: bool) {
    let (start, count) = (out.len(), header.used().len());
    let [a, b, c, d] = (len as u32).to_le_bytes();
    // Copying a fixed size and cutting it back is faster than a loop over the used words.
    let mut head = [[a, b, c, d, header.kind, count as u8, zcopy.into(), 0]; MAX_HEAD / 8];
    head[1..].copy_from_slice(&header.words.map(u64::to_le_bytes));
    out.extend_from_slice(head.as_flattened());
    out.truncate(start + PREFIX_LEN + 8 * count);
}

/// Reads the head at the start of untrusted `bytes`, if it is all there, and returns what follows.
#[inline]
pub fn read_head(bytes: &[u8]) -> Result<Option<(Head, &[u8])>> {
    let Some((&[a, b, c, d, kind, count, form, zero], mut rest)) = bytes.split_first_chunk() else {
        return Ok(None);
    };
    let len = u32::from_le_bytes([a, b, c, d]) as usize;
    let fits = matches!((form, len), (0, ..=MAX_BCOPY) | (1, 1..=MAX_ZCOPY));
    if !fits || usize::from(count) > Header::MAX_WORDS || zero != 0 {
        return Err(error!(
            Malformed,
            "the peer sent a damaged or oversized frame ({len} bytes)"
        ));
    }
    let mut words = [0; Header::MAX_WORDS];
    for word in &mut words[..count.into()] {
        let Some((bytes, later)) = rest.split_first_chunk() else {
            return Ok(None);
        };
        (*word, rest) = (u64::from_le_bytes(*bytes), later);
    }
    let head = Head {
        header: Header { words, kind, count },
        len,
        zcopy: form == 1,
    };
    Ok(Some((head, rest)))
}
