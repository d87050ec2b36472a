//! A work request, before it is written in a library's or a device's own way.

use super::mlx5::AddressVector;
use super::sys;
use super::wire::Prefix;
use crate::{Atomic, MemoryKey};
use ucs::View;

/// What a work request does.
#[derive(Clone, Copy)]
pub(crate) enum Verb<'a> {
    /// With its [label](super::wire::Label) as the immediate value.
    Send(u32),
    Write,
    /// A write that takes a receive at the peer, to tell it this value.
    WriteAndNotify(u32),
    Read,
    Atomic(&'a Atomic),
}

/// A request's local memory.
#[derive(Clone, Copy)]
pub(crate) enum Data<'a> {
    /// Copied as it is posted, so that it needs no key.
    Inline(Prefix<'a>, View<'a>),
    /// One or two pieces. An empty one is left out, since some devices read length 0 as 2 GiB.
    Registered(sys::ibv_sge, Option<sys::ibv_sge>),
}

/// Registered memory, as the device of `port` names it.
#[inline(always)]
pub(super) fn piece(bytes: View<'_>, key: &MemoryKey, port: usize) -> sys::ibv_sge {
    sys::ibv_sge {
        addr: (bytes.as_ptr() as u64).wrapping_add(key.shift),
        length: bytes.len() as u32,
        lkey: key.rails[port % crate::MAX_RAILS],
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Work<'a> {
    pub verb: Verb<'a>,
    pub remote_address: u64,
    pub remote_key: u32,
    pub data: Data<'a>,
}

impl<'a> Work<'a> {
    #[inline(always)]
    pub fn new(verb: Verb<'a>, (remote_address, remote_key): (u64, u32), data: Data<'a>) -> Self {
        Self {
            verb,
            remote_address,
            remote_key,
            data,
        }
    }
}

/// The address and the key of a peer's memory, for its device of `port`.
#[inline(always)]
pub(super) fn remote((address, key): (u64, &MemoryKey), port: u8) -> (u64, u32) {
    let value = key.rails[usize::from(port) % crate::MAX_RAILS];
    (address.wrapping_add(key.shift), value)
}

/// Where a request goes, if its queue pair serves many peers: for the device, and for libmlx5.
pub(crate) struct Aim {
    pub vector: AddressVector,
    pub handle: *mut sys::ibv_ah,
    pub target: u32,
    pub key: u64,
}

// SAFETY: libibverbs lets any thread use an address handle.
unsafe impl Send for Aim {}
