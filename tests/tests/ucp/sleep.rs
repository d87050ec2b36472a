//! Sleeping on a worker's descriptor, with no spinning to hide a lost wakeup.

use crate::peer::{Peer, Subject, addresses};
use rucx_tests::{PATIENCE, assert_pattern, pattern};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use ucp::{Memory, Request, Worker};
use ucs::event::wait_readable;

/// Sleeps whenever the worker allows, until `done` holds.
#[track_caller]
fn sleep_until(worker: &Worker, mut done: impl FnMut() -> bool) {
    while !done() {
        if worker.progress() == 0 && !done() && worker.arm() {
            assert!(
                wait_readable(worker.as_fd(), Some(PATIENCE)),
                "a wakeup was lost"
            );
        }
    }
}

#[track_caller]
fn slept<T, B>(peer: &Peer<'_>, mut request: Request<T, B>) -> B {
    sleep_until(&peer.worker, || request.is_done());
    let (result, buffer) = request.wait();
    result.unwrap();
    buffer
}

pub fn no_wakeup_is_lost_in_sleeping_round_trips(subject: &Subject) {
    subject.pair(|peer| {
        let rounds = subject
            .layout
            .scaled(if subject.is_tiny() { 2000 } else { 10_000 }) as u64;
        for number in 0..2 * rounds {
            let len = subject.sizes()[if number % 1000 < 2 { 4 } else { 1 }];
            if number % 2 == peer.id() {
                slept(peer, peer.endpoint.start_send(number, pattern(number, len)));
            } else {
                assert_pattern(
                    number,
                    &slept(peer, peer.worker.start_recv(number, vec![0; len])),
                );
            }
        }
    });
}

/// As Dask does: it arms once, and from then on makes progress whenever the descriptor is readable.
pub fn one_arm_lasts_through_any_progress(subject: &Subject) {
    for subject in [subject.clone(), subject.unaided()] {
        subject.pair(|peer| {
            let worker = &peer.worker;
            let is_readable = |span| wait_readable(worker.as_fd(), Some(span));
            peer.until("an arm", || worker.arm());
            for number in 0..20 {
                let mut receive = worker.start_recv(number, vec![0]);
                if number % 4 == 3 {
                    peer.until("the descriptor to rest", || !is_readable(Duration::ZERO));
                }
                peer.barrier();
                peer.rank.barrier();
                let mut send = peer.endpoint.start_send(number, vec![1]);
                while !(receive.is_done() && send.is_done()) {
                    assert!(is_readable(PATIENCE), "a wakeup was lost");
                    while worker.progress() > 0 {}
                    std::thread::yield_now();
                }
            }
        });
    }
}

pub fn a_sleeper_is_woken_whoever_else_has_called(subject: &Subject) {
    for subject in [subject.clone(), subject.unaided()] {
        subject.layout.ranks(2).run(|rank| {
            let worker = subject.context(0).shared_worker().unwrap();
            let other = addresses(rank, worker.address()).remove(1 - rank.id());
            let endpoint = worker.connect(&other).unwrap();
            worker.set_timeout(Some(PATIENCE));
            for number in 0..20 {
                if rank.id() == 1 {
                    rank.barrier_with(|| worker.progress());
                    endpoint.send_sync(number, &[]).unwrap();
                    continue;
                }
                let sleep = || {
                    while worker.progress() > 0 || worker.probe(number).is_none() {
                        let woken = !worker.arm() || worker.probe(number).is_some();
                        assert!(woken || wait_readable(worker.as_fd(), Some(PATIENCE)));
                    }
                };
                std::thread::scope(|scope| {
                    scope.spawn(sleep);
                    std::thread::sleep(Duration::from_millis(2));
                    (0..number).for_each(|_| _ = worker.progress());
                    rank.barrier();
                });
                worker.recv(number, &mut []).unwrap();
            }
            rank.barrier_with(|| worker.progress());
        });
    }
}

pub fn a_sender_blocked_on_a_full_lane_is_woken(subject: &Subject) {
    subject.unaided().pair(|peer| {
        let (len, (_region, remote)) = (subject.sizes()[3], peer.window(Memory::User, 1));
        remote.get(0, &mut [0]).unwrap();
        peer.worker
            .on_message(1, |message| assert_pattern(1, message.data()))
            .unwrap();
        peer.barrier();
        peer.rank.barrier();
        if peer.is_target() {
            return peer.rank.barrier();
        }
        // Active messages need no credit, so only the lane holds them back.
        let mut blocked = std::iter::repeat_with(|| {
            let mut send = peer.endpoint.start_send_am(1, pattern(1, len));
            let quiet = || {
                peer.worker.progress() == 0
                    && peer.worker.arm()
                    && !wait_readable(peer.worker.as_fd(), Some(Duration::from_millis(20)))
            };
            while !send.is_done() && !quiet() {}
            send
        });
        let blocked = blocked.find_map(|mut send| (!send.is_done()).then_some(send));
        peer.rank.barrier();
        assert!(wait_readable(peer.worker.as_fd(), Some(PATIENCE)));
        slept(peer, blocked.unwrap());
    });
}

pub fn an_idle_worker_sleeps_until_it_is_signalled(subject: &Subject) {
    subject.pair(|peer| {
        let worker = &peer.worker;
        slept(peer, peer.endpoint.start_send(1, vec![0]));
        slept(peer, worker.start_recv(1, vec![0]));
        peer.barrier();
        let (until, mut wakeups) = (Instant::now() + Duration::from_millis(300), 0);
        while Instant::now() < until {
            worker.wait(Some(until));
            worker.progress();
            wakeups += 1;
        }
        assert!(wakeups < 30, "an idle worker woke {wakeups} times");

        let (signaller, signalled) = (
            worker.signaller(),
            std::sync::atomic::AtomicBool::new(false),
        );
        signaller.signal();
        assert!(!worker.arm(), "a signal before the sleep was lost");
        std::thread::scope(|scope| {
            while !worker.arm() {
                worker.progress();
            }
            scope.spawn(|| {
                signalled.store(true, std::sync::atomic::Ordering::SeqCst);
                signaller.signal();
            });
            assert!(wait_readable(worker.as_fd(), Some(PATIENCE)));
            sleep_until(worker, || {
                signalled.load(std::sync::atomic::Ordering::SeqCst)
            });
        });
    });
}

pub fn tokio_drives_tasks_that_sleep_between_messages(subject: &Subject) {
    subject.pair(|peer| {
        let converse = |tag: u64| {
            let (worker, endpoint, id) = (peer.worker.clone(), peer.endpoint.clone(), peer.id());
            let (sizes, rounds) = (subject.sizes(), subject.layout.scaled(200) as u64);
            async move {
                for number in 0..rounds {
                    let len = sizes[if number % 100 < 10 {
                        number as usize % 5
                    } else {
                        1
                    }];
                    if number % 2 == id {
                        endpoint
                            .start_send(tag, pattern(number, len))
                            .await
                            .0
                            .unwrap();
                    } else {
                        assert_pattern(number, &worker.start_recv(tag, vec![0; len]).await.1);
                    }
                }
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_io()
            .build();
        let tasks = tokio::task::LocalSet::new();
        tasks.spawn_local(peer.worker.drive());
        for task in [0, 1, 2].map(|tag| tasks.spawn_local(converse(tag))) {
            tasks.block_on(runtime.as_ref().unwrap(), task).unwrap();
        }
    });
}
