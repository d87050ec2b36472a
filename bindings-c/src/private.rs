//! What the C sources in `libraries/` need of this crate, and it of them. The header has none of it.

use crate::abi::{ucp_config_t, ucs_status_t};
use crate::argument::{not_null, object, string};
use crate::blob;
use crate::boundary::{enter, status};
use crate::context::transport_name;
use crate::library::{meaning, status_number};
use crate::text::copy_terminated;
use std::ffi::{CString, c_char, c_int, c_uint};
use std::mem::MaybeUninit;
use tracing::{Level, Metadata};

/// For `ucs_status_string`.
#[unsafe(no_mangle)]
extern "C" fn rucx_status_string(status: MaybeUninit<ucs_status_t>) -> *const c_char {
    meaning(status_number(status)).as_ptr()
}

/// Each of our levels, with its number in `ucs_log_level_t`.
const LEVELS: [(Level, c_uint); 5] = [
    (Level::ERROR, 1),
    (Level::WARN, 2),
    (Level::INFO, 4),
    (Level::DEBUG, 5),
    (Level::TRACE, 6),
];

unsafe extern "C" {
    fn rucx_log_offer(
        file: *const c_char,
        line: c_uint,
        module: *const c_char,
        level: c_uint,
        format: *const c_char,
        ...
    ) -> c_int;
}

/// Shows a line of ours to the program's log handlers, and says whether one has stopped it.
pub(crate) fn offer_line(about: &Metadata<'_>, text: &str) -> bool {
    let [file, module, text] = [about.file().unwrap_or(""), about.target(), text]
        .map(|text| CString::new(text.replace('\0', " ")).unwrap_or_default());
    let level = LEVELS.iter().find(|known| known.0 == *about.level());
    let (line, level) = (about.line().unwrap_or(0), level.map_or(0, |it| it.1));
    let (file, module, format) = (file.as_ptr(), module.as_ptr(), c"%s".as_ptr());
    // SAFETY: all are C strings that last through the call, and the format takes one.
    unsafe { rucx_log_offer(file, line, module, level, format, text.as_ptr()) != 0 }
}

/// Writes a line of the program's to the log.
#[unsafe(no_mangle)]
unsafe extern "C" fn rucx_log_write(level: c_uint, component: *const c_char, text: *const c_char) {
    enter(|| {
        // SAFETY: both are C strings.
        let [component, text] = [component, text].map(|it| unsafe { string(it) });
        let known = LEVELS.iter().find(|known| level <= known.1);
        let level = known.map_or(Level::TRACE, |known| known.0);
        let (component, text) = (component.unwrap_or_default(), text.unwrap_or_default());
        ucs::log::print(&format!("{level} {component}: {text}\n"));
        Ok(())
    })
}

/// `uct_tl_resource_desc_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Resource {
    lane: [c_char; 10],
    device: [c_char; 32],
    device_type: c_uint,
    system_device: u8,
}

impl Resource {
    fn new(lane: &str, device: &str) -> Self {
        let mut resource = Self {
            lane: [0; 10],
            device: [0; 32],
            device_type: match lane {
                "self" => 3,
                "shm" => 1,
                _ => 0,
            },
            system_device: u8::MAX,
        };
        copy_terminated(transport_name(lane), &mut resource.lane);
        copy_terminated(device, &mut resource.device);
        resource
    }
}

/// Every lane on each of its devices, whichever the settings choose, in an array from `malloc`.
#[unsafe(no_mangle)]
unsafe extern "C" fn rucx_list_devices(
    config: *const ucp_config_t,
    list: *mut *mut Resource,
    count: *mut c_uint,
) -> ucs_status_t {
    // SAFETY: the settings are live, and the caller offers the places.
    status(|| unsafe {
        not_null!(list, count);
        let devices = uct::list_devices(&object(config.cast_mut())?.0).into_iter();
        let found = Vec::from_iter(devices.map(|(lane, device)| Resource::new(lane, &device)));
        (*list, *count) = (blob::lend(&found)?.0.cast(), found.len() as c_uint);
        Ok(())
    })
}
