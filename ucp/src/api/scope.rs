//! Scopes: many operations in flight on borrowed buffers, all ended before the scope returns.

use super::light::Mailboxes;
use super::remote::{old_word, word_atomic};
use super::worker::Core;
use super::{
    Am, Destination, Endpoint, Local, Mode, RemoteRegion, Source, TagInfo, TagMatch, Word, Worker,
};
use crate::raw::{Buffer, Completion, Guard, RequestId, Started};
use crate::{AtomicOp, Result};
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Instant;
use ucs::error;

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

/// The requests of a scope. Dropping it takes their buffers back.
struct Ledger<'a> {
    core: &'a Core,
    /// Unless one was given, it is fixed by the first wait.
    deadline: Cell<Option<Instant>>,
    plain: RefCell<VecDeque<RequestId>>,
    ticketed: RefCell<VecDeque<RequestId>>,
    mailboxes: Mailboxes,
}

impl Ledger<'_> {
    fn deadline(&self) -> Option<Instant> {
        self.deadline
            .set(self.deadline.get().or_else(|| self.core.deadline()));
        self.deadline.get()
    }

    #[inline(always)]
    fn redeem<T>(&self, id: RequestId, convert: fn(&Completion) -> T) -> Result<T> {
        let ended = self.core.raw.lock().take(id);
        let result = match ended {
            Some(completion) => completion.into_result().map(|done| convert(&done)),
            None => self
                .core
                .complete(id, self.deadline())
                .map(|done| convert(&done)),
        };
        let mut list = self.ticketed.borrow_mut();
        if list.front() == Some(&id) {
            list.pop_front();
        }
        result
    }

    #[inline(always)]
    fn note(&self, list: &RefCell<VecDeque<RequestId>>, id: RequestId) {
        let mut list = list.borrow_mut();
        if list.capacity() == 0 {
            *list = self.core.spare_lists.lock().pop().unwrap_or_default();
        }
        list.push_back(id);
    }

    /// Waits for all of a list, and returns the first error. Ids stay listed until they have ended.
    #[inline]
    fn wait(&self, list: &RefCell<VecDeque<RequestId>>) -> Result<()> {
        let (mut result, mut next) = (Ok(()), 0);
        while let Some(id) = { list.borrow().get(next).copied() } {
            let ended = {
                let guard = self.core.raw.lock();
                if guard.holds(id) {
                    guard.take(id)
                } else {
                    Some(Completion::default())
                }
            };
            result = result.and(
                ended
                    .map_or_else(
                        || self.core.complete(id, self.deadline()),
                        Completion::into_result,
                    )
                    .map(drop),
            );
            next += 1;
        }
        list.borrow_mut().clear();
        result
    }

    /// Lists the light receives that nobody has waited for, and that have not ended.
    #[inline]
    fn list_light(&self) {
        self.mailboxes.empty(self.core, |started| {
            if let Started::Pending(id) = started {
                self.note(&self.ticketed, id);
            }
        });
    }

    #[cold]
    fn abandon(&self, list: &VecDeque<RequestId>) {
        let cause = error!(Canceled, "the scope was left early");
        list.iter()
            .for_each(|&id| drop(self.core.reclaim(id, &cause, false)));
    }
}

impl Drop for Ledger<'_> {
    #[inline]
    fn drop(&mut self) {
        self.list_light();
        self.mailboxes.recycle(self.core);
        for mut list in [self.plain.take(), self.ticketed.take()] {
            if !list.is_empty() {
                self.abandon(&list);
                list.clear();
            }
            if list.capacity() > 0 {
                self.core.spare_lists.lock().push(list);
            }
        }
    }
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
    fn scope_with<'env, R>(
        &'env self,
        deadline: Option<Instant>,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env, M>) -> Result<R>,
    ) -> Result<R> {
        let ledger = Ledger {
            core: &self.core,
            deadline: deadline.into(),
            plain: RefCell::default(),
            ticketed: RefCell::default(),
            mailboxes: Mailboxes::default(),
        };
        let value = body(&Scope {
            ledger: &ledger,
            lifetimes: PhantomData,
        })?;
        ledger.list_light();
        ledger
            .wait(&ledger.plain)
            .and(ledger.wait(&ledger.ticketed))
            .map(|()| value)
    }
}

impl<'scope, M: Mode> Scope<'scope, '_, M> {
    #[inline(always)]
    fn begin(&self, core: &Arc<Core>, begin: impl FnOnce(&Guard<'_>) -> Started) -> Started {
        if !std::ptr::eq(&**core, self.ledger.core) {
            return foreign();
        }
        begin(&core.raw.lock())
    }

    #[inline(always)]
    fn plain(
        &self,
        endpoint: &Endpoint<M>,
        begin: impl FnOnce(&Guard<'_>) -> Started,
    ) -> Result<()> {
        match self.begin(&endpoint.core, begin) {
            Started::Done(completion) => return completion.error.map_or(Ok(()), Err),
            Started::Pending(id) => self.ledger.note(&self.ledger.plain, id),
        }
        Ok(())
    }

    #[inline(always)]
    fn ticket<T>(
        &self,
        started: Started,
        convert: fn(&Completion) -> T,
    ) -> Result<Ticket<'scope, T>> {
        let ledger = self.ledger;
        let started = match started {
            Started::Done(completion) => Started::Done(completion.into_result()?),
            Started::Pending(id) => {
                // A long scope keeps only the tickets that have not been redeemed.
                let mut list = ledger.ticketed.borrow_mut();
                if list.len() == list.capacity() && list.len() >= 64 {
                    let guard = ledger.core.raw.lock();
                    list.retain(|&id| guard.holds(id));
                    let room = list.len();
                    list.reserve(room);
                }
                drop(list);
                ledger.note(&ledger.ticketed, id);
                started
            }
        };
        Ok(Ticket {
            ledger,
            stage: Stage::Started(started),
            convert,
        })
    }

    /// Waits now for the operations so far that gave no ticket, and returns the first error.
    #[inline]
    pub fn wait(&self) -> Result<()> {
        self.ledger.wait(&self.ledger.plain)
    }

    /// Begins a [`RemoteRegion::put`].
    #[inline(always)]
    pub fn put(
        &self,
        remote: &RemoteRegion<M>,
        offset: usize,
        data: impl Into<Source<'scope>>,
    ) -> Result<()> {
        let data = data.into().raw();
        self.plain(
            &remote.endpoint,
            #[inline(always)]
            |guard| remote.begin_put(guard, offset, data, None),
        )
    }

    /// Begins a [`RemoteRegion::put_notify`].
    pub fn put_notify(
        &self,
        remote: &RemoteRegion<M>,
        offset: usize,
        data: impl Into<Source<'scope>>,
        value: u32,
    ) -> Result<()> {
        let data = data.into().raw();
        self.plain(&remote.endpoint, |guard| {
            remote.begin_put(guard, offset, data, Some(value))
        })
    }

    /// Begins a [`RemoteRegion::get`].
    #[inline(always)]
    pub fn get(
        &self,
        remote: &RemoteRegion<M>,
        offset: usize,
        into: impl Into<Destination<'scope>>,
    ) -> Result<()> {
        let into = into.into().raw();
        self.plain(
            &remote.endpoint,
            #[inline(always)]
            |guard| remote.begin_get(guard, offset, into),
        )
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
        self.ticket(
            self.begin(&remote.endpoint.core, |guard| {
                remote.begin_fetch(guard, offset, atomic)
            }),
            old_word,
        )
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
        self.ticket(
            self.begin(&remote.endpoint.core, |guard| {
                remote.begin_fetch(guard, offset, atomic)
            }),
            old_word,
        )
    }

    /// Begins an [`Endpoint::flush`].
    pub fn flush(&self, endpoint: &Endpoint<M>) -> Result<()> {
        self.plain(endpoint, |guard| guard.flush(endpoint.id))
    }

    /// Begins an [`Endpoint::send`].
    #[inline(always)]
    pub fn send(
        &self,
        endpoint: &Endpoint<M>,
        tag: u64,
        data: impl Into<Source<'scope>>,
    ) -> Result<()> {
        let data = data.into().raw();
        self.plain(
            endpoint,
            #[inline(always)]
            |guard| guard.tag_send(endpoint.id, tag, data, false),
        )
    }

    /// Begins an [`Endpoint::send_sync`].
    pub fn send_sync(
        &self,
        endpoint: &Endpoint<M>,
        tag: u64,
        data: impl Into<Source<'scope>>,
    ) -> Result<()> {
        let data = data.into().raw();
        self.plain(endpoint, |guard| {
            guard.tag_send(endpoint.id, tag, data, true)
        })
    }

    /// Begins a [`Worker::recv`].
    #[inline(always)]
    pub fn recv(
        &self,
        which: impl Into<TagMatch>,
        into: impl Into<Destination<'scope>>,
    ) -> Result<Ticket<'scope, TagInfo>> {
        let (which, into) = (which.into(), into.into().raw());
        let (ledger, guard) = (self.ledger, self.ledger.core.raw.lock());
        // SAFETY: the buffer is borrowed for the scope.
        if let Some(index) = unsafe { ledger.mailboxes.post(ledger.core, &guard, which, into) } {
            return Ok(Ticket {
                ledger,
                stage: Stage::Light(index),
                convert: TagInfo::of,
            });
        }
        drop(guard);
        self.recv_heavily(which, into)
    }

    #[inline(never)]
    fn recv_heavily(&self, which: TagMatch, into: Buffer) -> Result<Ticket<'scope, TagInfo>> {
        let started = self
            .ledger
            .core
            .raw
            .lock()
            .tag_receive(which.tag, which.mask, into);
        self.ticket(started, TagInfo::of)
    }

    /// Begins an [`Endpoint::send_am`].
    #[inline(always)]
    pub fn send_am<'a>(
        &self,
        endpoint: &Endpoint<M>,
        am: impl Into<Am<'a>>,
        data: impl Into<Source<'scope>>,
    ) -> Result<()> {
        let (am, data) = (am.into(), data.into().raw());
        self.plain(
            endpoint,
            #[inline(always)]
            |guard| am.begin(guard, endpoint.id, data),
        )
    }

    /// Begins an [`Endpoint::stream_send`].
    pub fn stream_send(
        &self,
        endpoint: &Endpoint<M>,
        data: impl Into<Source<'scope>>,
    ) -> Result<()> {
        let data = data.into().raw();
        self.plain(endpoint, |guard| guard.stream_send(endpoint.id, data))
    }

    fn read(
        &self,
        endpoint: &Endpoint<M>,
        into: Buffer,
        unit: usize,
    ) -> Result<Ticket<'scope, usize>> {
        self.ticket(
            self.begin(&endpoint.core, |guard| {
                guard.stream_receive(endpoint.id, into, unit)
            }),
            |done| done.length,
        )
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
fn foreign() -> Started {
    error!(
        InvalidInput,
        "the endpoint belongs to another worker than the scope"
    )
    .into()
}

/// The result of one operation in a [`Scope`]. If it is dropped, the scope waits for the operation
/// and reports its error.
pub struct Ticket<'scope, T> {
    ledger: &'scope Ledger<'scope>,
    stage: Stage,
    convert: fn(&Completion) -> T,
}

enum Stage {
    Started(Started),
    /// A light receive, by the number of its mailbox.
    Light(usize),
}

impl<T> Ticket<'_, T> {
    /// The request, if it has one.
    fn id(&self) -> Option<RequestId> {
        let Ledger {
            core, mailboxes, ..
        } = self.ledger;
        match self.stage {
            Stage::Started(Started::Pending(id)) => Some(id),
            Stage::Light(index) => match mailboxes.outcome(core, index)? {
                Started::Pending(id) => Some(id),
                Started::Done(_) => None,
            },
            Stage::Started(Started::Done(_)) => None,
        }
    }

    /// Whether the operation has ended. It makes no progress.
    pub fn is_done(&self) -> bool {
        let Ledger {
            core, mailboxes, ..
        } = self.ledger;
        let guard = core.raw.lock();
        match (self.id(), &self.stage) {
            (Some(id), _) => guard.has_ended(id),
            (None, &Stage::Light(index)) => mailboxes.outcome(core, index).is_some(),
            (None, Stage::Started(_)) => true,
        }
    }

    /// Waits for the operation, at most until the scope's deadline.
    #[inline(always)]
    pub fn wait(self) -> Result<T> {
        let Ledger {
            core, mailboxes, ..
        } = self.ledger;
        let started = match self.stage {
            Stage::Started(started) => started,
            Stage::Light(index) => match mailboxes.outcome(core, index) {
                Some(Started::Done(done)) => {
                    mailboxes.free(index);
                    return Ok((self.convert)(&done));
                }
                _ => mailboxes.wait(core, index, self.ledger.deadline()),
            },
        };
        match started {
            Started::Done(done) => done.into_result().map(|done| (self.convert)(&done)),
            Started::Pending(id) => self.ledger.redeem(id, self.convert),
        }
    }

    /// Cancels the operation if nothing has moved yet, and gives its outcome.
    pub fn cancel(self) -> Result<T> {
        let guard = self.ledger.core.raw.lock();
        guard.firm_up();
        self.id().into_iter().for_each(|id| guard.cancel(id));
        drop(guard);
        self.wait()
    }
}
