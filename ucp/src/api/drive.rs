//! Drives a worker from an event loop, so that its futures sleep instead of polling.

use super::{Mode, Worker};
use crate::{Error, Result};
use std::io;
use std::marker::PhantomData;
use std::task::{Context, Poll};

fn unwatched(cause: io::Error) -> Error {
    Error::os("watch the worker from its event loop", cause)
}

impl<M: Mode> Worker<M> {
    /// What `drive` is to tokio, for any event loop. `poll_readable` is ready once the worker's
    /// descriptor ([`AsFd`](std::os::fd::AsFd)) is readable, by level or by edge, and otherwise
    /// sees to it that the task is woken then. With smol's `async-io`:
    ///
    /// ```
    /// # use std::os::fd::AsFd;
    /// let worker = ucp::Context::new()?.shared_worker()?;
    /// let descriptor = async_io::Async::new(worker.as_fd().try_clone_to_owned()?)?;
    /// let driver = worker.drive_with(move |task| descriptor.poll_readable(task));
    /// let driver = std::thread::spawn(|| async_io::block_on(driver));
    /// drop(worker);
    /// driver.join().unwrap()?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn drive_with<W: FnMut(&mut Context<'_>) -> Poll<io::Result<()>>>(
        &self,
        poll_readable: W,
    ) -> impl Future<Output = Result<()>> + use<M, W> {
        let (core, mode) = (self.core.clone(), PhantomData::<M>);
        async move {
            // The task may move between threads only if the worker may.
            let _mode = mode;
            core.raw.drive(poll_readable).await.map_err(unwatched)
        }
    }

    /// A task that makes progress for this worker and sleeps while it is idle. Spawn one: with
    /// `tokio::spawn` for a shared worker, and `spawn_local` for a local one. It ends when the
    /// worker is dropped. If it is dropped first, the worker's futures poll again.
    ///
    /// A handler that panics inside it loses that message, and the task goes on.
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
    #[cfg(feature = "tokio")]
    pub fn drive(&self) -> impl Future<Output = Result<()>> + use<M> {
        use tokio::io::{Interest, unix::AsyncFd};
        let (core, mode) = (self.core.clone(), PhantomData::<M>);
        async move {
            let _mode = mode;
            let owned = core.raw.descriptor().try_clone_to_owned();
            let owned = owned.map_err(unwatched)?;
            // SAFETY: the descriptor is owned, and is never replaced while it is registered.
            let descriptor = unsafe { AsyncFd::register_with_interest(owned, Interest::READABLE) };
            let descriptor = &descriptor.map_err(|cause| unwatched(cause.into()))?;
            let driven = core.raw.drive(|task| {
                let ready = descriptor.poll_read_ready(task);
                ready.map_ok(|mut it| it.clear_ready())
            });
            driven.await.map_err(unwatched)
        }
    }
}
