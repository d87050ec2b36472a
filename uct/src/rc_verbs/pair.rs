//! Makes and connects a reliable-connection queue pair.

use crate::verbs::mlx5::{self, Mlx5, Role};
use crate::verbs::sys::{self, Plain, ibv_qp_attr_mask as Mask};
use crate::verbs::{PathSettings, Port, PortAddress, PortQueues, QueuePair, resolve};
use ucs::{ErrorKind, Result};

/// On other devices than mlx5, inline data beyond this makes every slot of a send queue larger, for little gain.
const INLINE: usize = 128;

/// A queue pair in INIT that receives through the port's shared queue, and how many bytes it takes inline.
pub(super) fn create(queues: &PortQueues, depth: u32, inline: usize) -> Result<(QueuePair, usize)> {
    let (mut wanted, domain) = (sys::ibv_qp_init_attr::zeroed(), queues.raw_queues().0);
    (_, wanted.send_cq, wanted.srq) = queues.raw_queues();
    (wanted.recv_cq, wanted.qp_type) = (wanted.send_cq, sys::ibv_qp_type::IBV_QPT_RC);
    wanted.cap = QueuePair::capacity(depth, inline);
    let pair = match Mlx5::for_port(&queues.port) {
        Ok(mlx5) => mlx5.create(queues, depth, Role::Connected)?,
        // SAFETY: the domain and the queues are live and of this port.
        Err(_) => unsafe {
            QueuePair::new(&queues.port, "queue pair", |context| {
                wanted.qp_context = context;
                sys::ibv_create_qp(domain, &mut wanted)
            })
        }?,
    };
    pair.open_to_peers()?;
    // Some providers cut it down instead of refusing.
    Ok((pair, inline.min(wanted.cap.max_inline_data as usize)))
}

/// How many bytes, up to `wanted`, the port's queue pairs take inline. Only making one tells.
pub(super) fn inline_limit(queues: &PortQueues, depth: u32, wanted: usize) -> Result<usize> {
    if Mlx5::for_port(&queues.port).is_ok() {
        return Ok(wanted.min(mlx5::INLINE));
    }
    let wanted = wanted.min(INLINE);
    match create(queues, depth, wanted) {
        Err(cause) if wanted > 0 && cause.kind() != ErrorKind::Exhausted => {
            inline_limit(queues, depth, wanted.saturating_sub(32))
        }
        made => made.map(|made| made.1),
    }
}

/// Takes a queue pair from INIT to RTS, with what both ports can do.
pub(super) fn connect(
    pair: &QueuePair,
    (ours, theirs): (&Port, &PortAddress),
    their_number: u32,
    (first_packet, their_first): (u32, u32),
    paths: &PathSettings,
) -> Result<()> {
    let mask = Mask::IBV_QP_AV
        | Mask::IBV_QP_PATH_MTU
        | Mask::IBV_QP_DEST_QPN
        | Mask::IBV_QP_RQ_PSN
        | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
        | Mask::IBV_QP_MIN_RNR_TIMER;
    let fill = |attributes: &mut sys::ibv_qp_attr| {
        attributes.ah_attr = paths.path(ours, theirs);
        attributes.path_mtu = ours.address.mtu.min(theirs.mtu).into();
        attributes.dest_qp_num = their_number;
        attributes.rq_psn = their_first;
        attributes.max_dest_rd_atomic = ours.address.read_depth;
        attributes.min_rnr_timer = paths.rnr_timer;
    };
    resolve(|| pair.change(sys::ibv_qp_state::IBV_QPS_RTR, mask, fill))?;
    paths.start_sending(pair, first_packet, ours.read_depth(theirs.read_depth))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verbs::mlx5::comparison::{
        Circuit, check_last_receives, compare_failures, compare_requests,
    };

    fn circuit(queues: &PortQueues, depth: u32, settings: &ucs::Settings) -> (QueuePair, Circuit) {
        let [pair, other] = [(); 2].map(|()| create(queues, depth, mlx5::INLINE).unwrap().0);
        let ports = (&*queues.port, &queues.port.address);
        let paths = PathSettings::new(settings);
        for (from, to) in [(&pair, &other), (&other, &pair)] {
            connect(from, ports, to.number(), (0, 0), &paths).unwrap();
        }
        let circuit = Circuit {
            aim: None,
            receiver: other.number(),
            _rest: Box::new(other),
        };
        (pair, circuit)
    }

    #[test]
    #[ignore = "needs an mlx5 device"]
    fn direct_requests_are_those_of_libmlx5() {
        compare_requests(circuit, false);
    }

    #[test]
    #[ignore = "needs an mlx5 device"]
    fn a_destroyed_pairs_receives_belong_to_no_later_one() {
        check_last_receives(|queues, depth, settings| {
            let (pair, port) = (create(queues, depth, 0).unwrap().0, &*queues.port);
            let paths = PathSettings::new(settings);
            connect(&pair, (port, &port.address), pair.number(), (0, 0), &paths).unwrap();
            pair
        });
    }

    #[test]
    #[ignore = "needs the mlx5 double"]
    fn failures_of_the_double_read_the_same_on_both_paths() {
        compare_failures(circuit);
    }
}
