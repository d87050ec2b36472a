//! The protocols, a file each. One begins an operation, takes its steps, and handles its frames.

pub(crate) mod am;
pub(crate) mod assembly;
pub(crate) mod atomic;
pub(crate) mod credit;
pub(crate) mod device;
pub(crate) mod flush;
pub(crate) mod get;
pub(crate) mod light;
pub(crate) mod matching;
pub(crate) mod put;
pub(crate) mod rendezvous;
pub(crate) mod rma;
pub(crate) mod send;
pub(crate) mod stream;
pub(crate) mod tag;
pub(crate) mod wire;
