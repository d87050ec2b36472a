//! Teams and their collectives, each in ⌈log₂ N⌉ rounds.
//!
//! A member only ever sends to those a power of two after it, and receives from those a power of
//! two before it. A member whose collective fails tells these partners why, behind its last step,
//! so a failure reaches everyone who would wait in vain and nobody who has all that it needs.

use super::peers::{self, Peers, Sending, blame};
use super::tag::Topic;
use crate::{Error, ErrorKind, Result};
use serde::{Serialize, de::DeserializeOwned};
use siphasher::sip::SipHasher13;
use std::cell::OnceCell;
use std::hash::Hasher;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};
use ucs::{codec::Reader, error};

/// How long a collective that has failed waits for word of it to leave.
const PARTING: Duration = Duration::from_millis(100);

/// The first byte of each step, by which members that call different collectives find out.
#[derive(Clone, Copy, Debug)]
enum Collective {
    Barrier,
    AllGather,
    Broadcast,
}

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
    place: usize,
    id: u64,
    broken: Rc<OnceCell<Error>>,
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
            id: id.finish(),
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
        self.barrier_with(self.peers.deadline())
    }

    /// As [`Team::barrier`]; at the deadline it fails with `TimedOut`, and breaks the team.
    pub fn barrier_until(&self, deadline: Instant) -> Result<()> {
        self.barrier_with(Some(deadline))
    }

    fn barrier_with(&self, deadline: Option<Instant>) -> Result<()> {
        self.run(Collective::Barrier, deadline, |call| {
            self.distances()
                .try_for_each(|distance| call.round(distance, &[]).map(drop))
        })
    }

    /// Every member's value, in the order of [`Team::ranks`].
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let size = self.ranks.len();
        let values = self.run(Collective::AllGather, self.peers.deadline(), |call| {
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
        let bytes = self.run(Collective::Broadcast, self.peers.deadline(), |call| {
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

    fn distances(&self) -> impl Iterator<Item = usize> {
        let rounds = self.ranks.len().next_power_of_two().ilog2();
        (0..rounds).map(|round| 1 << round)
    }

    fn after(&self, distance: usize) -> usize {
        self.ranks[(self.place + distance) % self.ranks.len()]
    }

    fn before(&self, distance: usize) -> usize {
        self.after(self.ranks.len() - distance)
    }

    fn run<T>(
        &self,
        collective: Collective,
        deadline: Option<Instant>,
        steps: impl FnOnce(&mut Call<'_>) -> Result<T>,
    ) -> Result<T> {
        if let Some(cause) = self.broken.get() {
            return Err(cause.clone());
        }
        let mut call = Call {
            team: self,
            collective,
            deadline,
            sends: Vec::new(),
            told: false,
        };
        let result = steps(&mut call).and_then(|value| call.end_sends().map(|()| value));
        result.inspect_err(|cause| self.give_up(cause, call.told))
    }

    /// Breaks the team. `told` says that the cause came from another member.
    #[cold]
    fn give_up(&self, cause: &Error, told: bool) {
        let rank = self.peers.rank;
        self.broken.get_or_init(|| cause.clone());
        let mut notice = vec![u8::from(cause.kind() == ErrorKind::TimedOut)];
        if !told {
            notice.extend(format!("the team broke on rank {rank}: ").bytes());
        }
        notice.extend(cause.to_string().bytes());
        let (tag, notice) = (Topic::Broken(self.id).by(rank), Arc::<[u8]>::from(notice));
        let sends: Vec<_> = self
            .distances()
            .flat_map(|distance| [self.after(distance), self.before(distance)])
            .flat_map(|partner| self.peers.endpoint(partner))
            .map(|endpoint| endpoint.start_send(tag, notice.clone()))
            .collect();
        let deadline = Instant::now() + PARTING;
        for send in sends {
            // One that is late goes on with later progress.
            drop(send.wait_until(deadline));
        }
    }

    /// Whether `rank` takes no more steps with this team.
    fn has_lost(&self, rank: usize) -> bool {
        let notice = Topic::Broken(self.id).by(rank);
        self.peers.gone(rank).is_some() || self.peers.worker.probe(notice).is_some()
    }
}

/// One collective under way.
struct Call<'a> {
    team: &'a Team,
    collective: Collective,
    deadline: Option<Instant>,
    sends: Vec<(usize, Sending)>,
    /// Whether its failure is another member's.
    told: bool,
}

impl Call<'_> {
    /// Sends to the member `distance` places on, and receives from the one as far back.
    fn round(&mut self, distance: usize, body: &[u8]) -> Result<Vec<u8>> {
        let team = self.team;
        self.send(team.after(distance), body);
        let later = team.distances().filter(|&later| later > distance);
        let later: Vec<_> = later.map(|later| team.before(later)).collect();
        self.receive(team.before(distance), &later)
    }

    /// A member that cannot be sent to is missed by those who wait for it, not by this one.
    fn send(&mut self, to: usize, body: &[u8]) {
        let Team { peers, id, .. } = self.team;
        if let Ok(endpoint) = peers.endpoint(to) {
            let step = [body, &[self.collective as u8]].concat();
            let send = endpoint.start_send(Topic::Step(*id).by(peers.rank), step);
            self.sends.push((to, send));
        }
    }

    /// The next step of `from`. It fails early if one of the `later` members will not send theirs.
    fn receive(&mut self, from: usize, later: &[usize]) -> Result<Vec<u8>> {
        let (team, step) = (self.team, Topic::Step(self.team.id));
        let (peers, worker) = (&team.peers, &team.peers.worker);
        let needed = || [from].into_iter().chain(later.iter().copied());
        needed().for_each(|rank| peers.watch(rank));
        let awaited = || format!("rank {from} in {:?}", self.collective);
        let found = peers.wait(self.deadline, awaited, || {
            let is_lost = |&rank: &_| team.has_lost(rank) && worker.probe(step.by(rank)).is_none();
            let message = worker.try_claim(step.by(from)).map(Ok);
            message.or_else(|| needed().find(is_lost).map(Err)).map(Ok)
        })?;
        let mut body = peers::take(from, found.map_err(|lost| self.loss(lost))?)?;
        if body.pop() != Some(self.collective as u8) {
            return Err(error!(
                InvalidInput,
                "rank {from} called another collective than {:?}; members must call the same ones \
                 in the same order",
                self.collective
            ));
        }
        Ok(body)
    }

    /// Why `rank` is lost, in its own words if it left any.
    #[cold]
    fn loss(&mut self, rank: usize) -> Error {
        let Team { peers, id, .. } = self.team;
        let notice = peers.worker.try_claim(Topic::Broken(*id).by(rank));
        let notice = notice.and_then(|notice| peers::take(rank, notice).ok());
        let Some((&timed_out, text)) = notice.as_ref().and_then(|bytes| bytes.split_first()) else {
            let gone = peers.gone(rank).cloned();
            return gone.unwrap_or_else(|| error!(PeerFailed, "rank {rank} has broken the team"));
        };
        self.told = true;
        let kind = match timed_out {
            0 => ErrorKind::PeerFailed,
            _ => ErrorKind::TimedOut,
        };
        Error::new(kind, String::from_utf8_lossy(text))
    }

    /// Waits until its steps need no further call to arrive, since this rank may now exit.
    fn end_sends(&mut self) -> Result<()> {
        let team = self.team;
        for (to, mut send) in self.sends.drain(..) {
            let awaited = || format!("rank {to} in {:?}", self.collective);
            team.peers.wait(self.deadline, awaited, || {
                (send.is_done() || team.has_lost(to)).then_some(Ok(()))
            })?;
            if send.is_done() && team.peers.endpoint(to)?.check().is_ok() {
                send.wait().0.map_err(blame(to))?;
            }
        }
        Ok(())
    }
}
