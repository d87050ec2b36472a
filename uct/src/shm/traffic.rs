//! Delivers the frames of a lane's links, and ends those links once their last frames are up.
//!
//! While a ring is polled, a frame costs no fence, locked instruction, allocation or system call.

use super::home::Home;
use super::inbound::Inbound;
use super::link::{Links, State};
use super::message::Message;
use super::outbound::Outbound;
use super::ring::{self, CREDIT_EVERY, Receiver, SLOT, SLOTS, Step};
use crate::{Armed, Link, Sink};
use std::sync::Arc;
use std::time::Instant;
use ucs::settings::Tricks;
use ucs::{ErrorKind, Result};

pub struct Traffic {
    pub links: Links,
    pub inbound: Inbound,
    pub outbound: Outbound,
}

impl Traffic {
    pub fn new(home: &Arc<Home>, tricks: Tricks) -> Result<Self> {
        Ok(Self {
            links: Links::new(home.clone())?,
            inbound: Inbound::new(&home.bell)?,
            outbound: Outbound::new(tricks),
        })
    }

    #[inline(always)]
    pub fn sending(&mut self) -> (&mut Outbound, &mut Links) {
        (&mut self.outbound, &mut self.links)
    }

    /// Whether [`Traffic::poll`] alone would leave something undone.
    #[inline(always)]
    pub fn has_chores(&self) -> bool {
        self.links.chores || self.inbound.bell.has_rung()
    }

    /// Delivers the frames of the polled rings.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut dyn Sink) -> usize {
        match self.inbound.polled.len() {
            1 => self.poll_ring(0, sink),
            _ => self.scan(sink),
        }
    }

    #[inline(never)]
    fn scan(&mut self, sink: &mut dyn Sink) -> usize {
        let sources = self.inbound.polled.values().enumerate();
        let mut ready = sources.filter(|(_, from)| from.ring.await_frame().is_some());
        match (ready.next(), ready.next()) {
            (Some((only, _)), None) => self.poll_ring(only, sink),
            (None, _) => self.outbound.idle(&mut self.links),
            _ => {
                self.outbound.on_arrival();
                self.drain(sink)
            }
        }
    }

    /// When one word is all that is delivered, nothing has to be remembered across the call of the sink.
    #[inline(always)]
    fn poll_ring(&mut self, position: usize, sink: &mut dyn Sink) -> usize {
        let from = &mut self.inbound.polled[position];
        let Some(frame) = from.ring.await_frame() else {
            return self.outbound.idle(&mut self.links);
        };
        // In an exchange the peer has taken the next slot's line already, and a look would hold this frame up.
        let is_answer = self.outbound.on_arrival();
        if (is_answer || !from.ring.has_frame_after(frame))
            && let Some((kind, word, body)) = from.ring.take_word(frame)
        {
            sink.word(from.link, kind, word, body);
            return 1;
        }
        self.drain(sink)
    }

    /// A busy ring's turn ends when it gives credit for slots.
    #[inline(never)]
    fn drain(&mut self, sink: &mut dyn Sink) -> usize {
        let mut reported = 0;
        for (&link, from) in &mut self.inbound.polled {
            while let Some(frame) = from.ring.peek() {
                reported += 1;
                from.ring.prefetch_after(frame);
                let more = match from.ring.take_word(frame) {
                    Some((kind, word, body)) => sink.word(link, kind, word, body),
                    None => {
                        let (ring, tricks) = (&mut from.ring, self.outbound.tricks);
                        let step = deliver(&mut self.links, link, ring, tricks, sink);
                        let has_had_its_turn = reported >= CREDIT_EVERY as usize
                            && ring.consumed().is_multiple_of(CREDIT_EVERY);
                        reported -= usize::from(!step.has_delivered());
                        step == Step::Delivered && !has_had_its_turn
                    }
                };
                if !more {
                    break;
                }
            }
        }
        reported
    }

    /// Polls the rings that have been announced, and looks for the room that has.
    pub fn answer_bell(&mut self) {
        self.inbound.answer_bell(self.links.bound(), |link| {
            self.outbound.blocked.look_at(&mut self.links, link);
        });
    }

    /// Reports the links that have ended or gained room, and returns how many things it reported.
    pub fn report(&mut self, sink: &mut dyn Sink) -> usize {
        let ended = self.report_ends(sink);
        let reported = ended + self.outbound.blocked.poll(&mut self.links, sink);
        self.links.chores =
            self.outbound.blocked.needs_poll() || !self.links.lacking_pool.is_empty();
        reported
    }

    /// Delivers the last frames of the links that have ended, and reports them down.
    pub fn report_ends(&mut self, sink: &mut dyn Sink) -> usize {
        let mut reported = 0;
        while let Some(link) = self.links.ending.pop() {
            if let Some(ring) = self.inbound.ring(link) {
                let mut step = || deliver(&mut self.links, link, ring, self.outbound.tricks, sink);
                reported += (0..SLOTS).take_while(|_| step().has_delivered()).count();
            }
            if let Some(connection) = self.links.get(link)
                && let State::Ending(cause) = &connection.state
            {
                let cause = cause.clone();
                match cause.kind() {
                    ErrorKind::PeerFailed => self.close(link),
                    _ => self.close_with(link, &Message::refusal(&cause)),
                }
                sink.down(link, cause);
                reported += 1;
            }
        }
        reported
    }

    /// Does what is due at `now`.
    pub fn tick(&mut self, now: Instant) {
        // A caller that has been away gets all that waits.
        self.outbound.prefetch.forget_sending();
        self.outbound.blocked.tick(&mut self.links, now);
        if let Some((link, cause)) = self.inbound.review(now) {
            self.links.end(link, cause);
        }
    }

    /// Makes sure that any frame or room from now on wakes the worker.
    pub fn arm(&mut self) -> Armed {
        let senders = self.outbound.blocked.arm(&mut self.links);
        if senders == Armed::Busy || !self.links.ending.is_empty() {
            return Armed::Busy;
        }
        // A stalled ring may be waiting for its pool, and is tried again on a timer.
        let is_stalled = |link| matches!(self.links.state(link), Some(State::Stalled(..)));
        senders.and(self.inbound.arm(is_stalled))
    }

    /// Ends a link for the layer above, and for the peer.
    pub fn close(&mut self, link: Link) {
        self.close_with(link, &Message::Goodbye);
    }

    fn close_with(&mut self, link: Link, last: &Message) {
        let Some(mut connection) = self.links.remove(link) else {
            return;
        };
        // After our last word the peer lends its chunks to others.
        self.inbound.forget(link);
        self.outbound.forget(&mut connection);
        connection.wire.part(last);
        self.links.ending.swap_remove(&link);
        self.links.lacking_pool.swap_remove(&link);
    }
}

/// Delivers the ring's next frame, whatever its form, and acts on what came of that.
#[inline(never)]
fn deliver(
    links: &mut Links,
    link: Link,
    ring: &mut Receiver,
    tricks: Tricks,
    sink: &mut dyn Sink,
) -> Step {
    let pool = |wanted| {
        let (generation, area) = links.get(link)?.peer_pool.as_ref()?;
        (u64::from(*generation) == wanted).then_some(area)
    };
    let step = ring.step(pool, |header, body| {
        if (SLOT..=tricks.longest_prefetched()).contains(&body.len()) {
            body.prefetch();
        }
        if let &[word] = header.used() {
            return sink.word(link, header.kind, word, body);
        }
        sink.frame(link, header, body);
        true
    });
    match step {
        Step::Wake => _ = links.announce(link),
        Step::NeedsPool if matches!(links.state(link), Some(State::Open)) => {
            links.update(link, |connection| connection.lacks_pool = true);
            links.lacking_pool.insert(link);
            links.chores = true;
        }
        // This cause is the one that explains why frames are missing, so it replaces any other.
        Step::Damaged => {
            _ = links.update(link, |connection| {
                connection.state = State::Open;
                connection.end(ring::damaged("a frame's size or place is impossible"));
            })
        }
        _ => {}
    }
    step
}
