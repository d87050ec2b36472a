//! `ucp_config_t`: settings that a program reads, changes and prints before it makes a context.

use crate::abi::{ucs_config_print_flags::*, *};
use crate::argument::{has, not_null, number, object, string};
use crate::boundary::{enter, invalid, report, status};
use crate::text::print;
use std::ffi::{CStr, OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use ucs::{Error, Settings};

/// Settings for a context.
pub struct Config(pub(crate) Settings);

/// Starts the log, whose lines the program's handlers see first.
pub(crate) fn start_log(settings: &Settings) {
    ucs::log::divert(crate::private::offer_line);
    ucs::log::start(settings);
}

/// Reports a bad setting, which may come before the log has started.
fn refuse(error: Error) -> ucs_status_t {
    start_log(&Settings::default());
    report(error)
}

/// The settings of the `ucx.conf` files and of `file`, changed by the environment.
pub(crate) fn read(prefix: &str, file: Option<&Path>) -> Result<Settings, ucs_status_t> {
    Settings::read(prefix, file).map_err(refuse)
}

/// Reads the `NAME=VALUE` lines of each `ucx.conf`, and of `filename` if it is given and exists, then
/// the `UCX_` variables, then those with `env_prefix`, such as `UCX_MPI_TLS` and `MPI_UCX_TLS`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_read(
    env_prefix: *const c_char,
    filename: *const c_char,
    config_p: *mut *mut ucp_config_t,
) -> ucs_status_t {
    // SAFETY: the texts are C strings, and the caller offers the place.
    status(|| unsafe {
        not_null!(config_p);
        let file = (!filename.is_null())
            .then(|| Path::new(OsStr::from_bytes(CStr::from_ptr(filename).to_bytes())));
        let settings = read(&string(env_prefix).unwrap_or_default(), file)?;
        *config_p = Box::into_raw(Box::new(Config(settings)));
        Ok(())
    })
}

/// Frees settings. Contexts made from them keep their own copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_release(config: *mut ucp_config_t) {
    if !config.is_null() {
        // SAFETY: it came from `ucp_config_read`, and the caller gives it up.
        drop(unsafe { Box::from_raw(config) });
    }
}

/// Changes the setting `name`, such as `TLS`. One that rucx lacks is accepted, and has no effect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_modify(
    config: *mut ucp_config_t,
    name: *const c_char,
    value: *const c_char,
) -> ucs_status_t {
    // SAFETY: the settings are live and the texts are C strings.
    status(|| unsafe {
        not_null!(config);
        let (name, value) = string(name)
            .zip(string(value))
            .ok_or_else(|| invalid("a setting's name or value is null"))?;
        (*config).0.set_or_complain(&name, &value).map_err(refuse)
    })
}

fn listing(settings: &Settings, title: &str, flags: u32) -> String {
    let mut text = String::new();
    if has!(flags, UCS_CONFIG_PRINT_HEADER) {
        text += &format!("#\n# {title}\n#\n");
    }
    if has!(flags, UCS_CONFIG_PRINT_CONFIG) {
        for (entry, default) in settings.entries().iter().zip(Settings::default().entries()) {
            if has!(flags, UCS_CONFIG_PRINT_DOC) {
                text += &format!("\n# {}\n", entry.meaning);
            }
            if has!(flags, UCS_CONFIG_PRINT_COMMENT_DEFAULT) && entry.value == default.value {
                text += "# ";
            }
            text += &format!("{}={}\n", entry.name, entry.value);
        }
        for (name, value) in settings.idle() {
            if has!(flags, UCS_CONFIG_PRINT_DOC) {
                text += "\n# It means nothing to rucx.\n";
            }
            text += &format!("{name}={value}\n");
        }
    }
    text
}

/// Lists the settings, in the form that `ucp_config_read` takes from a file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_print(
    config: *const ucp_config_t,
    stream: *mut libc::FILE,
    title: *const c_char,
    print_flags: MaybeUninit<ucs_config_print_flags_t>,
) {
    // SAFETY: the settings are live, the stream is open and the title is a C string.
    enter(|| unsafe {
        let title = string(title).unwrap_or("rucx settings".into());
        let settings = &object(config.cast_mut())?.0;
        print(stream, &listing(settings, &title, number(print_flags)));
        Ok(())
    })
}
