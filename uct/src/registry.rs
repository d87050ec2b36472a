//! The lanes of this build, and which of them the settings and the machine allow.

use crate::Driver;
use std::sync::Arc;
use ucs::{Result, Settings, error};

/// One lane of rucx, and its driver or the reason that there is none.
#[non_exhaustive]
pub struct Probe {
    /// The lane's name.
    pub name: &'static str,
    /// Whether `UCX_TLS` allows it.
    pub wanted: bool,
    /// The driver, or why the lane is unavailable.
    pub driver: Result<Arc<dyn Driver>>,
}

/// The names in `UCX_TLS` that stand for each lane, its own first. The first two of `rc_verbs`
/// mean its portable path.
const ALIASES: [&[&str]; 5] = [
    &["self"],
    &["shm", "sm", "mm", "posix", "sysv", "xpmem"],
    &["tcp"],
    &["rc_verbs", "rc_v", "rc", "rc_x", "rc_mlx5", "ib"],
    &["dc", "dc_x", "dc_mlx5", "ib"],
];

/// Looks for every lane, and has the process copy bytes as the settings' tuning says.
pub fn probe(settings: &Settings) -> Vec<Probe> {
    ucs::tune_copies(settings.tuning());
    #[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
    let fabric = std::cell::LazyCell::new(|| crate::verbs::Fabric::open(settings));
    let probe = |aliases: &[&'static str]| {
        let name = aliases[0];
        // UCX writes a literal transport name with a backslash, and an auxiliary use with `:aux`.
        let allows = |names: &[&str]| {
            let is_named =
                |item: &str| names.contains(&&*item.trim_start_matches('\\').to_lowercase());
            settings.lanes.allows(is_named)
        };
        let wanted = allows(aliases);
        let driver = match name {
            _ if !wanted => Err(error!(
                Unsupported,
                "left out by UCX_TLS={}", settings.lanes
            )),
            "self" => Ok(crate::loopback::driver()),
            "shm" => Ok(crate::shm::driver(settings.clone())),
            "tcp" => crate::tcp::driver(settings.clone()),
            #[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
            _ => fabric.clone().and_then(|fabric| match name {
                "dc" => crate::dc::driver(fabric, settings.clone()),
                _ => Ok(crate::rc_verbs::driver(
                    fabric,
                    settings.clone(),
                    !allows(&aliases[2..]),
                )),
            }),
            #[cfg(not(any(feature = "verbs", feature = "verbs-dlopen")))]
            _ => Err(crate::verbs::unavailable()),
        };
        Probe {
            name,
            wanted,
            driver,
        }
    };
    ALIASES.into_iter().map(probe).collect()
}
