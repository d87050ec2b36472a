//! The test lane's registered memory. Every access is checked against a live registration.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use ucs::memory::Rights;
use ucs::{Result, ViewMut, error};
use uct::{Domain, MemoryKey, Registration, Target};

#[derive(Debug)]
struct Region {
    start: usize,
    len: usize,
    writable: bool,
    remote: Rights,
}

type Regions = Arc<Mutex<BTreeMap<u32, Region>>>;

fn lock(regions: &Regions) -> MutexGuard<'_, BTreeMap<u32, Region>> {
    regions.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keys differ by side and by rail, so that using one for another is noticed.
fn key(id: u32, remote: bool) -> MemoryKey {
    let first = id << 2 | u32::from(remote) << 1;
    MemoryKey {
        rails: [first, first | 1, 0, 0],
        shift: 0,
    }
}

#[derive(Debug)]
pub(super) struct Memory {
    regions: Regions,
    limit: usize,
}

impl Region {
    fn holds(&self, start: usize, len: usize) -> bool {
        start >= self.start && start.saturating_add(len) <= self.start + self.len
    }
}

impl Memory {
    pub fn new(limit: usize) -> Self {
        let regions = Regions::default();
        Self { regions, limit }
    }

    /// Panics unless `local` opens these bytes to the device.
    pub fn check(&self, local: MemoryKey, start: usize, len: usize, write: bool) {
        let (regions, id) = (lock(&self.regions), local.rails[0] >> 2);
        let region = regions.get(&id).filter(|_| local == key(id, false));
        assert!(
            region.is_some_and(|region| region.holds(start, len) && (region.writable || !write)),
            "{len} bytes at {start:#x} are in use under {local:?}, which opens {region:x?}"
        );
    }

    /// Runs `touch` on a peer's target, if its key allows. The registration cannot end meanwhile.
    pub fn access<T>(
        &self,
        at: &Target,
        len: usize,
        needs: Rights,
        touch: impl FnOnce(ViewMut<'_>) -> T,
    ) -> Option<T> {
        let (regions, id) = (lock(&self.regions), at.key.rails[at.rail] >> 2);
        let start = at.address as usize;
        let opens = |region: &Region| region.holds(start, len) && region.remote.contains(needs);
        let allowed = at.key == key(id, true) && regions.get(&id).is_some_and(opens);
        // As on hardware, no key is looked at for no bytes.
        // SAFETY: whoever registered the bytes keeps them mapped, and lets peers do this to them.
        (allowed || len == 0).then(|| touch(unsafe { ViewMut::from_raw(start as *mut u8, len) }))
    }
}

// SAFETY: every access is checked against a live registration, under the lock that its drop takes.
unsafe impl Domain for Memory {
    unsafe fn register(
        &self,
        start: *mut u8,
        len: usize,
        writable: bool,
        remote: Rights,
    ) -> Result<Box<dyn Registration>> {
        static IDS: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(1);
        let changes = remote.intersects(Rights::WRITE | Rights::ATOMIC);
        assert!(writable || !changes, "{remote:?} on read-only memory");
        let mut regions = lock(&self.regions);
        if regions.values().map(|region| region.len).sum::<usize>() + len > self.limit {
            return Err(error!(
                Exhausted,
                "the locked-memory limit is {} bytes; raise `ulimit -l`", self.limit
            ));
        }
        let id = IDS.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        let region = Region {
            start: start as usize,
            len,
            writable,
            remote,
        };
        regions.insert(id, region);
        Ok(Box::new(Registered(self.regions.clone(), id)))
    }
}

struct Registered(Regions, u32);

impl Registration for Registered {
    fn local_key(&self) -> MemoryKey {
        key(self.1, false)
    }

    fn remote_key(&self) -> MemoryKey {
        key(self.1, true)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        lock(&self.0).remove(&self.1);
    }
}
