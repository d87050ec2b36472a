//! What travels over a link's socket, one message to a packet, in the byte order of the host.
//!
//! Every version starts a message with the same four bytes and then its version number, so that a
//! peer of another version can be told from a stranger.

use crate::WorkerId;
use crate::links::Key;
use smallvec::SmallVec;
use ucs::codec::{Reader, WIRE_VERSION, check_version};
use ucs::{ErrorKind, Result, error};
use zerocopy::{FromBytes, Immutable, IntoBytes};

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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct End {
    /// Greater for each end that the worker makes. It tells a crossing dial from a later one.
    pub serial: u64,
    /// The worker's number for the link, which picks the bit of its bell.
    pub link: u32,
}

/// A dialler's first message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Hello {
    pub from: u64,
    pub to: u64,
    pub secret: [u8; 16],
    pub channel: u32,
    pub end: End,
}

impl Hello {
    /// The acceptor's key for the link.
    pub fn key(&self) -> Key {
        (WorkerId(self.from), self.channel)
    }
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
        let (tag, first, rest): (_, &[u8], &[u8]) = match self {
            Self::Hello(hello) => (b'H', hello.as_bytes(), &[]),
            Self::Welcome(end) => (b'W', end.as_bytes(), &[]),
            Self::Ring => (b'R', &[], &[]),
            Self::Pool => (b'P', &[], &[]),
            Self::File(name) => (b'F', name.as_bytes(), &[]),
            Self::Wake => (b'!', &[], &[]),
            Self::Refusal(kind, why) => {
                let kind = KINDS.iter().position(|known| known == kind).unwrap_or(0);
                (b'X', &[kind as u8], why.as_bytes())
            }
        };
        let parts = [&MAGIC[..], &[WIRE_VERSION, tag], first, rest];
        parts.into_iter().flatten().copied().collect()
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let mut from = Reader::new("shared-memory control message", bytes);
        if from.array()? != MAGIC {
            return Err(error!(Malformed, "the other side does not speak rucx"));
        }
        check_version("peer", from.u8()?)?;
        let bad = |what| error!(Malformed, "the peer sent a control message {what}");
        let message = match from.u8()? {
            b'H' => Self::Hello(from.layout()?),
            b'W' => Self::Welcome(from.layout()?),
            b'R' => Self::Ring,
            b'P' => Self::Pool,
            b'F' => Self::File(from.layout()?),
            b'!' => Self::Wake,
            b'X' => {
                let kind = *KINDS.get(usize::from(from.u8()?)).unwrap_or(&KINDS[0]);
                // It ends up in logs and on terminals.
                let why = String::from_utf8_lossy(from.rest()).replace(char::is_control, " ");
                return Ok(Self::Refusal(kind, why));
            }
            _ => return Err(bad("of unknown type")),
        };
        match from.rest() {
            [] => Ok(message),
            _ => Err(bad("that is too long")),
        }
    }
}
