//! What the `rc_verbs` and `dc` lanes share: devices, registered memory, queues and flow control.
//!
//! Both are a [`VerbsLane`]. A [`Transport`] supplies what differs: how a link comes to be, which
//! send queue an operation may use, and how a work request is written.

mod buffers;
mod engine;
mod events;
mod fabric;
mod gid;
mod interface;
mod lane;
mod links;
mod objects;
mod path;
mod port;
mod port_queues;
mod progress;
mod queues;
mod rails;
mod reports;
mod selection;
mod sizes;
pub(crate) mod sys;
mod transport;
mod wire;
mod work;

pub(crate) use buffers::Buffers;
pub(crate) use engine::{Engine, Grant};
pub(crate) use fabric::Fabric;
pub(crate) use lane::VerbsLane;
pub(crate) use links::{Peer, sender_of};
pub(crate) use objects::{Owned, QueuePair, status};
pub(crate) use path::{PathSettings, resolve};
pub(crate) use port::Port;
pub(crate) use port_queues::PortQueues;
pub(crate) use progress::end;
pub(crate) use rails::Rails;
pub(crate) use reports::{Report, Reports};
pub(crate) use transport::{Farewell, Route, Transport};
#[cfg(any(test, fuzzing))]
pub(crate) use wire::Prefix;
pub(crate) use wire::{LaneAddress, PortAddress};
pub(crate) use work::{Verb, Work};
