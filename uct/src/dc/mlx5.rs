//! The part of `libmlx5` that DC needs, loaded at run time so that no program depends on it.

use crate::verbs::{Owned, Port, QueuePair, sys};
use libloading::Library;
use static_assertions::{assert_eq_size, const_assert_eq};
use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::sync::{Arc, OnceLock};
use ucs::{Result, error};

const WITH_DC: u64 = 1 << 1;
const WITH_SEND_OPS: u64 = 1 << 2;
const TYPE_TARGET: u32 = 1;
const TYPE_INITIATOR: u32 = 2;
const SEND_OP_RAW: u64 = 1 << 3;
const OBJECT_ADDRESS_HANDLE: u64 = 1 << 5;

/// `struct mlx5dv_qp_init_attr`, with its `struct mlx5dv_dc_init_attr` spelled out.
#[repr(C)]
#[derive(Default)]
struct PairAttributes {
    mask: u64,
    create_flags: [u32; 2],
    dc_kind: u32,
    access_key: u64,
    send_ops: u64,
}
assert_eq_size!(PairAttributes, [u8; 40]);
const_assert_eq!(offset_of!(PairAttributes, dc_kind), 16);

/// Which end of DC a queue pair is.
pub(super) enum Role {
    /// With its access key.
    Target(u64),
    /// With whether it takes raw requests.
    Initiator(bool),
}

/// The start of `struct mlx5dv_qp_ex`. `raw_request` exists only if the pair was made with it.
#[repr(C)]
pub(super) struct Builders {
    mask: u64,
    pub set_address: Option<unsafe extern "C" fn(*mut Self, *mut sys::ibv_ah, u32, u64)>,
    memory_keys: [usize; 7],
    pub raw_request: Option<unsafe extern "C" fn(*mut Self, *const c_void)>,
}
const_assert_eq!(offset_of!(Builders, raw_request), 72);

/// `struct mlx5_wqe_av`: a destination as the device reads it.
pub(super) type AddressVector = [u8; 48];

/// `struct mlx5dv_ah`.
#[repr(C)]
struct HandleFacts {
    vector: *const AddressVector,
    mask: u64,
}

pub(super) struct Mlx5 {
    is_supported: unsafe extern "C" fn(*mut sys::ibv_device) -> bool,
    create_pair: unsafe extern "C" fn(
        *mut sys::ibv_context,
        *mut sys::ibv_qp_init_attr_ex,
        *mut PairAttributes,
    ) -> *mut sys::ibv_qp,
    pub builders: unsafe extern "C" fn(*mut sys::ibv_qp_ex) -> *mut Builders,
    /// Takes a `struct mlx5dv_obj`: an object and a place for its facts, for each kind of object.
    inspect: unsafe extern "C" fn(*mut [[*mut c_void; 2]; 8], u64) -> c_int,
    _library: Library,
}

impl Mlx5 {
    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: it is rdma-core's provider, which libibverbs loads too; the types are its header's.
        unsafe {
            let library = Library::new("libmlx5.so.1")?;
            Ok(Self {
                is_supported: *library.get(b"mlx5dv_is_supported")?,
                create_pair: *library.get(b"mlx5dv_create_qp")?,
                builders: *library.get(b"mlx5dv_qp_ex_from_ibv_qp_ex")?,
                inspect: *library.get(b"mlx5dv_init_obj")?,
                _library: library,
            })
        }
    }

    /// The library, if it drives this port. It is never unloaded.
    pub fn for_port(port: &Port) -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Mlx5, libloading::Error>> = OnceLock::new();
        let mlx5 = LOADED.get_or_init(Self::load).as_ref().map_err(|cause| {
            let remedy = "install rdma-core's providers";
            error!(Unsupported, "cannot load libmlx5.so.1 ({cause}); {remedy}")
        })?;
        // SAFETY: an open context keeps its device.
        if !unsafe { (mlx5.is_supported)((*port.context()).device) } {
            let why = "it is not an mlx5 device; use rc_verbs";
            return Err(error!(Unsupported, "{why}"));
        }
        Ok(mlx5)
    }

    /// Makes a DC queue pair on the port.
    pub fn create(
        &self,
        port: &Arc<Port>,
        mut common: sys::ibv_qp_init_attr_ex,
        role: Role,
    ) -> Result<QueuePair> {
        let (mut own, mut what) = (PairAttributes::default(), "DC initiator");
        (own.mask, own.dc_kind) = (WITH_DC, TYPE_INITIATOR);
        match role {
            Role::Target(key) => {
                (own.dc_kind, own.access_key, what) = (TYPE_TARGET, key, "DC target")
            }
            Role::Initiator(true) => {
                (own.mask, own.send_ops) = (WITH_DC | WITH_SEND_OPS, SEND_OP_RAW)
            }
            Role::Initiator(false) => {}
        }
        common.qp_type = sys::ibv_qp_type::IBV_QPT_DRIVER;
        common.comp_mask |= sys::ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_PD.0;
        common.pd = port.domain();
        // SAFETY: the context is open, and both structures are valid.
        unsafe {
            QueuePair::new(port, what, |context| {
                common.qp_context = context;
                (self.create_pair)(port.context(), &mut common, &mut own)
            })
        }
    }

    /// The destination behind an address handle, for requests that we write ourselves.
    pub fn address_vector(&self, handle: &Owned<sys::ibv_ah>) -> Result<AddressVector> {
        let mut facts = HandleFacts {
            vector: std::ptr::null(),
            mask: 0,
        };
        let mut objects = [[std::ptr::null_mut(); 2]; 8];
        objects[OBJECT_ADDRESS_HANDLE.ilog2() as usize] =
            [handle.raw().cast(), (&raw mut facts).cast()];
        // SAFETY: the handle is live and of an mlx5 device, and holds the vector that it points to.
        unsafe {
            let known = (self.inspect)(&mut objects, OBJECT_ADDRESS_HANDLE) == 0;
            let vector = facts.vector.as_ref().filter(|_| known).copied();
            vector.ok_or_else(|| error!(Io, "libmlx5 does not give out its address vectors"))
        }
    }
}
