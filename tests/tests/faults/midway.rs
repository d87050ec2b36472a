//! A transfer is ended in its midst, while a helper or a single-copy read moves it for an owner that
//! is away. It arrives whole or fails, and a buffer that has been given back is left alone.

use crate::process::Child;
use crate::side::{Lane, Side, run, worker};
use rucx_tests::{GUARD, assert_pattern, assert_same, pattern, wait_until};
use std::time::Instant;
use ucp::{Context, Endpoint, ErrorKind, Region, Result};

const LEN: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    Cancel,
    ForcedClose,
    Deadline,
    Kill,
}

/// Runs `body` with and without single-copy reads. Rank 0 has no helper, so that it can hold a
/// transfer in its midst.
fn each_way(lane: Lane, body: impl Fn(&Side<'_>, &Endpoint, &Region) + Sync) {
    for single_copy in &["n", "y"][..1 + usize::from(lane.0 == "shm")] {
        let ranks = lane.ranks(2).env_all("UCX_SINGLE_COPY", single_copy);
        run(ranks.env(0, "UCX_HELPER_THREAD", "n"), |side| {
            let room = side.context.register(vec![0; LEN]).unwrap();
            body(side, &side.link(side.other()), &room);
        });
    }
}

fn has_begun(room: &Region) -> bool {
    let mut first = [0];
    room.read(0, &mut first).is_ok() && first != [0]
}

/// Makes progress until `room` has its first bytes, which must be long before its last.
fn begin(side: &Side<'_>, room: &Region) {
    wait_until("the first bytes", || {
        side.worker.progress();
        has_begun(room)
    });
    assert_eq!(room.to_vec()[LEN - 1], 0);
}

/// Each byte is the message's own, or zero; and after a success none is missing.
#[track_caller]
fn assert_honest<T>(outcome: &Result<T>, bytes: &[u8]) {
    match outcome {
        Ok(_) => assert_pattern(1, bytes),
        Err(_) => assert!(!bytes.contains(&GUARD), "it read what was taken back"),
    }
}

fn a_sender_gives_up(lane: Lane, ending: Ending) {
    each_way(lane, |side, endpoint, room| {
        if side.is_first() {
            side.rank.barrier();
            let receive = side.worker.start_recv(1, room.part(..).unwrap());
            begin(side, room);
            match ending {
                Ending::Kill => side.rank.kill(1),
                // A cancel waits for the true outcome.
                Ending::Cancel => side.rank.barrier(),
                _ => (0..2).for_each(|_| side.rank.barrier()),
            }
            let outcome = receive.wait().0;
            assert_honest(&outcome, &room.to_vec());
            assert_eq!(outcome.is_ok(), ending == Ending::Cancel, "{outcome:?}");
            return side.barrier();
        }
        let mut data = pattern(1, LEN);
        let stay_away = || {
            side.rank.barrier();
            match ending {
                Ending::Kill => side.rank.await_death(),
                _ => side.rank.barrier(),
            }
        };
        let outcome = if ending == Ending::Deadline {
            side.worker.scope_until(Instant::now(), |scope| {
                scope.send(endpoint, 1, &data).map(|()| stay_away())
            })
        } else {
            let (send, outcome);
            send = endpoint.start_send(1, data);
            stay_away();
            if ending == Ending::ForcedClose {
                endpoint.clone().force_close();
            }
            (outcome, data) = send.cancel();
            outcome
        };
        data.fill(GUARD);
        assert_eq!(outcome.is_ok(), ending == Ending::Cancel, "{outcome:?}");
        if ending != Ending::Cancel {
            side.rank.barrier();
        }
        side.barrier();
    });
}

/// Here the helper does the reading, so only the owner's speed holds the transfer in its midst.
fn a_receiver_gives_up(lane: Lane, ending: Ending) {
    each_way(lane, |side, endpoint, room| {
        if side.is_first() {
            side.rank.barrier();
            let mut send = endpoint.start_send(1, pattern(1, LEN));
            if ending == Ending::Kill {
                side.hear();
                side.rank.kill(1);
            }
            side.until("the send to end", || send.is_done());
            return side.barrier();
        }
        let stay_away = || {
            side.rank.barrier();
            wait_until("the first bytes", || has_begun(room));
            if ending == Ending::Kill {
                side.rank.send(0, &[]);
                side.rank.await_death();
            }
        };
        let part = room.part(..).unwrap();
        let outcome = if ending == Ending::Deadline {
            side.worker.scope_until(Instant::now(), |scope| {
                scope.recv(1, &part).map(|_| stay_away())
            })
        } else {
            let receive = side.worker.start_recv(1, part);
            stay_away();
            if ending == Ending::ForcedClose {
                endpoint.clone().force_close();
            }
            receive.cancel().0.map(drop)
        };
        assert_honest(&outcome, &room.to_vec());
        assert!(outcome.is_ok() || ending != Ending::Cancel, "{outcome:?}");
        room.write(0, &vec![GUARD; LEN]).unwrap();
        side.barrier();
        assert_same(&room.to_vec(), &vec![GUARD; LEN]);
    });
}

fn either_side_gives_up(lane: Lane, ending: Ending) {
    a_sender_gives_up(lane, ending);
    a_receiver_gives_up(lane, ending);
}

pub fn a_cancel_gives_the_true_outcome(lane: Lane) {
    either_side_gives_up(lane, Ending::Cancel);
}

pub fn a_forced_close_takes_the_buffer_back(lane: Lane) {
    either_side_gives_up(lane, Ending::ForcedClose);
}

pub fn a_deadline_takes_the_buffer_back(lane: Lane) {
    either_side_gives_up(lane, Ending::Deadline);
}

pub fn a_kill_ends_the_transfer(lane: Lane) {
    either_side_gives_up(lane, Ending::Kill);
}

pub fn an_unmap_fails_the_get(lane: Lane) {
    each_way(lane, |side, endpoint, room| {
        let region = side.context.register(pattern(1, LEN)).unwrap();
        let remote = side.swap_keys(endpoint, &region);
        side.rank.barrier();
        if !side.is_first() {
            side.rank.barrier();
            let mut bytes = region.into_vec().unwrap();
            bytes.fill(GUARD);
            return (0..2).for_each(|_| side.rank.barrier());
        }
        let get = remote.start_get(0, room.part(..).unwrap());
        begin(side, room);
        (0..2).for_each(|_| side.rank.barrier());
        let outcome = get.wait().0;
        assert_honest(&outcome, &room.to_vec());
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::StaleKey);
        side.rank.barrier();
    });
}

/// The helper is inside the worker at most of the forks.
pub fn a_fork_disturbs_neither_parent_nor_child(lane: Lane) {
    const PIECE: usize = 1 << 20;
    lane.ranks(2).run(|rank| {
        let side = Side::open(rank);
        let (endpoint, region) = (
            side.link(side.other()),
            side.context.register(vec![0; PIECE]).unwrap(),
        );
        let remote = side.swap_keys(&endpoint, &region);
        if side.is_first() {
            let mut bytes = vec![0; PIECE];
            for seed in (0..1 << 20).take_while(|_| rank.try_recv(1).is_none()) {
                remote
                    .put(0, &pattern(seed, PIECE))
                    .and(endpoint.flush())
                    .unwrap();
                remote.get(0, &mut bytes).unwrap();
                assert_pattern(seed, &bytes);
            }
            return rank.barrier();
        }
        let receive = side.worker.start_recv(1, vec![0]);
        wait_until("the first put", || has_begun(&region));
        let mut estate = Some((side, endpoint, region, remote, receive));
        for _ in 0..20 {
            let child = Child::fork(|| {
                drop(estate.take());
                let context = Context::new().unwrap();
                let [absent, active] = [(); 2].map(|()| worker(&context).unwrap());
                let _receive = absent.start_recv(1, vec![0]);
                active
                    .connect(absent.address())
                    .unwrap()
                    .send_sync(1, &[])
                    .unwrap();
            });
            assert_eq!(child.wait(), 0);
        }
        rank.send(0, &[]);
        rank.barrier();
    });
}
