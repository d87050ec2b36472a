//! Memory on both sides of an operation: regions, their keys, and the caller's buffers.

pub(crate) mod atomic;
pub(crate) mod blocks;
pub(crate) mod buffer;
pub(crate) mod cache;
pub(crate) mod key;
pub(crate) mod pool;
pub(crate) mod region;
pub(crate) mod registrar;
pub(crate) mod table;

/// The most bytes in one operation. A frame keeps two flags beside a length.
pub(crate) const MAX_LENGTH: usize = (1 << 62) - 1;
