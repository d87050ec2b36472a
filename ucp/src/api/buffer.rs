//! What operations read from and write into: borrowed for blocking calls and scopes, owned for requests.

use crate::raw::{Buffer, Span};
use crate::{Pack, Region, Result, Unpack};
use std::io::{IoSlice, IoSliceMut};
use std::marker::PhantomData;
use std::mem::transmute;
use std::ops::RangeBounds;
use std::ptr::NonNull;
use std::sync::Arc;

/// Borrowed bytes to send: a slice, a list of them, part of a region, or a [`Pack`]er.
#[derive(Debug)]
pub struct Source<'a>(Buffer, PhantomData<&'a mut ()>);

/// A borrowed place to receive into: a slice, a list of them, part of a region, or an [`Unpack`]er.
#[derive(Debug)]
pub struct Destination<'a>(Buffer, PhantomData<&'a mut ()>);

/// # Safety
/// `T` is laid out as [`Span`], and the list and its ranges outlive every use of the result.
unsafe fn list<T>(spans: &[T]) -> Buffer {
    let start = spans.as_ptr().cast::<Span>();
    // SAFETY: the caller's promise.
    let list = unsafe { Buffer::list(std::slice::from_raw_parts(start, spans.len())) };
    list.expect("the list has more than 2^63 bytes")
}

impl<'a> Source<'a> {
    /// The bytes that `packer` produces. Messages take this; puts do not.
    pub fn packed(packer: &'a mut (dyn Pack + Send + 'a)) -> Self {
        let len = packer.packed_len();
        // SAFETY: only the lifetime is erased, and the result keeps the borrow.
        let buffer = unsafe { Buffer::packed(transmute::<&mut dyn Pack, NonNull<_>>(packer), len) };
        Self(buffer, PhantomData)
    }

    /// The caller must end the operation within `'a`.
    #[inline(always)]
    pub(super) fn raw(self) -> Buffer {
        self.0
    }
}

impl<'a> Destination<'a> {
    /// Hands the bytes to `unpacker`. Messages take this; gets do not.
    pub fn unpacked(unpacker: &'a mut (dyn Unpack + Send + 'a)) -> Self {
        let len = unpacker.capacity();
        // SAFETY: only the lifetime is erased, and the result keeps the borrow.
        unsafe {
            let unpacker = transmute::<&mut dyn Unpack, NonNull<dyn Unpack>>(unpacker);
            Self(Buffer::unpacked(unpacker, len), PhantomData)
        }
    }

    /// The caller must end the operation within `'a`.
    #[inline(always)]
    pub(super) fn raw(self) -> Buffer {
        self.0
    }
}

macro_rules! from_bytes {
    ($([$($generics:tt)*] $bytes:ty),+) => {$(
        impl<'a, $($generics)*> From<&'a $bytes> for Source<'a> {
            #[inline(always)]
            fn from(bytes: &'a $bytes) -> Self {
                // SAFETY: the bytes are borrowed for `'a`, and no operation outlives that.
                Self(unsafe { Buffer::flat(bytes.as_ptr(), bytes.len()) }, PhantomData)
            }
        }

        impl<'a, $($generics)*> From<&'a mut $bytes> for Destination<'a> {
            #[inline(always)]
            fn from(bytes: &'a mut $bytes) -> Self {
                let len = bytes.len();
                // SAFETY: the bytes are borrowed exclusively for `'a`.
                Self(unsafe { Buffer::flat(bytes.as_mut_ptr(), len) }, PhantomData)
            }
        }
    )+};
}
from_bytes!([] [u8], [const N: usize] [u8; N], [] Vec<u8>);

impl<'a> From<&'a str> for Source<'a> {
    fn from(text: &'a str) -> Self {
        text.as_bytes().into()
    }
}

impl<'a> From<&'a [IoSlice<'_>]> for Source<'a> {
    fn from(slices: &'a [IoSlice<'_>]) -> Self {
        // SAFETY: `IoSlice` is an `iovec`, and all of it is borrowed for `'a`.
        Self(unsafe { list(slices) }, PhantomData)
    }
}

impl<'a> From<&'a mut [IoSliceMut<'_>]> for Destination<'a> {
    fn from(slices: &'a mut [IoSliceMut<'_>]) -> Self {
        // SAFETY: `IoSliceMut` is an `iovec`, and all of it is borrowed exclusively for `'a`.
        Self(unsafe { list(slices) }, PhantomData)
    }
}

/// Part of a region as the local side of an operation. On RDMA lanes it is registered already.
#[derive(Clone, Debug)]
pub struct RegionPart {
    region: Region,
    offset: usize,
    len: usize,
}

impl Region {
    /// Part of it, to send from or receive into. The part keeps the region mapped.
    pub fn part(&self, range: impl RangeBounds<usize>) -> Result<RegionPart> {
        self.resolve(range).map(|(offset, len)| RegionPart {
            region: self.clone(),
            offset,
            len,
        })
    }
}

impl<'a> From<&'a RegionPart> for Source<'a> {
    fn from(part: &'a RegionPart) -> Self {
        let start = part.region.as_ptr().wrapping_add(part.offset);
        // SAFETY: the range lies in a region that the part keeps mapped.
        Self(unsafe { Buffer::flat(start, part.len) }, PhantomData)
    }
}

impl<'a> From<&'a RegionPart> for Destination<'a> {
    #[inline]
    fn from(part: &'a RegionPart) -> Self {
        // A region is never borrowed as a slice, so it can be written through a shared reference.
        Self(Source::from(part).0, PhantomData)
    }
}

/// A value that a request can own and send from.
///
/// # Safety
/// What [`OwnedSource::source`] returns must stay valid and unchanged when the value is moved or
/// leaked, until the value is next used or dropped.
pub unsafe trait OwnedSource: Send + 'static {
    /// Its bytes.
    fn source(&mut self) -> Source<'_>;
}

/// A value that a request can own and receive into.
///
/// # Safety
/// As [`OwnedSource`].
pub unsafe trait OwnedDestination: Send + 'static {
    /// Its room. For a vector that is its length, which does not change.
    fn destination(&mut self) -> Destination<'_>;
}

macro_rules! owned {
    ($trait:ident::$method:ident -> $output:ident: $($type:ty = |$this:ident| $bytes:expr),+) => {$(
        // SAFETY: the bytes lie outside the value, where moving it leaves them.
        unsafe impl $trait for $type {
            #[inline]
            fn $method(&mut self) -> $output<'_> {
                let $this = self;
                $bytes.into()
            }
        }
    )+};
}
owned!(OwnedSource::source -> Source: Vec<u8> = |v| &*v, String = |s| s.as_str(), Arc<[u8]> = |a| &a[..],
    &'static [u8] = |s| *s, RegionPart = |p| &*p, Vectored = |v| Source(v.buffer(), PhantomData));
owned!(OwnedDestination::destination -> Destination: Vec<u8> = |v| v, RegionPart = |p| &*p,
    Vectored = |v| Destination(v.buffer(), PhantomData));

/// A scatter-gather list that a request can own.
#[derive(Debug)]
pub struct Vectored {
    buffers: Vec<Vec<u8>>,
    spans: Vec<Span>,
}

// SAFETY: the spans point only into `buffers`.
unsafe impl Send for Vectored {}

impl Vectored {
    /// The buffers, one after another.
    pub fn new(buffers: Vec<Vec<u8>>) -> Self {
        let spans = Vec::new();
        Self { buffers, spans }
    }

    /// Gives the buffers back.
    pub fn into_inner(self) -> Vec<Vec<u8>> {
        self.buffers
    }

    fn buffer(&mut self) -> Buffer {
        self.spans.clear();
        for buffer in &mut self.buffers {
            let (start, len) = (buffer.as_mut_ptr(), buffer.len());
            self.spans.push(Span { start, len });
        }
        // SAFETY: the list and its ranges are on the heap, and belong to `self`.
        unsafe { list(&self.spans) }
    }
}

/// A [`Pack`]er or [`Unpack`]er that a request can own.
#[derive(Debug)]
pub struct Packed<T>(Vec<T>);

impl<T> Packed<T> {
    /// Moves it to the heap, where it stays put.
    pub fn new(value: T) -> Self {
        Self(vec![value])
    }

    /// Gives it back.
    pub fn into_inner(mut self) -> T {
        self.0.remove(0)
    }
}

// SAFETY: the packer is on the heap, where moving the vector leaves it.
unsafe impl<T: Pack + Send + 'static> OwnedSource for Packed<T> {
    fn source(&mut self) -> Source<'_> {
        Source::packed(&mut self.0[0])
    }
}

// SAFETY: as for `OwnedSource`.
unsafe impl<T: Unpack + Send + 'static> OwnedDestination for Packed<T> {
    fn destination(&mut self) -> Destination<'_> {
        Destination::unpacked(&mut self.0[0])
    }
}
