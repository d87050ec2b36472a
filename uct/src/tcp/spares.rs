//! Buffers that links borrow only while they hold bytes, so that an idle link holds none.

/// The most memory that waits here for reuse.
const MAX_SPARE: usize = 4 << 20;

#[derive(Default)]
pub struct Spares {
    spare: Vec<Vec<u8>>,
    bytes: usize,
}

impl Spares {
    /// Gives `buffer` memory that was used before, unless it has some.
    #[inline]
    pub fn lend(&mut self, buffer: &mut Vec<u8>) {
        if buffer.capacity() == 0 {
            *buffer = self.spare.pop().unwrap_or_default();
            self.bytes -= buffer.capacity();
        }
    }

    /// Empties `buffer` and takes its memory.
    #[inline]
    pub fn reclaim(&mut self, buffer: &mut Vec<u8>) {
        let mut buffer = std::mem::take(buffer);
        if (1..=MAX_SPARE - self.bytes).contains(&buffer.capacity()) {
            buffer.clear();
            self.bytes += buffer.capacity();
            self.spare.push(buffer);
        }
    }
}
