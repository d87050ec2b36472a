//! The endpoint: its life, flush and fence, and its stream.

use super::request::{Role, length, nothing};
use super::worker::Core;
use super::{
    Destination, Fits, Local, Mode, OwnedDestination, OwnedSource, Pending, Request, Source,
};
use crate::raw::{
    EndpointId, EndpointInfo, Flush, Guard, Outcome, Outgoing, Prompt, Started, StreamSend,
};
use crate::{Choice, Error, Notification, Operation, Result, WorkerId};
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

/// Ends an endpoint when the last of its clones has gone.
struct Life {
    core: Arc<Core>,
    id: EndpointId,
    /// A reply endpoint is only let go of.
    owned: bool,
}

impl Drop for Life {
    fn drop(&mut self) {
        if self.core.raw.is_inherited() {
            return;
        }
        let guard = self.core.lock();
        match self.owned {
            true => drop(guard.close(self.id, false)),
            false => guard.release(self.id),
        }
    }
}

/// The way to one peer. Its operations start in the order of their calls, and a full lane makes
/// them wait, never fail.
///
/// When the peer dies, every outstanding and later operation fails with the cause. Clones name the
/// same endpoint; dropping the last one closes it gracefully, as the worker makes progress.
#[derive(derive_more::Debug)]
#[debug("Endpoint {{ peer: {:?}, lane: {:?} }}", self.peer(), self.lane())]
pub struct Endpoint<M: Mode = Local> {
    pub(super) core: Arc<Core>,
    pub(super) id: EndpointId,
    life: Arc<Life>,
    mode: PhantomData<M>,
}

impl<M: Mode> Clone for Endpoint<M> {
    fn clone(&self) -> Self {
        Self {
            core: self.core.clone(),
            id: self.id,
            life: self.life.clone(),
            mode: PhantomData,
        }
    }
}

impl<M: Mode> Endpoint<M> {
    /// The endpoint that `open` makes.
    pub(super) fn owned(
        core: &Arc<Core>,
        open: impl FnOnce(&Guard<'_>) -> Result<EndpointId>,
    ) -> Result<Self> {
        Ok(Self::new(core, open(&core.lock())?, true))
    }

    pub(super) fn reply(core: &Arc<Core>, id: EndpointId) -> Self {
        core.lock().retain(id);
        Self::new(core, id, false)
    }

    fn new(core: &Arc<Core>, id: EndpointId, owned: bool) -> Self {
        let core = core.clone();
        Self {
            core: core.clone(),
            id,
            life: Arc::new(Life { core, id, owned }),
            mode: PhantomData,
        }
    }

    /// Does an operation on a borrowed buffer.
    #[inline(always)]
    pub(super) fn run(&self, operation: impl Outgoing) -> Result<Outcome> {
        self.core.run(
            #[inline(always)]
            |guard| guard.start(Prompt(operation)),
        )
    }

    fn info(&self) -> Result<EndpointInfo> {
        self.core.lock().endpoint_info(self.id)
    }

    /// The name of its lane; none until a listener has answered, or once it is closed.
    pub fn lane(&self) -> Option<&'static str> {
        self.info().ok()?.lane
    }

    /// The peer, under the same terms as [`Endpoint::lane`].
    pub fn peer(&self) -> Option<WorkerId> {
        self.info().ok()?.peer
    }

    /// The peer's socket address, if it came through a listener.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.info().ok()?.sockets.map(|(_, peer)| peer)
    }

    /// Why it takes no more operations, if so. It makes no progress.
    pub fn check(&self) -> Result<()> {
        self.info()?.failure.map_or(Ok(()), Err)
    }

    /// The lane and protocol that a message of `len` bytes will use. For accesses, ask
    /// [`RemoteRegion::choice`](super::RemoteRegion::choice).
    pub fn choice(&self, operation: Operation, len: usize) -> Result<Choice> {
        self.core.lock().choice(self.id, None, operation, len)
    }

    /// Calls `handler` once, during progress, when the endpoint has failed and its requests have
    /// ended. It replaces an earlier one, and does not run after a close.
    pub fn on_failure(&self, handler: impl FnOnce(Error) + Fits<M>) -> Result<()> {
        let handler = Box::new(handler);
        self.core.lock().set_error_handler(self.id, handler)
    }

    /// Ends with the cause once the endpoint has failed, or has been closed on this side. Any number of
    /// these may wait, beside a handler. Dropping one loses nothing.
    pub async fn failure(&self) -> Error {
        let watch = |guard: &Guard<'_>, _| guard.watch_endpoint(self.id);
        let ended = Request::<_, _, M>::filling(&self.core, Vec::new(), nothing, watch).await;
        ended.0.err().unwrap_or_else(crate::net::closed)
    }

    /// Waits until its earlier puts, gets and atomics have taken effect, and reports one that the
    /// peer refused. It does not wait for a message that awaits its receive.
    #[inline]
    pub fn flush(&self) -> Result<()> {
        self.run(Flush(self.id)).map(drop)
    }

    /// Begins an [`Endpoint::flush`].
    pub fn start_flush(&self) -> Pending<(), M> {
        Pending::plain(&self.core, |guard| guard.start(Flush(self.id)))
    }

    /// Makes its later puts, gets and atomics take effect after its earlier ones. It does not wait.
    pub fn fence(&self) -> Result<()> {
        self.core.lock().fence(self.id)
    }

    fn closing(&self) -> impl FnOnce(&Guard<'_>) -> Started {
        |guard| match self.life.owned {
            true => guard.close(self.id, false),
            false => guard.start(Flush(self.id)),
        }
    }

    /// Closes it, for all its clones, once its operations have completed and what it sent has left
    /// this host. It fails only if an access was lost. A reply endpoint is only flushed.
    ///
    /// Messages that no receive has matched are left with the peer, as far as it has room. A small
    /// synchronous send goes on after the close, until it is received or the peer fails.
    pub fn close(self) -> Result<()> {
        self.core.run(self.closing()).map(drop)
    }

    /// As [`Endpoint::close`]; at the deadline it closes by force and fails with `TimedOut`.
    pub fn close_until(self, deadline: Instant) -> Result<()> {
        let closed = self.core.raw.run(|| Some(deadline), self.closing());
        closed.map(drop)
    }

    /// Begins an [`Endpoint::close`].
    pub fn start_close(self) -> Pending<(), M> {
        Pending::plain(&self.core, self.closing())
    }

    /// Closes it now, without the peer. Its outstanding operations fail with `Canceled`.
    pub fn force_close(self) {
        if self.life.owned {
            // A forced close has no failure of its own, and the endpoint may be closed already.
            let _ = self.core.run(|guard| guard.close(self.id, true));
        }
    }

    /// The oldest notification from its peer and channel, if one has come. Once none is left, a
    /// failed endpoint gives its error. It makes no progress.
    pub fn try_notification(&self) -> Result<Option<Notification>> {
        self.core.lock().notification(Some(self.id))
    }

    /// Waits for a notification from its peer and channel, or for its failure.
    pub fn notification(&self) -> Result<Notification> {
        self.core.wait(|guard| guard.notification(Some(self.id)))
    }

    /// Writes to its stream, which the peer reads from the endpoint that pairs with this one.
    pub fn stream_send<'a>(&self, data: impl Into<Source<'a>>) -> Result<()> {
        let data = data.into().raw();
        self.run(StreamSend(self.id, data)).map(drop)
    }

    /// Reads what its stream has, at least one byte, and returns how many. What the peer sent before
    /// it closed or died can still be read; after that this fails with `PeerFailed`.
    pub fn stream_recv<'a>(&self, into: impl Into<Destination<'a>>) -> Result<usize> {
        let into = into.into().raw();
        let begin = |guard: &Guard<'_>| guard.stream_receive(self.id, into, 1);
        Ok(self.core.run(begin)?.length)
    }

    /// Reads until `into` is full. Only a time-out or a cancel makes it return fewer bytes.
    pub fn stream_recv_all<'a>(&self, into: impl Into<Destination<'a>>) -> Result<usize> {
        let into = into.into().raw();
        let begin = |guard: &Guard<'_>| guard.stream_receive(self.id, into, into.len());
        Ok(self.core.run(begin)?.length)
    }

    /// How many unread bytes its stream has.
    pub fn stream_waiting(&self) -> usize {
        self.core.lock().stream_waiting(self.id)
    }

    /// Begins an [`Endpoint::stream_send`].
    pub fn start_stream_send<B: OwnedSource>(&self, data: B) -> Request<(), B, M> {
        Request::sending(&self.core, data, |guard, data| {
            guard.start(StreamSend(self.id, data))
        })
    }

    /// Begins an [`Endpoint::stream_recv`]. Dropping the request gives its bytes back to the stream.
    pub fn start_stream_recv<B: OwnedDestination>(&self, into: B) -> Request<usize, B, M> {
        Request::receiving(&self.core, into, length, |guard, into| {
            let started = guard.stream_receive(self.id, into, 1);
            (Role::Stream(into, self.id), started)
        })
    }

    /// Begins an [`Endpoint::stream_recv_all`]. Dropping the request gives its bytes back to the stream.
    pub fn start_stream_recv_all<B: OwnedDestination>(&self, into: B) -> Request<usize, B, M> {
        Request::receiving(&self.core, into, length, |guard, into| {
            let started = guard.stream_receive(self.id, into, into.len());
            (Role::Stream(into, self.id), started)
        })
    }
}

/// Clones are equal, and so is a reply endpoint that is this very one.
impl<M: Mode> PartialEq for Endpoint<M> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.core, &other.core) && self.id == other.id
    }
}

impl<M: Mode> Eq for Endpoint<M> {}

impl<M: Mode> std::hash::Hash for Endpoint<M> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        (Arc::as_ptr(&self.core), self.id).hash(state);
    }
}
