//! The worker's DC targets, and the address that leads to them.

use super::initiator::Recipe;
use crate::verbs::mlx5::Role;
use crate::verbs::sys::{self, ibv_qp_attr_mask as Mask};
use crate::verbs::{LaneAddress, PortAddress, PortQueues, QueuePair};
use crate::{MAX_RAILS, Secret};
use ucs::codec::Reader;
use ucs::{Result, error};

/// All that is needed to send to a worker.
#[derive(Clone, Debug)]
pub(super) struct Address {
    pub lane: LaneAddress,
    /// The number of the target on each port.
    pub numbers: [u32; MAX_RAILS],
    /// The targets' access key, which is random.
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
        let numbers = &self.numbers[..self.lane.ports.len()];
        out.extend(numbers.iter().flat_map(|it| it.to_le_bytes()));
        out.extend((self.key ^ veil(secret)).to_le_bytes());
    }

    pub fn read(secret: &Secret, from: &mut Reader<'_>) -> Result<Self> {
        let (lane, mut numbers) = (LaneAddress::read(from)?, [0; MAX_RAILS]);
        for number in &mut numbers[..lane.ports.len()] {
            *number = from.u32()? & 0xff_ffff;
        }
        let key = from.u64()? ^ veil(secret);
        Ok(Self { lane, numbers, key })
    }
}

/// An error unless the two ports can do DC with each other. An initiator serves all peers, so
/// nothing can be agreed with one.
pub(super) fn check_alike(ours: &PortAddress, theirs: &PortAddress) -> Result<()> {
    let depths: (usize, usize) = (ours.read_depth.into(), theirs.read_depth.into());
    let (what, (ours, theirs)) = match (ours.mtu_bytes(), theirs.mtu_bytes()) {
        mtus if mtus.0 != mtus.1 => ("MTU", mtus),
        _ if depths.0 != depths.1 => ("read depth", depths),
        _ => return Ok(()),
    };
    Err(error!(
        Unreachable,
        "DC needs one {what}, but ours is {ours} and the peer's {theirs}"
    ))
}

/// A target in RTR, which is when it gets its number.
pub(super) fn create(recipe: &Recipe, queues: &PortQueues, access_key: u64) -> Result<QueuePair> {
    let (port, paths) = (&recipe.port, &recipe.paths);
    let target = recipe.mlx5.create(queues, 0, Role::Target(access_key))?;
    target.open_to_peers()?;
    let mask = Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_MIN_RNR_TIMER | Mask::IBV_QP_AV;
    target.change(sys::ibv_qp_state::IBV_QPS_RTR, mask, |attributes| {
        attributes.path_mtu = port.address.mtu.into();
        attributes.min_rnr_timer = paths.rnr_timer;
        attributes.ah_attr = paths.path(port, &port.address);
    })?;
    Ok(target)
}
