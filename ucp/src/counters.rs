//! Counts what each protocol of a worker has sent, and the accesses that it has served.

use crate::plan::{Operation, Protocol};

/// The work of one protocol. An operation counts once all of it has been handed to its lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Count {
    /// Operations.
    pub operations: u64,
    /// Their bytes.
    pub bytes: u64,
    /// The frames, work requests or copies that this side made for them.
    pub fragments: u64,
    /// How many of them had to wait in the pending queue.
    pub queued: u64,
}

/// The counts of one worker, by operation and protocol.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    sent: [[Cell; 8]; 8],
    served: [Count; 8],
}

/// Keeps the fast path to two additions: it leaves `fragments` to be derived.
#[derive(Clone, Copy, Debug, Default)]
struct Cell {
    whole: u64,
    rest: Count,
}

impl Counters {
    #[inline(always)]
    fn cell(&mut self, operation: Operation, protocol: Protocol) -> &mut Cell {
        &mut self.sent[operation as usize][protocol as usize]
    }

    /// Counts an operation that went at once, in one piece.
    #[inline(always)]
    pub(crate) fn immediate(&mut self, operation: Operation, protocol: Protocol, bytes: usize) {
        let cell = self.cell(operation, protocol);
        cell.whole += 1;
        cell.rest.bytes = cell.rest.bytes.wrapping_add(bytes as u64);
    }

    /// Undoes [`Counters::immediate`].
    pub(crate) fn retract(&mut self, operation: Operation, protocol: Protocol, bytes: usize) {
        let cell = self.cell(operation, protocol);
        cell.whole -= 1;
        cell.rest.bytes = cell.rest.bytes.wrapping_sub(bytes as u64);
    }

    pub(crate) fn fragment(&mut self, operation: Operation, protocol: Protocol) {
        self.cell(operation, protocol).rest.fragments += 1;
    }

    pub(crate) fn issued(
        &mut self,
        operation: Operation,
        protocol: Protocol,
        bytes: usize,
        queued: bool,
    ) {
        let count = &mut self.cell(operation, protocol).rest;
        count.operations += 1;
        count.bytes = count.bytes.wrapping_add(bytes as u64);
        count.queued += u64::from(queued);
    }

    /// Counts `bytes` that were moved for a peer, and whether its operation counts with them.
    #[inline(always)]
    pub(crate) fn serve(&mut self, operation: Operation, bytes: usize, counts: bool) {
        let count = &mut self.served[operation as usize];
        count.operations += u64::from(counts);
        count.bytes = count.bytes.wrapping_add(bytes as u64);
    }

    /// The operations and bytes of the puts, gets or atomics that the worker has served for its peers.
    /// What a peer does by itself never reaches it: through a mapping, a single-copy read or a device.
    pub fn served(&self, operation: Operation) -> Count {
        self.served[operation as usize]
    }

    /// The count of one protocol of one operation.
    pub fn get(&self, operation: Operation, protocol: Protocol) -> Count {
        let Cell { whole, rest } = self.sent[operation as usize][protocol as usize];
        Count {
            operations: rest.operations + whole,
            fragments: rest.fragments + whole,
            ..rest
        }
    }

    /// Every count that is not zero.
    pub fn iter(&self) -> impl Iterator<Item = (Operation, Protocol, Count)> {
        let all = Operation::ALL.iter().flat_map(move |&operation| {
            let protocols = Protocol::ALL.iter();
            protocols.map(move |&protocol| (operation, protocol, self.get(operation, protocol)))
        });
        all.filter(|(.., count)| *count != Count::default())
    }
}
