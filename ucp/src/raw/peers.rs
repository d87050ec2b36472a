//! The calls that make, describe and end endpoints and listeners.

use super::{ConnectionHandler, EndpointId, Guard, ListenerId, Started};
use crate::address::Address;
use crate::net::closed;
use crate::proto::cm::ConnectionRequest;
use crate::worker::Core;
use std::net::SocketAddr;
use std::rc::Rc;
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
        self.change(|core| core.net.connect(address, channel))
    }

    /// Two endpoints to this worker whose streams lead to each other. Closing one fails the other.
    pub fn connect_twins(&self) -> Result<[EndpointId; 2]> {
        self.change(|core| core.connections.twins(&mut core.net))
    }

    /// An endpoint to whoever accepts at the first of `targets` that answers. A refusal fails it later.
    pub fn dial(
        &self,
        targets: Vec<SocketAddr>,
        source: Option<SocketAddr>,
        client_id: u64,
    ) -> Result<EndpointId> {
        self.change(|core| {
            // A sleeper must arm again, for the dial's deadline.
            core.sleep.interrupt();
            core.connections
                .dial(&mut core.net, targets, source, client_id)
        })
    }

    /// Listens, and returns the address that was bound. Without a handler, clients wait for
    /// [`Guard::next_connection`].
    pub fn listen(
        &self,
        address: SocketAddr,
        handler: Option<ConnectionHandler>,
    ) -> Result<(ListenerId, SocketAddr)> {
        let (id, bound) = self.ask(|core| core.connections.listen(&core.net, address))?;
        let handler = handler.map(|handler| (id, Rc::new(handler.into())));
        self.worker
            .handlers
            .connections
            .borrow_mut()
            .extend(handler);
        Ok((id, bound))
    }

    /// Stops listening, and rejects the clients that have not been handed out.
    pub fn unlisten(&self, listener: ListenerId) {
        if !self.worker.is_inherited() {
            self.enter(|core| core.connections.unlisten(listener));
        }
        let _handler = self
            .worker
            .handlers
            .connections
            .borrow_mut()
            .remove(&listener);
    }

    /// The client that has waited longest.
    pub fn next_connection(&self, listener: ListenerId) -> Result<Option<ConnectionRequest>> {
        self.ask(|core| core.connections.next_request(listener))
    }

    /// Accepts a client of any worker's listener.
    pub fn accept(&self, request: ConnectionRequest) -> Result<EndpointId> {
        self.change(|core| request.accept(&mut core.net))
    }

    /// Closes an endpoint once its requests have ended and what it sent has left this host.
    /// `force` cancels them instead. Its error handler will not run. The result is an error only if
    /// an access was lost.
    pub fn close(&self, endpoint: EndpointId, force: bool) -> Started {
        if self.worker.is_inherited() {
            return Started::DONE;
        }
        // Dropping the handler may make progress, which must not end the close before it has a cell.
        self.drop_error_handler(endpoint);
        self.request(|core| core.close(endpoint, force))
    }

    /// Begins an operation that fails when the endpoint does. It opens the link, so that a death shows.
    pub(crate) fn watch_endpoint(&self, id: EndpointId) -> Started {
        let started = self.request(|core| core.net.watch(id));
        self.enter(|core| core.greet(id));
        started
    }

    /// Keeps a reply endpoint until [`Guard::release`]. One that nobody keeps lasts until its other
    /// end and 64 more of that peer's have closed, or the peer fails; its error handler runs then.
    pub fn retain(&self, endpoint: EndpointId) {
        self.enter(|core| core.net.retain_endpoint(endpoint));
    }

    /// Undoes one [`Guard::retain`].
    pub fn release(&self, endpoint: EndpointId) {
        self.tell(|core| core.net.release_endpoint(endpoint));
    }

    /// Its state.
    pub fn endpoint_info(&self, id: EndpointId) -> Result<EndpointInfo> {
        self.ask(|Core { net, .. }| {
            let endpoint = net.endpoints.get(id).ok_or_else(closed)?;
            Ok(EndpointInfo {
                lane: net.plan(id).map(|plan| plan.name),
                peer: endpoint.about.peer.map(|(worker, _)| worker),
                sockets: endpoint.about.sockets.as_deref().copied(),
                failure: endpoint.failure().cloned(),
            })
        })
    }

    /// The devices that its link uses. None stands for the first of its lane.
    pub fn devices(&self, id: EndpointId) -> Vec<String> {
        self.enter(|core| core.net.devices(id))
            .flatten()
            .unwrap_or_default()
    }

    /// A word that the caller keeps with the endpoint; zero at first.
    #[inline]
    pub fn user_data(&self, id: EndpointId) -> usize {
        let read = |core: &mut Core| {
            core.net
                .endpoints
                .get(id)
                .map(|endpoint| endpoint.about.user_data)
        };
        self.visit(read).flatten().unwrap_or(0)
    }

    /// Sets that word.
    pub fn set_user_data(&self, id: EndpointId, data: usize) {
        self.visit(|core| {
            core.net
                .endpoints
                .get_mut(id)
                .map(|endpoint| endpoint.about.user_data = data)
        });
    }
}
