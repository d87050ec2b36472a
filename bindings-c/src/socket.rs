//! Socket addresses, between C's form and Rust's.

use crate::abi::ucs_sock_addr_t;
use crate::boundary::{Result, invalid};
use libc::{AF_INET, AF_INET6, sockaddr_in, sockaddr_in6, sockaddr_storage};
use std::net::{SocketAddr, SocketAddrV6};

/// # Safety
/// `address.addr` is null or has `address.addrlen` bytes.
pub(crate) unsafe fn from_c(address: ucs_sock_addr_t) -> Result<SocketAddr> {
    let holds = |size| !address.addr.is_null() && address.addrlen as usize >= size;
    // SAFETY: each read follows a check of the length.
    unsafe {
        let family =
            holds(size_of::<sockaddr_in>()).then(|| address.addr.read_unaligned().sa_family.into());
        match family {
            Some(AF_INET) => {
                let v4 = address.addr.cast::<sockaddr_in>().read_unaligned();
                Ok((v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into())
            }
            Some(AF_INET6) if holds(size_of::<sockaddr_in6>()) => {
                let v6 = address.addr.cast::<sockaddr_in6>().read_unaligned();
                let (ip, port) = (v6.sin6_addr.s6_addr.into(), u16::from_be(v6.sin6_port));
                Ok(SocketAddrV6::new(ip, port, v6.sin6_flowinfo, v6.sin6_scope_id).into())
            }
            _ => Err(invalid(
                "a socket address must be a whole sockaddr_in or sockaddr_in6",
            )),
        }
    }
}

pub(crate) fn to_c(address: SocketAddr) -> sockaddr_storage {
    // SAFETY: `socket2`'s storage is C's.
    unsafe { *socket2::SockAddr::from(address).as_storage().view_as() }
}
