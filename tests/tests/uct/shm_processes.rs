//! The `shm` lane under limits and in namespaces. These belong to a whole process, so each test runs in a new one.

use crate::heard::assert_says;
use crate::shm::{CHUNK, Worker};
use rucx_tests::{Ranks, wait_until};
use std::fs::File;
use ucs::ErrorKind::{Exhausted, PermissionDenied};
use uct::Armed;

impl Worker {
    /// Checks that it waits on a timer, with nothing to make it spin.
    #[track_caller]
    fn assert_waits(&mut self) {
        self.turn();
        assert!(matches!(self.lane.arm(), Armed::For(_)) && !self.is_readable());
    }
}

fn alone(test: fn()) {
    Ranks::new(1).run(|_| test());
}

/// Sets a soft limit, or with none lifts it as far as it goes.
fn set_limit(resource: libc::__rlimit_resource_t, soft: Option<u64>) {
    // SAFETY: zeroes are a valid `rlimit`, and both calls are given a whole one.
    unsafe {
        let mut limit = std::mem::zeroed();
        assert_eq!(libc::getrlimit(resource, &mut limit), 0);
        limit.rlim_cur = soft.unwrap_or(limit.rlim_max);
        assert_eq!(libc::setrlimit(resource, &limit), 0);
    }
}

/// Takes every descriptor that is left.
fn hoard() -> Vec<File> {
    set_limit(libc::RLIMIT_NOFILE, Some(128));
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

/// Leaves no room for a new mapping the size of a pool.
fn limit_memory() {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
    let pages: usize = statm.split(' ').next().unwrap().parse().unwrap();
    let used = pages * ucs::memory::page_size();
    set_limit(libc::RLIMIT_AS, Some(used as u64 + (1 << 20)));
}

#[test]
fn a_dial_waits_while_there_is_no_descriptor_to_accept_it() {
    alone(|| {
        let (mut a, mut b, link) = Worker::dialled();
        a.send(link, 0, CHUNK);
        drop(a);
        let hoard = hoard();
        b.assert_waits();
        drop(hoard);
        wait_until("the other side", || b.turn().order == "ufd");
    });
}

#[test]
fn a_lasting_lack_of_descriptors_is_named_and_then_forgotten() {
    alone(|| {
        let (mut a, mut b, _) = Worker::dialled();
        let hoard = hoard();
        let cause = a.lane.connect(&b.me, &b.lane.address(), 1).unwrap_err();
        assert_says(&cause, Exhausted, "ulimit -n");
        b.assert_waits();
        wait_until("the other side", || {
            b.turn().order.is_empty() && a.is_readable()
        });
        assert_says(&a.cause(), Exhausted, "ulimit -n");
        drop(hoard);
        let link = a.connect(&b, 0);
        a.send(link, 0, 8);
        wait_until("the other side", || b.turn().order == "uf");
    });
}

#[test]
fn a_link_carries_every_size_with_no_descriptor_to_spare() {
    alone(|| {
        let (mut a, mut b, link) = Worker::dialled();
        b.turn();
        let _hoard = hoard();
        a.send(link, 0, 8);
        a.send(link, 1, CHUNK);
        wait_until("the other side", || b.turn().order == "uff");
    });
}

#[test]
fn a_frame_waits_while_its_pool_cannot_be_mapped() {
    alone(|| {
        let (mut a, mut b, link) = Worker::dialled();
        a.send(link, 0, CHUNK);
        limit_memory();
        b.assert_waits();
        set_limit(libc::RLIMIT_AS, None);
        wait_until("the other side", || b.turn().order == "uf");
    });
}

#[test]
fn a_lasting_lack_of_memory_is_named_on_both_sides() {
    alone(|| {
        let (mut a, mut b, link) = Worker::dialled();
        a.send(link, 0, CHUNK);
        limit_memory();
        assert_says(&b.cause(), Exhausted, "ulimit -v");
        assert_says(&a.cause(), Exhausted, "ulimit -v");
    });
}

/// The open descriptors, the lane's mappings, and the KiB of those that are resident.
fn footprint() -> (usize, usize, usize) {
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let resident = |map: &str| {
        let mut words = map.split_whitespace().skip_while(|&word| word != "Rss:");
        words.nth(1).unwrap().parse::<usize>().unwrap()
    };
    let ours = maps.split("/memfd:rucx-").skip(1);
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().count();
    (descriptors, ours.clone().count(), ours.map(resident).sum())
}

#[test]
fn a_link_costs_a_descriptor_and_a_page_on_each_side_and_gives_them_back() {
    alone(|| {
        let (mut a, mut b) = (Worker::new(), Worker::new());
        a.fall_asleep();
        b.fall_asleep();
        let before = footprint();
        let links: Vec<_> = (0..50).map(|channel| a.connect(&b, channel)).collect();
        b.turn();
        links.iter().for_each(|&link| a.send(link, 0, 8));
        b.fall_asleep();
        a.fall_asleep();
        let (descriptors, _, resident) = footprint();
        assert_eq!((b.heard.frames.len(), descriptors - before.0), (50, 100));
        assert_eq!(resident - before.2, 100 * ucs::memory::page_size() / 1024);
        links.iter().for_each(|&link| a.lane.disconnect(link));
        wait_until("the other side", || b.turn().downs.len() == 50);
        assert_eq!(footprint(), before);
    });
}

#[test]
#[ignore = "needs root"]
fn a_user_without_an_id_in_the_namespace_is_not_trusted() {
    Ranks::new(1).wrap(0, ["unshare", "--user"]).run(|_| {
        let (mut a, b) = (Worker::new(), Worker::new());
        let cause = a.lane.connect(&b.me, &b.lane.address(), 0).unwrap_err();
        assert_says(&cause, PermissionDenied, "no id in this user namespace");
    });
}
