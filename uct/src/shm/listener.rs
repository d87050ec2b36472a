//! The listening socket. A connection gets past it by a hello from our user with our id and wire
//! version, and with our secret unless it is meant for a link that exists.
//! Anything else ends that connection alone.

use super::address::{self, Address, FLAGS};
use super::message::{Hello, Message};
use super::process::check_user;
use super::socket::{Next, Socket};
use super::wire::turn_away;
use crate::accept::{AcceptQueue, Hearing, Listener, TOKEN};
use crate::{Identity, Secret};
use rustix::io::Errno;
use rustix::net::{self, Shutdown};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Once};
use std::time::Duration;
use ucs::event::{EventSet, Interest, Watched};
use ucs::{Error, Result, Settings, error, random};

pub struct UnixListener {
    pub address: Address,
    fd: OwnedFd,
    /// For other network namespaces, with its file.
    second: Option<(Watched<OwnedFd>, OwnedFd)>,
    events: Arc<EventSet>,
    owner: Identity,
}

impl UnixListener {
    pub fn queue(
        owner: Identity,
        events: &Arc<EventSet>,
        settings: &Settings,
    ) -> Result<AcceptQueue<Self>> {
        let mut address = Address {
            name: random::id()?,
            ..Address::default()
        };
        let named = (settings.use_proc_link).map_or_else(address::shares_only_ipc, |it| !it);
        static SWEEP: Once = Once::new();
        named.then(|| SWEEP.call_once(address::sweep));
        let (fd, second) = (address.listen()?, address.listen_again(named));
        let lacking =
            |cause: &Error| ucs::log!(DEBUG, "shm stays in this network namespace: {cause}");
        let second = second.inspect_err(lacking).ok();
        let listener = Self {
            address,
            fd,
            second: second.map(|(fd, file)| (Watched::new(fd, events), file)),
            events: events.clone(),
            owner,
        };
        AcceptQueue::new(Watched::new(listener, events), settings)
    }

    /// Refuses further dials, even if a forked child holds the sockets. Those that wait can still be accepted.
    pub fn shut(&self) {
        let second = self.second.as_ref().map(|it| &*it.0);
        for fd in [&self.fd].into_iter().chain(second) {
            let _ = net::shutdown(fd, Shutdown::Both);
        }
    }
}

impl Listener for UnixListener {
    type Silent = Socket;
    /// The hello is still unread, so the lane's descriptor stays readable.
    type Arrival = (Socket, Hello);
    const MAX_SILENT: usize = 64;
    const MIN_TIMEOUT: Duration = Duration::from_millis(100);

    fn second(&mut self) -> Option<&mut Watched<OwnedFd>> {
        self.second.as_mut().map(|(socket, _)| socket)
    }

    fn accept(&self) -> io::Result<Option<Socket>> {
        let fd = match (net::accept_with(self, FLAGS), &self.second) {
            (Err(Errno::AGAIN | Errno::INVAL), Some((second, _))) => {
                net::accept_with(&**second, FLAGS)
            }
            (first, _) => first,
        };
        let mut socket = Socket::new(fd?, &self.events);
        let admitted = check_user(&socket).and_then(|()| socket.watch(Interest::Read, TOKEN));
        let admitted = admitted.map_err(|cause| dismiss(&socket, &cause));
        Ok(admitted.ok().map(|()| socket))
    }

    fn hear(&self, mut socket: Socket, last: bool) -> Hearing<Self> {
        if last {
            // From here on a hello fails, and its sender dials again. One just before is still heard.
            socket.shut(Shutdown::Read);
            socket.hushed = true;
        }
        match socket.peek() {
            Ok(Next::Nothing) => return Hearing::Silent(socket),
            Ok(Next::End) => {}
            Ok(Next::Message(Message::Hello(hello), _)) => match check_hello(&hello, &self.owner) {
                Ok(()) => return Hearing::Arrived((socket, hello)),
                Err(cause) => turn_away(socket, &hello, &cause),
            },
            Ok(_) => dismiss(&socket, &error!(Malformed, "the first message is no hello")),
            Err(cause) => dismiss(&socket, &cause),
        }
        Hearing::Gone
    }
}

fn dismiss(socket: &Socket, cause: &Error) {
    ucs::log!(DEBUG, "shm: turned a connection away: {cause}");
    socket.refuse(cause);
}

/// Whether `owner` admits the hello.
pub fn check_hello(hello: &Hello, owner: &Identity) -> Result<()> {
    match hello.meant_for {
        _ if hello.to != owner.id.0 || hello.from == owner.id.0 => {
            Err(error!(Unreachable, "the address leads to another worker"))
        }
        0 => owner.check(Secret(hello.secret)),
        _ => Ok(()),
    }
}

impl AsFd for UnixListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for UnixListener {
    fn drop(&mut self) {
        // It has that name only if the settings say so.
        let _ = std::fs::remove_file(self.address.path());
    }
}
