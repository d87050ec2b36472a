//! TCP sockets, for the `tcp` lane and for listeners: how they are dialled, accepted and timed out.
//!
//! A connection opens with one request, which a [`dial`] takes to a [`port`], and one answer.

pub mod dial;
pub mod message;
pub mod port;
pub mod socket;
pub mod timeout;

use if_addrs::{IfAddr, Interface};
use std::time::{Duration, Instant};
use std::{fmt, io, net::IpAddr};
use ucs::{Error, error};

/// How long it is until a timer is due.
pub fn time_until(due: Option<Instant>) -> Option<Duration> {
    due.map(|at| at.saturating_duration_since(Instant::now()))
}

/// Whether two addresses are of one family, and agree in their first `prefix` bits.
pub fn share_prefix(one: IpAddr, other: IpAddr, prefix: u32) -> bool {
    match (one, other) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros() >= prefix,
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros() >= prefix,
        _ => false,
    }
}

/// How many bits of an interface's address name its subnet.
pub fn prefix_len(interface: &Interface) -> u8 {
    match &interface.addr {
        IfAddr::V4(address) => address.prefixlen,
        IfAddr::V6(address) => address.prefixlen,
    }
}

/// Why a connection to `peer` that had worked has ended.
#[cold]
pub fn loss(peer: impl fmt::Display, cause: io::Error) -> Error {
    use io::ErrorKind::*;
    match cause.kind() {
        UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe => {
            error!(PeerFailed, "{peer} closed the connection or died")
        }
        // The kernel gives the last complaint that it heard in place of a plain time-out.
        TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown | ConnectionRefused => {
            error!(
                TimedOut,
                "the network to {peer} stayed silent for UCX_PEER_TIMEOUT ({cause})"
            )
        }
        _ if cause.raw_os_error() == Some(libc::EFAULT) => error!(
            InvalidInput,
            "a buffer of a transfer with {peer} is not mapped, or lacks the access needed"
        ),
        _ => Error::os(format_args!("talk to {peer}"), cause),
    }
}
