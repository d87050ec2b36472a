//! Which ports a process uses.

use super::port::{Port, open_device};
use super::sizes::lockable;
use super::sys;
use crate::MAX_RAILS;
use std::ffi::CStr;
use ucs::settings::names_device;
use ucs::{Error, Result, Settings, error};

/// Every port locks each registration anew, so a process has only one for so much of its limit.
const LOCKABLE_PER_PORT: usize = 32 << 20;

/// Where launchers put a process's rank within its host.
const LOCAL_RANKS: [&str; 5] = [
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
    "LOCAL_RANK",
];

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
                ports.push(match chosen.allows(|item| names_device(item, &name)) {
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

/// A number that differs among the processes of a host.
fn local_id(settings: &Settings) -> usize {
    let rank = |name| std::env::var(name).ok()?.trim().parse().ok();
    let known = (settings.node_local_id).or_else(|| LOCAL_RANKS.into_iter().find_map(rank));
    // Process ids tend to come in strides, which would all pick the same port.
    known.unwrap_or(std::process::id().wrapping_mul(0x9e37_79b9) >> 16) as usize
}

/// The ports to use, best first: by their class, then on the caller's NUMA node, then as
/// `UCX_NET_DEVICES` lists them. Each process of a host starts elsewhere among equals. With them
/// come the names of all that work.
pub(super) fn best_ports(settings: &Settings) -> Result<(Vec<Port>, Vec<String>)> {
    let mut refusals = Vec::new();
    let usable = |port: Result<Port>| port.map_err(|cause| refusals.push(cause)).ok();
    let found = open_ports(settings)?.into_iter();
    let mut ports: Vec<_> = found.filter_map(usable).collect();
    let (node, items) = (current_numa_node(), settings.net_devices.items());
    for port in &mut ports {
        port.address.far = (port.numa_node.zip(node)).is_some_and(|(its, ours)| its != ours);
    }
    let listed = |port: &Port| items.iter().position(|item| names_device(item, &port.name));
    ports.sort_by_key(|port| (port.address.class(), listed(port), port.name.clone()));
    let Some(common) = ports.first().map(|port| port.name.clone()) else {
        let Some(first) = refusals.first() else {
            return Err(error!(NoDevice, "no RDMA device was found"));
        };
        let reasons: Vec<_> = refusals.iter().map(Error::to_string).collect();
        let why = format!("no RDMA port can be used: {}", reasons.join("; "));
        return Err(Error::new(first.kind(), why));
    };
    let rank = |port: &Port| (port.address.class(), port.address.far, listed(port));
    ports.sort_by_key(rank);
    for equals in ports.chunk_by_mut(|one, other| rank(one) == rank(other)) {
        equals.rotate_left(local_id(settings) % equals.len());
    }
    let asked = (settings.max_rma_rails).max(settings.max_rndv_rails.unwrap_or(1)) as usize;
    let affordable = lockable().map_or(MAX_RAILS, |limit| limit / LOCKABLE_PER_PORT);
    let most = asked.max(affordable).clamp(1, MAX_RAILS);
    // All processes keep one same port, since each port may be on a network of its own.
    if let Some(at) = (most..ports.len()).find(|&at| ports[at].name == common) {
        ports.swap(at, most - 1);
    }
    let usable = ports.iter().map(|port| port.name.clone()).collect();
    ports.truncate(most);
    Ok((ports, usable))
}
