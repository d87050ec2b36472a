//! The initiator's side of a put or a get of many blocks: copies to or from a mapping, a device's
//! request for each, or frames behind tables that tell the target where their bytes belong.

use super::{Initiator, Place, put};
use crate::memory::blocks::{Blocks, Cursor};
use crate::memory::buffer::Buffer;
use crate::net::allowance::table_cost;
use crate::net::{Net, Step, Turn};
use crate::plan::Operation;
use crate::request::{Batch, Op, Outcome, Path, Request, RequestId};
use crate::transfer::pieces::{self, MOST_BLOCKS};
use crate::transfer::{device, landing};
use crate::wire::{self, Ask, Frame};
use smallvec::SmallVec;
use std::sync::atomic::{Ordering, fence};
use ucs::{Result, ViewMut, error};
use uct::Incoming;

impl Initiator {
    /// The blocks' remote offsets count from `at`.
    pub fn move_blocks(
        &mut self,
        net: &mut Net,
        (operation, blocks): (Operation, &Blocks),
        local: Buffer,
        mut at: Place<'_>,
    ) -> Result<RequestId> {
        let (hull, len) = (&blocks.local, local.len());
        let Some(memory) = local.as_flat() else {
            return Err(error!(
                Unsupported,
                "blocks need a buffer in one piece, and a get one that is not read-only"
            ));
        };
        if hull.end > len {
            return Err(error!(
                OutOfBounds,
                "a block ends at offset {}, outside the buffer's {len} bytes", hull.end
            ));
        }
        at.address = at.address.wrapping_add(blocks.remote.start as u64);
        let op = Op::Blocks(Box::new(Batch {
            operation,
            remote: self.locate(net, at, operation, blocks.remote.len())?,
            blocks: blocks.clone(),
            issued: Cursor::default(),
            described: 0,
            landed: Cursor::default(),
        }));
        // SAFETY: it is part of the caller's buffer.
        let hull = unsafe { Buffer::flat(memory.skip(hull.start).as_ptr(), hull.len()) };
        let make = || Request {
            until: blocks.size,
            outcome: Outcome::success(blocks.size, 0),
            ..Request::new(op, hull)
        };
        net.submit(at.endpoint, make, |turn| self.step_blocks(turn))
    }

    pub fn step_blocks(&mut self, turn: &mut Turn<'_>) -> Result<Step> {
        let Op::Blocks(batch) = &turn.request.op else {
            return Ok(Step::Issued);
        };
        let (operation, region, notify) =
            (batch.operation, batch.remote.region, batch.blocks.notify);
        if batch.issued.index < batch.blocks.list.len() {
            let (step, leaves_notice) = match (&batch.remote.path, operation) {
                (Path::Mapped { .. }, _) => (self.copy_blocks(turn), true),
                (Path::Device(_), _) => (device::step_access(turn)?, false),
                (Path::Frames, Operation::Put) => (self.scatter(turn)?, true),
                (Path::Frames, _) => (ask(turn)?, false),
            };
            match step {
                Step::Issued if leaves_notice => {}
                // It comes back for its notification when the last piece has landed.
                Step::Issued if operation == Operation::Get && notify.is_some() => {
                    return Ok(Step::Barrier);
                }
                step => return Ok(step),
            }
        }
        put::conclude(turn, region, notify)
    }

    fn copy_blocks(&self, Turn { tools, request, .. }: &mut Turn<'_>) -> Step {
        let (size, memory) = (request.until, request.buffer.as_flat());
        if let (Op::Blocks(batch), Some(memory)) = (&mut request.op, memory)
            && let Some(region) = batch.remote.mapped(batch.blocks.remote.len())
        {
            let pieces = batch.blocks.list.iter().map(|block| {
                let here = memory.skip(block.local).take(block.len);
                let there = region.skip(block.remote).take(block.len);
                match batch.operation {
                    Operation::Put => (there, here.view()),
                    _ => (here, there.view()),
                }
            });
            ViewMut::stream_all(pieces, size);
            batch.issued.index = batch.blocks.list.len();
            request.tally.kind = Some((batch.operation, self.mapped.for_get().pick(size)));
            tools.moved(request, size);
        }
        // The notification, and what follows a get, must not be seen before the copies.
        fence(Ordering::AcqRel);
        Step::Issued
    }

    /// Sends a put's next bytes, or first the table for them.
    fn scatter(&mut self, turn: &mut Turn<'_>) -> Result<Step> {
        let Turn {
            out,
            tools,
            endpoint,
            request,
            id,
        } = turn;
        let (Op::Blocks(batch), Some(memory)) = (&mut request.op, request.buffer.as_flat()) else {
            return Ok(Step::Issued);
        };
        // The peer keeps one table, which another endpoint's put may have replaced.
        let latest = self.tables.entry(endpoint.peer());
        if *latest != *id || batch.issued.index == batch.described {
            let (ask, table) = table(batch, out.plan.caps.send.bcopy);
            let (region, address, endpoint) = (
                batch.remote.region,
                batch.remote.address,
                endpoint.opposite(),
            );
            let frame = Frame::Scatter {
                region,
                address,
                ask,
                endpoint,
            };
            if !out.control(frame, table.as_flattened().as_flattened().into())? {
                return Ok(Step::NoRoom);
            }
            (*latest, batch.described) = (*id, batch.issued.index + table.len());
        }
        let (list, left) = (
            &batch.blocks.list[..batch.described],
            request.until - request.moved,
        );
        let from = (memory.view(), list, &mut batch.issued);
        let Some(sent) = pieces::send(out, &mut tools.scratch, Frame::Scattered {}, from, left)?
        else {
            return Ok(Step::NoRoom);
        };
        request.tally.kind = Some((Operation::Put, out.plan.reply_protocol(request.until)));
        endpoint.order.sent_unconfirmed();
        tools.moved(request, sent);
        Ok(if sent < left {
            Step::More
        } else {
            Step::Issued
        })
    }
}

/// The table of the next blocks that fits a frame of `room` bytes.
fn table(batch: &Batch, room: usize) -> (Ask, SmallVec<[[[u8; 8]; 2]; MOST_BLOCKS]>) {
    let list = &batch.blocks.list;
    let blocks = batch
        .issued
        .rest(list)
        .take(MOST_BLOCKS.min(room / 16).max(1));
    let table: SmallVec<_> = blocks
        .map(|it| wire::encode([it.remote as u64, it.len as u64]))
        .collect();
    let ask = Ask {
        len: batch.blocks.remote.len().min(crate::memory::MAX_LENGTH),
        zcopy: false,
        last: batch.described < list.len() && batch.issued.index + table.len() == list.len(),
    };
    (ask, table)
}

/// Asks for a get's next blocks.
fn ask(
    Turn {
        out,
        endpoint,
        request,
        id,
        ..
    }: &mut Turn<'_>,
) -> Result<Step> {
    let Op::Blocks(batch) = &mut request.op else {
        return Ok(Step::Issued);
    };
    let (ask, table) = table(batch, out.plan.caps.send.bcopy);
    let (region, address, token) = (batch.remote.region, batch.remote.address, id.token());
    let frame = Frame::Gather {
        region,
        address,
        ask,
        token,
    };
    let body = table.as_flattened().as_flattened();
    if let Some(wait) = out.paid(table_cost(table.len()), frame, body.into())? {
        return Ok(wait);
    }
    batch.issued.index += table.len();
    if !std::mem::replace(&mut request.started, true) {
        request.tally.kind = Some((Operation::Get, out.plan.reply_protocol(request.until)));
        endpoint.order.await_answer(request);
    }
    Ok(if ask.last { Step::Issued } else { Step::More })
}

/// Stores the next bytes of a get.
pub(crate) fn answered(net: &mut Net, id: RequestId, body: &mut impl Incoming) -> Result<()> {
    let request = net.requests.active(id).ok_or_else(landing::unasked)?;
    let memory: Option<ViewMut<'_>> = request.buffer.as_flat();
    let (Op::Blocks(batch), Some(memory)) = (&mut request.op, memory) else {
        return Err(landing::unasked());
    };
    let asked = &batch.blocks.list[..batch.issued.index];
    let got = pieces::fill((memory, asked, &mut batch.landed), body);
    if body.remaining() > 0 && batch.landed.index == asked.len() {
        return Err(landing::unasked());
    }
    request.moved += got;
    if let (0, Some((operation, protocol))) = (body.remaining(), request.tally.kind) {
        net.tools.counters.fragment(operation, protocol);
    }
    if got > 0 && request.moved == request.until {
        net.release_piece(id);
    }
    Ok(())
}
