//! Single-copy reads: this side's kernel copies from the process of a peer on the same host.
//!
//! Two pipelined copies are as fast between CPUs that share a cache and twice as fast between others,
//! so it is used only when the peer is not polling. A read counts only if its offer or region
//! still stands afterwards. If not, or if the system forbids it, frames take over from the start and
//! give the true outcome. Nothing is written this way, since a write could not be taken back.

use crate::memory::table::{seal, within};
use crate::net::{Control, Flow, Outlet, PATIENCE, Served, Step, Tools, Turn};
use crate::plan::{Operation, Protocol};
use crate::request::{Op, Request, RequestId, Requests};
use crate::wire::{self, Ask, Frame};
use ucs::ViewMut;
use ucs::clock::{MICROSECOND, cycles, is_older};
use uct::Neighbour;

/// The most that one step reads.
const PIECE: usize = 1 << 20;
/// A worker that decides on a read or makes it shows a time this far ahead, since it will most likely poll
/// afterwards. One that has been stopped meanwhile counts as away from then on.
const INSIDE: u64 = 1000 * MICROSECOND;
/// From this size a get looks at what the target is doing, even if that was polling when last seen.
pub(crate) const LARGE_GET: usize = 32 << 10;

/// Lets the receiver of a rendezvous read a request's buffer, and returns its address if so.
pub(super) fn offer(turn: &mut Turn<'_>) -> Option<u64> {
    let board = turn
        .tools
        .board
        .as_ref()
        .filter(|_| turn.out.plan.maps_memory())?;
    let bytes = turn.request.buffer.as_flat()?;
    if !turn.request.on_board {
        board.offer(turn.id.token()).then_some(())?;
        turn.request.on_board = true;
    }
    Some(bytes.as_ptr().expose_provenance() as u64)
}

/// Whether the peer polls right now. That it did so a moment ago says nothing: it has sent since.
fn is_polling(peer: &Neighbour) -> bool {
    let (start, before) = (cycles(), peer.idle_at());
    while cycles().wrapping_sub(start) < PATIENCE {
        if before > start || peer.idle_at() != before {
            return true;
        }
        std::hint::spin_loop();
    }
    false
}

/// Has `read` fill the request's next piece from its offset, and says whether any is left. After a
/// failure nothing counts as moved.
fn next_piece(
    tools: &mut Tools,
    request: &mut Request,
    read: impl FnOnce(u64, ViewMut<'_>) -> bool,
) -> Option<bool> {
    let moved = std::mem::take(&mut request.moved);
    let piece = request
        .buffer
        .as_flat()?
        .take(request.until)
        .skip(moved)
        .take(PIECE);
    read(moved as u64, piece).then_some(())?;
    tools
        .counters
        .fragment(Operation::Get, Protocol::SingleCopy);
    (request.moved, request.started) = (moved + piece.len(), true);
    tools.long_step = request.moved < request.until;
    Some(tools.long_step)
}

/// Takes a step of the rendezvous that `id` receives. It may turn `entry` into the pull instead.
pub(crate) fn receive(
    out: &mut Outlet<'_>,
    tools: &mut Tools,
    requests: &mut Requests,
    (id, entry): (RequestId, &mut Control),
) -> Served {
    // A sender that is busy with our last pull is as good as polling.
    let pipelined = requests.active(*out.last_pull()).is_some();
    let Some(request) = requests.active(id) else {
        return Served::Done;
    };
    let Op::Reading { ref remote, offer } = request.op else {
        return Served::Done;
    };
    let address = remote.address;
    // Two sides that receive from each other must not each take the other for absent.
    let board = tools.board.clone().filter(|_| !tools.helping);
    board.iter().for_each(|it| it.show_idle(cycles() + INSIDE));
    let is_best = |peer: &Neighbour| !(pipelined || is_polling(peer));
    let peer = out
        .readable()
        .filter(|peer| request.moved > 0 || (is_best(peer) && peer.claim(offer)));
    let more = peer.and_then(|peer| {
        let read = |at, into: ViewMut<'_>| peer.read_offer(offer, address.wrapping_add(at), into);
        next_piece(tools, request, read)
    });
    board.iter().for_each(|it| it.show_idle(cycles()));
    let len = request.until;
    match more {
        Some(true) => {}
        Some(false) => {
            tools
                .counters
                .issued(Operation::Get, Protocol::SingleCopy, len, false);
            // The receive ends now, and its caller may never make progress again.
            if out.let_go(offer) {
                request.op = Op::Waiting;
            }
            return Served::Releases(id);
        }
        None => {
            let (token, zcopy, last) = (id.token(), false, true);
            let ask = Ask { len, zcopy, last };
            *entry = Control::Frame(Frame::Pull { offer, token, ask });
            (request.op, request.moved, request.started) = (Op::Receiving, 0, true);
            *out.last_pull() = id;
        }
    }
    Served::Stays(Flow::Moved)
}

/// Takes a step of a get, if the target is away and its region's facts allow it.
pub(crate) fn get(turn: &mut Turn<'_>) -> Option<Step> {
    let Turn {
        out,
        tools,
        endpoint,
        request,
        ..
    } = turn;
    let Op::Get {
        ref remote,
        facts: Some(facts),
    } = request.op
    else {
        return None;
    };
    let (address, witness) = (remote.address, (facts.get(), seal(remote.region)));
    if request.moved == 0 {
        // It may only just have finished some work for this side, which a large get can wait to see.
        let is_small = request.until < LARGE_GET;
        let away = out.readable().is_some_and(|peer| {
            is_older(peer.idle_at(), PATIENCE, cycles()) && (is_small || !is_polling(peer))
        });
        out.set_away(away);
        // It must not overtake what has gone in frames.
        (away
            && !endpoint.order.has_frames()
            && request.buffer.as_flat().is_some_and(|it| !it.is_empty()))
        .then_some(())?;
        let mut words = [0; 24];
        out.readable()?
            .read(witness.0, words[..].as_mut().into(), witness)
            .then_some(())?;
        let [_, start, len] = wire::decode(words[..].into()).map(u64::to_le);
        within(start, len as usize, address, request.until)?;
    }
    let read = |at, into: ViewMut<'_>| {
        out.readable()
            .is_some_and(|peer| peer.read(address + at, into, witness))
    };
    let more = next_piece(tools, request, read)?;
    request.tally.kind = Some((Operation::Get, Protocol::SingleCopy));
    Some(if more { Step::More } else { Step::Issued })
}
