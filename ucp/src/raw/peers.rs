//! The calls that make, describe and end endpoints and listeners.

use super::{ConnectionHandler, EndpointId, Guard, ListenerId, Started};
use crate::engine::endpoint::closed;
use crate::engine::{connect, lifecycle, listen};
use crate::{Address, ConnectionRequest};
use std::net::SocketAddr;
use ucs::{Error, Result};
use uct::WorkerId;

/// The state of an endpoint.
#[derive(Clone, Debug)]
pub struct EndpointInfo {
    /// Its lane and its peer; unknown until a listener has answered.
    pub lane: Option<&'static str>,
    /// See `lane`.
    pub peer: Option<WorkerId>,
    /// This side's and the peer's socket address, if it came through a listener.
    pub sockets: Option<(SocketAddr, SocketAddr)>,
    /// Why it has failed, if it has.
    pub failure: Option<Error>,
}

impl Guard<'_> {
    /// The next endpoint to a worker. It may be one that has already served as a reply endpoint.
    /// Each `channel` has a link of its own.
    pub fn connect(&self, address: &Address, channel: u16) -> Result<EndpointId> {
        self.try_enter(|engine| connect::connect(engine, address, channel))
            .map(EndpointId)
    }

    /// Two endpoints to this worker whose streams lead to each other. Closing one fails the other.
    pub fn connect_twins(&self) -> Result<[EndpointId; 2]> {
        self.try_enter(listen::twins)
            .map(|ends| ends.map(EndpointId))
    }

    /// An endpoint to whoever accepts at the first of `targets` that answers. A refusal fails it later.
    pub fn dial(
        &self,
        targets: Vec<SocketAddr>,
        source: Option<SocketAddr>,
        client_id: u64,
    ) -> Result<EndpointId> {
        self.try_enter(|engine| listen::dial(engine, targets, source, client_id))
            .map(EndpointId)
    }

    /// Listens, and returns the address that was bound. Without a handler, clients wait for
    /// [`Guard::next_connection`].
    pub fn listen(
        &self,
        address: SocketAddr,
        handler: Option<ConnectionHandler>,
    ) -> Result<(ListenerId, SocketAddr)> {
        let (id, bound) = self.try_enter(|engine| listen::listen(engine, address))?;
        self.worker
            .handlers
            .connections
            .borrow_mut()
            .extend(handler.map(|handler| (id, Some(handler))));
        Ok((ListenerId(id), bound))
    }

    /// Stops listening, and rejects the clients that have not been handed out.
    pub fn unlisten(&self, listener: ListenerId) {
        if !self.worker.is_inherited() {
            self.enter(|engine| listen::unlisten(engine, listener.0));
        }
        let _handler = self
            .worker
            .handlers
            .connections
            .borrow_mut()
            .remove(&listener.0);
    }

    /// The client that has waited longest.
    pub fn next_connection(&self, listener: ListenerId) -> Result<Option<ConnectionRequest>> {
        self.try_enter(|engine| engine.doors.next_request(listener.0))
    }

    /// Accepts a client of any worker's listener.
    pub fn accept(&self, request: ConnectionRequest) -> Result<EndpointId> {
        self.try_enter(|engine| listen::accept(engine, request))
            .map(EndpointId)
    }

    /// Closes an endpoint once its requests have ended and what it sent has left this host.
    /// `force` cancels them instead. Its error handler will not run. The result is an error only if
    /// an access was lost.
    pub fn close(&self, endpoint: EndpointId, force: bool) -> Started {
        if self.worker.is_inherited() {
            return Started::done(0, 0);
        }
        let started = self.try_enter(|engine| lifecycle::close(engine, endpoint.0, force));
        let _handler = self.worker.handlers.errors.borrow_mut().remove(&endpoint.0);
        self.forget_removed();
        started.into()
    }

    /// Keeps a reply endpoint until [`Guard::release`]. One that nobody keeps lasts until its other
    /// end and 64 more of that peer's have closed, or the peer fails; its error handler runs then.
    pub fn retain(&self, endpoint: EndpointId) {
        self.enter(|engine| {
            engine
                .state
                .endpoints
                .slots
                .get_mut(endpoint.0)
                .map(|endpoint| endpoint.users += 1)
        });
    }

    /// Undoes one [`Guard::retain`].
    pub fn release(&self, endpoint: EndpointId) {
        self.enter(|engine| lifecycle::release(&mut engine.state, endpoint.0));
    }

    /// Its state.
    pub fn endpoint_info(&self, endpoint: EndpointId) -> Result<EndpointInfo> {
        self.try_enter(|engine| {
            let endpoint = engine
                .state
                .endpoints
                .slots
                .get(endpoint.0)
                .ok_or_else(closed)?;
            Ok(EndpointInfo {
                lane: endpoint.lane.map(|lane| engine.state.plans[lane].name),
                peer: endpoint.peer,
                sockets: endpoint.sockets.as_deref().copied(),
                failure: endpoint.failure.clone(),
            })
        })
    }

    /// A word that the caller keeps with the endpoint; zero at first.
    #[inline]
    pub fn user_data(&self, endpoint: EndpointId) -> usize {
        self.enter(|engine| {
            engine
                .state
                .endpoints
                .slots
                .get(endpoint.0)
                .map(|endpoint| endpoint.user_data)
        })
        .flatten()
        .unwrap_or(0)
    }

    /// Sets that word.
    pub fn set_user_data(&self, endpoint: EndpointId, data: usize) {
        self.enter(|engine| {
            engine
                .state
                .endpoints
                .slots
                .get_mut(endpoint.0)
                .map(|endpoint| endpoint.user_data = data)
        });
    }
}
