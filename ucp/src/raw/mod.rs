//! The worker as rucx's own faces use it: raw buffers, ids and hooks. The safe API and the C ABI
//! both sit here. It is not part of the stable API.
//!
//! No call runs a hook or a handler except [`Guard::progress`], [`Guard::dispatch`],
//! [`Guard::cancel_now`] and [`Guard::shut_down`], and those only while the engine is not borrowed,
//! so they may call anything.

mod dispatch;
mod operations;
mod peers;

pub use crate::engine::endpoint::EndpointId;
pub use crate::engine::listen::ListenerId;
pub use crate::engine::request::{Completion, Hook, Mailbox, RequestId, Started};
pub use crate::memory::atomic::WordAtomic;
pub use crate::memory::buffer::{Buffer, Span};
pub use crate::memory::key::Key;
pub use crate::proto::rendezvous::Envelope;
pub use crate::proto::tag::MessageId;
pub use dispatch::{ActiveMessage, ConnectionHandler, ErrorHandler, Handler, MessageHandler};
pub use operations::Short;
pub use peers::EndpointInfo;

use crate::engine::request::Waiter;
use crate::engine::sleep::Descriptors;
use crate::engine::state::State;
use crate::engine::{Engine, lifecycle};
use crate::{Address, Context, Counters, LanePlan};
use dispatch::Handlers;
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use std::cell::{Cell, UnsafeCell};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::Waker;
use ucs::codec::{self, HEAD_LEN};
use ucs::slab::Handle;
use ucs::{Error, Result, error};

/// The length of the worker address that starts with `head`, for callers who were given none.
pub fn address_len(head: &[u8; HEAD_LEN]) -> Result<usize> {
    codec::sealed_len(crate::address::SEAL, head)
}

/// The length of the packed key that starts with `head`.
pub fn key_len(head: &[u8; HEAD_LEN]) -> Result<usize> {
    codec::sealed_len(crate::memory::key::SEAL, head)
}

/// An engine, its handlers, and the lock of a shared worker. Dropping it shuts it down.
pub struct Worker {
    lock: Option<ReentrantMutex<()>>,
    /// Whether the engine is borrowed, which a caller sees only from a pack or unpack callback.
    busy: Cell<bool>,
    engine: UnsafeCell<ManuallyDrop<Engine>>,
    handlers: Handlers,
    descriptors: Arc<Descriptors>,
    context: Context,
    address: Address,
    plans: Vec<LanePlan>,
    missing: Vec<(&'static str, Error)>,
    pid: u32,
}

// SAFETY: the cells are reached only through a `Guard`, which the lock or the promise made to
// `Worker::new` keeps to one thread at a time. That promise covers what handlers and hooks hold.
unsafe impl Send for Worker {}
// SAFETY: as for `Send`.
unsafe impl Sync for Worker {}

/// Wakes whoever sleeps on a worker's descriptor, from any thread.
#[derive(Clone)]
pub struct Signaller(Arc<Descriptors>);

impl Signaller {
    /// Makes the descriptor readable until the next arm, which then says not to sleep.
    pub fn signal(&self) {
        self.0.signal.raise();
    }
}

impl std::fmt::Debug for Signaller {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Signaller")
    }
}

impl Worker {
    /// Opens the context's lanes.
    ///
    /// # Safety
    /// Unless it is `shared`, only one thread at a time may hold a [`Guard`]. Its handlers, hooks
    /// and buffers must suit every thread that holds one, or that drops the worker.
    pub unsafe fn new(context: &Context, shared: bool) -> Result<Self> {
        let engine = Engine::new(context)?;
        Ok(Self {
            lock: shared.then(ReentrantMutex::default),
            busy: Cell::new(false),
            handlers: Handlers::default(),
            descriptors: engine.sleep.descriptors.clone(),
            context: context.clone(),
            address: engine.address.clone(),
            plans: engine.state.plans.clone(),
            missing: engine.missing.clone(),
            pid: std::process::id(),
            engine: UnsafeCell::new(ManuallyDrop::new(engine)),
        })
    }

    /// The way to every call. It is re-entrant, and free unless the worker is shared.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_> {
        Guard {
            worker: self,
            _lock: self.lock.as_ref().map(|lock| lock.lock()),
        }
    }

    /// [`Worker::lock`] if that takes no lock, so that a fast path needs no code for one.
    #[inline(always)]
    pub fn unshared(&self) -> Option<Guard<'_>> {
        self.lock.is_none().then_some(Guard {
            worker: self,
            _lock: None,
        })
    }

    /// Whether this thread holds the lock, if there is one.
    #[inline]
    pub(crate) fn is_held(&self) -> Option<bool> {
        self.lock
            .as_ref()
            .map(|lock| lock.is_owned_by_current_thread())
    }

    /// Its context.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Its address.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Its open lanes.
    pub fn lanes(&self) -> &[LanePlan] {
        &self.plans
    }

    /// The lanes of its context that it could not open, and why.
    pub fn missing_lanes(&self) -> &[(&'static str, Error)] {
        &self.missing
    }

    /// Readable, after a successful [`Guard::arm`], once there is something to progress.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptors.set.as_fd()
    }

    /// A way to wake it.
    pub fn signaller(&self) -> Signaller {
        Signaller(self.descriptors.clone())
    }

    /// Whether this process is a forked child of the one that made it, and must leave it alone.
    pub fn is_inherited(&self) -> bool {
        self.pid != std::process::id()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // Ending a forked child's copy would end the parent's sockets and queues.
        if !self.is_inherited() {
            self.lock().shut_down();
            // SAFETY: the engine is not used again.
            unsafe { ManuallyDrop::drop(self.engine.get_mut()) };
        }
    }
}

/// Holds a worker for the calling thread.
pub struct Guard<'a> {
    worker: &'a Worker,
    _lock: Option<ReentrantMutexGuard<'a, ()>>,
}

#[cold]
fn busy() -> Error {
    error!(Busy, "a pack or unpack callback cannot call its worker")
}

/// Sets a cell back when a call returns or unwinds.
struct Restore<'a, T: Copy>(&'a Cell<T>, T);

impl<T: Copy> Drop for Restore<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.set(self.1);
    }
}

/// Ends the engine if a panic leaves it: a lane's, or that of a `tracing` subscriber. The call may
/// have made a request whose buffer its caller, who never learnt of it, is about to free.
struct Unwinding<'a>(&'a mut Engine);

impl Drop for Unwinding<'_> {
    #[cold]
    fn drop(&mut self) {
        self.0
            .end(error!(Closed, "a panic inside the worker has ended it"));
    }
}

impl Guard<'_> {
    /// Runs `call` on the engine, unless that is borrowed already.
    #[inline(always)]
    fn enter<T>(&self, call: impl FnOnce(&mut Engine) -> T) -> Option<T> {
        if self.worker.busy.get() {
            return None;
        }
        self.worker.busy.set(true);
        let _restore = Restore(&self.worker.busy, false);
        // SAFETY: the guard excludes other threads, and `busy` other calls of this one.
        let engine = Unwinding(unsafe { &mut *self.worker.engine.get() });
        let value = call(engine.0);
        std::mem::forget(engine);
        Some(value)
    }

    /// [`Guard::enter`] for a call that reaches no lane, callback or allocator, and cannot panic.
    #[inline(always)]
    fn visit<T>(&self, call: impl FnOnce(&mut Engine) -> T) -> Option<T> {
        // SAFETY: as in `enter`. Nothing that `call` does can come back here, so the flag may stay down.
        (!self.worker.busy.get()).then(
            #[inline(always)]
            || call(unsafe { &mut *self.worker.engine.get() }),
        )
    }

    #[inline(always)]
    fn try_enter<T>(&self, call: impl FnOnce(&mut Engine) -> Result<T>) -> Result<T> {
        match self.enter(call) {
            Some(result) => result,
            None => Err(busy()),
        }
    }

    /// Fails if the worker is shut down, or if this is a pack or unpack callback.
    pub fn check_usable(&self) -> Result<()> {
        self.try_enter(|engine| engine.check_open())
    }

    /// One turn of the engine, and then what it made due. Returns how much happened.
    #[inline(always)]
    pub fn progress(&self) -> usize {
        let turn = self.enter(
            #[inline(always)]
            |engine| {
                (
                    engine.progress(),
                    engine.has_other_calls(),
                    engine.state.smalls.end() > 0,
                )
            },
        );
        match turn {
            Some((count, true, _)) => count + self.dispatch(),
            Some((count, _, true)) => count + self.dispatch_smalls(),
            None | Some((0, ..)) => 0,
            Some((count, ..)) => {
                self.wake_watchers();
                count
            }
        }
    }

    /// One turn of the engine that runs none of the user's code but pack and unpack callbacks.
    pub fn progress_quietly(&self) -> usize {
        self.enter(Engine::progress).unwrap_or(0)
    }

    /// Whether the caller may sleep on the descriptor. If not, it should make progress and ask again.
    pub fn arm(&self) -> bool {
        let armed = self.enter(|engine| engine.arm(self.worker.handlers.in_handler.get()));
        if armed == Some(false) {
            // Arming, or the call that interrupted a sleeper, may have done what watchers wait for.
            self.wake_watchers();
        }
        armed == Some(true)
    }

    /// While this is set, any other caller's use of an armed worker wakes the sleeper.
    pub(crate) fn guard_sleep(&self, guarded: bool) {
        self.enter(|engine| {
            engine.sleep.guarded = guarded;
            engine.sleep.armed &= guarded;
        });
    }

    /// Ends every link, fails every request with `Closed`, runs their hooks and drops the handlers.
    pub fn shut_down(&self) {
        if !self.worker.is_inherited() && self.enter(Engine::shut_down).is_some() {
            self.worker.handlers.clear();
            self.dispatch();
        }
    }

    /// What its protocols have sent.
    pub fn counters(&self) -> Counters {
        self.enter(|engine| engine.state.counters.clone())
            .unwrap_or_default()
    }

    /// The bytes that it holds for messages and stream data that nobody has received.
    pub fn unexpected_bytes(&self) -> usize {
        self.enter(|engine| engine.state.budget.held).unwrap_or(0)
    }

    /// How many peers, endpoints and requests it holds.
    pub fn census(&self) -> [usize; 3] {
        let count = |engine: &mut Engine| {
            [
                engine.state.pairs.slots.len(),
                engine.state.endpoints.slots.len(),
                engine.state.requests.slots.len(),
            ]
        };
        self.enter(count).unwrap_or_default()
    }

    /// The request's completion if it has ended, after which the id names nothing.
    #[inline(always)]
    pub fn take(&self, id: RequestId) -> Option<Completion> {
        self.enter(
            #[inline(always)]
            |engine| engine.state.requests.take(id.0),
        )?
    }

    /// Whether [`Guard::take`] would give a completion.
    pub fn has_ended(&self, id: RequestId) -> bool {
        self.enter(|engine| engine.state.requests.has_ended(id.0))
            .unwrap_or(false)
    }

    /// Whether the id still names a request.
    pub fn holds(&self, id: RequestId) -> bool {
        self.enter(|engine| engine.state.requests.slots.get(id.0).is_some())
            .unwrap_or(true)
    }

    /// Returns whether it could: not from a pack or unpack callback.
    #[inline(always)]
    fn attach(&self, id: RequestId, waiter: Waiter) -> bool {
        // The old waiter may be a waker, and is dropped outside the engine.
        self.enter(
            #[inline(always)]
            |engine| engine.state.requests.attach(id.0, waiter),
        )
        .is_some()
    }

    /// Hands the completion to `hook` in a later dispatch, and says whether it will.
    ///
    /// # Safety
    /// `hook.call` must be safe to call once with `hook.argument`, as late as the worker's drop.
    #[inline(always)]
    pub unsafe fn on_completion(&self, id: RequestId, hook: Hook) -> bool {
        self.attach(id, Waiter::Hook(hook))
    }

    /// Wakes `waker` when the request has ended.
    pub fn wake_on_completion(&self, id: RequestId, waker: &Waker) {
        self.attach(id, Waiter::Waker(waker.clone()));
    }

    /// Lets the request run on with nobody to hear of its end. A failed access shows in the next flush.
    pub fn discard(&self, id: RequestId) {
        self.attach(id, Waiter::Nobody);
    }

    /// Ends with `Canceled` a request of which nothing has left or arrived. Any other goes on, but
    /// a stream receive that has some bytes completes with them.
    pub fn cancel(&self, id: RequestId) {
        self.enter(|engine| {
            lifecycle::cancel(&mut engine.state, id.0);
            engine.rouse();
        });
    }

    /// Cancels a send that waits for its receive, unless the receiver has begun to take it. If
    /// a device serves its data, it ends only when the receiver has answered.
    pub fn withdraw(&self, id: RequestId) {
        self.end_and_tell(id, |state| lifecycle::withdraw(state, id.0));
    }

    /// Fails a request without the peer's help, as soon as no device uses its buffer. If part of it
    /// has left, its endpoint fails too: always with `strict`, and otherwise for a stream.
    pub fn give_up(&self, id: RequestId, cause: Error, strict: bool) {
        self.end_and_tell(id, |state| lifecycle::give_up(state, id.0, cause, strict));
    }

    /// The peer is told before the caller has the buffer back.
    fn end_and_tell(&self, id: RequestId, end: impl FnOnce(&mut State)) {
        self.enter(|engine| {
            let pair = engine
                .state
                .requests
                .active(id.0)
                .map(|request| request.pair);
            end(&mut engine.state);
            engine.answer(pair.unwrap_or(Handle::NONE));
        });
    }
}
