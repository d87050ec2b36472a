//! The `tcp` lane in a process that is crowded, out of descriptors, or has forked.

use crate::network::TCP;
use crate::side::{Form, Side};
use rucx_tests::Ranks;
use std::fs::File;
use std::time::Duration;
use ucs::ErrorKind;
use uct::{Armed, Header, Link, Sent};

fn with_descriptors(limit: usize, body: impl Fn(Side<'_>) + Sync) {
    let words = ["prlimit".into(), format!("--nofile={limit}:")];
    let ranks = Ranks::new(2).wrap(0, &words).wrap(1, &words);
    ranks.run(|rank| body(Side::open(&TCP, rank)));
}

fn hoard() -> Vec<File> {
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

fn dial(side: &mut Side<'_>, channel: u32) -> Link {
    let link = side.connect(1, channel);
    let (sent, _) = side.offer(link, Form::Short, &Header::new(0, []), &[]);
    assert_eq!(sent, Sent::NoRoom);
    link
}

#[test]
fn a_burst_of_a_thousand_dials_is_admitted_and_leaves_no_descriptor_behind() {
    with_descriptors(2000, |mut side| {
        let open = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let before = open();
        let count = if side.is_sender() { 1000 } else { 0 };
        let links: Vec<_> = (0..count).map(|channel| dial(&mut side, channel)).collect();
        side.rank.barrier();
        for link in links {
            side.say(link, 1);
            side.disconnect(link);
        }
        if side.is_receiver() {
            let all_gone = |side: &mut Side<'_>| (side.log.downs.len() == 1000).then_some(());
            side.drive("every link to come and go", all_gone);
            assert_eq!(side.log.frames.len(), 1000);
        }
        assert_eq!(open(), before);
        side.rank.barrier();
    });
}

#[test]
fn a_dialler_out_of_descriptors_names_the_limit_and_recovers() {
    with_descriptors(64, |mut side| {
        if side.is_sender() {
            let (_hoard, link) = (hoard(), dial(&mut side, 0));
            let cause = side.await_down(link);
            assert_eq!(cause.kind(), ErrorKind::Exhausted);
            assert!(cause.to_string().contains("ulimit -n"), "{cause}");
        }
        side.link_up(0);
    });
}

#[test]
fn an_acceptor_out_of_descriptors_sleeps_and_recovers() {
    with_descriptors(64, |mut side| {
        let hoard = side.is_receiver().then(hoard);
        side.rank.barrier();
        if side.is_receiver() {
            side.drive("a pause", |side| {
                matches!(side.lane.arm(), Armed::For(_)).then_some(())
            });
            assert!(!side.is_readable(Duration::ZERO) && side.log.ups.is_empty());
        }
        drop(hoard);
        side.link_up(0);
    });
}

#[test]
fn a_forked_child_does_not_keep_a_link_alive() {
    TCP.run(2, |mut side| {
        let (link, rank) = (side.link_up(0), side.rank);
        rank.barrier();
        if side.is_receiver() {
            assert_eq!(side.await_down(link).kind(), ErrorKind::PeerFailed);
            return rank.barrier();
        }
        // SAFETY: the child makes only system calls, and ends with its parent at the latest.
        let child = unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                libc::sleep(100);
                libc::_exit(0);
            }
            child
        };
        assert!(child > 0);
        drop(side);
        rank.barrier();
        // SAFETY: the call takes no pointer, and the process is our child.
        unsafe { libc::kill(child, libc::SIGKILL) };
    });
}
