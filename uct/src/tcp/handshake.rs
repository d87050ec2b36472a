//! What two lanes say before their first frame.
//!
//! The secret never travels. The dialler signs its hello with it and the acceptor signs its answer,
//! so a wrong worker neither learns the secret nor passes for the right one. A hello counts
//! once: the acceptor remembers each dialler's latest, and starts a new epoch when it has to forget them.

use crate::inet::message::{Kind, Message};
use crate::links::Key;
use crate::{Identity, Secret, WorkerId};
use siphasher::sip128::SipHasher24;
use ucs::{Result, error};
use zerocopy::{FromBytes, Immutable, IntoBytes, little_endian::U64};

/// Numbers, and their signature.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Signed<const N: usize>([U64; N], [u8; 16]);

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
    /// The target's port, since each of a worker's lanes has a memory of its own, and that one's epoch.
    pub port: u16,
    pub epoch: u64,
}

/// The hellos that a lane has heard.
#[derive(Default)]
pub struct Memory {
    pub epoch: u64,
    latest: foldhash::HashMap<Key, u64>,
}

impl Memory {
    /// Notes a true hello, and says whether it has never been heard before. It remembers about twice as
    /// many as the lane has had `links` at once.
    pub fn is_fresh(&mut self, hello: &Hello, links: u32) -> bool {
        if self.latest.len() >= 32 + 2 * links as usize {
            self.latest.clear();
            self.epoch += 1;
        }
        hello.epoch == self.epoch && {
            let latest = (self.latest.entry((hello.dialler, hello.channel))).or_default();
            hello.serial > std::mem::replace(latest, hello.serial.max(*latest))
        }
    }
}

/// The right worker's answer. It comes with the serial of that worker's latest dial, or with its epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Accepted(u64),
    Crossed(u64),
    Stale(u64),
}

impl Hello {
    fn fields(&self) -> [U64; 7] {
        let (target, dialler, channel) = (self.target.0, self.dialler.0, self.channel.into());
        let (serial, refuses, port) = (self.serial, self.refuses, self.port.into());
        [target, dialler, channel, serial, refuses, port, self.epoch].map(U64::new)
    }

    fn signature(&self, secret: Secret, kind: Kind, serial: u64) -> Secret {
        let (fields, hasher) = (self.fields(), SipHasher24::new_with_key(&secret.0));
        let bytes = [&[kind as u8], fields.as_bytes(), &serial.to_le_bytes()].concat();
        Secret(hasher.hash(&bytes).as_bytes())
    }

    /// The whole message, signed with the target's secret.
    pub fn message(&self, secret: Secret) -> Vec<u8> {
        let signature = self.signature(secret, Kind::Hello, 0);
        Kind::Hello.with(Signed(self.fields(), signature.0).as_bytes())
    }

    /// Reads a hello that came to `owner` at its port `at`. The error is the answer that it deserves.
    pub fn check(payload: &[u8], owner: &Identity, at: u16) -> Result<Self, Kind> {
        let Signed(fields, signature) =
            Signed::read_from_bytes(payload).or(Err(Kind::Elsewhere))?;
        let [target, dialler, channel, serial, refuses, port, epoch] = fields.map(U64::get);
        let hello = Self {
            target: WorkerId(target),
            dialler: WorkerId(dialler),
            channel: channel.try_into().or(Err(Kind::Elsewhere))?,
            serial,
            refuses,
            port: at,
            epoch,
        };
        if hello.target != owner.id || port != u64::from(at) {
            Err(Kind::Elsewhere)
        } else if Secret(signature) != hello.signature(owner.secret, Kind::Hello, 0)
            || hello.dialler == owner.id
        {
            Err(Kind::Reject)
        } else {
            Ok(hello)
        }
    }

    /// The payload of an answer of this kind.
    pub fn answer(&self, secret: Secret, kind: Kind, serial: u64) -> Vec<u8> {
        let signature = self.signature(secret, kind, serial);
        Signed([serial.into()], signature.0).as_bytes().into()
    }

    /// Reads the answer to this hello.
    pub fn judge(&self, secret: Secret, answer: &Message) -> Result<Verdict> {
        let signed = Signed::read_from_bytes(&answer.payload).ok();
        let serial = signed.and_then(|Signed([serial], signature)| {
            (Secret(signature) == self.signature(secret, answer.kind, serial.get()))
                .then_some(serial.get())
        });
        match (answer.kind, serial) {
            (Kind::Accept, Some(serial)) => Ok(Verdict::Accepted(serial)),
            (Kind::Crossed, Some(serial)) => Ok(Verdict::Crossed(serial)),
            (Kind::Stale, Some(epoch)) => Ok(Verdict::Stale(epoch)),
            (Kind::Reject, _) => Err(error!(
                PermissionDenied,
                "it refused the secret; use the address as the worker gave it out"
            )),
            _ => Err(error!(Unreachable, "another worker is there")),
        }
    }
}
