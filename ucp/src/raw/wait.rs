//! Waiting: spin briefly, then yield, then sleep on the worker's descriptor.
//!
//! Of the threads that wait on one worker, one at a time sleeps on the descriptor and makes
//! progress. The others park, and it wakes them whenever something has happened.

use super::{Completion, Guard, Notify, OperationId, Outcome, Precedence, Started, Worker};
use foldhash::HashMap;
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{RawWakerVTable, Wake, Waker};
use std::time::{Duration, Instant};
use ucs::event::wait_readable;
use ucs::{Result, error};

const TURNS_PER_LOOK: u32 = 64;
const SPIN: Duration = Duration::from_micros(15);
const YIELD: Duration = Duration::from_micros(200);
/// A wait inside a callback cannot hand the sleeping over, so it naps.
pub(super) const NAP: Duration = Duration::from_micros(200);

/// Who waits on a worker. It is used under the guard.
#[derive(Default)]
pub(super) struct Waiters {
    /// Whether a waiting thread has taken on sleeping on the descriptor.
    pub led: Cell<bool>,
    /// How many callers make progress for futures.
    pub drivers: Cell<usize>,
    /// Those who wait for anything to happen, and whether there are any.
    watchers: RefCell<HashMap<(*const (), *const RawWakerVTable), Waker>>,
    watched: Cell<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// It makes progress, and may sleep on the descriptor.
    Leads,
    /// It parks until the one who leads wakes it.
    Follows,
    /// It holds the lock throughout, so it makes progress and only naps.
    Nested,
}

struct Unpark(std::thread::Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn thread_waker() -> Waker {
    fn make() -> Waker {
        Arc::new(Unpark(std::thread::current())).into()
    }
    thread_local!(static WAKER: Waker = make());
    WAKER.try_with(Waker::clone).unwrap_or_else(|_| make())
}

/// The role of the one who sleeps on the descriptor, held until the wait ends.
struct Lead<'a>(&'a Worker);

impl Drop for Lead<'_> {
    fn drop(&mut self) {
        let (
            guard,
            Worker {
                waiters, signaller, ..
            },
        ) = (self.0.lock(), self.0);
        waiters.led.set(false);
        guard.wake_watchers();
        // Our arming may have swallowed a signal that was meant for a driver or for the user.
        if waiters.drivers.get() > 0 || signaller.owed.load(Relaxed) {
            signaller.signal.raise();
        }
    }
}

/// Takes a cell and a borrowed buffer back from their operation if that has not ended.
struct Reclaim<'a>(&'a Worker, &'a Completion);

impl Drop for Reclaim<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.1.has_ended() {
            (self.0.lock()).reclaim(self.1, &error!(Canceled, "the call was abandoned"), false);
        }
    }
}

impl Worker {
    /// Makes progress until `ready` gives a value. It is asked under the worker's lock.
    #[inline]
    pub fn wait<T>(
        &self,
        deadline: Option<Instant>,
        mut ready: impl FnMut(&Guard<'_>) -> Option<T>,
    ) -> Result<T> {
        let (mut lead, mut quiet_since, mut turns) = (None, None, 0u32);
        // Inside a condition, a handler or a destructor the sleeper cannot run until we return: it
        // is this very thread, or needs the lock that this thread holds.
        let nested = self.lock.is_held();
        loop {
            let guard = self.lock();
            if let Some(value) = ready(&guard) {
                return Ok(value);
            }
            let role = match nested {
                true => Role::Nested,
                false if lead.is_none() && self.waiters.led.get() => Role::Follows,
                false => Role::Leads,
            };
            let following = role == Role::Follows;
            if !following && guard.progress() > 0 {
                quiet_since = None;
            }
            turns = turns.wrapping_add(1);
            if following || turns.is_multiple_of(TURNS_PER_LOOK) {
                if let Some(value) = ready(&guard) {
                    return Ok(value);
                }
                if self.rest(guard, deadline, role, &mut lead, &mut quiet_since)? {
                    turns = TURNS_PER_LOOK - 1;
                }
            }
        }
    }

    /// Gives the CPU up as far as the quiet so far warrants, and says whether it did.
    #[inline(never)]
    fn rest<'a>(
        &'a self,
        guard: Guard<'_>,
        deadline: Option<Instant>,
        role: Role,
        lead: &mut Option<Lead<'a>>,
        quiet_since: &mut Option<Instant>,
    ) -> Result<bool> {
        guard.check_usable()?;
        let now = Instant::now();
        let quiet = now - *quiet_since.get_or_insert(now);
        let left = deadline.map(|deadline| deadline.saturating_duration_since(now));
        if left == Some(Duration::ZERO) {
            return Err(error!(TimedOut, "the deadline has passed"));
        }
        if role == Role::Follows {
            guard.watch(&thread_waker());
            drop(guard);
            std::thread::park_timeout(left.unwrap_or(Duration::MAX));
        } else if quiet < SPIN {
            return Ok(false);
        } else if quiet < YIELD {
            drop(guard);
            std::thread::yield_now();
        } else if role == Role::Nested {
            std::thread::sleep(NAP);
        } else {
            lead.get_or_insert_with(|| Lead(self));
            self.waiters.led.set(true);
            guard.wake_watchers();
            // A driver's sleep is taken over; the end of the lead wakes it.
            guard.guard_sleep(false);
            // Arming may send, and so complete what we wait for; then it says not to sleep.
            if guard.arm_for_waiting() {
                guard.guard_sleep(true);
                drop(guard);
                wait_readable(self.descriptor(), left);
                self.lock().guard_sleep(false);
            }
        }
        Ok(true)
    }

    /// Sleeps until there may be something to progress, the worker is signalled or the deadline passes.
    pub fn sleep(&self, deadline: Option<Instant>) {
        let guard = self.lock();
        if guard.arm_once() {
            guard.visit(|core| core.sleep.count_sleeper(true));
            drop(guard);
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            wait_readable(self.descriptor(), left);
            self.lock().visit(|core| core.sleep.count_sleeper(false));
        }
    }

    /// Begins an operation on a borrowed buffer, and returns or unwinds only once that is free again.
    /// The `deadline` is asked for only if there is something to wait for.
    #[inline(always)]
    pub fn run(
        &self,
        deadline: impl FnOnce() -> Option<Instant>,
        begin: impl FnOnce(&Guard<'_>) -> Started,
    ) -> Result<Outcome> {
        self.run_with(None, deadline, begin)
    }

    /// [`Worker::run`] for what may be a tagged receive, which then has a `precedence`.
    #[inline(always)]
    pub(crate) fn run_with(
        &self,
        precedence: Option<Precedence>,
        deadline: impl FnOnce() -> Option<Instant>,
        begin: impl FnOnce(&Guard<'_>) -> Started,
    ) -> Result<Outcome> {
        let guard = self.lock();
        match begin(&guard) {
            Started::Done(outcome) => outcome.into_result(),
            Started::Pending(id) => self.complete(guard, id, precedence, deadline()),
        }
    }

    #[inline(never)]
    fn complete(
        &self,
        guard: Guard<'_>,
        id: OperationId,
        precedence: Option<Precedence>,
        deadline: Option<Instant>,
    ) -> Result<Outcome> {
        self.attend(guard, Started::Pending(id), precedence, |cell| {
            self.await_end(cell, deadline);
            cell.take().into_result()
        })
    }

    /// Lets `attend` wait, given its cell, for what `guard` has just begun. Afterwards the operation is given up.
    #[inline(always)]
    pub(crate) fn attend<T>(
        &self,
        guard: Guard<'_>,
        started: Started,
        precedence: Option<Precedence>,
        attend: impl FnOnce(&Completion) -> T,
    ) -> T {
        let cell = Completion::default();
        cell.precedence.set(precedence);
        match started {
            Started::Done(outcome) => cell.write(outcome),
            // SAFETY: the cell is new, and its operation has ended by the time that this frame goes.
            Started::Pending(id) => unsafe { guard.attach(id, (&cell).into(), Notify::Status) },
        }
        drop(guard);
        let _reclaim = Reclaim(self, &cell);
        attend(&cell)
    }

    /// Returns once the cell has ended. At the deadline its operation is given up.
    #[inline]
    pub(crate) fn await_end(&self, cell: &Completion, deadline: Option<Instant>) {
        if let Err(cause) = self.wait(deadline, |_| cell.has_ended().then_some(())) {
            self.lock().reclaim(cell, &cause, true);
        }
    }
}

impl Guard<'_> {
    /// [`Guard::arm`] for a wait of the library's own, which leaves the user's signal owed.
    pub(super) fn arm_for_waiting(&self) -> bool {
        let armed = self.enter(|core| core.arm(self.worker.handlers.in_handler.get()));
        if armed == Some(false) {
            // Arming, or the call that interrupted a sleeper, may have done what watchers wait for.
            self.wake_watchers();
        }
        armed == Some(true)
    }

    /// While this is set, any other caller's use of an armed worker wakes the sleeper.
    pub(super) fn guard_sleep(&self, guarded: bool) {
        self.visit(|core| core.sleep.guard(guarded));
    }

    /// Wakes `waker` after the next progress in which anything happens.
    pub(crate) fn watch(&self, waker: &Waker) {
        let (waiters, waker) = (&self.worker.waiters, waker.clone());
        let name = (waker.data(), std::ptr::from_ref(waker.vtable()));
        let _same = waiters.watchers.borrow_mut().insert(name, waker);
        waiters.watched.set(true);
    }

    #[inline(always)]
    pub(super) fn is_watched(&self) -> bool {
        self.worker.waiters.watched.get()
    }

    #[inline(always)]
    pub(super) fn wake_watchers(&self) {
        if self.is_watched() {
            self.wake_each_watcher();
        }
    }

    #[inline(never)]
    fn wake_each_watcher(&self) {
        let waiters = &self.worker.waiters;
        waiters.watched.set(false);
        let mut watchers = waiters.watchers.take();
        let count = watchers.drain().map(|(_, waker)| waker.wake()).count();
        watchers.shrink_to(2 * count + 8);
        if !waiters.watched.get() {
            waiters.watchers.replace(watchers);
        }
    }
}
