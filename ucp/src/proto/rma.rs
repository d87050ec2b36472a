//! What puts, gets and atomics share: unpacking a key, the way to a region, and notifications.

use super::{flush, wire};
use crate::engine::Engine;
use crate::engine::control::Control;
use crate::engine::state::State;
use crate::memory::buffer::Buffer;
use crate::memory::key::{Description, Key, Mapped};
use crate::select::Way;
use crate::{LanePlan, Operation};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use ucs::memory::{Rights, SharedFile};
use ucs::settings::AtomicMode;
use ucs::slab::Handle;
use ucs::{Result, ViewMut, error};
use uct::{MemoryKey, WorkerId};

/// The place that a request accesses.
pub(crate) struct Remote {
    pub region: u64,
    pub address: u64,
    pub route: Route,
}

pub(crate) enum Route {
    Mapped {
        start: *mut u8,
        _keeps: Option<Mapped>,
    },
    Device(MemoryKey),
    Frames,
}

impl Remote {
    /// The `len` bytes that were checked when the request was made, if they are mapped.
    pub fn mapped(&self, len: usize) -> Option<ViewMut<'_>> {
        match self.route {
            // SAFETY: `locate` checked the range against the mapping, which the route keeps.
            Route::Mapped { start, .. } => Some(unsafe { ViewMut::from_raw(start, len) }),
            _ => None,
        }
    }
}

/// Word that a put has arrived whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notification {
    /// What the initiator sent along.
    pub value: u32,
    /// The initiator.
    pub peer: WorkerId,
    /// The channel of its endpoint.
    pub channel: u16,
}

fn plan_of(state: &State, endpoint: Handle) -> Option<&LanePlan> {
    state.plans.get(state.endpoints.slots.get(endpoint)?.lane?)
}

/// Reads a key, and maps its region if that needs no help from the owner.
pub(crate) fn unpack(state: &State, endpoint: Handle, bytes: &[u8]) -> Result<Key> {
    let key = Key::new(Description::parse(bytes)?);
    let maps = plan_of(state, endpoint).is_some_and(LanePlan::maps_memory);
    if let (true, Some(part), Some(cell)) = (maps, key.description.shared, &key.mapped) {
        match SharedFile::open(part.file).and_then(|file| key.description.map(&file)) {
            Ok(mapping) => drop(cell.set(mapping)),
            Err(cause) => {
                static ONCE: std::sync::Once = std::sync::Once::new();
                ONCE.call_once(|| {
                    tracing::info!(
                        "a region is reached by messages until its owner sends its file: {cause}"
                    )
                });
            }
        }
        key.go_direct();
    }
    Ok(key)
}

/// Asks the owner for a region's file, and switches to the mapping once it has come.
#[cold]
fn map_late(state: &mut State, id: Handle, key: &Key, cell: &Mapped) {
    let Some(endpoint) = state.endpoints.slots.get_mut(id) else {
        return;
    };
    if key.go_direct() {
        // What went in frames must not be overtaken.
        endpoint.fence_open = true;
        endpoint.refresh();
    } else if !key.asked.swap(true, Ordering::Relaxed)
        && let Some(pair) = state.pairs.list(endpoint.pair)
    {
        pair.wanted_files
            .retain(|(_, cell)| cell.strong_count() > 0);
        pair.wanted_files
            .push((key.description, Arc::downgrade(cell)));
        pair.control
            .push_back(Control::frame(wire::WANT_FILE, [key.description.region]));
    }
}

pub(crate) fn file_arrived(state: &mut State, pair: Handle, region: u64, file: &SharedFile) {
    let Some(pair) = state.pairs.slots.get_mut(pair) else {
        return;
    };
    for (description, cell) in pair
        .wanted_files
        .extract_if(.., |(description, _)| description.region == region)
    {
        match (cell.upgrade(), description.map(file)) {
            (Some(cell), Ok(mapping)) => drop(cell.set(mapping)),
            (_, Err(cause)) => tracing::debug!("a region stays reached by messages: {cause}"),
            (None, _) => {}
        }
    }
}

/// Whether puts and gets with this key go in frames, and always will.
#[inline(always)]
pub(crate) fn is_framed(plan: &LanePlan, key: &Key) -> bool {
    let (maps, native) = (
        key.mapped.is_some() && plan.maps_memory(),
        key.description.device.is_some() && plan.native,
    );
    !maps && !native
}

/// How `operation` on `len` bytes reaches the key's region.
#[inline]
pub(crate) fn way(plan: Option<&LanePlan>, key: &Key, operation: Operation, len: usize) -> Way {
    let native = plan.is_some_and(|plan| plan.native) && key.description.device.is_some();
    match operation {
        Operation::Put | Operation::Get if key.is_direct() => Way::Mapped,
        Operation::Put | Operation::Get if native => Way::Device,
        Operation::Put | Operation::Get => Way::Frames,
        _ if key.description.atomics == AtomicMode::Device => Way::Device,
        _ if key.is_direct() && len <= 8 => Way::Mapped,
        _ => Way::Frames,
    }
}

/// Checks an access and finds its route, behind any fence that the route needs.
#[inline]
pub(crate) fn locate(
    engine: &mut Engine,
    id: Handle,
    key: &Key,
    operation: Operation,
    address: u64,
    len: usize,
) -> Result<Remote> {
    let right = match operation {
        Operation::Put => Rights::WRITE,
        Operation::Get => Rights::READ,
        _ => Rights::ATOMIC,
    };
    engine.state.endpoints.usable(id)?;
    key.check(address, len, right)?;
    if let Some(cell) = &key.mapped
        && !key.is_direct()
        && plan_of(&engine.state, id).is_some_and(LanePlan::maps_memory)
    {
        map_late(&mut engine.state, id, key, cell);
    }
    let route = match way(plan_of(&engine.state, id), key, operation, len) {
        Way::Mapped => {
            let bytes = key
                .direct(address, len, right)
                .ok_or_else(|| wire::failure(wire::code(ucs::ErrorKind::StaleKey)))?;
            Route::Mapped {
                start: bytes.as_ptr(),
                _keeps: key.mapped.clone(),
            }
        }
        Way::Device => Route::Device(
            key.description
                .device
                .ok_or_else(|| error!(Malformed, "the key lacks its device's part"))?,
        ),
        Way::Frames => Route::Frames,
    };
    if !matches!(route, Route::Frames) {
        flush::enforce_fence(engine, id);
    }
    Ok(Remote {
        region: key.description.region,
        address,
        route,
    })
}

/// Puts and gets take memory, not callbacks.
#[inline]
pub(crate) fn check_buffer(buffer: &Buffer) -> Result<()> {
    if buffer.has_callbacks() {
        return Err(error!(
            Unsupported,
            "pack and unpack callbacks work for messages, not for puts and gets"
        ));
    }
    Ok(())
}

pub(crate) fn notify(state: &mut State, pair: Handle, value: u32) -> Result<()> {
    let Some(pair) = state.pairs.slots.get(pair) else {
        return Ok(());
    };
    state.budget.check_uncredited(
        state.notifications.len() * size_of::<Notification>(),
        "notifications that nobody takes",
    )?;
    state.notifications.push_back(Notification {
        value,
        peer: pair.peer,
        channel: pair.channel as u16,
    });
    Ok(())
}

/// The oldest notification, of all or from the other side of one endpoint. Once that endpoint has
/// failed and none is left, this is its error.
pub(crate) fn take_notification(
    state: &mut State,
    from: Option<Handle>,
) -> Result<Option<Notification>> {
    let Some(id) = from else {
        return Ok(state.notifications.pop_front());
    };
    let source = state
        .endpoints
        .slots
        .get(id)
        .map(|endpoint| (endpoint.peer, endpoint.channel));
    match state
        .notifications
        .iter()
        .position(|found| Some((Some(found.peer), found.channel)) == source)
    {
        Some(at) => Ok(state.notifications.remove(at)),
        None => state.endpoints.usable(id).map(|_| None),
    }
}
