//! Owners of the objects of libibverbs. Each destroys its object when dropped, and keeps the port
//! open until then. A queue pair must be dropped before the queues that it reports to.

use super::mlx5::Builders;
use super::sys::{self, Plain};
use super::{Port, events};
use rustix::process::{Resource, getrlimit};
use std::fmt::Display;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use ucs::event::failed;
use ucs::settings::format_size;
use ucs::{Error, Result, error};

/// The soft limit on locked memory in bytes, if there is one.
pub(super) fn locked_memory_limit() -> Option<usize> {
    Some(getrlimit(Resource::Memlock).current? as usize)
}

/// The failure of the call that just returned null. Queues and registrations count as locked memory.
#[cold]
fn failure(action: impl Display) -> Error {
    let cause = io::Error::last_os_error();
    match (cause.raw_os_error(), locked_memory_limit()) {
        (Some(0), _) => error!(Io, "cannot {action}: the device's library gives no reason"),
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => error!(
            Exhausted,
            "cannot {action}: {cause}; the locked-memory limit is {}, raise `ulimit -l`",
            format_size(limit)
        ),
        _ => Error::os(action, cause),
    }
}

/// Reads the status of a call that returns an error number, or -1 and sets `errno`.
#[inline(always)]
pub(crate) fn status(code: libc::c_int) -> io::Result<()> {
    #[cold]
    fn cause(code: libc::c_int) -> io::Error {
        match code {
            -1 => io::Error::last_os_error(),
            _ => io::Error::from_raw_os_error(code.saturating_abs()),
        }
    }
    if code == 0 { Ok(()) } else { Err(cause(code)) }
}

/// Makes reads of an event descriptor return at once.
pub(super) fn set_nonblocking(fd: BorrowedFd<'_>) -> Result<()> {
    rustix::io::ioctl_fionbio(fd, true).map_err(failed("set up an RDMA event descriptor"))
}

type Destroy<T> = unsafe extern "C" fn(*mut T) -> libc::c_int;

/// An object, and the call that destroys it. A forked child leaves it alone: it is the parent's.
pub(crate) struct Owned<T> {
    raw: NonNull<T>,
    destroy: Destroy<T>,
    process: u32,
}

// SAFETY: libibverbs lets any thread use any object.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what `create` returns, which is to do `action` on `device`.
    ///
    /// # Safety
    /// That is null, or a new object that `destroy` ends.
    pub unsafe fn new(
        destroy: Destroy<T>,
        action: &str,
        device: &str,
        create: impl FnOnce() -> *mut T,
    ) -> Result<Self> {
        // Some providers refuse without setting it, and an old value would name the wrong cause.
        // SAFETY: it is this thread's `errno`.
        unsafe { libc::__errno_location().write(0) };
        let raw = create();
        Ok(Self {
            raw: NonNull::new(raw).ok_or_else(|| failure(format_args!("{action} {device}")))?,
            destroy,
            process: std::process::id(),
        })
    }

    /// Whether this process is a forked child of the one that made it.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    #[inline(always)]
    pub fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        // SAFETY: the object is live and ours.
        if let Err(cause) = status(unsafe { (self.destroy)(self.raw()) }) {
            let kind = std::any::type_name::<T>();
            ucs::log!(WARN, "cannot destroy an {kind}: {cause}");
        }
    }
}

/// A protection domain whose queues only one thread at a time uses.
pub(super) struct ThreadDomain {
    domain: Owned<sys::ibv_pd>,
    _thread: Owned<sys::ibv_td>,
}

impl ThreadDomain {
    /// One within the port's own, which the caller keeps open. Few providers have them.
    pub fn new(port: &Port) -> Result<Self> {
        let (context, action) = (port.context(), "create a thread domain on");
        // SAFETY: since rdma-core 17 every context ends a `verbs_context` with these calls. The
        // wrappers of `rdma-sys` do not find it. Both objects are new.
        unsafe {
            let offset = std::mem::offset_of!(sys::verbs_context, context);
            let all: *mut sys::verbs_context = context.wrapping_byte_sub(offset).cast();
            let (Some(create), Some(destroy), Some(join)) = (
                (*all).alloc_td,
                (*all).dealloc_td,
                (*all).alloc_parent_domain,
            ) else {
                return Err(error!(Unsupported, "{} has no thread domains", port.name));
            };
            let create = || create(context, &mut sys::ibv_td_init_attr::zeroed());
            let thread = Owned::new(destroy, action, &port.name, create)?;
            let mut wanted = sys::ibv_parent_domain_init_attr::zeroed();
            (wanted.pd, wanted.td) = (port.domain(), thread.raw());
            let join = || join(context, &mut wanted);
            Ok(Self {
                domain: Owned::new(sys::ibv_dealloc_pd, action, &port.name, join)?,
                _thread: thread,
            })
        }
    }

    pub fn raw(&self) -> *mut sys::ibv_pd {
        self.domain.raw()
    }
}

/// A queue pair of any type.
pub(crate) struct QueuePair {
    pair: Owned<sys::ibv_qp>,
    /// Present if libmlx5 has made it for posting with builders.
    pub(super) builders: Option<NonNull<Builders>>,
    /// The pair's user context, which whoever reads the port's events sets.
    receives_ended: Arc<AtomicBool>,
    port: Arc<Port>,
}

// SAFETY: the builders are part of the pair, which any thread may use.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// What to ask for: `depth` requests, each with two pieces or so many bytes inline.
    pub fn capacity(depth: u32, inline: usize) -> sys::ibv_qp_cap {
        sys::ibv_qp_cap {
            max_send_wr: depth,
            max_send_sge: 2,
            max_inline_data: inline as u32,
            ..Plain::zeroed()
        }
    }

    /// Makes one with `create`, which is handed the value for `qp_context`.
    ///
    /// # Safety
    /// `create` returns null, or a new queue pair of `port` with that context.
    pub unsafe fn new(
        port: &Arc<Port>,
        what: &str,
        create: impl FnOnce(*mut libc::c_void) -> *mut sys::ibv_qp,
    ) -> Result<Self> {
        let receives_ended = Arc::new(AtomicBool::new(false));
        let action = format!("create a {what} on");
        let create = || create(events::flag(&receives_ended));
        Ok(Self {
            // SAFETY: the caller vouches that `create` makes a new pair, if any.
            pair: unsafe { Owned::new(sys::ibv_destroy_qp, &action, &port.name, create) }?,
            builders: None,
            receives_ended,
            port: port.clone(),
        })
    }

    /// Whether the device has said that the pair holds no receive buffer any more.
    pub fn receives_ended(&self) -> bool {
        self.receives_ended.load(Ordering::Acquire)
    }

    #[inline(always)]
    pub fn raw(&self) -> *mut sys::ibv_qp {
        self.pair.raw()
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the pair is live.
        unsafe { (*self.raw()).qp_num }
    }

    /// Moves to `state`, with the attributes under `mask` that `fill` sets.
    pub fn change(
        &self,
        state: sys::ibv_qp_state::Type,
        mask: sys::ibv_qp_attr_mask,
        fill: impl FnOnce(&mut sys::ibv_qp_attr),
    ) -> Result<()> {
        let mut attributes = sys::ibv_qp_attr::zeroed();
        attributes.qp_state = state;
        (attributes.port_num, attributes.pkey_index) = (self.port.number, self.port.pkey_index);
        fill(&mut attributes);
        let mask = mask | sys::ibv_qp_attr_mask::IBV_QP_STATE;
        // SAFETY: the pair is live, and the attributes are valid.
        let code = unsafe { sys::ibv_modify_qp(self.raw(), &mut attributes, mask.0 as _) };
        status(code).map_err(|cause| {
            let state = ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][state as usize];
            let action = format!("move a queue pair of {} to {state}", self.port.name);
            Error::os(action, cause)
        })
    }

    /// Moves to a state that takes no attributes.
    pub fn enter(&self, state: sys::ibv_qp_state::Type) -> Result<()> {
        self.change(state, sys::ibv_qp_attr_mask(0), |_| {})
    }

    /// Moves to INIT as the target of peers' puts, gets and atomics.
    pub fn open_to_peers(&self) -> Result<()> {
        use sys::ibv_qp_attr_mask as Mask;
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        self.change(sys::ibv_qp_state::IBV_QPS_INIT, mask, |attributes| {
            attributes.qp_access_flags = self.port.access(ucs::memory::Rights::all());
        })
    }
}
