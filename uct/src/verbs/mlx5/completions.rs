//! A completion queue's ring. Its entries have 128 bytes, so that they can hold a message of 64.

use super::barrier;
use super::library::Mlx5;
use crate::verbs::completions::{Completion, Receive};
use crate::verbs::sys::{self, ibv_wc_status as Status};
use std::ptr::NonNull;
use ucs::slab::Handle;
use ucs::{Result, error};

/// The kinds of entry. A request that has succeeded has kind 0.
const WRITE_WITH_IMMEDIATE: u8 = 1;
const SEND_WITH_IMMEDIATE: u8 = 3;
const SEND_FAILED: u8 = 13;
const RECEIVE_FAILED: u8 = 14;
/// The message is at the start of the entry's second half, or of its first.
const HOLDS_32: u8 = 4;
const HOLDS_64: u8 = 8;
/// It flips on each lap.
const OWNER: u8 = 1;
/// Queue-pair numbers and the count of entries taken have 24 bits.
const LOW_24: u32 = 0xff_ffff;

/// `struct mlx5dv_cq`.
#[repr(C)]
struct Facts {
    entries: *mut Entry,
    records: *mut u32,
    count: u32,
    size: u32,
    page: *mut u64,
    number: u32,
    unused: u64,
}

#[repr(C)]
struct Entry {
    long_message: [u8; 64],
    short_message: [u8; 32],
    user_index: u32,
    immediate: u32,
    application: u32,
    len: u32,
    /// The last byte is a failure's syndrome.
    time: [u8; 8],
    pair: u32,
    /// The entry of the receive queue, or the first block of the request.
    index: u16,
    signature: u8,
    /// The kind in the upper half, and flags in the lower.
    kind: u8,
}
static_assertions::assert_eq_size!(Entry, [u8; 128]);

pub(in crate::verbs) struct CompletionRing {
    entries: *mut Entry,
    /// One less than their number, which is a power of two.
    mask: u32,
    /// The logarithm of that number.
    order: u32,
    /// How many have been taken.
    next: u32,
    /// The record of how many have been taken, and that of the arming.
    records: *mut u32,
    doorbell: *mut u64,
    number: u32,
    /// How many events there have been.
    pub events: u32,
}

// SAFETY: the memory belongs to the queue, which any one thread may use.
unsafe impl Send for CompletionRing {}

impl CompletionRing {
    pub const ENTRY: u16 = size_of::<Entry>() as u16;

    /// Takes over a queue that no queue pair uses yet.
    ///
    /// # Safety
    /// The queue outlives the ring's use.
    pub unsafe fn new(mlx5: &Mlx5, queue: *mut sys::ibv_cq) -> Result<Self> {
        // SAFETY: the queue is live, and those are its facts.
        let facts: Facts = unsafe { mlx5.inspect(Mlx5::COMPLETIONS, queue) }?;
        let (count, size) = (facts.count, facts.size);
        if size != Self::ENTRY.into() || !count.is_power_of_two() {
            let what = format!("{count} entries of {size} bytes");
            return Err(error!(
                Unsupported,
                "libmlx5 made a completion queue of {what}"
            ));
        }
        for index in 0..count as usize {
            // SAFETY: the entry exists, and the device has nothing to write yet.
            unsafe { (*facts.entries.add(index)).kind |= OWNER };
        }
        Ok(Self {
            entries: facts.entries,
            mask: count - 1,
            order: count.ilog2(),
            next: 0,
            records: facts.records,
            doorbell: facts.page.wrapping_byte_add(0x20),
            number: facts.number,
            events: 0,
        })
    }

    /// The next entry and its last byte, if the device has written it.
    #[inline(always)]
    fn peek(&self) -> Option<(*mut Entry, u8)> {
        let entry = self.entries.wrapping_add((self.next & self.mask) as usize);
        // SAFETY: the entry exists.
        let last = unsafe { (&raw const (*entry).kind).read_volatile() };
        ((last ^ self.next.wrapping_shr(self.order) as u8) & OWNER == 0).then_some((entry, last))
    }

    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.peek().is_some()
    }

    /// Takes the next completion. `name` gives the id of a request from its queue pair and, if it
    /// has failed and so may not have been signalled, its index.
    ///
    /// The entry stays as it is until it is [given back](Self::publish).
    #[inline(always)]
    pub fn take(&mut self, name: impl FnOnce(u32, Option<u16>) -> u64) -> Option<Completion> {
        let (entry, last) = self.peek()?;
        // The rest of the entry, and the data that it announces, must not be read before its owner bit.
        barrier::from_device();
        self.next = self.next.wrapping_add(1);
        // SAFETY: the device has finished the entry.
        let entry = unsafe { &*entry };
        let pair = u32::from_be(entry.pair) & LOW_24;
        if last < 1 << 4 {
            return Some(Completion::Sent(Handle::from_bits(name(pair, None))));
        }
        let (index, value) = (u16::from_be(entry.index), u32::from_le(entry.immediate));
        let buffer = index.into();
        let at = Receive { buffer, pair };
        Some(match last >> 4 {
            SEND_WITH_IMMEDIATE => {
                let held = match () {
                    _ if last & HOLDS_32 != 0 => Some(NonNull::from(&entry.short_message).cast()),
                    _ if last & HOLDS_64 != 0 => Some(NonNull::from(&entry.long_message).cast()),
                    _ => None,
                };
                Completion::Message(at, value, u32::from_be(entry.len), held)
            }
            WRITE_WITH_IMMEDIATE => Completion::Notice(at, value),
            SEND_FAILED => Completion::SendFailed(name(pair, Some(index)), status(entry)),
            _ => Completion::Spoilt(at, status(entry)),
        })
    }

    /// Gives the entries that have been taken back to the device.
    #[inline(always)]
    pub fn publish(&self) {
        // They must have been read before the device may overwrite them.
        barrier::hand_back();
        // SAFETY: the record is the queue's.
        unsafe { self.records.write_volatile((self.next & LOW_24).to_be()) };
    }

    /// Asks for an event at the next completion.
    pub fn arm(&self) {
        let arming = (self.events & 3) << 28 | self.next & LOW_24;
        let doorbell = u64::from(arming) << 32 | u64::from(self.number);
        // SAFETY: the record is the queue's, and the register its device's.
        unsafe {
            self.records.add(1).write_volatile(arming.to_be());
            // The device may check the doorbell against the record.
            barrier::drain();
            self.doorbell.write_volatile(doorbell.to_be());
        }
        // A doorbell that lingers in this CPU would leave the sleeper unwoken.
        barrier::drain();
    }
}

#[cold]
fn status(entry: &Entry) -> Status::Type {
    match entry.time[7] {
        _ if !matches!(entry.kind >> 4, SEND_FAILED | RECEIVE_FAILED) => Status::IBV_WC_SUCCESS,
        0x01 => Status::IBV_WC_LOC_LEN_ERR,
        0x02 => Status::IBV_WC_LOC_QP_OP_ERR,
        0x04 => Status::IBV_WC_LOC_PROT_ERR,
        0x05 => Status::IBV_WC_WR_FLUSH_ERR,
        0x06 => Status::IBV_WC_MW_BIND_ERR,
        0x10 => Status::IBV_WC_BAD_RESP_ERR,
        0x11 => Status::IBV_WC_LOC_ACCESS_ERR,
        0x12 => Status::IBV_WC_REM_INV_REQ_ERR,
        0x13 => Status::IBV_WC_REM_ACCESS_ERR,
        0x14 => Status::IBV_WC_REM_OP_ERR,
        0x15 => Status::IBV_WC_RETRY_EXC_ERR,
        0x16 => Status::IBV_WC_RNR_RETRY_EXC_ERR,
        0x22 => Status::IBV_WC_REM_ABORT_ERR,
        _ => Status::IBV_WC_GENERAL_ERR,
    }
}
