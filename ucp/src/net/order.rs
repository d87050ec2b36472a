//! What an endpoint knows of its accesses: which may not have taken effect, and whether one was lost.

use crate::request::{Flush, Listener, Op, Request};
use ucs::{Error, ErrorKind};

#[derive(Default)]
pub(crate) struct Order {
    /// Whether the next flush of this endpoint alone has to see that its link has been opened.
    pub(super) untried: bool,
    /// Whether puts or atomics have gone in frames since the last flush.
    unconfirmed: bool,
    /// How many gets, atomics and flushes await their answer in frames.
    awaited: usize,
    /// How many operations it has given to a device, and how many of those are known to be done.
    device_posts: u64,
    device_flushed: u64,
    /// How many messages a device is reading in place.
    lent: usize,
    /// An access was lost; the next flush says so.
    fault: Option<Error>,
}

impl Order {
    /// An access has gone in a frame that gets no answer.
    #[inline(always)]
    pub fn sent_unconfirmed(&mut self) {
        self.unconfirmed = true;
    }

    #[inline(always)]
    pub fn posted_to_device(&mut self) {
        self.device_posts += 1;
    }

    /// Undoes [`Order::posted_to_device`].
    pub(super) fn retract(&mut self) {
        self.device_posts -= 1;
    }

    /// Has a message wait until the device has read one more of its frames. So does a flush.
    #[inline]
    pub fn lend(&mut self, request: &mut Request) {
        self.lent += usize::from(!std::mem::replace(&mut request.lent, true));
        (request.holds, request.pinned) = (request.holds + 1, request.pinned + 1);
    }

    /// Whether a flush has to ask the device.
    #[inline(always)]
    pub(super) fn has_device_work(&self) -> bool {
        self.on_device().is_some() || self.lent > 0
    }

    /// A request that is `awaited` has been made.
    #[inline(always)]
    pub(super) fn expect_answer(&mut self) {
        self.awaited += 1;
    }

    #[inline(always)]
    pub(super) fn answered(&mut self) {
        self.awaited -= 1;
    }

    /// Has a request wait for its answer in frames, where a flush will wait behind it.
    #[inline(always)]
    pub fn await_answer(&mut self, request: &mut Request) {
        self.expect_answer();
        request.awaited = true;
        request.holds += 1;
    }

    /// Whether a flush has to ask the peer.
    #[inline(always)]
    pub fn has_frames(&self) -> bool {
        self.unconfirmed || self.awaited > 0
    }

    /// Whether an access that went later in frames could still take effect first.
    #[inline(always)]
    pub(super) fn can_be_overtaken(&self) -> bool {
        self.awaited > 0 || self.on_device().is_some()
    }

    /// How many operations a device has been given, if some may not be done.
    #[inline(always)]
    pub(super) fn on_device(&self) -> Option<u64> {
        Some(self.device_posts).filter(|&posts| posts != self.device_flushed)
    }

    /// A flush has asked the peer.
    pub(super) fn asked(&mut self, flush: &mut Request) {
        (self.unconfirmed, self.untried) = (false, false);
        self.await_answer(flush);
    }

    /// Whether it is still `untried`, which ends once a device has taken anything of it.
    pub(super) fn is_untried(&mut self) -> bool {
        self.untried &= self.device_posts == 0;
        self.untried
    }

    pub(super) fn lose(&mut self, cause: &Error) {
        self.fault.get_or_insert_with(|| cause.clone());
    }

    #[inline(always)]
    pub(super) fn has_fault(&self) -> bool {
        self.fault.is_some()
    }

    pub(super) fn take_fault(&mut self) -> Option<Error> {
        self.fault.take()
    }

    /// The endpoint has failed, and so has whatever nobody has confirmed.
    pub(super) fn fail(&mut self, cause: &Error) {
        if self.unconfirmed || self.on_device().is_some() {
            self.lose(cause);
        }
    }

    /// One of its requests is finishing. A lost access is reported once, to somebody who listens.
    #[inline(always)]
    pub(super) fn finish(&mut self, request: &mut Request, endpoint_failed: bool) {
        self.awaited -= usize::from(request.awaited);
        self.lent -= usize::from(request.lent);
        match (&request.op, &request.outcome.error) {
            (&Op::Flush(flush), _) => self.finish_flush(flush, request, endpoint_failed),
            (op, Some(lost)) if request.listener == Listener::Nobody => {
                let access = matches!(
                    op,
                    Op::Put { .. }
                        | Op::Get { .. }
                        | Op::Blocks(_)
                        | Op::Atomic { .. }
                        | Op::Fetching { .. }
                );
                if (access || request.awaited) && lost.kind() != ErrorKind::Canceled {
                    self.lose(lost);
                }
            }
            _ => {}
        }
    }

    /// A flush has succeeded.
    #[inline(always)]
    pub(super) fn flushed(&mut self, flush: Flush) {
        super::flush::drain_stores();
        self.device_flushed = self.device_flushed.max(flush.device_posts);
    }

    fn finish_flush(&mut self, flush: Flush, request: &mut Request, endpoint_failed: bool) {
        let (heard, error) = (
            request.listener != Listener::Nobody,
            &mut request.outcome.error,
        );
        match &error {
            None => self.flushed(flush),
            Some(_) if !endpoint_failed => self.unconfirmed |= flush.unanswered,
            Some(cause) if !heard && flush.unanswered => self.lose(cause),
            Some(_) => {}
        }
        if heard && (error.is_none() || endpoint_failed) {
            *error = self.fault.take().or(error.take());
        }
    }
}
