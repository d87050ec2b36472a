//! `am_lat` and `am_bw`: frames, whose header is the start of the message.

use super::port::{Port, pages};
use crate::input::{Form, Spec};
use crate::measure::{Bench, Carrier, Meter, Round, buffer};
use ucs::{Result, View};
use uct::Header;
use zerocopy::IntoBytes;

pub struct Frames {
    port: Port,
    header: Header,
    outgoing: Vec<u8>,
}

impl Frames {
    pub fn new(mut port: Port, spec: &Spec) -> Result<Self> {
        port.inbox.buffer = Some(pages(spec.span())?);
        port.inbox.body_len = spec.size - spec.header;
        let mut header = Header::new(0, []);
        header.count = (spec.header / 8) as u8;
        Ok(Self {
            port,
            header,
            outgoing: buffer(spec.span())?,
        })
    }

    #[inline(always)]
    fn send(&mut self, round: &Round, number: u64) -> Result<()> {
        let message = &self.outgoing[round.offset(number)..][..round.size];
        let (head, body) = message.split_at(8 * usize::from(self.header.count));
        if round.verifies() {
            self.header.words.as_mut_bytes()[..head.len()].copy_from_slice(head);
        }
        let (port, header, mut body) = (&mut self.port, &self.header, View::from(body));
        match port.form {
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

    fn prepare(&mut self, round: &Round) -> Result<()> {
        let messages = round.messages();
        self.outgoing[..messages.len()].copy_from_slice(&messages);
        let stride = round.stride * usize::from(round.receives);
        let inbox = &mut self.port.inbox;
        (inbox.messages, inbox.at, inbox.stride) = (0, 0, stride);
        Ok(())
    }

    fn initiate(&mut self, round: &Round, meter: &mut Meter<'_>) -> Result<()> {
        if round.ping_pong {
            return meter.run(|number| {
                self.send(round, number)?;
                self.receive(number + 1 - round.start)
            });
        }
        meter.run(|number| self.send(round, number))?;
        // A target in another process says with one frame that it has them all.
        let count = round.end - round.start;
        self.receive(if round.target { count } else { 1 })
    }

    fn respond(&mut self, round: &Round) -> Result<()> {
        if round.ping_pong {
            return (round.start..round.end).try_for_each(|number| {
                self.receive(number + 1 - round.start)?;
                self.send(round, number)
            });
        }
        self.receive(round.end - round.start)?;
        let (port, receipt) = (&mut self.port, Header::new(0, []));
        port.send(|lane, link| lane.send_short(link, &receipt, View::EMPTY))
    }

    fn check(&mut self, round: &Round) -> Result<()> {
        let buffer = self.port.inbox.buffer.as_ref();
        buffer.map_or(Ok(()), |buffer| round.verify(buffer))
    }
}
