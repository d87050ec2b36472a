//! Checks an operation, and waits its turn for a way: credits, fences, and a queue from the transport.

use super::engine::{Engine, Grant};
use super::lane::aside;
use super::links::{Fence, Peer, Rail};
use super::queues::Needs;
use super::send_queue::{Record, Waiter};
use super::way::{Source, Way};
use super::{Route, Transport, Verb, VerbsLane};
use crate::{Atomic, Features, Lane, Link, Sent, Target, Token};
use std::io;
use ucs::View;

impl<T: Transport, const DIRECT: bool> VerbsLane<T, DIRECT> {
    /// A link that the layer above still has.
    #[inline(always)]
    pub(super) fn peer(&self, link: Link) -> Option<&Peer<T::Route>> {
        self.engine.links.get(link).filter(|peer| !peer.gone)
    }

    /// Whether a target names a rail that its link has. Any has a first, once it is connected.
    #[inline(always)]
    pub(super) fn has_rail(&self, target: &Target) -> bool {
        let peer = || self.engine.links.get(target.link);
        target.rail == 0 || peer().is_some_and(|peer| target.rail < peer.striped)
    }

    /// Has `post` post an operation if its rail is open and has room, and says whether it has.
    #[inline(always)]
    pub(super) fn post_if_open(
        &mut self,
        at: (Link, usize),
        needs: Needs,
        post: impl FnOnce(&mut Way<'_, T::Route>) -> io::Result<()>,
    ) -> bool {
        let Some(mut way) = self.engine.open_way(at, needs, DIRECT) else {
            return false;
        };
        post(&mut way).unwrap_or_else(|cause| self.engine.refused(at, cause));
        true
    }

    /// Has `post` post an operation, and then answers `taken`.
    #[inline(always)]
    pub(super) fn attempt(
        &mut self,
        (link, rail): (Link, usize),
        needs: Needs,
        taken: Sent,
        post: impl FnOnce(&mut Way<'_, T::Route>) -> io::Result<()> + Copy,
    ) -> Sent {
        if self.post_if_open((link, rail), needs, post) {
            return taken;
        }
        aside(move || {
            let Some(peer) = self.peer(link) else {
                return Sent::Invalid;
            };
            let may_post = !peer.has_failed() && (!needs.credit || peer.credits > 0);
            let fence = peer.fence.filter(|fence| fence.rail != rail);
            let post = |engine: &mut Engine<_>, on: Grant| {
                // Any fence that the link still has is this rail's own.
                let peer = engine.peer(link);
                if !peer.has_failed() {
                    peer.rails[rail].open = on.queue;
                }
                engine.post(on, (needs, DIRECT), post)
            };
            if !may_post {
                self.engine.peer(link).awaits_peer = true;
            } else if fence.is_none_or(|it| self.pass(link, it)) && self.post(link, rail, post) {
                return taken;
            }
            Sent::NoRoom
        })
    }

    /// Has `post` use the rail's queue, or else notes what the link waits for.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        link: Link,
        rail: usize,
        post: impl FnOnce(&mut Engine<T::Route>, Grant) -> bool,
    ) -> bool {
        let on = self.transport.admit(&mut self.engine, link, rail);
        match on.map(|on| post(&mut self.engine, on)) {
            Some(true) => return true,
            Some(false) => _ = self.engine.links.refused.insert(link),
            None => self.engine.peer(link).awaits_peer = true,
        }
        false
    }

    /// Whether another rail may go on. Until then, a confirmation of the fence's rail is under way.
    #[cold]
    fn pass(&mut self, link: Link, Fence { rail, until }: Fence) -> bool {
        let peer = self.engine.peer(link);
        if until.is_some_and(|until| peer.rails[rail].confirmed >= until) {
            peer.fence = None;
            return true;
        }
        if until.is_some() || self.post(link, rail, Engine::confirm) {
            self.engine.links.refused.insert(link);
        }
        false
    }

    /// [`Self::attempt`] for a put of at `most` so many bytes.
    ///
    /// # Safety
    /// As [`Way::put`], for data within that limit.
    #[inline(always)]
    pub(super) unsafe fn put(
        &mut self,
        to: &Target,
        (data, source, most): (View<'_>, Source<'_>, usize),
        notify: Option<u32>,
    ) -> Sent {
        if data.len() > most || !self.has_rail(to) {
            return Sent::Invalid;
        }
        let (link, message) = (to.link, T::Route::SHARED && notify.is_some());
        let needs = Needs {
            slots: 1 + u32::from(message),
            bounce: matches!(source, Source::Bounced),
            credit: notify.is_some(),
        };
        let taken = match source {
            Source::InPlace(..) => Sent::Later,
            _ => Sent::Done,
        };
        // A notification that is a message must not overtake the link's hello or miss its goodbye.
        // So its put takes rail 0 too, with a fence on either side.
        let moved = message && to.rail != 0;
        if let Some(peer) = self.engine.links.get_mut(link).filter(|_| moved)
            && peer.fence.is_none()
            && !peer.rails[to.rail].is_settled(&self.engine.queues.sends)
        {
            peer.fence_behind(to.rail);
        }
        let rail = if moved { 0 } else { to.rail };
        self.attempt(
            (link, rail),
            needs,
            taken,
            #[inline(always)]
            move |way| {
                if moved {
                    way.peer.fence_behind(0);
                }
                // SAFETY: the caller's promise.
                unsafe { way.put((to.address, &to.key), (data, source), notify) }
            },
        )
    }

    /// [`Lane::get_bcopy`](crate::Lane::get_bcopy) in general. Like the next, it takes the arguments
    /// of that call, and so is jumped to.
    #[inline(never)]
    pub(super) fn any_get(&mut self, from: &Target, len: usize, token: Token) -> Sent {
        if len > self.caps.get.bcopy || !self.has_rail(from) {
            return Sent::Invalid;
        }
        let record = Record::new(Waiter::Fetcher, token);
        // SAFETY: it is no atomic.
        let post =
            move |way: &mut Way<'_, _>| unsafe { way.fetch(from, (Verb::Read, len), record) };
        self.attempt((from.link, from.rail), Needs::FETCH, Sent::Later, post)
    }

    #[inline(never)]
    pub(super) fn any_atomic(&mut self, at: &Target, atomic: &Atomic, token: Token) -> Sent {
        let (width, plain) = (atomic.width(), !atomic.is_masked());
        let known = match plain {
            true => self.caps.features.contains(Features::ATOMICS),
            false => width.is_power_of_two() && self.masked_widths(at.link) & width != 0,
        };
        let fits = known && at.rail == 0 && at.address & (width as u64 - 1) == 0;
        let peer = self.peer(at.link).filter(|_| fits);
        let Some((peer, rail)) = peer.and_then(|it| Some((it, usize::from(it.atomic_rail?))))
        else {
            return Sent::Invalid;
        };
        let reverses = |rail: &Rail| self.engine.method.reverses(rail.ends.0.into(), width);
        let record = match !plain && peer.rails.get(rail).is_some_and(reverses) {
            true => Record::new(Waiter::Reverser, token),
            false => Record::new(Waiter::Fetcher, token),
        };
        let what = (Verb::Atomic(atomic), width);
        // SAFETY: the queues were made for each width that is known.
        let post = move |way: &mut Way<'_, _>| unsafe { way.fetch(at, what, record) };
        self.attempt((at.link, rail), Needs::FETCH, Sent::Later, post)
    }
}
