//! Shared memory of a known size, as atomic words and as views. No access can leave it.
//!
//! Under loom a model stands in for this file, so that the ring and the bell run unchanged.

pub use std::sync::atomic::{AtomicU64, fence};
use ucs::memory::{Mapping, SharedFile};
use ucs::{Result, View, ViewMut};

/// `SIZE` mapped bytes that another process may change at any moment.
pub struct Area<const SIZE: usize>(Mapping);

impl<const SIZE: usize> Area<SIZE> {
    /// The start of `file`, which may then be closed.
    pub fn map(file: &SharedFile) -> Result<Self> {
        file.map(0, SIZE, None).map(Self)
    }

    /// The word at `offset`, which never comes from a peer.
    #[inline(always)]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset <= SIZE - 8);
        // SAFETY: the word is aligned and inside the mapping, which lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.0.as_ptr().add(offset).cast()) }
    }

    /// `len` bytes at `offset`, to write. The range has been checked.
    #[inline(always)]
    pub fn write(&self, offset: usize, len: usize) -> ViewMut<'_> {
        assert!(offset <= SIZE && len <= SIZE - offset);
        // SAFETY: the range is inside the mapping, which lives as long as `self`.
        unsafe { ViewMut::from_raw(self.0.as_ptr().add(offset), len) }
    }

    /// `len` bytes at `offset`, to read. The range has been checked.
    #[inline(always)]
    pub fn read(&self, offset: usize, len: usize) -> View<'_> {
        self.write(offset, len).view()
    }
}
