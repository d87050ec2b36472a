//! Requests that own their buffers. They are futures too.

use super::worker::Core;
use super::{Local, Mode, OwnedDestination, OwnedSource};
use crate::Result;
use crate::raw::{Buffer, Guard, Outcome, Started, Tracked};
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Instant;

enum State {
    Running(Arc<Core>, Tracked),
    Ended(Outcome),
}

impl State {
    #[inline(always)]
    fn begin(
        core: &Arc<Core>,
        buffer: Buffer,
        begin: impl FnOnce(&Guard<'_>, Buffer) -> Started,
    ) -> Self {
        let guard = core.lock();
        match begin(&guard, buffer) {
            Started::Done(outcome) => Self::Ended(outcome),
            Started::Pending(id) => Self::Running(core.clone(), guard.track(id)),
        }
    }

    #[inline]
    fn has_ended(&self) -> bool {
        !matches!(self, Self::Running(_, tracked) if !tracked.cell().has_ended())
    }

    #[inline(always)]
    fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Ended(Outcome::default()))
    }
}

/// The result of a request that only ends.
pub(super) fn nothing<B>(_: &Outcome, _: &B) {}

/// The result of one that counts bytes.
pub(super) fn length<B>(done: &Outcome, _: &B) -> usize {
    done.length
}

/// An operation under way that owns its buffer `B`, and gives it back with a `T` or an error.
///
/// As a future it needs no particular runtime: it makes progress when polled, unless
/// [`Worker::block_on`](super::Worker::block_on) or the tokio driver does that and lets it sleep.
///
/// Dropping it is safe at any stage. A receive that has not matched is cancelled; anything else
/// runs on, and the worker frees the buffer afterwards. Forgetting it leaks the buffer.
///
/// ```
/// let worker = ucp::Context::new()?.worker()?;
/// let receive = worker.start_recv(7, vec![0; 16]);
/// worker.connect(worker.address())?.send(7, "ping")?;
/// let (info, buffer) = receive.wait();
/// assert_eq!(&buffer[..info?.len], b"ping");
/// # Ok::<(), ucp::Error>(())
/// ```
#[must_use = "its result says whether the operation worked"]
#[derive(derive_more::Debug)]
#[debug("Request({})", if state.has_ended() { "ended" } else { "running" })]
pub struct Request<T, B: 'static, M: Mode = Local> {
    state: State,
    /// Taken by the call that returns the result.
    buffer: Option<B>,
    convert: fn(&Outcome, &B) -> T,
    /// Whether dropping it should cancel it.
    receives: bool,
    mode: PhantomData<M>,
}

impl<B: OwnedSource, M: Mode> Request<(), B, M> {
    #[inline(always)]
    pub(super) fn sending(
        core: &Arc<Core>,
        mut data: B,
        begin: impl FnOnce(&Guard<'_>, Buffer) -> Started,
    ) -> Self {
        let state = State::begin(core, data.source().raw(), begin);
        Self::new(state, data, nothing, false)
    }
}

impl<T, B: OwnedDestination, M: Mode> Request<T, B, M> {
    #[inline(always)]
    pub(super) fn receiving(
        core: &Arc<Core>,
        mut into: B,
        convert: fn(&Outcome, &B) -> T,
        begin: impl FnOnce(&Guard<'_>, Buffer) -> Started,
    ) -> Self {
        let state = State::begin(core, into.destination().raw(), begin);
        Self::new(state, into, convert, true)
    }
}

impl<T, B: 'static, M: Mode> Request<T, B, M> {
    #[inline(always)]
    fn new(state: State, buffer: B, convert: fn(&Outcome, &B) -> T, receives: bool) -> Self {
        Self {
            state,
            buffer: Some(buffer),
            convert,
            receives,
            mode: PhantomData,
        }
    }

    /// Whether it has ended. It makes no progress.
    #[inline]
    pub fn is_done(&mut self) -> bool {
        self.state.has_ended()
    }

    /// It has ended.
    #[inline]
    fn output(&mut self) -> (Result<T>, B) {
        let outcome = match self.state.take() {
            State::Running(core, tracked) => core.lock().redeem(tracked).ok(),
            State::Ended(outcome) => Some(outcome),
        };
        let (Some(outcome), Some(buffer)) = (outcome, self.buffer.take()) else {
            panic!("a request was polled after it had given its result");
        };
        let result = outcome.into_result();
        (result.map(|done| (self.convert)(&done, &buffer)), buffer)
    }

    /// Waits for its end, or gives it up at the worker's time-out as a blocking call would.
    ///
    /// # Panics
    /// Inside a pack or unpack callback of its worker, where it could never end.
    #[inline]
    pub fn wait(mut self) -> (Result<T>, B) {
        if let State::Running(core, tracked) = &self.state
            && let Err(cause) = core.raw.wait(core.deadline(), |_| {
                tracked.cell().has_ended().then_some(())
            })
        {
            assert!(cause.kind() != crate::ErrorKind::Busy, "{cause}");
            core.lock().reclaim(tracked.cell(), &cause, true);
        }
        self.output()
    }

    /// Waits for its end. If the deadline comes first, it comes back unharmed.
    pub fn wait_until(mut self, deadline: Instant) -> Result<(Result<T>, B), Self> {
        let ended = |_: &Guard<'_>| self.state.has_ended().then_some(());
        if let State::Running(core, _) = &self.state
            && core.raw.wait(Some(deadline), ended).is_err()
        {
            return Err(self);
        }
        Ok(self.output())
    }

    /// Ends it with `Canceled` if nothing has moved yet, which holds for a send that awaits its
    /// receive too. Otherwise it waits as [`Request::wait`] does, and gives the true outcome.
    ///
    /// A send that its receiver's RDMA device may be reading waits for that peer's answer.
    pub fn cancel(self) -> (Result<T>, B) {
        if let State::Running(core, tracked) = &self.state {
            let guard = core.lock();
            guard.cancel(tracked.cell());
            guard.withdraw(tracked.cell());
        }
        self.wait()
    }
}

impl<T, B: 'static, M: Mode> Unpin for Request<T, B, M> {}

impl<T, B: 'static, M: Mode> Future for Request<T, B, M> {
    type Output = (Result<T>, B);

    fn poll(mut self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Self::Output> {
        if let State::Running(core, tracked) = &self.state {
            let guard = core.lock();
            if !tracked.cell().has_ended() {
                return guard.not_ready(task.waker(), || guard.wake_at_end(tracked, task.waker()));
            }
        }
        Poll::Ready(self.output())
    }
}

impl<T, B: 'static, M: Mode> Drop for Request<T, B, M> {
    #[inline]
    fn drop(&mut self) {
        if let State::Running(core, tracked) = self.state.take()
            && !core.raw.is_inherited()
        {
            let guard = core.lock();
            if self.receives {
                guard.cancel(tracked.cell());
            }
            // SAFETY: the buffer came from `sending` or `receiving`, and so is `Send`.
            unsafe { guard.abandon(tracked, Box::new(self.buffer.take())) };
        }
    }
}

/// A [`Request`] with no buffer: an atomic, a flush or a close. Dropping it lets it run on.
#[must_use = "its result says whether the operation worked"]
#[derive(derive_more::Debug)]
#[debug("{:?}", self.0)]
pub struct Pending<T, M: Mode = Local>(Request<T, Vec<u8>, M>);

impl<M: Mode> Pending<(), M> {
    #[inline(always)]
    pub(super) fn plain(core: &Arc<Core>, begin: impl FnOnce(&Guard<'_>) -> Started) -> Self {
        Self::fetching(core, 0, nothing, |guard, _| begin(guard))
    }
}

impl<T, M: Mode> Pending<T, M> {
    /// With room for a reply of `len` bytes.
    #[inline(always)]
    pub(super) fn fetching(
        core: &Arc<Core>,
        len: usize,
        convert: fn(&Outcome, &Vec<u8>) -> T,
        begin: impl FnOnce(&Guard<'_>, Buffer) -> Started,
    ) -> Self {
        let mut request = Request::receiving(core, vec![0; len], convert, begin);
        request.receives = false;
        Self(request)
    }

    /// As [`Request::is_done`].
    pub fn is_done(&mut self) -> bool {
        self.0.is_done()
    }

    /// As [`Request::wait`].
    pub fn wait(self) -> Result<T> {
        self.0.wait().0
    }

    /// As [`Request::wait_until`].
    pub fn wait_until(self, deadline: Instant) -> Result<Result<T>, Self> {
        Ok(self.0.wait_until(deadline).map_err(Self)?.0)
    }

    /// As [`Request::cancel`].
    pub fn cancel(self) -> Result<T> {
        self.0.cancel().0
    }
}

impl<T, M: Mode> Future for Pending<T, M> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Result<T>> {
        Pin::new(&mut self.0).poll(task).map(|(result, _)| result)
    }
}
