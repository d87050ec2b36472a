//! Regions: memory that peers may access, and that the owner therefore never sees as a slice.

use super::key::{Description, SharedPart};
use super::registrar::Registrar;
use super::table::{Entry, Facts, seal, within};
use crate::plan::Memory;
use crate::process::warn_once;
use parking_lot::Mutex;
use std::any::Any;
use std::num::NonZeroU64;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering, fence};
use ucs::memory::{Mapping, Rights, SharedFile, page_size};
use ucs::settings::AtomicMode;
use ucs::{Result, View, ViewMut, error};
use uct::Registration;

/// How a region is made. The default gives peers every right.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RegionOptions {
    rights: Rights,
    atomics: Option<AtomicMode>,
    address: Option<usize>,
}

impl Default for RegionOptions {
    fn default() -> Self {
        Self {
            rights: Rights::all(),
            atomics: None,
            address: None,
        }
    }
}

impl RegionOptions {
    /// What peers may do.
    pub fn rights(self, rights: Rights) -> Self {
        Self { rights, ..self }
    }

    /// Who performs its atomics, instead of `UCX_ATOMIC_MODE`.
    pub fn atomics(self, mode: AtomicMode) -> Self {
        let atomics = Some(mode);
        Self { atomics, ..self }
    }

    /// Where an allocation must start: a free, page-aligned address.
    pub fn at(self, address: usize) -> Self {
        let address = Some(address);
        Self { address, ..self }
    }
}

/// What keeps a region's memory.
pub(crate) enum Backing {
    /// The file's first page holds the region's id while it lives; the data follows.
    Library {
        head: Mapping,
        _data: Mapping,
        shared: SharedPart,
        file: Arc<SharedFile>,
    },
    /// What is allocated when descriptors are short.
    Private {
        _data: Mapping,
    },
    /// A vector of the one value that holds the bytes, where that stays put. The lock is never taken.
    Owned {
        owner: Mutex<Box<dyn Any + Send>>,
        writable: bool,
    },
    Borrowed,
}

struct Inner {
    registrar: Arc<Registrar>,
    facts: Arc<Facts>,
    registration: Option<Arc<dyn Registration>>,
    backing: Backing,
    pid: u32,
}

/// Memory that peers with its [key](Region::key) may access, through any worker of its context.
///
/// Clones name the same memory, which is unmapped when the last is dropped. That waits for the
/// copy that a worker may be making; later accesses fail, and touch nothing.
///
/// ```
/// let region = ucp::Context::new()?.allocate(64)?;
/// region.write(8, b"hello")?;
/// assert_eq!(region.to_vec()[8..13], *b"hello");
/// # Ok::<(), ucp::Error>(())
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("Region({} bytes of {} memory at {:p})", self.len(), self.memory(), self.as_ptr())]
pub struct Region(Arc<Inner>);

/// `len` zeroed bytes, at `address` if one is given, and the file that they lie in behind its first page.
fn pages(len: usize, address: Option<usize>) -> Result<(Mapping, Option<SharedFile>)> {
    let page = page_size();
    let size = len.max(1).checked_next_multiple_of(page);
    let Some(size) = size.filter(|&size| size < isize::MAX as usize - page) else {
        return Err(error!(
            Exhausted,
            "cannot allocate {len} bytes: more than the address space"
        ));
    };
    // A shared file is never refused for its size, only faulted on later. Private memory is.
    drop(Mapping::private(size, None)?);
    let file = match SharedFile::create(c"rucx-region", page + size) {
        // If not even an empty one can be made, the size was not the cause.
        Err(_) if SharedFile::create(c"rucx-region", 0).is_err() => None,
        made => Some(made?).filter(SharedFile::leaves_descriptors),
    };
    let Some(file) = file else {
        warn_once!("descriptors are short, so peers do not map further regions; raise `ulimit -n`");
        return Ok((Mapping::private(size, address)?, None));
    };
    Ok((file.map(page, size, address)?, Some(file)))
}

impl Backing {
    fn allocated((data, file): (Mapping, Option<SharedFile>)) -> Result<Self> {
        let Some(file) = file else {
            return Ok(Self::Private { _data: data });
        };
        Ok(Self::Library {
            head: file.map(0, page_size(), None)?,
            _data: data,
            shared: SharedPart {
                file: file.location()?,
                offset: page_size(),
            },
            file: file.into(),
        })
    }
}

impl Registrar {
    pub fn allocate(self: &Arc<Self>, len: usize, options: RegionOptions) -> Result<Region> {
        let pages = pages(len, options.address)?;
        // SAFETY: the mapping holds the bytes.
        unsafe { self.adopt(pages.0.as_ptr(), len, options, Backing::allocated(pages)?) }
    }

    /// Allocates at `address`, in place of what is there. That stays if the call fails.
    ///
    /// # Safety
    /// Nothing uses what is there any more.
    pub unsafe fn allocate_over(
        self: &Arc<Self>,
        address: usize,
        len: usize,
        options: RegionOptions,
    ) -> Result<Region> {
        // The system may choose a free part of that very range, but only twice while its choices are held.
        let mut in_the_way = Vec::new();
        let (mut data, file) = loop {
            let (data, file) = pages(len, None)?;
            if data.as_ptr().addr().abs_diff(address) >= data.view().len() {
                break (data, file);
            }
            in_the_way.push(data);
        };
        // SAFETY: the mapping holds the bytes, outlives the trial, and may take the caller's place.
        unsafe {
            // Only for such a region is it an error that the devices cannot have it.
            if options.atomics.unwrap_or(self.atomics) == AtomicMode::Device {
                drop(self.adopt(data.as_ptr(), len, options, Backing::Borrowed)?);
            }
            drop(in_the_way);
            data.move_over(address)?;
            let start = data.as_ptr();
            self.adopt(start, len, options, Backing::allocated((data, file))?)
        }
    }

    /// Makes a region of the bytes that `lend` finds in `owner`, which nothing touches from then on.
    ///
    /// # Safety
    /// The bytes are valid for as long as that borrow could last, and for writing if `writable`.
    pub unsafe fn own<O: Send + 'static>(
        self: &Arc<Self>,
        owner: O,
        (mut options, writable): (RegionOptions, bool),
        lend: impl FnOnce(&mut O) -> *mut [u8],
    ) -> Result<Region> {
        let mut place = vec![owner];
        let bytes = lend(&mut place[0]);
        if !writable {
            options.rights &= Rights::READ;
        }
        let owner = Mutex::new(Box::new(place) as _);
        let backing = Backing::Owned { owner, writable };
        // SAFETY: the region keeps the owner in its place, and so the borrow alive.
        unsafe { self.adopt(bytes.cast(), bytes.len(), options, backing) }
    }

    /// # Safety
    /// The bytes stay valid, and are not borrowed as a slice, until the region has been dropped.
    pub unsafe fn adopt(
        self: &Arc<Self>,
        start: *mut u8,
        len: usize,
        options: RegionOptions,
        backing: Backing,
    ) -> Result<Region> {
        let (id, mut shared_file) = (ucs::random::id()?, None);
        if let Backing::Library { head, file, .. } = &backing {
            head.view().copy_from(id.to_ne_bytes()[..].into());
            shared_file = Some(file.clone());
        }
        let (rights, atomics) = (options.rights, options.atomics.unwrap_or(self.atomics));
        let by_device = atomics == AtomicMode::Device && rights.contains(Rights::ATOMIC);
        // SAFETY: the region keeps the memory until it has dropped the registration.
        let registered = unsafe { self.region(start, len, rights, by_device) };
        let (registration, writable) = match registered {
            Ok(Some((registration, writable))) => (Some(registration), writable),
            Ok(None) if by_device && len > 0 => {
                return Err(error!(
                    Unsupported,
                    "device atomics need an RDMA device; use UCX_ATOMIC_MODE=cpu"
                ));
            }
            Err(cause) if by_device => return Err(cause),
            Err(cause) => {
                warn_once!("a region is served by messages instead of RDMA: {cause}");
                (None, false)
            }
            Ok(None) => (None, false),
        };
        let readable = self.single_copy && shared_file.is_none() && rights.contains(Rights::READ);
        let facts = Arc::new(Facts {
            seal: if readable { seal(id) } else { 0 }.into(),
            id,
            start,
            len,
            rights,
            atomics,
            live: AtomicBool::new(true),
            wide: Default::default(),
        });
        self.regions.insert(Entry {
            facts: facts.clone(),
            file: shared_file,
            registration: registration.clone(),
            writable,
        });
        Ok(Region(Arc::new(Inner {
            registrar: self.clone(),
            facts,
            registration,
            backing,
            pid: std::process::id(),
        })))
    }
}

impl Region {
    /// How many bytes.
    pub fn len(&self) -> usize {
        self.0.facts.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The first byte's address. Peers may change the bytes at any time.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.facts.start
    }

    /// Whose memory it is.
    pub fn memory(&self) -> Memory {
        match self.0.backing {
            Backing::Library { .. } => Memory::Library,
            _ => Memory::User,
        }
    }

    /// What peers may do.
    pub fn rights(&self) -> Rights {
        self.0.facts.rights
    }

    /// The key to all of it, to hand to peers for [`Endpoint::unpack`](crate::Endpoint::unpack).
    pub fn key(&self) -> Vec<u8> {
        self.describe(0, self.len(), self.rights()).pack()
    }

    /// A key to part of it, with those of `rights` that the region has. Offsets through that key
    /// count from the part's start.
    pub fn key_for(&self, part: impl RangeBounds<usize>, rights: Rights) -> Result<Vec<u8>> {
        let (offset, len) = self.resolve(part)?;
        Ok(self.describe(offset, len, rights & self.rights()).pack())
    }

    /// The offset and length of `part`, which must lie inside.
    pub(crate) fn resolve(&self, part: impl RangeBounds<usize>) -> Result<(usize, usize)> {
        let start = match part.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match part.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        let backwards = || error!(InvalidInput, "the range {start}..{end} runs backwards");
        let len = end.checked_sub(start).ok_or_else(backwards)?;
        self.view(start, len).map(|_| (start, len))
    }

    fn describe(&self, offset: usize, len: usize, rights: Rights) -> Description {
        let (facts, mut shared) = (&self.0.facts, None);
        if let Backing::Library { shared: whole, .. } = self.0.backing {
            shared.insert(whole).offset += offset;
        }
        let readable = facts.seal.load(Ordering::Relaxed) != 0;
        Description {
            facts: NonZeroU64::new(Arc::as_ptr(facts).addr() as u64).filter(|_| readable),
            region: facts.id,
            base: (facts.start.addr() + offset) as u64,
            len,
            rights,
            atomics: facts.atomics,
            shared,
            device: self.0.registration.as_ref().map(|it| it.remote_key()),
        }
    }

    #[inline]
    fn view(&self, offset: usize, len: usize) -> Result<ViewMut<'_>> {
        let size = self.len();
        within(0, size, offset as u64, len).ok_or_else(|| {
            error!(
                OutOfBounds,
                "{len} bytes at offset {offset} lie outside the region's {size} bytes"
            )
        })?;
        // SAFETY: the range lies in the region, which is valid while `self` is borrowed.
        Ok(unsafe { ViewMut::from_raw(self.as_ptr().wrapping_add(offset), len) })
    }

    /// Fails if its bytes must not change.
    #[inline]
    pub(crate) fn check_writable(&self) -> Result<()> {
        match self.0.backing {
            Backing::Owned {
                writable: false, ..
            } => Err(read_only()),
            _ => Ok(()),
        }
    }

    /// Copies out from `offset`. A put or another thread's write that is under way may show in part.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let from = self.view(offset, into.len())?.view();
        ViewMut::from(into).copy_from(from);
        // What a peer put before these bytes, and fenced, is seen by the reads that follow.
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies in at `offset`.
    #[inline]
    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        self.check_writable()?;
        fence(Ordering::Release);
        self.view(offset, data.len())?.copy_from(data.into());
        Ok(())
    }

    /// A copy of all its bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        self.view(0, self.len())
            .map_or(Vec::new(), |all| all.view().to_vec())
    }

    fn word<T>(&self, offset: usize) -> Result<*mut T> {
        self.check_writable()?;
        let word = self.view(offset, size_of::<T>())?.as_ptr().cast::<T>();
        if self.0.facts.atomics == AtomicMode::Device {
            return Err(error!(
                Unsupported,
                "this region's atomics belong to the device; use an endpoint to your own worker"
            ));
        }
        let width = size_of::<T>();
        let misaligned = || {
            error!(
                Misaligned,
                "offset {offset} is not aligned to {width} bytes"
            )
        };
        word.is_aligned().then_some(word).ok_or_else(misaligned)
    }

    /// The word at `offset`, atomic against the atomics of peers. Only `cpu` regions have this.
    pub fn atomic_u64(&self, offset: usize) -> Result<&AtomicU64> {
        // SAFETY: the word is aligned and lives as long as `self`.
        Ok(unsafe { AtomicU64::from_ptr(self.word(offset)?) })
    }

    /// As [`Region::atomic_u64`], for 32 bits.
    pub fn atomic_u32(&self, offset: usize) -> Result<&AtomicU32> {
        // SAFETY: the word is aligned and lives as long as `self`.
        Ok(unsafe { AtomicU32::from_ptr(self.word(offset)?) })
    }

    /// Unmaps it and returns its bytes: the vector that was registered, or else a copy. If a clone
    /// or a request still holds it, the region comes back instead.
    pub fn into_vec(self) -> Result<Vec<u8>, Self> {
        let mut inner = self.unmap()?;
        // SAFETY: the backing, which holds the bytes, is still there unless it has given its vector up.
        let all = unsafe { View::from_raw(inner.facts.start, inner.facts.len) };
        Ok(inner.owner().unwrap_or_else(|| all.to_vec()))
    }

    /// Unmaps it unless it has a clone, and gives its owner back if that is an `O`.
    pub(crate) fn into_owner<O: 'static>(self) -> Result<Option<O>, Self> {
        Ok(self.unmap()?.owner())
    }

    fn unmap(self) -> Result<Inner, Self> {
        let mut inner = Arc::try_unwrap(self.0).map_err(Self)?;
        inner.withdraw();
        Ok(inner)
    }
}

#[cold]
pub(crate) fn read_only() -> ucs::Error {
    error!(PermissionDenied, "the region's memory is read-only")
}

impl Inner {
    fn owner<O: 'static>(&mut self) -> Option<O> {
        match &mut self.backing {
            Backing::Owned { owner, .. } => owner.get_mut().downcast_mut::<Vec<O>>()?.pop(),
            _ => None,
        }
    }

    /// Ends every peer's access. Doing it twice is harmless.
    fn withdraw(&mut self) {
        if self.pid != std::process::id() {
            // A forked child shares the head page and the device's objects with its parent.
            return std::mem::forget(self.registration.take());
        }
        self.registrar.regions.remove(&self.facts);
        self.registration = None;
        if let Backing::Library { head, .. } = &self.backing {
            head.view().copy_from([0; 8][..].into());
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.withdraw();
    }
}
