//! A peer's region: put, get and atomics.

use super::request::{Pending, Request, nothing};
use super::{Destination, Endpoint, Local, Mode, OwnedDestination, OwnedSource, Source};
use crate::raw::{self, Buffer, Get, Key, MoveBlocks, Outcome, Place, Put, WordAtomic};
use crate::{AtomicOp, Blocks, Choice, Operation, Result, Rights};
use std::array::from_fn;
use uct::{Atomic, Wide};

mod sealed {
    pub trait Bits: Copy {
        fn widen(self) -> u64;
        fn narrow(bits: u64) -> Self;
    }
}

/// An integer that atomics work on: `u32`, `u64`, `i32` or `i64`.
pub trait Word: sealed::Bits {}

macro_rules! words {
    ($($word:ty),+) => {$(
        impl Word for $word {}
        impl sealed::Bits for $word {
            #[inline(always)]
            fn widen(self) -> u64 {
                self as u64
            }

            #[inline(always)]
            fn narrow(bits: u64) -> Self {
                bits as Self
            }
        }
    )+};
}
words!(u32, u64, i32, i64);

#[inline(always)]
pub(super) fn word_atomic<W: Word>(op: Option<AtomicOp>, operand: W, compare: W) -> WordAtomic {
    WordAtomic {
        op,
        wide: size_of::<W>() == 8,
        operand: operand.widen(),
        compare: compare.widen(),
    }
}

#[inline(always)]
pub(super) fn old_word<W: Word>(done: &Outcome) -> W {
    W::narrow(done.value)
}

fn wide<const N: usize>(words: [u64; N]) -> Wide {
    const {
        assert!(
            N == 1 || N == 2 || N == 4,
            "a masked atomic has 1, 2 or 4 words"
        )
    };
    from_fn(|i| words.get(i).copied().unwrap_or(0))
}

/// A peer's region, reached through one endpoint. Offsets count from the start of its key.
///
/// An access that is out of bounds, misaligned or beyond the key's rights fails, and changes
/// nothing. Accesses are in no order unless a [fence](Endpoint::fence) or flush lies between them.
/// User memory, and any memory over TCP, is served by the owner's worker or its helper thread.
#[derive(derive_more::Debug)]
#[debug("RemoteRegion({} bytes at {:#x})", self.len(), self.base())]
pub struct RemoteRegion<M: Mode = Local> {
    pub(super) endpoint: Endpoint<M>,
    key: Key,
}

impl<M: Mode> Clone for RemoteRegion<M> {
    fn clone(&self) -> Self {
        let (endpoint, key) = (self.endpoint.clone(), self.key.clone());
        Self { endpoint, key }
    }
}

impl<M: Mode> Endpoint<M> {
    /// Opens the peer's region with its [key](crate::Region::key). It does not wait for the peer.
    pub fn unpack(&self, key: &[u8]) -> Result<RemoteRegion<M>> {
        Ok(RemoteRegion {
            key: self.core.lock().unpack(self.id, key)?,
            endpoint: self.clone(),
        })
    }
}

impl<M: Mode> RemoteRegion<M> {
    /// Its endpoint.
    pub fn endpoint(&self) -> &Endpoint<M> {
        &self.endpoint
    }

    /// How many bytes the key opens.
    pub fn len(&self) -> usize {
        self.key.size()
    }

    /// Whether it opens none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The address of its first byte in the owner's process.
    pub fn base(&self) -> u64 {
        self.key.base()
    }

    /// What the key allows.
    pub fn rights(&self) -> Rights {
        self.key.rights()
    }

    /// The lane and protocol that a put, get or atomic of `len` bytes will use. On RDMA lanes a
    /// buffer inside a region may take zcopy sooner. On `shm` a get may be a single-copy read instead.
    pub fn choice(&self, operation: Operation, len: usize) -> Result<Choice> {
        let guard = self.endpoint.core.lock();
        guard.choice(self.endpoint.id, Some(&self.key), operation, len)
    }

    /// An offset that wraps comes out as itself when the key's base is taken off again.
    #[inline(always)]
    fn at(&self, offset: usize) -> Place<'_> {
        let (endpoint, key) = (self.endpoint.id, &self.key);
        let address = key.base().wrapping_add(offset as u64);
        Place {
            endpoint,
            key,
            address,
        }
    }

    #[inline(always)]
    pub(super) fn putting(&self, offset: usize, data: Buffer, notify: Option<u32>) -> Put<'_> {
        let at = self.at(offset);
        Put { at, data, notify }
    }

    #[inline(always)]
    pub(super) fn getting(&self, offset: usize, into: Buffer) -> Get<'_> {
        let at = self.at(offset);
        Get { at, into }
    }

    pub(super) fn moving<'a>(
        &'a self,
        operation: Operation,
        blocks: &'a Blocks,
        local: Buffer,
    ) -> MoveBlocks<'a> {
        let (at, blocks) = (self.at(0), (operation, blocks));
        MoveBlocks { at, blocks, local }
    }

    #[inline(always)]
    pub(super) fn fetching(&self, offset: usize, word: WordAtomic) -> raw::Atomic<'_> {
        let (at, reply) = (self.at(offset), Some(Buffer::EMPTY));
        raw::Atomic { at, word, reply }
    }

    /// Writes `data` at `offset`. On return the buffer is free; a flush says that the bytes are there.
    #[inline(always)]
    pub fn put<'a>(&self, offset: usize, data: impl Into<Source<'a>>) -> Result<()> {
        let put = self.putting(offset, data.into().raw(), None);
        self.endpoint.run(put).map(drop)
    }

    /// As [`RemoteRegion::put`]; once all of it is visible, the peer's worker gets `value` as a
    /// [`Notification`](crate::Notification). An endpoint's notifications keep their order.
    pub fn put_notify<'a>(
        &self,
        offset: usize,
        data: impl Into<Source<'a>>,
        value: u32,
    ) -> Result<()> {
        let put = self.putting(offset, data.into().raw(), Some(value));
        self.endpoint.run(put).map(drop)
    }

    /// Fills `into` from `offset`.
    #[inline(always)]
    pub fn get<'a>(&self, offset: usize, into: impl Into<Destination<'a>>) -> Result<()> {
        let get = self.getting(offset, into.into().raw());
        self.endpoint.run(get).map(drop)
    }

    /// Begins a [`RemoteRegion::put`].
    #[inline]
    pub fn start_put<B: OwnedSource>(&self, offset: usize, data: B) -> Request<(), B, M> {
        Request::sending(&self.endpoint.core, data, |guard, data| {
            guard.start(self.putting(offset, data, None))
        })
    }

    /// Begins a [`RemoteRegion::put_notify`].
    pub fn start_put_notify<B: OwnedSource>(
        &self,
        offset: usize,
        data: B,
        value: u32,
    ) -> Request<(), B, M> {
        Request::sending(&self.endpoint.core, data, |guard, data| {
            guard.start(self.putting(offset, data, Some(value)))
        })
    }

    /// Begins a [`RemoteRegion::get`].
    #[inline]
    pub fn start_get<B: OwnedDestination>(&self, offset: usize, into: B) -> Request<(), B, M> {
        Request::filling(&self.endpoint.core, into, nothing, |guard, into| {
            guard.start(self.getting(offset, into))
        })
    }

    /// Writes many [`Blocks`] of `data`, which is in one piece, as one [`RemoteRegion::put`].
    pub fn put_blocks<'a>(&self, blocks: &Blocks, data: impl Into<Source<'a>>) -> Result<()> {
        let put = self.moving(Operation::Put, blocks, data.into().raw());
        self.endpoint.run(put).map(drop)
    }

    /// Fills many [`Blocks`] of `into`, which is in one piece, as one [`RemoteRegion::get`].
    pub fn get_blocks<'a>(&self, blocks: &Blocks, into: impl Into<Destination<'a>>) -> Result<()> {
        let get = self.moving(Operation::Get, blocks, into.into().raw());
        self.endpoint.run(get).map(drop)
    }

    /// Begins a [`RemoteRegion::put_blocks`]. Dropping the request lets it run on.
    pub fn start_put_blocks<B: OwnedSource>(&self, blocks: &Blocks, data: B) -> Request<(), B, M> {
        Request::sending(&self.endpoint.core, data, |guard, data| {
            guard.start(self.moving(Operation::Put, blocks, data))
        })
    }

    /// Begins a [`RemoteRegion::get_blocks`]. Dropping the request cancels it only if it has not begun.
    pub fn start_get_blocks<B: OwnedDestination>(
        &self,
        blocks: &Blocks,
        into: B,
    ) -> Request<(), B, M> {
        Request::filling(&self.endpoint.core, into, nothing, |guard, into| {
            guard.start(self.moving(Operation::Get, blocks, into))
        })
    }

    /// Applies `op` to the word at `offset` without fetching it, and never waits. It may still be
    /// queued on return: a flush sees it through, and reports its failure.
    #[inline(always)]
    pub fn apply<W: Word>(&self, offset: usize, op: AtomicOp, operand: W) -> Result<()> {
        let (at, word) = (self.at(offset), word_atomic(Some(op), operand, operand));
        let reply = None;
        let atomic = raw::Atomic { at, word, reply };
        self.endpoint.core.lock().start(atomic).detached()
    }

    /// Applies `op` to the word at `offset`, and returns what it held before.
    ///
    /// ```
    /// # let context = ucp::Context::new()?;
    /// # let (region, worker) = (context.allocate(8)?, context.worker()?);
    /// # let remote = worker.connect(worker.address())?.unpack(&region.key())?;
    /// assert_eq!(remote.fetch(0, ucp::AtomicOp::Add, 5u64)?, 0);
    /// assert_eq!(remote.compare_swap(0, 5u64, 9)?, 5);
    /// # Ok::<(), ucp::Error>(())
    /// ```
    #[inline(always)]
    pub fn fetch<W: Word>(&self, offset: usize, op: AtomicOp, operand: W) -> Result<W> {
        let atomic = self.fetching(offset, word_atomic(Some(op), operand, operand));
        self.endpoint.run(atomic).map(|done| old_word(&done))
    }

    /// Stores `new` if the word at `offset` holds `expected`, and returns what it held before.
    #[inline(always)]
    pub fn compare_swap<W: Word>(&self, offset: usize, expected: W, new: W) -> Result<W> {
        let atomic = self.fetching(offset, word_atomic(None, new, expected));
        self.endpoint.run(atomic).map(|done| old_word(&done))
    }

    fn start_word<W: Word>(&self, offset: usize, atomic: WordAtomic) -> Pending<W, M> {
        let old = |done: &Outcome, _: &_| old_word(done);
        Pending::fetching(&self.endpoint.core, 0, old, |guard, _| {
            guard.start(self.fetching(offset, atomic))
        })
    }

    /// Begins a [`RemoteRegion::fetch`].
    pub fn start_fetch<W: Word>(&self, offset: usize, op: AtomicOp, operand: W) -> Pending<W, M> {
        self.start_word(offset, word_atomic(Some(op), operand, operand))
    }

    /// Begins a [`RemoteRegion::compare_swap`].
    pub fn start_compare_swap<W: Word>(&self, offset: usize, expected: W, new: W) -> Pending<W, M> {
        self.start_word(offset, word_atomic(None, new, expected))
    }

    fn start_masked<const N: usize>(&self, offset: usize, atomic: Atomic) -> Pending<[u64; N], M> {
        let old = |_: &_, old: &Vec<u8>| from_fn(|i| u64::from_ne_bytes(old.as_chunks().0[i]));
        Pending::fetching(&self.endpoint.core, 8 * N, old, |guard, reply| {
            guard.masked_atomic(self.at(offset), atomic, reply)
        })
    }

    /// On 1, 2 or 4 words at an address aligned to their whole size: if the bits under
    /// `compare_mask` equal `compare`'s, replaces those under `swap_mask` with `swap`'s. Returns the
    /// old words. Words are in memory order and host byte order.
    ///
    /// On a `cpu` region one word is atomic against every 32- and 64-bit atomic. Two and four words
    /// are atomic against each other only, and are served by the owner's worker. On a `device`
    /// region they need a NIC that has proved the width, and are `Unsupported` otherwise.
    pub fn masked_compare_swap<const N: usize>(
        &self,
        offset: usize,
        compare: [u64; N],
        compare_mask: [u64; N],
        swap: [u64; N],
        swap_mask: [u64; N],
    ) -> Result<[u64; N]> {
        self.start_masked_compare_swap(offset, compare, compare_mask, swap, swap_mask)
            .wait()
    }

    /// Adds `addend` field by field, and returns the old words. A set bit of `boundaries` is the top
    /// of a field, whose carry is dropped; the first word is the least significant. Otherwise as
    /// [`RemoteRegion::masked_compare_swap`].
    pub fn masked_fetch_add<const N: usize>(
        &self,
        offset: usize,
        addend: [u64; N],
        boundaries: [u64; N],
    ) -> Result<[u64; N]> {
        self.start_masked_fetch_add(offset, addend, boundaries)
            .wait()
    }

    /// Begins a [`RemoteRegion::masked_compare_swap`].
    pub fn start_masked_compare_swap<const N: usize>(
        &self,
        offset: usize,
        compare: [u64; N],
        compare_mask: [u64; N],
        swap: [u64; N],
        swap_mask: [u64; N],
    ) -> Pending<[u64; N], M> {
        let atomic = Atomic::MaskedCompareSwap {
            width: 8 * N,
            compare: wide(compare),
            compare_mask: wide(compare_mask),
            swap: wide(swap),
            swap_mask: wide(swap_mask),
        };
        self.start_masked(offset, atomic)
    }

    /// Begins a [`RemoteRegion::masked_fetch_add`].
    pub fn start_masked_fetch_add<const N: usize>(
        &self,
        offset: usize,
        addend: [u64; N],
        boundaries: [u64; N],
    ) -> Pending<[u64; N], M> {
        let atomic = Atomic::MaskedAdd {
            width: 8 * N,
            addend: wide(addend),
            boundaries: wide(boundaries),
        };
        self.start_masked(offset, atomic)
    }
}
