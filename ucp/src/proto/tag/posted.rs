//! The posted receives of a worker, oldest first.
//!
//! A message looks at the first few. If there are more, they are indexed, each once, and it looks
//! there under every mask in use. So a match in any order costs the same however many receives wait.
//!
//! The queue is a ring of pointers. All of them lead into `blocks`, whose entries are reached in no
//! other way, never move, and last as long as the queue.

use crate::memory::buffer::Buffer;
use crate::request::{Completion, ReceiveId};
use foldhash::HashMap;
use std::num::NonZeroU64;
use std::ptr::NonNull;
use ucs::list::Chains;
use ucs::slab::Handle;

/// How many are looked at without the index.
const NEAR: usize = 16;

/// Where a message goes, and who hears of it.
#[derive(Clone, Copy)]
pub(super) struct Receive {
    pub buffer: Buffer,
    pub cell: Option<NonNull<Completion>>,
}

struct Entry {
    /// A spare entry has the next spare one here, and no `previous`. Either may be null only then.
    next: *mut Entry,
    previous: *mut Entry,
    tag: u64,
    mask: u64,
    receive: Receive,
    /// Its age among the indexed ones, which are older than all the others.
    indexed: Option<NonZeroU64>,
    /// Its place in the blocks.
    number: Handle,
}

pub(super) struct Posted {
    /// Both ends of the ring. Its mask fits every tag, which ends a search.
    end: *mut Entry,
    spare: *mut Entry,
    /// Each is twice as long as the last, and its length is the number of its first entry.
    blocks: Vec<Vec<Entry>>,
    /// By mask and the tag under it, and how many receives in there have each mask.
    index: Chains<(u64, u64)>,
    masks: HashMap<u64, usize>,
    clock: u64,
}

fn entry(number: usize) -> Entry {
    let (null, receive) = (
        std::ptr::null_mut(),
        Receive {
            buffer: Buffer::EMPTY,
            cell: None,
        },
    );
    let number = Handle::from_bits(number as u64);
    Entry {
        next: null,
        previous: null,
        tag: 0,
        mask: 0,
        receive,
        indexed: None,
        number,
    }
}

impl Default for Posted {
    fn default() -> Self {
        let mut first = vec![entry(1)];
        let end = first.as_mut_ptr();
        // SAFETY: it is the one entry of that block.
        unsafe { ((*end).next, (*end).previous) = (end, end) };
        Self {
            end,
            spare: std::ptr::null_mut(),
            blocks: vec![first],
            index: Chains::default(),
            masks: HashMap::default(),
            clock: 0,
        }
    }
}

impl Posted {
    /// Posts a receive, unless [`Posted::grow`] must come first.
    #[inline(always)]
    pub fn post(&mut self, tag: u64, mask: u64, buffer: Buffer) -> Option<ReceiveId> {
        let (id, end) = (NonNull::new(self.spare)?, self.end);
        // SAFETY: nothing else uses a spare entry, and the others are in the ring.
        unsafe {
            let (new, last) = (&mut *id.as_ptr(), (*end).previous);
            self.spare = new.next;
            (new.next, new.previous, new.tag, new.mask) = (end, last, tag, mask);
            new.receive = Receive { buffer, cell: None };
            ((*last).next, (*end).previous) = (id.as_ptr(), id.as_ptr());
        }
        Some(ReceiveId(id.cast()))
    }

    /// Makes more entries, unless there is no memory.
    #[cold]
    pub fn grow(&mut self) -> Option<()> {
        let (mut block, len) = (Vec::new(), 1 << self.blocks.len());
        block.try_reserve_exact(len).ok()?;
        block.extend((len..2 * len).map(entry));
        for new in (0..len)
            .rev()
            .map(|index| block.as_mut_ptr().wrapping_add(index))
        {
            // SAFETY: it lies in the block.
            unsafe { (*new).next = std::mem::replace(&mut self.spare, new) };
        }
        self.blocks.push(block);
        Some(())
    }

    /// The first of the oldest few that takes `tag`, or the ring's end if all have been seen.
    #[inline(always)]
    fn scan(&self, tag: u64) -> Option<*mut Entry> {
        // SAFETY: a ring leads only to its members.
        unsafe {
            let (mut at, mut left) = ((*self.end).next, NEAR);
            while ((*at).tag ^ tag) & (*at).mask != 0 {
                (at, left) = ((*at).next, left.checked_sub(1)?);
            }
            Some(at)
        }
    }

    /// The oldest receive that takes `tag`, if that needs nothing of the index.
    #[inline(always)]
    pub fn find_near(&mut self, tag: u64) -> Option<Found<'_>> {
        // SAFETY: it is in the ring.
        let near = |&entry: &*mut Entry| entry != self.end && unsafe { (*entry).indexed }.is_none();
        self.scan(tag).filter(near).map(|entry| Found {
            posted: self,
            entry,
        })
    }

    /// Removes the oldest receive that takes `tag`.
    #[inline(always)]
    pub fn take(&mut self, tag: u64) -> Option<Receive> {
        let entry = self.scan(tag).or_else(|| self.search(tag))?;
        (entry != self.end).then(|| self.remove(entry))
    }

    #[inline(never)]
    fn search(&mut self, tag: u64) -> Option<*mut Entry> {
        // SAFETY: a ring leads only to its members, and the index holds the numbers of some.
        unsafe {
            let mut at = self.end;
            while (*at).previous != self.end && (*(*at).previous).indexed.is_none() {
                at = (*at).previous;
            }
            while at != self.end {
                self.clock += 1;
                let new = &mut *at;
                (new.indexed, at) = (NonZeroU64::new(self.clock), new.next);
                self.index.push((new.mask, new.tag & new.mask), new.number);
                *self.masks.entry(new.mask).or_default() += 1;
            }
            let firsts = self
                .masks
                .keys()
                .filter_map(|&mask| self.index.first((mask, tag & mask)));
            let entries = firsts.map(|id| {
                let block = &mut self.blocks[id.index().ilog2() as usize];
                block.as_mut_ptr().add(id.index() - block.len())
            });
            entries.min_by_key(|&entry| (*entry).indexed)
        }
    }

    #[inline(always)]
    fn remove(&mut self, entry: *mut Entry) -> Receive {
        // SAFETY: our callers have found it in the ring.
        let Entry {
            tag,
            mask,
            indexed,
            number,
            ..
        } = unsafe { &mut *entry };
        if indexed.take().is_some() {
            self.unindex(*tag, *mask, *number);
        }
        let found = Found {
            posted: self,
            entry,
        };
        let receive = *found.receive();
        found.remove();
        receive
    }

    #[inline(never)]
    fn unindex(&mut self, tag: u64, mask: u64, number: Handle) {
        self.index.unlink((mask, tag & mask), number);
        let count = self.masks.entry(mask).or_insert(1);
        *count -= 1;
        if *count == 0 {
            self.masks.remove(&mask);
            // Going through a map costs as much as it has ever held.
            self.masks.shrink_to(4 * self.masks.len() + 4);
        }
    }

    /// The receive that `id` names, if that is still posted and writes `cell`.
    ///
    /// # Safety
    /// For this and the next: this queue gave the id.
    #[inline(always)]
    pub unsafe fn get(
        &mut self,
        id: ReceiveId,
        cell: Option<NonNull<Completion>>,
    ) -> Option<&mut Receive> {
        // SAFETY: the caller's promise.
        let entry = unsafe { id.0.cast::<Entry>().as_mut() };
        (!entry.previous.is_null() && entry.receive.cell == cell).then_some(&mut entry.receive)
    }

    /// Removes that receive.
    pub unsafe fn withdraw(&mut self, id: ReceiveId, cell: NonNull<Completion>) -> Option<Receive> {
        // SAFETY: the caller's promise.
        unsafe { self.get(id, Some(cell)) }?;
        Some(self.remove(id.0.cast().as_ptr()))
    }

    fn entries(&self) -> impl Iterator<Item = *mut Entry> {
        // SAFETY: a ring leads only to its members.
        let next = |&at: &*mut Entry| Some(unsafe { (*at).next }).filter(|&next| next != self.end);
        std::iter::successors(Some(self.end), next).skip(1)
    }

    pub fn count(&self) -> usize {
        self.entries().count()
    }

    /// Removes every receive. No more can be posted without [`Posted::grow`].
    pub fn clear(&mut self) -> Vec<Receive> {
        let all = Vec::from_iter(self.entries())
            .into_iter()
            .map(|entry| self.remove(entry))
            .collect();
        self.spare = std::ptr::null_mut();
        all
    }

    pub fn is_empty(&self) -> bool {
        // SAFETY: the end is in the ring.
        unsafe { (*self.end).next == self.end }
    }
}

/// A receive that is in the ring and not in the index.
pub(super) struct Found<'a> {
    posted: &'a mut Posted,
    entry: *mut Entry,
}

impl Found<'_> {
    #[inline(always)]
    pub fn receive(&self) -> &Receive {
        // SAFETY: the queue is borrowed.
        unsafe { &(*self.entry).receive }
    }

    /// Takes it out of the queue, and says whether any is left.
    #[inline(always)]
    pub fn remove(self) -> bool {
        let Self { posted, entry } = self;
        // SAFETY: a ring leads only to its members.
        unsafe {
            let (before, after) = ((*entry).previous, (*entry).next);
            ((*before).next, (*after).previous) = (after, before);
            ((*entry).previous, (*entry).next) = (
                std::ptr::null_mut(),
                std::mem::replace(&mut posted.spare, entry),
            );
            before != after
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_message_meets_the_oldest_receive_that_it_fits() {
        let mut random = fastrand::Rng::with_seed(12);
        let (mut posted, mut model) = (
            Posted::default(),
            Vec::<(u64, u64, usize, ReceiveId)>::new(),
        );
        let cell = NonNull::dangling();
        for name in 0..20_000 {
            // The queue grows far beyond the part that is scanned, and drains again.
            let (tag, filling) = (random.u64(..64), name / 500 % 2 == 0);
            match random.u8(..10) {
                0 if !model.is_empty() => {
                    let (.., name, id) = model.remove(random.usize(..model.len()));
                    // SAFETY: the id is this queue's.
                    let [first, again] = [(); 2].map(|()| unsafe { posted.withdraw(id, cell) });
                    assert_eq!(
                        [first, again].map(|taken| Some(taken?.buffer.len())),
                        [Some(name), None]
                    );
                }
                turn if (turn < 8) == filling => {
                    let mask = [!0, !0, !0, !1, 0x3c, 0x2f][random.usize(..6)];
                    // SAFETY: nothing is written there.
                    let buffer = unsafe { Buffer::flat(std::ptr::null(), name) };
                    let id = posted
                        .post(tag, mask, buffer)
                        .or_else(|| posted.grow().and_then(|()| posted.post(tag, mask, buffer)));
                    // SAFETY: the id is this queue's.
                    unsafe { posted.get(id.unwrap(), None) }.unwrap().cell = Some(cell);
                    model.push((tag, mask, name, id.unwrap()));
                }
                _ => {
                    let oldest = model
                        .iter()
                        .position(|&(its, mask, ..)| (its ^ tag) & mask == 0);
                    assert_eq!(
                        posted.take(tag).map(|taken| taken.buffer.len()),
                        oldest.map(|at| model.remove(at).2)
                    );
                }
            }
            assert_eq!(posted.count(), model.len());
        }
        assert!(posted.clock > 1000, "the index was hardly used");
    }
}
