//! Reading and writing what C points to: handles, strings, and structs with a `field_mask`.
//!
//! A struct is touched only in the fields that its mask names, since an older caller's is shorter.

use crate::boundary::{Result, invalid};
use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_uint};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

/// Whether `$bits` holds the flag.
macro_rules! has {
    ($bits:expr, $flag:expr) => {
        $bits as u64 & $flag as u64 != 0
    };
}

/// A field of the struct behind a non-null pointer, if its mask has `$flag`.
macro_rules! given {
    ($params:ident.$field:ident, $flag:expr) => {
        if $crate::argument::has!((*$params).field_mask, $flag) {
            Some((*$params).$field)
        } else {
            None
        }
    };
}

/// As `given`, but its absence is an invalid parameter.
macro_rules! required {
    ($params:ident.$field:ident, $flag:expr) => {
        $crate::argument::given!($params.$field, $flag).ok_or_else(|| {
            $crate::boundary::invalid(concat!("field_mask lacks ", stringify!($flag)))
        })?
    };
}

/// Sets each of these fields of the struct behind a non-null pointer, if its mask asks for it.
macro_rules! answer {
    ($($attr:ident.$field:ident, $flag:expr, $value:expr);+ $(;)?) => {$(
        if $crate::argument::has!((*$attr).field_mask, $flag) {
            (*$attr).$field = $value;
        }
    )+};
}

/// Leaves the call with an invalid parameter if one of these pointers is null.
macro_rules! not_null {
    ($($pointer:ident),+) => {$(
        if $pointer.is_null() {
            return Err($crate::boundary::invalid(concat!("the argument `", stringify!($pointer), "` is null")));
        }
    )+};
}

pub(crate) use {answer, given, has, not_null, required};

/// The object behind a handle.
///
/// # Safety
/// The handle is null or live for `'a`.
#[inline(always)]
pub(crate) unsafe fn object<'a, T>(handle: *mut T) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { handle.as_ref() }.ok_or_else(|| invalid("a handle is null"))
}

/// The number that C passed for an enum.
#[inline(always)]
pub(crate) fn number<E>(value: MaybeUninit<E>) -> c_uint {
    const { assert!(size_of::<E>() == size_of::<c_uint>()) };
    // SAFETY: the sizes agree, and every such value comes from C, which set it.
    unsafe { value.as_ptr().cast::<c_uint>().read() }
}

/// A C string, or `None` for null.
///
/// # Safety
/// `text` is null or a C string that lasts for `'a`.
pub(crate) unsafe fn string<'a>(text: *const c_char) -> Option<Cow<'a, str>> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy())
}

/// An array of `count` values, which may be null if it is empty.
///
/// # Safety
/// `start` is null, or the values last for `'a` and do not change.
pub(crate) unsafe fn array<'a, T>(start: *const T, count: usize) -> Result<&'a [T]> {
    match NonNull::new(start.cast_mut()) {
        _ if count == 0 => Ok(&[]),
        // SAFETY: the caller's promise.
        Some(start) => Ok(unsafe { NonNull::slice_from_raw_parts(start, count).as_ref() }),
        None => Err(invalid("an array is null but not empty")),
    }
}
