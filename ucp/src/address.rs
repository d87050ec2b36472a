//! A worker's address: its identity, then each lane's name and own address, sealed.

use std::sync::Arc;
use ucs::Result;
use ucs::codec::{self, Reader, Seal};
use uct::{Identity, WorkerId};

pub(crate) const SEAL: Seal = Seal {
    tag: b'A',
    name: "worker address",
};

/// All that a peer needs to reach a worker. It holds the worker's secret: whoever has it may send
/// to the worker.
#[derive(Clone, PartialEq, Eq, derive_more::Debug)]
#[debug("Address({})", identity.id)]
pub struct Address {
    bytes: Arc<[u8]>,
    pub(crate) identity: Identity,
}

impl Address {
    pub(crate) fn new(
        identity: Identity,
        lanes: impl Iterator<Item = (&'static str, Vec<u8>)>,
    ) -> Result<Self> {
        let mut payload = Vec::new();
        identity.write(&mut payload);
        for field in lanes.flat_map(|(name, address)| [name.into(), address]) {
            // A longer field makes the whole too long to seal.
            payload.extend((field.len() as u16).to_le_bytes());
            payload.extend(field);
        }
        let bytes = codec::seal(SEAL, &payload)?.into();
        Ok(Self { bytes, identity })
    }

    /// Reads what [`Address::as_bytes`] gave in another process. Damage is an error; padding after
    /// the end is ignored.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut payload = codec::unseal(SEAL, bytes)?;
        let len = payload.rest().len() + codec::OVERHEAD;
        let identity = Identity::read(&mut payload)?;
        while !payload.rest().is_empty() {
            next_lane(&mut payload)?;
        }
        let bytes = bytes[..len].into();
        Ok(Self { bytes, identity })
    }

    /// The form to hand to peers.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The worker that it leads to.
    pub fn worker(&self) -> WorkerId {
        self.identity.id
    }

    /// The address of the worker's lane of this name.
    pub(crate) fn lane(&self, name: &str) -> Option<&[u8]> {
        let mut payload = codec::unseal(SEAL, &self.bytes).ok()?;
        Identity::read(&mut payload).ok()?;
        let mut lanes = std::iter::from_fn(|| next_lane(&mut payload).ok());
        lanes.find_map(|(found, address)| (found == name.as_bytes()).then_some(address))
    }
}

fn next_lane<'a>(from: &mut Reader<'a>) -> Result<(&'a [u8], &'a [u8])> {
    let mut field = || from.u16().and_then(|len| from.bytes(len.into()));
    Ok((field()?, field()?))
}

impl AsRef<[u8]> for Address {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// As [`Address::as_bytes`], the secret included.
#[cfg(feature = "serde")]
impl serde::Serialize for Address {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.as_bytes().serialize(to)
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Address {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Self::from_bytes(&Vec::deserialize(from)?).map_err(serde::de::Error::custom)
    }
}
