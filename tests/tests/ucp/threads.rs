//! A worker for each thread, and one worker for many.

use crate::peer::{Subject, addresses, read, worker};
use rucx_tests::{PATIENCE, assert_pattern, pattern};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier, mpsc};
use std::time::Instant;
use ucp::{Address, AtomicOp, Memory};

const THREADS: usize = 3;

pub fn threads_share_one_worker(subject: &Subject) {
    subject.layout.ranks(2).run(|rank| {
        let (context, other) = (
            subject.context(rank.id() as u64),
            rank.size() - 1 - rank.id(),
        );
        let (worker, region) = (
            context.shared_worker().unwrap(),
            context.register(vec![0; 8]).unwrap(),
        );
        worker.set_timeout(Some(PATIENCE));
        let endpoint = worker
            .connect(&addresses(rank, worker.address())[other])
            .unwrap();
        let remote = endpoint
            .unpack(&rank.all_gather(&region.key())[other])
            .unwrap();
        let (handled, rounds) = (Arc::new(AtomicUsize::new(0)), subject.layout.scaled(200));
        let counter = handled.clone();
        worker
            .on_message(1, move |_| _ = counter.fetch_add(1, Relaxed))
            .unwrap();
        let converse = |tag: u64| {
            for round in 0..rounds {
                let (seed, len) = (
                    tag << 32 | round as u64,
                    subject.sizes()[if round % 50 == 7 { 4 } else { round % 3 }],
                );
                let send = endpoint.start_send(tag, pattern(seed, len));
                let receive = worker.start_recv(tag, vec![0; len]);
                let (result, found) = if tag == 0 {
                    worker.block_on(receive)
                } else {
                    receive.wait()
                };
                result.and(send.wait().0).unwrap();
                assert_pattern(seed, &found);
                remote.fetch(0, AtomicOp::Add, 1u64).unwrap();
                endpoint.send_am(1, &[]).unwrap();
            }
        };
        std::thread::scope(|scope| {
            (0..THREADS as u64).for_each(|tag| drop(scope.spawn(move || converse(tag))))
        });
        let all = || handled.load(Relaxed) == THREADS * rounds;
        worker
            .progress_until(Some(Instant::now() + PATIENCE), all)
            .unwrap();
        rank.barrier_with(|| worker.progress());
        assert_eq!(region.to_vec(), ((THREADS * rounds) as u64).to_ne_bytes());
    });
}

pub fn workers_on_many_threads_serve_one_region(subject: &Subject) {
    subject.pair(|peer| {
        let (len, rounds) = (subject.sizes()[3], subject.layout.scaled(200) as u64);
        let (region, _) = peer.window(Memory::User, 8 + THREADS * len);
        region.write(0, &[0; 8]).unwrap();
        let (context, key, done) = (
            &peer.context,
            &peer.swap(&region.key()),
            &Barrier::new(THREADS + 1),
        );
        std::thread::scope(|scope| {
            let start = |index: usize| {
                let ((tell, ours), (give, theirs)) = (mpsc::channel(), mpsc::channel::<Address>());
                scope.spawn(move || {
                    let worker = worker(context);
                    tell.send(worker.address().clone()).unwrap();
                    let endpoint = worker.connect(&theirs.recv().unwrap()).unwrap();
                    let remote = endpoint.unpack(key).unwrap();
                    remote
                        .put(8 + index * len, &pattern(index as u64, len))
                        .unwrap();
                    (0..rounds).for_each(|_| _ = remote.fetch(0, AtomicOp::Add, 1u64).unwrap());
                    endpoint.flush().unwrap();
                    endpoint.send(1, &[]).unwrap();
                    worker.recv(1, &mut []).unwrap();
                    done.wait();
                    done.wait();
                });
                give.send(
                    Address::from_bytes(&peer.swap(ours.recv().unwrap().as_bytes())).unwrap(),
                )
                .unwrap();
            };
            (0..THREADS).for_each(start);
            done.wait();
            peer.rank.barrier();
            done.wait();
        });
        assert_eq!(read(&region, 0, 8), (THREADS as u64 * rounds).to_ne_bytes());
        (0..THREADS)
            .for_each(|index| assert_pattern(index as u64, &read(&region, 8 + index * len, len)));
    });
}
