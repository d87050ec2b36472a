//! How the bytes of any protocol move: at once in frames, by rendezvous, or by a device.

pub(crate) mod device;
pub(crate) mod eager;
pub(crate) mod landing;
pub(crate) mod rendezvous;
