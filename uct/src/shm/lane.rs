//! One worker's `shm` lane, with the two paths that every small frame takes: send and poll.
//!
//! While a ring is polled neither has a fence, a locked instruction, an allocation or a system call.

use super::RETRY;
use super::bell::{BELL_SIZE, Bell, BellArea};
use super::blocked::Blocked;
use super::link::{Connection, Links, State};
use super::lobby::{self, Lobby};
use super::polled::Polled;
use super::pool::{CHUNK, Pool, PoolArea};
use super::process::Processes;
use super::ring::{self, CREDIT_EVERY, LINE, Receiver, SHORT, Sender, Step};
use super::send::SPILL_UP_TO;
use super::warm::Warmth;
use crate::{Armed, Caps, Features, Header, Identity, Lane, Limits, Link, Sent, Sink};
use std::mem::take;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;
use ucs::event::EventSet;
use ucs::memory::SharedFile;
use ucs::settings::Tricks;
use ucs::{Error, ErrorKind, Result, Settings, View, error};

pub struct Shm {
    pub links: Links,
    pub polled: Polled,
    /// Whether a frame has been sent since one last arrived: a stream rather than a ping-pong.
    pub streaming: bool,
    /// Whether the last poll found nothing.
    waited: bool,
    pub warmth: Warmth,
    /// The links that are about to be reported down.
    pub ending: Vec<u32>,
    pub blocked: Blocked,
    /// The links that are dialling or stalled.
    pub retrying: Vec<u32>,
    next_retry: Instant,
    pub pool: Option<Pool>,
    /// How many more large frames go without a chunk before a costly way to get one is tried again.
    pub pool_backoff: u32,
    pub lobby: Lobby,
    pub processes: Processes,
    pub events: Arc<EventSet>,
    pub bell_file: SharedFile,
    pub owner: Identity,
    pub tricks: Tricks,
    caps: Caps,
}

impl Shm {
    pub fn open(owner: &Identity, settings: &Settings) -> Result<Self> {
        let tricks = settings.tuning().tricks;
        let events = Arc::new(EventSet::new()?);
        let bell_file = SharedFile::create(c"rucx-bell", BELL_SIZE)?;
        Ok(Self {
            links: Links::default(),
            polled: Polled::new(Bell::new(BellArea::map(&bell_file)?)),
            streaming: false,
            waited: false,
            warmth: Warmth::new(tricks),
            ending: Vec::new(),
            blocked: Blocked::new(),
            retrying: Vec::new(),
            next_retry: Instant::now(),
            pool: None,
            pool_backoff: 0,
            lobby: Lobby::open(owner, settings.handshake_timeout, &events)?,
            processes: Processes::default(),
            events,
            bell_file,
            owner: *owner,
            tricks,
            caps: Caps {
                features: Features::SHARED_MEMORY,
                send: Limits {
                    short: SHORT,
                    bcopy: CHUNK,
                    zcopy: 0,
                },
                // A faster copy gains less from being split.
                pipeline: match !tricks.contains(Tricks::LOOP_SHARED) {
                    true => 16 << 10,
                    false => 8 << 10,
                },
                rendezvous_from: (64 << 10) + 1,
                latency_ns: 80,
                bytes_per_ns: 20,
                ..Caps::default()
            },
        })
    }

    /// Runs `action`, and once more with the reserve descriptor free if it met a limit.
    pub fn with_reserve<T>(&mut self, mut action: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        match action(self) {
            Err(cause)
                if cause.kind() == ErrorKind::Exhausted && self.lobby.reserve.take().is_some() =>
            {
                let outcome = action(self);
                self.lobby.restore_reserve();
                outcome
            }
            outcome => outcome,
        }
    }

    /// Has the link reported down by the next poll or service. The first cause counts.
    #[cold]
    pub fn end(&mut self, link: u32, cause: Error) {
        let Some(connection) = self.links.get(link) else {
            return;
        };
        if !matches!(connection.state, State::Ending(_) | State::Lingering) {
            connection.state = State::Ending(cause);
            connection.tx.iter_mut().for_each(|ring| ring.forget_room());
            self.ending.push(link);
        }
    }

    #[inline(always)]
    fn send_in_slot(&mut self, link: Link, header: &Header, body: View<'_>) -> Sent {
        if body.len() > ring::inline_limit(header) {
            return Sent::Invalid;
        }
        let ring = self.links.get(link.0).and_then(|found| found.tx.as_mut());
        let Some(ring) = ring.filter(|ring| ring.has_slot()) else {
            return self.send_any(link.0, header, body);
        };
        ring.write_inline(header, body);
        if std::mem::replace(&mut self.streaming, true) {
            ring.claim_ahead(self.tricks);
        }
        if ring.must_announce() {
            return self.announce(link.0);
        }
        Sent::Done
    }

    #[inline(never)]
    fn send_wide(&mut self, link: Link, header: &Header, body: View<'_>) -> Sent {
        self.send_in_slot(link, header, body)
    }

    #[inline(never)]
    fn send_word_slowly(&mut self, link: Link, kind: u8, word: u64, body: View<'_>) -> Sent {
        self.send_in_slot(link, &Header::new(kind, [word]), body)
    }

    /// Delivers frames of one ring, as many as it takes to give its sender credit.
    #[inline(always)]
    pub fn drain(&mut self, link: u32, sink: &mut dyn Sink) -> usize {
        self.drain_up_to(CREDIT_EVERY as usize, link, sink)
    }

    #[inline(always)]
    fn drain_up_to(&mut self, most: usize, link: u32, sink: &mut dyn Sink) -> usize {
        let Some(Connection {
            rx: Some(ring),
            peer_pool,
            ..
        }) = self.links.get(link)
        else {
            return 0;
        };
        for delivered in 0..most {
            let word = ring.step_word(
                #[inline(always)]
                |kind, word, body| sink.word(Link(link), kind, word, body),
            );
            match word.unwrap_or_else(|| step(ring, peer_pool, self.tricks, link, sink)) {
                Step::Delivered => {}
                Step::Enough => return delivered + 1,
                Step::Empty => return delivered,
                step => return delivered + self.interrupted(link, step, sink),
            }
        }
        most
    }

    #[cold]
    fn interrupted(&mut self, link: u32, step: Step, sink: &mut dyn Sink) -> usize {
        let Some(connection) = self.links.get(link) else {
            return 0;
        };
        match (step, &connection.state) {
            (Step::Wake, _) => {
                if let Err(cause) = connection.announce() {
                    self.end(link, cause);
                }
                1
            }
            (Step::NeedsPool, State::Open) => self.fetch_pool(link, sink),
            (Step::NeedsPool, _) => 0,
            _ => {
                // This cause is the one that explains why frames are missing.
                let cause = ring::damaged("a frame's size or place is impossible");
                self.end(link, cause.clone());
                if let Some(connection) = self.links.get(link) {
                    connection.state = State::Ending(cause);
                }
                0
            }
        }
    }

    /// The rest of a poll, from the first polled ring that has a frame.
    #[inline(never)]
    fn deliver(&mut self, mut position: usize, sink: &mut dyn Sink) -> usize {
        let mut reported = 0;
        self.streaming = false;
        while let Some(&link) = self.polled.links.get(position) {
            reported += self.drain(link, sink);
            position += 1;
        }
        reported
    }

    #[inline(never)]
    fn deliver_only(&mut self, link: u32, sink: &mut dyn Sink) -> usize {
        self.streaming = false;
        self.drain(link, sink)
    }

    /// An answer that was waited for goes up alone: the next slot is most likely empty, and in the
    /// peer's cache.
    #[inline(always)]
    fn poll_only(&mut self, link: u32, sink: &mut dyn Sink) -> usize {
        let Some(Connection {
            rx: Some(ring), tx, ..
        }) = self.links.get(link)
        else {
            return 0;
        };
        if !ring.is_ready() {
            return self.idle();
        }
        if !(take(&mut self.waited) && self.streaming) {
            return self.deliver_only(link, sink);
        }
        self.streaming = false;
        if self.tricks.contains(Tricks::PREFETCH_ANSWER) {
            tx.iter().for_each(Sender::expect_frame);
        }
        match ring.take_word() {
            Some((kind, word, body)) => {
                sink.word(Link(link), kind, word, body);
                1
            }
            None => self.deliver_one(link, sink),
        }
    }

    #[inline(never)]
    fn deliver_one(&mut self, link: u32, sink: &mut dyn Sink) -> usize {
        self.drain_up_to(1, link, sink)
    }

    #[inline(always)]
    fn idle(&mut self) -> usize {
        self.waited = true;
        if self.warmth.left > 0 {
            self.warm_up();
        }
        0
    }

    #[inline(never)]
    fn poll_several(&mut self, sink: &mut dyn Sink) -> usize {
        let ready = self
            .polled
            .links
            .iter()
            .position(|&link| self.links.has_frame(link));
        match ready {
            Some(position) => self.deliver(position, sink),
            None => self.idle(),
        }
    }

    #[cold]
    fn poll_everything(&mut self, sink: &mut dyn Sink) -> usize {
        if self.polled.bell.has_rung() {
            (self.polled).answer_bell(&mut self.links, |rung| self.blocked.look(rung));
        }
        self.poll_several(sink) + self.report_ends(sink) + self.blocked.poll(&mut self.links, sink)
    }
}

#[inline(never)]
fn step(
    ring: &mut Receiver,
    pool: &Option<PoolArea>,
    tricks: Tricks,
    link: u32,
    sink: &mut dyn Sink,
) -> Step {
    ring.step(pool, |header, body| {
        if (LINE..=tricks.longest_prefetched()).contains(&body.len()) {
            body.prefetch();
        }
        match header.used() {
            &[word] => sink.word(Link(link), header.kind, word, body),
            _ => {
                sink.frame(Link(link), header, body);
                true
            }
        }
    })
}

// SAFETY: it has no zcopy operation, and copies every body before the call returns.
unsafe impl Lane for Shm {
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn address(&self) -> Vec<u8> {
        self.lobby.name.to_le_bytes().into()
    }

    fn connect(&mut self, peer: &Identity, address: &[u8], channel: u32) -> Result<Link> {
        if !self.owner.host.may_be_local(&peer.host) {
            return Err(error!(
                Unreachable,
                "the peer is on another host or in another network namespace"
            ));
        }
        let name = address
            .try_into()
            .map_err(|_| error!(Malformed, "the peer's shm address is damaged"))?;
        self.link_to(peer, u64::from_le_bytes(name), channel)
            .map(Link)
    }

    fn disconnect(&mut self, link: Link) {
        self.close(link.0);
    }

    fn send_short(&mut self, link: Link, header: &Header, body: View<'_>) -> Sent {
        // With these bounds known, the size check and most of the copy compile to nothing.
        if usize::from(header.count) <= Header::MAX_WORDS && body.len() <= 16 {
            return self.send_in_slot(link, header, body);
        }
        self.send_wide(link, header, body)
    }

    fn send_word(&mut self, link: Link, kind: u8, word: u64, body: View<'_>) -> Sent {
        let ring = self.links.get(link.0).and_then(|found| found.tx.as_mut());
        let Some(ring) = ring.filter(|ring| body.len() <= 32 && ring.has_slot()) else {
            return self.send_word_slowly(link, kind, word, body);
        };
        ring.write_word(kind, word, body);
        if std::mem::replace(&mut self.streaming, true) {
            ring.claim_ahead(self.tricks);
        }
        if ring.must_announce() {
            self.announce(link.0)
        } else {
            Sent::Done
        }
    }

    fn send_bcopy(&mut self, link: Link, header: &Header, body: View<'_>) -> Sent {
        if body.len() > CHUNK {
            return Sent::Invalid;
        }
        let ring = self.links.get(link.0).and_then(|found| found.tx.as_mut());
        if let Some(ring) = ring.filter(|ring| ring.has_slot())
            && (SHORT + 1..=SPILL_UP_TO).contains(&body.len())
            && ring.write_spilled(header, body)
        {
            let answers = !std::mem::replace(&mut self.streaming, true);
            self.warmth.note(link.0, body.len(), answers);
            ring.prefetch_spill(self.tricks);
            if !answers {
                ring.claim_ahead(self.tricks);
            }
            return match ring.must_announce() {
                true => self.announce(link.0),
                false => Sent::Done,
            };
        }
        self.send_any(link.0, header, body)
    }

    fn send_file(&mut self, link: Link, name: u64, file: &SharedFile) -> Sent {
        self.pass_file(link.0, name, file)
    }

    fn await_room(&mut self, link: Link) -> bool {
        self.blocked.await_room(&mut self.links, link)
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> usize {
        if self.polled.bell.has_rung() || !self.ending.is_empty() || self.blocked.needs_poll() {
            return self.poll_everything(sink);
        }
        match self.polled.links[..] {
            [link] => self.poll_only(link, sink),
            [] => self.idle(),
            _ => self.poll_several(sink),
        }
    }

    fn service(&mut self, sink: &mut dyn Sink, readable: bool) -> usize {
        let (now, mut reported) = (Instant::now(), 0);
        let mut admit = self.lobby.deadline(now).is_some_and(|due| due <= now);
        if readable {
            self.polled.bell.disarm();
            for token in self.events.ready() {
                match u32::try_from(token) {
                    Ok(link) => reported += self.attend(link, sink),
                    Err(_) if token == lobby::TOKEN => admit = true,
                    Err(_) => self.process_ended(token),
                }
            }
        }
        if now >= self.next_retry {
            self.next_retry = now + RETRY / 2;
            admit |= self.lobby.starved.is_some();
            reported += self.retry(sink);
            self.blocked.tick(&mut self.links);
        }
        self.blocked.end_grace(&mut self.links, now);
        if admit {
            self.lobby.admit();
        }
        if let Some((link, cause)) = self.polled.review(&mut self.links, now) {
            self.end(link, cause);
        }
        reported += self.report_ends(sink) + self.report_arrivals(sink);
        reported + self.blocked.poll(&mut self.links, sink)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.events.as_fd())
    }

    fn arm(&mut self) -> Armed {
        let now = Instant::now();
        let senders = self.blocked.arm(&mut self.links);
        if senders == Armed::Busy || !self.ending.is_empty() {
            return Armed::Busy;
        }
        let receivers = self.polled.arm(&mut self.links, now);
        if receivers == Armed::Busy {
            return Armed::Busy;
        }
        let limit = |armed| match armed {
            Armed::For(span) => Some(span),
            _ => None,
        };
        let lobby = self
            .lobby
            .deadline(now)
            .map(|due| due.saturating_duration_since(now));
        let retry = (!self.retrying.is_empty()).then_some(RETRY);
        let limits = [limit(senders), limit(receivers), lobby, retry];
        limits
            .into_iter()
            .flatten()
            .min()
            .map_or(Armed::Idle, Armed::For)
    }
}
