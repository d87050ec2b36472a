//! `ucp_listener_h`, and the clients that wait at one.

use crate::abi::{ucp_conn_request_attr_field::*, ucp_listener_attr_field::*};
use crate::abi::{ucp_listener_params_field::*, *};
use crate::argument::{answer, given, not_null, object, required};
use crate::boundary::{Result, enter, invalid, report, status};
use crate::endpoint::Endpoint;
use crate::socket;
use crate::worker::Worker;
use std::net::SocketAddr;
use ucp::raw::{ConnectionHandler, ListenerId};

/// A listener as C holds it.
pub struct Listener {
    worker: &'static Worker,
    id: ListenerId,
    address: SocketAddr,
}

/// A waiting client. It lasts until it is answered or the listener's worker is destroyed.
pub struct ConnectionRequest {
    worker: &'static Worker,
    core: ucp::ConnectionRequest,
}

/// Uses a client's handle up. Any worker's thread may.
///
/// # Safety
/// The handle is null or live.
pub(crate) unsafe fn claim(request: ucp_conn_request_h) -> Result<ucp::ConnectionRequest> {
    // SAFETY: the caller's promise.
    let clients = &unsafe { object(request) }?.worker.clients;
    let answered = || invalid("the connection request has been answered");
    Ok(clients.remove(request).ok_or_else(answered)?.core)
}

/// # Safety
/// `params` has the fields that it names.
unsafe fn handler(
    worker: &'static Worker,
    params: *const ucp_listener_params_t,
) -> Result<ConnectionHandler> {
    // SAFETY: the caller's promise; its function gets the argument that came with it.
    unsafe {
        let ask = given!(params.conn_handler, UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
        let tell = given!(
            params.accept_handler,
            UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER
        );
        let ask = ask.map(|it| (it.cb, it.arg));
        match (ask, tell.map(|it| (it.cb, it.arg))) {
            (Some((Some(call), arg)), None) => Ok(Box::new(move |core| {
                call(worker.clients.add(ConnectionRequest { worker, core }), arg)
            })),
            (None, Some((Some(call), arg))) => Ok(Box::new(move |core| {
                let guard = worker.core.lock();
                if let Ok(id) = guard.accept(core).map_err(report) {
                    call(Endpoint::handle(worker, &guard, id), arg);
                }
            })),
            _ => Err(invalid(
                "a listener needs either a conn_handler or an accept_handler",
            )),
        }
    }
}

/// Listens on a socket address. One that is in use gives `UCS_ERR_BUSY`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_create(
    worker: ucp_worker_h,
    params: *const ucp_listener_params_t,
    listener_p: *mut ucp_listener_h,
) -> ucs_status_t {
    // SAFETY: the worker outlives its listeners and their handlers, `params` has the fields that it
    // names, and the caller offers the place.
    status(|| unsafe {
        not_null!(params, listener_p);
        let worker = object(worker)?;
        let address = required!(params.sockaddr, UCP_LISTENER_PARAM_FIELD_SOCK_ADDR);
        let (address, handler) = (socket::from_c(address)?, handler(worker, params)?);
        let listening = worker.core.lock().listen(address, Some(handler));
        let (id, address) = listening.map_err(report)?;
        *listener_p = worker.listeners.add(Listener {
            worker,
            id,
            address,
        });
        Ok(())
    })
}

/// Stops listening. Endpoints that came through the listener stay.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_destroy(listener: ucp_listener_h) {
    enter(|| {
        // SAFETY: the listener is live.
        let Listener { worker, id, .. } = *unsafe { object(listener) }?;
        worker.core.lock().unlisten(id);
        worker.listeners.remove(listener);
        Ok(())
    })
}

/// Reports where a listener listens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_query(
    listener: ucp_listener_h,
    attr: *mut ucp_listener_attr_t,
) -> ucs_status_t {
    // SAFETY: the listener is live, and `attr` has the fields that it names.
    status(|| unsafe {
        not_null!(attr);
        let address = object(listener)?.address;
        answer! {
            attr.sockaddr, UCP_LISTENER_ATTR_FIELD_SOCKADDR, socket::to_c(address);
        }
        Ok(())
    })
}

/// Turns a client down: its endpoint fails with `UCS_ERR_REJECTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_reject(
    listener: ucp_listener_h,
    conn_request: ucp_conn_request_h,
) -> ucs_status_t {
    status(|| {
        not_null!(listener);
        // SAFETY: the request is live.
        unsafe { claim(conn_request) }.map(ucp::ConnectionRequest::reject)
    })
}

/// Reports facts about a waiting client.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_conn_request_query(
    conn_request: ucp_conn_request_h,
    attr: *mut ucp_conn_request_attr_t,
) -> ucs_status_t {
    // SAFETY: the request is live, and `attr` has the fields that it names.
    status(|| unsafe {
        not_null!(attr);
        let client = &object(conn_request)?.core;
        answer! {
            attr.client_address, UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR, socket::to_c(client.peer_addr());
            attr.client_id, UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID, client.client_id();
        }
        Ok(())
    })
}
