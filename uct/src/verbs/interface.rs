//! What this network namespace says of the IP interface behind a RoCE GID.

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteType};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use std::net::IpAddr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Interface {
    address: IpAddr,
    index: u32,
    /// How many bits of the address name its subnet.
    pub prefix: u8,
}

/// Every address of this namespace.
pub(super) fn all() -> Vec<Interface> {
    let found = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    let describe = |it: if_addrs::Interface| Interface {
        address: it.ip(),
        index: it.index.unwrap_or(0),
        prefix: match it.addr {
            if_addrs::IfAddr::V4(address) => address.prefixlen,
            if_addrs::IfAddr::V6(address) => address.prefixlen,
        },
    };
    found.map(describe).collect()
}

pub(super) fn find(all: &[Interface], address: IpAddr) -> Option<Interface> {
    all.iter().find(|it| it.address == address).copied()
}

impl Interface {
    /// Whether any table has a route through it to beyond its subnet. If the kernel will not tell, it may.
    pub fn is_routed(&self) -> bool {
        let family =
            [AddressFamily::Inet6, AddressFamily::Inet][usize::from(self.address.is_ipv4())];
        routes(family).is_none_or(|routes| routes.iter().any(|route| self.leaves_by(route)))
    }

    fn leaves_by(&self, route: &RouteMessage) -> bool {
        let (mut ours, mut beyond) = (false, route.header.destination_prefix_length < self.prefix);
        for attribute in &route.attributes {
            match attribute {
                RouteAttribute::Oif(index) => ours = *index == self.index,
                RouteAttribute::Gateway(_) | RouteAttribute::Via(_) => beyond = true,
                RouteAttribute::MultiPath(hops) => {
                    (ours, beyond) = (hops.iter().any(|it| it.interface_index == self.index), true)
                }
                _ => {}
            }
        }
        ours && beyond && route.header.kind == RouteType::Unicast
    }
}

/// The routes of every table, since hosts with several RoCE ports give each its own.
fn routes(family: AddressFamily) -> Option<Vec<RouteMessage>> {
    let mut wanted = RouteMessage::default();
    wanted.header.address_family = family;
    let mut question = NetlinkMessage::from(RouteNetlinkMessage::GetRoute(wanted));
    question.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    question.finalize();
    let (mut bytes, mut routes) = (vec![0; question.buffer_len()], Vec::new());
    question.serialize(&mut bytes);
    let socket = netlink_sys::Socket::new(netlink_sys::protocols::NETLINK_ROUTE).ok()?;
    socket.send(&bytes, 0).ok()?;
    loop {
        let (datagram, _) = socket.recv_from_full().ok()?;
        let mut rest = &datagram[..];
        while !rest.is_empty() {
            let answer = NetlinkMessage::deserialize(rest).ok()?;
            rest = rest.get(answer.header.length as usize..)?;
            match answer.payload {
                NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewRoute(it)) => routes.push(it),
                NetlinkPayload::Done(_) => return Some(routes),
                _ => return None,
            }
        }
    }
}
