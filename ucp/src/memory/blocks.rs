//! Many ranges of a local buffer, each paired with one of a peer's region.

use super::MAX_LENGTH;
use std::ops::Range;
use std::sync::Arc;
use ucs::{Result, error};

/// Offsets on both sides, and a length that is not zero.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub local: usize,
    pub remote: usize,
    pub len: usize,
}

/// The blocks that one put or get moves: ranges of a local buffer, each with a range of the peer's
/// region. They move in no order. It can be used again and again, and clones share the list.
///
/// ```
/// # let context = ucp::Context::new()?;
/// # let (region, worker) = (context.allocate(8)?, context.worker()?);
/// # let remote = worker.connect(worker.address())?.unpack(&region.key())?;
/// remote.put_blocks(&ucp::Blocks::new([(0..2, 6..8), (2..5, 0..3)])?, "abcde")?;
/// remote.endpoint().flush()?;
///
/// let mut column = [0; 4];
/// remote.get_blocks(&ucp::Blocks::strided((0..1, 0..1), (1, 2), 4)?, &mut column)?;
/// assert_eq!(column, *b"ce\0a");
/// # Ok::<(), ucp::Error>(())
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("Blocks({size} bytes within {local:?} and {remote:?})")]
pub struct Blocks {
    /// Their offsets count from the starts of the two ranges that hold them all.
    pub(crate) list: Arc<Vec<Block>>,
    pub(crate) local: Range<usize>,
    pub(crate) remote: Range<usize>,
    pub(crate) size: usize,
    pub(crate) notify: Option<u32>,
}

impl Blocks {
    /// A list of (local range, remote range). The two of a pair must be equally long.
    pub fn new(pairs: impl IntoIterator<Item = (Range<usize>, Range<usize>)>) -> Result<Self> {
        let (mut list, mut size) = (Vec::<Block>::new(), 0);
        for (index, (here, there)) in pairs.into_iter().enumerate() {
            let len = here.len();
            if here.start > here.end || there.end.checked_sub(there.start) != Some(len) {
                return Err(error!(
                    InvalidInput,
                    "block {index} pairs {here:?} with {there:?}; they must run forwards and be equally long"
                ));
            } else if len > MAX_LENGTH - size {
                return Err(error!(
                    InvalidInput,
                    "the blocks have over {MAX_LENGTH} bytes"
                ));
            }
            let (local, remote) = (here.start, there.start);
            size += len;
            let follows = |it: &Block| (it.local + it.len, it.remote + it.len) == (local, remote);
            match list.last_mut() {
                _ if len == 0 => {}
                Some(last) if follows(last) => last.len += len,
                _ => {
                    let full = |_| {
                        error!(
                            Exhausted,
                            "out of memory at block {index}; check `ulimit -v`"
                        )
                    };
                    list.try_reserve(1).map_err(full)?;
                    list.push(Block { local, remote, len });
                }
            }
        }
        let hull = |start: fn(&Block) -> usize| {
            let end = list.iter().map(|it| start(it) + it.len).max();
            list.iter().map(start).min().unwrap_or(0)..end.unwrap_or(0)
        };
        let (local, remote) = (hull(|it| it.local), hull(|it| it.remote));
        for block in &mut list {
            (block.local, block.remote) = (block.local - local.start, block.remote - remote.start);
        }
        Ok(Self {
            list: list.into(),
            local,
            remote,
            size,
            notify: None,
        })
    }

    /// `count` blocks, from the pair `first` on. Each starts the (local, remote) `strides` after the last.
    pub fn strided(
        first: (Range<usize>, Range<usize>),
        strides: (usize, usize),
        count: usize,
    ) -> Result<Self> {
        let nth = |index: usize| {
            let shift = |range: &Range<usize>, stride: usize| {
                let by = index.checked_mul(stride)?;
                Some(range.start.checked_add(by)?..range.end.checked_add(by)?)
            };
            shift(&first.0, strides.0).zip(shift(&first.1, strides.1))
        };
        let beyond = || {
            error!(
                OutOfBounds,
                "{count} blocks at strides of {strides:?} pass the end of memory"
            )
        };
        nth(count.saturating_sub(1)).ok_or_else(beyond)?;
        let count = if first.0.is_empty() {
            count.min(1)
        } else {
            count
        };
        Self::new((0..count).map_while(nth))
    }

    /// Has the peer's worker get `value` as a [`Notification`](crate::Notification), once all the blocks
    /// of a put are visible, or all those of a get have been read. The endpoint's later operations wait for such a get.
    #[must_use]
    pub fn notify(self, value: u32) -> Self {
        let notify = Some(value);
        Self { notify, ..self }
    }

    /// How many bytes they have.
    pub fn size(&self) -> usize {
        self.size
    }
}

/// A place in the bytes of a list of blocks.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor {
    pub index: usize,
    within: usize,
}

impl Cursor {
    /// What is left of `list` from here on.
    #[inline]
    pub fn rest(self, list: &[Block]) -> impl Iterator<Item = Block> {
        let mut within = self.within;
        list.iter().skip(self.index).map(move |block| {
            let skip = std::mem::take(&mut within);
            Block {
                local: block.local + skip,
                remote: block.remote + skip,
                len: block.len - skip,
            }
        })
    }

    #[inline]
    pub fn advance(&mut self, list: &[Block], bytes: usize) {
        self.within += bytes;
        while let Some(block) = list.get(self.index).filter(|it| it.len <= self.within) {
            (self.index, self.within) = (self.index + 1, self.within - block.len);
        }
    }
}
