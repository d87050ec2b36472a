//! Put, get and atomics through `ucp`, on memory that the peer's library allocated.

use super::buffer::{Buffer, Sources};
use super::side::Side;
use crate::input::{Operation, Spec};
use crate::measure::{Access, Bytes, Carrier, Meter, Peer, Round};
use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use ucp::{AtomicOp, Blocks, Mode, Region, RemoteRegion, Result, Word};

/// An add has no completion to wait for, so a flush after this many bounds the pending queue.
const ADDS_PER_FLUSH: u64 = 1 << 14;

pub struct Remote<M: Mode> {
    remote: RemoteRegion<M>,
    side: Side<M>,
    local: Buffer,
    exposed: Region,
    size: usize,
    /// In a test of blocks, those of the message at each place.
    blocks: Vec<Blocks>,
}

/// The pieces of each message, in an order that is the same in every run.
fn shuffled_blocks(spec: &Spec) -> Result<Vec<Blocks>> {
    if !spec.test.moves_blocks() {
        return Ok(Vec::new());
    }
    let mut end = 0;
    let place = |&len: &usize| {
        end += len;
        end - len..end
    };
    let mut pieces: Vec<_> = spec.pieces.iter().map(place).collect();
    pieces.sort_by_cached_key(|piece| BuildHasherDefault::<DefaultHasher>::new().hash_one(piece));
    let message = |start: usize| {
        let pair = |it: &Range<usize>| (it.clone(), start + it.start..start + it.end);
        Blocks::new(pieces.iter().map(pair))
    };
    let starts = (0..spec.places()).map(|place| place * spec.size);
    starts.map(message).collect()
}

impl<M: Mode> Remote<M> {
    pub fn new(side: Side<M>, spec: &Spec, peer: Peer<'_>) -> Result<Self> {
        let (context, len) = (side.worker.context(), spec.span().max(8));
        let exposed = context.allocate(len)?.touched(len)?;
        let incoming = spec.test.operation == Operation::Get && (spec.window > 1 || spec.lists[1]);
        let listed = spec.lists[0] || incoming && spec.lists[1];
        let local = Buffer::new(context, spec, listed, incoming || spec.registered)?;
        Ok(Self {
            remote: side.endpoint.unpack(&peer.exchange(exposed.key())?)?,
            side,
            local,
            exposed,
            size: spec.size,
            blocks: shuffled_blocks(spec)?,
        })
    }

    #[inline(always)]
    fn fetch_word<W: Word>(&self, operation: Operation, [one, old, new]: [W; 3]) -> Result<W> {
        match operation {
            Operation::Swap => self.remote.fetch(0, AtomicOp::Swap, new),
            Operation::CompareSwap => self.remote.compare_swap(0, old, new),
            _ => self.remote.fetch(0, AtomicOp::Add, one),
        }
    }

    fn fetch_words<W: Word>(&self, meter: &mut Meter<'_>, word: impl Fn(u64) -> W) -> Result<()> {
        let (remote, window, operation) = (&self.remote, self.side.window, self.side.operation);
        self.side.worker.scope(|scope| {
            let mut tickets = VecDeque::with_capacity(window);
            meter.run(|number| {
                let (old, new) = (word(number), word(number + 1));
                tickets.push_back(match operation {
                    Operation::Swap => scope.fetch(remote, 0, AtomicOp::Swap, new),
                    Operation::CompareSwap => scope.compare_swap(remote, 0, old, new),
                    _ => scope.fetch(remote, 0, AtomicOp::Add, word(1)),
                }?);
                let oldest = (tickets.len() == window).then(|| tickets.pop_front());
                oldest.flatten().map_or(Ok(()), |it| it.wait().map(drop))
            })
        })
    }
}

impl<M: Mode> Access for Remote<M> {
    fn carrier(&mut self) -> &mut impl Carrier {
        &mut self.side
    }

    fn local(&mut self) -> &mut impl Bytes {
        &mut self.local
    }

    fn exposed(&mut self) -> &mut impl Bytes {
        &mut self.exposed
    }

    #[inline(always)]
    fn put(&mut self, round: &Round, number: u64) -> Result<()> {
        let index = round.index(number);
        let sources = self.local.sources(index..index + 1);
        self.remote.put(round.offset(number), sources.get(0))
    }

    fn put_all(&mut self, round: &Round, meter: &mut Meter<'_>) -> Result<()> {
        let (side, remote) = (&self.side, &self.remote);
        let sources = &self.local.sources(round.places());
        side.worker.scope(|scope| match *sources {
            _ if !self.blocks.is_empty() => side.burst(scope, meter, |number| {
                let index = round.index(number);
                scope.put_blocks(remote, &self.blocks[index], sources.get(index))
            }),
            // The usual case gets a loop with nothing in it but the put.
            Sources::Plain(bytes, size) if !round.verifies() => {
                let message = &bytes[..size];
                side.burst(
                    scope,
                    meter,
                    #[inline(always)]
                    move |_| scope.put(remote, 0, message),
                )
            }
            _ => side.burst(scope, meter, |number| {
                let message = sources.get(round.index(number));
                scope.put(remote, round.offset(number), message)
            }),
        })
    }

    fn get_all(&mut self, round: &Round, meter: &mut Meter<'_>) -> Result<()> {
        let (side, remote) = (&self.side, &self.remote);
        match &mut self.local {
            Buffer::Registered(registered) if !self.blocks.is_empty() => {
                side.worker.scope(|scope| {
                    side.burst(scope, meter, |number| {
                        let index = round.index(number);
                        scope.get_blocks(remote, &self.blocks[index], &registered.parts[index])
                    })
                })
            }
            local if !self.blocks.is_empty() => meter.run(|number| {
                let index = round.index(number);
                local.fill(index, 0, |into| {
                    remote.get_blocks(&self.blocks[index], into)
                })
            }),
            // As for puts.
            Buffer::Plain(bytes, start, size) if !round.verifies() => {
                let message = &mut bytes[*start..][..*size];
                meter.run(
                    #[inline(always)]
                    move |_| remote.get(0, &mut *message),
                )
            }
            Buffer::Registered(registered) if !round.verifies() => side.worker.scope(|scope| {
                let place = &registered.parts[0];
                side.burst(scope, meter, move |_| scope.get(remote, 0, place))
            }),
            Buffer::Registered(registered) => side.worker.scope(|scope| {
                side.burst(scope, meter, |number| {
                    let place = &registered.parts[round.index(number)];
                    scope.get(remote, round.offset(number), place)
                })
            }),
            local => meter.run(|number| {
                let at = round.offset(number);
                local.fill(round.index(number), 0, |into| remote.get(at, into))
            }),
        }
    }

    #[inline(always)]
    fn add(&mut self) -> Result<()> {
        match self.size {
            4 => self.remote.apply(0, AtomicOp::Add, 1u32),
            _ => self.remote.apply(0, AtomicOp::Add, 1u64),
        }
    }

    fn add_all(&mut self, meter: &mut Meter<'_>) -> Result<()> {
        let mut room = self.side.window;
        meter.run(|number| {
            self.add()?;
            room -= 1;
            if room == 0 {
                room = self.side.window;
                self.side.progress()?;
            }
            match (number + 1) % ADDS_PER_FLUSH {
                0 => self.flush(),
                _ => Ok(()),
            }
        })
    }

    #[inline(always)]
    fn fetch(&mut self, operation: Operation, old: u64) -> Result<u64> {
        let words = [1, old, old + 1];
        match self.size {
            4 => Ok(self.fetch_word(operation, words.map(|it| it as u32))? as u64),
            _ => self.fetch_word(operation, words),
        }
    }

    fn fetch_window(&mut self, _: Operation, meter: &mut Meter<'_>) -> Result<()> {
        match self.size {
            4 => self.fetch_words(meter, |word| word as u32),
            _ => self.fetch_words(meter, |word| word),
        }
    }

    fn flush(&mut self) -> Result<()> {
        self.side.endpoint.flush()
    }
}
