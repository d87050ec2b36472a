//! What the suites that run once for each lane share.

use crate::Ranks;

/// Where a lane's workers run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// One worker plays every part.
    Alone,
    /// Threads of one process.
    Threads,
    /// Separate processes.
    Processes,
    /// Separate processes on RDMA devices, which may be emulated and slow.
    Devices,
}

impl Layout {
    /// The ranks for `count` parts.
    pub fn ranks(self, count: usize) -> Ranks {
        match self {
            Self::Alone => Ranks::new(1),
            Self::Threads => Ranks::new(count).in_one_process(),
            Self::Processes | Self::Devices => Ranks::new(count),
        }
    }

    /// A count or a size, cut down for a slow lane.
    pub fn scaled(self, full: usize) -> usize {
        full.div_ceil(if self == Self::Devices { 10 } else { 1 })
    }
}

/// `UCX_TLS` for these lanes. `rc_verbs` gets its better path, so that `UCX_IB_MLX5_DIRECT` chooses
/// the path of both RDMA lanes.
pub fn transports(lanes: &str) -> String {
    lanes.replace("rc_verbs", "rc")
}

/// `cases!([attributes] file: a b)` makes the tests `a` and `b`, which call `file::a(&SUBJECT)` and so on.
#[macro_export]
macro_rules! cases {
    ($marks:tt $file:ident: $($case:ident)+) => { $($crate::cases!(@one $marks $file $case);)+ };
    (@one [$(#[$mark:meta])*] $file:ident $case:ident) => {
        #[test]
        $(#[$mark])*
        fn $case() {
            $file::$case(&SUBJECT)
        }
    };
}
