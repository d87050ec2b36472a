//! A test's messages in memory, in each shape that `ucp` takes: a slice, a region, or a list.
//!
//! Offsets count the bytes of the messages, whatever gaps a list leaves between them.

use crate::input::Spec;
use crate::measure::{Bytes, buffer};
use smallvec::SmallVec;
use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;
use ucp::{Context, Destination, Region, RegionPart, Result, Source};
use ucs::memory::page_size;

pub enum Buffer {
    /// The bytes, where the messages start in them, and the size of one. They start on a page like
    /// those of a region, so that copies compare.
    Plain(Vec<u8>, usize, usize),
    Registered(Registered),
    Listed(Listed),
}

/// A region, and each message's part of it.
pub struct Registered {
    pub region: Region,
    pub parts: Vec<RegionPart>,
}

impl Registered {
    pub fn new(context: &Context, spec: &Spec) -> Result<Self> {
        let region = context.allocate(spec.span())?.touched(spec.span())?;
        let part = |index| region.part(index * spec.size..(index + 1) * spec.size);
        let parts = (0..spec.places()).map(part).collect::<Result<_>>()?;
        Ok(Self { region, parts })
    }
}

/// The pieces of all messages, in order.
pub struct Listed {
    bytes: Vec<u8>,
    pieces: Vec<Range<usize>>,
    per_message: usize,
    size: usize,
}

impl Listed {
    fn new(spec: &Spec) -> Result<Self> {
        let (mut next, lengths) = (0, spec.pieces.repeat(spec.places()));
        let place = |len: usize| {
            let start = next;
            next += len.max(spec.piece_distance);
            start..start + len
        };
        Ok(Self {
            pieces: lengths.into_iter().map(place).collect(),
            bytes: buffer(next)?,
            per_message: spec.pieces.len(),
            size: spec.size,
        })
    }

    fn write(&mut self, at: usize, mut data: &[u8]) {
        let size = self.size.max(1);
        let mut skip = at % size;
        for piece in &self.pieces[at / size * self.per_message..] {
            if data.is_empty() {
                return;
            }
            let skipped = skip.min(piece.len());
            let (head, rest) = data.split_at(data.len().min(piece.len() - skipped));
            self.bytes[piece.start + skipped..][..head.len()].copy_from_slice(head);
            (data, skip) = (rest, skip - skipped);
        }
    }

    /// The pieces of one message, from its byte `skip` on.
    fn open(&mut self, index: usize, mut skip: usize) -> SmallVec<[IoSliceMut<'_>; 16]> {
        let (mut rest, mut passed) = (&mut self.bytes[..], 0);
        let pieces = self.pieces[index * self.per_message..][..self.per_message].iter();
        let cut = |piece: &Range<usize>| {
            let skipped = skip.min(piece.len());
            let (head, tail) = std::mem::take(&mut rest).split_at_mut(piece.end - passed);
            let slice = IoSliceMut::new(&mut head[piece.start + skipped - passed..]);
            (rest, passed, skip) = (tail, piece.end, skip - skipped);
            slice
        };
        pieces.map(cut).collect()
    }
}

/// Messages to send, by their place.
pub enum Sources<'a> {
    Plain(&'a [u8], usize),
    Registered(&'a [RegionPart]),
    Listed(Vec<IoSlice<'a>>, usize),
}

impl Sources<'_> {
    #[inline(always)]
    pub fn get(&self, index: usize) -> Source<'_> {
        match self {
            Self::Plain(bytes, size) => bytes[index * size..][..*size].into(),
            Self::Registered(parts) => (&parts[index]).into(),
            Self::Listed(pieces, count) => pieces[index * count..][..*count].into(),
        }
    }
}

impl Buffer {
    /// A list if `listed`, or else a region if `registered`. A receiving side needs that: a window of
    /// operations lands in the same bytes, as in `ucx_perftest`, which safe Rust allows only there.
    pub fn new(context: &Context, spec: &Spec, listed: bool, registered: bool) -> Result<Self> {
        if listed {
            return Listed::new(spec).map(Self::Listed);
        }
        if registered {
            return Registered::new(context, spec).map(Self::Registered);
        }
        let bytes = buffer(spec.span() + page_size())?;
        let start = bytes.as_ptr().align_offset(page_size());
        Ok(Self::Plain(bytes, start, spec.size))
    }

    /// The messages at `places`, counted from the first of them.
    #[inline(always)]
    pub fn sources(&self, places: Range<usize>) -> Sources<'_> {
        match self {
            Self::Plain(bytes, start, size) => {
                Sources::Plain(&bytes[start + places.start * size..], *size)
            }
            Self::Registered(registered) => Sources::Registered(&registered.parts[places]),
            Self::Listed(list) => {
                let count = list.per_message;
                let pieces = list.pieces[places.start * count..places.end * count].iter();
                let slices = pieces.map(|piece| IoSlice::new(&list.bytes[piece.clone()]));
                Sources::Listed(slices.collect(), count)
            }
        }
    }

    /// Lets `receive` fill the message at `index`, from its byte `skip` on.
    #[inline(always)]
    pub fn fill<T>(
        &mut self,
        index: usize,
        skip: usize,
        receive: impl FnOnce(Destination<'_>) -> Result<T>,
    ) -> Result<T> {
        match self {
            Self::Plain(bytes, start, size) => {
                receive((&mut bytes[*start + index * *size..][skip..*size]).into())
            }
            Self::Registered(registered) if skip == 0 => receive((&registered.parts[index]).into()),
            Self::Registered(Registered { region, parts }) => {
                let size = region.len() / parts.len();
                receive((&region.part(index * size + skip..(index + 1) * size)?).into())
            }
            Self::Listed(listed) => receive((&mut listed.open(index, skip)[..]).into()),
        }
    }
}

impl Bytes for Buffer {
    #[inline]
    fn store(&mut self, at: usize, data: &[u8]) -> Result<()> {
        let len = data.len();
        match self {
            Self::Plain(bytes, start, _) => bytes[*start + at..][..len].copy_from_slice(data),
            Self::Registered(registered) => registered.region.write(at, data)?,
            Self::Listed(listed) => listed.write(at, data),
        }
        Ok(())
    }

    fn load(&self, at: usize, data: &mut [u8]) -> Result<()> {
        let len = data.len();
        match self {
            Self::Plain(bytes, start, _) => data.copy_from_slice(&bytes[start + at..][..len]),
            Self::Registered(registered) => registered.region.read(at, data)?,
            Self::Listed(Listed { bytes, pieces, .. }) => {
                let all = pieces.iter().flat_map(|piece| &bytes[piece.clone()]);
                std::iter::zip(data, all.skip(at)).for_each(|(to, from)| *to = *from);
            }
        }
        Ok(())
    }
}

impl Bytes for Region {
    fn store(&mut self, at: usize, data: &[u8]) -> Result<()> {
        self.write(at, data)
    }

    #[inline(always)]
    fn load(&self, at: usize, data: &mut [u8]) -> Result<()> {
        self.read(at, data)
    }
}
