//! The `rc_verbs` lane: a reliable-connection queue pair for each link and rail.
//!
//! A link is a link of a private tcp lane, the side channel, with the same index. That checks the
//! secret, settles simultaneous dials, carries the numbers of the queue pairs and reports a dead peer.

mod connections;
mod pair;
mod side;

use crate::verbs::{Fabric, VerbsLane};
use crate::{Driver, Identity};
use connections::Connections;
use std::sync::Arc;
use ucs::Settings;

pub(crate) fn driver(fabric: Arc<Fabric>, settings: Settings) -> Arc<dyn Driver> {
    let devices = fabric.ports.iter().map(|port| port.describe()).collect();
    let domain = fabric.clone();
    let open = move |owner: &Identity| {
        let make = |engine: &mut _| Connections::new(engine, owner, &settings);
        VerbsLane::open(&fabric, owner.id, &settings, make)
    };
    crate::driver::builtin("rc_verbs", devices, Some(domain), open)
}
