//! The ports that a context uses, best first, and the memory registered with all of them.

use super::objects::{Owned, status};
use super::port::{Port, open_device};
use super::sys;
use crate::{Domain, MemoryKey, Registration};
use smallvec::SmallVec;
use std::cmp::Reverse;
use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use ucs::memory::{Rights, page_size};
use ucs::settings::glob;
use ucs::{Error, Result, Settings, error};

const MELLANOX: u32 = 0x02c9;

/// The domain of both RDMA lanes. Rail `n` of every link starts at port `n`.
pub(crate) struct Fabric {
    pub ports: Vec<Arc<Port>>,
    /// The first of the devices' addresses that no region has had.
    unused: AtomicU64,
}

/// Whether an item of `UCX_NET_DEVICES` names the port, or its whole device.
fn names(item: &str, port: &str) -> bool {
    let device = port.rsplit_once(':').map_or(port, |(device, _)| device);
    glob(item, port) || glob(item, device)
}

fn current_numa_node() -> Option<u32> {
    let (mut cpu, mut node) = (0u32, 0u32);
    // SAFETY: both are valid places for the results, and the third argument is unused.
    let code = unsafe { libc::syscall(libc::SYS_getcpu, &raw mut cpu, &raw mut node, 0usize) };
    (code == 0).then_some(node)
}

/// Every port that the settings allow, or the reason that it cannot be used.
fn open_ports(settings: &Settings) -> Result<Vec<Result<Port>>> {
    let mut count = 0;
    // SAFETY: `count` is a valid place for the result.
    let list = unsafe { sys::ibv_get_device_list(&mut count) };
    if list.is_null() {
        let cause = std::io::Error::last_os_error();
        let why = match cause.raw_os_error() {
            Some(libc::ENOSYS) => "no RDMA device was found: the kernel has no RDMA support",
            Some(libc::EOPNOTSUPP) => "cannot load libibverbs.so.1; install rdma-core",
            _ => return Err(Error::os("list the RDMA devices", cause)),
        };
        return Err(error!(NoDevice, "{why}"));
    }
    let (mut ports, chosen) = (Vec::new(), &settings.net_devices);
    // SAFETY: the list holds `count` devices until it is freed, and an open one outlives it.
    unsafe {
        for &device in std::slice::from_raw_parts(list, count.max(0) as usize) {
            let device_name = CStr::from_ptr(sys::ibv_get_device_name(device)).to_string_lossy();
            let count = open_device(device, &device_name).map(|(_, limits)| limits.phys_port_cnt);
            for number in 1..=count.clone().unwrap_or(0) {
                let name = format!("{device_name}:{number}");
                let why = || error!(NoDevice, "{name} is left out by UCX_NET_DEVICES={chosen}");
                ports.push(match chosen.allows(|item| names(item, &name)) {
                    true => Port::open(device, name, number, settings),
                    false => Err(why()),
                });
            }
            ports.extend(count.err().map(Err));
        }
        sys::ibv_free_device_list(list);
    }
    Ok(ports)
}

impl Fabric {
    /// Opens the best ports: on the caller's NUMA node, then fastest, then as `UCX_NET_DEVICES` lists them.
    pub fn open(settings: &Settings) -> Result<Arc<Self>> {
        let mut refusals = Vec::new();
        let usable = |port: Result<Port>| port.map_err(|cause| refusals.push(cause)).ok();
        let found = open_ports(settings)?.into_iter();
        let mut ports: Vec<_> = found.filter_map(usable).map(Arc::new).collect();
        if ports.is_empty() {
            let Some(first) = refusals.first() else {
                return Err(error!(NoDevice, "no RDMA device was found"));
            };
            let reasons: Vec<_> = refusals.iter().map(Error::to_string).collect();
            let why = format!("no RDMA port can be used: {}", reasons.join("; "));
            return Err(Error::new(first.kind(), why));
        }
        let (node, items) = (current_numa_node(), settings.net_devices.items());
        ports.sort_by_cached_key(|port| {
            let far = (port.numa_node.zip(node)).is_some_and(|(its, ours)| its != ours);
            let listed = items.iter().position(|item| names(item, &port.name));
            (far, Reverse(port.megabits), listed, port.name.clone())
        });
        ports.truncate((settings.max_rma_rails as usize).clamp(1, crate::MAX_RAILS));
        protect_forks();
        let unused = AtomicU64::new(1 << 60);
        Ok(Arc::new(Self { ports, unused }))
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
}

/// On kernels before 5.12, a fork would otherwise move registered pages from under the device.
fn protect_forks() {
    const FORK_DISABLED: u32 = 0;
    // SAFETY: neither call has a precondition.
    if unsafe { sys::ibv_is_fork_initialized() } == FORK_DISABLED
        // SAFETY: as above.
        && let Err(cause) = status(unsafe { sys::ibv_fork_init() })
    {
        ucs::log!(
            WARN,
            "registered memory is not safe across fork: {cause}; set RDMAV_FORK_SAFE=1"
        );
    }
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
        let (local, remote) = match writable {
            true => (sys::ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0, remote),
            false => (0, remote & Rights::READ),
        };
        let (mut all, shift) = (Regions::default(), self.shift(start.addr(), len, remote));
        (all.local.shift, all.remote.shift) = (shift, shift);
        let address = (start as u64).wrapping_add(shift);
        // Devices refuse an empty region, and check no key for an empty transfer.
        for (rail, port) in self.ports.iter().enumerate().filter(|_| len > 0) {
            let access = local | port.access(remote);
            let (end, name) = (sys::ibv_dereg_mr, &port.name);
            // SAFETY: the caller keeps the memory mapped until the region, which is new, is dropped.
            unsafe {
                let region =
                    sys::ibv_reg_mr_iova(port.domain(), start.cast(), len, address, access as _);
                let region =
                    Owned::new(region, end, format_args!("register {len} bytes with"), name)?;
                (all.local.rails[rail], all.remote.rails[rail]) =
                    ((*region.raw()).lkey, (*region.raw()).rkey);
                all.regions.push((region, port.clone()));
            }
        }
        Ok(Box::new(all))
    }
}
