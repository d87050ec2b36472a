//! Active messages. Each is copied out of its lane and queued, since handlers run outside the engine.

use super::rendezvous::{self, Envelope};
use super::send::{self, Class, Delivery, Message};
use super::wire;
use crate::Operation;
use crate::engine::request::{Op, Request, Started, Waiter};
use crate::engine::state::{Event, State};
use crate::engine::{Engine, connect, lifecycle};
use crate::memory::buffer::Buffer;
use ucs::slab::Handle;
use ucs::{Error, Result, View, error};

/// The longest header of an active message.
pub const MAX_AM_HEADER: usize = (1 << 14) - 1;

/// A label holds the handler's id (16 bits), the header's length (14), these two flags, and in its
/// upper half the reply endpoint.
const REPLY: u64 = 1 << 30;
pub(crate) const RENDEZVOUS: u64 = 1 << 31;

/// A message that waits for its handler.
pub(crate) struct Arrival {
    pub label: u64,
    pub pair: Handle,
    /// Held for the message until its handler has run.
    pub reply: Handle,
    /// The data or an envelope, then the header.
    pub bytes: Vec<u8>,
}

impl Arrival {
    #[inline]
    pub fn id(&self) -> u16 {
        self.label as u16
    }

    /// Where the header starts.
    #[inline]
    pub fn split(&self) -> usize {
        self.bytes.len().saturating_sub(header_len(self.label))
    }

    #[inline]
    pub fn is_rendezvous(&self) -> bool {
        self.label & RENDEZVOUS != 0
    }

    #[inline]
    pub fn envelope(&self) -> Option<Envelope> {
        self.is_rendezvous()
            .then(|| Envelope::read(self.pair, self.bytes[..self.split()].into()).ok())?
    }
}

#[inline]
fn header_len(label: u64) -> usize {
    (label >> 16) as usize & MAX_AM_HEADER
}

#[inline(never)]
pub(crate) fn begin(
    engine: &mut Engine,
    endpoint: Handle,
    id: u16,
    header: &[u8],
    data: Buffer,
    reply: bool,
    delivery: Delivery,
) -> Result<Started> {
    /// What is worth joining on the stack to take the fast path.
    const JOINED: usize = 256;
    if header.len() > MAX_AM_HEADER {
        return Err(error!(
            InvalidInput,
            "an active message's header has {} bytes; the most is {MAX_AM_HEADER}",
            header.len()
        ));
    }
    let sender = engine.state.endpoints.usable(endpoint)?;
    let word = u64::from(id)
        | (header.len() as u64) << 16
        | if reply {
            REPLY | sender.opposite() << 32
        } else {
            0
        };
    if let Some(flat) = data
        .as_flat()
        .filter(|flat| delivery != Delivery::Rendezvous && flat.len() + header.len() <= JOINED)
    {
        let mut joined = [0; JOINED];
        let joined = &mut joined[..flat.len() + header.len()];
        ucs::ViewMut::from(&mut *joined).copy_from(flat.view());
        joined[flat.len()..].copy_from_slice(header);
        if let Some(sent) = send::immediate(
            engine,
            endpoint,
            Operation::ActiveMessage,
            (wire::AM, word),
            (&*joined).into(),
            0,
        ) {
            return Ok(engine.left_as(sent, endpoint, joined.len()));
        }
    }
    let mut tail = engine.state.pool.take(Envelope::WIRE_LEN + header.len())?;
    tail.extend_from_slice(header);
    send::begin(
        engine,
        endpoint,
        Message {
            class: Class::Active(delivery),
            word,
            tail,
        },
        data,
    )
}

/// A message of a few bytes with no header or flag, which waits for its handler without an allocation.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub(crate) struct Small {
    data: [u8; Self::MOST],
    pair: Handle,
    id: u16,
    len: u8,
}

impl Small {
    const MOST: usize = 32;
    pub const EMPTY: Self = Self {
        data: [0; Self::MOST],
        pair: Handle::NONE,
        id: 0,
        len: 0,
    };

    #[inline(always)]
    pub fn data_mut(&mut self) -> &mut [u8] {
        &mut self.data[..usize::from(self.len).min(Self::MOST)]
    }
}

/// The small messages from `first` on wait, and are older than every event.
#[derive(Default)]
pub(crate) struct Smalls {
    messages: Vec<Small>,
    first: usize,
}

impl Smalls {
    /// With room for the frames of one poll.
    pub fn with_room() -> Self {
        Self {
            messages: Vec::with_capacity(128),
            first: 0,
        }
    }

    /// Zero only if none waits.
    #[inline(always)]
    pub fn end(&self) -> usize {
        self.messages.len()
    }

    /// Moves the oldest into `place`, and returns its id. Passing it by value would copy it in
    /// pieces that the CPU cannot forward to the handler's loads.
    #[inline(always)]
    pub fn pop(&mut self, place: &mut Small) -> Option<u16> {
        let message = self.messages.get(self.first)?;
        (place.data, place.pair) = (message.data, message.pair);
        (place.id, place.len) = (message.id, message.len);
        self.first += 1;
        if self.first == self.messages.len() {
            self.messages.clear();
            self.first = 0;
        }
        Some(place.id)
    }
}

/// The fast path of [`arrive`]. It says whether it applied.
#[inline(always)]
pub(crate) fn arrive_small(state: &mut State, pair: Handle, label: u64, body: View<'_>) -> bool {
    let (smalls, Ok(id)) = (&mut state.smalls.messages, u16::try_from(label)) else {
        return false;
    };
    if body.len() > Small::MOST || smalls.len() == smalls.capacity() || !state.events.is_empty() {
        return false;
    }
    smalls.push(Small {
        data: [0; Small::MOST],
        pair,
        id,
        len: body.len() as u8,
    });
    if let Some(small) = smalls.last_mut() {
        ucs::ViewMut::from(&mut small.data[..]).copy_from(body);
    }
    true
}

/// Makes events of `taken`, which was popped last, and of the small messages that wait.
#[cold]
pub(crate) fn enlarge(state: &mut State, taken: Option<Small>) {
    let Smalls { messages, first } = &mut state.smalls;
    for mut small in messages
        .drain(..)
        .skip(std::mem::take(first))
        .rev()
        .chain(taken)
    {
        let mut bytes = state.pool.take(Small::MOST).unwrap_or_default();
        bytes.extend_from_slice(small.data_mut());
        state.events.push_front(Event::Message(Arrival {
            label: small.id.into(),
            pair: small.pair,
            reply: Handle::NONE,
            bytes,
        }));
    }
}

#[inline(always)]
pub(crate) fn arrive(state: &mut State, pair: Handle, label: u64, body: View<'_>) -> Result<()> {
    let mut bytes = state.pool.take(body.len())?;
    body.append_to(&mut bytes);
    deliver(state, pair, label, bytes)
}

#[inline(always)]
pub(crate) fn deliver(state: &mut State, pair: Handle, label: u64, bytes: Vec<u8>) -> Result<()> {
    let mut arrival = Arrival {
        label,
        pair,
        reply: Handle::NONE,
        bytes,
    };
    if label > u16::MAX.into() {
        examine(state, &mut arrival)?;
    }
    state.events.push_back(Event::Message(arrival));
    Ok(())
}

fn examine(state: &mut State, arrival: &mut Arrival) -> Result<()> {
    let label = arrival.label;
    if header_len(label) > arrival.bytes.len()
        || (label & RENDEZVOUS != 0 && arrival.envelope().is_none())
    {
        return Err(wire::violation("a damaged active message"));
    }
    if let Some(envelope) = arrival.envelope() {
        rendezvous::arrived(state, &envelope);
    }
    if label & REPLY != 0 {
        arrival.reply = connect::find_or_make(state, arrival.pair, (label >> 32) as u32);
        if let Some(endpoint) = state.endpoints.slots.get_mut(arrival.reply) {
            (endpoint.exposed, endpoint.users) = (true, endpoint.users + 1);
        }
    }
    Ok(())
}

/// Fetches the data of a rendezvous into `buffer`.
pub(crate) fn receive(engine: &mut Engine, envelope: &Envelope, buffer: Buffer) -> Result<Started> {
    rendezvous::catch_up(engine, envelope);
    engine.state.requests.reserve()?;
    let id = engine
        .state
        .requests
        .slots
        .insert(Request::new(Op::Receiving, buffer));
    rendezvous::receive(&mut engine.state, id, envelope);
    engine.answer(envelope.pair);
    Ok(engine.state.requests.started(id))
}

/// Fetches the data of a rendezvous for a handler that takes only whole messages.
#[cold]
pub(crate) fn fetch(engine: &mut Engine, mut arrival: Arrival) {
    let Some(envelope) = arrival.envelope() else {
        return;
    };
    let state = &mut engine.state;
    let header = &arrival.bytes[arrival.split()..];
    let mut bytes = match state.pool.take(envelope.len + header.len()) {
        Ok(bytes) => bytes,
        Err(cause) => {
            state.pairs.expel(arrival.pair, cause);
            return retire(state, &mut arrival);
        }
    };
    bytes.resize(envelope.len, 0);
    bytes.extend_from_slice(header);
    state
        .pool
        .give(std::mem::replace(&mut arrival.bytes, bytes));
    arrival.label &= !RENDEZVOUS;
    // SAFETY: the request's waiter owns the bytes until the request has finished.
    let buffer = unsafe { Buffer::flat(arrival.bytes.as_mut_ptr(), envelope.len) };
    let id = state.requests.slots.insert(Request {
        waiter: Waiter::Message(Box::new(arrival)),
        ..Request::new(Op::Receiving, buffer)
    });
    rendezvous::receive(state, id, &envelope);
    engine.answer(envelope.pair);
}

/// Queues a fetched message for its handler. One that its sender gave up was never sent.
#[cold]
pub(crate) fn fetched(state: &mut State, mut arrival: Arrival, error: Option<Error>) {
    match error {
        None => state.events.push_back(Event::Message(arrival)),
        Some(_) => retire(state, &mut arrival),
    }
}

/// Frees what a message holds.
#[inline(always)]
pub(crate) fn retire(state: &mut State, arrival: &mut Arrival) {
    state.pool.give(std::mem::take(&mut arrival.bytes));
    if arrival.reply != Handle::NONE {
        lifecycle::release(state, arrival.reply);
    }
}
