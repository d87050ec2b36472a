//! One collective under way: its steps, and what becomes of them when a member is lost.
//!
//! A member waits only for those that are a power of two away from it, `all_to_all` aside. One whose
//! collective fails tells its partners why, behind its last step, so a failure reaches everyone who would
//! wait in vain and nobody who has all that it needs.

use super::Team;
use super::peers::{self, Sending, blame};
use super::tag::{Topic, any_step};
use crate::raw::Completion;
use crate::{Error, ErrorKind, Result};
use std::sync::Arc;
use std::time::{Duration, Instant};
use ucs::error;

/// How long a collective that has failed waits for word of it to leave.
const PARTING: Duration = Duration::from_millis(100);

/// For so many turns a member waits for a step without looking whether its partner is lost.
const BRIEFLY: usize = 64;

#[derive(Clone, Copy, derive_more::Debug)]
pub(super) enum Collective {
    Barrier,
    AllGather,
    Broadcast,
    AllToAll,
    /// These two have six bits for their operator and type, and one for whether they are large.
    #[debug("Reduce")]
    Reduce(u8),
    #[debug("AllReduce")]
    AllReduce(u8),
}

impl Collective {
    /// Part of each step's tag, by which members that call different collectives find out.
    fn signature(self) -> u16 {
        match self {
            Self::Barrier => 0,
            Self::AllGather => 1,
            Self::Broadcast => 2,
            Self::AllToAll => 3,
            Self::Reduce(form) => 0x80 | u16::from(form),
            Self::AllReduce(form) => 0x100 | u16::from(form),
        }
    }
}

pub(super) struct Call<'a> {
    pub team: &'a Team,
    collective: Collective,
    deadline: Option<Instant>,
    sends: Vec<(usize, Sending)>,
    /// Whether its failure is another member's.
    told: bool,
}

impl Team {
    /// Whether `rank` takes no more steps with this team.
    fn has_lost(&self, rank: usize) -> bool {
        let notice = Topic::Broken(self.id).by(rank);
        self.peers.gone(rank).is_some() || self.peers.worker.probe(notice).is_some()
    }
}

impl<'a> Call<'a> {
    #[inline]
    pub fn run<T>(
        team: &'a Team,
        collective: Collective,
        deadline: Option<Instant>,
        steps: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if let Some(cause) = team.broken.get() {
            return Err(cause.clone());
        }
        let mut call = Self {
            team,
            collective,
            deadline,
            sends: Vec::new(),
            told: false,
        };
        let result = steps(&mut call).and_then(|value| call.end_sends().map(|()| value));
        result.inspect_err(|cause| call.break_team(cause))
    }

    #[cold]
    fn break_team(&self, cause: &Error) {
        let (team, rank) = (self.team, self.team.peers.rank);
        team.broken.get_or_init(|| cause.clone());
        let mut notice = vec![u8::from(cause.kind() == ErrorKind::TimedOut)];
        if !self.told {
            notice.extend(format!("the team broke on rank {rank}: ").bytes());
        }
        notice.extend(cause.to_string().bytes());
        let (tag, notice) = (Topic::Broken(team.id).by(rank), Arc::<[u8]>::from(notice));
        let both_ways = |it| [team.after(it), team.before(it)];
        let partners: Vec<_> = match self.collective {
            Collective::AllToAll => (1..team.ranks().len()).map(|it| team.after(it)).collect(),
            _ => team.distances().flat_map(both_ways).collect(),
        };
        let endpoints = partners.into_iter().flat_map(|it| team.peers.endpoint(it));
        let sends = Vec::from_iter(endpoints.map(|it| it.start_send(tag, notice.clone())));
        let deadline = Instant::now() + PARTING;
        for send in sends {
            // One that is late goes on with later progress.
            drop(send.wait_until(deadline));
        }
    }

    #[inline]
    fn tag(&self, sender: usize) -> u64 {
        Topic::Step(self.team.id, self.collective.signature()).by(sender)
    }

    /// Makes progress until `ready` has a value, for which it needs `rank`.
    #[inline]
    fn wait<T>(&self, rank: usize, mut ready: impl FnMut() -> Option<T>) -> Result<T> {
        let awaited = || format!("rank {rank} in {:?}", self.collective);
        (self.team.peers).wait(self.deadline, awaited, || ready().map(Ok))
    }

    #[cold]
    fn mismatch(&self, rank: usize) -> Error {
        error!(
            InvalidInput,
            "rank {rank} called another collective than {:?}, or with other arguments; members must call the same \
             ones in the same order",
            self.collective
        )
    }

    /// Returns once every member has come this far.
    pub fn meet(&mut self) -> Result<()> {
        let mut distances = self.team.distances();
        distances.try_for_each(|distance| self.round(distance, &[]).map(drop))
    }

    /// Sends to the member `distance` places on, and receives from the one as far back.
    pub fn round(&mut self, distance: usize, body: &[u8]) -> Result<Vec<u8>> {
        let team = self.team;
        self.send(team.after(distance), body);
        let later = team.distances().filter(|&later| later > distance);
        let later: Vec<_> = later.map(|later| team.before(later)).collect();
        self.receive(team.before(distance), &later)
    }

    /// A member that cannot be sent to is missed by those who wait for it, not by this one.
    pub fn send(&mut self, to: usize, body: &[u8]) {
        let peers = &self.team.peers;
        if let Ok(endpoint) = peers.endpoint(to) {
            let send = endpoint.start_send(self.tag(peers.rank), body.to_vec());
            self.sends.push((to, send));
        }
    }

    /// The next step of `from`. It fails early if one of the `later` members will not send theirs.
    pub fn receive(&mut self, from: usize, later: &[usize]) -> Result<Vec<u8>> {
        let (team, worker) = (self.team, &self.team.peers.worker);
        let needed = || [from].into_iter().chain(later.iter().copied());
        needed().for_each(|rank| team.peers.watch(rank));
        let found = self.wait(from, || {
            let is_lost =
                |&rank: &_| team.has_lost(rank) && worker.probe(any_step(team.id, rank)).is_none();
            let message = worker.try_claim(any_step(team.id, from)).map(Ok);
            message.or_else(|| needed().find(is_lost).map(Err))
        })?;
        match found.map_err(|lost| self.loss(lost))? {
            message if message.info().tag == self.tag(from) => peers::take(from, message),
            _ => Err(self.mismatch(from)),
        }
    }

    /// Sends one step and receives another, both in place. What comes must fill its buffer.
    pub fn exchange(
        &mut self,
        send: Option<(usize, &[u8])>,
        receive: Option<(usize, &mut [u8])>,
    ) -> Result<()> {
        let (team, peers) = (self.team, &*self.team.peers);
        peers.check_present()?;
        let Some((from, into)) = receive else {
            return self.while_sending(send, |_| Ok(()));
        };
        peers.watch(from);
        let len = into.len();
        let (worker, step) = (&peers.worker, any_step(team.id, from));
        worker.attend_recv(step, into.into(), |cell| {
            self.while_sending(send, |this| {
                if !this.ends(cell, from)? {
                    return Err(this.loss(from));
                }
                let step = cell.take().into_result();
                let step = step.map_err(|cause| this.misfit(from, cause))?;
                match (step.value, step.length) == (this.tag(from), len) {
                    true => Ok(()),
                    false => Err(this.mismatch(from)),
                }
            })
        })
    }

    /// As in [`Call::send`], this member does not miss one that it cannot send to.
    #[inline(always)]
    fn while_sending(
        &mut self,
        send: Option<(usize, &[u8])>,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let peers = &self.team.peers;
        let Some((to, data, Ok(endpoint))) = send.map(|(to, data)| (to, data, peers.endpoint(to)))
        else {
            return work(self);
        };
        endpoint.attend_send(self.tag(peers.rank), data, |cell| {
            if let Err(cause) = work(self) {
                // Giving it up under a device that reads it would break the link between two survivors.
                peers.worker.recall(cell);
                _ = self.ends(cell, to);
                return Err(cause);
            }
            match self.ends(cell, to)?.then(|| cell.take().error).flatten() {
                Some(cause) if endpoint.check().is_ok() => Err(blame(to)(cause)),
                _ => Ok(()),
            }
        })
    }

    /// Waits until a step has ended or its partner is lost, and says which.
    #[inline(always)]
    fn ends(&self, cell: &Completion, partner: usize) -> Result<bool> {
        for _ in 0..BRIEFLY {
            if cell.has_ended() {
                return Ok(true);
            }
            self.team.peers.worker.progress();
        }
        self.wait(partner, || {
            (cell.has_ended() || self.team.has_lost(partner)).then(|| cell.has_ended())
        })
    }

    /// Why a receive from `rank` has failed.
    #[cold]
    fn misfit(&mut self, rank: usize, cause: Error) -> Error {
        match cause.kind() {
            ErrorKind::Truncated => self.mismatch(rank),
            // It has withdrawn its step, and its reason follows.
            ErrorKind::Canceled => match self.wait(rank, || self.team.has_lost(rank).then_some(()))
            {
                Ok(()) => self.loss(rank),
                Err(cause) => cause,
            },
            _ => blame(rank)(cause),
        }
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
        for (to, mut send) in std::mem::take(&mut self.sends) {
            self.wait(to, || (send.is_done() || team.has_lost(to)).then_some(()))?;
            if send.is_done() && team.peers.endpoint(to)?.check().is_ok() {
                send.wait().0.map_err(blame(to))?;
            }
        }
        Ok(())
    }
}
