//! Finds dead peers, of which DC says nothing until a request goes unanswered.
//!
//! Each round probes a bounded number of silent links. Those that something awaits come first, in
//! turn. The others are probed only to free them, each time that their silence has doubled.

use super::greeting::Word;
use super::session::Engine;
use crate::{Link, Sink};
use std::collections::VecDeque;
use std::mem::{replace, take};
use std::time::{Duration, Instant};
use ucs::Settings;

/// After how many silent rounds a link that nothing awaits has its first probe.
const FIRST_IDLE_PROBE: u32 = 16;
/// How many probes one service starts, so that they take few initiators from the user's requests.
const AT_ONCE: usize = 2;
/// How often a sleeper wakes for those.
const PACE: Duration = Duration::from_millis(1);

/// What has happened to a link since a message last came.
#[derive(Default)]
pub(super) struct Silence {
    rounds: u32,
    probed_at: u32,
    /// It is asked only once, since questions would pile up at a peer that is stopped.
    asked: bool,
}

pub(super) struct Keepalive {
    interval: Duration,
    next_round: Instant,
    budget: usize,
    /// After how many silent rounds an awaited peer is asked whether it still has its end.
    ask_after: u32,
    /// Where the next round starts.
    cursor: u32,
    /// The rest of this round's links, and whether each is awaited.
    due: VecDeque<(Link, bool)>,
}

impl Keepalive {
    pub fn new(settings: &Settings) -> Self {
        let interval = settings.keepalive_interval.max(PACE);
        Self {
            interval,
            next_round: Instant::now() + interval,
            budget: settings.keepalive_num_eps.unwrap_or(128) as usize,
            ask_after: settings.peer_timeout.div_duration_f64(interval) as u32,
            cursor: 0,
            due: VecDeque::new(),
        }
    }

    /// When it next has something to do, if there are links.
    pub fn next(&self) -> Instant {
        match self.due.is_empty() {
            true => self.next_round,
            false => Instant::now() + PACE,
        }
    }

    pub fn service(&mut self, engine: &mut Engine, sink: &mut dyn Sink, now: Instant) {
        if now >= self.next_round && self.due.is_empty() {
            self.next_round = now + self.interval;
            self.choose(engine, sink);
        }
        for (link, awaited) in self.due.drain(..AT_ONCE.min(self.due.len())) {
            let peer = engine.links.get_mut(link);
            if let Some(peer) = peer.filter(|it| it.route.started && !it.gone) {
                let silence = &mut peer.route.silence;
                silence.probed_at = silence.rounds;
                let is_overdue = awaited && silence.rounds >= self.ask_after;
                match is_overdue && !replace(&mut silence.asked, true) {
                    true => peer.route.due = Some(Word::Question),
                    false => peer.route.probe_due = true,
                }
                engine.links.schedule(link);
            }
        }
    }

    fn choose(&mut self, engine: &mut Engine, sink: &mut dyn Sink) {
        let mut idle = Vec::new();
        for link in engine.links.numbers_from(self.cursor) {
            let peer = engine.links.get_mut(link);
            let Some(peer) = peer.filter(|peer| peer.route.started && !peer.gone) else {
                continue;
            };
            let (heard, acknowledged) = (take(&mut peer.heard), take(&mut peer.route.acknowledged));
            // A request that is outstanding fails by itself if the peer is gone.
            let quiet = !heard && !acknowledged && peer.queues().is_empty();
            peer.route.reached |= heard || acknowledged;
            let silence = &mut peer.route.silence;
            match heard {
                true => *silence = Silence::default(),
                false => silence.rounds = silence.rounds.saturating_add(1),
            }
            if !quiet || self.due.len() == self.budget {
                continue;
            } else if sink.awaits(link) {
                self.due.push_back((link, true));
                self.cursor = link.0 + 1;
            } else if silence.rounds >= silence.probed_at.saturating_mul(2).max(FIRST_IDLE_PROBE) {
                idle.push((link, false));
            }
        }
        let left = self.budget - self.due.len();
        self.due.extend(idle.into_iter().take(left));
    }
}
