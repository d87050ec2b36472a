//! One active port of an RDMA device: its limits, its address and its asynchronous events.

use super::objects::{Owned, QueuePair, set_nonblocking, status};
use super::sys::{self, Plain};
use super::{PortAddress, gid};
use crate::Device;
use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use ucs::memory::Rights;
use ucs::{Error, Result, Settings, error};

const LINK_LAYER_ETHERNET: u8 = 2;
const FLAG_GRH_REQUIRED: u8 = 1;
/// More outstanding reads than this gain nothing, and each costs the responder memory.
const MAX_READ_DEPTH: i32 = 16;

/// An open port, with a protection domain of its own.
pub(crate) struct Port {
    domain: Owned<sys::ibv_pd>,
    context: Owned<sys::ibv_context>,
    /// Such as `mlx5_0:1`.
    pub name: String,
    pub number: u8,
    pub limits: sys::ibv_device_attr,
    pub max_message: usize,
    pub address: PortAddress,
    pub gid: gid::Gid,
    pub megabits: u32,
    pub numa_node: Option<u32>,
    /// Whether an event said that the device, or a queue that many links share, is beyond use.
    pub dead: AtomicBool,
}

/// Opens a device and reads its limits.
///
/// # Safety
/// `device` is in a device list that has not been freed.
pub(super) unsafe fn open_device(
    device: *mut sys::ibv_device,
    name: &str,
) -> Result<(Owned<sys::ibv_context>, sys::ibv_device_attr)> {
    let mut limits = sys::ibv_device_attr::zeroed();
    // SAFETY: the caller keeps the device's list alive, and the context is new.
    unsafe {
        let raw = sys::ibv_open_device(device);
        let context = Owned::new(raw, sys::ibv_close_device, "open", name)?;
        status(sys::ibv_query_device(context.raw(), &mut limits))
            .map_err(|cause| Error::os(format_args!("query {name}"), cause))?;
        Ok((context, limits))
    }
}

impl Port {
    /// Opens port `number`, called `name`, or says why it cannot be used.
    ///
    /// # Safety
    /// As [`open_device`].
    pub(super) unsafe fn open(
        device: *mut sys::ibv_device,
        name: String,
        number: u8,
        settings: &Settings,
    ) -> Result<Self> {
        // SAFETY: the caller keeps the device's list alive.
        let ((context, limits), transport, path) = unsafe {
            let path = CStr::from_ptr((*device).ibdev_path.as_ptr()).to_string_lossy();
            (open_device(device, &name)?, (*device).transport_type, path)
        };
        if transport != sys::ibv_transport_type::IBV_TRANSPORT_IB || limits.max_srq_wr < 2 {
            return Err(error!(
                Unsupported,
                "{name} is not an InfiniBand or RoCE device with shared receive queues"
            ));
        }
        let mut state = sys::ibv_port_attr::zeroed();
        // SAFETY: the context is open, and `state` is a valid place for the result.
        status(unsafe { sys::ibv_query_port(context.raw(), number, &mut state) })
            .map_err(|cause| Error::os(format_args!("query {name}"), cause))?;
        if state.state != sys::ibv_port_state::IBV_PORT_ACTIVE {
            return Err(error!(NoDevice, "{name} is not active"));
        }
        let ethernet = state.link_layer == LINK_LAYER_ETHERNET;
        let table = gid::table(&context, number, state.gid_tbl_len);
        let gid = gid::choose(&name, &table, ethernet, settings)?;
        // SAFETY: the context is open, and the domain is new.
        let domain = unsafe {
            set_nonblocking(BorrowedFd::borrow_raw((*context.raw()).async_fd))?;
            let raw = sys::ibv_alloc_pd(context.raw());
            let action = "create a protection domain on";
            Owned::new(raw, sys::ibv_dealloc_pd, action, &name)?
        };
        let numa_node = std::fs::read_to_string(format!("{path}/device/numa_node"));
        Ok(Self {
            domain,
            context,
            name,
            number,
            limits,
            max_message: state.max_msg_sz as usize,
            address: PortAddress {
                gid: gid.value,
                lid: state.lid.into(),
                ethernet,
                needs_gid: ethernet
                    || state.flags & FLAG_GRH_REQUIRED != 0
                    || settings.ib_gid_index.is_some(),
                mtu: state.active_mtu as u8,
                read_depth: limits.max_qp_rd_atom.clamp(0, MAX_READ_DEPTH) as u8,
            },
            gid,
            megabits: megabits(state.active_speed, state.active_width),
            numa_node: numa_node.ok().and_then(|text| text.trim().parse().ok()),
            dead: AtomicBool::new(false),
        })
    }

    pub fn context(&self) -> *mut sys::ibv_context {
        self.context.raw()
    }

    pub fn domain(&self) -> *mut sys::ibv_pd {
        self.domain.raw()
    }

    pub fn has_atomics(&self) -> bool {
        self.limits.atomic_cap != sys::ibv_atomic_cap::IBV_ATOMIC_NONE
    }

    /// The access flags for as many of these rights as the device can grant.
    pub fn access(&self, rights: Rights) -> u32 {
        use sys::ibv_access_flags as Access;
        let flag = |right, flag: Access| if rights.contains(right) { flag.0 } else { 0 };
        let atomic = flag(Rights::ATOMIC, Access::IBV_ACCESS_REMOTE_ATOMIC);
        flag(Rights::READ, Access::IBV_ACCESS_REMOTE_READ)
            | flag(Rights::WRITE, Access::IBV_ACCESS_REMOTE_WRITE)
            | if self.has_atomics() { atomic } else { 0 }
    }

    /// How many reads and atomics may be outstanding towards a responder that takes `theirs`.
    pub fn read_depth(&self, theirs: u8) -> u8 {
        self.limits.max_qp_init_rd_atom.clamp(0, theirs.into()) as u8
    }

    /// Readable while the device has events for any worker of the context.
    pub fn event_descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps its descriptor open while it lives.
        unsafe { BorrowedFd::borrow_raw((*self.context()).async_fd) }
    }

    /// Takes and acknowledges the device's events. What they mean is left where each worker finds it.
    pub fn read_events(&self) {
        use sys::ibv_event_type as Event;
        let mut event = MaybeUninit::<sys::ibv_async_event>::zeroed();
        let event = event.as_mut_ptr();
        // SAFETY: the context is open and does not block. The type is read as a number, since a
        // newer library has more than the bindings. An event's object lives until the acknowledgement.
        unsafe {
            while sys::ibv_get_async_event(self.context(), event) == 0 {
                let kind = (&raw const (*event).event_type).cast::<u32>().read();
                if kind == Event::IBV_EVENT_QP_LAST_WQE_REACHED as u32 {
                    QueuePair::end_receives((*event).element.qp);
                } else if kind == Event::IBV_EVENT_DEVICE_FATAL as u32
                    || kind == Event::IBV_EVENT_CQ_ERR as u32
                    || kind == Event::IBV_EVENT_SRQ_ERR as u32
                {
                    ucs::log!(
                        ERROR,
                        "{} has failed, with asynchronous event {kind}",
                        self.name
                    );
                    self.dead.store(true, Ordering::Relaxed);
                } else {
                    ucs::log!(DEBUG, "{} reports asynchronous event {kind}", self.name);
                }
                sys::ibv_ack_async_event(event);
            }
        }
    }

    /// The port as listings show it.
    pub fn describe(&self) -> Device {
        let link_layer = ["InfiniBand", "Ethernet"][usize::from(self.address.ethernet)];
        let node = self.numa_node.map_or("unknown".into(), |it| it.to_string());
        let gigabits = f64::from(self.megabits) / 1000.0;
        let facts = vec![
            ("link layer", link_layer.into()),
            ("speed", format!("{gigabits} Gb/s")),
            ("NUMA node", node),
            ("GID", self.gid.to_string()),
            ("MTU", self.address.mtu_bytes().to_string()),
        ];
        Device::new(&self.name, facts)
    }
}

/// The rate of a link from the codes for its speed and width, each of which is one bit.
fn megabits(speed: u8, width: u8) -> u32 {
    let per_wire = [
        2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000,
    ];
    let look_up = |table: &[u32], code: u8| table.get(code.trailing_zeros() as usize).copied();
    look_up(&per_wire, speed).unwrap_or(0) * look_up(&[1, 4, 8, 12, 2], width).unwrap_or(1)
}
