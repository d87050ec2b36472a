//! The tests of `ucp`, on its safe API.

mod access;
mod active;
mod buffer;
mod messages;
mod posted;
mod side;

use crate::input::{Operation, Spec};
use crate::measure::{Alarm, Bench, OneSided, Peer};
use access::Remote;
use active::Handler;
use messages::{HANDLER, TwoSided};
use side::Side;
use std::sync::Arc;
use ucp::{Context, Fits, Message, Mode, Result, Worker};

/// Makes a context and a worker, and connects them to the peer's.
pub fn open(spec: &Spec, peer: Peer<'_>, alarm: Alarm) -> Result<Box<dyn Bench>> {
    let context = Context::new()?;
    match spec.shared_worker {
        true => open_on(context.shared_worker()?, Handler::hook, spec, peer, alarm),
        false => open_on(context.worker()?, Handler::hook, spec, peer, alarm),
    }
}

/// `hook` is an argument because only a caller that knows the mode can tell that its result fits.
fn open_on<M: Mode, H: FnMut(&mut Message<'_, M>) + Fits<M>>(
    worker: Worker<M>,
    hook: fn(Arc<Handler<M>>) -> H,
    spec: &Spec,
    peer: Peer<'_>,
    alarm: impl FnOnce(ucp::Error) + Fits<M>,
) -> Result<Box<dyn Bench>> {
    let side = Side::connect(worker, spec, peer)?;
    side.endpoint.on_failure(alarm)?;
    let worker = &side.worker;
    match spec.test.operation {
        Operation::ActiveMessage => {
            let inbox = Arc::new(Handler::new(&side, spec)?);
            worker.on_message_or_rendezvous(HANDLER, hook(inbox.clone()))?;
            TwoSided::boxed(inbox, side, spec)
        }
        Operation::Tag | Operation::TagSync | Operation::Stream => {
            let inbox = posted::Posted::new(worker.context(), spec)?;
            TwoSided::boxed(inbox, side, spec)
        }
        _ => Ok(OneSided::boxed(Remote::new(side, spec, peer)?, spec)),
    }
}
