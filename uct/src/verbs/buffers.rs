//! Registered buffers of one size, for frames and bcopy transfers.

use super::Fabric;
use crate::{Domain, MemoryKey, Registration};
use ucs::memory::{Mapping, Rights};
use ucs::{Result, ViewMut};

/// The most data that one buffer carries.
pub(super) const SEGMENT: usize = 8 << 10;
/// The size of a buffer: a segment, and room for what precedes a frame's body.
pub(super) const BUFFER: usize = SEGMENT + 64;

/// Pages of our own that the devices may access.
pub(crate) struct Buffers {
    pub registration: Box<dyn Registration>,
    pub key: MemoryKey,
    pages: Mapping,
    size: usize,
}

impl Buffers {
    pub fn new(fabric: &Fabric, count: u32, size: usize, remote: Rights) -> Result<Self> {
        let len = count as usize * size;
        let pages = Mapping::private(len, None)?;
        // SAFETY: the pages are dropped after the registration, and reached only through views.
        let registration = unsafe { fabric.register(pages.as_ptr(), len, true, remote) }?;
        Ok(Self {
            key: registration.local_key(),
            registration,
            pages,
            size,
        })
    }

    /// The buffer `index`, which is empty if there is no such buffer.
    #[inline]
    pub fn get(&self, index: u32) -> ViewMut<'_> {
        let start = index as usize * self.size;
        self.pages.view().skip(start).take(self.size)
    }
}
