//! What is particular to `dc`, on the mlx5 double.
#![cfg(any(feature = "verbs", feature = "verbs-dlopen"))]

use rucx_tests::rdma::{Pair, Station, by_bits, double, drive, driver, fact, refusal};
use rucx_tests::{PATIENCE, Ranks, Rng, wait_until};
use std::collections::HashMap;
use std::time::{Duration, Instant};
use ucs::ErrorKind;
use ucs::event::wait_readable;
use uct::{Armed, Atomic, Link, Sent, Target, Token, Wide};

/// Keeps probes out of tests that count requests or fail the next one.
const NO_PROBES: (&str, &str) = ("KEEPALIVE_INTERVAL", "1h");
const ONE_DCI: (&str, &str) = ("DC_MLX5_NUM_DCI", "1");

/// Keeps a slow machine from looking like stalled peers, for which a pool grows.
const NO_STALLS: (&str, &str) = ("RC_TIMEOUT", "1h");

fn open(count: usize, changes: &[(&str, &str)]) -> Vec<Station> {
    double::set("DEVICES", 1);
    let driver = driver("dc", changes).unwrap();
    (0..count)
        .map(|_| Station::open(&*driver, 4096).unwrap())
        .collect()
}

/// A link from station 0, which has carried a frame and has nothing outstanding.
fn link_to(all: &mut [Station], peer: usize, channel: u32) -> Target {
    let target = all[0].connect(&all[peer].card(), channel);
    drive(all, "room", |all| {
        (all[0].offer(target.link, 0, 8) == Sent::Done).then_some(())
    });
    let (theirs, _) = drive(all, "a frame", |all| all[peer].heard.frames.pop_front());
    drive(all, "room", |all| {
        (all[peer].offer(theirs, 0, 8) == Sent::Done).then_some(())
    });
    drive(all, "a reply", |all| all[0].heard.frames.pop_front());
    drive(all, "rest", |all| {
        (all[0].lane.is_delivered(target.link) && all[peer].lane.is_delivered(theirs)).then_some(())
    });
    target
}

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

/// Sleeps whenever the lane allows, until `find` gives something.
fn sleep_until<T>(station: &mut Station, mut find: impl FnMut(&mut Station) -> Option<T>) -> T {
    station.until("something to wake for", |station| {
        find(station).or_else(|| {
            let armed = station.lane.arm();
            let wait = |limit| wait_readable(station.lane.descriptor().unwrap(), Some(limit));
            match armed {
                Armed::Busy => {}
                Armed::For(limit) if limit < PATIENCE => _ = wait(limit),
                _ => assert!(wait(PATIENCE), "a wakeup was lost"),
            }
            None
        })
    })
}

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

/// Checks that exactly these widths are offered, and that each follows the model through the device.
fn assert_masked_widths(widths: &[usize]) {
    let (mut all, mut dice) = (open(2, &[NO_PROBES]), Rng::with_seed(6));
    let (at, before) = (link_to(&mut all, 1, 0), double::count("raw_masked"));
    assert_eq!(
        all[0].lane.caps().masked_widths,
        widths.iter().sum::<usize>()
    );
    let (mut value, bytes) = ([0; 4], |value: Wide| value.map(u64::to_ne_bytes).concat());
    for (width, round) in [8, 16, 32]
        .into_iter()
        .flat_map(|width| (0..40).map(move |round| (width, round)))
    {
        let mut random = |ands| -> Wide {
            std::array::from_fn(|_| (0..ands).fold(u64::MAX, |word, _| word & dice.u64(..)))
        };
        let atomic = match round % 4 {
            0 => Atomic::MaskedAdd {
                width,
                addend: random(1),
                boundaries: random(6),
            },
            1 => Atomic::MaskedAdd {
                width,
                addend: random(0),
                boundaries: [0; 4],
            },
            _ => {
                let compare = if round % 4 == 2 { value } else { random(1) };
                Atomic::MaskedCompareSwap {
                    width,
                    compare,
                    compare_mask: random(2),
                    swap: random(1),
                    swap_mask: random(1),
                }
            }
        };
        if !widths.contains(&width) {
            assert_eq!(
                all[0].lane.atomic(&at, &atomic, Token::default()),
                Sent::Invalid
            );
            continue;
        }
        let old = all[0].complete(|lane, token| lane.atomic(&at, &atomic, token));
        assert_eq!(old, bytes(value)[..width], "{atomic:x?}");
        value = by_bits(&atomic, value);
        assert_eq!(
            all[1].memory().take(32).view().to_vec(),
            bytes(value),
            "{atomic:x?}"
        );
    }
    assert_eq!(
        double::count("raw_masked") - before,
        40 * widths.len() as u64
    );
}

#[test]
#[ignore = "needs the mlx5 double"]
fn masked_atomics_follow_a_bit_by_bit_model_in_either_reply_order() {
    double::alone(|| {
        for big_endian in [0, 1] {
            double::set("MASKED_REPLY8_BE", big_endian);
            assert_masked_widths(&[8, 16, 32]);
        }
        assert_eq!(
            fact(&*driver("dc", &[]).unwrap(), "masked atomics"),
            "8, 16, 32 bytes"
        );
    });
}

#[test]
#[ignore = "needs the mlx5 double"]
fn a_width_whose_self_check_fails_is_not_offered() {
    let cases: [(_, _, &[usize]); 5] = [
        ("MASKED_WRONG", "16", &[8, 32]),
        ("MASKED_WIDTHS", "4,16", &[16]),
        ("MASKED_WIDTHS", "", &[]),
        ("MASKED_CARRY", "1", &[8]),
        ("MASKED_CARRY", "2", &[8]),
    ];
    for (name, value, widths) in cases {
        double::alone(|| {
            double::set(name, value);
            assert_masked_widths(widths);
        });
    }
}

#[test]
#[ignore = "needs the mlx5 double"]
fn a_device_that_fails_the_self_check_has_no_lane_and_says_why() {
    let cases = [
        ("NO_DC", 1, "cannot create a DC target"),
        ("NO_ATOMICS", 1, "no atomics"),
        ("FAIL_NTH", 2, "self-check of a put and a get"),
    ];
    for (name, value, reason) in cases {
        double::alone(|| {
            double::set("DEVICES", 1);
            double::set(name, value);
            let message = refusal("dc", &[]);
            assert!(
                message.contains("mlx5_0:1") && message.contains(reason),
                "{message}"
            );
            assert!(driver("rc_verbs", &[]).is_ok());
        });
    }
}

#[test]
#[ignore = "needs the mlx5 double"]
fn the_read_depth_is_the_most_that_the_device_takes() {
    for most in [16, 4] {
        double::alone(|| {
            double::set("MAX_DC_RD_ATOMIC", most);
            assert_eq!(
                fact(&*driver("dc", &[]).unwrap(), "read depth"),
                most.to_string()
            );
        });
    }
}

#[test]
#[ignore = "needs the mlx5 double"]
fn a_remote_port_is_resolved_once_and_only_when_it_is_used() {
    double::alone(|| {
        double::set("ROCE", 1);
        let mut all = open(1, &[]);
        double::set("HOST", 1);
        all.extend(open(10, &[("RC_RX_QUEUE_LEN", "8")]));
        let before = double::count("resolutions");
        for peer in 1..all.len() {
            let card = all[peer].card();
            all[0].connect(&card, 0);
        }
        assert_eq!(double::count("resolutions"), before);
        (1..all.len()).for_each(|peer| _ = link_to(&mut all, peer, 0));
        // Once in each direction.
        assert_eq!(double::count("resolutions"), before + 2);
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
