//! The messages that open a connection: one request from the dialler, and one answer.
//!
//! Each is `rucx`, the wire version, a kind, the payload's length (2 bytes) and the payload. The
//! first five bytes are the same in every version, so that both sides can name a mismatch.

use super::socket::Source;
use std::io;
use ucs::Error;
use ucs::codec::{WIRE_VERSION, check_version};
use zerocopy::TryFromBytes;

const MAGIC: &[u8; 4] = b"rucx";
const HEAD_LEN: usize = 8;

/// The most bytes in a payload.
pub const MAX_PAYLOAD: usize = 8 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Kind {
    /// The request to a lane.
    Hello,
    /// The request to a listener.
    Greeting,
    /// The request is granted.
    Accept,
    /// The request is turned down: by a listener's owner, or by a lane for a wrong secret.
    Reject,
    /// The request was not acted on; dial again.
    Again,
    /// This port belongs to someone else than the dialler wants.
    Elsewhere,
    /// The lane is dialling too, and its dial goes first.
    Crossed,
    /// The request may be a copy of an old one; make a new one.
    Stale,
}

impl Kind {
    /// A message of this kind. The payload is at most [`MAX_PAYLOAD`] long.
    pub fn with(self, payload: &[u8]) -> Vec<u8> {
        let len = (payload.len() as u16).to_le_bytes();
        [&MAGIC[..], &[WIRE_VERSION, self as u8], &len, payload].concat()
    }
}

#[derive(Debug)]
pub struct Message {
    pub kind: Kind,
    pub payload: Vec<u8>,
}

/// Why no message will come.
#[derive(Debug)]
pub enum Fault {
    /// The connection ended.
    Ended(io::Error),
    /// The bytes are not ours.
    Foreign,
    /// The bytes are of another wire version.
    Version(Error),
}

/// Collects one message, and never reads beyond it.
#[derive(Default)]
pub struct Collector(Vec<u8>);

impl Collector {
    /// Reads what has arrived, and returns the message once it is whole.
    pub fn collect(&mut self, source: &impl Source) -> Result<Option<Message>, Fault> {
        loop {
            let (have, head) = (self.0.len(), self.head()?);
            let need = HEAD_LEN + head.map_or(0, |(_, len)| len);
            if let Some((kind, _)) = head.filter(|_| have == need) {
                let payload = std::mem::take(&mut self.0).split_off(HEAD_LEN);
                return Ok(Some(Message { kind, payload }));
            }
            self.0.resize(need, 0);
            let got = source.receive((&mut self.0[have..]).into());
            self.0.truncate(have + *got.as_ref().unwrap_or(&0));
            if got.map_err(Fault::Ended)? == 0 {
                return Ok(None);
            }
        }
    }

    /// The kind and the payload's length. A fault shows at the first wrong byte.
    fn head(&self) -> Result<Option<(Kind, usize)>, Fault> {
        if self.0.iter().zip(MAGIC).any(|(got, wanted)| got != wanted) {
            return Err(Fault::Foreign);
        }
        if let Some(&version) = self.0.get(MAGIC.len()) {
            check_version("peer", version).map_err(Fault::Version)?;
        }
        let Some(&[.., kind, low, high]) = self.0.first_chunk::<HEAD_LEN>() else {
            return Ok(None);
        };
        let len = usize::from(u16::from_le_bytes([low, high]));
        match Kind::try_read_from_bytes(&[kind]) {
            Ok(kind) if len <= MAX_PAYLOAD => Ok(Some((kind, len))),
            _ => Err(Fault::Foreign),
        }
    }
}
