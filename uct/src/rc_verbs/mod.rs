//! The `rc_verbs` lane: a reliable-connection queue pair for each link and rail.
//!
//! A link is a link of a private tcp lane, the side channel, with the same index. That checks the
//! secret, settles simultaneous dials, carries the numbers of the queue pairs and reports a dead peer.

mod connections;
mod pair;
mod side;

use crate::verbs::{Fabric, Method, Proof, Widths, mlx5::Mlx5};
use crate::{Driver, Identity, driver::builtin};
use connections::Connections;
use std::sync::Arc;
use ucs::{Result, Settings};

/// The driver. It takes the direct path where it can, and else the portable one, as far as each is allowed.
pub(crate) fn driver(
    fabric: Arc<Fabric>,
    settings: Settings,
    [direct, portable]: [Result<()>; 2],
) -> Result<Arc<dyn Driver>> {
    let prove = |port| {
        let fabric = fabric.only(port);
        Mlx5::for_port(&fabric.ports[0])?;
        Proof::run(&fabric, &settings, |owner, settings| {
            let make = |engine: &mut _| Connections::new(engine, owner, settings);
            Method::of_one(true, Widths::ALL).open((&fabric, owner.id, settings), make)
        })
    };
    let proved = direct.and_then(|()| Method::prove_direct(&fabric, &settings, prove));
    if proved.is_err() {
        portable?;
    }
    let method = Method {
        direct: proved.is_ok(),
        widths: std::array::from_fn(|port| proved.as_ref().ok()?.get(port).copied()),
    };
    let describe = |port| method.describe(&fabric, port, proved.as_ref().err());
    let (devices, domain) = (fabric.all().map(describe).collect(), fabric.clone());
    let open = move |owner: &Identity| {
        let make = |engine: &mut _| Connections::new(engine, owner, &settings);
        method.open_somehow((&fabric, owner.id, &settings), make)
    };
    Ok(builtin("rc_verbs", devices, Some(domain), open))
}
