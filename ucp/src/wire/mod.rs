//! The frames that two workers exchange. Every one that arrives is untrusted.
//!
//! An endpoint is named by the number that it has at the frame's receiver, and a request by a token
//! that only its own worker reads.

pub(crate) mod atomic;

use crate::memory::MAX_LENGTH;
use ucs::{Error, ErrorKind, View, ViewMut, error};
use uct::Header;

/// A value that travels as one word of a header. Any word reads as some value.
trait Word {
    fn to_word(self) -> u64;
    fn from_word(word: u64) -> Self;
}

macro_rules! words {
    ($($type:ty: $to:expr, $from:expr;)+) => {$(
        impl Word for $type {
            #[inline(always)]
            fn to_word(self) -> u64 {
                $to(self)
            }

            #[inline(always)]
            fn from_word(word: u64) -> Self {
                $from(word)
            }
        }
    )+};
}

words! {
    u64: u64::from, u64::from;
    u32: u64::from, |word| word as u32;
    usize: |size| size as u64, |word| word as usize;
    bool: u64::from, |word| word != 0;
    ErrorKind: code, |word| FAILURES.get(word as usize).unwrap_or(&FAILURES[0]).0;
    Ask: Ask::pack, Ask::unpack;
    Verdict: |verdict| verdict as u64, |word| match word {
        0 => Verdict::Unasked,
        2 => Verdict::Refused,
        _ => Verdict::Enough,
    };
}

macro_rules! frames {
    ($($(#[$doc:meta])* $kind:literal $name:ident { $($field:ident: $type:ty),* })+) => {
        /// A frame's header.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u64)]
        pub(crate) enum Frame {
            $($(#[$doc])* $name { $($field: $type),* },)+
        }

        impl Frame {
            /// As a lane carries it.
            #[inline(always)]
            pub fn header(self) -> Header {
                match self {
                    $(Self::$name { $($field),* } => Header::new($kind, [$($field.to_word()),*]),)+
                }
            }

            /// The frame that a lane has carried, if there is one of that kind.
            #[inline(always)]
            pub fn read(header: &Header) -> Option<Self> {
                let mut words = header.words.into_iter();
                Some(match header.kind {
                    $($kind => Self::$name { $($field: Word::from_word(words.next()?)),* },)+
                    _ => return None,
                })
            }
        }
    };
}

frames! {
    /// Bytes for a region. That and the endpoint hold for the `PutAgain`s that follow.
    1 Put { region: u64, address: u64, endpoint: u32 }
    /// The put before this is visible.
    2 Notify { region: u64, value: u32 }
    /// `Data` answers it.
    3 Get { region: u64, address: u64, ask: Ask, token: u64 }
    /// Its operands follow. `Data` answers it if it fetches. See [`atomic`].
    4 Atomic { region: u64, address: u64, form: u64, token: u64 }
    /// The next bytes for a request.
    5 Data { token: u64 }
    /// `Ack` answers it, behind the answers to all that came before.
    6 Flush { token: u64 }
    /// The flush is done, or the synchronous message has been received.
    7 Ack { token: u64 }
    /// The request has failed.
    8 Fail { token: u64, cause: ErrorKind }
    /// An access that expects no answer has failed.
    9 Fault { endpoint: u32, cause: ErrorKind }
    /// Asks for the region's shared file.
    10 WantFile { region: u64 }
    /// A whole message.
    11 Tag { tag: u64 }
    /// A whole message. `Ack` answers it once it is received.
    12 TagSync { tag: u64, token: u64 }
    /// A message's start. A sender has one message at a time under way in fragments.
    13 TagFirst { tag: u64, total: usize }
    /// An envelope.
    14 TagEnvelope { tag: u64 }
    /// The data or an envelope, then the user's header.
    15 Am { label: u64 }
    /// As `TagFirst`, for what `Am` carries.
    16 AmFirst { label: u64, total: usize }
    /// The next bytes after a `TagFirst`.
    17 TagMore {}
    /// The message under way will never be finished.
    18 Abort {}
    /// The stream's next bytes.
    19 Stream { endpoint: u32 }
    /// An envelope for the stream's next bytes.
    20 StreamEnvelope { endpoint: u32 }
    /// Asks for the next bytes of an envelope. `Data` answers it.
    21 Pull { offer: u64, token: u64, ask: Ask }
    /// The sender needs this much credit. `Grant` answers it.
    22 WantCredit { cost: usize }
    /// More credit.
    23 Grant { amount: usize, verdict: Verdict }
    /// The other end has been made through a listener, or waits on this one.
    24 Hello { endpoint: u32 }
    /// The other end has been closed.
    25 Close { endpoint: u32 }
    /// The message is withdrawn. If it only `asks`, a receive that has matched goes on, and
    /// otherwise `Fail` answers it.
    26 Revoke { offer: u64, asks: bool }
    /// The next bytes after an `AmFirst`.
    27 AmMore {}
    /// A `Put` whose header is one word.
    28 PutAgain { address: u64 }
    /// The handler of an envelope has returned this error of the C ABI's.
    29 Refuse { offer: u64, status: u32 }
    /// The sender of an envelope is closing, and asks that its data be taken even with no receive.
    30 Parting { offer: u64 }
    /// More allowance.
    31 Allow { amount: usize }
    /// The sender has no endpoint, and would end the link. That end answers it, or `Keep`.
    32 Release {}
    /// The link stays.
    33 Keep {}
    /// A `Put` that is not the first of its operation.
    34 PutMore { region: u64, address: u64, endpoint: u32 }
    /// A table of blocks for `Scattered` to fill, each as an offset from the address and a length. They
    /// lie within `ask.len`, and `ask.last` says that an operation has no further table.
    35 Scatter { region: u64, address: u64, ask: Ask, endpoint: u32 }
    /// The next bytes for the latest `Scatter`.
    36 Scattered {}
    /// A table as in `Scatter`. `Data` answers it with the bytes of its blocks.
    37 Gather { region: u64, address: u64, ask: Ask, token: u64 }
}

/// Refuses a message that frames cannot describe.
pub(crate) fn check_length(len: usize) -> ucs::Result<()> {
    let long = || {
        error!(
            InvalidInput,
            "the message has {len} bytes; the most is {MAX_LENGTH}"
        )
    };
    (len <= MAX_LENGTH).then_some(()).ok_or_else(long)
}

/// What a get or a pull asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ask {
    pub len: usize,
    /// Whether to answer with zcopy frames.
    pub zcopy: bool,
    /// Whether nothing more will be pulled.
    pub last: bool,
}

impl Frame {
    /// The last pull of a rendezvous, which asks for no bytes.
    pub fn nothing_more(offer: u64) -> Self {
        let (len, zcopy, last, token) = (0, false, true, 0);
        let ask = Ask { len, zcopy, last };
        Self::Pull { offer, token, ask }
    }
}

impl Ask {
    #[inline(always)]
    fn pack(self) -> u64 {
        self.len as u64 | u64::from(self.zcopy) << 63 | u64::from(self.last) << 62
    }

    #[inline(always)]
    fn unpack(word: u64) -> Self {
        Self {
            len: word as usize & MAX_LENGTH,
            zcopy: word >> 63 != 0,
            last: word >> 62 & 1 != 0,
        }
    }
}

/// What a grant says about the credit that was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Unasked,
    Enough,
    Refused,
}

const FAILURES: [(ErrorKind, &str); 7] = [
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

fn code(kind: ErrorKind) -> u64 {
    let found = FAILURES.iter().position(|(known, _)| *known == kind);
    found.unwrap_or(0) as u64
}

/// The error for a failure that a peer reports.
#[cold]
pub(crate) fn failure(cause: ErrorKind) -> Error {
    let (kind, message) = FAILURES[code(cause) as usize];
    Error::new(kind, message)
}

/// For a frame that no rucx sends. It ends its sender's link.
#[cold]
pub(crate) fn violation(what: &str) -> Error {
    error!(Malformed, "the peer broke the protocol: it sent {what}")
}

/// Words as they travel in a body.
pub(crate) fn encode<const N: usize>(words: [u64; N]) -> [[u8; 8]; N] {
    words.map(u64::to_le_bytes)
}

/// The first `N` words of a body. Those that it lacks are zero.
pub(crate) fn decode<const N: usize>(body: View<'_>) -> [u64; N] {
    let mut bytes = [[0; 8]; N];
    ViewMut::from(bytes.as_flattened_mut()).copy_from(body);
    bytes.map(u64::from_le_bytes)
}
