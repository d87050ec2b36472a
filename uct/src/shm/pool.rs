//! The chunks in which a worker sends large bodies to all its peers.
//!
//! A chunk is lent to one link until its frame is consumed or the peer has let go of the link. When
//! stalled peers hold half of a pool that has run dry, it is left to them and a new one takes its place.

use super::area::Area;
use super::distance::Distance;
use super::ring::{LINE, Sender};
use crate::Link;
use static_assertions::const_assert;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use ucs::memory::SharedFile;
use ucs::settings::Tricks;
use ucs::{Result, View, ViewMut};

/// The size of a chunk, and of the largest body.
pub const CHUNK: usize = 32 << 10;
pub const CHUNKS: usize = 128;
/// The most chunks that one link holds, so that a stopped peer leaves enough for the others.
pub const SHARE: usize = 32;
/// Asking the receiver how far it is costs a cache miss, so it is done once for so many chunks.
pub const COLLECT_EVERY: usize = 8;
/// Touching every chunk for the first time costs milliseconds, so a queue starts after so many loans.
const ROTATE_AFTER: usize = 1024;
/// How long a loan must have lasted for its peer to count as stalled.
const STALLED_AFTER: Duration = Duration::from_millis(100);
const_assert!(CHUNKS <= 1 << u8::BITS && SHARE * CHUNK == 1 << 20);

pub type PoolArea = Area<{ CHUNKS * CHUNK }>;

/// The chunks that one link holds, oldest first, each with the number of frames sent before it.
pub type Loans = VecDeque<(u32, u8)>;

pub struct ChunkPool {
    /// Kept for peers yet to come.
    pub file: SharedFile,
    /// It counts a worker's pools from 1.
    pub generation: u32,
    area: PoolArea,
    tricks: Tricks,
    /// Lent from the back. It is a stack, so that pages which were never needed stay untouched,
    /// except on a CPU that is faster with a queue.
    free: VecDeque<u8>,
    loans_made: usize,
    /// The link that each chunk was last lent to, and the number of that loan.
    pub borrowers: [(Link, usize); CHUNKS],
    /// When it last looked for stalled peers, and how many loans it had made then.
    reviewed: (Instant, usize),
}

impl ChunkPool {
    pub fn new(tricks: Tricks, generation: u32) -> Result<Self> {
        let file = SharedFile::create(c"rucx-pool", CHUNKS * CHUNK)?;
        Ok(Self {
            area: Area::map(&file)?,
            file,
            generation,
            tricks,
            free: (0..CHUNKS).rev().map(|chunk| chunk as u8).collect(),
            loans_made: 0,
            borrowers: [(Link(0), 0); CHUNKS],
            reviewed: (Instant::now(), 0),
        })
    }

    pub fn available(&self) -> usize {
        self.free.len()
    }

    /// Whether half of its chunks have been out since its last review, if the next one is due.
    pub fn is_clogged(&mut self) -> bool {
        if self.reviewed.0.elapsed() < STALLED_AFTER {
            return false;
        }
        let (_, made) = std::mem::replace(&mut self.reviewed, (Instant::now(), self.loans_made));
        let old = self.borrowers.iter().filter(|loan| loan.1 <= made);
        old.count() >= CHUNKS / 2 + self.available()
    }

    /// The chunk that will be lent next.
    pub fn next(&self) -> Option<ViewMut<'_>> {
        let chunk = usize::from(*self.free.back()?);
        Some(self.area.write(chunk * CHUNK, CHUNK))
    }

    pub fn lend(&mut self, link: Link) -> Option<u8> {
        let chunk = self.free.pop_back()?;
        self.loans_made += 1;
        self.borrowers[usize::from(chunk)] = (link, self.loans_made);
        Some(chunk)
    }

    /// Copies `body` and `more` into a free chunk, and lends that.
    pub fn lend_copy(
        &mut self,
        link: Link,
        distance: &mut Distance,
        body: View<'_>,
        more: &[View<'_>],
    ) -> Option<u8> {
        let mut to = self.next()?;
        for (index, &piece) in [body].iter().chain(more).enumerate() {
            more.get(index).inspect(|next| next.prefetch());
            match self.tricks.contains(Tricks::BYPASS_CACHE) {
                true => distance.copy(to, piece),
                false => _ = to.copy_from(piece),
            }
            to = to.skip(piece.len());
        }
        self.lend(link)
    }

    /// Takes the lines of `range` in the chunk that will be lent after `skip` others, by writing to them.
    pub fn claim(&self, skip: usize, range: Range<usize>) {
        if let Some(&chunk) = self.free.iter().rev().nth(skip) {
            for at in range.step_by(LINE) {
                (self.area.word(usize::from(chunk) * CHUNK + at)).store(0, Relaxed);
            }
        }
    }

    /// Takes back the chunks of the frames that `ring` knows to be consumed.
    pub fn collect(&mut self, loans: &mut Loans, ring: &Sender) {
        while let Some(&(frame, chunk)) = loans.front()
            && ring.has_consumed(frame)
        {
            match self.tricks.contains(Tricks::ROTATE_CHUNKS) && self.loans_made > ROTATE_AFTER {
                true => self.free.push_front(chunk),
                false => self.free.push_back(chunk),
            }
            loans.pop_front();
        }
    }

    /// Takes back chunks that their peer will not read.
    pub fn collect_all(&mut self, loans: Loans) {
        self.free.extend(loans.into_iter().map(|(_, chunk)| chunk));
    }
}
