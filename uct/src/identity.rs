//! Who a worker is, where it runs, and the secret that lets a peer talk to it.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use ucs::codec::Reader;
use ucs::{Result, error, random};

/// Names a worker. It is random, so no two workers share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId(pub u64);

impl fmt::Display for WorkerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// What a dialler must show to a worker. Comparison takes constant time, and `Debug` hides it.
#[derive(Clone, Copy, Eq, derive_more::Debug)]
#[debug("Secret")]
pub struct Secret(pub [u8; 16]);

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        std::hint::black_box(u128::from_ne_bytes(self.0) ^ u128::from_ne_bytes(other.0)) == 0
    }
}

/// A running kernel and a network namespace in it. Zero means that `/proc` would not tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Host {
    /// The kernel's boot id.
    pub boot: u128,
    /// The inode of the network namespace.
    pub network: u64,
}

impl Host {
    /// Where the calling thread runs.
    pub fn current() -> Self {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Self {
            boot: u128::from_str_radix(&boot.trim().replace('-', ""), 16).unwrap_or(0),
            network: std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |facts| facts.ino()),
        }
    }

    /// Whether the two are known to share a loopback interface.
    pub fn is_local(&self, other: &Self) -> bool {
        self == other && self.boot != 0 && self.network != 0
    }

    /// Whether the two may share a loopback interface: nothing known says otherwise.
    pub fn may_be_local(&self, other: &Self) -> bool {
        self.may_be_the_same(other) && may_match(self.network.into(), other.network.into())
    }

    /// Whether the two may share a kernel.
    pub(crate) fn may_be_the_same(&self, other: &Self) -> bool {
        may_match(self.boot, other.boot)
    }
}

fn may_match(ours: u128, theirs: u128) -> bool {
    ours == theirs || ours == 0 || theirs == 0
}

/// The part of a worker's address that all its lanes share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The worker.
    pub id: WorkerId,
    /// What peers must show it.
    pub secret: Secret,
    /// Where it runs.
    pub host: Host,
}

impl Identity {
    /// A new identity on this host.
    pub fn generate() -> Result<Self> {
        Ok(Self {
            id: WorkerId(random::id()?),
            secret: Secret(random::bytes()?),
            host: Host::current(),
        })
    }

    /// An error unless `shown` is its secret.
    pub(crate) fn check(&self, shown: Secret) -> Result<()> {
        let wrong = || error!(PermissionDenied, "the address has the wrong secret");
        (shown == self.secret).then_some(()).ok_or_else(wrong)
    }

    /// Appends its wire form.
    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend(self.id.0.to_le_bytes());
        out.extend(self.secret.0);
        out.extend(self.host.boot.to_le_bytes());
        out.extend(self.host.network.to_le_bytes());
    }

    /// Reads its wire form.
    pub fn read(from: &mut Reader<'_>) -> Result<Self> {
        Ok(Self {
            id: WorkerId(from.u64()?),
            secret: Secret(from.array()?),
            host: Host {
                boot: u128::from_le_bytes(from.array()?),
                network: from.u64()?,
            },
        })
    }
}
