//! For tests of the RDMA lanes: a lane with registered memory, and the controls of the mlx5 double.

pub mod double;
mod station;

pub use station::{Heard, Station, drive};

use std::sync::Arc;
use ucs::{Result, Settings};
use uct::Driver;

/// The driver of a lane, under the environment's settings and then these.
pub fn driver(lane: &str, changes: &[(&str, &str)]) -> Result<Arc<dyn Driver>> {
    let mut settings = Settings::from_env()?;
    for (name, value) in changes.iter().chain(&[("TLS", lane)]) {
        settings.set(name, value)?;
    }
    let probe = uct::probe(&settings)
        .into_iter()
        .find(|probe| probe.name == lane);
    probe.expect("the name of a lane").driver
}

/// Why there is no such [`driver`].
#[track_caller]
pub fn refusal(lane: &str, changes: &[(&str, &str)]) -> String {
    driver(lane, changes)
        .err()
        .expect("the lane is unavailable")
        .to_string()
}

/// What the listing says under `name` of a driver's first device.
#[track_caller]
pub fn fact(driver: &dyn Driver, name: &str) -> String {
    let mut facts = driver.devices().remove(0).facts.into_iter();
    facts
        .find(|fact| fact.0 == name)
        .expect("the fact is listed")
        .1
}
