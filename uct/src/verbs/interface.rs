//! What this network namespace says of the IP interface behind a RoCE GID.

use crate::inet::prefix_len;
use if_addrs::Interface;
use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteType};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};

/// Whether any table has a route through it to beyond its subnet. If the kernel will not tell, it may.
pub(super) fn is_routed(interface: &Interface) -> bool {
    let family = [AddressFamily::Inet6, AddressFamily::Inet][usize::from(interface.ip().is_ipv4())];
    routes(family).is_none_or(|routes| routes.iter().any(|route| leaves_by(interface, route)))
}

fn leaves_by(interface: &Interface, route: &RouteMessage) -> bool {
    let (own, mut ours) = (interface.index.unwrap_or(0), false);
    let mut beyond = route.header.destination_prefix_length < prefix_len(interface);
    for attribute in &route.attributes {
        match attribute {
            RouteAttribute::Oif(index) => ours = *index == own,
            RouteAttribute::Gateway(_) | RouteAttribute::Via(_) => beyond = true,
            RouteAttribute::MultiPath(hops) => {
                (ours, beyond) = (hops.iter().any(|it| it.interface_index == own), true)
            }
            _ => {}
        }
    }
    ours && beyond && route.header.kind == RouteType::Unicast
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
