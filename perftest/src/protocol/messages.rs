//! The tests of tagged messages, active messages and streams: one course, and an [`Inbox`] for
//! each way of receiving.

use super::buffer::Buffer;
use super::side::{Side, Threading};
use crate::input::catalog::Operation;
use crate::input::spec::Spec;
use crate::measure::meter::Meter;
use crate::measure::slots::{Bytes, Slots};
use crate::measure::{Bench, Carrier, Role};
use std::ops::Range;
use ucp::{Am, Result, Scope, Source};

/// The tag of the measured messages.
pub const DATA: u64 = 1;
/// The tag with which the target says that it has a whole burst.
const RECEIPT: u64 = 2;
/// The id of the active messages' handler.
pub const HANDLER: u16 = 1;

/// The header of every active message.
pub fn header(spec: &Spec) -> Vec<u8> {
    (0..spec.header).map(|at| (at % 251) as u8 + 1).collect()
}

/// The error for a message of the wrong length.
#[cold]
pub fn wrong_length(found: usize, wanted: usize) -> ucp::Error {
    ucs::error!(
        Malformed,
        "verification failed: a message has {found} bytes, not {wanted}"
    )
}

/// One way of receiving.
pub trait Inbox<M: Threading> {
    /// Gets ready for a round.
    fn prepare(&mut self) {}

    /// Waits for message `number` of `round`.
    fn receive(&mut self, side: &Side<M>, round: &Range<u64>, number: u64) -> Result<()>;

    /// Waits for all messages of `round`.
    fn receive_all(&mut self, side: &Side<M>, round: &Range<u64>) -> Result<()>;

    /// The messages received, one after the other.
    fn contents(&self) -> &impl Bytes;
}

pub struct TwoSided<M: Threading, I> {
    inbox: I,
    side: Side<M>,
    outgoing: Buffer,
    header: Vec<u8>,
    operation: Operation,
    role: Role,
    slots: Slots,
}

/// Begins to send one message.
#[inline(always)]
fn begin<'s, M: Threading>(
    scope: &Scope<'s, '_, M>,
    side: &Side<M>,
    operation: Operation,
    header: &[u8],
    data: Source<'s>,
) -> Result<()> {
    match operation {
        Operation::Tag => scope.send(&side.endpoint, DATA, data),
        Operation::TagSync => scope.send_sync(&side.endpoint, DATA, data),
        Operation::Stream => scope.stream_send(&side.endpoint, data),
        _ => scope.send_am(&side.endpoint, Am::new(HANDLER).header(header), data),
    }
}

impl<M: Threading, I: Inbox<M>> TwoSided<M, I> {
    pub fn new(side: Side<M>, inbox: I, spec: &Spec, role: Role) -> Result<Self> {
        Ok(Self {
            inbox,
            outgoing: Buffer::outgoing(side.worker.context(), spec)?,
            side,
            header: header(spec),
            operation: spec.test.operation,
            role,
            slots: Slots::new(spec),
        })
    }
}

/// Sends one message, and waits until its buffer is free.
#[inline(always)]
fn send<M: Threading>(
    side: &Side<M>,
    operation: Operation,
    header: &[u8],
    data: Source<'_>,
) -> Result<()> {
    match operation {
        Operation::Tag => side.endpoint.send(DATA, data),
        Operation::TagSync => side.endpoint.send_sync(DATA, data),
        Operation::Stream => side.endpoint.stream_send(data),
        _ => side.endpoint.send_am(Am::new(HANDLER).header(header), data),
    }
}

impl<M: Threading, I: Inbox<M>> Bench for TwoSided<M, I> {
    fn carrier(&mut self) -> &mut dyn Carrier {
        &mut self.side
    }

    fn prepare(&mut self, round: &Range<u64>) -> Result<()> {
        self.inbox.prepare();
        self.outgoing.store(0, &self.slots.messages(round))
    }

    fn initiate(&mut self, round: &Range<u64>, meter: &mut Meter<'_>) -> Result<()> {
        let (side, inbox, slots) = (&self.side, &mut self.inbox, self.slots);
        let (operation, header) = (self.operation, &self.header[..]);
        let sources = &self.outgoing.sources(0..slots.count);
        let message = |number| sources.get(slots.index(round, number));
        if self.role.target {
            // The send may wait for the receive, which only this thread can post.
            return meter.run(round.clone(), |number| {
                side.worker.scope(|scope| {
                    begin(scope, side, operation, header, message(number))?;
                    inbox.receive(side, round, number)
                })
            });
        }
        if self.role.ping_pong {
            return meter.run(round.clone(), |number| {
                send(side, operation, header, message(number))?;
                inbox.receive(side, round, number)
            });
        }
        side.worker.scope(|scope| {
            side.burst(
                scope,
                round,
                meter,
                #[inline(always)]
                |number| begin(scope, side, operation, header, message(number)),
            )
        })?;
        side.worker.recv(RECEIPT, &mut []).map(drop)
    }

    fn respond(&mut self, round: &Range<u64>) -> Result<()> {
        if !self.role.ping_pong {
            self.inbox.receive_all(&self.side, round)?;
            return self.side.endpoint.send(RECEIPT, &[]);
        }
        let sources = self.outgoing.sources(0..self.slots.count);
        round.clone().try_for_each(|number| {
            self.inbox.receive(&self.side, round, number)?;
            let message = sources.get(self.slots.index(round, number));
            send(&self.side, self.operation, &self.header, message)
        })
    }

    fn check(&mut self, round: &Range<u64>) -> Result<()> {
        match self.role.receives() {
            true => self.slots.verify(round, self.inbox.contents()),
            false => Ok(()),
        }
    }
}
