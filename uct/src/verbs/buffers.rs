//! Registered buffers of one size, for frames and bcopy transfers.

use super::Fabric;
use crate::{MemoryKey, Registration, lock_memory};
use std::ops::Range;
use std::sync::Arc;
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
    /// Registers them with the fabric's `ports`.
    pub fn new(
        fabric: &Fabric,
        ports: Range<usize>,
        (count, size): (u32, usize),
        remote: Rights,
    ) -> Result<Self> {
        let len = count as usize * size;
        let (pages, relaxed) = (Mapping::private(len, None)?, remote.is_empty());
        let registration = lock_memory(|| {
            // SAFETY: the pages are dropped after the registration, and reached only through views.
            unsafe { fabric.pin(ports.clone(), (pages.as_ptr(), len), true, remote, relaxed) }
        })?;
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

/// Numbered buffers of size [`BUFFER`], of which more are made as they are needed.
pub(super) struct BufferPool {
    chunks: Vec<Buffers>,
    /// Each buffer's chunk, and its index there.
    places: Vec<(u32, u32)>,
    most: u32,
    fabric: Arc<Fabric>,
    ports: Range<usize>,
}

impl BufferPool {
    pub fn new(fabric: &Arc<Fabric>, ports: Range<usize>, first: u32, most: u32) -> Result<Self> {
        let mut pool = Self {
            chunks: Vec::new(),
            places: Vec::new(),
            most,
            fabric: fabric.clone(),
            ports,
        };
        pool.add(first.min(most)).map(|()| pool)
    }

    fn add(&mut self, count: u32) -> Result<()> {
        let (ports, chunk) = (self.ports.clone(), self.chunks.len() as u32);
        let buffers = Buffers::new(&self.fabric, ports, (count, BUFFER), Rights::empty())?;
        self.chunks.push(buffers);
        self.places.extend((0..count).map(|index| (chunk, index)));
        Ok(())
    }

    #[inline(always)]
    pub fn count(&self) -> u32 {
        self.places.len() as u32
    }

    #[inline(always)]
    pub fn can_grow(&self) -> bool {
        self.count() < self.most
    }

    /// Doubles the pool as far as it may, and returns the new numbers. After a failure it keeps its size.
    #[cold]
    pub fn grow(&mut self) -> Range<u32> {
        let before = self.count();
        if let Err(cause) = self.add(before.min(self.most - before)) {
            ucs::log!(INFO, "going on with {before} RDMA buffers: {cause}");
            self.most = before;
        }
        before..self.count()
    }

    /// The buffer with this number, which must exist, and its key.
    #[inline(always)]
    pub fn get(&self, number: u32) -> (ViewMut<'_>, &MemoryKey) {
        let (chunk, index) = self.places[number as usize];
        let chunk = &self.chunks[chunk as usize];
        (chunk.get(index), &chunk.key)
    }
}
