//! Turns messages, puts, gets and atomics into work requests, on a queue that has room for them.

use super::buffers::Bounce;
use super::links::Peer;
use super::queues::Stock;
use super::send_queue::{Record, SendQueue, Waiter};
use super::wire::{Label, Prefix, Purpose};
use super::work::{piece, remote};
use super::{Data, Route, Verb, Work, sys};
use crate::{Header, MemoryKey, Target, Token};
use std::io;
use ucs::View;
use ucs::slab::Handle;

/// One rail of a link and the queue that it holds, with room for one operation. Each of its calls
/// takes what the operation's [`Needs`](super::queues::Needs) have named, and no more.
pub(super) struct Way<'a, R> {
    pub peer: &'a mut Peer<R>,
    pub rail: usize,
    /// The index of our port and of the peer's.
    pub ends: (u8, u8),
    pub queue: &'a mut SendQueue,
    pub handle: Handle,
    pub stock: &'a mut Stock,
    /// Whether the queue has a ring.
    pub direct: bool,
    /// Whether the queue is open, so that the request is paid for and needs no signal for its sake.
    pub open: bool,
}

impl<R: Route> Way<'_, R> {
    /// # Safety
    /// The pieces of `work` stay valid until it has completed or the queue is destroyed. Inline
    /// data fits the queue, and so does the width of an atomic.
    #[inline(always)]
    unsafe fn post(&mut self, work: Work<'_>, record: Record) -> io::Result<()> {
        let due = !self.open && self.queue.pay(self.stock);
        // A shared queue must be seen to drain.
        let awaited = R::SHARED || record.buffer.is_some() || record.waiter != Waiter::Nobody;
        let (queue, to) = ((self.handle, self.direct), self.peer.route.aim(self.rail));
        // SAFETY: the caller's promise, and the queue has room. The transport has granted it for this rail.
        unsafe { (self.queue).post(queue, (&work, to), (due || awaited).then_some(record)) }
    }

    /// Takes a bounce buffer, which stays taken until its request has completed.
    #[inline(always)]
    fn bounce(&mut self) -> Bounce {
        self.stock.free.pop().expect("the way has room")
    }

    /// A bounce buffer with these bytes, for a request that nobody waits for.
    #[inline(always)]
    fn bounce_with(&mut self, prefix: Prefix<'_>, body: View<'_>) -> (sys::ibv_sge, Record) {
        let (buffer, mut record) = (self.bounce(), Record::default());
        // SAFETY: a buffer has room for any prefix.
        unsafe { prefix.write(buffer.bytes().as_ptr()) };
        let len = prefix.len() + buffer.bytes().skip(prefix.len()).copy_from(body);
        record.buffer = Some(buffer);
        (buffer.piece(len, self.ends.0.into()), record)
    }

    /// The start of a message, with all the credits that the peer is owed.
    #[inline(always)]
    fn begin<'h>(&mut self, purpose: Purpose, header: &'h Header) -> (Verb<'h>, Prefix<'h>) {
        // A control message may be what tells the peer whose credits these would be.
        let credits = match purpose {
            Purpose::Control => 0,
            _ => std::mem::take(&mut self.peer.owed),
        };
        let signature = R::SHARED.then(|| self.peer.route.signature());
        let words = header.used();
        let label = Label::new(purpose, header, credits);
        if matches!(purpose, Purpose::Frame | Purpose::Notice) {
            self.spend_credit();
        }
        (Verb::Send(label.0), Prefix { signature, words })
    }

    #[inline(always)]
    fn spend_credit(&mut self) {
        self.peer.credits -= 1;
        self.queue.note_message();
    }

    /// Sends a message whose body is copied: into a bounce buffer, or else into the request.
    ///
    /// # Safety
    /// Unless it is `bounced`, it fits the queue inline.
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        (purpose, header): (Purpose, &Header),
        body: View<'_>,
        bounced: bool,
    ) -> io::Result<()> {
        let (verb, prefix) = self.begin(purpose, header);
        // SAFETY: the caller's promise. A bounce buffer is registered, and stays taken.
        unsafe {
            if !bounced {
                let work = Work::new(verb, (0, 0), Data::Inline(prefix, body));
                return self.post(work, Record::default());
            }
            let (piece, record) = self.bounce_with(prefix, body);
            let work = Work::new(verb, (0, 0), Data::Registered(piece, None));
            self.post(work, record)
        }
    }

    /// Sends a frame whose body the device reads in place, behind a prefix in a bounce buffer.
    ///
    /// # Safety
    /// `body` lies in the registration of `key`, until `token` completes or the link is gone.
    #[inline(always)]
    pub unsafe fn lend(
        &mut self,
        header: &Header,
        (body, key): (View<'_>, &MemoryKey),
        token: Token,
    ) -> io::Result<()> {
        let (verb, prefix) = self.begin(Purpose::Frame, header);
        let (start, mut record) = self.bounce_with(prefix, View::EMPTY);
        let data = Data::Registered(start, Some(piece(body, key, self.ends.0.into())));
        (record.waiter, record.token) = (Waiter::Borrower, token);
        // SAFETY: the bounce buffer stays taken, and our caller vouches for the body.
        unsafe { self.post(Work::new(verb, (0, 0), data), record) }
    }

    /// Writes `data`, and follows it with its notification if that is a message.
    ///
    /// # Safety
    /// As [`Self::send`] or [`Self::lend`], by the source.
    #[inline(always)]
    pub unsafe fn put(
        &mut self,
        to: (u64, &MemoryKey),
        (data, source): (View<'_>, Source<'_>),
        notify: Option<u32>,
    ) -> io::Result<()> {
        self.peer.rails[self.rail].unconfirmed = true;
        let immediate = notify
            .filter(|_| !R::SHARED)
            .inspect(|_| self.spend_credit());
        let verb = immediate.map_or(Verb::Write, Verb::WriteAndNotify);
        let (data, record) = match source {
            Source::Inline => (Data::Inline(Prefix::NONE, data), Record::default()),
            Source::Bounced => {
                let (piece, record) = self.bounce_with(Prefix::NONE, data);
                (Data::Registered(piece, None), record)
            }
            Source::InPlace(key, token) => {
                let data = Data::Registered(piece(data, key, self.ends.0.into()), None);
                (data, Record::new(Waiter::Borrower, token))
            }
        };
        // SAFETY: the caller's promise. A notice is as short as a shared queue's messages get.
        unsafe {
            self.post(Work::new(verb, remote(to, self.ends.1), data), record)?;
            let Some(value) = notify.filter(|_| R::SHARED) else {
                return Ok(());
            };
            let header = Header::new(0, [value.into()]);
            self.send((Purpose::Notice, &header), View::EMPTY, false)
        }
    }

    /// A get or an atomic whose result comes through a bounce buffer.
    ///
    /// # Safety
    /// An atomic has `len` bytes, and the queue takes that width.
    #[inline(always)]
    pub unsafe fn fetch(
        &mut self,
        at: &Target,
        (verb, len): (Verb<'_>, usize),
        mut record: Record,
    ) -> io::Result<()> {
        let (at, buffer) = (remote((at.address, &at.key), self.ends.1), self.bounce());
        let piece = buffer.piece(len, self.ends.0.into());
        (record.buffer, record.len) = (Some(buffer), piece.length as u16);
        // SAFETY: the caller's promise. The buffer is registered, and stays taken.
        unsafe { self.post(Work::new(verb, at, Data::Registered(piece, None)), record) }
    }

    /// Reads the peer's memory, which its device knows by this address and key, straight `into` ours.
    ///
    /// # Safety
    /// That lies in the registration of `key`, until the request completes or the link is gone.
    #[inline(always)]
    pub unsafe fn read(
        &mut self,
        from: (u64, u32),
        (into, key): (View<'_>, &MemoryKey),
        record: Record,
    ) -> io::Result<()> {
        let data = Data::Registered(piece(into, key, self.ends.0.into()), None);
        // SAFETY: the caller's promise.
        unsafe { self.post(Work::new(Verb::Read, from, data), record) }
    }
}

/// How the device gets the bytes of a put.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    Inline,
    Bounced,
    /// From the registration of this key, until the token completes.
    InPlace(&'a MemoryKey, Token),
}
