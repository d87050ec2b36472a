//! Makes and revives DC initiators.

use super::destination::Paths;
use super::masked::Widths;
use super::mlx5::{Mlx5, Role};
use crate::verbs::sys::{self, Plain, ibv_qp_attr_mask as Mask, ibv_qp_state as State};
use crate::verbs::{PathSettings, Port, PortQueues, QueuePair, Work};
use std::sync::Arc;
use ucs::Result;

/// The most bytes in an inline request. It also makes a send slot large enough for the longest
/// masked atomic, which the library does not count when it sizes the queue.
pub(super) const INLINE: usize = 128;

/// How DC is used on one port, by all workers of a context.
pub(super) struct Recipe {
    pub mlx5: &'static Mlx5,
    pub port: Arc<Port>,
    pub paths: PathSettings,
    pub widths: Widths,
    /// How many reads and atomics an initiator has outstanding.
    pub read_depth: u8,
    pub known: Paths,
}

impl Recipe {
    /// Whether the initiators take raw requests.
    pub fn is_raw(&self) -> bool {
        self.widths.working != 0
    }

    /// An initiator that is ready to send.
    pub fn create(&self, queues: &PortQueues, depth: u32) -> Result<QueuePair> {
        use sys::ibv_qp_create_send_ops_flags as Ops;
        let mut common = sys::ibv_qp_init_attr_ex::zeroed();
        (common.send_cq, common.recv_cq) = (queues.raw_queues().0, queues.raw_queues().0);
        common.cap.max_send_wr = depth;
        common.cap.max_send_sge = Work::MAX_PIECES as u32;
        common.cap.max_inline_data = INLINE as u32;
        common.comp_mask = sys::ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS.0;
        let ops = Ops::IBV_QP_EX_WITH_SEND
            | Ops::IBV_QP_EX_WITH_RDMA_WRITE
            | Ops::IBV_QP_EX_WITH_RDMA_READ
            | Ops::IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
            | Ops::IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
        common.send_ops_flags = ops.0.into();
        let pair = (self.mlx5).create(&self.port, common, Role::Initiator(self.is_raw()))?;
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
