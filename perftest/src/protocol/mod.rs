//! The tests of `ucp`, on its safe API.

mod access;
mod active;
mod buffer;
mod messages;
mod posted;
mod side;

use crate::input::catalog::Operation;
use crate::input::spec::Spec;
use crate::measure::one_sided::OneSided;
use crate::measure::{Alarm, Bench, Peer, Role};
use messages::TwoSided;
use side::{Side, Threading};
use ucp::{Local, Result, Shared};

/// Makes a context and a worker, and connects them to the peer's.
pub fn open(spec: &Spec, peer: Peer<'_>, alarm: Alarm) -> Result<Box<dyn Bench>> {
    match spec.shared_worker {
        true => open_as::<Shared>(spec, peer, alarm),
        false => open_as::<Local>(spec, peer, alarm),
    }
}

fn open_as<M: Threading>(spec: &Spec, peer: Peer<'_>, alarm: Alarm) -> Result<Box<dyn Bench>> {
    let side = Side::<M>::connect(spec, peer, alarm)?;
    let role = Role::new(spec, peer);
    Ok(match spec.test.operation {
        operation if operation.is_one_sided() => {
            OneSided::boxed(access::Remote::new(side, spec, peer)?, spec, role)
        }
        Operation::ActiveMessage => {
            let inbox = active::Handled::new(&side, spec)?;
            Box::new(TwoSided::new(side, inbox, spec, role)?)
        }
        _ => {
            let inbox = posted::Posted::new(side.worker.context(), spec)?;
            Box::new(TwoSided::new(side, inbox, spec, role)?)
        }
    })
}
