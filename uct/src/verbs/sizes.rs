//! How deep a worker's queues are: what the settings ask for, cut to what the devices and the
//! locked-memory limit allow.

use super::Fabric;
use super::buffers::BUFFER;
use super::objects::locked_memory_limit;
use rustix::thread::{CapabilitySet, capabilities};
use ucs::{ErrorKind, Result, Settings};

/// What a request takes of a send queue's locked memory, at the most.
const SLOT: usize = 512;
/// How many send queues a lane's share of the limit should hold.
const QUEUES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sizes {
    /// The most buffers in a port's shared receive queue.
    pub receives: u32,
    /// The most bounce buffers.
    pub bounces: u32,
    /// Work requests in one send queue.
    pub depth: u32,
    /// Work requests in all send queues of a port.
    pub sends: u32,
}

/// Whether the caller has `CAP_IPC_LOCK` in the first user namespace, which lifts the limit.
fn may_lock_any_amount() -> bool {
    const FIRST_USER_NAMESPACE: u64 = 0xefff_fffd;
    let namespace = rustix::fs::stat("/proc/thread-self/ns/user");
    namespace.map_or(true, |it| it.st_ino == FIRST_USER_NAMESPACE)
        && capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK))
}

/// How many bytes this process may lock, if there is a limit that binds it.
pub(super) fn lockable() -> Option<usize> {
    locked_memory_limit().filter(|_| !may_lock_any_amount())
}

impl Sizes {
    const MAX_BOUNCES: u32 = 4096;
    const MAX_WINDOW: u32 = 64;

    /// The sizes to try first.
    pub fn new(fabric: &Fabric, settings: &Settings) -> Self {
        let mut sizes = Self {
            receives: settings.rc_rx_queue_len,
            bounces: settings.rc_tx_cq_len.min(Self::MAX_BOUNCES),
            depth: settings.rc_tx_queue_len,
            sends: settings.rc_tx_cq_len,
        };
        for limits in fabric.ports.iter().map(|port| &port.limits) {
            let half_of_queue = limits.max_cqe as u32 / 2;
            let most = half_of_queue.min(limits.max_srq_wr as u32);
            sizes.receives = sizes.receives.min(most);
            // mlx5 states this limit in blocks of 64 bytes, of which a request takes up to 8.
            let most = limits.max_qp_wr as u32;
            sizes.depth = sizes.depth.min((most / 8).max(most.min(256)));
            sizes.sends = sizes.sends.min(half_of_queue);
        }
        lockable().map_or(sizes, |limit| sizes.within(limit / fabric.ports.len()))
    }

    /// Gives the buffers a quarter of a port's `limit`, and the send queues an eighth. The other
    /// lane and the user's memory need the rest.
    fn within(self, limit: usize) -> Self {
        let cut = |size: u32, most: usize, least: usize| most.max(least).min(size as usize) as u32;
        let (buffers, slots) = (limit / 4 / BUFFER, limit / 8 / SLOT);
        Self {
            receives: cut(self.receives, buffers * 2 / 3, 2),
            bounces: cut(self.bounces, buffers / 3, 2),
            // Devices round a queue up to a power of two.
            depth: cut(self.depth, 1 << (slots / QUEUES).max(1).ilog2(), 4),
            sends: cut(self.sends, slots, 4),
        }
    }

    /// Calls `make` with these sizes, and with ever smaller ones while memory is short.
    pub fn shrink_to_fit<T>(self, mut make: impl FnMut(Self) -> Result<T>) -> Result<(T, Self)> {
        let half = |size: u32, least: u32| (size / 2).max(least).min(size);
        let smaller = Self {
            receives: half(self.receives, 2),
            bounces: half(self.bounces, 2),
            depth: half(self.depth, 4),
            sends: half(self.sends, 4),
        };
        match make(self) {
            Err(cause) if cause.kind() == ErrorKind::Exhausted && smaller != self => {
                smaller.shrink_to_fit(make)
            }
            made => made.map(|made| (made, self)),
        }
    }

    /// How many frames and notifications one link may send before it hears from us.
    pub fn window(&self) -> u16 {
        let window = (self.receives / 4).max(self.receives.min(4));
        window.min(Self::MAX_WINDOW) as u16
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lane_with_its_send_queues_stays_within_three_eighths_of_the_limit() {
        let asked = Sizes {
            receives: 4096,
            bounces: 4096,
            depth: 256,
            sends: 4096,
        };
        for limit in [1 << 20, 8 << 20, 50_000_000, 64 << 20] {
            let sizes = asked.within(limit);
            let buffers = (sizes.receives + sizes.bounces) as usize * BUFFER;
            let total = buffers + QUEUES * sizes.depth as usize * SLOT;
            assert!((limit / 4..=limit / 8 * 3).contains(&total), "{sizes:?}");
        }
        assert_eq!(asked.within(1 << 30), asked);
    }
}
