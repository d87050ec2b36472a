//! Turns one port's completions into reports.

use super::completions::{BATCH, Completion};
use super::links::{Links, sender_of};
use super::queues::{SILENT, Stock};
use super::receives::ReceiveQueue;
use super::send_queue::{Record, SendQueue, Waiter};
use super::sys::{self, ibv_wc_status as Status};
use super::wire::{Label, Purpose, split_word};
use super::{Engine, Port, PortQueues, Route, Transport, events};
use crate::{Link, Sink, Wide};
use std::ffi::CStr;
use std::ptr::NonNull;
use ucs::slab::{Handle, Slab};
use ucs::{Error, View, ViewMut, error};

/// Why a series of completions has ended early.
pub(super) enum Pause {
    /// The sink would rather hear the rest in the next poll.
    Enough,
    /// The transport must hear that this shared queue has completed its last request.
    Drained(Handle),
    /// It must hear this sender's control message.
    Control(u64, Vec<u8>),
}

/// What completions act on. `DIRECT` is whether the queues are.
struct Intake<'a, T: Transport, const DIRECT: bool> {
    index: usize,
    port: &'a Port,
    receives: &'a mut ReceiveQueue,
    sends: &'a mut Slab<SendQueue>,
    stock: &'a mut Stock,
    links: &'a mut Links<T::Route>,
    sink: &'a mut dyn Sink,
    reported: usize,
}

/// Delivers the port's completions that have been `GATHERED`, or else a batch from the queue that
/// has been polled. Returns how many things it reported.
#[inline(never)]
pub(super) fn deliver<T: Transport, const DIRECT: bool, const GATHERED: bool>(
    Engine { queues, links, .. }: &mut Engine<T::Route>,
    index: usize,
    sink: &mut dyn Sink,
    pause: &mut Option<Pause>,
) -> usize {
    let PortQueues {
        receives,
        completions,
        port,
        pairs,
        polled,
        ..
    } = &mut queues.ports[index];
    let mut it = Intake::<T, DIRECT> {
        index,
        port,
        receives,
        sends: &mut queues.sends,
        stock: &mut queues.stock,
        links,
        sink,
        reported: 0,
    };
    // The portable path has polled a batch, and ends with it.
    let mut left = BATCH;
    while let Some(completion) = match GATHERED {
        true => polled.pop_front(),
        // SAFETY: the lane is direct if its queues are.
        false => unsafe { completions.take(DIRECT, (pairs, it.sends)) },
    } {
        left -= usize::from(DIRECT && !GATHERED);
        if !it.take(completion, pause) || left == 0 {
            break;
        }
    }
    if DIRECT {
        completions.publish();
    }
    it.receives.publish(DIRECT);
    it.reported
}

impl<T: Transport, const DIRECT: bool> Intake<'_, T, DIRECT> {
    /// Here and below, the answer is whether to go on. If not, `pause` says why.
    #[inline(always)]
    fn take(&mut self, completion: Completion, pause: &mut Option<Pause>) -> bool {
        let buffer = match completion {
            Completion::Sent(queue) => return self.sent(queue, pause),
            Completion::SendFailed(id, status) => {
                let queues = (&mut *self.sends, &mut *self.stock, self.port);
                return lose_request::<T>(queues, self.links, (id, status), pause);
            }
            Completion::Message(at, label, len, held) => {
                // SAFETY: this is its receive's one completion, and the lane is direct if its queues are.
                // The device has written so many bytes, which stay as they are until they are published.
                let message = unsafe {
                    let room = held.map_or_else(|| self.receives.room(at.buffer), NonNull::as_ptr);
                    self.receives.recycle(at.buffer, DIRECT);
                    View::from_raw(room, len as usize)
                };
                let sender = sender_of(self.index, at.pair);
                return self.received(sender, (Label(label), message), pause);
            }
            Completion::Notice(at, value) if !T::Route::SHARED => {
                if let Some(link) = self.links.senders.get(sender_of(self.index, at.pair)) {
                    self.links.hear(link, 0, true);
                    self.sink.notified(link, value);
                    self.reported += 1;
                }
                at.buffer
            }
            Completion::Notice(at, _) => at.buffer,
            Completion::Spoilt(at, status) => {
                // Only a connected pair says whose it was.
                if !T::Route::SHARED {
                    let sender = sender_of(self.index, at.pair);
                    lose_receive(self.links, sender, status, self.port);
                }
                at.buffer
            }
        };
        // SAFETY: this is its receive's one completion, and the lane is direct if its queues are.
        unsafe { self.receives.recycle(buffer, DIRECT) };
        true
    }

    #[inline(always)]
    fn received(
        &mut self,
        pair: u64,
        (label, message): (Label, View<'_>),
        pause: &mut Option<Pause>,
    ) -> bool {
        let (sender, rest) = match split_word(message) {
            _ if !T::Route::SHARED => (pair, message),
            Some(signed) => signed,
            None => return true,
        };
        if label.is_word()
            && let Some((word, body)) = split_word(rest)
            && let Some(link) = self.links.senders.get(sender)
        {
            self.links.hear(link, label.credits(), true);
            self.reported += 1;
            return self.sink.word(link, label.kind(), word, body) || stop(pause, Pause::Enough);
        }
        self.reported += received_other(self.links, (sender, label, rest), self.sink, pause);
        pause.is_none()
    }

    #[inline(always)]
    fn sent(&mut self, handle: Handle, pause: &mut Option<Pause>) -> bool {
        if !self.links.refused.is_empty() {
            self.links.relieve();
        }
        let Some(queue) = self.sends.get_mut(handle) else {
            return true;
        };
        let abandoned = queue.abandoned;
        match queue.complete(self.stock) {
            Some(record) if !abandoned => match (record.waiter, &record.buffer) {
                (Waiter::Fetcher, Some(buffer)) => {
                    self.reported += 1;
                    // SAFETY: that much of the buffer was fetched into.
                    let fetched =
                        unsafe { View::from_raw(buffer.bytes().as_ptr(), record.len.into()) };
                    self.sink.completed(record.token, fetched);
                }
                (Waiter::Nobody, _) => {}
                _ => {
                    let (record, owner) = (*record, queue.owner);
                    self.reported += tell_waiter(record, (self.links, owner), self.sink);
                }
            },
            _ => {}
        }
        !(T::Route::SHARED && queue.is_idle()) || stop(pause, Pause::Drained(handle))
    }
}

#[inline(always)]
fn stop(pause: &mut Option<Pause>, why: Pause) -> bool {
    // There is none yet.
    std::mem::forget(pause.replace(why));
    false
}

/// A message that is not a frame with one header word. Returns how many things it reported.
#[inline(never)]
fn received_other<R>(
    links: &mut Links<R>,
    (sender, label, rest): (u64, Label, View<'_>),
    sink: &mut dyn Sink,
    pause: &mut Option<Pause>,
) -> usize {
    match (label.purpose(), links.senders.get(sender)) {
        (Purpose::Control, _) => *pause = Some(Pause::Control(sender, rest.to_vec())),
        (Purpose::Credits, Some(link)) => links.hear(link, label.credits(), false),
        (purpose, Some(link)) => {
            let Some((header, body)) = label.read(rest) else {
                links.fail(link, nonsense());
                return 0;
            };
            links.hear(link, label.credits(), true);
            match purpose {
                Purpose::Notice => sink.notified(link, header.words[0] as u32),
                _ => sink.frame(link, &header, body),
            }
            return 1;
        }
        (_, None) => {}
    }
    0
}

/// Returns how many things it reported.
#[inline(never)]
fn tell_waiter<R>(
    record: Record,
    (links, owner): (&mut Links<R>, Option<(Link, usize)>),
    sink: &mut dyn Sink,
) -> usize {
    let mut fetched = View::EMPTY;
    match (record.waiter, &record.buffer, owner) {
        (Waiter::Borrower | Waiter::Reader, ..) => {}
        (Waiter::Reverser, Some(buffer), _) => {
            let (mut words, value) = ([[0; 8]; size_of::<Wide>() / 8], buffer.bytes());
            ViewMut::from(words.as_flattened_mut()).copy_from(value.view());
            words.iter_mut().for_each(|word| word.reverse());
            value.copy_from(words.as_flattened().into());
            fetched = value.view().take(record.len.into());
        }
        (Waiter::Confirmation, _, Some((link, rail))) => {
            return links.get_mut(link).map_or(0, |peer| {
                peer.rails[rail].confirmed += 1;
                let flushed = std::iter::from_fn(|| peer.next_flushed());
                flushed.map(|token| sink.completed(token, fetched)).count()
            });
        }
        _ => return 0,
    }
    sink.completed(record.token, fetched);
    1
}

#[cold]
#[inline(never)]
fn lose_request<T: Transport>(
    (sends, stock, port): (&mut Slab<SendQueue>, &mut Stock, &Port),
    links: &mut Links<T::Route>,
    (id, status): (u64, Status::Type),
    pause: &mut Option<Pause>,
) -> bool {
    let handle = Handle::from_bits(id & !SILENT);
    links.relieve();
    let Some(queue) = sends.get_mut(handle) else {
        return true;
    };
    // Only the first failure says why. The rest of the queue is flushed after it.
    if queue.complete_badly(id & SILENT == 0, stock)
        && let Some((link, _)) = queue.owner
    {
        let peer = links.get(link).filter(|_| !queue.has_succeeded());
        let cause = peer.and_then(|peer| T::explain(peer, status));
        links.fail(link, cause.unwrap_or_else(|| explain(status, port)));
    }
    !(T::Route::SHARED && queue.is_idle()) || stop(pause, Pause::Drained(handle))
}

/// A receive has failed or, if it has succeeded, has brought what no rucx sends.
#[cold]
#[inline(never)]
fn lose_receive<R>(links: &mut Links<R>, sender: u64, status: Status::Type, port: &Port) {
    match links.senders.get(sender) {
        Some(link) if status == Status::IBV_WC_SUCCESS => links.fail(link, nonsense()),
        Some(link) => links.fail(link, explain(status, port)),
        None => {}
    }
}

#[cold]
fn nonsense() -> Error {
    error!(Malformed, "the peer's message makes no sense")
}

#[cold]
fn explain(status: Status::Type, port: &Port) -> Error {
    events::read(port);
    let change = port.health.change();
    let change = change.map(|change| format!("; {} {change}", port.name));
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
