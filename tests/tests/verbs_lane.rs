//! What is particular to `rc_verbs`. `devices` needs any two RDMA devices that reach each other,
//! `soft_roce` the machine of `tests/rdma-vm`, and `on_the_double` the mlx5 double.
#![cfg(any(feature = "verbs", feature = "verbs-dlopen"))]

use rucx_tests::rdma::{Station, double, drive, driver, fact, limit_locked_memory, refusal};
use rucx_tests::{CountingAllocator, Rank, Ranks, assert_pattern, pattern};
use ucs::ErrorKind;
use uct::{Atomic, Sent, Target};

const DEPTH_4: &[(&str, &str)] = &[
    ("RC_TX_QUEUE_LEN", "4"),
    ("RC_RX_QUEUE_LEN", "4"),
    ("RC_TX_CQ_LEN", "4"),
];

const ONE_RAIL: (&str, &str) = ("MAX_RNDV_RAILS", "1");

fn open(changes: &[(&str, &str)], size: usize) -> Station {
    let changes = [&[ONE_RAIL], changes].concat();
    Station::open(&*driver("rc_verbs", &changes).unwrap(), size).unwrap()
}

/// Every rank's memory, as this station reaches it.
fn meet(rank: &Rank, station: &mut Station) -> Vec<Target> {
    let cards = rank.all_gather(&station.card());
    cards.iter().map(|card| station.connect(card, 0)).collect()
}

fn at(peer: Target, offset: usize) -> Target {
    Target {
        address: peer.address + offset as u64,
        ..peer
    }
}

/// Two ranks do all there is to each other at once, in one page of memory.
fn exchange(rank: &Rank, mut station: Station, rails: usize) {
    const ROUNDS: u64 = 60;
    let peer = meet(rank, &mut station)[1 - rank.id()];
    for round in 0..ROUNDS {
        let len = [0, 8, 300, 8192][round as usize % 4];
        station.until("room", |it| {
            (it.offer(peer.link, round, len) == Sent::Done).then_some(())
        });
        assert_eq!(station.lane.rails(peer.link), rails);
        let (to, data) = (
            Target {
                rail: round as usize % rails,
                ..at(peer, 8)
            },
            pattern(round, 2048),
        );
        let _ = station.insist(|lane| lane.put_bcopy(&to, data[..].into(), Some(round as u32)));
        for _ in 0..9 {
            let _ = station.insist(|lane| lane.put_short(&to, data[..8].into(), None));
        }
        station.settle(peer.link, 0);
        assert_eq!(
            station.complete(|lane, token| lane.get_bcopy(&to, 2048, token)),
            data
        );
        let old = station.complete(|lane, token| lane.atomic(&peer, &Atomic::Add(1), token));
        assert_eq!(old, round.to_ne_bytes());
    }
    let all = |it: &mut Station| {
        it.heard.frames.len() + it.heard.notifications.len() == 2 * ROUNDS as usize
    };
    station.until("the peer's frames", |it| all(it).then_some(()));
    assert!(
        station
            .heard
            .frames
            .iter()
            .map(|frame| frame.1)
            .eq(0..ROUNDS)
    );
    station.heard.notifications.sort_unstable();
    assert!(
        station
            .heard
            .notifications
            .iter()
            .copied()
            .eq(0..ROUNDS as u32)
    );
    rank.barrier_with(|| station.turn());
    assert_pattern(
        ROUNDS - 1,
        &station.memory().skip(8).take(2048).view().to_vec(),
    );
}

mod devices {
    use super::*;

    /// Each rank takes these of the machine's two devices, in this order.
    fn exchange_between(choices: [&[usize]; 2]) {
        Ranks::new(2).run(|rank| {
            let all = driver("rc_verbs", &[("MAX_RMA_RAILS", "4")])
                .unwrap()
                .devices();
            assert!(all.len() >= 2, "two RDMA devices are needed: {all:?}");
            let names: Vec<_> = choices[rank.id()]
                .iter()
                .map(|&index| all[index].name.as_str())
                .collect();
            let driver = driver(
                "rc_verbs",
                &[("NET_DEVICES", &names.join(",")), ("MAX_RMA_RAILS", "2")],
            )
            .unwrap();
            assert!(
                driver
                    .devices()
                    .iter()
                    .map(|device| &device.name)
                    .eq(&names)
            );
            let rails = choices[0].len().min(choices[1].len());
            exchange(rank, Station::open(&*driver, 4096).unwrap(), rails);
        });
    }

    #[test]
    #[ignore = "needs RDMA devices"]
    fn peers_share_one_device() {
        exchange_between([&[0], &[0]]);
    }

    #[test]
    #[ignore = "needs RDMA devices"]
    fn peers_use_different_devices() {
        exchange_between([&[0], &[1]]);
    }

    #[test]
    #[ignore = "needs RDMA devices"]
    fn two_rails_cross_over() {
        exchange_between([&[0, 1], &[1, 0]]);
    }

    #[test]
    #[ignore = "needs RDMA devices"]
    fn two_devices_against_one_make_one_rail() {
        exchange_between([&[0, 1], &[1]]);
    }

    #[test]
    #[ignore = "needs RDMA devices"]
    fn queues_of_depth_4_are_enough() {
        Ranks::new(2).run(|rank| exchange(rank, open(DEPTH_4, 4096), 1));
    }

    #[test]
    #[ignore = "needs RDMA devices"]
    fn a_device_that_is_not_there_is_refused_with_those_that_are() {
        let present = driver("rc_verbs", &[]).unwrap().devices().remove(0).name;
        let message = refusal("rc_verbs", &[("NET_DEVICES", "absent*")]);
        assert!(
            message.contains("UCX_NET_DEVICES") && message.contains(&present),
            "{message}"
        );
    }

    #[test]
    #[ignore = "needs RDMA devices"]
    fn twenty_mebibytes_go_there_and_back_in_the_largest_pieces() {
        const SIZE: usize = 20 << 20;
        Ranks::new(2)
            .env_all("MLX5_DOUBLE_MAX_MSG_SZ", "8388608")
            .run(|rank| {
                let mut station = open(&[], SIZE);
                let peer = meet(rank, &mut station)[1];
                let data = pattern(7, SIZE);
                if rank.id() == 0 {
                    station.memory().copy_from(data[..].into());
                    for put in [true, false] {
                        let pieces = station.transfer(put, peer, 0, SIZE);
                        station.settle(peer.link, pieces);
                        if put {
                            station.memory().copy_from(vec![0; SIZE][..].into());
                        }
                    }
                } else {
                    station.until("the link", |it| {
                        (it.offer(uct::Link(0), 0, 0) == Sent::Done).then_some(())
                    });
                }
                rank.barrier();
                assert!(station.memory().view().to_vec() == data);
            });
    }

    #[test]
    #[ignore = "needs RDMA devices"]
    fn the_owner_and_a_peer_lose_no_update_of_one_word() {
        Ranks::new(2).run(|rank| {
            let mut station = open(&[], 8);
            let word = meet(rank, &mut station)[0];
            for _ in 0..200 {
                let _ =
                    station.insist(|lane| lane.atomic(&word, &Atomic::Add(1), Default::default()));
            }
            station.settle(word.link, 200);
            rank.barrier_with(|| station.turn());
            let total = station.complete(|lane, token| lane.get_bcopy(&word, 8, token));
            assert_eq!(total, 400u64.to_ne_bytes());
            rank.barrier();
        });
    }

    /// Rank 0 has links to ranks 1 and 2. It `breaks` the first, and the second must go on.
    fn one_link_fails(kind: ErrorKind, breaks: impl Fn(&Rank, &mut Station, Target) + Sync) {
        Ranks::new(3).run(|rank| {
            let mut station = open(&[], 1 << 20);
            let peers = meet(rank, &mut station);
            if rank.id() == 0 {
                for peer in &peers[1..] {
                    station.complete(|lane, token| lane.get_bcopy(peer, 8, token));
                }
                breaks(rank, &mut station, peers[1]);
                let (link, cause) = station.until("the failure", |it| it.heard.downs.pop());
                assert_eq!((link, cause.kind()), (peers[1].link, kind), "{cause}");
                station.heard.completions.clear();
                let pieces = station.transfer(false, peers[2], 0, 1 << 16);
                station.settle(peers[2].link, pieces);
            }
            rank.barrier_with(|| station.turn());
            assert_eq!(station.heard.completions.len(), 0);
        });
    }

    #[test]
    #[ignore = "needs RDMA devices"]
    fn a_peer_killed_in_the_middle_of_gets_fails_only_its_link() {
        one_link_fails(ErrorKind::PeerFailed, |rank, station, peer| {
            (0..4).for_each(|_| _ = station.transfer(false, peer, 0, 1 << 20));
            rank.kill(1);
        });
    }

    #[test]
    #[ignore = "needs RDMA devices"]
    fn a_bad_key_fails_only_its_link() {
        one_link_fails(ErrorKind::StaleKey, |_, station, mut peer| {
            double::expect_refusals();
            peer.key.rails = peer.key.rails.map(|key| key ^ 0x10_0000);
            station.transfer(true, peer, 0, 4096);
        });
    }

    #[test]
    #[ignore = "needs RDMA devices"]
    fn an_old_key_does_not_open_a_new_registration_of_the_same_memory() {
        Ranks::new(1).run(|_| old_key_is_refused());
    }

    fn old_key_is_refused() {
        double::expect_refusals();
        let driver = driver("rc_verbs", &[]).unwrap();
        let mut all = [(); 2].map(|()| Station::open(&*driver, 4096).unwrap());
        let card = all[1].card();
        all[1].register_anew(&*driver).unwrap();
        let stale = all[0].connect(&card, 0);
        drive(&mut all, "room", |all| {
            (all[0].lane.put_short(&stale, [1][..].into(), None) == Sent::Done).then_some(())
        });
        let (_, cause) = drive(&mut all, "the refusal", |all| {
            assert_eq!(all[1].memory().view().take(1).to_vec(), [0]);
            all[0].heard.downs.pop()
        });
        assert_eq!(cause.kind(), ErrorKind::StaleKey);
    }

    #[test]
    #[ignore = "needs RDMA devices"]
    fn with_64_kib_of_locked_memory_the_lane_works_and_more_is_refused_by_name() {
        Ranks::new(2)
            .env_all("MLX5_DOUBLE_MEMLOCK", "65536")
            .run(|rank| {
                limit_locked_memory(64 << 10);
                let driver = driver("rc_verbs", &[]).unwrap();
                let assert_refused = |size| {
                    let cause = Station::open(&*driver, size).err().unwrap();
                    assert!(
                        cause.kind() == ErrorKind::Exhausted
                            && cause.to_string().contains("ulimit -l"),
                        "{cause:?}"
                    );
                };
                assert_refused(1 << 20);
                let station = Station::open(&*driver, 4096).unwrap();
                assert_refused(4096);
                exchange(rank, station, 1);
            });
    }

    #[test]
    #[ignore = "needs RDMA devices"]
    fn links_that_end_under_fire_lose_no_receive_buffer() {
        let mut pair = [(); 2].map(|()| open(DEPTH_4, 8));
        for round in 0..20 {
            let link = pair[0].connect(&pair[1].card(), 0).link;
            drive(&mut pair, "a frame", |pair| {
                let _ = pair[0].offer(link, round, 8192);
                pair[1]
                    .heard
                    .frames
                    .pop_front()
                    .filter(|frame| frame.1 == round)
            });
            let _ = pair[0].offer(link, round, 8192);
            let theirs = pair[1].heard.ups.pop().unwrap();
            pair[1].lane.disconnect(theirs);
            drive(&mut pair, "the end", |pair| pair[0].heard.downs.pop());
        }
    }
}

mod soft_roce {
    use super::*;

    #[test]
    #[ignore = "needs the Soft-RoCE machine"]
    fn the_listing_names_the_port_and_its_ipv4_gid() {
        let chosen = driver("rc_verbs", &[("NODE_LOCAL_ID", "0")]).unwrap();
        assert_eq!(
            chosen
                .devices()
                .iter()
                .map(|device| &device.name)
                .collect::<Vec<_>>(),
            ["rxe0:1", "rxe1:1"]
        );
        assert_eq!(fact(&*chosen, "link layer"), "Ethernet");
        assert_eq!(fact(&*chosen, "GID"), "192.0.2.1 (index 1, RoCE v2)");
        assert!(
            fact(&*chosen, "speed").ends_with(" Gb/s") && !fact(&*chosen, "NUMA node").is_empty()
        );
    }

    #[test]
    #[ignore = "needs the Soft-RoCE machine"]
    fn a_link_local_gid_can_be_asked_for_but_does_not_reach_ipv4() {
        const LINK_LOCAL: &[(&str, &str)] = &[("IB_GID_INDEX", "0")];
        let (mut ours, theirs) = (open(LINK_LOCAL, 8), open(&[], 8));
        let cause = ours
            .lane
            .connect(&theirs.identity, &theirs.lane.address(), 0)
            .unwrap_err();
        assert!(cause.to_string().contains("UCX_IB_GID_INDEX"), "{cause}");
        Ranks::new(2).run(|rank| exchange(rank, open(LINK_LOCAL, 4096), 1));
    }

    #[test]
    #[ignore = "needs the Soft-RoCE machine"]
    fn dc_says_why_it_is_unavailable() {
        let message = refusal("dc", &[]);
        assert!(
            message.contains("rxe0:1") && message.contains("not an mlx5 device"),
            "{message}"
        );
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

mod on_the_double {
    use super::*;

    /// Station 0, and its links to each of the others, which are ready.
    fn star(changes: &[(&str, &str)], others: usize) -> (Vec<Station>, Vec<Target>) {
        double::set("DEVICES", 1);
        let driver = driver("rc_verbs", changes).unwrap();
        let mut all: Vec<_> = (0..=others)
            .map(|_| Station::open(&*driver, 4096).unwrap())
            .collect();
        let cards: Vec<_> = all[1..].iter().map(Station::card).collect();
        let peers: Vec<_> = cards.iter().map(|card| all[0].connect(card, 0)).collect();
        for peer in &peers {
            drive(&mut all, "a link", |all| {
                (all[0].lane.put_short(peer, [][..].into(), None) == Sent::Done).then_some(())
            });
        }
        (all, peers)
    }

    /// Checks the work behind many short puts.
    fn assert_cheap_puts(station: &mut Station, peer: Target) {
        const PUTS: u64 = 4000;
        let read = || ["requests", "writes", "inlined", "signalled"].map(double::count);
        let (before, mut allocations) = (read(), 0);
        for number in 0..PUTS {
            let _ = station.insist(|lane| {
                let start = rucx_tests::allocations();
                let sent = lane.put_short(&peer, number.to_ne_bytes()[..].into(), None);
                allocations += rucx_tests::allocations() - start;
                sent
            });
        }
        let after = read();
        let [posts, writes, inlined, signalled] = std::array::from_fn(|at| after[at] - before[at]);
        assert_eq!((posts, writes, inlined, allocations), (PUTS, PUTS, PUTS, 0));
        assert!(signalled * 16 <= PUTS, "{signalled} were signalled");
        station.settle(peer.link, 0);
    }

    #[test]
    #[ignore = "needs the mlx5 double"]
    fn a_short_put_is_one_inline_post_that_is_seldom_signalled_and_allocates_nothing() {
        double::alone(|| {
            let (mut all, peers) = star(&[], 1);
            assert_cheap_puts(&mut all[0], peers[0]);
            assert_eq!(
                all[1].memory().take(8).view().to_vec(),
                3999u64.to_ne_bytes()
            );
        });
    }

    #[test]
    #[ignore = "needs the mlx5 double"]
    fn idle_links_give_back_the_completion_credits_of_their_silent_puts() {
        double::alone(|| {
            let (mut all, peers) = star(&[("RC_TX_CQ_LEN", "512"), ("RC_RX_QUEUE_LEN", "4")], 12);
            for peer in peers.iter().cycle().take(12 * 20) {
                let _ = all[0].insist(|lane| lane.put_short(peer, [1][..].into(), None));
            }
            all[0].until("the silent puts to be followed up", |_| {
                (double::count("reads") > 0).then_some(())
            });
        });
    }

    #[test]
    #[ignore = "needs the mlx5 double"]
    fn links_that_have_come_one_by_one_and_gone_quiet_leave_the_next_its_credits() {
        double::alone(|| {
            let (mut all, _) = star(&[("RC_TX_CQ_LEN", "1024")], 1);
            let card = all[1].card();
            let peers = (1..=120).map(|channel| {
                let peer = all[0].connect(&card, channel);
                drive(&mut all, "a link", |all| {
                    (all[0].lane.put_short(&peer, [1][..].into(), None) == Sent::Done).then_some(())
                });
                peer
            });
            let last = peers.last().unwrap();
            for _ in 0..2000 {
                let _ = all[0].insist(|lane| lane.put_short(&last, [1][..].into(), None));
            }
            all[0].settle(last.link, 0);
            assert_cheap_puts(&mut all[0], last);
        });
    }

    #[test]
    #[ignore = "needs the mlx5 double"]
    fn peers_that_stop_receiving_do_not_hold_up_another() {
        double::alone(|| {
            let mut all = [(); 4].map(|()| open(&[("RC_RX_QUEUE_LEN", "256")], 8));
            // Many links together have more credits than a peer has receive buffers.
            let mut links = Vec::new();
            for (peer, channel) in (1..4).flat_map(|peer| {
                (0..if peer == 3 { 1 } else { 5 }).map(move |channel| (peer, channel))
            }) {
                let link = all[0].connect(&all[peer].card(), channel).link;
                drive(&mut all, "a link", |all| {
                    (all[0].offer(link, 0, 0) == Sent::Done).then_some(())
                });
                links.push(link);
            }
            let (good, [sender, _, _, receiver]) = (links.pop().unwrap(), &mut all);
            sender.until("the stalled peers to refuse", |sender| {
                links
                    .iter()
                    .for_each(|&link| _ = sender.offer(link, 0, 4000));
                (double::count("rnr_naks") > 20).then_some(())
            });
            for number in 0..300 {
                sender.until("room", |sender| {
                    receiver.turn();
                    links
                        .iter()
                        .for_each(|&link| _ = sender.offer(link, 0, 4000));
                    (sender.offer(good, number, 4000) == Sent::Done).then_some(())
                });
            }
            links.into_iter().for_each(|link| {
                drive(&mut all, "delivery", |all| {
                    all[0].lane.is_delivered(link).then_some(())
                })
            });
        });
    }

    #[test]
    #[ignore = "needs the mlx5 double"]
    fn queue_pairs_are_made_on_first_use_and_go_with_their_link() {
        double::alone(|| {
            let (mut all, peers) = star(&[], 3);
            let card = all[1].card();
            all[0].connect(&card, 1);
            assert_eq!(double::count("rc_qps"), 6);
            peers
                .iter()
                .for_each(|peer| all[0].lane.disconnect(peer.link));
            drive(&mut all, "the queue pairs to go", |_| {
                (double::count("rc_qps") == 0).then_some(())
            });
            assert!(all[1..].iter().all(|peer| peer.heard.downs.len() == 1));
        });
    }

    #[test]
    #[ignore = "needs the mlx5 double"]
    fn the_deepest_send_queue_is_cut_to_what_the_device_holds() {
        double::alone(|| {
            let (all, _) = star(&[("RC_TX_QUEUE_LEN", "16384")], 1);
            assert_eq!(all[0].lane.caps().put.short, 400);
        });
    }

    #[test]
    #[ignore = "needs the mlx5 double"]
    fn a_device_without_atomics_still_puts() {
        double::alone(|| {
            double::set("NO_ATOMICS", 1);
            // Its requests are shorter, so that this depth would fit a smaller ring.
            let (mut all, peers) = star(&[("RC_TX_QUEUE_LEN", "130")], 1);
            assert_eq!(
                all[0]
                    .lane
                    .atomic(&peers[0], &Atomic::Add(1), Default::default()),
                Sent::Invalid
            );
            assert_cheap_puts(&mut all[0], peers[0]);
        });
    }

    #[test]
    #[ignore = "needs the mlx5 double"]
    fn infiniband_does_not_reach_ethernet() {
        double::alone(|| {
            let mut infiniband = open(&[], 8);
            double::set("ROCE", 1);
            let ethernet = open(&[], 8);
            let refused = infiniband
                .lane
                .connect(&ethernet.identity, &ethernet.lane.address(), 0);
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unreachable);
        });
    }
}
