//! The `tcp` lane: frames over one TCP connection per link, IPv4 or IPv6.
//!
//! A connection is opened by the first send, and carries frames only once both ends have shown that
//! they know the acceptor's secret. Traffic is not encrypted.
//!
//! [`lane`] implements the contract. [`setup`] opens links through a [`door`] and a [`dial`], which
//! listeners use too, and [`traffic`] moves their frames through an [`outbox`] and an [`inbox`].

mod address;
mod connection;
pub(crate) mod dial;
pub(crate) mod door;
mod fork;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod handshake;
mod heat;
mod inbox;
mod lane;
mod links;
pub(crate) mod message;
mod outbox;
mod pool;
mod setup;
pub(crate) mod silence;
pub(crate) mod socket;
#[cfg(test)]
pub(crate) mod tests;
mod traffic;

use crate::{Device, Driver, Identity, Lane};
use address::Interfaces;
use lane::TcpLane;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};
use ucs::{Error, Result, Settings, error};

struct TcpDriver {
    interfaces: Arc<Interfaces>,
    settings: Settings,
}

impl Driver for TcpDriver {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn devices(&self) -> Vec<Device> {
        self.interfaces.devices()
    }

    fn open(&self, owner: &Identity) -> Result<Box<dyn Lane>> {
        let lane = TcpLane::open(owner, self.interfaces.clone(), &self.settings)?;
        Ok(Box::new(lane))
    }
}

/// The driver for the interfaces that the settings choose, and loopback.
pub(crate) fn driver(settings: &Settings) -> Result<Arc<dyn Driver>> {
    Ok(Arc::new(TcpDriver {
        interfaces: Arc::new(Interfaces::find(&settings.net_devices)?),
        settings: settings.clone(),
    }))
}

/// A lane on all interfaces, for another lane to set its own links up through.
#[cfg(any(test, feature = "verbs", feature = "verbs-dlopen"))]
pub(crate) fn side_channel(owner: &Identity, settings: &Settings) -> Result<Box<dyn Lane>> {
    let mut settings = settings.clone();
    settings.net_devices = ucs::settings::Filter::default();
    driver(&settings)?.open(owner)
}

/// How long it is until a timer is due.
pub(crate) fn time_until(due: Option<Instant>) -> Option<Duration> {
    due.map(|at| at.saturating_duration_since(Instant::now()))
}

/// Why a connection to `peer` that had worked has ended.
#[cold]
fn loss(peer: impl fmt::Display, cause: io::Error) -> Error {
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
