//! `am_lat` and `am_bw`: frames, whose header is the start of the message.

use super::port::{Port, pages};
use crate::input::{Form, Spec};
use crate::measure::{Bench, Carrier, Meter, Role, Slots, buffer};
use std::ops::Range;
use ucs::{Result, View};
use uct::Header;
use zerocopy::IntoBytes;

pub struct Frames {
    port: Port,
    form: Form,
    role: Role,
    slots: Slots,
    header: Header,
    outgoing: Vec<u8>,
}

impl Frames {
    pub fn new(mut port: Port, spec: &Spec, form: Form, role: Role) -> Result<Self> {
        let slots = Slots::new(spec);
        port.inbox.buffer = Some(pages(slots.span())?);
        port.inbox.body_len = spec.size - spec.header;
        Ok(Self {
            port,
            form,
            role,
            slots,
            header: Header {
                count: (spec.header / 8) as u8,
                ..Header::new(0, [])
            },
            outgoing: buffer(slots.span())?,
        })
    }

    #[inline(always)]
    fn send(&mut self, round: &Range<u64>, number: u64) -> Result<()> {
        let message = &self.outgoing[self.slots.offset(round, number)..][..self.slots.size];
        let (head, body) = message.split_at(8 * usize::from(self.header.count));
        if self.slots.verifies() {
            self.header.words.as_mut_bytes()[..head.len()].copy_from_slice(head);
        }
        let (port, header, mut body) = (&mut self.port, &self.header, View::from(body));
        match self.form {
            Form::Short => port.send(|lane, link| lane.send_short(link, header, body)),
            Form::Bcopy => port.send(|lane, link| lane.send_bcopy(link, header, body)),
            Form::Zcopy => {
                while !body.is_empty() {
                    port.send(|lane, link| {
                        let (sent, taken) = lane.send_zcopy(link, header, body);
                        body = body.skip(taken);
                        sent
                    })?;
                }
                Ok(())
            }
        }
    }

    #[inline(always)]
    fn receive(&mut self, count: u64) -> Result<()> {
        self.port.wait(|inbox| inbox.messages >= count)
    }
}

impl Bench for Frames {
    fn carrier(&mut self) -> &mut dyn Carrier {
        &mut self.port
    }

    fn prepare(&mut self, round: &Range<u64>) -> Result<()> {
        let messages = self.slots.messages(round);
        self.outgoing[..messages.len()].copy_from_slice(&messages);
        let stride = self.slots.stride * usize::from(self.role.receives());
        let inbox = &mut self.port.inbox;
        (inbox.messages, inbox.at, inbox.stride) = (0, 0, stride);
        Ok(())
    }

    fn initiate(&mut self, round: &Range<u64>, meter: &mut Meter<'_>) -> Result<()> {
        if self.role.ping_pong {
            return meter.run(|number| {
                self.send(round, number)?;
                self.receive(number + 1 - round.start)
            });
        }
        meter.run(|number| self.send(round, number))?;
        // A target in another process says with one frame that it has them all.
        let count = round.end - round.start;
        self.receive(if self.role.target { count } else { 1 })
    }

    fn respond(&mut self, round: &Range<u64>) -> Result<()> {
        if self.role.ping_pong {
            return round.clone().try_for_each(|number| {
                self.receive(number + 1 - round.start)?;
                self.send(round, number)
            });
        }
        self.receive(round.end - round.start)?;
        let receipt = Header::new(0, []);
        self.port
            .send(|lane, link| lane.send_short(link, &receipt, View::EMPTY))
    }

    fn check(&mut self, round: &Range<u64>) -> Result<()> {
        match &self.port.inbox.buffer {
            Some(buffer) if self.role.receives() => self.slots.verify(round, buffer),
            _ => Ok(()),
        }
    }
}
