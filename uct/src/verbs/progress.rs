//! One turn of an RDMA lane: completions, then failures, then the lane's own messages.

use super::completions::{Arrival, BATCH, Completion};
use super::lane::aside;
use super::send_queue::Waiter;
use super::sys::ibv_wc_status as Status;
use super::wire::{Label, Purpose, split_word};
use super::{Engine, Farewell, Port, Route, Transport, VerbsLane, events, sender_of, sys};
use crate::{Link, Sink, Wide};
use std::ffi::CStr;
use ucs::slab::Handle;
use ucs::{Error, View, ViewMut, error};

/// What a series of completions has come to.
#[derive(Default)]
struct Tally {
    reported: usize,
    /// Whether the rest is for the next poll: the sink would rather have it so, or some have been
    /// gathered and come first.
    enough: bool,
}

impl<T: Transport, const DIRECT: bool> VerbsLane<T, DIRECT> {
    /// Runs a turn on the `ports` that have their bit set, and returns how many things it reported.
    #[inline(always)]
    pub(super) fn turn(&mut self, mut ports: u8, sink: &mut dyn Sink) -> usize {
        let mut reported = 0;
        while let index = ports.trailing_zeros() as usize
            && let Some(port) = self.engine.queues.ports.get_mut(index)
        {
            if !port.polled.is_empty() {
                reported += self.deliver_all(index, sink);
            } else if port.poll(DIRECT) {
                reported += self.deliver(index, sink);
            }
            ports &= ports - 1;
        }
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

    /// Whether a peer that is owed this many credits should get them without waiting for a frame.
    #[inline(always)]
    fn is_overdue(&self, owed: u16) -> bool {
        u32::from(owed) * 2 >= self.engine.address.window.into()
    }

    fn return_credits(&mut self, link: Link) -> bool {
        let peer = self.engine.links.get(link);
        if !peer.is_some_and(|it| !it.gone && !it.has_failed() && self.is_overdue(it.owed)) {
            return true;
        }
        let grant = self.transport.admit(&mut self.engine, link, 0);
        grant.is_none_or(|on| self.engine.send(on, Purpose::Credits, View::EMPTY))
    }

    /// Delivers a batch from the queue of a port that has been polled.
    #[inline(never)]
    fn deliver(&mut self, port: usize, sink: &mut dyn Sink) -> usize {
        let mut tally = Tally::default();
        for _ in 0..BATCH {
            let Some(completion) = self.engine.queues.take(port, DIRECT) else {
                break;
            };
            self.complete((port, completion), sink, &mut tally);
            if tally.enough {
                break;
            }
        }
        self.engine.queues.ports[port].receives.publish();
        tally.reported
    }

    /// Delivers all that the port's device has completed so far.
    #[cold]
    #[inline(never)]
    fn deliver_all(&mut self, port: usize, sink: &mut dyn Sink) -> usize {
        let mut tally = Tally::default();
        self.engine.queues.gather(port);
        while let Some(completion) = self.engine.queues.ports[port].polled.pop_front() {
            self.complete((port, completion), sink, &mut tally);
        }
        self.engine.queues.ports[port].receives.publish();
        tally.reported
    }

    #[inline(always)]
    fn complete(
        &mut self,
        (port, it): (usize, Completion),
        sink: &mut dyn Sink,
        tally: &mut Tally,
    ) {
        let (buffer, pair, arrival) = match it {
            Completion::Sent(id, status) => return self.sent((id, status), sink, tally),
            Completion::Received(buffer, pair, arrival) => (buffer, pair, arrival),
        };
        match arrival {
            Arrival::Message { label, len, held } => {
                let room = held.map_or_else(
                    || {
                        let bytes = self.engine.queues.ports[port].receives.buffer(buffer);
                        (bytes.as_ptr(), bytes.len())
                    },
                    |held| (held.as_ptr().cast(), held.len()),
                );
                // SAFETY: the entry or the buffer stays as it is until it is recycled below.
                let message = unsafe { View::from_raw(room.0, room.1) }.take(len as usize);
                self.received(sender_of(port, pair), (Label(label), message), sink, tally);
            }
            Arrival::Notice(value) if !T::Route::SHARED => {
                tally.reported += self.notified(sender_of(port, pair), value, sink);
            }
            Arrival::Failed(status) => self.lose_receive((port, pair), Some(status)),
            _ => self.lose_receive((port, pair), None),
        }
        // SAFETY: this is its receive's one completion.
        unsafe {
            self.engine.queues.ports[port]
                .receives
                .recycle(buffer, DIRECT)
        };
    }

    /// Notes a message of the link, which returns `credits` and takes one of the peer's if `counted`.
    #[inline(always)]
    fn hear(&mut self, link: Link, credits: u16, counted: bool) {
        let Some(peer) = self.engine.links.get_mut(link) else {
            return;
        };
        (peer.heard, peer.owed) = (true, peer.owed.wrapping_add(counted.into()));
        let owed = peer.owed;
        if credits > 0 {
            peer.credits = peer.credits.saturating_add(credits.into());
            if peer.awaits_peer {
                self.engine.links.relieve_by_peer(link);
            }
        }
        if counted && self.is_overdue(owed) {
            self.engine.links.schedule(link);
        }
    }

    #[inline(always)]
    fn received(
        &mut self,
        pair: u64,
        (label, message): (Label, View<'_>),
        sink: &mut dyn Sink,
        tally: &mut Tally,
    ) {
        let (sender, rest) = match split_word(message) {
            _ if !T::Route::SHARED => (pair, message),
            Some(signed) => signed,
            None => return,
        };
        if label.is_word()
            && let Some((word, body)) = split_word(rest)
            && let Some(link) = self.engine.links.senders.get(sender)
        {
            self.hear(link, label.credits(), true);
            tally.reported += 1;
            tally.enough = !sink.word(link, label.kind(), word, body);
        } else {
            tally.reported += self.received_other(sender, (label, rest), sink);
            tally.enough = T::Route::SHARED && self.engine.queues.has_gathered();
        }
    }

    #[inline(never)]
    fn received_other(
        &mut self,
        sender: u64,
        (label, rest): (Label, View<'_>),
        sink: &mut dyn Sink,
    ) -> usize {
        let (purpose, parsed) = (label.purpose(), label.read(rest));
        if let (Purpose::Control, Some((_, body))) = (purpose, parsed) {
            return (self.transport).hear(&mut self.engine, sender, &body.to_vec(), sink);
        }
        let Some(link) = self.engine.links.senders.get(sender) else {
            return 0;
        };
        let Some((header, body)) = parsed else {
            self.engine.links.fail(link, nonsense());
            return 0;
        };
        self.hear(link, label.credits(), purpose != Purpose::Credits);
        match purpose {
            Purpose::Frame => sink.frame(link, &header, body),
            Purpose::Notice => sink.notified(link, header.words[0] as u32),
            Purpose::Credits | Purpose::Control => return 0,
        }
        1
    }

    #[inline(never)]
    fn notified(&mut self, sender: u64, value: u32, sink: &mut dyn Sink) -> usize {
        self.engine.links.senders.get(sender).map_or(0, |link| {
            self.hear(link, 0, true);
            sink.notified(link, value);
            1
        })
    }

    /// A receive has failed, or has brought what no rucx sends. Only a connected pair says whose it was.
    #[cold]
    #[inline(never)]
    fn lose_receive(&mut self, (port, pair): (usize, u32), status: Option<Status::Type>) {
        let Engine { links, queues, .. } = &mut self.engine;
        if let Some(link) = links
            .senders
            .get(sender_of(port, pair))
            .filter(|_| !T::Route::SHARED)
        {
            let explain = |status| explain(status, &queues.ports[port].port);
            links.fail(link, status.map_or_else(nonsense, explain));
        }
    }

    #[inline(always)]
    fn sent(&mut self, (id, status): (u64, Status::Type), sink: &mut dyn Sink, tally: &mut Tally) {
        let Engine { links, queues, .. } = &mut self.engine;
        if !links.refused.is_empty() {
            links.relieve();
        }
        let succeeded = status == Status::IBV_WC_SUCCESS;
        let Some((queue, stock, record)) = queues.complete(id, succeeded) else {
            return;
        };
        let (owner, idle) = (queue.owner, queue.is_idle());
        if !succeeded {
            // Only the first failure says why. The rest of the queue is flushed after it.
            if let (true, Some((link, _)), port) = (queue.fail(), owner, queue.port) {
                self.lose_request((link, port), status);
            }
        } else if let (Some(record), Some((link, rail))) = (record, owner)
            && let Some(peer) = links.get_mut(link).filter(|peer| !peer.gone)
        {
            peer.acknowledged = true;
            let mut complete = |token, fetched: View<'_>| {
                tally.reported += 1;
                sink.completed(token, fetched);
            };
            match (record.waiter, record.buffer) {
                (Waiter::Fetcher(token, len, reversed), Some(buffer)) => {
                    peer.rails[rail].tokens -= 1;
                    peer.fetches -= 1;
                    let fetched = stock.bounces.get(buffer).bytes().take(len.into());
                    if reversed {
                        reverse_each_word(fetched);
                    }
                    complete(token, fetched.view());
                }
                (Waiter::Borrower(token) | Waiter::Reader(token), _) => {
                    peer.rails[rail].tokens -= 1;
                    peer.fetches -= u32::from(matches!(record.waiter, Waiter::Reader(_)));
                    complete(token, View::EMPTY);
                }
                (Waiter::Confirmation, _) => {
                    peer.rails[rail].confirmed += 1;
                    while let Some(token) = peer.next_flushed() {
                        complete(token, View::EMPTY);
                    }
                }
                _ => {}
            }
        }
        if T::Route::SHARED && idle {
            // All its requests are signalled, so the id is its handle.
            (self.transport).drained(&mut self.engine, Handle::from_bits(id));
            tally.enough = self.engine.queues.has_gathered();
        }
    }

    #[cold]
    #[inline(never)]
    fn lose_request(&mut self, (link, port): (Link, usize), status: Status::Type) {
        let Engine { links, queues, .. } = &mut self.engine;
        let cause = links.get(link).and_then(|peer| T::explain(peer, status));
        links.fail(
            link,
            cause.unwrap_or_else(|| explain(status, &queues.ports[port].port)),
        );
    }

    #[cold]
    fn report_failures(&mut self, sink: &mut dyn Sink) -> usize {
        let (failed, mut reported) = (std::mem::take(&mut self.engine.links.failed), 0);
        for port in 0..self.engine.queues.ports.len() {
            reported += self.deliver_all(port, sink);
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

#[cold]
fn nonsense() -> Error {
    error!(Malformed, "the peer's message makes no sense")
}

#[inline(never)]
fn reverse_each_word(value: ViewMut<'_>) {
    let mut words = [[0; 8]; size_of::<Wide>() / 8];
    ViewMut::from(words.as_flattened_mut()).copy_from(value.view());
    words.iter_mut().for_each(|word| word.reverse());
    value.copy_from(words.as_flattened().into());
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
    let Some(peer) = engine.links.get_mut(link) else {
        return 0;
    };
    let (was_gone, _) = peer.leave();
    engine.links.room.forget(link);
    transport.close(engine, link, Farewell::Abrupt);
    if !was_gone {
        sink.down(link, cause);
    }
    usize::from(!was_gone)
}

#[cold]
fn explain(status: Status::Type, port: &Port) -> Error {
    events::read(port);
    let change = port
        .health
        .change()
        .map(|change| format!("; {} {change}", port.name));
    match status {
        Status::IBV_WC_RETRY_EXC_ERR => error!(
            PeerFailed,
            "the peer's RDMA device does not answer: the peer has left, or the network is cut or slower than UCX_RC_TIMEOUT allows{}",
            change.unwrap_or_default()
        ),
        Status::IBV_WC_WR_FLUSH_ERR => error!(
            PeerFailed,
            "the queue pair has failed, as it does when the peer makes an access that its key does not allow"
        ),
        Status::IBV_WC_RNR_RETRY_EXC_ERR => error!(
            TimedOut,
            "the peer has stopped receiving; with UCX_RC_RNR_RETRY_COUNT=7 a sender waits for it"
        ),
        Status::IBV_WC_REM_ACCESS_ERR => error!(
            StaleKey,
            "the peer's RDMA device refused an access: its region is gone, or the key does not cover it"
        ),
        _ => {
            // SAFETY: the library returns a static string for any value.
            let text = unsafe { CStr::from_ptr(sys::ibv_wc_status_str(status)) };
            error!(Io, "an RDMA request failed: {}", text.to_string_lossy())
        }
    }
}
