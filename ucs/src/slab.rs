//! A slab whose handles carry a generation, so that a stale handle finds nothing.

/// Names one value of a [`Slab`], for as long as that value stays in it.
///
/// It is one word, so that it can travel in a frame and come back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(u64);

impl Handle {
    /// A handle that no slab ever gives out.
    pub const NONE: Self = Self(u64::MAX);

    /// The handle that [`Handle::to_bits`] gave `bits` for. Any value is safe to look up.
    #[inline]
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The handle as a number.
    #[inline]
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// The same generation at another index.
    #[inline(always)]
    fn at(self, index: u32) -> Self {
        Self(self.0 >> 32 << 32 | u64::from(index))
    }

    /// The slot's position: small, and reused after removal.
    #[inline]
    pub const fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

#[derive(Debug)]
struct Slot<T> {
    /// While it is free, the index in here is that of the next free slot. That is never its own, so
    /// a slot whose handle matches a lookup has a value.
    handle: Handle,
    value: Option<T>,
}

/// Values in reusable slots. It allocates only when it holds more values than ever before.
#[derive(Debug)]
pub struct Slab<T> {
    slots: Vec<Slot<T>>,
    /// The first free slot, or `NO_SLOT`.
    free: u32,
    len: usize,
}

const NO_SLOT: u32 = u32::MAX;

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self {
            slots: Vec::new(),
            free: NO_SLOT,
            len: 0,
        }
    }
}

impl<T> Slab<T> {
    /// Stores `value`.
    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Handle {
        self.insert_with(|| value)
    }

    /// Stores what `make` returns, which the compiler can then build in place.
    #[inline(always)]
    pub fn insert_with(&mut self, make: impl FnOnce() -> T) -> Handle {
        if !self.has_spare() {
            self.grow();
        }
        let slot = &mut self.slots[self.free as usize];
        // A free slot holds `None`; forgetting it spares the check that a drop would make.
        std::mem::forget(slot.value.replace(make()));
        let (next, handle) = (slot.handle.index() as u32, slot.handle.at(self.free));
        (slot.handle, self.free, self.len) = (handle, next, self.len + 1);
        handle
    }

    /// Whether the next insertion reuses a slot.
    #[inline(always)]
    pub fn has_spare(&self) -> bool {
        (self.free as usize) < self.slots.len()
    }

    /// The handle that the next insertion will give, if it reuses a slot.
    #[inline(always)]
    pub fn next_spare(&self) -> Option<Handle> {
        self.slots
            .get(self.free as usize)
            .map(|slot| slot.handle.at(self.free))
    }

    #[cold]
    fn grow(&mut self) {
        self.free = self.slots.len() as u32;
        self.slots.push(Slot {
            handle: Handle(1 << 32).at(NO_SLOT),
            value: None,
        });
    }

    /// Makes sure that the next insertion needs no memory, and says whether it could.
    #[inline]
    pub fn try_reserve(&mut self) -> bool {
        self.has_spare()
            || (self.slots.len() < u32::MAX as usize && self.slots.try_reserve(1).is_ok())
    }

    /// The value, if it is still there.
    #[inline(always)]
    pub fn get(&self, handle: Handle) -> Option<&T> {
        let slot = (self.slots.get(handle.index())).filter(|slot| slot.handle == handle)?;
        // SAFETY: the handle of a free slot has another index than the slot.
        Some(unsafe { slot.value.as_ref().unwrap_unchecked() })
    }

    /// The value, if it is still there.
    #[inline(always)]
    pub fn get_mut(&mut self, handle: Handle) -> Option<&mut T> {
        let slot = (self.slots.get_mut(handle.index())).filter(|slot| slot.handle == handle)?;
        // SAFETY: as in `get`.
        Some(unsafe { slot.value.as_mut().unwrap_unchecked() })
    }

    /// Takes the value out, if it is still there.
    #[inline(always)]
    pub fn remove(&mut self, handle: Handle) -> Option<T> {
        let slot = (self.slots.get_mut(handle.index())).filter(|slot| slot.handle == handle)?;
        // The next generation, at the index of the next free slot.
        slot.handle =
            Handle((handle.0 | u64::from(u32::MAX)).wrapping_add(1 + u64::from(self.free)));
        (self.free, self.len) = (handle.index() as u32, self.len - 1);
        slot.value.take()
    }

    /// Frees the slot of a value that owns nothing, without the cost of dropping it.
    #[inline(always)]
    pub fn forget(&mut self, handle: Handle) {
        std::mem::forget(self.remove(handle));
    }

    /// How many values it holds.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds no value.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Every value with its handle.
    pub fn iter(&self) -> impl Iterator<Item = (Handle, &T)> {
        self.slots
            .iter()
            .filter_map(|slot| Some((slot.handle, slot.value.as_ref()?)))
    }

    /// Every value with its handle.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Handle, &mut T)> {
        self.slots
            .iter_mut()
            .filter_map(|slot| Some((slot.handle, slot.value.as_mut()?)))
    }
}
