//! Listening and connecting by socket address or host name.

use super::{Endpoint, Local, Mode, Worker};
use crate::raw::ListenerId;
use crate::{ConnectionRequest, Result};
use std::net::{SocketAddr, ToSocketAddrs};
use ucs::error;

fn resolve(address: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    let unresolved = |cause| error!(InvalidInput, "cannot resolve the host and port: {cause}");
    match Vec::from_iter(address.to_socket_addrs().map_err(unresolved)?) {
        found if found.is_empty() => Err(error!(InvalidInput, "the host name has no address")),
        found => Ok(found),
    }
}

impl<M: Mode> Worker<M> {
    /// Listens on the first of the addresses that can be bound. Port 0 takes any free one.
    ///
    /// ```
    /// let worker = ucp::Context::new()?.worker()?;
    /// let listener = worker.listen("127.0.0.1:0")?;
    /// let client = worker.dial(listener.local_addr())?;
    /// let server = listener.accept()?;
    /// client.stream_send("hi")?;
    /// assert_eq!(server.stream_recv(&mut [0; 8])?, 2);
    /// # Ok::<(), ucp::Error>(())
    /// ```
    pub fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener<M>> {
        let mut attempt = Err(error!(InvalidInput, "no address to listen on"));
        for address in resolve(address)? {
            attempt = attempt.or_else(|_| self.core.lock().listen(address, None));
        }
        attempt.map(|(id, address)| Listener {
            worker: self.clone(),
            id,
            address,
        })
    }

    /// An endpoint to the worker that accepts at a listener, on the best lane between the two.
    ///
    /// It waits only to resolve a host name. Operations queue until the listener has answered, and
    /// fail with `Rejected` or `Unreachable` if it says no or is not there; flush to find out.
    pub fn dial(&self, address: impl ToSocketAddrs) -> Result<Endpoint<M>> {
        self.dial_as(0, address)
    }

    /// As [`Worker::dial`]; the server finds `client_id` in its [request](ConnectionRequest::client_id).
    pub fn dial_as(&self, client_id: u64, address: impl ToSocketAddrs) -> Result<Endpoint<M>> {
        let targets = resolve(address)?;
        Endpoint::owned(&self.core, |guard| guard.dial(targets, None, client_id))
    }

    /// Accepts a client of any worker's listener. When either side closes such an endpoint, the
    /// other's fails with `PeerFailed`.
    pub fn accept(&self, request: ConnectionRequest) -> Result<Endpoint<M>> {
        Endpoint::owned(&self.core, |guard| guard.accept(request))
    }
}

/// Takes clients at a socket address, and keeps its worker open. Dropping it rejects those that still wait.
#[derive(Debug)]
pub struct Listener<M: Mode = Local> {
    worker: Worker<M>,
    id: ListenerId,
    address: SocketAddr,
}

impl<M: Mode> Listener<M> {
    /// The address that it has bound.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The client that has waited longest, if any. It makes no progress.
    pub fn try_request(&self) -> Option<ConnectionRequest> {
        self.worker.core.lock().next_connection(self.id).ok()?
    }

    /// Waits for a client, to accept on any worker or to reject.
    pub fn request(&self) -> Result<ConnectionRequest> {
        let core = &self.worker.core;
        core.wait(|guard| guard.next_connection(self.id))
    }

    /// The future of [`Listener::request`]. Dropping it loses nothing.
    pub async fn request_async(&self) -> Result<ConnectionRequest> {
        let core = &self.worker.core;
        core.until(|guard| guard.next_connection(self.id)).await
    }

    /// Waits for a client, and accepts it on the listener's own worker.
    pub fn accept(&self) -> Result<Endpoint<M>> {
        self.worker.accept(self.request()?)
    }

    /// The future of [`Listener::accept`]. Dropping it loses nothing.
    pub async fn accept_async(&self) -> Result<Endpoint<M>> {
        self.worker.accept(self.request_async().await?)
    }
}

impl<M: Mode> Drop for Listener<M> {
    fn drop(&mut self) {
        if !self.worker.core.raw.is_inherited() {
            self.worker.core.lock().unlisten(self.id);
        }
    }
}
