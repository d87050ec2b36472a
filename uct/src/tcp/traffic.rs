//! Moves frames over the open links of a lane, and notices when one ends.

use super::connection::Connection;
use super::hot::{self, Advice, HotSockets};
use super::inbox::BATCH_LEN;
use super::links::{Links, State};
use super::spares::Spares;
use crate::inet::timeout::PeerTimeout;
use crate::links::{LinkSet, link_set};
use crate::room::RoomReports;
use crate::{Link, Sent, Sink};
use std::io;
use std::time::{Duration, Instant};
use ucs::Error;

/// How long a dropped lane waits for its frames to be delivered.
const LINGER: Duration = Duration::from_secs(2);

pub struct Traffic {
    pub links: Links,
    pub hot: HotSockets,
    pub timeout: PeerTimeout,
    pub room: RoomReports,
    batch: Box<[u8]>,
    spares: Spares,
    /// Grows whenever gathered frames are pushed.
    turn: u64,
    /// The links for which the sink awaits `written`, except those that wait for room to write.
    owing: LinkSet,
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
    pub fn new(timeout: PeerTimeout) -> Self {
        Self {
            links: Links::default(),
            hot: HotSockets::default(),
            timeout,
            room: RoomReports::new(),
            batch: vec![0; BATCH_LEN].into(),
            spares: Spares::default(),
            turn: 1,
            owing: link_set(),
            unannounced: link_set(),
            in_flight: link_set(),
            next_exam: Instant::now(),
        }
    }

    /// Lets `write` send a frame, given the turn, if the link is open and well.
    #[inline(always)]
    pub fn send(
        &mut self,
        link: Link,
        write: impl FnOnce(&mut Connection, &mut Spares, u64) -> io::Result<(Sent, usize)>,
    ) -> (Sent, usize) {
        let Some(entry) = self.links.get_mut(link) else {
            return (Sent::Invalid, 0);
        };
        let connection = match &mut entry.state {
            State::Open(connection) if !connection.is_doomed() => connection,
            _ => return (Sent::NoRoom, 0),
        };
        let was_empty = connection.outbox.is_empty();
        let outcome = write(connection, &mut self.spares, self.turn).unwrap_or_else(|cause| {
            connection.lose(cause);
            (Sent::NoRoom, 0)
        });
        match outcome.0 {
            Sent::NoRoom => self.rewatch(link, |it| it.full = true),
            Sent::Later if was_empty => _ = self.owing.insert(link),
            Sent::Later => {}
            _ => self.wrote_to(link),
        }
        outcome
    }

    /// As [`Lane::await_room`](crate::Lane::await_room).
    pub fn await_room(&mut self, link: Link) -> bool {
        if self.links.get_mut(link).is_none() {
            return false;
        }
        self.room.promise(link);
        // The send that was refused may itself have opened it.
        if (self.links.open(link)).is_some_and(|it| !it.full && !it.is_doomed()) {
            self.room.gain(link);
        }
        true
    }

    /// Notes that bytes are on their way, which must be acknowledged and may be answered.
    #[inline]
    pub fn wrote_to(&mut self, link: Link) {
        self.in_flight.insert(link);
        self.hot.expect();
    }

    /// Writes what has gathered, and returns for how many links it reported that.
    #[inline]
    pub fn push(&mut self, sink: &mut dyn Sink) -> usize {
        self.turn += 1;
        let mut reports = 0;
        while let Some(link) = self.owing.pop() {
            if (self.links.open(link)).is_some_and(|it| it.flush(&mut self.spares)) {
                sink.written(link);
                reports += 1;
            } else {
                self.rewatch(link, |it| it.full = true);
            }
            self.wrote_to(link);
        }
        reports
    }

    /// Delivers what has arrived on `link`, and reports it down if that was all.
    #[inline]
    pub fn read(&mut self, link: Link, sink: &mut dyn Sink) -> Reading {
        let Some(connection) = self.links.open(link) else {
            return Reading::default();
        };
        let buffers = (&mut self.batch[..], &mut self.spares);
        let mut progress = (connection.inbox).receive(&connection.socket, buffers, link, sink);
        if connection.inbox.stalled {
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
        let reading = self.read(link, sink);
        if reading.found {
            self.hot.heard(link);
        }
        let connection = self.links.open(link);
        let Some(connection) = connection.filter(|it| it.full && it.socket.is_writable()) else {
            return reading.reports;
        };
        if !connection.outbox.is_empty() {
            self.owing.insert(link);
        }
        self.room.gain(link);
        self.rewatch(link, |it| it.full = false);
        reading.reports + self.push(sink)
    }

    /// Reads the links that the event set does not speak for.
    #[inline]
    pub fn read_directly(&mut self, sink: &mut dyn Sink) -> usize {
        let mut reports = 0;
        if !self.unannounced.is_empty() {
            reports += self.read_unannounced(sink);
        }
        for slot in 0..hot::SLOTS {
            let Some(link) = self.hot.link(slot) else {
                continue;
            };
            let reading = self.read(link, sink);
            reports += reading.reports;
            match self.hot.read(slot, reading.found) {
                Advice::Stay => {}
                Advice::LeaveSet => self.rewatch(link, |it| it.read_directly = true),
                Advice::Rejoin => self.rewatch(link, |it| it.read_directly = false),
            }
        }
        reports
    }

    #[cold]
    fn read_unannounced(&mut self, sink: &mut dyn Sink) -> usize {
        let (mut links, mut reports) = (std::mem::take(&mut self.unannounced), 0);
        links.retain(|&link| {
            reports += self.read(link, sink).reports;
            let connection = self.links.open(link);
            connection.is_some_and(|it| it.is_doomed() || it.inbox.stalled)
        });
        self.unannounced = links;
        reports
    }

    /// Changes what an open link waits for.
    fn rewatch(&mut self, link: Link, change: impl FnOnce(&mut Connection)) {
        if let Some(connection) = self.links.open(link) {
            change(connection);
            if !connection.watch() {
                self.unannounced.insert(link);
            }
        }
    }

    /// Ends a link without a word to the sink.
    pub fn close(&mut self, link: Link) {
        self.links.remove(link);
        self.hot.forget(link);
        // The next link of this index must not hear of frames that it never sent.
        self.owing.swap_remove(&link);
        self.room.forget(link);
    }

    #[cold]
    pub fn report_down(&mut self, link: Link, cause: Error, sink: &mut dyn Sink) {
        self.close(link);
        sink.down(link, cause);
    }

    /// Lets quiet links cool, and dooms those behind a cut network.
    pub fn tick(&mut self, now: Instant) {
        for link in self.hot.tick(now).into_iter().flatten() {
            // The set has been asked in this turn already, and did not speak for it.
            self.unannounced.insert(link);
            self.rewatch(link, |it| it.read_directly = false);
        }
        if now >= self.next_exam {
            self.next_exam = now + self.timeout.interval();
            self.in_flight.retain(|&link| {
                let Some(connection) = unacknowledged(&mut self.links, link) else {
                    return false;
                };
                if self.timeout.has_run_out(&connection.socket) {
                    connection.lose(io::ErrorKind::TimedOut.into());
                }
                true
            });
        }
    }

    /// When [`Traffic::tick`] must run although no event came.
    pub fn wake_at(&mut self) -> Option<Instant> {
        while unacknowledged(&mut self.links, *self.in_flight.last()?).is_none() {
            self.in_flight.pop();
        }
        Some(self.next_exam)
    }

    /// Makes the event set speak for every link, and says whether the worker may sleep.
    pub fn arm(&mut self) -> bool {
        self.turn += 1;
        for link in self.hot.arm().into_iter().flatten() {
            self.rewatch(link, |it| it.read_directly = false);
        }
        for &link in &self.owing {
            self.links.open(link).map(|it| it.flush(&mut self.spares));
        }
        !self.room.keep_awake() && self.owing.is_empty() && self.unannounced.is_empty()
    }
}

/// The link's connection, if the peer has yet to acknowledge some of its bytes.
fn unacknowledged(links: &mut Links, link: Link) -> Option<&mut Connection> {
    links.open(link).filter(|it| it.socket.has_unacknowledged())
}

impl Drop for Traffic {
    fn drop(&mut self) {
        let mut waiting: Vec<_> = self.links.numbers().collect();
        let deadline = Instant::now() + LINGER;
        loop {
            // A peer that waits to write to us may not read until it can.
            waiting.retain(|&link| {
                let stays = self.links.open(link).is_some_and(|connection| {
                    connection.flush(&mut self.spares);
                    !connection.is_delivered() && connection.socket.discard_input()
                });
                if !stays {
                    self.links.remove(link);
                }
                stays
            });
            if waiting.is_empty() || Instant::now() >= deadline {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
