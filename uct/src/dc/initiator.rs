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
