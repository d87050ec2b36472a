//! The worker as rucx's own faces use it: raw buffers, ids and cells. The safe API and the C ABI
//! both sit here. It is not part of the stable API.
//!
//! No call notifies a cell or runs a handler except [`Guard::progress`], [`Guard::dispatch`],
//! [`Guard::cancel_now`], [`Guard::shut_down`] and the calls that wait. Those do so only while the
//! core is not borrowed, so what they run may call anything.

mod cells;
mod dispatch;
mod future;
mod help;
mod lock;
mod operations;
mod peers;
mod receives;
mod wait;

pub use crate::memory::atomic::WordAtomic;
pub use crate::memory::buffer::{Buffer, Span};
pub use crate::memory::cache::unmaps::{announce_unmap, promise_unmaps};
pub use crate::memory::key::Key;
pub use crate::net::Attempt;
pub use crate::proto::am::{ActiveMessage, send::AmSend};
pub use crate::proto::cm::ListenerId;
pub use crate::proto::rma::Place;
pub use crate::proto::tag::MessageId;
pub(crate) use crate::request::Precedence;
pub use crate::request::{Completion, EndpointId, Notify, OperationId, Outcome, SendMode, Started};
pub use crate::transfer::rendezvous::Envelope;
pub(crate) use cells::{Book, Tracked};
pub use dispatch::{ConnectionHandler, ErrorHandler, MessageHandler};
pub(crate) use future::is_due_to_yield;
pub use help::{check_helper, check_single_copy};
pub(crate) use operations::MoveBlocks;
pub use operations::{Atomic, Flush, Get, OnDevice, Outgoing, Prompt, Put, StreamSend, TagSend};
pub use peers::EndpointInfo;

use crate::address::Address;
use crate::context::Context;
use crate::counters::Counters;
use crate::memory::region::{Region, RegionOptions};
use crate::plan::LanePlan;
use crate::worker::{Core, Missing};
use dispatch::Handlers;
use help::Help;
use lock::{Held, Lock};
use std::cell::{Cell, UnsafeCell};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use ucs::codec::{self, HEAD_LEN};
use ucs::event::{EventSet, Signal};
use ucs::{Error, Result, error};

/// The length of the worker address that starts with `head`, for callers who were given none.
pub fn address_len(head: &[u8; HEAD_LEN]) -> Result<usize> {
    codec::sealed_len(crate::address::SEAL, head)
}

/// Allocates a region at `address`, in place of what is there. That stays if the call fails.
///
/// # Safety
/// Nothing uses what is there any more.
pub unsafe fn allocate_over(
    context: &Context,
    address: usize,
    len: usize,
    options: RegionOptions,
) -> Result<Region> {
    // SAFETY: the caller gives those pages up.
    unsafe { context.0.registrar.allocate_over(address, len, options) }
}

/// The length of the packed key that starts with `head`.
pub fn key_len(head: &[u8; HEAD_LEN]) -> Result<usize> {
    codec::sealed_len(crate::memory::key::SEAL, head)
}

/// A core, the user's handlers, and the lock that keeps both to one thread at a time. Dropping it
/// shuts it down.
#[repr(C)]
pub struct Worker {
    /// It comes first, so that a fast path needs one register for both.
    core: UnsafeCell<ManuallyDrop<Core>>,
    lock: Lock,
    /// Whether the core is borrowed, which a caller sees only from a pack or unpack callback.
    busy: Cell<bool>,
    handlers: Handlers,
    cells: cells::Spares,
    waiters: wait::Waiters,
    set: Arc<EventSet>,
    signaller: Signaller,
    context: Context,
    address: Address,
    plans: Vec<LanePlan>,
    missing: Missing,
    help: Help,
    pid: u32,
}

// SAFETY: the cells are reached only through a `Guard`, which the lock keeps to one thread at a
// time. The promise made to `Worker::new` covers what handlers and notifications hold; the helper
// touches neither, and of buffers only plain bytes.
unsafe impl Send for Worker {}
// SAFETY: as for `Send`.
unsafe impl Sync for Worker {}

/// Wakes whoever sleeps on a worker's descriptor, from any thread.
#[derive(Clone)]
pub struct Signaller {
    signal: Arc<Signal>,
    /// Whether a signal of the user's is still owed to the user's next arm.
    owed: Arc<AtomicBool>,
}

impl Signaller {
    /// Makes the descriptor readable until the next arm, which then says not to sleep.
    pub fn signal(&self) {
        self.owed.store(true, Relaxed);
        self.signal.raise();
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
    /// Unless it is `shared`, no two threads may ask for a [`Guard`] at the same time. Its handlers,
    /// cells and buffers must suit every thread that holds one, or that drops the worker.
    pub unsafe fn new(context: &Context, shared: bool) -> Result<Self> {
        let (core, missing) = Core::open(context)?;
        let help = Help::new(context, &core);
        Ok(Self {
            lock: Lock::new(shared, help.is_there()),
            help,
            busy: Cell::new(false),
            handlers: Default::default(),
            cells: Default::default(),
            waiters: Default::default(),
            set: core.sleep.set.clone(),
            signaller: Signaller {
                signal: core.sleep.signal.clone(),
                owed: Arc::default(),
            },
            context: context.clone(),
            address: core.net.address().clone(),
            plans: core.net.plans().to_vec(),
            missing,
            pid: std::process::id(),
            core: UnsafeCell::new(ManuallyDrop::new(core)),
        })
    }

    /// The way to every call. It is re-entrant, and nearly free while one thread uses the worker.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_> {
        Guard {
            worker: self,
            _held: self
                .lock
                .lock_biased()
                .unwrap_or_else(|| self.lock_unbiased()),
        }
    }

    /// [`Worker::lock`] if that needs no call, so that its caller need not save registers for one.
    #[inline(always)]
    pub fn lock_biased(&self) -> Option<Guard<'_>> {
        self.lock.lock_biased().map(|_held| Guard {
            worker: self,
            _held,
        })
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
        self.set.as_fd()
    }

    /// A way to wake it.
    pub fn signaller(&self) -> &Signaller {
        &self.signaller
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
            // SAFETY: the core is not used again.
            unsafe { ManuallyDrop::drop(self.core.get_mut()) };
        }
    }
}

/// Holds a worker for the calling thread.
pub struct Guard<'a> {
    worker: &'a Worker,
    _held: Held<'a>,
}

#[cold]
fn busy() -> Error {
    error!(Busy, "a pack or unpack callback cannot call its worker")
}

/// Sets a flag back when a call returns or unwinds.
struct Restore<'a>(&'a Cell<bool>, bool);

impl<'a> Restore<'a> {
    #[inline(always)]
    fn raise(flag: &'a Cell<bool>) -> Self {
        Self(flag, flag.replace(true))
    }
}

impl Drop for Restore<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.set(self.1);
    }
}

/// Ends the core if a panic leaves it: a lane's, or that of a `tracing` subscriber. The call may
/// have made a request whose buffer its caller, who never learnt of it, is about to free.
struct Unwinding<'a>(&'a mut Core);

impl Drop for Unwinding<'_> {
    #[cold]
    #[inline(never)]
    fn drop(&mut self) {
        self.0
            .end(&error!(Closed, "a panic inside the worker has ended it"));
    }
}

impl Guard<'_> {
    /// Runs `call` on the core, unless that is borrowed already.
    #[inline(always)]
    fn enter<T>(&self, call: impl FnOnce(&mut Core) -> T) -> Option<T> {
        if self.worker.busy.get() {
            return None;
        }
        let _busy = Restore::raise(&self.worker.busy);
        // SAFETY: the guard excludes other threads, and `busy` other calls of this one.
        let core = Unwinding(unsafe { &mut *self.worker.core.get() });
        let value = call(core.0);
        std::mem::forget(core);
        Some(value)
    }

    /// [`Guard::enter`] for a call that reaches no lane, callback or allocator, and cannot panic.
    #[inline(always)]
    fn visit<T>(&self, call: impl FnOnce(&mut Core) -> T) -> Option<T> {
        if self.worker.busy.get() {
            return None;
        }
        // SAFETY: as in `enter`. Nothing that `call` does can come back here, so the flag may stay down.
        Some(call(unsafe { &mut *self.worker.core.get() }))
    }

    /// [`Guard::enter`] for a call that may leave work, or frames for a peer.
    #[inline(always)]
    fn change<T>(&self, call: impl FnOnce(&mut Core) -> Result<T>) -> Result<T> {
        let settled = self.enter(|core| {
            let result = call(core);
            core.settle();
            result
        });
        settled.unwrap_or_else(|| Err(busy()))
    }

    /// [`Guard::change`] for a call that cannot fail. In a pack or unpack callback it does nothing.
    fn tell(&self, call: impl FnOnce(&mut Core)) {
        self.enter(|core| {
            call(core);
            core.settle();
        });
    }

    /// [`Guard::enter`] for a call that begins an operation.
    #[inline(always)]
    fn begin(&self, call: impl FnOnce(&mut Core) -> Started) -> Started {
        self.enter(call).unwrap_or_else(|| busy().into())
    }

    /// [`Guard::enter`] for a call that leaves nothing to do.
    fn ask<T>(&self, call: impl FnOnce(&mut Core) -> Result<T>) -> Result<T> {
        self.enter(call).unwrap_or_else(|| Err(busy()))
    }

    /// Fails if the worker is shut down, or if this is a pack or unpack callback.
    pub fn check_usable(&self) -> Result<()> {
        self.ask(|core| core.net.check_open())
    }

    /// One turn of the core, and then what it made due. Returns how much happened.
    #[inline(always)]
    pub fn progress(&self) -> usize {
        let polled = self.enter(
            #[inline(always)]
            |core| (core.poll(), core.is_idle()),
        );
        match polled {
            Some((count, true)) if !self.is_watched() => count,
            Some((count, _)) => self.finish_turn(count),
            None => 0,
        }
    }

    #[inline(never)]
    fn finish_turn(&self, polled: usize) -> usize {
        let finished = self.enter(
            #[inline(always)]
            |core| (polled + core.finish_turn(), core.calls()),
        );
        match finished.unwrap_or_default() {
            (0, 0) => 0,
            (count, 0) => {
                self.wake_watchers();
                count
            }
            (count, _) => count + self.dispatch(),
        }
    }

    /// Whether the caller may sleep on the descriptor. If not, it should make progress and ask again.
    /// From the first success on, the descriptor is readable whenever there is something to progress.
    pub fn arm(&self) -> bool {
        let armed = self.arm_once();
        if armed {
            self.visit(|core| core.sleep.promise());
        }
        armed
    }

    /// [`Guard::arm`] for one sleep, whose end the library sees.
    fn arm_once(&self) -> bool {
        let signalled = self.worker.signaller.owed.swap(false, Relaxed);
        self.arm_for_waiting() && !signalled
    }

    /// Ends every link, fails every operation with `Closed`, notifies their cells and drops the handlers.
    pub fn shut_down(&self) {
        if self.worker.is_inherited() {
            return;
        }
        self.worker.help.dismiss();
        if self.enter(Core::shut_down).is_some() {
            self.worker.handlers.clear();
            self.dispatch();
        }
    }

    /// What its protocols have sent.
    pub fn counters(&self) -> Counters {
        self.enter(|core| core.net.tools.counters.clone())
            .unwrap_or_default()
    }

    /// The bytes that it holds for messages and stream data that nobody has received.
    pub fn unexpected_bytes(&self) -> usize {
        self.enter(|core| core.net.budget.held()).unwrap_or(0)
    }

    /// How many peers, endpoints and operations it holds.
    pub fn census(&self) -> [usize; 3] {
        let count = |Core { net, tags, .. }: &mut Core| {
            [
                net.peers.count(),
                net.endpoints.count(),
                net.requests.count() + tags.posted_count(),
            ]
        };
        self.enter(count).unwrap_or_default()
    }
}
