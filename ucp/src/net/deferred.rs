//! What the helper leaves to the owner: whatever would call a pack or an unpack callback.

use super::{Control, Net, Tools};
use crate::memory::buffer::{Buffer, append_at_most};
use crate::request::{EndpointId, PeerId, Request, RequestId, Staged, out_of_memory};
use ucs::Result;
use uct::Incoming;

pub(super) enum Deferred {
    /// Its next message is packed.
    Endpoint(EndpointId),
    /// The peer has pulled from a send that is packed.
    Control(PeerId, Control),
    /// It would have finished, but has staged bytes.
    Request(RequestId),
}

impl Tools {
    /// Whether the caller must leave this buffer alone.
    #[inline(always)]
    pub fn must_defer(&self, buffer: &Buffer) -> bool {
        self.helping && buffer.has_callbacks()
    }

    /// Keeps up to `most` bytes of `body` for the request's unpack callback.
    #[cold]
    pub fn stage(
        &mut self,
        request: &mut Request,
        most: usize,
        body: &mut impl Incoming,
    ) -> Result<()> {
        let (offset, bytes) = (request.moved, Vec::new());
        let Staged { bytes, .. } = &mut **request
            .staged
            .get_or_insert_with(|| Staged { offset, bytes }.into());
        let room = bytes.try_reserve(most.min(body.remaining()));
        room.map_err(|_| out_of_memory())?;
        self.staged += append_at_most(most, bytes, body);
        Ok(())
    }

    /// Unpacks what the helper has kept for a request.
    #[cold]
    pub fn unpack_staged(&mut self, request: &mut Request) {
        let Some(Staged { offset, bytes }) = request.staged.take().map(|staged| *staged) else {
            return;
        };
        self.staged -= bytes.len();
        if let Err(cause) = request
            .buffer
            .write(offset, bytes[..].into(), &mut self.scratch)
        {
            request.outcome.error.get_or_insert(cause);
            request.buffer = Buffer::EMPTY;
        }
    }
}

impl Net {
    /// How many things the helper has left.
    pub fn deferred(&self) -> usize {
        self.deferred.len()
    }

    /// Takes them up.
    pub fn resume(&mut self) {
        self.tools.helping = false;
        for deferred in std::mem::take(&mut self.deferred) {
            match deferred {
                Deferred::Endpoint(id) => self.schedule(id),
                Deferred::Control(peer, entry) => self.peers.post(peer, entry),
                Deferred::Request(id) => self.finish(id),
            }
        }
    }
}
