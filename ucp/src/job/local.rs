//! This rank's own part of a symmetric array, to compute on in place.

use super::{Pod, Symmetric};
use bytemuck::{bytes_of, bytes_of_mut, cast};
use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use ucs::ViewMut;

/// An element that peers may access at any time. Like a `Cell`, it is copied in and out and never
/// borrowed. What a peer is putting meanwhile may show in part.
#[repr(transparent)]
#[derive(derive_more::Debug)]
#[debug("Element")]
pub struct Element<T>(UnsafeCell<T>);

// SAFETY: every access is atomic, as a whole or byte by byte, and any bits are a `T`.
unsafe impl<T: Pod + Send> Sync for Element<T> {}

impl<T: Pod> Element<T> {
    /// Its size if that is its alignment too, in which case it may be one word.
    const WORD: usize = size_of::<T>() * (size_of::<T>() == align_of::<T>()) as usize;

    #[inline(always)]
    fn view(&self) -> ViewMut<'_> {
        // SAFETY: it is writable through the cell, and no reference to the value exists.
        unsafe { ViewMut::from_raw(self.0.get().cast(), size_of::<T>()) }
    }

    /// Its value.
    #[inline(always)]
    pub fn get(&self) -> T {
        match Self::WORD {
            // SAFETY: it has the size and the alignment of that atomic.
            4 => cast(unsafe { AtomicU32::from_ptr(self.0.get().cast()) }.load(Relaxed)),
            // SAFETY: the same.
            8 => cast(unsafe { AtomicU64::from_ptr(self.0.get().cast()) }.load(Relaxed)),
            _ => {
                let mut value = T::zeroed();
                ViewMut::from(bytes_of_mut(&mut value)).copy_from(self.view().view());
                value
            }
        }
    }

    /// Stores a value.
    #[inline(always)]
    pub fn set(&self, value: T) {
        match Self::WORD {
            // SAFETY: as in `get`.
            4 => unsafe { AtomicU32::from_ptr(self.0.get().cast()) }.store(cast(value), Relaxed),
            // SAFETY: the same.
            8 => unsafe { AtomicU64::from_ptr(self.0.get().cast()) }.store(cast(value), Relaxed),
            _ => _ = self.view().copy_from(bytes_of(&value).into()),
        }
    }
}

impl<T: Pod> Symmetric<T> {
    /// This rank's array, to compute on in place, from any thread. A collective, a message or a signal
    /// orders that with the accesses of peers.
    ///
    /// ```
    /// # let job = ucp::job::Job::builder().or_local(1).join()?;
    /// let array = job.allocate::<f64>(3)?;
    /// array.local().iter().for_each(|element| element.set(element.get() + 0.5));
    /// assert_eq!(array.to_vec(), [0.5; 3]);
    /// # Ok::<(), ucp::Error>(())
    /// ```
    ///
    /// It cannot outlast the array:
    ///
    /// ```compile_fail,E0505
    /// # fn f(array: ucp::job::Symmetric<f64>) {
    /// let elements = array.local();
    /// array.release();
    /// elements[0].set(1.0);
    /// # }
    /// ```
    pub fn local(&self) -> &[Element<T>] {
        const {
            assert!(
                align_of::<T>() <= 4096,
                "an element must not be aligned beyond a page"
            )
        };
        // SAFETY: the region starts a page, holds so many elements, and lasts as long as `self`.
        unsafe { std::slice::from_raw_parts(self.region().as_ptr().cast(), self.len()) }
    }
}
