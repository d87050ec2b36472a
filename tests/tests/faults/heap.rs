//! An allocator that counts what is in use, and can refuse large blocks as a full machine would.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub struct Heap {
    pub in_use: AtomicUsize,
    pub largest: AtomicUsize,
}

#[global_allocator]
pub static HEAP: Heap = Heap {
    in_use: AtomicUsize::new(0),
    largest: AtomicUsize::new(usize::MAX),
};

// SAFETY: every block comes from the system's allocator and goes back to it, with the same layout.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() > self.largest.load(Relaxed) {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promise.
        let block = unsafe { System.alloc(layout) };
        if !block.is_null() {
            self.in_use.fetch_add(layout.size(), Relaxed);
        }
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.in_use.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}
