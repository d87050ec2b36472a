//! Sends frames and files: makes a link's ring, places bodies, and notes what was lacking.
//!
//! Until a link has a ring its frames go by socket. The kernel counts the descriptors that wait in
//! sockets against all of a user's processes, so a ring is not passed for a few frames to a peer that has
//! yet to answer, and a link does without one while that count, or any other limit, is reached.

use super::blocked::{Blocked, Lack};
use super::link::{Connection, Links};
use super::message::{Label, Message};
use super::pool::{CHUNK, COLLECT_EVERY, ChunkPool, SHARE};
use super::prefetch::Prefetch;
use super::ring::{self, RING_SIZE, RingArea, SPILL_UP_TO, Sender};
use super::socket::Passed;
use crate::{Header, Link, Sent};
use std::sync::Once;
use ucs::memory::SharedFile;
use ucs::settings::Tricks;
use ucs::{ErrorKind, Result, View, ViewMut};

const POOL_BACKOFF: u32 = 32;
/// How many small frames go by socket before a peer that has not answered is passed a ring.
pub const EARLY_FRAMES: u32 = 8;

pub struct Outbound {
    pub tricks: Tricks,
    pub prefetch: Prefetch,
    pub blocked: Blocked,
    pub pool: Option<ChunkPool>,
    /// How many more large frames go without a chunk before a costly way to get one is tried again.
    pool_backoff: u32,
}

impl Outbound {
    pub fn new(tricks: Tricks) -> Self {
        Self {
            tricks,
            prefetch: Prefetch::default(),
            blocked: Blocked::new(),
            pool: None,
            pool_backoff: 0,
        }
    }

    /// The link's ring, if it has a slot for a frame of `len` bytes.
    #[inline(always)]
    pub fn free_slot<'a>(
        &mut self,
        links: &'a mut Links,
        link: Link,
        len: usize,
    ) -> Option<&'a mut Sender> {
        let Some(Connection { tx: Some(ring), .. }) = links.get_mut(link) else {
            return None;
        };
        ring.has_slot()
            .then(|| self.prefetch.on_frame(ring, len, self.tricks))?;
        Some(ring)
    }

    /// Sends a frame of any size that the lane takes.
    #[inline(never)]
    pub fn send(&mut self, links: &mut Links, link: Link, header: &Header, body: View<'_>) -> Sent {
        self.send_list(links, link, header, (body, &[])).0
    }

    /// The same with `more` behind `body` if that gets a chunk, and says how many bytes went.
    #[inline(always)]
    pub fn send_list(
        &mut self,
        links: &mut Links,
        link: Link,
        header: &Header,
        (body, more): (View<'_>, &[View<'_>]),
    ) -> (Sent, usize) {
        let Some(connection) = links.get_mut(link).filter(|it| it.is_open()) else {
            return (refusal(links, link), 0);
        };
        if connection.tx.is_none() {
            return (self.send_first(links, link, header, body), body.len());
        }
        let has_chunks =
            |it: &ChunkPool| connection.our_pool == it.generation && it.available() > 0;
        if body.len() > SPILL_UP_TO && !self.pool.as_ref().is_some_and(has_chunks) {
            self.find_chunks(links, link);
        }
        match links
            .get_mut(link)
            .map(|it| self.write(it, header, (body, more)))
        {
            Some(Ok((must_announce, len))) => (links.announce_if(must_announce, link), len),
            Some(Err(lack)) => (self.blocked.refuse(links, link, lack), 0),
            None => (Sent::Invalid, 0),
        }
    }

    /// Sends what `pack` writes to a chunk, if one is at hand and plain stores suit it.
    pub fn send_packed(
        &mut self,
        links: &mut Links,
        link: Link,
        header: &Header,
        len: usize,
        pack: &mut dyn FnMut(ViewMut<'_>) -> usize,
    ) -> Option<usize> {
        let to = links.get_mut(link).filter(|it| it.is_open())?;
        let suits = (SPILL_UP_TO + 1..=CHUNK).contains(&len) && to.distance.is_plain();
        (suits && has_chunk(&mut self.pool, to).ok()?).then_some(())?;
        let (pool, ring) = (self.pool.as_mut()?, to.tx.as_mut()?);
        ring.has_slot().then_some(())?;
        let len = Some(pack(pool.next()?.take(len)).min(len)).filter(|&len| len > 0)?;
        let chunk = pool.lend(link)?;
        self.prefetch.on_frame(ring, len, self.tricks);
        to.loans.push_back((ring.sent(), chunk));
        ring.write_pooled(header, len, to.our_pool, chunk);
        if self.tricks.contains(Tricks::BYPASS_CACHE) {
            to.distance.count(len);
        }
        let must_announce = ring.must_announce();
        _ = links.announce_if(must_announce, link);
        Some(len)
    }

    /// Sends a frame of a link that has no ring yet.
    #[cold]
    fn send_first(
        &mut self,
        links: &mut Links,
        link: Link,
        header: &Header,
        body: View<'_>,
    ) -> Sent {
        let by_socket = links.update(link, |to| {
            let is_early = to.told < EARLY_FRAMES && body.len() <= SPILL_UP_TO;
            if !is_early || to.is_answered() {
                to.tx = make_ring(to)?;
            }
            if to.tx.is_none() {
                let frame = Message::Frame(Label::new(to.told, header), body.to_vec());
                judge(to.wire.say(&frame, None)?)?;
                to.told = to.told.wrapping_add(1);
            }
            Ok(to.tx.is_none())
        });
        match by_socket {
            Some(Ok(true)) => Sent::Done,
            Some(Ok(false)) => self.send(links, link, header, body),
            Some(Err(lack)) => self.blocked.refuse(links, link, lack),
            None => Sent::Invalid,
        }
    }

    /// A peer that cannot be passed the file now does without it.
    pub fn send_file(
        &mut self,
        links: &mut Links,
        link: Link,
        name: u64,
        file: &SharedFile,
    ) -> Sent {
        let pass = |to: &mut Connection| {
            (to.is_open()).then(|| to.wire.say(&Message::File(name), Some(file)))
        };
        let lack = match links.update(link, pass).flatten() {
            Some(Ok(Passed::Crowded)) => return Sent::Invalid,
            Some(passed) => passed.map_err(Lack::from).and_then(judge).err(),
            None => return refusal(links, link),
        };
        lack.map_or(Sent::Done, |lack| self.blocked.refuse(links, link, lack))
    }

    /// Writes a frame, and says whether it must be announced, and its length.
    #[inline(always)]
    fn write(
        &mut self,
        to: &mut Connection,
        header: &Header,
        (body, more): (View<'_>, &[View<'_>]),
    ) -> Result<(bool, usize), Lack> {
        let link = to.link();
        let pooled = body.len() > SPILL_UP_TO && has_chunk(&mut self.pool, to)?;
        let ring = to.tx.as_mut().ok_or(Lack::Unannounced)?;
        if !ring.has_slot() {
            ring.refresh()?;
        }
        if !ring.has_slot() {
            return Err(Lack::Ring(ring.consumed()));
        }
        let first = !self.prefetch.is_streaming();
        self.prefetch.on_frame(ring, body.len(), self.tricks);
        let (mut len, pool) = (body.len(), self.pool.as_mut().filter(|_| pooled));
        if let Some(chunk) = pool.and_then(|it| it.lend_copy(link, &mut to.distance, body, more)) {
            to.loans.push_back((ring.sent(), chunk));
            len += more.iter().map(|piece| piece.len()).sum::<usize>();
            ring.write_pooled(header, len, to.our_pool, chunk);
        } else if body.len() <= ring::inline_limit(header) {
            ring.write_inline(header, body);
        } else if !ring.write_spilled(header, body)
            && !ring.refresh().map(|()| ring.write_spilled(header, body))?
        {
            return Err(Lack::Ring(ring.consumed()));
        }
        self.prefetch.on_body(link, ring, (len, first), self.tricks);
        Ok((ring.must_announce(), len))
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
        if let Some(pool) = self.pool.as_mut().filter(|pool| pool.available() == 0) {
            for (borrower, _) in pool.borrowers {
                (links.get_mut(borrower).into_iter()).for_each(|it| collect(pool, it));
            }
        }
        if self.pool.as_mut().is_none_or(ChunkPool::is_clogged) {
            let generation = self.pool.as_ref().map_or(1, |old| old.generation + 1);
            match ChunkPool::new(self.tricks, generation) {
                Ok(pool) => self.pool = Some(pool),
                Err(cause) => ucs::log!(DEBUG, "shm: no pool: {cause}"),
            }
        }
        if let Some(pool) = &self.pool
            && links.update(link, |to| share(pool, to)) == Some(true)
            && pool.available() > 0
        {
            self.pool_backoff = 0;
        }
    }

    /// Notes a frame that is about to be delivered, and says whether it is the first since one was sent.
    #[inline(always)]
    pub fn on_arrival(&mut self) -> bool {
        self.prefetch.on_arrival(self.tricks)
    }

    /// Uses a poll that found nothing.
    #[inline(always)]
    pub fn idle(&mut self, links: &mut Links) -> usize {
        if self.prefetch.has_work() {
            self.prefetch.work(links, &mut self.pool);
        } else {
            // A loop that polls without a pause delays the very store that it waits for.
            std::hint::spin_loop();
        }
        0
    }

    /// Sends nothing more on a link that has been closed. Chunks that its peer may yet read never come back.
    pub fn forget(&mut self, connection: &mut Connection) {
        if let Some(pool) = (self.pool.as_mut()).filter(|it| it.generation == connection.our_pool) {
            collect(pool, connection);
            if connection.wire.is_unread() {
                pool.collect_all(std::mem::take(&mut connection.loans));
            }
        }
        self.blocked.forget(connection);
    }
}

/// Whether a link may borrow a chunk, once it has given back those that are due.
#[inline(always)]
fn has_chunk(pool: &mut Option<ChunkPool>, to: &mut Connection) -> Result<bool> {
    let pool = pool.as_mut().filter(|it| it.generation == to.our_pool);
    let (Some(pool), Some(ring), held) = (pool, &mut to.tx, to.loans.len()) else {
        return Ok(false);
    };
    if held > 0 && (held.is_multiple_of(COLLECT_EVERY) || pool.available() == 0) {
        ring.refresh()?;
        pool.collect(&mut to.loans, ring);
    }
    Ok(to.loans.len() < SHARE)
}

/// The answer of a link that is not open.
#[cold]
fn refusal(links: &Links, link: Link) -> Sent {
    links.get(link).map_or(Sent::Invalid, |_| Sent::NoRoom)
}

/// Makes and passes a ring, unless a limit prevents that.
fn make_ring(to: &mut Connection) -> Result<Option<Sender>, Lack> {
    let home = to.wire.home.clone();
    let ring = home.with_reserve(|| {
        let file = SharedFile::create(c"rucx-ring", RING_SIZE)?;
        let ring = Sender::new(RingArea::map(&file)?);
        Ok((to.wire.say(&Message::Ring(to.told), Some(&file))?, ring))
    });
    home.restore_reserve();
    let why = match ring {
        Ok((Passed::Crowded, _)) => {
            "this user has too many descriptors waiting in sockets; raise `ulimit -n`".into()
        }
        Ok((passed, ring)) => return judge(passed).map(|()| Some(ring)),
        Err(cause) if cause.kind() == ErrorKind::Exhausted => cause.to_string(),
        Err(cause) => return Err(cause.into()),
    };
    static WARNING: Once = Once::new();
    WARNING.call_once(|| ucs::log!(WARN, "shm: frames go by socket, which is slow: {why}"));
    Ok(None)
}

/// Says whether a link's peer has the pool. It gets it only once it has read all that lies in an older one.
fn share(pool: &ChunkPool, to: &mut Connection) -> bool {
    let is_read = |ring: &mut Sender| {
        ring.refresh().is_ok() && (to.loans.back()).is_none_or(|last| ring.has_consumed(last.0))
    };
    let message = Message::Pool(pool.generation);
    if to.our_pool != pool.generation
        && to.tx.as_mut().is_some_and(is_read)
        && matches!(to.wire.say(&message, Some(&pool.file)), Ok(Passed::Yes))
    {
        to.our_pool = pool.generation;
        to.loans.clear();
    }
    to.our_pool == pool.generation
}

/// Takes back the chunks that a link's peer has read. A damaged ring shows in its next send.
fn collect(pool: &mut ChunkPool, connection: &mut Connection) {
    let is_open = connection.is_open();
    if let Some(ring) = &mut connection.tx
        && connection.our_pool == pool.generation
        && ring.refresh().is_ok()
    {
        pool.collect(&mut connection.loans, ring);
        if !is_open {
            ring.forget_room();
        }
    }
}

fn judge(passed: Passed) -> Result<(), Lack> {
    match passed {
        Passed::Yes => Ok(()),
        Passed::Full => Err(Lack::Socket),
        // Reading the socket will show whether it was left or has ended.
        Passed::Gone | Passed::Later | Passed::Crowded => Err(Lack::Unannounced),
    }
}
