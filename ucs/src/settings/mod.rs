//! Every setting, with UCX's name where UCX has one, its default and its meaning.

mod list;
mod machine;
mod names;
mod sources;
mod text;
mod transports;
mod tuning;
mod value;

#[doc(hidden)]
pub use list::names_device;
pub use list::{Filter, glob};
pub use tracing::level_filters::LevelFilter;
#[doc(hidden)]
pub use tuning::Tricks;
pub use tuning::Tuning;
pub use value::{AtomicMode, FenceMode, Reachability, format_size, parse_size};

use crate::{Result, error};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;
use value::{Bounded, Value, within};

/// One setting as a listing shows it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// The variable's name, with its `UCX_` prefix.
    pub name: &'static str,
    /// The value in force, as it could be typed.
    pub value: String,
    /// What it does.
    pub meaning: String,
}

/// A time outside `[low, high]` is an error. A value outside `as [low, high]` is cut when an RDMA device is used.
macro_rules! settings {
    ($($(#[doc = $doc:literal])+ $field:ident: $type:ty $([$low:expr, $high:expr])? $(as [$least:expr, $most:expr])? = $name:literal, $default:literal;)+) => {
        /// The settings of a context. `None` stands for `auto`, and `usize::MAX` or `Duration::MAX` for `inf`.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub struct Settings {
            $($(#[doc = $doc])+ #[doc = concat!("\n\n`", $name, "`, by default `", $default, "`.")] pub $field: $type,)+
            /// What holds instead of `rndv_thresh` within a host.
            rndv_thresh_intra: Option<Option<usize>>,
            /// The settings of UCX's that were given and mean nothing here.
            idle: BTreeMap<String, String>,
            /// What files and the program gave that is no setting, and what could not be read.
            complaints: Vec<String>,
        }

        const NAMES: &[&str] = &[$($name),+];

        impl Default for Settings {
            fn default() -> Self {
                Self {
                    $($field: Value::parse($default).expect("a unit test parses every default"),)+
                    rndv_thresh_intra: None,
                    idle: BTreeMap::new(),
                    complaints: Vec::new(),
                }
            }
        }

        impl Settings {
            /// `name` is one of [`NAMES`]. With no text it gets its default.
            fn assign(&mut self, name: &str, text: Option<&str>) -> Result<(), String> {
                $(if name == $name {
                    let value: $type = Value::parse(text.unwrap_or($default))?;
                    $(within(value, $low, $high)?;)?
                    self.$field = value;
                })+
                Ok(())
            }

            /// Checks values that were assigned to fields directly.
            pub fn validate(&self) -> Result<()> {
                $($(within(self.$field, $low, $high).map_err(|why| error!(InvalidInput, "{}: {why}", $name))?;)?)+
                Ok(())
            }

            /// The same within what RDMA devices take, and a sentence for each value that had to change.
            #[doc(hidden)]
            pub fn for_rdma(&self) -> (Self, Vec<String>) {
                let (mut cut, mut changes) = (self.clone(), Vec::new());
                $($(
                    cut.$field = self.$field.cut($least, $most);
                    let (given, used) = (self.$field.show(), cut.$field.show());
                    if given != used && given != "inf" {
                        changes.push(format!("{}={given} is beyond the RDMA lanes, which use {used}", $name));
                    }
                )?)+
                (cut, changes)
            }

            /// Every setting, in the manual's order.
            pub fn entries(&self) -> Vec<Entry> {
                vec![$(Entry {
                    name: $name,
                    value: self.both_thresholds($name).unwrap_or_else(|| self.$field.show()),
                    meaning: concat!($($doc),+).trim().into(),
                }),+]
            }
        }
    };
}

settings! {
    /// The lanes to use: `all`, a list, or `^` and a list to leave out. UCX's aliases work.
    lanes: Filter = "UCX_TLS", "all";
    /// The network interfaces and RDMA ports to use, by name, pattern or range, such as `eth*,mlx5_[0-11]:1`.
    net_devices: Filter = "UCX_NET_DEVICES", "all";
    /// The devices of `shm`, whose only one is `memory`. An empty list leaves the lane out.
    shm_devices: Filter = "UCX_SHM_DEVICES", "all";
    /// The same for `self`.
    self_devices: Filter = "UCX_SELF_DEVICES", "all";
    /// The ports on which workers may listen, such as `20000-20099`; 0 is any. A worker takes one for `tcp` and one for `rc_verbs`.
    tcp_port_range: RangeInclusive<u16> = "UCX_TCP_PORT_RANGE", "0";
    /// The size from which bcopy replaces short.
    bcopy_thresh: Option<usize> = "UCX_BCOPY_THRESH", "auto";
    /// The size from which zcopy replaces bcopy, on lanes that have it.
    zcopy_thresh: Option<usize> = "UCX_ZCOPY_THRESH", "auto";
    /// The size from which a message waits for its receive instead of travelling at once. In `intra:8k,inter:64k`, the first is for `self` and `shm`.
    rndv_thresh: Option<usize> = "UCX_RNDV_THRESH", "auto";
    /// The size below which a C send that asks for fast completion travels at once, if `UCX_RNDV_THRESH` is `auto`.
    rndv_send_nbr_thresh: usize = "UCX_RNDV_SEND_NBR_THRESH", "256K";
    /// The size from which an RDMA lane registers a buffer that it cannot cache, instead of copying it.
    register_thresh: usize = "UCX_REGISTER_THRESH", "256K";
    /// The most memory that a worker holds for messages and stream data that nobody has received.
    max_unexpected: usize = "UCX_MAX_UNEXPECTED", "128M";
    /// Whether a thread moves data for workers that nobody is calling.
    helper_thread: bool = "UCX_HELPER_THREAD", "y";
    /// Whether processes of one host read each other's buffers directly, with `process_vm_readv`.
    single_copy: bool = "UCX_SINGLE_COPY", "y";
    /// With `n`, a worker keeps a name in `/dev/shm`, by which containers that share only that reach it. With `auto` it does so in a container that has the host's IPC namespace.
    use_proc_link: Option<bool> = "UCX_POSIX_USE_PROC_LINK", "auto";
    /// Who performs atomics on a region that does not say: `cpu`, or `device` where there is an RDMA device.
    atomic_mode: AtomicMode = "UCX_ATOMIC_MODE", "cpu";
    /// How long the network may stay silent before a peer behind it counts as failed.
    peer_timeout: Duration [1, 86_400] = "UCX_PEER_TIMEOUT", "20s";
    /// How long an incoming connection may take to prove itself before it is dropped.
    handshake_timeout: Duration [0, 86_400] = "UCX_HANDSHAKE_TIMEOUT", "10s";
    /// What is logged: `error`, `warn`, `info`, `debug` or `trace`. With `auto`,
    /// Rust programs log to their own subscriber, and C programs and the tools log warnings.
    log_level: Option<LevelFilter> = "UCX_LOG_LEVEL", "auto";
    /// Where to: `stderr`, `stdout` or a file, whose name may hold `%h` (host), `%p` (process), `%u` (user), `%i` (user id), `%e` (program), `%c` (first CPU) and `%t` (time).
    log_file: String = "UCX_LOG_FILE", "stderr";
    /// Whether the log shows each size's protocol when a lane is first used: `y`, `n`, or a pattern for the operations, such as `*tag*`.
    proto_info: String = "UCX_PROTO_INFO", "n";
    /// Whether a `UCX_` name that is no setting draws a warning.
    warn_unused_env_vars: bool = "UCX_WARN_UNUSED_ENV_VARS", "y";
    /// Whether an unknown transport or an absent device does.
    warn_invalid_config: bool = "UCX_WARN_INVALID_CONFIG", "y";
    /// How bytes are copied and moved between caches: `none`, a preset such as `zen4`, or a list
    /// such as `loop_shared,stream=16M`. With `auto`, the CPU decides.
    tuning: Option<Tuning> = "UCX_TUNING", "auto";

    /// Whether buffers stay registered with RDMA devices after their operation.
    rcache_enable: bool = "UCX_RCACHE_ENABLE", "y";
    /// The most bytes that stay so; `auto` is 4G, or less under a locked-memory limit.
    rcache_max_size: Option<usize> = "UCX_RCACHE_MAX_SIZE", "auto";
    /// The most buffers that stay so; `auto` is 16384.
    rcache_max_regions: Option<usize> = "UCX_RCACHE_MAX_REGIONS", "auto";
    /// Whether that cache may use `userfaultfd` to hear of unmapped memory.
    mem_events: bool = "UCX_MEM_EVENTS", "y";
    /// How many RDMA ports one large put or get is striped across.
    max_rma_rails: u32 as [1, 4] = "UCX_MAX_RMA_RAILS", "1";
    /// The same for a large message, up to 4; `auto` is 2, or `UCX_MAX_RMA_RAILS` if that is more.
    max_rndv_rails: Option<u32> = "UCX_MAX_RNDV_RAILS", "auto";
    /// The number that spreads a host's processes over equally good ports; `auto` is the launcher's local rank.
    node_local_id: Option<u32> = "UCX_NODE_LOCAL_ID", "auto";
    /// With `strong`, a fence on an RDMA lane always waits for the peer's device; `auto` trusts a queue's order.
    fence_mode: FenceMode = "UCX_FENCE_MODE", "auto";
    /// The partition key, such as `0x8001`; `auto` is the port's first with full membership.
    ib_pkey: Option<u32> = "UCX_IB_PKEY", "auto";
    /// Whether memory that peers cannot write is registered with relaxed PCI ordering; `auto` is `y`.
    ib_relaxed_ordering: Option<bool> = "UCX_IB_PCI_RELAXED_ORDERING", "auto";
    /// Whether a RoCE port reaches other IP subnets: with a gateway (`route`), never (`local_subnet`) or always (`all`).
    ib_roce_reachability: Reachability = "UCX_IB_ROCE_REACHABILITY_MODE", "route";
    /// The GID to use, instead of the choice by type and subnet.
    ib_gid_index: Option<u32> = "UCX_IB_GID_INDEX", "auto";
    /// The subnets in which a RoCE port's GID must lie, such as `10.1.0.0/16`, or `^` and those to avoid.
    ib_roce_subnets: Filter = "UCX_IB_ROCE_SUBNETS", "all";
    /// The service level of RDMA packets; `auto` is 0.
    ib_sl: Option<u32> as [0, 15] = "UCX_IB_SL", "auto";
    /// The traffic class of routable RDMA packets, whose top six bits are the DSCP; `auto` is the port's or 106 on RoCE v2, and else 0.
    ib_traffic_class: Option<u32> as [0, 255] = "UCX_IB_TRAFFIC_CLASS", "auto";
    /// Whether the RDMA lanes work the queues of mlx5 devices themselves, where the self-check passes.
    mlx5_direct: bool = "UCX_IB_MLX5_DIRECT", "y";
    /// The depth of each send queue, on `rc_verbs` and `dc`.
    rc_tx_queue_len: u32 as [4, 16_384] = "UCX_RC_TX_QUEUE_LEN", "256";
    /// The depth to which a shared receive queue grows with its peers. Each entry locks 8 KiB of memory.
    rc_rx_queue_len: u32 as [4, 65_535] = "UCX_RC_RX_QUEUE_LEN", "4095";
    /// How many requests may be outstanding on all the queue pairs of a worker's lane.
    rc_tx_cq_len: u32 as [4, 1 << 20] = "UCX_RC_TX_CQ_LEN", "4096";
    /// How long a queue pair waits for an acknowledgement before it sends again.
    rc_timeout: Duration as [0, 3600] = "UCX_RC_TIMEOUT", "1s";
    /// How often it sends again before it fails. Soft-RoCE takes 7 as for ever.
    rc_retry_count: u32 as [0, 7] = "UCX_RC_RETRY_COUNT", "7";
    /// How long a sender is told to wait when no receive buffer is posted.
    rc_rnr_timeout: Duration as [0, 1] = "UCX_RC_RNR_TIMEOUT", "1ms";
    /// How often it then tries again; 7 is for ever.
    rc_rnr_retry_count: u32 as [0, 7] = "UCX_RC_RNR_RETRY_COUNT", "7";
    /// The most DC initiators that a worker has on a port, besides those that stalled peers hold.
    dc_num_dci: u32 as [1, 1024] = "UCX_DC_MLX5_NUM_DCI", "32";
    /// How many requests a peer may post on a DC initiator while others wait for one.
    dc_quota: u32 as [1, 65_535] = "UCX_DC_MLX5_QUOTA", "32";
    /// How often `dc` looks for links that have been silent, to probe their peer's device; `inf` is once a day.
    keepalive_interval: Duration as [0, 86_400] = "UCX_KEEPALIVE_INTERVAL", "5s";
    /// The most links that it probes each time; `auto` is 128.
    keepalive_num_eps: Option<u32> = "UCX_KEEPALIVE_NUM_EPS", "auto";
    /// The number of peers above which new ones use `dc` rather than `rc_verbs`.
    dc_min_peers: u32 = "UCX_DC_MIN_PEERS", "64";
}

impl Settings {
    /// The tuning in force: the one that was set, or else this CPU's.
    pub fn tuning(&self) -> Tuning {
        self.tuning.unwrap_or_else(Tuning::detect)
    }

    /// `UCX_RNDV_THRESH` for a lane that stays `within_host`, or for any other.
    #[doc(hidden)]
    pub fn rndv_thresh_for(&self, within_host: bool) -> Option<usize> {
        let intra = self.rndv_thresh_intra.filter(|_| within_host);
        intra.unwrap_or(self.rndv_thresh)
    }
}
