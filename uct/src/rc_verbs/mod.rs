//! The `rc_verbs` lane: a reliable-connection queue pair for each link and rail.
//!
//! A link is a link of a private tcp lane, the side channel, with the same index. That checks the
//! secret, settles simultaneous dials, carries the numbers of the queue pairs and reports a dead peer.

mod connections;
mod pair;
mod side;

use crate::verbs::{Fabric, VerbsLane};
use crate::{Device, Domain, Driver, Identity, Lane};
use connections::Connections;
use std::sync::Arc;
use ucs::{Result, Settings};

struct RcDriver {
    fabric: Arc<Fabric>,
    settings: Settings,
}

pub(crate) fn driver(fabric: Arc<Fabric>, settings: &Settings) -> Arc<dyn Driver> {
    Arc::new(RcDriver {
        fabric,
        settings: settings.clone(),
    })
}

impl Driver for RcDriver {
    fn name(&self) -> &'static str {
        "rc_verbs"
    }

    fn devices(&self) -> Vec<Device> {
        self.fabric
            .ports
            .iter()
            .map(|port| port.describe())
            .collect()
    }

    fn open(&self, owner: &Identity) -> Result<Box<dyn Lane>> {
        let make = |engine: &mut _| Connections::new(engine, owner, &self.settings);
        Ok(Box::new(VerbsLane::open(
            &self.fabric,
            &self.settings,
            make,
        )?))
    }

    fn domain(&self) -> Option<Arc<dyn Domain>> {
        Some(self.fabric.clone())
    }
}
