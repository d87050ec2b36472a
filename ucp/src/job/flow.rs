//! Flows: numbered chunks, put straight into the receiver's region over a channel of their own.
//!
//! The receiver offers a place. Each chunk is a put whose notification carries its length. The
//! sender flushes before it announces the end, so the receiver owes it nothing after that and may
//! exit. An empty offer or end says that its sender has abandoned a flow.

use super::Job;
use super::peers::{self, blame};
use super::tag::Topic;
use crate::{Endpoint, Region, RegionPart, RemoteRegion, Request, Result, Rights};
use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use ucs::{codec::Reader, error};

/// The channels that have been used, by rank and number.
pub(super) type Channels = RefCell<HashMap<(usize, u16), Rc<Channel>>>;

/// One direction of a channel.
#[derive(Clone, Copy, Default, PartialEq)]
enum Use {
    #[default]
    Free,
    Taken,
    /// Chunks of an abandoned flow may still come, and would be taken for the next one's.
    Spoilt,
}

pub(super) struct Channel {
    rank: usize,
    number: u16,
    endpoint: Endpoint,
    incoming: Cell<Use>,
    outgoing: Cell<Use>,
    /// How many flows were dropped with their buffer full, before their end had come.
    ends_due: Cell<usize>,
    /// The key of the last offer. Unpacking it again would map its region again.
    target: RefCell<Option<(Vec<u8>, Rc<RemoteRegion>)>>,
}

impl Channel {
    fn check(&self, direction: &Cell<Use>) -> Result<()> {
        let Self { rank, number, .. } = self;
        match direction.get() {
            Use::Free => Ok(()),
            Use::Taken => Err(error!(
                Busy,
                "channel {number} with rank {rank} has a flow in this direction; finish it first"
            )),
            Use::Spoilt => Err(self.abandoned()),
        }
    }

    fn abandoned(&self) -> crate::Error {
        let Self { rank, number, .. } = self;
        error!(
            Canceled,
            "a flow on channel {number} with rank {rank} was abandoned; use another channel"
        )
    }

    /// Tells the other side over the job's own endpoint, since the channel's may have failed.
    fn spoil(&self, job: &Job, direction: &Cell<Use>, topic: Topic) {
        direction.set(Use::Spoilt);
        if let Ok(endpoint) = job.peers.endpoint(self.rank) {
            drop(endpoint.start_send(topic.by(job.rank()), Vec::new()));
        }
    }
}

impl Job {
    fn channel(&self, rank: usize, number: u16) -> Result<Rc<Channel>> {
        if let Some(channel) = self.channels.borrow().get(&(rank, number)) {
            return Ok(channel.clone());
        }
        // The worker's channel 0 carries everything else.
        let beneath = number.checked_add(1);
        let beneath = beneath.ok_or_else(|| error!(InvalidInput, "the last channel is 65534"))?;
        let channel = Rc::new(Channel {
            rank,
            number,
            endpoint: self.peers.connect_channel(rank, beneath)?,
            incoming: Cell::default(),
            outgoing: Cell::default(),
            ends_due: 0.into(),
            target: RefCell::default(),
        });
        let mut channels = self.channels.borrow_mut();
        Ok(channels.entry((rank, number)).or_insert(channel).clone())
    }

    /// Offers `place` in `region` to the next flow from `rank` on `channel`. It does not wait for
    /// the flow to begin.
    ///
    /// Each channel has its own ring, socket or queue pair, and carries one flow at a time in each
    /// direction. The sender is given a key that can write all of the region.
    ///
    /// ```
    /// # let job = ucp::job::Job::builder().local(1).join()?;
    /// let region = job.context().allocate(100)?;
    /// let mut inflow = job.recv_flow(0, 3, &region, 10..100)?;
    ///
    /// let mut outflow = job.send_flow(0, 3)?;
    /// outflow.send(b"first")?;
    /// outflow.send(b"second")?;
    /// outflow.finish()?;
    ///
    /// assert_eq!(inflow.next_chunk()?.map(|chunk| chunk.place), Some(10..15));
    /// assert_eq!(inflow.finish()?, 11);
    /// # Ok::<(), ucp::Error>(())
    /// ```
    pub fn recv_flow(
        &self,
        rank: usize,
        channel: u16,
        region: &Region,
        place: Range<usize>,
    ) -> Result<Inflow<'_>> {
        let part = region.part(place.clone())?;
        if !region.rights().contains(Rights::WRITE) {
            return Err(error!(
                PermissionDenied,
                "a flow needs a region that peers may write"
            ));
        }
        let channel = self.channel(rank, channel)?;
        channel.check(&channel.incoming)?;
        let bounds = [place.start, place.end].map(|bound| (bound as u64).to_le_bytes());
        let offer = [bounds.as_flattened(), &region.key_for(.., Rights::WRITE)?].concat();
        let tag = Topic::Offer(channel.number).by(self.rank());
        channel.endpoint.send(tag, &offer).map_err(blame(rank))?;
        channel.incoming.set(Use::Taken);
        Ok(Inflow {
            job: self,
            channel,
            _part: part,
            start: place.start,
            room: place,
            chunks: 0,
            arrived: None,
            ended: false,
        })
    }

    /// Begins a flow to `rank` on `channel`, once `rank` has called [`Job::recv_flow`].
    pub fn send_flow(&self, rank: usize, channel: u16) -> Result<Outflow<'_>> {
        let channel = self.channel(rank, channel)?;
        channel.check(&channel.outgoing)?;
        let tag = Topic::Offer(channel.number).by(rank);
        let offer = self.peers.wait_for(rank, self.peers.deadline(), || {
            let offer = self.worker().try_claim(tag).map(Ok);
            offer.or_else(|| channel.endpoint.check().err().map(Err))
        })?;
        let offer = offer.map_err(blame(rank))?;
        let (target, room) = peers::take(rank, offer)
            .and_then(|offer| accept(&channel, &offer))
            .inspect_err(|_| channel.spoil(self, &channel.outgoing, Topic::End(channel.number)))?;
        channel.outgoing.set(Use::Taken);
        Ok(Outflow {
            job: self,
            channel,
            target,
            room,
            chunks: 0,
            in_flight: VecDeque::new(),
            state: Ok(()),
        })
    }
}

fn accept(channel: &Channel, offer: &[u8]) -> Result<(Rc<RemoteRegion>, Range<usize>)> {
    if offer.is_empty() {
        return Err(channel.abandoned());
    }
    let mut offer = Reader::new("offer of a flow", offer);
    let room = offer.u64()? as usize..offer.u64()? as usize;
    let (key, target) = match channel.target.take() {
        Some(known) if known.0 == offer.rest() => known,
        _ => {
            let target = channel.endpoint.unpack(offer.rest())?;
            (offer.rest().to_vec(), Rc::new(target))
        }
    };
    channel.target.replace(Some((key, target.clone())));
    Ok((target, room))
}

/// A chunk that has arrived whole.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Chunk {
    /// Its number in the flow, from 0.
    pub number: u64,
    /// Where its bytes are in the receiver's region.
    pub place: Range<usize>,
}

/// The receiving side of a flow. Chunks come in order, each behind the one before.
///
/// Dropping it while more chunks could come abandons the flow: those may still be written, and the
/// channel takes no further flow in this direction.
#[must_use = "dropping it abandons the flow"]
#[derive(derive_more::Debug)]
#[debug("Inflow(from rank {} on channel {})", channel.rank, channel.number)]
pub struct Inflow<'a> {
    job: &'a Job,
    channel: Rc<Channel>,
    /// Keeps the region mapped.
    _part: RegionPart,
    start: usize,
    room: Range<usize>,
    chunks: u64,
    /// What the next call will return, with a chunk's length.
    arrived: Option<Result<Option<usize>>>,
    ended: bool,
}

impl Inflow<'_> {
    /// Whether [`Inflow::next_chunk`] would return at once. It makes no progress, and so suits
    /// [`Worker::progress_until`](crate::Worker::progress_until) for a wait on several flows.
    pub fn is_ready(&mut self) -> bool {
        let Channel { rank, number, .. } = *self.channel;
        let (worker, end) = (self.job.worker(), Topic::End(number).by(rank));
        while !self.ended && self.arrived.is_none() {
            let notified = self.channel.endpoint.try_notification();
            if let Ok(Some(notification)) = notified {
                let (len, room) = (notification.value as usize, self.room.len());
                let overrun = || error!(Malformed, "rank {rank} sent beyond the flow's buffer");
                self.arrived = Some((len <= room).then_some(Some(len)).ok_or_else(overrun));
            } else if let Some(end) = worker.try_claim(end) {
                // The end travels behind the chunks, and says by its length alone how the flow went.
                match (end.info().len, self.channel.ends_due.get()) {
                    (0, _) => self.arrived = Some(Err(self.channel.abandoned())),
                    (_, 0) => self.arrived = Some(Ok(None)),
                    (_, due) => self.channel.ends_due.set(due - 1),
                }
            } else if let Err(cause) = notified.map_err(blame(rank)) {
                self.arrived = Some(Err(cause));
            } else {
                return false;
            }
        }
        true
    }

    /// Waits for the next chunk; `None` is the end of the flow. A time-out loses nothing.
    pub fn next_chunk(&mut self) -> Result<Option<Chunk>> {
        let (peers, rank) = (&self.job.peers, self.channel.rank);
        let awaited = || format!("a chunk from rank {rank}");
        // A death counts only once the channel reports it, behind the chunks that were sent.
        peers.wait(peers.deadline(), awaited, || {
            let ready = self.is_ready().then_some(Ok(()));
            ready.or_else(|| peers.left(rank).cloned().map(Err))
        })?;
        // A failure stays, for every later call.
        let Some(len) = self.arrived.clone().transpose()?.flatten() else {
            if !std::mem::replace(&mut self.ended, true) {
                self.channel.incoming.set(Use::Free);
            }
            return Ok(None);
        };
        self.arrived = None;
        let (number, place) = (self.chunks, self.room.start..self.room.start + len);
        (self.chunks, self.room.start) = (number + 1, place.end);
        Ok(Some(Chunk { number, place }))
    }

    /// Waits for the end of the flow, and returns how many bytes it had in all.
    pub fn finish(mut self) -> Result<usize> {
        while self.next_chunk()?.is_some() {}
        Ok(self.room.start - self.start)
    }
}

impl Drop for Inflow<'_> {
    fn drop(&mut self) {
        let channel = &self.channel;
        match self.arrived {
            _ if self.ended => {}
            Some(Ok(None)) => channel.incoming.set(Use::Free),
            None if self.room.is_empty() => {
                channel.ends_due.set(channel.ends_due.get() + 1);
                channel.incoming.set(Use::Free);
            }
            _ => channel.spoil(self.job, &channel.incoming, Topic::Offer(channel.number)),
        }
    }
}

/// The sending side of a flow. Dropping it unfinished abandons the flow: its receiver fails, and
/// the channel takes no further flow in this direction.
#[must_use = "dropping it abandons the flow"]
#[derive(derive_more::Debug)]
#[debug("Outflow(to rank {} on channel {})", channel.rank, channel.number)]
pub struct Outflow<'a> {
    job: &'a Job,
    channel: Rc<Channel>,
    target: Rc<RemoteRegion>,
    room: Range<usize>,
    chunks: u64,
    in_flight: VecDeque<Request<(), RegionPart>>,
    /// A chunk that was lost leaves a gap, so the flow cannot go on.
    state: Result<()>,
}

impl Outflow<'_> {
    /// How many more bytes the receiver has room for.
    pub fn room(&self) -> usize {
        self.room.len()
    }

    fn check(&self, len: usize, chunk: usize) -> Result<()> {
        let (rank, room) = (self.channel.rank, self.room());
        if !(1..=u32::MAX as usize).contains(&chunk) {
            return Err(error!(
                InvalidInput,
                "a chunk has from 1 to 2^32 - 1 bytes, not {chunk}"
            ));
        }
        if len > room {
            return Err(error!(
                OutOfBounds,
                "rank {rank} has room for {room} more bytes of this flow, not {len}"
            ));
        }
        self.state.clone()
    }

    /// Where the next chunk goes.
    fn advance(&mut self, len: usize) -> usize {
        self.chunks += 1;
        self.room.start += len;
        self.room.start - len
    }

    fn note(&mut self, result: Result<()>) -> Result<()> {
        if self.state.is_ok() {
            self.state = result.map_err(blame(self.channel.rank));
        }
        self.state.clone()
    }

    /// Sends `data` as the next chunk, and returns its number. On return the buffer is free.
    pub fn send(&mut self, data: &[u8]) -> Result<u64> {
        self.check(data.len(), data.len())?;
        let offset = self.advance(data.len());
        let sent = self.target.put_notify(offset, data, data.len() as u32);
        self.note(sent).map(|()| self.chunks - 1)
    }

    /// Begins to send `part` of `region` in chunks of `chunk` bytes, the last of which may be
    /// shorter. It neither copies nor waits; leave those bytes alone until [`Outflow::finish`].
    pub fn start_send(&mut self, region: &Region, part: Range<usize>, chunk: usize) -> Result<()> {
        region.part(part.clone())?;
        self.check(part.len(), chunk)?;
        for start in part.clone().step_by(chunk) {
            let len = chunk.min(part.end - start);
            let (data, offset) = (region.part(start..start + len)?, self.advance(len));
            let put = self.target.start_put_notify(offset, data, len as u32);
            self.in_flight.push_back(put);
            while self.in_flight.front_mut().is_some_and(Request::is_done)
                && let Some(oldest) = self.in_flight.pop_front()
            {
                self.note(oldest.wait().0)?;
            }
        }
        Ok(())
    }

    /// Waits until every chunk is in the receiver's region, and tells it that the flow has ended.
    pub fn finish(mut self) -> Result<()> {
        while let Some(put) = self.in_flight.pop_front() {
            self.note(put.wait().0)?;
        }
        self.note(self.channel.endpoint.flush())?;
        let tag = Topic::End(self.channel.number).by(self.job.rank());
        self.note(self.channel.endpoint.send(tag, &[1]))?;
        self.channel.outgoing.set(Use::Free);
        Ok(())
    }
}

impl Drop for Outflow<'_> {
    fn drop(&mut self) {
        let channel = &self.channel;
        if channel.outgoing.get() == Use::Taken {
            channel.spoil(self.job, &channel.outgoing, Topic::End(channel.number));
        }
    }
}
