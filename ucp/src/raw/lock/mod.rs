//! The lock of every worker: re-entrant, and biased to one thread.
//!
//! A thread holds it for as long as the depth of its seat is above zero. The thread with the bias
//! raises that depth with a plain store, and checks with a plain load that it still has the bias. Any
//! other thread pays: it takes the bias away, makes every thread of the process pass a barrier, and
//! waits for the holder to leave. From then on the lock changes hands under a mutex, until one thread
//! has it for long enough to get the bias.
//!
//! The helper only [borrows](Lock::borrow) it: it never waits, and never gets the bias.
//!
//! Each biased thread has a seat of its own, since it may still write there after it has lost the bias.

#[cfg_attr(all(test, loom), path = "tests.rs")]
mod system;

use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, PoisonError};
use system::{AtomicPtr, AtomicUsize, Mutex};

struct Seat {
    /// Zero in the common one.
    thread: usize,
    depth: AtomicUsize,
}

fn seat(thread: usize) -> Arc<Seat> {
    let depth = AtomicUsize::new(0);
    Arc::new(Seat { thread, depth })
}

fn pointer(seat: &Arc<Seat>) -> *mut Seat {
    Arc::as_ptr(seat).cast_mut()
}

/// The seat of whoever holds the lock without the bias. It also stands for no bias.
const COMMON: usize = 0;

struct Handover {
    /// They last as long as the lock.
    seats: Vec<Arc<Seat>>,
    /// The thread that came last, and how often in a row.
    streak: (usize, u32),
    /// The thread that has lost the bias and may not know it yet, or zero.
    unaware: usize,
}

pub(super) struct Lock {
    bias: AtomicPtr<Seat>,
    /// The seat of the present holder, or else of the last.
    holder: AtomicPtr<Seat>,
    /// That holder's thread.
    thread: AtomicUsize,
    handover: Mutex<Handover>,
    /// Whether threads may ask for it at the same time.
    contended: bool,
}

/// One level of holding the lock, on this thread.
pub(super) struct Held<'a>(&'a Seat, PhantomData<*const ()>);

impl<'a> Held<'a> {
    #[inline(always)]
    fn enter(seat: &'a Seat) -> Self {
        // Release: whoever sees this depth sees the holder's thread too.
        seat.depth.store(seat.depth.load(Relaxed) + 1, Release);
        Self(seat, PhantomData)
    }

    /// Whether this thread holds the lock at no other level.
    pub fn is_outermost(&self) -> bool {
        self.0.depth.load(Relaxed) == 1
    }
}

impl Drop for Held<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // Release: pairs with the load of the next holder.
        self.0.depth.store(self.0.depth.load(Relaxed) - 1, Release);
    }
}

impl Lock {
    /// Unless it is `shared`, its users must never overlap, and the bias follows them for free. Only
    /// one that is `helped` may be borrowed.
    pub fn new(shared: bool, helped: bool) -> Self {
        let contended = shared || (helped && !system::has_heavy_barrier());
        let seats = vec![seat(0)];
        let nobody = pointer(&seats[COMMON]);
        // The thread that makes it gets the bias.
        let streak = (system::thread(), system::STREAK);
        Self {
            bias: AtomicPtr::new(nobody),
            holder: AtomicPtr::new(nobody),
            thread: AtomicUsize::new(0),
            handover: Mutex::new(Handover {
                seats,
                streak,
                unaware: 0,
            }),
            contended,
        }
    }

    #[inline(always)]
    fn seat<'a>(&'a self, pointer: &AtomicPtr<Seat>) -> &'a Seat {
        // SAFETY: both pointers name only our seats, which are never dropped before us. Acquire:
        // pairs with the stores in `take_over`.
        unsafe { &*pointer.load(Acquire) }
    }

    /// The lock, if this thread has the bias. It calls nothing.
    #[inline(always)]
    pub fn lock_biased(&self) -> Option<Held<'_>> {
        let seat = self.seat(&self.bias);
        let held = system::is_thread(&seat.thread).then(|| Held::enter(seat))?;
        // Either we see that the bias is gone, or whoever took it sees our depth.
        system::light_barrier();
        std::ptr::eq(self.seat(&self.bias), seat).then_some(held)
    }

    fn own_seat(&self) -> Option<&Seat> {
        let seat = self.seat(&self.holder);
        let owner = || {
            if seat.thread == 0 {
                self.thread.load(Relaxed)
            } else {
                seat.thread
            }
        };
        (seat.depth.load(Acquire) > 0 && owner() == system::thread()).then_some(seat)
    }

    /// Whether this thread holds it.
    pub fn is_held(&self) -> bool {
        self.own_seat().is_some()
    }

    /// The lock, whoever has the bias.
    pub fn lock_unbiased(&self) -> Held<'_> {
        self.own_seat()
            .map_or_else(|| self.take_over(), Held::enter)
    }

    fn remove_bias(&self, handover: &mut Handover) {
        let thread = self.seat(&self.bias).thread;
        if thread != 0 {
            handover.unaware = thread;
            self.bias.store(pointer(&handover.seats[COMMON]), Release);
        }
    }

    fn is_free(&self) -> bool {
        self.seat(&self.holder).depth.load(Acquire) == 0
    }

    /// The lock, if nobody holds it or waits for it. Either way the next thread to ask for it finds
    /// no bias, unless it is getting that just now.
    pub fn borrow(&self) -> Option<Held<'_>> {
        let mut handover = self.handover.try_lock().ok()?;
        self.remove_bias(&mut handover);
        // The first look only spares the barrier.
        (self.is_free() && (handover.unaware == 0 || system::try_heavy_barrier().is_ok()))
            .then_some(())?;
        handover.unaware = 0;
        self.is_free().then_some(())?;
        self.thread.store(system::thread(), Relaxed);
        self.holder.store(pointer(&handover.seats[COMMON]), Release);
        Some(Held::enter(self.seat(&self.holder)))
    }

    fn take_over(&self) -> Held<'_> {
        let mut handover = self.handover.lock().unwrap_or_else(PoisonError::into_inner);
        self.remove_bias(&mut handover);
        let (
            Handover {
                seats,
                streak,
                unaware,
            },
            thread,
        ) = (&mut *handover, system::thread());
        if ![0, thread].contains(&std::mem::take(unaware)) && self.contended {
            system::heavy_barrier();
        }
        system::wait_until(|| self.is_free());
        *streak = (
            thread,
            if streak.0 == thread {
                streak.1.saturating_add(1)
            } else {
                0
            },
        );
        let biased = !self.contended || (streak.1 >= system::STREAK && system::has_heavy_barrier());
        let owner = if biased { thread } else { 0 };
        let index = seats
            .iter()
            .position(|seat| seat.thread == owner)
            .unwrap_or(seats.len());
        seats.extend((index == seats.len()).then(|| seat(thread)));
        self.thread.store(thread, Relaxed);
        self.holder.store(pointer(&seats[index]), Release);
        if biased {
            self.bias.store(pointer(&seats[index]), Release);
        }
        Held::enter(self.seat(&self.holder))
    }
}
