//! Stands in for shared memory under loom, which checks the order of every access to it.

use loom::cell::UnsafeCell;
pub use loom::sync::atomic::{AtomicU64, fence};
use std::sync::Arc;
use ucs::memory::{Mapping, SharedFile};
use ucs::{Result, View, ViewMut, error};

const LINE: usize = 64;

/// Words and bytes are kept apart: the ring never writes a place as one and uses it as the other.
struct Model {
    words: Vec<AtomicU64>,
    bytes: Mapping,
    /// Loom reports an access to one of these that races with a write.
    lines: Vec<UnsafeCell<()>>,
}

// SAFETY: the cells hold nothing, and loom runs one thread at a time.
unsafe impl Sync for Model {}

#[derive(Clone)]
pub struct Area<const SIZE: usize>(Arc<Model>);

impl<const SIZE: usize> Area<SIZE> {
    pub fn model() -> Self {
        Self(Arc::new(Model {
            words: (0..SIZE / 8).map(|_| AtomicU64::new(0)).collect(),
            bytes: Mapping::private(SIZE, None).unwrap(),
            lines: (0..SIZE / LINE).map(|_| UnsafeCell::new(())).collect(),
        }))
    }

    pub fn map(_file: &SharedFile) -> Result<Self> {
        Err(error!(Unsupported, "a model cannot share a file"))
    }

    pub fn word(&self, offset: usize) -> &AtomicU64 {
        &self.0.words[offset / 8]
    }

    fn touch(&self, offset: usize, len: usize, access: fn(&UnsafeCell<()>)) -> ViewMut<'_> {
        let lines = &self.0.lines[offset / LINE..(offset + len).div_ceil(LINE)];
        lines.iter().for_each(access);
        self.0.bytes.view().skip(offset).take(len)
    }

    pub fn write(&self, offset: usize, len: usize) -> ViewMut<'_> {
        self.touch(offset, len, |line| line.with_mut(|_| ()))
    }

    pub fn read(&self, offset: usize, len: usize) -> View<'_> {
        self.touch(offset, len, |line| line.with(|_| ())).view()
    }
}
