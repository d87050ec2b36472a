//! Gives the ready peers their rounds, and hands each step to its protocol.

use super::Core;
use crate::net::{BURST, Control, Flow, Served, Step, Wait, flush};
use crate::proto::{am, rma, stream, tag};
use crate::request::{Op, PeerId};
use crate::transfer::{device, rendezvous, single_copy};
use crate::wire::{self, Frame};
use ucs::View;

/// How many control entries a call sends before it returns, ahead of the next progress.
const ANSWERS: usize = 4;

impl Core {
    #[inline(never)]
    fn step_endpoint(&mut self, peer: PeerId) -> Flow {
        self.net.step_endpoint(peer, |turn| {
            // It may reach a pack callback.
            self.target.leave();
            match turn.request.op {
                _ if turn.tools.must_defer(&turn.request.buffer) => Ok(Step::Waits(Wait::Owner)),
                Op::Put { .. } => self.initiator.step_put(turn),
                Op::Get { .. } => rma::get::step(turn),
                Op::Blocks(_) => self.initiator.step_blocks(turn),
                Op::Atomic { .. } => rma::atomic::step(turn),
                Op::Flush(_) => flush::step(turn),
                Op::Tag { .. } => tag::send::step(turn),
                Op::Active { .. } => am::send::step(turn),
                Op::Revoke(offer) => rendezvous::send_revocation(turn, offer),
                Op::Stream => stream::send::step(turn),
                _ => Ok(Step::Issued),
            }
        })
    }

    #[inline(never)]
    fn step_control(&mut self, peer: PeerId) -> Flow {
        self.net.step_control(peer, |out, tools, requests, entry| {
            if !matches!(entry, Control::Get { .. }) {
                self.target.leave();
            }
            match entry {
                Control::Get {
                    region,
                    address,
                    reply,
                } => self
                    .target
                    .reply(out, &mut tools.counters, (*region, *address), reply),
                Control::Gather(token) => self.target.gather(out, tools, (peer, *token)),
                Control::Drain(id) => Ok(requests
                    .unfinished(*id)
                    .map_or(Served::Done, |_| Served::Stays(Flow::Idle))),
                Control::Pull(id, reply) => rendezvous::serve(out, tools, requests, *id, reply),
                Control::Read(id) => Ok(device::read(out, tools, requests, *id)),
                &mut Control::Copy(id) => {
                    Ok(single_copy::receive(out, tools, requests, (id, entry)))
                }
                Control::File(region) => Ok(self.target.send_file(out, *region)),
                &mut Control::Value { token, old, width } => {
                    let old = wire::encode(old);
                    out.control(
                        Frame::Data { token },
                        View::from(old.as_flattened()).take(width),
                    )
                    .map(Served::once)
                }
                Control::Frame(_) | Control::Refill => Ok(Served::Done),
            }
        })
    }

    /// The control queue and the endpoints take turns until neither can move, or for a burst.
    #[inline(always)]
    fn round(&mut self, peer: PeerId) -> usize {
        let (mut control, mut moved, mut stuck, mut full) =
            (self.net.control_is_next(peer), 0, 0, false);
        while stuck < 2 && moved < BURST {
            let flow = match control {
                _ if !self.net.has_turn(peer, control) => Flow::Idle,
                true => self.step_control(peer),
                false => self.step_endpoint(peer),
            };
            (moved, stuck, full) = match flow {
                Flow::Moved => (moved + 1, 0, false),
                Flow::Passed => (moved, 0, false),
                Flow::NoRoom => (moved, stuck + 1, true),
                Flow::Idle => (moved, stuck + 1, full),
            };
            if std::mem::take(&mut self.net.tools.long_step) {
                break;
            }
            control = !control;
        }
        self.target.leave();
        self.net.end_round(peer, full, stuck == 2);
        moved
    }

    /// Gives each peer on the ready list a round, and returns how many steps moved something.
    #[inline(always)]
    pub(super) fn send_ready(&mut self) -> usize {
        let mut moved = 0;
        for _ in 0..self.net.peers.ready().len() {
            let peer = self.net.peers.ready().pop_front().unwrap_or_default();
            moved += self.round(peer);
        }
        moved
    }

    /// Ends a call from outside. What it has queued for a peer is sent now, as far as there is room:
    /// the peer waits for it, and the caller may have no reason to make progress again.
    #[inline(always)]
    pub(crate) fn settle(&mut self) {
        if let Some(peer) = self.net.peers.take_last_posted() {
            self.answer(peer);
        }
        self.wake_sleeper();
    }

    #[inline(never)]
    fn answer(&mut self, peer: PeerId) {
        (0..ANSWERS).find(|_| {
            self.step_control(peer) != Flow::Moved || std::mem::take(&mut self.net.tools.long_step)
        });
        self.target.leave();
        self.write_gathered();
    }

    /// Writes what the lanes have gathered, ahead of the next progress.
    pub(crate) fn write_gathered(&mut self) {
        self.push();
        self.tear_down();
    }
}
