//! Takes a lane's reports, and hands each frame to its protocol.
//!
//! Every frame is untrusted. One that no rucx would send ends its pair and nothing else.

use super::control::Control;
use super::request::Op;
use super::state::State;
use super::{connect, lifecycle};
use crate::memory::buffer::Arrived;
use crate::proto::rendezvous::Envelope;
use crate::proto::{
    am, assembly, atomic, credit, device, get, light, put, rendezvous, rma, stream, tag, wire,
};
use ucs::memory::SharedFile;
use ucs::slab::Handle;
use ucs::{Error, Result, View};
use uct::{Header, Incoming, Link, Sink, Token, WorkerId};

pub(crate) struct Receiver<'a> {
    pub state: &'a mut State,
    pub lane: usize,
}

impl Sink for Receiver<'_> {
    fn up(&mut self, link: Link, peer: WorkerId, channel: u32) {
        self.state.pairs.link_up(self.lane, link, peer, channel);
    }

    fn down(&mut self, link: Link, cause: Error) {
        if let Some(pair) = self.state.pairs.link_down(self.lane, link) {
            self.state.pairs.fail(pair, cause);
        }
    }

    fn frame(&mut self, link: Link, header: &Header, body: View<'_>) {
        let (state, pair) = self.heard(link);
        match header.kind {
            _ if pair == Handle::NONE => {}
            wire::PUT | wire::PUT_AIM => put::arrive(state, pair, header, body),
            wire::GET => get::arrive(state, pair, header),
            kind @ (wire::TAG | wire::AM | wire::DATA | wire::PUT_AGAIN) => {
                self.word(link, kind, header.words[0], body);
            }
            _ => any_frame(state, pair, header, body),
        }
    }

    /// Each common case has a function of its own, and so saves only the registers that it needs.
    /// After the last posted receive the caller gets a turn to post more, which spares the next
    /// messages a stay among the unexpected.
    #[inline(never)]
    fn word(&mut self, link: Link, kind: u8, word: u64, body: View<'_>) -> bool {
        let (state, pair) = self.heard(link);
        match kind {
            wire::TAG if body.len() <= SMALL && light::arrive::<false>(state, pair, word, body) => {
                !state.light.is_empty()
            }
            wire::TAG => quickly::<{ wire::TAG }>(state, pair, word, body),
            wire::AM if pair != Handle::NONE && am::arrive_small(state, pair, word, body) => true,
            wire::PUT_AGAIN => put::arrive_again(state, pair, word, body),
            wire::DATA => quickly::<{ wire::DATA }>(state, pair, word, body),
            _ => any_word(state, pair, kind, word, body),
        }
    }

    fn piece(&mut self, link: Link, header: &Header, body: &mut dyn Incoming) {
        let (state, pair) = self.heard(link);
        state.access.leave();
        if pair == Handle::NONE {
            body.discard();
        } else if let Err(cause) = bulk(state, pair, header, body) {
            body.discard();
            state.pairs.expel(pair, cause);
        }
    }

    fn written(&mut self, link: Link) {
        let lane = self.lane;
        let (state, id) = self.heard(link);
        let Some(pair) = state
            .pairs
            .slots
            .get_mut(id)
            .filter(|pair| (pair.lane, pair.link) == (lane, link))
        else {
            return;
        };
        state.pairs.gathering -= usize::from(std::mem::take(&mut pair.gathered));
        let mut requests = std::mem::take(&mut pair.unwritten);
        requests
            .drain(..)
            .for_each(|request| state.release(request));
        if let Some(pair) = state.pairs.slots.get_mut(id) {
            pair.unwritten = requests;
        }
    }

    fn completed(&mut self, token: Token, fetched: View<'_>) {
        device::completed(self.state, token, fetched);
    }

    fn notified(&mut self, link: Link, value: u32) {
        let (state, pair) = self.heard(link);
        state.access.leave();
        if let Err(cause) = rma::notify(state, pair, value) {
            state.pairs.expel(pair, cause);
        }
    }

    fn file(&mut self, link: Link, name: u64, file: SharedFile) {
        let (state, pair) = self.heard(link);
        state.access.leave();
        rma::file_arrived(state, pair, name, &file);
    }
}

impl Drop for Receiver<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.state.access.leave();
    }
}

impl Receiver<'_> {
    #[inline(always)]
    fn heard(&mut self, link: Link) -> (&mut State, Handle) {
        let pair = self.state.pairs.heard_on(self.lane, link);
        (self.state, pair)
    }
}

/// Bodies up to this size are copied without a call.
const SMALL: usize = 32;

/// Takes a frame by the fast path of its kind, if that applies.
#[inline(never)]
fn quickly<const KIND: u8>(state: &mut State, pair: Handle, word: u64, body: View<'_>) -> bool {
    let taken = match KIND {
        wire::TAG => {
            light::arrive::<true>(state, pair, word, body)
                || tag::arrive_expected(state, pair, word, body)
        }
        _ => get::answered(state, pair, word, body),
    };
    match taken {
        true => KIND != wire::TAG || state.tags.has_receives() || !state.light.is_empty(),
        false => any_word(state, pair, KIND, word, body),
    }
}

#[inline(never)]
fn any_word(state: &mut State, pair: Handle, kind: u8, word: u64, body: View<'_>) -> bool {
    any_frame(state, pair, &Header::new(kind, [word]), body);
    true
}

#[inline(never)]
fn any_frame(state: &mut State, pair: Handle, header: &Header, body: View<'_>) {
    // It may reach an unpack callback.
    state.access.leave();
    if pair != Handle::NONE
        && let Err(cause) = other_frame(state, pair, header, body)
    {
        state.pairs.expel(pair, cause);
    }
}

#[inline(always)]
fn other_frame(state: &mut State, pair: Handle, header: &Header, body: View<'_>) -> Result<()> {
    let [first, second, third, fourth] = header.words;
    match header.kind {
        wire::TAG => return tag::arrive(state, pair, first, body, None),
        wire::AM => return am::arrive(state, pair, first, body),
        wire::GET => get::arrive(state, pair, header),
        wire::ATOMIC => return atomic::arrive(state, pair, [first, second, third, fourth], body),
        wire::NOTIFY => return put::notified(state, pair, first, second as u32),
        wire::FLUSH => state.pairs.post(pair, Control::frame(wire::ACK, [first])),
        wire::ACK => acknowledge(state, pair, first),
        wire::FAIL => {
            if let Some((id, _)) = state.requests.named(pair, first) {
                lifecycle::give_up(state, id, wire::failure(second), false);
            }
        }
        wire::FAULT => put::fault(state, pair, first as u32, wire::failure(second)),
        wire::WANT_FILE => state.pairs.post(pair, Control::File(first)),
        wire::TAG_SYNC => return tag::arrive(state, pair, first, body, Some(second)),
        wire::TAG_ENVELOPE => tag::arrive_envelope(state, first, Envelope::read(pair, body)?),
        wire::STREAM_ENVELOPE => {
            stream::arrive_envelope(state, first as u32, Envelope::read(pair, body)?)
        }
        wire::PULL => rendezvous::pulled(state, pair, [first, second, third]),
        wire::ABORT => assembly::abort(state, pair, &wire::failure(0)),
        wire::REVOKE => rendezvous::revoke(state, pair, first, second != 0),
        wire::ASK => credit::grant(state, pair, Some(first as usize)),
        wire::GRANT => credit::granted(state, pair, first as usize, second),
        wire::HELLO => connect::greeted(state, pair, first as u32),
        wire::CLOSE => lifecycle::closed_by_peer(state, pair, first as u32),
        _ => return bulk(state, pair, header, &mut Arrived::new(body)),
    }
    Ok(())
}

/// The frames whose bodies may come by zcopy.
fn bulk(state: &mut State, pair: Handle, header: &Header, body: &mut dyn Incoming) -> Result<()> {
    match header.kind {
        wire::PUT => {
            put::arrive_piece(state, pair, header, body);
            Ok(())
        }
        wire::DATA => rendezvous::data(state, pair, header.words[0], body),
        wire::TAG_FIRST | wire::AM_FIRST | wire::MORE => {
            assembly::arrive(state, pair, header, body)
        }
        wire::STREAM => stream::arrive(state, pair, header.words[0] as u32, body),
        kind => Err(wire::violation(&format!("a frame of kind {kind}"))),
    }
}

/// Releases a request from waiting for the peer's word, once.
fn acknowledge(state: &mut State, pair: Handle, token: u64) {
    let Some((id, request)) = state.requests.named(pair, token) else {
        return;
    };
    match &mut request.op {
        Op::Flush(flush) if flush.unanswered => flush.unanswered = false,
        Op::Offered { .. } => request.op = Op::Waiting,
        _ => return,
    }
    state.release(id);
}
