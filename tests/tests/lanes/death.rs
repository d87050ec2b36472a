//! Peers that are killed or stopped.

use crate::side::{Form, Subject};
use std::time::{Duration, Instant};
use uct::{Header, Sent};

/// Far above the contract's second, for a loaded machine, but below any network time-out.
const NOTICE: Duration = Duration::from_secs(10);

pub fn a_killed_peer_wakes_a_sleeper_and_its_frames_come_first(subject: &Subject) {
    subject.run(2, |mut side| {
        let link = side.link_up(0);
        if side.is_sender() {
            (0..3).for_each(|number| side.say(link, number));
            side.await_delivered(link);
            side.rank.kill(0);
        }
        side.rank.barrier();
        let start = Instant::now();
        let (gone, cause) = side.sleep_until(|side| side.log.downs.pop_front());
        assert!(gone == link && start.elapsed() < NOTICE, "{cause}");
        (0..3).for_each(|number| side.hear(link, number));
    });
}

pub fn a_peer_killed_while_the_lane_is_full_fails_only_its_link(subject: &Subject) {
    subject.run(3, |mut side| {
        let me = side.rank.id();
        let peers = if me == 0 { vec![1, 2] } else { vec![0] };
        let links: Vec<_> = peers.iter().map(|&rank| side.connect(rank, 0)).collect();
        links.iter().for_each(|&link| side.say(link, 0));
        links.iter().for_each(|_| _ = side.next_frame());
        side.barrier();
        side.rank.barrier();
        let count = subject.layout.scaled(1000) as u64;
        match me {
            1 => side.rank.await_death(),
            2 => side.expect_fillers(links[0], count),
            _ => {
                let taken = side.fill(links[0]);
                side.rank.kill(1);
                let start = Instant::now();
                let (gone, cause) = side.drive("the death", |side| {
                    let down = side.log.downs.pop_front();
                    if down.is_none() {
                        assert_ne!(side.offer_filler(links[0], taken), Sent::Invalid);
                    }
                    down
                });
                assert!(gone == links[0] && start.elapsed() < NOTICE, "{cause}");
                for number in 0..count {
                    let _ = side.insist(links[1], |side| side.offer_filler(links[1], number));
                }
            }
        }
        side.barrier();
    });
}

pub fn a_peer_killed_before_it_answers_fails_the_link(subject: &Subject) {
    subject.run(2, |mut side| {
        if side.is_receiver() {
            side.rank.await_death();
        }
        let link = side.connect(1, 0);
        let _ = side.offer(link, Form::Short, &Header::new(0, []), &[]);
        (0..16).for_each(|_| _ = side.turn());
        side.rank.kill(1);
        let start = Instant::now();
        let cause = side.await_down(link);
        assert!(start.elapsed() < NOTICE, "{cause}");
    });
}

pub fn a_stopped_peer_has_not_failed(subject: &Subject) {
    subject.linked(|side, link| {
        side.rank.barrier();
        if side.is_receiver() {
            let count = side.learn();
            return side.expect_fillers(link, count);
        }
        side.rank.stop(1);
        let (count, start) = (side.fill(link), Instant::now());
        // A death would have been reported by then.
        let long_enough = || (start.elapsed() > Duration::from_millis(1500)).then_some(());
        side.until("a stopped peer to stay up", |_| long_enough());
        side.rank.resume(1);
        side.tell(count);
    });
}
