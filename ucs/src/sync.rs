//! Locks a mutex whose data stays usable after a panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Takes the lock, even if a holder has panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
