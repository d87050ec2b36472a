//! What a lane can do, and what it costs.

bitflags::bitflags! {
    /// Abilities that some lanes have. Each names the calls that it makes usable.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Features: u32 {
        /// Peers share a kernel and a user, so they may map each other's shared files:
        /// [`Lane::send_file`](crate::Lane::send_file).
        const SHARED_MEMORY = 1;
        /// 64-bit add and compare-and-swap by the device: [`Lane::atomic`](crate::Lane::atomic).
        const ATOMICS = 2;
        /// It reaches only the worker that it belongs to.
        const OWN_WORKER_ONLY = 4;
        /// Frames straight from registered memory: [`Lane::send_registered`](crate::Lane::send_registered).
        const REGISTERED_SENDS = 8;
    }
}

/// The largest size that each form of one operation takes. Zero means that the form is absent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// Inside the lane's own descriptor: a slot or a work request.
    pub short: usize,
    /// Copied through the lane's buffers.
    pub bcopy: usize,
    /// Straight from or into the caller's memory.
    pub zcopy: usize,
}

impl Limits {
    pub(crate) fn new(short: usize, bcopy: usize, zcopy: usize) -> Self {
        Self {
            short,
            bcopy,
            zcopy,
        }
    }
}

/// The limits, abilities and costs of a lane. Start from `Caps::default()`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Caps {
    /// The optional abilities.
    pub features: Features,
    /// The body of a frame. `bcopy` holds for any header, and is at least 64. `short` holds for a
    /// header of one word; each further word takes 8 bytes of it.
    pub send: Limits,
    /// Puts that need nothing from the target's CPU. All zero if the lane has none.
    pub put: Limits,
    /// Gets that need nothing from the target's CPU. All zero if the lane has none.
    pub get: Limits,
    /// The widths in bytes of the masked atomics that the device performs, ORed together.
    pub masked_widths: usize,
    /// If not zero, both CPUs copy at once when a transfer is cut into pieces of at least this size.
    pub pipeline: usize,
    /// The size from which zcopy beats bcopy, for memory that needs no registering or has had it.
    pub zcopy_from: usize,
    /// The size from which a rendezvous beats sending at once.
    pub rendezvous_from: usize,
    /// Typical one-way latency in nanoseconds. The lowest lane that reaches a peer is chosen.
    pub latency_ns: u32,
    /// Typical bandwidth, for estimates only.
    pub bytes_per_ns: u32,
    /// If not zero, the lane is preferred to the other RDMA lanes once a worker has this many peers.
    pub preferred_from_peers: usize,
}
