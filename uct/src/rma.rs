//! The arguments of operations that a device performs on a peer's memory.

use crate::Link;
use ucs::Result;
use ucs::codec::Reader;

/// The most devices that one link spans.
pub const MAX_RAILS: usize = 4;

/// Opens a registration to the devices of its domain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryKey {
    /// One value for each device, in the domain's order.
    pub rails: [u32; MAX_RAILS],
    /// What a lane adds to an address in the registration, modulo 2⁶⁴, to name it to the devices.
    /// It keeps an old key from opening new memory on a device that gives out its values again.
    pub shift: u64,
}

impl MemoryKey {
    /// Appends its wire form.
    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend(self.rails.map(u32::to_le_bytes).as_flattened());
        out.extend(self.shift.to_le_bytes());
    }

    /// Reads its wire form.
    pub fn read(from: &mut Reader<'_>) -> Result<Self> {
        let mut rails = [0; MAX_RAILS];
        for value in &mut rails {
            *value = from.u32()?;
        }
        let shift = from.u64()?;
        Ok(Self { rails, shift })
    }
}

/// A place in a peer's registered memory, and the way there.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// The peer.
    pub link: Link,
    /// Which of the link's rails to use.
    pub rail: usize,
    /// The address in the peer's process.
    pub address: u64,
    /// The [`remote_key`](crate::Registration::remote_key) of the peer's registration.
    pub key: MemoryKey,
}

impl Target {
    /// A place that is reached by a link's first rail.
    #[inline(always)]
    pub fn first_rail(link: Link, address: u64, key: &MemoryKey) -> Self {
        Self {
            link,
            rail: 0,
            address,
            key: *key,
        }
    }
}

/// The caller's name for an operation, handed back when it completes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Token(pub u64, pub u64);

/// An operand of up to 32 bytes: 64-bit words in memory order, each in host byte order.
pub type Wide = [u64; 4];

/// An atomic that a device performs. Each fetches the old value, in host byte order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic {
    /// Adds to a 64-bit word.
    Add(u64),
    /// Replaces a 64-bit word if it equals `compare`.
    CompareSwap {
        /// The value expected.
        compare: u64,
        /// The new value.
        swap: u64,
    },
    /// If the bits under `compare_mask` equal `compare`'s, replaces those under `swap_mask`.
    MaskedCompareSwap {
        /// 8, 16 or 32 bytes.
        width: usize,
        /// The bits expected.
        compare: Wide,
        /// The bits that are compared.
        compare_mask: Wide,
        /// The new bits.
        swap: Wide,
        /// The bits that are replaced.
        swap_mask: Wide,
    },
    /// Adds fields that do not carry into each other. The first word is the least significant.
    MaskedAdd {
        /// 8, 16 or 32 bytes.
        width: usize,
        /// What is added.
        addend: Wide,
        /// A set bit is the top of a field: its carry is dropped.
        boundaries: Wide,
    },
}

impl Atomic {
    /// How many bytes it acts on, and must be aligned to.
    pub fn width(&self) -> usize {
        match *self {
            Self::Add(_) | Self::CompareSwap { .. } => 8,
            Self::MaskedCompareSwap { width, .. } | Self::MaskedAdd { width, .. } => width,
        }
    }

    /// Whether it needs [`Caps::masked_widths`](crate::Caps::masked_widths). Any device with atomics has the others.
    #[inline(always)]
    pub fn is_masked(&self) -> bool {
        !matches!(self, Self::Add(_) | Self::CompareSwap { .. })
    }

    /// The value that it leaves where `old` was. Words beyond its width stay as they are.
    pub fn apply(&self, old: Wide) -> Wide {
        let (mut new, words) = (old, 0..(self.width() / 8).min(old.len()));
        match self {
            Self::Add(addend) => new[0] = old[0].wrapping_add(*addend),
            Self::CompareSwap { compare, swap } if old[0] == *compare => new[0] = *swap,
            Self::CompareSwap { .. } => {}
            Self::MaskedCompareSwap {
                compare,
                compare_mask,
                swap,
                swap_mask,
                ..
            } => {
                let matches = |i: usize| (old[i] ^ compare[i]) & compare_mask[i] == 0;
                if words.clone().all(matches) {
                    words.for_each(|i| new[i] = old[i] & !swap_mask[i] | swap[i] & swap_mask[i]);
                }
            }
            Self::MaskedAdd {
                addend, boundaries, ..
            } => {
                let mut carry = 0;
                for i in words {
                    // With each field's top bit cleared nothing carries out of it; that bit's
                    // own sum is then an exclusive or.
                    let top = boundaries[i];
                    let sum = u128::from(old[i] & !top) + u128::from(addend[i] & !top) + carry;
                    new[i] = sum as u64 ^ (old[i] ^ addend[i]) & top;
                    carry = sum >> 64;
                }
            }
        }
        new
    }
}
