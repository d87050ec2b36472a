//! The settings and counters of the mlx5 double, for this process. Without the double, a call fails the test.

use crate::Ranks;
use std::ffi::{CStr, CString, c_char, c_int, c_void};

fn find(name: &CStr) -> *mut c_void {
    // SAFETY: the name is a C string.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }
}

fn symbol(name: &CStr) -> *mut c_void {
    let symbol = find(name);
    assert!(
        !symbol.is_null(),
        "the mlx5 double is not loaded; use `tests/run dc`"
    );
    symbol
}

/// Changes a setting.
#[track_caller]
pub fn set(name: &str, value: impl ToString) {
    type Set = unsafe extern "C" fn(*const c_char, *const c_char) -> c_int;
    let [key, value] = [name.into(), value.to_string()].map(|text| CString::new(text).unwrap());
    // SAFETY: that is the function's type, and both are C strings.
    let code = unsafe {
        std::mem::transmute::<*mut c_void, Set>(symbol(c"mlx5_double_set"))(
            key.as_ptr(),
            value.as_ptr(),
        )
    };
    assert_eq!(code, 0, "{name}={value:?}");
}

/// Says that this process is about to use a wrong key on purpose, which the double would otherwise
/// end it for. Other devices need no warning.
pub fn expect_refusals() {
    if !find(c"mlx5_double_set").is_null() {
        set("REFUSALS", 1);
    }
}

/// Reads a counter.
#[track_caller]
pub fn count(name: &str) -> u64 {
    type Count = unsafe extern "C" fn(*const c_char) -> u64;
    let key = CString::new(name).unwrap();
    // SAFETY: that is the function's type, and `key` is a C string.
    let count = unsafe {
        std::mem::transmute::<*mut c_void, Count>(symbol(c"mlx5_double_count"))(key.as_ptr())
    };
    assert_ne!(count, u64::MAX, "{name}");
    count
}

/// Runs `body` in a process of its own. It must misuse nothing, and leave no object behind.
#[track_caller]
pub fn alone(body: impl Fn() + Sync) {
    Ranks::new(1).run(|_| {
        body();
        for name in [
            "rejections",
            "rc_qps",
            "dcts",
            "dcis",
            "mrs",
            "ahs",
            "pinned",
        ] {
            assert_eq!(count(name), 0, "{name}");
        }
    });
}
