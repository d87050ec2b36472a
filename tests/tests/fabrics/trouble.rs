//! Ports that go down, queues that fail, and memory that is short.

use crate::warnings;
use rucx_tests::rdma::{Pair, double};
use rucx_tests::{Ranks, assert_pattern, pattern};
use std::time::{Duration, Instant};

pub fn a_port_flap_loses_nothing_and_a_long_one_is_named(lane: &str) {
    double::alone(|| {
        let pairs = [&[][..], &[("RC_TIMEOUT", "10ms")]].map(|changes| Pair::new(lane, changes));
        pairs.iter().for_each(|pair| pair.check(8));
        double::set("DOWN", 3);
        let mut sends = pairs
            .each_ref()
            .map(|it| it.endpoint.start_send(1, pattern(1, 100_000)));
        let (mut receive, start) = (
            pairs[0].workers[1].start_recv(1, vec![0; 100_000]),
            Instant::now(),
        );
        let text =
            warnings(|| pairs[0].until("a second", || start.elapsed() > Duration::from_secs(1)));
        assert!(
            text.contains("mlx5_0:1 has gone down") && !sends[0].is_done(),
            "{text}"
        );
        pairs[1].until("the failure", || sends[1].is_done());
        double::set("DOWN", 0);
        pairs[0].until("the message", || sends[0].is_done() && receive.is_done());
        assert_pattern(1, &receive.wait().1);
        let cause = pairs[1].endpoint.check().unwrap_err();
        assert!(cause.to_string().contains("has gone down"), "{cause}");
    });
}

pub fn a_failed_queue_ends_only_its_own_workers_links(lane: &str) {
    double::alone(|| {
        double::set("DEVICES", 1);
        let sound = Pair::new(lane, &[]);
        let doomed = Pair::of([1, 0].map(|side| sound.workers[side].context().worker().unwrap()));
        let back = doomed.workers[1]
            .connect(doomed.workers[0].address())
            .unwrap();
        [&sound, &doomed].iter().for_each(|pair| pair.check(8));
        double::set("CQ_ERROR", 1);
        doomed.until("the failure", || back.check().is_err());
        assert!(
            back.check()
                .unwrap_err()
                .to_string()
                .contains("a queue of this worker")
        );
        sound.check(100_000);
        double::set("DEVICE_FATAL", 1);
        sound.until("the device's failure", || sound.endpoint.check().is_err());
    });
}

pub fn a_lost_address_resolution_is_tried_again(lane: &str) {
    double::alone(|| {
        double::set("ROCE", 1);
        let pair = Pair::new(lane, &[]);
        double::set("FAIL_RESOLVE", 2);
        pair.check(8);
    });
}

pub fn a_queue_pair_that_does_not_fit_is_made_smaller(lane: &str) {
    double::alone(|| {
        double::set("DEVICES", 1);
        let pair = Pair::new(lane, &[]);
        double::set("MEMLOCK", double::count("pinned") + (48 << 10));
        (0..300).for_each(|_| pair.check(8));
        pair.check(100_000);
    });
}

pub fn the_root_of_a_user_namespace_keeps_to_its_limit(lane: &str) {
    let container = ["prlimit", "--memlock=4194304", "unshare", "--map-root-user"];
    Ranks::new(1).wrap(0, container).run(|_| {
        let (worker, peer) = (Pair::worker(lane, &[]), Pair::worker(lane, &[]));
        let _links = Vec::from_iter(
            (0..40).map(|channel| worker.connect_channel(peer.address(), channel).unwrap()),
        );
        drop(peer);
        assert!(
            double::count("pinned") < 2 << 20,
            "{}",
            double::count("pinned")
        );
    });
}
