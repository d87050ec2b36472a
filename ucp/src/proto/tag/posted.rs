//! The posted receives of a worker, hashed by the bits of their tag that count.
//!
//! A message looks into one bucket for each mask in use, and takes the oldest receive that it finds.
//! So a match costs the same in any order, however many receives wait.

use crate::memory::buffer::Buffer;
use crate::request::Completion;
use std::ptr::NonNull;
use ucs::list::{Links, List};
use ucs::slab::{Handle, Slab};

/// How many masks are remembered while no receive has them.
const IDLE_MASKS: usize = 4;

/// Where a message goes, and who hears of it.
#[derive(Clone, Copy)]
pub(crate) struct Receive {
    pub buffer: Buffer,
    pub cell: Option<NonNull<Completion>>,
}

struct Entry {
    /// The tag, under the mask.
    bits: u64,
    mask: u64,
    /// When it was posted.
    stamp: u64,
    receive: Receive,
}

pub(super) struct Posted {
    entries: Slab<Entry>,
    /// A power of two of them, and no fewer than entries. Each is oldest first.
    buckets: Vec<List>,
    links: Links,
    /// Each mask, with how many receives have it.
    masks: Vec<(u64, usize)>,
    clock: u64,
}

impl Default for Posted {
    fn default() -> Self {
        Self {
            entries: Slab::default(),
            buckets: vec![List::default(); 64],
            links: Links::default(),
            masks: Vec::new(),
            clock: 0,
        }
    }
}

impl Posted {
    /// The top bits of the product, on which every bit of a tag bears, scaled to the table.
    #[inline(always)]
    fn bucket(&self, bits: u64) -> usize {
        let hash = bits.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((u128::from(hash) * self.buckets.len() as u128) >> 64) as usize
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Posts a receive, unless there is no memory for it.
    #[inline(always)]
    pub fn post(&mut self, tag: u64, mask: u64, receive: Receive) -> Option<Handle> {
        if !self.entries.has_spare() {
            self.grow()?;
        }
        self.clock += 1;
        let (bits, stamp) = (tag & mask, self.clock);
        let id = self.entries.insert(Entry {
            bits,
            mask,
            stamp,
            receive,
        });
        let bucket = self.bucket(bits);
        self.links.push(&mut self.buckets[bucket], id);
        match self.masks.iter_mut().find(|(known, _)| *known == mask) {
            Some((_, count)) => *count += 1,
            None => self.masks.push((mask, 1)),
        }
        Some(id)
    }

    #[cold]
    fn grow(&mut self) -> Option<()> {
        self.entries.try_reserve().then_some(())?;
        if self.entries.len() >= self.buckets.len() {
            let (mut buckets, len) = (Vec::new(), 2 * self.buckets.len());
            buckets.try_reserve_exact(len).ok()?;
            buckets.resize(len, List::default());
            // Each bucket splits in two, which keeps its order.
            for mut old in std::mem::replace(&mut self.buckets, buckets) {
                while let Some(id) = old.first() {
                    self.links.unlink(&mut old, id);
                    let bucket = self.bucket(self.entries.get(id)?.bits);
                    self.links.push(&mut self.buckets[bucket], id);
                }
            }
        }
        Some(())
    }

    /// Removes the oldest receive that takes `tag`.
    #[inline(always)]
    pub fn take(&mut self, tag: u64) -> Option<Receive> {
        let (mut oldest, mut stamp) = (Handle::NONE, u64::MAX);
        for &(mask, _) in self.masks.iter().filter(|(_, count)| *count > 0) {
            let mut id = self.buckets[self.bucket(tag & mask)]
                .first()
                .unwrap_or(Handle::NONE);
            while let Some(entry) = self.entries.get(id).filter(|entry| entry.stamp < stamp) {
                if entry.bits == tag & mask && entry.mask == mask {
                    (oldest, stamp) = (id, entry.stamp);
                    break;
                }
                id = self.links.after(id);
            }
        }
        self.remove(oldest)
    }

    #[inline(always)]
    pub fn remove(&mut self, id: Handle) -> Option<Receive> {
        let Entry {
            bits,
            mask,
            receive,
            ..
        } = self.entries.remove(id)?;
        let bucket = self.bucket(bits);
        self.links.unlink(&mut self.buckets[bucket], id);
        let at = self.masks.iter().position(|(known, _)| *known == mask)?;
        self.masks[at].1 -= 1;
        if self.masks.len() > IDLE_MASKS && self.masks[at].1 == 0 {
            self.masks.swap_remove(at);
        }
        Some(receive)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: Handle) -> Option<&mut Receive> {
        self.entries.get_mut(id).map(|entry| &mut entry.receive)
    }

    pub fn all(&self) -> impl Iterator<Item = Handle> {
        self.entries.iter().map(|(id, _)| id)
    }
}
