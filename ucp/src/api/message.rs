//! Active messages: a header and data, for a handler that the receiver has set.

use super::buffer::{Destination, OwnedDestination, OwnedSource, Source};
use super::request::{Request, length};
use super::worker::{Core, Worker};
use super::{Endpoint, Fits, Local, Mode};
use crate::raw::{ActiveMessage, AmSend, Buffer, EndpointId, Envelope, Guard, Started};
use crate::{Delivery, Result, WorkerId};
use std::marker::PhantomData;
use std::sync::{Arc, Weak};

/// The handler that an active message is for, and how it is sent. A plain `u16` converts to an id.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Am<'a> {
    id: u16,
    header: &'a [u8],
    reply: bool,
    delivery: Delivery,
}

impl<'a> Am<'a> {
    /// For the handler `id`, with no header.
    #[inline]
    pub fn new(id: u16) -> Self {
        Self {
            id,
            header: &[],
            reply: false,
            delivery: Delivery::Auto,
        }
    }

    /// Adds a header of up to [`MAX_AM_HEADER`](crate::MAX_AM_HEADER) bytes. It is copied, and
    /// always travels at once.
    #[inline]
    pub fn header(self, header: &'a [u8]) -> Self {
        Self { header, ..self }
    }

    /// Gives the handler an endpoint to answer on.
    #[inline]
    pub fn with_reply(mut self) -> Self {
        self.reply = true;
        self
    }

    /// Chooses whether the data waits for the receiver.
    #[inline]
    pub fn delivery(self, delivery: Delivery) -> Self {
        Self { delivery, ..self }
    }

    #[inline(always)]
    pub(super) fn to(self, endpoint: EndpointId, data: Buffer) -> AmSend<'a> {
        AmSend {
            endpoint,
            id: self.id,
            header: self.header,
            data,
            reply: self.reply,
            delivery: self.delivery,
        }
    }
}

impl From<u16> for Am<'_> {
    #[inline]
    fn from(id: u16) -> Self {
        Self::new(id)
    }
}

impl<M: Mode> Endpoint<M> {
    /// Sends an active message. On return the buffer is free.
    #[inline]
    pub fn send_am<'a>(&self, am: impl Into<Am<'a>>, data: impl Into<Source<'a>>) -> Result<()> {
        self.run(am.into().to(self.id, data.into().raw())).map(drop)
    }

    /// Begins an [`Endpoint::send_am`].
    #[inline]
    pub fn start_send_am<'a, B: OwnedSource>(
        &self,
        am: impl Into<Am<'a>>,
        data: B,
    ) -> Request<(), B, M> {
        let am = am.into();
        Request::sending(&self.core, data, |guard, data| {
            guard.start(am.to(self.id, data))
        })
    }
}

impl<M: Mode> Worker<M> {
    /// Has `handler` take the active messages of `id`, whole, during progress. Messages that came
    /// early have waited for it.
    ///
    /// Handlers run one at a time and may call anything; while one waits, the others do not run.
    /// Messages keep their order, but those behind a rendezvous may pass it while its data comes.
    ///
    /// ```
    /// # use std::{cell::Cell, rc::Rc};
    /// let worker = ucp::Context::new()?.worker()?;
    /// let sum = Rc::new(Cell::new(0));
    /// let seen = sum.clone();
    /// worker.on_message(3, move |message| seen.set(message.data().iter().sum()))?;
    /// worker.connect(worker.address())?.send_am(3, &[1, 2, 3])?;
    /// worker.progress_until(None, || sum.get() == 6)?;
    /// # Ok::<(), ucp::Error>(())
    /// ```
    pub fn on_message(
        &self,
        id: u16,
        handler: impl FnMut(&mut Message<'_, M>) + Fits<M>,
    ) -> Result<()> {
        self.set_handler(id, handler, false)
    }

    /// As [`Worker::on_message`], but a rendezvous arrives at once with its header alone, and the
    /// handler chooses its buffer through [`Message::rendezvous`].
    pub fn on_message_or_rendezvous(
        &self,
        id: u16,
        handler: impl FnMut(&mut Message<'_, M>) + Fits<M>,
    ) -> Result<()> {
        self.set_handler(id, handler, true)
    }

    /// Removes the handler of `id`. Its messages wait for the next.
    pub fn remove_message_handler(&self, id: u16) -> Result<()> {
        self.core.lock().set_message_handler(id, None, false)
    }

    fn set_handler(
        &self,
        id: u16,
        mut call: impl FnMut(&mut Message<'_, M>) + Fits<M>,
        takes_envelopes: bool,
    ) -> Result<()> {
        let core = Arc::downgrade(&self.core);
        let handler = move |raw: &mut ActiveMessage| {
            let waiting = |envelope| {
                Some(Rendezvous {
                    core: core.upgrade()?,
                    envelope: Some(envelope),
                    mode: PhantomData,
                })
            };
            let rendezvous = raw.envelope().and_then(waiting);
            call(&mut Message {
                raw,
                core: &core,
                rendezvous,
                header: None,
            });
        };
        let guard = self.core.lock();
        guard.set_message_handler(id, Some(Box::new(handler)), takes_envelopes)
    }
}

/// An active message in its handler.
pub struct Message<'a, M: Mode = Local> {
    raw: &'a mut ActiveMessage,
    core: &'a Weak<Core>,
    rendezvous: Option<Rendezvous<M>>,
    /// The header, once the data has been taken from under it.
    header: Option<Vec<u8>>,
}

impl<M: Mode> Message<'_, M> {
    /// The worker that sent it, as [`Endpoint::peer`] names that.
    pub fn peer(&self) -> WorkerId {
        WorkerId(self.raw.sender)
    }

    /// The sender's header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        self.header.as_deref().unwrap_or(self.raw.header())
    }

    /// The data; nothing if it is a rendezvous, or has been taken.
    #[inline]
    pub fn data(&self) -> &[u8] {
        self.raw.data()
    }

    /// Keeps the data. Only a few bytes are ever copied for this.
    pub fn take_data(&mut self) -> Vec<u8> {
        let (len, raw) = (self.raw.data().len(), &mut *self.raw);
        self.header.get_or_insert_with(|| raw.header().to_vec());
        let mut bytes = raw.take_bytes();
        bytes.truncate(len);
        bytes
    }

    /// Takes the data that is still at the sender, if any is. Left here, it is declined.
    pub fn rendezvous(&mut self) -> Option<Rendezvous<M>> {
        self.rendezvous.take()
    }

    /// The endpoint that pairs with the sender's, if the sender [asked](Am::with_reply) for one.
    pub fn reply_endpoint(&self) -> Option<Endpoint<M>> {
        Some(Endpoint::reply(&self.core.upgrade()?, self.raw.reply()?))
    }

    /// The worker that received it, unless that is being dropped.
    pub fn worker(&self) -> Option<Worker<M>> {
        self.core.upgrade()?.owner.upgrade().map(Worker::of)
    }
}

/// The data of an active message, still at its sender. It can be received in the handler or later.
/// Dropping it lets the sender complete without sending it.
#[derive(derive_more::Debug)]
#[debug("Rendezvous({} bytes)", self.size())]
pub struct Rendezvous<M: Mode = Local> {
    core: Arc<Core>,
    envelope: Option<Envelope>,
    mode: PhantomData<M>,
}

impl<M: Mode> Rendezvous<M> {
    /// How many bytes wait.
    pub fn size(&self) -> usize {
        self.envelope.map_or(0, |envelope| envelope.size())
    }

    fn begin(&mut self, guard: &Guard<'_>, into: Buffer) -> Started {
        let envelope = self.envelope.take();
        envelope.map_or(Started::DONE, |it| guard.am_receive(&it, into))
    }

    /// Fetches the data, and returns its length. Too small a buffer is filled, and gives `Truncated`.
    pub fn recv<'a>(mut self, into: impl Into<Destination<'a>>) -> Result<usize> {
        let (core, into) = (self.core.clone(), into.into().raw());
        Ok(core.run(|guard| self.begin(guard, into))?.length)
    }

    /// Begins a [`Rendezvous::recv`]. Dropping the request, or giving it up, throws the data away.
    pub fn start_recv<B: OwnedDestination>(mut self, into: B) -> Request<usize, B, M> {
        let core = self.core.clone();
        Request::filling(&core, into, length, |guard, into| self.begin(guard, into))
    }
}

impl<M: Mode> Drop for Rendezvous<M> {
    fn drop(&mut self) {
        if let Some(envelope) = self.envelope.filter(|_| !self.core.raw.is_inherited()) {
            self.core.lock().am_decline(&envelope);
        }
    }
}
