//! Carries the bytes of a list of blocks in frames, as one run. Both ends of a put or a get use it, each
//! with its own memory as the local side.

use crate::memory::blocks::{Block, Cursor};
use crate::memory::buffer::Scratch;
use crate::net::Outlet;
use crate::plan::{MOST_STAGED, Protocol};
use crate::wire::Frame;
use smallvec::SmallVec;
use ucs::{Result, View, ViewMut};
use uct::Incoming;

/// The most blocks in one table, and so in one frame.
pub(crate) const MOST_BLOCKS: usize = 256;
/// Smaller blocks cost less to copy together than to hand to a lane one by one.
const STAGED_BELOW: usize = 2 << 10;

/// Sends a frame with the next of the `left` bytes, and returns how many; `None` if there was no room.
pub(crate) fn send(
    out: &mut Outlet<'_>,
    scratch: &mut Scratch,
    frame: Frame,
    (memory, list, cursor): (View<'_>, &[Block], &mut Cursor),
    left: usize,
) -> Result<Option<usize>> {
    let protocol = out.plan.reply_protocol(left);
    let mut room = out.plan.frame_size(protocol, left);
    let mut pieces = SmallVec::<[View<'_>; MOST_BLOCKS]>::new();
    let takes_lists = protocol == Protocol::Zcopy || out.plan.caps.send.zcopy == 0;
    let is_small = |block: &Block| block.len < STAGED_BELOW;
    let stages = cursor.rest(list).take(2).filter(is_small).count() == 2;
    if stages {
        room = room.min(MOST_STAGED);
    }
    for block in cursor.rest(list) {
        let piece = memory.skip(block.local).take(block.len.min(room));
        pieces.push(piece);
        room -= piece.len();
        if room == 0 || !(stages || takes_lists) {
            break;
        }
    }
    // The CPU cannot foresee where the next block lies.
    (list.get(cursor.index + pieces.len()))
        .inspect(|next| memory.skip(next.local).take(next.len).prefetch());
    let sent = match pieces[..] {
        [only] => out.data(protocol, frame, only)?,
        _ if stages => {
            let staged = ViewMut::from(scratch.room(pieces.iter().map(|it| it.len()).sum()));
            (pieces.iter()).fold(staged, |rest, &piece| rest.skip(rest.copy_from(piece)));
            out.data(protocol, frame, staged.view())?
        }
        _ => out.data_list(frame, &pieces)?,
    };
    cursor.advance(list, sent.unwrap_or(0));
    Ok(sent)
}

/// Stores what has arrived of `body`, for which the blocks have room, and returns how much that was.
pub(crate) fn fill(
    (memory, list, cursor): (ViewMut<'_>, &[Block], &mut Cursor),
    body: &mut impl Incoming,
) -> usize {
    let (mut wanted, mut pieces) = (body.remaining(), SmallVec::<[_; MOST_BLOCKS]>::new());
    for block in cursor.rest(list) {
        if wanted == 0 {
            break;
        }
        pieces.push(memory.skip(block.local).take(block.len.min(wanted)));
        wanted = wanted.saturating_sub(block.len);
    }
    (list.get(cursor.index + pieces.len()))
        .inspect(|next| memory.skip(next.local).take(next.len).prefetch());
    let got = body.read_list(&pieces);
    cursor.advance(list, got);
    got
}
