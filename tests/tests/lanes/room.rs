//! Reports of room. A sender here never retries unless it is told to, and the log fails on a
//! report that nobody asked for.

use crate::side::{Side, Subject};
use crate::sleep::fall_asleep;
use std::ops::Range;
use uct::{Link, Sent};

/// Offers fillers until the link is refused and promised a report, and returns how many it took.
/// Only the test lane withholds a promise now and then.
fn offer_until_refused(side: &mut Side<'_>, link: Link, numbers: Range<u64>) -> u64 {
    let (mut taken, mut withheld) = (numbers.start, 0);
    while taken < numbers.end && !side.log.awaiting.contains(&link) {
        match side.offer_filler(link, taken) {
            Sent::Done | Sent::Later => taken += 1,
            Sent::NoRoom if side.await_room(link) => assert!(side.await_room(link)),
            Sent::NoRoom => withheld += 1,
            Sent::Invalid => panic!("links down: {:?}", side.log.downs),
        }
        assert!(withheld < 1000, "the lane promises nothing");
    }
    taken
}

/// Fills a link whose peer does not poll, and leaves it awaiting room. Returns how many it took.
fn stall(side: &mut Side<'_>, link: Link) -> u64 {
    let taken = side.fill(link);
    let taken = offer_until_refused(side, link, taken..100_000);
    assert!(side.log.awaiting.contains(&link), "the lane never fills");
    taken
}

pub fn a_stream_that_retries_only_when_told_gets_through(subject: &Subject) {
    subject.linked(|side, link| {
        let (count, mut taken) = (subject.layout.scaled(5000) as u64, 0);
        if side.is_sender() {
            side.drive("room", |side| {
                taken = offer_until_refused(side, link, taken..count);
                (taken == count).then_some(())
            });
        }
        if side.is_receiver() {
            side.expect_fillers(link, count);
        }
    });
}

pub fn room_is_not_reported_for_a_link_that_has_ended(subject: &Subject) {
    subject.run(1, |mut side| {
        let link = side.connect(0, 0);
        side.say(link, 0);
        side.hear(link, 0);
        offer_until_refused(&mut side, link, 0..100_000);
        assert!(side.log.awaiting.contains(&link));
        side.disconnect(link);
        assert!(!side.lane.await_room(link) && !side.lane.await_room(Link(1000)));
        let successor = side.connect(0, 1);
        side.say(successor, 1);
        side.hear(successor, 1);
    });
}

pub fn a_sleeper_is_woken_for_each_report_from_the_first_dial_on(subject: &Subject) {
    subject.run(2, |mut side| {
        let (count, mut taken) = (subject.layout.scaled(5000) as u64, 0);
        if side.is_sender() {
            let link = side.connect(1, 0);
            side.sleep_until(|side| {
                taken = offer_until_refused(side, link, taken..count);
                (taken == count).then_some(())
            });
        } else {
            let link = side.until("a link", |log| log.ups.pop_front()).0;
            side.expect_fillers(link, count);
        }
        side.barrier();
    });
}

pub fn each_of_many_stalled_links_is_reported_when_its_peer_reads(subject: &Subject) {
    subject.run(2, |mut side| {
        let channels = 0..subject.layout.scaled(24) as u32;
        let links: Vec<_> = channels.map(|channel| side.link_up(channel)).collect();
        side.rank.barrier();
        if side.is_sender() {
            let taken = links.iter().map(|&link| stall(&mut side, link)).sum();
            fall_asleep(&mut side);
            side.tell(taken);
            side.sleep_until(|side| side.log.awaiting.is_empty().then_some(()));
        } else {
            (0..side.learn()).for_each(|_| _ = side.next_frame());
        }
        assert!(side.log.downs.is_empty(), "{:?}", side.log.downs);
        side.barrier();
    });
}

pub fn a_link_that_awaits_room_goes_down_when_its_peer_leaves(subject: &Subject) {
    subject.run(2, |mut side| {
        let link = side.link_up(0);
        side.rank.barrier();
        if side.is_receiver() {
            side.learn();
            side.disconnect(link);
        } else {
            let taken = stall(&mut side, link);
            side.tell(taken);
            assert_eq!(side.sleep_until(|side| side.log.downs.pop_front()).0, link);
        }
        side.barrier();
    });
}
