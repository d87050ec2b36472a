//! Byte ranges that a peer may change at any moment. They offer copies and never a slice.

use crate::copy::{self, Use};
use std::marker::PhantomData;

/// Bytes that stay readable for `'a`, but whose values may change between two reads.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    start: *const u8,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> View<'a> {
    /// No bytes.
    pub const EMPTY: Self = Self {
        start: std::ptr::dangling(),
        len: 0,
        borrow: PhantomData,
    };

    /// # Safety
    /// `len` bytes at `start` must stay mapped and readable for `'a`. With no bytes, any pointer will do.
    #[inline]
    pub const unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        Self {
            start,
            len,
            borrow: PhantomData,
        }
    }

    /// The first byte's address.
    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.start
    }

    /// How many bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The first `len` bytes, or all if there are fewer.
    #[inline]
    pub fn take(self, len: usize) -> Self {
        let len = len.min(self.len);
        Self { len, ..self }
    }

    /// What follows the first `len` bytes, which may be nothing.
    #[inline]
    pub fn skip(self, len: usize) -> Self {
        let len = len.min(self.len);
        Self {
            start: self.start.wrapping_add(len),
            len: self.len - len,
            ..self
        }
    }

    /// Adds a copy to the end of `out`.
    #[inline(always)]
    pub fn append_to(self, out: &mut Vec<u8>) {
        out.reserve(self.len);
        // SAFETY: the spare capacity holds `len` bytes, which the copy initialises.
        unsafe {
            let end = out.as_mut_ptr().add(out.len());
            copy::bytes(self.start, end, self.len, Use::Shared);
            out.set_len(out.len() + self.len);
        }
    }

    /// Hints that its first bytes are about to be read.
    #[inline(always)]
    pub fn prefetch(self) {
        copy::prefetch(self.start, self.len);
    }

    /// A copy of the bytes.
    pub fn to_vec(self) -> Vec<u8> {
        let mut out = Vec::new();
        self.append_to(&mut out);
        out
    }
}

impl<'a> From<&'a [u8]> for View<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: the slice is borrowed for `'a`.
        unsafe { Self::from_raw(bytes.as_ptr(), bytes.len()) }
    }
}

/// Bytes that stay writable for `'a`, and that others may read or write meanwhile.
#[derive(Clone, Copy, Debug)]
pub struct ViewMut<'a> {
    view: View<'a>,
}

impl<'a> ViewMut<'a> {
    /// # Safety
    /// `len` bytes at `start` must stay mapped, readable and writable for `'a`, with no Rust
    /// reference to them in use. With no bytes, any pointer will do.
    #[inline]
    pub const unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        // SAFETY: the caller vouches that the bytes are readable too.
        let view = unsafe { View::from_raw(start, len) };
        Self { view }
    }

    /// The first byte's address.
    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.view.start.cast_mut()
    }

    /// The same bytes, for reading.
    #[inline]
    pub fn view(self) -> View<'a> {
        self.view
    }

    /// How many bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.view.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.view.is_empty()
    }

    /// The first `len` bytes, or all if there are fewer.
    #[inline]
    pub fn take(self, len: usize) -> Self {
        let view = self.view.take(len);
        Self { view }
    }

    /// What follows the first `len` bytes, which may be nothing.
    #[inline]
    pub fn skip(self, len: usize) -> Self {
        let view = self.view.skip(len);
        Self { view }
    }

    /// Copies as much of `from` as fits, and returns how much that was. The two may overlap.
    #[inline(always)]
    pub fn copy_from(self, from: View<'_>) -> usize {
        self.copy(from, Use::Shared)
    }

    /// Hints that its first bytes are about to be written.
    #[doc(hidden)]
    #[inline]
    pub fn prefetch(self) {
        let lines = (0..self.len().min(copy::PREFETCH)).step_by(64);
        lines.for_each(|at| copy::prefetch_for_write(self.skip(at).as_ptr()));
    }

    /// [`ViewMut::copy_from`] that leaves the bytes in memory rather than in this CPU's cache.
    pub fn copy_past_cache(self, from: View<'_>) -> usize {
        self.copy(from, Use::PastCache)
    }

    /// [`ViewMut::copy_from`] for a transfer that may exceed the cache: a huge one bypasses it.
    #[inline(always)]
    pub fn stream_from(self, from: View<'_>) -> usize {
        self.copy(from, Use::Private)
    }

    /// [`ViewMut::stream_from`] for a transfer of `total` bytes in many pieces.
    #[doc(hidden)]
    #[inline]
    pub fn stream_all(pieces: impl Iterator<Item = (Self, View<'a>)>, total: usize) {
        let usage = match copy::outgrows_cache(total) {
            true => Use::Streaming,
            false => Use::Private,
        };
        let mut pieces = pieces.peekable();
        while let Some((to, from)) = pieces.next() {
            // The CPU cannot foresee where the next one lies.
            if let Some(&(to, from)) = pieces.peek() {
                from.prefetch();
                // Only whole lines can go past the cache.
                let end = to.as_ptr().wrapping_add(to.len());
                for edge in [to.as_ptr(), end] {
                    if usage == Use::Private || !edge.addr().is_multiple_of(64) {
                        copy::prefetch_for_write(edge);
                    }
                }
            }
            to.copy(from, usage);
        }
        copy::end_streaming();
    }

    #[inline(always)]
    fn copy(self, from: View<'_>, usage: Use) -> usize {
        let len = self.len().min(from.len);
        // SAFETY: both views are valid for `len` bytes.
        unsafe { copy::bytes(from.start, self.as_ptr(), len, usage) };
        len
    }
}

impl<'a> From<&'a mut [u8]> for ViewMut<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the slice is borrowed exclusively for `'a`.
        unsafe { Self::from_raw(bytes.as_mut_ptr(), bytes.len()) }
    }
}
