//! Turns messages, puts, gets and atomics into work requests, on a queue that has room for them.

use super::buffers::{BUFFER, Buffer};
use super::links::Peer;
use super::queues::Stock;
use super::send_queue::{SendQueue, Waiter};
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
    /// Whether it is known that neither the queue nor the stock needs a signal.
    pub quiet: bool,
}

impl<R: Route> Way<'_, R> {
    /// # Safety
    /// The pieces of `work` stay valid until it has completed or the queue is destroyed. Inline
    /// data fits the queue, and so does the width of an atomic.
    #[inline(always)]
    unsafe fn post(&mut self, work: Work<'_>, buffer: Option<u32>, by: Waiter) -> io::Result<()> {
        // A shared queue must be seen to drain.
        let awaited = R::SHARED || buffer.is_some() || !matches!(by, Waiter::Nobody);
        let due = || self.queue.is_signal_due() || self.stock.credits <= self.stock.half;
        let signal = (awaited || !self.quiet && due()).then_some((buffer, by));
        let (queue, to) = ((self.handle, self.direct), self.peer.route.aim(self.rail));
        // SAFETY: the caller's promise, and the queue has room. The transport has granted it for this rail.
        let posted = unsafe { self.queue.post(queue, (&work, to), signal) };
        posted.inspect_err(|_| self.stock.free.extend(buffer))?;
        self.stock.credits -= 1;
        if matches!(
            by,
            Waiter::Reader(_) | Waiter::Fetcher(..) | Waiter::Borrower(_)
        ) {
            self.peer.fetches += u32::from(!matches!(by, Waiter::Borrower(_)));
            self.peer.rails[self.rail].tokens += 1;
        }
        Ok(())
    }

    /// Takes a bounce buffer, which stays taken until its request has completed.
    #[inline(always)]
    fn bounce(&mut self) -> (u32, &Buffer) {
        let number = self.stock.free.pop().expect("the way has room");
        (number, self.stock.bounces.get(number))
    }

    /// A bounce buffer with these bytes.
    #[inline(always)]
    fn bounce_with(&mut self, prefix: Prefix<'_>, body: View<'_>) -> (Option<u32>, sys::ibv_sge) {
        let (port, (number, buffer)) = (self.ends.0.into(), self.bounce());
        // SAFETY: a buffer has room for any prefix.
        unsafe { prefix.write(buffer.bytes().as_ptr()) };
        let len = prefix.len() + buffer.bytes().skip(prefix.len()).copy_from(body);
        (Some(number), buffer.piece(len, port))
    }

    /// The start of a message, with all the credits that the peer is owed.
    #[inline(always)]
    fn begin<'h>(&mut self, purpose: Purpose, header: &'h Header) -> (Verb<'h>, Prefix<'h>) {
        // A control message may be what tells the peer whose credits these would be.
        let credits = match purpose {
            Purpose::Control => 0,
            _ => std::mem::take(&mut self.peer.owed),
        };
        let (signature, words) = (
            R::SHARED.then(|| self.peer.route.signature()),
            header.used(),
        );
        let label = Label::new(purpose, header, credits);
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
            if bounced {
                let (buffer, piece) = self.bounce_with(prefix, body);
                self.post(
                    Work::new(verb, (0, 0), Data::one(piece)),
                    buffer,
                    Waiter::Nobody,
                )?;
            } else {
                let data = Data::Inline(prefix, body);
                self.post(Work::new(verb, (0, 0), data), None, Waiter::Nobody)?;
            }
        }
        if matches!(purpose, Purpose::Frame | Purpose::Notice) {
            self.spend_credit();
        }
        Ok(())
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
        let (buffer, start) = self.bounce_with(prefix, View::EMPTY);
        let data = Data::Registered([start, piece(body, key, self.ends.0.into())]);
        // SAFETY: the bounce buffer stays taken, and our caller vouches for the body.
        unsafe {
            self.post(
                Work::new(verb, (0, 0), data),
                buffer,
                Waiter::Borrower(token),
            )
        }?;
        self.spend_credit();
        Ok(())
    }

    /// Writes `data`, and follows it with its notification if that is a message.
    ///
    /// # Safety
    /// As [`Self::send`] or [`Self::lend`], by the source.
    #[inline(always)]
    pub unsafe fn put(
        &mut self,
        to: &Target,
        (data, source): (View<'_>, Source<'_>),
        notify: Option<u32>,
    ) -> io::Result<()> {
        let immediate = notify.filter(|_| !R::SHARED);
        let (verb, mut buffer) = (immediate.map_or(Verb::Write, Verb::WriteAndNotify), None);
        let (data, waiter) = match source {
            Source::Inline => (Data::Inline(Prefix::NONE, data), Waiter::Nobody),
            Source::Bounced => {
                let piece;
                (buffer, piece) = self.bounce_with(Prefix::NONE, data);
                (Data::one(piece), Waiter::Nobody)
            }
            Source::InPlace(key, token) => {
                let piece = piece(data, key, self.ends.0.into());
                (Data::one(piece), Waiter::Borrower(token))
            }
        };
        self.peer.rails[self.rail].unconfirmed = true;
        // SAFETY: the caller's promise. A notice is as short as a shared queue's messages get.
        unsafe {
            self.post(
                Work::new(verb, remote(to, self.ends.1), data),
                buffer,
                waiter,
            )?;
            match notify {
                Some(value) if R::SHARED => {
                    let header = Header::new(0, [value.into()]);
                    self.send((Purpose::Notice, &header), View::EMPTY, false)?;
                }
                Some(_) => self.spend_credit(),
                None => {}
            }
        }
        Ok(())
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
        (token, reversed): (Token, bool),
    ) -> io::Result<()> {
        const { assert!(BUFFER <= u16::MAX as usize) };
        let (at, port, (number, buffer)) = (remote(at, self.ends.1), self.ends.0, self.bounce());
        let work = Work::new(verb, at, Data::one(buffer.piece(len, port.into())));
        // SAFETY: the caller's promise. The buffer is registered, and stays taken.
        unsafe {
            self.post(
                work,
                Some(number),
                Waiter::Fetcher(token, len as u16, reversed),
            )
        }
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
        waiter: Waiter,
    ) -> io::Result<()> {
        let data = Data::one(piece(into, key, self.ends.0.into()));
        // SAFETY: the caller's promise.
        unsafe { self.post(Work::new(Verb::Read, from, data), None, waiter) }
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
