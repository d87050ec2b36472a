//! Requests that own their buffers. They are futures too.

use super::worker::Core;
use super::{Local, Mode, OwnedDestination, OwnedSource};
use crate::Result;
use crate::raw::{
    Buffer, EndpointId, Guard, Outcome, Precedence, Started, Tracked, is_due_to_yield,
};
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Instant;

enum State {
    Running(Arc<Core>, Tracked),
    /// A receive keeps its worker, to give back what it has taken.
    Ended(Option<Arc<Core>>, Outcome),
}

impl State {
    #[inline]
    fn has_ended(&self) -> bool {
        !matches!(self, Self::Running(_, tracked) if !tracked.cell().has_ended())
    }

    #[inline(always)]
    fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Ended(None, Outcome::default()))
    }
}

/// What giving an operation up comes to.
#[derive(Clone, Copy)]
pub(super) enum Role {
    /// A send, a put or an atomic, which goes on once it has begun.
    Sends,
    /// A get, the data of an active message, or whatever the caller knows to have ended.
    Fills,
    /// These two give back what they have stored in the buffer.
    Message(Buffer, Precedence),
    Stream(Buffer, EndpointId),
}

// SAFETY: the buffer leads into the value that its request owns, and is followed only by whoever drops that.
unsafe impl Send for Role {}
// SAFETY: as for `Send`.
unsafe impl Sync for Role {}

/// A value that operations point into. Moving a bare `Box` would claim that nothing does.
struct Lender<B>(MaybeUninit<B>);

impl<B> Lender<B> {
    #[inline(always)]
    fn new(value: B) -> Self {
        Self(MaybeUninit::new(value))
    }

    #[inline(always)]
    fn get(&mut self) -> &mut B {
        // SAFETY: it is initialised until it is dropped or taken apart.
        unsafe { self.0.assume_init_mut() }
    }

    #[inline(always)]
    fn into_inner(self) -> B {
        // SAFETY: as in `get`, and it is not dropped afterwards.
        unsafe { ManuallyDrop::new(self).0.assume_init_read() }
    }
}

impl<B> Drop for Lender<B> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: as in `get`.
        unsafe { self.0.assume_init_drop() }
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
/// [`Worker::block_on`](super::Worker::block_on) or a [driver](super::Worker::drive_with) does that and lets it sleep.
/// Now and then a first poll yields although it has ended, so that a loop of such futures starves no other task.
///
/// It may be dropped at any stage, as in `select!` or under a time-out:
///
/// - A receive loses nothing. What it has taken is copied back, even if it had ended, and goes to the next
///   receive. The exceptions are one whose end [`Request::is_done`] has reported, a message that it
///   truncates, and whatever goes to an unpack callback. A message waits again ahead of all that no
///   receive has matched. A stream keeps its order unless a later receive of it is kept.
/// - A get is cancelled if it has not begun. Otherwise it runs on, as every send and put does, and the
///   worker frees the buffer afterwards.
///
/// To avoid that copy, select on `&mut request` instead. To get the buffer back, [give it up](Request::give_up).
/// Forgetting it leaks the buffer.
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
    buffer: Option<Lender<B>>,
    convert: fn(&Outcome, &B) -> T,
    role: Role,
    /// Whether it has never been polled, or asked if it has ended.
    fresh: bool,
    mode: PhantomData<M>,
}

impl<B: OwnedSource, M: Mode> Request<(), B, M> {
    #[inline(always)]
    pub(super) fn sending(
        core: &Arc<Core>,
        data: B,
        begin: impl FnOnce(&Guard<'_>, Buffer) -> Started,
    ) -> Self {
        let mut data = Lender::new(data);
        let bytes = data.get().source().raw();
        Self::new(core, data, nothing, |guard| {
            (Role::Sends, begin(guard, bytes))
        })
    }
}

impl<T, B: OwnedDestination, M: Mode> Request<T, B, M> {
    #[inline(always)]
    pub(super) fn filling(
        core: &Arc<Core>,
        into: B,
        convert: fn(&Outcome, &B) -> T,
        begin: impl FnOnce(&Guard<'_>, Buffer) -> Started,
    ) -> Self {
        Self::receiving(core, into, convert, |guard, into| {
            (Role::Fills, begin(guard, into))
        })
    }

    #[inline(always)]
    pub(super) fn receiving(
        core: &Arc<Core>,
        into: B,
        convert: fn(&Outcome, &B) -> T,
        begin: impl FnOnce(&Guard<'_>, Buffer) -> (Role, Started),
    ) -> Self {
        let mut into = Lender::new(into);
        let room = into.get().destination().raw();
        Self::new(core, into, convert, |guard| begin(guard, room))
    }
}

impl<T, B: 'static, M: Mode> Request<T, B, M> {
    #[inline(always)]
    fn new(
        core: &Arc<Core>,
        buffer: Lender<B>,
        convert: fn(&Outcome, &B) -> T,
        begin: impl FnOnce(&Guard<'_>) -> (Role, Started),
    ) -> Self {
        let guard = core.lock();
        let (role, started) = begin(&guard);
        let state = match (started, role) {
            (Started::Done(outcome), Role::Sends | Role::Fills) => State::Ended(None, outcome),
            (Started::Done(outcome), _) => State::Ended(Some(core.clone()), outcome),
            (Started::Pending(id), Role::Message(_, precedence)) => {
                State::Running(core.clone(), guard.track(id, Some(precedence)))
            }
            (Started::Pending(id), _) => State::Running(core.clone(), guard.track(id, None)),
        };
        Self {
            state,
            buffer: Some(buffer),
            convert,
            role,
            fresh: true,
            mode: PhantomData,
        }
    }

    /// Whether it has ended. It makes no progress. Once it has said so, a receive keeps what it has taken.
    #[inline]
    pub fn is_done(&mut self) -> bool {
        self.fresh = false;
        let ended = self.state.has_ended();
        if ended {
            self.role = Role::Fills;
        }
        ended
    }

    /// It has ended.
    #[inline]
    fn output(&mut self) -> (Result<T>, B) {
        let outcome = match self.state.take() {
            State::Running(core, tracked) => core.lock().redeem(tracked).ok(),
            State::Ended(_, outcome) => Some(outcome),
        };
        let (Some(outcome), Some(buffer)) = (outcome, self.buffer.take()) else {
            panic!("a request was polled after it had given its result");
        };
        let (result, buffer) = (outcome.into_result(), buffer.into_inner());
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
            core.lock().withdraw(tracked.cell());
        }
        self.wait()
    }

    /// Asks it to end early. This never waits, and fails no endpoint. Await or wait for it afterwards:
    /// its end says that the buffer is the caller's again, and gives `Canceled` or the true outcome.
    ///
    /// A get or a receive ends at once, even if its peer is stopped, unless an RDMA device is writing its
    /// buffer. A cancelled one may have written part of that, and its message goes to the next receive. A
    /// stream receive that has some bytes ends well with those. A receive that truncates or unpacks, and
    /// a send or a put that [`Request::cancel`] would wait for, go on.
    ///
    /// ```
    /// # let worker = ucp::Context::new()?.worker()?;
    /// let mut receive = worker.start_recv(1, vec![0; 8]);
    /// receive.give_up();
    /// let (result, buffer) = worker.block_on(receive);
    /// assert_eq!((result.unwrap_err().kind(), buffer.len()), (ucp::ErrorKind::Canceled, 8));
    /// # Ok::<(), ucp::Error>(())
    /// ```
    pub fn give_up(&mut self) {
        if let State::Running(core, tracked) = &self.state {
            let (guard, cell) = (core.lock(), tracked.cell());
            match self.role {
                Role::Sends => guard.withdraw(cell),
                Role::Fills => guard.abort(cell),
                Role::Message(..) | Role::Stream(..) => guard.take_back(cell),
            }
        }
    }

    /// The rest of a drop, if there is a worker to tell.
    #[inline(never)]
    fn leave(&mut self, core: &Core, stage: Result<Outcome, Tracked>) {
        let guard = core.lock();
        let ended = stage.or_else(|tracked| {
            // It may have inherited that of a message which was given back.
            if let (Role::Message(_, ours), Some(latest)) =
                (&mut self.role, tracked.cell().precedence.get())
            {
                *ours = latest;
            }
            match self.role {
                Role::Sends => {}
                Role::Fills => guard.cancel(tracked.cell()),
                Role::Message(..) | Role::Stream(..) => guard.take_back(tracked.cell()),
            }
            guard.redeem(tracked)
        });
        match (ended, self.role) {
            (Ok(outcome), Role::Message(from, precedence)) => {
                guard.return_message((from, &outcome), precedence)
            }
            (Ok(outcome), Role::Stream(from, endpoint)) => {
                guard.return_bytes((from, &outcome), endpoint)
            }
            (Ok(_), _) => {}
            // SAFETY: the buffer came from `sending` or `receiving`, and so is `Send`.
            (Err(tracked), _) => unsafe { guard.abandon(tracked, Box::new(self.buffer.take())) },
        }
    }
}

/// Turns what a [`Request`] gives into one result, for `?`. After an error the buffer is dropped.
///
/// ```
/// use ucp::IntoResult;
///
/// let worker = ucp::Context::new()?.worker()?;
/// worker.connect(worker.address())?.start_send(1, "ping").wait().into_result()?;
/// let (info, buffer) = worker.block_on(worker.start_recv(1, vec![0; 8])).into_result()?;
/// assert_eq!(&buffer[..info.len], b"ping");
/// # Ok::<(), ucp::Error>(())
/// ```
pub trait IntoResult<T, B> {
    /// The value and the buffer, or the error.
    fn into_result(self) -> Result<(T, B)>;
}

impl<T, B> IntoResult<T, B> for (Result<T>, B) {
    fn into_result(self) -> Result<(T, B)> {
        Ok((self.0?, self.1))
    }
}

impl<T, B: 'static, M: Mode> Unpin for Request<T, B, M> {}

impl<T, B: 'static, M: Mode> Future for Request<T, B, M> {
    type Output = (Result<T>, B);

    fn poll(mut self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Self::Output> {
        if std::mem::take(&mut self.fresh) && is_due_to_yield(task.waker()) {
            return Poll::Pending;
        } else if let State::Running(core, tracked) = &self.state {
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
        let (core, stage) = match self.state.take() {
            State::Running(core, tracked) => (core, Err(tracked)),
            State::Ended(Some(core), outcome) => (core, Ok(outcome)),
            State::Ended(None, _) => return,
        };
        if !core.raw.is_inherited() {
            self.leave(&core, stage);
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
        let begin = |guard: &Guard<'_>, reply| (Role::Sends, begin(guard, reply));
        Self(Request::receiving(core, vec![0; len], convert, begin))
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
    #[expect(
        clippy::result_large_err,
        reason = "it is no error, but the request itself"
    )]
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
