//! What the RDMA lanes send besides user data. All of it is read as untrusted.

use super::gid::ip;
use super::port::FULL_MEMBER;
use crate::{Header, MAX_RAILS, WorkerId};
use smallvec::SmallVec;
use std::cmp::Reverse;
use std::net::IpAddr;
use ucs::codec::Reader;
use ucs::{Result, View, error};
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
    /// The widths of the masked atomics that its first port serves.
    pub masked_widths: u8,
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
        out.extend([self.stripes, self.masked_widths, self.ports.len() as u8]);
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
            masked_widths: from.u8()?,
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

/// A message's immediate value, which takes none of the room that a completion has for its bytes.
/// From the lowest bit up it has the purpose (2 bits), the number of header words (6), the frame's
/// kind (8) and the credits that it returns (16).
#[derive(Clone, Copy)]
pub(crate) struct Label(pub u32);

impl Label {
    #[inline(always)]
    pub fn new(purpose: Purpose, header: &Header, credits: u16) -> Self {
        let form = purpose as u32 | (header.used().len() as u32) << 2;
        Self(form | u32::from(header.kind) << 8 | u32::from(credits) << 16)
    }

    #[inline(always)]
    pub fn purpose(self) -> Purpose {
        match self.0 & 3 {
            0 => Purpose::Frame,
            1 => Purpose::Notice,
            2 => Purpose::Credits,
            _ => Purpose::Control,
        }
    }

    #[inline(always)]
    pub fn kind(self) -> u8 {
        (self.0 >> 8) as u8
    }

    #[inline(always)]
    pub fn credits(self) -> u16 {
        (self.0 >> 16) as u16
    }

    /// Whether it is of a frame whose header has one word.
    #[inline(always)]
    pub fn is_word(self) -> bool {
        self.0 as u8 == Self::new(Purpose::Frame, &Header::new(0, [0]), 0).0 as u8
    }

    /// Splits what follows a message's signature into its header and its body.
    pub fn read(self, mut rest: View<'_>) -> Option<(Header, View<'_>)> {
        let mut header = Header::new(self.kind(), []);
        header.count = self.0 as u8 >> 2;
        for word in header.words.get_mut(..header.count.into())? {
            (*word, rest) = split_word(rest)?;
        }
        Some((header, rest))
    }
}

/// The first word of a message, and the rest.
#[inline(always)]
pub(crate) fn split_word(message: View<'_>) -> Option<(u64, View<'_>)> {
    // SAFETY: the view is readable, and long enough.
    let first = || unsafe { message.as_ptr().cast::<u64>().read_unaligned() };
    (message.len() >= 8).then(|| (u64::from_le(first()), message.skip(8)))
}

/// The start of a message, in little-endian words: the sender's signature if the transport has
/// one, and then the header's words.
#[derive(Clone, Copy)]
pub(crate) struct Prefix<'a> {
    pub signature: Option<u64>,
    pub words: &'a [u64],
}
static_assertions::const_assert!(
    Prefix::len_of(true, Header::MAX_WORDS) <= super::buffers::BUFFER - super::buffers::SEGMENT
);

impl Prefix<'_> {
    pub const NONE: Self = Self {
        signature: None,
        words: &[],
    };

    /// The length of a prefix with `words` header words.
    #[inline(always)]
    pub const fn len_of(signed: bool, words: usize) -> usize {
        8 * (signed as usize + words)
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        Self::len_of(self.signature.is_some(), self.words.len())
    }

    /// # Safety
    /// `to` is writable for its length.
    #[inline(always)]
    pub unsafe fn write(self, to: *mut u8) {
        let (to, signed) = (to.cast::<u64>(), usize::from(self.signature.is_some()));
        // SAFETY: the caller's promise.
        let put = |at, word: u64| unsafe { to.add(at).write_unaligned(word.to_le()) };
        self.signature.inspect(|&word| put(0, word));
        for at in 0..Header::MAX_WORDS {
            self.words.get(at).inspect(|&&word| put(signed + at, word));
        }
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
            masked_widths: 8,
            window: 64,
            beacon: 1 << 40,
            beacon_key: std::array::from_fn(|at| u32::from(at < ports.len())),
        }
    }

    #[test]
    fn a_prefix_reads_back_and_a_cut_one_is_refused() {
        let header = Header::new(200, [1, 2, 3, u64::MAX]);
        let (signature, words, mut bytes) = (Some(9), header.used(), [0; 40]);
        // SAFETY: there is room for five words.
        unsafe { Prefix { signature, words }.write(bytes.as_mut_ptr()) };
        let label = Label::new(Purpose::Notice, &header, 7);
        let (signature, rest) = split_word(bytes[..].into()).unwrap();
        let (read, body) = label.read(rest).unwrap();
        assert_eq!((label.purpose(), label.credits()), (Purpose::Notice, 7));
        assert_eq!((signature, read.kind, read.used()), (9, 200, words));
        assert!(body.is_empty() && (0..32).all(|len| label.read(rest.take(len)).is_none()));
        assert!(Label(5 << 2).read(bytes[..].into()).is_none());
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
