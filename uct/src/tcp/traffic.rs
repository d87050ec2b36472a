//! Moves frames over the open links of a lane, and notices when one ends.

use super::connection::Connection;
use super::heat::{self, Advice, Heat};
use super::inbox::BATCH_LEN;
use super::links::{LinkSet, Links, State};
use super::pool::Pool;
use super::silence::Patience;
use crate::{Link, Sent, Sink};
use std::io;
use std::time::{Duration, Instant};
use ucs::Error;
use ucs::event::Interest;

/// How long a dropped lane waits for its frames to be delivered.
const LINGER: Duration = Duration::from_secs(2);

pub struct Traffic {
    pub links: Links,
    pub heat: Heat,
    pub patience: Patience,
    batch: Box<[u8]>,
    pool: Pool,
    /// Grows whenever gathered frames are pushed.
    turn: u64,
    /// The links for which the sink awaits `written`.
    owing: LinkSet,
    /// Those that answered "no room".
    refused: LinkSet,
    /// Those with work that no event will announce.
    unannounced: LinkSet,
    /// Those that may have unacknowledged bytes, and when to examine them next.
    in_flight: LinkSet,
    next_exam: Instant,
}

/// What reading a link came to.
#[derive(Clone, Copy, Default)]
pub struct Reading {
    pub reports: usize,
    /// Whether bytes came, on a link that is still there.
    pub found: bool,
}

impl Traffic {
    pub fn new(patience: Patience) -> Self {
        Self {
            links: Links::default(),
            heat: Heat::default(),
            patience,
            batch: vec![0; BATCH_LEN].into(),
            pool: Pool::default(),
            turn: 1,
            owing: LinkSet::default(),
            refused: LinkSet::default(),
            unannounced: LinkSet::default(),
            in_flight: LinkSet::default(),
            next_exam: Instant::now(),
        }
    }

    /// Lets `write` send a frame, given the turn, if the link is open and well.
    #[inline(always)]
    pub fn send(
        &mut self,
        link: Link,
        write: impl FnOnce(&mut Connection, &mut Pool, u64) -> io::Result<(Sent, usize)>,
    ) -> (Sent, usize) {
        let Some(entry) = self.links.get(link) else {
            return (Sent::Invalid, 0);
        };
        let mut outcome = (Sent::NoRoom, 0);
        if let State::Open(connection) = &mut entry.state
            && !connection.is_doomed()
        {
            match write(connection, &mut self.pool, self.turn) {
                Ok(taken) => outcome = taken,
                Err(cause) => connection.lose(cause),
            }
        }
        entry.refused = outcome.0 == Sent::NoRoom;
        if entry.refused {
            self.refused.insert(link);
            return outcome;
        }
        if outcome.0 == Sent::Later {
            self.owing.insert(link);
        }
        self.wrote_to(link);
        outcome
    }

    /// Notes that bytes are on their way, which must be acknowledged and may be answered.
    #[inline]
    pub fn wrote_to(&mut self, link: Link) {
        self.in_flight.insert(link);
        self.heat.expect();
    }

    /// Writes what has gathered, and returns for how many links it reported that.
    #[inline]
    pub fn push(&mut self, sink: &mut dyn Sink) -> usize {
        self.turn += 1;
        let mut reports = 0;
        self.owing.retain(|link| {
            let Some(connection) = self.links.open(link) else {
                return false;
            };
            self.in_flight.insert(link);
            if !connection.flush(&mut self.pool) {
                return true;
            }
            self.heat.expect();
            sink.written(link);
            reports += 1;
            false
        });
        reports
    }

    /// Delivers what has arrived on `link`, and reports it down if that was all.
    #[inline]
    pub fn read(&mut self, link: Link, sink: &mut dyn Sink) -> Reading {
        let Some(connection) = self.links.open(link) else {
            return Reading::default();
        };
        let buffers = (&mut self.batch[..], &mut self.pool);
        let mut progress = (connection.inbox).receive(&connection.socket, buffers, link, sink);
        if connection.inbox.is_stalled() {
            self.unannounced.insert(link);
        }
        let found = progress.bytes > 0 && progress.end.is_none();
        if found {
            connection.doubted = None;
        }
        if let Some(end) = progress.end {
            let cause = connection.cause(end);
            self.report_down(link, cause, sink);
            progress.reports += 1;
        }
        let reports = progress.reports;
        Reading { reports, found }
    }

    /// Acts on an event of an open link.
    pub fn on_event(&mut self, link: Link, sink: &mut dyn Sink) -> usize {
        // Interest in room lasts for one sleep.
        self.rejoin(link, Interest::Read);
        let reading = self.read(link, sink);
        if reading.found {
            self.heat.heard(link);
        }
        reading.reports
    }

    /// Reads the links that the event set does not speak for.
    #[inline]
    pub fn read_directly(&mut self, sink: &mut dyn Sink) -> usize {
        let mut reports = 0;
        if !self.unannounced.is_empty() {
            reports += self.read_unannounced(sink);
        }
        for slot in 0..heat::SLOTS {
            let Some(link) = self.heat.link(slot) else {
                continue;
            };
            let reading = self.read(link, sink);
            reports += reading.reports;
            match self.heat.read(slot, reading.found) {
                Advice::Stay => {}
                Advice::LeaveSet => {
                    if let Some(connection) = self.links.open(link) {
                        connection.socket.unwatch();
                    }
                }
                Advice::Rejoin => self.rejoin(link, Interest::Read),
            }
        }
        reports
    }

    #[cold]
    fn read_unannounced(&mut self, sink: &mut dyn Sink) -> usize {
        let (mut links, mut reports) = (std::mem::take(&mut self.unannounced), 0);
        links.retain(|link| {
            reports += self.read(link, sink).reports;
            let connection = self.links.open(link);
            connection.is_some_and(|it| it.is_doomed() || it.inbox.is_stalled())
        });
        self.unannounced = links;
        reports
    }

    fn rejoin(&mut self, link: Link, interest: Interest) {
        if (self.links.open(link)).is_some_and(|connection| !connection.watch(interest)) {
            self.unannounced.insert(link);
        }
    }

    /// Ends a link without a word to the sink.
    pub fn close(&mut self, link: Link) {
        self.links.remove(link);
        self.heat.forget(link);
        // The next link of this index must not hear of frames that it never sent.
        self.owing.retain(|other| other != link);
    }

    #[cold]
    pub fn report_down(&mut self, link: Link, cause: Error, sink: &mut dyn Sink) {
        self.close(link);
        sink.down(link, cause);
    }

    /// Lets quiet links cool, and dooms those behind a cut network.
    pub fn tick(&mut self, now: Instant) {
        for link in self.heat.tick(now).into_iter().flatten() {
            self.rejoin(link, Interest::Read);
        }
        if now >= self.next_exam {
            self.next_exam = now + self.patience.interval();
            self.forget_acknowledged(|connection, patience| {
                if patience.has_run_out(&connection.socket) {
                    connection.lose(io::ErrorKind::TimedOut.into());
                }
            });
        }
    }

    fn forget_acknowledged(&mut self, examine_other: impl Fn(&mut Connection, Patience)) {
        self.in_flight.retain(|link| {
            (self.links.open(link))
                .filter(|connection| connection.socket.has_unacknowledged())
                .map(|connection| examine_other(connection, self.patience))
                .is_some()
        });
    }

    /// When [`Traffic::tick`] must run although no event came.
    pub fn wake_at(&mut self) -> Option<Instant> {
        self.forget_acknowledged(|_, _| {});
        (!self.in_flight.is_empty()).then_some(self.next_exam)
    }

    /// Makes the event set speak for every link, and says whether the worker may sleep.
    pub fn arm(&mut self) -> bool {
        self.turn += 1;
        for link in self.heat.arm().into_iter().flatten() {
            self.rejoin(link, Interest::Read);
        }
        let mut busy = false;
        self.owing.retain(|link| {
            if let Some(connection) = self.links.open(link) {
                self.in_flight.insert(link);
                busy |= connection.flush(&mut self.pool) || !connection.watch(Interest::Both);
            }
            true
        });
        self.refused.retain(|link| {
            let Some(entry) = self.links.get(link) else {
                return false;
            };
            // Room is announced once, so a caller that has nothing more to send can sleep.
            if let (true, State::Open(connection)) = (entry.refused, &mut entry.state)
                && connection.outbox.is_empty()
            {
                entry.refused =
                    !connection.socket.is_writable() && connection.watch(Interest::Both);
                busy |= !entry.refused;
            }
            entry.refused
        });
        !busy && self.unannounced.is_empty()
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        let mut waiting: Vec<_> = std::mem::take(&mut self.links).into_connections().collect();
        let deadline = Instant::now() + LINGER;
        loop {
            // A peer that waits to write to us may not read until it can.
            waiting.retain_mut(|connection| {
                connection.flush(&mut self.pool);
                !connection.is_delivered() && connection.socket.discard_input()
            });
            if waiting.is_empty() || Instant::now() >= deadline {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
