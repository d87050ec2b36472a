//! Drives a worker from a tokio runtime, so that its futures sleep instead of polling.

use super::wait::Driving;
use super::worker::Core;
use super::{Mode, Worker};
use crate::{Error, ErrorKind, Result};
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;
use tokio::io::{Interest, unix::AsyncFd};

/// How many turns the driver takes before it lets other tasks run.
const BATCH: usize = 32;

enum Next {
    Yield,
    Sleep,
    /// A blocked thread makes progress for now.
    Follow,
    Stop,
}

fn turn(core: &Core) -> Next {
    let guard = core.raw.lock();
    if guard
        .check_usable()
        .is_err_and(|error| error.kind() == ErrorKind::Closed)
    {
        return Next::Stop;
    }
    if core.watched.load(Relaxed) {
        return Next::Follow;
    }
    guard.guard_sleep(false);
    if (0..BATCH).take_while(|_| guard.progress() > 0).count() > 0 || !guard.arm() {
        return Next::Yield;
    }
    guard.guard_sleep(true);
    // tokio waits for an edge, and a descriptor that is still readable would give none.
    if ucs::event::wait_readable(core.raw.descriptor(), Some(Duration::ZERO)) {
        Next::Yield
    } else {
        Next::Sleep
    }
}

async fn drive(core: Arc<Core>) -> Result<()> {
    let failed = |cause| Error::os("watch the worker from tokio", cause);
    let descriptor = core.raw.descriptor().try_clone_to_owned().map_err(failed)?;
    // SAFETY: the descriptor is owned, and is never replaced while it is registered.
    let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }
        .map_err(|cause| failed(cause.into()))?;
    let _driving = Driving::new(&core);
    loop {
        match turn(&core) {
            Next::Yield => tokio::task::yield_now().await,
            Next::Sleep => descriptor.readable().await.map_err(failed)?.clear_ready(),
            Next::Follow => {
                std::future::poll_fn(|task| {
                    let guard = core.raw.lock();
                    guard.watch(task.waker());
                    if core.watched.load(Relaxed) {
                        Poll::Pending
                    } else {
                        Poll::Ready(())
                    }
                })
                .await
            }
            Next::Stop => return Ok(()),
        }
    }
}

impl<M: Mode> Worker<M> {
    /// A task that makes progress for this worker and sleeps while it is idle. Spawn one: with
    /// `tokio::spawn` for a shared worker, and `spawn_local` for a local one. It ends when the
    /// worker is dropped.
    ///
    /// ```
    /// # tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
    /// let worker = ucp::Context::new()?.shared_worker()?;
    /// tokio::spawn(worker.drive());
    /// let receive = worker.start_recv(1, vec![0; 4]);
    /// worker.connect(worker.address())?.start_send(1, vec![9; 4]).await.0?;
    /// assert_eq!(receive.await.1, [9; 4]);
    /// # Ok::<(), ucp::Error>(())
    /// # }).unwrap();
    /// ```
    pub fn drive(&self) -> impl Future<Output = Result<()>> + use<M> {
        let (core, mode) = (self.core.clone(), PhantomData::<M>);
        async move {
            // The task may move between threads only if the worker may.
            let _mode = mode;
            drive(core).await
        }
    }
}
