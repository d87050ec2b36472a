//! The control queue of a pair: answers and control frames, in the order that they arose.

use super::outlet::{self, Outlet, Step, Tools};
use super::pending::Flow;
use super::request::Requests;
use super::state::State;
use crate::proto::{device, get, rendezvous, wire};
use ucs::slab::Handle;
use ucs::{Error, Result, View};
use uct::{Header, Lane, Sent, Wide};

/// The most entries that end in one step.
const RUN: usize = 16;

#[derive(Clone, Copy)]
pub(crate) enum Control {
    /// A frame with no body.
    Frame(Header),
    /// An atomic's old value.
    Value { to: u64, old: Wide, width: usize },
    /// The bytes that a get asked for.
    Reply(get::Reply),
    /// The bytes that a receiver pulled.
    Serve(rendezvous::Serve),
    /// The device's reads for this receive.
    Read(Handle),
    /// The shared file of this region.
    File(u64),
    /// Ends the message under way, and frees the pair for the next.
    Abort,
}

impl Control {
    #[inline]
    pub fn frame<const N: usize>(kind: u8, words: [u64; N]) -> Self {
        Self::Frame(Header::new(kind, words))
    }

    /// Tells the peer that its request `token` has failed.
    pub fn fail(token: u64, kind: ucs::ErrorKind) -> Self {
        Self::frame(wire::FAIL, [token, wire::code(kind)])
    }
}

/// What the step of a control entry came to.
pub(crate) enum Outcome {
    /// It went on, or found no room, and stays first as this.
    Stays(Control, Flow),
    Done,
    /// It is done, and this request loses a hold.
    Releases(Handle),
    /// This request has failed; the entry stays, to tell the peer or to find the request gone.
    Fails(Handle, Error),
}

/// Takes one step of the pair's first control entry.
pub(crate) fn advance(state: &mut State, lanes: &mut [Box<dyn Lane>], id: Handle) -> Flow {
    let Some((mut out, mut tools, requests, _)) = outlet::open(state, lanes, id) else {
        return Flow::Idle;
    };
    let mut run = 0;
    let outcome = loop {
        let Some(&entry) = out.pair.control.front() else {
            return Flow::Idle;
        };
        match step(&mut out, &mut tools, requests, entry) {
            // With no endpoint waiting for its turn, small entries go one after another.
            Ok(Outcome::Done)
                if run < RUN && out.pair.control.len() > 1 && out.pair.waiting.is_empty() =>
            {
                out.pair.control.pop_front()
            }
            outcome => break outcome,
        };
        run += 1;
    };
    tools.access.leave();
    let Some(pair) = state.pairs.slots.get_mut(id) else {
        return Flow::Idle;
    };
    match outcome {
        Ok(Outcome::Stays(entry, flow)) => {
            pair.control[0] = entry;
            if run == 0 {
                return flow;
            }
        }
        Ok(Outcome::Done) => drop(pair.control.pop_front()),
        Ok(Outcome::Releases(request)) => {
            pair.control.pop_front();
            state.release(request);
        }
        Ok(Outcome::Fails(request, cause)) => {
            super::lifecycle::give_up(state, request, cause, false)
        }
        Err(cause) => {
            pair.control.clear();
            state.pairs.expel(id, cause);
        }
    }
    Flow::Moved
}

/// Sends a few of the pair's control entries now, ahead of the next progress, and says whether it had any.
#[inline]
pub(crate) fn drain(state: &mut State, lanes: &mut [Box<dyn Lane>], id: Handle) -> bool {
    let few = state
        .pairs
        .slots
        .get(id)
        .map_or(0, |pair| pair.control.len().min(4));
    for _ in 0..few {
        if advance(state, lanes, id) != Flow::Moved {
            break;
        }
    }
    few > 0
}

#[inline(always)]
fn step(
    out: &mut Outlet<'_>,
    tools: &mut Tools<'_>,
    requests: &mut Requests,
    entry: Control,
) -> Result<Outcome> {
    let sent = match entry {
        Control::Frame(header) => out.control(&header, View::EMPTY)?,
        Control::Value { to, old, width } => {
            let old = wire::encode(old);
            out.control(
                &Header::new(wire::DATA, [to]),
                View::from(old.as_flattened()).take(width),
            )?
        }
        Control::Reply(reply) => return get::reply(out, tools, reply),
        Control::Serve(serve) => {
            // It may reach a pack callback.
            tools.access.leave();
            return rendezvous::serve(out, tools, requests, serve);
        }
        Control::Read(id) => {
            let Some(request) = requests.active(id) else {
                return Ok(Outcome::Done);
            };
            return Ok(match device::transfer(out, tools, id, request) {
                Ok(Step::More) => Outcome::Stays(entry, Flow::Moved),
                Ok(Step::NoRoom) => Outcome::Stays(entry, Flow::NoRoom),
                Ok(_) => Outcome::Releases(id),
                Err(cause) => Outcome::Fails(id, cause),
            });
        }
        Control::File(region) => {
            // Without the file the peer goes on using frames.
            let file = tools.context.0.regions.file(region);
            file.is_none_or(|file| out.lane.send_file(out.pair.link, region, &file) != Sent::NoRoom)
        }
        Control::Abort => {
            let sent = out.control(&Header::new(wire::ABORT, []), View::EMPTY)?;
            if sent {
                out.pair.fragmenting = Handle::NONE;
            }
            sent
        }
    };
    Ok(if sent {
        Outcome::Done
    } else {
        Outcome::Stays(entry, Flow::NoRoom)
    })
}
