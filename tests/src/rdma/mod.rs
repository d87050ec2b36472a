//! For tests of the RDMA lanes: a lane with registered memory, and the controls of the mlx5 double.

pub mod double;
mod pair;
mod station;

pub use pair::Pair;
pub use station::{Heard, Station, drive};

use std::sync::Arc;
use ucs::{Result, Settings};
use uct::{Atomic, Driver, Wide};

/// The driver of a lane, under the environment's settings and then these.
pub fn driver(lane: &str, changes: &[(&str, &str)]) -> Result<Arc<dyn Driver>> {
    let mut settings = Settings::from_env()?;
    settings.set("TLS", &crate::transports(lane))?;
    for (name, value) in changes {
        settings.set(name, value)?;
    }
    let probe = uct::probe(&settings)
        .into_iter()
        .find(|probe| probe.name == lane);
    probe.expect("the name of a lane").driver
}

/// Why there is no such [`driver`].
#[track_caller]
pub fn refusal(lane: &str, changes: &[(&str, &str)]) -> String {
    driver(lane, changes)
        .err()
        .expect("the lane is unavailable")
        .to_string()
}

/// What the listing says under `name` of a driver's first device.
#[track_caller]
pub fn fact(driver: &dyn Driver, name: &str) -> String {
    let mut facts = driver.devices().remove(0).facts.into_iter();
    facts
        .find(|fact| fact.0 == name)
        .expect("the fact is listed")
        .1
}

/// Gives up the privilege that lifts the locked-memory limit, and sets that limit.
pub fn limit_locked_memory(bytes: u64) {
    let (version_3, none) = ([0x2008_0522u32, 0], [0u32; 6]);
    let limit = libc::rlimit {
        rlim_cur: bytes,
        rlim_max: bytes,
    };
    // SAFETY: the arguments have the layouts that the calls read.
    unsafe {
        assert_eq!(libc::syscall(libc::SYS_capset, &version_3, &none), 0);
        assert_eq!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit), 0);
    }
}

/// What a masked atomic leaves, worked out one bit at a time.
pub fn by_bits(atomic: &Atomic, old: Wide) -> Wide {
    let bit = |value: &Wide, at: usize| value[at / 64] >> (at % 64) & 1;
    let (mut new, bits, mut carry) = (old, 0..8 * atomic.width(), 0);
    for at in bits.clone() {
        let value = match atomic {
            Atomic::MaskedAdd {
                addend, boundaries, ..
            } => {
                let sum = bit(&old, at) + bit(addend, at) + carry;
                carry = sum >> 1 & !bit(boundaries, at);
                sum & 1
            }
            Atomic::MaskedCompareSwap {
                compare,
                compare_mask,
                swap,
                swap_mask,
                ..
            } => {
                let equal = bits
                    .clone()
                    .all(|at| bit(compare_mask, at) == 0 || bit(compare, at) == bit(&old, at));
                bit(
                    if equal && bit(swap_mask, at) == 1 {
                        swap
                    } else {
                        &old
                    },
                    at,
                )
            }
            other => panic!("{other:?} is not masked"),
        };
        new[at / 64] = new[at / 64] & !(1 << (at % 64)) | value << (at % 64);
    }
    new
}
