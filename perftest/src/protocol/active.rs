//! Receiving active messages. The handler counts them, copies one out if asked to, and starts to
//! fetch one whose data is still at the sender.

use super::buffer::Registered;
use super::messages::{Inbox, check_length};
use super::side::Side;
use crate::input::Spec;
use crate::measure::{Bytes, Round, mismatch};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use ucp::{Message, Mode, RegionPart, Request, Result};

/// What the handler leaves for the test's loop: a fetch under way, or what was wrong.
type Chore<M> = Result<Request<usize, RegionPart, M>>;

/// Only the worker's thread uses this. It is `Sync` because a shared worker asks that of a handler,
/// and its counts are loaded and stored, never locked.
pub struct Handler<M: Mode> {
    /// How many messages it has seen, which is the number of the next.
    seen: AtomicU64,
    /// The place of the next message.
    index: AtomicUsize,
    has_chores: AtomicBool,
    chores: Mutex<VecDeque<Chore<M>>>,
    buffer: Registered,
    size: usize,
    /// Under `--verify`, what every header must be.
    header: Option<Vec<u8>>,
    copies: bool,
}

impl<M: Mode> Handler<M> {
    pub fn new(side: &Side<M>, spec: &Spec) -> Result<Self> {
        Ok(Self {
            seen: 0.into(),
            index: 0.into(),
            has_chores: false.into(),
            chores: Mutex::default(),
            buffer: Registered::new(side.worker.context(), spec)?,
            size: spec.size,
            header: spec.verify.then(|| side.header.clone()),
            copies: spec.verify || spec.copy_out,
        })
    }

    /// What the worker calls with each message.
    pub fn hook(self: Arc<Self>) -> impl FnMut(&mut Message<'_, M>) {
        move |message| {
            self.seen.store(self.seen.load(Relaxed) + 1, Relaxed);
            if self.copies || message.data().len() != self.size {
                self.keep(message);
            }
        }
    }

    #[inline(never)]
    fn keep(&self, message: &mut Message<'_, M>) {
        let (Registered { region, parts }, size) = (&self.buffer, self.size);
        let index = self.index.load(Relaxed) % parts.len();
        self.index.store(index + 1, Relaxed);
        let wanted = self.header.as_ref();
        let chore = if wanted.is_some_and(|wanted| wanted != message.header()) {
            Err(mismatch("an active message's header has changed"))
        } else if let Some(rendezvous) = message.rendezvous() {
            Ok(rendezvous.start_recv(parts[index].clone()))
        } else if let Err(cause) = check_length(message.data().len(), size)
            .and_then(|()| region.write(index * size, message.data()))
        {
            Err(cause)
        } else {
            return;
        };
        self.chores.lock().push_back(chore);
        self.has_chores.store(true, Relaxed);
    }
}

impl<M: Mode> Inbox<M> for Arc<Handler<M>> {
    fn prepare(&mut self) {
        self.index.store(0, Relaxed);
    }

    /// Waits for the data of all messages up to it, too.
    #[inline(always)]
    fn receive(&mut self, side: &Side<M>, _: &Round, number: u64) -> Result<()> {
        loop {
            side.wait(|| self.seen.load(Relaxed) > number || self.has_chores.load(Relaxed))?;
            if !self.has_chores.load(Relaxed) {
                return Ok(());
            }
            let oldest = self.chores.lock().pop_front();
            match oldest {
                None => self.has_chores.store(false, Relaxed),
                Some(fetch) => check_length(fetch?.wait().0?, self.size)?,
            }
        }
    }

    fn receive_all(&mut self, side: &Side<M>, round: &Round) -> Result<()> {
        self.receive(side, round, round.end - 1)
    }

    fn contents(&self) -> &impl Bytes {
        &self.buffer.region
    }
}
