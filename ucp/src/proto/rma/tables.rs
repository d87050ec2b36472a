//! The target's side of a put or a get of many blocks: the tables that say where they lie.

use super::target::{Target, refuse};
use crate::memory::blocks::{Block, Cursor};
use crate::net::allowance::{WINDOW, table_cost};
use crate::net::{Control, Flow, Net, Outlet, Served, Tools};
use crate::plan::Operation;
use crate::request::PeerId;
use crate::transfer::pieces::{self, MOST_BLOCKS};
use crate::wire::{self, Ask, Frame};
use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};
use ucs::memory::Rights;
use ucs::{Result, View};
use uct::Incoming;

/// Blocks of one region. Their local offsets count from `address`, and stay below `extent`.
#[derive(Default)]
pub(crate) struct Table {
    region: u64,
    address: u64,
    extent: usize,
    /// Whether it is its operation's last.
    last: bool,
    list: Vec<Block>,
    cursor: Cursor,
    left: usize,
}

/// What one peer has described.
#[derive(Default)]
pub(super) struct Tables {
    /// The latest for a put, and that put's endpoint.
    put: (Table, u32),
    /// One for each [`Control::Gather`] in its queue.
    gets: VecDeque<Table>,
    /// What those have cost of its allowance.
    cost: usize,
}

impl Table {
    pub fn cost(&self) -> usize {
        table_cost(self.list.len())
    }

    pub fn read(region: u64, address: u64, ask: Ask, body: View<'_>) -> Result<Self> {
        let damaged = || wire::violation("a damaged table of blocks");
        if !body.len().is_multiple_of(16) || !(1..=MOST_BLOCKS).contains(&(body.len() / 16)) {
            return Err(damaged());
        }
        let (mut list, mut left) = (Vec::with_capacity(body.len() / 16), 0usize);
        for at in (0..body.len()).step_by(16) {
            let [local, len] = wire::decode(body.skip(at)).map(|word| word as usize);
            let fits = len > 0 && local.checked_add(len).is_some_and(|end| end <= ask.len);
            left = left.checked_add(len).filter(|_| fits).ok_or_else(damaged)?;
            list.push(Block {
                local,
                remote: 0,
                len,
            });
        }
        Ok(Self {
            region,
            address,
            extent: ask.len,
            last: ask.last,
            list,
            cursor: Cursor::default(),
            left,
        })
    }
}

impl Target {
    /// The peer's scattered bytes go to these blocks from now on, and come for this endpoint.
    pub fn expect_blocks(&mut self, net: &mut Net, peer: PeerId, table: Table, endpoint: u32) {
        net.tools.counters.serve(Operation::Put, 0, table.last);
        self.tables.entry(peer).put = (table, endpoint);
    }

    /// Stores what has arrived of them.
    pub fn scatter(&mut self, net: &mut Net, peer: PeerId, body: &mut impl Incoming) -> Result<()> {
        let (table, number) = &mut self.tables.entry(peer).put;
        if body.remaining() > table.left {
            return Err(wire::violation("more bytes than its blocks have"));
        }
        // A fence at the initiator relies on frames taking effect in order.
        fence(Ordering::Release);
        let regions = &self.registrar.regions;
        match (self.access).enter(
            regions,
            table.region,
            table.address,
            table.extent,
            Rights::WRITE,
        ) {
            Ok(entered) => {
                let got = pieces::fill((entered.bytes, &table.list, &mut table.cursor), body);
                table.left -= got;
                net.tools.counters.serve(Operation::Put, got, false);
            }
            Err(cause) => {
                body.discard();
                refuse(net, peer, *number, cause);
            }
        }
        Ok(())
    }

    /// The peer's request `token` asks for these blocks.
    pub fn asked_for_blocks(
        &mut self,
        net: &mut Net,
        peer: PeerId,
        table: Table,
        token: u64,
    ) -> Result<()> {
        let tables = self.tables.entry(peer);
        tables.cost += table.cost();
        // A top-up waits behind the answers, and a peer that has not waited for it could fill memory.
        if tables.cost > 2 * WINDOW {
            return Err(wire::violation("more than its allowance"));
        }
        tables.gets.push_back(table);
        net.peers.post(peer, Control::Gather(token));
        Ok(())
    }

    /// Sends the next fragment of the answer.
    pub fn gather(
        &mut self,
        out: &mut Outlet<'_>,
        tools: &mut Tools,
        (peer, token): (PeerId, u64),
    ) -> Result<Served> {
        let Tables { gets, cost, .. } = self.tables.entry(peer);
        let Some(table) = gets.front_mut() else {
            return Ok(Served::Done);
        };
        let regions = &self.registrar.regions;
        let sent = match (self.access).enter(
            regions,
            table.region,
            table.address,
            table.extent,
            Rights::READ,
        ) {
            Ok(entered) => {
                let from = (entered.bytes.view(), &table.list[..], &mut table.cursor);
                let sent = pieces::send(
                    out,
                    &mut tools.scratch,
                    Frame::Data { token },
                    from,
                    table.left,
                )?;
                let counts = |sent| table.last && sent == table.left;
                sent.inspect(|&sent| tools.counters.serve(Operation::Get, sent, counts(sent)))
            }
            Err(cause) => out
                .control(Frame::Fail { token, cause }, View::EMPTY)?
                .then_some(table.left),
        };
        table.left -= sent.unwrap_or(0);
        Ok(match (sent, table.left) {
            (None, _) => Served::Stays(Flow::NoRoom),
            (_, 1..) => Served::Stays(Flow::Moved),
            _ => {
                *cost -= table.cost();
                gets.pop_front();
                Served::Done
            }
        })
    }
}
