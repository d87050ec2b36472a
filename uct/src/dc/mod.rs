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
use crate::{Device, Domain, Driver, Identity, Lane};
use masked::Widths;
use mlx5::Mlx5;
use sessions::Sessions;
use std::sync::Arc;
use ucs::{Error, Result, Settings};

struct DcDriver {
    fabric: Arc<Fabric>,
    settings: Settings,
    mlx5: &'static Mlx5,
    widths: Widths,
}

/// The driver, if the device has DC and a lane on it passes its self-check.
pub(crate) fn driver(fabric: Arc<Fabric>, settings: &Settings) -> Result<Arc<dyn Driver>> {
    let port = &fabric.ports[0];
    let checked =
        Mlx5::for_port(port).and_then(|mlx5| Ok((mlx5, proof::run(&fabric, mlx5, settings)?)));
    let (mlx5, widths) = checked.map_err(|why| {
        Error::new(
            why.kind(),
            format_args!("DC does not work on {}: {why}", port.name),
        )
    })?;
    Ok(Arc::new(DcDriver {
        fabric,
        settings: settings.clone(),
        mlx5,
        widths,
    }))
}

fn open(
    fabric: &Fabric,
    mlx5: &'static Mlx5,
    widths: Widths,
    owner: &Identity,
    settings: &Settings,
) -> Result<Box<dyn Lane>> {
    let make = |engine: &mut _| Sessions::new(engine, mlx5, widths, owner, settings);
    Ok(Box::new(VerbsLane::open(fabric, settings, make)?))
}

impl Driver for DcDriver {
    fn name(&self) -> &'static str {
        "dc"
    }

    fn devices(&self) -> Vec<Device> {
        let mut device = self.fabric.ports[0].describe();
        device
            .facts
            .push(("masked atomics", self.widths.to_string()));
        vec![device]
    }

    fn open(&self, owner: &Identity) -> Result<Box<dyn Lane>> {
        open(&self.fabric, self.mlx5, self.widths, owner, &self.settings)
    }

    fn domain(&self) -> Option<Arc<dyn Domain>> {
        Some(self.fabric.clone())
    }
}
