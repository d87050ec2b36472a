//! Decides when a polling loop should look at its descriptors, at almost no cost per turn.

/// The cheapest fine clock that all processes of a host share. Only its rough rate is known, and
/// CPUs may disagree on it, so it decides what is fast and never what is right.
#[inline(always)]
pub fn cycles() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, which touches no memory.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
    }
}

/// About so many [`cycles`] pass in a microsecond.
pub const MICROSECOND: u64 = if cfg!(target_arch = "x86_64") {
    2500
} else {
    1000
};

/// Whether `then` lies more than `span` before `now`, all in [`cycles`].
#[inline(always)]
pub fn is_older(then: u64, span: u64, now: u64) -> bool {
    now.saturating_sub(then) > span
}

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
