//! A listening port, whose connections each open with a request of one kind.

use super::message::{Collector, Fault, Kind};
use super::socket::Socket;
use crate::accept::{AcceptQueue, Hearing, Listener, TOKEN};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Once;
use std::time::Duration;
use ucs::event::{Interest, Watched, failed};
use ucs::{Result, Settings};

pub struct Port {
    socket: Socket,
    pub address: SocketAddr,
    wanted: Kind,
    version_warning: Once,
}

impl Port {
    /// The queue of a listening socket, for requests of the kind `wanted`.
    pub fn queue(socket: Socket, wanted: Kind, settings: &Settings) -> Result<AcceptQueue<Self>> {
        let (address, events) = (socket.local_addr(), socket.events().clone());
        let port = Self {
            socket,
            address: address.map_err(failed("find the listening port"))?,
            wanted,
            version_warning: Once::new(),
        };
        AcceptQueue::new(Watched::new(port, &events), settings)
    }
}

impl Listener for Port {
    type Silent = (Socket, Collector);
    /// A socket that is in no event set, and the payload of its request.
    type Arrival = (Socket, Vec<u8>);
    const MAX_SILENT: usize = 128;
    const MIN_TIMEOUT: Duration = Duration::from_millis(10);

    fn accept(&self) -> io::Result<Option<Self::Silent>> {
        Ok(Some((self.socket.accept()?, Collector::default())))
    }

    fn hear(&self, (mut socket, mut request): Self::Silent, last: bool) -> Hearing<Self> {
        let at = self.address;
        match request.collect(&socket) {
            Ok(None) if !last && socket.watch(Interest::Read, TOKEN).is_ok() => {
                return Hearing::Silent((socket, request));
            }
            Ok(None) => dismiss(socket, Kind::Again, &[]),
            Ok(Some(whole)) if whole.kind != self.wanted => dismiss(socket, Kind::Elsewhere, &[]),
            // A dialler says nothing more until it is answered, so this one has given up.
            Ok(Some(_)) if socket.is_readable() => {}
            Ok(Some(whole)) => {
                socket.unwatch();
                return Hearing::Arrived((socket, whole.payload));
            }
            Err(Fault::Version(cause)) => {
                let warn = || ucs::log!(WARN, "turned a connection to {at} away: {cause}");
                self.version_warning.call_once(warn);
                // Any message of ours shows the dialler our version.
                dismiss(socket, Kind::Elsewhere, &[]);
            }
            Err(fault) => ucs::log!(DEBUG, "dropped a stranger at {at}: {fault:?}"),
        }
        Hearing::Gone
    }
}

impl AsFd for Port {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Gives a dialler its answer and hangs up.
pub fn dismiss(socket: Socket, answer: Kind, payload: &[u8]) {
    // A dialler that has left needs no answer.
    let _ = socket.send_whole(&answer.with(payload));
}
