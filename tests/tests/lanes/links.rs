//! Links: how they come up, which are the same, and how they end.

use crate::side::{Form, Subject};
use uct::{Header, Sent};

pub fn a_worker_connects_to_itself_on_any_channel(subject: &Subject) {
    subject.run(1, |mut side| {
        for round in 0..2 {
            let links = [0, 1, u32::MAX].map(|channel| side.connect(0, channel));
            assert_eq!(side.connect(0, 1), links[1]);
            for link in links {
                side.say(link, round);
                side.hear(link, round);
            }
            links.into_iter().for_each(|link| side.disconnect(link));
        }
        assert!(side.log.ups.is_empty() && side.log.downs.is_empty());
    });
}

pub fn a_link_comes_up_once_and_both_sides_find_it(subject: &Subject) {
    subject.run(2, |mut side| {
        let link = if side.is_sender() {
            let link = side.connect(1, 9);
            assert_eq!(side.connect(1, 9), link);
            side.say(link, 0);
            link
        } else {
            let (link, peer, channel) = side.until("a link", |log| log.ups.pop_front());
            assert_eq!((peer, channel), (side.peers[0].0.id, 9));
            side.say(link, 0);
            link
        };
        side.hear(link, 0);
        assert_eq!(side.connect(side.other(), 9), link);
        assert!(side.log.ups.is_empty());
        side.barrier();
    });
}

pub fn channels_are_separate_links(subject: &Subject) {
    subject.run(2, |mut side| {
        let links = [0, 1, u32::MAX].map(|channel| side.link_up(channel));
        for link in links {
            if side.is_sender() {
                side.say(link, 3);
            } else {
                side.hear(link, 3);
            }
            side.barrier();
        }
        if side.is_sender() {
            side.disconnect(links[1]);
        } else {
            side.await_down(links[1]);
        }
        for link in [links[0], links[2]] {
            side.say(link, 4);
            side.hear(link, 4);
            side.barrier();
        }
    });
}

pub fn simultaneous_connects_make_one_link(subject: &Subject) {
    subject.run(2, |mut side| {
        for channel in 0..subject.layout.scaled(60) as u32 {
            side.rank.barrier();
            // Either both dial before either looks, or one side gets a head start of some turns.
            let lead = if side.rank.id() == channel as usize % 2 {
                channel / 2 % 3 * 8
            } else {
                0
            };
            (0..lead).for_each(|_| _ = side.turn());
            let link = side.connect(side.other(), channel);
            let first = side.offer(link, Form::Short, &Header::new(5, []), &[]).0;
            if channel % 4 < 2 {
                side.rank.barrier();
            }
            if first == Sent::NoRoom {
                side.send(link, Form::Short, &Header::new(5, []), &[]);
            }
            (0..10).for_each(|number| side.say(link, number));
            side.expect(link, Form::Short, &Header::new(5, []), &[]);
            (0..10).for_each(|number| side.hear(link, number));
            assert_eq!(side.log.links.len(), channel as usize + 1);
            side.barrier();
        }
    });
}

pub fn a_disconnect_is_silent_here_and_reported_there(subject: &Subject) {
    subject.run(2, |mut side| {
        for round in 0..subject.layout.scaled(40) {
            let link = side.link_up(0);
            assert!(link.0 < 8, "indices are not reused");
            if side.rank.id() == round % 2 {
                side.say(link, 5);
                side.await_delivered(link);
                side.disconnect(link);
            } else {
                side.hear(link, 5);
                side.await_down(link);
            }
            let sent = side.offer(link, Form::Short, &Header::new(0, []), &[]).0;
            assert_eq!(sent, Sent::Invalid);
            side.rank.barrier_with(|| side.service());
            assert!(side.log.downs.is_empty());
        }
    });
}

pub fn a_new_dial_takes_the_old_link_down_first(subject: &Subject) {
    subject.run(2, |mut side| {
        let mut link = side.link_up(0);
        for round in 0..subject.layout.scaled(40) as u64 {
            // The other side looks only once the new dial has begun.
            if side.rank.id() as u64 == round / 2 % 2 {
                side.rank.barrier();
                side.disconnect(link);
                link = side.connect(side.other(), 0);
                side.rank.barrier();
            } else {
                side.rank.barrier();
                side.rank.barrier();
                side.await_down(link);
                link = side.until("the new link", |log| log.ups.pop_front()).0;
            }
            side.say(link, round);
            side.hear(link, round);
            side.barrier();
        }
    });
}

pub fn what_was_sent_before_leaving_arrives_before_the_link_goes_down(subject: &Subject) {
    subject.run(2, |mut side| {
        let (link, count) = (side.link_up(0), subject.layout.scaled(300) as u64);
        // Otherwise the receiver may see the sender leave while it still polls in the last barrier.
        side.rank.barrier();
        if side.is_receiver() {
            // Unread data in a socket that is closed must not cost the other direction its own.
            side.say(link, 0);
            side.await_down(link);
            return side.expect_fillers(link, count);
        }
        for number in 0..count {
            let _ = side.insist(link, |side| side.offer_filler(link, number));
        }
        side.await_written();
    });
}

pub fn several_peers_are_told_apart(subject: &Subject) {
    subject.run(3, |mut side| {
        let links: Vec<_> = (0..3).map(|rank| side.connect(rank, 0)).collect();
        let (me, count) = (side.rank.id() as u64, subject.layout.scaled(300) as u64);
        for number in 0..count {
            for &link in &links {
                side.send(link, Form::Bcopy, &Header::new(0, [me, number]), &[]);
            }
        }
        let mut next = [0; 3];
        while next != [count; 3] {
            let frame = side.next_frame();
            let from = links.iter().position(|&link| link == frame.link).unwrap();
            assert_eq!(frame.header.used(), [from as u64, next[from]]);
            next[from] += 1;
        }
        side.barrier();
    });
}
