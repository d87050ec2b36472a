//! Where each message of a round lies in a buffer, and what it holds.
//!
//! Without `--verify` all messages share one place. With it, each has its own place and its own
//! bytes, which are written before the round and compared after it, while the clock stands still.

use super::Peer;
use crate::input::{Pattern, Spec};
use std::ops::Range;
use ucs::{Result, error};

/// Memory that a test fills and inspects.
pub trait Bytes {
    fn store(&mut self, at: usize, bytes: &[u8]) -> Result<()>;

    /// Reads afresh on every call, since a peer may be writing.
    fn load(&self, at: usize, bytes: &mut [u8]) -> Result<()>;
}

/// The iterations from `start` to `end`, and this side's part in them. They are numbered from zero,
/// warm-up included. A side that talks to itself is initiator and target.
#[derive(Clone, Copy, Debug, Default)]
pub struct Round {
    pub start: u64,
    pub end: u64,
    /// The bytes in a message.
    pub size: usize,
    /// The distance between two messages.
    pub stride: usize,
    pub initiator: bool,
    pub target: bool,
    /// Whether the target answers each message with the same.
    pub ping_pong: bool,
}

impl Round {
    /// The first of `numbers`, as many as the buffers of `spec` have places for.
    pub fn new(spec: &Spec, peer: Peer<'_>, numbers: Range<u64>) -> Self {
        let stride = if spec.verify { spec.size } else { 0 };
        let limit = if stride == 0 {
            u64::MAX
        } else {
            spec.places() as u64
        };
        Self {
            start: numbers.start,
            end: numbers.end.min(numbers.start.saturating_add(limit)),
            size: spec.size,
            stride,
            initiator: !matches!(peer, Peer::Client(_)),
            target: !matches!(peer, Peer::Server(_)),
            ping_pong: spec.test.pattern == Pattern::PingPong,
        }
    }

    /// Whether the test's messages come to this side.
    pub fn receives(&self) -> bool {
        self.target || self.ping_pong
    }

    /// The place of message `number`, counted in messages.
    #[inline(always)]
    pub fn index(&self, number: u64) -> usize {
        (number - self.start) as usize * usize::from(self.verifies())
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
        let at = (0..wanted.len())
            .take_while(|&at| buffer[at] == wanted[at])
            .count();
        Err(error!(
            Malformed,
            "verification failed: byte {} of message {} is {:#04x}, not {:#04x}",
            at % self.size,
            self.start + (at / self.size) as u64,
            buffer[at],
            wanted[at]
        ))
    }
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
