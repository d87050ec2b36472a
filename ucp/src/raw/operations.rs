//! The operations that leave through an endpoint. Each has two forms: an attempt that does all of it
//! or nothing and is small enough to inline, and a request that joins the endpoint's queue.

use super::{
    AmSend, Attempt, Buffer, Completion, EndpointId, Guard, Key, Notify, OperationId, Outcome,
    Place, SendMode, Started, WordAtomic,
};
use crate::memory::{atomic::AnyAtomic, blocks::Blocks};
use crate::net::Net;
use crate::plan::{Choice, Memory, Operation};
use crate::proto::{rma, stream, tag};
use crate::request::{Listener, RequestId};
use crate::worker::Core;
use std::ptr::NonNull;
use ucs::{Result, error};

/// An operation that [`Guard::start`] takes.
pub trait Outgoing: Sized {
    /// Its endpoint.
    fn endpoint(&self) -> EndpointId;

    /// The part of [`Outgoing::attempt`] that only touches a mapping.
    #[inline(always)]
    fn attempt_mapped(&self, _core: &mut Core) -> Attempt {
        Attempt::Declined
    }

    /// Does all of it, or nothing.
    #[inline(always)]
    fn attempt(&self, core: &mut Core) -> Attempt {
        self.attempt_mapped(core)
    }

    /// [`Outgoing::attempt`] for a [`Prompt`] caller.
    #[inline(always)]
    fn attempt_promptly(&self, core: &mut Core) -> Attempt {
        self.attempt(core)
    }

    /// Fails as [`Outgoing::enqueue`] would, and otherwise only prepares the way.
    fn check(&self, core: &mut Core) -> Result<()> {
        core.net.endpoints.usable(self.endpoint()).map(drop)
    }

    /// Makes its request.
    fn enqueue(self, core: &mut Core) -> Result<RequestId>;
}

/// An operation that may be one request of a device, which [`Guard::attempt_on_device`] takes.
#[expect(private_bounds, reason = "it is sealed")]
pub trait OnDevice: Post {}

impl<T: Post> OnDevice for T {}

trait Post {
    /// Gives all of it to a device at once, or does nothing.
    fn post(&self, net: &mut Net, listen: impl FnOnce(RequestId) -> Listener) -> Option<RequestId>;
}

impl Post for Get<'_> {
    #[inline(always)]
    fn post(&self, net: &mut Net, listen: impl FnOnce(RequestId) -> Listener) -> Option<RequestId> {
        rma::get::attempt_on_device(net, (self.into, self.at), listen)
    }
}

impl Post for Atomic<'_> {
    #[inline(always)]
    fn post(&self, net: &mut Net, listen: impl FnOnce(RequestId) -> Listener) -> Option<RequestId> {
        rma::atomic::attempt(net, (self.word, self.at, self.reply), listen)
    }
}

impl Post for Flush {
    #[inline(always)]
    fn post(&self, net: &mut Net, listen: impl FnOnce(RequestId) -> Listener) -> Option<RequestId> {
        net.attempt_device_flush(self.0, listen)
    }
}

/// An operation whose caller waits for it. What fits one frame is copied even where a device could
/// read it in place, since that would end only after a round trip.
pub struct Prompt<O>(pub O);

impl<O: Outgoing> Outgoing for Prompt<O> {
    fn endpoint(&self) -> EndpointId {
        self.0.endpoint()
    }

    #[inline(always)]
    fn attempt(&self, core: &mut Core) -> Attempt {
        self.0.attempt_promptly(core)
    }

    #[inline(always)]
    fn enqueue(self, core: &mut Core) -> Result<RequestId> {
        self.0.enqueue(core)
    }
}

/// Writes to a peer's region.
#[derive(Clone, Copy)]
pub struct Put<'a> {
    /// Where.
    pub at: Place<'a>,
    /// What.
    pub data: Buffer,
    /// What the target is told once all of it is visible.
    pub notify: Option<u32>,
}

impl Put<'_> {
    #[inline(always)]
    fn put_whole(&self, core: &mut Core, prompt: bool) -> Attempt {
        match (self.data.as_flat(), self.notify) {
            (Some(data), None) => {
                (core.initiator).attempt_put(&mut core.net, data.view(), self.at, prompt)
            }
            _ => Attempt::Declined,
        }
    }
}

impl Outgoing for Put<'_> {
    fn endpoint(&self) -> EndpointId {
        self.at.endpoint
    }

    #[inline(always)]
    fn attempt_mapped(&self, core: &mut Core) -> Attempt {
        match (self.data.as_flat(), self.notify) {
            (Some(data), None) => core
                .initiator
                .put_mapped(&mut core.net, data.view(), self.at)
                .into(),
            _ => Attempt::Declined,
        }
    }

    #[inline(always)]
    fn attempt(&self, core: &mut Core) -> Attempt {
        self.put_whole(core, false)
    }

    #[inline(always)]
    fn attempt_promptly(&self, core: &mut Core) -> Attempt {
        self.put_whole(core, true)
    }

    fn check(&self, core: &mut Core) -> Result<()> {
        core.initiator
            .locate_bytes(&mut core.net, self.at, Operation::Put, &self.data)
            .map(drop)
    }

    fn enqueue(self, core: &mut Core) -> Result<RequestId> {
        core.initiator
            .put(&mut core.net, self.data, self.at, self.notify)
    }
}

/// Reads from a peer's region.
#[derive(Clone, Copy)]
pub struct Get<'a> {
    /// From where.
    pub at: Place<'a>,
    /// Where to.
    pub into: Buffer,
}

impl Outgoing for Get<'_> {
    fn endpoint(&self) -> EndpointId {
        self.at.endpoint
    }

    #[inline(always)]
    fn attempt_mapped(&self, core: &mut Core) -> Attempt {
        match self.into.as_flat() {
            Some(into) => core
                .initiator
                .get_mapped(&mut core.net, into, self.at)
                .into(),
            None => Attempt::Declined,
        }
    }

    fn check(&self, core: &mut Core) -> Result<()> {
        core.initiator
            .locate_bytes(&mut core.net, self.at, Operation::Get, &self.into)
            .map(drop)
    }

    #[inline(always)]
    fn enqueue(self, core: &mut Core) -> Result<RequestId> {
        let asked = rma::get::attempt(&mut core.net, self.into, self.at)
            .or_else(|| self.post(&mut core.net, |_| Listener::Starter));
        asked.map_or_else(|| core.initiator.get(&mut core.net, self.into, self.at), Ok)
    }
}

/// Puts or gets many blocks.
pub(crate) struct MoveBlocks<'a> {
    /// What their remote offsets count from.
    pub at: Place<'a>,
    pub blocks: (Operation, &'a Blocks),
    pub local: Buffer,
}

impl Outgoing for MoveBlocks<'_> {
    fn endpoint(&self) -> EndpointId {
        self.at.endpoint
    }

    fn enqueue(self, core: &mut Core) -> Result<RequestId> {
        (core.initiator).move_blocks(&mut core.net, self.blocks, self.local, self.at)
    }
}

/// An atomic on a word of a peer's region.
#[derive(Clone, Copy)]
pub struct Atomic<'a> {
    /// Where.
    pub at: Place<'a>,
    /// What.
    pub word: WordAtomic,
    /// If there is one, which may be empty, the old value is stored there and is the outcome's.
    pub reply: Option<Buffer>,
}

impl Outgoing for Atomic<'_> {
    fn endpoint(&self) -> EndpointId {
        self.at.endpoint
    }

    #[inline(always)]
    fn attempt_mapped(&self, core: &mut Core) -> Attempt {
        let Some(old) = rma::atomic::mapped(&mut core.net, self.word, self.at) else {
            return Attempt::Declined;
        };
        if let Some(reply) = &self.reply {
            rma::atomic::store(reply, old, self.word.width());
        }
        Attempt::Done(old)
    }

    fn check(&self, core: &mut Core) -> Result<()> {
        core.initiator
            .locate_atomic(&mut core.net, &AnyAtomic::Word(self.word), self.at)
            .map(drop)
    }

    fn enqueue(self, core: &mut Core) -> Result<RequestId> {
        let (net, any) = (&mut core.net, AnyAtomic::Word(self.word));
        let asked = self.post(net, |_| Listener::Starter);
        asked.map_or_else(|| core.initiator.atomic(net, any, self.at, self.reply), Ok)
    }
}

/// Completes when the endpoint's earlier puts, gets and atomics have taken effect, and its earlier
/// messages have left or await their receive. It reports an access that was lost.
#[derive(Clone, Copy)]
pub struct Flush(pub EndpointId);

impl Outgoing for Flush {
    fn endpoint(&self) -> EndpointId {
        self.0
    }

    #[inline(always)]
    fn attempt_mapped(&self, core: &mut Core) -> Attempt {
        core.net.attempt_flush(self.0).then_some(()).into()
    }

    fn enqueue(self, core: &mut Core) -> Result<RequestId> {
        let asked = self.post(&mut core.net, |_| Listener::Starter);
        (asked.map_or_else(|| core.net.flush(self.0), Ok)).inspect(|_| core.write_gathered())
    }
}

/// A tagged message.
#[derive(Clone, Copy)]
pub struct TagSend {
    /// Where it goes.
    pub endpoint: EndpointId,
    /// Its tag.
    pub tag: u64,
    /// Its data.
    pub data: Buffer,
    /// What it waits for.
    pub mode: SendMode,
}

impl TagSend {
    /// The message with these fields.
    #[inline(always)]
    pub fn new(endpoint: EndpointId, tag: u64, data: Buffer, mode: SendMode) -> Self {
        Self {
            endpoint,
            tag,
            data,
            mode,
        }
    }

    #[inline(always)]
    fn send_whole(&self, core: &mut Core, prompt: bool) -> Attempt {
        match self.data.as_flat().filter(|_| self.mode != SendMode::Sync) {
            Some(data) => {
                tag::send::attempt(&mut core.net, self.endpoint, self.tag, data.view(), prompt)
            }
            None => Attempt::Declined,
        }
    }
}

impl Outgoing for TagSend {
    fn endpoint(&self) -> EndpointId {
        self.endpoint
    }

    #[inline(always)]
    fn attempt(&self, core: &mut Core) -> Attempt {
        self.send_whole(core, false)
    }

    #[inline(always)]
    fn attempt_promptly(&self, core: &mut Core) -> Attempt {
        self.send_whole(core, true)
    }

    fn enqueue(self, core: &mut Core) -> Result<RequestId> {
        tag::send::enqueue(&mut core.net, self.endpoint, self.tag, self.data, self.mode)
    }
}

impl Outgoing for AmSend<'_> {
    fn endpoint(&self) -> EndpointId {
        self.endpoint
    }

    #[inline(always)]
    fn attempt(&self, core: &mut Core) -> Attempt {
        self.send_whole(&mut core.net, false)
    }

    #[inline(always)]
    fn attempt_promptly(&self, core: &mut Core) -> Attempt {
        self.send_whole(&mut core.net, true)
    }

    fn check(&self, core: &mut Core) -> Result<()> {
        self.checked(&mut core.net).map(drop)
    }

    fn enqueue(self, core: &mut Core) -> Result<RequestId> {
        self.submit(&mut core.net)
    }
}

/// Writes to an endpoint's stream.
#[derive(Clone, Copy)]
pub struct StreamSend(pub EndpointId, pub Buffer);

impl Outgoing for StreamSend {
    fn endpoint(&self) -> EndpointId {
        self.0
    }

    #[inline(always)]
    fn attempt(&self, core: &mut Core) -> Attempt {
        match self.1.as_flat() {
            Some(data) => stream::send::attempt(&mut core.net, self.0, data.view()),
            None => Attempt::Declined,
        }
    }

    fn check(&self, core: &mut Core) -> Result<()> {
        stream::send::check(&mut core.net, self.0)
    }

    fn enqueue(self, core: &mut Core) -> Result<RequestId> {
        stream::send::enqueue(&mut core.net, self.0, self.1)
    }
}

/// Dropped by a panic, it withdraws the call that the worker's end has left for a cell.
struct Unheard<'a, 'w>(&'a Guard<'w>, NonNull<Completion>);

impl Drop for Unheard<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        (self.0).visit(|core| core.net.notifier.take_since(0, self.1));
    }
}

impl Guard<'_> {
    /// [`Guard::attempt`], if that only touches a mapping. It calls nothing.
    #[inline(always)]
    pub fn attempt_mapped(&self, operation: &impl Outgoing) -> Attempt {
        let attempt = self.visit(
            #[inline(always)]
            |core| operation.attempt_mapped(core),
        );
        attempt.unwrap_or(Attempt::Declined)
    }

    /// Does all of an operation, or nothing. [`Guard::gathered`] must follow [`Attempt::Gathered`].
    #[inline(always)]
    pub fn attempt(&self, operation: &impl Outgoing) -> Attempt {
        let attempt = self.enter(
            #[inline(always)]
            |core| operation.attempt(core),
        );
        attempt.unwrap_or(Attempt::Declined)
    }

    /// Does a put that fits inside a device's request, or nothing. The key is not direct.
    #[inline(always)]
    pub fn attempt_short_put(&self, at: Place<'_>, data: Buffer) -> Option<()> {
        let data = data.as_flat()?.view();
        self.enter(
            #[inline(always)]
            |core| (core.net).attempt_short_put((at.endpoint, at.key, at.address), data),
        )?
    }

    /// Begins an operation that a device can be given at once, and has it write `cell`; or does nothing
    /// but to leave that cell pending. After a panic the cell is the caller's again.
    ///
    /// # Safety
    /// The cell and `notify` are as for [`Guard::attach`].
    #[inline(always)]
    pub unsafe fn attempt_on_device(
        &self,
        operation: impl OnDevice,
        (cell, notify): (NonNull<Completion>, Notify),
    ) -> Option<()> {
        let listen = |id| {
            // SAFETY: the caller's promise.
            unsafe { cell.as_ref() }.expect(OperationId::Request(id), notify);
            Listener::Cell(cell)
        };
        let unheard = Unheard(self, cell);
        let begun = self.attempt_request(
            #[inline(always)]
            |net| operation.post(net, listen),
        );
        std::mem::forget(unheard);
        begun.map(drop)
    }

    /// Begins a get that can be asked for at once in a frame, or does nothing.
    #[inline(always)]
    pub fn attempt_get(&self, Get { at, into }: Get<'_>) -> Option<OperationId> {
        self.attempt_request(
            #[inline(always)]
            |net| rma::get::attempt(net, into, at),
        )
    }

    #[inline(always)]
    fn attempt_request(
        &self,
        begin: impl FnOnce(&mut Net) -> Option<RequestId>,
    ) -> Option<OperationId> {
        let begun = self.enter(
            #[inline(always)]
            |core| {
                let id = begin(&mut core.net)?;
                core.wake_sleeper();
                Some(id)
            },
        );
        begun?.map(OperationId::Request)
    }

    /// The operation of an attempt whose lane has yet to write it. Its buffer is free already.
    #[inline(never)]
    pub fn gathered(&self, endpoint: EndpointId) -> Started {
        self.request(|core| core.net.await_writing(endpoint))
    }

    /// Begins an operation that needs a request.
    #[inline(never)]
    pub(super) fn request(&self, make: impl FnOnce(&mut Core) -> Result<RequestId>) -> Started {
        self.begin(
            #[inline(always)]
            |core| {
                let request = make(core);
                core.started(request)
            },
        )
    }

    /// Begins an operation.
    #[inline(always)]
    pub fn start(&self, operation: impl Outgoing) -> Started {
        match self.attempt(&operation) {
            Attempt::Done(value) => Started::Done(Outcome::success(0, value)),
            Attempt::Gathered => self.gathered(operation.endpoint()),
            Attempt::Declined => self.request(
                #[inline(always)]
                |core| operation.enqueue(core),
            ),
        }
    }

    /// Does an operation if that needs no waiting, and says whether it has.
    pub fn start_now(&self, operation: impl Outgoing) -> Result<bool> {
        self.change(|core| match operation.attempt_promptly(core) {
            Attempt::Declined => operation.check(core).map(|()| false),
            Attempt::Done(_) => Ok(true),
            // What the lane cannot write yet is a copy, and leaves with the next progress.
            Attempt::Gathered => {
                core.write_gathered();
                Ok(true)
            }
        })
    }

    /// One operation that stands for all that `members` begins. That stops at the first error.
    pub fn start_all(&self, members: impl Iterator<Item = Started>) -> Started {
        let group = match self.ask(|core| core.net.group()) {
            Ok(group) => group,
            Err(cause) => return cause.into(),
        };
        for member in members {
            if self.enter(|core| core.net.join(group, member)) != Some(true) {
                break;
            }
        }
        self.request(|core| {
            core.net.release(group);
            Ok(group)
        })
    }

    /// A masked atomic, whose old value is stored in `reply`.
    pub(crate) fn masked_atomic(
        &self,
        at: Place<'_>,
        atomic: uct::Atomic,
        reply: Buffer,
    ) -> Started {
        let atomic = AnyAtomic::Masked(Box::new(atomic));
        self.request(|core| {
            core.initiator
                .atomic(&mut core.net, atomic, at, Some(reply))
        })
    }

    /// Flushes every endpoint.
    pub fn flush_all(&self) -> Started {
        self.request(|core| core.net.flush_all().inspect(|_| core.write_gathered()))
    }

    /// Orders the endpoint's later accesses behind its earlier ones.
    pub fn fence(&self, endpoint: EndpointId) -> Result<()> {
        self.change(|core| core.net.fence(endpoint))
    }

    /// Fences every endpoint.
    pub fn fence_all(&self) -> Result<()> {
        self.change(|core| core.net.fence_all())
    }

    /// Reads a packed key for use on this endpoint. It never waits for the peer.
    pub fn unpack(&self, endpoint: EndpointId, packed: &[u8]) -> Result<Key> {
        self.change(|core| core.initiator.unpack(&mut core.net, endpoint, packed))
    }

    /// The lane and protocol that `operation` on `len` bytes would use. Accesses need their key.
    pub fn choice(
        &self,
        endpoint: EndpointId,
        key: Option<&Key>,
        operation: Operation,
        len: usize,
    ) -> Result<Choice> {
        self.ask(|Core { net, .. }| {
            net.endpoints.usable(endpoint)?;
            let unbound = || {
                error!(
                    Busy,
                    "the endpoint has no lane until its listener has answered"
                )
            };
            let plan = net.plan(endpoint).ok_or_else(unbound)?;
            Ok(match key {
                Some(key) => {
                    plan.choose_by(operation, rma::way(net, endpoint, key, operation, len), len)
                }
                None => plan.choose(operation, Memory::User, len),
            })
        })
    }
}
