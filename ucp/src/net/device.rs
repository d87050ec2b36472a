//! The attempt on a device: a put, a get, an atomic or a flush that is one work request, posted in the call
//! that begins it. As in [`send`](super::send), it looks at the endpoint's gate once.

use super::endpoint::Gate;
use super::{Endpoint, Net};
use crate::memory::buffer::Buffer;
use crate::memory::key::Key;
use crate::plan::{Operation, Protocol};
use crate::request::{EndpointId, Flush, Listener, Op, Request, RequestId, Requests};
use ucs::View;
use ucs::list::Links;
use ucs::memory::Rights;

use uct::{Atomic, Lane, Link, MemoryKey, Sent, Target, Token};

/// The second word of the token of a request that began here.
pub(crate) const WHOLE: u64 = u64::MAX - 3;

/// An endpoint, a key that is not direct, and an address in the peer's process.
type Place<'a> = (EndpointId, &'a Key, u64);

/// The lane, the link and the device's key for an access to some bytes, if the key has the right to them.
#[inline(always)]
fn aim<'a, 'k>(
    (lanes, endpoint): (&'a mut [Box<dyn Lane>], &Endpoint),
    (_, key, address): Place<'k>,
    (len, right): (usize, Rights),
) -> Option<(&'a mut dyn Lane, Link, &'k MemoryKey)> {
    let (key, out) = (key.on_device(address, len, right)?, endpoint.out());
    Some((&mut **lanes.get_mut(out.lane)?, out.link, key))
}

/// Whether `len` is not zero, and at `most` so much.
#[inline(always)]
fn is_within(len: usize, most: usize) -> bool {
    len.wrapping_sub(1) < most
}

/// Makes the next spare request, for an operation that needs no further step.
#[inline(always)]
fn book(
    (requests, links): (&mut Requests, &mut Links),
    (owner, endpoint): (EndpointId, &mut Endpoint),
    listener: Listener,
    make: impl FnOnce() -> Request,
) {
    let peer = endpoint.peer();
    let id = requests.insert(
        #[inline(always)]
        || Request {
            endpoint: owner,
            peer,
            started: true,
            listener,
            ..make()
        },
    );
    links.push(&mut endpoint.requests, id.0);
}

impl Net {
    /// Copies `data` for a device, if the gate is `open` to that and the endpoint is marked as used. It
    /// books the put first, so that nothing has to be kept across the lane's call.
    #[inline(always)]
    fn put_whole(
        &mut self,
        (to, data): (Place<'_>, View<'_>),
        (protocol, open): (Protocol, impl FnOnce(&Gate) -> bool),
    ) -> Option<()> {
        let endpoint = self.endpoints.get_mut(to.0);
        let endpoint = endpoint.filter(|it| open(it.gate()) && it.is_marked_used())?;
        let (lane, link, key) = aim((&mut self.lanes, endpoint), to, (data.len(), Rights::WRITE))?;
        endpoint.order.posted_to_device();
        (self.tools.counters).immediate(Operation::Put, protocol, data.len());
        self.attempted = (to.0, data.len());
        let sent = match protocol {
            Protocol::Short => lane.put_plain(link, to.2, key, data),
            _ => lane.put_bcopy(&Target::first_rail(link, to.2, key), data, None),
        };
        if sent != Sent::Done {
            self.retract((Operation::Put, protocol), RequestId::NONE);
            return None;
        }
        Some(())
    }

    /// A put that fits inside a device's request.
    #[inline(always)]
    pub fn attempt_short_put(&mut self, to: Place<'_>, data: View<'_>) -> Option<()> {
        let open = |gate: &Gate| is_within(data.len(), gate.device.short_put);
        self.put_whole((to, data), (Protocol::Short, open))
    }

    /// Any put that is copied for a device: not one that it should read in place, unless the caller is `prompt`.
    #[inline(never)]
    pub fn attempt_put(&mut self, to: Place<'_>, data: View<'_>, prompt: bool) -> Option<()> {
        let (plan, len) = (self.plan(to.0)?, data.len());
        let (protocol, fits) = match plan.device.pick(len) {
            Protocol::Short => (Protocol::Short, len > 0),
            Protocol::Zcopy if !prompt || !plan.cached => return None,
            _ => (Protocol::Bcopy, is_within(len, plan.caps.put.bcopy)),
        };
        if !self.endpoints.get(to.0)?.is_marked_used() {
            self.endpoints.mark_used(to.0);
        }
        self.put_whole((to, data), (protocol, |gate: &Gate| fits && gate.direct))
    }

    /// Begins a get `into` one range or, given one, an atomic of 8 bytes with that as its reply. It
    /// books the request first, so that little has to be kept across the lane's call.
    #[inline(always)]
    pub fn attempt_fetch(
        &mut self,
        at: Place<'_>,
        (into, atomic): (Buffer, Option<&Atomic>),
        listen: impl FnOnce(RequestId) -> Listener,
    ) -> Option<RequestId> {
        let endpoint = self.endpoints.slots.get_mut(at.0.0)?;
        let (whole, word) = (&endpoint.gate().device, atomic.is_some());
        let (len, right, kind) = match word {
            true if whole.atomics => (8, Rights::ATOMIC, (Operation::Atomic, Protocol::Device)),
            false if is_within(into.len(), whole.get) => {
                (into.len(), Rights::READ, (Operation::Get, Protocol::Bcopy))
            }
            _ => return None,
        };
        let (lane, link, key) = aim((&mut self.lanes, endpoint), at, (len, right))?;
        let (target, id) = (
            Target::first_rail(link, at.2, key),
            self.requests.next_spare()?,
        );
        book(
            (&mut self.requests, &mut self.endpoints.request_links),
            (at.0, endpoint),
            listen(id),
            #[inline(always)]
            || Request::new(Op::Fetching { word }, into),
        );
        endpoint.order.posted_to_device();
        self.tools.counters.immediate(kind.0, kind.1, len);
        self.attempted = (at.0, len);
        if !endpoint.is_marked_used() {
            self.endpoints.mark_used(at.0);
        }
        let sent = match atomic {
            Some(atomic) => lane.atomic(&target, atomic, Token(id.token(), WHOLE)),
            None => lane.get_bcopy(&target, len, Token(id.token(), WHOLE)),
        };
        if sent != Sent::Later {
            self.retract(kind, id);
            return None;
        }
        Some(id)
    }

    /// The lane has not taken what was attempted, with this request if it has one.
    #[cold]
    #[inline(never)]
    fn retract(&mut self, (operation, protocol): (Operation, Protocol), id: RequestId) {
        let (owner, len) = self.attempted;
        if let Some(endpoint) = self.endpoints.slots.get_mut(owner.0) {
            endpoint.order.retract();
            if id != RequestId::NONE {
                (self.endpoints.request_links).unlink(&mut endpoint.requests, id.0);
            }
        }
        self.requests.forget(id);
        self.tools.counters.retract(operation, protocol, len);
    }

    /// Begins a flush that has only the endpoint's device to wait for.
    #[inline(always)]
    pub fn attempt_device_flush(
        &mut self,
        owner: EndpointId,
        listen: impl FnOnce(RequestId) -> Listener,
    ) -> Option<RequestId> {
        let (endpoint, id) = (self.endpoints.get(owner)?, self.requests.next_spare()?);
        let flush = Flush {
            device_posts: endpoint.order.on_device()?,
            ..Flush::default()
        };
        (endpoint.gate().direct && !endpoint.order.has_frames() && self.is_written(endpoint))
            .then_some(())?;
        let (out, token) = (endpoint.out(), Token(id.token(), WHOLE));
        (self.lanes.get_mut(out.lane)?.flush(out.link, token) == Sent::Later).then_some(())?;
        // Work on a device has marked the endpoint as used, at least for the worker's flush.
        book(
            (&mut self.requests, &mut self.endpoints.request_links),
            (owner, self.endpoints.slots.get_mut(owner.0)?),
            listen(id),
            #[inline(always)]
            || Request::new(Op::Flush(flush), Buffer::EMPTY),
        );
        Some(id)
    }

    /// A device has completed a request that began here, with these bytes.
    #[inline(always)]
    pub fn completed_whole(&mut self, id: RequestId, bytes: View<'_>) {
        let small = (bytes.len() == 8).then(|| {
            self.attempt_finish(
                id,
                #[inline(always)]
                |request, _| store(request, bytes),
            )
        });
        if small.flatten().is_none() {
            self.completed_any(id, bytes);
        }
    }

    #[inline(never)]
    fn completed_any(&mut self, id: RequestId, bytes: View<'_>) {
        let last = |request: &Request, endpoint: &mut Endpoint| match request.op {
            Op::Flush(flush) if !endpoint.order.has_fault() => {
                endpoint.order.flushed(flush);
                Some((0, 0))
            }
            _ => store(request, bytes),
        };
        if self.attempt_finish(id, last).is_none()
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
    let Op::Fetching { word } = request.op else {
        return None;
    };
    if let Some(into) = (request.buffer.as_flat()).filter(|into| into.len() == bytes.len()) {
        into.copy_from(bytes);
    }
    // SAFETY: there are so many bytes, and the device has finished with them.
    let old = || unsafe { bytes.as_ptr().cast::<u64>().read_unaligned() };
    Some((
        bytes.len(),
        if word && bytes.len() == 8 { old() } else { 0 },
    ))
}
