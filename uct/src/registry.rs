//! The lanes of this build, and which of them the settings and the machine allow.

use crate::driver::{Driver, check_listed, listed_ports};
use crate::rdma::Rdma;
use std::collections::BTreeSet;
use std::sync::Arc;
use ucs::settings::{Filter, glob, names_device};
use ucs::{Result, Settings};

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

/// Each lane, the transports of UCX's that it is, and those that it stands in for if they are asked for.
const LANES: [(&str, &[&str], &[&str]); 5] = [
    ("self", &["self"], &[]),
    ("shm", &["posix", "sysv"], &["xpmem"]),
    ("tcp", &["tcp"], &[]),
    (
        "rc_verbs",
        &["rc_verbs", "rc_mlx5"],
        &["ud_verbs", "ud_mlx5"],
    ),
    ("dc", &["dc_mlx5"], &["ud_mlx5"]),
];

/// Looks for every lane, and has the process copy bytes as the settings' tuning says.
pub fn probe(settings: &Settings) -> Vec<Probe> {
    ucs::tune_copies(settings.tuning());
    let rdma = Rdma::new(settings);
    let probe = |(name, transports, stands_in): (_, &[&str], &[&str])| {
        let allows = |names: &[&str]| names.iter().any(|it| settings.allows_transport(it));
        let wanted = allows(transports) || (settings.lanes.is_explicit() && allows(stands_in));
        let on_memory = |setting, devices: &Filter| {
            check_listed(devices.allows(|it| glob(it, "memory")), setting, devices)
        };
        let driver = check_listed(wanted, "UCX_TLS", &settings.lanes).and_then(|()| match name {
            "self" => on_memory("UCX_SELF_DEVICES", &settings.self_devices)
                .map(|()| crate::loopback::driver()),
            "shm" => on_memory("UCX_SHM_DEVICES", &settings.shm_devices)
                .map(|()| crate::shm::driver(settings.clone())),
            "tcp" => crate::tcp::driver(settings.clone()),
            _ => rdma.driver(name),
        });
        Probe {
            name,
            wanted,
            driver,
        }
    };
    let probes = LANES.into_iter().map(probe).collect();
    if settings.warn_invalid_config && settings.net_devices.is_explicit() {
        warn_of_absent_devices(&settings.net_devices, rdma.usable_ports());
    }
    probes
}

/// `ports` is unknown if no RDMA lane was wanted.
fn warn_of_absent_devices(chosen: &Filter, ports: Option<Result<Vec<String>>>) {
    let ports = ports.unwrap_or_else(|| Ok(listed_ports()));
    let why = (ports.as_ref().err()).map_or(String::new(), |why| format!(" ({why})"));
    let interfaces = if_addrs::get_if_addrs().into_iter().flatten();
    let names = interfaces.map(|it| it.name);
    let present = BTreeSet::from_iter(names.chain(ports.unwrap_or_default()));
    let present = Vec::from_iter(present);
    for item in chosen.items() {
        if !present.iter().any(|name| names_device(item, name)) {
            let present = present.join(", ");
            ucs::log::warn_once(&format!(
                "UCX_NET_DEVICES names {item}, which is absent or unusable; there are {present}{why}"
            ));
        }
    }
}

/// Each lane that works here on each of its devices, whichever of them the settings choose.
pub fn list_devices(settings: &Settings) -> Vec<(&'static str, String)> {
    let mut all = settings.clone();
    (all.lanes, all.net_devices) = Default::default();
    (all.shm_devices, all.self_devices) = Default::default();
    let drivers = probe(&all).into_iter().flat_map(|probe| probe.driver);
    let each = |driver: Arc<dyn Driver>| {
        (driver.devices().into_iter()).map(move |device| (driver.name(), device.name))
    };
    drivers.flat_map(each).collect()
}
