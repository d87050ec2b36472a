//! Keys: what a region's owner tells a peer, and the checks that the peer makes with it.

use super::table::within;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use ucs::codec::{self, Seal};
use ucs::memory::{FileLocation, Mapping, Rights, SharedFile};
use ucs::settings::AtomicMode;
use ucs::{Result, ViewMut, error};
use uct::MemoryKey;

pub(crate) const SEAL: Seal = Seal {
    tag: b'K',
    name: "remote key",
};
const DEVICE_ATOMICS: u8 = 1;
const HAS_FILE: u8 = 2;
const HAS_DEVICE_KEY: u8 = 4;
const HAS_FACTS: u8 = 8;

/// Where library memory lies in its shared file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SharedPart {
    pub file: FileLocation,
    pub offset: usize,
}

/// The contents of a key.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Description {
    /// Random and never reused, so it is the region's generation too.
    pub region: u64,
    pub base: u64,
    pub len: usize,
    pub rights: Rights,
    pub atomics: AtomicMode,
    pub shared: Option<SharedPart>,
    pub device: Option<MemoryKey>,
    /// Where the owner keeps the region's [facts](super::table::Facts), if its process may be read.
    pub facts: Option<NonZeroU64>,
}

impl Description {
    pub fn pack(&self) -> Vec<u8> {
        let flag = |set: bool, bit: u8| if set { bit } else { 0 };
        let flags = flag(self.atomics == AtomicMode::Device, DEVICE_ATOMICS)
            | flag(self.shared.is_some(), HAS_FILE)
            | flag(self.device.is_some(), HAS_DEVICE_KEY)
            | flag(self.facts.is_some(), HAS_FACTS);
        let mut out = vec![flags, self.rights.bits()];
        let words = |words: [u64; 3]| words.into_iter().flat_map(u64::to_le_bytes);
        out.extend(words([self.region, self.base, self.len as u64]));
        if let Some(SharedPart { file, offset }) = self.shared {
            out.extend([file.pid, file.fd].map(u32::to_le_bytes).as_flattened());
            out.extend(words([file.inode.0, file.inode.1, offset as u64]));
        }
        self.device.inspect(|key| key.write(&mut out));
        out.extend(self.facts.iter().flat_map(|at| at.get().to_le_bytes()));
        codec::seal(SEAL, &out).expect("a key is far below 64 KiB")
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let mut from = codec::unseal(SEAL, bytes)?;
        let (flags, rights) = (from.u8()?, Rights::from_bits_truncate(from.u8()?));
        let (region, base, len) = (from.u64()?, from.u64()?, from.u64()?);
        if base.checked_add(len).is_none() {
            return Err(error!(
                Malformed,
                "the remote key's range passes the end of memory"
            ));
        }
        let mut shared = None;
        if flags & HAS_FILE != 0 {
            let (pid, fd, inode) = (from.u32()?, from.u32()?, (from.u64()?, from.u64()?));
            let (file, offset) = (FileLocation { pid, fd, inode }, from.u64()? as usize);
            shared = Some(SharedPart { file, offset });
        }
        let device = (flags & HAS_DEVICE_KEY != 0).then(|| MemoryKey::read(&mut from));
        let facts = (flags & HAS_FACTS != 0).then(|| from.u64());
        Ok(Self {
            region,
            base,
            len: len as usize,
            rights,
            atomics: match flags & DEVICE_ATOMICS {
                0 => AtomicMode::Cpu,
                _ => AtomicMode::Device,
            },
            shared,
            device: device.transpose()?,
            facts: facts.transpose()?.and_then(NonZeroU64::new),
        })
    }

    /// Where the key's range ends in the region's file.
    fn end(&self) -> Result<usize> {
        // Equal alignment on both sides lets one check of an atomic's address serve both.
        let aligned = |at: usize| at >= 4096 && (at as u64 ^ self.base).is_multiple_of(4096);
        let part = self.shared.filter(|part| aligned(part.offset));
        let end = part.and_then(|part| part.offset.checked_add(self.len));
        end.ok_or_else(|| error!(Malformed, "the remote key lies outside its file"))
    }

    /// Whether `mapping` is of the key's region, which still stands, and holds its range.
    pub fn is_served_by(&self, mapping: &Mapping) -> bool {
        let bytes = mapping.view().view();
        self.end().is_ok_and(|end| end <= bytes.len())
            && bytes.take(8).to_vec() == self.region.to_ne_bytes()
    }

    /// Maps the region's file from its head page to the end of the key's range, and up to as far
    /// again for the keys to come.
    pub fn map(&self, file: &SharedFile) -> Result<Mapping> {
        let end = self.end()?;
        let mapping = file.map(0, end.saturating_mul(2).min(file.size()).max(end), None)?;
        let stale = || error!(StaleKey, "the key's region has been unmapped");
        self.is_served_by(&mapping)
            .then_some(mapping)
            .ok_or_else(stale)
    }
}

/// A peer's library memory, once it is mapped here. Requests share it with their key.
pub(crate) type Mapped = Arc<OnceLock<Mapping>>;

/// An unpacked key. Operations name a place by its address in the owner's process.
#[derive(Debug)]
pub struct Key {
    pub(crate) description: Description,
    /// For a read, a write and an atomic: one more than the size if `start` and `head` may be used
    /// for it, and otherwise zero.
    ends_below: [AtomicUsize; 3],
    /// The same for a device.
    device_ends_below: [usize; 3],
    is_direct: AtomicBool,
    start: AtomicPtr<u8>,
    head: AtomicPtr<AtomicU64>,
    pub(crate) mapped: Option<Mapped>,
    /// Whether the owner has been asked for the file.
    pub(crate) asked: AtomicBool,
}

impl Clone for Key {
    fn clone(&self) -> Self {
        let key = Self {
            mapped: self.mapped.clone(),
            asked: self.asked.load(Ordering::Relaxed).into(),
            ..Self::new(self.description)
        };
        if self.is_direct() {
            key.go_direct();
        }
        key
    }
}

impl Key {
    const RIGHTS: [Rights; 3] = [Rights::READ, Rights::WRITE, Rights::ATOMIC];

    pub(crate) fn new(description: Description) -> Self {
        let device_end = |right| {
            let is_its = right != Rights::ATOMIC || description.atomics == AtomicMode::Device;
            let allowed =
                is_its && description.device.is_some() && description.rights.contains(right);
            description.len.saturating_add(1) * usize::from(allowed)
        };
        Self {
            description,
            device_ends_below: Self::RIGHTS.map(device_end),
            ends_below: Default::default(),
            is_direct: AtomicBool::new(false),
            start: AtomicPtr::default(),
            head: AtomicPtr::default(),
            mapped: description.shared.map(|_| Mapped::default()),
            asked: AtomicBool::new(false),
        }
    }

    /// The number of its region, which no other region has.
    pub fn region(&self) -> u64 {
        self.description.region
    }

    /// The address of the first byte, in the owner's process.
    #[inline]
    pub fn base(&self) -> u64 {
        self.description.base
    }

    /// How many bytes it opens.
    #[inline]
    pub fn size(&self) -> usize {
        self.description.len
    }

    /// What it allows.
    pub fn rights(&self) -> Rights {
        self.description.rights
    }

    /// Where `address` is mapped in this process for as long as the key lives, if it is.
    pub fn local_pointer(&self, address: u64) -> Option<*mut u8> {
        let offset = within(self.base(), self.size(), address, 0)?;
        let (mapping, part) = (self.mapped.as_ref()?.get()?, self.description.shared?);
        Some(mapping.as_ptr().wrapping_add(part.offset + offset))
    }

    /// Whether the owner has been asked for the region's file, and that has not come.
    pub fn awaits_mapping(&self) -> bool {
        self.asked.load(Ordering::Relaxed) && self.local_pointer(self.base()).is_none()
    }

    /// Whether its region is mapped in this process.
    #[inline(always)]
    pub fn is_direct(&self) -> bool {
        self.is_direct.load(Ordering::Acquire)
    }

    /// Whether its region's atomics belong to a device.
    #[inline(always)]
    pub fn has_device_atomics(&self) -> bool {
        self.description.atomics == AtomicMode::Device
    }

    /// Starts using the mapping if it has come, and says whether that happened now.
    pub(crate) fn go_direct(&self) -> bool {
        let mapping = self.mapped.as_ref().and_then(|cell| cell.get());
        let Some((mapping, part)) = mapping.zip(self.description.shared) else {
            return false;
        };
        let mut rights = self.rights();
        if self.description.atomics != AtomicMode::Cpu {
            rights.remove(Rights::ATOMIC);
        }
        let start = mapping.as_ptr().wrapping_add(part.offset);
        self.start.store(start, Ordering::Relaxed);
        self.head.store(mapping.as_ptr().cast(), Ordering::Relaxed);
        // Release: pairs with the loads in `direct` and `is_direct`.
        for (end, right) in self.ends_below.iter().zip(Self::RIGHTS) {
            let below = rights.contains(right).then(|| self.size() + 1);
            end.store(below.unwrap_or(0), Ordering::Release);
        }
        !self.is_direct.swap(true, Ordering::Release)
    }

    /// The bytes themselves, if they are mapped, in bounds, allowed and still a region.
    #[inline(always)]
    pub(crate) fn direct(&self, address: u64, len: usize, right: Rights) -> Option<ViewMut<'_>> {
        let offset = address.wrapping_sub(self.base()) as usize;
        let end = &self.ends_below[Self::RIGHTS.iter().position(|known| *known == right)?];
        (end.load(Ordering::Acquire).saturating_sub(offset) > len).then_some(())?;
        // SAFETY: the end was set after both pointers, into a mapping that `self.mapped` keeps,
        // that starts with the aligned head word and that holds the key's whole range.
        unsafe {
            let live = (*self.head.load(Ordering::Relaxed)).load(Ordering::Relaxed) != 0;
            live.then(|| ViewMut::from_raw(self.start.load(Ordering::Relaxed).add(offset), len))
        }
    }

    /// Whether it has a part for a device, and no mapping.
    #[inline(always)]
    pub fn is_for_device(&self) -> bool {
        self.description.device.is_some() && !self.is_direct()
    }

    /// Its part for a device, if the access is a device's, in bounds and allowed.
    #[inline(always)]
    pub(crate) fn on_device(&self, address: u64, len: usize, right: Rights) -> Option<&MemoryKey> {
        let offset = address.wrapping_sub(self.base()) as usize;
        let end = self.device_ends_below[Self::RIGHTS.iter().position(|known| *known == right)?];
        // SAFETY: an end is zero unless there is that part.
        (offset.checked_add(len)? < end)
            .then(|| unsafe { self.description.device.as_ref().unwrap_unchecked() })
    }

    /// Whether [`Key::check`] would pass.
    #[inline(always)]
    pub(crate) fn allows(&self, address: u64, len: usize, right: Rights) -> bool {
        within(self.base(), self.size(), address, len).is_some() && self.rights().contains(right)
    }

    /// Checks an access against the key.
    #[inline]
    pub(crate) fn check(&self, address: u64, len: usize, right: Rights) -> Result<()> {
        let (base, size, rights) = (self.base(), self.size(), self.rights());
        if within(base, size, address, len).is_none() {
            let offset = address.wrapping_sub(base) as i64;
            return Err(error!(
                OutOfBounds,
                "{len} bytes at offset {offset} lie outside the key's {size} bytes"
            ));
        }
        if !rights.contains(right) {
            return Err(error!(
                PermissionDenied,
                "the access needs {right:?}, but the key has only {rights:?}"
            ));
        }
        Ok(())
    }
}
