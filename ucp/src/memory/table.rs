//! The regions of a context, as its workers find and touch them.
//!
//! A worker announces the region that it is about to touch in a word of its own, and unmapping
//! waits for those words. So workers share no lock, and none touches a region after its removal.

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
use std::sync::{Arc, Weak};
use ucs::memory::{Rights, SharedFile};
use ucs::settings::AtomicMode;
use ucs::{ErrorKind, ViewMut};
use uct::Registration;

/// What a worker checks before it touches a region for a peer. A peer that reads this process by
/// itself checks the first three words.
#[repr(C)]
pub(crate) struct Facts {
    /// The region's [`seal`] for as long as such a peer may read it, and otherwise zero.
    pub seal: AtomicU64,
    pub start: *mut u8,
    pub len: usize,
    pub id: u64,
    pub rights: Rights,
    pub atomics: AtomicMode,
    pub live: AtomicBool,
    /// Held through atomics of 16 and 32 bytes.
    pub wide: Mutex<()>,
}

/// Unlike the id, it stands nowhere else in the owner's memory, where freed facts might meet it.
pub(crate) fn seal(region: u64) -> u64 {
    !region
}

// SAFETY: `start` is followed only under `Access::enter`, which excludes unmapping.
unsafe impl Send for Facts {}
// SAFETY: as for `Send`.
unsafe impl Sync for Facts {}

#[derive(Clone)]
pub(crate) struct Entry {
    pub facts: Arc<Facts>,
    pub file: Option<Arc<SharedFile>>,
    pub registration: Option<Arc<dyn Registration>>,
    /// Whether the registration lets a device write.
    pub writable: bool,
}

/// The region that one worker is touching, or zero. It has a cache line to itself.
#[derive(Default)]
#[repr(align(128))]
struct Presence(AtomicU64);

#[derive(Default)]
struct Index {
    by_id: HashMap<u64, Entry>,
    /// The registered regions, by start and id.
    by_start: BTreeMap<(usize, u64), Entry>,
}

#[derive(Default)]
pub(crate) struct RegionTable {
    index: RwLock<Index>,
    workers: Mutex<Vec<Weak<Presence>>>,
}

impl RegionTable {
    pub fn insert(&self, entry: Entry) {
        let mut index = self.index.write();
        if entry.registration.is_some() {
            let place = (entry.facts.start.addr(), entry.facts.id);
            index.by_start.insert(place, entry.clone());
        }
        index.by_id.insert(entry.facts.id, entry);
    }

    /// Returns once no worker touches the region, or ever will.
    pub fn remove(&self, facts: &Facts) {
        let mut index = self.index.write();
        index.by_id.remove(&facts.id);
        index.by_start.remove(&(facts.start.addr(), facts.id));
        drop(index);
        // A peer that has read what the memory is used for next also reads this.
        facts.seal.store(0, Ordering::Relaxed);
        fence(Ordering::Release);
        // Sequentially consistent with `Access::enter`: either it sees this, or we see its word.
        facts.live.store(false, Ordering::SeqCst);
        for presence in self.workers.lock().iter().filter_map(Weak::upgrade) {
            while presence.0.load(Ordering::SeqCst) == facts.id {
                std::thread::yield_now();
            }
        }
    }

    #[cold]
    fn look_up(&self, id: u64, into: &mut Option<Arc<Facts>>) {
        *into = self.index.read().by_id.get(&id).map(|it| it.facts.clone());
    }

    pub fn contains(&self, id: u64) -> bool {
        self.index.read().by_id.contains_key(&id)
    }

    pub fn file(&self, id: u64) -> Option<Arc<SharedFile>> {
        self.index.read().by_id.get(&id)?.file.clone()
    }

    /// The registration of a region that holds all of `bytes`, for a device to write or a peer to read.
    pub fn covering(
        &self,
        bytes: ViewMut<'_>,
        writable: bool,
        remote: Rights,
    ) -> Option<Arc<dyn Registration>> {
        /// Regions may nest, so the nearest start is not always the one.
        const CANDIDATES: usize = 4;
        let (index, start) = (self.index.read(), bytes.as_ptr().addr());
        let nearest = index.by_start.range(..=(start, u64::MAX)).rev();
        let suits = |entry: &&Entry| {
            let Facts { len, rights, .. } = *entry.facts;
            let base = entry.facts.start.addr() as u64;
            within(base, len, start as u64, bytes.len()).is_some()
                && (entry.writable || !writable)
                && rights.contains(remote)
        };
        let mut nearest = nearest.take(CANDIDATES).map(|(_, entry)| entry);
        nearest.find(suits)?.registration.clone()
    }

    /// One worker's way into the table.
    pub fn access(&self) -> Access {
        let presence = Arc::new(Presence::default());
        let mut workers = self.workers.lock();
        workers.retain(|worker| worker.strong_count() > 0);
        workers.push(Arc::downgrade(&presence));
        Access {
            presence,
            cache: [const { None }; Access::CACHED],
        }
    }
}

/// The offset of `len` bytes at `address` in the `size` bytes at `base`, if they lie inside.
#[inline(always)]
pub(crate) fn within(base: u64, size: usize, address: u64, len: usize) -> Option<usize> {
    let offset = address.wrapping_sub(base) as usize;
    (offset <= size.checked_sub(len)?).then_some(offset)
}

pub(crate) struct Access {
    presence: Arc<Presence>,
    cache: [Option<Arc<Facts>>; Self::CACHED],
}

/// Keeps a region from being unmapped. Nothing that can block or call the user runs meanwhile.
pub(crate) struct Entered<'a> {
    pub bytes: ViewMut<'a>,
    pub facts: &'a Facts,
    presence: &'a Presence,
}

impl Entered<'_> {
    /// Stays in the region, so that the next access to it needs no fence. [`Access::leave`] must
    /// follow before anything that can block or call the user.
    #[inline(always)]
    pub fn linger(self) {
        std::mem::forget(self);
    }
}

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        // Release: our accesses come before the unmapping that sees this.
        self.presence.0.store(0, Ordering::Release);
    }
}

impl Access {
    const CACHED: usize = 64;

    /// Ends a [lingering](Entered::linger).
    #[inline(always)]
    pub fn leave(&self) {
        self.presence.0.store(0, Ordering::Release);
    }

    /// Checks a peer's claim to `len` bytes at `address` of the region `id`.
    #[inline(always)]
    pub fn enter(
        &mut self,
        table: &RegionTable,
        id: u64,
        address: u64,
        len: usize,
        right: Rights,
    ) -> Result<Entered<'_>, ErrorKind> {
        let cached = &mut self.cache[id as usize % Self::CACHED];
        if cached.as_ref().is_none_or(|facts| facts.id != id) {
            table.look_up(id, cached);
        }
        let facts = cached.as_deref().ok_or(ErrorKind::StaleKey)?;
        let offset = within(facts.start.addr() as u64, facts.len, address, len)
            .ok_or(ErrorKind::OutOfBounds)?;
        if !facts.rights.contains(right) {
            return Err(ErrorKind::PermissionDenied);
        }
        if self.presence.0.load(Ordering::Relaxed) != id {
            self.presence.0.store(id, Ordering::SeqCst);
        }
        if !facts.live.load(Ordering::SeqCst) {
            self.presence.0.store(0, Ordering::Release);
            return Err(ErrorKind::StaleKey);
        }
        // SAFETY: the range lies in a live region, and `RegionTable::remove` waits for our presence.
        let bytes = unsafe { ViewMut::from_raw(facts.start.wrapping_add(offset), len) };
        Ok(Entered {
            bytes,
            facts,
            presence: &self.presence,
        })
    }
}
