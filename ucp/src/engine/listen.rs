//! Connecting by socket address. The client and the listener only exchange worker addresses; then
//! both connect as usual, so such endpoints get the best lane too.

use super::control::Control;
use super::endpoint::{Endpoint, LISTENED, SERVER, opposite};
use super::sleep::Source;
use super::state::Event;
use super::{Engine, connect, lifecycle};
use crate::Address;
use crate::proto::wire;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;
use ucs::codec::Reader;
use ucs::slab::{Handle, Slab};
use ucs::{Result, error};
use uct::listen::{Acceptor, Answer, Caller, Dialler};

/// Names a listener of one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListenerId(pub(crate) Handle);

/// A client that waits at a listener. Any worker may accept it; dropping it rejects it.
pub struct ConnectionRequest {
    caller: Caller,
    number: u32,
    client_id: u64,
    address: Address,
}

/// A client's greeting: its endpoint's number, its id and its worker's address.
pub(crate) fn read_greeting(bytes: &[u8]) -> Result<(u32, u64, Address)> {
    let mut from = Reader::new("connection request", bytes);
    Ok((
        from.u32()? & !SERVER | LISTENED,
        from.u64()?,
        Address::from_bytes(from.rest())?,
    ))
}

impl ConnectionRequest {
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
}

impl std::fmt::Debug for ConnectionRequest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ConnectionRequest({})", self.peer_addr())
    }
}

struct Listener {
    acceptor: Acceptor,
    waiting: VecDeque<ConnectionRequest>,
}

#[derive(Default)]
pub(crate) struct Doors {
    listeners: Slab<Listener>,
    /// Each with its endpoint.
    dials: Slab<(Dialler, Handle)>,
    last_number: Option<u32>,
}

impl Doors {
    /// A client's number. They count up from a start that other peers cannot guess.
    fn next_number(&mut self) -> Result<u32> {
        let last = self
            .last_number
            .map_or_else(|| ucs::random::id().map(|start| start as u32), Ok)?;
        Ok(*self.last_number.insert(last.wrapping_add(1)) & !SERVER | LISTENED)
    }

    /// When they need service even if nothing arrives.
    pub fn wake_in(&self) -> Option<Duration> {
        let listeners = self
            .listeners
            .iter()
            .filter_map(|(_, listener)| listener.acceptor.wake_in());
        listeners
            .chain(
                self.dials
                    .iter()
                    .filter_map(|(_, (dialler, _))| dialler.wake_in()),
            )
            .min()
    }

    pub fn next_request(&mut self, listener: Handle) -> Result<Option<ConnectionRequest>> {
        let listener = self
            .listeners
            .get_mut(listener)
            .ok_or_else(|| error!(Closed, "the listener has been closed"))?;
        Ok(listener.waiting.pop_front())
    }
}

pub(crate) fn listen(engine: &mut Engine, address: SocketAddr) -> Result<(Handle, SocketAddr)> {
    engine.check_open()?;
    let acceptor = Acceptor::bind(address, engine.state.context.settings())?;
    engine.sleep.watch(acceptor.descriptor(), Source::Doors)?;
    let bound = acceptor.local_addr();
    Ok((
        engine.doors.listeners.insert(Listener {
            acceptor,
            waiting: VecDeque::new(),
        }),
        bound,
    ))
}

pub(crate) fn unlisten(engine: &mut Engine, id: Handle) {
    if let Some(listener) = engine.doors.listeners.remove(id) {
        engine.sleep.forget(listener.acceptor.descriptor());
    }
}

/// An endpoint whose operations wait until the listener has accepted it.
pub(crate) fn dial(
    engine: &mut Engine,
    targets: Vec<SocketAddr>,
    source: Option<SocketAddr>,
    client_id: u64,
) -> Result<Handle> {
    engine.check_open()?;
    let number = engine.doors.next_number()?;
    let greeting = [
        &number.to_le_bytes()[..],
        &client_id.to_le_bytes(),
        engine.address.as_bytes(),
    ]
    .concat();
    let dialler = Dialler::start(targets, source, greeting, engine.state.context.settings())?;
    engine.sleep.watch(dialler.descriptor(), Source::Doors)?;
    let mut endpoint = Endpoint::new(number);
    (endpoint.owned, endpoint.sockets) = (true, dialler.addresses().map(Box::new));
    let id = engine.state.endpoints.slots.insert(endpoint);
    engine.state.dialling.insert(number, id);
    engine.doors.dials.insert((dialler, id));
    engine.sleep.interrupt();
    Ok(id)
}

/// Two endpoints to this worker that pair with each other, as a client's and a server's do.
pub(crate) fn twins(engine: &mut Engine) -> Result<[Handle; 2]> {
    let (address, number) = (engine.address.clone(), engine.doors.next_number()?);
    let pair = connect::reach(engine, &address, 0, |_| true)?;
    Ok([number, opposite(number)].map(|number| {
        let mut endpoint = Endpoint::new(number);
        endpoint.owned = true;
        let id = engine.state.endpoints.slots.insert(endpoint);
        connect::bind(&mut engine.state, id, pair);
        id
    }))
}

/// Says hello, which opens the link so that either side's death shows.
fn introduce(engine: &mut Engine, endpoint: Handle, pair: Handle, number: u32) {
    connect::bind(&mut engine.state, endpoint, pair);
    engine
        .state
        .pairs
        .post(pair, Control::frame(wire::HELLO, [opposite(number).into()]));
    engine.answer(pair);
}

pub(crate) fn accept(engine: &mut Engine, request: ConnectionRequest) -> Result<Handle> {
    let ConnectionRequest {
        caller,
        number,
        address,
        ..
    } = request;
    let (pair, number) = (
        connect::reach(engine, &address, 0, |_| true)?,
        opposite(number),
    );
    if connect::find(&mut engine.state, pair, number).is_some() {
        return Err(wire::violation(
            "a connection request for an endpoint that exists",
        ));
    }
    let mut endpoint = Endpoint::new(number);
    (endpoint.owned, endpoint.sockets) = (
        true,
        Some(Box::new((caller.local_addr(), caller.peer_addr()))),
    );
    if let Err(cause) = caller.accept(engine.address.as_bytes()) {
        // Only a link that has been used tells of the client's death, which frees the pair.
        let goodbye = Control::frame(wire::CLOSE, [opposite(number).into()]);
        engine.state.pairs.post(pair, goodbye);
        engine.answer(pair);
        return Err(cause);
    }
    let id = engine.state.endpoints.slots.insert(endpoint);
    introduce(engine, id, pair, number);
    Ok(id)
}

fn answered(engine: &mut Engine, id: Handle, answer: Result<Answer>) -> Result<()> {
    let Some(endpoint) = engine
        .state
        .endpoints
        .slots
        .get_mut(id)
        .filter(|endpoint| endpoint.failure.is_none())
    else {
        return Ok(());
    };
    let (number, bound) = (endpoint.number, endpoint.pair != Handle::NONE);
    let answer = match answer {
        Err(_) if bound => return Ok(()),
        answer => answer?,
    };
    endpoint.sockets = Some(Box::new((answer.local, answer.peer)));
    let pair = connect::reach(engine, &Address::from_bytes(&answer.reply)?, 0, |_| true)?;
    if !bound {
        engine.state.dialling.remove(&number);
        introduce(engine, id, pair, number);
    }
    Ok(())
}

/// Takes new clients and answers, and returns how many.
pub(crate) fn service(engine: &mut Engine, readable: bool) -> usize {
    let (
        Engine {
            doors,
            state,
            sleep,
            ..
        },
        mut count,
    ) = (&mut *engine, 0);
    let due = |wake_in: Option<Duration>| readable || wake_in == Some(Duration::ZERO);
    for (id, listener) in doors
        .listeners
        .iter_mut()
        .filter(|(_, listener)| due(listener.acceptor.wake_in()))
    {
        while let Some(caller) = listener.acceptor.poll() {
            match read_greeting(caller.greeting()) {
                Ok((number, client_id, address)) => {
                    listener.waiting.push_back(ConnectionRequest {
                        caller,
                        number,
                        client_id,
                        address,
                    });
                    state.events.push_back(Event::Connection(id));
                    count += 1;
                }
                Err(cause) => tracing::warn!("rejecting {}: {cause}", caller.peer_addr()),
            }
        }
    }
    let mut ended = Vec::new();
    for (id, (dialler, endpoint)) in doors.dials.iter_mut() {
        let abandoned = state
            .endpoints
            .slots
            .get(*endpoint)
            .is_none_or(|endpoint| endpoint.failure.is_some());
        let answer = match abandoned {
            true => Some(Err(super::endpoint::closed())),
            false => due(dialler.wake_in()).then(|| dialler.poll()).flatten(),
        };
        if let Some(answer) = answer {
            sleep.forget(dialler.descriptor());
            ended.push((id, *endpoint, answer));
        }
    }
    count += ended.len();
    for (id, endpoint, answer) in ended {
        engine.doors.dials.remove(id);
        if let Err(cause) = answered(engine, endpoint, answer) {
            lifecycle::fail_endpoint(&mut engine.state, endpoint, &cause);
        }
    }
    count
}
