//! The helper's way into a worker, and the owner's way back.
//!
//! The helper leaves the lock with no bias, so the owner's next call takes the slow way in and finds
//! the notes below. The fast way knows nothing of the helper.

use super::lock::{Held, Lock};
use super::{Guard, Worker};
use crate::context::{Context, warn_of_no_helper};
use crate::helper::{Absentee, Helper, Post, Turn};
use crate::worker::Core;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use ucs::{Result, error, log};

/// The helper is at the lock, or has it.
const BORROWING: u8 = 1;
/// It has taken a turn since the owner's last call.
const STOOD_IN: u8 = 2;
/// It found the owner inside. An owner whose calls never poll is nearly always there, and so takes
/// the helper's turn itself at its next one.
const SUMMONED: u8 = 4;

pub(super) struct Help {
    post: Option<Post>,
    notes: AtomicU8,
    /// What its turns have logged. Only the holder of the worker's lock uses it.
    lines: Cell<log::Held>,
}

impl Help {
    pub fn new(context: &Context, core: &Core) -> Self {
        let post = context.0.helper.as_ref().ok().and_then(|_| {
            let helper = Helper::get(core.net.address().identity.host.network);
            let post = helper
                .and_then(|helper| Post::new(helper, core.signs.clone(), core.sleep.set.clone()));
            post.inspect_err(warn_of_no_helper).ok()
        });
        let (notes, lines) = Default::default();
        Self { post, notes, lines }
    }

    pub fn is_there(&self) -> bool {
        self.post.is_some()
    }

    /// Returns once the helper has let go of the worker for good.
    pub fn dismiss(&self) {
        self.post.iter().for_each(Post::dismiss);
    }
}

/// Says why the context's workers have no helper thread.
pub fn check_helper(context: &Context) -> Result<()> {
    context.0.helper.as_ref().map(drop).map_err(Clone::clone)
}

/// Says why the context's workers make no single-copy reads of their user's other processes.
pub fn check_single_copy(context: &Context) -> Result<()> {
    match context.settings().single_copy {
        true => uct::check_single_copy(),
        false => Err(error!(
            Unsupported,
            "UCX_SINGLE_COPY=n, or UCX_TLS leaves cma out"
        )),
    }
}

impl Absentee for Worker {
    fn turn(&self, arm: bool) -> Turn {
        let notes = &self.help.notes;
        notes.fetch_or(BORROWING | SUMMONED, SeqCst);
        let turn = self.lock.borrow().map(|_held| {
            notes.store(BORROWING | STOOD_IN, SeqCst);
            let guard = Guard {
                worker: self,
                _held,
            };
            let mut attended = self.waiters.led.get();
            guard.visit(|core| attended |= core.sleep.has_sleepers());
            if attended {
                return Turn::Attended;
            }
            let mut lines = self.help.lines.take();
            let turn = lines.during(|| guard.stand_in(arm));
            self.help.lines.set(lines);
            turn
        });
        notes.fetch_and(!BORROWING, SeqCst);
        turn.unwrap_or(Turn::Refused)
    }
}

impl Guard<'_> {
    fn stand_in(&self, arm: bool) -> Turn {
        // A panic has ended the worker, which is what its owner will hear.
        let turn = catch_unwind(AssertUnwindSafe(|| self.enter(|core| core.stand_in(arm))));
        turn.ok().flatten().unwrap_or(Turn::Saturated)
    }
}

impl Worker {
    /// Lets the helper thread move bytes for it, if its context has one.
    ///
    /// # Safety
    /// From now on it does not move, and is only shared, until [`Guard::shut_down`].
    pub unsafe fn accept_help(&self) {
        if let Some(post) = &self.help.post {
            // SAFETY: shutting down dismisses the helper.
            unsafe { post.fill((self as &dyn Absentee).into()) };
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn lock_unbiased(&self) -> Held<'_> {
        let notes = &self.help.notes;
        if notes.load(SeqCst) != 0 && self.is_inherited() {
            return self.lock_inherited();
        }
        let _held = self.lock.lock_unbiased();
        if notes.load(SeqCst) & !BORROWING == 0 || !_held.is_outermost() {
            return _held;
        }
        let (found, guard) = (
            notes.fetch_and(BORROWING, SeqCst),
            Guard {
                worker: self,
                _held,
            },
        );
        if let (STOOD_IN, Some(post)) = (found & STOOD_IN, &self.help.post) {
            post.owner_returns();
            self.help.lines.take().release();
        }
        if found & SUMMONED != 0 {
            guard.stand_in(false);
        }
        guard._held
    }

    /// A forked child may drop what it has inherited. If the helper was in its midst, the lock will
    /// never be free and the core must never be entered.
    fn lock_inherited(&self) -> Held<'_> {
        static SUBSTITUTE: LazyLock<Lock> = LazyLock::new(|| Lock::new(true, false));
        if self.help.notes.load(SeqCst) & BORROWING == 0 {
            return self.lock.lock_unbiased();
        }
        let held = SUBSTITUTE.lock_unbiased();
        self.busy.set(true);
        held
    }
}
