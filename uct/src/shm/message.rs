//! What travels over a link's socket, one message to a packet.
//!
//! Every version starts a message with the same four bytes and then its version number, so that a
//! peer of another version can be told from a stranger.

use crate::{Secret, WorkerId};
use smallvec::SmallVec;
use ucs::codec::{Reader, WIRE_VERSION, check_version};
use ucs::{ErrorKind, Result, error};

const MAGIC: [u8; 4] = *b"rucx";
/// Longer messages are cut to this.
pub const MAX_LEN: usize = 512;
/// The kinds of error that a refusal keeps. The first stands for all others.
const KINDS: [ErrorKind; 5] = [
    ErrorKind::PeerFailed,
    ErrorKind::PermissionDenied,
    ErrorKind::Exhausted,
    ErrorKind::Malformed,
    ErrorKind::Unreachable,
];

/// One worker's end of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct End {
    /// Greater for each end that the worker makes. It tells a crossing dial from a later one.
    pub serial: u64,
    /// The worker's number for the link, which picks the bit of its bell.
    pub link: u32,
}

/// A dialler's first message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    pub from: WorkerId,
    pub to: WorkerId,
    pub secret: Secret,
    pub channel: u32,
    pub end: End,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// With the dialler's bell, if that could be passed.
    Hello(Hello),
    /// The first answer to a good hello, with the acceptor's bell if that could be passed.
    Welcome(End),
    /// With the sender's ring.
    Ring,
    /// With the sender's pool, before the first frame that uses it.
    Pool,
    /// With a file of this name, for the layer above.
    File(u64),
    /// There are frames, or there is room.
    Wake,
    /// Why the sender ends the connection.
    Refusal(ErrorKind, String),
}

impl Message {
    pub fn encode(&self) -> SmallVec<[u8; 64]> {
        let mut out = SmallVec::from_slice(&MAGIC);
        out.push(WIRE_VERSION);
        let mut put = |parts: &[&[u8]]| parts.iter().for_each(|part| out.extend_from_slice(part));
        match self {
            Self::Hello(Hello {
                from,
                to,
                secret,
                channel,
                end,
            }) => {
                put(&[b"H", &from.0.to_le_bytes(), &to.0.to_le_bytes(), &secret.0]);
                put(&[
                    &channel.to_le_bytes(),
                    &end.serial.to_le_bytes(),
                    &end.link.to_le_bytes(),
                ]);
            }
            Self::Welcome(end) => put(&[b"W", &end.serial.to_le_bytes(), &end.link.to_le_bytes()]),
            Self::Ring => put(&[b"R"]),
            Self::Pool => put(&[b"P"]),
            Self::File(name) => put(&[b"F", &name.to_le_bytes()]),
            Self::Wake => put(&[b"!"]),
            Self::Refusal(kind, why) => {
                let kind = KINDS.iter().position(|known| known == kind).unwrap_or(0);
                put(&[b"X", &[kind as u8], why.as_bytes()]);
            }
        }
        out
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let mut from = Reader::new("shared-memory control message", bytes);
        if from.array()? != MAGIC {
            return Err(error!(Malformed, "the other side does not speak rucx"));
        }
        check_version("peer", from.u8()?)?;
        let end = |from: &mut Reader<'_>| -> Result<End> {
            Ok(End {
                serial: from.u64()?,
                link: from.u32()?,
            })
        };
        let message = match from.u8()? {
            b'H' => Self::Hello(Hello {
                from: WorkerId(from.u64()?),
                to: WorkerId(from.u64()?),
                secret: Secret(from.array()?),
                channel: from.u32()?,
                end: end(&mut from)?,
            }),
            b'W' => Self::Welcome(end(&mut from)?),
            b'R' => Self::Ring,
            b'P' => Self::Pool,
            b'F' => Self::File(from.u64()?),
            b'!' => Self::Wake,
            b'X' => {
                let kind = *KINDS.get(usize::from(from.u8()?)).unwrap_or(&KINDS[0]);
                // It ends up in logs and on terminals.
                let why = String::from_utf8_lossy(from.rest()).replace(char::is_control, " ");
                return Ok(Self::Refusal(kind, why));
            }
            other => {
                return Err(error!(
                    Malformed,
                    "the peer sent a control message of unknown type {other}"
                ));
            }
        };
        if !from.rest().is_empty() {
            return Err(error!(
                Malformed,
                "the peer sent a control message that is too long"
            ));
        }
        Ok(message)
    }
}
