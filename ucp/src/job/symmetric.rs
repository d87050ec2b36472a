//! Symmetric memory: an array of the same length on every member of a team.

use super::peers::blame;
use super::{Pod, Team};
use crate::{AtomicOp, Pending, Region, RemoteRegion, Request, Result, Word};
use bytemuck::{cast_slice, cast_slice_mut};
use std::cell::OnceCell;
use std::marker::PhantomData;
use ucs::error;

/// One member's array.
struct Part {
    key: Vec<u8>,
    base: u64,
    remote: OnceCell<RemoteRegion>,
}

/// An array of `T` on each member of a team, which all of them reach by rank and index.
///
/// Blocking accesses have taken effect when they return; the others have after
/// [`Job::wait_all`](super::Job::wait_all). Unless the lane reaches memory by itself, an access is
/// served by its target's worker or helper thread.
///
/// Dropping it frees this rank's array at once, and later accesses to that fail.
/// [`Symmetric::release`] waits for the others first.
#[derive(derive_more::Debug)]
#[debug("Symmetric({len} elements on {team:?})")]
pub struct Symmetric<T> {
    parts: Vec<Part>,
    region: Region,
    len: usize,
    team: Team,
    element: PhantomData<T>,
}

impl Team {
    /// A zeroed array of `len` elements on every member. All must ask for the same, and if one of
    /// them cannot allocate it, all fail.
    pub fn allocate<T: Pod>(&self, len: usize) -> Result<Symmetric<T>> {
        const { assert!(size_of::<T>() > 0, "an element must have a size") };
        let context = self.peers.worker.context();
        let region = context.allocate(len.saturating_mul(size_of::<T>()));
        let outcome = match &region {
            Ok(region) => Ok((region.key(), region.as_ptr().addr() as u64)),
            Err(cause) => Err(cause.to_string()),
        };
        let shape = (len, size_of::<T>());
        let outcomes = self.all_gather(&(shape, outcome))?;
        let (region, mut parts) = (region?, Vec::new());
        for (&rank, ((count, size), outcome)) in self.ranks().iter().zip(outcomes) {
            if (count, size) != shape {
                return Err(error!(
                    InvalidInput,
                    "rank {rank} allocates {count} elements of {size} bytes, and this one {len} of {}",
                    shape.1
                ));
            }
            let failed = |cause| error!(Exhausted, "rank {rank}: {cause}");
            let ((key, base), remote) = (outcome.map_err(failed)?, OnceCell::new());
            parts.push(Part { key, base, remote });
        }
        Ok(Symmetric {
            parts,
            region,
            len,
            team: self.clone(),
            element: PhantomData,
        })
    }
}

impl<T: Pod> Symmetric<T> {
    /// How many elements each member has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The team that shares it.
    pub fn team(&self) -> &Team {
        &self.team
    }

    /// This rank's array as bytes.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// The array of `rank` as bytes, for [scopes](crate::Scope) and the rest of the API.
    #[inline]
    pub fn remote(&self, rank: usize) -> Result<&RemoteRegion> {
        let part = &self.parts[self.team.place_of(rank)?];
        if let Some(remote) = part.remote.get() {
            return Ok(remote);
        }
        let remote = self.team.peers.endpoint(rank)?.unpack(&part.key);
        let remote = remote.map_err(blame(rank))?;
        Ok(part.remote.get_or_init(|| remote))
    }

    /// The byte offset of `count` elements at `index`.
    #[inline]
    pub(super) fn offset(&self, index: usize, count: usize) -> Result<usize> {
        let len = self.len;
        if index > len || count > len - index {
            return Err(error!(
                OutOfBounds,
                "{count} elements at index {index} lie outside the array of {len}"
            ));
        }
        Ok(index * size_of::<T>())
    }

    #[inline]
    fn access<R>(
        &self,
        rank: usize,
        index: usize,
        count: usize,
        access: impl FnOnce(&RemoteRegion, usize) -> Result<R>,
    ) -> Result<R> {
        access(self.remote(rank)?, self.offset(index, count)?).map_err(blame(rank))
    }

    /// Copies out of this rank's array. A put that is under way may show in part.
    pub fn read(&self, index: usize, into: &mut [T]) -> Result<()> {
        let offset = self.offset(index, into.len())?;
        self.region.read(offset, cast_slice_mut(into))
    }

    /// Copies into this rank's array.
    pub fn write(&self, index: usize, data: &[T]) -> Result<()> {
        let offset = self.offset(index, data.len())?;
        self.region.write(offset, cast_slice(data))
    }

    /// A copy of this rank's array.
    pub fn to_vec(&self) -> Vec<T> {
        bytemuck::pod_collect_to_vec(&self.region.to_vec())
    }

    /// Writes `data` at `index` of the array of `rank`, and waits until it is there.
    #[inline]
    pub fn put(&self, rank: usize, index: usize, data: &[T]) -> Result<()> {
        self.access(rank, index, data.len(), |remote, offset| {
            remote.put(offset, cast_slice::<T, u8>(data))?;
            remote.endpoint().flush()
        })
    }

    /// Fills `into` from `index` of the array of `rank`.
    #[inline]
    pub fn get(&self, rank: usize, index: usize, into: &mut [T]) -> Result<()> {
        self.access(rank, index, into.len(), |remote, offset| {
            remote.get(offset, cast_slice_mut::<T, u8>(into))
        })
    }

    /// Begins a [`Symmetric::put`] of a copy of `data`. It waits only while 1024 others are
    /// outstanding. [`Symmetric::scatter`] needs no copy.
    pub fn start_put(&self, rank: usize, index: usize, data: &[T]) -> Result<()> {
        let put = self.access(rank, index, data.len(), |remote, offset| {
            Ok(remote.start_put(offset, cast_slice::<T, u8>(data).to_vec()))
        })?;
        self.team.peers.keep_put(rank, put)
    }

    /// Begins a [`Symmetric::get`] of `count` elements.
    pub fn start_get(&self, rank: usize, index: usize, count: usize) -> Result<Reading<T>> {
        self.access(rank, index, count, |remote, offset| {
            Ok(Reading {
                rank,
                get: remote.start_get(offset, vec![0; count * size_of::<T>()]),
                element: PhantomData,
            })
        })
    }

    /// Puts each `(rank, index, data)`, with all in flight at once, and waits until they are there.
    pub fn scatter<'a>(
        &self,
        puts: impl IntoIterator<Item = (usize, usize, &'a [T])>,
    ) -> Result<()> {
        let puts = self.locate(puts)?;
        self.team.peers.worker.scope(|scope| {
            for &(remote, offset, data) in &puts {
                scope.put(remote, offset, cast_slice::<T, u8>(data))?;
            }
            let mut runs = puts.chunk_by(|one, next| std::ptr::eq(one.0, next.0));
            runs.try_for_each(|run| scope.flush(run[0].0.endpoint()))
        })
    }

    /// Puts `data` at `index` on each of `ranks`, as [`Symmetric::scatter`] does.
    pub fn multicast(
        &self,
        ranks: impl IntoIterator<Item = usize>,
        index: usize,
        data: &[T],
    ) -> Result<()> {
        self.scatter(ranks.into_iter().map(|rank| (rank, index, data)))
    }

    /// Gets each `(rank, index, into)`, with all in flight at once.
    pub fn gather<'a>(
        &self,
        gets: impl IntoIterator<Item = (usize, usize, &'a mut [T])>,
    ) -> Result<()> {
        let gets = self.locate(gets)?;
        self.team.peers.worker.scope(|scope| {
            gets.into_iter().try_for_each(|(remote, offset, into)| {
                scope.get(remote, offset, cast_slice_mut::<T, u8>(into))
            })
        })
    }

    /// Checks a whole batch before any of it moves.
    fn locate<B: AsRef<[T]>>(
        &self,
        batch: impl IntoIterator<Item = (usize, usize, B)>,
    ) -> Result<Vec<(&RemoteRegion, usize, B)>> {
        let locate = |(rank, index, buffer): (_, _, B)| {
            let offset = self.offset(index, buffer.as_ref().len())?;
            Ok((self.remote(rank)?, offset, buffer))
        };
        batch.into_iter().map(locate).collect()
    }

    /// The address, in the process of `rank`, of the byte that is at `local` in this rank's array.
    pub fn remote_address(&self, rank: usize, local: *const T) -> Result<u64> {
        let base = self.parts[self.team.place_of(rank)?].base;
        let offset = self.within(self.region.as_ptr().addr() as u64, local.addr() as u64)?;
        Ok(base.wrapping_add(offset as u64))
    }

    /// The reverse of [`Symmetric::remote_address`].
    pub fn local_address(&self, rank: usize, remote: u64) -> Result<*mut T> {
        let offset = self.within(self.parts[self.team.place_of(rank)?].base, remote)?;
        Ok(self.region.as_ptr().wrapping_add(offset).cast())
    }

    /// The address of an element of this rank's array. Peers may change it at any time.
    pub fn address(&self, index: usize) -> Result<*mut T> {
        let offset = self.offset(index, 1)?;
        Ok(self.region.as_ptr().wrapping_add(offset).cast())
    }

    /// The index of the element of this rank's array that `local` points into.
    pub fn index_of(&self, local: *const T) -> Result<usize> {
        let offset = self.within(self.region.as_ptr().addr() as u64, local.addr() as u64)?;
        Ok(offset / size_of::<T>())
    }

    fn within(&self, base: u64, address: u64) -> Result<usize> {
        let (offset, size) = (address.wrapping_sub(base), self.region.len());
        if offset >= size as u64 {
            return Err(error!(
                OutOfBounds,
                "{address:#x} lies outside the array's {size} bytes at {base:#x}"
            ));
        }
        Ok(offset as usize)
    }

    /// Frees it once every member has called this and its accesses have taken effect.
    pub fn release(self) -> Result<()> {
        self.team.peers.wait_all().and(self.team.barrier())
    }
}

impl<T: Pod + Word> Symmetric<T> {
    /// Applies `op` to an element without fetching it, and never waits.
    #[inline]
    pub fn apply(&self, rank: usize, index: usize, op: AtomicOp, operand: T) -> Result<()> {
        self.access(rank, index, 1, |remote, at| remote.apply(at, op, operand))
    }

    /// Applies `op` to an element, and returns what it held before.
    #[inline]
    pub fn fetch(&self, rank: usize, index: usize, op: AtomicOp, operand: T) -> Result<T> {
        self.access(rank, index, 1, |remote, at| remote.fetch(at, op, operand))
    }

    /// Stores `new` if the element holds `expected`, and returns what it held before.
    #[inline]
    pub fn compare_swap(&self, rank: usize, index: usize, expected: T, new: T) -> Result<T> {
        self.access(rank, index, 1, |remote, at| {
            remote.compare_swap(at, expected, new)
        })
    }

    /// Begins a [`Symmetric::fetch`].
    pub fn start_fetch(
        &self,
        rank: usize,
        index: usize,
        op: AtomicOp,
        operand: T,
    ) -> Result<Pending<T>> {
        self.access(rank, index, 1, |remote, at| {
            Ok(remote.start_fetch(at, op, operand))
        })
    }

    /// Begins a [`Symmetric::compare_swap`].
    pub fn start_compare_swap(
        &self,
        rank: usize,
        index: usize,
        expected: T,
        new: T,
    ) -> Result<Pending<T>> {
        self.access(rank, index, 1, |remote, at| {
            Ok(remote.start_compare_swap(at, expected, new))
        })
    }
}

/// A get under way.
#[derive(Debug)]
#[must_use = "it holds the elements"]
pub struct Reading<T> {
    rank: usize,
    get: Request<(), Vec<u8>>,
    element: PhantomData<T>,
}

impl<T: Pod> Reading<T> {
    /// Whether it has ended. It makes no progress.
    pub fn is_done(&mut self) -> bool {
        self.get.is_done()
    }

    /// Waits for the elements.
    pub fn wait(self) -> Result<Vec<T>> {
        let (result, bytes) = self.get.wait();
        result.map_err(blame(self.rank))?;
        Ok(bytemuck::pod_collect_to_vec(&bytes))
    }
}
