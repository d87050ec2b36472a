//! Drives a worker from a tokio runtime, so that its futures sleep instead of polling.

use super::worker::Core;
use super::{Mode, Worker};
use crate::raw::{Driving, Next};
use crate::{Error, Result};
use std::marker::PhantomData;
use std::sync::Arc;
use tokio::io::{Interest, unix::AsyncFd};

async fn drive(core: Arc<Core>) -> Result<()> {
    let failed = |cause| Error::os("watch the worker from tokio", cause);
    let descriptor = core.raw.descriptor().try_clone_to_owned().map_err(failed)?;
    // SAFETY: the descriptor is owned, and is never replaced while it is registered.
    let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }
        .map_err(|cause| failed(cause.into()))?;
    let driving = Driving::new(&core.raw);
    loop {
        match driving.turn() {
            Next::Yield => tokio::task::yield_now().await,
            Next::Sleep => descriptor.readable().await.map_err(failed)?.clear_ready(),
            Next::Follow => std::future::poll_fn(|task| driving.poll_lead(task.waker())).await,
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
