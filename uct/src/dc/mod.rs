//! The `dc` lane: Mellanox's dynamically connected transport, on the first port of the domain.
//!
//! A worker has one target (DCT) and a bounded pool of initiators (DCIs), however many peers it
//! has. There is no side channel: links are made and ended by greetings, and watched by probes.

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod greeting;
mod initiator;
mod masked;
mod mlx5;
mod pool;
mod proof;
mod session;
mod sessions;
mod target;

use crate::verbs::{Fabric, VerbsLane};
use crate::{Driver, Identity, driver::builtin};
use mlx5::Mlx5;
use sessions::Sessions;
use std::sync::Arc;
use ucs::{Error, Result, Settings};

/// The driver, if the device has DC and a lane on it passes its self-check.
pub(crate) fn driver(fabric: Arc<Fabric>, settings: Settings) -> Result<Arc<dyn Driver>> {
    let (port, domain) = (&fabric.ports[0], fabric.clone());
    let name = &port.name;
    let unfit = |why: Error| Error::new(why.kind(), format!("DC does not work on {name}: {why}"));
    let mlx5 = Mlx5::for_port(port).map_err(unfit)?;
    let widths = proof::run(&fabric, mlx5, &settings).map_err(unfit)?;
    let mut device = port.describe();
    device.facts.push(("masked atomics", widths.describe()));
    let open = move |owner: &Identity| {
        let make = |engine: &mut _| Sessions::new(engine, mlx5, widths, owner, &settings);
        VerbsLane::open(&fabric, &settings, make)
    };
    Ok(builtin("dc", vec![device], Some(domain), open))
}
