//! Byte vectors for data that waits inside a worker, reused so that a steady state allocates nothing.

use ucs::{Result, error};

const SMALLEST: usize = 64;
/// Enough for all that a lane sends eagerly by default.
const CLASSES: usize = 14;
/// What each class may keep while it is idle.
const SPARE_BYTES: usize = 1 << 20;

/// Spare vectors whose capacities are the powers of two from 64 B to 512 KiB.
#[derive(Default)]
pub(crate) struct BytePool([Vec<Vec<u8>>; CLASSES]);

#[inline]
fn class(len: usize) -> usize {
    (usize::BITS - (len.saturating_sub(1) / SMALLEST).leading_zeros()) as usize
}

impl BytePool {
    /// An empty vector with room for `len` bytes.
    #[inline]
    pub fn take(&mut self, len: usize) -> Result<Vec<u8>> {
        match self.0.get_mut(class(len)).and_then(Vec::pop) {
            Some(spare) => Ok(spare),
            None => allocate(len),
        }
    }

    #[inline]
    pub fn give(&mut self, mut bytes: Vec<u8>) {
        let class = class(bytes.capacity());
        if let Some(spares) = self.0.get_mut(class)
            && bytes.capacity() == SMALLEST << class
            && spares.len() * bytes.capacity() < SPARE_BYTES
        {
            bytes.clear();
            spares.push(bytes);
        }
    }
}

#[cold]
fn allocate(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let capacity = match class(len) {
        class @ ..CLASSES => SMALLEST << class,
        _ => len,
    };
    match bytes.try_reserve_exact(capacity) {
        Ok(()) => Ok(bytes),
        Err(_) => Err(error!(
            Exhausted,
            "out of memory for a message of {len} bytes; check `ulimit -v`"
        )),
    }
}
