//! A work request, before a transport writes it in its own way.

use super::sys::{self, Plain};
use crate::{Atomic, MemoryKey, Target};
use ucs::View;

/// What a work request does.
#[derive(Clone, Copy)]
pub(crate) enum Verb<'a> {
    Send,
    Write,
    /// A write that takes a receive at the peer, to tell it this value.
    WriteAndNotify(u32),
    Read,
    Atomic(&'a Atomic),
}

pub(crate) struct Work<'a> {
    pub verb: Verb<'a>,
    pub remote_address: u64,
    pub remote_key: u32,
    /// Whether the local bytes are copied while posting, so that they need no key.
    pub inline: bool,
    pieces: [sys::ibv_sge; Work::MAX_PIECES],
    count: usize,
}

impl<'a> Work<'a> {
    /// A prefix and a body.
    pub const MAX_PIECES: usize = 2;

    /// A request with no local memory yet.
    #[inline(always)]
    pub fn new(verb: Verb<'a>, remote_address: u64, remote_key: u32) -> Self {
        let pieces = [sys::ibv_sge::zeroed(); Work::MAX_PIECES];
        Self {
            verb,
            remote_address,
            remote_key,
            inline: false,
            pieces,
            count: 0,
        }
    }

    /// A request on the peer's memory, through its port `remote`.
    #[inline(always)]
    pub fn at(verb: Verb<'a>, target: &Target, remote: u8) -> Self {
        let address = target.address.wrapping_add(target.key.shift);
        Self::new(verb, address, target.key.rails[usize::from(remote)])
    }

    /// Adds registered memory. An empty piece is left out, since some devices read length 0 as 2 GiB.
    #[inline(always)]
    pub fn with(mut self, piece: View<'_>, key: &MemoryKey, port: u8) -> Self {
        if !piece.is_empty() {
            self.pieces[self.count] = sys::ibv_sge {
                addr: (piece.as_ptr() as u64).wrapping_add(key.shift),
                length: piece.len() as u32,
                lkey: key.rails[usize::from(port)],
            };
            self.count += 1;
        }
        self
    }

    #[inline(always)]
    pub fn pieces(&self) -> &[sys::ibv_sge] {
        &self.pieces[..self.count]
    }
}
