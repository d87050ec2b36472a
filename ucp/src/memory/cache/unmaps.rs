//! The process's log of unmapped ranges, which every cache reads at its own pace.
//!
//! It is written from inside `malloc` and `munmap`, so writing takes no lock and allocates nothing.
//! A reader that has missed a range, or finds one half written, is told that everything has gone.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};

const SLOTS: usize = 1024;
const EVERYTHING: Range<usize> = 0..usize::MAX;
/// In place of a slot's number.
const WRITING: u64 = u64::MAX;

/// `number` counts from one.
struct Slot {
    number: AtomicU64,
    start: AtomicUsize,
    end: AtomicUsize,
}

static LOG: [Slot; SLOTS] = [const {
    Slot {
        number: AtomicU64::new(0),
        start: AtomicUsize::new(0),
        end: AtomicUsize::new(0),
    }
}; SLOTS];
static COUNT: AtomicU64 = AtomicU64::new(0);

/// Says that these bytes are about to lose their pages, or have. It may be called from anywhere.
pub fn announce_unmap(start: usize, len: usize) {
    let index = COUNT.fetch_add(1, SeqCst);
    let slot = &LOG[index as usize % SLOTS];
    // A writer that is a whole lap behind may still be in the slot. Its number will not be ours.
    if slot.number.swap(WRITING, SeqCst) != WRITING {
        slot.start.store(start, SeqCst);
        slot.end.store(start.saturating_add(len), SeqCst);
        slot.number.store(index + 1, SeqCst);
    }
}

/// How many ranges have been announced.
#[inline]
pub(super) fn count() -> u64 {
    COUNT.load(SeqCst)
}

/// The ranges with these indices.
pub(super) fn read(indices: Range<u64>) -> impl Iterator<Item = Range<usize>> {
    // The first is one that has been overwritten, if any has.
    let first = indices
        .start
        .max(indices.end.saturating_sub(SLOTS as u64 + 1));
    (first..indices.end).map(|index| {
        let slot = &LOG[index as usize % SLOTS];
        let whole = || slot.number.load(SeqCst) == index + 1;
        let range = whole().then(|| slot.start.load(SeqCst)..slot.end.load(SeqCst));
        range.filter(|_| whole()).unwrap_or(EVERYTHING)
    })
}

const UNPROMISED: u8 = 0;
const PROMISED: u8 = 1;
/// A context holds the [`Promise`].
const HELD: u8 = 2;
static PROMISE: AtomicU8 = AtomicU8::new(UNPROMISED);

/// Says whether the program will [announce](announce_unmap) all memory before it loses its pages.
/// It is believed only during the life of the next context to be made, since Open MPI never takes it back.
pub fn promise_unmaps(promised: bool) {
    match promised {
        true => _ = PROMISE.compare_exchange(UNPROMISED, PROMISED, SeqCst, SeqCst),
        false => PROMISE.store(UNPROMISED, SeqCst),
    }
    // Nothing may have watched what was cached on the program's word.
    announce_unmap(EVERYTHING.start, EVERYTHING.end);
}

#[inline]
pub(super) fn are_promised() -> bool {
    PROMISE.load(SeqCst) == HELD
}

/// Ends the promise when it is dropped.
pub(crate) struct Promise(());

impl Promise {
    /// The promise, if there is one that no context holds.
    pub fn take() -> Option<Self> {
        let taken = PROMISE.compare_exchange(PROMISED, HELD, SeqCst, SeqCst);
        taken.ok().map(|_| Self(()))
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        promise_unmaps(false);
    }
}
