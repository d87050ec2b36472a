//! What futures need of a worker, and the drivers that make progress for them.

use super::wait::NAP;
use super::{Guard, Worker};
use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use ucs::Result;
use ucs::event::Signal;

impl Guard<'_> {
    /// What a future does when it is not ready. With no driver it makes progress itself, and asks
    /// to be polled again, so that it ends under any executor.
    pub(crate) fn not_ready<T>(&self, waker: &Waker, register: impl FnOnce()) -> Poll<T> {
        if self.worker.waiters.drivers.get() > 0 {
            register();
        } else {
            self.progress();
            waker.wake_by_ref();
        }
        Poll::Pending
    }
}

/// Whether a future's first poll should return to its executor, even if it is ready, so that a loop of ready ones
/// starves no other task. The executor's own budget would not do: a [`Worker::block_on`] inside one of its
/// tasks would never get a new one.
pub(crate) fn is_due_to_yield(waker: &Waker) -> bool {
    /// The last few of so many futures yield. One would not be enough where a task selects among several.
    const CYCLE: u8 = 128;
    const YIELDING: u8 = 8;
    thread_local!(static POLLS: Cell<u8> = const { Cell::new(0) });
    let due = POLLS.replace((POLLS.get() + 1) % CYCLE) >= CYCLE - YIELDING;
    if due {
        waker.wake_by_ref();
    }
    due
}

/// Wakes the thread in [`Worker::block_on`].
struct Woken(AtomicBool, Arc<Signal>, Thread);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Release);
        if std::thread::current().id() != self.2.id() {
            self.1.raise();
            self.2.unpark();
        }
    }
}

impl Worker {
    /// The future of a condition that only progress can change.
    pub(crate) async fn until<T>(
        &self,
        mut ready: impl FnMut(&Guard<'_>) -> Option<Result<T>>,
    ) -> Result<T> {
        let mut fresh = true;
        let poll = |task: &mut Context<'_>| {
            if std::mem::take(&mut fresh) && is_due_to_yield(task.waker()) {
                return Poll::Pending;
            }
            let guard = self.lock();
            match ready(&guard).or_else(|| guard.check_usable().err().map(Err)) {
                Some(result) => Poll::Ready(result),
                None => guard.not_ready(task.waker(), || guard.watch(task.waker())),
            }
        };
        poll_fn(poll).await
    }

    /// Makes progress for futures until the worker is shut down. While there is none it waits for
    /// `readable`, which is ready once the descriptor may have become so.
    pub(crate) async fn drive(
        &self,
        mut readable: impl FnMut(&mut Context<'_>) -> Poll<io::Result<()>>,
    ) -> io::Result<()> {
        let driving = Driving::new(self);
        loop {
            // The panic has been reported by its hook, and the worker has freed the handler's message.
            match catch_unwind(AssertUnwindSafe(|| driving.turn())).unwrap_or(Next::Yield) {
                Next::Yield => yield_now().await,
                Next::Sleep => poll_fn(&mut readable).await?,
                Next::Follow => poll_fn(|task| driving.poll_lead(task.waker())).await,
                Next::Stop => return Ok(()),
            }
        }
    }

    /// Runs a future on this thread, making progress and sleeping meanwhile.
    pub(crate) fn block_on<F: Future>(&self, future: F) -> F::Output {
        let flag = Arc::new(Woken(
            false.into(),
            self.signaller.signal.clone(),
            std::thread::current(),
        ));
        let (waker, mut future) = (Waker::from(flag.clone()), std::pin::pin!(future));
        let _driving = Driving::new(self);
        loop {
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return output;
            }
            let woken = || flag.0.swap(false, Ordering::Acquire);
            self.lock().progress();
            if self.wait(None, |_| woken().then_some(())).is_err() {
                while !woken() {
                    std::thread::park_timeout(NAP);
                }
            }
        }
    }
}

async fn yield_now() {
    let mut yielded = false;
    poll_fn(|task| match std::mem::replace(&mut yielded, true) {
        true => Poll::Ready(()),
        false => {
            task.waker().wake_by_ref();
            Poll::Pending
        }
    })
    .await
}

/// Tells futures that somebody makes progress for them. When the last such has gone they are woken,
/// to fend for themselves.
struct Driving<'a>(&'a Worker);

impl<'a> Driving<'a> {
    fn new(worker: &'a Worker) -> Self {
        let _guard = worker.lock();
        worker.waiters.drivers.update(|count| count + 1);
        Self(worker)
    }
}

impl Drop for Driving<'_> {
    fn drop(&mut self) {
        let (
            guard,
            Worker {
                waiters, handlers, ..
            },
        ) = (self.0.lock(), self.0);
        waiters.drivers.update(|count| count - 1);
        if waiters.drivers.get() == 0 {
            if !waiters.led.get() {
                guard.guard_sleep(false);
            }
            let wakers = Vec::from_iter(std::iter::from_fn(|| handlers.wakers.borrow_mut().pop()));
            wakers.into_iter().for_each(Waker::wake);
            guard.wake_watchers();
        }
    }
}

/// What the driver of an event loop does after a turn.
enum Next {
    Yield,
    Sleep,
    /// A blocked thread makes progress for now: wait for [`Driving::poll_lead`].
    Follow,
    Stop,
}

impl Driving<'_> {
    /// Makes progress for a while, and arms the worker if there is none.
    fn turn(&self) -> Next {
        /// How many turns a driver takes before it lets other tasks run.
        const BATCH: usize = 32;
        let guard = self.0.lock();
        if guard
            .check_usable()
            .is_err_and(|error| error.kind() == ucs::ErrorKind::Closed)
        {
            return Next::Stop;
        } else if self.0.waiters.led.get() {
            return Next::Follow;
        }
        guard.guard_sleep(false);
        if (0..BATCH).take_while(|_| guard.progress() > 0).count() > 0 || !guard.arm_once() {
            return Next::Yield;
        }
        guard.guard_sleep(true);
        // An event loop waits for an edge, and a descriptor that is still readable would give none.
        match ucs::event::wait_readable(self.0.descriptor(), Some(std::time::Duration::ZERO)) {
            true => Next::Yield,
            false => Next::Sleep,
        }
    }

    /// Ready once no blocked thread leads.
    fn poll_lead(&self, waker: &Waker) -> Poll<()> {
        let guard = self.0.lock();
        guard.watch(waker);
        if self.0.waiters.led.get() {
            Poll::Pending
        } else {
            Poll::Ready(())
        }
    }
}
