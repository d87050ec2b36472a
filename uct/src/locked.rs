//! The process's locked memory, which queues, regions and cached registrations share.

use std::sync::OnceLock;
use ucs::{ErrorKind, Result};

static RELIEF: OnceLock<fn() -> bool> = OnceLock::new();

/// Names the function that frees locked memory which nothing needs, and says whether there was any.
pub fn relieve_locked_memory_with(relief: fn() -> bool) {
    RELIEF.get_or_init(|| relief);
}

/// Calls `lock`, and again if memory was short and some could be freed.
pub fn lock_memory<T>(mut lock: impl FnMut() -> Result<T>) -> Result<T> {
    let relieved = || RELIEF.get().is_some_and(|relief| relief());
    match lock() {
        Err(cause) if cause.kind() == ErrorKind::Exhausted && relieved() => lock(),
        done => done,
    }
}
