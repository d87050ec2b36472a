//! The `tcp` lane: frames over one TCP connection per link, IPv4 or IPv6.
//!
//! A connection is opened by the first send, and carries frames only once both ends have shown that
//! they know the acceptor's secret. Traffic is not encrypted.
//!
//! [`lane`] implements the contract. [`setup`] opens links, and [`traffic`] moves their frames
//! through an [`outbox`] and an [`inbox`].

mod address;
mod connection;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod handshake;
mod hot;
mod inbox;
mod lane;
mod links;
mod outbox;
mod reach;
mod setup;
mod spares;
mod traffic;

use crate::{Driver, Identity};
use std::sync::Arc;
use ucs::{Result, Settings};

/// The driver for the interfaces that the settings choose, and loopback.
pub(crate) fn driver(settings: Settings) -> Result<Arc<dyn Driver>> {
    let interfaces = Arc::new(address::Interfaces::find(&settings.net_devices)?);
    let devices = interfaces.devices();
    let open = move |owner: &Identity| {
        Ok(Box::new(lane::TcpLane::open(owner, interfaces.clone(), &settings)?) as _)
    };
    Ok(crate::driver::builtin("tcp", devices, None, open))
}

/// A lane on all interfaces, for another lane to set its own links up through.
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
pub(crate) fn side_channel(owner: &Identity, settings: &Settings) -> Result<Box<dyn crate::Lane>> {
    let mut settings = settings.clone();
    settings.net_devices = ucs::settings::Filter::default();
    driver(settings)?.open(owner)
}
