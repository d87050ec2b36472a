//! The requests of a worker.

use super::{Listener, OperationId, PeerId, Request, RequestId, Stage, Started};
use ucs::slab::{Handle, Slab};
use ucs::{Error, Result, error};

#[derive(Default)]
pub(crate) struct Requests {
    slots: Slab<Request>,
}

impl Requests {
    /// Fails, rather than aborting the process, when there is no memory for one more.
    #[inline(always)]
    pub fn reserve(&mut self) -> Result<()> {
        self.slots
            .try_reserve()
            .then_some(())
            .ok_or_else(out_of_memory)
    }

    /// Stores what `make` returns, which the compiler can then build in place.
    #[inline(always)]
    pub fn insert(&mut self, make: impl FnOnce() -> Request) -> RequestId {
        RequestId(self.slots.insert_with(make))
    }

    /// The id that the next request will get, if that needs no memory.
    #[inline(always)]
    pub fn next_spare(&self) -> Option<RequestId> {
        self.slots.next_spare().map(RequestId)
    }

    /// The request, unless it has finished.
    #[inline(always)]
    pub fn unfinished(&mut self, id: RequestId) -> Option<&mut Request> {
        self.slots
            .get_mut(id.0)
            .filter(|request| request.stage != Stage::Finished)
    }

    /// The request, unless it has finished or failed.
    #[inline(always)]
    pub fn active(&mut self, id: RequestId) -> Option<&mut Request> {
        self.slots
            .get_mut(id.0)
            .filter(|request| request.stage == Stage::Active)
    }

    /// The active request that `peer` calls `token`. It may be gone, but is never another's.
    #[inline(always)]
    pub fn named(&mut self, peer: PeerId, token: u64) -> Option<(RequestId, &mut Request)> {
        let id = RequestId(Handle::from_bits(token));
        let request = self.active(id).filter(|request| request.peer == peer)?;
        Some((id, request))
    }

    /// Frees the slot of a request that has finished, and so owns nothing.
    #[inline(always)]
    pub fn forget(&mut self, id: RequestId) {
        self.slots.forget(id.0);
    }

    /// What the call that made the request returns. That call then no longer listens.
    #[inline(always)]
    pub fn started(&mut self, id: RequestId) -> Started {
        let Some(request) = self.slots.get_mut(id.0) else {
            return Started::DONE;
        };
        if request.stage != Stage::Finished {
            request.listener = Listener::Nobody;
            return Started::Pending(OperationId::Request(id));
        }
        let outcome = std::mem::take(&mut request.outcome);
        self.forget(id);
        Started::Done(outcome)
    }

    pub fn count(&self) -> usize {
        self.slots.len()
    }

    pub fn all(&self) -> Vec<RequestId> {
        self.slots.iter().map(|(id, _)| RequestId(id)).collect()
    }
}

#[cold]
pub(crate) fn out_of_memory() -> Error {
    error!(
        Exhausted,
        "out of memory for another request; complete some, or check `ulimit -v`"
    )
}
