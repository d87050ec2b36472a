//! The messages that make, check and end a link. Each says all, since the peer may know nothing yet.

use super::target::Address;
use crate::{Identity, Secret, WorkerId};
use ucs::Result;
use ucs::codec::Reader;
use zerocopy::TryFromBytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub(super) enum Word {
    /// The first message of each end.
    Hello,
    /// Asks whether the peer still has its end, which a probe of its device cannot tell.
    Question,
    Answer,
    /// The sender has no such end, or none any more.
    Goodbye,
    /// The hello was for another worker, or had the wrong secret.
    Refusal,
}

/// A worker, and what must be shown to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Party {
    pub id: WorkerId,
    pub secret: Secret,
}

impl Party {
    pub fn of(&Identity { id, secret, .. }: &Identity) -> Self {
        Self { id, secret }
    }
}

pub(super) struct Greeting {
    pub word: Word,
    pub from: Party,
    pub to: Party,
    pub channel: u32,
    /// The signature of the receiver's end, or zero if the sender has not heard from it.
    pub answers: u64,
    /// The sender's.
    pub address: Address,
}

impl Greeting {
    pub fn write(&self) -> Vec<u8> {
        let mut out = vec![self.word as u8];
        for party in [self.from, self.to] {
            out.extend(party.id.0.to_le_bytes());
            out.extend(party.secret.0);
        }
        out.extend(self.channel.to_le_bytes());
        out.extend(self.answers.to_le_bytes());
        self.address.write(&self.from.secret, &mut out);
        out
    }

    pub fn read(bytes: &[u8]) -> Result<Self> {
        let mut bytes = Reader::new("greeting", bytes);
        let word = bytes.layout()?;
        let mut party = || -> Result<_> {
            let (id, secret) = (WorkerId(bytes.u64()?), Secret(bytes.array()?));
            Ok(Party { id, secret })
        };
        let (from, to) = (party()?, party()?);
        Ok(Self {
            word,
            from,
            to,
            channel: bytes.u32()?,
            answers: bytes.u64()?,
            address: Address::read(&from.secret, &mut bytes)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greeting_reads_back_and_a_cut_one_is_refused() {
        // With every byte 1 it is a question, from a lane with one port.
        let greeting = Greeting::read(&[1; 200]).unwrap();
        let bytes = greeting.write();
        assert_eq!(greeting.word, Word::Question);
        assert_eq!(Greeting::read(&bytes).unwrap().write(), bytes);
        assert!(Greeting::read(&[9; 200]).is_err());
        assert!((0..bytes.len()).all(|len| Greeting::read(&bytes[..len]).is_err()));
    }
}
