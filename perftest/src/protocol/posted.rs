//! Receiving tagged messages and streams, for which the receiver posts a buffer.

use super::buffer::Buffer;
use super::messages::{DATA, Inbox, check_length};
use super::side::Side;
use crate::input::{Operation, Spec};
use crate::measure::{Bytes, Round};
use std::collections::VecDeque;
use ucp::{Context, Mode, Result, TagMatch, Ticket};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Tag,
    /// `-U`.
    Claim,
    Stream,
    /// `-r recv_data`.
    StreamAsItComes,
}

pub struct Posted {
    buffer: Buffer,
    way: Way,
    which: TagMatch,
}

impl Posted {
    pub fn new(context: &Context, spec: &Spec) -> Result<Self> {
        Ok(Self {
            buffer: Buffer::new(context, spec, spec.lists[1], true)?,
            way: match spec.test.operation {
                Operation::Stream if spec.stream_in_place => Way::StreamAsItComes,
                Operation::Stream => Way::Stream,
                _ if spec.probe => Way::Claim,
                _ => Way::Tag,
            },
            which: TagMatch::masked(DATA, if spec.wildcard { 0 } else { u64::MAX }),
        })
    }
}

/// Keeps `window` receives posted until all of `round` has come.
#[inline(always)]
fn slide<'s, T>(
    round: &Round,
    window: usize,
    post: impl Fn(usize) -> Result<Ticket<'s, T>>,
    length: impl Fn(T) -> usize,
) -> Result<()> {
    let (mut tickets, mut numbers) = (VecDeque::with_capacity(window), round.start..round.end);
    loop {
        for number in numbers.by_ref().take(window - tickets.len()) {
            tickets.push_back(post(round.index(number))?);
        }
        let Some(oldest) = tickets.pop_front() else {
            return Ok(());
        };
        check_length(length(oldest.wait()?), round.size)?;
    }
}

impl<M: Mode> Inbox<M> for Posted {
    #[inline(always)]
    fn receive(&mut self, side: &Side<M>, round: &Round, number: u64) -> Result<()> {
        let (index, which) = (round.index(number), self.which);
        let (worker, endpoint, buffer) = (&side.worker, &side.endpoint, &mut self.buffer);
        let has_bytes = || endpoint.stream_waiting() > 0;
        // A blocking receive spins before it sleeps, so a sleeper waits for the message first.
        if side.sleeps {
            side.wait(|| has_bytes() || worker.probe(which).is_some())?;
        }
        let length = match self.way {
            Way::Tag => buffer.fill(index, 0, |into| Ok(worker.recv(which, into)?.len))?,
            Way::Claim => buffer.fill(index, 0, |into| Ok(worker.claim(which)?.recv(into)?.len))?,
            Way::Stream => buffer.fill(index, 0, |into| endpoint.stream_recv_all(into))?,
            Way::StreamAsItComes => {
                let mut filled = 0;
                while filled < round.size {
                    side.wait(has_bytes)?;
                    filled += buffer.fill(index, filled, |into| endpoint.stream_recv(into))?;
                }
                filled
            }
        };
        check_length(length, round.size)
    }

    fn receive_all(&mut self, side: &Side<M>, round: &Round) -> Result<()> {
        match (self.way, &self.buffer) {
            (Way::Tag, Buffer::Registered(to)) if !side.sleeps => side.worker.scope(|scope| {
                let post = |index| scope.recv(self.which, &to.parts[index]);
                slide(round, side.window, post, |info| info.len)
            }),
            (Way::Stream, Buffer::Registered(to)) if !side.sleeps => side.worker.scope(|scope| {
                let post = |index| scope.stream_recv_all(&side.endpoint, &to.parts[index]);
                slide(round, side.window, post, |length| length)
            }),
            _ => (round.start..round.end).try_for_each(|number| self.receive(side, round, number)),
        }
    }

    fn contents(&self) -> &impl Bytes {
        &self.buffer
    }
}
