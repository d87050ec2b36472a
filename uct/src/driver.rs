//! What a context holds of a lane: its devices, a way to open it, and registered memory.

use crate::{Identity, Lane, MemoryKey};
use std::sync::Arc;
use ucs::memory::Rights;
use ucs::settings::Filter;
use ucs::{Result, error};

/// A device as listings show it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Device {
    /// Such as `memory`, `eth0` or `mlx5_0:1`.
    pub name: String,
    /// Named facts: addresses, link layer, speed, NUMA node.
    pub facts: Vec<(&'static str, String)>,
}

impl Device {
    /// A device with these facts.
    pub fn new(name: impl Into<String>, facts: Vec<(&'static str, String)>) -> Self {
        let name = name.into();
        Self { name, facts }
    }
}

/// One kind of lane, ready to be opened by the workers of a context.
pub trait Driver: Send + Sync {
    /// The lane's name in addresses, settings and listings.
    fn name(&self) -> &'static str;

    /// The devices that its lanes use.
    fn devices(&self) -> Vec<Device>;

    /// Opens the lane of the worker `owner`.
    fn open(&self, owner: &Identity) -> Result<Box<dyn Lane>>;

    /// Where memory is registered for its puts, gets and atomics. Drivers may share one.
    fn domain(&self) -> Option<Arc<dyn Domain>> {
        None
    }
}

/// Registers memory with devices, for all workers of a context.
///
/// # Safety
/// The memory is written only as far as `writable` and `remote` allow, and is not touched at all
/// after an error, or once the registration has been dropped.
pub unsafe trait Domain: Send + Sync {
    /// Opens `len` bytes at `start` to the devices, and to peers as far as `remote` says. Unless
    /// `writable`, the devices only read it. A low locked-memory limit is an error of kind
    /// `Exhausted` that names `ulimit -l`.
    ///
    /// # Safety
    /// The memory must stay mapped until the registration is dropped, and tolerate until then
    /// whatever peers may do to it.
    unsafe fn register(
        &self,
        start: *mut u8,
        len: usize,
        writable: bool,
        remote: Rights,
    ) -> Result<Box<dyn Registration>>;

    /// How many bytes may stay registered while nothing uses them, or why none may. If any may, a
    /// registration holds pages rather than addresses, and is harmless once they have been unmapped.
    #[doc(hidden)]
    fn cache_allowance(&self) -> Result<usize> {
        Err(error!(Unsupported, "the devices do not pin pages"))
    }
}

/// Memory that devices may access. Once it is dropped, none does.
pub trait Registration: Send + Sync {
    /// For this side of a zcopy operation.
    fn local_key(&self) -> MemoryKey;

    /// For a peer's [`Target`](crate::Target).
    fn remote_key(&self) -> MemoryKey;
}

/// A driver of this crate, whose lanes `open` makes.
pub(crate) fn builtin(
    name: &'static str,
    devices: Vec<Device>,
    domain: Option<Arc<dyn Domain>>,
    open: impl Fn(&Identity) -> Result<Box<dyn Lane>> + Send + Sync + 'static,
) -> Arc<dyn Driver> {
    Arc::new(Builtin(name, devices, domain, open))
}

struct Builtin<F>(&'static str, Vec<Device>, Option<Arc<dyn Domain>>, F);

impl<F: Fn(&Identity) -> Result<Box<dyn Lane>> + Send + Sync> Driver for Builtin<F> {
    fn name(&self) -> &'static str {
        self.0
    }

    fn devices(&self) -> Vec<Device> {
        self.1.clone()
    }

    fn domain(&self) -> Option<Arc<dyn Domain>> {
        self.2.clone()
    }

    fn open(&self, owner: &Identity) -> Result<Box<dyn Lane>> {
        self.3(owner)
    }
}

/// An error unless the list in `setting` has `allowed` the lane.
pub(crate) fn check_listed(allowed: bool, setting: &str, list: &Filter) -> Result<()> {
    let left_out = || error!(Unsupported, "left out by {setting}={list}");
    allowed.then_some(()).ok_or_else(left_out)
}

/// The RDMA ports that the kernel lists.
pub(crate) fn listed_ports() -> Vec<String> {
    let names = |folder: String| {
        let entries = std::fs::read_dir(format!("/sys/class/infiniband/{folder}")).into_iter();
        (entries.flatten().flatten()).map(|entry| entry.file_name().display().to_string())
    };
    let ports = |device| names(format!("{device}/ports")).map(move |it| format!("{device}:{it}"));
    names(String::new()).flat_map(ports).collect()
}
