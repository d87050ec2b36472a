//! Text for C: names in fixed fields, and listings on a `FILE`.

use crate::abi::UCP_ENTITY_NAME_MAX;
use crate::argument::string;
use std::ffi::c_char;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

/// Copies as much of `text` as fits, with a terminating zero.
pub(crate) fn copy_terminated(text: &str, to: &mut [c_char]) {
    let kept = text.bytes().take(to.len().saturating_sub(1));
    for (slot, byte) in to.iter_mut().zip(kept.chain([0])) {
        *slot = byte as c_char;
    }
}

/// The name of a context, worker or endpoint.
pub(crate) enum Name {
    Given(Box<str>),
    Numbered(u64),
}

impl Name {
    /// The caller's name, or one that nothing else in this process has.
    ///
    /// # Safety
    /// `given` is absent, null or a C string.
    pub(crate) unsafe fn new(given: Option<*const c_char>) -> Self {
        // SAFETY: the caller's promise.
        let text = given.and_then(|text| unsafe { string(text) });
        text.map_or_else(Self::default, |text| Self::Given(text.into()))
    }

    pub(crate) fn to_field(&self) -> [c_char; UCP_ENTITY_NAME_MAX] {
        let mut field = [0; UCP_ENTITY_NAME_MAX];
        copy_terminated(&self.to_string(), &mut field);
        field
    }
}

impl Default for Name {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self::Numbered(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Given(text) => f.write_str(text),
            Self::Numbered(number) => write!(f, "rucx-{number}"),
        }
    }
}

/// Writes `text` to `stream`.
///
/// # Safety
/// `stream` is null or open.
pub(crate) unsafe fn print(stream: *mut libc::FILE, text: &str) {
    if !stream.is_null() {
        // SAFETY: the caller's promise. A failure stays in the stream, for `ferror`.
        unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream) };
    }
}
