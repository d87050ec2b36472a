//! The collectives on slices: reductions, and all-to-all. They work in place, on borrowed buffers.
//!
//! A reduction runs among the largest power of two of the members, to which the others first hand their
//! parts. Partners swap all of a small one in each round. A large one is halved in each round, and the
//! halves are gathered on the way back, so each member sends it only twice.

use super::Team;
use super::call::{Call, Collective};
use crate::{Pod, Result};
use bytemuck::{cast_slice, cast_slice_mut};
use std::ops::{Add, Mul};
use ucs::error;

/// From so many bytes, halving saves more than its further rounds cost.
const LARGE: usize = 32 << 10;
/// A large reduction goes piece by piece, so that each is combined and handed out while it is in the cache.
const PIECE: usize = 128 << 10;

/// How a reduction combines two numbers. Integers wrap. Of floats, `Min` and `Max` pass over a NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Adds them.
    Sum,
    /// Multiplies them.
    Product,
    /// Takes the smaller.
    Min,
    /// Takes the larger.
    Max,
}

mod sealed {
    pub trait Arithmetic: Sized {
        /// Tells it from the other types, in four bits.
        const CODE: u8;

        /// Sets each of `into` to itself `op` the same of `with`.
        fn combine(op: super::ReduceOp, into: &mut [Self], with: &[Self]);
    }
}

/// What reductions work on: `f32`, `f64`, and the integers of up to 64 bits.
pub trait Number: Pod + sealed::Arithmetic {}

macro_rules! numbers {
    ($sum:ident $product:ident: $($type:ty = $code:literal),+) => {$(
        impl Number for $type {}
        impl sealed::Arithmetic for $type {
            const CODE: u8 = $code;

            fn combine(op: ReduceOp, into: &mut [Self], with: &[Self]) {
                let pairs = into.iter_mut().zip(with);
                match op {
                    ReduceOp::Sum => pairs.for_each(|(a, &b)| *a = (*a).$sum(b)),
                    ReduceOp::Product => pairs.for_each(|(a, &b)| *a = (*a).$product(b)),
                    ReduceOp::Min => pairs.for_each(|(a, &b)| *a = (*a).min(b)),
                    ReduceOp::Max => pairs.for_each(|(a, &b)| *a = (*a).max(b)),
                }
            }
        }
    )+};
}
numbers!(wrapping_add wrapping_mul: u8 = 0, u16 = 1, u32 = 2, u64 = 3, usize = 4, i8 = 5, i16 = 6, i32 = 7, i64 = 8, isize = 9);
numbers!(add mul: f32 = 10, f64 = 11);

impl Team {
    /// Replaces `data` on every member by all their `data`, combined element by element. All get the same
    /// bits, floats too. After an error `data` holds anything.
    ///
    /// ```
    /// use ucp::job::{Job, ReduceOp};
    ///
    /// let job = Job::builder().or_local(1).join()?;
    /// let mut totals = [1.0, 0.5];
    /// job.all_reduce(ReduceOp::Sum, &mut totals)?;
    /// assert_eq!(totals[0], job.size() as f64);
    /// # job.finish()?;
    /// # Ok::<(), ucp::Error>(())
    /// ```
    pub fn all_reduce<T: Number>(&self, op: ReduceOp, data: &mut [T]) -> Result<()> {
        Reduction::run(self, None, op, data)
    }

    /// As [`Team::all_reduce`], but only the `data` of the member `root` changes.
    pub fn reduce<T: Number>(&self, root: usize, op: ReduceOp, data: &mut [T]) -> Result<()> {
        Reduction::run(self, Some(self.place_of(root)?), op, data)
    }

    /// Cuts `data` into one block for each member, in the order of [`Team::ranks`], and sends each its
    /// own. `into` is as long, and gets the blocks that are meant for this one, in that order.
    pub fn all_to_all<T: Pod>(&self, data: &[T], into: &mut [T]) -> Result<()> {
        let (size, place, len) = (self.ranks().len(), self.place, data.len());
        Call::run(self, Collective::AllToAll, self.peers.deadline(), |call| {
            if len != into.len() || !len.is_multiple_of(size) {
                return Err(error!(
                    InvalidInput,
                    "all_to_all needs two equally long slices that {size} members divide, not {len} and {} elements",
                    into.len()
                ));
            }
            let each = len / size;
            let block = |place: usize| place % size * each..(place % size + 1) * each;
            // One that broke the team earlier has told only those a power of two away, who here tell all.
            if size > 4 {
                call.meet()?;
            }
            into[block(place)].copy_from_slice(&data[block(place)]);
            (1..size).try_for_each(|distance| {
                let (to, from) = (self.after(distance), self.before(distance));
                let data = cast_slice(&data[block(place + distance)]);
                let into = cast_slice_mut(&mut into[block(place + size - distance)]);
                call.exchange(Some((to, data)), Some((from, into)))
            })
        })
    }
}

/// One member's part in a reduction. Places count from the root, if there is one.
struct Reduction<'a, 'b> {
    call: &'a mut Call<'b>,
    op: ReduceOp,
    root: Option<usize>,
    place: usize,
    /// How many members take part in the rounds.
    width: usize,
}

impl Reduction<'_, '_> {
    fn run<T: Number>(
        team: &Team,
        root: Option<usize>,
        op: ReduceOp,
        data: &mut [T],
    ) -> Result<()> {
        let (size, large) = (team.ranks().len(), size_of_val(data) >= LARGE);
        let form = u8::from(large) << 6 | (op as u8) << 4 | T::CODE;
        let collective = root.map_or(Collective::AllReduce(form), |_| Collective::Reduce(form));
        let place = root.map_or(team.place, |root| (team.place + size - root) % size);
        let mut words = team.peers.scratch.take();
        let piece = data.len().min(PIECE / size_of::<T>());
        let needed = (2 * piece * size_of::<T>()).div_ceil(8);
        words.resize(words.len().max(needed), 0);
        let (scratch, copy) = cast_slice_mut(&mut words).split_at_mut(piece);
        let result = Call::run(team, collective, team.peers.deadline(), |call| {
            let mut this = Reduction {
                call,
                op,
                root,
                place,
                width: 1 << size.ilog2(),
            };
            if large {
                this.agree_on(data.len() as u64)?;
            }
            let mut reduce = |part: &mut [T]| {
                let scratch = &mut scratch[..part.len()];
                if root.is_none() || place == 0 {
                    return this.reduce(part, scratch, large);
                }
                copy[..part.len()].copy_from_slice(part);
                this.reduce(&mut copy[..part.len()], scratch, large)
            };
            match large {
                true => data.chunks_mut(piece).try_for_each(reduce),
                false => reduce(data),
            }
        });
        team.peers.scratch.set(words);
        result
    }

    /// Pieces would hide that two members' lengths differ, so those are first reduced as a small slice is.
    fn agree_on(&mut self, len: u64) -> Result<()> {
        let (op, mut bounds) = (std::mem::replace(&mut self.op, ReduceOp::Max), [len, !len]);
        self.reduce(&mut bounds, &mut [0; 2], false)?;
        self.op = op;
        match [bounds[0], !bounds[1]] {
            [most, least] if most == least => Ok(()),
            [most, least] => Err(error!(
                InvalidInput,
                "members reduce from {least} to {most} elements; all must pass as many"
            )),
        }
    }

    fn rank(&self, place: usize) -> usize {
        let ranks = self.call.team.ranks();
        ranks[self.root.map_or(place, |root| (place + root) % ranks.len())]
    }

    #[inline]
    fn swap<T: Pod>(
        &mut self,
        with: usize,
        send: Option<&[T]>,
        into: Option<&mut [T]>,
    ) -> Result<()> {
        let rank = self.rank(with);
        let send = send.map(|it| (rank, cast_slice(it)));
        let into = into.map(|it| (rank, cast_slice_mut(it)));
        self.call.exchange(send, into)
    }

    fn reduce<T: Number>(&mut self, data: &mut [T], scratch: &mut [T], large: bool) -> Result<()> {
        let (to_all, folded) = (self.root.is_none(), self.place ^ self.width);
        let folds = folded < self.call.team.ranks().len();
        if self.place >= self.width {
            self.swap(folded, Some(data), None)?;
            if to_all {
                self.swap(folded, None, Some(data))?;
            }
            return Ok(());
        } else if folds {
            self.swap(folded, None, Some(scratch))?;
            T::combine(self.op, data, scratch);
        }
        match large {
            true => self.halve(data, scratch, self.width / 2)?,
            false => self.double(data, scratch)?,
        }
        if folds && to_all {
            self.swap(folded, Some(data), None)?;
        }
        Ok(())
    }

    fn double<T: Number>(&mut self, data: &mut [T], scratch: &mut [T]) -> Result<()> {
        for distance in (0..self.width.ilog2()).map(|round| 1 << round) {
            let partner = self.place ^ distance;
            match (self.root, partner > self.place) {
                (Some(_), false) => return self.swap(partner, Some(data), None),
                (Some(_), true) => self.swap(partner, None, Some(scratch))?,
                (None, _) => self.swap(partner, Some(data), Some(scratch))?,
            }
            // Both keep the operands in one order, or a NaN or a zero could come out differently.
            if partner < self.place {
                data.swap_with_slice(scratch);
            }
            T::combine(self.op, data, scratch);
        }
        Ok(())
    }

    fn halve<T: Number>(
        &mut self,
        data: &mut [T],
        scratch: &mut [T],
        distance: usize,
    ) -> Result<()> {
        if distance == 0 {
            return Ok(());
        }
        let (partner, (low, high)) = (self.place ^ distance, data.split_at_mut(data.len() / 2));
        let (ours, theirs) = if partner > self.place {
            (low, high)
        } else {
            (high, low)
        };
        self.swap(partner, Some(theirs), Some(&mut scratch[..ours.len()]))?;
        T::combine(self.op, ours, scratch);
        self.halve(ours, scratch, distance / 2)?;
        match (self.root, self.place % (2 * distance)) {
            (None, _) => self.swap(partner, Some(ours), Some(theirs)),
            (_, 0) => self.swap(partner, None, Some(theirs)),
            (_, within) if within == distance => self.swap(partner, Some(ours), None),
            // It has handed its part on already.
            _ => Ok(()),
        }
    }
}
