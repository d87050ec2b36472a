//! A rank that dies fails those who wait for it. One that leaves fails nobody who has its messages.

use crate::{assert_fails, in_job};
use ucp::ErrorKind::PeerFailed;
use ucp::Result;

/// Each lane has its own kind of error for a peer that is gone, but none may run into the time-out.
#[track_caller]
fn assert_lost<T>(result: Result<T>, rank: usize) {
    let cause = result.err().expect("a failure").to_string();
    let named = cause.contains(&format!("rank {rank}")) && !cause.contains("deadline");
    assert!(named, "{cause}");
}

pub fn a_death_fails_the_barrier_everywhere_and_the_rest_can_go_on(lane: &str) {
    // Rank 0 waits for ranks 5, 4 and 2 only, and hears of rank 3 at second hand.
    in_job(lane, 6, |job, rank| {
        rank.barrier_with(|| job.worker().progress());
        if job.rank() == 3 {
            rank.kill(3);
        }
        assert_lost(job.barrier(), 3);
        assert_lost(job.all_gather(&0), 3);
        let rest = job.team([0, 1, 2, 4, 5]).unwrap();
        assert_eq!(rest.all_gather(&job.rank()).unwrap(), rest.ranks());
    });
}

pub fn a_death_ends_every_wait_for_that_rank(lane: &str) {
    in_job(lane, 5, |job, rank| {
        let region = job.context().allocate(8).unwrap();
        rank.barrier_with(|| job.worker().progress());
        match job.rank() {
            0 => {
                let mut outflow = job.send_flow(1, 0).unwrap();
                outflow.send(b"half").unwrap();
                job.recv(1, 0, &mut [0]).unwrap();
                return rank.kill(0);
            }
            1 => {
                let mut inflow = job.recv_flow(0, 0, &region, 0..8).unwrap();
                assert_eq!(inflow.next_chunk().unwrap().unwrap().place, 0..4);
                job.send(0, 0, "").unwrap();
                assert_lost(inflow.next_chunk(), 0);
            }
            2 => assert_lost(job.recv(0, 0, &mut [0]), 0),
            3 => assert_lost(job.gather(0, [(4, &mut [0]), (0, &mut [0])]), 0),
            _ => assert_lost(job.send_flow(0, 0), 0),
        }
        job.team(1..5).unwrap().barrier().unwrap();
    });
}

pub fn a_receive_from_anyone_hears_of_a_stranger_s_death_but_not_of_a_departure(lane: &str) {
    // Rank 0 has never talked to rank 2, which leaves, or to rank 3, which dies.
    in_job(lane, 5, |job, rank| {
        rank.barrier_with(|| job.worker().progress());
        match job.rank() {
            0 => {
                rank.recv(2);
                rank.recv(3);
                assert_fails(job.recv_any(0, &mut [0]), PeerFailed, "rank 3 has died");
                job.multicast(0, [1, 4], "").unwrap();
                let senders = [0, 1].map(|_| job.recv_any(0, &mut [0]).unwrap().rank);
                assert!(matches!(senders, [1, 4] | [4, 1]));
                assert_fails(job.recv_any(0, &mut [0]), PeerFailed, "no other rank");
            }
            2 => {
                drop(job);
                rank.send(0, &[]);
            }
            3 => {
                rank.send(0, &[]);
                rank.kill(3);
            }
            _ => {
                job.recv(0, 0, &mut [0]).unwrap();
                job.send(0, 0, "").unwrap();
            }
        }
    });
}

pub fn what_a_rank_sent_before_it_left_still_counts(lane: &str) {
    in_job(lane, 4, |job, rank| {
        if job.rank() == 0 {
            job.broadcast(0, &7).unwrap();
            job.multicast(1, 1..4, "bye").unwrap();
            drop(job);
            return rank.barrier();
        }
        // Shared memory takes messages for a rank that has not even accepted the link.
        match lane {
            "shm,self" => rank.barrier(),
            _ => rank.barrier_with(|| job.worker().progress()),
        }
        assert_eq!(job.broadcast(0, &0).unwrap(), 7);
        assert_eq!(job.recv(0, 1, &mut [0; 3]).unwrap(), 3);
        assert_fails(job.recv(0, 1, &mut [0]), PeerFailed, "rank 0 has left");
        assert_fails(job.send(0, 1, "x"), PeerFailed, "rank 0 has left");
        assert_lost(job.barrier(), 0);
    });
}
