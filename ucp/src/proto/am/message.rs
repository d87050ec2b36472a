//! An active message that has arrived.

use super::label::Label;
use crate::request::{EndpointId, PeerId};
use crate::transfer::rendezvous::Envelope;

/// An active message on its way to its handler, or in it. Its bytes are the data or an envelope, and
/// then the header.
#[derive(Default)]
#[repr(C, align(16))]
pub struct ActiveMessage {
    /// A few bytes need no allocation.
    pub(super) inline: [u8; Self::INLINE],
    pub(super) inline_len: usize,
    /// It has no capacity while the bytes are inline.
    pub(super) heap: Vec<u8>,
    pub(super) label: Label,
    pub(super) peer: PeerId,
    /// It outlasts the peer.
    pub(crate) sender: u64,
    /// Held for the message until its handler has run.
    pub(super) reply: Option<EndpointId>,
}

impl ActiveMessage {
    pub(super) const INLINE: usize = 32;

    /// Whether its bytes lie inside it, aligned to 16, and so cannot be kept without a copy.
    #[inline(always)]
    pub fn is_inline(&self) -> bool {
        self.heap.capacity() == 0
    }

    #[inline(always)]
    pub(super) fn bytes(&self) -> &[u8] {
        match self.is_inline() {
            true => &self.inline[..self.inline_len.min(Self::INLINE)],
            false => &self.heap,
        }
    }

    #[inline(always)]
    fn split(&self) -> (&[u8], &[u8]) {
        let bytes = self.bytes();
        bytes.split_at(bytes.len().saturating_sub(self.label.header_len()))
    }

    /// Its handler's id.
    #[inline(always)]
    pub fn id(&self) -> u16 {
        self.label.id()
    }

    /// Whether it has nothing but its data: no header, reply endpoint or envelope.
    #[inline(always)]
    pub fn is_bare(&self) -> bool {
        self.label.is_bare()
    }

    /// The sender's header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        self.split().1
    }

    /// The data; nothing if there is an envelope.
    #[inline]
    pub fn data(&self) -> &[u8] {
        if self.label.is_rendezvous() {
            &[]
        } else {
            self.split().0
        }
    }

    /// Where the data starts, for a handler that may change it.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        match self.is_inline() {
            true => self.inline.as_mut_ptr(),
            false => self.heap.as_mut_ptr(),
        }
    }

    /// Whether there is an envelope.
    #[inline(always)]
    pub fn is_rendezvous(&self) -> bool {
        self.label.is_rendezvous()
    }

    /// What stands for the data of a rendezvous. It must be received or declined, once.
    #[inline]
    pub fn envelope(&self) -> Option<Envelope> {
        self.is_rendezvous()
            .then(|| Envelope::read(self.peer, self.split().0.into()).ok())?
    }

    /// The endpoint to answer on, if the sender asked for one.
    #[inline]
    pub fn reply(&self) -> Option<EndpointId> {
        self.reply
    }

    /// Takes its bytes, which do not move unless they are inline. None are left.
    pub fn take_bytes(&mut self) -> Vec<u8> {
        let bytes = match self.is_inline() {
            true => self.bytes().to_vec(),
            false => std::mem::take(&mut self.heap),
        };
        self.inline_len = 0;
        bytes
    }
}
