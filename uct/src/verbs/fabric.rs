//! The ports that a context uses, best first, and the memory registered with all of them.

use super::objects::{Owned, status};
use super::sizes::lockable;
use super::{Port, selection, sys};
use crate::{Domain, MAX_RAILS, MemoryKey, Registration};
use smallvec::SmallVec;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use ucs::memory::{Rights, page_size};
use ucs::{Result, Settings, error};

const MELLANOX: u32 = 0x02c9;
/// `IBV_ACCESS_RELAXED_ORDERING`, which a device that lacks it ignores.
const RELAXED_ORDERING: u32 = 1 << 20;

/// The domain of both RDMA lanes. A [`MemoryKey`] has a value for each port, in this order.
pub(crate) struct Fabric {
    pub ports: Vec<Arc<Port>>,
    /// The names of those, and of the ports that would have done as well.
    pub usable: Vec<String>,
    /// How many rails of a link may carry one transfer.
    pub stripes: u8,
    relaxed: bool,
    copies_on_fork: bool,
    /// The first of the devices' addresses that no region has had.
    unused: Arc<AtomicU64>,
}

impl Fabric {
    pub fn open(settings: &Settings) -> Result<Arc<Self>> {
        let (ports, usable) = selection::best_ports(settings)?;
        let stripes = (settings.max_rndv_rails.unwrap_or(2)).max(settings.max_rma_rails);
        Ok(Arc::new(Self {
            ports: ports.into_iter().map(Arc::new).collect(),
            usable,
            stripes: stripes.clamp(1, MAX_RAILS as u32) as u8,
            relaxed: settings.ib_relaxed_ordering.unwrap_or(true),
            copies_on_fork: protect_forks(),
            unused: Arc::new(AtomicU64::new(1 << 60)),
        }))
    }

    /// A fabric of one of its ports.
    pub fn only(&self, port: usize) -> Arc<Self> {
        Arc::new(Self {
            ports: vec![self.ports[port].clone()],
            usable: Vec::new(),
            unused: self.unused.clone(),
            ..*self
        })
    }

    /// The index of every port.
    pub fn all(&self) -> Range<usize> {
        0..self.ports.len()
    }

    /// The [`MemoryKey::shift`] for a new region.
    ///
    /// Linux gives an mlx5 region the very key of the last one that was deregistered, so an old key
    /// would open new memory at the same address. Each region that peers may access therefore gets
    /// addresses of its own. Receive buffers must not: libmlx5 copies small messages to them itself,
    /// as it would small reads if a queue pair had `sq_sig_all`.
    fn shift(&self, start: usize, len: usize, remote: Rights) -> u64 {
        let reuses_keys = |port: &Arc<Port>| port.limits.vendor_id == MELLANOX;
        if remote.is_empty() || !self.ports.iter().any(reuses_keys) {
            return 0;
        }
        // Keeping the alignment lets the device use huge pages.
        let align = len.clamp(page_size(), 1 << 30).next_power_of_two() as u64;
        let room = align.wrapping_add(len as u64);
        let first = self.unused.fetch_add(room, Ordering::Relaxed);
        first.wrapping_sub(start as u64).wrapping_add(align - 1) & !(align - 1)
    }

    /// [`Domain::register`] with some of the ports. The device's writes to `relaxed` memory may
    /// land in any order, but still before their completion does.
    ///
    /// # Safety
    /// As [`Domain::register`].
    pub(super) unsafe fn pin(
        &self,
        ports: Range<usize>,
        (start, len): (*mut u8, usize),
        writable: bool,
        remote: Rights,
        relaxed: bool,
    ) -> Result<Box<dyn Registration>> {
        let (local, remote) = match writable {
            true => (sys::ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0, remote),
            false => (0, remote & Rights::READ),
        };
        let local = local | (u32::from(relaxed && self.relaxed) * RELAXED_ORDERING);
        let (mut all, shift) = (Regions::default(), self.shift(start.addr(), len, remote));
        (all.local.shift, all.remote.shift) = (shift, shift);
        let address = (start as u64).wrapping_add(shift);
        // Devices refuse an empty region, and check no key for an empty transfer.
        for index in ports.filter(|_| len > 0) {
            let port = &self.ports[index];
            let (access, action) = (local | port.access(remote), "register memory with");
            // SAFETY: the caller keeps the memory mapped until the region, which is new, is dropped.
            unsafe {
                let region = Owned::new(sys::ibv_dereg_mr, action, &port.name, || {
                    sys::ibv_reg_mr_iova(port.domain(), start.cast(), len, address, access as _)
                })?;
                (all.local.rails[index], all.remote.rails[index]) =
                    ((*region.raw()).lkey, (*region.raw()).rkey);
                all.regions.push((region, port.clone()));
            }
        }
        Ok(Box::new(all))
    }
}

/// Says whether the kernel leaves pinned pages with the parent of a fork, as Linux does from 5.12.
/// Otherwise libibverbs is asked to keep registered pages out of children.
fn protect_forks() -> bool {
    const DISABLED: u32 = 0;
    const UNNEEDED: u32 = 2;
    // SAFETY: the call has no precondition.
    let protection = unsafe { sys::ibv_is_fork_initialized() };
    if protection != DISABLED {
        return protection == UNNEEDED;
    }
    // The library learns it through RDMA netlink, which a container may lack.
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let version = release.split(['.', '-']).take(2);
    let recent = version.map(|part| part.parse().unwrap_or(0)).ge([5, 12]);
    // SAFETY: the call has no precondition.
    if !recent && let Err(cause) = status(unsafe { sys::ibv_fork_init() }) {
        ucs::log!(
            WARN,
            "registered memory is not safe across fork: {cause}; set RDMAV_FORK_SAFE=1"
        );
    }
    recent
}

#[derive(Default)]
struct Regions {
    regions: SmallVec<[(Owned<sys::ibv_mr>, Arc<Port>); 1]>,
    local: MemoryKey,
    remote: MemoryKey,
}

impl Registration for Regions {
    fn local_key(&self) -> MemoryKey {
        self.local
    }

    fn remote_key(&self) -> MemoryKey {
        self.remote
    }
}

// SAFETY: the device enforces the access flags, and dropping `Regions` deregisters the memory.
unsafe impl Domain for Fabric {
    unsafe fn register(
        &self,
        start: *mut u8,
        len: usize,
        writable: bool,
        remote: Rights,
    ) -> Result<Box<dyn Registration>> {
        // A peer's puts must land in order, since the owner may poll for the last.
        let relaxed = !remote.intersects(Rights::WRITE | Rights::ATOMIC);
        // SAFETY: our caller keeps the memory mapped, and lets peers do what `remote` says.
        unsafe { self.pin(self.all(), (start, len), writable, remote, relaxed) }
    }

    fn cache_allowance(&self) -> Result<usize> {
        if !self.copies_on_fork {
            let why =
                "pinned pages are not safe across fork before Linux 5.12, or with RDMAV_FORK_SAFE";
            return Err(error!(Unsupported, "{why}"));
        }
        Ok(lockable().map_or(usize::MAX, |limit| limit / 4 / self.ports.len()))
    }
}
