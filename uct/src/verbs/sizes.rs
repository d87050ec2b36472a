//! How deep a worker's queues are: what the settings ask for, cut to what the devices and the
//! locked-memory limit allow.

use super::Fabric;
use super::buffers::BUFFER;
use super::objects::locked_memory_limit;
use ucs::Settings;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sizes {
    /// Buffers in the shared receive queue.
    pub receives: u32,
    /// Bounce buffers.
    pub bounces: u32,
    /// Work requests in one send queue.
    pub depth: u32,
    /// Work requests in all send queues of a rail.
    pub sends: u32,
}

/// Whether the caller has `CAP_IPC_LOCK`, which lifts the limit.
fn may_lock_any_amount() -> bool {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let mask = mask.and_then(|text| u64::from_str_radix(text.trim(), 16).ok());
    mask.is_some_and(|mask| mask & 1 << 14 != 0)
}

impl Sizes {
    const MAX_BOUNCES: u32 = 128;

    /// The sizes to try first. The buffers get a quarter of the limit: the user's memory needs the rest.
    pub fn new(fabric: &Fabric, settings: &Settings) -> Self {
        let mut sizes = Self {
            receives: settings.rc_rx_queue_len,
            bounces: settings.rc_tx_queue_len.min(Self::MAX_BOUNCES),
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
        if let Some(limit) = locked_memory_limit().filter(|_| !may_lock_any_amount()) {
            while (sizes.receives + sizes.bounces) as usize * BUFFER * fabric.ports.len()
                > limit / 4
                && let Some(smaller) = sizes.halved()
            {
                sizes = smaller;
            }
        }
        sizes
    }

    /// The next smaller sizes that work, if there are any.
    pub fn halved(self) -> Option<Self> {
        let half = |size: u32, least: u32| (size / 2).max(least).min(size);
        let smaller = Self {
            receives: half(self.receives, 2),
            bounces: half(self.bounces, 2),
            depth: half(self.depth, 4),
            sends: half(self.sends, 4),
        };
        (smaller != self).then_some(smaller)
    }

    /// How many frames and notifications one peer may send before it hears from us. The receive
    /// queue is shared, so more than four busy peers can still empty it; their devices then retry.
    pub fn window(&self) -> u16 {
        let window = (self.receives / 4).max(self.receives.min(4));
        window.try_into().unwrap_or(u16::MAX)
    }
}
