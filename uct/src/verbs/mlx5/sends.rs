//! A queue pair's send ring, and its doorbell.

use super::barrier;
use super::library::Mlx5;
use super::request::{BLOCK, Blocks, Owner};
use crate::verbs::{Aim, QueuePair, Work};
use std::cell::Cell;
use std::rc::Rc;
use ucs::{Result, error};

/// The widest store that every CPU of the architecture has.
#[cfg(target_arch = "x86_64")]
type Unit = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
type Unit = std::arch::aarch64::uint64x2_t;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
type Unit = u64;

/// The half of a thread domain's doorbell register that was written last. Its queue pairs
/// share it.
#[derive(Default)]
pub(in crate::verbs) struct Register(Rc<Cell<*mut u8>>);

// SAFETY: only rings share it, and those stay with it.
unsafe impl Send for Register {}

/// `struct mlx5dv_qp`.
#[repr(C)]
struct Facts {
    records: *mut [u32; 2],
    /// The send ring and the receive ring: the start, the number of entries and their size.
    rings: [RingFacts; 2],
    register: *mut u8,
    half: u32,
    unused: [u64; 5],
}
static_assertions::assert_eq_size!(Facts, [u8; 96]);

#[repr(C)]
struct RingFacts(*mut u8, u32, u32);

pub(in crate::verbs) struct SendRing {
    pub(super) blocks: Blocks,
    owner: Owner,
    /// How many blocks have been posted.
    next: u32,
    record: *mut u32,
    register: Register,
    /// The size of half the register, or zero if it takes no whole requests (BlueFlame).
    half: usize,
}

// SAFETY: the memory belongs to the queue pair, which any one thread may use.
unsafe impl Send for SendRing {}

impl SendRing {
    /// Takes over the ring of a new pair, which has room for `depth` of the longest requests.
    ///
    /// # Safety
    /// The pair is in the thread domain of `register`, and outlives the ring's use. The ring moves
    /// to another thread only together with `register`.
    pub unsafe fn new(
        mlx5: &Mlx5,
        pair: &QueuePair,
        depth: u32,
        register: &Register,
    ) -> Result<Self> {
        // SAFETY: the pair is live, and those are its facts.
        let facts: Facts = unsafe { mlx5.inspect(Mlx5::PAIR, pair.raw()) }?;
        let (RingFacts(start, count, size), half) = (&facts.rings[0], facts.half as usize);
        let fits = (8 * depth..=1 << 15).contains(count) && count.is_power_of_two();
        if !fits || *size as usize != BLOCK || half != 0 && !half.is_power_of_two() {
            let what = format!("{count} blocks of {size} bytes, and a register of {half}");
            return Err(error!(Unsupported, "libmlx5 made a send ring of {what}"));
        }
        if register.0.get().is_null() {
            register.0.set(facts.register.map_addr(|it| it ^ half));
        }
        Ok(Self {
            blocks: Blocks::new(*start, *count),
            owner: Owner::new(pair.number()),
            next: 0,
            record: facts.records.cast::<u32>().wrapping_add(1),
            register: Register(register.0.clone()),
            half,
        })
    }

    /// Starts over, as the pair has by passing through RESET.
    pub fn restart(&mut self) {
        self.next = 0;
    }

    /// Whether the outstanding request that a completion calls `index` has asked for one.
    pub fn is_signalled(&self, index: u16) -> bool {
        // SAFETY: the pair outlives the ring's use.
        unsafe { self.blocks.is_signalled(index.into()) }
    }

    /// Writes a request and rings the doorbell.
    ///
    /// # Safety
    /// As [`QueuePair::post`].
    #[inline(always)]
    pub unsafe fn post(&mut self, work: &Work<'_>, to: Option<&Aim>, signalled: bool) {
        let (blocks, first) = (self.blocks, self.next);
        // SAFETY: the pair is not full, so its ring has room for the longest request. The record
        // and the register are its own, and a half holds the blocks that are copied to it.
        unsafe {
            let count = blocks.write((&self.owner, first), work, to, signalled);
            self.next = first.wrapping_add(count);
            // The device may read the record at any time, and then fetches the request and its data.
            barrier::to_device();
            self.record
                .write_volatile(u32::from(self.next as u16).to_be());
            // The halves take turns, so that a request never meets the rest of the one before it.
            let half = self.half;
            let register = self.register.0.get().map_addr(|it| it ^ half);
            self.register.0.set(register);
            // A device that hears the doorbell before it sees the record finds nothing to do.
            barrier::drain();
            if count as usize * BLOCK <= half {
                // With the whole request in the register, the device need not fetch it.
                for block in 0..count {
                    let from = blocks.get(first.wrapping_add(block)).cast::<Unit>();
                    let to = register.add(block as usize * BLOCK).cast::<Unit>();
                    for unit in 0..BLOCK / size_of::<Unit>() {
                        to.add(unit).write_volatile(from.add(unit).read());
                    }
                }
            } else {
                let control = blocks.get(first).cast::<u64>().read();
                register.cast::<u64>().write_volatile(control);
            }
            // Otherwise it may linger in this CPU, or be overtaken by the next one, from any thread.
            barrier::drain();
        }
    }
}
