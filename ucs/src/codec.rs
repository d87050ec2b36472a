//! Reads untrusted bytes, in which numbers are little-endian.

use crate::{Result, error};

/// The version of every address, key, handshake and frame. Peers must have the same one.
#[doc(hidden)]
pub const WIRE_VERSION: u8 = 5;

/// How many bytes [`sealed_len`] needs.
#[doc(hidden)]
pub const HEAD_LEN: usize = 6;
const CRC_LEN: usize = 4;
/// How much longer a blob is than its payload.
#[doc(hidden)]
pub const OVERHEAD: usize = HEAD_LEN + CRC_LEN;

/// An error that names both versions, unless `theirs` is ours.
#[doc(hidden)]
pub fn check_version(what: &str, theirs: u8) -> Result<()> {
    if theirs != WIRE_VERSION {
        return Err(error!(
            Malformed,
            "the {what} has wire version {theirs}, but this library has wire version {WIRE_VERSION}; use the same rucx on both sides"
        ));
    }
    Ok(())
}

/// A kind of sealed blob, which users carry between processes.
///
/// A blob is a kind byte, the wire version, its length (2 bytes), a check of those four bytes (2),
/// the payload, and a CRC-32 of all before it. The head has a check of its own because C callers
/// pass a blob without its length: a damaged length must not be followed.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct Seal {
    /// The blob's first byte.
    pub tag: u8,
    /// What errors call it.
    pub name: &'static str,
}

fn head_check(head: &[u8]) -> [u8; 2] {
    (crc32fast::hash(&head[..4]) as u16).to_le_bytes()
}

/// Wraps `payload`, which must leave the whole below 64 KiB.
#[doc(hidden)]
pub fn seal(kind: Seal, payload: &[u8]) -> Result<Vec<u8>> {
    let len = u16::try_from(HEAD_LEN + payload.len() + CRC_LEN)
        .map_err(|_| error!(InvalidInput, "the {} exceeds 64 KiB", kind.name))?;
    let mut out = Vec::with_capacity(len.into());
    out.extend([kind.tag, WIRE_VERSION]);
    out.extend(len.to_le_bytes());
    out.extend(head_check(&out));
    out.extend(payload);
    out.extend(crc32fast::hash(&out).to_le_bytes());
    Ok(out)
}

/// The whole length of the blob that starts with `head`.
#[doc(hidden)]
pub fn sealed_len(kind: Seal, head: &[u8; HEAD_LEN]) -> Result<usize> {
    let len = usize::from(u16::from_le_bytes([head[2], head[3]]));
    if head[0] != kind.tag || head[4..] != head_check(head) || len < HEAD_LEN + CRC_LEN {
        return Err(error!(
            Malformed,
            "this is not a rucx {}, or its first bytes are damaged", kind.name
        ));
    }
    check_version(kind.name, head[1])?;
    Ok(len)
}

/// Checks a blob and reads its payload. Bytes after its end are ignored, since exchanges often pad.
#[doc(hidden)]
pub fn unseal(kind: Seal, bytes: &[u8]) -> Result<Reader<'_>> {
    let len = sealed_len(kind, &Reader::new(kind.name, bytes).array()?)?;
    let whole = Reader::new(kind.name, bytes).bytes(len)?;
    let (covered, crc) = whole.split_at(len - CRC_LEN);
    if crc != crc32fast::hash(covered).to_le_bytes() {
        return Err(error!(
            Malformed,
            "the {} is damaged: its checksum does not match", kind.name
        ));
    }
    Ok(Reader::new(kind.name, &covered[HEAD_LEN..]))
}

/// A cursor over untrusted bytes. Running out of them is an error, never a panic.
#[derive(Clone, Debug)]
pub struct Reader<'a> {
    name: &'static str,
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    /// Reads `bytes`, which errors will call `name`.
    pub fn new(name: &'static str, bytes: &'a [u8]) -> Self {
        Self { name, rest: bytes }
    }

    /// The next `len` bytes.
    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest
            .split_off(..len)
            .ok_or_else(|| error!(Malformed, "the {} is cut short", self.name))
    }

    /// The next `N` bytes.
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.layout()
    }

    /// The next byte.
    pub fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_le_bytes)
    }

    /// The next 16-bit number.
    pub fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_le_bytes)
    }

    /// The next 32-bit number.
    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    /// The next 64-bit number.
    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// The next value of a wire layout.
    #[doc(hidden)]
    pub fn layout<T: zerocopy::TryFromBytes>(&mut self) -> Result<T> {
        T::try_read_from_bytes(self.bytes(size_of::<T>())?)
            .map_err(|_| error!(Malformed, "the {} makes no sense", self.name))
    }

    /// What has not been read.
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_version_is_named_beside_ours() {
        let (tag, name) = (b'N', "note");
        let mut blob = seal(Seal { tag, name }, b"").unwrap();
        blob[1] = 9;
        let check = head_check(&blob);
        blob[4..6].copy_from_slice(&check);
        let message = unseal(Seal { tag, name }, &blob).unwrap_err().to_string();
        let names = |version| message.contains(&format!("version {version}"));
        assert!(names(9) && names(WIRE_VERSION), "{message}");
    }
}
