//! The `dc` lane: Mellanox's dynamically connected transport.
//!
//! On each port a worker has one target (DCT) and a bounded pool of initiators (DCIs), however many
//! peers it has. There is no side channel: links are made and ended by greetings, and watched by probes.

mod destination;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod greeting;
mod initiator;
mod keepalive;
mod masked;
mod mlx5;
mod pool;
mod proof;
mod session;
mod sessions;
mod target;

use crate::verbs::{Fabric, VerbsLane};
use crate::{Driver, Identity, driver::builtin};
use sessions::Sessions;
use std::sync::Arc;
use ucs::{Error, Result, Settings};

/// The driver, on those ports that have DC and pass its self-check, if any do.
pub(crate) fn driver(fabric: Arc<Fabric>, settings: Settings) -> Result<Arc<dyn Driver>> {
    let (mut devices, mut recipes, mut refusals) = (Vec::new(), Vec::new(), Vec::new());
    for (index, port) in fabric.ports.iter().enumerate() {
        let recipe = proof::run(&fabric.only(index), &settings).map(Arc::new);
        match &recipe {
            Ok(recipe) => {
                let mut device = port.describe();
                device
                    .facts
                    .push(("masked atomics", recipe.widths.describe()));
                device
                    .facts
                    .push(("read depth", recipe.read_depth.to_string()));
                devices.push(device);
            }
            Err(why) => refusals.push((
                why.kind(),
                format!("DC does not work on {}: {why}", port.name),
            )),
        }
        recipes.push(recipe.ok());
    }
    let reasons = Vec::from_iter(refusals.iter().map(|it| it.1.as_str())).join("; ");
    match refusals.first() {
        Some(&(kind, _)) if devices.is_empty() => return Err(Error::new(kind, reasons)),
        Some(_) => ucs::log!(INFO, "{reasons}"),
        None => {}
    }
    let domain = fabric.clone();
    let open = move |owner: &Identity| {
        let make = |engine: &mut _| Sessions::new(engine, &recipes, owner, &settings);
        VerbsLane::open(&fabric, owner.id, &settings, make)
    };
    Ok(builtin("dc", devices, Some(domain), open))
}
