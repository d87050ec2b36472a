//! The helper thread as the kernel sees it, and callers that seldom or never make progress.

use crate::process::{descriptors, output, status_of, threads};
use crate::side::{Lane, Side, run, unaided, worker};
use rucx_tests::{PATIENCE, Ranks, forbid, wait_until};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use ucp::{AtomicOp, Context};

fn helpers() -> Vec<PathBuf> {
    let ours = threads().into_iter().filter(|it| it.0 == "rucx-helper");
    ours.map(|it| it.1).collect()
}

/// The only one, which has its name once it has first run.
fn helper() -> PathBuf {
    wait_until("the thread's name", || helpers().len() == 1);
    helpers().remove(0)
}

#[test]
fn one_thread_serves_all_contexts_takes_no_signal_and_ends_with_the_last() {
    Ranks::new(1).run(|_| {
        let before = threads().len();
        for _ in 0..2 {
            let [first, second] = [(); 2].map(|()| Context::new().unwrap());
            let workers = [&first, &second].map(|context| worker(context).unwrap());
            let blocked = u64::from_str_radix(&status_of(&helper(), "SigBlk"), 16).unwrap();
            let open = (1..32).filter(|signal| blocked >> (signal - 1) & 1 == 0);
            assert_eq!(Vec::from_iter(open), [libc::SIGKILL, libc::SIGSTOP]);
            drop((workers, first));
            assert_eq!(threads().len(), before + 1);
            drop(second);
            wait_until("the thread to end", || threads().len() == before);
        }
    });
}

#[test]
fn turned_off_or_refused_by_the_system_there_is_no_thread() {
    const WARNING: &str = "cannot start a thread";
    let ranks = Ranks::new(2).env(0, "UCX_HELPER_THREAD", "no");
    ranks.env_all("UCX_LOG_LEVEL", "warn").run(|rank| {
        let before = threads().len();
        if rank.id() == 1 {
            forbid(&[libc::SYS_clone, libc::SYS_clone3], libc::EAGAIN);
        }
        let side = Side::open(rank);
        side.link(side.other());
        side.barrier();
        assert_eq!(threads().len(), before);
        assert_eq!(output().matches(WARNING).count(), rank.id(), "{}", output());
    });
}

pub fn an_idle_process_has_no_wakeups(lane: Lane) {
    lane.run(|side| {
        let _endpoint = side.link(side.other());
        side.barrier();
        let wakeups = || status_of(&helper(), "voluntary_ctxt_switches");
        wait_until("the helper to rest", || {
            let before = wakeups();
            std::thread::sleep(Duration::from_millis(500));
            wakeups() == before
        });
        side.rank.barrier();
    });
}

pub fn one_progress_call_after_a_pause_delivers_what_has_arrived(lane: Lane) {
    run(unaided(lane.ranks(2), 0), |side| {
        let endpoint = side.link(side.other());
        for number in 0..10 {
            let mut receive = side.worker.start_recv(number, vec![0]);
            (0..1000 * number).for_each(|_| _ = side.worker.progress());
            side.rank.barrier();
            if !side.is_first() {
                endpoint.send(number, &[1]).unwrap();
                // The longer pause lets a busy link go quiet.
                side.linger(Duration::from_millis(if number % 3 == 2 { 40 } else { 5 }));
            }
            side.rank.barrier();
            side.worker.progress();
            assert_eq!(receive.is_done(), side.is_first());
        }
    });
}

#[test]
fn a_loop_on_a_mapped_region_notices_its_owners_death() {
    Lane("shm").run(|side| {
        let (endpoint, region) = (side.link(side.other()), side.context.allocate(8).unwrap());
        let remote = side.swap_keys(&endpoint, &region);
        if !side.is_first() {
            side.rank.await_death();
        }
        let round = || {
            remote.put(0, &[1; 8]).and(endpoint.flush())?;
            remote.get(0, &mut [0; 8])
        };
        round().unwrap();
        side.rank.kill(1);
        let deadline = Instant::now() + PATIENCE;
        while (0..1000).all(|_| round().is_ok()) {
            assert!(Instant::now() < deadline, "it never noticed");
        }
    });
}

#[test]
fn a_rank_that_spins_on_its_own_lock_serves_the_unlock() {
    Lane("self,tcp").run(|side| {
        let region = side.context.allocate(8).unwrap();
        region.write(0, &1u64.to_ne_bytes()).unwrap();
        let key = side.rank.all_gather(&region.key()).remove(0);
        let lock = side.connect(0).unpack(&key).unwrap();
        if !side.is_first() {
            return assert_eq!(lock.fetch(0, AtomicOp::Swap, 0u64).unwrap(), 1);
        }
        let deadline = Instant::now() + PATIENCE;
        while (0..1000).all(|_| lock.compare_swap(0, 0u64, 2).unwrap() != 0) {
            assert!(Instant::now() < deadline, "the unlock never came");
        }
    });
}

/// A subscriber may wait for a lock that the absent owner holds.
#[test]
fn what_the_helper_logs_waits_for_the_owner() {
    const LINE: &str = "is gone";
    let ranks = Lane("tcp").ranks(3).env(0, "UCX_LOG_LEVEL", "debug");
    run(ranks, |side| {
        let region = side.context.register(vec![0; 8]).unwrap();
        let key = side.rank.all_gather(&region.key()).remove(0);
        if side.is_first() {
            let _endpoints = [1, 2].map(|peer| side.link(peer));
            let held = std::io::stderr().lock();
            (0..2).for_each(|_| side.rank.barrier());
            assert!(!output().contains(LINE));
            drop(held);
            return side.until("the line", || output().contains(LINE));
        }
        let remote = side.link(0).unpack(&key).unwrap();
        side.barrier();
        if side.rank.id() == 1 {
            side.rank.await_death();
        }
        side.rank.kill(1);
        for _ in 0..100 {
            remote.fetch(0, AtomicOp::Add, 1u64).unwrap();
        }
        side.rank.barrier();
    });
}

#[test]
fn clients_of_an_absent_listener_take_few_descriptors() {
    const CLIENTS: usize = 300;
    Lane("tcp").run(|side| {
        if side.is_first() {
            let (listener, before) = (side.listen(), descriptors().len());
            side.rank.barrier();
            // Those that are being told to dial again hold one for a moment.
            let is_few = |_| {
                std::thread::sleep(Duration::from_millis(1));
                descriptors().len() - before < CLIENTS / 2
            };
            assert!((0..5000).any(is_few));
            return (0..CLIENTS).for_each(|_| listener.request().unwrap().reject());
        }
        let address = side.listener_address();
        let dial = |_| {
            let client = side.worker.dial(&address).unwrap();
            side.linger(Duration::from_millis(1));
            client
        };
        let clients = Vec::from_iter((0..CLIENTS).map(dial));
        side.rank.barrier();
        side.until("the answers", || {
            clients.iter().all(|it| it.check().is_err())
        });
    });
}

#[test]
fn a_receiver_that_has_read_its_messages_has_released_their_sender() {
    const LEN: usize = 128 << 10;
    run(
        Lane("shm").ranks(2).env(0, "UCX_HELPER_THREAD", "n"),
        |side| {
            let endpoint = side.link(side.other());
            if side.is_first() {
                let receives = [(); 64].map(|()| side.worker.start_recv(1, vec![0; LEN]));
                side.rank.barrier();
                receives.into_iter().for_each(|it| _ = it.wait().0.unwrap());
                side.rank.barrier();
            } else {
                let sends = [(); 64].map(|()| endpoint.start_send(1, vec![1; LEN]));
                (0..2).for_each(|_| side.rank.barrier());
                sends.into_iter().for_each(|it| it.wait().0.unwrap());
            }
            side.rank.barrier();
        },
    );
}
