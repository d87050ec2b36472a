//! What a protocol gets for one step: the way out to its peer, and nothing else of the worker.

use super::peer::Peer;
use super::send::send;
use super::{Endpoint, Wait};
use crate::counters::Counters;
use crate::memory::{buffer::Scratch, pool::BytePool, registrar::Registrar};
use crate::plan::{LanePlan, Protocol};
use crate::request::{Request, RequestId};
use crate::wire::Frame;
use std::sync::Arc;
use ucs::memory::SharedFile;
use ucs::{Result, View, ViewMut, error};
use uct::{Atomic, Board, Lane, MemoryKey, Neighbour, Sent, Target, Token};

/// What one step of a request came to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    /// A fragment went, and more follow.
    More,
    /// All of it has been handed over; the next request may go.
    Issued,
    /// As `Issued`, but the next request must wait for its completion.
    Barrier,
    /// The lane is full.
    NoRoom,
    /// Nothing went, and other endpoints may go meanwhile.
    Waits(Wait),
}

/// What any step or arrival may use.
pub(crate) struct Tools {
    pub registrar: Arc<Registrar>,
    pub counters: Counters,
    pub pool: BytePool,
    pub scratch: Scratch,
    /// The worker's board if single-copy reads are on.
    pub board: Option<Arc<Board>>,
    /// Set by a step that took as long as a whole burst, and has more to do.
    pub long_step: bool,
    /// Whether this is a turn in the owner's place, and how many bytes such turns have staged.
    pub helping: bool,
    pub staged: usize,
}

impl Tools {
    /// Notes that `len` more bytes of a request have moved, as one fragment.
    #[inline]
    pub fn moved(&mut self, request: &mut Request, len: usize) {
        if let Some((operation, protocol)) = request.tally.kind {
            self.counters.fragment(operation, protocol);
        }
        request.started = true;
        request.moved += len;
    }
}

/// One step of the first request in an endpoint's queue.
pub(crate) struct Turn<'a> {
    pub out: Outlet<'a>,
    pub tools: &'a mut Tools,
    pub endpoint: &'a mut Endpoint,
    pub request: &'a mut Request,
    pub id: RequestId,
}

/// The link to one peer. Calls that may find no room say whether they found it.
pub(crate) struct Outlet<'a> {
    pub(super) lane: &'a mut dyn Lane,
    pub(super) peer: &'a mut Peer,
    pub(super) gathering: &'a mut usize,
    pub plan: &'a LanePlan,
}

#[inline(always)]
fn taken(sent: Sent) -> Result<bool> {
    match sent {
        Sent::Done | Sent::Later => Ok(true),
        Sent::NoRoom => Ok(false),
        Sent::Invalid => Err(error!(
            Io,
            "the lane refused an operation within its stated limits"
        )),
    }
}

impl Peer {
    /// Notes what the lane has made of a frame.
    #[inline(always)]
    pub(super) fn note(&mut self, sent: Sent, gathering: &mut usize) -> Sent {
        self.out.spoken.set(true);
        if sent == Sent::Later && !std::mem::replace(&mut self.gathered, true) {
            *gathering += 1;
        }
        sent
    }
}

impl Outlet<'_> {
    #[inline(always)]
    fn copy(&mut self, may_be_short: bool, frame: Frame, body: View<'_>) -> Result<bool> {
        let more_words = usize::from(frame.header().count.saturating_sub(1));
        let room = self.plan.caps.send.short;
        let short = may_be_short && room > 0 && body.len() + 8 * more_words <= room;
        let sent = send(self.lane, self.peer.out.link, short, frame, body);
        taken(self.peer.note(sent, self.gathering))
    }

    /// Sends a control frame in the cheapest way.
    #[inline(always)]
    pub fn control(&mut self, frame: Frame, body: View<'_>) -> Result<bool> {
        self.copy(true, frame, body)
    }

    /// As [`Net::let_go`](super::Net::let_go), but at once or not at all.
    pub fn let_go(&mut self, offer: u64) -> bool {
        self.peer.served.remove(&offer);
        let sent = self.control(Frame::nothing_more(offer), View::EMPTY);
        sent.unwrap_or(false)
    }

    /// Sends `body`, or by zcopy its start, and returns how much; `None` if there was no room.
    #[inline(always)]
    pub fn data(
        &mut self,
        protocol: Protocol,
        frame: Frame,
        body: View<'_>,
    ) -> Result<Option<usize>> {
        if protocol != Protocol::Zcopy || body.is_empty() {
            let sent = self.copy(protocol == Protocol::Short, frame, body)?;
            return Ok(sent.then_some(body.len()));
        }
        let (sent, len) = self
            .lane
            .send_zcopy(self.peer.out.link, &frame.header(), body);
        Ok(taken(self.peer.note(sent, self.gathering))?.then_some(len.min(body.len())))
    }

    /// Sends up to `most` of a request's next bytes if they can be packed straight into the lane's buffer, and returns how many.
    #[inline(always)]
    pub fn packed(
        &mut self,
        frame: Frame,
        (request, id): (&Request, RequestId),
        most: usize,
        tools: &Tools,
    ) -> Option<usize> {
        let (buffer, link) = (&request.buffer, self.peer.out.link);
        let mut pack = buffer.packer(request.moved, id.token(), &tools.scratch)?;
        let len = most.min(buffer.len().saturating_sub(request.moved));
        let sent = (self.lane).send_packed(link, &frame.header(), len, &mut pack);
        (sent > 0).then(|| self.peer.out.spoken.set(true))?;
        Some(sent.min(len))
    }

    /// [`Outlet::data`] for a body in pieces, by zcopy if the lane has that.
    pub fn data_list(&mut self, frame: Frame, body: &[View<'_>]) -> Result<Option<usize>> {
        let (sent, len) = (self.lane).send_list(self.peer.out.link, &frame.header(), body);
        let len = len.min(body.iter().map(|piece| piece.len()).sum());
        Ok(taken(self.peer.note(sent, self.gathering))?.then_some(len))
    }

    /// As [`Outlet::data`], for a body that the device reads in place.
    ///
    /// # Safety
    /// As [`Outlet::zcopy`].
    pub unsafe fn lend(
        &mut self,
        frame: Frame,
        (body, key): (View<'_>, MemoryKey),
        token: Token,
    ) -> Result<Option<usize>> {
        let (link, header) = (self.peer.out.link, frame.header());
        self.peer.out.spoken.set(true);
        // SAFETY: our caller keeps the registered bytes for as long as the lane may touch them.
        let sent = unsafe { self.lane.send_registered(link, &header, body, key, token) };
        Ok(taken(sent)?.then_some(body.len()))
    }

    /// Hands the peer a region's file. If the lane cannot, the peer goes on using frames.
    pub fn file(&mut self, region: u64, file: &SharedFile) -> bool {
        self.lane.send_file(self.peer.out.link, region, file) != Sent::NoRoom
    }

    /// Keeps a request incomplete until the frames sent so far need no further call to arrive.
    #[inline]
    pub fn hold_until_written(&mut self, id: RequestId, request: &mut Request) {
        if self.peer.gathered {
            request.holds += 1;
            self.peer.unwritten.push(id);
        }
    }

    /// The credit that is left, and whether the peer has refused more.
    #[inline]
    pub fn credit(&self) -> (usize, bool) {
        (self.peer.out.credit.get(), self.peer.credit.refused)
    }

    /// Spends credit that is left.
    #[inline]
    pub fn spend(&mut self, cost: usize) {
        self.peer.out.credit.update(|left| left - cost);
    }

    /// What a step comes to if the peer's allowance does not cover `cost`.
    #[inline]
    pub fn lacks(&self, cost: usize) -> Option<Step> {
        (self.peer.out.allowance.get() < cost).then_some(Step::Waits(Wait::Allowance))
    }

    /// Spends allowance that is left.
    #[inline]
    pub fn pay(&mut self, cost: usize) {
        self.peer.out.allowance.update(|left| left - cost);
    }

    /// Sends a control frame that takes `cost` of the allowance, or says why it has not.
    #[inline(always)]
    pub fn paid(&mut self, cost: usize, frame: Frame, body: View<'_>) -> Result<Option<Step>> {
        if let Some(wait) = self.lacks(cost) {
            return Ok(Some(wait));
        } else if !self.control(frame, body)? {
            return Ok(Some(Step::NoRoom));
        }
        self.pay(cost);
        Ok(None)
    }

    /// The request whose message is under way in fragments.
    pub fn fragmenting(&mut self) -> &mut Option<RequestId> {
        &mut self.peer.turns.fragmenting
    }

    /// The way into the peer's process, if there is one.
    pub fn readable(&mut self) -> Option<&mut Neighbour> {
        let neighbour = self.lane.neighbour(self.peer.out.link);
        neighbour.filter(|neighbour| neighbour.is_readable())
    }

    /// Notes whether the peer has been found not to poll.
    pub fn set_away(&self, away: bool) {
        self.peer.out.away.set(away);
    }

    /// The receive that last chose to pull rather than to read the peer's process.
    pub fn last_pull(&mut self) -> &mut RequestId {
        &mut self.peer.last_pull
    }

    pub fn rails(&self) -> usize {
        self.lane.rails(self.peer.out.link)
    }

    pub fn masked_widths(&self) -> usize {
        self.lane.masked_widths(self.peer.out.link)
    }

    /// A place in the peer's registered memory.
    pub fn target(&self, rail: usize, address: u64, key: MemoryKey) -> Target {
        let link = self.peer.out.link;
        Target {
            link,
            rail,
            address,
            key,
        }
    }

    /// A device's put that is `short`, or through the lane's buffers.
    pub fn put_copy(
        &mut self,
        short: bool,
        to: &Target,
        data: View<'_>,
        notify: Option<u32>,
    ) -> Result<bool> {
        taken(match short {
            true => self.lane.put_short(to, data, notify),
            false => self.lane.put_bcopy(to, data, notify),
        })
    }

    /// A device's get, whose bytes come with its completion.
    pub fn get_copy(&mut self, from: &Target, len: usize, token: Token) -> Result<bool> {
        taken(self.lane.get_bcopy(from, len, token))
    }

    /// A device's put from `bytes`, with its notification; or else its get into them.
    ///
    /// # Safety
    /// The bytes lie in the registration of `key`, until `token` completes or the link is gone.
    pub unsafe fn zcopy(
        &mut self,
        put: Option<Option<u32>>,
        at: &Target,
        (bytes, key): (ViewMut<'_>, MemoryKey),
        token: Token,
    ) -> Result<bool> {
        // SAFETY: our caller keeps the registered bytes for as long as the lane may touch them.
        taken(unsafe {
            match put {
                Some(notify) => self.lane.put_zcopy(at, bytes.view(), key, notify, token),
                None => self.lane.get_zcopy(at, bytes, key, token),
            }
        })
    }

    pub fn atomic(&mut self, at: &Target, atomic: &Atomic, token: Token) -> Result<bool> {
        let whose = "the region's atomics belong to its owner's first RDMA port";
        let width = atomic.width();
        match self.lane.atomic(at, atomic, token) {
            Sent::Invalid if atomic.is_masked() && self.masked_widths() & width == 0 => {
                Err(error!(
                    Unsupported,
                    "{whose}, which has no masked ones of {width} bytes; use a cpu region"
                ))
            }
            Sent::Invalid => Err(error!(
                Unreachable,
                "{whose}, which no port of ours reaches; use a cpu region"
            )),
            sent => taken(sent),
        }
    }

    /// Whether the lane keeps all that follows behind the device's operations so far.
    pub(super) fn fence(&mut self) -> bool {
        !self.plan.strong_fence && self.lane.fence(self.peer.out.link)
    }

    /// Flushes the device's operations, and says whether `token` will complete; `None` if there was no room.
    pub(super) fn flush(&mut self, token: Token) -> Result<Option<bool>> {
        let sent = self.lane.flush(self.peer.out.link, token);
        Ok(taken(sent)?.then_some(sent == Sent::Later))
    }
}
