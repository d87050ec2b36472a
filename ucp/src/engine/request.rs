//! Requests: operations that did not finish in the call that began them.
//!
//! A request counts what it still waits for in `holds`, and finishes when the last is released or
//! when it is aborted. Finishing happens once, whichever comes first.

use crate::memory::buffer::Buffer;
use crate::proto::{am::Arrival, atomic::AnyAtomic, flush::Flush, rma::Remote, send::Message};
use crate::{Operation, Protocol};
use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicI8, Ordering};
use std::task::Waker;
use ucs::slab::{Handle, Slab};
use ucs::{Error, Result, error};
use uct::Registration;

/// Names a request until its completion has been taken or handed to its hook.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub(crate) Handle);

/// How an operation ended.
// With the error between them, the two numbers are never copied as one vector. Such a load cannot
// be forwarded from the two stores that made it, and waits for every earlier store.
#[derive(Clone, Debug, Default)]
#[repr(C)]
pub struct Completion {
    /// A message's whole length, even if it was truncated; or the bytes that a stream gave.
    pub length: usize,
    /// Why it failed, if it did.
    pub error: Option<Error>,
    /// A received message's tag, or the first word of an atomic's old value.
    pub value: u64,
}

impl Completion {
    /// Itself, or its error.
    #[inline]
    pub fn into_result(mut self) -> Result<Self> {
        self.error.take().map_or(Ok(self), Err)
    }
}

/// What became of an operation in the call that began it.
#[derive(Debug)]
#[must_use]
pub enum Started {
    /// It has ended, well or not, and its buffer is free.
    Done(Completion),
    /// It goes on. Its completion must be taken, hooked or discarded.
    Pending(RequestId),
}

impl Started {
    #[inline(always)]
    pub(crate) fn done(length: usize, value: u64) -> Self {
        Self::Done(Completion {
            error: None,
            length,
            value,
        })
    }
}

impl From<Error> for Started {
    #[cold]
    fn from(error: Error) -> Self {
        Self::Done(Completion {
            error: Some(error),
            ..Completion::default()
        })
    }
}

impl From<Result<Started>> for Started {
    #[inline(always)]
    fn from(result: Result<Started>) -> Self {
        match result {
            Ok(started) => started,
            Err(error) => error.into(),
        }
    }
}

/// A function that takes a request's completion, once, outside the engine.
#[derive(Clone, Copy, Debug)]
pub struct Hook {
    /// The function.
    pub call: unsafe fn(*mut (), Completion),
    /// Its first argument.
    pub argument: *mut (),
    /// If not null, a success is written there as it happens, and the function is not called.
    pub mailbox: *const Mailbox,
}

/// Where a caller that polls finds a request's success, with no hook to run in between.
#[derive(Debug, Default)]
pub struct Mailbox {
    /// Becomes zero last, with release ordering. After that the mailbox is not touched.
    pub status: AtomicI8,
    /// As in a [`Completion`].
    pub length: Cell<usize>,
    /// As in a [`Completion`].
    pub value: Cell<u64>,
    /// The request, once the operation has one.
    pub id: Cell<Option<RequestId>>,
}

impl Mailbox {
    /// Readies it for a light receive whose request, if it gets one, is polled instead of hooked.
    /// Such a hook has no argument.
    #[inline(always)]
    pub(crate) fn polled(&self) -> Hook {
        self.status.store(1, Ordering::Relaxed);
        self.id.set(None);
        Hook {
            call: |_, _| (),
            argument: std::ptr::null_mut(),
            mailbox: self,
        }
    }

    /// The success or the request of a [polled](Mailbox::polled) receive, once it has either.
    #[inline(always)]
    pub(crate) fn outcome(&self) -> Option<Started> {
        match self.status.load(Ordering::Acquire) {
            0 => Some(Started::done(self.length.get(), self.value.get())),
            _ => self.id.get().map(Started::Pending),
        }
    }

    /// # Safety
    /// The mailbox is valid until its status has been stored.
    #[inline(always)]
    pub(crate) unsafe fn succeed(mailbox: *const Self, length: usize, value: u64) {
        // SAFETY: the caller's promise.
        let status = unsafe {
            (*mailbox).length.set(length);
            (*mailbox).value.set(value);
            &(*mailbox).status
        };
        status.store(0, Ordering::Release);
    }
}

/// Who hears of a request's end.
pub(crate) enum Waiter {
    /// Whoever asks.
    Poll,
    Waker(Waker),
    Hook(Hook),
    /// The handler of this active message, whose data the request fetches.
    Message(Box<Arrival>),
    /// Nobody. The failure of an access is kept for the next flush.
    Nobody,
}

pub(crate) enum Op {
    Put {
        remote: Remote,
        notify: Option<u32>,
    },
    Get {
        remote: Remote,
    },
    Atomic {
        remote: Remote,
        atomic: AnyAtomic,
        fetch: bool,
    },
    Flush(Flush),
    Send(Message),
    /// A send that waits for its receiver to pull it or to acknowledge it.
    Offered {
        stream: bool,
    },
    /// A receive that waits for its message.
    Posted {
        tag: u64,
        mask: u64,
    },
    /// Frames are filling the buffer up to `until`.
    Receiving,
    /// The device is reading a rendezvous, whose sender calls it `token`.
    Reading {
        remote: Remote,
        token: u64,
    },
    /// It ends on a multiple of `unit` bytes.
    StreamReceive {
        unit: usize,
        pulling: bool,
    },
    Close(Handle),
    /// It only waits for its holds.
    Waiting,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Active,
    /// It has failed, but a device still uses its buffer.
    Draining,
    Finished,
}

pub(crate) struct Request {
    pub op: Op,
    pub buffer: Buffer,
    /// How many bytes have been sent or stored, and where that ends for now.
    pub moved: usize,
    pub until: usize,
    pub endpoint: Handle,
    pub pair: Handle,
    pub holds: u32,
    /// The holds under which a device uses the buffer, or that of a rendezvous's sender.
    pub pinned: u32,
    pub stage: Stage,
    /// Its protocol, once chosen.
    pub tally: Option<(Operation, Protocol)>,
    /// Whether any of it has left, after which it cannot be cancelled.
    pub started: bool,
    pub issued: bool,
    pub queued: bool,
    /// Whether it counts in its endpoint's `awaited`.
    pub awaited: bool,
    pub registration: Option<Arc<dyn Registration>>,
    pub outcome: Completion,
    pub waiter: Waiter,
}

impl Request {
    /// A request with one hold, on no endpoint.
    #[inline(always)]
    pub fn new(op: Op, buffer: Buffer) -> Self {
        Self::awaited_by(op, buffer, Waiter::Poll)
    }

    #[inline(always)]
    pub fn awaited_by(op: Op, buffer: Buffer, waiter: Waiter) -> Self {
        Self {
            op,
            buffer,
            moved: 0,
            until: buffer.len(),
            endpoint: Handle::NONE,
            pair: Handle::NONE,
            holds: 1,
            pinned: 0,
            stage: Stage::Active,
            tally: None,
            started: false,
            issued: false,
            queued: false,
            awaited: false,
            registration: None,
            outcome: Completion {
                error: None,
                length: buffer.len(),
                value: 0,
            },
            waiter,
        }
    }

    /// Matches a receive with a message of `total` bytes, and returns how many of them it takes.
    #[inline(always)]
    pub fn expect(&mut self, total: usize) -> usize {
        let room = self.buffer.len();
        if total > room {
            self.outcome.error = Some(truncated(total, room));
        }
        // A receive's operations own nothing, so there is nothing to drop.
        std::mem::forget(std::mem::replace(&mut self.op, Op::Receiving));
        (self.outcome.length, self.until) = (total, total.min(room));
        self.until
    }
}

#[cold]
fn truncated(total: usize, room: usize) -> Error {
    error!(
        Truncated,
        "the message has {total} bytes, but the receive has room for {room}"
    )
}

/// A call to make once the engine is no longer borrowed.
pub(crate) enum Due {
    Hook(Hook, Completion),
    Wake(Waker),
    Fetched(Box<Arrival>, Option<Error>),
}

#[derive(Default)]
pub(crate) struct Requests {
    pub slots: Slab<Request>,
    pub due: VecDeque<Due>,
    /// Whether a mailbox may have been written outside a turn. The next one then counts that, or
    /// a caller who looked at its request just before would sleep on.
    pub unreported: bool,
}

impl Requests {
    /// Fails, rather than aborting the process, when there is no memory for one more.
    #[inline(always)]
    pub fn reserve(&mut self) -> Result<()> {
        if self.slots.try_reserve() {
            Ok(())
        } else {
            Err(out_of_memory())
        }
    }

    #[inline(always)]
    pub fn active(&mut self, id: Handle) -> Option<&mut Request> {
        self.slots
            .get_mut(id)
            .filter(|request| request.stage == Stage::Active)
    }

    /// The active request that the peer of `pair` calls `token`. It may be gone, but is never another's.
    #[inline]
    pub fn named(&mut self, pair: Handle, token: u64) -> Option<(Handle, &mut Request)> {
        let id = Handle::from_bits(token);
        self.active(id)
            .filter(|request| request.pair == pair)
            .map(|request| (id, request))
    }

    /// Finishes an active request that owns nothing and has gone well, if that takes no more than a
    /// few stores. It runs `last` first, and says whether it did.
    #[inline(always)]
    pub fn succeed(
        &mut self,
        id: Handle,
        (length, value): (usize, u64),
        last: impl FnOnce(&Request) -> bool,
    ) -> bool {
        let Some(request) = self.slots.get_mut(id) else {
            return false;
        };
        let mailbox = match &request.waiter {
            Waiter::Hook(hook) if !hook.mailbox.is_null() => hook.mailbox,
            Waiter::Poll => std::ptr::null(),
            _ => return false,
        };
        if !last(request) {
            return false;
        }
        if mailbox.is_null() {
            (request.outcome.length, request.outcome.value) = (length, value);
            request.stage = Stage::Finished;
            return true;
        }
        self.slots.forget(id);
        // SAFETY: whoever set the hook keeps its mailbox until the status has been stored.
        unsafe { Mailbox::succeed(mailbox, length, value) };
        true
    }

    /// Marks a request finished and tells its waiter. By now it owns nothing but its outcome.
    #[inline]
    pub fn deliver(&mut self, id: Handle) {
        let outcome = self.slots.get(id).map(|request| &request.outcome);
        if let Some(&Completion {
            error: None,
            length,
            value,
        }) = outcome
            && self.succeed(id, (length, value), |_| true)
        {
            self.unreported |= self.slots.get(id).is_none();
            return;
        }
        let Some(request) = self.slots.get_mut(id) else {
            return;
        };
        request.stage = Stage::Finished;
        match std::mem::replace(&mut request.waiter, Waiter::Poll) {
            Waiter::Poll => {}
            Waiter::Waker(waker) => self.due.push_back(Due::Wake(waker)),
            Waiter::Hook(hook) => {
                self.due
                    .push_back(Due::Hook(hook, std::mem::take(&mut request.outcome)));
                self.slots.forget(id);
            }
            Waiter::Message(arrival) => {
                self.due
                    .push_back(Due::Fetched(arrival, request.outcome.error.take()));
                self.slots.forget(id);
            }
            Waiter::Nobody => drop(self.slots.remove(id)),
        }
    }

    pub fn has_ended(&self, id: Handle) -> bool {
        let request = self.slots.get(id);
        request.is_none_or(|request| request.stage == Stage::Finished)
    }

    /// The completion, which frees the slot; or `None` while the request goes on.
    #[inline(always)]
    pub fn take(&mut self, id: Handle) -> Option<Completion> {
        let Some(request) = self.slots.get_mut(id) else {
            return Some(Completion {
                error: Some(already_taken()),
                ..Completion::default()
            });
        };
        let outcome =
            (request.stage == Stage::Finished).then(|| std::mem::take(&mut request.outcome))?;
        self.slots.forget(id);
        Some(outcome)
    }

    /// What the call that made the request returns.
    #[inline]
    pub fn started(&mut self, id: Handle) -> Started {
        self.take(id)
            .map_or(Started::Pending(RequestId(id)), Started::Done)
    }

    /// Changes who hears of its end, at once if that has come, and returns who it was.
    #[inline(always)]
    pub fn attach(&mut self, id: Handle, waiter: Waiter) -> Waiter {
        let Some(request) = self.slots.get_mut(id) else {
            return waiter;
        };
        let before = std::mem::replace(&mut request.waiter, waiter);
        if request.stage == Stage::Finished {
            self.deliver(id);
        }
        before
    }

    pub fn take_wakers(&mut self) -> Vec<Waker> {
        let mut wakers = Vec::new();
        for (_, request) in self.slots.iter_mut() {
            match std::mem::replace(&mut request.waiter, Waiter::Poll) {
                Waiter::Waker(waker) => wakers.push(waker),
                other => request.waiter = other,
            }
        }
        wakers
    }

    /// The unfinished requests that `which` picks.
    pub fn select(&self, which: impl Fn(&Request) -> bool) -> Vec<Handle> {
        let unfinished = self
            .slots
            .iter()
            .filter(|(_, request)| request.stage != Stage::Finished);
        unfinished
            .filter(|(_, request)| which(request))
            .map(|(id, _)| id)
            .collect()
    }
}

#[cold]
fn out_of_memory() -> Error {
    error!(
        Exhausted,
        "out of memory for another request; complete some, or check `ulimit -v`"
    )
}

#[cold]
fn already_taken() -> Error {
    error!(
        InvalidInput,
        "the request's completion has already been taken"
    )
}
