//! The types and constants of the ABI, under their C names. cbindgen makes the header from them.
//!
//! C may pass any number for an enum, so an enum that comes in is a `MaybeUninit`. C may also pass
//! a struct that ends after the last field that its `field_mask` names, so no reference to a whole
//! parameter struct is ever made.

#![allow(non_camel_case_types)]

mod base;
mod context;
mod datatype;
mod endpoint;
mod memory;
mod message;
mod request;
mod worker;

pub use {
    base::*, context::*, datatype::*, endpoint::*, memory::*, message::*, request::*, worker::*,
};
