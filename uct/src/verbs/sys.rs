//! The bindings of libibverbs: loaded on demand with `verbs-dlopen`, otherwise linked.

#[cfg(feature = "verbs-dlopen")]
pub(crate) use rdma_mummy_sys::*;
#[cfg(not(feature = "verbs-dlopen"))]
pub(crate) use rdma_sys::{___ibv_query_port as ibv_query_port, *};

/// `struct ibv_gid_entry`, which `rdma-sys` lacks.
#[repr(C, align(8))]
#[derive(Default)]
pub(crate) struct GidEntry {
    pub gid: [u8; 16],
    pub index: u32,
    pub port: u32,
    pub kind: u32,
    pub interface: u32,
}
static_assertions::assert_eq_size!(GidEntry, [u8; 32]);

unsafe extern "C" {
    #[link_name = "_ibv_query_gid_ex"]
    pub(crate) fn query_gid_entry(
        context: *mut ibv_context,
        port: u32,
        index: u32,
        entry: *mut GidEntry,
        flags: u32,
        entry_size: usize,
    ) -> libc::c_int;
}

/// A C structure for which all zeroes are a valid value.
///
/// # Safety
/// It holds only numbers, raw pointers and unions of them.
pub(crate) unsafe trait Plain: Sized {
    /// The value whose every field is zero or null.
    #[inline(always)]
    fn zeroed() -> Self {
        // SAFETY: the trait's promise.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! plain {
    ($($name:ty),*) => {$(
        // SAFETY: the bindings give these enumerations as numbers, and there is no reference in them.
        unsafe impl Plain for $name {}
    )*};
}
plain!(
    ibv_ah_attr,
    ibv_cq_init_attr_ex,
    ibv_device_attr,
    ibv_parent_domain_init_attr,
    ibv_port_attr,
    ibv_qp_attr,
    ibv_qp_cap,
    ibv_qp_init_attr,
    ibv_qp_init_attr_ex,
    ibv_recv_wr,
    ibv_send_wr,
    ibv_sge,
    ibv_srq_init_attr,
    ibv_td_init_attr,
    ibv_wc
);
