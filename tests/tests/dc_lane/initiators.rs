//! How links share the pool of initiators.

use crate::{NO_PROBES, NO_STALLS, ONE_DCI, link_to, open, sleep_until};
use rucx_tests::rdma::{Station, double, drive};
use std::collections::HashMap;
use uct::Sent;

#[test]
#[ignore = "needs the mlx5 double"]
fn a_thousand_links_to_200_workers_share_4_initiators_in_order_and_in_turn() {
    const FRAMES: u64 = 12;
    double::alone(|| {
        let mut all = open(
            1,
            &[
                ("DC_MLX5_NUM_DCI", "4"),
                ("DC_MLX5_QUOTA", "3"),
                NO_PROBES,
                NO_STALLS,
            ],
        );
        all.extend(open(
            200,
            &[
                ("RC_RX_QUEUE_LEN", "32"),
                ("RC_TX_QUEUE_LEN", "4"),
                ONE_DCI,
                NO_PROBES,
                NO_STALLS,
            ],
        ));
        let cards: Vec<_> = all[1..].iter().map(Station::card).collect();
        let mut links: Vec<_> = (0..1000)
            .map(|index| (all[0].connect(&cards[index % 200], index as u32).link, 0))
            .collect();
        let mut next = HashMap::new();
        drive(&mut all, "all frames", |all| {
            for (link, sent) in &mut links {
                while *sent < FRAMES
                    && all[0].offer(*link, *sent, *sent as usize * 30) == Sent::Done
                {
                    *sent += 1;
                }
            }
            // The first four had their turn while nobody was waiting.
            let (least, most) = links[4..].iter().fold((FRAMES, 0), |(least, most), link| {
                (least.min(link.1), most.max(link.1))
            });
            assert!(
                least > 0 || most <= 3,
                "a link had a second turn before another had its first"
            );
            for (worker, station) in all.iter_mut().enumerate() {
                assert!(station.heard.downs.is_empty());
                for (link, number) in station.heard.frames.drain(..) {
                    assert_eq!(next.insert((worker, link), number + 1).unwrap_or(0), number);
                }
            }
            (least == FRAMES && next.values().sum::<u64>() == 1000 * FRAMES).then_some(())
        });
        assert_eq!(
            ["dcts", "dcis", "rc_qps"].map(double::count),
            [201, 4 + 200, 0]
        );
        // All ends learn of the close while they still run, so that no lane waits as it is dropped.
        links
            .iter()
            .for_each(|&(link, _)| all[0].lane.disconnect(link));
        drive(&mut all, "goodbyes", |all| {
            all[1..]
                .iter()
                .all(|peer| peer.heard.downs.len() == 5)
                .then_some(())
        });
    });
}

#[test]
#[ignore = "needs the mlx5 double"]
fn queue_pairs_do_not_grow_with_peers() {
    double::alone(|| {
        let mut all = open(
            41,
            &[
                ("RC_RX_QUEUE_LEN", "8"),
                ("RC_TX_QUEUE_LEN", "8"),
                ONE_DCI,
                NO_STALLS,
            ],
        );
        let made = double::count("qps_created");
        for peer in 1..all.len() {
            link_to(&mut all, peer, 0);
        }
        assert_eq!(double::count("qps_created"), made);
        assert_eq!(["dcts", "dcis"].map(double::count), [41, 41]);
    });
}

#[test]
#[ignore = "needs the mlx5 double"]
fn a_link_that_never_pauses_yields_after_its_quota() {
    double::alone(|| {
        let mut all = open(3, &[ONE_DCI, ("DC_MLX5_QUOTA", "5"), NO_PROBES, NO_STALLS]);
        let (greedy, modest) = (link_to(&mut all, 1, 0), link_to(&mut all, 2, 0));
        let put = |station: &mut Station, to| {
            station.lane.put_short(&to, [1][..].into(), None) == Sent::Done
        };
        assert!(put(&mut all[0], greedy) && !put(&mut all[0], modest));
        let mut puts = 1;
        all[0].until("the modest link's turn", |station| {
            puts += (0..100).take_while(|_| put(station, greedy)).count();
            put(station, modest).then_some(())
        });
        assert_eq!(puts, 5);
    });
}

#[test]
#[ignore = "needs the mlx5 double"]
fn a_link_that_does_not_come_back_for_its_turn_holds_up_no_sleeper() {
    double::alone(|| {
        let mut all = open(2, &[ONE_DCI, NO_PROBES]);
        let targets = [0, 1, 2].map(|channel| link_to(&mut all, 1, channel));
        let put = |station: &mut Station, to| {
            station.lane.put_short(&to, [1][..].into(), None) == Sent::Done
        };
        assert_eq!(targets.map(|to| put(&mut all[0], to)), [true, false, false]);
        sleep_until(&mut all[0], |station| {
            put(station, targets[2]).then_some(())
        });
    });
}
