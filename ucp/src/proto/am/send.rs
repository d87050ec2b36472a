//! The sending side of active messages. They take allowance, and no credit.

use super::label::{Label, MAX_AM_HEADER};
use crate::memory::buffer::Buffer;
use crate::net::allowance::message_cost;
use crate::net::{Attempt, Endpoint, Net, Step, Turn};
use crate::plan::{Delivery, Operation, Protocol};
use crate::request::{EndpointId, Offer, Op, Request, RequestId};
use crate::transfer::eager::{self, Frames};
use crate::transfer::rendezvous::Envelope;
use crate::wire::{self, Frame};
use ucs::{Result, View, ViewMut, error};

/// The most data and header that an attempt joins on the stack.
const JOINED: usize = 256;

/// An active message to send.
#[derive(Clone, Copy)]
pub struct AmSend<'a> {
    /// Where it goes.
    pub endpoint: EndpointId,
    /// The handler's id.
    pub id: u16,
    /// It is copied.
    pub header: &'a [u8],
    /// The data.
    pub data: Buffer,
    /// Whether the handler gets an endpoint to answer on.
    pub reply: bool,
    /// Whether the data waits for the receiver.
    pub delivery: Delivery,
}

impl AmSend<'_> {
    #[inline(always)]
    fn label(&self, sender: &Endpoint) -> u64 {
        Label::new(
            self.id,
            self.header.len(),
            self.reply.then(|| sender.opposite()),
        )
        .0
    }

    #[inline(always)]
    pub(crate) fn send_whole(&self, net: &mut Net, prompt: bool) -> Attempt {
        match self
            .data
            .as_flat()
            .filter(|_| self.delivery != Delivery::Rendezvous)
        {
            Some(data) if self.header.is_empty() => self.send_frame(net, data.view(), prompt),
            Some(data) if data.len().saturating_add(self.header.len()) <= JOINED => {
                self.send_joined(net, data.view())
            }
            _ => Attempt::Declined,
        }
    }

    #[inline(always)]
    fn send_frame(&self, net: &mut Net, body: View<'_>, prompt: bool) -> Attempt {
        let frame = |sender: &Endpoint| Frame::Am {
            label: self.label(sender),
        };
        net.attempt(
            self.endpoint,
            (Operation::ActiveMessage, prompt),
            body,
            frame,
        )
    }

    #[inline(never)]
    fn send_joined(self, net: &mut Net, data: View<'_>) -> Attempt {
        let joined = &mut [0; JOINED][..data.len() + self.header.len()];
        ViewMut::from(&mut *joined).copy_from(data);
        joined[data.len()..].copy_from_slice(self.header);
        self.send_frame(net, (&*joined).into(), true)
    }

    /// Its label, if it can be sent.
    pub(crate) fn checked(&self, net: &mut Net) -> Result<u64> {
        let len = self.header.len();
        if len > MAX_AM_HEADER {
            return Err(error!(
                InvalidInput,
                "an active message's header has {len} bytes; the most is {MAX_AM_HEADER}"
            ));
        }
        wire::check_length(self.data.len())?;
        Ok(self.label(net.endpoints.usable(self.endpoint)?))
    }

    pub(crate) fn submit(self, net: &mut Net) -> Result<RequestId> {
        let (label, delivery, protocol) = (self.checked(net)?, self.delivery, None);
        let mut tail = net
            .tools
            .pool
            .take(Envelope::WIRE_LEN + self.header.len())?;
        tail.extend_from_slice(self.header);
        let op = Op::Active {
            label,
            tail,
            delivery,
            protocol,
        };
        net.submit(self.endpoint, || Request::new(op, self.data), step)
    }
}

/// Chooses the protocol, and so what travels at once.
fn choose(turn: &mut Turn<'_>, delivery: Delivery) {
    let (len, plan) = (turn.request.buffer.len(), turn.out.plan);
    let waits = match delivery {
        Delivery::Auto => len >= plan.rendezvous_from,
        Delivery::Eager => false,
        Delivery::Rendezvous => len > 0,
    };
    let envelope = waits.then(|| Envelope::write(turn, Offer::Message));
    if let Request {
        op:
            Op::Active {
                label,
                tail,
                protocol,
                ..
            },
        until,
        ..
    } = turn.request
    {
        if let Some(envelope) = envelope {
            tail.splice(..0, envelope.as_flattened().iter().copied());
            (*label, *until, *protocol) = (
                *label | Label::RENDEZVOUS,
                tail.len(),
                Some(Protocol::Rendezvous),
            );
        } else {
            *until = len + tail.len();
            *protocol = Some(plan.eager(*until, tail.is_empty()));
        }
    }
}

pub(crate) fn step(turn: &mut Turn<'_>) -> Result<Step> {
    if let Op::Active {
        delivery,
        protocol: None,
        ..
    } = turn.request.op
    {
        choose(turn, delivery);
    }
    let Op::Active {
        label,
        protocol: Some(protocol),
        ..
    } = turn.request.op
    else {
        return Ok(Step::Issued);
    };
    turn.request.tally.kind = Some((Operation::ActiveMessage, protocol));
    let (total, waits) = (turn.request.until, protocol == Protocol::Rendezvous);
    let (whole, first, more) = (
        Frame::Am { label },
        Frame::AmFirst { label, total },
        Frame::AmMore {},
    );
    let carrier = if waits { Protocol::Bcopy } else { protocol };
    let cost = usize::from(!turn.request.started) * message_cost(total);
    if let Some(wait) = turn.out.lacks(cost) {
        return Ok(wait);
    }
    let step = eager::step(turn, carrier, 0, Frames { whole, first, more })?;
    if turn.request.started {
        turn.out.pay(cost);
    }
    if step == Step::Issued && !waits {
        turn.out.hold_until_written(turn.id, turn.request);
    } else if step == Step::Issued {
        if let Op::Active { tail, .. } = &mut turn.request.op {
            turn.tools.pool.give(std::mem::take(tail));
        }
        turn.request.offer(Offer::Message);
    }
    Ok(step)
}
