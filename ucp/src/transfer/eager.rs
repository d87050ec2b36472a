//! Messages that travel at once: cut into fragments at the sender, and put together at the receiver.

use super::device;
use crate::net::{PerPeer, Step, Turn, Wait};
use crate::plan::Protocol;
use crate::request::{Op, PeerId};
use crate::wire::{self, Frame};
use ucs::{Result, View};
use uct::{Incoming, Token};

/// The frames of one message.
pub(crate) struct Frames {
    pub whole: Frame,
    pub first: Frame,
    pub more: Frame,
}

/// Sends the next frame of a request's `until` bytes, the last of which are an active message's
/// tail. The first frame spends `cost` in credit, which the caller has seen to be there.
pub(crate) fn step(
    turn: &mut Turn<'_>,
    mut protocol: Protocol,
    cost: usize,
    frames: Frames,
) -> Result<Step> {
    let mut key = None;
    if protocol == Protocol::Zcopy && turn.out.plan.caps.send.zcopy == 0 {
        (key, protocol) = (device::lendable(turn), Protocol::Bcopy);
    }
    let Turn {
        out,
        tools,
        endpoint,
        request,
        id,
    } = turn;
    let tail = match &request.op {
        Op::Active { tail, .. } => &tail[..],
        _ => &[],
    };
    let (total, at) = (request.until, request.moved);
    let (most, own) = (out.plan.frame_size(protocol, total), total - tail.len());
    let fits = total <= most && protocol != Protocol::Zcopy;
    let (part, cost) = match request.started {
        true => (Some(frames.more), 0),
        false => (out.fragmenting().is_none().then_some(frames.first), cost),
    };
    // Of a rendezvous, only the tail travels now.
    let packable = most.min(own.saturating_sub(at));
    if let Some(sent) = part.and_then(|it| out.packed(it, (request, *id), packable, tools)) {
        return Ok(went(turn, sent, cost, false));
    }
    let body = match request.buffer.as_flat() {
        _ if at >= own => View::from(&tail[at - own..]).take(most),
        Some(data) if fits && own < total => tools.scratch.join(data.view(), tail),
        _ => request
            .buffer
            .read(at, most, id.token(), &mut tools.scratch)?,
    };
    let whole = fits && body.len() == total && !request.started;
    let Some(frame) = whole.then_some(frames.whole).or(part) else {
        return Ok(Step::Waits(Wait::Fragments));
    };
    let sent = match key {
        // SAFETY: a buffer that has a key is flat, so the body lies in its registration. A request
        // with a pinned hold ends only when its token has completed or its link is gone.
        Some(key) => unsafe { out.lend(frame, (body, key), Token(id.token(), device::PINNED)) }?,
        None => out.data(protocol, frame, body)?,
    };
    let Some(sent) = sent else {
        return Ok(Step::NoRoom);
    };
    if key.is_some() {
        endpoint.order.lend(request);
    }
    Ok(went(turn, sent, cost, whole))
}

/// Books a frame that has taken `sent` bytes of the request.
#[inline(always)]
fn went(turn: &mut Turn<'_>, sent: usize, cost: usize, whole: bool) -> Step {
    turn.out.spend(cost);
    turn.tools.moved(turn.request, sent);
    let more = turn.request.moved < turn.request.until;
    if !whole {
        *turn.out.fragmenting() = more.then_some(turn.id);
    }
    if more { Step::More } else { Step::Issued }
}

/// For each peer, the place of the message that it has under way, and how many bytes are to come.
pub(crate) struct Reassembly<T>(PerPeer<Option<(T, usize)>>);

impl<T> Default for Reassembly<T> {
    fn default() -> Self {
        Self(PerPeer::default())
    }
}

impl<T> Reassembly<T> {
    pub fn place(&mut self, peer: PeerId) -> Option<&mut T> {
        self.0.get_mut(peer)?.as_mut().map(|(place, _)| place)
    }

    pub fn begin(&mut self, peer: PeerId, place: T, total: usize) {
        *self.0.entry(peer) = Some((place, total));
    }

    /// Has `store` take what has arrived of a fragment. Returns the place once the message is whole.
    pub fn feed<B: Incoming>(
        &mut self,
        peer: PeerId,
        body: &mut B,
        store: impl FnOnce(&mut T, &mut B),
    ) -> Result<Option<T>> {
        let (before, under_way) = (body.remaining(), self.0.entry(peer));
        match under_way {
            Some((place, left)) if before <= *left => {
                store(place, body);
                *left -= before - body.remaining();
            }
            Some(_) => return Err(wire::violation("more of a message than it announced")),
            None => return Err(wire::violation("a fragment of no message")),
        }
        Ok(under_way
            .take_if(|(_, left)| *left == 0)
            .map(|(place, _)| place))
    }

    /// The place of a message that will never be whole.
    pub fn abort(&mut self, peer: PeerId) -> Option<T> {
        self.0.take(peer).map(|(place, _)| place)
    }
}
