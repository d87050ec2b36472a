//! One worker's test lane: it checks each call, and rolls the dice.

use super::Tiny;
use super::fabric::{Borrowed, Report, Station, Work, fabric, start_device};
use super::memory::Memory;
use fastrand::Rng;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use ucs::event::Signal;
use ucs::{Result, View, ViewMut, error};
use uct::{Armed, Atomic, Caps, Features, Header, Identity, Incoming, Lane, Link};
use uct::{MemoryKey, Sent, Sink, Target, Token, WorkerId};

pub(super) struct TinyLane {
    id: WorkerId,
    caps: Caps,
    memory: Option<Arc<Memory>>,
    signal: Arc<Signal>,
    forgiving: bool,
    dice: Rng,
}

fn fits(len: usize, limit: usize) -> bool {
    limit > 0 && len <= limit
}

impl TinyLane {
    pub fn open(driver: &Tiny, owner: &Identity, seed: u64) -> Result<Self> {
        let signal = Arc::new(Signal::new()?);
        let station = Station {
            secret: owner.secret,
            memory: driver.memory.clone(),
            signal: signal.clone(),
            armed: false,
            ends: Default::default(),
            reports: Default::default(),
        };
        fabric().stations.insert(owner.id, station);
        if driver.memory.is_some() {
            start_device();
        }
        Ok(Self {
            id: owner.id,
            caps: driver.caps(),
            memory: driver.memory.clone(),
            signal,
            forgiving: driver.forgiving,
            dice: Rng::with_seed(seed),
        })
    }

    #[track_caller]
    fn accepts(&self, link: Link, rail: usize, within_caps: bool) -> bool {
        let mut fabric = fabric();
        let end = fabric.station(self.id).ends.get(&link.0);
        let known = end.is_some_and(|end| end.known);
        drop(fabric);
        let rail_exists = rail < self.rails(link);
        let valid = known && rail_exists && within_caps;
        assert!(
            valid || self.forgiving,
            "misuse of {link:?}: known {known}, rail exists {rail_exists}, within caps {within_caps}"
        );
        valid
    }

    #[track_caller]
    fn submit(&mut self, link: Link, rail: usize, within_caps: bool, work: Work) -> Sent {
        if !self.accepts(link, rail, within_caps) {
            return Sent::Invalid;
        }
        let mut fabric = fabric();
        let end = fabric.end(self.id, link);
        end.blocked = (!end.has_room(rail) || self.dice.u8(..5) == 0).then_some(rail);
        if end.blocked.is_some() {
            return Sent::NoRoom;
        }
        end.credits_used += usize::from(work.takes_credit());
        let sent = match work {
            Work::Deliver(_) if end.owes_written || self.dice.u8(..4) == 0 => {
                end.owes_written = true;
                end.gathered.push(work);
                return Sent::Later;
            }
            Work::Deliver(_) | Work::Put(..) => Sent::Done,
            _ => Sent::Later,
        };
        end.post_gathered();
        end.post(rail, work);
        if self.memory.is_none() {
            fabric.drain(self.id, link, 0);
        }
        sent
    }

    #[track_caller]
    fn send(&mut self, link: Link, header: &Header, body: View<'_>, within_caps: bool) -> Sent {
        let frame = Report::Frame(self.carry(header), body.to_vec());
        self.submit(link, 0, within_caps, Work::Deliver(frame))
    }

    /// The header as it arrives: the words that do not travel hold anything.
    fn carry(&mut self, header: &Header) -> Header {
        let (mut copy, count) = (*header, header.used().len());
        copy.words[count..].fill(self.dice.u64(..));
        copy.count = count as u8;
        copy
    }

    #[track_caller]
    fn put(&mut self, to: &Target, data: View<'_>, notify: Option<u32>, limit: usize) -> Sent {
        let work = Work::Put(*to, data.to_vec(), notify);
        self.submit(to.link, to.rail, fits(data.len(), limit), work)
    }

    fn borrow(&self, bytes: View<'_>, key: MemoryKey, token: Token, write: bool) -> Borrowed {
        let (start, len) = (bytes.as_ptr() as usize, bytes.len());
        if let Some(memory) = self.memory.as_ref().filter(|_| !self.forgiving) {
            memory.check(key, start, len, write);
        }
        Borrowed {
            start,
            len,
            key,
            token,
        }
    }

    /// Tells the sink the next thing, if there is one. The fabric is not locked meanwhile.
    fn report(&mut self, sink: &mut dyn Sink) -> Option<usize> {
        let (link, report) = fabric().station(self.id).reports.pop_front()?;
        match report {
            Report::Up => {
                let mut fabric = fabric();
                let end = fabric.end(self.id, link);
                let (peer, channel) = (end.peer, end.channel);
                let known = std::mem::replace(&mut end.known, true);
                drop(fabric);
                if !known {
                    sink.up(link, peer, channel);
                }
                return Some(usize::from(!known));
            }
            Report::Down(cause) => {
                fabric().station(self.id).ends.remove(&link.0);
                sink.down(link, cause);
                return Some(1);
            }
            Report::Completed(token, fetched) => {
                sink.completed(token, fetched[..].into());
                return Some(1);
            }
            Report::Frame(header, body) => sink.frame(link, &header, body[..].into()),
            Report::Notified(value) => sink.notified(link, value),
            Report::Pieces(header, body, offset) => {
                let mut dribble = Dribble {
                    body: &body,
                    offset,
                    arrived: offset + self.dice.usize(..120),
                };
                sink.piece(link, &header, &mut dribble);
                let offset = dribble.offset;
                if offset < body.len() {
                    let rest = (link, Report::Pieces(header, body, offset));
                    fabric().station(self.id).reports.push_front(rest);
                    return Some(1);
                }
            }
        }
        fabric().refund(self.id, link);
        Some(1)
    }
}

struct Dribble<'a> {
    body: &'a [u8],
    offset: usize,
    arrived: usize,
}

impl Incoming for Dribble<'_> {
    fn offset(&self) -> usize {
        self.offset
    }

    fn remaining(&self) -> usize {
        self.body.len() - self.offset
    }

    fn read(&mut self, to: ViewMut<'_>) -> usize {
        let len = to.copy_from(View::from(self.body).take(self.arrived).skip(self.offset));
        self.offset += len;
        len
    }

    fn discard(&mut self) {
        self.offset = self.body.len();
    }
}

// SAFETY: borrowed memory is touched only by work on a rail, under the fabric's lock. That work is
// gone before its completion or its link's end is reported, and when the link is disconnected.
unsafe impl Lane for TinyLane {
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn address(&self) -> Vec<u8> {
        self.id.0.to_le_bytes().into()
    }

    fn connect(&mut self, peer: &Identity, address: &[u8], channel: u32) -> Result<Link> {
        if address != peer.id.0.to_le_bytes() {
            return Err(error!(Malformed, "the test lane's address is damaged"));
        }
        let mut fabric = fabric();
        let ends = fabric.station(self.id).ends.iter_mut();
        let same = ends.filter(|(_, end)| (end.peer, end.channel) == (peer.id, channel));
        // One that has failed but is not yet reported down comes before its successor.
        if let Some((&index, end)) = same.max_by_key(|(_, end)| (end.known, end.far.is_none())) {
            end.known = true;
            return Ok(Link(index));
        }
        let link = fabric.station(self.id).add(peer.id, channel);
        let far = match fabric.stations.get_mut(&peer.id) {
            None => Err(error!(Unreachable, "worker {} is gone", peer.id)),
            Some(to) if to.secret != peer.secret => Err(error!(PermissionDenied, "wrong secret")),
            Some(_) if peer.id == self.id => Ok(link),
            Some(to) => {
                let far = to.add(self.id, channel);
                to.report(far, Report::Up);
                fabric.end(peer.id, far).far = Some(link);
                Ok(far)
            }
        };
        fabric.end(self.id, link).known = true;
        match far {
            Ok(far) => fabric.end(self.id, link).far = Some(far),
            Err(cause) => fabric.station(self.id).report(link, Report::Down(cause)),
        }
        Ok(link)
    }

    fn disconnect(&mut self, link: Link) {
        if self.accepts(link, 0, true) {
            let mut fabric = fabric();
            fabric.fail(self.id, link, error!(PeerFailed, "the peer disconnected"));
            let station = fabric.station(self.id);
            station.ends.remove(&link.0);
            station.reports.retain(|report| report.0 != link);
        }
    }

    fn send_short(&mut self, link: Link, header: &Header, body: View<'_>) -> Sent {
        let len = body.len() + 8 * header.used().len().saturating_sub(1);
        self.send(link, header, body, fits(len, self.caps.send.short))
    }

    fn send_bcopy(&mut self, link: Link, header: &Header, body: View<'_>) -> Sent {
        self.send(link, header, body, fits(body.len(), self.caps.send.bcopy))
    }

    fn send_zcopy(&mut self, link: Link, header: &Header, body: View<'_>) -> (Sent, usize) {
        let within_caps = !body.is_empty() && body.len() <= self.caps.send.zcopy;
        let taken = body.take(self.dice.usize(1..400));
        let frame = Report::Pieces(self.carry(header), taken.to_vec(), 0);
        match self.submit(link, 0, within_caps, Work::Deliver(frame)) {
            sent @ (Sent::Done | Sent::Later) => (sent, taken.len()),
            sent => (sent, 0),
        }
    }

    /// Some refusals get no promise, so that the caller has to cope with both answers.
    fn await_room(&mut self, link: Link) -> bool {
        if !self.accepts(link, 0, true) {
            return false;
        }
        let mut fabric = fabric();
        let end = fabric.end(self.id, link);
        assert!(end.blocked.is_some() || self.forgiving, "{link:?} had room");
        let promised = end.awaited != 0 || self.dice.u8(..4) != 0;
        end.awaited |= u8::from(promised) << end.blocked.unwrap_or(0);
        promised
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> usize {
        let mut fabric = fabric();
        for link in fabric.working(self.id) {
            for _ in 0..self.dice.u8(..4) {
                fabric.step(self.id, link, self.dice.usize(..2));
            }
        }
        let mut relieved = Vec::new();
        for (&index, end) in &mut fabric.station(self.id).ends {
            if end.has_awaited_room() && self.dice.bool() {
                end.awaited = 0;
                relieved.push(Link(index));
            }
        }
        drop(fabric);
        relieved.iter().for_each(|&link| sink.room(link));
        let reports = (0..self.dice.u8(..6)).map_while(|_| self.report(sink));
        relieved.len() + reports.sum::<usize>()
    }

    fn push(&mut self, sink: &mut dyn Sink) {
        let mut fabric = fabric();
        let ends = fabric.station(self.id).ends.iter();
        let owing = ends.filter(|(_, end)| end.owes_written && self.dice.bool());
        let links: Vec<_> = owing.map(|(&index, _)| Link(index)).collect();
        for &link in &links {
            let end = fabric.end(self.id, link);
            end.owes_written = false;
            end.post_gathered();
            if self.memory.is_none() {
                fabric.drain(self.id, link, 0);
            }
        }
        drop(fabric);
        links.into_iter().for_each(|link| sink.written(link));
    }

    fn service(&mut self, sink: &mut dyn Sink, readable: bool) -> usize {
        if readable {
            self.signal.clear();
        }
        self.poll(sink)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.signal.as_fd())
    }

    fn arm(&mut self) -> Armed {
        let mut fabric = fabric();
        let station = fabric.station(self.id);
        let mut busy = !station.reports.is_empty();
        for end in station.ends.values_mut() {
            if end.blocked.is_some_and(|rail| end.has_room(rail)) {
                (end.blocked, busy) = (None, true);
            }
            busy |= end.owes_written || end.is_working() || end.has_awaited_room();
        }
        station.armed = !busy;
        if busy { Armed::Busy } else { Armed::Idle }
    }

    fn is_delivered(&mut self, link: Link) -> bool {
        !self.accepts(link, 0, true) || {
            let mut fabric = fabric();
            let end = fabric.end(self.id, link);
            end.gathered.is_empty() && end.rails[0].is_empty()
        }
    }

    fn rails(&self, _link: Link) -> usize {
        1 + usize::from(self.memory.is_some())
    }

    fn put_short(&mut self, to: &Target, data: View<'_>, notify: Option<u32>) -> Sent {
        self.put(to, data, notify, self.caps.put.short)
    }

    fn put_bcopy(&mut self, to: &Target, data: View<'_>, notify: Option<u32>) -> Sent {
        self.put(to, data, notify, self.caps.put.bcopy)
    }

    unsafe fn put_zcopy(
        &mut self,
        to: &Target,
        data: View<'_>,
        key: MemoryKey,
        notify: Option<u32>,
        token: Token,
    ) -> Sent {
        let work = Work::PutFrom(*to, self.borrow(data, key, token, false), notify);
        let within_caps = fits(data.len(), self.caps.put.zcopy);
        self.submit(to.link, to.rail, within_caps, work)
    }

    fn get_bcopy(&mut self, from: &Target, len: usize, token: Token) -> Sent {
        let work = Work::Get(*from, len, token);
        self.submit(from.link, from.rail, fits(len, self.caps.get.bcopy), work)
    }

    unsafe fn get_zcopy(
        &mut self,
        from: &Target,
        into: ViewMut<'_>,
        key: MemoryKey,
        token: Token,
    ) -> Sent {
        let work = Work::GetInto(*from, self.borrow(into.view(), key, token, true));
        let within_caps = fits(into.len(), self.caps.get.zcopy);
        self.submit(from.link, from.rail, within_caps, work)
    }

    fn atomic(&mut self, at: &Target, atomic: &Atomic, token: Token) -> Sent {
        let width = atomic.width();
        let offered = match atomic {
            Atomic::Add(_) | Atomic::CompareSwap { .. } => {
                self.caps.features.contains(Features::ATOMICS)
            }
            _ => width.is_power_of_two() && self.caps.masked_widths & width != 0,
        };
        let within_caps = offered && at.rail == 0 && at.address.is_multiple_of(width as u64);
        self.submit(at.link, 0, within_caps, Work::Atomic(*at, *atomic, token))
    }

    fn flush(&mut self, link: Link, token: Token) -> Sent {
        if !self.accepts(link, 0, true) {
            return Sent::Invalid;
        }
        let mut fabric = fabric();
        let mut reports = fabric.station(self.id).reports.iter();
        let unreported =
            reports.any(|(on, what)| *on == link && matches!(what, Report::Completed(..)));
        let end = fabric.end(self.id, link);
        if end.far.is_none() && self.memory.is_some() {
            return Sent::NoRoom;
        } else if end.is_working() {
            end.flushes.push_back((end.serial, token));
        } else if unreported {
            let report = Report::Completed(token, Vec::new());
            fabric.station(self.id).report(link, report);
        } else {
            return Sent::Done;
        }
        Sent::Later
    }
}

impl Drop for TinyLane {
    fn drop(&mut self) {
        let mut fabric = fabric();
        let ends = fabric.station(self.id).ends.keys();
        for link in ends.copied().map(Link).collect::<Vec<_>>() {
            let first = &mut fabric.end(self.id, link).rails[0];
            first.retain(|(_, work)| matches!(work, Work::Deliver(_) | Work::Put(..)));
            fabric.drain(self.id, link, 0);
            fabric.fail(self.id, link, error!(PeerFailed, "the peer left"));
        }
        fabric.stations.remove(&self.id);
    }
}
