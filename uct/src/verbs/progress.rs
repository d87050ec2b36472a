//! One turn of an RDMA lane: completions, then failures, then the lane's own messages.

use super::completions::BATCH;
use super::intake::{Pause, deliver};
use super::lane::aside;
use super::wire::Purpose;
use super::{Engine, Farewell, PortQueues, Transport, VerbsLane};
use crate::{Link, Sink};
use std::ops::Range;
use ucs::{Error, View};

impl<T: Transport, const DIRECT: bool> VerbsLane<T, DIRECT> {
    /// Runs a turn on these ports, and returns how many things it reported.
    #[inline(always)]
    pub(super) fn turn(&mut self, ports: Range<usize>, sink: &mut dyn Sink) -> usize {
        // Unless libibverbs has to be asked, finding that there is nothing to do takes no call.
        let all = self.engine.queues.ports.get(ports.clone());
        if DIRECT && !all.unwrap_or_default().iter().any(PortQueues::has_news) {
            return self.finish_turn(sink);
        }
        self.full_turn(ports.start, ports.end, sink)
    }

    #[inline(never)]
    fn full_turn(&mut self, first: usize, end: usize, sink: &mut dyn Sink) -> usize {
        let reported: usize = (first..end).map(|port| self.deliver(port, sink)).sum();
        reported + self.finish_turn(sink)
    }

    /// What follows the completions.
    #[inline(always)]
    pub(super) fn finish_turn(&mut self, sink: &mut dyn Sink) -> usize {
        if !self.engine.links.need_attention() && !self.transport.is_awake() {
            return 0;
        }
        aside(move || {
            let mut reported = self.transport.poll(&mut self.engine, sink);
            while self.engine.links.any_failed() {
                reported += self.report_failures(sink);
                reported += self.transport.poll(&mut self.engine, sink);
            }
            self.speak();
            reported + self.engine.links.room.deliver(sink)
        })
    }

    /// Gives each scheduled link one chance to send credits and control messages.
    #[inline]
    fn speak(&mut self) {
        self.engine.links.has_news = false;
        for _ in 0..self.engine.links.scheduled.len() {
            if let Some(link) = self.engine.links.next_scheduled()
                && !(self.transport.speak(&mut self.engine, link) && self.return_credits(link))
            {
                self.engine.links.schedule(link);
            }
        }
    }

    fn return_credits(&mut self, link: Link) -> bool {
        let peer = self.engine.links.get(link);
        if !peer
            .is_some_and(|it| !it.gone && !it.has_failed() && it.owed >= self.engine.links.overdue)
        {
            return true;
        }
        let grant = self.transport.admit(&mut self.engine, link, 0);
        grant.is_none_or(|on| self.engine.send(on, Purpose::Credits, View::EMPTY))
    }

    /// Delivers a batch from the port's queue, or all that have been gathered from it.
    #[inline(always)]
    fn deliver(&mut self, index: usize, sink: &mut dyn Sink) -> usize {
        let (port, mut pause, mut reported) = (&mut self.engine.queues.ports[index], None, 0);
        if !port.polled.is_empty() {
            // A caller may count on this turn to see what has completed since.
            self.engine.queues.gather(index);
        } else if !port.poll(DIRECT) {
            return 0;
        } else {
            reported = deliver::<T, DIRECT, false>(&mut self.engine, index, sink, &mut pause);
            if matches!(pause, None | Some(Pause::Enough)) {
                return reported;
            }
        }
        reported + self.resume(index, pause, sink)
    }

    /// Sees to what has paused a delivery, and goes on with it.
    #[inline(never)]
    fn resume(&mut self, index: usize, mut pause: Option<Pause>, sink: &mut dyn Sink) -> usize {
        let (engine, transport, mut reported) = (&mut self.engine, &mut self.transport, 0);
        for round in 0.. {
            let goes_on = match pause.take() {
                Some(Pause::Drained(queue)) => {
                    transport.drained(engine, queue);
                    true
                }
                Some(Pause::Control(sender, body)) => {
                    reported += transport.hear(engine, sender, &body, sink);
                    true
                }
                Some(Pause::Enough) | None => false,
            };
            let port = &mut engine.queues.ports[index];
            reported += if !port.polled.is_empty() {
                deliver::<T, DIRECT, true>(engine, index, sink, &mut pause)
            } else if goes_on && round < BATCH && port.poll(DIRECT) {
                deliver::<T, DIRECT, false>(engine, index, sink, &mut pause)
            } else {
                break;
            };
        }
        reported
    }

    #[cold]
    fn report_failures(&mut self, sink: &mut dyn Sink) -> usize {
        let (failed, mut reported) = (std::mem::take(&mut self.engine.links.failed), 0);
        for port in 0..self.engine.queues.ports.len() {
            self.engine.queues.gather(port);
            reported += self.deliver(port, sink);
        }
        for link in failed {
            let peer = self.engine.links.get(link);
            if let Some(cause) = peer.and_then(|peer| peer.failure.clone()) {
                reported += end(&mut self.transport, &mut self.engine, link, cause, sink);
            }
        }
        reported
    }
}

/// Ends a link now, and reports that unless the layer above has let go of it. Returns how many
/// things it reported.
pub(crate) fn end<T: Transport>(
    transport: &mut T,
    engine: &mut Engine<T::Route>,
    link: Link,
    cause: Error,
    sink: &mut dyn Sink,
) -> usize {
    let Some((was_gone, _)) = engine.leave(link) else {
        return 0;
    };
    transport.close(engine, link, Farewell::Abrupt);
    if !was_gone {
        sink.down(link, cause);
    }
    usize::from(!was_gone)
}
