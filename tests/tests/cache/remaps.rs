//! The ways in which a program comes to have other pages at the same address.

use crate::Source;
use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_PRIVATE, PROT_READ, PROT_WRITE};
use std::ptr::null_mut;

pub const PAGE: usize = 4096;
/// Of every buffer here.
pub const LEN: usize = 16 * PAGE;

/// Private memory, at `at` if that is not null and `flags` allow. Null if there is none.
pub fn map(at: *mut u8, len: usize, flags: i32) -> *mut u8 {
    let (rights, flags) = (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags);
    // SAFETY: the tests name only addresses that they own.
    let start = unsafe { libc::mmap(at.cast(), len, rights, flags, -1, 0) };
    if start == libc::MAP_FAILED {
        null_mut()
    } else {
        start.cast()
    }
}

pub fn unmap(source: Source, start: *mut u8, len: usize) {
    source.announce(start, len);
    // SAFETY: the tests unmap only what they have mapped.
    assert_eq!(unsafe { libc::syscall(libc::SYS_munmap, start, len) }, 0);
}

fn fresh() -> *mut u8 {
    map(null_mut(), LEN, 0)
}

fn map_again(at: *mut u8, len: usize) {
    assert_eq!(map(at, len, MAP_FIXED_NOREPLACE), at);
}

/// # Safety
/// Both are mappings of the caller's.
unsafe fn move_onto(from: *mut u8, to: *mut u8) {
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: the caller gives both up.
    let moved = unsafe { libc::mremap(from.cast(), LEN, LEN, flags, to) };
    assert_eq!(moved, to.cast());
}

pub struct Remap {
    pub name: &'static str,
    /// Makes a buffer.
    pub make: unsafe fn() -> *mut u8,
    /// Gives it other pages.
    pub replace: unsafe fn(Source, *mut u8),
    /// Whether only invalidation keeps it right.
    pub needs_events: bool,
}

const fn remap(
    name: &'static str,
    make: unsafe fn() -> *mut u8,
    replace: unsafe fn(Source, *mut u8),
) -> Remap {
    Remap {
        name,
        make,
        replace,
        needs_events: true,
    }
}

// SAFETY: each touches only the buffer that its own `make` has returned, and what it makes itself.
pub const REMAPS: [Remap; 11] = unsafe {
    [
        remap(
            "free and malloc",
            || {
                libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
                libc::malloc(4 << 20).cast()
            },
            |source, at| {
                source.announce(at, 4 << 20);
                libc::free(at.cast());
                assert_eq!(libc::malloc(4 << 20), at.cast());
            },
        ),
        remap("munmap", fresh, |source, at| {
            unmap(source, at, LEN);
            map_again(at, LEN);
        }),
        remap("munmap of one page", fresh, |source, at| {
            unmap(source, at.add(PAGE), PAGE);
            map_again(at.add(PAGE), PAGE);
        }),
        remap("mremap away", fresh, |source, at| {
            source.announce(at, LEN);
            move_onto(at, fresh());
            map_again(at, LEN);
        }),
        remap("mremap onto it", fresh, |source, at| {
            source.announce(at, LEN);
            move_onto(fresh(), at);
        }),
        remap(
            "mremap of the larger mapping that holds it",
            || map(null_mut(), 4 * LEN, 0).add(LEN),
            |source, at| {
                source.announce(at.sub(LEN), 4 * LEN);
                let (to, flags) = (
                    map(null_mut(), 8 * LEN, 0),
                    libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED,
                );
                assert_eq!(
                    libc::mremap(at.sub(LEN).cast(), 4 * LEN, 8 * LEN, flags, to),
                    to.cast()
                );
                map_again(at, LEN);
            },
        ),
        remap("MAP_FIXED", fresh, |source, at| {
            source.announce(at, LEN);
            assert_eq!(map(at, LEN, MAP_FIXED), at);
        }),
        remap("MADV_DONTNEED", fresh, |source, at| {
            source.announce(at, LEN);
            assert_eq!(libc::madvise(at.cast(), LEN, libc::MADV_DONTNEED), 0);
        }),
        remap(
            "brk",
            || {
                let start = libc::sbrk(2 * LEN as isize).cast::<u8>();
                start.add(start.align_offset(PAGE))
            },
            |source, at| {
                let end = libc::sbrk(0);
                source.announce(at, end.addr() - at.addr());
                assert_eq!([libc::brk(at.cast()), libc::brk(end)], [0, 0]);
            },
        ),
        Remap {
            needs_events: false,
            // The child shares the pages until this process ends, so a write here would copy them.
            ..remap("fork", fresh, |_, _| {
                if libc::fork() == 0 {
                    libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                    libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0);
                    libc::sleep(120);
                    libc::_exit(0);
                }
            })
        },
        Remap {
            needs_events: false,
            ..remap(
                "a hole in shared memory",
                || {
                    libc::mmap(
                        null_mut(),
                        LEN,
                        PROT_READ | PROT_WRITE,
                        libc::MAP_SHARED | MAP_ANONYMOUS,
                        -1,
                        0,
                    )
                    .cast()
                },
                |_, at| assert_eq!(libc::madvise(at.cast(), LEN, libc::MADV_REMOVE), 0),
            )
        },
    ]
};
