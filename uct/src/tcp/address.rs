//! This host's interfaces, the lane's address, and the order in which to try a peer's.
//!
//! An address is the port (2 bytes), a count, and each IP address as its length and its bytes.

use super::reach::{Reach, with_gateways};
use crate::inet::{prefix_len, share_prefix};
use crate::{Device, Host};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use ucs::codec::Reader;
use ucs::settings::{Filter, names_device};
use ucs::{Error, ErrorKind, Result, error};

/// The most IP addresses that a lane lists.
const MAX_LISTED: usize = 8;

struct Interface {
    name: String,
    ip: IpAddr,
    prefix: u8,
    /// Whether the settings allow it.
    chosen: bool,
}

/// The addresses of this host, the most promising first.
#[derive(Default)]
pub struct Interfaces(Vec<Interface>);

impl Interfaces {
    pub fn find(filter: &Filter) -> Result<Self> {
        let found = if_addrs::get_if_addrs();
        let mut found = match found.map_err(|cause| Error::os("list network interfaces", cause)) {
            Ok(found) => found,
            Err(cause) if cause.kind() == ErrorKind::Exhausted => return Err(cause),
            Err(cause) => {
                ucs::log!(WARN, "tcp is reachable from this host only: {cause}");
                Vec::new()
            }
        };
        // A link-local IPv6 address is useless without the name of the dialler's own interface.
        found.retain(|it| !matches!(it.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local()));
        // An interface with many addresses must not crowd the others out of the list.
        let (mut ranked, routed) = (Vec::new(), with_gateways());
        for (index, it) in found.iter().enumerate() {
            let earlier = found[..index].iter().filter(|old| old.name == it.name);
            let earlier = earlier.filter(|old| old.ip().is_ipv4() == it.ip().is_ipv4());
            let reach = Reach::of(&it.name, &routed);
            let local = reach == Reach::LocalBridge;
            ranked.push(((!it.is_oper_up(), local, earlier.count(), reach), it));
        }
        ranked.sort_by_key(|(rank, _)| *rank);
        let interface = |(_, it): (_, &if_addrs::Interface)| Interface {
            name: it.name.clone(),
            ip: it.ip(),
            prefix: prefix_len(it),
            chosen: filter.allows(|item| names_device(item, &it.name)),
        };
        Ok(Self(ranked.into_iter().map(interface).collect()))
    }

    /// The interfaces in use. Loopback always is.
    pub fn devices(&self) -> Vec<Device> {
        let mut devices: Vec<Device> = Vec::new();
        for it in self.0.iter().filter(|it| it.chosen || it.ip.is_loopback()) {
            let fact = ("address", format!("{}/{}", it.ip, it.prefix));
            match devices.iter_mut().find(|device| device.name == it.name) {
                Some(device) => device.facts.push(fact),
                None => devices.push(Device::new(&it.name, vec![fact])),
            }
        }
        devices
    }

    /// The interface that has `ip`, or else one in its subnet, or else the best that leads away.
    pub fn towards(&self, ip: IpAddr) -> Option<&str> {
        let closeness = |it: &&Interface| {
            let near = share_prefix(it.ip, ip, it.prefix.into());
            (it.ip != ip, !near, it.ip.is_loopback(), !it.chosen)
        };
        self.0.iter().min_by_key(closeness).map(|it| &*it.name)
    }

    /// The address of a lane that listens on the wildcard address `bound`.
    pub fn address(&self, bound: SocketAddr) -> Vec<u8> {
        let mut out = bound.port().to_le_bytes().to_vec();
        let listed = (self.0.iter())
            .filter(|it| it.chosen && !it.ip.is_loopback() && (it.ip.is_ipv4() || bound.is_ipv6()));
        let listed = listed.take(MAX_LISTED);
        out.push(listed.clone().count() as u8);
        for it in listed {
            match it.ip {
                IpAddr::V4(ip) => out.extend([4].into_iter().chain(ip.octets())),
                IpAddr::V6(ip) => out.extend([16].into_iter().chain(ip.octets())),
            }
        }
        out
    }

    /// Where to dial a lane on the host `theirs`, best first.
    pub fn targets(&self, ours: &Host, theirs: &Host, address: &[u8]) -> Result<Vec<SocketAddr>> {
        let (port, mut ips) = parse(address)?;
        ips.retain(|ip| {
            let ip = ip.to_canonical();
            !(ours.is_local(theirs) || ip.is_loopback() || ip.is_unspecified())
        });
        // An address that we have too, such as a bridge's, leads back to this host.
        ips.sort_by_key(|&ip| {
            let near = |it: &Interface| it.chosen && share_prefix(it.ip, ip, it.prefix.into());
            let is_ours = self.0.iter().any(|it| it.ip == ip);
            (is_ours, !self.0.iter().any(near))
        });
        if ours.may_be_local(theirs) {
            ips.insert(0, Ipv4Addr::LOCALHOST.into());
        }
        if ips.is_empty() {
            return Err(error!(
                Unreachable,
                "the peer is in another host or network namespace and lists no IP address; check its interfaces and UCX_NET_DEVICES"
            ));
        }
        Ok(ips.into_iter().map(|ip| (ip, port).into()).collect())
    }
}

fn parse(address: &[u8]) -> Result<(u16, Vec<IpAddr>)> {
    let mut from = Reader::new("tcp address", address);
    let damaged = || error!(Malformed, "the tcp address is damaged");
    let (port, count) = (from.u16()?, usize::from(from.u8()?));
    let ip = |_| match from.u8()? {
        4 => from.array::<4>().map(IpAddr::from),
        16 => from.array::<16>().map(IpAddr::from),
        _ => Err(damaged()),
    };
    let ips = (0..count).map(ip).collect::<Result<_>>()?;
    if port == 0 || count > MAX_LISTED || !from.rest().is_empty() {
        return Err(damaged());
    }
    Ok((port, ips))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(ips: &[&str]) -> Interfaces {
        let interface = |ip: &&str| Interface {
            name: "eth0".into(),
            ip: ip.parse().unwrap(),
            prefix: 24,
            chosen: true,
        };
        Interfaces(ips.iter().map(interface).collect())
    }

    fn order(address: &[u8], boot: u128, network: u64) -> Result<Vec<String>> {
        let at = |boot, network| Host { boot, network };
        let ours = host(&["172.17.0.1", "10.0.0.1"]);
        let targets = ours.targets(&at(1, 1), &at(boot, network), address)?;
        Ok(targets.iter().map(ToString::to_string).collect())
    }

    #[test]
    fn a_shared_subnet_comes_first_and_our_own_address_last() {
        let theirs = host(&["127.0.0.1", "172.17.0.1", "fd00::2", "10.0.0.2"]);
        let address = theirs.address("[::]:7".parse().unwrap());
        let remote = ["10.0.0.2:7", "[fd00::2]:7", "172.17.0.1:7"];
        assert_eq!(order(&address, 2, 1).unwrap(), remote);
        assert_eq!(order(&address, 1, 1).unwrap(), ["127.0.0.1:7"]);
        let unsure = order(&address, 0, 0).unwrap();
        assert!(unsure[0] == "127.0.0.1:7" && unsure[1..] == remote);
    }

    #[test]
    fn a_remote_peer_cannot_point_at_our_loopback() {
        let cause = order(&[7, 0, 2, 4, 127, 0, 0, 1, 4, 0, 0, 0, 0], 2, 1).unwrap_err();
        assert_eq!(cause.kind(), ErrorKind::Unreachable);
    }

    #[test]
    fn a_damaged_address_is_malformed() {
        let cut_short = [&[][..], &[7, 0], &[7, 0, 1, 16, 1]];
        let senseless = [&[0, 0, 0][..], &[7, 0, 0, 4], &[7, 0, 1, 5]];
        for address in [cut_short, senseless].concat() {
            let cause = order(address, 1, 1).unwrap_err();
            assert_eq!(cause.kind(), ErrorKind::Malformed);
        }
    }
}
