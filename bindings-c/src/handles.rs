//! Objects that C holds by pointer, and that go with their worker unless they are ended before.

use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard};

/// Owns objects at fixed addresses.
pub(crate) struct Handles<T>(Mutex<HashSet<*mut T>>);

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Handles<T> {
    fn set(&self) -> MutexGuard<'_, HashSet<*mut T>> {
        ucs::sync::lock(&self.0)
    }

    pub(crate) fn add(&self, object: T) -> *mut T {
        let handle = Box::into_raw(Box::new(object));
        self.set().insert(handle);
        handle
    }

    pub(crate) fn remove(&self, handle: *mut T) -> Option<T> {
        let held = self.set().remove(&handle);
        // SAFETY: what the set held came from a box, and is taken out once.
        held.then(|| *unsafe { Box::from_raw(handle) })
    }
}

impl<T> Drop for Handles<T> {
    fn drop(&mut self) {
        for handle in self.set().drain() {
            // SAFETY: as in `remove`.
            drop(unsafe { Box::from_raw(handle) });
        }
    }
}
