//! The frames of start-up, between rank 0 and each other rank. They are parsed as untrusted.
//!
//! | From | Frame | |
//! | --- | --- | --- |
//! | rank 0 | `Banner` | The other side sends nothing to a port that does not open with it. |
//! | other | `Hello` | Proves that it has the secret. |
//! | rank 0 | `Accept` | Proves the same. |
//! | other | `Join` | Its rank and address; later `GiveUp`, at its deadline. |
//! | rank 0 | `Member` | Each rank's address in turn, once all have come; or `Refuse`, at any point. |

use super::readable_by;
use crate::{Address, Error, ErrorKind, Result};
use siphasher::sip128::SipHasher24;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Instant;
use ucs::codec::{self, HEAD_LEN, Reader, Seal};
use ucs::error;

const SEAL: Seal = Seal {
    tag: b'J',
    name: "start-up frame",
};
const MAX_FRAME: usize = 16 << 10;
/// The kinds of error that a refusal can carry.
const KINDS: [ErrorKind; 4] = [
    ErrorKind::PeerFailed,
    ErrorKind::TimedOut,
    ErrorKind::PermissionDenied,
    ErrorKind::InvalidInput,
];

pub(super) type Token = [u8; 16];

/// The key that a job's secret gives.
#[derive(Clone, Copy)]
pub(super) struct Secret(Token);

impl Secret {
    pub fn new(text: &str) -> Self {
        Self(SipHasher24::new().hash(text.as_bytes()).as_bytes())
    }

    /// What rank 0, or the other side, shows for this connection's two nonces.
    pub fn proof(&self, of_root: bool, root: Token, other: Token) -> Token {
        let text = [&[u8::from(of_root)][..], &root, &other].concat();
        SipHasher24::new_with_key(&self.0).hash(&text).as_bytes()
    }
}

#[derive(Debug)]
pub(super) enum Frame {
    /// The job's port, and rank 0's nonce.
    Banner(u16, Token),
    /// The other side's nonce, and its proof.
    Hello(Token, Token),
    /// Rank 0's proof.
    Accept(Token),
    /// The rank and the size that it claims, and its address.
    Join(u32, u32, Address),
    GiveUp,
    Member(Address),
    Refuse(Error),
}

impl Frame {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let payload = match self {
            Self::Banner(port, nonce) => [&[0][..], &port.to_le_bytes(), nonce].concat(),
            Self::Hello(nonce, proof) => [&[1][..], nonce, proof].concat(),
            Self::Accept(proof) => [&[2][..], proof].concat(),
            Self::Join(rank, size, address) => {
                let place = [rank.to_le_bytes(), size.to_le_bytes()];
                [&[3], place.as_flattened(), address.as_bytes()].concat()
            }
            Self::GiveUp => vec![4],
            Self::Member(address) => [&[5], address.as_bytes()].concat(),
            Self::Refuse(cause) => {
                let kind = KINDS.iter().position(|&kind| kind == cause.kind());
                [&[6, kind.unwrap_or(0) as u8], cause.to_string().as_bytes()].concat()
            }
        };
        codec::seal(SEAL, &payload)
    }

    fn parse(mut from: Reader<'_>) -> Result<Self> {
        Ok(match from.u8()? {
            0 => Self::Banner(from.u16()?, from.array()?),
            1 => Self::Hello(from.array()?, from.array()?),
            2 => Self::Accept(from.array()?),
            3 => Self::Join(from.u32()?, from.u32()?, Address::from_bytes(from.rest())?),
            4 => Self::GiveUp,
            5 => Self::Member(Address::from_bytes(from.rest())?),
            6 => {
                let kind = *KINDS.get(usize::from(from.u8()?)).unwrap_or(&KINDS[0]);
                Self::Refuse(Error::new(kind, String::from_utf8_lossy(from.rest())))
            }
            kind => return Err(error!(Malformed, "a start-up frame has the kind {kind}")),
        })
    }
}

/// One end of a connection between rank 0 and another rank.
pub(super) struct Connection {
    pub stream: TcpStream,
    pub inbox: Inbox,
}

impl Connection {
    pub fn new(stream: TcpStream) -> Self {
        let inbox = Inbox::default();
        Self { stream, inbox }
    }

    pub fn send(&self, frame: Frame) -> Result<()> {
        let sent = (&self.stream).write_all(&frame.encode()?);
        sent.map_err(|cause| Error::os("send a start-up frame", cause))
    }

    /// The next frame, unless the deadline comes first.
    pub fn next(&mut self, deadline: Instant) -> Result<Option<Frame>> {
        loop {
            match self.inbox.take()? {
                None if readable_by(&self.stream, deadline) => self.inbox.fill(&self.stream)?,
                frame => return Ok(frame),
            }
        }
    }
}

/// What has come over one connection and is not yet a whole frame.
#[derive(Default)]
pub(super) struct Inbox(Vec<u8>);

impl Inbox {
    /// Reads once, from a connection that is readable.
    pub fn fill(&mut self, mut from: impl Read) -> Result<()> {
        let mut piece = [0; 4096];
        match from.read(&mut piece) {
            Ok(0) => return Err(error!(PeerFailed, "the connection was closed")),
            Ok(len) => self.0.extend(&piece[..len]),
            Err(cause) => match cause.kind() {
                io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock => {}
                _ => return Err(Error::os("read a start-up frame", cause)),
            },
        }
        Ok(())
    }

    /// The next frame, if all of it has come.
    pub fn take(&mut self) -> Result<Option<Frame>> {
        let Some(head) = self.0.first_chunk::<HEAD_LEN>() else {
            return Ok(None);
        };
        let len = codec::sealed_len(SEAL, head)?;
        if len > MAX_FRAME {
            return Err(error!(
                Malformed,
                "a start-up frame has {len} bytes; the most is {MAX_FRAME}"
            ));
        }
        let Some(bytes) = self.0.get(..len) else {
            return Ok(None);
        };
        let frame = Frame::parse(codec::unseal(SEAL, bytes)?)?;
        self.0.drain(..len);
        Ok(Some(frame))
    }
}

/// Reads `bytes` as a connection's start-up frames, and as one frame's contents.
#[cfg(fuzzing)]
pub fn fuzz_startup(mut bytes: &[u8]) {
    // No fuzzer would get past the checksum.
    drop(Frame::parse(Reader::new(SEAL.name, bytes)));
    let mut inbox = Inbox::default();
    while inbox.fill(&mut bytes).is_ok() {
        loop {
            match inbox.take() {
                Ok(Some(_)) => {}
                Ok(None) => break,
                Err(_) => return,
            }
        }
        assert!(inbox.0.len() < MAX_FRAME);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_taken_only_when_whole() {
        let bytes = Frame::Refuse(error!(TimedOut, "late")).encode().unwrap();
        let mut inbox = Inbox::default();
        for byte in bytes.chunks(1) {
            assert!(inbox.take().unwrap().is_none());
            inbox.fill(byte).unwrap();
        }
        let taken = format!("{:?}", inbox.take());
        assert_eq!(taken, "Ok(Some(Refuse(TimedOut: late)))");
    }

    #[test]
    fn an_oversized_frame_is_refused_by_its_head() {
        let bytes = codec::seal(SEAL, &[0; MAX_FRAME]).unwrap();
        let cause = Inbox(bytes[..HEAD_LEN].into()).take().unwrap_err();
        assert!(cause.to_string().contains("the most is"), "{cause}");
    }

    #[test]
    fn a_proof_fits_one_secret_side_and_connection() {
        let (secret, a, b) = (Secret::new("s"), [1; 16], [2; 16]);
        let others = [
            Secret::new("t").proof(true, a, b),
            secret.proof(false, a, b),
            secret.proof(true, b, b),
            secret.proof(true, a, a),
        ];
        assert!(!others.contains(&secret.proof(true, a, b)));
    }
}
