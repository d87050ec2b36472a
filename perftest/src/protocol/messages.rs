//! The tests of tagged messages, active messages and streams: one course, and an [`Inbox`] for
//! each way of receiving.

use super::buffer::Buffer;
use super::side::Side;
use crate::input::{Operation, Spec};
use crate::measure::{Bench, Bytes, Carrier, Meter, Round, mismatch};
use ucp::{Am, Mode, Result, Scope, Source};

/// The tag of the measured messages.
pub const DATA: u64 = 1;
/// The tag with which the target says that it has a whole burst.
const RECEIPT: u64 = 2;
/// The id of the active messages' handler.
pub const HANDLER: u16 = 1;

/// Fails unless a message has the length that was sent.
#[inline(always)]
pub fn check_length(found: usize, wanted: usize) -> Result<()> {
    match found == wanted {
        true => Ok(()),
        false => Err(wrong_length(found, wanted)),
    }
}

#[cold]
fn wrong_length(found: usize, wanted: usize) -> ucp::Error {
    mismatch(format!("a message has {found} bytes, not {wanted}"))
}

/// One way of receiving.
pub trait Inbox<M: Mode> {
    /// Gets ready for a round.
    fn prepare(&mut self) {}

    /// Waits for message `number` of `round`.
    fn receive(&mut self, side: &Side<M>, round: &Round, number: u64) -> Result<()>;

    /// Waits for all messages of `round`.
    fn receive_all(&mut self, side: &Side<M>, round: &Round) -> Result<()>;

    /// The messages received, one after the other.
    fn contents(&self) -> &impl Bytes;
}

pub struct TwoSided<M: Mode, I> {
    inbox: I,
    side: Side<M>,
    outgoing: Buffer,
}

impl<M: Mode, I: Inbox<M> + 'static> TwoSided<M, I> {
    pub fn boxed(inbox: I, side: Side<M>, spec: &Spec) -> Result<Box<dyn Bench>> {
        let outgoing = Buffer::new(side.worker.context(), spec, spec.lists[0], spec.registered)?;
        Ok(Box::new(Self {
            inbox,
            side,
            outgoing,
        }))
    }
}

impl<M: Mode> Side<M> {
    /// Begins to send one message.
    #[inline(always)]
    fn begin<'s>(&self, scope: &Scope<'s, '_, M>, data: Source<'s>) -> Result<()> {
        match self.operation {
            Operation::Tag => scope.send(&self.endpoint, DATA, data),
            Operation::TagSync => scope.send_sync(&self.endpoint, DATA, data),
            Operation::Stream => scope.stream_send(&self.endpoint, data),
            _ => scope.send_am(&self.endpoint, Am::new(HANDLER).header(&self.header), data),
        }
    }

    /// Sends one message, and waits until its buffer is free.
    #[inline(always)]
    fn send(&self, data: Source<'_>) -> Result<()> {
        let endpoint = &self.endpoint;
        match self.operation {
            Operation::Tag => endpoint.send(DATA, data),
            Operation::TagSync => endpoint.send_sync(DATA, data),
            Operation::Stream => endpoint.stream_send(data),
            _ => endpoint.send_am(Am::new(HANDLER).header(&self.header), data),
        }
    }
}

impl<M: Mode, I: Inbox<M>> Bench for TwoSided<M, I> {
    fn carrier(&mut self) -> &mut dyn Carrier {
        &mut self.side
    }

    fn prepare(&mut self, round: &Round) -> Result<()> {
        self.inbox.prepare();
        self.outgoing.store(0, &round.messages())
    }

    fn initiate(&mut self, round: &Round, meter: &mut Meter<'_>) -> Result<()> {
        let (side, inbox) = (&self.side, &mut self.inbox);
        let sources = &self.outgoing.sources(round.places());
        let message = |number| sources.get(round.index(number));
        if round.target {
            // The send may wait for the receive, which only this thread can post.
            return meter.run(|number| {
                side.worker.scope(|scope| {
                    side.begin(scope, message(number))?;
                    inbox.receive(side, round, number)
                })
            });
        }
        if round.ping_pong {
            return meter.run(|number| {
                side.send(message(number))?;
                inbox.receive(side, round, number)
            });
        }
        side.worker.scope(|scope| {
            side.burst(
                scope,
                meter,
                #[inline(always)]
                |number| side.begin(scope, message(number)),
            )
        })?;
        side.worker.recv(RECEIPT, &mut []).map(drop)
    }

    fn respond(&mut self, round: &Round) -> Result<()> {
        if !round.ping_pong {
            self.inbox.receive_all(&self.side, round)?;
            return self.side.endpoint.send(RECEIPT, &[]);
        }
        let sources = self.outgoing.sources(round.places());
        (round.start..round.end).try_for_each(|number| {
            self.inbox.receive(&self.side, round, number)?;
            self.side.send(sources.get(round.index(number)))
        })
    }

    fn check(&mut self, round: &Round) -> Result<()> {
        round.verify(self.inbox.contents())
    }
}
