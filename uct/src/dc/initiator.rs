//! Makes and revives DC initiators, and posts to them.

use super::masked;
use super::mlx5::{AddressVector, Mlx5, Role};
use super::target::Address;
use crate::Atomic;
use crate::verbs::sys::{self, Plain, ibv_qp_attr_mask as Mask, ibv_qp_state as State};
use crate::verbs::{Owned, PathSettings, Port, QueuePair, Rail, Verb, Work, status};
use std::io;
use std::sync::Arc;
use ucs::Result;

/// The most bytes in an inline request. It also makes a send slot large enough for the longest
/// masked atomic, which the library does not count when it sizes the queue.
pub(super) const INLINE: usize = 128;
/// How many reads and atomics an initiator has outstanding. DC's limit is lower than RC's, and only
/// recent libraries can tell it.
pub(super) const READ_DEPTH: u8 = 4;

/// How a lane makes its initiators.
#[derive(Clone, Copy)]
pub(super) struct Recipe {
    pub mlx5: &'static Mlx5,
    pub paths: PathSettings,
    /// Whether they take raw requests.
    pub raw: bool,
}

impl Recipe {
    /// An initiator that is ready to send.
    pub fn create(&self, rail: &Rail, depth: u32) -> Result<QueuePair> {
        use sys::ibv_qp_create_send_ops_flags as Ops;
        let mut common = sys::ibv_qp_init_attr_ex::zeroed();
        (common.send_cq, common.recv_cq) = (rail.raw_queues().0, rail.raw_queues().0);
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
        let pair = (self.mlx5).create(&rail.port, common, Role::Initiator(self.raw))?;
        self.start(&pair, &rail.port)?;
        Ok(pair)
    }

    /// Makes a failed initiator, whose requests have all completed, ready to send again.
    pub fn revive(&self, pair: &QueuePair, port: &Port) -> Result<()> {
        pair.enter(State::IBV_QPS_RESET)?;
        self.start(pair, port)
    }

    fn start(&self, pair: &QueuePair, port: &Port) -> Result<()> {
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT;
        pair.change(State::IBV_QPS_INIT, mask, |_| {})?;
        let mask = Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_AV;
        pair.change(State::IBV_QPS_RTR, mask, |attributes| {
            attributes.path_mtu = port.address.mtu.into();
            attributes.ah_attr = self.paths.path(port, &port.address);
        })?;
        let read_depth = port.read_depth(READ_DEPTH);
        self.paths.start_sending(pair, 0, read_depth)
    }
}

/// A peer's target, as each request names it.
pub(super) struct Destination {
    mlx5: &'static Mlx5,
    handle: Owned<sys::ibv_ah>,
    /// Kept open until the handle has gone.
    _port: Arc<Port>,
    number: u32,
    key: u64,
    /// Present if the initiators take raw requests.
    vector: Option<AddressVector>,
}

impl Destination {
    pub fn new(recipe: &Recipe, port: &Arc<Port>, to: &Address) -> Result<Self> {
        to.check_reached_from(port)?;
        let mut path = recipe.paths.path(port, &to.lane.ports[0]);
        let action = "find a path to the peer from";
        // SAFETY: the protection domain is live, and the handle is new.
        let handle = unsafe {
            let raw = sys::ibv_create_ah(port.domain(), &mut path);
            Owned::new(raw, sys::ibv_destroy_ah, action, &port.name)?
        };
        let vector = recipe.raw.then(|| recipe.mlx5.address_vector(&handle));
        let vector = (vector.transpose()?).map(|vector| masked::aim(vector, to.number, to.key));
        Ok(Self {
            mlx5: recipe.mlx5,
            handle,
            _port: port.clone(),
            number: to.number,
            key: to.key,
            vector,
        })
    }

    /// Posts a signalled request.
    ///
    /// # Safety
    /// As [`Route::post`](crate::verbs::Route::post), and `pair` is of the recipe that this was made with.
    #[inline]
    pub unsafe fn post(&self, pair: &QueuePair, work: &Work<'_>, id: u64) -> io::Result<()> {
        // SAFETY: the caller vouches for the pair, an initiator, which has both tables.
        unsafe {
            let extended = sys::ibv_qp_to_qp_ex(pair.raw());
            sys::ibv_wr_start(extended);
            ((*extended).wr_id, (*extended).wr_flags) =
                (id, sys::ibv_send_flags::IBV_SEND_SIGNALED.0);
            if self.build(extended, work).is_none() {
                sys::ibv_wr_abort(extended);
                return Err(io::ErrorKind::Unsupported.into());
            }
            status(sys::ibv_wr_complete(extended))
        }
    }

    /// # Safety
    /// As [`Self::post`], between the start and the end of a batch.
    #[inline]
    unsafe fn build(&self, pair: *mut sys::ibv_qp_ex, work: &Work<'_>) -> Option<()> {
        let (key, address, pieces) = (work.remote_key, work.remote_address, work.pieces());
        // SAFETY: the caller vouches for the pair and the pieces. Only builders that it has are read.
        unsafe {
            let builders = (self.mlx5.builders)(pair);
            match work.verb {
                Verb::Send => sys::ibv_wr_send(pair),
                Verb::Write => sys::ibv_wr_rdma_write(pair, key, address),
                Verb::WriteAndNotify(_) => return None,
                Verb::Read => sys::ibv_wr_rdma_read(pair, key, address),
                Verb::Atomic(&Atomic::Add(addend)) => {
                    sys::ibv_wr_atomic_fetch_add(pair, key, address, addend)
                }
                Verb::Atomic(&Atomic::CompareSwap { compare, swap }) => {
                    sys::ibv_wr_atomic_cmp_swp(pair, key, address, compare, swap)
                }
                Verb::Atomic(atomic) => {
                    let (number, to) = ((*pair).qp_base.qp_num, self.vector.as_ref()?);
                    let request = masked::request(atomic, number, to, work)?;
                    (*builders).raw_request?(builders, (&raw const request).cast());
                    return Some(());
                }
            }
            (*builders).set_address?(builders, self.handle.raw(), self.number, self.key);
            if work.inline {
                let buffers: [_; Work::MAX_PIECES] = std::array::from_fn(|at| sys::ibv_data_buf {
                    addr: pieces.get(at).map_or(0, |piece| piece.addr) as *mut _,
                    length: pieces.get(at).map_or(0, |piece| piece.length) as usize,
                });
                sys::ibv_wr_set_inline_data_list(pair, pieces.len(), buffers.as_ptr());
            } else {
                sys::ibv_wr_set_sge_list(pair, pieces.len(), pieces.as_ptr());
            }
        }
        Some(())
    }
}
