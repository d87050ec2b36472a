//! Copy routines, chosen by size and by the process's [`Tuning`].
//!
//! All allow overlap, and bytes that another thread or process is changing. On x86-64 and aarch64 every
//! access is made in assembly, which stands for relaxed atomic accesses of single bytes, so a race is defined.

use crate::settings::{Tricks, Tuning};
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering::Relaxed};

/// From here libc may use `rep movsb`, which on most CPUs is erratic on lines that another CPU wrote.
const LOOP_FROM: usize = 2 << 10;

/// How much of a range is fetched ahead of its copy. The CPU's own prefetcher does the rest better.
pub(crate) const PREFETCH: usize = 1024;

static TRICKS: AtomicU16 = AtomicU16::new(0);
static STREAM_FROM: AtomicUsize = AtomicUsize::new(usize::MAX);

/// Chooses the routines for the whole process, since a view belongs to no context.
pub fn tune_copies(tuning: Tuning) {
    TRICKS.store(tuning.tricks.bits(), Relaxed);
    STREAM_FROM.store(tuning.stream_from, Relaxed);
}

/// A unit of copying. Its accesses are opaque to the compiler, which may therefore neither repeat
/// nor omit one on the assumption that nobody else writes the bytes.
trait Unit: Copy {
    /// # Safety
    /// `from` is readable for the unit's size. It need not be aligned.
    unsafe fn load(from: *const u8) -> Self;

    /// # Safety
    /// `to` is writable for the unit's size. It need not be aligned.
    unsafe fn store(self, to: *mut u8);
}

/// Rust's volatile accesses must be aligned. Wrapping them in a packed type works anywhere, but
/// takes a detour through the stack.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod volatile {
    #[derive(Clone, Copy)]
    #[repr(C, packed)]
    struct Unaligned<T>(T);

    impl<T: Copy> super::Unit for T {
        #[inline(always)]
        unsafe fn load(from: *const u8) -> Self {
            // SAFETY: the caller vouches that `from` is readable.
            unsafe { from.cast::<Unaligned<Self>>().read_volatile().0 }
        }

        #[inline(always)]
        unsafe fn store(self, to: *mut u8) {
            // SAFETY: the caller vouches that `to` is writable.
            unsafe { to.cast::<Unaligned<Self>>().write_volatile(Unaligned(self)) }
        }
    }
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! units {
    ($($type:ty: $class:ident, $load:literal, $store:literal;)+) => {$(
        impl Unit for $type {
            #[inline(always)]
            unsafe fn load(from: *const u8) -> Self {
                let value;
                // SAFETY: the caller vouches that `from` is readable.
                unsafe { std::arch::asm!($load, lateout($class) value, in(reg) from, options(nostack, preserves_flags, readonly)) };
                value
            }

            #[inline(always)]
            unsafe fn store(self, to: *mut u8) {
                // SAFETY: the caller vouches that `to` is writable.
                unsafe { std::arch::asm!($store, in($class) self, in(reg) to, options(nostack, preserves_flags)) };
            }
        }
    )+};
}

#[cfg(target_arch = "x86_64")]
type Sixteen = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
type Sixteen = std::arch::aarch64::uint8x16_t;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
type Sixteen = u128;

#[cfg(target_arch = "aarch64")]
units! {
    u8: reg, "ldrb {0:w}, [{1}]", "strb {0:w}, [{1}]";
    u16: reg, "ldrh {0:w}, [{1}]", "strh {0:w}, [{1}]";
    u32: reg, "ldr {0:w}, [{1}]", "str {0:w}, [{1}]";
    u64: reg, "ldr {0}, [{1}]", "str {0}, [{1}]";
    Sixteen: vreg, "ldr {0:q}, [{1}]", "str {0:q}, [{1}]";
}

#[cfg(target_arch = "x86_64")]
units! {
    u8: reg_byte, "mov {0}, [{1}]", "mov [{1}], {0}";
    u16: reg, "mov {0:x}, [{1}]", "mov [{1}], {0:x}";
    u32: reg, "mov {0:e}, [{1}]", "mov [{1}], {0:e}";
    u64: reg, "mov {0}, [{1}]", "mov [{1}], {0}";
    Sixteen: xmm_reg, "movups {0}, [{1}]", "movups [{1}], {0}";
}

/// libc's routine, called so that the compiler cannot take it for a copy of its own, which must not race.
///
/// # Safety
/// As [`bytes`].
#[inline(always)]
unsafe fn memmove(from: *const u8, to: *mut u8, len: usize) {
    let routine: unsafe extern "C" fn(_, _, _) -> _ = libc::memmove;
    // SAFETY: the call follows the C convention, and the caller vouches for both ranges.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("call {}", in(reg) routine, in("rdi") to, in("rsi") from, in("rdx") len, clobber_abi("C"));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("blr {}", in(reg) routine, in("x0") to, in("x1") from, in("x2") len, clobber_abi("C"));
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        std::hint::black_box(routine)(to.cast(), from.cast(), len);
    }
}

/// Whether a transfer of `len` bytes goes past the cache.
#[inline]
pub fn outgrows_cache(len: usize) -> bool {
    len >= STREAM_FROM.load(Relaxed)
}

/// Hints that the cache line at `place`, which need not be valid, is about to be written.
#[inline(always)]
pub fn prefetch_for_write(place: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault, and CPUs that lack this one pass over it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) place.addr(), options(nostack, preserves_flags, nomem));
    }
    let _ = place;
}

/// Hints that the first lines of `len` bytes at `start` are about to be read.
#[inline(always)]
pub(crate) fn prefetch(start: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for at in (0..len.min(PREFETCH)).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch cannot fault.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(at).cast()) };
    }
    let _ = (start, len);
}

/// Copies `size_of::<T>()` to twice as many bytes, as a first and a last `T`.
///
/// # Safety
/// As [`bytes`], with `len` in that range.
#[inline(always)]
unsafe fn ends<T: Unit>(from: *const u8, to: *mut u8, len: usize) {
    let last = len - size_of::<T>();
    // SAFETY: every access lies within the first `len` bytes.
    unsafe {
        let head = T::load(from);
        // Storing a word twice could undo the answer of a peer that saw the first store.
        if last == 0 {
            return head.store(to);
        }
        let tail = T::load(from.add(last));
        head.store(to);
        tail.store(to.add(last));
    }
}

/// Where the bytes of a long copy have been, or are to go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    /// Another CPU may have just used them.
    Shared,
    /// None has, and they may outgrow the cache.
    Private,
    /// They are to be left in memory, not in this CPU's cache.
    PastCache,
    /// The same, for a caller that follows several such copies with one [`end_streaming`].
    Streaming,
}

/// Orders the copies that went past the cache before what follows.
#[inline]
pub(crate) fn end_streaming() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has it.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// # Safety
/// `from` must be readable and `to` writable for `len` bytes.
#[inline(always)]
pub(crate) unsafe fn bytes(from: *const u8, to: *mut u8, len: usize, usage: Use) {
    // SAFETY: each arm gets a length in its range, for which the caller vouches for both pointers.
    unsafe {
        match len {
            8..=16 => ends::<u64>(from, to, len),
            LOOP_FROM.. => long(from, to, len, usage),
            33.. => memmove(from, to, len),
            17..=32 => ends::<Sixteen>(from, to, len),
            4..=7 => ends::<u32>(from, to, len),
            2..=3 => ends::<u16>(from, to, len),
            1 => ends::<u8>(from, to, len),
            0 => {}
        }
    }
}

/// # Safety
/// As [`bytes`], with `len` at least [`LOOP_FROM`].
#[inline(never)]
unsafe fn long(from: *const u8, to: *mut u8, len: usize, usage: Use) {
    let tricks = Tricks::from_bits_retain(TRICKS.load(Relaxed));
    let (loops, streams) = match usage {
        Use::Shared => (tricks.contains(Tricks::LOOP_SHARED), false),
        Use::Private if !outgrows_cache(len) => (tricks.contains(Tricks::LOOP_PRIVATE), false),
        Use::Private | Use::PastCache | Use::Streaming => (true, true),
    };
    // SAFETY: the caller vouches for both ranges, and the loop runs only with AVX2 and no overlap.
    unsafe {
        match loops && from.addr().abs_diff(to.addr()) >= len {
            #[cfg(target_arch = "x86_64")]
            true if is_x86_feature_detected!("avx2") => match streams {
                true => x86::copy::<true>(from, to, len),
                false => x86::copy::<false>(from, to, len),
            },
            _ => memmove(from, to, len),
        }
    }
    if streams && usage != Use::Streaming {
        end_streaming();
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::{asm, x86_64::*};

    const STEP: usize = 128;

    /// # Safety
    /// The CPU has AVX2, and the ranges are valid, apart and longer than 64 bytes.
    #[target_feature(enable = "avx2")]
    pub unsafe fn copy<const STREAM: bool>(from: *const u8, to: *mut u8, len: usize) {
        let mut at = to.addr().wrapping_neg() % 64;
        // SAFETY: every access is below `len`, and the vector stores are aligned by the choice of `at`.
        unsafe {
            super::memmove(from, to, at);
            while at + STEP <= len {
                macro_rules! step {
                    ($store:literal) => {
                        asm!(
                            "vmovdqu {a}, [{from}+{at}]", "vmovdqu {b}, [{from}+{at}+32]",
                            "vmovdqu {c}, [{from}+{at}+64]", "vmovdqu {d}, [{from}+{at}+96]",
                            concat!($store, " [{to}+{at}], {a}"), concat!($store, " [{to}+{at}+32], {b}"),
                            concat!($store, " [{to}+{at}+64], {c}"), concat!($store, " [{to}+{at}+96], {d}"),
                            from = in(reg) from, to = in(reg) to, at = in(reg) at,
                            a = out(ymm_reg) _, b = out(ymm_reg) _, c = out(ymm_reg) _, d = out(ymm_reg) _,
                            options(nostack, preserves_flags),
                        )
                    };
                }
                match STREAM {
                    true => step!("vmovntdq"),
                    false => step!("vmovdqa"),
                }
                at += STEP;
            }
            // Without this, libc's SSE instructions would pay for the upper halves.
            _mm256_zeroupper();
            super::memmove(from.add(at), to.add(at), len - at);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::ViewMut;

    #[test]
    fn every_routine_copies_exactly_its_range() {
        let source: Vec<u8> = (0..(8 << 20) + 200).map(|i| (i % 251) as u8).collect();
        let mut settings = crate::Settings::default();
        for tuning in ["none", "loop_private,stream=8M"] {
            settings.set("TUNING", tuning).unwrap();
            super::tune_copies(settings.tuning.unwrap());
            let lens = (0..70).chain([2047, 2048, 2049, 5000, (8 << 20) + 77]);
            for (len, shift) in lens.flat_map(|len| [0, 1, 33].map(|shift| (len, shift))) {
                let (mut target, from) = (vec![0xff; len + 70], &source[3..3 + len]);
                ViewMut::from(&mut target[shift..]).stream_from(from.into());
                let copied: Vec<_> = target.drain(shift..shift + len).collect();
                assert!(copied == from, "{len} bytes at {shift}");
                assert!(target.iter().all(|&byte| byte == 0xff));
            }
        }
    }

    #[test]
    fn overlapping_ranges_copy_as_if_buffered() {
        for len in [3, 12, 30, 100, 9000] {
            let mut bytes: Vec<u8> = (0..len + 1).map(|i| i as u8).collect();
            let mut expected = bytes.clone();
            expected.copy_within(..len, 1);
            let all = ViewMut::from(&mut bytes[..]);
            all.skip(1).copy_from(all.view());
            assert_eq!(bytes, expected);
        }
    }
}
