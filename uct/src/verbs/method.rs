//! Whether a lane works its queues directly, and which masked atomics it offers; and opening it so.

use super::mlx5::{HAS_BARRIERS, Mlx5};
use super::sizes::Sizes;
use super::{Engine, Fabric, Transport, VerbsLane};
use crate::{Device, Lane, MAX_RAILS, WorkerId};
use std::sync::Arc;
use ucs::{Error, Result, Settings, error};

/// The widths in bytes, ORed together, of the masked atomics that a device performs as
/// [`Atomic::apply`](crate::Atomic::apply) does.
#[derive(Clone, Copy, Default)]
pub(crate) struct Widths {
    pub working: usize,
    /// Those whose old value comes back with each word's bytes reversed.
    pub reversed: usize,
}

impl Widths {
    pub const EACH: [usize; 3] = [8, 16, 32];
    pub const ALL: Self = Self {
        working: 8 | 16 | 32,
        reversed: 0,
    };

    /// The working ones, as listings show them.
    fn describe(self) -> String {
        let working = Self::EACH.iter().filter(|&width| self.working & width != 0);
        match Vec::from_iter(working.map(usize::to_string)) {
            none if none.is_empty() => "none".into(),
            list => list.join(", ") + " bytes",
        }
    }
}

/// The default is the portable path, with no masked atomics.
#[derive(Clone, Copy, Default)]
pub(crate) struct Method {
    pub direct: bool,
    /// For each port that has been checked.
    pub widths: [Option<Widths>; MAX_RAILS],
}

impl Method {
    /// For a fabric of one port.
    pub fn of_one(direct: bool, widths: Widths) -> Self {
        let widths = std::array::from_fn(|port| (port == 0).then_some(widths));
        Self { direct, widths }
    }

    /// What `prove` finds on each port for the direct path, or why the lane does not take that.
    pub fn prove_direct<T>(
        fabric: &Fabric,
        settings: &Settings,
        prove: impl Fn(usize) -> Result<T>,
    ) -> Result<Vec<T>> {
        if !settings.mlx5_direct {
            return Err(error!(Unsupported, "UCX_IB_MLX5_DIRECT=n"));
        } else if !HAS_BARRIERS {
            return Err(error!(
                Unsupported,
                "the direct path needs x86-64 or aarch64"
            ));
        }
        let prove = |port: usize| {
            let name = &fabric.ports[port].name;
            prove(port).map_err(|why| error!(Unsupported, "no direct path on {name}: {why}"))
        };
        let proved = fabric.all().map(prove).collect::<Result<_>>();
        proved.inspect_err(|why| ucs::log!(INFO, "{why}"))
    }

    /// A port as listings show it, with the reason why the path is not direct if there is one.
    pub fn describe(&self, fabric: &Fabric, port: usize, why: Option<&Error>) -> Device {
        let mut device = fabric.ports[port].describe();
        let path = why.map_or("direct".into(), |why| format!("verbs ({why})"));
        let widths = self.widths[port].unwrap_or_default().describe();
        (device.facts).extend([("path", path), ("masked atomics", widths)]);
        device
    }

    /// The widths that work on every port.
    pub(super) fn working_widths(&self) -> usize {
        let each = self.widths.iter().flatten().map(|it| it.working);
        each.reduce(|all, one| all & one).unwrap_or(0)
    }

    /// The widths that peers may ask of the first port. Unless it has been checked, that goes by its make.
    pub(super) fn served_widths(&self, fabric: &Fabric) -> usize {
        let by_make = || Mlx5::for_port(&fabric.ports[0]).ok().map(|_| Widths::ALL);
        self.widths[0].or_else(by_make).unwrap_or_default().working
    }

    /// Whether the port's device reverses the old value of a masked atomic of this width.
    pub(super) fn reverses(&self, port: usize, width: usize) -> bool {
        self.widths[port].is_some_and(|it| it.reversed & width != 0)
    }

    /// Whether masked atomics go through libmlx5.
    pub fn needs_raw_requests(&self) -> bool {
        !self.direct && self.working_widths() != 0
    }

    /// Opens a lane around the transport that `make` returns. While memory is short it tries
    /// again with smaller queues.
    pub fn open<T: Transport + 'static>(
        self,
        (fabric, worker, settings): (&Arc<Fabric>, WorkerId, &Settings),
        make: impl Fn(&mut Engine<T::Route>) -> Result<T>,
    ) -> Result<Box<dyn Lane>> {
        let open = |sizes| {
            let mut engine = Engine::new(fabric, worker, sizes, self)?;
            Ok((make(&mut engine)?, engine))
        };
        let sizes = Sizes::new(fabric, settings);
        let ((transport, engine), sizes) =
            sizes.shrink_to_fit(|it| crate::lock_memory(|| open(it)))?;
        ucs::log!(DEBUG, "a lane on {} has {sizes:?}", fabric.ports[0].name);
        Ok(match self.direct {
            true => Box::new(VerbsLane::<T, true>::new(engine, transport)?),
            false => Box::new(VerbsLane::<T, false>::new(engine, transport)?),
        })
    }

    /// [`Self::open`], or else the same by the portable path. That needs no doorbell of its own,
    /// of which a device has only so many, and a little less memory.
    pub fn open_somehow<T: Transport + 'static>(
        self,
        place: (&Arc<Fabric>, WorkerId, &Settings),
        make: impl Fn(&mut Engine<T::Route>) -> Result<T>,
    ) -> Result<Box<dyn Lane>> {
        match self.open(place, &make) {
            Err(why) if self.direct => {
                let lane = Self::default().open(place, make);
                lane.inspect(|_| ucs::log!(INFO, "this worker has no direct path: {why}"))
            }
            opened => opened,
        }
    }
}
