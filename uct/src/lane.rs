//! The contract between a lane and the layer above it.

use crate::{Atomic, Caps, Header, Identity, Incoming, MemoryKey, Target, Token, WorkerId};
use crate::{Board, Neighbour};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use ucs::memory::SharedFile;
use ucs::{Error, Result, View, ViewMut};

/// A two-way connection to one channel of one worker. It is a small index, reused after the link
/// has gone down or been disconnected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Link(pub u32);

/// What became of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Sent {
    /// It is on its way, and needs no further call on this side to arrive.
    Done,
    /// It was taken, and the sink will hear more: [`Sink::written`] for a frame, and the token's
    /// completion for the calls that take one.
    Later,
    /// Nothing was taken: the lane is full, or the link is connecting or about to be reported down.
    /// Try again after the next poll, or when [`Lane::await_room`] says. An armed lane wakes its
    /// worker when that is worth doing.
    NoRoom,
    /// Nothing was taken: no such link, or beyond the lane's [`Caps`].
    Invalid,
}

/// Whether a worker may sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Armed {
    /// No: there is something to poll, or a link that had no room has some.
    Busy,
    /// Yes, for at most this long.
    For(Duration),
    /// Yes, until the lane's descriptor is readable.
    Idle,
}

impl Armed {
    /// Sleep until a timer is due, if there is one.
    pub(crate) fn until(due: Option<Instant>) -> Self {
        crate::inet::time_until(due).map_or(Self::Idle, Self::For)
    }

    /// What both allow.
    pub(crate) fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::For(one), Self::For(other)) => Self::For(one.min(other)),
            (Self::Busy, _) | (_, Self::Idle) => self,
            _ => other,
        }
    }
}

/// Receives what a lane has to report. It is never called from a call that does not take it.
///
/// If it panics, memory stays safe, but reports may be lost: the lane is then fit only to be dropped.
pub trait Sink {
    /// A peer that knew our secret made this link. It comes before anything else on it, and not
    /// at all for a link that [`Lane::connect`] returned first.
    fn up(&mut self, link: Link, peer: WorkerId, channel: u32);

    /// The link is gone. All that the peer sent before leaving has been delivered, the lane uses
    /// none of the caller's memory for it any more, and its outstanding tokens will not complete.
    fn down(&mut self, link: Link, cause: Error);

    /// A frame arrived. The frames of a link arrive once each, in the order sent.
    fn frame(&mut self, link: Link, header: &Header, body: View<'_>);

    /// [`Sink::frame`] with a header of one word, which a lane may pass in registers instead.
    /// `false` is a hint that further frames are better left for the next poll.
    fn word(&mut self, link: Link, kind: u8, word: u64, body: View<'_>) -> bool {
        self.frame(link, &Header::new(kind, [word]), body);
        true
    }

    /// More of a zcopy frame may have arrived. This repeats until the body is read or discarded.
    fn piece(&mut self, link: Link, header: &Header, body: &mut dyn Incoming);

    /// Every frame of the link that was [`Sent::Later`] is now on its way.
    fn written(&mut self, link: Link);

    /// A retry on the link is worth making, as [`Lane::await_room`] promised. It may still find no room.
    fn room(&mut self, _link: Link) {}

    /// Whether anything waits for the link's peer, or wants to hear of its death. A lane that has to
    /// probe for that seldom does so otherwise.
    fn awaits(&mut self, _link: Link) -> bool {
        true
    }

    /// An operation has completed. `fetched` is the data of a bcopy get, or an atomic's old value.
    fn completed(&mut self, token: Token, fetched: View<'_>);

    /// A put with this notification, and those before it on its rail, are visible here.
    fn notified(&mut self, link: Link, value: u32);

    /// The peer sent a file under this name.
    fn file(&mut self, link: Link, name: u64, file: SharedFile);
}

/// One worker's end of a way to move data. No call waits for a peer. Calls come one at a time, from
/// the worker's users or from the helper thread.
///
/// Failures of a link are reported only by [`Sink::down`], within a second of the peer's death on
/// one host unless the lane has to probe for that. A peer that is only stopped or busy has not failed.
///
/// Dropping a lane gives frames that were [`Sent::Done`] a bounded time to leave, and then ends
/// every link.
///
/// # Safety
/// The memory of an operation with a local key must not be touched after its token has completed, its link
/// has been reported down or disconnected, or the lane has been dropped. No other call may keep a view.
/// An [`Incoming`] that it hands out has written every byte that it says it has read, and never
/// reads its destination.
pub unsafe trait Lane: Send {
    /// What it can do. It never changes.
    fn caps(&self) -> &Caps;

    /// What a peer needs to connect, besides the worker's [`Identity`].
    fn address(&self) -> Vec<u8>;

    /// The link to `channel` of the worker `peer`, whose lane has the untrusted `address`.
    ///
    /// Two workers have one link per channel, whoever asks first and however often. A peer that
    /// dials anew has dropped its end, so the old link goes down before the new one comes up.
    /// A worker may connect to itself.
    ///
    /// An error says why this lane does not lead there; the caller tries its next one.
    fn connect(&mut self, peer: &Identity, address: &[u8], channel: u32) -> Result<Link>;

    /// Ends a link at once, without telling the sink. The peer sees it go down.
    fn disconnect(&mut self, link: Link);

    /// Sends a frame whose body fits `send.short`, less 8 bytes for each header word after the first.
    fn send_short(&mut self, link: Link, header: &Header, body: View<'_>) -> Sent;

    /// [`Lane::send_short`] with a header of one word. Most small messages come this way, with all
    /// arguments in registers, so a fast lane may want to do better than this default.
    fn send_word(&mut self, link: Link, kind: u8, word: u64, body: View<'_>) -> Sent {
        self.send_short(link, &Header::new(kind, [word]), body)
    }

    /// Sends a frame whose body fits `send.bcopy`.
    fn send_bcopy(&mut self, link: Link, header: &Header, body: View<'_>) -> Sent;

    /// Sends a frame with as much of the start of `body` as has room, and returns how much that
    /// was: not zero, if it was taken. The body is not empty and fits `send.zcopy`. It is not used
    /// after the call, and arrives through [`Sink::piece`].
    fn send_zcopy(&mut self, _link: Link, _header: &Header, _body: View<'_>) -> (Sent, usize) {
        (Sent::Invalid, 0)
    }

    /// Sends a frame with the start of a body in pieces, of which none is empty, and returns how much that was.
    /// It is [`Lane::send_zcopy`] where the lane has that, and otherwise the body fits `send.bcopy`. This
    /// default takes the first piece.
    fn send_list(&mut self, link: Link, header: &Header, body: &[View<'_>]) -> (Sent, usize) {
        let first = body.first().copied().unwrap_or(View::EMPTY);
        match self.caps().send.zcopy {
            0 => (self.send_bcopy(link, header, first), first.len()),
            _ => self.send_zcopy(link, header, first),
        }
    }

    /// [`Lane::send_bcopy`] for a body that `pack` writes to `len` bytes of the lane's own buffer, and whose length
    /// it returns. So does this call. Zero says that nothing was sent, which the lane may also choose.
    #[doc(hidden)]
    fn send_packed(
        &mut self,
        _link: Link,
        _header: &Header,
        _len: usize,
        _pack: &mut dyn FnMut(ViewMut<'_>) -> usize,
    ) -> usize {
        0
    }

    /// As [`Lane::send_bcopy`], but the device reads the body in place. Never [`Sent::Done`].
    ///
    /// # Safety
    /// As [`Lane::put_zcopy`].
    unsafe fn send_registered(
        &mut self,
        _link: Link,
        _header: &Header,
        _body: View<'_>,
        _key: MemoryKey,
        _token: Token,
    ) -> Sent {
        Sent::Invalid
    }

    /// Hands the peer a shared file, in no order with frames.
    fn send_file(&mut self, _link: Link, _name: u64, _file: &SharedFile) -> Sent {
        Sent::Invalid
    }

    /// Asks to hear when to retry, right after any operation on the link was [`Sent::NoRoom`].
    ///
    /// `true` promises one later [`Sink::room`] or [`Sink::down`], whatever was lacking, and an armed
    /// lane wakes its worker for it. Asking again before then changes nothing. After `false` the
    /// caller retries on every turn.
    fn await_room(&mut self, _link: Link) -> bool {
        false
    }

    /// Delivers what has arrived, up to a bounded amount, and returns how many things it reported.
    /// It runs on every turn of a worker that has a link here, so with no traffic it makes no
    /// system call, and its cost does not grow with idle or full links.
    fn poll(&mut self, sink: &mut dyn Sink) -> usize;

    /// Starts the frames that were [`Sent::Later`] on their way, as far as there is room. Callers
    /// do this on every turn while they wait for [`Sink::written`]. A link that was full may be left
    /// alone until a poll or a service has found room on it.
    fn push(&mut self, _sink: &mut dyn Sink) {}

    /// The slow work: new links, dead peers, timers. It runs every few milliseconds at the least,
    /// and after every sleep, whether or not there are links. `readable` is the state of
    /// [`Lane::descriptor`]. Returns how many things it reported.
    fn service(&mut self, sink: &mut dyn Sink, readable: bool) -> usize;

    /// Readable when the lane needs service. It never changes.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Prepares to sleep. Unless it answers [`Armed::Busy`], the descriptor becomes readable when
    /// anything arrives, completes or fails, or when a link that answered [`Sent::NoRoom`] to its
    /// last operation has room.
    fn arm(&mut self) -> Armed;

    /// Says that the worker will poll rather than sleep for a while. What [`Lane::arm`] costs its
    /// peers may end at once.
    fn disarm(&mut self) {}

    /// What the worker shows to its peers, if they share its memory.
    #[doc(hidden)]
    fn board(&self) -> Option<Arc<Board>> {
        None
    }

    /// What the link's peer shows, once that has taken the link.
    #[doc(hidden)]
    fn neighbour(&mut self, _link: Link) -> Option<&mut Neighbour> {
        None
    }

    /// Wakes the helper thread of the link's peer if that listens, and says whether it did.
    #[doc(hidden)]
    fn nudge(&mut self, _link: Link) -> bool {
        false
    }

    /// Whether every frame sent so far would reach the peer even if this process ended now. No
    /// event announces it, so a caller that sleeps asks again on a timer.
    fn is_delivered(&mut self, _link: Link) -> bool {
        true
    }

    /// The names of the [devices](crate::Device) that the link uses, or is about to. None stands for the first.
    fn devices(&self, _link: Link) -> Vec<String> {
        Vec::new()
    }

    /// How many rails the link has, so far as is known yet. Each keeps its own order. Frames use rail 0.
    fn rails(&self, _link: Link) -> usize {
        1
    }

    /// Writes data that fits `put.short`; then the peer's sink hears of `notify`. Never [`Sent::Later`].
    fn put_short(&mut self, _to: &Target, _data: View<'_>, _notify: Option<u32>) -> Sent {
        Sent::Invalid
    }

    /// [`Lane::put_short`] on the first rail, with no notification. As with [`Lane::send_word`], all
    /// arguments are in registers.
    fn put_plain(&mut self, link: Link, address: u64, key: &MemoryKey, data: View<'_>) -> Sent {
        self.put_short(&Target::first_rail(link, address, key), data, None)
    }

    /// As [`Lane::put_short`], for data that fits `put.bcopy`.
    fn put_bcopy(&mut self, _to: &Target, _data: View<'_>, _notify: Option<u32>) -> Sent {
        Sent::Invalid
    }

    /// Writes data that fits `put.zcopy`. Never [`Sent::Done`].
    ///
    /// # Safety
    /// `data` lies in the registration whose local key is `key`, and stays valid for as long as
    /// the trait's contract lets the lane touch it.
    unsafe fn put_zcopy(
        &mut self,
        _to: &Target,
        _data: View<'_>,
        _key: MemoryKey,
        _notify: Option<u32>,
        _token: Token,
    ) -> Sent {
        Sent::Invalid
    }

    /// Reads `len` bytes, at most `get.bcopy`, which come with the completion. Never [`Sent::Done`].
    fn get_bcopy(&mut self, _from: &Target, _len: usize, _token: Token) -> Sent {
        Sent::Invalid
    }

    /// Reads into a buffer that fits `get.zcopy`. Never [`Sent::Done`].
    ///
    /// # Safety
    /// As [`Lane::put_zcopy`].
    unsafe fn get_zcopy(
        &mut self,
        _from: &Target,
        _into: ViewMut<'_>,
        _key: MemoryKey,
        _token: Token,
    ) -> Sent {
        Sent::Invalid
    }

    /// Those of [`Caps::masked_widths`] that the peer's device has too, so far as is known yet.
    fn masked_widths(&self, _link: Link) -> usize {
        self.caps().masked_widths
    }

    /// Has the first device of the peer's domain perform an atomic at an aligned address. The
    /// target's rail is 0. Never [`Sent::Done`], and [`Sent::Invalid`] if the link cannot reach that device.
    fn atomic(&mut self, _at: &Target, _atomic: &Atomic, _token: Token) -> Sent {
        Sent::Invalid
    }

    /// Orders the link's later operations and frames behind its earlier puts, gets and atomics, if
    /// that needs no flush, and says whether it has.
    fn fence(&mut self, _link: Link) -> bool {
        false
    }

    /// Completes once the link's earlier puts, gets and atomics, on all rails, have completed and
    /// taken effect. It is [`Sent::Done`] if they have already.
    fn flush(&mut self, _link: Link, _token: Token) -> Sent {
        Sent::Done
    }
}
