//! Reductions, all-to-all, typed and non-blocking receives, signals, and computing in place.

use crate::{assert_fails, in_job};
use std::time::Duration;
use ucp::ErrorKind::*;
use ucp::job::ReduceOp::*;
use ucp::{AtomicOp, Typed};

pub fn reductions_match_a_plain_fold_at_every_size_of_team(lane: &str) {
    in_job(lane, 6, |job, _| {
        let part = |rank: usize, len| {
            Vec::from_iter((0..len).map(|at: i64| (at * 7 + 3) % (rank as i64 + 5) - 2))
        };
        for size in (job.rank() + 1)..=6 {
            let team = job.team(0..size).unwrap();
            let add: fn(i64, i64) -> i64 = |a, b| a + b;
            let folds = [
                (Sum, add),
                (Product, |a, b| a * b),
                (Min, i64::min),
                (Max, i64::max),
            ];
            // The last takes two pieces, of which the second has too few elements to go round.
            for ((op, fold), len) in
                folds
                    .into_iter()
                    .cycle()
                    .zip([0, 1, 4095, 4099, 5, (1 << 16) + 1])
            {
                let merge =
                    |a: Vec<_>, b: Vec<_>| a.into_iter().zip(b).map(|(a, b)| fold(a, b)).collect();
                let expected: Vec<_> = (0..size).map(|rank| part(rank, len)).reduce(merge).unwrap();
                let (own, root) = (part(job.rank(), len), len as usize % size);
                let mut data = own.clone();
                team.reduce(root, op, &mut data).unwrap();
                assert!(
                    data == *if job.rank() == root { &expected } else { &own },
                    "{len} on {size}"
                );
                data = own;
                team.all_reduce(op, &mut data).unwrap();
                assert!(data == expected, "{len} on {size}");
            }
            for len in [0, 3, 20_000] {
                let block = |from: usize, to: usize| vec![[from as u16, to as u16]; len];
                let data: Vec<_> = (0..size).flat_map(|to| block(job.rank(), to)).collect();
                let mut into = vec![[9; 2]; data.len()];
                team.all_to_all(&data, &mut into).unwrap();
                assert!(
                    into.into_iter()
                        .eq((0..size).flat_map(|from| block(from, job.rank())))
                );
            }
        }
        let mut floats = [
            0.1f32.powi(job.rank() as i32),
            [0.0, -0.0][job.rank() % 2],
            f32::from_bits(0x7fc0_0000 + job.rank() as u32),
        ];
        for op in [Min, Sum] {
            job.all_reduce(op, &mut floats).unwrap();
            let all = job.all_gather(&floats.map(f32::to_bits)).unwrap();
            assert!(all.iter().all(|bits| *bits == all[0]), "{all:x?}");
        }
        let mut wrapping = [100u8];
        job.all_reduce(Sum, &mut wrapping).unwrap();
        assert_eq!(wrapping, [(600 % 256) as u8]);
        job.finish().unwrap();
    });
}

pub fn members_that_disagree_on_a_reduction_all_fail(lane: &str) {
    in_job(lane, 3, |job, _| {
        let (odd, team) = (job.rank() == 1, || job.team(0..3).unwrap());
        let fails = |result: ucp::Result<()>| {
            let cause = result.unwrap_err().to_string();
            assert!(
                ["other arguments", "as many", "divide"]
                    .iter()
                    .any(|it| cause.contains(it)),
                "{cause}"
            );
        };
        for (usual, other) in [(2, 3), (2, 1), (2, 1 << 17), (1 << 17, 1 << 18)] {
            fails(team().all_reduce(Sum, &mut vec![0u32; if odd { other } else { usual }]));
        }
        fails(team().all_reduce(if odd { Min } else { Max }, &mut [0]));
        fails(if odd {
            team().all_reduce(Sum, &mut [0f32])
        } else {
            team().all_reduce(Sum, &mut [0u32])
        });
        let len = 90_000 + usize::from(odd);
        fails(team().all_to_all(&vec![0u32; len], &mut vec![0; len]));
        job.finish().unwrap();
    });
}

pub fn a_death_ends_reductions_and_the_waits_for_a_word_or_a_message(lane: &str) {
    in_job(lane, 7, |job, rank| {
        let (word, teams) = (
            job.allocate::<u64>(1).unwrap(),
            [(); 3].map(|()| job.team(0..7).unwrap()),
        );
        let mut receive = job.start_recv(3, 0, vec![7]).unwrap();
        assert!(!receive.test());
        rank.barrier_with(|| job.worker().progress());
        if job.rank() == 3 {
            rank.kill(3);
        }
        let lost = |result: ucp::Result<()>| {
            let cause = result.unwrap_err().to_string();
            assert!(
                cause.contains("rank 3") && !cause.contains("deadline"),
                "{cause}"
            );
        };
        lost(teams[0].all_reduce(Sum, &mut [0]));
        lost(teams[1].all_reduce(Sum, &mut vec![0; 1 << 16]));
        lost(teams[2].all_to_all(&vec![0; 7 << 15], &mut vec![0; 7 << 15]));
        lost(word.wait_until(0, |word| word > 0).map(drop));
        let (result, buffer) = receive.wait();
        lost(result.map(drop));
        assert_eq!(buffer, [7]);
        job.team([0, 1, 2, 4, 5, 6]).unwrap().barrier().unwrap();
    });
}

pub fn a_signal_follows_its_data_and_receives_run_in_the_background(lane: &str) {
    in_job(lane, 2, |job, _| {
        let (me, other) = (job.rank(), 1 - job.rank());
        let (data, signals) = (
            job.allocate::<[u32; 3]>(30_000).unwrap(),
            job.allocate::<u32>(2).unwrap(),
        );
        for (round, len) in (1..).zip([1, 30_000, 500, 30_000, 1]) {
            if round as usize % 2 == me {
                // Long enough for the other to fall asleep.
                std::thread::sleep(Duration::from_millis(u64::from(round)));
                data.put_signal(
                    other,
                    0,
                    &vec![[round; 3]; len],
                    (&signals, 1),
                    AtomicOp::Swap,
                    round,
                )
                .unwrap();
            } else {
                assert_eq!(signals.wait_until(1, |it| it >= round).unwrap(), round);
                assert!(data.local()[..len].iter().all(|it| it.get() == [round; 3]));
            }
        }
        let beyond = data.put_signal(other, 0, &[[0; 3]], (&signals, 2), AtomicOp::Add, 1);
        assert_fails(beyond, OutOfBounds, "index 2");

        data.local()[7].set([me as u32; 3]);
        signals.local()[0].set(me as u32 + 10);
        job.barrier().unwrap();
        assert_eq!(
            data.start_get(other, 7, 1).unwrap().wait().unwrap(),
            [[other as u32; 3]]
        );
        assert_eq!(
            signals.fetch(other, 0, AtomicOp::Add, 0).unwrap(),
            other as u32 + 10
        );

        // Each would wait for the other's receive, had that not begun.
        let receive = job.start_recv(other, 1, Typed(vec![0.0; 100_000])).unwrap();
        job.send(other, 1, Typed(&vec![me as f64; 100_000]))
            .unwrap();
        let (len, Typed(values)) = receive.wait();
        assert!(len.unwrap() == 800_000 && values == vec![other as f64; 100_000]);
        job.barrier().unwrap();

        job.set_timeout(Some(Duration::from_millis(20)));
        assert_fails(signals.wait_until(0, |it| it == 0), TimedOut, "element 0");
        assert_fails(
            job.start_recv(other, 2, vec![0]).unwrap().wait().0,
            TimedOut,
            "rank",
        );
        job.set_timeout(Some(rucx_tests::PATIENCE));
        job.barrier().unwrap();
        if me == 1 {
            drop(job.start_send(0, 3, vec![1; 8 << 20]).unwrap());
        } else {
            // It comes, though its sender leaves at once.
            assert_eq!(
                job.start_recv(1, 3, vec![0; 8 << 20])
                    .unwrap()
                    .wait()
                    .0
                    .unwrap(),
                8 << 20
            );
            assert_fails(
                signals.wait_until(0, |it| it == 0),
                PeerFailed,
                "no other member",
            );
        }
    });
}
