//! How a test is run and timed, whichever layer it calls.

mod course;
mod meter;
mod one_sided;
mod round;
mod traffic;

pub use course::{Leader, follow};
pub use meter::{Figures, Meter};
pub use one_sided::{Access, OneSided};
pub use round::{Bytes, Round, mismatch};
pub use traffic::Traffic;

use crate::control::{Channel, Message};
use ucs::Result;

/// Ends the run from a callback, since a receive does not notice that its sender has failed.
pub type Alarm = Box<dyn FnOnce(ucs::Error) + Send>;

/// What a test's data goes through: a lane, or a worker.
pub trait Carrier {
    /// Lets it work once, and says whether there was anything to do.
    fn progress(&mut self) -> Result<bool>;

    /// Waits briefly while the other side works on its own.
    fn idle(&mut self, spin: &mut Spin) -> Result<()> {
        spin.turn(self.progress()?);
        Ok(())
    }

    /// The way that the data has taken so far.
    fn traffic(&self) -> Traffic;
}

/// One thread's end of one test.
pub trait Bench {
    fn carrier(&mut self) -> &mut dyn Carrier;

    /// Sets the buffers up for `round`, on both sides.
    fn prepare(&mut self, round: &Round) -> Result<()>;

    /// The client's part of `round`. It ends when the target has the data.
    fn initiate(&mut self, round: &Round, meter: &mut Meter<'_>) -> Result<()>;

    /// The server's part of `round`.
    fn respond(&mut self, round: &Round) -> Result<()>;

    /// Compares what `round` delivered. It is called under `--verify`, on a side that receives.
    fn check(&mut self, round: &Round) -> Result<()>;
}

/// Who is at the other end of a test.
#[derive(Clone, Copy)]
pub enum Peer<'a> {
    /// The server; this side initiates.
    Server(&'a Channel),
    /// The client; this side is the target.
    Client(&'a Channel),
    /// Nobody: this side is initiator and target at once.
    Itself,
}

impl Peer<'_> {
    /// Hands over `ours`, and returns the peer's like.
    pub fn exchange(self, ours: Vec<u8>) -> Result<Vec<u8>> {
        let (Self::Server(channel) | Self::Client(channel)) = self else {
            return Ok(ours);
        };
        channel.send(&Message::Address(ours))?;
        match channel.receive()? {
            Message::Address(theirs) => Ok(theirs),
            _ => Err(channel.out_of_turn()),
        }
    }
}

/// Paces a polling loop, so that a peer on the same CPU gets to run.
#[derive(Default)]
pub struct Spin(u32);

impl Spin {
    const YIELD_AFTER: u32 = 1024;
    const THEN_EVERY: u32 = 32;

    /// Counts a turn, and gives the CPU away after many that were not `busy`.
    #[inline(always)]
    pub fn turn(&mut self, busy: bool) {
        self.0 = if busy { 0 } else { self.0 + 1 };
        if self.0 == Self::YIELD_AFTER {
            self.0 -= Self::THEN_EVERY;
            std::thread::yield_now();
        }
    }
}

/// `len` bytes whose pages exist, or an error where the allocator would abort.
pub fn buffer(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let full = |_| ucs::error!(Exhausted, "cannot allocate {len} bytes; lower -s or -O");
    bytes.try_reserve_exact(len).map_err(full)?;
    bytes.resize(len, 1);
    Ok(bytes)
}
