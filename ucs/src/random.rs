//! Random values from the kernel, fit for secrets. Nothing is cached, so a forked child never
//! repeats its parent.

use crate::{Error, Result};

/// `N` random bytes.
pub fn bytes<const N: usize>() -> Result<[u8; N]> {
    let mut out = [0; N];
    let mut filled = 0;
    while filled < N {
        // SAFETY: the range is the unfilled tail of `out`.
        let got = unsafe { libc::getrandom(out[filled..].as_mut_ptr().cast(), N - filled, 0) };
        match usize::try_from(got).map_err(|_| std::io::Error::last_os_error()) {
            Ok(got) => filled += got,
            Err(cause) if cause.kind() == std::io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(Error::os("get random bytes", cause)),
        }
    }
    Ok(out)
}

/// A random number that is not zero.
pub fn id() -> Result<u64> {
    Ok(u64::from_ne_bytes(bytes()?).max(1))
}
