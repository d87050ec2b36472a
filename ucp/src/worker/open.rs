//! Opens the lanes of a new worker.

use super::Core;
use super::sleep::{MAX_LANES, Sleep};
use crate::address::Address;
use crate::context::Context;
use crate::helper::Signs;
use crate::net::Net;
use crate::plan::LanePlan;
use crate::proto::cm::ConnectionManager;
use crate::proto::rma::{Initiator, Target};
use ucs::event::Interest;
use ucs::{Error, ErrorKind, Result};
use uct::Identity;

/// The lanes of a context that a worker could not open, and why.
pub(crate) type Missing = Vec<(&'static str, Error)>;

impl Core {
    pub(crate) fn open(context: &Context) -> Result<(Self, Missing)> {
        let (identity, sleep, registrar) =
            (Identity::generate()?, Sleep::new()?, &context.0.registrar);
        let (mut lanes, mut plans, mut missing) = (Vec::new(), Vec::new(), Missing::new());
        for driver in context.0.drivers.iter().take(MAX_LANES) {
            let (name, domain) = (driver.name(), driver.domain());
            match driver.open(&identity) {
                Ok(lane) => {
                    if let Some(descriptor) = lane.descriptor() {
                        sleep
                            .set
                            .add(descriptor, Interest::Read, lanes.len() as u64)?;
                    }
                    let native = domain.is_some_and(|domain| registrar.serves(&domain));
                    plans.push(LanePlan::new(
                        name,
                        lane.caps().clone(),
                        native,
                        registrar.cache.is_ok(),
                        context.settings(),
                    ));
                    lanes.push(lane);
                }
                // A worker that quietly lacks a lane every machine has would fail far from the cause.
                Err(cause) if cause.kind() == ErrorKind::Exhausted && domain.is_none() => {
                    return Err(cause);
                }
                Err(cause) => {
                    match cause.kind() {
                        ErrorKind::Unsupported => {
                            ucs::log!(DEBUG, "the lane {name} is unavailable: {cause}")
                        }
                        _ => ucs::log!(WARN, "the lane {name} is unavailable: {cause}"),
                    }
                    missing.push((name, cause));
                }
            }
        }
        if let (true, Some((_, first))) = (lanes.is_empty(), missing.first()) {
            let causes = Vec::from_iter(
                missing
                    .iter()
                    .map(|(name, cause)| format!("{name}: {cause}")),
            );
            return Err(Error::new(
                first.kind(),
                format_args!("no lane could be opened; {}", causes.join("; ")),
            ));
        }
        let addresses = plans
            .iter()
            .zip(&lanes)
            .map(|(plan, lane)| (plan.name, lane.address()));
        let address = Address::new(identity, addresses)?;
        let core = Self {
            signs: Signs::new(lanes.iter().find_map(|lane| lane.board())),
            net: Net::new(context, address, lanes.into(), plans.into()),
            tags: Default::default(),
            arrivals: Default::default(),
            streams: Default::default(),
            initiator: Initiator::new(context.settings()),
            target: Target::new(registrar),
            connections: ConnectionManager::new(sleep.set.clone()),
            pacer: Default::default(),
            service_at: 0,
            stand_in: Default::default(),
            lane: 0,
            sleep,
        };
        Ok((core, missing))
    }
}
