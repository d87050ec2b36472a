//! A shared receive queue: a linked list of entries, each of which names one buffer for good.
//!
//! The device follows an entry's link as it takes the entry. So the last of the list, whose link is
//! not known yet, is not posted.

use super::barrier;
use super::library::Mlx5;
use crate::verbs::sys;
use ucs::{Result, error};

/// `struct mlx5dv_srq`.
#[repr(C)]
struct Facts {
    entries: *mut Entry,
    record: *mut u32,
    size: u32,
    head: u32,
    tail: u32,
    unused: [u64; 2],
}

#[repr(C)]
struct Entry {
    /// The second is the index of the next entry.
    link: [u16; 8],
    length_and_key: [u32; 2],
    address: u64,
}

pub(in crate::verbs) struct ReceiveRing {
    entries: *mut Entry,
    record: *mut u32,
    last: u32,
    posted: u16,
}

// SAFETY: the memory belongs to the queue, which any one thread may use.
unsafe impl Send for ReceiveRing {}

impl ReceiveRing {
    /// Takes over a new queue for this many buffers. Entry 0 starts out as the list's last.
    ///
    /// # Safety
    /// The queue outlives the ring's use.
    pub unsafe fn new(mlx5: &Mlx5, queue: *mut sys::ibv_srq, buffers: u32) -> Result<Self> {
        // SAFETY: the queue is live, and those are its facts.
        let facts: Facts = unsafe { mlx5.inspect(Mlx5::RECEIVES, queue) }?;
        let (size, head, tail) = (facts.size, facts.head, facts.tail);
        if size as usize != size_of::<Entry>() || head != 0 || tail + 1 < buffers {
            let what = format!("the entries {head} to {tail}, of {size} bytes");
            return Err(error!(
                Unsupported,
                "libmlx5 made a receive queue of {what}"
            ));
        }
        Ok(Self {
            entries: facts.entries,
            record: facts.record,
            last: 0,
            posted: 0,
        })
    }

    /// Gives a new buffer its entry, and adds that to the list.
    ///
    /// # Safety
    /// The buffer is one of those that the ring was made for, and stays registered while the queue lives.
    pub unsafe fn add(&mut self, buffer: u32, piece: sys::ibv_sge) {
        // SAFETY: the caller's promise. The device does not have the entry yet.
        unsafe {
            let entry = self.entries.add(buffer as usize);
            (*entry).length_and_key = [piece.length, piece.lkey].map(u32::to_be);
            (*entry).address = piece.addr.to_be();
        }
        if buffer != 0 {
            // SAFETY: it is new.
            unsafe { self.append(buffer) };
        }
    }

    /// # Safety
    /// The buffer has been added, and is not in the list.
    #[inline(always)]
    pub unsafe fn append(&mut self, buffer: u32) {
        // SAFETY: the last entry exists, and the device does not have it.
        unsafe { (*self.entries.add(self.last as usize)).link[1] = (buffer as u16).to_be() };
        (self.last, self.posted) = (buffer, self.posted.wrapping_add(1));
    }

    /// Lets the device take what has been appended.
    #[inline(always)]
    pub fn publish(&mut self) {
        // The device must find the links written, and must not overwrite a message that is being read.
        barrier::hand_back();
        // SAFETY: the queue outlives the ring's use.
        unsafe { self.record.write_volatile(u32::from(self.posted).to_be()) };
    }
}
