//! The single-threaded core of a worker: the net, the protocols, and the only code that sees them all.
//! It queues what is due to the user and never calls the user itself, pack and unpack callbacks aside.

mod calls;
mod open;
mod receive;
mod send;
mod sleep;
mod stand_in;

pub(crate) use calls::Event;
pub(crate) use open::Missing;

use crate::helper::Signs;
use crate::net::{Net, shut_down};
use crate::proto::am::Arrivals;
use crate::proto::cm::{ConnectionManager, FIRST_TOKEN};
use crate::proto::rma::{Initiator, Target};
use crate::proto::stream::Streams;
use crate::proto::tag::Tags;
use crate::request::PeerId;
use sleep::{MAX_LANES, Sleep};
use stand_in::StandIn;
use ucs::Error;
use ucs::clock::{MICROSECOND, Pacer, cycles};
use uct::Lane;

/// How often a failed peer's other lanes are polled for what it sent before it left.
const LAST_POLLS: usize = 1024;

/// A turn that finds nothing else looks at the descriptors, unless one has done so this recently.
const SERVICE_EVERY: u64 = 50 * MICROSECOND;

/// All that a worker's lock protects, but for the user's handlers.
#[repr(C)]
pub struct Core {
    /// It comes first, so that the lanes go before any buffer that a protocol owns.
    pub(crate) net: Net,
    pub(crate) tags: Tags,
    pub(crate) arrivals: Arrivals,
    pub(crate) streams: Streams,
    pub(crate) initiator: Initiator,
    pub(crate) target: Target,
    pub(crate) connections: ConnectionManager,
    pub(crate) sleep: Sleep,
    pub(crate) signs: Signs,
    /// When the descriptors are looked at: by the count of turns, and by the time in cycles.
    pacer: Pacer,
    service_at: u64,
    stand_in: StandIn,
    /// The lane that is reporting.
    lane: usize,
}

impl Core {
    /// Lets each lane that has its bit in `which` report, and adds up what `call` returns.
    #[inline(always)]
    fn each_lane(
        &mut self,
        mut which: u32,
        mut call: impl FnMut(&mut dyn Lane, &mut Self) -> usize,
    ) -> usize {
        let (mut lanes, mut count) = (self.net.lend_lanes(), 0);
        while which != 0 {
            let index = which.trailing_zeros() as usize;
            let Some(lane) = lanes.get_mut(index) else {
                break;
            };
            self.lane = index;
            count += call(&mut **lane, self);
            which &= which - 1;
        }
        self.net.restore_lanes(lanes);
        self.target.leave();
        count
    }

    /// The first half of a turn: takes what has arrived, and returns how much that was.
    #[inline(always)]
    pub(crate) fn poll(&mut self) -> usize {
        if self.pacer.due() {
            return self.service();
        }
        match self.poll_lanes() {
            0 => self.idle(),
            count => {
                self.sleep.note_traffic();
                count
            }
        }
    }

    #[inline(always)]
    fn poll_lanes(&mut self) -> usize {
        self.each_lane(
            self.net.peers.linked(),
            #[inline(always)]
            |lane, sink| lane.poll(sink),
        )
    }

    /// The rest of a poll that has found nothing, and so can afford to read the clock.
    #[inline(always)]
    fn idle(&mut self) -> usize {
        let now = cycles();
        self.signs.show_idle(now);
        match now < self.service_at.min(self.net.nudge_at()) {
            true => 0,
            false => self.keep_time(now),
        }
    }

    #[inline(never)]
    fn keep_time(&mut self, now: u64) -> usize {
        if now >= self.net.nudge_at() {
            self.net.nudge(now);
        }
        if now < self.service_at {
            0
        } else {
            self.service()
        }
    }

    /// Whether there is nothing to send, to report or to call.
    #[inline(always)]
    pub(crate) fn is_idle(&self) -> bool {
        self.net.work() | self.calls() | self.net.unreported == 0
    }

    /// The second half: sends what waits, and returns how much happened.
    #[inline(always)]
    pub(crate) fn finish_turn(&mut self) -> usize {
        self.send_waiting() + std::mem::take(&mut self.net.unreported)
    }

    #[inline(always)]
    fn send_waiting(&mut self) -> usize {
        if self.net.work() > 0 { self.work() } else { 0 }
    }

    /// The owner's turn with the work that needs a system call, done by the clock.
    #[inline(never)]
    fn service(&mut self) -> usize {
        self.take_back();
        self.sleep.disarm();
        let ((count, _), now) = (self.read_descriptors(), cycles());
        self.signs.show_idle(now);
        self.keep_promise(count, now);
        count
    }

    /// Services and polls every lane. Returns how much happened, and whether a descriptor was readable.
    fn read_descriptors(&mut self) -> (usize, bool) {
        let (mut readable, mut sockets) = (0u64, Vec::new());
        self.sleep.set.each_ready(|token| match token {
            FIRST_TOKEN.. => sockets.push(token),
            lane => readable |= 1 << lane,
        });
        let count = self.each_lane(u32::MAX, |lane, sink| {
            let readable = readable >> sink.lane & 1 != 0;
            lane.service(sink, readable) + lane.poll(sink)
        });
        self.net.check_draining();
        self.net.review_allowances(self.arrivals.backlog());
        self.net.offer_unused();
        self.net.tools.registrar.tidy();
        let any = readable & !(1 << MAX_LANES) != 0 || !sockets.is_empty();
        let mut count = count + self.tear_down();
        if !sockets.is_empty() || self.connections.has_deadlines() {
            count += self.connections.service(&mut self.net, sockets);
        }
        self.service_at = cycles() + SERVICE_EVERY;
        (count, any)
    }

    #[inline(never)]
    fn work(&mut self) -> usize {
        let mut count = self.tear_down();
        loop {
            count += self.send_ready() + self.push() + self.tear_down();
            self.net.peers.take_last_posted();
            // A close that finishes has a goodbye to send before its caller stops making progress.
            match self.net.finish_closes(false) {
                0 => return count,
                closed => count += closed,
            }
        }
    }

    /// Writes what the lanes have gathered, and returns for how many peers.
    #[inline]
    fn push(&mut self) -> usize {
        let before = self.net.peers.gathering();
        if before > 0 {
            self.each_lane(self.net.peers.linked(), |lane, sink| {
                lane.push(sink);
                0
            });
        }
        before.saturating_sub(self.net.peers.gathering())
    }

    /// Polls the lanes on which a peer has a link.
    fn poll_peer(&mut self, id: PeerId) -> usize {
        let lanes = self
            .net
            .peers
            .links(id)
            .iter()
            .fold(0, |bits, (lane, _)| bits | 1 << lane);
        self.each_lane(lanes, |lane, sink| lane.poll(sink))
    }

    /// Ends the peers that have failed, and returns how many.
    #[inline(always)]
    fn tear_down(&mut self) -> usize {
        let mut count = 0;
        while let Some((id, cause)) = self.net.peers.next_broken() {
            self.tear_down_peer(id, &cause);
            count += 1;
        }
        if count > 0 {
            self.net.rejoin();
        }
        count
    }

    #[cold]
    fn tear_down_peer(&mut self, id: PeerId, cause: &Error) {
        (0..LAST_POLLS).find(|_| self.poll_peer(id) == 0);
        self.tags.abort(&mut self.net, id, cause);
        self.tags.abandon_deposits(&mut self.net, id);
        self.arrivals.abort(id);
        self.initiator.forget(id);
        self.target.forget(id);
        self.net.tear_down(id, cause);
    }

    /// Zero unless a notification or a handler is due.
    #[inline(always)]
    pub(crate) fn calls(&self) -> usize {
        self.net.notifier.work() | self.net.notices.len() | self.arrivals.due()
    }

    /// Ends every link and fails every operation. Their notifications become due.
    pub(crate) fn shut_down(&mut self) {
        self.net.resume();
        self.finish_turn();
        self.end(&shut_down());
    }

    /// As [`Core::shut_down`], and sends nothing more.
    #[cold]
    pub(crate) fn end(&mut self, cause: &Error) {
        self.target.leave();
        self.connections.clear();
        self.net.shut_down(cause);
        self.tags.fail_all(&mut self.net, cause);
        self.arrivals = Arrivals::default();
        self.sleep.interrupt();
    }
}
