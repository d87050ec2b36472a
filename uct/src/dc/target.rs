//! The worker's DC target, and the address that leads to one.

use super::initiator::READ_DEPTH;
use super::mlx5::{Mlx5, Role};
use crate::Secret;
use crate::verbs::sys::{self, Plain, ibv_qp_attr_mask as Mask};
use crate::verbs::{LaneAddress, PathSettings, Port, QueuePair, Rail};
use ucs::codec::Reader;
use ucs::{Result, error};

/// All that is needed to send to a worker.
#[derive(Clone, Debug)]
pub(super) struct Address {
    pub lane: LaneAddress,
    pub number: u32,
    /// The target's access key, which is random.
    pub key: u64,
}

/// The key travels under this, so that without the worker's secret its device refuses everything.
fn veil(secret: &Secret) -> u64 {
    let secret = u128::from_le_bytes(secret.0);
    secret as u64 ^ (secret >> 64) as u64
}

impl Address {
    pub fn write(&self, secret: &Secret, out: &mut Vec<u8>) {
        self.lane.write(out);
        out.extend(self.number.to_le_bytes());
        out.extend((self.key ^ veil(secret)).to_le_bytes());
    }

    pub fn read(secret: &Secret, from: &mut Reader<'_>) -> Result<Self> {
        Ok(Self {
            lane: LaneAddress::read(from)?,
            number: from.u32()? & 0xff_ffff,
            key: from.u64()? ^ veil(secret),
        })
    }

    /// An error unless the initiators on `port` can send there. They serve all peers, so nothing
    /// can be agreed with one.
    pub fn check_reached_from(&self, port: &Port) -> Result<()> {
        let (ours, theirs) = (&port.address, &self.lane.ports[0]);
        ours.check_reaches(theirs)?;
        let why = match (ours.mtu_bytes(), theirs.mtu_bytes()) {
            (a, b) if a != b => format!("DC needs one MTU, but ours is {a} and the peer's {b}"),
            _ if theirs.read_depth >= port.read_depth(READ_DEPTH) => return Ok(()),
            _ => "the peer's device serves too few reads at once for DC".into(),
        };
        Err(error!(Unreachable, "{why}"))
    }
}

/// A target in RTR, which is when it gets its number.
pub(super) fn create(
    mlx5: &Mlx5,
    rail: &Rail,
    paths: &PathSettings,
    access_key: u64,
) -> Result<QueuePair> {
    let (port, mut common) = (&rail.port, sys::ibv_qp_init_attr_ex::zeroed());
    (common.recv_cq, common.srq) = rail.raw_queues();
    common.send_cq = common.recv_cq;
    let target = mlx5.create(port, common, Role::Target(access_key))?;
    target.open_to_peers()?;
    let mask = Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_MIN_RNR_TIMER | Mask::IBV_QP_AV;
    target.change(sys::ibv_qp_state::IBV_QPS_RTR, mask, |attributes| {
        attributes.path_mtu = port.address.mtu.into();
        attributes.min_rnr_timer = paths.rnr_timer;
        attributes.ah_attr = paths.path(port, &port.address);
    })?;
    Ok(target)
}
