//! The attempt on a device: a put, a get or an atomic that is one work request, posted in the call
//! that begins it. As in [`send`](super::send), it looks at the endpoint's gate once.

use super::endpoint::Gate;
use super::{Endpoint, Net};
use crate::memory::buffer::Buffer;
use crate::memory::key::Key;
use crate::plan::{Operation, Protocol};
use crate::request::{EndpointId, Op, Request, RequestId};
use ucs::memory::Rights;
use ucs::{View, ViewMut};
use uct::{Atomic, Lane, Sent, Target, Token};

/// The second word of the token of a request that is [`Op::Fetching`].
pub(crate) const WHOLE: u64 = u64::MAX - 3;

/// An endpoint, a key that is not direct, and an address in the peer's process.
type Place<'a> = (EndpointId, &'a Key, u64);

/// The lane and the target of an access to some bytes, if the key has the right to them.
#[inline(always)]
fn aim<'a>(
    (lanes, endpoint): (&'a mut [Box<dyn Lane>], &Endpoint),
    (_, key, address): Place<'_>,
    (len, right): (usize, Rights),
) -> Option<(&'a mut dyn Lane, Target)> {
    let (key, out) = (
        *key.on_device(address, len, right).filter(|_| len > 0)?,
        endpoint.out(),
    );
    let (link, rail) = (out.link, 0);
    let target = Target {
        link,
        rail,
        address,
        key,
    };
    Some((&mut **lanes.get_mut(out.lane)?, target))
}

impl Net {
    /// Has `post` copy `data` for a device, if the gate is `open` to that.
    #[inline(always)]
    fn put_whole(
        &mut self,
        (to, data): (Place<'_>, View<'_>),
        (protocol, open): (Protocol, impl FnOnce(&Gate) -> bool),
    ) -> Option<()> {
        let endpoint = self.endpoints.get_mut(to.0).filter(|it| open(it.gate()))?;
        let (lane, target) = aim((&mut self.lanes, endpoint), to, (data.len(), Rights::WRITE))?;
        let sent = match protocol {
            Protocol::Short => lane.put_short(&target, data, None),
            _ => lane.put_bcopy(&target, data, None),
        };
        (sent == Sent::Done).then_some(())?;
        endpoint.order.posted_to_device();
        (self.tools.counters).immediate(Operation::Put, protocol, data.len());
        if !endpoint.is_marked_used() {
            self.endpoints.mark_used(to.0);
        }
        Some(())
    }

    /// A put that fits inside a device's request.
    #[inline(always)]
    pub fn attempt_short_put(&mut self, to: Place<'_>, data: View<'_>) -> Option<()> {
        let open = |gate: &Gate| data.len() < gate.device.short_put_below;
        self.put_whole((to, data), (Protocol::Short, open))
    }

    /// Any put that is copied for a device: not one that it should read in place, unless the caller is `prompt`.
    #[inline(never)]
    pub fn attempt_put(&mut self, to: Place<'_>, data: View<'_>, prompt: bool) -> Option<()> {
        let (plan, len) = (self.plan(to.0)?, data.len());
        let (protocol, fits) = match plan.device.pick(len) {
            Protocol::Short => (Protocol::Short, true),
            Protocol::Zcopy if !prompt || !plan.cached => return None,
            _ => (Protocol::Bcopy, len <= plan.caps.put.bcopy),
        };
        self.put_whole((to, data), (protocol, |gate: &Gate| fits && gate.direct))
    }

    /// Begins a get `into` one range or, given one, an atomic of 8 bytes with that as its reply.
    #[inline(always)]
    pub fn attempt_fetch(
        &mut self,
        at: Place<'_>,
        into: Buffer,
        atomic: Option<&Atomic>,
    ) -> Option<RequestId> {
        let (id, endpoint) = (
            self.requests.next_spare()?,
            self.endpoints.slots.get_mut(at.0.0)?,
        );
        let (token, whole) = (Token(id.token(), WHOLE), &endpoint.gate().device);
        let (open, len, right, kind) = match atomic {
            Some(_) => (
                whole.atomics,
                8,
                Rights::ATOMIC,
                (Operation::Atomic, Protocol::Device),
            ),
            None => (
                into.len() < whole.get_below,
                into.len(),
                Rights::READ,
                (Operation::Get, Protocol::Bcopy),
            ),
        };
        open.then_some(())?;
        let (lane, target) = aim((&mut self.lanes, endpoint), at, (len, right))?;
        let sent = match atomic {
            Some(atomic) => lane.atomic(&target, atomic, token),
            None => lane.get_bcopy(&target, len, token),
        };
        (sent == Sent::Later).then_some(())?;
        endpoint.order.posted_to_device();
        self.tools.counters.immediate(kind.0, kind.1, len);
        let (word, peer) = (atomic.is_some(), endpoint.peer());
        self.requests.insert(
            #[inline(always)]
            || Request {
                endpoint: at.0,
                peer,
                started: true,
                ..Request::new(Op::Fetching { word }, into)
            },
        );
        (self.endpoints.request_links).push(&mut endpoint.requests, id.0);
        if !endpoint.is_marked_used() {
            self.endpoints.mark_used(at.0);
        }
        Some(id)
    }

    /// A device has fetched all that a request was [`Op::Fetching`].
    #[inline(always)]
    pub fn fetched_whole(&mut self, id: RequestId, bytes: View<'_>) {
        let small = (bytes.len() == 8).then(|| {
            self.attempt_finish(
                id,
                #[inline(always)]
                |request, _| store(request, bytes),
            )
        });
        if small.flatten().is_none() {
            self.fetched_any(id, bytes);
        }
    }

    #[inline(never)]
    fn fetched_any(&mut self, id: RequestId, bytes: View<'_>) {
        if self
            .attempt_finish(id, |request, _| store(request, bytes))
            .is_none()
            && let Some(request) = self.requests.active(id)
        {
            (request.outcome.length, request.outcome.value) =
                store(request, bytes).unwrap_or_default();
            self.finish(id);
        }
    }
}

/// Stores what a request has fetched, and returns the length and the value of its outcome.
#[inline(always)]
fn store(request: &Request, bytes: View<'_>) -> Option<(usize, u64)> {
    let (&Op::Fetching { word }, mut value) = (&request.op, [0; 8]) else {
        return None;
    };
    if let Some(into) = request
        .buffer
        .as_flat()
        .filter(|into| into.len() == bytes.len())
    {
        into.copy_from(bytes);
    }
    if word {
        ViewMut::from(&mut value[..]).copy_from(bytes);
    }
    Some((bytes.len(), u64::from_ne_bytes(value)))
}
