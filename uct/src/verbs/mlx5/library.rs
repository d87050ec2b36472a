//! The part of `libmlx5` that we need, loaded at run time so that no program depends on it.

use crate::verbs::{Owned, Port, PortQueues, QueuePair, sys};
use libloading::Library;
use static_assertions::{assert_eq_size, const_assert_eq};
use std::ffi::{c_int, c_void};
use std::mem::{MaybeUninit, offset_of};
use std::ptr::NonNull;
use std::sync::OnceLock;
use ucs::{Result, error};

const WITH_DC: u64 = 1 << 1;
const WITH_SEND_OPS: u64 = 1 << 2;
const TYPE_TARGET: u32 = 1;
const TYPE_INITIATOR: u32 = 2;
const SEND_OP_RAW: u64 = 1 << 3;
const WITH_ENTRY_SIZE: u64 = 1 << 2;
const EXTENDED_VECTOR: u32 = 1 << 31;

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

/// `struct mlx5dv_cq_init_attr`: a mask, compression and flags, and the size of an entry.
#[repr(C)]
struct QueueAttributes(u64, [u32; 2], u16);

/// What a queue pair is.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    Connected,
    /// A DC target, with its access key.
    Target(u64),
    /// A DC initiator, with whether libmlx5 is to take raw requests for it.
    Initiator(bool),
}

/// The start of `struct mlx5dv_qp_ex`. `raw_request` exists only if the pair was made with it.
#[repr(C)]
pub(in crate::verbs) struct Builders {
    mask: u64,
    pub set_address: Option<unsafe extern "C" fn(*mut Self, *mut sys::ibv_ah, u32, u64)>,
    memory_keys: [usize; 7],
    pub raw_request: Option<unsafe extern "C" fn(*mut Self, *const c_void)>,
}
const_assert_eq!(offset_of!(Builders, raw_request), 72);

/// `struct mlx5_wqe_av`: a DC destination as the device reads it.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct AddressVector {
    key: u64,
    target: u32,
    path: [u32; 9],
}

impl AddressVector {
    /// The same path, to this target.
    pub fn aimed(mut self, target: u32, key: u64) -> Self {
        (self.key, self.target) = (key.to_be(), (target | EXTENDED_VECTOR).to_be());
        self
    }
}

pub(crate) struct Mlx5 {
    is_supported: unsafe extern "C" fn(*mut sys::ibv_device) -> bool,
    create_pair: unsafe extern "C" fn(
        *mut sys::ibv_context,
        *mut sys::ibv_qp_init_attr_ex,
        *mut PairAttributes,
    ) -> *mut sys::ibv_qp,
    create_queue: unsafe extern "C" fn(
        *mut sys::ibv_context,
        *mut sys::ibv_cq_init_attr_ex,
        *mut QueueAttributes,
    ) -> *mut sys::ibv_cq,
    builders: unsafe extern "C" fn(*mut sys::ibv_qp) -> *mut Builders,
    /// Takes a `struct mlx5dv_obj`: an object and a place for its facts, for each kind of object.
    inspect: unsafe extern "C" fn(*mut [[*mut c_void; 2]; 8], u64) -> c_int,
    _library: Library,
}

impl Mlx5 {
    pub(super) const PAIR: usize = 0;
    pub(super) const COMPLETIONS: usize = 1;
    pub(super) const RECEIVES: usize = 2;
    const ADDRESS_HANDLE: usize = 5;

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: it is rdma-core's provider, which libibverbs loads too; the types are its header's.
        unsafe {
            let library = Library::new("libmlx5.so.1")?;
            Ok(Self {
                is_supported: *library.get(b"mlx5dv_is_supported")?,
                create_pair: *library.get(b"mlx5dv_create_qp")?,
                create_queue: *library.get(b"mlx5dv_create_cq")?,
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
            return Err(error!(Unsupported, "it is not an mlx5 device"));
        }
        Ok(mlx5)
    }

    /// Makes a queue pair with the port's queues. Unless it is a target, it posts with builders.
    pub fn create(&self, queues: &PortQueues, depth: u32, role: Role) -> Result<QueuePair> {
        use sys::{ibv_qp_create_send_ops_flags as Ops, ibv_qp_init_attr_mask as Mask};
        let (port, mut own) = (&queues.port, PairAttributes::default());
        let mut common: sys::ibv_qp_init_attr_ex = sys::Plain::zeroed();
        (common.pd, common.send_cq, common.srq) = queues.raw_queues();
        (common.recv_cq, common.comp_mask) = (common.send_cq, Mask::IBV_QP_INIT_ATTR_PD.0);
        (common.qp_type, own.mask) = (sys::ibv_qp_type::IBV_QPT_DRIVER, WITH_DC);
        let what = match role {
            Role::Connected => {
                (common.qp_type, own.mask) = (sys::ibv_qp_type::IBV_QPT_RC, 0);
                "queue pair"
            }
            Role::Target(key) => {
                (own.dc_kind, own.access_key) = (TYPE_TARGET, key);
                "DC target"
            }
            Role::Initiator(raw) => {
                (own.dc_kind, common.srq) = (TYPE_INITIATOR, std::ptr::null_mut());
                (own.mask, own.send_ops) = (WITH_DC | WITH_SEND_OPS, u64::from(raw) * SEND_OP_RAW);
                "DC initiator"
            }
        };
        let sends = !matches!(role, Role::Target(_));
        if sends {
            let ops = Ops::IBV_QP_EX_WITH_SEND_WITH_IMM
                | Ops::IBV_QP_EX_WITH_RDMA_WRITE
                | Ops::IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
                | Ops::IBV_QP_EX_WITH_RDMA_READ;
            let atomics =
                Ops::IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | Ops::IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
            common.comp_mask |= Mask::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS.0;
            common.send_ops_flags = (ops.0 | (u32::from(port.has_atomics()) * atomics.0)).into();
            // Without atomics libmlx5 reckons with shorter requests, and would round down another depth.
            common.cap = QueuePair::capacity(depth.next_power_of_two(), super::INLINE);
        }
        // SAFETY: the context is open, and both structures are valid. A pair with send operations
        // is the start of a `struct ibv_qp_ex`.
        unsafe {
            let mut pair = QueuePair::new(port, what, |context| {
                common.qp_context = context;
                (self.create_pair)(port.context(), &mut common, &mut own)
            })?;
            let builders = sends.then(|| (self.builders)(pair.raw()));
            pair.builders = builders.and_then(NonNull::new);
            Ok(pair)
        }
    }

    /// Makes a completion queue with entries of `size` bytes, or returns null.
    ///
    /// # Safety
    /// As `ibv_create_cq_ex`.
    pub(in crate::verbs) unsafe fn create_queue(
        &self,
        port: &Port,
        mut common: sys::ibv_cq_init_attr_ex,
        size: u16,
    ) -> *mut sys::ibv_cq {
        let mut own = QueueAttributes(WITH_ENTRY_SIZE, [0; 2], size);
        // SAFETY: the caller's promise. An extended queue starts as a plain one does.
        unsafe { (self.create_queue)(port.context(), &mut common, &mut own) }
    }

    /// What the library tells of an object. A completion queue is ours to work from then on.
    ///
    /// # Safety
    /// The object is live, of an mlx5 device and of this `kind`, whose facts have the layout `F`.
    pub(super) unsafe fn inspect<T, F>(&self, kind: usize, object: *mut T) -> Result<F> {
        let (mut facts, mut objects) = (MaybeUninit::<F>::zeroed(), [[std::ptr::null_mut(); 2]; 8]);
        objects[kind] = [object.cast(), facts.as_mut_ptr().cast()];
        // SAFETY: the caller's promise. Facts are numbers and pointers, and a zero mask asks for no more.
        let facts =
            unsafe { ((self.inspect)(&mut objects, 1 << kind) == 0).then(|| facts.assume_init()) };
        facts.ok_or_else(|| error!(Unsupported, "libmlx5 does not describe its objects"))
    }

    /// The path behind an address handle of an mlx5 device.
    pub fn address_vector(&self, handle: &Owned<sys::ibv_ah>) -> Result<AddressVector> {
        /// `struct mlx5dv_ah`.
        #[repr(C)]
        struct Facts(*const AddressVector, u64);
        // SAFETY: the handle is live, and holds the vector that its facts point to.
        unsafe {
            let facts: Facts = self.inspect(Self::ADDRESS_HANDLE, handle.raw())?;
            Ok(facts.0.read_unaligned())
        }
    }
}
