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

/// A request with its local memory as a list.
struct Listed<'a> {
    work: &'a Work<'a>,
    pieces: &'a [sys::ibv_sge],
    id: u64,
    flags: u32,
}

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
            Data::Registered(pieces) => (pieces, false),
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
                ([sys::ibv_sge { addr, length, lkey }, Plain::zeroed()], true)
            }
        };
        let flags = (u32::from(signalled) * Flags::IBV_SEND_SIGNALED.0)
            | (u32::from(inline) * Flags::IBV_SEND_INLINE.0);
        let listed = |pieces| Listed {
            work,
            pieces,
            id,
            flags,
        };
        // SAFETY: the caller's promise.
        unsafe {
            match self.builders {
                Some(builders) => self.build(builders.as_ptr(), listed(&pieces), to),
                None => {
                    let (first, end) =
                        (pieces[0].length == 0, 1 + usize::from(pieces[1].length > 0));
                    self.post_send(listed(&pieces[first.into()..end]))
                }
            }
        }
    }

    /// # Safety
    /// As [`Self::post`], for a pair with these builders. They pass over an empty piece.
    #[inline(always)]
    unsafe fn build(&self, own: *mut Builders, it: Listed<'_>, to: Option<&Aim>) -> io::Result<()> {
        let (pair, work) = (self.raw().cast::<sys::ibv_qp_ex>(), it.work);
        let (key, address, first) = (work.remote_key, work.remote_address, it.pieces[0]);
        // SAFETY: the caller's promise. The pair was made with each builder that its requests need.
        unsafe {
            sys::ibv_wr_start(pair);
            ((*pair).wr_id, (*pair).wr_flags) = (it.id, it.flags);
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
            match work.data {
                Data::Inline(..) => {
                    sys::ibv_wr_set_inline_data(pair, first.addr as _, first.length as _)
                }
                Data::Registered([_, second]) if second.length == 0 => {
                    sys::ibv_wr_set_sge(pair, first.lkey, first.addr, first.length)
                }
                Data::Registered(both) => sys::ibv_wr_set_sge_list(pair, 2, both.as_ptr()),
            }
            status(sys::ibv_wr_complete(pair))
        }
    }

    /// # Safety
    /// As [`Self::post`], and no piece is empty.
    #[inline(always)]
    unsafe fn post_send(&self, it: Listed<'_>) -> io::Result<()> {
        let (remote_addr, rkey) = (it.work.remote_address, it.work.remote_key);
        let atomic = |compare_add, swap| sys::atomic_t {
            remote_addr,
            compare_add,
            swap,
            rkey,
        };
        let mut request = sys::ibv_send_wr::zeroed();
        (request.wr_id, request.send_flags) = (it.id, it.flags);
        (request.sg_list, request.num_sge) = (it.pieces.as_ptr().cast_mut(), it.pieces.len() as _);
        request.wr.rdma = sys::rdma_t { remote_addr, rkey };
        let (opcode, immediate) = match it.work.verb {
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
