//! Teams, and their collectives on values, each in ⌈log₂ N⌉ rounds.

use super::call::{Call, Collective};
use super::peers::Peers;
use crate::{Error, Result};
use serde::{Serialize, de::DeserializeOwned};
use siphasher::sip::SipHasher13;
use std::cell::OnceCell;
use std::hash::Hasher;
use std::rc::Rc;
use std::time::Instant;
use ucs::{codec::Reader, error};

/// Some of a job's ranks, which call the same collectives in the same order. Members keep their
/// ranks in the job. Clones name the same team.
///
/// A collective fails if a member that it needs has died or left, or at its deadline. The team is
/// then broken: its collectives fail on every member that would wait for this one, and all later
/// ones fail at once. Those who are left can make a new team.
#[derive(Clone, derive_more::Debug)]
#[debug("Team({ranks:?})")]
pub struct Team {
    pub(super) peers: Rc<Peers>,
    ranks: Rc<[usize]>,
    /// This rank's place in `ranks`.
    pub(super) place: usize,
    pub(super) id: u32,
    pub(super) broken: Rc<OnceCell<Error>>,
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    rmp_serde::to_vec_named(value)
        .map_err(|cause| error!(InvalidInput, "cannot serialize the value: {cause}"))
}

fn decode<T: DeserializeOwned>(rank: usize, bytes: &[u8]) -> Result<T> {
    let name = std::any::type_name::<T>();
    rmp_serde::from_slice(bytes)
        .map_err(|why| error!(InvalidInput, "the value of rank {rank} is no {name}: {why}"))
}

impl Team {
    /// The `nth` team of these sorted ranks.
    pub(super) fn new(peers: &Rc<Peers>, ranks: Rc<[usize]>, nth: u64) -> Self {
        let mut id = SipHasher13::new_with_keys(nth, 0);
        for &rank in &*ranks {
            id.write(&(rank as u32).to_le_bytes());
        }
        Self {
            peers: peers.clone(),
            place: ranks.partition_point(|&rank| rank < peers.rank),
            ranks,
            id: id.finish() as u32,
            broken: Rc::default(),
        }
    }

    /// Its members, in ascending order.
    pub fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    /// Where `rank` is in [`Team::ranks`].
    #[inline]
    pub(super) fn place_of(&self, rank: usize) -> Result<usize> {
        if self.ranks.get(rank) == Some(&rank) {
            return Ok(rank);
        }
        self.peers.check_rank(rank)?;
        let place = self.ranks.binary_search(&rank);
        place.map_err(|_| error!(InvalidInput, "rank {rank} is not in the team"))
    }

    /// Waits until every member has called it. It does not complete puts and atomics that were
    /// begun without waiting: call [`Job::wait_all`](super::Job::wait_all) first.
    pub fn barrier(&self) -> Result<()> {
        Call::run(self, Collective::Barrier, self.peers.deadline(), Call::meet)
    }

    /// As [`Team::barrier`]; at the deadline it fails with `TimedOut`, and breaks the team.
    pub fn barrier_until(&self, deadline: Instant) -> Result<()> {
        Call::run(self, Collective::Barrier, Some(deadline), Call::meet)
    }

    /// Every member's value, in the order of [`Team::ranks`].
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let size = self.ranks.len();
        let values = Call::run(self, Collective::AllGather, self.peers.deadline(), |call| {
            // The value at index i is that of the member i places before this one.
            let mut values = vec![encode(value)?];
            for distance in self.distances() {
                let (count, mut body) = (distance.min(size - distance), Vec::new());
                for value in &values[..count] {
                    body.extend((value.len() as u64).to_le_bytes());
                    body.extend(value);
                }
                let body = call.round(distance, &body)?;
                let mut body = Reader::new("all-gather", &body);
                for _ in 0..count {
                    let len = body.u64()?.try_into().unwrap_or(usize::MAX);
                    values.push(body.bytes(len)?.to_vec());
                }
            }
            Ok(values)
        })?;
        let members = self.ranks.iter().enumerate();
        members
            .map(|(place, &rank)| decode(rank, &values[(self.place + size - place) % size]))
            .collect()
    }

    /// The value of the member `root`. What the others pass is not used.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, root: usize, value: &T) -> Result<T> {
        let size = self.ranks.len();
        let behind = (self.place + size - self.place_of(root)?) % size;
        let bytes = Call::run(self, Collective::Broadcast, self.peers.deadline(), |call| {
            let bytes = match behind.checked_ilog2() {
                None => encode(value)?,
                Some(round) => call.receive(self.before(1 << round), &[])?,
            };
            self.distances()
                .filter(|&distance| distance > behind && behind + distance < size)
                .for_each(|distance| call.send(self.after(distance), &bytes));
            Ok(bytes)
        })?;
        decode(root, &bytes)
    }

    pub(super) fn distances(&self) -> impl Iterator<Item = usize> {
        let rounds = self.ranks.len().next_power_of_two().ilog2();
        (0..rounds).map(|round| 1 << round)
    }

    pub(super) fn after(&self, distance: usize) -> usize {
        self.ranks[(self.place + distance) % self.ranks.len()]
    }

    pub(super) fn before(&self, distance: usize) -> usize {
        self.after(self.ranks.len() - distance)
    }
}
