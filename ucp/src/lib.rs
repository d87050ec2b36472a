//! Fast, safe communication between processes: put, get and atomics on remote memory, tagged
//! messages, active messages and streams, over shared memory, TCP and RDMA.
//!
//! A [`Context`] holds the settings and the [`Region`]s. A [`Worker`] makes progress and receives.
//! An [`Endpoint`] sends to one peer, and a [`RemoteRegion`] reaches a peer's memory. Workers
//! exchange [`Address`]es and keys by any means, or meet through a [`Listener`].
//!
//! ```
//! let context = ucp::Context::new()?;
//! let region = context.allocate(4096)?;
//! let (target, initiator) = (context.worker()?, context.worker()?);
//!
//! let endpoint = initiator.connect(target.address())?;
//! let remote = endpoint.unpack(&region.key())?;
//! remote.put(0, b"hello")?;
//! endpoint.flush()?;
//! assert_eq!(region.to_vec()[..5], *b"hello");
//! # Ok::<(), ucp::Error>(())
//! ```
//!
//! Every operation has three forms:
//!
//! | Form | Example | Buffers |
//! | --- | --- | --- |
//! | blocking | [`RemoteRegion::put`] | borrowed for the call |
//! | in a [`Scope`], many in flight | [`Scope::put`] | borrowed until the scope ends |
//! | as a [`Request`], which is a future too | [`RemoteRegion::start_put`] | owned, and given back |
//!
//! The module `job` is behind the default feature of that name.
//!
//! Completion means that the buffer is free again. Only a flush says that a put has taken effect.

mod address;
mod api;
mod context;
mod counters;
mod helper;
#[cfg(feature = "job")]
pub mod job;
mod memory;
mod net;
mod plan;
mod process;
mod proto;
#[doc(hidden)]
pub mod raw;
mod request;
mod transfer;
mod usage;
mod wire;
mod worker;

pub use address::Address;
pub use api::*;
pub use bytemuck::Pod;
pub use context::{Context, ContextBuilder, LaneStatus};
pub use counters::{Count, Counters};
pub use memory::atomic::AtomicOp;
pub use memory::blocks::Blocks;
pub use memory::buffer::{Pack, Unpack};
pub use memory::cache::{CacheStatus, UnmapEvents};
pub use memory::region::{Region, RegionOptions};
pub use plan::{Choice, Delivery, LanePlan, Memory, Operation, Protocol};
pub use proto::am::MAX_AM_HEADER;
pub use proto::cm::ConnectionRequest;
pub use proto::rma::Notification;
pub use raw::Signaller;
pub use ucs::memory::Rights;
pub use ucs::settings::AtomicMode;
pub use ucs::{Error, ErrorKind, Result, Settings};
pub use uct::{Caps, Device, Driver, Features, Limits, WorkerId};

/// The version of rucx.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
