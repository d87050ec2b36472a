//! A map from the numbers that completions carry, with a direct-mapped cache in front of it.

use foldhash::HashMap;

pub(crate) struct Directory<V> {
    /// A place is vacant while its key belongs to another place.
    recent: Box<[(u64, V); 256]>,
    all: HashMap<u64, V>,
}

/// Queue-pair numbers differ in their lowest bits, and signatures above the lowest 24.
#[inline(always)]
fn place(key: u64) -> usize {
    usize::from((key ^ key >> 32) as u8)
}

impl<V: Copy> Directory<V> {
    /// An empty one. The `filler` is never found.
    pub fn new(filler: V) -> Self {
        Self {
            recent: Box::new(std::array::from_fn(|at| (at as u64 ^ 1, filler))),
            all: HashMap::default(),
        }
    }

    #[inline(always)]
    pub fn get(&mut self, key: u64) -> Option<V> {
        loop {
            match self.recent[place(key)] {
                (known, value) if known == key => return Some(value),
                _ => self.recall(key)?,
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn recall(&mut self, key: u64) -> Option<()> {
        self.recent[place(key)] = (key, *self.all.get(&key)?);
        Some(())
    }

    pub fn insert(&mut self, key: u64, value: V) {
        self.all.insert(key, value);
        self.recent[place(key)] = (key, value);
    }

    pub fn remove(&mut self, key: u64) {
        self.all.remove(&key);
        self.recent[place(key)].0 = place(key) as u64 ^ 1;
    }
}

#[test]
fn it_agrees_with_a_map() {
    let (mut dice, mut map) = (fastrand::Rng::with_seed(15), HashMap::default());
    let mut directory = Directory::new(0);
    for value in 1..20_000 {
        let key = dice.u64(..4) | dice.u64(..3) << 8 | dice.u64(..3) << 32;
        match dice.u8(..4) {
            0 => (directory.insert(key, value), map.insert(key, value)).0,
            1 => (directory.remove(key), map.remove(&key)).0,
            _ => assert_eq!(directory.get(key), map.get(&key).copied()),
        }
    }
}
