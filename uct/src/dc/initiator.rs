//! Makes and revives DC initiators.

use super::destination::Paths;
use crate::verbs::mlx5::{Mlx5, Role};
use crate::verbs::sys::{ibv_qp_attr_mask as Mask, ibv_qp_state as State};
use crate::verbs::{PathSettings, Port, PortQueues, QueuePair};
use std::sync::Arc;
use ucs::Result;

/// How DC is used on one port, by all workers of a context.
pub(super) struct Recipe {
    pub mlx5: &'static Mlx5,
    pub port: Arc<Port>,
    pub paths: PathSettings,
    /// How many reads and atomics an initiator has outstanding.
    pub read_depth: u8,
    pub known: Paths,
}

impl Recipe {
    /// An initiator that is ready to send. If `raw`, libmlx5 takes masked atomics for it.
    pub fn create(&self, queues: &PortQueues, depth: u32, raw: bool) -> Result<QueuePair> {
        let pair = self.mlx5.create(queues, depth, Role::Initiator(raw))?;
        self.start(&pair).map(|()| pair)
    }

    /// Makes a failed initiator, whose requests have all completed, ready to send again.
    pub fn revive(&self, pair: &QueuePair) -> Result<()> {
        pair.enter(State::IBV_QPS_RESET)?;
        self.start(pair)
    }

    fn start(&self, pair: &QueuePair) -> Result<()> {
        let (port, mask) = (&self.port, Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT);
        pair.change(State::IBV_QPS_INIT, mask, |_| {})?;
        let mask = Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_AV;
        pair.change(State::IBV_QPS_RTR, mask, |attributes| {
            attributes.path_mtu = port.address.mtu.into();
            attributes.ah_attr = self.paths.path(port, &port.address);
        })?;
        self.paths.start_sending(pair, 0, self.read_depth)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dc::{destination::Destination, target};
    use crate::verbs::Aim;
    use crate::verbs::mlx5::comparison::{Circuit, compare_failures, compare_requests};

    fn circuit(queues: &PortQueues, depth: u32, settings: &ucs::Settings) -> (QueuePair, Circuit) {
        let (port, key) = (&queues.port, 0x0123_4567_89ab_cdef);
        let recipe = Arc::new(Recipe {
            mlx5: Mlx5::for_port(port).unwrap(),
            port: port.clone(),
            paths: PathSettings::new(settings),
            read_depth: 1,
            known: Paths::default(),
        });
        let target = target::create(&recipe, queues, key).unwrap();
        let mut to = Destination::new(recipe.clone(), port.address, target.number(), key);
        to.prepare().unwrap();
        let circuit = Circuit {
            aim: Some(Aim { ..*to.aim() }),
            receiver: target.number(),
            _rest: Box::new((to, target)),
        };
        (recipe.create(queues, depth, true).unwrap(), circuit)
    }

    #[test]
    #[ignore = "needs an mlx5 device"]
    fn direct_requests_are_those_of_libmlx5() {
        compare_requests(circuit, true);
    }

    #[test]
    #[ignore = "needs the mlx5 double"]
    fn failures_of_the_double_read_the_same_on_both_paths() {
        compare_failures(circuit);
    }
}
