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
mod pool;
mod session;
mod sessions;
mod target;

use crate::verbs::{Fabric, Method, PathSettings, Proof, Widths, mlx5::Mlx5};
use crate::{Driver, Identity, driver::builtin};
use initiator::Recipe;
use sessions::Sessions;
use std::sync::Arc;
use ucs::{Error, Result, Settings, error};

/// How to use DC on the fabric's one port, if that passes the self-check on this path.
fn prove(fabric: &Arc<Fabric>, settings: &Settings, direct: bool) -> Result<(Arc<Recipe>, Widths)> {
    let port = &fabric.ports[0];
    let mlx5 = Mlx5::for_port(port).map_err(|why| error!(Unsupported, "{why}; use rc_verbs"))?;
    if !port.has_atomics() {
        return Err(error!(Unsupported, "the device has no atomics"));
    }
    let mut recipe = None;
    let widths = Proof::run(fabric, settings, |owner, settings| {
        let mut open = |widths, read_depth| {
            recipe = Some(Arc::new(Recipe {
                mlx5,
                port: port.clone(),
                paths: PathSettings::new(settings),
                read_depth,
                known: Default::default(),
            }));
            let recipes = std::slice::from_ref(&recipe);
            let make = |engine: &mut _| Sessions::new(engine, recipes, owner, settings);
            Method::of_one(direct, widths).open((fabric, owner.id, settings), make)
        };
        // An older libmlx5 has no raw requests, and only a recent one tells DC's own limit on reads.
        let mut open = |depth| open(Widths::ALL, depth).or_else(|_| open(Widths::default(), depth));
        let deepest = port.read_depth(port.address.read_depth);
        let lesser = [8, 4, 2, 1].into_iter().filter(|&depth| depth < deepest);
        let first = open(deepest);
        lesser.fold(first, |lane, depth| lane.or_else(|_| open(depth)))
    })?;
    Ok((recipe.expect("a lane has been opened"), widths))
}

/// The driver, on those ports that have DC and pass its self-check, if any do.
pub(crate) fn driver(fabric: Arc<Fabric>, settings: Settings) -> Result<Arc<dyn Driver>> {
    let prove = |port, direct| prove(&fabric.only(port), &settings, direct);
    let direct = Method::prove_direct(&fabric, &settings, |port| prove(port, true));
    let why = direct.as_ref().err().cloned();
    let proved: Vec<_> = match direct {
        Ok(all) => all.into_iter().map(Ok).collect(),
        Err(_) => fabric.all().map(|port| prove(port, false)).collect(),
    };
    let method = Method {
        direct: why.is_none(),
        widths: std::array::from_fn(|port| Some(proved.get(port)?.as_ref().ok()?.1)),
    };
    let (mut devices, mut refusals) = (Vec::new(), Vec::new());
    for ((index, port), proved) in fabric.ports.iter().enumerate().zip(&proved) {
        match proved {
            Ok((recipe, _)) => {
                let mut device = method.describe(&fabric, index, why.as_ref());
                (device.facts).push(("read depth", recipe.read_depth.to_string()));
                devices.push(device);
            }
            Err(why) => refusals.push(format!("DC does not work on {}: {why}", port.name)),
        }
    }
    let reasons = refusals.join("; ");
    match proved.iter().find_map(|it| it.as_ref().err()) {
        Some(first) if devices.is_empty() => return Err(Error::new(first.kind(), reasons)),
        Some(_) => ucs::log!(INFO, "{reasons}"),
        None => {}
    }
    let recipes = Vec::from_iter(proved.into_iter().map(|it| Some(it.ok()?.0)));
    let domain = fabric.clone();
    let open = move |owner: &Identity| {
        let make = |engine: &mut _| Sessions::new(engine, &recipes, owner, &settings);
        method.open_somehow((&fabric, owner.id, &settings), make)
    };
    Ok(builtin("dc", devices, Some(domain), open))
}
