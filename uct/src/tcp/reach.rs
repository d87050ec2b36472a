//! How likely a network interface is to lead to other hosts. A host of containers has many that do not.

use std::collections::HashSet;
use std::path::Path;

/// The likeliest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// It is an adapter, is built on one, or has a route through a gateway.
    Outward,
    Unknown,
    LocalBridge,
}

/// How deeply interfaces are built on each other: a bridge on a VLAN on a bond on an adapter.
const MAX_DEPTH: u32 = 4;

fn has_adapter(interface: &Path, depth: u32) -> bool {
    let entries = std::fs::read_dir(interface).into_iter().flatten().flatten();
    let mut lower = entries.filter(|it| it.file_name().as_encoded_bytes().starts_with(b"lower_"));
    interface.join("device").exists()
        || (depth < MAX_DEPTH && lower.any(|it| has_adapter(&it.path(), depth + 1)))
}

/// The interfaces that have a default route, of either family.
pub fn with_gateways() -> HashSet<String> {
    let mut found = HashSet::new();
    // The columns of the interface and of the length of a route's prefix.
    for (table, name, prefix) in [("route", 0, 7), ("ipv6_route", 9, 1)] {
        let text = std::fs::read_to_string(format!("/proc/thread-self/net/{table}"));
        for line in text.unwrap_or_default().lines() {
            let column = |at| line.split_whitespace().nth(at);
            let is_default = column(prefix).is_some_and(|it| it.bytes().all(|it| it == b'0'));
            found.extend(column(name).filter(|_| is_default).map(String::from));
        }
    }
    found
}

impl Reach {
    pub fn of(name: &str, with_gateways: &HashSet<String>) -> Self {
        // An address may be labelled as in `eth0:1`.
        let name = name.split(':').next().unwrap_or(name);
        let interface = Path::new("/sys/class/net").join(name);
        match () {
            _ if with_gateways.contains(name) || has_adapter(&interface, 0) => Self::Outward,
            _ if interface.join("bridge").exists() => Self::LocalBridge,
            _ => Self::Unknown,
        }
    }
}
