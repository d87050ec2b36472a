//! The protocols. Each owns its state, gets the [`Net`](crate::net::Net) with every call, and never
//! sees another.

pub(crate) mod am;
pub(crate) mod cm;
pub(crate) mod rma;
pub(crate) mod stream;
pub(crate) mod tag;
