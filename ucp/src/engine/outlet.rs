//! What a protocol gets for one step: the way out to its peer, and nothing else of the worker.

use super::pair::Pair;
use super::request::Request;
use super::state::State;
use crate::memory::{buffer::Scratch, pool::Pool, table::Access};
use crate::{Context, Counters, LanePlan, Protocol};
use ucs::slab::Handle;
use ucs::{Result, View, error};
use uct::{Header, Lane, Sent};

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
    /// Another endpoint's message must finish first.
    Yield,
    /// It waits for credit.
    Stalled,
}

pub(crate) struct Outlet<'a> {
    pub lane: &'a mut dyn Lane,
    pub pair: &'a mut Pair,
    pub plan: &'a LanePlan,
    gathering: &'a mut usize,
}

/// The worker's tools that a step may use beside its outlet.
pub(crate) struct Tools<'a> {
    pub context: &'a Context,
    pub access: &'a mut Access,
    pub counters: &'a mut Counters,
    pub pool: &'a mut Pool,
    pub scratch: &'a mut Scratch,
}

/// Splits the state into the outlet of `pair`, the tools, and the rest that a step's caller needs.
#[inline(always)]
pub(crate) fn open<'a>(
    state: &'a mut State,
    lanes: &'a mut [Box<dyn Lane>],
    pair: Handle,
) -> Option<(
    Outlet<'a>,
    Tools<'a>,
    &'a mut super::request::Requests,
    &'a mut super::endpoint::Endpoints,
)> {
    let State {
        pairs,
        plans,
        context,
        access,
        counters,
        pool,
        scratch,
        requests,
        endpoints,
        ..
    } = state;
    let pair = pairs.slots.get_mut(pair)?;
    let outlet = Outlet {
        lane: &mut **lanes.get_mut(pair.lane)?,
        plan: plans.get(pair.lane)?,
        pair,
        gathering: &mut pairs.gathering,
    };
    Some((
        outlet,
        Tools {
            context,
            access,
            counters,
            pool,
            scratch,
        },
        requests,
        endpoints,
    ))
}

/// Whether the lane took an operation.
#[inline]
pub(crate) fn taken(sent: Sent) -> Result<bool> {
    match sent {
        Sent::Done | Sent::Later => Ok(true),
        Sent::NoRoom => Ok(false),
        Sent::Invalid => Err(error!(
            Io,
            "the lane refused an operation within its stated limits"
        )),
    }
}

impl Outlet<'_> {
    #[inline(always)]
    fn note(&mut self, sent: Sent) -> Sent {
        self.pair.spoken = true;
        if sent == Sent::Later && !std::mem::replace(&mut self.pair.gathered, true) {
            *self.gathering += 1;
        }
        sent
    }

    /// Sends a frame that fits `send.short` or `send.bcopy`, as `short` says.
    #[inline(always)]
    pub fn copy(&mut self, short: bool, header: &Header, body: View<'_>) -> Sent {
        let sent = if short && header.count == 1 {
            self.lane
                .send_word(self.pair.link, header.kind, header.words[0], body)
        } else if short {
            self.lane.send_short(self.pair.link, header, body)
        } else {
            self.lane.send_bcopy(self.pair.link, header, body)
        };
        self.note(sent)
    }

    #[inline(always)]
    fn fits_short(&self, header: &Header, body: View<'_>) -> bool {
        let short = self.plan.caps.send.short;
        short > 0 && body.len() + 8 * usize::from(header.count.saturating_sub(1)) <= short
    }

    /// Sends a control frame in the cheapest way, and says whether there was room.
    #[inline]
    pub fn control(&mut self, header: &Header, body: View<'_>) -> Result<bool> {
        taken(self.copy(self.fits_short(header, body), header, body))
    }

    /// Sends `body`, or by zcopy its start, and returns how much; `None` if there was no room.
    #[inline(always)]
    pub fn data(
        &mut self,
        protocol: Protocol,
        header: &Header,
        body: View<'_>,
    ) -> Result<Option<usize>> {
        let (sent, len) = match protocol {
            Protocol::Zcopy if !body.is_empty() => {
                let (sent, len) = self.lane.send_zcopy(self.pair.link, header, body);
                (self.note(sent), len.min(body.len()))
            }
            _ => (
                self.copy(
                    protocol == Protocol::Short && self.fits_short(header, body),
                    header,
                    body,
                ),
                body.len(),
            ),
        };
        Ok(taken(sent)?.then_some(len))
    }

    /// Keeps a request incomplete until the frames sent so far need no further call to arrive.
    #[inline]
    pub fn hold_until_written(&mut self, id: Handle, request: &mut Request) {
        if self.pair.gathered {
            request.holds += 1;
            self.pair.unwritten.push(id);
        }
    }
}

impl Tools<'_> {
    /// Notes that a fragment of `len` bytes has left, and says whether it was the last.
    #[inline]
    pub fn sent(&mut self, request: &mut Request, len: usize) -> bool {
        if let Some((operation, protocol)) = request.tally {
            self.counters.fragment(operation, protocol);
        }
        request.started = true;
        request.moved += len;
        request.moved >= request.until
    }
}
