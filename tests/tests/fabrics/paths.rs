//! When a lane works its queues directly, and what it does otherwise.

use rucx_tests::rdma::{Pair, Station, double, drive, driver, fact};
use ucp::{AtomicMode, AtomicOp, ErrorKind, RegionOptions};
use uct::{Driver, Sent};

const DIRECT: (&str, &str) = ("IB_MLX5_DIRECT", "y");
const VERBS: (&str, &str) = ("IB_MLX5_DIRECT", "n");

pub fn the_path_is_the_one_asked_for_and_the_listing_says_why(lane: &str) {
    double::alone(|| {
        let path = |changes: &[_]| fact(&*driver(lane, changes).unwrap(), "path");
        assert_eq!(path(&[VERBS]), "verbs (UCX_IB_MLX5_DIRECT=n)");
        let (direct, portable): (&[_], &[_]) = match lane {
            "dc" => (&["dc", "dc_x", "dc_mlx5"], &[]),
            _ => (
                &["rc", "rc_x", "rc_mlx5", "rc_verbs,rc_x", "^rc_verbs", "ud"],
                &["rc_verbs", "rc_v", "^rc_x", "ud_v"],
            ),
        };
        for name in direct.iter().chain(&["all", "ib"]) {
            assert_eq!(path(&[DIRECT, ("TLS", name)]), "direct", "{name}");
        }
        for name in portable {
            assert_eq!(
                path(&[DIRECT, ("TLS", name)]),
                format!("verbs (left out by UCX_TLS={name})")
            );
        }
    });
}

pub fn the_two_paths_talk_to_each_other(lane: &str) {
    double::alone(|| {
        for paths in [[DIRECT, VERBS], [VERBS, DIRECT]] {
            let pair = Pair::of(paths.map(|path| Pair::worker(lane, &[path])));
            (0..450)
                .chain([8192, 1 << 20])
                .for_each(|len| pair.check(len));
        }
    });
}

/// Sends a frame from the last station to the first.
fn assert_heard(all: &mut [Station]) {
    let (card, last) = (all[0].card(), all.len() - 1);
    let link = all[last].connect(&card, 0).link;
    drive(all, "room", |all| {
        (all[last].offer(link, 7, 100) == Sent::Done).then_some(())
    });
    assert_eq!(
        drive(all, "the frame", |all| all[0].heard.frames.pop_front()).1,
        7
    );
}

fn open(driver: &dyn Driver) -> Station {
    Station::open(driver, 8).unwrap()
}

pub fn a_direct_path_that_fails_its_self_check_gives_way_to_verbs(lane: &str) {
    double::alone(|| {
        double::set("DEVICES", 1);
        double::set("FAIL_NTH", 9);
        let driver = driver(lane, &[DIRECT]).unwrap();
        let path = fact(&*driver, "path");
        assert!(
            path.starts_with("verbs (no direct path on mlx5_0:1: the self-check of"),
            "{path}"
        );
        assert_heard(&mut [open(&*driver), open(&*driver)]);
    });
}

pub fn workers_beyond_the_devices_doorbells_take_verbs(lane: &str) {
    double::alone(|| {
        double::set("DEVICES", 1);
        double::set("DOORBELLS", 2);
        let driver = driver(lane, &[DIRECT, ("RC_RX_QUEUE_LEN", "4")]).unwrap();
        let mut all = [(); 6].map(|()| open(&*driver));
        // A worker that falls back has no masked atomics.
        let direct = all.each_ref().map(|it| it.lane.caps().masked_widths != 0);
        assert!(direct[0] && !direct[5], "{direct:?}");
        assert_heard(&mut all);
    });
}

pub fn a_word_atomic_is_one_request_if_both_devices_have_masked_ones(lane: &str) {
    double::alone(|| {
        for (served, masked) in [("8", true), ("", false)] {
            double::set("MASKED_WIDTHS", "8");
            let initiator = Pair::worker(lane, &[DIRECT]);
            double::set("MASKED_WIDTHS", served);
            let pair = Pair::of([initiator, Pair::worker(lane, &[DIRECT])]);
            let options = RegionOptions::default().atomics(AtomicMode::Device);
            let region = pair.workers[1].context().allocate_with(8, options).unwrap();
            let remote = pair.endpoint.unpack(&region.key()).unwrap();
            pair.check(8);
            let counts = || ["atomics", "raw_masked"].map(double::count);
            let (before, mut value) = (counts(), 0);
            let steps = [
                (AtomicOp::Add, 6u32, 6),
                (AtomicOp::Or, 9, 15),
                (AtomicOp::And, 13, 13),
                (AtomicOp::Xor, 7, 10),
                (AtomicOp::Swap, 3, 3),
            ];
            for (op, operand, next) in steps {
                assert_eq!(
                    remote.fetch(4, op, operand).unwrap(),
                    std::mem::replace(&mut value, next)
                );
            }
            let taken = [0, 1].map(|at| counts()[at] - before[at]);
            // A loop's first guess is zero.
            assert_eq!(taken, if masked { [5, 5] } else { [9, 0] });
            let asked = remote.masked_fetch_add(0, [0], [0]).map(drop);
            assert_eq!(
                asked.map_err(|it| it.kind()),
                masked.then_some(()).ok_or(ErrorKind::Unsupported)
            );
            pair.check(8);
        }
    });
}
