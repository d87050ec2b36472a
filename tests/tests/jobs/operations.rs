//! What ranks do in a job in which nobody fails.

use crate::{assert_fails, in_job};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use ucp::ErrorKind::*;
use ucp::{AtomicOp, Rights};

/// More than travels at once on any lane.
const LARGE: usize = 300_000;

fn bytes(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rucx_tests::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

pub fn collectives_give_every_member_the_same_values(lane: &str) {
    in_job(lane, 5, |job, _| {
        let me = job.rank();
        let value = |rank: usize| {
            let map = BTreeMap::from([((rank, -1), Some(f64::INFINITY))]);
            (map, "x".repeat(rank * LARGE / 4))
        };
        let all: Vec<_> = (0..5).map(value).collect();
        assert!(job.all_gather(&value(me)).unwrap() == all);
        for (root, expected) in all.iter().enumerate() {
            assert!(job.broadcast(root, &value(me)).unwrap() == *expected);
        }
        // Its reader needs a format that describes itself.
        let json = serde_json::json!({"a": [1, null, "b"]});
        assert_eq!(job.broadcast(0, &json).unwrap(), json);

        for ranks in [&[4, 0, 2][..], &[1, 2], &[3], &[0, 2, 4]] {
            if ranks.contains(&me) {
                let team = job.team(ranks.iter().copied()).unwrap();
                assert_eq!(team.all_gather(&me).unwrap(), team.ranks());
                assert_eq!(team.broadcast(ranks[0], &me).unwrap(), ranks[0]);
                team.barrier().unwrap();
            }
        }

        let arrivals = job.allocate::<u64>(1).unwrap();
        for round in 1..=20 {
            arrivals.fetch(0, 0, AtomicOp::Add, 1).unwrap();
            job.barrier().unwrap();
            assert!(arrivals.fetch(0, 0, AtomicOp::Add, 0).unwrap() >= 5 * round);
        }
        job.finish().unwrap();
    });
}

pub fn messages_go_by_rank_singly_and_in_batches(lane: &str) {
    in_job(lane, 3, |job, _| {
        let (me, mut small) = (job.rank(), [0; 8]);
        if me == 0 {
            let mut senders = [0, 1].map(|_| job.recv_any(u32::MAX, &mut small).unwrap());
            senders.sort_by_key(|it| it.rank);
            assert_eq!(senders.map(|it| (it.rank, it.len)), [(1, 1), (2, 2)]);
            assert_eq!(job.recv(2, 5, &mut small).unwrap(), 3);
            assert_eq!(small[..3], [2; 3]);
            assert_fails(job.recv(1, 5, &mut small[..2]), Truncated, "rank 1");
            job.multicast(6, [1, 2], b"all").unwrap();
            job.scatter(6, [(1, "one"), (2, "two")]).unwrap();
        } else {
            job.send(0, 5, &[me as u8; 3]).unwrap();
            job.send(0, u32::MAX, &small[..me]).unwrap();
            for expected in [b"all", [b"one", b"two"][me - 1]] {
                assert_eq!(job.recv(0, 6, &mut small).unwrap(), 3);
                assert_eq!(&small[..3], expected);
            }
        }

        // Every message waits for its receive, so this ends only if all are in flight at once.
        let out: Vec<_> = (0..3).map(|to| bytes(3 * me + to, LARGE)).collect();
        let mut into = vec![vec![0; LARGE]; 3];
        let lengths = job.exchange(7, (0..).zip(&out), (0..).zip(&mut into));
        assert_eq!(lengths.unwrap(), [LARGE; 3]);
        assert!((0..3).all(|from| into[from] == bytes(3 * from + me, LARGE)));

        let [next, previous] = [1, 2].map(|step| job.endpoint((me + step) % 3).unwrap());
        next.stream_send(&[me as u8]).unwrap();
        assert_eq!(previous.stream_recv(&mut small).unwrap(), 1);
        assert_eq!(usize::from(small[0]), (me + 2) % 3);
        next.clone().close().unwrap();
        job.finish().unwrap();
    });
}

pub fn symmetric_memory_is_reached_by_rank_and_index(lane: &str) {
    in_job(lane, 3, |job, _| {
        let (me, word) = (job.rank(), job.rank() as i32 + 1);
        let (next, previous) = ((me + 1) % 3, (me as i32 + 2) % 3 + 1);
        let array = job.allocate::<i32>(2010).unwrap();
        array.put(next, 0, &[word]).unwrap();
        array.multicast(0..3, 1 + me, &[-word]).unwrap();
        for index in 10..2010 {
            array.start_put(next, index, &[word]).unwrap();
        }
        for rank in 0..3 {
            array.apply(rank, 4, AtomicOp::Add, word).unwrap();
        }
        let won = array.compare_swap(0, 5, 0, word).unwrap() == 0;
        let ticket = array.start_fetch(1, 6, AtomicOp::Add, 1).unwrap();
        job.wait_all().unwrap();
        let outcomes = job.all_gather(&(ticket.wait().unwrap(), won)).unwrap();
        assert_eq!(outcomes.iter().map(|it| 1 << it.0).sum::<i32>(), 0b111);
        assert_eq!(outcomes.iter().filter(|it| it.1).count(), 1);
        assert_eq!(array.to_vec()[..5], [previous, -1, -2, -3, 6]);
        assert_eq!(array.to_vec()[10..], [previous; 2000]);

        let mut firsts = [0; 3];
        let gets = (0..).zip(firsts.chunks_mut(1));
        array
            .gather(gets.map(|(rank, into)| (rank, 0, into)))
            .unwrap();
        assert_eq!(firsts, [3, 1, 2]);
        array.get(next, 1, &mut firsts).unwrap();
        assert_eq!(firsts, [-1, -2, -3]);
        let reading = array.start_get(next, 2008, 2).unwrap();
        assert_eq!(reading.wait().unwrap(), [word; 2]);

        let local = array.address(7).unwrap();
        for (rank, theirs) in (0..).zip(job.all_gather(&(local.addr() as u64)).unwrap()) {
            assert_eq!(array.remote_address(rank, local).unwrap(), theirs);
            assert_eq!(array.local_address(rank, theirs).unwrap(), local);
        }
        assert_eq!(array.index_of(local).unwrap(), 7);
        array.release().unwrap();

        if me != 1 {
            let pair = job.team([2, 0]).unwrap().allocate::<[f32; 3]>(2).unwrap();
            pair.start_put(2 - me, 1, &[[me as f32; 3]]).unwrap();
            assert_fails(pair.put(1, 0, &[]), InvalidInput, "not in the team");
            job.wait_all().unwrap();
            pair.team().barrier().unwrap();
            assert_eq!(pair.to_vec(), [[0.0; 3], [2.0 - me as f32; 3]]);
            pair.release().unwrap();
        }
        job.finish().unwrap();
    });
}

pub fn flows_arrive_in_numbered_chunks_on_independent_channels(lane: &str) {
    in_job(lane, 2, |job, _| {
        let (me, other) = (job.rank(), 1 - job.rank());
        let source = job.context().register(bytes(me, LARGE)).unwrap();
        let allocated = job.context().allocate(LARGE + 20).unwrap();
        let registered = job.context().register(vec![0; LARGE + 20]).unwrap();
        for region in [allocated, registered] {
            let mut idle = job.recv_flow(other, 0, &region, 0..10).unwrap();
            let mut busy = job.recv_flow(other, 9, &region, 10..LARGE + 15).unwrap();
            assert_fails(job.recv_flow(other, 9, &region, 0..1), Busy, "channel 9");
            let mut outflow = job.send_flow(other, 9).unwrap();
            outflow.start_send(&source, 0..LARGE, 70_000).unwrap();
            assert_fails(outflow.send(&[1; 6]), OutOfBounds, "room for 5");
            assert_fails(outflow.send(&[]), InvalidInput, "not 0");
            assert_eq!(outflow.send(b"end").unwrap(), 5);

            let (expected, mut start) = ([&bytes(other, LARGE)[..], b"end"].concat(), 0);
            for (number, len) in (0..).zip([70_000, 70_000, 70_000, 70_000, 20_000, 3]) {
                let chunk = busy.next_chunk().unwrap().unwrap();
                assert_eq!(chunk.number, number);
                assert_eq!(chunk.place, 10 + start..10 + start + len);
                assert!(region.to_vec()[chunk.place] == expected[start..][..len]);
                start += len;
            }
            outflow.finish().unwrap();
            assert_eq!(busy.finish().unwrap(), LARGE + 3);
            assert!(!idle.is_ready());
            job.barrier().unwrap();
            job.send_flow(other, 0).unwrap().finish().unwrap();
            assert_eq!(idle.next_chunk().unwrap(), None);
            assert_eq!(region.to_vec()[..10], [0; 10]);
            assert_eq!(region.to_vec()[LARGE + 13..], [0; 7]);
        }
        job.finish().unwrap();
    });
}

pub fn an_abandoned_flow_fails_its_other_side_and_spares_other_channels(lane: &str) {
    in_job(lane, 2, |job, _| {
        let region = job.context().allocate(4).unwrap();
        if job.rank() == 0 {
            let inflow = |channel| job.recv_flow(1, channel, &region, 0..4);
            assert_fails(inflow(0).unwrap().finish(), Canceled, "abandoned");
            assert_fails(inflow(0), Canceled, "another channel");
            drop(inflow(1).unwrap());
            // A flow that has filled its buffer is not abandoned by a drop.
            assert!(inflow(2).unwrap().next_chunk().unwrap().is_some());
            assert_eq!(inflow(2).unwrap().finish().unwrap(), 2);
            assert_eq!(region.to_vec(), b"upll");
        } else {
            job.send_flow(0, 0).unwrap().send(b"a").unwrap();
            let second = job.send_flow(0, 1).and_then(|flow| flow.finish());
            assert_fails(second.and(job.send_flow(0, 1)), Canceled, "abandoned");
            for data in [&b"full"[..], b"up"] {
                let mut outflow = job.send_flow(0, 2).unwrap();
                outflow.send(data).unwrap();
                outflow.finish().unwrap();
            }
        }
        job.finish().unwrap();
    });
}

#[test]
fn misuse_is_an_error_that_changes_nothing() {
    in_job("all", 2, |job, _| {
        let (me, absent) = (job.rank(), "no rank 2 in a job of 2");
        assert_fails(job.endpoint(2), InvalidInput, absent);
        assert_fails(job.recv(2, 0, &mut [0]), InvalidInput, absent);
        assert_fails(job.multicast(0, 0..3, "x"), InvalidInput, absent);
        assert_fails(job.broadcast(2, &0), InvalidInput, absent);
        assert_fails(job.team(0..), InvalidInput, absent);
        assert_fails(job.team([me, me]), InvalidInput, "twice");
        assert_fails(job.team([1 - me]), InvalidInput, "not in the team");
        assert_fails(job.send_flow(0, u16::MAX), InvalidInput, "65534");
        assert_fails(job.allocate::<u8>(me), InvalidInput, "allocates");
        assert_fails(job.allocate::<u64>(usize::MAX), Exhausted, "allocate");
        let options = ucp::RegionOptions::default().rights(Rights::READ);
        let closed = job.context().allocate_with(8, options).unwrap();
        assert_fails(
            job.recv_flow(0, 0, &closed, 0..8),
            PermissionDenied,
            "write",
        );
        assert_fails(job.recv_flow(0, 0, &closed, 0..9), OutOfBounds, "outside");

        let array = job.allocate::<u64>(4).unwrap();
        assert_fails(array.put(0, 3, &[1, 1]), OutOfBounds, "index 3");
        assert_fails(array.put(0, 1 << 61, &[1]), OutOfBounds, "array of 4");
        assert_fails(array.start_get(0, 1, usize::MAX), OutOfBounds, "array of 4");
        assert_fails(array.multicast(0..3, 0, &[1]), InvalidInput, absent);
        assert_fails(array.local_address(0, 8), OutOfBounds, "0x8");
        job.barrier().unwrap();
        assert_eq!(array.to_vec(), [0; 4]);
        assert_eq!(job.worker().probe(ucp::TagMatch::masked(0, 3 << 61)), None);

        let team = job.team(0..2).unwrap();
        let mixed = match me {
            0 => team.barrier(),
            _ => team.all_gather(&0).map(drop),
        };
        assert_fails(mixed, InvalidInput, "another collective");
        job.finish().unwrap();
    });
}

#[test]
fn a_barrier_s_deadline_names_the_late_rank_and_breaks_only_that_team() {
    in_job("all", 2, |job, rank| {
        let team = job.team(0..2).unwrap();
        if job.rank() == 0 {
            let deadline = Instant::now() + Duration::from_millis(50);
            assert_fails(team.barrier_until(deadline), TimedOut, "rank 1");
            job.set_timeout(Some(Duration::ZERO));
            assert_fails(job.recv(1, 0, &mut [0]), TimedOut, "rank 1");
            job.set_timeout(Some(rucx_tests::PATIENCE));
        }
        rank.barrier();
        assert_fails(team.barrier().and(team.barrier()), TimedOut, "rank 1");
        job.finish().unwrap();
    });
}

#[test]
fn sixty_four_ranks_pass_a_hundred_barriers() {
    in_job("all", 64, |job, _| {
        (0..100).for_each(|_| job.barrier().unwrap());
        assert!(job.all_gather(&job.rank()).unwrap().into_iter().eq(0..64));
        // Six partners ahead and six behind, of which one is the same.
        assert!(job.worker().census()[0] <= 11);
        job.finish().unwrap();
    });
}
