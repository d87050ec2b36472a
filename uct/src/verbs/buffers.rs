//! Registered buffers of one size, for frames and bcopy transfers.

use super::{Fabric, sys};
use crate::{MAX_RAILS, MemoryKey, Registration, lock_memory};
use std::ops::Range;
use std::ptr::NonNull;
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

/// [`BUFFER`] bytes of a pool, which the devices know by their own address.
pub(super) struct Buffer {
    start: *mut u8,
    keys: [u32; MAX_RAILS],
}

// SAFETY: it moves with the pool that owns its bytes.
unsafe impl Send for Buffer {}

impl Buffer {
    #[inline(always)]
    pub fn bytes(&self) -> ViewMut<'_> {
        // SAFETY: it is borrowed from the pool, which keeps the pages.
        unsafe { ViewMut::from_raw(self.start, BUFFER) }
    }

    /// Its first `len` bytes, for the device of `port`.
    #[inline(always)]
    pub fn piece(&self, len: usize, port: usize) -> sys::ibv_sge {
        sys::ibv_sge {
            addr: self.start as u64,
            length: len.min(BUFFER) as u32,
            lkey: self.keys[port % MAX_RAILS],
        }
    }
}

/// A buffer that its pool has lent.
#[derive(Clone, Copy)]
pub(super) struct Bounce(NonNull<Buffer>);

// SAFETY: it moves with its pool.
unsafe impl Send for Bounce {}

impl std::ops::Deref for Bounce {
    type Target = Buffer;

    #[inline(always)]
    fn deref(&self) -> &Buffer {
        // SAFETY: the pool outlives its use, and never moves or changes a buffer.
        unsafe { self.0.as_ref() }
    }
}

/// Numbered buffers, of which more are made as they are needed.
pub(super) struct BufferPool {
    chunks: Vec<Buffers>,
    /// It has room for the most from the start.
    places: Vec<Buffer>,
    most: u32,
    fabric: Arc<Fabric>,
    ports: Range<usize>,
}

impl BufferPool {
    pub fn new(fabric: &Arc<Fabric>, ports: Range<usize>, first: u32, most: u32) -> Result<Self> {
        let mut pool = Self {
            chunks: Vec::new(),
            places: Vec::with_capacity(most as usize),
            most,
            fabric: fabric.clone(),
            ports,
        };
        pool.add(first.min(most)).map(|()| pool)
    }

    fn add(&mut self, count: u32) -> Result<()> {
        let ports = self.ports.clone();
        let buffers = Buffers::new(&self.fabric, ports, (count, BUFFER), Rights::empty())?;
        self.places.extend((0..count).map(|index| Buffer {
            start: buffers.get(index).as_ptr(),
            keys: buffers.key.rails,
        }));
        self.chunks.push(buffers);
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

    /// # Safety
    /// The pool outlives the use of what this returns.
    pub unsafe fn lend(&self, number: u32) -> Bounce {
        Bounce(self.get(number).into())
    }

    /// The buffer with this number, which must exist.
    #[inline(always)]
    pub fn get(&self, number: u32) -> &Buffer {
        &self.places[number as usize]
    }

    /// # Safety
    /// It exists.
    #[inline(always)]
    pub unsafe fn get_unchecked(&self, number: u32) -> &Buffer {
        // SAFETY: the caller's promise.
        unsafe { self.places.get_unchecked(number as usize) }
    }
}
