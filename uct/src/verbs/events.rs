//! A port's asynchronous events. Any worker of the context may read them, so what they mean is left
//! where the one that it concerns will find it.

use super::{Port, sys};
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use sys::ibv_event_type as Event;

/// What may have happened to a port. Connections follow no such change, but ride out a short one.
const CHANGES: [(u32, &str); 4] = [
    (Event::IBV_EVENT_PORT_ERR as u32, "has gone down"),
    (Event::IBV_EVENT_LID_CHANGE as u32, "has got another LID"),
    (Event::IBV_EVENT_GID_CHANGE as u32, "has got other GIDs"),
    (
        Event::IBV_EVENT_PKEY_CHANGE as u32,
        "has got other partition keys",
    ),
];

/// What the events have said of a port.
#[derive(Default)]
pub(crate) struct Health {
    dead: AtomicBool,
    /// The latest of [`CHANGES`], or zero.
    change: AtomicU32,
}

impl Health {
    /// Whether the device is beyond use.
    pub fn is_dead(&self) -> bool {
        self.dead.load(Ordering::Relaxed)
    }

    /// The latest change that may have cut its connections.
    pub fn change(&self) -> Option<&'static str> {
        describe(self.change.load(Ordering::Relaxed))
    }
}

fn describe(kind: u32) -> Option<&'static str> {
    CHANGES.iter().find(|it| it.0 == kind).map(|it| it.1)
}

/// The user context of a queue, whose event sets the flag. The flag must outlive the queue.
pub(super) fn flag(flag: &Arc<AtomicBool>) -> *mut c_void {
    Arc::as_ptr(flag).cast_mut().cast()
}

/// Takes and acknowledges the port's events.
pub(super) fn read(port: &Port) {
    let mut event = MaybeUninit::<sys::ibv_async_event>::zeroed();
    let (event, name) = (event.as_mut_ptr(), &port.name);
    // SAFETY: the context is open and does not block. The type is read as a number, since a newer
    // library has more than the bindings, and says which element there is. An event's queue lives
    // until the acknowledgement, and its user context is null or a `flag`.
    unsafe {
        let raise = |flag: *mut c_void| {
            (flag.cast::<AtomicBool>().as_ref()).inspect(|it| it.store(true, Ordering::Release));
        };
        while sys::ibv_get_async_event(port.context(), event) == 0 {
            let kind = (&raw const (*event).event_type).cast::<u32>().read();
            let (is, element) = (|event: Event| kind == event as u32, &(*event).element);
            match describe(kind) {
                Some(change) if element.port_num == port.number.into() => {
                    ucs::log!(WARN, "the RDMA port {name} {change}");
                    port.health.change.store(kind, Ordering::Relaxed);
                }
                _ if is(Event::IBV_EVENT_QP_LAST_WQE_REACHED) => raise((*element.qp).qp_context),
                _ if is(Event::IBV_EVENT_CQ_ERR) => raise((*element.cq).cq_context),
                _ if is(Event::IBV_EVENT_SRQ_ERR) => raise((*element.srq).srq_context),
                _ if is(Event::IBV_EVENT_DEVICE_FATAL) => {
                    ucs::log!(ERROR, "the RDMA device of {name} has failed");
                    port.health.dead.store(true, Ordering::Relaxed);
                }
                _ => ucs::log!(DEBUG, "{name} reports asynchronous event {kind}"),
            }
            sys::ibv_ack_async_event(event);
        }
    }
}
