//! Turns a link's bytes into calls of the sink.
//!
//! Bytes are read in batches into a buffer that all links share, and parsed where they lie. A link
//! keeps only the start of an unfinished frame. Zcopy bodies go from the socket to the sink's memory.

use super::frame::{self, Head, MAX_BCOPY, MAX_HEAD};
use super::spares::Spares;
use crate::inet::socket::Source;
use crate::{Incoming, Link, Sink};
use smallvec::SmallVec;
use std::io;
use ucs::{Error, ViewMut};

const READ_LEN: usize = 64 << 10;
/// The length of the shared buffer: one read behind an unfinished frame.
pub const BATCH_LEN: usize = MAX_HEAD + MAX_BCOPY + READ_LEN;

/// After a zcopy body this long, the next few reads are short: another such body is likely, and
/// whatever a batch takes of it is copied twice.
const LONG_BODY: usize = 32 << 10;
const SHORT_READS: u8 = 4;
const SHORT_READ_LEN: usize = 512;

/// The bounds on one call's work.
const MAX_STEPS: usize = 16;
const MAX_BYTES: usize = 1 << 20;

/// Why a stream is over.
#[derive(Debug)]
pub enum End {
    Socket(io::Error),
    Damaged(Error),
}

/// What one call achieved.
#[derive(Default)]
pub struct Progress {
    /// The frames, and the pieces of which the sink took something.
    pub reports: usize,
    /// The bytes taken from the source.
    pub bytes: usize,
    /// Whether the source has been found empty.
    dry: bool,
    pub end: Option<End>,
}

impl Progress {
    #[inline]
    fn pull(&mut self, source: &impl Source, to: ViewMut<'_>) -> usize {
        self.note(source.receive(to), to.len())
    }

    #[inline]
    fn note(&mut self, read: io::Result<usize>, wanted: usize) -> usize {
        let got = read.unwrap_or_else(|cause| {
            self.end = Some(End::Socket(cause));
            0
        });
        self.bytes += got;
        self.dry = got < wanted;
        got
    }
}

/// A zcopy frame that is partly delivered.
struct Body {
    head: Head,
    offset: usize,
    discarded: bool,
}

#[derive(Default)]
pub struct Inbox {
    kept: Vec<u8>,
    body: Option<Body>,
    short_reads: u8,
    /// Whether the sink left a body unread. No event will tell when to offer it again.
    pub stalled: bool,
}

/// What the sink reads a body through: first the rest of the batch, then the source.
struct Piece<'a, 'b, S> {
    body: &'a mut Body,
    batch: &'a mut &'b [u8],
    source: &'a S,
    progress: &'a mut Progress,
    /// Whether the sink asked for more than had arrived.
    starved: bool,
}

impl<S: Source> Incoming for Piece<'_, '_, S> {
    fn offset(&self) -> usize {
        self.body.offset
    }

    fn remaining(&self) -> usize {
        match self.body.discarded {
            true => 0,
            false => self.body.head.len - self.body.offset,
        }
    }

    fn read(&mut self, to: ViewMut<'_>) -> usize {
        let to = to.take(self.remaining());
        let mut got = to.copy_from((*self.batch).into());
        *self.batch = &self.batch[got..];
        if got < to.len() && self.progress.end.is_none() {
            got += self.progress.pull(self.source, to.skip(got));
        }
        self.starved = got < to.len();
        self.body.offset += got;
        got
    }

    fn read_list(&mut self, to: &[ViewMut<'_>]) -> usize {
        let (mut left, mut got) = (self.remaining(), 0);
        let mut unfilled = SmallVec::<[_; 256]>::new();
        for range in to {
            let range = range.take(left);
            let copied = range.copy_from((*self.batch).into());
            (*self.batch, left, got) = (&self.batch[copied..], left - range.len(), got + copied);
            unfilled.extend(Some(range.skip(copied)).filter(|rest| !rest.is_empty()));
        }
        let wanted = self.remaining() - left;
        if got < wanted && self.progress.end.is_none() {
            got += (self.progress).note(self.source.receive_list(&unfilled), wanted - got);
        }
        self.starved = got < wanted;
        self.body.offset += got;
        got
    }

    fn discard(&mut self) {
        self.body.discarded = true;
    }
}

impl Inbox {
    /// Delivers a bounded amount of what has arrived. `batch` is [`BATCH_LEN`] long.
    #[inline]
    pub fn receive(
        &mut self,
        source: &impl Source,
        (batch, spares): (&mut [u8], &mut Spares),
        link: Link,
        sink: &mut dyn Sink,
    ) -> Progress {
        let mut progress = Progress::default();
        for _ in 0..MAX_STEPS {
            let mut len = self.kept.len();
            if self.body.as_ref().is_none_or(|body| body.discarded) {
                let wanted = match self.short_reads {
                    1.. if self.body.is_none() => SHORT_READ_LEN,
                    _ => READ_LEN,
                };
                match progress.pull(source, ViewMut::from(&mut batch[len..]).take(wanted)) {
                    0 => break,
                    got => len += got,
                }
                self.short_reads = self.short_reads.saturating_sub(1);
            }
            if !self.kept.is_empty() {
                batch[..self.kept.len()].copy_from_slice(&self.kept);
                spares.reclaim(&mut self.kept);
            }
            let rest = self.deliver(&batch[..len], source, &mut progress, link, sink);
            if !rest.is_empty() {
                spares.lend(&mut self.kept);
                self.kept.extend_from_slice(rest);
            }
            if progress.dry || progress.end.is_some() || progress.bytes >= MAX_BYTES || self.stalled
            {
                break;
            }
        }
        progress
    }

    /// Hands the sink all that it can have of `batch`, and returns the rest.
    #[inline]
    fn deliver<'b>(
        &mut self,
        mut batch: &'b [u8],
        source: &impl Source,
        progress: &mut Progress,
        link: Link,
        sink: &mut dyn Sink,
    ) -> &'b [u8] {
        while self.body.is_none() || self.offer_body(&mut batch, source, progress, link, sink) {
            match frame::read_head(batch) {
                Ok(Some((head, rest))) if head.zcopy => {
                    self.body = Some(Body {
                        head,
                        offset: 0,
                        discarded: false,
                    });
                    if head.len >= LONG_BODY {
                        self.short_reads = SHORT_READS;
                    }
                    batch = rest;
                }
                Ok(Some((head, rest))) if head.len <= rest.len() => {
                    let body;
                    (body, batch) = rest.split_at(head.len);
                    sink.frame(link, &head.header, body.into());
                    progress.reports += 1;
                }
                Ok(_) => break,
                Err(cause) => {
                    progress.end = Some(End::Damaged(cause));
                    break;
                }
            }
        }
        batch
    }

    /// Offers the open body for as long as the sink takes some, and says whether it is finished.
    fn offer_body(
        &mut self,
        batch: &mut &[u8],
        source: &impl Source,
        progress: &mut Progress,
        link: Link,
        sink: &mut dyn Sink,
    ) -> bool {
        self.stalled = false;
        while let Some(body) = &mut self.body {
            let (head, before) = (body.head, body.offset);
            if before == head.len {
                self.body = None;
            } else if body.discarded {
                let skipped = batch.len().min(head.len - before);
                if skipped == 0 {
                    return false;
                }
                (*batch, body.offset) = (&batch[skipped..], before + skipped);
            } else {
                let mut piece = Piece {
                    body,
                    batch,
                    source,
                    progress,
                    starved: false,
                };
                sink.piece(link, &head.header, &mut piece);
                let starved = piece.starved;
                let took = body.offset > before || body.discarded;
                progress.reports += usize::from(took);
                if body.offset < head.len && !body.discarded && (starved || !took) {
                    self.stalled = !starved;
                    return false;
                }
            }
        }
        true
    }
}
