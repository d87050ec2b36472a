//! How the bytes of any protocol move: at once in frames, by rendezvous, by a device, or by a
//! read of the peer's process.

pub(crate) mod device;
pub(crate) mod eager;
pub(crate) mod landing;
pub(crate) mod pieces;
pub(crate) mod rendezvous;
pub(crate) mod single_copy;
