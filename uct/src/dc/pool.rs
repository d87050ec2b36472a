//! Lends the initiators of one port to links, one rail of a link to an initiator.
//!
//! A link keeps its initiator while anything is outstanding, which keeps its order and confines a
//! failure to it. While others wait it may post only its quota. Links are served in the order in
//! which they asked, and one that does not use its turn within a few polls loses it.
//!
//! A peer that is dead or has no receives posted keeps its initiator for seconds, or for good. So
//! those that complete nothing for a while do not count against the limit.

use super::initiator::Recipe;
use super::session::Engine;
use crate::verbs::Grant;
use crate::{Armed, Link};
use std::collections::VecDeque;
use std::mem::{replace, take};
use std::sync::Arc;
use std::time::{Duration, Instant};
use ucs::slab::Handle;
use ucs::{Result, Settings};

/// For how many polls an unused initiator stays with a link. The caller tries again after each.
const GRACE: u64 = 4;
/// The most initiators that stalled peers add.
const MOST_STALLED: usize = 1024;

/// What a rail wants of the pool.
#[derive(Clone, Copy, Default)]
pub(super) struct Lease {
    waiting: bool,
    /// Whether it has been refused for having posted its quota.
    yielded: bool,
    /// The pool's turn in which it last wanted the initiator that it holds.
    wanted_at: u64,
}

pub(super) struct InitiatorPool {
    pub recipe: Arc<Recipe>,
    port: usize,
    limit: usize,
    quota: u32,
    all: Vec<Handle>,
    free: Vec<Handle>,
    waiting: VecDeque<(Link, usize)>,
    /// Rails that may not have posted since they got their initiator. No completion would free it.
    granted: Vec<(Link, usize)>,
    turn: u64,
    /// How many completed nothing between the last two counts, which are `stall` apart at least.
    stalled: usize,
    stall: Duration,
    next_count: Instant,
}

impl InitiatorPool {
    /// A pool with its first initiator.
    pub fn new(
        engine: &mut Engine,
        port: usize,
        recipe: Arc<Recipe>,
        settings: &Settings,
    ) -> Result<Self> {
        let mut pool = Self {
            recipe,
            port,
            limit: settings.dc_num_dci as usize,
            quota: settings.dc_quota,
            all: Vec::new(),
            free: Vec::new(),
            waiting: VecDeque::new(),
            granted: Vec::new(),
            turn: 0,
            stalled: 0,
            stall: (settings.rc_timeout / 16).max(Duration::from_millis(1)),
            next_count: Instant::now(),
        };
        pool.grow(engine).map(|()| pool)
    }

    fn grow(&mut self, engine: &mut Engine) -> Result<()> {
        let raw = engine.method.needs_raw_requests();
        let create = |queues: &_, depth| self.recipe.create(queues, depth, raw);
        let handle = engine.queues.add(self.port, None, create)?;
        self.all.push(handle);
        self.free.push(handle);
        Ok(())
    }

    fn destroy(&mut self, engine: &mut Engine, handle: Handle) {
        self.all.retain(|&other| other != handle);
        engine.queues.destroy(handle);
        engine.links.relieve();
    }

    /// The rail's initiator, if it may post now. Otherwise it is in line, or must first finish its turn.
    #[inline]
    pub fn acquire(&mut self, engine: &mut Engine, link: Link, rail: usize) -> Option<Grant> {
        let peer = engine.links.get_mut(link)?;
        if peer.rails[rail].queue == Handle::NONE
            && !replace(&mut peer.route.leases[rail].waiting, true)
        {
            self.waiting.push_back((link, rail));
            self.serve(engine, Some((link, rail)));
        }
        let peer = engine.links.get_mut(link)?;
        let queue = engine.queues.sends.get(peer.rails[rail].queue)?;
        let lease = &mut peer.route.leases[rail];
        let left = match self.waiting.is_empty() {
            true => self.quota,
            false => u64::from(self.quota).saturating_sub(queue.posted_since_lent()) as u32,
        };
        let Some(allowance) = left.checked_sub(1) else {
            lease.yielded = true;
            return None;
        };
        lease.wanted_at = self.turn;
        (engine.grant(link, rail)).map(|on| Grant { allowance, ..on })
    }

    /// Hands out initiators, making more up to the limit, while rails wait. All but `asker` are woken.
    fn serve(&mut self, engine: &mut Engine, asker: Option<(Link, usize)>) {
        while let Some(&(link, rail)) = self.waiting.front() {
            if self.free.is_empty()
                && self.all.len() < self.limit + self.stalled
                && let Err(cause) = self.grow(engine)
            {
                if self.all.is_empty() {
                    self.leave_line(engine, link, rail);
                    engine.links.fail(link, cause);
                    continue;
                } else if self.all.len() < self.limit {
                    self.limit = self.all.len();
                    ucs::log!(WARN, "going on with {} DC initiators: {cause}", self.limit);
                }
                self.stalled = 0;
            }
            let Some(handle) = self.free.pop() else {
                return;
            };
            self.waiting.pop_front();
            // A link leaves the line before it is removed.
            let peer = engine.peer(link);
            let lease = &mut peer.route.leases[rail];
            (peer.rails[rail].queue, lease.waiting, lease.wanted_at) = (handle, false, self.turn);
            if let Some(queue) = engine.queues.sends.get_mut(handle) {
                queue.owner = Some((link, rail));
            }
            self.granted.push((link, rail));
            if asker != Some((link, rail)) {
                engine.wake(link);
            }
        }
    }

    /// Takes a rail out of the line, if it is in it.
    pub fn leave_line(&mut self, engine: &mut Engine, link: Link, rail: usize) {
        let peer = engine.links.get_mut(link);
        if peer.is_some_and(|it| take(&mut it.route.leases[rail].waiting)) {
            self.waiting.retain(|&other| other != (link, rail));
        }
    }

    /// Takes the rail's initiator back unless it has requests outstanding. A failed one is reset.
    #[inline]
    pub fn release(&mut self, engine: &mut Engine, link: Link, rail: usize) {
        let handle = engine.peer(link).rails[rail].queue;
        match engine.queues.sends.get_mut(handle) {
            None if handle == Handle::NONE => return,
            Some(queue) if !queue.is_idle() => return,
            // Halting it has destroyed it.
            None => self.destroy(engine, handle),
            Some(queue) => {
                let revived = queue.is_broken().then(|| self.recipe.revive(&queue.pair));
                let acknowledged = queue.has_succeeded();
                engine.peer(link).route.acknowledged |= acknowledged;
                engine.queues.clear(handle);
                match revived {
                    None | Some(Ok(())) => self.free.push(handle),
                    Some(Err(cause)) => {
                        ucs::log!(WARN, "replacing a DC initiator: {cause}");
                        self.destroy(engine, handle);
                    }
                }
            }
        }
        let peer = engine.peer(link);
        peer.rails[rail].release();
        if take(&mut peer.route.leases[rail].yielded) {
            engine.wake(link);
        }
        self.serve(engine, None);
    }

    /// Whether a rail may have got its initiator without using it.
    #[inline(always)]
    pub fn has_granted(&self) -> bool {
        !self.granted.is_empty()
    }

    /// Counts a poll, and returns the links that have let their turn pass.
    #[inline]
    pub fn take_unused(&mut self, engine: &Engine) -> Vec<Link> {
        self.turn += 1;
        let mut unused = Vec::new();
        self.granted.retain(|&(link, rail)| {
            let held = engine.grant(link, rail);
            let queue = held.and_then(|on| engine.queue(on.queue));
            let idle = queue.is_some_and(|queue| queue.is_idle() && queue.port == self.port);
            let Some(peer) = engine.links.get(link).filter(|_| idle) else {
                return false;
            };
            let lapsed = self.turn - peer.route.leases[rail].wanted_at > GRACE;
            unused.extend(lapsed.then_some(link));
            !lapsed
        });
        unused
    }

    /// Right after a poll: makes up for the initiators that have stalled, or gives up those that did.
    pub fn count_stalled(&mut self, engine: &mut Engine, now: Instant) {
        if now < self.next_count || self.waiting.is_empty() && self.all.len() <= self.limit {
            return;
        }
        let sends = &mut engine.queues.sends;
        let stalled = self.all.iter().filter(|&&handle| {
            (sends.get_mut(handle)).is_some_and(|queue| !queue.has_moved() && !queue.is_idle())
        });
        (self.stalled, self.next_count) = (stalled.count().min(MOST_STALLED), now + self.stall);
        self.serve(engine, None);
        while self.all.len() > self.limit + self.stalled
            && let Some(handle) = self.free.pop()
        {
            self.destroy(engine, handle);
        }
    }

    /// When it must be serviced for those that wait. It needs polls instead if one may not use its turn.
    pub fn arm(&self) -> Armed {
        match (self.waiting.is_empty(), self.granted.is_empty()) {
            (true, _) => Armed::Idle,
            (false, true) => Armed::until(Some(self.next_count)),
            (false, false) => Armed::Busy,
        }
    }
}
