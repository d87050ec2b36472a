//! Where each message of a round lies in a buffer, and what it holds.
//!
//! Without `--verify` all messages share one place. With it, each has its own place and its own
//! bytes, which are written before the round and compared after it, while the clock stands still.

use super::Peer;
use crate::input::{Operation, Pattern, Spec};
use std::{fmt::Display, iter::zip, ops::Range};
use ucs::{Error, Result, error};

/// Memory that a test fills and inspects.
pub trait Bytes: Sized {
    fn store(&mut self, at: usize, bytes: &[u8]) -> Result<()>;

    /// Reads afresh on every call, since a peer may be writing.
    fn load(&self, at: usize, bytes: &mut [u8]) -> Result<()>;

    /// Writes a zero to each page of `len` bytes, so that no test pays for the first use of one.
    fn touched(mut self, len: usize) -> Result<Self> {
        let mut pages = (0..len).step_by(ucs::memory::page_size());
        pages.try_for_each(|at| self.store(at, &[0])).map(|()| self)
    }
}

/// The iterations from `start` to `end`, and this side's part in them. They are numbered from zero,
/// warm-up included. A side that talks to itself is also the target.
#[derive(Clone, Copy, Debug, Default)]
pub struct Round {
    pub start: u64,
    pub end: u64,
    /// The bytes in a message.
    pub size: usize,
    /// The distance between two messages.
    pub stride: usize,
    pub target: bool,
    /// Whether the test's data comes to this side.
    pub receives: bool,
    /// Whether the target answers each message with the same.
    pub ping_pong: bool,
}

impl Round {
    /// The first of `numbers`, as many as the buffers of `spec` have places for.
    pub fn new(spec: &Spec, peer: Peer<'_>, numbers: Range<u64>) -> Self {
        let stride = if spec.verify { spec.size } else { 0 };
        let limit = (stride > 0).then(|| numbers.start.saturating_add(spec.places() as u64));
        let target = !matches!(peer, Peer::Server(_));
        let ping_pong = spec.test.pattern == Pattern::PingPong;
        Self {
            start: numbers.start,
            end: numbers.end.min(limit.unwrap_or(u64::MAX)),
            size: spec.size,
            stride,
            target,
            receives: match spec.test.operation {
                Operation::Get => !matches!(peer, Peer::Client(_)),
                _ => target || ping_pong,
            },
            ping_pong,
        }
    }

    /// The place of message `number`, counted in messages.
    #[inline(always)]
    pub fn index(&self, number: u64) -> usize {
        (number - self.start) as usize * usize::from(self.verifies())
    }

    /// The places that its messages take.
    pub fn places(&self) -> Range<usize> {
        0..self.index(self.end - 1) + 1
    }

    /// Where message `number` starts.
    #[inline(always)]
    pub fn offset(&self, number: u64) -> usize {
        (number - self.start) as usize * self.stride
    }

    /// Whether there are bytes to write before the round and to compare after it.
    #[inline(always)]
    pub fn verifies(&self) -> bool {
        self.stride != 0
    }

    /// The messages, one after the other.
    pub fn messages(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.offset(self.end)];
        for (message, number) in bytes.chunks_mut(self.size.max(1)).zip(self.start..) {
            let mut word = number.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
            for chunk in message.chunks_mut(8) {
                word ^= word << 13;
                word ^= word >> 7;
                word ^= word << 17;
                chunk.copy_from_slice(&word.to_le_bytes()[..chunk.len()]);
            }
            message[self.size - 1] = marker(number);
        }
        bytes
    }

    /// Under `--verify`, checks that `memory` starts with the messages.
    pub fn verify(&self, memory: &impl Bytes) -> Result<()> {
        let mut found = vec![0; self.offset(self.end)];
        memory.load(0, &mut found)?;
        self.check(&found)
    }

    fn check(&self, buffer: &[u8]) -> Result<()> {
        let wanted = self.messages();
        if buffer == wanted {
            return Ok(());
        }
        let at = zip(buffer, &wanted).take_while(|(a, b)| a == b).count();
        let (byte, number) = (at % self.size, self.start + (at / self.size) as u64);
        let (found, wanted) = (buffer[at], wanted[at]);
        Err(mismatch(format!(
            "byte {byte} of message {number} is {found:#04x}, not {wanted:#04x}"
        )))
    }
}

/// The error for data that is not what was sent.
pub fn mismatch(what: impl Display) -> Error {
    error!(Malformed, "verification failed: {what}")
}

/// The last byte of message `number`: never zero, and never that of the message before.
#[inline(always)]
pub fn marker(number: u64) -> u8 {
    number as u8 | 0x80
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_is_found_and_named() {
        let mut round = Round::default();
        (round.start, round.end, round.size, round.stride) = (6, 9, 11, 11);
        let later = round;
        (round.start, round.end) = (5, 8);
        let good = round.messages();
        round.check(&good).unwrap();
        assert!(later.check(&good).is_err());
        for at in 0..good.len() {
            let mut bad = good.clone();
            bad[at] ^= 4;
            let message = round.check(&bad).unwrap_err().to_string();
            let place = format!("byte {} of message {}", at % 11, 5 + at / 11);
            assert!(message.contains(&place), "{message}");
        }
    }
}
