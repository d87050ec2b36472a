//! Tagged messages. They go to a worker, and match its receives in the order that each endpoint sent them.

use super::request::Role;
use super::worker::{Core, Worker};
use super::{Destination, Endpoint, Local, Mode, OwnedDestination, OwnedSource, Request, Source};
use crate::proto::tag::Label;
#[cfg(feature = "job")]
use crate::raw::Completion;
use crate::raw::{Buffer, Guard, MessageId, Outcome, Precedence, SendMode, Started, TagSend};
use crate::{Result, WorkerId};
use std::marker::PhantomData;
use std::sync::Arc;

/// Which messages a receive takes. A plain `u64` converts to that exact tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TagMatch {
    pub(super) tag: u64,
    pub(super) mask: u64,
}

impl TagMatch {
    /// Every message.
    pub const ANY: Self = Self::masked(0, 0);

    /// Those whose tag equals `tag` in the bits of `mask`.
    pub const fn masked(tag: u64, mask: u64) -> Self {
        Self { tag, mask }
    }

    #[inline(always)]
    fn receive(self, guard: &Guard<'_>, into: Buffer) -> Started {
        guard.tag_receive(self.tag, self.mask, into)
    }
}

impl From<u64> for TagMatch {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::masked(tag, u64::MAX)
    }
}

/// A message's tag, length and sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TagInfo {
    /// The sender's tag.
    pub tag: u64,
    /// Its length in bytes.
    pub len: usize,
    /// The worker that sent it, as [`Endpoint::peer`] names that.
    pub peer: WorkerId,
}

impl TagInfo {
    #[inline]
    pub(super) fn of(done: &Outcome) -> Self {
        let (tag, len, peer) = (done.value, done.length, WorkerId(done.sender));
        Self { tag, len, peer }
    }

    fn waiting(Label { tag, sender: peer }: Label, len: usize) -> Self {
        Self { tag, len, peer }
    }
}

fn info<B>(done: &Outcome, _: &B) -> TagInfo {
    TagInfo::of(done)
}

impl<M: Mode> Endpoint<M> {
    #[inline(always)]
    pub(super) fn message(&self, tag: u64, data: Buffer, mode: SendMode) -> TagSend {
        TagSend::new(self.id, tag, data, mode)
    }

    /// Sends a message. On return the buffer is free, and the message arrives with no further call.
    /// A large one, or any while the peer is over its cap, waits for its receive.
    #[inline]
    pub fn send<'a>(&self, tag: u64, data: impl Into<Source<'a>>) -> Result<()> {
        let message = self.message(tag, data.into().raw(), SendMode::Standard);
        self.run(message).map(drop)
    }

    /// As [`Endpoint::send`], and waits until a receive has matched it.
    pub fn send_sync<'a>(&self, tag: u64, data: impl Into<Source<'a>>) -> Result<()> {
        let message = self.message(tag, data.into().raw(), SendMode::Sync);
        self.run(message).map(drop)
    }

    /// Begins an [`Endpoint::send`], which lasts for as long as `attend` waits for its cell.
    #[cfg(feature = "job")]
    #[inline(always)]
    pub(crate) fn attend_send<T>(
        &self,
        tag: u64,
        data: &[u8],
        attend: impl FnOnce(&Completion) -> T,
    ) -> T {
        let message = self.message(tag, Source::from(data).raw(), SendMode::Standard);
        let guard = self.core.lock();
        let started = guard.start(crate::raw::Prompt(message));
        self.core.raw.attend(guard, started, None, attend)
    }

    /// Begins an [`Endpoint::send`].
    #[inline]
    pub fn start_send<B: OwnedSource>(&self, tag: u64, data: B) -> Request<(), B, M> {
        Request::sending(&self.core, data, |guard, data| {
            guard.start(self.message(tag, data, SendMode::Standard))
        })
    }

    /// Begins an [`Endpoint::send_sync`].
    pub fn start_send_sync<B: OwnedSource>(&self, tag: u64, data: B) -> Request<(), B, M> {
        Request::sending(&self.core, data, |guard, data| {
            guard.start(self.message(tag, data, SendMode::Sync))
        })
    }
}

impl<M: Mode> Worker<M> {
    /// Receives the oldest message that fits, from any peer. A longer one fills the buffer, loses
    /// the rest and fails with `Truncated`.
    ///
    /// A receive names no peer, so no peer's death ends one that has not matched: use a time-out,
    /// or cancel it from [`Endpoint::on_failure`].
    #[inline]
    pub fn recv<'a>(
        &self,
        which: impl Into<TagMatch>,
        into: impl Into<Destination<'a>>,
    ) -> Result<TagInfo> {
        let (which, into) = (which.into(), into.into().raw());
        self.core.receive(|guard| which.receive(guard, into))
    }

    /// Begins a [`Worker::recv`], which lasts for as long as `attend` waits for its cell.
    #[cfg(feature = "job")]
    #[inline(always)]
    pub(crate) fn attend_recv<T>(
        &self,
        which: TagMatch,
        into: Destination<'_>,
        attend: impl FnOnce(&Completion) -> T,
    ) -> T {
        let guard = self.core.lock();
        let started = which.receive(&guard, into.raw());
        (self.core.raw).attend(guard, started, Some(Precedence::FIRST), attend)
    }

    /// Asks a send to end early, as [`Request::give_up`] does.
    #[cfg(feature = "job")]
    #[cold]
    pub(crate) fn recall(&self, cell: &Completion) {
        self.core.lock().withdraw(cell);
    }

    /// As [`Worker::recv`], but it is `attend` that waits, given a test for the end. If that fails, the
    /// receive is [cancelled](Request::cancel). Returns what each came to; a failed receive still has its tag.
    #[cfg(feature = "job")]
    pub(crate) fn recv_attended<E>(
        &self,
        which: TagMatch,
        into: Destination<'_>,
        attend: impl FnOnce(&dyn Fn() -> bool) -> Result<(), E>,
    ) -> (Option<E>, Outcome) {
        self.attend_recv(which, into, |cell| {
            let waited = (!cell.has_ended()).then(|| attend(&|| cell.has_ended()));
            let failure = waited.and_then(Result::err);
            if failure.is_some() {
                self.core.lock().cancel(cell);
            }
            self.core.raw.await_end(cell, self.core.deadline());
            (failure, cell.take())
        })
    }

    /// Begins a [`Worker::recv`]. Dropping the request gives its message to the next receive.
    #[inline]
    pub fn start_recv<B: OwnedDestination>(
        &self,
        which: impl Into<TagMatch>,
        into: B,
    ) -> Request<TagInfo, B, M> {
        let which = which.into();
        Request::receiving(&self.core, into, info, |guard, into| {
            let role = Role::Message(into, guard.precedence(which.tag, which.mask));
            (role, which.receive(guard, into))
        })
    }

    /// The oldest message that fits and has no receive yet. It makes no progress.
    pub fn probe(&self, which: impl Into<TagMatch>) -> Option<TagInfo> {
        let TagMatch { tag, mask } = which.into();
        let (_, label, len) = self.core.lock().labelled_probe(tag, mask, false)?;
        Some(TagInfo::waiting(label, len))
    }

    fn claim_in(&self, guard: &Guard<'_>, which: TagMatch) -> Option<Claimed<M>> {
        let precedence = guard.precedence(which.tag, which.mask);
        let (id, label, len) = guard.labelled_probe(which.tag, which.mask, true)?;
        Some(Claimed {
            core: self.core.clone(),
            id: Some(id),
            precedence,
            info: TagInfo::waiting(label, len),
            mode: PhantomData,
        })
    }

    /// As [`Worker::probe`], and no other receive can take the message.
    pub fn try_claim(&self, which: impl Into<TagMatch>) -> Option<Claimed<M>> {
        let which = which.into();
        self.claim_in(&self.core.lock(), which)
    }

    /// Waits for a message and claims it, to learn its length before choosing a buffer.
    pub fn claim(&self, which: impl Into<TagMatch>) -> Result<Claimed<M>> {
        let which = which.into();
        self.core.wait(|guard| Ok(self.claim_in(guard, which)))
    }

    /// The future of [`Worker::claim`]. Dropping it loses nothing.
    pub async fn claim_async(&self, which: impl Into<TagMatch>) -> Result<Claimed<M>> {
        let which = which.into();
        let claimed = self.core.until(|guard| Ok(self.claim_in(guard, which)));
        claimed.await
    }
}

/// A message that only its holder can receive. Dropping it throws the message away.
#[derive(derive_more::Debug)]
#[debug("Claimed({info:?})")]
pub struct Claimed<M: Mode = Local> {
    core: Arc<Core>,
    id: Option<MessageId>,
    precedence: Precedence,
    info: TagInfo,
    mode: PhantomData<M>,
}

impl<M: Mode> Claimed<M> {
    /// Its tag, length and sender.
    pub fn info(&self) -> TagInfo {
        self.info
    }

    fn begin(&mut self, guard: &Guard<'_>, into: Buffer) -> Started {
        let id = self.id.take();
        id.map_or(Started::DONE, |id| guard.receive_claimed(id, into))
    }

    /// Receives it, as [`Worker::recv`] would.
    pub fn recv<'a>(mut self, into: impl Into<Destination<'a>>) -> Result<TagInfo> {
        let (core, into) = (self.core.clone(), into.into().raw());
        core.receive(|guard| self.begin(guard, into))
    }

    /// Begins a [`Claimed::recv`]. Dropping the request gives the message to the next receive.
    pub fn start_recv<B: OwnedDestination>(mut self, into: B) -> Request<TagInfo, B, M> {
        let core = self.core.clone();
        Request::receiving(&core, into, info, |guard, into| {
            let role = Role::Message(into, self.precedence);
            (role, self.begin(guard, into))
        })
    }
}

impl<M: Mode> Drop for Claimed<M> {
    fn drop(&mut self) {
        if let Some(id) = self.id.filter(|_| !self.core.raw.is_inherited()) {
            drop(self.core.lock().receive_claimed(id, Buffer::EMPTY));
        }
    }
}
