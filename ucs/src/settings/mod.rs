//! Every setting, with UCX's name where UCX has one, its default and its meaning.

mod list;
mod tuning;
mod value;

pub use list::{Filter, glob};
pub use tracing::level_filters::LevelFilter;
#[doc(hidden)]
pub use tuning::Tricks;
pub use tuning::Tuning;
pub use value::{AtomicMode, FenceMode, Reachability, format_size, parse_size};

use crate::{Result, error};
use std::time::Duration;
use value::{Bounded, Value};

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

macro_rules! settings {
    ($($(#[doc = $doc:literal])+ $field:ident: $type:ty $([$low:expr, $high:expr])? = $name:literal, $default:literal;)+) => {
        /// The settings of a context. `None` stands for `auto`, and `usize::MAX` for `inf`.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub struct Settings {
            $($(#[doc = $doc])+ #[doc = concat!("\n\n`", $name, "`, by default `", $default, "`.")] pub $field: $type,)+
        }

        const NAMES: &[&str] = &[$($name),+];

        impl Default for Settings {
            fn default() -> Self {
                Self { $($field: Value::parse($default).expect("a unit test parses every default"),)+ }
            }
        }

        impl Settings {
            fn assign(&mut self, name: &str, text: &str) -> Result<(), String> {
                match name {
                    $($name => {
                        let value: $type = Value::parse(if text.is_empty() { $default } else { text })?;
                        $(value.within($low, $high)?;)?
                        self.$field = value;
                    })+
                    _ => return Err(format!("no such setting{}", suggestion(name))),
                }
                Ok(())
            }

            /// Checks values that were assigned to fields directly.
            pub fn validate(&self) -> Result<()> {
                $($(self.$field.within($low, $high).map_err(|why| error!(InvalidInput, "{}: {why}", $name))?;)?)+
                Ok(())
            }

            /// Every setting, in the manual's order.
            pub fn entries(&self) -> Vec<Entry> {
                vec![$(Entry { name: $name, value: self.$field.show(), meaning: concat!($($doc),+).trim().into() }),+]
            }
        }
    };
}

settings! {
    /// The lanes to use: `all`, a list, or `^` and a list to leave out. UCX's aliases work.
    lanes: Filter = "UCX_TLS", "all";
    /// The network interfaces and RDMA ports to use, by name or pattern, such as `eth0,mlx5_*:1`.
    net_devices: Filter = "UCX_NET_DEVICES", "all";
    /// The size from which bcopy replaces short.
    bcopy_thresh: Option<usize> = "UCX_BCOPY_THRESH", "auto";
    /// The size from which zcopy replaces bcopy, on lanes that have it.
    zcopy_thresh: Option<usize> = "UCX_ZCOPY_THRESH", "auto";
    /// The size from which a message waits for its receive instead of travelling at once.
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
    /// Who performs atomics on a region that does not say: `cpu` or `device`.
    atomic_mode: AtomicMode = "UCX_ATOMIC_MODE", "cpu";
    /// How long the network may stay silent before a peer behind it counts as failed.
    peer_timeout: Duration [1, 86_400] = "UCX_PEER_TIMEOUT", "20s";
    /// How long an incoming connection may take to prove itself before it is dropped.
    handshake_timeout: Duration [0, 86_400] = "UCX_HANDSHAKE_TIMEOUT", "10s";
    /// What is logged to standard error: `error`, `warn`, `info`, `debug` or `trace`. With `auto`,
    /// Rust programs log to their own subscriber, and C programs and the tools log warnings.
    log_level: Option<LevelFilter> = "UCX_LOG_LEVEL", "auto";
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
    max_rma_rails: u32 [1, 4] = "UCX_MAX_RMA_RAILS", "1";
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
    ib_gid_index: Option<u32> [0, 255] = "UCX_IB_GID_INDEX", "auto";
    /// The subnets in which a RoCE port's GID must lie, such as `10.1.0.0/16`, or `^` and those to avoid.
    ib_roce_subnets: Filter = "UCX_IB_ROCE_SUBNETS", "all";
    /// The service level of RDMA packets; `auto` is 0.
    ib_sl: Option<u32> [0, 15] = "UCX_IB_SL", "auto";
    /// The traffic class of routable RDMA packets, whose top six bits are the DSCP; `auto` is the port's or 106 on RoCE v2, and else 0.
    ib_traffic_class: Option<u32> [0, 255] = "UCX_IB_TRAFFIC_CLASS", "auto";
    /// Whether the RDMA lanes work the queues of mlx5 devices themselves, where the self-check passes.
    mlx5_direct: bool = "UCX_IB_MLX5_DIRECT", "y";
    /// The depth of each send queue, on `rc_verbs` and `dc`.
    rc_tx_queue_len: u32 [4, 16_384] = "UCX_RC_TX_QUEUE_LEN", "256";
    /// The depth to which a shared receive queue grows with its peers. Each entry locks 8 KiB of memory.
    rc_rx_queue_len: u32 [4, 65_535] = "UCX_RC_RX_QUEUE_LEN", "4095";
    /// How many requests may be outstanding on all the queue pairs of a worker's lane.
    rc_tx_cq_len: u32 [4, 1 << 20] = "UCX_RC_TX_CQ_LEN", "4096";
    /// How long a queue pair waits for an acknowledgement before it sends again.
    rc_timeout: Duration [0, 3600] = "UCX_RC_TIMEOUT", "1s";
    /// How often it sends again before it fails. Soft-RoCE takes 7 as for ever.
    rc_retry_count: u32 [0, 7] = "UCX_RC_RETRY_COUNT", "7";
    /// How long a sender is told to wait when no receive buffer is posted.
    rc_rnr_timeout: Duration [0, 1] = "UCX_RC_RNR_TIMEOUT", "1ms";
    /// How often it then tries again; 7 is for ever.
    rc_rnr_retry_count: u32 [0, 7] = "UCX_RC_RNR_RETRY_COUNT", "7";
    /// The most DC initiators that a worker has on a port, besides those that stalled peers hold.
    dc_num_dci: u32 [1, 1024] = "UCX_DC_MLX5_NUM_DCI", "32";
    /// How many requests a peer may post on a DC initiator while others wait for one.
    dc_quota: u32 [1, 65_535] = "UCX_DC_MLX5_QUOTA", "32";
    /// How often `dc` looks for links that have been silent, to probe their peer's device.
    keepalive_interval: Duration [0, 86_400] = "UCX_KEEPALIVE_INTERVAL", "5s";
    /// The most links that it probes each time; `auto` is 128.
    keepalive_num_eps: Option<u32> = "UCX_KEEPALIVE_NUM_EPS", "auto";
    /// The number of peers above which new ones use `dc` rather than `rc_verbs`.
    dc_min_peers: u32 = "UCX_DC_MIN_PEERS", "64";
}

fn suggestion(name: &str) -> String {
    let distance = |known: &&&str| strsim::damerau_levenshtein(name, known);
    let nearest = NAMES.iter().min_by_key(distance);
    nearest.map_or(String::new(), |known| format!("; the nearest is {known}"))
}

fn full_name(name: &str) -> String {
    let name = name.trim().to_ascii_uppercase();
    format!("UCX_{}", name.strip_prefix("UCX_").unwrap_or(&name))
}

impl Settings {
    /// The defaults, changed by this process's `UCX_*` variables.
    pub fn from_env() -> Result<Self> {
        let mut settings = Self::default();
        settings.apply_env("").map(|()| settings)
    }

    /// Applies this process's `UCX_*` variables, and then those that carry `prefix`: `UCX_MPI_TLS`
    /// and `MPI_UCX_TLS` override `UCX_TLS` if the prefix is `MPI`.
    pub fn apply_env(&mut self, prefix: &str) -> Result<()> {
        let prefixed =
            (!prefix.is_empty()).then(|| [format!("UCX_{prefix}"), format!("{prefix}_UCX")]);
        for prefix in ["UCX".into()].iter().chain(prefixed.iter().flatten()) {
            for name in NAMES {
                let variable = name.replacen("UCX", prefix, 1);
                if let Some(text) = std::env::var_os(&variable) {
                    self.set_as(&variable, name, &text.to_string_lossy())?;
                }
            }
        }
        Ok(())
    }

    /// The tuning in force: the one that was set, or else this CPU's.
    pub fn tuning(&self) -> Tuning {
        self.tuning.unwrap_or_else(Tuning::detect)
    }

    /// Whether `name`, with or without `UCX_`, is a setting.
    pub fn knows(name: &str) -> bool {
        NAMES.contains(&full_name(name).as_str())
    }

    /// Sets `name`, with or without `UCX_`, from text. Empty text restores the default.
    pub fn set(&mut self, name: &str, text: &str) -> Result<()> {
        let name = full_name(name);
        self.set_as(&name, &name, text)
    }

    fn set_as(&mut self, variable: &str, name: &str, text: &str) -> Result<()> {
        let bare = text.trim().trim_matches(['"', '\'']).trim();
        self.assign(name, bare)
            .map_err(|why| error!(InvalidInput, "{variable}={text:?}: {why}"))
    }

    /// Logs a warning for each `UCX_*` variable that is no setting, once per process.
    pub fn warn_of_unknown_variables() {
        static ONCE: std::sync::Once = std::sync::Once::new();
        ONCE.call_once(|| {
            for (name, _) in std::env::vars_os() {
                if let Some(warning) = unknown_variable(&name.to_string_lossy()) {
                    tracing::warn!("{warning}");
                }
            }
        });
    }
}

fn unknown_variable(name: &str) -> Option<String> {
    let rest = name.strip_prefix("UCX_")?;
    // `UCX_MPI_TLS` is meant for the context whose prefix is `MPI`.
    let prefixed = (rest.split_once('_')).is_some_and(|(_, tail)| Settings::knows(tail));
    let warning = || format!("{name} is not a rucx setting and is ignored") + &suggestion(name);
    (!NAMES.contains(&name) && !prefixed).then(warning)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_listed_value_reads_back() {
        let defaults = Settings::default();
        defaults.validate().unwrap();
        let mut copy = defaults.clone();
        for entry in defaults.entries() {
            copy.set(entry.name, &entry.value).unwrap();
        }
        assert_eq!(copy, defaults);
    }

    #[test]
    fn a_bad_value_names_its_variable_and_changes_nothing() {
        let mut settings = Settings::default();
        for (name, text) in [
            ("ZCOPY_THRESH", "lots"),
            ("RC_RETRY_COUNT", "8"),
            ("PEER_TIMEOUT", "1ms"),
            ("TLS", "^"),
            ("TUNING", "fast"),
        ] {
            let message = settings.set(name, text).unwrap_err().to_string();
            assert!(message.contains(&format!("UCX_{name}")), "{message}");
            assert!(message.contains(text), "{message}");
        }
        assert_eq!(settings, Settings::default());
    }

    #[test]
    fn an_unknown_variable_suggests_the_nearest() {
        assert!(unknown_variable("UCX_TSL").unwrap().ends_with("UCX_TLS"));
        let warnings = ["UCX_TLS", "UCX_MPI_TLS", "PATH"].map(unknown_variable);
        assert_eq!(warnings, [None, None, None]);
    }
}
