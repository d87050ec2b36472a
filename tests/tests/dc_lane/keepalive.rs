//! How silent and dead peers are found.

use crate::{NO_PROBES, NO_STALLS, ONE_DCI, link_to, open, sleep_until};
use rucx_tests::Ranks;
use rucx_tests::rdma::{Pair, Station, double, drive};
use std::time::{Duration, Instant};
use ucs::ErrorKind;
use uct::{Atomic, Sent};

#[test]
#[ignore = "needs the mlx5 double"]
fn a_silent_dead_peer_is_found_by_a_sleeper_and_the_others_go_on() {
    Ranks::new(3)
        .env_all("MLX5_DOUBLE_RETRY_MS", "470")
        .run(|rank| {
            let mut station =
                open(1, &[ONE_DCI, NO_STALLS, ("KEEPALIVE_INTERVAL", "200ms")]).remove(0);
            let cards = rank.all_gather(&station.card());
            rank.barrier();
            if rank.id() == 0 {
                let [doomed, other] = [1, 2].map(|peer| station.connect(&cards[peer], 0));
                let add = |station: &mut Station, at| {
                    station.complete(|lane, token| lane.atomic(&at, &Atomic::Add(1), token))
                };
                assert_eq!(
                    [add(&mut station, doomed), add(&mut station, other)],
                    [[0; 8]; 2]
                );
                rank.kill(1);
                let start = Instant::now();
                let (link, cause) = sleep_until(&mut station, |station| station.heard.downs.pop());
                eprintln!("the death was reported after {:?}", start.elapsed());
                assert_eq!((link, cause.kind()), (doomed.link, ErrorKind::PeerFailed));
                assert!(start.elapsed() < Duration::from_secs(10));
                assert_eq!(add(&mut station, other), 1u64.to_ne_bytes());
                assert!(double::count("qp_resets") > 0 && double::count("dcis") == 1);
            }
            rank.barrier_with(|| station.turn());
            assert_eq!(double::count("rejections"), 0);
        });
}

#[test]
#[ignore = "needs the mlx5 double"]
fn a_peer_that_missed_the_goodbye_finds_out_by_asking() {
    double::alone(|| {
        let mut all = open(1, &[NO_PROBES]);
        all.extend(open(
            1,
            &[("PEER_TIMEOUT", "1s"), ("KEEPALIVE_INTERVAL", "200ms")],
        ));
        let (to, injected) = (link_to(&mut all, 1, 0), double::count("injected"));
        // The frame fails, and then the goodbye.
        double::set("FAIL_DCT", double::count("last_dct"));
        double::set("FAIL_NTH", 2);
        assert_eq!(all[0].offer(to.link, 0, 0), Sent::Done);
        all[0].until("the failure", |station| station.heard.downs.pop());
        all[0].until("the lost goodbye", |_| {
            (double::count("injected") == injected + 2).then_some(())
        });
        let (_, cause) = drive(&mut all, "the answer", |all| all[1].heard.downs.pop());
        assert_eq!(cause.kind(), ErrorKind::PeerFailed);
    });
}

#[test]
#[ignore = "needs the mlx5 double"]
fn probes_keep_to_their_budget_and_leave_links_that_nothing_awaits() {
    const ROUND: Duration = Duration::from_millis(20);
    double::alone(|| {
        double::set("DEVICES", 1);
        let changes = [("KEEPALIVE_INTERVAL", "20ms"), ("KEEPALIVE_NUM_EPS", "2")];
        let pair = Pair::of([
            Pair::worker("dc", &changes),
            Pair::worker("dc", &[NO_PROBES]),
        ]);
        let [ours, theirs] = &pair.workers;
        let endpoints =
            Vec::from_iter((1..=30).map(|it| ours.connect_channel(theirs.address(), it).unwrap()));
        let probes_in = |rounds: u32| {
            let (start, before) = (Instant::now(), double::count("reads"));
            pair.until("the rounds", || start.elapsed() > rounds * ROUND);
            (
                double::count("reads") - before,
                start.elapsed().div_duration_f64(ROUND) as u64 + 1,
            )
        };
        let mut sends = Vec::from_iter(endpoints.iter().map(|it| it.start_send(1, vec![0])));
        pair.until("the sends", || sends.iter_mut().all(|it| it.is_done()));
        // Each is probed when its silence has doubled: after 16 rounds, 32 and so on.
        let (probes, rounds) = probes_in(100);
        assert!(
            probes <= 30 * u64::from((rounds / 8).ilog2()),
            "{probes} in {rounds} rounds"
        );
        endpoints.iter().for_each(|it| it.on_failure(drop).unwrap());
        let (before, start) = (double::count("reads"), Instant::now());
        pair.until("every link's probes", || {
            double::count("reads") >= before + 90
        });
        assert!(start.elapsed() >= 43 * ROUND, "{:?}", start.elapsed());
    });
}
