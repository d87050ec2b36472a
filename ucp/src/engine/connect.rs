//! Makes pairs and endpoints: chooses the lane, and pairs each endpoint with its other end.
//!
//! This side's nth endpoint to a peer pairs with the peer's nth to this side. One that a frame
//! names before this side has made it is made on arrival, and claimed later.

use super::Engine;
use super::control::Control;
use super::endpoint::{Endpoint, LISTENED, SERVER, opposite};
use super::state::State;
use crate::proto::wire;
use crate::{Address, LanePlan};
use ucs::slab::Handle;
use ucs::{Result, error};
use uct::Features;

/// Channels from here up carry the device atomics of pairs whose own lane has none.
pub(crate) const FIRST_RESERVED_CHANNEL: u32 = u32::MAX - 15;

/// The pair with `address`, on the best lane that `suits` and reaches it.
pub(crate) fn reach(
    engine: &mut Engine,
    address: &Address,
    channel: u32,
    suits: impl Fn(&LanePlan) -> bool,
) -> Result<Handle> {
    engine.check_open()?;
    // The lane would hand out the link of an expelled pair again, only for its burial to end it.
    engine.bury();
    let found = engine.state.pairs.find(address.worker(), channel);
    let id = found.map_or_else(|| link(engine, address, channel, suits), Ok)?;
    if let Some(pair) = engine.state.pairs.slots.get_mut(id) {
        pair.address.get_or_insert_with(|| address.clone());
    }
    Ok(id)
}

fn link(
    engine: &mut Engine,
    address: &Address,
    channel: u32,
    suits: impl Fn(&LanePlan) -> bool,
) -> Result<Handle> {
    let (state, peer) = (&mut engine.state, &address.identity);
    let to_self = peer.id == engine.address.worker();
    let fastest_rdma = state
        .plans
        .iter()
        .filter(|plan| plan.native)
        .map(|plan| plan.caps.latency_ns)
        .min();
    let mut order: Vec<_> = state
        .plans
        .iter()
        .enumerate()
        .filter(|(_, plan)| suits(plan))
        .collect();
    order.retain(|(_, plan)| to_self || !plan.caps.features.contains(Features::OWN_WORKER_ONLY));
    order.sort_by_key(|(_, plan)| match fastest_rdma {
        Some(fastest)
            if (1..=state.pairs.slots.len()).contains(&plan.caps.preferred_from_peers) =>
        {
            fastest.saturating_sub(1)
        }
        _ => plan.caps.latency_ns,
    });
    let mut causes = String::new();
    for (index, plan) in order {
        let Some(lane_address) = address.lane(plan.name) else {
            causes += &format!("; {}: the peer does not have it", plan.name);
            continue;
        };
        match engine.lanes[index].connect(peer, lane_address, channel) {
            Ok(link) => return Ok(state.pairs.link_up(index, link, peer.id, channel)),
            Err(cause)
                if plan.maps_memory() && peer.host.boot == engine.address.identity.host.boot =>
            {
                if cause.kind() == ucs::ErrorKind::Exhausted {
                    return Err(cause);
                }
                static ONCE: std::sync::Once = std::sync::Once::new();
                ONCE.call_once(|| {
                    tracing::warn!(
                        "a peer on this host is not reached through {}: {cause}",
                        plan.name
                    )
                });
                causes += &format!("; {}: {cause}", plan.name);
            }
            Err(cause) => causes += &format!("; {}: {cause}", plan.name),
        }
    }
    if causes.is_empty() {
        causes = format!(" under UCX_TLS={}", state.context.settings().lanes);
    }
    Err(error!(
        Unreachable,
        "no lane reaches worker {}{causes}", peer.id
    ))
}

/// Joins an endpoint to its pair, and lets its queue move.
pub(crate) fn bind(state: &mut State, id: Handle, pair_id: Handle) {
    let (Some(endpoint), Some(pair)) = (
        state.endpoints.slots.get_mut(id),
        state.pairs.slots.get_mut(pair_id),
    ) else {
        return;
    };
    pair.endpoints.insert(endpoint.number, id);
    (endpoint.lane, endpoint.peer, endpoint.channel) =
        (Some(pair.lane), Some(pair.peer), pair.channel as u16);
    endpoint.bind(pair_id, &state.plans[pair.lane]);
    tracing::info!(
        "an endpoint to worker {} uses the lane {}",
        pair.peer,
        state.plans[pair.lane].name
    );
    state.schedule(id);
}

/// The pair's endpoint of this number, if it has one. A frame may outrun a listener's answer.
#[inline]
pub(crate) fn find(state: &mut State, pair: Handle, number: u32) -> Option<Handle> {
    if let Some(&id) = state.pairs.slots.get(pair)?.endpoints.get(&number) {
        return Some(id);
    }
    let id = state.dialling.remove(&number)?;
    bind(state, id, pair);
    Some(id)
}

/// The pair's endpoint of this number, made if need be.
pub(crate) fn find_or_make(state: &mut State, pair: Handle, number: u32) -> Handle {
    find(state, pair, number).unwrap_or_else(|| {
        let mut endpoint = Endpoint::new(number);
        // This side has closed such a one, and the peer answers no goodbye with its own.
        endpoint.retired = number & LISTENED != 0;
        let id = state.endpoints.slots.insert(endpoint);
        bind(state, id, pair);
        id
    })
}

/// Whether this side may yet make the endpoint `number` by address.
pub(crate) fn is_claimable(state: &State, pair: Handle, number: u32) -> bool {
    number & LISTENED == 0
        && state
            .pairs
            .slots
            .get(pair)
            .is_some_and(|pair| number >= pair.next_number)
}

/// The next endpoint to the worker at `address`.
pub(crate) fn connect(engine: &mut Engine, address: &Address, channel: u16) -> Result<Handle> {
    let pair_id = reach(engine, address, channel.into(), |_| true)?;
    let pair = engine
        .state
        .pairs
        .slots
        .get_mut(pair_id)
        .filter(|pair| pair.next_number < LISTENED);
    let pair = pair.ok_or_else(|| {
        error!(
            Exhausted,
            "this worker has made 2^31 endpoints to that peer"
        )
    })?;
    let (number, closed) = (
        pair.next_number,
        pair.closed_early.contains(pair.next_number),
    );
    pair.next_number += 1;
    let id = find_or_make(&mut engine.state, pair_id, number);
    if let Some(endpoint) = engine.state.endpoints.slots.get_mut(id) {
        endpoint.owned = true;
        endpoint.peer_closed |= closed;
    }
    engine.rouse();
    Ok(id)
}

/// Tells the peer that this side waits on an endpoint made by address. That opens the link, so the
/// peer's death shows, and makes the peer say goodbye even if it has never sent anything.
#[cold]
pub(crate) fn greet(engine: &mut Engine, id: Handle) {
    let state = &mut engine.state;
    let found = state.endpoints.slots.get_mut(id);
    if let Some(endpoint) = found.filter(|endpoint| endpoint.number & LISTENED == 0)
        && !std::mem::replace(&mut endpoint.greeted, true)
    {
        let hello = Control::frame(wire::HELLO, [endpoint.opposite()]);
        state.pairs.post(endpoint.pair, hello);
        // A link that the peer has begun is taken before we dial.
        engine.pacer.hurry();
        engine.rouse();
    }
}

/// The other end of the endpoint `number` is there, and must hear when this one is gone.
pub(crate) fn greeted(state: &mut State, pair: Handle, number: u32) {
    if let Some(pair) = state.pairs.slots.get_mut(pair) {
        pair.spoken = true;
    }
    let gone = match find(state, pair, number).and_then(|id| state.endpoints.slots.get(id)) {
        Some(endpoint) => endpoint.failure.is_some() && !endpoint.close_sent,
        None => number & SERVER == 0 && !is_claimable(state, pair, number),
    };
    if gone {
        state
            .pairs
            .post(pair, Control::frame(wire::CLOSE, [opposite(number).into()]));
    }
}
