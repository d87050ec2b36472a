//! Writes a link's frames: the first of a turn at once, later ones gathered into one write.
//!
//! Once the socket has cut a write short, nothing more is taken until the rest has left. So the
//! buffer is bounded, and always runs empty for `written` to be reported.

use super::frame::{self, MAX_HEAD};
use super::spares::Spares;
use crate::inet::socket::Socket;
use crate::{Header, Sent};
use smallvec::SmallVec;
use std::io;
use std::ops::Range;
use ucs::View;

/// How much gathers before it is written without being asked.
const GATHER_LEN: usize = 64 << 10;
/// The size of a zcopy frame where the kernel does not tell its room.
const BLIND_LEN: usize = 64 << 10;

#[derive(Default)]
pub struct Outbox {
    buffer: Vec<u8>,
    /// How much of the buffer has left.
    sent: usize,
    clogged: bool,
    /// The lane's turn at the last frame.
    turn: u64,
}

/// What lies in `range` of the bytes of `pieces`.
fn cut<'a>(pieces: &[View<'a>], range: Range<usize>) -> impl Iterator<Item = View<'a>> {
    let part = move |start: &mut usize, piece: &View<'a>| {
        let at = std::mem::replace(start, *start + piece.len());
        let skipped = range.start.saturating_sub(at);
        (at < range.end).then(|| piece.take(range.end - at).skip(skipped))
    };
    pieces.iter().scan(0, part).filter(|part| !part.is_empty())
}

impl Outbox {
    /// Whether everything taken has been written.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    #[inline]
    fn outcome(&self) -> Sent {
        match self.is_empty() {
            true => Sent::Done,
            false => Sent::Later,
        }
    }

    /// Takes a short or bcopy frame.
    #[inline]
    pub fn copy(
        &mut self,
        socket: &Socket,
        spares: &mut Spares,
        turn: u64,
        header: &Header,
        body: View<'_>,
    ) -> io::Result<Sent> {
        if self.clogged {
            return Ok(Sent::NoRoom);
        }
        spares.lend(&mut self.buffer);
        frame::write_head(&mut self.buffer, header, body.len(), false);
        body.append_to(&mut self.buffer);
        if std::mem::replace(&mut self.turn, turn) != turn || self.buffer.len() >= GATHER_LEN {
            self.flush(socket, spares)?;
        }
        Ok(self.outcome())
    }

    /// Writes a zcopy frame with as much of `body` as the socket has room for.
    pub fn zcopy(
        &mut self,
        socket: &Socket,
        spares: &mut Spares,
        header: &Header,
        (body, len): (&[View<'_>], usize),
    ) -> io::Result<(Sent, usize)> {
        let len = len.min(self.room(socket, len));
        if len == 0 {
            return Ok((Sent::NoRoom, 0));
        }
        let body: SmallVec<[_; 256]> = cut(body, 0..len).collect();
        spares.lend(&mut self.buffer);
        frame::write_head(&mut self.buffer, header, len, true);
        let (copied, sent) = (self.buffer.len(), socket.send(&self.buffer, &body)?);
        if sent >= copied {
            self.buffer.clear();
        }
        cut(&body, sent.saturating_sub(copied)..len).for_each(|it| it.append_to(&mut self.buffer));
        self.wrote(if sent < copied { sent } else { 0 }, spares);
        Ok((self.outcome(), len))
    }

    /// How much of a zcopy body to send now. It is not zero while the socket counts as writable,
    /// or a worker that waits for room would spin.
    fn room(&self, socket: &Socket, wanted: usize) -> usize {
        if self.clogged {
            return 0;
        }
        let (free, size) = socket.send_buffer().unwrap_or_default();
        // The kernel charges its bookkeeping to the same buffer.
        let room = (free - free / 16).saturating_sub(self.buffer.len() + MAX_HEAD);
        if room >= wanted || room > size / 3 {
            room
        } else if !socket.is_writable() {
            // Finding it full also tells the kernel to grow the buffer.
            0
        } else if size == 0 {
            BLIND_LEN
        } else {
            room.max(size / 8)
        }
    }

    /// Writes as much as has room.
    #[inline]
    pub fn flush(&mut self, socket: &Socket, spares: &mut Spares) -> io::Result<()> {
        if !self.is_empty() {
            let sent = socket.send(&self.buffer[self.sent..], &[])?;
            self.wrote(sent, spares);
        }
        Ok(())
    }

    #[inline]
    fn wrote(&mut self, bytes: usize, spares: &mut Spares) {
        self.sent += bytes;
        self.clogged = self.sent < self.buffer.len();
        if !self.clogged {
            self.sent = 0;
            spares.reclaim(&mut self.buffer);
        }
    }
}
