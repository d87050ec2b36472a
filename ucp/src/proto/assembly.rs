//! Puts together the one message that a peer may have under way in fragments.

use super::{am, credit, rendezvous, tag, wire};
use crate::engine::state::State;
use crate::memory::buffer::append;
use ucs::slab::Handle;
use ucs::{Error, Result};
use uct::{Header, Incoming};

pub(crate) enum Place {
    /// The receive that matched it.
    Receive(Handle),
    /// The matcher's entry, until a receive comes.
    Unexpected(Handle),
    Active {
        label: u64,
        bytes: Vec<u8>,
    },
}

pub(crate) struct Assembly {
    pub place: Place,
    left: usize,
}

fn begin(state: &mut State, pair: Handle, header: &Header) -> Result<Assembly> {
    let [word, total, ..] = header.words;
    let left = total as usize;
    let place = match header.kind {
        wire::AM_FIRST => Place::Active {
            label: word,
            bytes: state.pool.take(left)?,
        },
        wire::TAG_FIRST => {
            let refill = credit::spend(state, pair, left.saturating_add(credit::OVERHEAD))?;
            let place = tag::arrive_first(state, pair, word, left)?;
            if refill {
                credit::grant(state, pair, None);
            }
            place
        }
        _ => return Err(wire::violation("a fragment of no message")),
    };
    Ok(Assembly { place, left })
}

pub(crate) fn arrive(
    state: &mut State,
    pair: Handle,
    header: &Header,
    body: &mut dyn Incoming,
) -> Result<()> {
    let under_way = state
        .pairs
        .slots
        .get_mut(pair)
        .and_then(|pair| pair.assembly.take());
    let mut assembly = under_way.map_or_else(|| begin(state, pair, header), Ok)?;
    let before = body.remaining();
    if before <= assembly.left {
        store(state, &mut assembly.place, body);
        assembly.left -= before - body.remaining();
        match assembly {
            Assembly { left: 1.., .. } => {}
            Assembly {
                place: Place::Receive(id),
                ..
            } => {
                state.release(id);
                return Ok(());
            }
            Assembly {
                place: Place::Unexpected(_),
                ..
            } => return Ok(()),
            Assembly {
                place: Place::Active { label, bytes },
                ..
            } => return am::deliver(state, pair, label, bytes),
        }
    }
    let too_long = body.remaining() > assembly.left;
    if let Some(pair) = state.pairs.slots.get_mut(pair) {
        pair.assembly = Some(assembly);
    }
    if too_long {
        Err(wire::violation("more of a message than it announced"))
    } else {
        Ok(())
    }
}

fn store(state: &mut State, place: &mut Place, body: &mut dyn Incoming) {
    match place {
        Place::Receive(id) => match state.requests.active(*id) {
            Some(request) => {
                rendezvous::absorb(request, body, &mut state.scratch);
                if request.moved == request.until {
                    body.discard();
                }
            }
            None => body.discard(),
        },
        Place::Unexpected(id) => match state.tags.get_mut(*id).and_then(tag::Unexpected::bytes) {
            Some(bytes) => drop(append(bytes, body)),
            None => body.discard(),
        },
        Place::Active { bytes, .. } => drop(append(bytes, body)),
    }
}

/// The message under way will not be finished. A receive that has matched it fails.
pub(crate) fn abort(state: &mut State, pair: Handle, cause: &Error) {
    match state
        .pairs
        .slots
        .get_mut(pair)
        .and_then(|pair| pair.assembly.take())
        .map(|assembly| assembly.place)
    {
        Some(Place::Receive(id)) => state.abort(id, cause.clone()),
        Some(Place::Unexpected(id)) => tag::withdraw(state, id),
        Some(Place::Active { bytes, .. }) => state.pool.give(bytes),
        None => {}
    }
}
