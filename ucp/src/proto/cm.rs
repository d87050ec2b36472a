//! The connection manager: connecting by socket address. The client and the listener only exchange
//! worker addresses; then both connect as usual, so such endpoints get the best lane too.

use crate::address::Address;
use crate::net::{LISTENED, Net, Notice, SERVER, opposite};
use crate::request::EndpointId;
use crate::wire::{self, Frame};
use foldhash::HashMap;
use std::collections::{BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use ucs::codec::Reader;
use ucs::event::{EventSet, Interest};
use ucs::{Result, error};
use uct::listen::{Acceptor, Answer, Caller, Dialler};

/// The least token of a listener or a dial in the worker's event set.
pub(crate) const FIRST_TOKEN: u64 = 64;

/// The most clients that wait at a listener, each with a descriptor. Further ones are told to dial again.
const MOST_WAITING: usize = 128;

/// Names a listener of one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListenerId(pub(crate) u64);

/// A client that waits at a listener. Any worker may accept it; dropping it rejects it.
#[derive(derive_more::Debug)]
#[debug("ConnectionRequest({})", self.peer_addr())]
pub struct ConnectionRequest {
    caller: Caller,
    number: u32,
    client_id: u64,
    address: Address,
}

impl ConnectionRequest {
    /// Reads a client's greeting: its endpoint's number, its id and its worker's address.
    fn read(caller: Caller) -> Result<Self> {
        let mut from = Reader::new("connection request", caller.greeting());
        Ok(Self {
            number: from.u32()? & !SERVER | LISTENED,
            client_id: from.u64()?,
            address: Address::from_bytes(from.rest())?,
            caller,
        })
    }

    /// Where the client called from.
    pub fn peer_addr(&self) -> SocketAddr {
        self.caller.peer_addr()
    }

    /// The number that the client sent along, or zero.
    pub fn client_id(&self) -> u64 {
        self.client_id
    }

    /// Turns the client down: its endpoint fails with `Rejected`.
    pub fn reject(self) {}

    /// Makes the server's end.
    pub(crate) fn accept(self, net: &mut Net) -> Result<EndpointId> {
        let (caller, endpoint) = (self.caller, self.number);
        let peer = net.reach(&self.address, 0, |_| true)?;
        if net.find(peer, opposite(endpoint)).is_some() {
            return Err(wire::violation(
                "a connection request for an endpoint that exists",
            ));
        }
        let sockets = (caller.local_addr(), caller.peer_addr());
        // Either frame opens the link, so that the client's death shows, and frees the peer.
        if let Err(cause) = caller.accept(net.address().as_bytes()) {
            net.peers.tell(peer, Frame::Close { endpoint });
            return Err(cause);
        }
        net.peers.tell(peer, Frame::Hello { endpoint });
        let id = net.listened(opposite(endpoint), Some(peer));
        set_sockets(net, id, Some(sockets));
        Ok(id)
    }
}

fn set_sockets(net: &mut Net, id: EndpointId, sockets: Option<(SocketAddr, SocketAddr)>) {
    if let Some(endpoint) = net.endpoints.get_mut(id) {
        endpoint.about.sockets = sockets.map(Box::new);
    }
}

enum Socket {
    Listener(Acceptor, VecDeque<ConnectionRequest>),
    Dial(Dialler, EndpointId),
}

impl Socket {
    fn descriptor(&self) -> BorrowedFd<'_> {
        match self {
            Self::Listener(acceptor, _) => acceptor.descriptor(),
            Self::Dial(dialler, _) => dialler.descriptor(),
        }
    }

    /// When it needs service even if nothing arrives.
    fn deadline(&self) -> Option<Instant> {
        let span = match self {
            Self::Listener(acceptor, _) => acceptor.wake_in(),
            Self::Dial(dialler, _) => dialler.wake_in(),
        };
        Instant::now().checked_add(span?)
    }
}

/// The listeners and dials of a worker. Each is served when its token is ready or its deadline has come.
pub(crate) struct ConnectionManager {
    set: Arc<EventSet>,
    sockets: HashMap<u64, (Socket, Option<Instant>)>,
    deadlines: BTreeSet<(Instant, u64)>,
    dials: HashMap<EndpointId, u64>,
    next_token: u64,
    last_number: Option<u32>,
}

impl ConnectionManager {
    pub fn new(set: Arc<EventSet>) -> Self {
        Self {
            set,
            sockets: HashMap::default(),
            deadlines: BTreeSet::new(),
            dials: HashMap::default(),
            next_token: FIRST_TOKEN,
            last_number: None,
        }
    }

    /// A client's number. They count up from a start that other peers cannot guess.
    fn next_number(&mut self) -> Result<u32> {
        let start = || ucs::random::id().map(|start| start as u32);
        let last = self.last_number.map_or_else(start, Ok)?;
        Ok(*self.last_number.insert(last.wrapping_add(1)) & !SERVER | LISTENED)
    }

    fn watch(&mut self, descriptor: BorrowedFd<'_>) -> Result<u64> {
        self.next_token += 1;
        self.set.add(descriptor, Interest::Read, self.next_token)?;
        Ok(self.next_token)
    }

    fn insert(&mut self, token: u64, socket: Socket) {
        let deadline = socket.deadline();
        self.deadlines.extend(deadline.map(|at| (at, token)));
        self.sockets.insert(token, (socket, deadline));
    }

    fn remove(&mut self, token: u64) -> Option<Socket> {
        let (socket, deadline) = self.sockets.remove(&token)?;
        deadline.map(|deadline| self.deadlines.remove(&(deadline, token)));
        Some(socket)
    }

    fn close(&mut self, token: u64) {
        if let Some(socket) = self.remove(token) {
            self.set.remove(socket.descriptor());
        }
    }

    /// Drops every listener and dial.
    pub fn clear(&mut self) {
        *self = Self::new(self.set.clone());
    }

    /// When one needs service even if nothing arrives.
    pub fn wake_in(&self) -> Option<Duration> {
        let (deadline, _) = self.deadlines.first()?;
        Some(deadline.saturating_duration_since(Instant::now()))
    }

    pub fn listen(&mut self, net: &Net, address: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        net.check_open()?;
        let acceptor = Acceptor::bind(address, net.context().settings())?;
        let (token, bound) = (self.watch(acceptor.descriptor())?, acceptor.local_addr());
        self.insert(token, Socket::Listener(acceptor, VecDeque::new()));
        Ok((ListenerId(token), bound))
    }

    pub fn unlisten(&mut self, listener: ListenerId) {
        self.close(listener.0);
    }

    pub fn next_request(&mut self, listener: ListenerId) -> Result<Option<ConnectionRequest>> {
        match self.sockets.get_mut(&listener.0) {
            Some((Socket::Listener(_, waiting), _)) => Ok(waiting.pop_front()),
            _ => Err(error!(Closed, "the listener has been closed")),
        }
    }

    /// An endpoint whose operations wait until the listener has accepted it.
    pub fn dial(
        &mut self,
        net: &mut Net,
        targets: Vec<SocketAddr>,
        source: Option<SocketAddr>,
        client_id: u64,
    ) -> Result<EndpointId> {
        net.check_open()?;
        let number = self.next_number()?;
        let (endpoint, client) = (number.to_le_bytes(), client_id.to_le_bytes());
        let greeting = [&endpoint[..], &client, net.address().as_bytes()].concat();
        let dialler = Dialler::start(targets, source, greeting, net.context().settings())?;
        let token = self.watch(dialler.descriptor())?;
        let id = net.listened(number, None);
        set_sockets(net, id, dialler.addresses());
        self.dials.insert(id, token);
        self.insert(token, Socket::Dial(dialler, id));
        Ok(id)
    }

    /// Stops dialling for an endpoint that has failed or gone.
    pub fn abandon(&mut self, id: EndpointId) {
        if let Some(token) = self.dials.remove(&id) {
            self.close(token);
        }
    }

    /// Two endpoints to this worker that pair with each other, as a client's and a server's do.
    pub fn twins(&mut self, net: &mut Net) -> Result<[EndpointId; 2]> {
        let (address, number) = (net.address().clone(), self.next_number()?);
        let peer = net.reach(&address, 0, |_| true)?;
        Ok([number, opposite(number)].map(|number| net.listened(number, Some(peer))))
    }

    /// Whether it must be serviced even while no socket is ready.
    pub fn has_deadlines(&self) -> bool {
        !self.deadlines.is_empty()
    }

    /// Takes the clients and answers of the tokens that are `ready` or due, and returns how many.
    #[inline(never)]
    pub fn service(&mut self, net: &mut Net, mut ready: Vec<u64>) -> usize {
        let due = self.deadlines.range(..=(Instant::now(), u64::MAX));
        ready.extend(due.map(|(_, token)| token));
        ready.into_iter().filter_map(|it| self.serve(net, it)).sum()
    }

    fn serve(&mut self, net: &mut Net, token: u64) -> Option<usize> {
        let (mut socket, mut count) = (self.remove(token)?, 0);
        match &mut socket {
            Socket::Listener(acceptor, waiting) => {
                // Those that find it only just filled stay where they are, for the next turn.
                let (is_full, room) = (waiting.len() >= MOST_WAITING, MOST_WAITING - waiting.len());
                let callers = std::iter::from_fn(|| acceptor.poll());
                for caller in callers.take(if is_full { MOST_WAITING } else { room }) {
                    if is_full {
                        caller.put_off();
                        continue;
                    }
                    let client = caller.peer_addr();
                    match ConnectionRequest::read(caller) {
                        Ok(request) => {
                            waiting.push_back(request);
                            net.notices.push_back(Notice::Client(token));
                            count += 1;
                        }
                        Err(cause) => ucs::log!(WARN, "rejecting {client}: {cause}"),
                    }
                }
            }
            Socket::Dial(dialler, id) => {
                if let Some(answer) = dialler.poll() {
                    self.set.remove(dialler.descriptor());
                    self.dials.remove(id);
                    answered(net, *id, answer)
                        .unwrap_or_else(|cause| net.fail_endpoint(*id, &cause));
                    return Some(1);
                }
            }
        }
        self.insert(token, socket);
        Some(count)
    }
}

fn answered(net: &mut Net, id: EndpointId, answer: Result<Answer>) -> Result<()> {
    let working = net.endpoints.get_if(id, |e| e.failure().is_none());
    // A frame of the server's may have outrun an answer that then got lost.
    if working.is_some_and(|endpoint| answer.is_ok() || endpoint.about.lane.is_none()) {
        let answer = answer?;
        set_sockets(net, id, Some((answer.local, answer.peer)));
        let peer = net.reach(&Address::from_bytes(&answer.reply)?, 0, |_| true)?;
        net.answered(id, peer);
    }
    Ok(())
}
