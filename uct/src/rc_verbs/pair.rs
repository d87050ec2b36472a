//! Makes, connects and posts to a reliable-connection queue pair.

use super::connections::Connection;
use crate::Atomic;
use crate::verbs::sys::{self, Plain, ibv_qp_attr_mask as Mask, ibv_wr_opcode as Opcode};
use crate::verbs::{PathSettings, Port, PortAddress, PortQueues, QueuePair, Route, Verb, Work};
use crate::verbs::{resolve, status};
use ucs::{ErrorKind, Result};

/// A queue pair in INIT that receives through the port's shared queue, and how many bytes it takes inline.
pub(super) fn create(queues: &PortQueues, depth: u32, inline: usize) -> Result<(QueuePair, usize)> {
    let mut wanted = sys::ibv_qp_init_attr::zeroed();
    (wanted.send_cq, wanted.srq) = queues.raw_queues();
    wanted.recv_cq = wanted.send_cq;
    wanted.qp_type = sys::ibv_qp_type::IBV_QPT_RC;
    wanted.cap.max_send_wr = depth;
    wanted.cap.max_send_sge = Work::MAX_PIECES as u32;
    wanted.cap.max_inline_data = inline as u32;
    // SAFETY: the domain and the queues are live and of this port.
    let pair = unsafe {
        QueuePair::new(&queues.port, "queue pair", |context| {
            wanted.qp_context = context;
            sys::ibv_create_qp(queues.port.domain(), &mut wanted)
        })
    }?;
    pair.open_to_peers()?;
    // Some providers cut it down instead of refusing.
    Ok((pair, inline.min(wanted.cap.max_inline_data as usize)))
}

/// How many bytes, up to `wanted`, the port's queue pairs take inline. Only making one tells.
pub(super) fn inline_limit(queues: &PortQueues, depth: u32, wanted: usize) -> Result<usize> {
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

impl Route for Connection {
    const SHARED: bool = false;

    #[inline(always)]
    unsafe fn post(
        &self,
        pair: &QueuePair,
        _rail: usize,
        work: &Work<'_>,
        id: u64,
        signalled: bool,
    ) -> std::io::Result<()> {
        use sys::ibv_send_flags as Flags;
        let (remote_addr, rkey) = (work.remote_address, work.remote_key);
        let atomic = |compare_add, swap| sys::atomic_t {
            remote_addr,
            compare_add,
            swap,
            rkey,
        };
        let mut request = sys::ibv_send_wr::zeroed();
        request.wr_id = id;
        request.sg_list = work.pieces().as_ptr().cast_mut();
        request.num_sge = work.pieces().len() as _;
        request.send_flags = (u32::from(signalled) * Flags::IBV_SEND_SIGNALED.0)
            | (u32::from(work.inline) * Flags::IBV_SEND_INLINE.0);
        request.wr.rdma = sys::rdma_t { remote_addr, rkey };
        request.opcode = match work.verb {
            Verb::Send => Opcode::IBV_WR_SEND,
            Verb::Write => Opcode::IBV_WR_RDMA_WRITE,
            Verb::WriteAndNotify(value) => {
                request.imm_data_invalidated_rkey_union.imm_data = value.to_be();
                Opcode::IBV_WR_RDMA_WRITE_WITH_IMM
            }
            Verb::Read => Opcode::IBV_WR_RDMA_READ,
            Verb::Atomic(&Atomic::Add(compare_add)) => {
                request.wr.atomic = atomic(compare_add, 0);
                Opcode::IBV_WR_ATOMIC_FETCH_AND_ADD
            }
            Verb::Atomic(&Atomic::CompareSwap { compare, swap }) => {
                request.wr.atomic = atomic(compare, swap);
                Opcode::IBV_WR_ATOMIC_CMP_AND_SWP
            }
            Verb::Atomic(_) => return Err(std::io::ErrorKind::Unsupported.into()),
        };
        // SAFETY: the caller vouches for the pair and the pieces, which the library only reads.
        status(unsafe { sys::ibv_post_send(pair.raw(), &mut request, &mut std::ptr::null_mut()) })
    }
}
