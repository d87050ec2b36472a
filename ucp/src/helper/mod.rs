//! The helper thread, which moves bytes for workers that nobody is calling.
//!
//! It knows a worker only as a [`Post`]: something that takes a [`Turn`], and descriptors to sleep
//! on. [`policy`] decides when it looks at each, and [`thread`] is its loop.

mod policy;
mod post;
mod thread;

pub(crate) use policy::Turn;
pub(crate) use post::{Absentee, Post, Signs};

use crate::process::PerProcess;
use parking_lot::Mutex;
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

static HELPERS: PerProcess<Mutex<Vec<Weak<Helper>>>> = PerProcess::new();

impl Helper {
    /// The helper for the calling thread, which is in the network namespace `network`.
    pub fn get(network: u64) -> Result<Arc<Self>> {
        let mut helpers = HELPERS.get().lock();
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
