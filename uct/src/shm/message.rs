//! What travels over a link's socket, one message to a packet, in the byte order of the host.
//!
//! Every version starts a message with the same four bytes and then its version number, so that a
//! peer of another version can be told from a stranger.

use super::address::Address;
use super::pool::CHUNK;
use crate::links::Key;
use crate::{Header, WorkerId};
use smallvec::SmallVec;
use ucs::codec::{Reader, WIRE_VERSION, check_version};
use ucs::memory::FileLocation;
use ucs::{ErrorKind, Result, error};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: [u8; 4] = *b"rucx";
/// Only frames are longer, and some refusals.
pub const USUAL_LEN: usize = 512;
pub const MAX_LEN: usize = CHUNK + USUAL_LEN;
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
    /// Greater for each end that the worker makes, by a step that nobody can guess. Never zero.
    pub serial: u64,
    /// The worker's number for the link, which picks the bit of its bell.
    pub link: u32,
}

/// A [`FileLocation`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Place([u32; 2], [u64; 2]);

impl From<FileLocation> for Place {
    fn from(at: FileLocation) -> Self {
        Self([at.pid, at.fd], at.inode.into())
    }
}

impl From<Place> for FileLocation {
    fn from(Place([pid, fd], inode): Place) -> Self {
        let inode = inode.into();
        Self { pid, fd, inode }
    }
}

/// In a hello: the link must keep a socket.
pub const PINNED: u32 = 1;
/// In a hello: only the link's last message follows, and nothing is answered.
pub const PARTING: u32 = 2;
/// In a hello: this end has said hello before, so an end that has not heard that is the wrong one.
pub const AGAIN: u32 = 4;

/// A dialler's first message, and the answer to one that is meant for no end in particular.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Hello {
    pub from: u64,
    pub to: u64,
    pub secret: [u8; 16],
    pub channel: u32,
    pub end: End,
    /// The serial of the other end, which stands for the secret; or zero.
    pub meant_for: u64,
    pub flags: u32,
    /// Where the sender listens, and where its bell can be opened.
    pub address: Address,
    pub bell: Place,
}

impl Hello {
    /// The receiver's key for the link.
    pub fn key(&self) -> Key {
        (WorkerId(self.from), self.channel)
    }

    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }
}

/// The header of a frame that travels by socket, and how many have done so before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Label {
    pub turn: u32,
    words: [u64; Header::MAX_WORDS],
    kind: u8,
    count: u8,
}

impl Label {
    pub fn new(turn: u32, &Header { words, kind, count }: &Header) -> Self {
        Self {
            turn,
            words,
            kind,
            count,
        }
    }

    pub fn header(self) -> Header {
        let Self { words, kind, .. } = self;
        let count = self.count.min(Header::MAX_WORDS as u8);
        Header { words, kind, count }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    Hello(Hello),
    /// The sender cannot open the receiver's bell.
    WantBell,
    /// With the sender's bell.
    Bell,
    /// A frame of a link that has no ring yet.
    Frame(Label, Vec<u8>),
    /// With the sender's ring, which follows so many such frames.
    Ring(u32),
    /// With the sender's pool of this generation, before the first frame that uses it.
    Pool(u32),
    /// With a file of this name, for the layer above.
    File(u64),
    /// There are frames, or there is room.
    Wake,
    /// The sender leaves this socket, and keeps the link.
    Leave,
    /// The sender ends the link.
    Goodbye,
    /// The same, and why.
    Refusal(ErrorKind, String),
}

impl Message {
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Goodbye | Self::Refusal(..))
    }

    pub fn refusal(cause: &ucs::Error) -> Self {
        Self::Refusal(cause.kind(), cause.to_string())
    }

    pub fn encode(&self) -> SmallVec<[u8; 128]> {
        let (tag, first, rest): (_, &[u8], &[u8]) = match self {
            Self::Hello(hello) => (b'H', hello.as_bytes(), &[]),
            Self::WantBell => (b'?', &[], &[]),
            Self::Bell => (b'B', &[], &[]),
            Self::Frame(label, body) => (b'D', label.as_bytes(), body),
            Self::Ring(turn) => (b'R', turn.as_bytes(), &[]),
            Self::Pool(generation) => (b'P', generation.as_bytes(), &[]),
            Self::File(name) => (b'F', name.as_bytes(), &[]),
            Self::Wake => (b'!', &[], &[]),
            Self::Leave => (b'L', &[], &[]),
            Self::Goodbye => (b'G', &[], &[]),
            Self::Refusal(kind, why) => {
                let kind = KINDS.iter().position(|known| known == kind).unwrap_or(0);
                (b'X', &[kind as u8], why.as_bytes())
            }
        };
        let mut bytes = SmallVec::new();
        for part in [&MAGIC[..], &[WIRE_VERSION, tag], first, rest] {
            bytes.extend_from_slice(part);
        }
        bytes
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
            b'?' => Self::WantBell,
            b'B' => Self::Bell,
            b'D' => {
                let (label, body) = (from.layout()?, from.rest());
                let frame = (body.len() <= CHUNK).then(|| Self::Frame(label, body.into()));
                return frame.ok_or_else(|| bad("that is too long"));
            }
            b'R' => Self::Ring(from.layout()?),
            b'P' => Self::Pool(from.layout()?),
            b'F' => Self::File(from.layout()?),
            b'!' => Self::Wake,
            b'L' => Self::Leave,
            b'G' => Self::Goodbye,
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
