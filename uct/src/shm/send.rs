//! Sending, beyond the small frame that finds a free slot: making the ring, placing larger bodies,
//! and announcing frames.

use super::blocked::Lack;
use super::lane::Shm;
use super::link::{Connection, State};
use super::message::Message;
use super::pool::{Pool, SHARE};
use super::ring::{self, RING_SIZE, RingArea, Sender};
use super::socket::Passed;
use crate::{Header, Sent};
use std::sync::Once;
use ucs::memory::SharedFile;
use ucs::{Result, View};

/// Larger bodies go in a chunk, if there is one.
pub const SPILL_UP_TO: usize = 2 << 10;
/// Asking the receiver how far it is costs a cache miss, so it is done once for so many chunks.
pub const COLLECT_EVERY: usize = 8;
const POOL_BACKOFF: u32 = 32;

impl Shm {
    /// Sends a frame of any size that the lane takes.
    #[inline(never)]
    pub fn send_any(&mut self, link: u32, header: &Header, body: View<'_>) -> Sent {
        if let Some(refusal) = self.refusal(link) {
            return refusal;
        }
        self.write(link, header, body).unwrap_or_else(|cause| {
            self.end(link, cause);
            Sent::NoRoom
        })
    }

    pub fn pass_file(&mut self, link: u32, name: u64, file: &SharedFile) -> Sent {
        self.refusal(link)
            .unwrap_or_else(|| self.pass(link, &Message::File(name), file))
    }

    /// The answer of a link that takes nothing now.
    #[inline]
    fn refusal(&mut self, link: u32) -> Option<Sent> {
        match self.links.get(link).map(|found| &found.state) {
            Some(State::Open | State::Stalled(..)) => None,
            Some(State::Dialling(..)) => Some(self.block(link, Lack::Unannounced)),
            Some(State::Ending(_)) => Some(Sent::NoRoom),
            Some(State::Lingering) | None => Some(Sent::Invalid),
        }
    }

    #[inline]
    fn write(&mut self, link: u32, header: &Header, body: View<'_>) -> Result<Sent> {
        let Some(connection) = self.links.get(link) else {
            return Ok(Sent::Invalid);
        };
        let Some(ring) = &mut connection.tx else {
            return self.write_first(link, header, body);
        };
        if !ring.has_slot() {
            ring.refresh()?;
        }
        let chunk = match ring.has_slot() && body.len() > SPILL_UP_TO {
            true => self.fill_chunk(link, body)?,
            false => None,
        };
        let Some(Connection {
            tx: Some(ring),
            loans,
            ..
        }) = self.links.get(link)
        else {
            return Ok(Sent::Invalid);
        };
        let written = if !ring.has_slot() {
            false
        } else if let Some(chunk) = chunk {
            loans.push_back((ring.sent(), chunk));
            ring.write_pooled(header, body.len(), chunk);
            true
        } else if body.len() <= ring::inline_limit(header) {
            ring.write_inline(header, body);
            true
        } else {
            ring.write_spilled(header, body)
                || ring.refresh().map(|()| ring.write_spilled(header, body))?
        };
        if !written {
            let seen = ring.consumed();
            return Ok(self.block(link, Lack::Ring(seen)));
        }
        if body.len() > ring::SHORT {
            self.warmth.note(link, body.len(), !self.streaming);
        }
        if std::mem::replace(&mut self.streaming, true) {
            ring.claim_ahead(self.tricks);
        }
        Ok(if ring.must_announce() {
            self.announce(link)
        } else {
            Sent::Done
        })
    }

    #[cold]
    fn write_first(&mut self, link: u32, header: &Header, body: View<'_>) -> Result<Sent> {
        let sent = self.with_reserve(|lane| {
            let file = SharedFile::create(c"rucx-ring", RING_SIZE)?;
            let ring = Sender::new(RingArea::map(&file)?);
            let sent = lane.pass(link, &Message::Ring, &file);
            if let (Sent::Done, Some(connection)) = (sent, lane.links.get(link)) {
                connection.tx = Some(ring);
            }
            Ok(sent)
        })?;
        Ok(if sent == Sent::Done {
            self.send_any(link, header, body)
        } else {
            sent
        })
    }

    fn pass(&mut self, link: u32, message: &Message, file: &SharedFile) -> Sent {
        let Some(socket) = self.links.get(link).and_then(|found| found.main.as_ref()) else {
            return Sent::Invalid;
        };
        match socket.send(message, Some(file)) {
            Ok(Passed::Yes) => Sent::Done,
            Ok(Passed::Full) => self.block(link, Lack::Socket),
            Ok(Passed::Crowded) => {
                static WARNING: Once = Once::new();
                WARNING.call_once(|| {
                    tracing::warn!("shm: sends wait until peers take the descriptors on their way; raise `ulimit -n`");
                });
                self.block(link, Lack::Unannounced)
            }
            // Reading the socket will find its end, after all that the peer sent, or a dial that crossed.
            Ok(Passed::Gone) => self.block(link, Lack::Unannounced),
            Err(cause) => {
                self.end(link, cause);
                Sent::NoRoom
            }
        }
    }

    /// Copies `body` into a chunk, if the link may have one and there is one.
    fn fill_chunk(&mut self, link: u32, body: View<'_>) -> Result<Option<u8>> {
        let shared = self.links.get(link).is_some_and(|found| found.has_our_pool);
        if !shared || self.pool.as_ref().is_some_and(|pool| pool.available() == 0) {
            self.find_chunks(link);
        }
        let (
            Some(pool),
            Some(Connection {
                tx: Some(ring),
                loans,
                distance,
                has_our_pool: true,
                ..
            }),
        ) = (&mut self.pool, self.links.get(link))
        else {
            return Ok(None);
        };
        if !loans.is_empty() && (loans.len().is_multiple_of(COLLECT_EVERY) || pool.available() == 0)
        {
            ring.refresh()?;
            pool.collect(loans, ring);
        }
        Ok(if loans.len() < SHARE {
            pool.lend(link, distance, body)
        } else {
            None
        })
    }

    /// Makes the pool, passes it to the peer, and collects what other links no longer need. If any
    /// of that fails, frames take the spill area for a while.
    #[cold]
    fn find_chunks(&mut self, link: u32) {
        if self.pool_backoff > 0 {
            self.pool_backoff -= 1;
            return;
        }
        self.pool_backoff = POOL_BACKOFF;
        if self.pool.is_none() {
            self.pool = Pool::new(self.tricks)
                .inspect_err(|cause| tracing::debug!("shm: no pool: {cause}"))
                .ok();
        }
        let (Some(pool), Some(connection)) = (&mut self.pool, self.links.get(link)) else {
            return;
        };
        if let (false, Some(socket)) = (connection.has_our_pool, &connection.main) {
            connection.has_our_pool = matches!(
                socket.send(&Message::Pool, Some(&pool.file)),
                Ok(Passed::Yes)
            );
        }
        if !connection.has_our_pool {
            return;
        }
        if pool.available() == 0 {
            for borrower in pool.borrowers {
                // A damaged ring is reported when its own link next needs room.
                if let Some(Connection {
                    tx: Some(ring),
                    loans,
                    state,
                    ..
                }) = self.links.get(borrower)
                    && ring.refresh().is_ok()
                {
                    pool.collect(loans, ring);
                    if matches!(state, State::Ending(_) | State::Lingering) {
                        ring.forget_room();
                    }
                }
            }
        }
        if pool.available() > 0 {
            self.pool_backoff = 0;
        }
    }

    /// Tells the peer of a frame in a ring that it may not be polling.
    #[cold]
    pub fn announce(&mut self, link: u32) -> Sent {
        let Some(connection) = self.links.get(link) else {
            return Sent::Invalid;
        };
        if let Err(cause) = connection.announce() {
            self.end(link, cause);
        }
        Sent::Done
    }

    fn block(&mut self, link: u32, lack: Lack) -> Sent {
        self.blocked.refuse(&mut self.links, link, lack)
    }
}
