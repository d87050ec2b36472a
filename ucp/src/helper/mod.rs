//! The helper thread, which moves bytes for workers that nobody is calling.
//!
//! It knows a worker only as a [`Post`]: something that takes a [`Turn`], and descriptors to sleep
//! on. [`policy`] decides when it looks at each, and [`thread`] is its loop.

mod policy;
mod post;
mod thread;

pub(crate) use policy::Turn;
pub(crate) use post::{Absentee, Post, Signs};

use parking_lot::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use thread::Agenda;
use ucs::Result;

/// The thread of this process and network namespace. It ends when the last holder lets go.
pub(crate) struct Helper {
    agenda: Arc<Agenda>,
    thread: Option<JoinHandle<()>>,
    pid: u32,
    /// Its sockets would be made there.
    network: u64,
}

/// The helpers of one process.
struct Helpers(u32, Mutex<Vec<Weak<Helper>>>);

/// A forked child starts a list of its own, since its parent's may have been locked.
fn helpers() -> &'static Mutex<Vec<Weak<Helper>>> {
    static LATEST: AtomicPtr<Helpers> = AtomicPtr::new(std::ptr::null_mut());
    let pid = std::process::id();
    loop {
        let latest = LATEST.load(Ordering::Acquire);
        // SAFETY: it is null, or was leaked below.
        if let Some(Helpers(_, list)) = unsafe { latest.as_ref() }.filter(|it| it.0 == pid) {
            return list;
        }
        let new = Box::leak(Box::new(Helpers(pid, Mutex::default())));
        _ = LATEST.compare_exchange(latest, new, Ordering::Release, Ordering::Relaxed);
    }
}

impl Helper {
    /// The helper for the calling thread, which is in the network namespace `network`.
    pub fn get(network: u64) -> Result<Arc<Self>> {
        let mut helpers = helpers().lock();
        helpers.retain(|helper| helper.strong_count() > 0);
        let mut running = helpers.iter().filter_map(Weak::upgrade);
        if let Some(helper) = running.find(|helper| helper.network == network) {
            return Ok(helper);
        }
        let agenda = Arc::new(Agenda::new()?);
        let helper = Arc::new(Self {
            thread: Some(thread::spawn(agenda.clone())?),
            agenda,
            pid: std::process::id(),
            network,
        });
        helpers.push(Arc::downgrade(&helper));
        Ok(helper)
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        match self.thread.take() {
            Some(thread) if self.pid == std::process::id() => {
                self.agenda.stop();
                _ = thread.join();
            }
            // A forked child has no such thread.
            thread => std::mem::forget(thread),
        }
    }
}
