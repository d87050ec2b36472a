//! The worker: progress, sleeping, and the calls that concern all its endpoints.

use super::{Endpoint, Local, Mode, Pending, Shared, TagInfo};
use crate::raw::{self, Guard, Outcome, Precedence, Started};
use crate::{Address, Context, Counters, Error, LanePlan, Notification, Result, Signaller};
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

/// What a worker shares with its endpoints and requests.
pub(crate) struct Core {
    pub raw: raw::Worker,
    pub owner: Weak<Owner>,
    /// In nanoseconds; `u64::MAX` is none.
    timeout: AtomicU64,
}

impl Core {
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_> {
        self.raw.lock()
    }

    pub fn timeout(&self) -> Option<Duration> {
        let nanos = self.timeout.load(Relaxed);
        (nanos != u64::MAX).then(|| Duration::from_nanos(nanos))
    }

    /// When a blocking call that starts now must end.
    pub fn deadline(&self) -> Option<Instant> {
        self.timeout()
            .and_then(|timeout| Instant::now().checked_add(timeout))
    }

    /// Does an operation on a borrowed buffer, by the worker's time-out at the latest.
    #[inline(always)]
    pub fn run(&self, begin: impl FnOnce(&Guard<'_>) -> Started) -> Result<Outcome> {
        self.raw.run(|| self.deadline(), begin)
    }

    /// [`Core::run`] for a tagged receive. If it is given up, its message is the next again.
    #[inline(always)]
    pub fn receive(&self, begin: impl FnOnce(&Guard<'_>) -> Started) -> Result<TagInfo> {
        let done = (self.raw).run_with(Some(Precedence::FIRST), || self.deadline(), begin)?;
        Ok(TagInfo::of(&done))
    }

    /// Waits until `ready` gives a result, by the worker's time-out at the latest.
    pub fn wait<T>(&self, mut ready: impl FnMut(&Guard<'_>) -> Result<Option<T>>) -> Result<T> {
        self.raw
            .wait(self.deadline(), |guard| ready(guard).transpose())?
    }

    /// The future of such a result.
    pub async fn until<T>(
        &self,
        mut ready: impl FnMut(&Guard<'_>) -> Result<Option<T>>,
    ) -> Result<T> {
        self.raw.until(|guard| ready(guard).transpose()).await
    }
}

/// Only workers hold this, so that a handler which holds an endpoint does not keep the worker open.
pub(crate) struct Owner(Arc<Core>);

impl Drop for Owner {
    fn drop(&mut self) {
        if !self.0.raw.is_inherited() {
            self.0.lock().shut_down();
        }
    }
}

/// Sends, receives and serves its context's regions. Every call that waits makes progress. Between
/// calls a helper thread moves its bytes, but handlers and callbacks run only inside a call.
///
/// Clones name the same worker. Dropping the last one ends its links and fails what is outstanding
/// with `Closed`, so a handler should use [`Message::worker`](super::Message::worker) rather than
/// hold a clone. Sends that have completed still arrive.
#[derive(derive_more::Debug)]
#[debug("Worker({})", self.address().worker())]
pub struct Worker<M: Mode = Local> {
    pub(super) core: Arc<Core>,
    _owner: Arc<Owner>,
    mode: PhantomData<M>,
}

impl<M: Mode> Clone for Worker<M> {
    fn clone(&self) -> Self {
        Self::of(self._owner.clone())
    }
}

impl Context {
    /// A worker for the calling thread. It shares no lock with any other.
    pub fn worker(&self) -> Result<Worker> {
        // SAFETY: everything that can reach the worker carries `Local`, and so stays on this thread.
        Ok(Worker::new(unsafe { raw::Worker::new(self, false) }?))
    }

    /// A worker that threads can share or pass on.
    pub fn shared_worker(&self) -> Result<Worker<Shared>> {
        // SAFETY: it has its lock, and `Fits<Shared>` and the buffer traits ask for `Send`.
        Ok(Worker::new(unsafe { raw::Worker::new(self, true) }?))
    }
}

impl<M: Mode> Worker<M> {
    fn new(raw: raw::Worker) -> Self {
        let worker = Self::of(Arc::new_cyclic(|owner| {
            let (timeout, owner) = (u64::MAX.into(), owner.clone());
            Owner(Arc::new(Core {
                raw,
                owner,
                timeout,
            }))
        }));
        // SAFETY: it lies in an `Arc`, which its owner holds until that has shut it down.
        unsafe { worker.core.raw.accept_help() };
        worker
    }

    pub(super) fn of(owner: Arc<Owner>) -> Self {
        Self {
            core: owner.0.clone(),
            _owner: owner,
            mode: PhantomData,
        }
    }

    /// Its context.
    pub fn context(&self) -> &Context {
        self.core.raw.context()
    }

    /// What peers need to reach it.
    pub fn address(&self) -> &Address {
        self.core.raw.address()
    }

    /// Its open lanes, with their limits and protocol ranges.
    pub fn lanes(&self) -> &[LanePlan] {
        self.core.raw.lanes()
    }

    /// The lanes of its context that it could not open, and why.
    pub fn missing_lanes(&self) -> &[(&'static str, Error)] {
        self.core.raw.missing_lanes()
    }

    /// An endpoint to the worker at `address`, on the best lane that reaches it. It does not wait
    /// for the peer. The nth endpoint to a peer pairs with the peer's nth to this worker.
    pub fn connect(&self, address: &Address) -> Result<Endpoint<M>> {
        self.connect_channel(address, 0)
    }

    /// As [`Worker::connect`], on a channel. Each channel has its own ring, socket or queue pair,
    /// and so its own order. Endpoints pair within their channel.
    pub fn connect_channel(&self, address: &Address, channel: u16) -> Result<Endpoint<M>> {
        Endpoint::owned(&self.core, |guard| guard.connect(address, channel))
    }

    /// Takes what has arrived, sends what waits and runs handlers, without waiting. Returns how
    /// much happened.
    #[inline]
    pub fn progress(&self) -> usize {
        self.core.lock().progress()
    }

    /// Makes progress, and sleeps while there is none, until `done` holds or the deadline passes.
    ///
    /// Only this worker's own events wake it. A peer's put into library memory is none: use a
    /// notification, or spin on [`Worker::progress`].
    pub fn progress_until(
        &self,
        deadline: Option<Instant>,
        mut done: impl FnMut() -> bool,
    ) -> Result<()> {
        self.core.raw.wait(deadline, |_| done().then_some(()))
    }

    /// Runs a future on this thread, making progress and sleeping meanwhile.
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        self.core.raw.block_on(future)
    }

    /// Limits every later blocking call and scope; `None`, the default, lets them wait for ever.
    ///
    /// A call that runs out of time fails with `TimedOut`. A receive loses nothing by that, as if
    /// [given up](super::Request::give_up). If part of any other operation had left by then, its
    /// endpoint fails with it, as if closed by force.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        let nanos = timeout.and_then(|timeout| timeout.as_nanos().try_into().ok());
        self.core.timeout.store(nanos.unwrap_or(u64::MAX), Relaxed);
    }

    /// The limit that [`Worker::set_timeout`] set.
    pub fn timeout(&self) -> Option<Duration> {
        self.core.timeout()
    }

    /// Prepares to sleep on its descriptor ([`AsFd`]), and says whether that is safe: then no wakeup
    /// is lost, whoever makes progress later. If not, make progress and ask again.
    pub fn arm(&self) -> bool {
        self.core.lock().arm()
    }

    /// Sleeps until there may be something to progress, a [`Signaller`] fires or the deadline passes.
    pub fn wait(&self, deadline: Option<Instant>) {
        self.core.raw.sleep(deadline);
    }

    /// A way for any thread to end a [`Worker::wait`].
    pub fn signaller(&self) -> Signaller {
        self.core.raw.signaller().clone()
    }

    /// Waits until the puts, gets and atomics of all its endpoints have taken effect. An endpoint
    /// that has failed makes this fail, once, only if it lost one.
    pub fn flush(&self) -> Result<()> {
        self.core.run(|guard| guard.flush_all()).map(drop)
    }

    /// Begins a [`Worker::flush`].
    pub fn start_flush(&self) -> Pending<(), M> {
        Pending::plain(&self.core, |guard| guard.flush_all())
    }

    /// [`Endpoint::fence`] for every endpoint.
    pub fn fence(&self) -> Result<()> {
        self.core.lock().fence_all()
    }

    /// The oldest notification of a put, if one has come. It makes no progress.
    pub fn try_notification(&self) -> Option<Notification> {
        self.core.lock().notification(None).ok()?
    }

    /// Waits for a notification.
    pub fn notification(&self) -> Result<Notification> {
        self.core.wait(|guard| guard.notification(None))
    }

    /// The future of [`Worker::notification`]. Dropping it loses nothing.
    pub async fn notification_async(&self) -> Result<Notification> {
        self.core.until(|guard| guard.notification(None)).await
    }

    /// What its protocols have sent so far, and what it has [served](Counters::served).
    pub fn counters(&self) -> Counters {
        self.core.lock().counters()
    }

    /// The memory that it holds for messages and stream data that nobody has received.
    pub fn unexpected_bytes(&self) -> usize {
        self.core.lock().unexpected_bytes()
    }

    /// How many peers, endpoints and requests it holds, for rucx's leak tests.
    #[doc(hidden)]
    pub fn census(&self) -> [usize; 3] {
        self.core.lock().census()
    }
}

impl<M: Mode> AsFd for Worker<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.core.raw.descriptor()
    }
}
