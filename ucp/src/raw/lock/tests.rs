//! The system as loom models it, and the lock's model tests. Both barriers are full fences, which is
//! what `membarrier` makes of the pair.

use super::{Held, Lock};
use loom::cell::UnsafeCell;
use loom::sync::atomic::{Ordering, fence};
use std::sync::Arc;

pub use loom::sync::Mutex;
pub use loom::sync::atomic::{AtomicPtr, AtomicUsize};

/// So short that a model sees the bias move.
pub const STREAK: u32 = 1;

pub fn thread() -> usize {
    static NEXT: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(1);
    loom::thread_local!(static ID: usize = NEXT.fetch_add(1, Ordering::Relaxed));
    ID.with(|id| *id)
}

pub fn is_thread(id: &usize) -> bool {
    *id == thread()
}

pub fn light_barrier() {
    fence(Ordering::SeqCst);
}

pub use light_barrier as heavy_barrier;

pub fn try_heavy_barrier() -> Result<(), ()> {
    heavy_barrier();
    Ok(())
}

pub fn has_heavy_barrier() -> bool {
    true
}

pub fn wait_until(done: impl Fn() -> bool) {
    while !done() {
        loom::thread::yield_now();
    }
}

struct Counter(Lock, UnsafeCell<usize>);

// SAFETY: the count is used only under the lock, and loom checks that.
unsafe impl Sync for Counter {}

impl Counter {
    fn lock(&self) -> Held<'_> {
        self.0
            .lock_biased()
            .unwrap_or_else(|| self.0.lock_unbiased())
    }

    /// Adds one at each level of the lock. With no levels it only borrows the lock, to write.
    fn add(&self, levels: usize) {
        if levels == 0 {
            // SAFETY: as for `Sync`.
            let write = |_: &_| self.1.with_mut(|count| unsafe { *count += 0 });
            return drop(self.0.borrow().inspect(write));
        }
        let _held = self.lock();
        assert!(self.0.is_held());
        if levels > 1 {
            self.add(levels - 1);
        }
        // SAFETY: as for `Sync`.
        self.1.with_mut(|count| unsafe { *count += 1 });
    }
}

/// Runs each plan, a list of nesting depths, on a thread. The first has the bias to begin with.
fn check(plans: &'static [&'static [usize]], preemptions: usize) {
    let shared = plans[1..]
        .iter()
        .any(|plan| plan.iter().any(|&levels| levels > 0));
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let counter = Arc::new(Counter(Lock::new(shared, true), UnsafeCell::new(0)));
        drop(counter.lock());
        assert!(counter.0.lock_biased().is_some());
        let run = |counter: &Counter, plan: &[usize]| {
            plan.iter().for_each(|&levels| counter.add(levels));
            assert!(!counter.0.is_held());
        };
        let others = plans[1..].iter().map(|&plan| {
            let counter = counter.clone();
            loom::thread::spawn(move || run(&counter, plan))
        });
        let others: Vec<_> = others.collect();
        run(&counter, plans[0]);
        others.into_iter().for_each(|other| other.join().unwrap());
        // SAFETY: the other threads have ended.
        let count = counter.1.with(|count| unsafe { *count });
        assert_eq!(count, plans.iter().copied().flatten().sum());
    });
}

#[test]
fn loom_the_bias_is_taken_from_a_holder_that_nests() {
    check(&[&[2, 1], &[2]], 4);
}

#[test]
fn loom_the_bias_moves_to_another_thread_and_back() {
    check(&[&[1, 1, 1], &[1, 1, 1]], 3);
}

#[test]
fn loom_a_thread_that_lost_the_bias_does_not_disturb_two_others() {
    check(&[&[1], &[1, 1], &[1]], 2);
}

#[test]
fn loom_the_helper_borrows_the_lock_of_an_unshared_worker() {
    check(&[&[2, 1, 1], &[0, 0]], 4);
}

#[test]
fn loom_a_bias_that_the_helper_has_removed_is_not_taken_for_settled() {
    check(&[&[1, 1], &[0], &[1]], 2);
}
