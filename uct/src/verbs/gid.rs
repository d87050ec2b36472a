//! Chooses the GID through which a port sends and is reached.

use super::objects::Owned;
use super::sys;
use super::wire::Network;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use ucs::{Result, Settings, error};

const ROCE_V1: u32 = 1;
const ROCE_V2: u32 = 2;

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Gid {
    pub index: u8,
    pub value: [u8; 16],
    pub network: Network,
}

/// The IP address that a RoCE GID stands for.
pub(super) fn ip(gid: [u8; 16]) -> IpAddr {
    Ipv6Addr::from(gid).to_canonical()
}

impl Gid {
    /// Lower is better: RoCE v2 crosses routers, and so do addresses that are not link-local.
    fn rank(&self) -> impl Ord + use<> {
        let scope = match ip(self.value) {
            IpAddr::V4(address) if address.is_link_local() => 3,
            IpAddr::V4(_) => 0,
            IpAddr::V6(address) if address.is_unicast_link_local() => 2,
            IpAddr::V6(_) => 1,
        };
        (self.network != Network::RoceV2, scope, self.index)
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { index, network, .. } = self;
        write!(f, "{} (index {index}, {})", ip(self.value), network.name())
    }
}

/// The entries of a port's table that are in use.
pub(super) fn table(context: &Owned<sys::ibv_context>, port: u8, len: i32) -> Vec<Gid> {
    let read = |index: u8| {
        let mut entry = sys::GidEntry::default();
        let (context, size) = (context.raw(), size_of_val(&entry));
        // SAFETY: the context is open, and `entry` has the size given.
        let code = unsafe {
            sys::query_gid_entry(context, port.into(), index.into(), &mut entry, 0, size)
        };
        let network = match entry.kind {
            ROCE_V2 => Network::RoceV2,
            ROCE_V1 => Network::RoceV1,
            _ => Network::InfiniBand,
        };
        let value = entry.gid;
        (code == 0 && value != [0; 16]).then_some(Gid {
            index,
            value,
            network,
        })
    };
    let indices = (0..=u8::MAX).take(len.max(0) as usize);
    indices.filter_map(read).collect()
}

/// Whether `address` is in a subnet such as `10.1.0.0/16`, if that is well formed.
fn in_subnet(subnet: &str, address: IpAddr) -> Option<bool> {
    let (base, prefix) = subnet.split_once('/')?;
    let (base, prefix): (IpAddr, u32) = (base.parse().ok()?, prefix.parse().ok()?);
    let bits = if base.is_ipv4() { 32 } else { 128 };
    (prefix <= bits).then(|| crate::inet::share_prefix(base, address, prefix))
}

/// The best entry that the settings allow. A device that containers share lists the addresses of
/// them all, so those that are `ours` come first.
pub(super) fn choose(
    port: &str,
    table: &[Gid],
    ours: impl Fn(IpAddr) -> bool,
    settings: &Settings,
) -> Result<Gid> {
    let ethernet = table.iter().any(|gid| gid.network != Network::InfiniBand);
    let subnets = &settings.ib_roce_subnets;
    if let Some(bad) = (subnets.items().iter()).find(|it| in_subnet(it, ip([0; 16])).is_none()) {
        let why = format!("{bad:?} is not a subnet such as 10.1.0.0/16");
        return Err(error!(InvalidInput, "UCX_IB_ROCE_SUBNETS: {why}"));
    }
    let allowed = |gid: &&Gid| subnets.allows(|item| in_subnet(item, ip(gid.value)) == Some(true));
    let rank = |gid: &&Gid| (!ours(ip(gid.value)), gid.rank());
    let found = match settings.ib_gid_index {
        Some(index) => table.iter().find(|gid| u32::from(gid.index) == index),
        None if ethernet => table.iter().filter(allowed).min_by_key(rank),
        None => table.first(),
    };
    found.copied().ok_or_else(|| {
        let wanted = match settings.ib_gid_index {
            Some(index) => format!(" for UCX_IB_GID_INDEX={index}"),
            None if ethernet => format!(" for UCX_IB_ROCE_SUBNETS={subnets}"),
            None => String::new(),
        };
        let all = Vec::from_iter(table.iter().map(Gid::to_string)).join(", ");
        error!(NoDevice, "{port} has no GID{wanted} among [{all}]")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(name: &str, text: &str, ours: fn(IpAddr) -> bool) -> Result<u8> {
        let entries = [
            ("fe80::1", Network::RoceV1),
            ("fe80::1", Network::RoceV2),
            ("::ffff:192.0.2.1", Network::RoceV1),
            ("2001:db8::1", Network::RoceV2),
            ("::ffff:192.0.2.1", Network::RoceV2),
            ("::ffff:198.51.100.1", Network::RoceV2),
        ];
        let entry = |((text, network), index): ((&str, Network), u8)| Gid {
            index,
            value: text.parse::<Ipv6Addr>().unwrap().octets(),
            network,
        };
        let table: Vec<_> = entries.into_iter().zip(0..).map(entry).collect();
        let mut settings = Settings::default();
        settings.set(name, text).unwrap();
        choose("dev:1", &table, ours, &settings).map(|gid| gid.index)
    }

    #[test]
    fn the_choice_goes_by_type_then_scope_within_the_allowed_subnets() {
        for (subnets, index) in [
            ("all", 4),
            ("198.51.100.0/24", 5),
            ("^0.0.0.0/0", 3),
            ("fe80::/10", 1),
        ] {
            let found = chosen("IB_ROCE_SUBNETS", subnets, |_| true).unwrap();
            assert_eq!(found, index, "{subnets}");
        }
        assert_eq!(chosen("IB_GID_INDEX", "2", |_| true).unwrap(), 2);
    }

    #[test]
    fn an_address_of_this_namespace_comes_before_those_of_others() {
        let ours = |address| address == IpAddr::from([198, 51, 100, 1]);
        assert_eq!(chosen("IB_ROCE_SUBNETS", "all", ours).unwrap(), 5);
        assert_eq!(chosen("IB_ROCE_SUBNETS", "all", |_| false).unwrap(), 4);
    }

    #[test]
    fn a_choice_that_cannot_be_met_names_its_setting() {
        for (name, text) in [
            ("IB_GID_INDEX", "9"),
            ("IB_ROCE_SUBNETS", "203.0.113.0/24"),
            ("IB_ROCE_SUBNETS", "192.0.2.0/33"),
            ("IB_ROCE_SUBNETS", "^eth0"),
        ] {
            let cause = chosen(name, text, |_| true).unwrap_err();
            assert!(cause.to_string().contains(name), "{text}");
        }
    }
}
