//! One worker as the helper keeps it. Whoever holds its state may call the worker, so a worker that
//! has been dismissed is never touched again.

use super::Helper;
use super::policy::{Cause, Hearing, Policy, Turn};
use super::thread::{Agenda, Task};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;
use ucs::Result;
use ucs::clock::{MICROSECOND, cycles, is_older};
use ucs::event::EventSet;
use ucs::slab::Handle;
use ucs::sync::lock;
use uct::Board;

/// An owner that has not polled for this long is away. One that the helper has only displaced from
/// its CPU has polled more recently.
const AWAY_AFTER: u64 = 50 * MICROSECOND;

/// A worker whose owner may be away.
pub(crate) trait Absentee: Sync {
    /// Takes a turn in the owner's place, without waiting. If that finds nothing, it may `arm` the lanes.
    fn turn(&self, arm: bool) -> Turn;
}

/// What a worker shows to those who do not hold its lock.
#[derive(Clone)]
pub(crate) struct Signs {
    /// When its owner last polled and found nothing, in cycles.
    idle_at: Arc<AtomicU64>,
    pub board: Option<Arc<Board>>,
}

impl Signs {
    pub fn new(board: Option<Arc<Board>>) -> Self {
        let idle_at = Arc::default();
        Self { idle_at, board }
    }

    #[inline(always)]
    pub fn show_idle(&self, now: u64) {
        self.idle_at.store(now, Relaxed);
        if let Some(board) = &self.board {
            board.show_idle(now);
        }
    }
}

struct Worker(NonNull<dyn Absentee>);

// SAFETY: an absentee is `Sync`.
unsafe impl Send for Worker {}

struct State {
    worker: Option<Worker>,
    policy: Policy,
    /// What the agenda has been told.
    hearing: Hearing,
    due: Option<Instant>,
}

struct Duty {
    id: Handle,
    signs: Signs,
    events: Arc<EventSet>,
    state: Mutex<State>,
}

impl Duty {
    /// Each set of descriptors, and the hearing that is for it.
    fn sets(&self) -> impl Iterator<Item = (&EventSet, Hearing)> {
        let board = self.signs.board.iter();
        let nudges = board.map(|it| (&**it.nudges(), Hearing::Nudges));
        nudges.chain([(&*self.events, Hearing::Everything)])
    }

    /// Makes the agenda follow the policy.
    fn obey(&self, state: &mut State, agenda: &Agenda) {
        let (old, new) = (state.hearing, state.policy.hearing);
        for (set, hearing) in self.sets().filter(|it| (it.1 == old) != (it.1 == new)) {
            agenda.hear(set, self.id, hearing == new);
        }
        state.hearing = new;
        if let Some(board) = &self.signs.board {
            board.listen(new == Hearing::Nudges);
        }
        let due = state.policy.pause.map(|pause| agenda.after(pause));
        let due = due.map(|due| state.due.map_or(due, |old| old.min(due)));
        agenda.reschedule(self.id, std::mem::replace(&mut state.due, due), due);
    }
}

impl Task for Duty {
    fn run(&self, agenda: &Agenda, due: Option<Instant>) {
        let state = &mut *lock(&self.state);
        let Some(Worker(worker)) = state.worker else {
            return;
        };
        let cause = match due {
            // The owner has set another time meanwhile.
            Some(_) if due != state.due => return,
            Some(_) => {
                state.due = None;
                let polled = !is_older(self.signs.idle_at.load(Relaxed), AWAY_AFTER, cycles());
                Cause::Timer { polled }
            }
            None => Cause::Event,
        };
        // SAFETY: the worker is valid until it is dismissed, which waits for the state.
        let worker = unsafe { worker.as_ref() };
        let turn = |arm| worker.turn(arm);
        state.policy.look(cause, Instant::now, turn);
        self.obey(state, agenda);
    }
}

/// A worker's place with a helper.
pub(crate) struct Post {
    duty: Arc<Duty>,
    helper: Arc<Helper>,
}

impl Post {
    /// A place for a worker whose descriptors are in `events`.
    pub fn new(helper: Arc<Helper>, signs: Signs, events: Arc<EventSet>) -> Result<Self> {
        let state = State {
            worker: None,
            policy: Policy::new(),
            hearing: Hearing::Nothing,
            due: None,
        };
        let duty = Arc::new_cyclic(|duty: &Weak<Duty>| Duty {
            id: helper.agenda.add(duty.clone()),
            signs,
            events,
            state: state.into(),
        });
        let post = Self { duty, helper };
        let add = |(set, _)| post.helper.agenda.add_set(set, post.duty.id);
        let added = post.duty.sets().try_for_each(add);
        added.inspect_err(|_| post.dismiss()).map(|()| post)
    }

    /// Lets the helper serve `worker`.
    ///
    /// # Safety
    /// The worker stays valid, and is only shared, until [`Post::dismiss`].
    pub unsafe fn fill(&self, worker: NonNull<dyn Absentee>) {
        let state = &mut *lock(&self.duty.state);
        state.worker = Some(Worker(worker));
        self.duty.obey(state, &self.helper.agenda);
    }

    /// The owner has entered the worker after the helper.
    pub fn owner_returns(&self) {
        let (state, agenda) = (&mut *lock(&self.duty.state), &self.helper.agenda);
        if state.worker.is_some() {
            state.policy.owner_returns(Instant::now());
            // A look that was planned for an absent owner is called off.
            agenda.reschedule(self.duty.id, state.due.take(), None);
            self.duty.obey(state, agenda);
        }
    }

    /// Returns once the helper has let go of the worker for good. Doing it twice is harmless.
    pub fn dismiss(&self) {
        let (state, agenda) = (&mut *lock(&self.duty.state), &self.helper.agenda);
        (state.worker, state.policy.hearing, state.policy.pause) = (None, Hearing::Nothing, None);
        self.duty.obey(state, agenda);
        agenda.remove(self.duty.id, self.duty.sets().map(|(set, _)| set));
    }
}
