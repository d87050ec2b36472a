//! The put, get and atomic tests, over either layer.
//!
//! Each side has a local buffer and memory that it exposes, laid out alike: a message keeps its
//! offset from one to the other. Atomics act on the first word, which counts the iterations.

use super::meter::Meter;
use super::round::{Bytes, Round, marker, mismatch};
use super::{Bench, Carrier, Spin};
use crate::input::{Operation, Spec};
use ucs::Result;

/// One layer's way to reach the peer's exposed memory.
pub trait Access {
    fn carrier(&mut self) -> &mut impl Carrier;

    /// The source of puts, and the destination of gets.
    fn local(&mut self) -> &mut impl Bytes;

    /// What the peer aims at.
    fn exposed(&mut self) -> &mut impl Bytes;

    /// The first word of the exposed memory, which has `size` bytes: 4 or 8.
    fn exposed_word(&mut self, size: usize) -> Result<u64> {
        let (mut narrow, mut wide) = ([0; 4], [0; 8]);
        let word: &mut [u8] = if size == 4 { &mut narrow } else { &mut wide };
        self.exposed().load(0, word)?;
        Ok(u64::from(u32::from_ne_bytes(narrow)) | u64::from_ne_bytes(wide))
    }

    /// Puts message `number` of `round`, and waits until its buffer is free.
    fn put(&mut self, round: &Round, number: u64) -> Result<()>;

    /// Puts each message of `round`, a window at a time.
    fn put_all(&mut self, round: &Round, meter: &mut Meter<'_>) -> Result<()>;

    /// Gets each message of `round`, a window at a time.
    fn get_all(&mut self, round: &Round, meter: &mut Meter<'_>) -> Result<()>;

    /// Adds one, without waiting for the result.
    fn add(&mut self) -> Result<()>;

    /// Adds one for each iteration, a window at a time.
    fn add_all(&mut self, meter: &mut Meter<'_>) -> Result<()> {
        meter.run(|_| self.add())
    }

    /// Turns the word from `old` into `old + 1` with a fetching atomic, and returns what it was.
    fn fetch(&mut self, operation: Operation, old: u64) -> Result<u64>;

    /// Runs [`Access::fetch`] for each iteration, a window at a time.
    fn fetch_window(&mut self, operation: Operation, meter: &mut Meter<'_>) -> Result<()> {
        meter.run(|number| self.fetch(operation, number).map(drop))
    }

    /// Waits until everything so far has taken effect.
    fn flush(&mut self) -> Result<()>;
}

/// A one-sided test through `A`.
pub struct OneSided<A> {
    access: A,
    operation: Operation,
    windowed: bool,
    /// The bits of an atomic's word.
    mask: u64,
}

impl<A: Access + 'static> OneSided<A> {
    pub fn boxed(access: A, spec: &Spec) -> Box<dyn Bench> {
        Box::new(Self {
            access,
            operation: spec.test.operation,
            windowed: spec.window > 1,
            mask: u64::MAX >> if spec.size == 4 { 32 } else { 0 },
        })
    }

    /// This side's half of round trip `number`.
    #[inline(always)]
    fn ping(&mut self, round: &Round, number: u64) -> Result<()> {
        if self.operation == Operation::Add {
            return self.access.add();
        }
        let last = round.offset(number) + round.size - 1;
        self.access.local().store(last, &[marker(number)])?;
        self.access.put(round, number)
    }

    /// Waits for the peer's half of round trip `number`.
    #[inline(always)]
    fn await_ping(&mut self, round: &Round, number: u64) -> Result<()> {
        let last = round.offset(number) + round.size - 1;
        let (mut spin, mut seen) = (Spin::default(), [0]);
        loop {
            let arrived = if self.operation == Operation::Add {
                self.access.exposed_word(round.size)? == (number + 1) & self.mask
            } else {
                self.access.exposed().load(last, &mut seen)?;
                seen[0] == marker(number)
            };
            if arrived {
                return Ok(());
            }
            spin.turn(self.access.carrier().progress()?);
        }
    }

    #[inline(always)]
    fn fetch_all(&mut self, operation: Operation, meter: &mut Meter<'_>) -> Result<()> {
        let (access, mask) = (&mut self.access, self.mask);
        meter.run(
            #[inline(always)]
            |number| match access.fetch(operation, number)? {
                old if old == number & mask => Ok(()),
                old => Err(wrong_word("an atomic fetched", old, number & mask)),
            },
        )
    }
}

#[cold]
fn wrong_word(what: &str, found: u64, wanted: u64) -> ucs::Error {
    mismatch(format!("{what} {found}, not {wanted}"))
}

impl<A: Access + 'static> Bench for OneSided<A> {
    fn carrier(&mut self) -> &mut dyn Carrier {
        self.access.carrier()
    }

    fn prepare(&mut self, round: &Round) -> Result<()> {
        if !round.verifies() || self.operation.is_atomic() {
            return Ok(());
        }
        let messages = round.messages();
        let blank = vec![0; messages.len()];
        let (local, exposed) = match self.operation {
            Operation::Get => (blank, messages),
            _ => (messages, blank),
        };
        self.access.local().store(0, &local)?;
        self.access.exposed().store(0, &exposed)
    }

    fn initiate(&mut self, round: &Round, meter: &mut Meter<'_>) -> Result<()> {
        // Each arm names its operation, so that each loop is compiled for one.
        match self.operation {
            _ if round.ping_pong => meter.run(|number| {
                self.ping(round, number)?;
                self.await_ping(round, number)
            }),
            Operation::Put => self.access.put_all(round, meter),
            Operation::Get => self.access.get_all(round, meter),
            Operation::Add => self.access.add_all(meter),
            operation if self.windowed => self.access.fetch_window(operation, meter),
            Operation::Swap => self.fetch_all(Operation::Swap, meter),
            Operation::CompareSwap => self.fetch_all(Operation::CompareSwap, meter),
            _ => self.fetch_all(Operation::FetchAdd, meter),
        }?;
        self.access.flush()
    }

    fn respond(&mut self, round: &Round) -> Result<()> {
        if !round.ping_pong {
            return Ok(());
        }
        for number in round.start..round.end {
            self.await_ping(round, number)?;
            self.ping(round, number)?;
        }
        self.access.flush()
    }

    fn check(&mut self, round: &Round) -> Result<()> {
        let access = &mut self.access;
        match self.operation {
            Operation::Get => round.verify(access.local()),
            Operation::Put => round.verify(access.exposed()),
            _ => match (access.exposed_word(round.size)?, round.end & self.mask) {
                (found, wanted) if found == wanted => Ok(()),
                (found, wanted) => Err(wrong_word("the atomics left", found, wanted)),
            },
        }
    }
}
