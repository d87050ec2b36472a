//! Where each message of a round lies in a buffer, and what it holds.
//!
//! Without `--verify` all messages share one place. With it, each has its own place and its own
//! bytes, which are written before the round and compared after it, while the clock stands still.

use crate::input::Spec;
use std::ops::Range;
use ucs::{Result, error};

const VERIFY_BYTES: usize = 4 << 20;
const VERIFY_PIECES: usize = 1 << 16;

/// Memory that a test fills and inspects.
pub trait Bytes {
    fn store(&mut self, at: usize, bytes: &[u8]) -> Result<()>;

    /// Reads afresh on every call, since a peer may be writing.
    fn load(&self, at: usize, bytes: &mut [u8]) -> Result<()>;
}

/// The layout of a test's buffers.
#[derive(Clone, Copy, Debug)]
pub struct Slots {
    /// The bytes in a message.
    pub size: usize,
    /// The distance between two messages.
    pub stride: usize,
    /// How many messages a buffer holds.
    pub count: usize,
}

impl Slots {
    pub fn new(spec: &Spec) -> Self {
        let fitting = (VERIFY_BYTES / spec.extent().max(1)).min(VERIFY_PIECES / spec.pieces.len());
        Self {
            size: spec.size,
            stride: if spec.verify { spec.size } else { 0 },
            count: if spec.verify { fitting.max(1) } else { 1 },
        }
    }

    /// The bytes in a buffer.
    pub fn span(&self) -> usize {
        self.size * self.count
    }

    /// The most iterations in one round.
    pub fn round_limit(&self) -> u64 {
        match self.stride {
            0 => u64::MAX,
            _ => self.count as u64,
        }
    }

    /// The place of message `number` of `round`, counted in messages.
    #[inline(always)]
    pub fn index(&self, round: &Range<u64>, number: u64) -> usize {
        (number - round.start) as usize * usize::from(self.verifies())
    }

    /// Where message `number` of `round` starts.
    #[inline(always)]
    pub fn offset(&self, round: &Range<u64>, number: u64) -> usize {
        (number - round.start) as usize * self.stride
    }

    /// Whether there are bytes to write before a round and to compare after it.
    #[inline(always)]
    pub fn verifies(&self) -> bool {
        self.stride != 0
    }

    /// The messages of `round`, one after the other.
    pub fn messages(&self, round: &Range<u64>) -> Vec<u8> {
        let mut bytes = vec![0; self.offset(round, round.end)];
        for (message, number) in bytes.chunks_mut(self.size.max(1)).zip(round.clone()) {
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

    /// Under `--verify`, checks that `memory` starts with the messages of `round`.
    pub fn verify(&self, round: &Range<u64>, memory: &impl Bytes) -> Result<()> {
        let mut found = vec![0; self.offset(round, round.end)];
        memory.load(0, &mut found)?;
        self.check(round, &found)
    }

    fn check(&self, round: &Range<u64>, buffer: &[u8]) -> Result<()> {
        let wanted = self.messages(round);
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
            round.start + (at / self.size) as u64,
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
        let slots = Slots {
            size: 11,
            stride: 11,
            count: 3,
        };
        let good = slots.messages(&(5..8));
        slots.check(&(5..8), &good).unwrap();
        assert!(slots.check(&(6..9), &good).is_err());
        for at in 0..good.len() {
            let mut bad = good.clone();
            bad[at] ^= 4;
            let message = slots.check(&(5..8), &bad).unwrap_err().to_string();
            let place = format!("byte {} of message {}", at % 11, 5 + at / 11);
            assert!(message.contains(&place), "{message}");
        }
    }
}
