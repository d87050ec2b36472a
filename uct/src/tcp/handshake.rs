//! What two lanes say before their first frame.
//!
//! The secret never travels. The dialler signs its hello with it and the acceptor signs its answer,
//! so a wrong worker neither learns the secret nor passes for the right one.

use crate::inet::message::{Kind, Message};
use crate::{Identity, Secret, WorkerId};
use siphasher::sip128::SipHasher24;
use ucs::codec::Reader;
use ucs::{Result, error};

fn sign(secret: Secret, parts: &[&[u8]]) -> Secret {
    let hasher = SipHasher24::new_with_key(&secret.0);
    Secret(hasher.hash(&parts.concat()).as_bytes())
}

/// A dialler's request for a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    pub target: WorkerId,
    pub dialler: WorkerId,
    pub channel: u32,
    /// Grows with each dial of the dialler, and so tells a new dial from a late copy of an old one.
    pub serial: u64,
    /// The dialler will accept no dial of the target's up to this serial.
    pub refuses: u64,
}

/// The right worker's answer. It comes with the serial of that worker's latest dial.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Accepted(u64),
    Crossed(u64),
}

impl Hello {
    fn fields(&self) -> Vec<u8> {
        let channel = self.channel.into();
        [
            self.target.0,
            self.dialler.0,
            channel,
            self.serial,
            self.refuses,
        ]
        .map(u64::to_le_bytes)
        .concat()
    }

    fn signature(&self, secret: Secret, kind: Kind, serial: u64) -> Secret {
        sign(
            secret,
            &[&[kind as u8], &self.fields(), &serial.to_le_bytes()],
        )
    }

    /// The whole message, signed with the target's secret.
    pub fn message(&self, secret: Secret) -> Vec<u8> {
        let signature = self.signature(secret, Kind::Hello, 0);
        Kind::Hello.with(&[&self.fields()[..], &signature.0].concat())
    }

    /// Reads a hello that came to `owner`. The error is the answer that it deserves.
    pub fn check(payload: &[u8], owner: &Identity) -> Result<Self, Kind> {
        let (hello, signature) = Self::parse(payload).ok_or(Kind::Elsewhere)?;
        if hello.target != owner.id {
            Err(Kind::Elsewhere)
        } else if signature != hello.signature(owner.secret, Kind::Hello, 0)
            || hello.dialler == owner.id
        {
            Err(Kind::Reject)
        } else {
            Ok(hello)
        }
    }

    fn parse(payload: &[u8]) -> Option<(Self, Secret)> {
        let mut from = Reader::new("hello", payload);
        let mut word = || from.u64().ok();
        let hello = Self {
            target: WorkerId(word()?),
            dialler: WorkerId(word()?),
            channel: word()?.try_into().ok()?,
            serial: word()?,
            refuses: word()?,
        };
        Some((hello, Secret(from.rest().try_into().ok()?)))
    }

    /// The payload of an answer of this kind.
    pub fn answer(&self, secret: Secret, kind: Kind, serial: u64) -> Vec<u8> {
        let signature = self.signature(secret, kind, serial);
        [&serial.to_le_bytes()[..], &signature.0].concat()
    }

    /// Reads the answer to this hello.
    pub fn judge(&self, secret: Secret, answer: &Message) -> Result<Verdict> {
        let signed = || {
            let (serial, signature) = answer.payload.split_first_chunk()?;
            let serial = u64::from_le_bytes(*serial);
            (Secret(signature.try_into().ok()?) == self.signature(secret, answer.kind, serial))
                .then_some(serial)
        };
        match (answer.kind, signed()) {
            (Kind::Accept, Some(serial)) => Ok(Verdict::Accepted(serial)),
            (Kind::Crossed, Some(serial)) => Ok(Verdict::Crossed(serial)),
            (Kind::Reject, _) => Err(error!(
                PermissionDenied,
                "it refused the secret; use the address as the worker gave it out"
            )),
            _ => Err(error!(Unreachable, "another worker is there")),
        }
    }
}
