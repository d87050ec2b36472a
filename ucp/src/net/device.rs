//! The attempt on a device: a put, a get or an atomic that is one work request, posted in the call
//! that begins it. As in [`send`](super::send), it looks at the endpoint's gate once.

use super::{Endpoint, Net};
use crate::memory::buffer::Buffer;
use crate::plan::{Operation, Protocol};
use crate::request::{EndpointId, Op, Request, RequestId};
use ucs::View;
use uct::{Atomic, Lane, MemoryKey, Sent, Target, Token};

/// The second word of the token of a request that is [`Op::Fetching`].
pub(crate) const WHOLE: u64 = u64::MAX - 3;

/// An address in the peer's process, and the key that opens it to a device.
type Registered<'a> = (u64, &'a MemoryKey);

impl Net {
    /// Has `post` post an access if the endpoint is `open` to it, and books it if that answers `taken`.
    #[inline(always)]
    fn post_whole(
        &mut self,
        (id, (address, key)): (EndpointId, Registered<'_>),
        open: impl FnOnce(&Endpoint) -> bool,
        (operation, protocol, len): (Operation, Protocol, usize),
        (post, taken): (impl FnOnce(&mut dyn Lane, &Target) -> Sent, Sent),
    ) -> Option<()> {
        let endpoint = self.endpoints.get_mut(id).filter(|it| open(it))?;
        let (out, rail, key) = (endpoint.out(), 0, *key);
        let target = Target {
            link: out.link,
            rail,
            address,
            key,
        };
        (post(&mut **self.lanes.get_mut(out.lane)?, &target) == taken).then_some(())?;
        endpoint.order.posted_to_device();
        self.tools.counters.immediate(operation, protocol, len);
        if !endpoint.is_marked_used() {
            self.endpoints.mark_used(id);
        }
        Some(())
    }

    /// Copies `data` for a device, unless that should read it in place and the caller is not `prompt`.
    #[inline(always)]
    pub fn attempt_put(
        &mut self,
        id: EndpointId,
        data: View<'_>,
        to: Registered<'_>,
        prompt: bool,
    ) -> Option<()> {
        if data.len() >= self.endpoints.get(id)?.gate().device.short_put_below {
            return self.attempt_bcopy_put(id, data, to, prompt);
        }
        let post = |lane: &mut dyn Lane, to: &_| lane.put_short(to, data, None);
        let kind = (Operation::Put, Protocol::Short, data.len());
        self.post_whole((id, to), |_| true, kind, (post, Sent::Done))
    }

    #[inline(never)]
    fn attempt_bcopy_put(
        &mut self,
        id: EndpointId,
        data: View<'_>,
        to: Registered<'_>,
        prompt: bool,
    ) -> Option<()> {
        let (plan, len) = (self.plan(id)?, data.len());
        let copies =
            len <= plan.caps.put.bcopy && (len < plan.device.zcopy_from || prompt && plan.cached);
        let post = |lane: &mut dyn Lane, to: &_| lane.put_bcopy(to, data, None);
        let kind = (Operation::Put, Protocol::Bcopy, len);
        self.post_whole(
            (id, to),
            |it| copies && it.gate().direct,
            kind,
            (post, Sent::Done),
        )
    }

    /// Begins a get `into` one range or, given one, an atomic of 8 bytes with that as its reply.
    #[inline(always)]
    pub fn attempt_fetch(
        &mut self,
        (id, at): (EndpointId, Registered<'_>),
        into: Buffer,
        atomic: Option<&Atomic>,
    ) -> Option<RequestId> {
        let request = self.requests.next_spare()?;
        let token = Token(request.token(), WHOLE);
        let kind @ (.., len) = match atomic {
            Some(_) => (Operation::Atomic, Protocol::Device, 8),
            None => (Operation::Get, Protocol::Bcopy, into.len()),
        };
        let open = |it: &Endpoint| match atomic {
            Some(_) => it.gate().device.atomics,
            None => len < it.gate().device.get_below,
        };
        let post = |lane: &mut dyn Lane, at: &_| match atomic {
            Some(atomic) => lane.atomic(at, atomic, token),
            None => lane.get_bcopy(at, len, token),
        };
        self.post_whole((id, at), open, kind, (post, Sent::Later))?;
        let endpoint = self.endpoints.slots.get_mut(id.0)?;
        let word = atomic.is_some();
        self.requests.insert(
            #[inline(always)]
            || Request {
                endpoint: id,
                peer: endpoint.peer(),
                started: true,
                ..Request::new(Op::Fetching { word }, into)
            },
        );
        (self.endpoints.request_links).push(&mut endpoint.requests, request.0);
        Some(request)
    }

    /// A device has fetched all that a request was [`Op::Fetching`].
    #[inline(always)]
    pub fn fetched_whole(&mut self, id: RequestId, bytes: View<'_>) {
        let Some(request) = self.requests.active(id) else {
            return;
        };
        let (&Op::Fetching { word }, Some(into)) = (&request.op, request.buffer.as_flat()) else {
            return;
        };
        let mut value = [0; 8];
        if word && bytes.len() == value.len() {
            ucs::ViewMut::from(&mut value[..]).copy_from(bytes);
        }
        let (length, value) = (bytes.len(), u64::from_ne_bytes(value));
        (request.outcome.length, request.outcome.value) = (length, value);
        into.copy_from(bytes);
        if self
            .attempt_finish(id, (length, value), |_, _| Some(()))
            .is_none()
        {
            self.finish(id);
        }
    }
}
