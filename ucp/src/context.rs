//! The context: settings, the lanes that this machine offers, and the regions that all its workers serve.

use crate::helper::Helper;
use crate::memory::cache::{Cache, CacheStatus, unmaps::Promise};
use crate::memory::region::{Backing, Region, RegionOptions};
use crate::memory::registrar::Registrar;
use crate::usage::Usage;
use std::sync::Arc;
use ucs::settings::AtomicMode;
use ucs::{Error, Result, Settings, error};
use uct::{Device, Driver};

/// What the workers of one application share. Clones name the same context, on any thread.
///
/// ```
/// let context = ucp::Context::builder().set("UCX_TLS", "sm,self").build()?;
/// assert!(context.lanes().iter().any(|lane| lane.name == "shm" && lane.unavailable.is_none()));
/// # Ok::<(), ucp::Error>(())
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("Context {{ lanes: {:?}, .. }}", names(&_0.drivers))]
pub struct Context(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub settings: Settings,
    pub drivers: Vec<Arc<dyn Driver>>,
    pub missing: Vec<(&'static str, Error)>,
    pub registrar: Arc<Registrar>,
    /// It is held so that the thread lasts as long as any context.
    pub helper: Result<Arc<Helper>>,
    pub usage: Usage,
}

fn names(drivers: &[Arc<dyn Driver>]) -> Vec<&'static str> {
    drivers.iter().map(|driver| driver.name()).collect()
}

/// A lane as a context found it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LaneStatus {
    /// `self`, `shm`, `tcp`, `rc_verbs` or `dc`.
    pub name: &'static str,
    /// The devices that it uses.
    pub devices: Vec<Device>,
    /// Why it cannot be used, if so.
    pub unavailable: Option<Error>,
}

impl Context {
    /// A context with the settings of the `UCX_*` variables.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts from the `UCX_*` variables, and lets the program change them.
    pub fn builder() -> ContextBuilder {
        ContextBuilder {
            settings: Settings::from_env(),
            drivers: Vec::new(),
        }
    }

    /// The settings in force.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// Every lane, the usable ones first.
    pub fn lanes(&self) -> Vec<LaneStatus> {
        let found = |driver: &Arc<dyn Driver>| LaneStatus {
            name: driver.name(),
            devices: driver.devices(),
            unavailable: None,
        };
        let missing = self.0.missing.iter().map(|(name, why)| LaneStatus {
            name,
            devices: Vec::new(),
            unavailable: Some(why.clone()),
        });
        self.0.drivers.iter().map(found).chain(missing).collect()
    }

    /// The state of the cache that keeps buffers registered with RDMA devices, or why there is none.
    pub fn registration_cache(&self) -> Result<CacheStatus> {
        self.0.registrar.cache.clone()?.status()
    }

    /// A zeroed region with every right. Peers on this host access it directly, at memory speed.
    /// It takes one descriptor. If the process has less than a quarter of those left, it is
    /// [user memory](crate::Memory::User) instead, which is slower to reach.
    pub fn allocate(&self, len: usize) -> Result<Region> {
        self.allocate_with(len, RegionOptions::default())
    }

    /// As [`Context::allocate`], with options.
    pub fn allocate_with(&self, len: usize, options: RegionOptions) -> Result<Region> {
        self.0.registrar.allocate(len, options)
    }

    /// Makes the user's own bytes a region with every right. [`Region::into_vec`] gives them back.
    ///
    /// Only this process, or its RDMA device, writes them: other accesses are served by its workers,
    /// or are single-copy reads by a peer on this host.
    pub fn register(&self, bytes: Vec<u8>) -> Result<Region> {
        self.register_with(bytes, RegionOptions::default())
    }

    /// As [`Context::register`], with options.
    pub fn register_with(&self, bytes: Vec<u8>, options: RegionOptions) -> Result<Region> {
        let lend = |bytes: &mut Vec<u8>| &raw mut bytes[..];
        // SAFETY: the bytes are borrowed exclusively.
        unsafe { self.0.registrar.own(bytes, (options, true), lend) }
    }

    /// Makes any memory a region.
    ///
    /// # Safety
    /// Until the last clone of the region is dropped, the `len` bytes at `start` must stay valid
    /// and must not be borrowed as a slice. They must be writable, unless peers have only
    /// [`Rights::READ`](crate::Rights::READ) and nothing is written through the region.
    pub unsafe fn register_raw(
        &self,
        start: *mut u8,
        len: usize,
        options: RegionOptions,
    ) -> Result<Region> {
        let registrar = &self.0.registrar;
        // SAFETY: our caller keeps the bytes for as long as the region.
        unsafe { registrar.adopt(start, len, options, Backing::Borrowed) }
    }
}

/// Chooses the settings of a [`Context`]. The first bad value is reported by [`build`](Self::build).
#[must_use]
pub struct ContextBuilder {
    settings: Result<Settings>,
    drivers: Vec<Arc<dyn Driver>>,
}

impl ContextBuilder {
    /// Sets one setting by its variable's name, with or without `UCX_`.
    pub fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.settings = self.settings.and_then(|mut settings| {
            settings.set(name, &value.to_string())?;
            Ok(settings)
        });
        self
    }

    /// Replaces all settings, those from the variables included.
    pub fn settings(mut self, settings: Settings) -> Self {
        self.settings = Ok(settings);
        self
    }

    /// Adds a lane. A context that is given any uses none of the built-in ones.
    pub fn driver(mut self, driver: Arc<dyn Driver>) -> Self {
        self.drivers.push(driver);
        self
    }

    /// Looks for the lanes. It fails if a setting is bad, or if no lane is left.
    pub fn build(self) -> Result<Context> {
        let (mut settings, mut drivers, mut missing) = (self.settings?, self.drivers, Vec::new());
        settings.validate()?;
        if settings.log_level.is_some() {
            ucs::log::start(&settings);
        }
        settings.warn_of_mistakes();
        settings.single_copy &= settings.allows_transport("cma");
        let mut causes = String::new();
        let probes = drivers.is_empty().then(|| uct::probe(&settings));
        for probe in probes.unwrap_or_default() {
            match probe.driver {
                Ok(driver) => drivers.push(driver),
                // As for a worker: quietly lacking this lane would fail far from the cause.
                Err(why) if why.kind() == ucs::ErrorKind::Exhausted && probe.name == "tcp" => {
                    return Err(why);
                }
                Err(why) => {
                    if probe.wanted {
                        causes += &format!("; {}: {why}", probe.name);
                    }
                    missing.push((probe.name, why));
                }
            }
        }
        if drivers.is_empty() {
            if causes.is_empty() {
                causes = "; the lanes are self, shm, tcp, rc_verbs and dc".into();
            }
            return Err(error!(
                NoDevice,
                "UCX_TLS={} leaves no usable lane{causes}", settings.lanes
            ));
        }
        let (version, names) = (crate::VERSION, names(&drivers).join(", "));
        ucs::log!(INFO, "rucx {version} is loaded, and has the lanes {names}");
        let domain = drivers.iter().find_map(|driver| driver.domain());
        let promise = Promise::take();
        let cache = Cache::new(domain.as_ref(), &settings);
        if let (Some(_), Err(why)) = (&domain, &cache) {
            ucs::log!(INFO, "there is no registration cache: {why}");
        }
        let registrar = Arc::new(Registrar {
            regions: Default::default(),
            atomics: (domain.as_ref()).map_or(AtomicMode::Cpu, |_| settings.atomic_mode),
            domain,
            cache,
            _promise: promise,
            single_copy: settings.single_copy,
        });
        let helper = match settings.helper_thread {
            true => Helper::get(uct::Host::current().network).inspect_err(warn_of_no_helper),
            false => Err(error!(Unsupported, "UCX_HELPER_THREAD=n")),
        };
        Ok(Context(Arc::new(Shared {
            settings,
            drivers,
            missing,
            registrar,
            helper,
            usage: Usage::default(),
        })))
    }
}

pub(crate) fn warn_of_no_helper(cause: &Error) {
    ucs::log!(
        WARN,
        "with no helper thread, data moves only while its worker is called: {cause}"
    );
}
