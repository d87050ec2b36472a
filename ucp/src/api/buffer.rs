//! What operations read from and write into: borrowed for blocking calls and scopes, owned for requests.

use crate::memory::region::read_only;
use crate::raw::{Buffer, Span};
use crate::{Pack, Pod, Region, Result, Unpack};
use bytemuck::{cast_slice, cast_slice_mut};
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

impl<'a> From<&'a [u8]> for Source<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: the bytes are borrowed for `'a`, and no operation outlives that.
        let buffer = unsafe { Buffer::flat(bytes.as_ptr(), bytes.len()) };
        Self(buffer, PhantomData)
    }
}

impl<'a> From<&'a mut [u8]> for Destination<'a> {
    #[inline(always)]
    fn from(bytes: &'a mut [u8]) -> Self {
        let len = bytes.len();
        // SAFETY: the bytes are borrowed exclusively for `'a`.
        let buffer = unsafe { Buffer::flat(bytes.as_mut_ptr(), len) };
        Self(buffer, PhantomData)
    }
}

/// Elements of any [`Pod`] type as a buffer: a borrowed slice, array or vector, or for a request a
/// `Vec<T>`, `Box<[T]>` or `Arc<[T]>`. They travel in host byte order, and lengths still count bytes.
///
/// ```
/// use ucp::Typed;
///
/// let worker = ucp::Context::new()?.worker()?;
/// let receive = worker.start_recv(1, Typed(vec![0.0; 2]));
/// worker.connect(worker.address())?.send(1, Typed(&[0.5, 1.5]))?;
/// assert_eq!(receive.wait().1.0, [0.5, 1.5]);
/// # Ok::<(), ucp::Error>(())
/// ```
///
/// A request cannot borrow:
///
/// ```compile_fail,E0277
/// # fn f(worker: ucp::Worker) {
/// let mut values = [0.0; 2];
/// worker.start_recv(1, ucp::Typed(&mut values));
/// # }
/// ```
///
/// And a peer may send any bits:
///
/// ```compile_fail,E0277
/// # fn f(worker: ucp::Worker) {
/// worker.recv(1, ucp::Typed(&mut [true; 2]));
/// # }
/// ```
// Without the wrapper, the elements of `&[1, 2, 3]` would no longer be inferred to be bytes.
#[derive(Clone, Copy, Debug)]
pub struct Typed<B>(pub B);

macro_rules! borrowed {
    ($buffer:ident: $([$($generics:tt)*] $type:ty = |$this:ident| $bytes:expr),+) => {$(
        impl<'a, $($generics)*> From<$type> for $buffer<'a> {
            #[inline(always)]
            fn from($this: $type) -> Self {
                $bytes.into()
            }
        }
    )+};
}
borrowed!(Source: [const N: usize] &'a [u8; N] = |a| &a[..], [] &'a Vec<u8> = |v| &v[..],
    [] &'a Box<[u8]> = |b| &b[..], [] &'a Arc<[u8]> = |a| &a[..], [] &'a Arc<Vec<u8>> = |a| &a[..],
    [] &'a str = |s| s.as_bytes(), [] &'a String = |s| s.as_bytes(),
    [T: Pod] Typed<&'a [T]> = |t| cast_slice::<T, u8>(t.0),
    [T: Pod, const N: usize] Typed<&'a [T; N]> = |t| Typed(&t.0[..]),
    [T: Pod] Typed<&'a Vec<T>> = |t| Typed(&t.0[..]), [T: Pod] Typed<&'a Box<[T]>> = |t| Typed(&t.0[..]));
borrowed!(Destination: [const N: usize] &'a mut [u8; N] = |a| &mut a[..], [] &'a mut Vec<u8> = |v| &mut v[..],
    [] &'a mut Box<[u8]> = |b| &mut b[..], [T: Pod] Typed<&'a mut [T]> = |t| cast_slice_mut::<T, u8>(t.0),
    [T: Pod, const N: usize] Typed<&'a mut [T; N]> = |t| Typed(&mut t.0[..]),
    [T: Pod] Typed<&'a mut Vec<T>> = |t| Typed(&mut t.0[..]),
    [T: Pod] Typed<&'a mut Box<[T]>> = |t| Typed(&mut t.0[..]));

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
        struct Refusal;
        impl Unpack for Refusal {
            fn capacity(&self) -> usize {
                usize::MAX
            }

            fn unpack(&mut self, _: usize, _: &[u8]) -> Result<()> {
                Err(read_only())
            }
        }
        match part.region.check_writable() {
            // A region is never borrowed as a slice, so it can be written through a shared reference.
            Ok(()) => Self(Source::from(part).0, PhantomData),
            // It has no size, so nothing is allocated.
            Err(_) => Self::unpacked(Box::leak(Box::new(Refusal))),
        }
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
    /// Its room. For a vector or a `BytesMut` that is its length, which does not change.
    fn destination(&mut self) -> Destination<'_>;
}

macro_rules! owned {
    ($trait:ident::$method:ident -> $output:ident: $([$($generics:tt)*] $type:ty = |$this:ident| $bytes:expr),+) => {$(
        // SAFETY: the bytes lie outside the value, where moving it leaves them.
        unsafe impl<$($generics)*> $trait for $type {
            #[inline]
            fn $method(&mut self) -> $output<'_> {
                let $this = self;
                $bytes.into()
            }
        }
    )+};
}
owned!(OwnedSource::source -> Source: [] Vec<u8> = |v| &*v, [] Box<[u8]> = |b| &*b, [] Arc<[u8]> = |a| &*a,
    [] Arc<Vec<u8>> = |a| &*a, [] String = |s| &*s, [] &'static str = |s| *s, [] &'static [u8] = |s| *s,
    [] RegionPart = |p| &*p, [] Vectored = |v| Source(v.buffer(), PhantomData),
    [T: Pod + Send] Typed<Vec<T>> = |t| Typed(&t.0), [T: Pod + Send] Typed<Box<[T]>> = |t| Typed(&t.0),
    [T: Pod + Send + Sync] Typed<Arc<[T]>> = |t| Typed(&t.0[..]));
owned!(OwnedDestination::destination -> Destination: [] Vec<u8> = |v| v, [] Box<[u8]> = |b| b,
    [] RegionPart = |p| &*p, [] Vectored = |v| Destination(v.buffer(), PhantomData),
    [T: Pod + Send] Typed<Vec<T>> = |t| Typed(&mut t.0), [T: Pod + Send] Typed<Box<[T]>> = |t| Typed(&mut t.0));

#[cfg(feature = "bytes")]
const _: () = {
    use bytes::{Bytes, BytesMut};
    borrowed!(Source: [] &'a Bytes = |b| &b[..], [] &'a BytesMut = |b| &b[..]);
    borrowed!(Destination: [] &'a mut BytesMut = |b| &mut b[..]);
    owned!(OwnedSource::source -> Source: [] Bytes = |b| &*b, [] BytesMut = |b| &*b);
    owned!(OwnedDestination::destination -> Destination: [] BytesMut = |b| b);
};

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
