//! `rdma-sys` asks for bindgen 0.59, which fails with libclang 16 and later. The workspace gives it
//! this crate instead, and so the bindgen that `rdma-mummy-sys` uses.

pub use current::Builder;
