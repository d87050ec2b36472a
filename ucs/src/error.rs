//! The one error type of every layer: a kind to branch on, and a message for people.

use std::{fmt, io, sync::Arc};

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for code to branch on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, setting or file makes no sense.
    InvalidInput,
    /// An address, key or frame is damaged, or of another wire version.
    Malformed,
    /// An access reaches outside its region or buffer.
    OutOfBounds,
    /// The key lacks the right that the access needs, or a peer refused our secret.
    PermissionDenied,
    /// An atomic's address is not a multiple of its width.
    Misaligned,
    /// The key's region has been unmapped.
    StaleKey,
    /// No lane leads to the peer.
    Unreachable,
    /// The peer died, left or closed the connection.
    PeerFailed,
    /// A listener turned the connection down.
    Rejected,
    /// The endpoint or worker was closed on this side.
    Closed,
    /// The request was cancelled.
    Canceled,
    /// A deadline passed, or the network went silent.
    TimedOut,
    /// The message was longer than the receive's buffer.
    Truncated,
    /// A limit on descriptors, memory or locked memory was reached.
    Exhausted,
    /// No usable device was found.
    NoDevice,
    /// An address is in use, or the worker was called from a pack or unpack callback.
    Busy,
    /// This build, lane or device cannot do it.
    Unsupported,
    /// Any other failure of the system or a device.
    Io,
}

/// A failure whose message names the cause and, where there is one, the remedy.
#[derive(Clone, derive_more::Debug)]
#[debug("{:?}: {self}", self.kind())]
pub struct Error(Arc<(ErrorKind, String, Option<Detail>)>);

/// What the C ABI tells apart within one kind.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// A host has refused a connection.
    NobodyListens,
    /// A C handler has refused a message with this status.
    Refusal(i8),
}

impl Error {
    /// An error of this kind with this message.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Arc::new((kind, message.to_string(), None)))
    }

    #[doc(hidden)]
    pub fn with(self, detail: Option<Detail>) -> Self {
        Self(Arc::new((self.kind(), self.to_string(), detail)))
    }

    #[doc(hidden)]
    pub fn detail(&self) -> Option<Detail> {
        self.0.2
    }

    /// The failure of the system call behind `action`. A resource limit is named with its remedy.
    #[cold]
    pub fn os(action: impl fmt::Display, cause: io::Error) -> Self {
        use {ErrorKind::*, libc::*};
        let (kind, remedy) = match cause.raw_os_error().unwrap_or(0) {
            EMFILE | ETOOMANYREFS => (
                Exhausted,
                "; the limit on open descriptors is reached, raise `ulimit -n`",
            ),
            ENFILE => (Exhausted, "; raise the sysctl fs.file-max"),
            ENOMEM | ENOBUFS => (
                Exhausted,
                "; out of memory, check `ulimit -v` and the sysctl vm.max_map_count",
            ),
            EFBIG => (Exhausted, "; raise `ulimit -f`"),
            EADDRINUSE => (Busy, ""),
            EADDRNOTAVAIL => (InvalidInput, ""),
            EACCES | EPERM => (PermissionDenied, ""),
            ECONNREFUSED | EHOSTUNREACH | ENETUNREACH => (Unreachable, ""),
            ECONNRESET | EPIPE => (PeerFailed, ""),
            ETIMEDOUT => (TimedOut, ""),
            _ => (Io, ""),
        };
        Self::new(kind, format_args!("cannot {action}: {cause}{remedy}"))
    }

    /// [`Error::os`] with the calling thread's `errno`.
    #[cold]
    pub fn last_os(action: impl fmt::Display) -> Self {
        Self::os(action, io::Error::last_os_error())
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }
}

/// Builds an [`Error`] from a kind's name and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format_args!($($message)+))
    };
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl std::error::Error for Error {}

/// The nearest kind. [`io::Error::downcast`] gives the error back.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use {ErrorKind::*, io::ErrorKind as Std};
        let kind = match error.kind() {
            InvalidInput | OutOfBounds | Misaligned => Std::InvalidInput,
            Malformed | Truncated => Std::InvalidData,
            PermissionDenied => Std::PermissionDenied,
            StaleKey | NoDevice => Std::NotFound,
            Unreachable if error.detail().is_some() => Std::ConnectionRefused,
            Unreachable => Std::HostUnreachable,
            PeerFailed => Std::ConnectionReset,
            Rejected => Std::ConnectionRefused,
            Closed => Std::NotConnected,
            TimedOut => Std::TimedOut,
            Exhausted => Std::QuotaExceeded,
            Busy => Std::ResourceBusy,
            Unsupported => Std::Unsupported,
            // Callers repeat whatever was `Interrupted`.
            Canceled | Io => Std::Other,
        };
        Self::new(kind, error)
    }
}
