//! Sends frames and files: makes a link's ring, places bodies, and notes what was lacking.

use super::blocked::{Blocked, Lack};
use super::link::{Connection, Links, State};
use super::message::Message;
use super::pool::{COLLECT_EVERY, ChunkPool, SHARE};
use super::prefetch::Prefetch;
use super::ring::{self, RING_SIZE, RingArea, SPILL_UP_TO, Sender};
use super::socket::{Passed, Reserve};
use crate::{Header, Link, Sent};
use std::sync::Once;
use ucs::memory::SharedFile;
use ucs::settings::Tricks;
use ucs::{ErrorKind, Result, View};

const POOL_BACKOFF: u32 = 32;

pub struct Outbound {
    pub tricks: Tricks,
    pub prefetch: Prefetch,
    pub blocked: Blocked,
    pub reserve: Reserve,
    pub pool: Option<ChunkPool>,
    /// How many more large frames go without a chunk before a costly way to get one is tried again.
    pool_backoff: u32,
}

impl Outbound {
    pub fn new(tricks: Tricks) -> Result<Self> {
        Ok(Self {
            tricks,
            prefetch: Prefetch::default(),
            blocked: Blocked::new(),
            reserve: Reserve::new()?,
            pool: None,
            pool_backoff: 0,
        })
    }

    /// The link's ring, if it is ready for a frame.
    #[inline(always)]
    pub fn free_slot<'a>(&self, links: &'a mut Links, link: Link) -> Option<&'a mut Sender> {
        let Some(Connection { tx: Some(ring), .. }) = links.get_mut(link) else {
            return None;
        };
        ring.is_ready().then(|| self.prefetch_slot(ring))?;
        Some(ring)
    }

    #[inline(always)]
    fn prefetch_slot(&self, ring: &Sender) {
        if self.tricks.contains(Tricks::PREFETCH_SLOTS) && self.prefetch.is_streaming() {
            ring.prefetch_slot();
        }
    }

    /// Readies a ring for a frame, and says whether it is known to have room.
    #[inline(always)]
    pub fn prepare(&self, ring: &mut Sender) -> bool {
        let claims = self.tricks.contains(Tricks::CLAIM_SLOTS);
        ring.prepare(claims, self.prefetch.is_streaming())
    }

    /// Notes a frame that has been written, and announces it if need be.
    #[inline(always)]
    pub fn wrote(&mut self, must_announce: bool, links: &mut Links, link: Link) -> Sent {
        self.prefetch.on_frame(link);
        match must_announce {
            true => links.announce(link),
            false => Sent::Done,
        }
    }

    /// Sends a frame of any size that the lane takes.
    #[inline(never)]
    pub fn send(&mut self, links: &mut Links, link: Link, header: &Header, body: View<'_>) -> Sent {
        let Some(connection) = links.get_mut(link).filter(|it| it.is_open()) else {
            return self.refusal(links, link);
        };
        let has_chunks = |pool: &ChunkPool| connection.has_our_pool && pool.available() > 0;
        if body.len() > SPILL_UP_TO && !self.pool.as_ref().is_some_and(has_chunks) {
            self.find_chunks(links, link);
        }
        match links.get_mut(link).map(|it| self.write(it, header, body)) {
            Some(Ok(must_announce)) => self.wrote(must_announce, links, link),
            Some(Err(lack)) => self.blocked.refuse(links, link, lack),
            None => Sent::Invalid,
        }
    }

    pub fn send_file(
        &mut self,
        links: &mut Links,
        link: Link,
        name: u64,
        file: &SharedFile,
    ) -> Sent {
        let connection = links.get(link).filter(|it| it.is_open());
        match connection.map(|it| pass(it, &Message::File(name), file)) {
            Some(Ok(())) => Sent::Done,
            Some(Err(lack)) => self.blocked.refuse(links, link, lack),
            None => self.refusal(links, link),
        }
    }

    /// The answer of a link that is not open.
    #[cold]
    fn refusal(&mut self, links: &mut Links, link: Link) -> Sent {
        match links.state(link) {
            Some(State::Dialling(..)) => self.blocked.refuse(links, link, Lack::Unannounced),
            Some(State::Ending(_)) => Sent::NoRoom,
            _ => Sent::Invalid,
        }
    }

    /// Writes a frame, and says whether it must be announced.
    #[inline(always)]
    fn write(
        &mut self,
        to: &mut Connection,
        header: &Header,
        body: View<'_>,
    ) -> Result<bool, Lack> {
        let link = to.link();
        let ring = match &mut to.tx {
            Some(ring) => ring,
            None => to.tx.insert(self.make_ring(to)?),
        };
        if !ring.has_slot() {
            ring.refresh()?;
        }
        if !ring.is_ready() && !self.prepare(ring) {
            return Err(Lack::Ring(ring.consumed()));
        }
        self.prefetch_slot(ring);
        let mut chunk = None;
        if let (true, Some(pool)) = (body.len() > SPILL_UP_TO && to.has_our_pool, &mut self.pool) {
            let held = to.loans.len();
            if held > 0 && (held.is_multiple_of(COLLECT_EVERY) || pool.available() == 0) {
                ring.refresh()?;
                pool.collect(&mut to.loans, ring);
            }
            if to.loans.len() < SHARE {
                chunk = pool.lend(link, &mut to.distance, body);
            }
        }
        if let Some(chunk) = chunk {
            to.loans.push_back((ring.sent(), chunk));
            ring.write_pooled(header, body.len(), chunk);
        } else if body.len() <= ring::inline_limit(header) {
            ring.write_inline(header, body);
        } else if !ring.write_spilled(header, body)
            && !ring.refresh().map(|()| ring.write_spilled(header, body))?
        {
            return Err(Lack::Ring(ring.consumed()));
        }
        if body.len() > ring::SHORT {
            self.prefetch.on_body(link, ring, body.len(), self.tricks);
        }
        Ok(ring.must_announce())
    }

    #[cold]
    fn make_ring(&mut self, to: &Connection) -> Result<Sender, Lack> {
        let create = || SharedFile::create(c"rucx-ring", RING_SIZE);
        let file = create().or_else(|cause| match cause.kind() {
            ErrorKind::Exhausted if self.reserve.release() => create(),
            _ => Err(cause),
        });
        let ring = file.map_err(Lack::from).and_then(|file| {
            let ring = Sender::new(RingArea::map(&file)?);
            pass(to, &Message::Ring, &file).map(|()| ring)
        });
        self.reserve.restore();
        ring
    }

    /// Makes the pool, passes it to the peer, and collects what other links no longer need. If any
    /// of that fails, frames take the spill area for a while.
    #[cold]
    fn find_chunks(&mut self, links: &mut Links, link: Link) {
        if self.pool_backoff > 0 {
            self.pool_backoff -= 1;
            return;
        }
        self.pool_backoff = POOL_BACKOFF;
        if self.pool.is_none() {
            let note = |cause: &_| ucs::log!(DEBUG, "shm: no pool: {cause}");
            self.pool = ChunkPool::new(self.tricks).inspect_err(note).ok();
        }
        let (Some(pool), Some(to)) = (&mut self.pool, links.get_mut(link)) else {
            return;
        };
        to.has_our_pool = to.has_our_pool || pass(to, &Message::Pool, &pool.file).is_ok();
        if !to.has_our_pool {
            return;
        }
        if pool.available() == 0 {
            for borrower in pool.borrowers {
                links
                    .get_mut(borrower)
                    .into_iter()
                    .for_each(|it| collect(pool, it));
            }
        }
        if pool.available() > 0 {
            self.pool_backoff = 0;
        }
    }

    /// Uses a poll that found nothing.
    #[inline(always)]
    pub fn idle(&mut self, links: &mut Links) -> usize {
        if self.prefetch.has_work() {
            self.prefetch.work(links, &mut self.pool, self.tricks);
        }
        0
    }

    /// Sends nothing more on a link that has been closed.
    pub fn forget(&mut self, connection: &mut Connection) {
        self.pool.iter_mut().for_each(|it| collect(it, connection));
        connection.tx.iter_mut().for_each(Sender::forget_room);
        self.blocked.forget(connection);
    }
}

/// Takes back the chunks that a link's peer has read. A damaged ring shows in its next send.
fn collect(pool: &mut ChunkPool, connection: &mut Connection) {
    let is_open = connection.is_open();
    if let Some(ring) = &mut connection.tx
        && ring.refresh().is_ok()
    {
        pool.collect(&mut connection.loans, ring);
        if !is_open {
            ring.forget_room();
        }
    }
}

fn pass(to: &Connection, message: &Message, file: &SharedFile) -> Result<(), Lack> {
    let socket = to.main.as_ref().ok_or(Lack::Unannounced)?;
    match socket.send(message, Some(file))? {
        Passed::Yes => Ok(()),
        Passed::Full => Err(Lack::Socket),
        Passed::Crowded => {
            static WARNING: Once = Once::new();
            let why = "sends wait until peers take the descriptors on their way; raise `ulimit -n`";
            WARNING.call_once(|| ucs::log!(WARN, "shm: {why}"));
            Err(Lack::Unannounced)
        }
        // Reading the socket will find its end, after all that the peer sent, or a dial that crossed.
        Passed::Gone => Err(Lack::Unannounced),
    }
}
