//! Lends initiators to links, one link to an initiator.
//!
//! A link keeps its initiator while anything is outstanding, which keeps its order and confines a
//! failure to it. While others wait it may post only its quota. Links are served in the order in
//! which they asked, and one that does not use its turn within a few polls loses it.

use super::initiator::Recipe;
use super::session::Engine;
use crate::Link;
use crate::verbs::Grant;
use std::collections::VecDeque;
use ucs::slab::Handle;
use ucs::{Result, Settings};

/// For how many polls an unused initiator stays with a link. The caller tries again after each.
const GRACE: u64 = 4;

pub(super) struct InitiatorPool {
    pub recipe: Recipe,
    limit: usize,
    quota: u32,
    free: Vec<Handle>,
    waiting: VecDeque<Link>,
    /// Links that may not have posted since they got their initiator. No completion would free it.
    granted: Vec<Link>,
    turn: u64,
}

impl InitiatorPool {
    /// A pool with its first initiator.
    pub fn new(engine: &mut Engine, recipe: Recipe, settings: &Settings) -> Result<Self> {
        let mut pool = Self {
            recipe,
            limit: settings.dc_num_dci as usize,
            quota: settings.dc_quota,
            free: Vec::new(),
            waiting: VecDeque::new(),
            granted: Vec::new(),
            turn: 0,
        };
        pool.grow(engine)?;
        Ok(pool)
    }

    fn grow(&mut self, engine: &mut Engine) -> Result<()> {
        let queues = &mut engine.queues;
        let pair = self.recipe.create(&queues.rails[0], queues.sizes.depth)?;
        self.free.push(queues.add(pair, 0, None));
        Ok(())
    }

    /// The link's initiator, if it may post now. Otherwise it is in line, or must first finish its turn.
    #[inline]
    pub fn acquire(&mut self, engine: &mut Engine, link: Link) -> Option<Grant> {
        let peer = engine.links.get_mut(link)?;
        if peer.queues[0] == Handle::NONE && !std::mem::replace(&mut peer.route.waiting, true) {
            self.waiting.push_back(link);
            self.serve(engine);
        }
        let peer = engine.links.get_mut(link)?;
        let queue = engine.queues.sends.get(peer.queues[0])?;
        if queue.posted >= self.quota && !self.waiting.is_empty() {
            return None;
        }
        peer.route.wanted_at = self.turn;
        let (rail, queue) = (0, peer.queues[0]);
        Some(Grant { link, rail, queue })
    }

    /// Hands out initiators, making more up to the limit, while links wait.
    fn serve(&mut self, engine: &mut Engine) {
        while let Some(&link) = self.waiting.front() {
            if self.free.is_empty()
                && engine.queues.sends.len() < self.limit
                && let Err(cause) = self.grow(engine)
            {
                if engine.queues.sends.is_empty() {
                    self.leave_line(engine, link);
                    engine.links.fail(link, cause);
                    continue;
                }
                self.limit = engine.queues.sends.len();
                ucs::log!(WARN, "going on with {} DC initiators: {cause}", self.limit);
            }
            let Some(handle) = self.free.pop() else {
                return;
            };
            self.waiting.pop_front();
            // A link leaves the line before it is removed.
            let peer = engine.peer(link);
            (peer.queues[0], peer.route.waiting, peer.route.wanted_at) = (handle, false, self.turn);
            if let Some(queue) = engine.queues.sends.get_mut(handle) {
                queue.link = Some(link);
            }
            self.granted.push(link);
        }
    }

    /// Takes a link out of the line, if it is in it.
    pub fn leave_line(&mut self, engine: &mut Engine, link: Link) {
        if (engine.links.get_mut(link)).is_some_and(|it| std::mem::take(&mut it.route.waiting)) {
            self.waiting.retain(|&other| other != link);
        }
    }

    /// Takes the link's initiator back unless it has requests outstanding. A failed one is reset.
    #[inline]
    pub fn release(&mut self, engine: &mut Engine, link: Link) {
        let peer = engine.links.get_mut(link);
        let Some(peer) = peer.filter(|peer| peer.queues[0] != Handle::NONE) else {
            return;
        };
        let handle = peer.queues[0];
        if let Some(queue) = engine.queues.sends.get_mut(handle) {
            if !queue.is_idle() {
                return;
            }
            let port = &engine.queues.rails[0].port;
            let revived = queue.broken.then(|| self.recipe.revive(&queue.pair, port));
            queue.clear();
            match revived {
                None | Some(Ok(())) => self.free.push(handle),
                Some(Err(cause)) => {
                    ucs::log!(WARN, "replacing a DC initiator: {cause}");
                    engine.queues.destroy(handle);
                }
            }
        }
        peer.queues[0] = Handle::NONE;
        self.serve(engine);
        engine.links.relieve();
    }

    /// Counts a poll, and returns the links that have let their turn pass.
    #[inline]
    pub fn take_unused(&mut self, engine: &Engine) -> Vec<Link> {
        self.turn += 1;
        let mut unused = Vec::new();
        self.granted.retain(|&link| {
            let idle = |queue| engine.queue(queue).is_some_and(|queue| queue.is_idle());
            let Some(peer) = engine.links.get(link).filter(|peer| idle(peer.queues[0])) else {
                return false;
            };
            let lapsed = self.turn - peer.route.wanted_at > GRACE;
            unused.extend(lapsed.then_some(link));
            !lapsed
        });
        unused
    }

    /// Whether links wait for an initiator that only more polls can free.
    pub fn needs_polls(&self) -> bool {
        !self.granted.is_empty() && !self.waiting.is_empty()
    }
}
