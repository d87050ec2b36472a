//! What differs between the RDMA lanes.

use super::{Aim, Engine, Grant, Peer, sys};
use crate::{Armed, Caps, Identity, Link, Sink};
use std::os::fd::BorrowedFd;
use ucs::slab::Handle;
use ucs::{Error, Result};

/// What a transport keeps for one link.
pub(crate) trait Route: Send {
    /// Whether links share queue pairs. Messages then carry a signature that names their link, a
    /// notification is such a message, and every request is signalled so that a queue is seen to drain.
    const SHARED: bool;

    /// Names this end in its messages, if queue pairs are shared.
    fn signature(&self) -> u64 {
        0
    }

    /// Where the requests go of a rail that has been granted a shared queue pair.
    fn aim(&self, _rail: usize) -> Option<&Aim> {
        None
    }
}

/// How a link ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Farewell {
    /// It works, and the frames that were sent should still arrive.
    Orderly,
    /// It has failed.
    Abrupt,
}

/// The connections of one lane. A link fails through [`Links::fail`](super::links::Links::fail).
pub(crate) trait Transport: Send + Sized {
    type Route: Route;

    /// Fills in what the engine cannot know.
    fn describe(&self, caps: &mut Caps);

    /// As [`Lane::address`](crate::Lane::address).
    fn address(&self, engine: &Engine<Self::Route>) -> Vec<u8>;

    /// As [`Lane::connect`](crate::Lane::connect).
    fn connect(
        &mut self,
        engine: &mut Engine<Self::Route>,
        peer: &Identity,
        address: &[u8],
        channel: u32,
    ) -> Result<Link>;

    /// The send queue that the link may use now. If there is none, the transport sees to it that
    /// there will be, and then [wakes](Engine::wake) the link.
    fn admit(&mut self, engine: &mut Engine<Self::Route>, link: Link, rail: usize)
    -> Option<Grant>;

    /// Sends what the transport has to say on a scheduled link. Returns `false` if a queue was full.
    fn speak(&mut self, engine: &mut Engine<Self::Route>, link: Link) -> bool;

    /// Reads a control message from `sender`, who may be a stranger. Returns how many things it reported.
    fn hear(
        &mut self,
        _engine: &mut Engine<Self::Route>,
        _sender: u64,
        _body: &[u8],
        _sink: &mut dyn Sink,
    ) -> usize {
        0
    }

    /// Why the first request that a queue had for this link failed, if the transport knows better than the status alone says.
    fn explain(_peer: &Peer<Self::Route>, _status: sys::ibv_wc_status::Type) -> Option<Error> {
        None
    }

    /// The last request of a shared queue has completed.
    fn drained(&mut self, _engine: &mut Engine<Self::Route>, _queue: Handle) {}

    /// Ends a link that is marked as gone. On return the device uses none of the caller's memory for it.
    fn close(&mut self, engine: &mut Engine<Self::Route>, link: Link, farewell: Farewell);

    /// Whether [`Transport::poll`] may have anything to do.
    fn is_awake(&self) -> bool;

    /// The transport's share of a poll, repeated after failed links have been reported. Returns how
    /// many things it reported.
    fn poll(&mut self, engine: &mut Engine<Self::Route>, sink: &mut dyn Sink) -> usize;

    /// The slow work, between two polls. `readable` is the state of [`Transport::descriptor`].
    fn service(&mut self, engine: &mut Engine<Self::Route>, sink: &mut dyn Sink, readable: bool);

    /// Readable when the transport needs service.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// As [`Lane::arm`](crate::Lane::arm).
    fn arm(&mut self, engine: &mut Engine<Self::Route>) -> Armed;
}
