//! Requests: operations that did not finish in the call that began them, as plain data.
//!
//! A request counts what it still waits for in `holds`, and finishes when the last is released or
//! when it is aborted. Finishing happens once, whichever comes first.

mod completion;
mod table;

pub use completion::{Completion, Notify, OperationId, Outcome, ReceiveId, Started};
pub(crate) use completion::{Due, Notifier, Precedence};
pub(crate) use table::{Requests, out_of_memory};

use crate::memory::atomic::AnyAtomic;
use crate::memory::blocks::{Blocks, Cursor};
use crate::memory::buffer::Buffer;
use crate::memory::key::Mapped;
use crate::plan::{Delivery, Operation, Protocol};
use std::num::NonZeroU64;
use std::ptr::NonNull;
use std::sync::Arc;
use ucs::slab::Handle;
use ucs::{Error, ViewMut, error};
use uct::{MemoryKey, Registration, WorkerId};

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident;)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub struct $name(pub(crate) Handle);

        impl $name {
            pub(crate) const NONE: Self = Self(Handle::NONE);
        }

        impl Default for $name {
            fn default() -> Self {
                Self::NONE
            }
        }
    )+};
}

ids! {
    /// Names an endpoint of one worker. After the endpoint's end it names nothing.
    EndpointId;
    /// Names a peer of one worker, until that has been torn down.
    PeerId;
    /// Names a request until it has finished.
    RequestId;
}

impl RequestId {
    /// What frames call it.
    #[inline(always)]
    pub(crate) fn token(self) -> u64 {
        self.0.to_bits()
    }
}

/// The place that a request accesses.
pub(crate) struct Remote {
    pub region: u64,
    pub address: u64,
    pub path: Path,
}

pub(crate) enum Path {
    Mapped {
        start: *mut u8,
        _keeps: Option<Mapped>,
    },
    Device(MemoryKey),
    Frames,
}

impl Remote {
    /// The `len` bytes that were checked when the request was made, if they are mapped.
    pub fn mapped(&self, len: usize) -> Option<ViewMut<'_>> {
        match self.path {
            // SAFETY: the range was checked against the mapping, which the path keeps.
            Path::Mapped { start, .. } => Some(unsafe { ViewMut::from_raw(start, len) }),
            _ => None,
        }
    }
}

/// A put or a get of many blocks. Its request's buffer, and `remote`, start where the first of them do.
pub(crate) struct Batch {
    pub operation: Operation,
    pub blocks: Blocks,
    pub remote: Remote,
    /// How far it has been sent or asked for, and how many blocks of a put the peer has been told of.
    pub issued: Cursor,
    pub described: usize,
    /// How far the frames that answer a get have come.
    pub landed: Cursor,
}

/// What a send that waits for its receiver has left there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Offer {
    /// All of a synchronous message.
    Sync,
    /// An envelope for a message.
    Message,
    /// The same for a synchronous one, which only its receive may fetch.
    SyncMessage,
    /// An envelope for the rest of a write to a stream.
    Stream,
}

/// What a tagged send waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendMode {
    /// Its receive, if it is large.
    Standard,
    /// Nothing, as long as its receiver is under its cap.
    Eager,
    /// Its receive.
    Sync,
}

/// What a request does next. A `protocol` is chosen by the first step.
#[repr(u8)]
pub(crate) enum Op {
    Put {
        remote: Remote,
        notify: Option<u32>,
    },
    /// `facts` is as in the key.
    Get {
        remote: Remote,
        facts: Option<NonZeroU64>,
    },
    Blocks(Box<Batch>),
    /// `seen` is the word as a device's loop last saw it, if it is one.
    Atomic {
        remote: Remote,
        atomic: AnyAtomic,
        fetch: bool,
        seen: Option<u64>,
    },
    /// One request of a device is fetching all of its flat buffer, or the old `word` of an atomic.
    Fetching {
        word: bool,
    },
    Flush(Flush),
    Tag {
        tag: u64,
        mode: SendMode,
        protocol: Option<Protocol>,
    },
    /// `tail` follows the buffer's bytes: any envelope, and then the user's header.
    Active {
        label: u64,
        tail: Vec<u8>,
        delivery: Delivery,
        protocol: Option<Protocol>,
    },
    Stream,
    Offered(Offer),
    /// It keeps its endpoint's later messages behind the word that this offer is withdrawn.
    Revoke(u64),
    /// It follows the sends of an endpoint that is closing, and then sees to those that await a receive.
    Parting,
    /// Frames are filling this unexpected message, or the receive that is its listener.
    Deposit(Handle),
    /// Frames are filling the buffer up to `until`.
    Receiving,
    /// The same, by way of this deposit.
    Inheriting(RequestId),
    /// The device, or this side's CPU, is reading a rendezvous, whose sender calls it `offer`.
    Reading {
        remote: Remote,
        offer: u64,
    },
    /// It ends on a multiple of `unit` bytes.
    StreamReceive {
        unit: usize,
        pulling: bool,
    },
    Close {
        endpoint: EndpointId,
        forced: bool,
    },
    /// It ends only with its endpoint.
    Watching,
    /// It only waits for its holds.
    Waiting,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum FlushKind {
    #[default]
    Plain,
    /// It also opens its endpoint's link, which is how programs connect ahead of time.
    First,
    /// It holds its endpoint's queue back.
    Barrier,
    /// The same, unless the endpoint's link can keep the order by itself.
    Fence,
}

impl FlushKind {
    pub fn holds_back(self) -> bool {
        matches!(self, Self::Barrier | Self::Fence)
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Flush {
    pub kind: FlushKind,
    /// Whether the peer has been asked, and has not answered.
    pub unanswered: bool,
    /// How many of the endpoint's device operations it covers.
    pub device_posts: u64,
}

/// Who hears of a request's end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Listener {
    /// The call that makes it, which has not returned yet.
    Starter,
    Cell(NonNull<Completion>),
    /// A request that stands for several, and takes their first error.
    Group(RequestId),
    /// The handler of this active message, whose data the request fetches.
    Message(Handle),
    /// The failure of an access is kept for the next flush.
    Nobody,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Active,
    /// It has failed, but a device still uses its buffer; or it has only [staged](Request::staged) bytes left.
    Draining,
    /// Only its outcome is left, for its starter.
    Finished,
}

/// What a request adds to the counters. No protocol decides anything by it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub kind: Option<(Operation, Protocol)>,
    /// Whether it had to wait in its endpoint's queue.
    pub queued: bool,
    pub counted: bool,
}

pub(crate) struct Request {
    pub op: Op,
    pub buffer: Buffer,
    /// How many bytes have been sent or stored, and where that ends for now.
    pub moved: usize,
    pub until: usize,
    pub endpoint: EndpointId,
    pub peer: PeerId,
    /// Whether it is on its peer's list, since no endpoint's leads there.
    pub on_peer: bool,
    pub holds: u32,
    /// The holds under which a device uses the buffer, or that of a rendezvous's sender.
    pub pinned: u32,
    pub stage: Stage,
    /// Whether any of it has left, after which it cannot be cancelled.
    pub started: bool,
    /// Whether a flush of its endpoint has to wait behind its answer.
    pub awaited: bool,
    /// Whether a device reads its frames in place.
    pub lent: bool,
    pub tally: Tally,
    /// Set once registering has been tried.
    pub registration: Option<Option<Arc<dyn Registration>>>,
    /// Whether it has an offer on the worker's board.
    pub on_board: bool,
    pub staged: Option<Box<Staged>>,
    pub outcome: Outcome,
    pub listener: Listener,
}

/// What the helper has received for an unpack callback, which only the owner may call.
pub(crate) struct Staged {
    pub offset: usize,
    pub bytes: Vec<u8>,
}

impl Request {
    /// A request with one hold, on no endpoint.
    #[inline(always)]
    pub fn new(op: Op, buffer: Buffer) -> Self {
        Self {
            op,
            buffer,
            moved: 0,
            until: buffer.len(),
            endpoint: EndpointId::NONE,
            peer: PeerId::NONE,
            on_peer: false,
            holds: 1,
            pinned: 0,
            stage: Stage::Active,
            started: false,
            awaited: false,
            lent: false,
            tally: Tally::default(),
            registration: None,
            on_board: false,
            staged: None,
            outcome: Outcome::success(buffer.len(), 0),
            listener: Listener::Starter,
        }
    }

    /// A receive that has matched a message of `total` bytes, and reports `value` with it.
    #[inline]
    pub fn receiving(buffer: Buffer, total: usize, value: u64, sender: WorkerId) -> Self {
        Self {
            until: total.min(buffer.len()),
            outcome: Outcome::received(total, value, buffer.len()).sent_by(sender),
            ..Self::new(Op::Receiving, buffer)
        }
    }

    /// Leaves a send waiting for its receiver.
    pub fn offer(&mut self, offer: Offer) {
        if offer != Offer::Stream {
            self.moved = 0;
        }
        (self.op, self.holds) = (Op::Offered(offer), self.holds + 1);
    }

    /// The registration that holds its buffer.
    pub fn registered(&self) -> Option<&dyn Registration> {
        self.registration.as_ref()?.as_deref()
    }

    /// Whether it is part of a stream, whose reader cannot tell that bytes are missing.
    pub fn is_stream(&self) -> bool {
        matches!(
            self.op,
            Op::Stream | Op::Offered(Offer::Stream) | Op::StreamReceive { pulling: true, .. }
        )
    }
}

#[cold]
pub(crate) fn canceled() -> Error {
    error!(Canceled, "the request was cancelled")
}
