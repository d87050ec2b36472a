//! A client of PMIx, through the system's library, which is loaded only under such a launcher. Each
//! rank puts its address, and after a fence gets those of the others.

use super::{GETTING, time_left};
use crate::{Address, Error, Result};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use std::ffi::{CStr, c_char, c_int};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::Instant;
use ucs::error;

const LIBRARY: &str = "libpmix.so.2";
const KEY: &CStr = c"rucx.address";
const COLLECT_DATA: &[u8] = b"pmix.collect";
const BOOL: u16 = 1;
const BYTE_OBJECT: u16 = 27;
const GLOBAL: u8 = 3;

/// `pmix_proc_t`.
#[repr(C)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

/// `pmix_value_t`, whose union is here a byte object. A boolean is the union's first byte.
#[repr(C)]
struct Value {
    kind: u16,
    bytes: *mut u8,
    len: usize,
    _rest: usize,
}

/// `pmix_info_t`.
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}
static_assertions::const_assert_eq!(size_of::<Info>(), 552);

fn missing(cause: libloading::Error) -> Error {
    error!(
        Unsupported,
        "cannot use the launcher's PMIx: {cause}; put {LIBRARY} on LD_LIBRARY_PATH, or set MASTER_ADDR and MASTER_PORT"
    )
}

/// Calls a function of the library that has these parameters and returns a status.
macro_rules! call {
    ($library:ident.$name:ident($($argument:expr => $type:ty),*)) => {{
        let function = $library.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name).as_bytes());
        match function.map_err(missing)?($($argument),*) {
            0 => Ok(()),
            status => Err(error!(Io, "{} has failed with PMIx's status {status}", stringify!($name))),
        }
    }};
}

/// Calls `all_came` when they have.
fn talk(rank: usize, size: usize, own: &Address, all_came: impl FnOnce()) -> Result<Vec<Address>> {
    let value = |kind, bytes, len| Value {
        kind,
        bytes,
        len,
        _rest: 0,
    };
    let mut process = Process {
        namespace: [0; 256],
        rank: 0,
    };
    let own = own.as_bytes();
    let mut ours = value(BYTE_OBJECT, own.as_ptr().cast_mut(), own.len());
    let yes = std::ptr::without_provenance_mut(usize::from_le(1));
    let mut collect = Info {
        key: [0; 512],
        flags: 0,
        value: value(BOOL, yes, 0),
    };
    collect.key[..COLLECT_DATA.len()].copy_from_slice(COLLECT_DATA);
    // SAFETY: the calls and the layouts are those of the PMIx standard. The library stays loaded, only
    // reads what is put, and hands out values that `malloc` made.
    unsafe {
        // Its components look for its symbols.
        let library = Library::open(Some(LIBRARY), RTLD_NOW | RTLD_GLOBAL).map_err(missing)?;
        let pmix = std::mem::ManuallyDrop::new(library);
        call!(pmix.PMIx_Init(&raw mut process => *mut Process, null() => *const Info, 0 => usize))?;
        if process.rank as usize != rank {
            return Err(error!(
                InvalidInput,
                "PMIx makes this process rank {}, and its variables {rank}", process.rank
            ));
        }
        call!(pmix.PMIx_Put(GLOBAL => u8, KEY.as_ptr() => *const c_char, &raw mut ours => *mut Value))?;
        call!(pmix.PMIx_Commit())?;
        call!(pmix.PMIx_Fence(null() => *const Process, 0 => usize, &raw const collect => *const Info, 1 => usize))?;
        all_came();
        let get = |rank| {
            let mut found: *mut Value = null_mut();
            process.rank = rank as u32;
            call!(pmix.PMIx_Get(&raw const process => *const Process, KEY.as_ptr() => *const c_char,
                null() => *const Info, 0 => usize, &raw mut found => *mut *mut Value))?;
            let is_bytes = |it: &&Value| it.kind == BYTE_OBJECT && !it.bytes.is_null();
            let &Value { bytes, len, .. } = (found.as_ref().filter(is_bytes))
                .ok_or_else(|| error!(Malformed, "PMIx holds no address for rank {rank}"))?;
            let address = Address::from_bytes(std::slice::from_raw_parts(bytes, len));
            libc::free(bytes.cast());
            libc::free(found.cast());
            address
        };
        let addresses = (0..size).map(get).collect();
        // As Open MPI's own ranks do, none leaves while another is still reading.
        call!(pmix.PMIx_Fence(null() => *const Process, 0 => usize, null() => *const Info, 0 => usize))?;
        call!(pmix.PMIx_Finalize(null() => *const Info, 0 => usize)).and(addresses)
    }
}

/// Every rank's address.
pub(super) fn exchange(
    rank: usize,
    size: usize,
    own: &Address,
    mut deadline: Instant,
) -> Result<Vec<Address>> {
    static USED: AtomicBool = AtomicBool::new(false);
    if USED.swap(true, Relaxed) {
        return Err(error!(
            Unsupported,
            "a process can join through PMIx only once"
        ));
    }
    // The library's calls have no time-out that every launcher honours.
    let ((sender, news), own) = (mpsc::channel(), own.clone());
    let run = move || drop(sender.send(Some(talk(rank, size, &own, || drop(sender.send(None))))));
    let thread = std::thread::Builder::new().name("rucx-pmix".into());
    thread.spawn(run).map_err(|cause| {
        error!(
            Exhausted,
            "cannot start a thread for PMIx: {cause}; check `ulimit -u`"
        )
    })?;
    loop {
        match news.recv_timeout(time_left(deadline).unwrap_or_default()) {
            Ok(Some(result)) => return result,
            Ok(None) => deadline = deadline.max(Instant::now() + GETTING),
            Err(_) => {
                return Err(error!(
                    TimedOut,
                    "start-up timed out: some ranks have not joined, and PMIx does not say which"
                ));
            }
        }
    }
}
