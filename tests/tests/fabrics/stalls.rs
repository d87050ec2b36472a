//! Peers that post no receives, because they compute or are stopped.

use rucx_tests::rdma::{Pair, Station, double, drive, driver};
use rucx_tests::wait_until;
use ucs::View;
use uct::{Header, Link, Sent};

/// A link from station 0, which has carried a frame.
fn link(all: &mut [Station], peer: usize, channel: u32) -> Link {
    let link = all[0].connect(&all[peer].card(), channel).link;
    let turn = |all: &mut [Station]| all[0].turn() + all[peer].turn();
    wait_until("room", || {
        (turn(all), all[0].offer(link, 0, 0)).1 == Sent::Done
    });
    wait_until("a frame", || {
        (turn(all), all[peer].heard.frames.pop_front()).1.is_some()
    });
    link
}

pub fn peers_that_compute_have_receives_for_every_sender(lane: &str) {
    const SENDERS: u32 = 40;
    double::alone(|| {
        double::set("DEVICES", 1);
        let driver = driver(lane, &[]).unwrap();
        let mut all = [(); 2].map(|()| Station::open(&*driver, 8).unwrap());
        let alone = double::count("pinned");
        let links = Vec::from_iter((0..SENDERS).map(|channel| link(&mut all, 1, channel)));
        for &link in &links {
            (1..64).for_each(|number| {
                all[0].until("room", |it| {
                    (it.offer(link, number, 256) == Sent::Done).then_some(())
                })
            });
            all[0].until("delivery", |it| it.lane.is_delivered(link).then_some(()));
        }
        assert_eq!(double::count("rnr_naks"), 0);
        assert!(alone < 8 << 20, "two lanes with no peer lock {alone} bytes");
        drive(&mut all, "the frames", |all| {
            (all[1].heard.frames.len() == 63 * links.len()).then_some(())
        });
    });
}

pub fn a_crowd_of_stalled_peers_does_not_hold_up_a_healthy_one(lane: &str) {
    const STALLED: usize = 48;
    double::alone(|| {
        double::set("DEVICES", 1);
        let few = [("RC_TX_CQ_LEN", "512"), ("DC_MLX5_NUM_DCI", "8")];
        let small = [
            ("RC_RX_QUEUE_LEN", "64"),
            ("RC_TX_CQ_LEN", "16"),
            ("RC_RNR_TIMEOUT", "40ms"),
        ];
        let [ours, theirs] = [&few[..], &small].map(|changes| driver(lane, changes).unwrap());
        let mut all = vec![Station::open(&*ours, 8).unwrap()];
        all.extend((0..9).map(|_| Station::open(&*theirs, 8).unwrap()));
        // Six links together have more credits than a peer has receives.
        let stalled =
            Vec::from_iter((0..2 * STALLED).map(|at| link(&mut all, 2 + at % 8, at as u32)));
        let (healthy, mut sent) = (link(&mut all, 1, 0), 0);
        for number in 0..200 {
            drive(&mut all[..2], "room for the healthy peer", |all| {
                sent += stalled
                    .iter()
                    .filter(|&&link| all[0].offer(link, 1, 4000) == Sent::Done)
                    .count();
                (all[0].offer(healthy, number, 4000) == Sent::Done).then_some(())
            });
            drive(&mut all[..2], "its frame", |all| {
                all[1].heard.frames.pop_front()
            });
        }
        let waiting = stalled
            .iter()
            .filter(|&&link| !all[0].lane.is_delivered(link))
            .count();
        assert!(waiting >= STALLED, "only {waiting} links have stalled");
        drive(&mut all, "the backlog", |all| {
            (all.iter().map(|it| it.heard.frames.len()).sum::<usize>() == sent).then_some(())
        });
    });
}

pub fn a_forced_close_ends_though_a_stalled_peer_has_its_buffer(lane: &str) {
    double::alone(|| {
        ucp::raw::promise_unmaps(true);
        let pair = Pair::new(lane, &[("PEER_TIMEOUT", "1s"), ("RC_RX_QUEUE_LEN", "4")]);
        let other = pair.workers[0].context().worker().unwrap();
        let filler = other.connect(pair.workers[1].address()).unwrap();
        let mut first = filler.start_send(2, vec![0]);
        pair.until("a link", || {
            (other.progress(), first.is_done()).1 && pair.workers[1].probe(2).is_some()
        });
        pair.check(8);
        // The peer makes no more progress, and both links together have more credits than it has receives.
        let start = |_| [&filler, &pair.endpoint].map(|it| it.start_send(3, vec![0; 4096]));
        let mut sends = Vec::from_iter((0..4).map(start));
        wait_until("the stall", || {
            (other.progress(), double::count("rnr_naks")).1 > 3
        });
        pair.endpoint.clone().force_close();
        assert!(sends.iter_mut().all(|[_, ours]| ours.is_done()));
        pair.until("the rest", || (other.progress(), sends[3][0].is_done()).1);
    });
}

pub fn a_put_keeps_its_notification_when_a_port_has_few_requests_left(lane: &str) {
    double::alone(|| {
        double::set("DEVICES", 1);
        let driver = driver(lane, &[("RC_TX_CQ_LEN", "4")]).unwrap();
        let mut all = [(); 2].map(|()| Station::open(&*driver, 8).unwrap());
        let [other, _] = [0, 1].map(|channel| link(&mut all, 1, channel));
        let to = all[0].connect(&all[1].card(), 1);
        for outstanding in 0..3 {
            (0..2).for_each(|at| all[0].settle([other, to.link][at], 0));
            double::set("HOLD", 1);
            for _ in 0..outstanding {
                _ = all[0].insist(|lane| lane.send_short(other, &Header::new(0, []), View::EMPTY));
            }
            _ = all[0].insist(|lane| lane.put_short(&to, [7; 8][..].into(), Some(outstanding)));
            double::set("HOLD", 0);
            drive(&mut all, "the notification", |all| {
                all[1].heard.notifications.pop()
            });
        }
    });
}
