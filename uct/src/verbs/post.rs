//! Posts a work request through libibverbs: the portable path.
//!
//! libmlx5's builders take fewer instructions than `ibv_post_send`, which has no form for DC either.
//! Other providers lack them or, as Soft-RoCE's do, lose inline data.

use super::mlx5::{Builders, INLINE, RawRequest};
use super::sys::{self, Plain, ibv_send_flags as Flags, ibv_wr_opcode as Opcode};
use super::{Aim, Data, QueuePair, Verb, Work, status};
use crate::Atomic;
use std::io;
use std::mem::MaybeUninit;
use ucs::ViewMut;

type Pieces = (sys::ibv_sge, Option<sys::ibv_sge>);

impl QueuePair {
    /// Hands one request to the device. A DC initiator needs to know where `to`.
    ///
    /// # Safety
    /// The pair is ready to send and not full, and `to` is live. Inline data fits it. Registered
    /// pieces stay valid until the request has completed or the pair is destroyed. A masked atomic
    /// has a width that the pair was made for.
    #[inline(always)]
    pub(super) unsafe fn post(
        &self,
        work: &Work<'_>,
        to: Option<&Aim>,
        (id, signalled): (u64, bool),
    ) -> io::Result<()> {
        let mut joined = MaybeUninit::<[u8; INLINE]>::uninit();
        let (pieces, inline) = match work.data {
            Data::Registered(first, second) => ((first, second), false),
            Data::Inline(prefix, body) => {
                let mut start = body.as_ptr();
                if prefix.len() > 0 {
                    let joined = joined.as_mut_ptr().cast::<u8>();
                    // SAFETY: no pair takes more inline than there is room for here.
                    unsafe {
                        prefix.write(joined);
                        ViewMut::from_raw(joined.add(prefix.len()), body.len()).copy_from(body);
                    }
                    start = joined;
                }
                let (addr, length, lkey) = (start as u64, (prefix.len() + body.len()) as u32, 0);
                ((sys::ibv_sge { addr, length, lkey }, None), true)
            }
        };
        let flags = (u32::from(signalled) * Flags::IBV_SEND_SIGNALED.0)
            | (u32::from(inline) * Flags::IBV_SEND_INLINE.0);
        // SAFETY: the caller's promise.
        unsafe {
            match self.builders {
                Some(own) => self.build(own.as_ptr(), (work, pieces, to), (id, flags)),
                None => self.post_send((work, pieces), (id, flags)),
            }
        }
    }

    /// # Safety
    /// As [`Self::post`], for a pair with these builders. They pass over an empty piece.
    #[inline(always)]
    unsafe fn build(
        &self,
        own: *mut Builders,
        (work, (first, second), to): (&Work<'_>, Pieces, Option<&Aim>),
        (id, flags): (u64, u32),
    ) -> io::Result<()> {
        let pair = self.raw().cast::<sys::ibv_qp_ex>();
        let (key, address) = (work.remote_key, work.remote_address);
        // SAFETY: the caller's promise. The pair was made with each builder that its requests need.
        unsafe {
            ((*pair).wr_id, (*pair).wr_flags) = (id, flags);
            sys::ibv_wr_start(pair);
            match work.verb {
                Verb::Send(label) => sys::ibv_wr_send_imm(pair, label.to_le()),
                Verb::Write => sys::ibv_wr_rdma_write(pair, key, address),
                Verb::WriteAndNotify(value) => {
                    sys::ibv_wr_rdma_write_imm(pair, key, address, value.to_le())
                }
                Verb::Read => sys::ibv_wr_rdma_read(pair, key, address),
                Verb::Atomic(&Atomic::Add(addend)) => {
                    sys::ibv_wr_atomic_fetch_add(pair, key, address, addend)
                }
                Verb::Atomic(&Atomic::CompareSwap { compare, swap }) => {
                    sys::ibv_wr_atomic_cmp_swp(pair, key, address, compare, swap)
                }
                Verb::Atomic(_) => {
                    let request = RawRequest::new(self.number(), work, to);
                    (*own).raw_request.unwrap_unchecked()(own, (&raw const request).cast());
                    return status(sys::ibv_wr_complete(pair));
                }
            }
            if let Some(to) = to {
                (*own).set_address.unwrap_unchecked()(own, to.handle, to.target, to.key);
            }
            match (work.data, second) {
                (Data::Inline(..), _) => {
                    sys::ibv_wr_set_inline_data(pair, first.addr as _, first.length as _)
                }
                (_, None) => sys::ibv_wr_set_sge(pair, first.lkey, first.addr, first.length),
                (_, Some(second)) => sys::ibv_wr_set_sge_list(pair, 2, [first, second].as_ptr()),
            }
            status(sys::ibv_wr_complete(pair))
        }
    }

    /// # Safety
    /// As [`Self::post`].
    #[inline(always)]
    unsafe fn post_send(
        &self,
        (work, pieces): (&Work<'_>, Pieces),
        (id, flags): (u64, u32),
    ) -> io::Result<()> {
        let (remote_addr, rkey) = (work.remote_address, work.remote_key);
        let mut pieces = [pieces.0, pieces.1.unwrap_or(Plain::zeroed())];
        let used = usize::from(pieces[0].length == 0)..1 + usize::from(pieces[1].length > 0);
        let pieces = &mut pieces[used];
        let atomic = |compare_add, swap| sys::atomic_t {
            remote_addr,
            compare_add,
            swap,
            rkey,
        };
        let mut request = sys::ibv_send_wr::zeroed();
        (request.wr_id, request.send_flags) = (id, flags);
        (request.sg_list, request.num_sge) = (pieces.as_mut_ptr(), pieces.len() as _);
        request.wr.rdma = sys::rdma_t { remote_addr, rkey };
        let (opcode, immediate) = match work.verb {
            Verb::Send(label) => (Opcode::IBV_WR_SEND_WITH_IMM, label),
            Verb::Write => (Opcode::IBV_WR_RDMA_WRITE, 0),
            Verb::WriteAndNotify(value) => (Opcode::IBV_WR_RDMA_WRITE_WITH_IMM, value),
            Verb::Read => (Opcode::IBV_WR_RDMA_READ, 0),
            Verb::Atomic(&Atomic::Add(addend)) => {
                request.wr.atomic = atomic(addend, 0);
                (Opcode::IBV_WR_ATOMIC_FETCH_AND_ADD, 0)
            }
            Verb::Atomic(&Atomic::CompareSwap { compare, swap }) => {
                request.wr.atomic = atomic(compare, swap);
                (Opcode::IBV_WR_ATOMIC_CMP_AND_SWP, 0)
            }
            Verb::Atomic(_) => return Err(io::ErrorKind::Unsupported.into()),
        };
        request.opcode = opcode;
        request.imm_data_invalidated_rkey_union.imm_data = immediate.to_le();
        // SAFETY: the caller vouches for the pair and the pieces, which the library only reads.
        status(unsafe { sys::ibv_post_send(self.raw(), &mut request, &mut std::ptr::null_mut()) })
    }
}
