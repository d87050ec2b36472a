//! Once a worker's tables have grown, no operation allocates, on either side.

use crate::peer::{MEMORIES, Subject};
use rucx_tests::{CountingAllocator, allocations, pattern};
use std::cell::Cell;
use std::rc::Rc;
use ucp::{Am, AtomicOp};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// A queue still grows now and then, when timing makes it deeper than ever. An allocation for each
/// operation shows in every stretch.
const STRETCHES: usize = 6;

pub fn a_steady_state_allocates_nothing(subject: &Subject) {
    subject.pair(|peer| {
        let (worker, endpoint, heard) = (&peer.worker, &peer.endpoint, Rc::new(Cell::new(0)));
        let (windows, counter) = (
            MEMORIES.map(|memory| peer.window(memory, subject.large())),
            heard.clone(),
        );
        worker
            .on_message(1, move |_| counter.set(counter.get() + 1))
            .unwrap();
        let (data, mut into, mut owned) = (
            pattern(1, subject.large()),
            vec![0; subject.large()],
            vec![0; 8],
        );
        // An RDMA lane registers a larger buffer for the operation, and keeps that in a box.
        let sizes = &subject.sizes()[1..if subject.is_rdma() { 4 } else { 5 }];
        let mut sent = 0;
        let mut round = |len: usize| {
            let (data, into) = (&data[..len], &mut into[..len]);
            for (_, remote) in &windows {
                remote.put(0, data)?;
                remote.apply(0, AtomicOp::Add, 1u32)?;
                endpoint.fence()?;
                remote.get(0, &mut *into)?;
                remote.fetch(0, AtomicOp::Xor, 1u64)?;
                owned = remote
                    .start_put_notify(0, std::mem::take(&mut owned), 1)
                    .wait()
                    .1;
                worker.notification()?;
            }
            worker.scope(|scope| {
                scope.send(endpoint, 1, data)?;
                scope.recv(1, &mut *into).map(drop)
            })?;
            worker.scope(|scope| {
                scope.stream_send(endpoint, &data[..len.min(50_000)])?;
                scope
                    .stream_recv_all(endpoint, &mut into[..len.min(50_000)])
                    .map(drop)
            })?;
            endpoint.send_am(Am::new(1).header(b"header"), &data[..len.min(50_000)])?;
            sent += 1;
            worker.progress_until(None, || heard.get() >= sent)?;
            worker.flush()
        };
        let stretch = |_| {
            let before = allocations();
            (0..subject.layout.scaled(4))
                .for_each(|_| sizes.iter().for_each(|&len| round(len).unwrap()));
            allocations() - before
        };
        let counts: [_; STRETCHES] = std::array::from_fn(stretch);
        peer.barrier();
        assert!(counts[0] > 0 && counts.contains(&0), "{counts:?}");
    });
}
