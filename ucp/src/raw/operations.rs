//! The calls that begin operations. Each `try_` call is the fast path of the one beside it: it does
//! the whole operation or nothing, and is small enough to inline.

use super::{
    Buffer, EndpointId, Envelope, Guard, Hook, Key, Mailbox, MessageId, RequestId, Started,
    WordAtomic,
};
use crate::engine::lifecycle;
use crate::engine::request::{Op, Request, Waiter};
use crate::engine::{Engine, connect};
use crate::proto::atomic::Form;
use crate::proto::send::{Class, Message};
use crate::proto::{
    am, atomic, credit, flush, get, light, put, rendezvous, rma, send, stream, tag, wire,
};
use crate::{Choice, Delivery, Notification, Operation};
use ucs::{Result, View, ViewMut};
use uct::Sent;

/// What became of a short send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Short {
    /// It is done.
    Sent,
    /// The lane has a copy, but has not written it: see [`Guard::gathered`].
    Gathered,
    /// Nothing has happened.
    Declined,
}

impl Guard<'_> {
    #[inline(always)]
    fn begin(&self, call: impl FnOnce(&mut Engine) -> Result<Started>) -> Started {
        self.try_enter(call).into()
    }

    /// Runs a fast path. What it returns fits a register, which a [`Started`] does not.
    #[inline(always)]
    fn send(&self, call: impl FnOnce(&mut Engine) -> Option<Sent>) -> Short {
        match self.enter(call) {
            Some(Some(Sent::Done)) => Short::Sent,
            Some(Some(Sent::Later)) => Short::Gathered,
            _ => Short::Declined,
        }
    }

    /// A message of this kind in one frame.
    #[inline(never)]
    fn frame<const KIND: u8>(&self, endpoint: EndpointId, word: u64, data: View<'_>) -> Short {
        let (operation, cost) = match KIND {
            wire::TAG => (Operation::Tag, data.len().wrapping_add(credit::OVERHEAD)),
            _ => (Operation::ActiveMessage, 0),
        };
        self.send(
            #[inline(always)]
            |engine| send::immediate(engine, endpoint.0, operation, (KIND, word), data, cost),
        )
    }

    #[inline(always)]
    fn one_frame<const KIND: u8>(
        &self,
        endpoint: EndpointId,
        word: u64,
        data: View<'_>,
    ) -> Option<Started> {
        match self.frame::<KIND>(endpoint, word, data) {
            Short::Sent => Some(Started::done(data.len(), 0)),
            Short::Gathered => Some(self.gathered(endpoint, data.len())),
            Short::Declined => None,
        }
    }

    /// The send or access that `begin` starts, if a fast path takes it whole. Otherwise nothing has
    /// been started. It is never pending.
    pub fn at_once(&self, begin: impl FnOnce() -> Started) -> Option<Started> {
        self.enter(|engine| engine.hasty = true)?;
        let started = begin();
        self.enter(|engine| {
            let started = std::mem::take(&mut engine.hasty).then(|| engine.pushed(started))?;
            // What a lane has gathered but cannot write yet is a copy, and leaves with the next progress.
            Some(lifecycle::detach(&mut engine.state, Ok(started)).into())
        })?
    }

    /// Reads a packed key for use on this endpoint. It never waits for the peer.
    pub fn unpack(&self, endpoint: EndpointId, packed: &[u8]) -> Result<Key> {
        self.try_enter(|engine| rma::unpack(&engine.state, endpoint.0, packed))
    }

    /// The lane and protocol that `operation` on `len` bytes would use. Accesses need their key.
    pub fn choice(
        &self,
        endpoint: EndpointId,
        key: Option<&Key>,
        operation: Operation,
        len: usize,
    ) -> Result<Choice> {
        self.try_enter(|engine| {
            let lane = engine.state.endpoints.usable(endpoint.0)?.lane;
            let plan = &engine.state.plans[lane.ok_or_else(|| {
                ucs::error!(
                    Busy,
                    "the endpoint has no lane until its listener has answered"
                )
            })?];
            Ok(match key {
                Some(key) => {
                    plan.choose_by(operation, rma::way(Some(plan), key, operation, len), len)
                }
                None => plan.choose(operation, crate::Memory::User, len),
            })
        })
    }

    /// A put into a mapping.
    #[inline(always)]
    pub fn try_put(&self, endpoint: EndpointId, data: View<'_>, key: &Key, address: u64) -> bool {
        self.visit(
            #[inline(always)]
            |engine| put::direct(&mut engine.state, endpoint.0, data, key, address),
        ) == Some(true)
    }

    /// [`Guard::short_put`] in the fewest instructions, if it follows another to the same region.
    #[inline(always)]
    pub fn put_again(
        &self,
        endpoint: EndpointId,
        data: View<'_>,
        key: &Key,
        address: u64,
    ) -> Short {
        self.send(
            #[inline(always)]
            |engine| put::again(engine, endpoint.0, data, key, address),
        )
    }

    /// A put in one frame or one short work request.
    #[inline(always)]
    pub fn short_put(
        &self,
        endpoint: EndpointId,
        data: View<'_>,
        key: &Key,
        address: u64,
    ) -> Short {
        self.send(
            #[inline(always)]
            |engine| put::short(engine, endpoint.0, data, key, address),
        )
    }

    /// Writes at `address` of the key's region; then the target is told `notify`.
    #[inline(always)]
    pub fn put(
        &self,
        endpoint: EndpointId,
        data: Buffer,
        key: &Key,
        address: u64,
        notify: Option<u32>,
    ) -> Started {
        if notify.is_none()
            && let Some(flat) = data.as_flat()
            && self.try_put(endpoint, flat.view(), key, address)
        {
            return Started::done(data.len(), 0);
        }
        self.begin(|engine| put::begin(engine, endpoint.0, data, key, address, notify))
    }

    /// A get from a mapping.
    #[inline(always)]
    pub fn try_get(
        &self,
        endpoint: EndpointId,
        into: ViewMut<'_>,
        key: &Key,
        address: u64,
    ) -> bool {
        self.visit(
            #[inline(always)]
            |engine| get::direct(&mut engine.state, endpoint.0, into, key, address),
        ) == Some(true)
    }

    /// [`Guard::get`] and [`Guard::on_completion`] in one, for one range that is asked for at once.
    ///
    /// # Safety
    /// As [`Guard::on_completion`].
    #[inline(always)]
    pub unsafe fn try_framed_get(
        &self,
        endpoint: EndpointId,
        into: Buffer,
        key: &Key,
        address: u64,
        hook: Hook,
    ) -> Option<RequestId> {
        self.enter(
            #[inline(always)]
            |engine| {
                get::ask(engine, endpoint.0, into, key, address, || {
                    Waiter::Hook(hook)
                })
            },
        )?
        .map(RequestId)
    }

    /// Reads from `address` of the key's region.
    #[inline(always)]
    pub fn get(&self, endpoint: EndpointId, into: Buffer, key: &Key, address: u64) -> Started {
        if let Some(flat) = into.as_flat()
            && self.try_get(endpoint, flat, key, address)
        {
            return Started::done(into.len(), 0);
        }
        self.begin(|engine| get::begin(engine, endpoint.0, into, key, address))
    }

    /// An atomic on a mapping. Returns the old value.
    #[inline(always)]
    pub fn try_atomic(
        &self,
        endpoint: EndpointId,
        atomic: WordAtomic,
        key: &Key,
        address: u64,
    ) -> Option<u64> {
        self.visit(
            #[inline(always)]
            |engine| atomic::direct(&mut engine.state, endpoint.0, atomic, key, address),
        )?
    }

    /// An atomic. With `reply`, which may be empty, the old value is stored there and is the
    /// completion's value. Without, it is never pending: it may be done while still queued.
    #[inline(always)]
    pub fn atomic(
        &self,
        endpoint: EndpointId,
        atomic: WordAtomic,
        key: &Key,
        address: u64,
        reply: Option<Buffer>,
    ) -> Started {
        if reply.is_none_or(|reply| reply.is_empty())
            && let Some(old) = self.try_atomic(endpoint, atomic, key, address)
        {
            return Started::done(atomic.width(), old);
        }
        self.begin(|engine| {
            atomic::begin(engine, endpoint.0, Form::Word(atomic), key, address, reply)
        })
    }

    /// A masked atomic, whose old value is stored in `reply`.
    pub(crate) fn masked_atomic(
        &self,
        endpoint: EndpointId,
        atomic: uct::Atomic,
        key: &Key,
        address: u64,
        reply: Buffer,
    ) -> Started {
        self.begin(|engine| {
            atomic::begin(
                engine,
                endpoint.0,
                Form::Masked(Box::new(atomic)),
                key,
                address,
                Some(reply),
            )
        })
    }

    /// A flush with nothing to wait for.
    #[inline(always)]
    pub fn try_flush(&self, endpoint: EndpointId) -> bool {
        self.visit(|engine| flush::at_once(&engine.state, endpoint.0)) == Some(true)
    }

    /// Completes when the endpoint's earlier puts, gets and atomics have taken effect, and its
    /// earlier messages have left or await their receive. It reports an access that was lost.
    #[inline]
    pub fn flush(&self, endpoint: EndpointId) -> Started {
        self.begin(|engine| flush::endpoint(engine, endpoint.0))
    }

    /// Flushes every endpoint.
    pub fn flush_all(&self) -> Started {
        self.begin(flush::worker)
    }

    /// Orders the endpoint's later accesses behind its earlier ones.
    pub fn fence(&self, endpoint: EndpointId) -> Result<()> {
        self.try_enter(|engine| flush::fence_endpoint(engine, endpoint.0))
    }

    /// Fences every endpoint.
    pub fn fence_all(&self) -> Result<()> {
        self.try_enter(|engine| {
            flush::fence_worker(engine);
            Ok(())
        })
    }

    /// The oldest notification, of all or from the peer and channel of one endpoint.
    pub fn notification(&self, from: Option<EndpointId>) -> Result<Option<Notification>> {
        self.try_enter(|engine| {
            let taken = rma::take_notification(&mut engine.state, from.map(|id| id.0));
            if let (Ok(None), Some(id)) = (&taken, from) {
                connect::greet(engine, id.0);
            }
            taken
        })
    }

    /// A tagged message in one frame. It is pending only if the lane gathered it, and never keeps `data`.
    #[inline(always)]
    pub fn try_tag_send(&self, endpoint: EndpointId, tag: u64, data: View<'_>) -> Option<Started> {
        self.one_frame::<{ wire::TAG }>(endpoint, tag, data)
    }

    /// [`Guard::try_tag_send`] for a short frame, in the fewest instructions.
    #[inline(always)]
    pub fn short_tag_send(&self, endpoint: EndpointId, tag: u64, data: View<'_>) -> Short {
        self.short(
            endpoint,
            Operation::Tag,
            (wire::TAG, tag),
            data,
            data.len().wrapping_add(credit::OVERHEAD),
        )
    }

    /// The same for [`Guard::try_am_send`].
    #[inline(always)]
    pub fn short_am_send(&self, endpoint: EndpointId, id: u16, data: View<'_>) -> Short {
        self.short(
            endpoint,
            Operation::ActiveMessage,
            (wire::AM, id.into()),
            data,
            0,
        )
    }

    #[inline(always)]
    fn short(
        &self,
        endpoint: EndpointId,
        operation: Operation,
        header: (u8, u64),
        data: View<'_>,
        cost: usize,
    ) -> Short {
        self.send(
            #[inline(always)]
            |engine| {
                Some(send::short(
                    engine, endpoint.0, operation, header, data, cost,
                ))
            },
        )
    }

    /// The request of a send that was [`Short::Gathered`], which this must follow at once.
    pub fn gathered(&self, endpoint: EndpointId, len: usize) -> Started {
        self.begin(|engine| Ok(engine.left_as(Sent::Later, endpoint.0, len)))
    }

    /// Posts a receive that has no request yet, and says whether it could: not while a message waits.
    /// `mailbox` names the request after [`Guard::firm_up`].
    ///
    /// # Safety
    /// As [`Guard::on_completion`]. `into` and `mailbox` last until the receive ends.
    #[inline(always)]
    pub unsafe fn post_light(
        &self,
        tag: u64,
        mask: u64,
        into: ViewMut<'_>,
        hook: Hook,
        mailbox: &Mailbox,
    ) -> bool {
        self.visit(
            #[inline(always)]
            |engine| light::post(engine, into, tag, mask, hook, mailbox),
        ) == Some(true)
    }

    /// Gives every [light](Guard::post_light) receive its request.
    pub fn firm_up(&self) {
        self.enter(|engine| light::firm_up(&mut engine.state));
    }

    /// [`Guard::tag_receive`] and [`Guard::on_completion`] in one, if no message waits.
    ///
    /// # Safety
    /// As [`Guard::on_completion`].
    #[inline(always)]
    pub unsafe fn try_tag_receive(
        &self,
        tag: u64,
        mask: u64,
        into: Buffer,
        hook: Hook,
    ) -> Option<RequestId> {
        self.visit(
            #[inline(always)]
            |engine| tag::post(engine, into, tag, mask, || Waiter::Hook(hook)),
        )?
        .map(RequestId)
    }

    /// Sends a tagged message. With `sync` it completes only once a receive has matched it.
    #[inline(always)]
    pub fn tag_send(&self, endpoint: EndpointId, tag: u64, data: Buffer, sync: bool) -> Started {
        data.as_flat()
            .filter(|_| !sync)
            .and_then(|flat| self.try_tag_send(endpoint, tag, flat.view()))
            .unwrap_or_else(|| {
                let class = if sync { Class::SyncTag } else { Class::Tag };
                self.begin(|engine| {
                    send::begin(
                        engine,
                        endpoint.0,
                        Message {
                            class,
                            word: tag,
                            tail: Vec::new(),
                        },
                        data,
                    )
                })
            })
    }

    /// Receives the oldest message whose tag equals `tag` under `mask`.
    #[inline(always)]
    pub fn tag_receive(&self, tag: u64, mask: u64, into: Buffer) -> Started {
        match self.visit(
            #[inline(always)]
            |engine| tag::post(engine, into, tag, mask, || Waiter::Poll),
        ) {
            Some(Some(id)) => Started::Pending(RequestId(id)),
            _ => self.begin(|engine| tag::receive(engine, into, tag, mask)),
        }
    }

    /// The oldest waiting message that fits, with its tag and length. With `claim` only
    /// [`Guard::receive_claimed`] can take it from then on.
    pub fn tag_probe(&self, tag: u64, mask: u64, claim: bool) -> Option<(MessageId, u64, usize)> {
        self.enter(|engine| {
            let tags = &mut engine.state.tags;
            let id = tags.find(tag, mask)?;
            if claim {
                tags.claim(id);
            }
            tags.get(id)
                .map(|(tag, message)| (MessageId(id), tag, message.total()))
        })?
    }

    /// Receives a claimed message.
    pub fn receive_claimed(&self, message: MessageId, into: Buffer) -> Started {
        self.begin(|engine| tag::receive_message(engine, message.0, into))
    }

    /// An active message in one frame, with no header and no reply endpoint. As [`Guard::try_tag_send`].
    #[inline(always)]
    pub fn try_am_send(&self, endpoint: EndpointId, id: u16, data: View<'_>) -> Option<Started> {
        self.one_frame::<{ wire::AM }>(endpoint, id.into(), data)
    }

    /// Sends an active message. The header is copied.
    #[inline(always)]
    pub fn am_send(
        &self,
        endpoint: EndpointId,
        id: u16,
        header: &[u8],
        data: Buffer,
        reply: bool,
        delivery: Delivery,
    ) -> Started {
        let plain = data
            .as_flat()
            .filter(|_| header.is_empty() && !reply && delivery != Delivery::Rendezvous);
        plain
            .and_then(|flat| self.try_am_send(endpoint, id, flat.view()))
            .unwrap_or_else(|| {
                self.begin(|engine| {
                    am::begin(engine, endpoint.0, id, header, data, reply, delivery)
                })
            })
    }

    /// Fetches the data of an active message's envelope, in its handler or later.
    pub fn am_receive(&self, envelope: &Envelope, into: Buffer) -> Started {
        self.begin(|engine| am::receive(engine, envelope, into))
    }

    /// Stores bytes that are already here as a receive would, truncation included.
    pub fn store(&self, bytes: &[u8], into: Buffer) -> Started {
        self.begin(|engine| {
            let mut request = Request::new(Op::Receiving, into);
            request.expect(bytes.len());
            request
                .buffer
                .write(0, bytes.into(), &mut engine.state.scratch)?;
            Ok(Started::Done(request.outcome))
        })
    }

    /// Lets the sender of an envelope complete without its data being fetched.
    pub fn am_decline(&self, envelope: &Envelope) {
        self.enter(|engine| {
            rendezvous::let_go(&mut engine.state, envelope.pair, envelope.token);
            engine.answer(envelope.pair);
        });
    }

    /// Writes to the endpoint's stream.
    pub fn stream_send(&self, endpoint: EndpointId, data: Buffer) -> Started {
        self.begin(|engine| stream::send(engine, endpoint.0, data))
    }

    /// Reads from the endpoint's stream, until the buffer is full or nothing more is there and a
    /// multiple of `unit` bytes has been read. A `unit` of the buffer's length waits for all.
    pub fn stream_receive(&self, endpoint: EndpointId, into: Buffer, unit: usize) -> Started {
        self.begin(|engine| stream::receive(engine, endpoint.0, into, unit))
    }

    /// The stream's next bytes without a copy, and the offset at which the unread ones start. Bytes
    /// that are still at the sender are asked for, and come in a later call.
    pub fn stream_take(&self, endpoint: EndpointId) -> Result<Option<(Vec<u8>, usize)>> {
        self.try_enter(|engine| stream::take(engine, endpoint.0))
    }

    /// How many unread bytes the stream has. Past the worker's cap some may still be at the sender,
    /// and a receive of those is pending for a round trip.
    pub fn stream_waiting(&self, endpoint: EndpointId) -> usize {
        self.enter(|engine| {
            Some(
                engine
                    .state
                    .endpoints
                    .slots
                    .get(endpoint.0)?
                    .inbox
                    .as_ref()?
                    .waiting(),
            )
        })
        .flatten()
        .unwrap_or(0)
    }

    /// The next endpoint after `after`, in a fixed order, that has unread stream data.
    pub fn next_readable(&self, after: Option<EndpointId>) -> Option<EndpointId> {
        let from = after.map_or(0, |id| id.0.to_bits().saturating_add(1));
        self.enter(|engine| {
            engine
                .state
                .readable
                .range(from..)
                .next()
                .map(|&bits| EndpointId(ucs::slab::Handle::from_bits(bits)))
        })?
    }
}
