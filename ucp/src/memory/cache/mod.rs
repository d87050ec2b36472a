//! The registration cache: keeps a buffer's pages registered after its operation.
//!
//! A registration holds the pages that the buffer had, so it is wrong once those are unmapped. Only
//! memory is cached whose end is sure to be heard of: from the program, the kernel, or both. The program's
//! word saves a system call on each use, but Open MPI's leaves out what `mremap` moves pages onto.
//! An entry has the pages of one buffer and is never merged with its neighbours, since an unmapping
//! may be announced before it happens, and a wider one could pin pages that are about to go.

mod areas;
mod entries;
pub(crate) mod unmaps;
mod watcher;

use crate::process::PerProcess;
use entries::Entries;
use parking_lot::{Mutex, MutexGuard};
use rangemap::RangeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use ucs::memory::{Rights, page_size};
use ucs::{Result, Settings, ViewMut, error};
use uct::{Domain, Registration};
use watcher::Watcher;

/// Nothing says when memory that is not watched has gone. So after this many buffers have been
/// passed over, what is known of the mappings is forgotten.
const PASSES_PER_LOOK: u64 = 4096;
/// How many small buffers a full cache remembers having seen once.
const CANDIDATES: usize = 64;

/// Who tells a registration cache that memory has been unmapped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum UnmapEvents {
    /// The program does, through `ucm_vm_munmap`, as Open MPI does. The kernel adds what it can.
    #[default]
    Program,
    /// The kernel alone does.
    Userfaultfd,
}

impl std::fmt::Display for UnmapEvents {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Program => "the program's events",
            Self::Userfaultfd => "userfaultfd",
        })
    }
}

/// What a context's registration cache holds, and what it has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStatus {
    /// Its source of events.
    pub events: UnmapEvents,
    /// The registrations that it holds.
    pub entries: usize,
    /// Their bytes, in whole pages.
    pub bytes: usize,
    /// Buffers that it had.
    pub hits: u64,
    /// Buffers that it registered.
    pub misses: u64,
    /// Buffers that it could not take, or had no room for.
    pub passed: u64,
    /// Entries that it dropped to make room.
    pub evictions: u64,
    /// Entries that it dropped because their memory was unmapped.
    pub invalidations: u64,
}

impl std::fmt::Display for CacheStatus {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "with {}: {} entries of {} bytes, {} hits, {} misses, ",
            self.events, self.entries, self.bytes, self.hits, self.misses
        )?;
        write!(
            f,
            "{} passed over, {} evicted, {} unmapped",
            self.passed, self.evictions, self.invalidations
        )
    }
}

struct State {
    entries: Entries<Arc<dyn Registration>>,
    /// Mappings that have been looked at, and whether their buffers may be cached.
    areas: RangeMap<usize, bool>,
    candidates: [usize; CANDIDATES],
    counts: CacheStatus,
}

pub(crate) struct Cache {
    domain: Arc<dyn Domain>,
    watcher: Result<&'static Watcher>,
    /// The most entries and bytes.
    most: (usize, usize),
    page: usize,
    pid: u32,
    /// How much of the log of unmapped ranges it has read. It changes only under the lock.
    read: AtomicU64,
    state: Mutex<State>,
}

static CACHES: PerProcess<Mutex<Vec<Weak<Cache>>>> = PerProcess::new();

/// Empties the process's caches, and says whether they held anything.
fn give_way() -> bool {
    let caches = Vec::from_iter(CACHES.get().lock().iter().filter_map(Weak::upgrade));
    let empty = |cache: &Arc<Cache>| cache.evict(0..usize::MAX);
    caches.iter().map(empty).sum::<usize>() > 0
}

impl Cache {
    /// A cache for the domain's registrations, or why there is none.
    pub fn new(domain: Option<&Arc<dyn Domain>>, settings: &Settings) -> Result<Arc<Self>> {
        let domain = domain.ok_or_else(|| error!(NoDevice, "there is no RDMA lane"))?;
        if !settings.rcache_enable {
            return Err(error!(Unsupported, "UCX_RCACHE_ENABLE=n"));
        }
        let bytes = (settings.rcache_max_size.unwrap_or(4 << 30)).min(domain.cache_allowance()?);
        let cache = Arc::new(Self {
            domain: domain.clone(),
            watcher: match settings.mem_events {
                true => Watcher::get(),
                false => Err(error!(Unsupported, "UCX_MEM_EVENTS=n")),
            },
            most: (settings.rcache_max_regions.unwrap_or(16_384), bytes),
            page: page_size(),
            pid: std::process::id(),
            read: unmaps::count().into(),
            state: Mutex::new(State {
                entries: Entries::new(),
                areas: RangeMap::new(),
                candidates: [0; CANDIDATES],
                counts: CacheStatus::default(),
            }),
        });
        cache.events()?;
        uct::relieve_locked_memory_with(give_way);
        let mut caches = CACHES.get().lock();
        caches.retain(|cache| cache.strong_count() > 0);
        caches.push(Arc::downgrade(&cache));
        Ok(cache)
    }

    /// Who it hears from now.
    #[inline]
    fn events(&self) -> Result<UnmapEvents> {
        let why = "the program does not announce unmapped memory as Open MPI does";
        match &self.watcher {
            _ if unmaps::are_promised() => Ok(UnmapEvents::Program),
            Ok(_) => Ok(UnmapEvents::Userfaultfd),
            Err(cause) => Err(error!(Unsupported, "{why}, and {cause}")),
        }
    }

    pub fn status(&self) -> Result<CacheStatus> {
        if self.pid != std::process::id() {
            return Err(error!(
                Closed,
                "the context belongs to the parent of this process"
            ));
        }
        let events = self.events()?;
        _ = self.watcher.as_ref().map(|it| it.is_current(events));
        let state = self.current();
        let (entries, bytes) = state.entries.size();
        Ok(CacheStatus {
            events,
            entries,
            bytes,
            ..state.counts
        })
    }

    /// Drops what has been unmapped, so that its pages and its keys do not linger.
    #[inline]
    pub fn tidy(&self) {
        if self.read.load(Relaxed) != unmaps::count() {
            drop(self.current());
        }
    }

    /// Drops the entries that hold any of `bytes`, and says how many.
    pub fn evict(&self, bytes: Range<usize>) -> usize {
        let state = &mut *self.state.lock();
        let count = state.entries.remove_overlapping(&bytes);
        state.counts.evictions += count as u64;
        count
    }

    /// The state, without what the log says has been unmapped.
    #[inline]
    fn current(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if self.read.load(Relaxed) != unmaps::count() {
            self.catch_up(&mut state, self.read.load(Relaxed));
        }
        state
    }

    fn catch_up(&self, state: &mut State, from: u64) {
        let count = unmaps::count();
        for range in unmaps::read(from..count).filter(|range| !range.is_empty()) {
            let pages = self.pages(range);
            state.counts.invalidations += state.entries.remove_overlapping(&pages) as u64;
            state.areas.remove(pages);
        }
        if state.areas.len() > 1024 {
            state.areas.clear();
        }
        self.read.store(count, Relaxed);
    }

    #[inline]
    fn pages(&self, bytes: Range<usize>) -> Range<usize> {
        let end = bytes.end.checked_next_multiple_of(self.page);
        bytes.start & !(self.page - 1)..end.unwrap_or(usize::MAX)
    }

    /// A registration that holds `bytes`, which are not empty. Devices may write it, and peers read
    /// it. A buffer that is `cheap` to copy does not displace others until it is seen again.
    pub fn get(&self, bytes: ViewMut<'_>, cheap: bool) -> Option<Arc<dyn Registration>> {
        let start = bytes.as_ptr().addr();
        // If the source of events changes after this, the log says so from here on.
        let (pages, mut since) = (self.pages(start..start + bytes.len()), unmaps::count());
        let (events, watcher) = (self.events().ok()?, self.watcher.as_ref().ok().copied());
        let trusted = watcher.is_none_or(|watcher| watcher.is_current(events));
        since = watcher.map_or(since, |_| unmaps::count());
        let mut guard = self.current();
        let state = &mut *guard;
        if trusted && let Some(found) = state.entries.find(&pages) {
            state.counts.hits += 1;
            return Some(found.clone());
        }
        let area = state.areas.get_key_value(&pages.start).filter(|_| trusted);
        let known = area.and_then(|(area, &good)| (!good || area.end >= pages.end).then_some(good));
        let candidate = &mut state.candidates[pages.start / self.page % CANDIDATES];
        let (count, held) = state.entries.size();
        let displaces = count >= self.most.0 || held + pages.len() > self.most.1;
        let is_new = cheap && displaces && std::mem::replace(candidate, start) != start;
        if known == Some(false) || is_new || pages.len() > self.most.1 || self.most.0 == 0 {
            state.counts.passed += 1;
            if state.counts.passed.is_multiple_of(PASSES_PER_LOOK) {
                state.areas.clear();
            }
            return None;
        }
        drop(guard);
        let area = known.map_or_else(|| examine(&pages, watcher), |_| (pages.clone(), true));
        self.add(bytes.as_ptr().with_addr(pages.start), pages, area, since)
    }

    /// Registers pages, if their area may be cached. The log counts from index `since`.
    #[cold]
    fn add(
        &self,
        start: *mut u8,
        pages: Range<usize>,
        (area, good): (Range<usize>, bool),
        since: u64,
    ) -> Option<Arc<dyn Registration>> {
        // SAFETY: the domain holds pages, not addresses. Devices write only what an operation
        // names, and an entry is not used again once its memory has been unmapped.
        let register = || unsafe { self.domain.register(start, pages.len(), true, Rights::READ) };
        let made = good.then(|| uct::lock_memory(register));
        let made = made.and_then(Result::ok).map(Arc::from);
        let state = &mut *self.current();
        state.areas.insert(area, good);
        match &made {
            Some(made) => {
                state.counts.misses += 1;
                state.entries.insert(pages, Arc::clone(made));
            }
            None => {
                state.counts.passed += 1;
                state.areas.insert(pages, false);
            }
        }
        self.catch_up(state, since);
        while state.entries.size().0 > self.most.0 || state.entries.size().1 > self.most.1 {
            state.entries.evict();
            state.counts.evictions += 1;
        }
        made
    }
}

/// The mappings that hold `pages`, and whether they may be cached. If so, they are now watched.
fn examine(pages: &Range<usize>, watcher: Option<&Watcher>) -> (Range<usize>, bool) {
    match (mappings(pages), watcher) {
        // Another thread may have unmapped a neighbour meanwhile, and a hole is not watched.
        ((whole, true), Some(watcher)) if watcher.has_room() && watcher.watch(&whole) => {
            mappings(pages)
        }
        ((whole, ordinary), _) => (whole, ordinary && watcher.is_none()),
    }
}

/// The mappings that hold `pages` if all are ordinary, or else one that is not.
fn mappings(pages: &Range<usize>) -> (Range<usize>, bool) {
    let mut whole = pages.start..pages.start;
    while whole.end < pages.end {
        match areas::holding(whole.end) {
            Some(area) if area.ordinary => {
                whole = whole.start.min(area.range.start)..area.range.end
            }
            Some(area) => return (area.range, false),
            None => return (pages.clone(), false),
        }
    }
    (whole, true)
}
