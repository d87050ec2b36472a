//! The target's side of accesses that come in frames, and the notifications of puts.
//!
//! After a put or a get the worker stays in the region, so that a run of them needs one fence.
//! [`Target::leave`] must come before anything that can block or call the user.

use super::tables::Tables;
use crate::counters::Counters;
use crate::memory::registrar::Registrar;
use crate::memory::table::Access;
use crate::net::allowance::NOTIFICATION;
use crate::net::{Control, Flow, Net, Outlet, PerPeer, Reply, Served, opposite};
use crate::plan::Operation;
use crate::request::{EndpointId, PeerId};
use crate::wire::{self, Frame};
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use ucs::list::{Chains, Queue};
use ucs::memory::Rights;
use ucs::settings::AtomicMode;
use ucs::{ErrorKind, Result, View};
use uct::{Incoming, WorkerId};

/// Word that a put has arrived whole, or that a get of [blocks](crate::Blocks::notify) has been read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notification {
    /// What the initiator sent along.
    pub value: u32,
    /// The initiator.
    pub peer: WorkerId,
    /// The channel of its endpoint.
    pub channel: u16,
}

pub(crate) struct Target {
    pub(super) registrar: Arc<Registrar>,
    pub(super) access: Access,
    pub(super) tables: PerPeer<Tables>,
    /// The region and the endpoint of each peer's last `Put` frame.
    aims: PerPeer<(u64, u32)>,
    notifications: Queue<(Notification, PeerId)>,
    by_source: Chains<(WorkerId, u16)>,
}

/// Tells the initiator's endpoint of an access that failed, once for a run of them.
#[cold]
pub(super) fn refuse(net: &mut Net, peer: PeerId, number: u32, cause: ErrorKind) {
    net.peers.tell_once(
        peer,
        Frame::Fault {
            endpoint: opposite(number),
            cause,
        },
    );
}

impl Target {
    pub fn new(registrar: &Arc<Registrar>) -> Self {
        Self {
            registrar: registrar.clone(),
            access: registrar.regions.access(),
            aims: PerPeer::default(),
            tables: PerPeer::default(),
            notifications: Queue::default(),
            by_source: Chains::default(),
        }
    }

    #[inline(always)]
    pub fn leave(&self) {
        self.access.leave();
    }

    pub fn forget(&mut self, peer: PeerId) {
        self.aims.take(peer);
        self.tables.take(peer);
    }

    /// The peer's puts go to this region from now on, and come for this endpoint.
    #[inline]
    pub fn aim(&mut self, peer: PeerId, region: u64, endpoint: u32) {
        *self.aims.entry(peer) = (region, endpoint);
    }

    /// Stores what has arrived of a frame of a put, which may be its `first`.
    #[inline(always)]
    pub fn put(
        &mut self,
        net: &mut Net,
        peer: PeerId,
        (address, first): (u64, bool),
        body: &mut impl Incoming,
    ) {
        let first = first && body.offset() == 0;
        let (region, number) = self.aims.get(peer).copied().unwrap_or_default();
        let (address, len) = (address.wrapping_add(body.offset() as u64), body.remaining());
        // A fence at the initiator relies on frames taking effect in order.
        fence(Ordering::Release);
        match self
            .access
            .enter(&self.registrar.regions, region, address, len, Rights::WRITE)
        {
            Ok(entered) => {
                let got = body.read(entered.bytes);
                net.tools
                    .counters
                    .serve(Operation::Put, got, first && got > 0);
                entered.linger();
            }
            Err(cause) => {
                body.discard();
                refuse(net, peer, number, cause);
            }
        }
    }

    /// Sends the next fragment of a get's answer. The region is looked up for each, since it may be
    /// unmapped between two.
    #[inline(always)]
    pub fn reply(
        &mut self,
        out: &mut Outlet<'_>,
        counters: &mut Counters,
        (region, address): (u64, u64),
        reply: &mut Reply,
    ) -> Result<Served> {
        let &mut Reply { token, ask, left } = reply;
        let address = address.wrapping_add((ask.len - left) as u64);
        let entered =
            match self
                .access
                .enter(&self.registrar.regions, region, address, left, Rights::READ)
            {
                Ok(entered) => entered,
                Err(cause) => {
                    return out
                        .control(Frame::Fail { token, cause }, View::EMPTY)
                        .map(Served::once);
                }
            };
        let (protocol, most) = out.plan.answer(ask.zcopy, ask.len);
        let Some(sent) = out.data(
            protocol,
            Frame::Data { token },
            entered.bytes.view().take(most),
        )?
        else {
            return Ok(Served::Stays(Flow::NoRoom));
        };
        entered.linger();
        reply.left -= sent;
        counters.serve(Operation::Get, sent, reply.left == 0);
        Ok(if reply.left == 0 {
            Served::Done
        } else {
            Served::Stays(Flow::Moved)
        })
    }

    /// Hands the peer a region's file. Without it the peer goes on using frames.
    pub fn send_file(&self, out: &mut Outlet<'_>, region: u64) -> Served {
        let file = self.registrar.regions.file(region);
        Served::once(file.is_none_or(|file| out.file(region, &file)))
    }

    /// Performs the atomic of a frame with these words, and says whether that fetches.
    pub fn atomic(
        &mut self,
        net: &mut Net,
        peer: PeerId,
        [region, address, form, token]: [u64; 4],
        body: View<'_>,
    ) -> Result<bool> {
        let (atomic, fetch, number) =
            wire::atomic::decode(form, body).ok_or_else(|| wire::violation("an unknown atomic"))?;
        let width = atomic.width();
        let entered = self.access.enter(
            &self.registrar.regions,
            region,
            address,
            width,
            Rights::ATOMIC,
        );
        let old = entered.and_then(|entered| {
            if !address.is_multiple_of(width as u64) {
                return Err(ErrorKind::Misaligned);
            } else if entered.facts.atomics != AtomicMode::Cpu {
                return Err(ErrorKind::Unsupported);
            }
            let _lock = (width > 8).then(|| entered.facts.wide.lock());
            // SAFETY: the bytes are aligned, and entered for the atomic's width.
            Ok(unsafe { atomic.perform(entered.bytes.as_ptr()) })
        });
        if old.is_ok() {
            net.tools
                .counters
                .serve(super::atomic::operation(&atomic), width, true);
        }
        match (old, fetch) {
            (Ok(old), true) => net.peers.post(peer, Control::Value { token, old, width }),
            (Ok(_), false) => {}
            (Err(cause), true) => net.peers.tell(peer, Frame::Fail { token, cause }),
            (Err(cause), false) => refuse(net, peer, number, cause),
        }
        Ok(fetch)
    }

    /// Keeps a notification, unless its put went to a `region` that is gone, and so has not arrived.
    pub fn notify(&mut self, net: &mut Net, id: PeerId, region: Option<u64>, value: u32) {
        let arrived = region.is_none_or(|region| self.registrar.regions.contains(region));
        if let Some(from) = net.peers.get(id).filter(|_| arrived) {
            let (peer, channel) = (from.worker, from.channel as u16);
            let notification = Notification {
                value,
                peer,
                channel,
            };
            let place = self.notifications.push((notification, id));
            self.by_source.push((peer, channel), place);
            net.keep(id, NOTIFICATION);
        }
    }

    /// The oldest notification, of all or from the other side of one endpoint.
    pub fn notification(
        &mut self,
        net: &mut Net,
        from: Option<EndpointId>,
    ) -> Option<Notification> {
        let id = match from {
            Some(endpoint) => self
                .by_source
                .first(net.endpoints.get(endpoint)?.about.peer?),
            None => self.notifications.first(),
        }?;
        let (taken, peer) = self.notifications.remove(id)?;
        self.by_source.unlink((taken.peer, taken.channel), id);
        net.hand_over(peer, NOTIFICATION);
        Some(taken)
    }
}
