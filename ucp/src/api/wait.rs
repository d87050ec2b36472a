//! Waiting: spin briefly, then yield, then sleep on the worker's descriptor.
//!
//! Of the threads that wait on one worker, one at a time sleeps on the descriptor and makes
//! progress. The others park, and it wakes them whenever something has happened.

use super::worker::Core;
use crate::raw::{Completion, Guard, RequestId, Started};
use crate::{Error, ErrorKind, Result};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};
use ucs::error;
use ucs::event::wait_readable;

const TURNS_PER_LOOK: u32 = 64;
const SPIN: Duration = Duration::from_micros(15);
const YIELD: Duration = Duration::from_micros(200);
/// A wait inside a callback cannot hand the sleeping over, so it naps.
const NAP: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// It makes progress, and may sleep on the descriptor.
    Leads,
    /// It parks until the one who leads wakes it.
    Follows,
    /// It holds a shared worker's lock throughout, so it makes progress and only naps.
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
struct Watch<'a>(&'a Core);

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        let guard = self.0.raw.lock();
        self.0.watched.store(false, Relaxed);
        guard.wake_watchers();
        if self.0.drivers.load(Relaxed) > 0 {
            // Our arming may have swallowed the signal that was meant for the driver.
            self.0.raw.signaller().signal();
        }
    }
}

/// Takes a borrowed buffer back from its request if a wait unwinds.
struct Reclaim<'a>(&'a Core, RequestId);

impl Drop for Reclaim<'_> {
    fn drop(&mut self) {
        self.0
            .reclaim(self.1, &error!(Canceled, "the call was abandoned"), false);
    }
}

impl Core {
    /// When a blocking call that starts now must end.
    pub fn deadline(&self) -> Option<Instant> {
        self.timeout()
            .and_then(|timeout| Instant::now().checked_add(timeout))
    }

    /// Makes progress until `ready` gives a value. It is asked under the worker's lock.
    #[inline]
    pub fn wait<T>(
        &self,
        deadline: Option<Instant>,
        mut ready: impl FnMut(&Guard<'_>) -> Option<T>,
    ) -> Result<T> {
        let (mut watch, mut quiet_since, mut turns) = (None, None, 0u32);
        // Inside a condition, a handler or a destructor the sleeper cannot run until we return: it
        // is this very thread, or needs the lock that this thread holds.
        let held = self.raw.is_held();
        loop {
            let guard = self.raw.lock();
            if let Some(value) = ready(&guard) {
                return Ok(value);
            }
            let role = match held {
                Some(true) => Role::Nested,
                Some(false) if watch.is_none() && self.watched.load(Relaxed) => Role::Follows,
                _ => Role::Leads,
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
                if self.rest(guard, deadline, role, &mut watch, &mut quiet_since)? {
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
        watch: &mut Option<Watch<'a>>,
        quiet_since: &mut Option<Instant>,
    ) -> Result<bool> {
        guard.check_usable()?;
        let now = Instant::now();
        let (quiet, left) = (
            now - *quiet_since.get_or_insert(now),
            deadline.map(|deadline| deadline.saturating_duration_since(now)),
        );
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
        } else if role == Role::Nested || guard.in_callback() {
            std::thread::sleep(NAP);
        } else {
            watch.get_or_insert_with(|| Watch(self));
            self.watched.store(true, Relaxed);
            guard.wake_watchers();
            // A driver's sleep is taken over; the watch wakes it when it ends.
            guard.guard_sleep(false);
            // Arming may send, and so complete what we wait for; then it says not to sleep.
            if guard.arm() {
                guard.guard_sleep(true);
                drop(guard);
                wait_readable(self.raw.descriptor(), left);
                self.raw.lock().guard_sleep(false);
            }
        }
        Ok(true)
    }

    /// Ends an operation on a borrowed buffer, by the worker's time-out at the latest.
    #[inline(always)]
    pub fn finish(&self, started: Started) -> Result<Completion> {
        match started {
            Started::Done(completion) => completion.into_result(),
            Started::Pending(id) => self.complete(id, self.deadline()),
        }
    }

    /// Returns, or unwinds, only once the request has let go of its buffer.
    #[inline(never)]
    pub fn complete(&self, id: RequestId, deadline: Option<Instant>) -> Result<Completion> {
        let reclaim = Reclaim(self, id);
        let waited = self.wait(deadline, |guard| guard.take(id));
        std::mem::forget(reclaim);
        waited
            .unwrap_or_else(|cause| self.reclaim(id, &cause, true))
            .into_result()
    }

    /// Ends a request now: at once, or when this side's device has drained it.
    #[cold]
    pub fn reclaim(&self, id: RequestId, cause: &Error, strict: bool) -> Completion {
        let guard = self.raw.lock();
        if let Some(completion) = guard.take(id) {
            return completion;
        }
        guard.cancel(id);
        guard.give_up(id, cause.clone(), strict);
        loop {
            if let Some(mut completion) = guard.take(id) {
                completion.error = completion.error.map(|error| {
                    if error.kind() == ErrorKind::Canceled {
                        cause.clone()
                    } else {
                        error
                    }
                });
                return completion;
            }
            guard.progress_quietly();
            std::thread::yield_now();
        }
    }

    /// What a future does when it is not ready. With no driver it makes progress itself, and asks
    /// to be polled again, so that it ends under any executor.
    pub fn not_ready<T>(
        &self,
        guard: &Guard<'_>,
        waker: &Waker,
        register: impl FnOnce(),
    ) -> Poll<T> {
        if self.drivers.load(Relaxed) > 0 {
            register();
        } else {
            guard.progress();
            waker.wake_by_ref();
        }
        Poll::Pending
    }

    /// The future of a condition that only progress can change.
    pub async fn until<T>(
        &self,
        mut ready: impl FnMut(&Guard<'_>) -> Option<Result<T>>,
    ) -> Result<T> {
        std::future::poll_fn(|task| {
            let guard = self.raw.lock();
            match ready(&guard).or_else(|| guard.check_usable().err().map(Err)) {
                Some(result) => Poll::Ready(result),
                None => self.not_ready(&guard, task.waker(), || guard.watch(task.waker())),
            }
        })
        .await
    }

    /// Runs a future on this thread, making progress and sleeping meanwhile.
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        struct Flag(
            std::sync::atomic::AtomicBool,
            crate::Signaller,
            std::thread::Thread,
        );
        impl Wake for Flag {
            fn wake(self: Arc<Self>) {
                self.0.store(true, std::sync::atomic::Ordering::Release);
                if std::thread::current().id() != self.2.id() {
                    self.1.signal();
                    self.2.unpark();
                }
            }
        }
        let flag = Arc::new(Flag(
            false.into(),
            self.raw.signaller(),
            std::thread::current(),
        ));
        let (waker, mut future) = (Waker::from(flag.clone()), std::pin::pin!(future));
        let _driving = Driving::new(self);
        loop {
            if let Poll::Ready(output) = future
                .as_mut()
                .poll(&mut std::task::Context::from_waker(&waker))
            {
                return output;
            }
            let woken = || flag.0.swap(false, std::sync::atomic::Ordering::Acquire);
            self.raw.lock().progress();
            if self.wait(None, |_| woken().then_some(())).is_err() {
                while !woken() {
                    std::thread::park_timeout(NAP);
                }
            }
        }
    }
}

/// Tells futures that somebody makes progress for them. When the last such has gone they are woken,
/// to fend for themselves.
pub(super) struct Driving<'a>(&'a Core);

impl<'a> Driving<'a> {
    pub fn new(core: &'a Core) -> Self {
        core.drivers.fetch_add(1, Relaxed);
        Self(core)
    }
}

impl Drop for Driving<'_> {
    fn drop(&mut self) {
        let guard = self.0.raw.lock();
        if self.0.drivers.fetch_sub(1, Relaxed) == 1 {
            if !self.0.watched.load(Relaxed) {
                guard.guard_sleep(false);
            }
            guard.wake_all();
        }
    }
}
