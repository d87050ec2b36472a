//! Scopes: many operations in flight on borrowed buffers, all ended before the scope returns.

use super::ledger::Ledger;
use super::remote::{old_word, word_atomic};
use super::{
    Am, Destination, Endpoint, Local, Mode, RemoteRegion, Source, TagInfo, TagMatch, Word, Worker,
};
use crate::raw::{
    Buffer, Flush, Guard, Outcome, Outgoing, Precedence, SendMode, Started, StreamSend,
};
use crate::{AtomicOp, Blocks, Operation, Result};
use std::marker::PhantomData;
use std::time::Instant;
use ucs::error;
use ucs::slab::Handle;

/// Begins operations whose buffers stay borrowed until [`Worker::scope`] returns.
///
/// A buffer must outlive the whole scope, and cannot be touched inside it:
///
/// ```compile_fail,E0597
/// # fn f(worker: ucp::Worker, remote: ucp::RemoteRegion) {
/// worker.scope(|scope| {
///     let short_lived = vec![0; 8];
///     scope.put(&remote, 0, &short_lived)
/// });
/// # }
/// ```
///
/// ```compile_fail,E0506
/// # fn f(worker: ucp::Worker, remote: ucp::RemoteRegion) {
/// let mut data = [0; 8];
/// worker.scope(|scope| {
///     scope.put(&remote, 0, &data)?;
///     data[0] = 1;
///     Ok(())
/// });
/// # }
/// ```
pub struct Scope<'scope, 'env: 'scope, M: Mode = Local> {
    ledger: &'scope Ledger<'env>,
    /// Invariant, as in `std::thread::Scope`.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env (), M)>,
}

impl<M: Mode> Worker<M> {
    /// Runs `body`, then waits for every operation that it began, and returns the first error.
    ///
    /// If `body` fails or panics, its outstanding operations are given up instead. Either way none
    /// uses its buffer afterwards.
    ///
    /// ```
    /// # let context = ucp::Context::new()?;
    /// # let (region, worker) = (context.allocate(4096)?, context.worker()?);
    /// # let remote = worker.connect(worker.address())?.unpack(&region.key())?;
    /// let data = vec![7; 4096];
    /// worker.scope(|scope| {
    ///     for (i, chunk) in data.chunks(512).enumerate() {
    ///         scope.put(&remote, 512 * i, chunk)?;
    ///     }
    ///     scope.flush(remote.endpoint())
    /// })?;
    /// assert_eq!(region.to_vec(), data);
    /// # Ok::<(), ucp::Error>(())
    /// ```
    #[inline]
    pub fn scope<'env, R>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env, M>) -> Result<R>,
    ) -> Result<R> {
        self.scope_with(None, body)
    }

    /// As [`Worker::scope`], with a deadline that acts as the worker's [time-out](Worker::set_timeout) does.
    pub fn scope_until<'env, R>(
        &'env self,
        deadline: Instant,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env, M>) -> Result<R>,
    ) -> Result<R> {
        self.scope_with(Some(deadline), body)
    }

    #[inline]
    pub(crate) fn scope_with<'env, R>(
        &'env self,
        deadline: Option<Instant>,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env, M>) -> Result<R>,
    ) -> Result<R> {
        let ledger = Ledger::new(&self.core, deadline);
        let value = body(&Scope {
            ledger: &ledger,
            lifetimes: PhantomData,
        })?;
        ledger.wait_for_plain().and(ledger.wait_for_ticketed())?;
        Ok(value)
    }
}

impl<'scope, M: Mode> Scope<'scope, '_, M> {
    #[inline(always)]
    fn lock(&self, endpoint: &Endpoint<M>) -> Result<Guard<'_>> {
        let core = self.ledger.core;
        std::ptr::eq(&*endpoint.core, core)
            .then(|| core.lock())
            .ok_or_else(foreign)
    }

    #[inline(always)]
    fn plain(&self, endpoint: &Endpoint<M>, operation: impl Outgoing) -> Result<()> {
        let guard = self.lock(endpoint)?;
        match guard.start(operation) {
            Started::Pending(id) => self.ledger.note_plain(guard.track(id, None)),
            done => return done.detached(),
        }
        Ok(())
    }

    #[inline(always)]
    fn ticket<T>(
        &self,
        guard: &Guard<'_>,
        (precedence, started): (Option<Precedence>, Started),
        convert: fn(&Outcome) -> T,
    ) -> Result<Ticket<'scope, T>> {
        let ledger = self.ledger;
        let stage = match started {
            Started::Done(outcome) => Stage::Done(outcome.into_result()?),
            Started::Pending(id) => Stage::Noted(ledger.note_ticketed(guard.track(id, precedence))),
        };
        Ok(Ticket {
            ledger,
            stage,
            convert,
        })
    }

    #[inline(always)]
    fn word<W: Word>(
        &self,
        remote: &RemoteRegion<M>,
        atomic: impl Outgoing,
    ) -> Result<Ticket<'scope, W>> {
        let guard = self.lock(&remote.endpoint)?;
        self.ticket(&guard, (None, guard.start(atomic)), old_word)
    }

    /// Waits now for the operations so far that gave no ticket, and returns the first error.
    #[inline]
    pub fn wait(&self) -> Result<()> {
        self.ledger.wait_for_plain()
    }

    /// Begins a [`RemoteRegion::put`].
    #[inline(always)]
    pub fn put(
        &self,
        remote: &RemoteRegion<M>,
        offset: usize,
        data: impl Into<Source<'scope>>,
    ) -> Result<()> {
        let put = remote.putting(offset, data.into().raw(), None);
        self.plain(&remote.endpoint, put)
    }

    /// Begins a [`RemoteRegion::put_notify`].
    pub fn put_notify(
        &self,
        remote: &RemoteRegion<M>,
        offset: usize,
        data: impl Into<Source<'scope>>,
        value: u32,
    ) -> Result<()> {
        let put = remote.putting(offset, data.into().raw(), Some(value));
        self.plain(&remote.endpoint, put)
    }

    /// Begins a [`RemoteRegion::get`].
    #[inline(always)]
    pub fn get(
        &self,
        remote: &RemoteRegion<M>,
        offset: usize,
        into: impl Into<Destination<'scope>>,
    ) -> Result<()> {
        self.plain(&remote.endpoint, remote.getting(offset, into.into().raw()))
    }

    /// Begins a [`RemoteRegion::put_blocks`].
    pub fn put_blocks(
        &self,
        remote: &RemoteRegion<M>,
        blocks: &Blocks,
        data: impl Into<Source<'scope>>,
    ) -> Result<()> {
        let put = remote.moving(Operation::Put, blocks, data.into().raw());
        self.plain(&remote.endpoint, put)
    }

    /// Begins a [`RemoteRegion::get_blocks`]. The buffer stays borrowed, though the blocks do not:
    ///
    /// ```compile_fail,E0503
    /// # fn f(worker: ucp::Worker, remote: ucp::RemoteRegion, blocks: ucp::Blocks) {
    /// let mut cache = [0; 64];
    /// worker.scope(|scope| {
    ///     scope.get_blocks(&remote, &blocks, &mut cache)?;
    ///     Ok(cache[0])
    /// });
    /// # }
    /// ```
    pub fn get_blocks(
        &self,
        remote: &RemoteRegion<M>,
        blocks: &Blocks,
        into: impl Into<Destination<'scope>>,
    ) -> Result<()> {
        let get = remote.moving(Operation::Get, blocks, into.into().raw());
        self.plain(&remote.endpoint, get)
    }

    /// Begins a [`RemoteRegion::fetch`].
    #[inline]
    pub fn fetch<W: Word>(
        &self,
        remote: &RemoteRegion<M>,
        offset: usize,
        op: AtomicOp,
        operand: W,
    ) -> Result<Ticket<'scope, W>> {
        let atomic = word_atomic(Some(op), operand, operand);
        self.word(remote, remote.fetching(offset, atomic))
    }

    /// Begins a [`RemoteRegion::compare_swap`].
    #[inline]
    pub fn compare_swap<W: Word>(
        &self,
        remote: &RemoteRegion<M>,
        offset: usize,
        expected: W,
        new: W,
    ) -> Result<Ticket<'scope, W>> {
        let atomic = word_atomic(None, new, expected);
        self.word(remote, remote.fetching(offset, atomic))
    }

    /// Begins an [`Endpoint::flush`].
    pub fn flush(&self, endpoint: &Endpoint<M>) -> Result<()> {
        self.plain(endpoint, Flush(endpoint.id))
    }

    /// Begins an [`Endpoint::send`].
    #[inline(always)]
    pub fn send(
        &self,
        endpoint: &Endpoint<M>,
        tag: u64,
        data: impl Into<Source<'scope>>,
    ) -> Result<()> {
        let message = endpoint.message(tag, data.into().raw(), SendMode::Standard);
        self.plain(endpoint, message)
    }

    /// Begins an [`Endpoint::send_sync`].
    pub fn send_sync(
        &self,
        endpoint: &Endpoint<M>,
        tag: u64,
        data: impl Into<Source<'scope>>,
    ) -> Result<()> {
        let message = endpoint.message(tag, data.into().raw(), SendMode::Sync);
        self.plain(endpoint, message)
    }

    /// Begins a [`Worker::recv`].
    #[inline(always)]
    pub fn recv(
        &self,
        which: impl Into<TagMatch>,
        into: impl Into<Destination<'scope>>,
    ) -> Result<Ticket<'scope, TagInfo>> {
        let (which, into) = (which.into(), into.into().raw());
        let guard = self.ledger.core.lock();
        let precedence = Some(guard.precedence(which.tag, which.mask));
        let started = guard.tag_receive(which.tag, which.mask, into);
        self.ticket(&guard, (precedence, started), TagInfo::of)
    }

    /// Begins an [`Endpoint::send_am`].
    #[inline(always)]
    pub fn send_am<'a>(
        &self,
        endpoint: &Endpoint<M>,
        am: impl Into<Am<'a>>,
        data: impl Into<Source<'scope>>,
    ) -> Result<()> {
        self.plain(endpoint, am.into().to(endpoint.id, data.into().raw()))
    }

    /// Begins an [`Endpoint::stream_send`].
    pub fn stream_send(
        &self,
        endpoint: &Endpoint<M>,
        data: impl Into<Source<'scope>>,
    ) -> Result<()> {
        self.plain(endpoint, StreamSend(endpoint.id, data.into().raw()))
    }

    fn read(
        &self,
        endpoint: &Endpoint<M>,
        into: Buffer,
        unit: usize,
    ) -> Result<Ticket<'scope, usize>> {
        let guard = self.lock(endpoint)?;
        let started = guard.stream_receive(endpoint.id, into, unit);
        self.ticket(&guard, (None, started), |done| done.length)
    }

    /// Begins an [`Endpoint::stream_recv`].
    pub fn stream_recv(
        &self,
        endpoint: &Endpoint<M>,
        into: impl Into<Destination<'scope>>,
    ) -> Result<Ticket<'scope, usize>> {
        self.read(endpoint, into.into().raw(), 1)
    }

    /// Begins an [`Endpoint::stream_recv_all`].
    pub fn stream_recv_all(
        &self,
        endpoint: &Endpoint<M>,
        into: impl Into<Destination<'scope>>,
    ) -> Result<Ticket<'scope, usize>> {
        let into = into.into().raw();
        self.read(endpoint, into, into.len())
    }
}

#[cold]
fn foreign() -> crate::Error {
    error!(
        InvalidInput,
        "the endpoint belongs to another worker than the scope"
    )
}

/// The result of one operation in a [`Scope`]. If it is dropped, the scope waits for the operation
/// and reports its error.
pub struct Ticket<'scope, T> {
    ledger: &'scope Ledger<'scope>,
    stage: Stage,
    convert: fn(&Outcome) -> T,
}

enum Stage {
    Done(Outcome),
    /// The ledger has it under this name.
    Noted(Handle),
}

impl<T> Ticket<'_, T> {
    /// Whether the operation has ended. It makes no progress.
    pub fn is_done(&self) -> bool {
        !matches!(self.stage, Stage::Noted(id) if !self.ledger.has_ended(id))
    }

    /// Waits for the operation, at most until the scope's deadline.
    #[inline(always)]
    pub fn wait(self) -> Result<T> {
        let outcome = match self.stage {
            Stage::Done(outcome) => outcome,
            Stage::Noted(id) => self.ledger.redeem(id).into_result()?,
        };
        Ok((self.convert)(&outcome))
    }

    /// Cancels the operation if nothing has moved yet, and gives its outcome.
    pub fn cancel(self) -> Result<T> {
        if let Stage::Noted(id) = self.stage {
            self.ledger.cancel(id);
        }
        self.wait()
    }
}
