//! The caller's side of an operation: one range, a list of ranges, or pack and unpack callbacks.

use crate::plan::MOST_STAGED;
use std::ptr::NonNull;
use ucs::{Result, View, ViewMut, error};
use uct::Incoming;

const LARGEST_UNPACK: usize = 1 << 20;

/// Produces the bytes of a message, for data that is not laid out as it travels.
///
/// It runs inside the worker, so calls on that worker fail with `Busy` meanwhile.
pub trait Pack {
    /// How many bytes the message has.
    fn packed_len(&self) -> usize;

    /// Writes the bytes from `offset` to the start of `out`, and returns how many: at least one,
    /// but not necessarily all that fit. An offset may be asked for again.
    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<usize>;

    /// [`Pack::pack`] into memory that a peer can write, and that therefore can be no slice. Zero asks for that call instead.
    #[doc(hidden)]
    fn pack_in_place(&mut self, _offset: usize, _out: ViewMut<'_>) -> usize {
        0
    }
}

/// Takes the bytes of a message. It runs inside the worker, as [`Pack`] does.
pub trait Unpack {
    /// The most bytes that it takes.
    fn capacity(&self) -> usize;

    /// Takes the bytes at `offset`. Pieces come in order.
    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<()>;

    /// [`Unpack::unpack`] from memory that a peer can write. `None` asks for that call instead.
    #[doc(hidden)]
    fn unpack_in_place(&mut self, _offset: usize, _bytes: View<'_>) -> Option<Result<()>> {
        None
    }
}

/// One range of a scatter-gather list, laid out as C's `struct iovec`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Span {
    /// The first byte. With no bytes it may be null.
    pub start: *mut u8,
    /// How many bytes.
    pub len: usize,
}
static_assertions::assert_eq_size!(Span, libc::iovec);

/// Every field is a word, so that a copy is never made in smaller pieces.
#[derive(Clone, Copy, Debug)]
#[repr(usize)]
enum Shape {
    Flat(*mut u8),
    /// The first span, and the index of the current one with the byte at which it begins.
    List(*const Span, usize, usize),
    Packed(NonNull<dyn Pack>),
    Unpacked(NonNull<dyn Unpack>),
}

/// Borrows the caller's data without a lifetime. Making one is the unsafe step: what it points to
/// must stay valid until every operation that was given it has completed. A source is only read; a
/// destination must not be referenced meanwhile.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    shape: Shape,
    len: usize,
}

/// Where lists are gathered and callbacks pack. It remembers what it holds, so that a fragment that
/// found no room is not packed again on every turn.
#[derive(Default)]
pub(crate) struct Scratch {
    bytes: Vec<u8>,
    holds: Option<((u64, usize), usize)>,
}

impl Scratch {
    pub fn room(&mut self, len: usize) -> &mut [u8] {
        self.holds = None;
        if self.bytes.len() < len {
            self.bytes.resize(len, 0);
        }
        &mut self.bytes[..len]
    }

    /// `first` and then `second`, as one range.
    pub fn join(&mut self, first: View<'_>, second: &[u8]) -> View<'_> {
        let room = self.room(first.len() + second.len());
        ViewMut::from(&mut *room).copy_from(first);
        room[first.len()..].copy_from_slice(second);
        View::from(&*room)
    }
}

impl Buffer {
    /// No bytes.
    pub const EMPTY: Self = Self {
        shape: Shape::Flat(std::ptr::dangling_mut()),
        len: 0,
    };

    /// `len` bytes at `start`, which may be null if there are none.
    ///
    /// # Safety
    /// See [`Buffer`].
    #[inline]
    pub unsafe fn flat(start: *const u8, len: usize) -> Self {
        let shape = Shape::Flat(start.cast_mut());
        Self { shape, len }
    }

    /// The ranges of `spans`, one after another.
    ///
    /// # Safety
    /// See [`Buffer`]; it holds for the list itself too, which must not change.
    pub unsafe fn list(spans: &[Span]) -> Result<Self> {
        let add = |sum: isize, span: &Span| sum.checked_add_unsigned(span.len);
        let too_long = || {
            error!(
                InvalidInput,
                "the scatter-gather list is longer than memory"
            )
        };
        let (shape, len) = match spans {
            [] => return Ok(Self::EMPTY),
            [only] => (Shape::Flat(only.start), only.len),
            _ => {
                let len = spans.iter().try_fold(0, add).ok_or_else(too_long)?;
                (Shape::List(spans.as_ptr(), 0, 0), len as usize)
            }
        };
        Ok(Self { shape, len })
    }

    /// A source of `len` bytes that `packer` produces.
    ///
    /// # Safety
    /// See [`Buffer`]; nobody else may use `packer` meanwhile.
    pub unsafe fn packed(packer: NonNull<dyn Pack>, len: usize) -> Self {
        let shape = Shape::Packed(packer);
        Self { shape, len }
    }

    /// A destination for up to `len` bytes that `unpacker` takes.
    ///
    /// # Safety
    /// As [`Buffer::packed`].
    pub unsafe fn unpacked(unpacker: NonNull<dyn Unpack>, len: usize) -> Self {
        let shape = Shape::Unpacked(unpacker);
        Self { shape, len }
    }

    /// How many bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its first `most` bytes.
    #[must_use]
    pub fn limited(self, most: usize) -> Self {
        let len = self.len.min(most);
        Self { len, ..self }
    }

    pub(crate) fn has_callbacks(&self) -> bool {
        matches!(self.shape, Shape::Packed(_) | Shape::Unpacked(_))
    }

    /// All of it, if it is one range. Only a destination may be written through the result.
    #[inline(always)]
    pub(crate) fn as_flat<'a>(&self) -> Option<ViewMut<'a>> {
        match self.shape {
            // SAFETY: the maker of the buffer vouched for the range, until the operation completes.
            Shape::Flat(start) => Some(unsafe { ViewMut::from_raw(start, self.len) }),
            _ => None,
        }
    }

    /// The unbroken memory from `offset` on; nothing at the end, or behind callbacks.
    pub(crate) fn run<'a>(&mut self, offset: usize) -> ViewMut<'a> {
        let (start, len, skip) = match &mut self.shape {
            Shape::Flat(start) => (*start, self.len, offset),
            Shape::List(first, current, base) if offset < self.len => {
                if offset < *base {
                    (*current, *base) = (0, 0);
                }
                loop {
                    // SAFETY: the spans add up to more than `offset`, so the walk ends inside the list.
                    let span = unsafe { *first.add(*current) };
                    if offset - *base < span.len {
                        break (span.start, span.len, offset - *base);
                    }
                    (*current, *base) = (*current + 1, *base + span.len);
                }
            }
            _ => (std::ptr::dangling_mut(), 0, 0),
        };
        // SAFETY: the maker of the buffer vouched for the span, until the operation completes.
        unsafe { ViewMut::from_raw(start, len) }.skip(skip)
    }

    /// Up to `most` bytes from `offset`, in place or in `scratch`; at least one, if any are left.
    /// `owner` tells this buffer from others that use the same scratch.
    #[inline]
    pub(crate) fn read<'a>(
        &mut self,
        offset: usize,
        most: usize,
        owner: u64,
        scratch: &'a mut Scratch,
    ) -> Result<View<'a>> {
        let len = most.min(self.len.saturating_sub(offset));
        let run = self.run(offset).view();
        if run.len() >= len.min(MOST_STAGED) {
            Ok(run.take(len))
        } else {
            self.stage(offset, len.min(MOST_STAGED), owner, scratch)
        }
    }

    /// What packs its bytes from `offset` on straight into a lane's buffer, unless `scratch` has them already.
    #[inline]
    pub(crate) fn packer(
        &self,
        offset: usize,
        owner: u64,
        scratch: &Scratch,
    ) -> Option<impl FnMut(ViewMut<'_>) -> usize + use<>> {
        let Shape::Packed(mut packer) = self.shape else {
            return None;
        };
        let is_staged = scratch.holds.is_some_and(|it| it.0 == (owner, offset));
        (!is_staged).then_some(move |to: ViewMut<'_>| {
            // SAFETY: the maker of the buffer gave us sole use of the packer.
            let packed = contained(|| Ok(unsafe { packer.as_mut() }.pack_in_place(offset, to)));
            // The attempt in `stage` that follows a zero reports what is wrong.
            packed.ok().filter(|&len| len <= to.len()).unwrap_or(0)
        })
    }

    fn stage<'a>(
        &mut self,
        offset: usize,
        len: usize,
        owner: u64,
        scratch: &'a mut Scratch,
    ) -> Result<View<'a>> {
        let staged = match (scratch.holds, self.shape) {
            (Some((place, staged)), _) if place == (owner, offset) && staged <= len => staged,
            (_, Shape::Packed(mut packer)) => {
                // SAFETY: the maker of the buffer gave us sole use of the packer.
                contained(|| unsafe { packer.as_mut() }.pack(offset, scratch.room(len)))?
            }
            _ => self.gather(offset, scratch.room(len).into()),
        };
        if !(1..=len).contains(&staged) {
            return Err(error!(
                InvalidInput,
                "the pack callback gave {staged} bytes when asked for 1 to {len}"
            ));
        }
        scratch.holds = Some(((owner, offset), staged));
        Ok(View::from(&scratch.bytes[..staged]))
    }

    /// Copies from `offset` on until `to` is full or the memory ends, and returns how much.
    pub(crate) fn gather(&mut self, offset: usize, to: ViewMut<'_>) -> usize {
        let mut done = 0;
        while let copied @ 1.. = to.skip(done).stream_from(self.run(offset + done).view()) {
            done += copied;
        }
        done
    }

    /// Adds its first `len` bytes to `bytes`. It has no callbacks.
    pub(crate) fn append_to(mut self, len: usize, bytes: &mut Vec<u8>) {
        let mut done = 0;
        while let Some(run) = Some(self.run(done).take(len - done)).filter(|it| !it.is_empty()) {
            run.view().append_to(bytes);
            done += run.len();
        }
    }

    /// Stores as much of `from` at `offset` as fits.
    #[inline(always)]
    pub(crate) fn write(
        &mut self,
        offset: usize,
        from: View<'_>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        match self.as_flat() {
            Some(to) => {
                to.skip(offset).copy_from(from);
                Ok(())
            }
            None => self.scatter(offset, from.len(), &mut Arrived::new(from), scratch),
        }
    }

    /// Stores at `offset` up to `most` bytes of `body`, as far as they fit and have arrived.
    /// They belong to a transfer that is known to have `total` bytes, or more.
    #[inline(always)]
    pub(crate) fn fill(
        &mut self,
        (offset, most): (usize, usize),
        total: usize,
        body: &mut impl Incoming,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let Some(to) = self.as_flat() else {
            return self.scatter(offset, most, body, scratch);
        };
        let to = to.skip(offset).take(most.min(body.remaining()));
        match ucs::outgrows_cache(total)
            .then(|| body.in_place(to.len()))
            .flatten()
        {
            Some(bytes) => _ = to.copy_past_cache(bytes),
            None if to.is_empty() => {}
            None => _ = body.read(to),
        }
        Ok(())
    }

    fn scatter(
        &mut self,
        offset: usize,
        most: usize,
        body: &mut dyn Incoming,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let most = most.min(body.remaining());
        let (mut at, end) = (offset, offset + most.min(self.len.saturating_sub(offset)));
        while at < end {
            let (wanted, got) = if let Shape::Unpacked(mut unpacker) = self.shape {
                let wanted = (end - at).min(LARGEST_UNPACK);
                // SAFETY: the maker of the buffer gave us sole use of the unpacker.
                let unpacker = unsafe { unpacker.as_mut() };
                let got = contained(|| unpack(unpacker, (at, wanted), body, scratch))?;
                (wanted, got)
            } else {
                let run = self.run(at).take(end - at);
                if run.is_empty() {
                    return Err(error!(InvalidInput, "a buffer that packs cannot receive"));
                }
                (run.len(), body.read(run))
            };
            if got < wanted {
                break;
            }
            at += got;
        }
        Ok(())
    }
}

/// Unpacks what has arrived of the next `len` bytes, and returns how much that was.
fn unpack(
    unpacker: &mut dyn Unpack,
    (offset, len): (usize, usize),
    body: &mut dyn Incoming,
    scratch: &mut Scratch,
) -> Result<usize> {
    let arrived = body.in_place(len);
    if let Some(result) = arrived.and_then(|bytes| unpacker.unpack_in_place(offset, bytes)) {
        return result.map(|()| len);
    }
    let room = scratch.room(len);
    let got = match arrived {
        Some(bytes) => ViewMut::from(&mut *room).copy_from(bytes),
        None => body.read((&mut *room).into()).min(len),
    };
    if got > 0 {
        unpacker.unpack(offset, &room[..got])?;
    }
    Ok(got)
}

/// A callback's panic fails its request, instead of unwinding through the core.
fn contained<T>(callback: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(callback))
        .unwrap_or_else(|_| Err(error!(InvalidInput, "a pack or unpack callback panicked")))
}

/// A body that is all here, read the way that a zcopy body is.
pub(crate) struct Arrived<'a> {
    rest: View<'a>,
    len: usize,
}

impl<'a> Arrived<'a> {
    #[inline]
    pub fn new(body: View<'a>) -> Self {
        let len = body.len();
        Self { rest: body, len }
    }
}

impl Incoming for Arrived<'_> {
    #[inline(always)]
    fn offset(&self) -> usize {
        self.len - self.rest.len()
    }

    #[inline(always)]
    fn remaining(&self) -> usize {
        self.rest.len()
    }

    #[inline(always)]
    fn read(&mut self, to: ViewMut<'_>) -> usize {
        let len = to.copy_from(self.rest);
        self.rest = self.rest.skip(len);
        len
    }

    fn read_list(&mut self, to: &[ViewMut<'_>]) -> usize {
        let read = |(index, &range)| {
            to.get(index + 1)
                .inspect(|next: &&ViewMut<'_>| next.prefetch());
            self.read(range)
        };
        to.iter().enumerate().map(read).sum()
    }

    fn in_place(&mut self, len: usize) -> Option<View<'_>> {
        let bytes = Some(self.rest.take(len)).filter(|it| it.len() == len)?;
        self.rest = self.rest.skip(len);
        Some(bytes)
    }

    #[inline(always)]
    fn discard(&mut self) {
        self.rest = View::EMPTY;
    }
}

/// A zcopy body, for code that is generic so that a whole one needs no dynamic call.
pub(crate) struct Piece<'a>(pub &'a mut dyn Incoming);

impl Incoming for Piece<'_> {
    fn offset(&self) -> usize {
        self.0.offset()
    }

    fn remaining(&self) -> usize {
        self.0.remaining()
    }

    fn read(&mut self, to: ViewMut<'_>) -> usize {
        self.0.read(to)
    }

    fn read_list(&mut self, to: &[ViewMut<'_>]) -> usize {
        self.0.read_list(to)
    }

    fn discard(&mut self) {
        self.0.discard();
    }
}

/// Appends what has arrived of `body` to `bytes`, within its capacity, and returns how much.
pub(crate) fn append(bytes: &mut Vec<u8>, body: &mut impl Incoming) -> usize {
    append_at_most(usize::MAX, bytes, body)
}

/// [`append`] for up to `most` bytes.
pub(crate) fn append_at_most(most: usize, bytes: &mut Vec<u8>, body: &mut impl Incoming) -> usize {
    let start = bytes.len();
    let room = body.remaining().min(bytes.capacity() - start).min(most);
    // SAFETY: the range is spare capacity, which the view lets the lane write but we never read
    // beyond what it reports.
    let spare = unsafe { ViewMut::from_raw(bytes.as_mut_ptr().add(start), room) };
    let got = body.read(spare).min(room);
    // SAFETY: `Incoming::read` wrote that many bytes, as the unsafe `Lane` trait vouches.
    unsafe { bytes.set_len(start + got) };
    got
}
