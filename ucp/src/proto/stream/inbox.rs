//! The reading side of one stream: what has come, and the receives that wait for it.

use crate::memory::buffer::{Arrived, Buffer, append};
use crate::net::{Net, OVERHEAD, Tools, allowance::ENVELOPE};
use crate::request::{EndpointId, Op, Outcome, Request, RequestId, canceled};
use crate::transfer::landing::absorb;
use crate::transfer::rendezvous::{self, Envelope};
use crate::wire::Frame;
use std::collections::{BTreeMap, VecDeque};
use ucs::{Error, ErrorKind, Result};
use uct::Incoming;

/// The most that [`Inbox::take`] pulls at once.
const LARGEST_PULL: usize = 256 << 10;

enum Segment {
    Bytes {
        bytes: Vec<u8>,
        read: usize,
    },
    /// Its `len` is what has not been pulled.
    Envelope(Envelope),
}

impl Segment {
    /// How many bytes are unread, and what it counts as in the budget.
    fn size(&self) -> (usize, usize) {
        match self {
            Self::Bytes { bytes, read } => (bytes.len() - read, OVERHEAD + bytes.capacity()),
            Self::Envelope(envelope) => (envelope.len, OVERHEAD),
        }
    }
}

/// A receive that pulls from an envelope for nobody yet.
struct Pull {
    id: RequestId,
    bytes: Vec<u8>,
    /// How many segments belong before those bytes.
    ahead: usize,
}

impl Pull {
    fn new(id: RequestId, bytes: Vec<u8>) -> Self {
        let ahead = 0;
        Self { id, bytes, ahead }
    }
}

#[derive(Default)]
pub(super) struct Inbox {
    segments: VecDeque<Segment>,
    /// The unread bytes of all segments. Each envelope may claim nearly a word's worth.
    unread: u128,
    /// Oldest first. Some may have ended meanwhile.
    receives: VecDeque<RequestId>,
    pulling: Option<Pull>,
    /// How many bytes have been handed to receives.
    position: u64,
    /// By position, bytes that were given back while a later receive still had its own.
    returned: BTreeMap<u64, Vec<u8>>,
}

pub(super) fn is_pulling(request: &Request) -> bool {
    matches!(request.op, Op::StreamReceive { pulling: true, .. })
}

/// Completes a receive that is full or, if the stream is `dry`, has something and ends on its unit.
fn conclude(net: &mut Net, id: RequestId, dry: bool) -> bool {
    let Some(Request {
        op: Op::StreamReceive { unit, .. },
        buffer,
        moved,
        outcome,
        ..
    }) = net.requests.active(id)
    else {
        return true;
    };
    let done = *moved >= buffer.len() || (dry && *moved > 0 && moved.is_multiple_of(*unit));
    if done {
        outcome.length = *moved;
        net.release(id);
    }
    done
}

/// Fails the send that an envelope stands for, since nobody will read it.
pub(super) fn refuse(net: &mut Net, envelope: &Envelope) {
    let (token, cause) = (envelope.offer, ErrorKind::PeerFailed);
    net.peers.tell(envelope.peer, Frame::Fail { token, cause });
}

impl Inbox {
    /// How many bytes a receive could take now, without waiting for the writer's next send.
    pub fn unread(&self) -> usize {
        self.unread.try_into().unwrap_or(usize::MAX)
    }

    fn count(&mut self, net: &mut Net, segment: Segment) -> Segment {
        let (unread, footprint) = segment.size();
        self.unread += unread as u128;
        net.budget.hold(footprint);
        if let Segment::Envelope(envelope) = &segment {
            net.keep(envelope.peer, ENVELOPE);
        }
        segment
    }

    fn put_back(&mut self, net: &mut Net, segment: Segment) {
        let segment = self.count(net, segment);
        self.segments.push_front(segment);
    }

    fn pop(&mut self, net: &mut Net) -> Option<Segment> {
        let segment = self.segments.pop_front()?;
        let (unread, footprint) = segment.size();
        self.unread -= unread as u128;
        net.budget.free(footprint);
        if let Segment::Envelope(envelope) = &segment {
            net.hand_over(envelope.peer, ENVELOPE);
        }
        Some(segment)
    }

    /// The receive whose turn it is, unless it is busy pulling. Afterwards the first of `receives` is active.
    fn next_receive(&mut self, net: &mut Net) -> Option<RequestId> {
        while let Some(&id) = self.receives.front() {
            match net.requests.active(id) {
                Some(request) if is_pulling(request) => break,
                Some(request) => {
                    request.until = request.buffer.len();
                    return Some(id);
                }
                None => self.receives.pop_front(),
            };
        }
        None
    }

    /// Hands a receive the next `len` bytes.
    fn assign(&mut self, request: &mut Request, had: usize, len: usize) {
        if had == 0 {
            request.outcome.value = self.position;
        }
        self.position = self.position.wrapping_add(len as u64);
    }

    fn fill(&mut self, request: &mut Request, body: &mut impl Incoming, tools: &mut Tools) {
        let had = request.moved;
        absorb(request, body, tools);
        self.assign(request, had, request.moved - had);
    }

    /// Takes back the bytes that began at `position`.
    pub fn take_back(&mut self, net: &mut Net, position: u64, bytes: Vec<u8>) {
        self.returned.insert(position, bytes);
        self.rewind(net, false);
    }

    /// Makes the next bytes those that were given back, as far as none that follow them is still out.
    /// With `all` a new receive shows that those will stay out.
    pub fn rewind(&mut self, net: &mut Net, all: bool) {
        while let Some(last) = self.returned.last_entry()
            && (all || last.key().wrapping_add(last.get().len() as u64) == self.position)
        {
            let bytes = last.remove();
            if !all {
                self.position = self.position.wrapping_sub(bytes.len() as u64);
            }
            self.pulling.iter_mut().for_each(|pull| pull.ahead += 1);
            self.put_back(net, Segment::Bytes { bytes, read: 0 });
        }
    }

    /// Ends a receive that is pulling with what it has, unless there is no other place for the rest.
    pub fn leave_pull(&mut self, net: &mut Net, id: RequestId) {
        let plain = |it: &&mut Request| it.outcome.error.is_none() && !it.buffer.has_callbacks();
        let Some(request) = net.requests.active(id).filter(plain) else {
            return;
        };
        let rest = request.until - request.moved;
        let Ok(mut bytes) = net.tools.pool.take(rest) else {
            return;
        };
        bytes.resize(rest, 0);
        let outcome = match std::mem::take(&mut request.moved) {
            0 => canceled().into(),
            had => Outcome::success(had, request.outcome.value),
        };
        // SAFETY: the inbox keeps the bytes until the receive has ended, and ends that before it goes.
        (request.buffer, request.until) = (unsafe { Buffer::flat(bytes.as_mut_ptr(), rest) }, rest);
        self.pulling = Some(Pull::new(id, bytes));
        self.position = self.position.wrapping_sub(rest as u64);
        net.dismiss(id, outcome);
        self.rewind(net, false);
    }

    /// Queues a receive of at least one multiple of `unit` bytes.
    pub fn post(
        &mut self,
        net: &mut Net,
        owner: EndpointId,
        into: Buffer,
        unit: usize,
    ) -> Result<RequestId> {
        net.requests.reserve()?;
        if self.receives.len() == self.receives.capacity() {
            self.receives
                .retain(|&id| net.requests.active(id).is_some());
            self.receives.reserve(self.receives.len());
        }
        let op = Op::StreamReceive {
            unit,
            pulling: false,
        };
        let id = net.adopt(owner, || Request::new(op, into));
        self.receives.push_back(id);
        Ok(id)
    }

    /// Stores bytes that have arrived. A receive has its turn only when no segment waits.
    pub fn store(&mut self, net: &mut Net, body: &mut impl Incoming) -> Result<()> {
        while let Some(id) = self.next_receive(net) {
            if let Some(request) = net.requests.active(id) {
                self.fill(request, body, &mut net.tools);
            }
            if !conclude(net, id, true) || body.remaining() == 0 {
                return Ok(());
            }
        }
        let room = match self.segments.back() {
            // The bytes that are being pulled come between.
            _ if (self.pulling.as_ref()).is_some_and(|pull| pull.ahead >= self.segments.len()) => 0,
            Some(Segment::Bytes { bytes, .. }) => bytes.capacity() - bytes.len(),
            _ => 0,
        };
        if room < body.remaining() {
            let bytes = net.tools.pool.take(body.remaining())?;
            let segment = self.count(net, Segment::Bytes { bytes, read: 0 });
            self.segments.push_back(segment);
        }
        if let Some(Segment::Bytes { bytes, .. }) = self.segments.back_mut() {
            self.unread += append(bytes, body) as u128;
        }
        Ok(())
    }

    pub fn store_envelope(&mut self, net: &mut Net, envelope: Envelope) {
        let segment = self.count(net, Segment::Envelope(envelope));
        self.segments.push_back(segment);
    }

    /// Moves segments into the receives.
    pub fn advance(&mut self, net: &mut Net) {
        // A pull for nobody has failed, and its endpoint with it. The stream ends at that gap.
        let has_failed = |pull: &mut Pull| net.requests.active(pull.id).is_none();
        if let Some(Pull { ahead, .. }) = self.pulling.take_if(has_failed) {
            let kept = Vec::from_iter((0..ahead).map_while(|_| self.pop(net)));
            self.discard(net);
            (kept.into_iter().rev()).for_each(|segment| self.put_back(net, segment));
        }
        while let Some(id) = self.next_receive(net) {
            match (self.pop(net), net.requests.active(id)) {
                (Some(Segment::Bytes { bytes, read }), Some(request)) => {
                    let mut body = Arrived::new(bytes[read..].into());
                    self.fill(request, &mut body, &mut net.tools);
                    match bytes.len() - body.remaining() {
                        read if read < bytes.len() => {
                            self.put_back(net, Segment::Bytes { bytes, read })
                        }
                        _ => net.tools.pool.give(bytes),
                    }
                    conclude(net, id, false);
                }
                (Some(Segment::Envelope(mut envelope)), Some(request)) => {
                    let len = envelope.len.min(request.until - request.moved);
                    if let Op::StreamReceive { pulling, .. } = &mut request.op {
                        *pulling = true;
                    }
                    self.assign(request, request.moved, len);
                    envelope.len -= len;
                    rendezvous::pull(net, id, &envelope, len, envelope.len == 0);
                    if envelope.len > 0 {
                        self.put_back(net, Segment::Envelope(envelope));
                    }
                }
                _ => {
                    if !conclude(net, id, true) {
                        break;
                    }
                }
            }
        }
    }

    /// Fails the receives whose turn it is, since nothing more will come.
    pub fn dry_up(&mut self, net: &mut Net, cause: &Error) {
        while let Some(id) = self.next_receive(net) {
            net.abort(id, cause.clone());
        }
    }

    /// A receive has got all that it pulled.
    pub fn pulled(&mut self, net: &mut Net, id: RequestId) {
        if let Some(request) = net.requests.active(id)
            && let Op::StreamReceive { pulling, .. } = &mut request.op
        {
            *pulling = false;
        }
        conclude(net, id, false);
        if let Some(Pull { bytes, ahead, .. }) = self.pulling.take_if(|pull| pull.id == id) {
            let segment = self.count(net, Segment::Bytes { bytes, read: 0 });
            self.segments
                .insert(ahead.min(self.segments.len()), segment);
        }
    }

    /// Takes the first segment and the offset of its unread bytes, unless a receive waits. An envelope
    /// is pulled from instead, and what comes is then the first segment.
    pub fn take(&mut self, net: &mut Net, owner: EndpointId) -> Result<Option<(Vec<u8>, usize)>> {
        self.next_receive(net);
        match self.segments.front().filter(|_| self.receives.is_empty()) {
            Some(Segment::Envelope(envelope)) => {
                let len = envelope.len.min(LARGEST_PULL);
                let mut bytes = net.tools.pool.take(len)?;
                bytes.resize(len, 0);
                // SAFETY: the inbox keeps the bytes until the receive has ended, and ends that before it goes.
                let into = unsafe { Buffer::flat(bytes.as_mut_ptr(), len) };
                let id = self.post(net, owner, into, len)?;
                self.pulling = Some(Pull::new(id, bytes));
                self.advance(net);
                net.requests.started(id).detached().map(|()| None)
            }
            Some(_) => Ok(match self.pop(net) {
                Some(Segment::Bytes { bytes, read }) => Some((bytes, read)),
                _ => None,
            }),
            None => Ok(None),
        }
    }

    /// Fails the receives, and the sends that wait for one.
    pub fn end(mut self, net: &mut Net, cause: &Error) {
        self.receives
            .drain(..)
            .for_each(|id| net.abort(id, cause.clone()));
        self.discard(net);
    }

    fn discard(&mut self, net: &mut Net) {
        while let Some(segment) = self.pop(net) {
            if let Segment::Envelope(envelope) = segment {
                refuse(net, &envelope);
            }
        }
    }
}
