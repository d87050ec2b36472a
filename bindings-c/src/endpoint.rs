//! `ucp_ep_h`: making, describing and closing an endpoint.
//!
//! A handle lasts until it is closed or its worker is destroyed. The core's endpoint may go
//! earlier; its id then names nothing, and calls fail.

use crate::abi::{ucp_ep_attr_field::*, ucp_ep_close_flags::*, ucp_ep_close_mode::*};
use crate::abi::{ucp_ep_params_field::*, ucp_ep_params_flags_field::*, ucs_status_t::*};
use crate::abi::{ucp_ep_perf_attr_field::*, ucp_ep_perf_param_field::*, *};
use crate::argument::{answer, given, has, not_null, object, required};
use crate::boundary::{Result, enter, invalid, report, status};
use crate::operation::{Kind, Options, block_on};
use crate::text::{Name, print};
use crate::worker::{Worker, read_address};
use crate::{listener, socket};
use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_uint, c_void};
use std::ptr;
use ucp::raw::{EndpointId, EndpointInfo, Guard, Started};
use ucp::{LanePlan, Memory, Operation};

/// An endpoint as C holds it. The cells are used under the worker's guard.
pub struct Endpoint {
    worker: *const Worker,
    pub(crate) id: EndpointId,
    pub(crate) user_data: Cell<*mut c_void>,
    name: RefCell<Name>,
}

impl Endpoint {
    #[inline(always)]
    pub(crate) fn worker<'a>(&self) -> &'a Worker {
        // SAFETY: the worker owns its endpoints, and is not destroyed during a call on one.
        unsafe { &*self.worker }
    }

    /// The handle of the core's endpoint, or null if it has none.
    #[inline]
    pub(crate) fn find(guard: &Guard<'_>, id: EndpointId) -> ucp_ep_h {
        ptr::with_exposed_provenance_mut(guard.user_data(id))
    }

    /// The handle of the core's endpoint, made if need be.
    #[inline]
    pub(crate) fn handle(worker: &Worker, guard: &Guard<'_>, id: EndpointId) -> ucp_ep_h {
        let mut handle = Self::find(guard, id);
        if handle.is_null() {
            handle = worker.endpoints.add(Self {
                worker,
                id,
                user_data: Cell::default(),
                name: RefCell::default(),
            });
            guard.set_user_data(id, handle.expose_provenance());
        }
        handle
    }

    /// Locks its worker.
    pub(crate) fn lock<'a>(&self) -> Guard<'a> {
        self.worker().core.lock()
    }

    fn info(&self) -> Result<EndpointInfo> {
        self.lock().endpoint_info(self.id).map_err(report)
    }

    fn plan(&self, info: &EndpointInfo) -> Option<&LanePlan> {
        let lanes = self.worker().core.lanes();
        lanes.iter().find(|plan| Some(plan.name()) == info.lane)
    }
}

/// Applies the parameters that can change.
///
/// # Safety
/// The endpoint is live, and `params` has the fields that it names.
unsafe fn adjust(ep: ucp_ep_h, params: *const ucp_ep_params_t) -> Result {
    // SAFETY: the caller's promise. A close drops the handler before it frees the endpoint.
    unsafe {
        let endpoint = object(ep)?;
        let guard = endpoint.lock();
        if let Some(ucp_err_handler { cb, arg }) =
            given!(params.err_handler, UCP_EP_PARAM_FIELD_ERR_HANDLER)
        {
            let handler = Box::new(move |error| {
                cb.inspect(|call| call((*ep).user_data.get(), ep, report(error)));
            });
            let set = guard.set_error_handler(endpoint.id, handler);
            set.map_err(report)?;
            endpoint.user_data.set(arg);
        }
        given!(params.user_data, UCP_EP_PARAM_FIELD_USER_DATA)
            .inspect(|&data| endpoint.user_data.set(data));
        if let name @ Some(_) = given!(params.name, UCP_EP_PARAM_FIELD_NAME) {
            endpoint.name.replace(Name::new(name));
        }
    }
    Ok(())
}

/// The next of the endpoints to the worker itself that pair with each other.
fn next_twin(worker: &Worker, guard: &Guard<'_>) -> ucs::Result<EndpointId> {
    if let Some(twin) = worker.twin.take() {
        if guard.endpoint_info(twin)?.failure.is_none() {
            return Ok(twin);
        }
        drop(guard.close(twin, true));
    }
    let [first, second] = guard.connect_twins()?;
    worker.twin.set(Some(second));
    Ok(first)
}

/// # Safety
/// `params` has the fields that it names.
unsafe fn connect(
    worker: &Worker,
    guard: &Guard<'_>,
    params: *const ucp_ep_params_t,
) -> Result<EndpointId> {
    // SAFETY: the caller's promise.
    let made = unsafe {
        let flags = given!(params.flags, UCP_EP_PARAM_FIELD_FLAGS).unwrap_or(0);
        let request = given!(params.conn_request, UCP_EP_PARAM_FIELD_CONN_REQUEST);
        let address = given!(params.address, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
        let dials = has!(flags, UCP_EP_PARAMS_FLAGS_CLIENT_SERVER);
        match (dials, request, address) {
            (true, ..) | (false, None, None) => {
                let Some(target) = given!(params.sockaddr, UCP_EP_PARAM_FIELD_SOCK_ADDR) else {
                    return Err(invalid(
                        "an endpoint needs an address, a sockaddr or a conn_request",
                    ));
                };
                let source = given!(params.local_sockaddr, UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR);
                let source = source.map(|source| socket::from_c(source)).transpose()?;
                let sends_id = has!(flags, UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID);
                let client_id = if sends_id { worker.client_id } else { 0 };
                guard.dial(vec![socket::from_c(target)?], source, client_id)
            }
            (false, Some(request), _) => guard.accept(listener::claim(request)?),
            (false, None, Some(address)) => match read_address(address)? {
                own if has!(flags, UCP_EP_PARAMS_FLAGS_NO_LOOPBACK)
                    && own == *worker.core.address() =>
                {
                    next_twin(worker, guard)
                }
                address => guard.connect(&address, 0),
            },
        }
    };
    made.map_err(report)
}

/// Makes an endpoint. It never waits: operations queue until the peer has been reached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_create(
    worker: ucp_worker_h,
    params: *const ucp_ep_params_t,
    ep_p: *mut ucp_ep_h,
) -> ucs_status_t {
    // SAFETY: the worker is live, `params` has the fields that it names, and the caller offers the
    // place.
    status(|| unsafe {
        not_null!(params, ep_p);
        let worker = object(worker)?;
        let guard = worker.core.lock();
        let ep = Endpoint::handle(worker, &guard, connect(worker, &guard, params)?);
        adjust(ep, params)?;
        *ep_p = ep;
        Ok(())
    })
}

/// Deprecated. Changes an endpoint's `err_handler`, `user_data` or `name`, at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_modify_nb(
    ep: ucp_ep_h,
    params: *const ucp_ep_params_t,
) -> ucs_status_ptr_t {
    // SAFETY: the endpoint is live, and `params` has the fields that it names.
    enter(|| unsafe {
        not_null!(params);
        let peers = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS as u64
            | UCP_EP_PARAM_FIELD_SOCK_ADDR as u64
            | UCP_EP_PARAM_FIELD_CONN_REQUEST as u64;
        if has!((*params).field_mask, peers) {
            return Err(invalid("an endpoint's peer cannot be changed"));
        }
        adjust(ep, params).map(|()| ptr::null_mut())
    })
}

/// Frees the handle of the endpoint `id`, and begins its close.
fn end(worker: &Worker, guard: &Guard<'_>, ep: ucp_ep_h, id: EndpointId, force: bool) -> Started {
    if let Err(cause) = guard.check_usable() {
        return cause.into();
    }
    guard.set_user_data(id, 0);
    worker.endpoints.remove(ep);
    // The core ends a reply endpoint by itself, some time after its peer has gone.
    let known = guard.endpoint_info(id);
    known.map_or(Started::DONE, |_| guard.close(id, force))
}

/// # Safety
/// The endpoint is live, the caller gives it up, and `options` are as `Options::run` demands.
unsafe fn close(ep: ucp_ep_h, force: bool, options: &Options) -> Result<ucs_status_ptr_t> {
    // SAFETY: the caller's promise.
    unsafe {
        let (worker, id) = object(ep).map(|endpoint| (endpoint.worker(), endpoint.id))?;
        options.run(worker, |start| Ok(end(worker, start.guard, ep, id, force)))
    }
}

/// Closes an endpoint once what it sent has been delivered, or with `UCP_EP_CLOSE_FLAG_FORCE`
/// cancels that. The handle is gone whatever the result; its requests and keys stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_close_nbx(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    enter(|| unsafe {
        let options = Options::read(param, Kind::Send)?;
        close(ep, has!(options.flags, UCP_EP_CLOSE_FLAG_FORCE), &options)
    })
}

/// Deprecated: `ucp_ep_close_nbx`, with a `ucp_ep_close_mode`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_close_nb(ep: ucp_ep_h, mode: c_uint) -> ucs_status_ptr_t {
    let force = mode == UCP_EP_CLOSE_MODE_FORCE as c_uint;
    // SAFETY: the contract of an operation.
    enter(|| unsafe { close(ep, force, &Options::bytes(None)) })
}

/// Deprecated: `ucp_ep_close_nbx` with no flag.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_disconnect_nb(ep: ucp_ep_h) -> ucs_status_ptr_t {
    // SAFETY: the same contract.
    unsafe { ucp_ep_close_nb(ep, UCP_EP_CLOSE_MODE_FLUSH as c_uint) }
}

/// Deprecated: `ucp_ep_close_nbx` with no flag, progressing until it has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_destroy(ep: ucp_ep_h) {
    // SAFETY: the contract of an operation.
    enter(|| unsafe {
        let (worker, id) = object(ep).map(|endpoint| (endpoint.worker(), endpoint.id))?;
        block_on(worker, |guard| end(worker, guard, ep, id, false))
    })
}

/// # Safety
/// `list` is the caller's, with the entries that it describes.
unsafe fn list_lanes(endpoint: &Endpoint, list: *mut ucp_transports_t) -> Result {
    let (lane, used) = (endpoint.info()?.lane, endpoint.lock().devices(endpoint.id));
    let mut found = Vec::new();
    for label in (endpoint.worker().labels.iter()).filter(|label| Some(label.lane) == lane) {
        let is_used = |name: &&CString| used.iter().any(|it| it.as_bytes() == name.as_bytes());
        let mut devices = Vec::from_iter(label.devices.iter().filter(is_used));
        devices.extend(label.devices.first().filter(|_| devices.is_empty()));
        found.extend(devices.into_iter().map(|device| ucp_transport_entry {
            transport_name: label.transport.as_ptr(),
            device_name: device.as_ptr(),
        }));
    }
    // SAFETY: the caller's promise; no more than its entries are written.
    unsafe {
        let (entries, size) = ((*list).entries, (*list).entry_size);
        found.truncate((*list).num_entries as usize);
        for (index, entry) in found.iter().enumerate() {
            not_null!(entries);
            let (from, to) = (ptr::from_ref(entry), entries.byte_add(index * size));
            ptr::copy(from.cast::<u8>(), to.cast(), size.min(size_of_val(entry)));
        }
        (*list).num_entries = found.len() as c_uint;
    }
    Ok(())
}

/// Reports facts about an endpoint. Asking for socket addresses that it lacks gives
/// `UCS_ERR_NOT_CONNECTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_query(ep: ucp_ep_h, attr: *mut ucp_ep_attr_t) -> ucs_status_t {
    // SAFETY: the endpoint is live, and `attr` has the fields and the array that it names.
    status(|| unsafe {
        not_null!(attr);
        let endpoint = object(ep)?;
        let _guard = endpoint.lock();
        let sockets = || endpoint.info()?.sockets.ok_or(UCS_ERR_NOT_CONNECTED);
        answer! {
            attr.name, UCP_EP_ATTR_FIELD_NAME, endpoint.name.borrow().to_field();
            attr.user_data, UCP_EP_ATTR_FIELD_USER_DATA, endpoint.user_data.get();
            attr.local_sockaddr, UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR, socket::to_c(sockets()?.0);
            attr.remote_sockaddr, UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR, socket::to_c(sockets()?.1);
        }
        if has!((*attr).field_mask, UCP_EP_ATTR_FIELD_TRANSPORTS) {
            list_lanes(endpoint, &raw mut (*attr).transports)?;
        }
        Ok(())
    })
}

/// Estimates the time of a message from typical figures for the lane. It measures nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_evaluate_perf(
    ep: ucp_ep_h,
    param: *const ucp_ep_evaluate_perf_param_t,
    attr: *mut ucp_ep_evaluate_perf_attr_t,
) -> ucs_status_t {
    // SAFETY: the endpoint is live, and both structs have the fields that they name.
    status(|| unsafe {
        not_null!(param, attr);
        let endpoint = object(ep)?;
        let size = required!(param.message_size, UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE);
        let plan = endpoint.plan(&endpoint.info()?);
        let caps = plan.ok_or(UCS_ERR_NOT_CONNECTED)?.caps();
        let nanoseconds =
            f64::from(caps.latency_ns) + size as f64 / f64::from(caps.bytes_per_ns.max(1));
        answer! {
            attr.estimated_time, UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME, nanoseconds / 1e9;
        }
        Ok(())
    })
}

fn describe(endpoint: &Endpoint) -> Result<String> {
    let _guard = endpoint.lock();
    let info = endpoint.info()?;
    let mut text = format!("#\n# rucx endpoint {}\n#\n", endpoint.name.borrow());
    if let Some((peer, plan)) = info.peer.zip(endpoint.plan(&info)) {
        text += &format!("# to worker {peer} on the lane {}\n", plan.name());
        for (sizes, protocol) in plan.ranges(Operation::Tag, Memory::User) {
            let least = sizes.start();
            text += &format!("# tagged messages from {least} bytes: {protocol}\n");
        }
    }
    if let Some(why) = info.failure {
        text += &format!("# failed: {why}\n");
    }
    Ok(text + "#\n")
}

/// Describes an endpoint: its peer, its lane and the protocol for each size of message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_print_info(ep: ucp_ep_h, stream: *mut libc::FILE) {
    // SAFETY: the endpoint is live and the stream is open.
    enter(|| unsafe {
        print(stream, &describe(object(ep)?)?);
        Ok(())
    })
}
