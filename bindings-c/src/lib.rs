//! rucx as `libucp.so.0`: the C ABI of UCX 1.22, over `ucp::raw`.
//!
//! This crate only converts. There is a file for each C object or family of calls, and `abi` has
//! the types. The comments on the exported functions become those of the header.
//!
//! # Safety
//! Every exported function has the contract of C: a handle is null or live, a pointer is null or
//! valid for what the call does with it, a buffer lasts until its operation ends, and a worker is
//! called only as its thread mode allows. The `SAFETY` comments rest on that.

pub mod abi;

mod active;
mod argument;
mod atomic;
mod blob;
mod boundary;
mod config;
mod context;
mod datatype;
mod device;
mod endpoint;
mod flush;
mod handles;
mod key;
mod library;
mod listener;
mod loans;
mod operation;
mod pool;
/// cbindgen:ignore
mod private;
mod region;
mod request;
mod rma;
mod socket;
mod stream;
mod tag;
mod text;
mod worker;
