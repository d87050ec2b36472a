//! One turn of an RDMA lane: completions, then failures, then the lane's own messages.

use super::port_queues::Completion;
use super::queues::Waiter;
use super::sys::ibv_wc_status as Status;
use super::wire::{Prefix, Purpose};
use super::{Engine, Farewell, Port, Route, Transport, VerbsLane, events, sender_of, sys};
use crate::{Header, Link, Sink, Wide};
use std::ffi::CStr;
use ucs::{Error, View, ViewMut, error};

impl<T: Transport> VerbsLane<T> {
    /// Runs a turn on the `ports` that have their bit set, and returns how many things it reported.
    #[inline]
    pub(super) fn turn(&mut self, ports: u8, sink: &mut dyn Sink) -> usize {
        let mut reported = 0;
        for port in (0..self.engine.queues.ports.len()).filter(|port| ports & 1 << port != 0) {
            self.engine.queues.ports[port].poll();
            reported += self.deliver(port, sink);
        }
        reported += self.transport.poll(&mut self.engine, sink);
        while self.engine.links.any_failed() {
            reported += self.report_failures(sink) + self.transport.poll(&mut self.engine, sink);
        }
        self.speak();
        reported + self.engine.links.room.deliver(sink)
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
    #[inline]
    fn is_overdue(&self, owed: u32) -> bool {
        owed * 2 >= self.engine.address.window.into()
    }

    fn return_credits(&mut self, link: Link) -> bool {
        let peer = self.engine.links.get(link);
        if !peer.is_some_and(|it| !it.gone && !it.has_failed() && self.is_overdue(it.owed)) {
            return true;
        }
        let (engine, header) = (&mut self.engine, Header::new(0, []));
        let grant = self.transport.admit(engine, link, 0);
        grant.is_none_or(|on| engine.send(on, Purpose::Credits, &header, View::EMPTY))
    }

    #[inline]
    fn deliver(&mut self, port: usize, sink: &mut dyn Sink) -> usize {
        let mut reported = 0;
        while let Some(completion) = self.engine.queues.ports[port].polled.pop_front() {
            if let Ok(buffer) = u32::try_from(completion.id) {
                reported += self.received(port, &completion, sink);
                self.engine.queues.ports[port].recycle(buffer);
            } else {
                reported += self.sent(&completion, sink);
            }
        }
        reported
    }

    #[inline]
    fn received(&mut self, port: usize, completion: &Completion, sink: &mut dyn Sink) -> usize {
        let (engine, shared) = (&mut self.engine, T::Route::SHARED);
        let message = engine.queues.ports[port].message(completion.id as u32, completion.len);
        let parsed = match completion.notice {
            Some(_) if shared => None,
            Some(value) => {
                let prefix = Prefix {
                    purpose: Purpose::Notice,
                    credits: 0,
                    signature: 0,
                    header: Header::new(0, [value.into()]),
                };
                Some((prefix, View::EMPTY))
            }
            None => Prefix::read(shared, message),
        };
        let sender = match &parsed {
            Some((prefix, _)) if shared => prefix.signature,
            None if shared => return 0,
            _ => sender_of(port, completion.pair),
        };
        if let Some((prefix, body)) = &parsed
            && prefix.purpose == Purpose::Control
        {
            let body = body.to_vec();
            return self.transport.hear(engine, sender, &body, sink);
        }
        let Some(&link) = engine.links.senders.get(&sender) else {
            return 0;
        };
        let (Some((prefix, body)), Some(peer)) = (parsed, engine.links.get_mut(link)) else {
            let cause = match completion.status {
                Status::IBV_WC_SUCCESS => error!(Malformed, "the peer's message makes no sense"),
                status => explain(status, &engine.queues.ports[port].port),
            };
            engine.links.fail(link, cause);
            return 0;
        };
        peer.heard = true;
        peer.credits = peer.credits.saturating_add(prefix.credits);
        peer.owed += u32::from(prefix.purpose != Purpose::Credits);
        let owed = peer.owed;
        if prefix.credits > 0 {
            engine.links.relieve_by_peer(link);
        }
        match prefix.purpose {
            Purpose::Frame => sink.frame(link, &prefix.header, body),
            Purpose::Notice => sink.notified(link, prefix.header.words[0] as u32),
            Purpose::Credits | Purpose::Control => return 0,
        }
        if self.is_overdue(owed) {
            self.engine.links.schedule(link);
        }
        1
    }

    #[inline]
    fn sent(&mut self, completion: &Completion, sink: &mut dyn Sink) -> usize {
        let engine = &mut self.engine;
        let (handle, record) = engine.queues.complete(completion);
        engine.links.relieve();
        let Some(queue) = engine.queues.sends.get_mut(handle) else {
            return 0;
        };
        let (owner, idle, mut reported) = (queue.owner, queue.is_idle(), 0);
        if completion.status != Status::IBV_WC_SUCCESS {
            // Only the first failure says why. The rest of the queue is flushed after it.
            if let (false, Some((link, _))) = (std::mem::replace(&mut queue.broken, true), owner) {
                let (peer, status) = (engine.links.get(link), completion.status);
                let cause = peer.and_then(|peer| T::explain(peer, status));
                let port = &engine.queues.ports[queue.port].port;
                (engine.links).fail(link, cause.unwrap_or_else(|| explain(status, port)));
            }
        } else if let (Some(record), Some((link, rail))) = (record, owner)
            && let Some(peer) = engine.links.get_mut(link).filter(|peer| !peer.gone)
        {
            peer.acknowledged = true;
            let mut complete = |token, fetched: View<'_>| {
                reported += 1;
                sink.completed(token, fetched);
            };
            match record.waiter {
                Waiter::Nobody | Waiter::Lane => {}
                Waiter::Borrower(token) | Waiter::Reader(token) => {
                    peer.rails[rail].tokens -= 1;
                    peer.fetches -= u32::from(matches!(record.waiter, Waiter::Reader(_)));
                    complete(token, View::EMPTY);
                }
                Waiter::Fetcher(token, len, reversed) => {
                    peer.rails[rail].tokens -= 1;
                    peer.fetches -= 1;
                    let bounces = &engine.queues.bounces;
                    let buffer = (record.buffer).map(|it| bounces.get(it).0.take(len as usize));
                    if let Some(buffer) = buffer.filter(|_| reversed) {
                        reverse_each_word(buffer);
                    }
                    complete(token, buffer.map_or(View::EMPTY, ViewMut::view));
                }
                Waiter::Confirmation => {
                    peer.rails[rail].confirmed += 1;
                    while let Some(token) = peer.next_flushed() {
                        complete(token, View::EMPTY);
                    }
                }
            }
        }
        if T::Route::SHARED && idle {
            self.transport.drained(engine, handle);
        }
        reported
    }

    #[cold]
    fn report_failures(&mut self, sink: &mut dyn Sink) -> usize {
        let (failed, mut reported) = (std::mem::take(&mut self.engine.links.failed), 0);
        for port in 0..self.engine.queues.ports.len() {
            self.engine.queues.ports[port].gather();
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
    let was_gone = std::mem::replace(&mut peer.gone, true);
    peer.failure = None;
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
