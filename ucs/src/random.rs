//! Random values from the kernel, fit for secrets. Nothing is cached, so a forked child never
//! repeats its parent.

use crate::Result;
use crate::event::failed;
use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};

/// `N` random bytes.
pub fn bytes<const N: usize>() -> Result<[u8; N]> {
    let mut out = [0; N];
    let mut filled = 0;
    while filled < N {
        filled += retry_on_intr(|| getrandom(&mut out[filled..], GetRandomFlags::empty()))
            .map_err(failed("get random bytes"))?;
    }
    Ok(out)
}

/// A random number that is not zero.
pub fn id() -> Result<u64> {
    Ok(u64::from_ne_bytes(bytes()?).max(1))
}
