//! Decides when a polling loop should look at its descriptors, at almost no cost per turn.

/// A value that changes with every kernel tick (1 to 10 ms). Reading it is no system call.
#[inline]
fn tick() -> libc::c_long {
    let mut now = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `now` is a valid place for the result.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now) };
    now.tv_nsec ^ now.tv_sec << 32
}

/// Is due once per kernel tick, and every few thousand turns of a loop that spins.
///
/// A loop that turns slower than the tick finds it due on every turn.
#[derive(Debug, Default)]
pub struct Pacer {
    skip: u32,
    readings: u32,
    tick: libc::c_long,
}

impl Pacer {
    const TURNS_PER_READING: u32 = 16;
    const READINGS_PER_BEAT: u32 = 256;

    /// Counts one turn, and says whether the slow work is due.
    #[inline]
    pub fn due(&mut self) -> bool {
        if self.skip > 0 {
            self.skip -= 1;
            return false;
        }
        self.read()
    }

    /// Makes the next turn due.
    pub fn hurry(&mut self) {
        (self.skip, self.readings) = (0, Self::READINGS_PER_BEAT);
    }

    fn read(&mut self) -> bool {
        let now = tick();
        if now == self.tick && self.readings < Self::READINGS_PER_BEAT {
            self.readings += 1;
            self.skip = Self::TURNS_PER_READING - 1;
            return false;
        }
        (self.tick, self.readings) = (now, 0);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spinning_loop_is_due_regularly_and_when_hurried() {
        let mut pacer = Pacer::default();
        assert!((0..100_000).filter(|_| pacer.due()).count() >= 20);
        pacer.hurry();
        assert!(pacer.due());
    }
}
