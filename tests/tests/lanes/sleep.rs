//! Arming: whatever a sleeper waits for makes its descriptor readable.

use crate::side::{Side, Subject};
use rucx_tests::PATIENCE;
use std::time::Duration;
use uct::{Armed, Sent};

/// Arms the lane, with its descriptor not readable. An idle lane must get there.
#[track_caller]
pub fn fall_asleep(side: &mut Side<'_>) {
    side.drive("the lane to fall idle", |side| {
        is_asleep(side).then_some(())
    });
}

fn is_asleep(side: &mut Side<'_>) -> bool {
    side.service();
    side.lane.arm() != Armed::Busy && !side.is_readable(Duration::ZERO)
}

pub fn a_frame_makes_an_armed_lane_readable(subject: &Subject) {
    subject.linked(|side, link| {
        for round in 0..10 {
            if side.rank.id() as u64 == round % 2 {
                side.rank.barrier();
                side.say(link, round);
            } else {
                fall_asleep(side);
                side.rank.barrier();
                assert!(side.is_readable(PATIENCE));
                side.service();
                side.hear(link, round);
            }
            side.barrier();
        }
    });
}

pub fn room_makes_a_blocked_sender_readable(subject: &Subject) {
    subject.linked(|side, link| {
        side.rank.barrier();
        if side.is_receiver() {
            let count = side.learn();
            return side.expect_fillers(link, count + 1);
        }
        let mut count = side.fill(link);
        side.drive("a full and idle lane", |side| {
            let full = side.offer_filler(link, count) == Sent::NoRoom;
            count += u64::from(!full);
            (full && is_asleep(side)).then_some(())
        });
        side.tell(count);
        assert!(side.is_readable(PATIENCE));
        side.service();
        side.sleep_until(|side| (side.offer_filler(link, count) != Sent::NoRoom).then_some(()));
    });
}

pub fn a_sleeper_sees_a_link_come_and_go(subject: &Subject) {
    subject.run(2, |mut side| {
        fall_asleep(&mut side);
        side.rank.barrier();
        if side.is_sender() {
            let link = side.connect(1, 0);
            side.sleep_until(|side| (side.offer_filler(link, 0) != Sent::NoRoom).then_some(()));
            side.sleep_until(|side| side.log.unwritten.is_empty().then_some(()));
            side.barrier();
            side.rank.barrier();
            side.disconnect(link);
        } else {
            assert!(side.is_readable(PATIENCE));
            side.service();
            let link = side.sleep_until(|side| side.log.frames.pop_front()).link;
            side.barrier();
            fall_asleep(&mut side);
            side.rank.barrier();
            assert!(side.is_readable(PATIENCE));
            side.service();
            assert_eq!(side.sleep_until(|side| side.log.downs.pop_front()).0, link);
            fall_asleep(&mut side);
        }
        side.barrier();
    });
}

pub fn no_wakeup_is_lost_in_sleeping_round_trips(subject: &Subject) {
    subject.linked(|side, link| {
        for number in 0..subject.layout.scaled(4000) as u64 {
            if side.rank.id() as u64 == number % 2 {
                side.say(link, number);
            } else {
                side.sleep_until(|side| side.log.frames.front().map(|_| ()));
                side.hear(link, number);
            }
        }
    });
}
