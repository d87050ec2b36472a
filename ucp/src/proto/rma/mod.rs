//! Puts, gets and atomics. The initiator finds the way to a region: a mapping, a device, or frames
//! that the target's worker serves.

pub(crate) mod atomic;
pub(crate) mod blocks;
pub(crate) mod get;
mod initiator;
mod put;
mod tables;
mod target;

pub(crate) use initiator::{Initiator, way};
pub(crate) use tables::Table;
pub use target::Notification;
pub(crate) use target::Target;

use crate::memory::key::Key;
use crate::request::EndpointId;

/// A place in a peer's region, and the endpoint that leads there.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    /// The way there.
    pub endpoint: EndpointId,
    /// The region's key.
    pub key: &'a Key,
    /// The address in the owner's process.
    pub address: u64,
}
