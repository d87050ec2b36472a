//! Makes the drivers of both RDMA lanes, on ports that are opened when the first is asked for.

use crate::driver::{Driver, check_listed};
use crate::verbs::Fabric;
use std::cell::OnceCell;
use std::sync::Arc;
use ucs::{Result, Settings};

pub(crate) struct Rdma {
    /// Within what devices take.
    settings: Settings,
    cuts: Vec<String>,
    fabric: OnceCell<Result<Arc<Fabric>>>,
}

impl Rdma {
    pub fn new(settings: &Settings) -> Self {
        let ((settings, cuts), fabric) = (settings.for_rdma(), OnceCell::new());
        Self {
            settings,
            cuts,
            fabric,
        }
    }

    pub fn driver(&self, lane: &str) -> Result<Arc<dyn Driver>> {
        let settings = self.settings.clone();
        let fabric = self.fabric.get_or_init(|| Fabric::open(&settings));
        let fabric = fabric.clone()?;
        self.cuts.iter().for_each(|cut| ucs::log::warn_once(cut));
        if lane == "dc" {
            return crate::dc::driver(fabric, settings);
        }
        // A list that asks for the direct path still gets the portable one where there is no other.
        let asks = |transport| settings.lanes.is_explicit() && settings.allows_transport(transport);
        let direct = settings.allows_transport("rc_mlx5") || asks("ud_mlx5");
        let portable = settings.allows_transport("rc_verbs") || settings.lanes.is_explicit();
        let allowed = [direct, portable].map(|it| check_listed(it, "UCX_TLS", &settings.lanes));
        crate::rc_verbs::driver(fabric, settings, allowed)
    }

    /// The ports that the settings allow and that work, if a lane was asked for.
    pub fn usable_ports(&self) -> Option<Result<Vec<String>>> {
        Some(self.fabric.get()?.clone().map(|it| it.usable.clone()))
    }
}
