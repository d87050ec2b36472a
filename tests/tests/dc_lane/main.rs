//! What is particular to `dc`, on the mlx5 double.
#![cfg(any(feature = "verbs", feature = "verbs-dlopen"))]

mod device;
mod initiators;
mod keepalive;
mod sessions;

use rucx_tests::PATIENCE;
use rucx_tests::rdma::{Station, double, drive, driver};
use ucs::event::wait_readable;
use uct::{Armed, Sent, Target};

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
