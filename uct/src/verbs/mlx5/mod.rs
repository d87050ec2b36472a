//! What is particular to mlx5 (ConnectX) devices: DC queue pairs, and the direct path.
//!
//! On the direct path libmlx5 makes the queues and we work their rings ourselves. All that a device
//! reads or writes there is big-endian.

mod barrier;
#[cfg(test)]
pub(crate) mod comparison;
mod completions;
mod library;
mod receives;
mod request;
mod sends;

pub(super) use completions::CompletionRing;
pub(super) use library::Builders;
pub(crate) use library::{AddressVector, Mlx5, Role};
pub(super) use receives::ReceiveRing;
pub(super) use request::RawRequest;
pub(super) use sends::{Register, SendRing};

/// The most bytes in an inline request. With them, the longest request of RC or DC takes 512 bytes,
/// which is what every mlx5 device allows.
pub(crate) const INLINE: usize = 400;
/// Whether the direct path's barriers have been written for this CPU.
pub(super) const HAS_BARRIERS: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));
