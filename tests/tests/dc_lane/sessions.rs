//! How links begin, fail and end.

use crate::{NO_PROBES, NO_STALLS, ONE_DCI, link_to, open};
use rucx_tests::rdma::{Station, double, drive, driver};
use rucx_tests::{Rng, wait_until};
use std::time::Duration;
use ucs::ErrorKind;
use uct::{Atomic, Link, Sent, Token};

#[test]
#[ignore = "needs the mlx5 double"]
fn a_failure_at_any_request_ends_its_link_on_both_sides_and_no_other() {
    double::alone(|| {
        let mut all = open(3, &[ONE_DCI, NO_PROBES, NO_STALLS]);
        let (bystander, made) = (link_to(&mut all, 2, 0), double::count("qps_created"));
        // Retries exceeded, a remote access error and a remote operation error.
        for (nth, status) in (1..=6).flat_map(|nth| [12, 10, 11].map(|status| (nth, status))) {
            let (to, resets) = (link_to(&mut all, 1, 0), double::count("qp_resets"));
            double::set("FAIL_STATUS", status);
            double::set("FAIL_NTH", nth);
            let (station, token) = (&mut all[0], Token::default());
            assert_eq!(station.offer(to.link, 1, 5000), Sent::Done);
            assert_eq!(
                station.lane.put_bcopy(&to, [7; 500][..].into(), Some(9)),
                Sent::Done
            );
            station.transfer(false, to, 0, 4096);
            assert_eq!(
                station.lane.atomic(&to, &Atomic::Add(1), token),
                Sent::Later
            );
            assert_eq!(station.lane.flush(to.link, token), Sent::Later);
            assert_eq!(
                drive(&mut all, "the failure", |all| all[0].heard.downs.pop()).0,
                to.link
            );
            drive(&mut all, "the goodbye", |all| all[1].heard.downs.pop());
            assert_eq!(
                all[0].heard.completions.drain(..).count(),
                (nth - 1usize).saturating_sub(3)
            );
            assert_eq!(all[1].heard.frames.drain(..).count(), usize::from(nth > 1));
            assert_eq!(
                all[1].heard.notifications.drain(..).count(),
                usize::from(nth > 3)
            );
            all[0].complete(|lane, token| lane.get_bcopy(&bystander, 8, token));
            assert!(double::count("qp_resets") > resets);
        }
        assert_eq!(double::count("qps_created"), made);
        assert!(all.iter().all(|station| station.heard.downs.is_empty()));
    });
}

#[test]
#[ignore = "needs the mlx5 double"]
fn a_stranger_with_the_targets_key_but_not_the_secret_is_refused_and_not_heard() {
    double::alone(|| {
        let mut all = open(2, &[]);
        let (mut peer, address) = (all[1].identity, all[1].lane.address());
        // The key travels under the two halves of the secret, combined.
        [0, 8].into_iter().for_each(|byte| peer.secret.0[byte] ^= 1);
        let link: Link = all[0].lane.connect(&peer, &address, 0).unwrap();
        (0..5).for_each(|number| assert_eq!(all[0].offer(link, number, 100), Sent::Done));
        drive(&mut all[..1], "delivery", |all| {
            all[0].lane.is_delivered(link).then_some(())
        });
        let (_, cause) = drive(&mut all, "the refusal", |all| all[0].heard.downs.pop());
        assert_eq!(cause.kind(), ErrorKind::PermissionDenied);
        assert!(all[1].heard.ups.is_empty() && all[1].heard.frames.is_empty());
    });
}

#[test]
#[ignore = "needs the mlx5 double"]
fn a_late_hello_does_not_make_the_goodbye_overtake_the_last_frames() {
    double::alone(|| {
        let mut all = open(
            2,
            &[
                ("RC_RX_QUEUE_LEN", "4"),
                ("RC_RNR_TIMEOUT", "200ms"),
                NO_PROBES,
            ],
        );
        let card = all[1].card();
        let link = all[0].connect(&card, 0).link;
        // With the hello, that is one message more than the peer has buffers for.
        (0..4).for_each(|number| assert_eq!(all[0].offer(link, number, 8), Sent::Done));
        all[0].lane.disconnect(link);
        wait_until("the last frame to be held back", || {
            double::count("rnr_naks") > 0
        });
        drive(&mut all, "the goodbye", |all| all[1].heard.downs.pop());
        assert!(all[1].heard.frames.iter().map(|frame| frame.1).eq(0..4));
    });
}

#[test]
#[ignore = "needs the mlx5 double"]
fn a_forked_child_that_drops_a_lane_leaves_its_parents_queues_alone() {
    double::alone(|| {
        let mut all = open(2, &[NO_PROBES]);
        let (to, mut status) = (link_to(&mut all, 1, 0), -1);
        // SAFETY: the child only drops values and exits, and `status` is a valid place.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                drop(all);
                libc::_exit(double::count("rejections") as i32);
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(status, 0);
        all[0].complete(|lane, token| lane.get_bcopy(&to, 8, token));
    });
}

/// One worker's end of the link on one channel, with the numbers of the next frame each way.
#[derive(Clone, Copy)]
struct End {
    link: Link,
    sent: u64,
    received: u64,
}

/// Turns a station and follows its link. It may miss the end of a stream, but never a part before it.
fn follow(station: &mut Station, end: &mut Option<End>, other: &[u8]) {
    station.turn();
    let heard = std::mem::take(&mut station.heard);
    // One turn may hold several links' lives, and then their frames cannot be told apart.
    if !heard.ups.is_empty() || !heard.downs.is_empty() {
        let alive = usize::from(end.is_some()) + heard.ups.len() - heard.downs.len();
        assert!(alive <= 1, "two links on one channel");
        *end = (alive == 1).then(|| End {
            link: station.connect(other, 0).link,
            sent: 0,
            received: u64::MAX,
        });
    } else if let Some(end) = end {
        for (link, number) in heard.frames {
            assert!(link == end.link && (end.received == u64::MAX || end.received == number));
            end.received = number + 1;
        }
    }
}

#[test]
#[ignore = "needs the mlx5 double"]
fn after_any_storm_of_dials_and_hangups_both_sides_agree_on_one_link() {
    for lane in ["dc", "rc_verbs"] {
        double::alone(|| {
            let driver = driver(
                lane,
                &[
                    ("DC_MLX5_NUM_DCI", "2"),
                    ("RC_RX_QUEUE_LEN", "64"),
                    NO_PROBES,
                ],
            )
            .unwrap();
            let mut all = [(); 2].map(|()| Station::open(&*driver, 8).unwrap());
            let (cards, mut dice) = ([all[1].card(), all[0].card()], Rng::with_seed(3));
            let mut ends: [Option<End>; 2] = [None; 2];
            let send = |station: &mut Station, end: &mut Option<End>, card| {
                let end = end.get_or_insert_with(|| End {
                    link: station.connect(card, 0).link,
                    sent: 0,
                    received: 0,
                });
                end.sent += u64::from(station.offer(end.link, end.sent, 40) == Sent::Done);
            };
            for _ in 0..60 {
                for _ in 0..dice.usize(..40) {
                    let side = dice.usize(..2);
                    match dice.u8(..6) {
                        0 => ends[side]
                            .take()
                            .into_iter()
                            .for_each(|end| all[side].lane.disconnect(end.link)),
                        1 | 2 => send(&mut all[side], &mut ends[side], &cards[side]),
                        3 => std::thread::sleep(Duration::from_micros(20)),
                        _ => follow(&mut all[side], &mut ends[side], &cards[side]),
                    }
                }
                let mut counts = [0; 2];
                wait_until("frames to flow both ways", || {
                    for side in 0..2 {
                        send(&mut all[side], &mut ends[side], &cards[side]);
                        let before = ends[side].map(|end| end.received);
                        follow(&mut all[side], &mut ends[side], &cards[side]);
                        counts[side] += usize::from(ends[side].map(|end| end.received) != before);
                    }
                    counts.iter().all(|&count| count > 8)
                });
            }
        });
    }
}
