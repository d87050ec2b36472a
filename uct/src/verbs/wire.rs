//! What the RDMA lanes send besides user data. All of it is read as untrusted.

use super::gid::ip;
use super::port::FULL_MEMBER;
use crate::{Header, MAX_RAILS, WorkerId};
use smallvec::SmallVec;
use std::cmp::Reverse;
use std::net::IpAddr;
use ucs::codec::Reader;
use ucs::{Result, View, ViewMut, error};
use zerocopy::{Immutable, IntoBytes, TryFromBytes, little_endian::U16};

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub(crate) enum Network {
    InfiniBand,
    RoceV1,
    RoceV2,
}

impl Network {
    pub fn name(self) -> &'static str {
        ["InfiniBand", "RoCE v1", "RoCE v2"][self as usize]
    }
}

/// How a port is reached, and what it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct PortAddress {
    pub gid: [u8; 16],
    pub lid: U16,
    pub pkey: U16,
    /// In tenths of a Gb/s.
    pub speed: U16,
    /// A hash of its name. Ports of one name tend to be cabled to one switch.
    pub name: U16,
    pub network: Network,
    /// On RoCE: the bits of its IP subnet or zero, and whether it reaches other subnets.
    pub prefix: u8,
    pub routed: bool,
    /// Whether it is on another NUMA node than its process.
    pub far: bool,
    /// Whether packets need a global route header even within the subnet.
    pub needs_gid: bool,
    /// An `ibv_mtu`.
    pub mtu: u8,
    /// How many reads and atomics it serves at once on one queue pair. Zero if the lane cannot use it.
    pub read_depth: u8,
}

/// How good a port is. Lower is better: not confined to its link, then fast, then InfiniBand.
pub(super) type Class = (bool, Reverse<u16>, bool);

impl PortAddress {
    pub fn mtu_bytes(&self) -> usize {
        128 << self.mtu
    }

    pub(super) fn class(&self) -> Class {
        let link_local = match ip(self.gid) {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        };
        let ethernet = self.network != Network::InfiniBand;
        (ethernet && link_local, Reverse(self.speed.get()), ethernet)
    }

    /// Whether packets between the two cross a router, or why none can pass. Both ends get the same answer.
    pub fn way_to(&self, other: &Self) -> Result<bool> {
        let (ours, theirs) = (ip(self.gid), ip(other.gid));
        let (key, their_key) = (self.pkey.get(), other.pkey.get());
        let prefix = match self.network {
            Network::InfiniBand => 64,
            _ => self.prefix.max(other.prefix).into(),
        };
        let why = if self.read_depth == 0 || other.read_depth == 0 {
            "one of the ports lacks this lane".into()
        } else if self.network != other.network {
            let (ours, theirs) = (self.network.name(), other.network.name());
            format!("{ours} does not reach {theirs}; choose with UCX_NET_DEVICES")
        } else if (key ^ their_key) & !FULL_MEMBER != 0 || (key | their_key) & FULL_MEMBER == 0 {
            format!(
                "the partition key {key:#06x} does not reach {their_key:#06x}; choose with UCX_IB_PKEY"
            )
        } else if ours.is_ipv4() != theirs.is_ipv4() {
            format!(
                "the GID {ours} does not reach {theirs}; choose with UCX_IB_ROCE_SUBNETS or UCX_IB_GID_INDEX"
            )
        } else if crate::inet::share_prefix(ours, theirs, prefix) {
            return Ok(false);
        } else if self.routed && other.routed {
            return Ok(true);
        } else {
            format!("no route joins the subnets of the GIDs {ours} and {theirs}")
        };
        Err(error!(Unreachable, "{why}"))
    }
}

/// What a peer must know of a lane to send to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct LaneAddress {
    pub worker: WorkerId,
    /// At least one, in the order of its fabric.
    pub ports: SmallVec<[PortAddress; MAX_RAILS]>,
    /// How many rails of a link may carry one transfer.
    pub stripes: u8,
    /// How many frames and notifications a link may send before it gets credits back.
    pub window: u16,
    /// The devices' address of a word that peers read, to learn that all they posted before has
    /// taken effect.
    pub beacon: u64,
    pub beacon_key: [u32; MAX_RAILS],
}

impl LaneAddress {
    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend(self.worker.0.to_le_bytes());
        out.extend(self.window.to_le_bytes());
        out.extend(self.beacon.to_le_bytes());
        out.extend([self.stripes, self.ports.len() as u8]);
        for (port, key) in self.ports.iter().zip(self.beacon_key) {
            out.extend(port.as_bytes());
            out.extend(key.to_le_bytes());
        }
    }

    pub fn read(from: &mut Reader<'_>) -> Result<Self> {
        let mut address = Self {
            worker: WorkerId(from.u64()?),
            window: from.u16()?,
            beacon: from.u64()?,
            stripes: from.u8()?,
            ports: SmallVec::new(),
            beacon_key: [0; MAX_RAILS],
        };
        let count = usize::from(from.u8()?);
        for key in address.beacon_key.iter_mut().take(count) {
            address.ports.push(from.layout()?);
            *key = from.u32()?;
        }
        let sound = |port: &PortAddress| (1..=5).contains(&port.mtu);
        let ports_are_sound = (1..=MAX_RAILS).contains(&count) && address.ports.iter().all(sound);
        if address.window == 0 || address.stripes == 0 || !ports_are_sound {
            return Err(error!(Malformed, "the peer's RDMA address makes no sense"));
        }
        Ok(address)
    }
}

/// What a message is for. Any message may return credits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub(crate) enum Purpose {
    /// A frame. It takes a credit.
    Frame,
    /// The notification of the put before it, in its one header word. It takes a credit.
    Notice,
    /// Nothing but credits.
    Credits,
    /// A body for the transport.
    Control,
}

/// The start of a message. On the wire it is little-endian words: one with the purpose, kind, word
/// count and credits; the sender's signature if the transport has one; then the header's words.
pub(crate) struct Prefix {
    pub purpose: Purpose,
    pub credits: u32,
    pub signature: u64,
    pub header: Header,
}

/// Room for the longest prefix.
pub(super) type PrefixBytes = [[u8; 8]; 2 + Header::MAX_WORDS];
static_assertions::const_assert!(
    size_of::<PrefixBytes>() <= super::buffers::BUFFER - super::buffers::SEGMENT
);

impl Prefix {
    /// The length of a prefix with `words` header words.
    #[inline(always)]
    pub const fn len(signed: bool, words: usize) -> usize {
        8 * (1 + signed as usize + words)
    }

    #[inline(always)]
    pub fn write<'a>(&self, signed: bool, out: &'a mut PrefixBytes) -> View<'a> {
        let count = self.header.used().len();
        let first = self.purpose as u64
            | u64::from(self.header.kind) << 8
            | (count as u64) << 16
            | u64::from(self.credits) << 32;
        (out[0], out[1]) = (first.to_le_bytes(), self.signature.to_le_bytes());
        let words = self.header.words.map(u64::to_le_bytes);
        out[1 + usize::from(signed)..][..words.len()].copy_from_slice(&words);
        View::from(out.as_flattened()).take(Self::len(signed, count))
    }

    /// Splits a message into its prefix and its body.
    #[inline(always)]
    pub fn read(signed: bool, message: View<'_>) -> Option<(Self, View<'_>)> {
        let mut bytes = PrefixBytes::default();
        ViewMut::from(bytes.as_flattened_mut()).copy_from(message);
        let [purpose, kind, count, ..] = bytes[0];
        let word = |at: usize| u64::from_le_bytes(bytes[at]);
        let len = Self::len(signed, count.into());
        if usize::from(count) > Header::MAX_WORDS || message.len() < len {
            return None;
        }
        let prefix = Self {
            purpose: Purpose::try_read_from_bytes(&[purpose]).ok()?,
            credits: (word(0) >> 32) as u32,
            signature: word(1),
            header: Header {
                words: std::array::from_fn(|at| word(1 + usize::from(signed) + at)),
                kind,
                count,
            },
        };
        Some((prefix, message.skip(len)))
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// An InfiniBand port of 100 Gb/s.
    pub fn port(name: u16, subnet: u8) -> PortAddress {
        PortAddress {
            gid: [0xfe, 0x80, 0, 0, 0, 0, 0, subnet, 0, 0, 0, 0, 0, 0, 0, 1],
            lid: 4.into(),
            pkey: 0xffff.into(),
            speed: 1000.into(),
            name: name.into(),
            network: Network::InfiniBand,
            prefix: 0,
            routed: false,
            far: false,
            needs_gid: false,
            mtu: 5,
            read_depth: 16,
        }
    }

    pub fn lane(worker: u64, ports: &[PortAddress]) -> LaneAddress {
        LaneAddress {
            worker: WorkerId(worker),
            ports: ports.into(),
            stripes: 2,
            window: 64,
            beacon: 1 << 40,
            beacon_key: std::array::from_fn(|at| u32::from(at < ports.len())),
        }
    }

    #[test]
    fn a_prefix_reads_back_and_a_cut_one_is_refused() {
        for signed in [false, true] {
            let prefix = Prefix {
                purpose: Purpose::Notice,
                credits: 7,
                signature: 9,
                header: Header::new(200, [1, 2, 3, u64::MAX]),
            };
            let mut bytes = PrefixBytes::default();
            let message = prefix.write(signed, &mut bytes);
            let (read, body) = Prefix::read(signed, message).unwrap();
            let first_word = (read.purpose, read.credits, read.header.kind);
            assert_eq!(first_word, (Purpose::Notice, 7, 200));
            assert_eq!((read.header.used(), body.len()), (prefix.header.used(), 0));
            assert!(!signed || read.signature == 9);
            let is_refused = |len| Prefix::read(signed, message.take(len)).is_none();
            assert!((0..message.len()).all(is_refused));
        }
    }

    #[test]
    fn an_address_reads_back_and_a_damaged_one_never_panics() {
        let address = lane(7, &[port(0, 0), port(1, 1)]);
        let mut bytes = Vec::new();
        address.write(&mut bytes);
        let read = |bytes: &[u8]| LaneAddress::read(&mut Reader::new("address", bytes));
        assert_eq!(read(&bytes).unwrap(), address);
        for bit in 0..bytes.len() * 8 {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(read(&bytes[..bit / 8]).is_err());
            let address = read(&damaged).ok();
            assert!(address.is_none_or(|it| it.ports[0].mtu_bytes() <= 4096));
        }
    }
}
