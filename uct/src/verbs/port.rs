//! One active port of an RDMA device: its limits and its address.

use super::events::Health;
use super::objects::{Owned, set_nonblocking, status};
use super::sys::{self, Plain};
use super::wire::Network;
use super::{PortAddress, gid, interface};
use crate::Device;
use crate::fork::mark;
use std::ffi::CStr;
use std::os::fd::BorrowedFd;
use ucs::memory::Rights;
use ucs::settings::Reachability;
use ucs::{Error, Result, Settings, error};

const FLAG_GRH_REQUIRED: u8 = 1;
/// In a partition key. Of two ports that talk, at least one must have it.
pub(super) const FULL_MEMBER: u16 = 0x8000;
/// DSCP 26 with ECN, which is the class that lossless RoCE networks usually protect.
const ROCE_TRAFFIC_CLASS: u8 = 106;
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
    pub pkey_index: u16,
    pub traffic_class: u8,
    pub numa_node: Option<u32>,
    pub health: Health,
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
    // SAFETY: the caller keeps the device's list alive, and the context is new. Closing it takes its
    // mark back, and a child leaves its parent's devices alone.
    unsafe {
        let open = || sys::ibv_open_device(device);
        let context = Owned::new(close_device, "open", name, open)?;
        mark(BorrowedFd::borrow_raw((*context.raw()).cmd_fd), true);
        status(sys::ibv_query_device(context.raw(), &mut limits))
            .map_err(|cause| Error::os(format_args!("query {name}"), cause))?;
        Ok((context, limits))
    }
}

/// # Safety
/// As `ibv_close_device`.
unsafe extern "C" fn close_device(context: *mut sys::ibv_context) -> libc::c_int {
    // SAFETY: the context is open, and so is its descriptor.
    unsafe {
        mark(BorrowedFd::borrow_raw((*context).cmd_fd), false);
        sys::ibv_close_device(context)
    }
}

/// The index and value of the port's partition key, among those in its `table`.
fn choose_pkey(
    port: &str,
    table: impl Iterator<Item = u16>,
    wanted: Option<u32>,
) -> Result<(u16, u16)> {
    let partition = |key: u16| key & !FULL_MEMBER;
    let suits = |key| match wanted {
        Some(wanted) => u16::try_from(wanted).map(partition) == Ok(partition(key)),
        None => partition(key) != 0,
    };
    let suitable = (0..).zip(table).filter(|&(_, key)| suits(key));
    let best = suitable.min_by_key(|(_, key)| key & FULL_MEMBER == 0);
    let wanted = wanted.map_or(String::new(), |key| format!(" for UCX_IB_PKEY={key:#x}"));
    best.ok_or_else(|| error!(NoDevice, "{port} has no partition key{wanted}"))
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
        let read = |file: String| std::fs::read_to_string(format!("{path}/{file}")).ok();
        let table = gid::table(&context, number, state.gid_tbl_len);
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        let interface = |address| interfaces.iter().find(|it| it.ip() == address);
        let gid = gid::choose(&name, &table, |it| interface(it).is_some(), settings)?;
        let ethernet = gid.network != Network::InfiniBand;
        let v2 = gid.network == Network::RoceV2;
        let interface = interface(gid::ip(gid.value)).filter(|_| ethernet);
        let pkeys = (0..state.pkey_tbl_len).map(|index| {
            let text = read(format!("ports/{number}/pkeys/{index}")).unwrap_or_default();
            u16::from_str_radix(text.trim().trim_start_matches("0x"), 16).unwrap_or(0)
        });
        let (pkey_index, pkey) = match ethernet {
            true => (0, u16::MAX),
            false => choose_pkey(&name, pkeys, settings.ib_pkey)?,
        };
        let own_class = || {
            let text = read(format!("tc/{number}/traffic_class"))?;
            let class = text.split_once("Global tclass=")?.1;
            class.split_whitespace().next()?.parse().ok()
        };
        let traffic_class = match settings.ib_traffic_class {
            Some(class) => class as u8,
            None if v2 => own_class().unwrap_or(ROCE_TRAFFIC_CLASS),
            None => 0,
        };
        // SAFETY: the context is open, and the domain is new.
        let domain = unsafe {
            set_nonblocking(BorrowedFd::borrow_raw((*context.raw()).async_fd))?;
            let create = || sys::ibv_alloc_pd(context.raw());
            let action = "create a protection domain on";
            Owned::new(sys::ibv_dealloc_pd, action, &name, create)?
        };
        let address = PortAddress {
            gid: gid.value,
            lid: state.lid.into(),
            pkey: pkey.into(),
            speed: ((megabits(state.active_speed, state.active_width) / 100) as u16).into(),
            name: (siphasher::sip::SipHasher13::new().hash(name.as_bytes()) as u16).into(),
            network: gid.network,
            prefix: interface.map_or(0, crate::inet::prefix_len),
            routed: match settings.ib_roce_reachability {
                Reachability::All => ethernet,
                Reachability::Route => v2 && interface.is_none_or(interface::is_routed),
                _ => false,
            },
            far: false,
            needs_gid: ethernet
                || state.flags & FLAG_GRH_REQUIRED != 0
                || settings.ib_gid_index.is_some(),
            mtu: state.active_mtu as u8,
            read_depth: limits.max_qp_rd_atom.clamp(0, MAX_READ_DEPTH) as u8,
        };
        let numa_node = read("device/numa_node".into());
        Ok(Self {
            domain,
            context,
            name,
            number,
            limits,
            max_message: state.max_msg_sz as usize,
            address,
            gid,
            pkey_index,
            traffic_class,
            numa_node: numa_node.and_then(|text| text.trim().parse().ok()),
            health: Health::default(),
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

    /// The port as listings show it.
    pub fn describe(&self) -> Device {
        let address = &self.address;
        let node = self.numa_node.map_or("unknown".into(), |it| it.to_string());
        let gigabits = f64::from(address.speed.get()) / 10.0;
        let key = ("partition key", format!("{:#06x}", address.pkey.get()));
        let class = ("traffic class", self.traffic_class.to_string());
        let (link_layer, class) = match address.network {
            Network::InfiniBand => ("InfiniBand", key),
            _ => ("Ethernet", class),
        };
        let facts = vec![
            ("link layer", link_layer.into()),
            ("speed", format!("{gigabits} Gb/s")),
            ("NUMA node", node),
            ("GID", self.gid.to_string()),
            ("MTU", address.mtu_bytes().to_string()),
            class,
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

#[cfg(test)]
mod tests {
    #[test]
    fn the_partition_key_is_the_first_full_one_or_the_one_asked_for() {
        let choose =
            |table: &[u16], wanted| super::choose_pkey("dev:1", table.iter().copied(), wanted);
        let table = [0x7fff, 0, 0x0002, 0x8001, 0x8002];
        assert_eq!(choose(&table, None).unwrap(), (3, 0x8001));
        assert_eq!(choose(&table, Some(2)).unwrap(), (4, 0x8002));
        assert_eq!(choose(&table, Some(0xffff)).unwrap(), (0, 0x7fff));
        assert_eq!(choose(&[0x8000, 0x7fff], None).unwrap(), (1, 0x7fff));
        let refusal = choose(&table, Some(3)).unwrap_err().to_string();
        assert!(refusal.contains("UCX_IB_PKEY=0x3"), "{refusal}");
    }
}
