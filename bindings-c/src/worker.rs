//! `ucp_worker_h`: making, describing, progressing and sleeping on a worker.

use crate::abi::ucs_status_t::*;
use crate::abi::{
    ucp_wakeup_event_types::*, ucp_worker_address_attr_field::*, ucp_worker_attr_field::*,
};
use crate::abi::{ucp_worker_params_field::*, ucs_thread_mode::*, *};
use crate::argument::{answer, given, has, not_null, number, object};
use crate::boundary::{Result, enter, invalid, report, status};
use crate::context::transport_name;
use crate::endpoint::Endpoint;
use crate::handles::Handles;
use crate::listener::{ConnectionRequest, Listener};
use crate::loans::Loans;
use crate::pool::Pool;
use crate::text::{Name, print};
use crate::{blob, request};
use std::cell::Cell;
use std::ffi::{CString, c_int, c_uint, c_void};
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use ucp::raw::{self, EndpointId};

/// A lane as queries name it.
pub(crate) struct LaneLabel {
    pub(crate) lane: &'static str,
    pub(crate) transport: CString,
    pub(crate) devices: Vec<CString>,
}

/// The core's worker, and all that C holds of it. The cells are used under the core's guard.
// cbindgen would take a plain `repr(C)` as a wish to show the fields.
#[cfg_attr(unix, repr(C))]
pub struct Worker {
    /// It comes first, so that a fast path needs one register for both.
    pub(crate) core: raw::Worker,
    pub(crate) pool: Pool,
    pub(crate) loans: Loans,
    pub(crate) endpoints: Handles<Endpoint>,
    pub(crate) listeners: Handles<Listener>,
    pub(crate) clients: Handles<ConnectionRequest>,
    /// The other end of the last endpoint to itself that was not to loop back.
    pub(crate) twin: Cell<Option<EndpointId>>,
    /// The endpoint that the last stream poll ended on.
    pub(crate) polled: Cell<Option<EndpointId>>,
    pub(crate) labels: Vec<LaneLabel>,
    pub(crate) client_id: u64,
    thread_mode: ucs_thread_mode,
    in_callers_set: bool,
    ending: Cell<bool>,
    name: Name,
}

impl Worker {
    /// Whether it is being destroyed.
    #[inline(always)]
    pub(crate) fn is_ending(&self) -> bool {
        self.ending.get()
    }
}

fn labels(context: &ucp::Context) -> Vec<LaneLabel> {
    let label = |lane: ucp::LaneStatus| {
        let devices = lane.devices.into_iter().map(|device| device.name);
        LaneLabel {
            lane: lane.name,
            transport: CString::new(transport_name(lane.name)).unwrap_or_default(),
            devices: devices.flat_map(CString::new).collect(),
        }
    };
    context.lanes().into_iter().map(label).collect()
}

/// Adds the worker's descriptor to an epoll set of the caller's.
fn join(core: &raw::Worker, set: c_int, events: c_uint, user_data: *mut c_void) -> Result {
    let edge = if has!(events, UCP_WAKEUP_EDGE) {
        libc::EPOLLET
    } else {
        0
    };
    let mut event = libc::epoll_event {
        events: (libc::EPOLLIN | edge) as u32,
        u64: user_data.expose_provenance() as u64,
    };
    // SAFETY: the event is valid, and the kernel checks the descriptors.
    if unsafe {
        libc::epoll_ctl(
            set,
            libc::EPOLL_CTL_ADD,
            core.descriptor().as_raw_fd(),
            &mut event,
        )
    } < 0
    {
        return Err(report(ucs::Error::last_os(
            "add the worker to event_fd, which must be an epoll set",
        )));
    }
    Ok(())
}

/// Makes a worker, and opens its lanes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_create(
    context: ucp_context_h,
    params: *const ucp_worker_params_t,
    worker_p: *mut ucp_worker_h,
) -> ucs_status_t {
    // SAFETY: the context is live, `params` has the fields that it names, the caller offers the
    // place, and it keeps to the thread mode.
    status(|| unsafe {
        not_null!(params, worker_p);
        let context = object(context)?;
        let mode = given!(params.thread_mode, UCP_WORKER_PARAM_FIELD_THREAD_MODE).map_or(0, number);
        let modes = [
            UCS_THREAD_MODE_SINGLE,
            UCS_THREAD_MODE_SERIALIZED,
            UCS_THREAD_MODE_MULTI,
        ];
        let thread_mode = *modes
            .get(mode as usize)
            .ok_or_else(|| invalid("no such thread mode"))?;
        let loans = Loans::new(
            given!(params.am_alignment, UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT).unwrap_or(1),
        )?;
        let core = raw::Worker::new(&context.core, thread_mode == UCS_THREAD_MODE_MULTI)
            .map_err(report)?;
        let set = given!(params.event_fd, UCP_WORKER_PARAM_FIELD_EVENT_FD);
        if let Some(set) = set {
            let events = given!(params.events, UCP_WORKER_PARAM_FIELD_EVENTS).unwrap_or(0);
            join(
                &core,
                set,
                events,
                given!(params.user_data, UCP_WORKER_PARAM_FIELD_USER_DATA).unwrap_or_default(),
            )?;
        }
        *worker_p = Box::into_raw(Box::new(Worker {
            core,
            pool: Pool::new(context.shape, context.orphans.clone()),
            loans,
            endpoints: Handles::default(),
            listeners: Handles::default(),
            clients: Handles::default(),
            twin: Cell::default(),
            polled: Cell::default(),
            labels: labels(&context.core),
            client_id: given!(params.client_id, UCP_WORKER_PARAM_FIELD_CLIENT_ID).unwrap_or(0),
            thread_mode,
            in_callers_set: set.is_some(),
            ending: Cell::new(false),
            name: Name::new(given!(params.name, UCP_WORKER_PARAM_FIELD_NAME)),
        }));
        // It stays where it is, and `ucp_worker_destroy` shuts it down before it frees it.
        (**worker_p).core.accept_help();
        Ok(())
    })
}

/// Frees a worker with its endpoints, its listeners and the data that it lent. Requests that are
/// outstanding become `UCS_ERR_CANCELED`, without their callbacks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_destroy(worker: ucp_worker_h) {
    // SAFETY: the worker is live, and the caller gives it up. Its requests have ended before it is freed.
    enter(|| unsafe {
        if let Some(ending) = worker.as_ref() {
            let guard = ending.core.lock();
            if guard.in_callback() {
                return Err(invalid(
                    "a worker cannot be destroyed from its own callback",
                ));
            }
            ending.ending.set(true);
            guard.shut_down();
            drop(guard);
            drop(Box::from_raw(worker));
        }
        Ok(())
    })
}

/// Reports facts about a worker, its address among them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_query(
    worker: ucp_worker_h,
    attr: *mut ucp_worker_attr_t,
) -> ucs_status_t {
    // SAFETY: the worker is live, and `attr` has the fields that it names.
    status(|| unsafe {
        not_null!(attr);
        let worker = object(worker)?;
        answer!(
            attr.thread_mode,
            UCP_WORKER_ATTR_FIELD_THREAD_MODE,
            worker.thread_mode
        );
        answer!(
            attr.max_am_header,
            UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER,
            ucp::MAX_AM_HEADER
        );
        answer!(
            attr.name,
            UCP_WORKER_ATTR_FIELD_NAME,
            worker.name.to_field()
        );
        answer!(
            attr.max_debug_string,
            UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING,
            request::LONGEST_DESCRIPTION
        );
        if has!((*attr).field_mask, UCP_WORKER_ATTR_FIELD_ADDRESS) {
            let (address, length) = blob::lend(worker.core.address().as_bytes())?;
            ((*attr).address, (*attr).address_length) = (address.cast(), length);
        }
        Ok(())
    })
}

/// Deprecated: `ucp_worker_query`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_get_address(
    worker: ucp_worker_h,
    address_p: *mut *mut ucp_address_t,
    address_length_p: *mut usize,
) -> ucs_status_t {
    // SAFETY: the worker is live, and the caller offers the places.
    status(|| unsafe {
        not_null!(address_p, address_length_p);
        (*address_p.cast(), *address_length_p) =
            blob::lend(object(worker)?.core.address().as_bytes())?;
        Ok(())
    })
}

/// Frees an address that a worker gave.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_release_address(
    _worker: ucp_worker_h,
    address: *mut ucp_address_t,
) {
    // SAFETY: it was lent, and the caller gives it up.
    unsafe { blob::take_back(address.cast()) }
}

/// # Safety
/// `address` is null or points to an address, which may be damaged.
pub(crate) unsafe fn read_address(address: *const ucp_address_t) -> Result<ucp::Address> {
    // SAFETY: the caller's promise.
    ucp::Address::from_bytes(unsafe { blob::read(address.cast(), raw::address_len) }?)
        .map_err(report)
}

/// Reports facts about any worker's address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_address_query(
    address: *mut ucp_address_t,
    attr: *mut ucp_worker_address_attr_t,
) -> ucs_status_t {
    // SAFETY: the address is one, and `attr` has the fields that it names.
    status(|| unsafe {
        not_null!(attr);
        let address = read_address(address)?;
        answer!(
            attr.worker_uid,
            UCP_WORKER_ADDRESS_ATTR_FIELD_UID,
            address.worker().0
        );
        Ok(())
    })
}

fn describe(worker: &Worker) -> String {
    let address = worker.core.address();
    let lanes: Vec<_> = worker
        .core
        .lanes()
        .iter()
        .map(|lane| transport_name(lane.name()))
        .collect();
    let mut text = format!(
        "#\n# rucx worker {} ({})\n#\n",
        worker.name,
        address.worker()
    );
    text += &format!(
        "# address: {} bytes\n# lanes: {}\n",
        address.as_bytes().len(),
        lanes.join(", ")
    );
    for (lane, why) in worker.core.missing_lanes() {
        text += &format!("# without {}: {why}\n", transport_name(lane));
    }
    text + "#\n"
}

/// Describes a worker and its lanes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_print_info(worker: ucp_worker_h, stream: *mut libc::FILE) {
    // SAFETY: the worker is live and the stream is open.
    enter(|| unsafe {
        print(stream, &describe(object(worker)?));
        Ok(())
    })
}

/// Takes what has arrived, sends what waits and runs the callbacks that are due. It never blocks,
/// and returns 0 if nothing happened.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_progress(worker: ucp_worker_h) -> c_uint {
    #[inline(never)]
    extern "C" fn unbiased(worker: ucp_worker_h) -> c_uint {
        // SAFETY: the worker is null or live.
        let worker = unsafe { worker.as_ref() };
        enter(|| Ok(worker.map_or(0, |worker| worker.core.lock().progress() as c_uint)))
    }
    // SAFETY: the worker is live.
    match unsafe { worker.as_ref() }.and_then(|worker| worker.core.lock_biased()) {
        Some(guard) => catch_unwind(AssertUnwindSafe(
            #[inline(always)]
            || guard.progress(),
        ))
        .unwrap_or(0) as c_uint,
        None => unbiased(worker),
    }
}

/// Gives the descriptor to sleep on after `ucp_worker_arm`. It stays the worker's. A worker that was
/// given an `event_fd` returns `UCS_ERR_UNSUPPORTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_get_efd(worker: ucp_worker_h, fd: *mut c_int) -> ucs_status_t {
    // SAFETY: the worker is live, and the caller offers the place.
    status(|| unsafe {
        not_null!(fd);
        let worker = object(worker)?;
        if worker.in_callers_set {
            return Err(UCS_ERR_UNSUPPORTED);
        }
        *fd = worker.core.descriptor().as_raw_fd();
        Ok(())
    })
}

/// Makes the next event turn the descriptor readable. After `UCS_ERR_BUSY` do not sleep: progress,
/// and arm again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_arm(worker: ucp_worker_h) -> ucs_status_t {
    status(|| {
        // SAFETY: the worker is live.
        let worker = unsafe { object(worker) }?;
        worker.core.lock().arm().then_some(()).ok_or(UCS_ERR_BUSY)
    })
}

/// Sleeps until there is something to progress, the worker is signalled, or a signal handler runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_wait(worker: ucp_worker_h) -> ucs_status_t {
    // SAFETY: the worker is live.
    status(|| unsafe { object(worker) }.map(|worker| worker.core.sleep(None)))
}

/// A pause for a loop that watches `address`. It yields the CPU, and may return with no change.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_worker_wait_mem(_worker: ucp_worker_h, _address: *mut c_void) {
    // A peer's store into a mapping raises no event, so sleeping could miss it.
    std::thread::yield_now();
}

/// Ends the worker's present or next sleep. Any thread may call it, in any thread mode.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_signal(worker: ucp_worker_h) -> ucs_status_t {
    // SAFETY: the worker is live, and the signaller uses none of its cells.
    status(|| unsafe { object(worker) }.map(|worker| worker.core.signaller().signal()))
}
