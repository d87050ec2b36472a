//! The one place that registers memory with RDMA devices, and what it may use instead: the regions,
//! and the cache.

use super::buffer::Buffer;
use super::cache::{Cache, unmaps::Promise};
use super::table::RegionTable;
use crate::plan::LanePlan;
use crate::process::warn_once;
use std::sync::Arc;
use ucs::Result;
use ucs::memory::Rights;
use ucs::settings::AtomicMode;
use uct::{Domain, Registration, lock_memory};

/// What the workers and regions of one context share.
pub(crate) struct Registrar {
    pub regions: RegionTable,
    pub domain: Option<Arc<dyn Domain>>,
    pub cache: Result<Arc<Cache>>,
    pub _promise: Option<Promise>,
    /// For a region that does not say.
    pub atomics: AtomicMode,
    /// Whether peers on this host may read user memory by themselves.
    pub single_copy: bool,
}

impl Registrar {
    /// Whether the devices of `domain` reach what this registers.
    pub fn serves(&self, domain: &Arc<dyn Domain>) -> bool {
        matches!(&self.domain, Some(ours) if Arc::ptr_eq(ours, domain))
    }

    /// Deregisters what the cache holds of memory that has been unmapped.
    pub fn tidy(&self) {
        self.cache.iter().for_each(|cache| cache.tidy());
    }

    /// Takes a buffer out of the cache, so that its keys die with their last request.
    pub fn forget(&self, buffer: &Buffer) {
        if let (Ok(cache), Some(bytes)) = (&self.cache, buffer.as_flat()) {
            let start = bytes.as_ptr().addr();
            cache.evict(start..start + bytes.len());
        }
    }

    /// Opens a region to the devices, if there are any, and says whether they may write it.
    ///
    /// # Safety
    /// The memory stays valid until the registration is dropped.
    pub unsafe fn region(
        &self,
        start: *mut u8,
        len: usize,
        mut rights: Rights,
        atomics: bool,
    ) -> Result<Option<(Arc<dyn Registration>, bool)>> {
        let Some(domain) = self.domain.as_ref().filter(|_| len > 0) else {
            return Ok(None);
        };
        let read_only = !rights.intersects(Rights::WRITE | Rights::ATOMIC);
        rights.set(Rights::ATOMIC, atomics);
        let register = |writable| {
            // SAFETY: the caller keeps the memory for as long as the registration.
            let done = lock_memory(|| unsafe { domain.register(start, len, writable, rights) });
            done.map(|done| Some((done.into(), writable)))
        };
        match register(true) {
            Err(_) if read_only => register(false),
            done => done,
        }
    }

    /// A registration that holds a request's buffer: its region's, a cached one, or for a large one
    /// a new one. The request drops it before it completes.
    pub fn buffer(
        &self,
        plan: &LanePlan,
        buffer: &Buffer,
        writable: bool,
        remote: Rights,
    ) -> Option<Arc<dyn Registration>> {
        let bytes = buffer.as_flat()?;
        if !plan.native || bytes.is_empty() {
            return None;
        }
        let is_large = bytes.len() >= plan.register_from;
        let cache = self.cache.as_ref().ok();
        let cache = cache.filter(|_| bytes.len() >= plan.device.zcopy_from);
        let found = self.regions.covering(bytes, writable, remote);
        found.or_else(|| cache?.get(bytes, !is_large)).or_else(|| {
            let domain = self.domain.as_ref().filter(|_| is_large)?;
            // SAFETY: the buffer lasts until its request completes, and peers may only read.
            let done = lock_memory(|| unsafe {
                domain.register(bytes.as_ptr(), bytes.len(), writable, remote)
            });
            let warn = |cause| warn_once!("a buffer is copied instead of registered: {cause}");
            done.map_err(warn).ok().map(Arc::from)
        })
    }
}
