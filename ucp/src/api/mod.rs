//! The safe API: blocking calls, scopes and requests over the one core.

mod buffer;
mod drive;
mod endpoint;
mod ledger;
mod listener;
mod message;
mod mode;
mod owner;
mod remote;
mod request;
mod scope;
mod tag;
mod worker;

pub use buffer::{
    Destination, OwnedDestination, OwnedSource, Packed, RegionPart, Source, Typed, Vectored,
};
pub use endpoint::Endpoint;
pub use listener::Listener;
pub use message::{Am, Message, Rendezvous};
pub use mode::{Fits, Local, Mode, Shared};
pub use owner::Registered;
pub use remote::{RemoteRegion, Word};
pub use request::{IntoResult, Pending, Request};
pub use scope::{Scope, Ticket};
pub use tag::{Claimed, TagInfo, TagMatch};
pub use worker::Worker;
