//! What the `rc_verbs` and `dc` lanes share: devices, registered memory, queues and flow control.
//!
//! Both are a [`VerbsLane`](lane::VerbsLane). A [`Transport`] supplies what differs: how a link comes to be, and
//! which send queue an operation may use. Beneath them, queues are worked through libibverbs or,
//! on the direct path, by [`mlx5`].

mod admission;
mod buffers;
mod completions;
mod directory;
mod engine;
mod events;
mod fabric;
mod gid;
mod intake;
mod interface;
mod lane;
mod links;
mod method;
pub(crate) mod mlx5;
mod objects;
mod path;
mod port;
mod port_queues;
mod post;
mod progress;
mod proof;
mod queues;
mod rails;
mod receives;
mod reports;
mod selection;
mod send_queue;
mod sizes;
pub(crate) mod sys;
mod transport;
mod way;
mod wire;
mod work;

pub(crate) use engine::{Engine, Grant};
pub(crate) use fabric::Fabric;
use lane::VerbsLane;
pub(crate) use links::{Peer, sender_of};
pub(crate) use method::{Method, Widths};
pub(crate) use objects::{Owned, QueuePair, status};
pub(crate) use path::{PathSettings, resolve};
pub(crate) use port::Port;
pub(crate) use port_queues::PortQueues;
pub(crate) use progress::end;
pub(crate) use proof::Proof;
pub(crate) use rails::Rails;
pub(crate) use reports::{Report, Reports};
pub(crate) use transport::{Farewell, Route, Transport};
#[cfg(any(test, fuzzing))]
pub(crate) use wire::{Label, split_word};
pub(crate) use wire::{LaneAddress, PortAddress};
pub(crate) use work::{Aim, Data, Verb, Work};
