//! The frames that two workers exchange. Each constant is a frame's kind, documented with its
//! header's words. An endpoint is named by the number that it has at the frame's receiver.

use ucs::{Error, ErrorKind, View, ViewMut, error};

/// `[region, address, endpoint]`, and the bytes.
pub const PUT: u8 = 1;
/// `[region, value]`: the put before this is visible.
pub const NOTIFY: u8 = 2;
/// `[region, address, length and flags, request]`. [`DATA`] answers it.
pub const GET: u8 = 3;
/// `[region, address, form, request]`, and the operands. [`DATA`] answers it if it names a request.
pub const ATOMIC: u8 = 4;
/// `[request]`, and the next bytes for that request.
pub const DATA: u8 = 5;
/// `[request]`. [`ACK`] answers it, behind the answers to all that came before.
pub const FLUSH: u8 = 6;
/// `[request]`: its flush is done, or its synchronous message has been received.
pub const ACK: u8 = 7;
/// `[request, code]`: it has failed.
pub const FAIL: u8 = 8;
/// `[the sender's endpoint, code]`: an access that expects no answer has failed.
pub const FAULT: u8 = 9;
/// `[region]`: asks for its shared file.
pub const WANT_FILE: u8 = 10;

/// `[tag]`, and a whole message.
pub const TAG: u8 = 11;
/// `[tag, request]`, and a whole message. [`ACK`] answers it once it is received.
pub const TAG_SYNC: u8 = 12;
/// `[tag, length]`, and a message's start. One such message at a time is under way on a pair.
pub const TAG_FIRST: u8 = 13;
/// `[tag]`, and an envelope.
pub const TAG_ENVELOPE: u8 = 14;
/// `[label]`, and the data or an envelope, then the user's header.
pub const AM: u8 = 15;
/// `[label, length]`: as [`TAG_FIRST`], for what [`AM`] carries.
pub const AM_FIRST: u8 = 16;
/// `[]`, and the next bytes of the message under way.
pub const MORE: u8 = 17;
/// `[]`: the message under way will never be finished.
pub const ABORT: u8 = 18;
/// `[endpoint]`, and the stream's next bytes.
pub const STREAM: u8 = 19;
/// `[endpoint]`, and an envelope for the stream's next bytes.
pub const STREAM_ENVELOPE: u8 = 20;
/// `[the envelope's request, the receiver's request, length and flags]`. [`DATA`] answers it.
pub const PULL: u8 = 21;

/// `[cost]`: the sender needs this much credit. [`GRANT`] answers it.
pub const ASK: u8 = 22;
/// `[credit, verdict]`.
pub const GRANT: u8 = 23;
/// `[endpoint]`: its other end has been made through a listener, or waits on it.
pub const HELLO: u8 = 24;
/// `[endpoint]`: its other end has been closed.
pub const CLOSE: u8 = 25;
/// `[request, asks]`: its message is withdrawn. If it only asks, a receive that has matched goes on,
/// and otherwise [`FAIL`] answers it.
pub const REVOKE: u8 = 26;
/// As [`PUT`], and its region and endpoint hold for the [`PUT_AGAIN`]s that follow.
pub const PUT_AIM: u8 = 27;
/// `[address]`, and the bytes.
pub const PUT_AGAIN: u8 = 28;

/// In a length: answer with zcopy frames.
pub const ZCOPY: u64 = 1 << 63;
/// In a length: nothing more will be pulled.
pub const LAST: u64 = 1 << 62;
/// The bits of a length that are not flags.
pub const LENGTH: u64 = LAST - 1;

const CODES: [(ErrorKind, &str); 7] = [
    (ErrorKind::Canceled, "the peer gave up the transfer"),
    (
        ErrorKind::StaleKey,
        "the key's region has been unmapped, or belongs to another peer",
    ),
    (
        ErrorKind::OutOfBounds,
        "the access lies outside the peer's region",
    ),
    (
        ErrorKind::PermissionDenied,
        "the peer's region does not allow the access",
    ),
    (ErrorKind::Misaligned, "the atomic's address is not aligned"),
    (
        ErrorKind::Unsupported,
        "the peer's region takes atomics only from its device",
    ),
    (ErrorKind::PeerFailed, "the peer has closed its endpoint"),
];

/// The code that tells a peer of a failure.
pub fn code(kind: ErrorKind) -> u64 {
    CODES
        .iter()
        .position(|(known, _)| *known == kind)
        .unwrap_or(0) as u64
}

/// The failure that a code stands for.
pub fn failure(code: u64) -> Error {
    let (kind, message) = CODES.get(code as usize).unwrap_or(&CODES[0]);
    Error::new(*kind, message)
}

/// For a frame that no rucx sends. It ends the pair.
#[cold]
pub fn violation(what: &str) -> Error {
    error!(Malformed, "the peer broke the protocol: it sent {what}")
}

/// Up to `N` words as they travel, of which a frame's body takes the first few.
pub fn encode<const N: usize>(words: [u64; N]) -> [[u8; 8]; N] {
    words.map(u64::to_le_bytes)
}

/// The first `N` words of a body. Those that it lacks are zero.
pub fn decode<const N: usize>(body: View<'_>) -> [u64; N] {
    let mut bytes = [[0; 8]; N];
    ViewMut::from(bytes.as_flattened_mut()).copy_from(body);
    bytes.map(u64::from_le_bytes)
}
