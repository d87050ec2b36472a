//! Jobs: start N processes, and talk to a rank.
//!
//! One call joins the job of whichever launcher started the process. A [`Job`] then offers
//! messages by rank, barriers and other collectives on a [`Team`], [`Symmetric`] memory, and
//! chunked flows. All of it works on every lane.
//!
//! ```
//! use ucp::{AtomicOp, job::Job};
//!
//! let job = Job::builder().or_local(1).join()?;
//! let counter = job.allocate::<u64>(1)?;
//! counter.fetch(0, 0, AtomicOp::Add, 1)?;
//! job.barrier()?;
//! assert_eq!(job.broadcast(0, &counter.to_vec())?, [job.size() as u64]);
//! counter.release()?;
//! job.finish()?;
//! # Ok::<(), ucp::Error>(())
//! ```
//!
//! Every call that waits makes progress, sleeps while there is none, ends at the
//! [time-out](Job::set_timeout), and fails if the rank that it waits for is gone. None may be made
//! from a handler.

mod call;
mod flow;
mod local;
mod message;
mod numbers;
mod peers;
mod signal;
mod start;
mod symmetric;
mod tag;
mod team;

pub use bytemuck::Pod;
pub use flow::{Chunk, Inflow, Outflow};
pub use local::Element;
pub use message::{Received, Receiving};
pub use numbers::{Number, ReduceOp};
pub use start::{Host, JobBuilder, NetworkFile};
#[cfg(fuzzing)]
pub use start::{fuzz_network_file, fuzz_pmi, fuzz_startup};
pub use symmetric::{Reading, Symmetric};
pub use team::Team;

use crate::{Context, Endpoint, Result, Worker};
use peers::Peers;
use serde::{Serialize, de::DeserializeOwned};
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};
use ucs::error;

/// This process's place among the ranks of a job. It stays on the thread that joined.
///
/// [`Job::finish`] ends it together with the others. Dropping it, and all that came from it, leaves
/// alone: what this rank has sent still arrives, but its memory is gone.
#[derive(derive_more::Debug)]
#[debug("Job(rank {} of {})", self.rank(), self.size())]
pub struct Job {
    peers: Rc<Peers>,
    world: Team,
    /// How many teams have been made of each set of ranks.
    teams: RefCell<HashMap<Rc<[usize]>, u64>>,
    channels: flow::Channels,
    children: start::Children,
}

impl Job {
    /// Joins the job of the launcher that started this process, and fails if none did.
    pub fn join() -> Result<Self> {
        Self::builder().join()
    }

    /// Chooses how to join.
    pub fn builder() -> JobBuilder {
        JobBuilder::default()
    }

    /// Joins as the command line says, for small programs. `NETWORK.json RANK` uses a network file.
    /// With no arguments it joins its launcher's job, or else starts `local` ranks on this host.
    ///
    /// Warnings go to standard error, unless the program has a `tracing` subscriber already.
    pub fn from_args(local: usize) -> Result<Self> {
        let arguments: Vec<_> = std::env::args_os().skip(1).collect();
        let usage = || error!(InvalidInput, "expected no arguments, or NETWORK.json RANK");
        let mut builder = match &arguments[..] {
            [] => Self::builder().or_local(local),
            [path, rank] => {
                let rank = rank.to_str().and_then(|rank| rank.trim().parse().ok());
                Self::builder().network_file(path, rank.ok_or_else(usage)?)
            }
            _ => return Err(usage()),
        };
        builder.warns = true;
        builder.join()
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.peers.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.peers.size()
    }

    /// Its context, to make regions with.
    pub fn context(&self) -> &Context {
        self.worker().context()
    }

    /// Its worker. The job keeps for itself the tags whose top bit is set, the active message
    /// 65535, and the notifications of the channels that carry flows.
    pub fn worker(&self) -> &Worker {
        &self.peers.worker
    }

    /// The endpoint to `rank`, which may be this one. It is connected on first use, and pairs with
    /// the one that `rank` has to this rank. Closing it does not disturb the job.
    pub fn endpoint(&self, rank: usize) -> Result<&Endpoint> {
        self.peers.lend(rank)
    }

    /// Limits every later call that waits, as [`Worker::set_timeout`] does.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.worker().set_timeout(timeout);
    }

    /// The team of all ranks.
    pub fn world(&self) -> &Team {
        &self.world
    }

    /// The team of `ranks`, in any order, which must include this one. It does not wait: a member's
    /// nth team of a set of ranks is every other member's nth of that set.
    pub fn team(&self, ranks: impl IntoIterator<Item = usize>) -> Result<Team> {
        let checked = |rank| self.peers.check_rank(rank).map(|()| rank);
        let ranks = ranks.into_iter().take(self.size() + 1).map(checked);
        let (mut ranks, own) = (ranks.collect::<Result<Vec<_>>>()?, self.rank());
        ranks.sort_unstable();
        if let Some([twice, _]) = ranks.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(error!(InvalidInput, "the team lists rank {twice} twice"));
        }
        if !ranks.contains(&own) {
            return Err(error!(
                InvalidInput,
                "rank {own} is not in the team; only its members make it"
            ));
        }
        let (ranks, mut teams) = (Rc::<[_]>::from(ranks), self.teams.borrow_mut());
        let made = teams.entry(ranks.clone()).or_default();
        *made += 1;
        Ok(Team::new(&self.peers, ranks, *made))
    }

    /// [`Team::barrier`] on all ranks.
    pub fn barrier(&self) -> Result<()> {
        self.world.barrier()
    }

    /// [`Team::barrier_until`] on all ranks.
    pub fn barrier_until(&self, deadline: Instant) -> Result<()> {
        self.world.barrier_until(deadline)
    }

    /// [`Team::all_gather`] on all ranks.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        self.world.all_gather(value)
    }

    /// [`Team::broadcast`] on all ranks.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, root: usize, value: &T) -> Result<T> {
        self.world.broadcast(root, value)
    }

    /// [`Team::all_reduce`] on all ranks.
    pub fn all_reduce<T: Number>(&self, op: ReduceOp, data: &mut [T]) -> Result<()> {
        self.world.all_reduce(op, data)
    }

    /// [`Team::reduce`] on all ranks.
    pub fn reduce<T: Number>(&self, root: usize, op: ReduceOp, data: &mut [T]) -> Result<()> {
        self.world.reduce(root, op, data)
    }

    /// [`Team::all_to_all`] on all ranks.
    pub fn all_to_all<T: Pod>(&self, data: &[T], into: &mut [T]) -> Result<()> {
        self.world.all_to_all(data, into)
    }

    /// [`Team::allocate`] on all ranks.
    pub fn allocate<T: Pod>(&self, len: usize) -> Result<Symmetric<T>> {
        self.world.allocate(len)
    }

    /// Waits until all puts, gets and atomics that this rank has begun have taken effect, and
    /// returns the first failure among them.
    pub fn wait_all(&self) -> Result<()> {
        self.peers.wait_all()
    }

    /// Completes this rank's accesses, serves the others until all have called this, and leaves.
    /// The rank that started local processes also waits for them, and fails if one of them does.
    pub fn finish(mut self) -> Result<()> {
        let result = self.wait_all().and(self.barrier());
        self.peers.leave();
        result?;
        self.children.wait(self.peers.deadline())
    }
}
