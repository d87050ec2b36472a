//! Dials that cross, repeat or have to wait.

use super::super::pool::CHUNK;
use super::*;
use std::os::fd::AsFd;

impl Worker {
    /// Connects as if the peer's own dial had come just too late to be seen.
    fn dial_blindly(&mut self, peer: &Self) -> Link {
        let (Shm { traffic, setup, .. }, to) = (&mut self.lane, peer.me());
        let link = traffic.links.add((to.id, 0));
        let ours = traffic.links.get_mut(link).unwrap();
        let at = peer.lane.setup.queue.listener.address;
        setup.dial(ours, at, &to).unwrap();
        link
    }

    fn link_with(&self, peer: &Self) -> Option<Link> {
        self.lane.traffic.links.find((peer.me().id, 0))
    }
}

/// The worker with the lower id comes first.
fn ordered() -> [Worker; 2] {
    let mut pair = [Worker::new(), Worker::new()];
    pair.sort_by_key(|worker| worker.me().id);
    pair
}

fn crossed() -> ([Worker; 2], [Link; 2]) {
    let [mut low, mut high] = ordered();
    let links = [low.dial_blindly(&high), high.dial_blindly(&low)];
    ([low, high], links)
}

/// Turns both until neither has anything to do.
fn settle(pair: &mut [Worker; 2]) {
    until(|| {
        pair.iter_mut().for_each(|worker| _ = worker.turn());
        pair.iter_mut()
            .all(|worker| worker.lane.arm() != Armed::Busy && !worker.is_readable())
    });
}

#[test]
fn crossed_dials_end_as_one_link_and_one_socket_in_every_order() {
    for script in 0..4u32.pow(5) {
        let ((mut pair, links), mut sent) = (crossed(), [0; 2]);
        for step in (0..5).map(|i| script >> (2 * i) & 3).chain([0, 1]) {
            let side = step as usize % 2;
            if step < 2 {
                // The ring and the pool can then go by different sockets.
                let len = if sent[side] == 0 { 8 } else { 3000 };
                pair[side].send(links[side], sent[side], len);
                sent[side] += 1;
            } else {
                pair[side].turn();
            }
        }
        settle(&mut pair);
        for (side, worker) in pair.iter_mut().enumerate() {
            let expected = "f".repeat(sent[1 - side] as usize);
            assert_eq!(worker.heard.order, expected, "script {script}");
            assert!(worker.numbers().into_iter().eq(0..sent[1 - side]));
            assert_eq!(worker.sockets(), 1);
        }
    }
}

#[test]
fn a_crossed_dial_delivers_its_frames_although_its_worker_has_left() {
    for (leaver, turns) in (0..8).map(|case| (case / 4, case % 4)) {
        let (mut pair, links) = crossed();
        pair.rotate_left(leaver);
        let [mut leaving, mut staying] = pair;
        leaving.send(links[leaver], 0, 8);
        for (bit, worker) in [(1, &mut leaving), (2, &mut staying)] {
            if turns & bit != 0 {
                worker.turn();
            }
        }
        leaving.send(links[leaver], 1, CHUNK);
        drop(leaving);
        staying.cause();
        assert_eq!(staying.turn().order, "ffd", "{leaver}, {turns}");
        assert_eq!((staying.numbers(), staying.sockets()), (vec![0, 1], 0));
    }
}

#[test]
fn random_dials_left_sockets_and_disconnects_leave_both_sides_agreeing() {
    for seed in 0..1500 {
        let (mut pair, mut roll) = (ordered(), dice(seed));
        for number in 0..30 {
            let acting = roll(2);
            let [actor, peer] = pair.get_disjoint_mut([acting, 1 - acting]).unwrap();
            match (actor.link_with(peer), roll(8 + seed as usize % 4)) {
                (_, 8..) => actor.leave(),
                (_, 0..3) => _ = actor.turn(),
                (None, 3..5) => _ = actor.connect(peer, 0),
                (None, _) => _ = actor.dial_blindly(peer),
                (Some(link), 3..5) => actor.lane.disconnect(link),
                (Some(link), _) => {
                    let sent = actor.try_send(link, number, [8, 3000][roll(2)]);
                    assert_ne!(sent, Sent::Invalid);
                }
            }
        }
        settle(&mut pair);
        let links = [pair[0].link_with(&pair[1]), pair[1].link_with(&pair[0])];
        assert_eq!(links[0].is_some(), links[1].is_some(), "seed {seed}");
        for (worker, link) in pair.iter_mut().zip(links) {
            let (sockets, links) = (worker.sockets(), link.iter().count());
            let as_expected = sockets == links || seed % 4 > 0 && sockets < links;
            assert!(as_expected, "seed {seed}");
            link.inspect(|&link| worker.send(link, 99, 3000));
        }
        settle(&mut pair);
        for (worker, link) in pair.iter_mut().zip(links) {
            let numbers = worker.numbers();
            let rising = numbers.is_sorted_by(|a, b| a < b);
            assert!(rising, "seed {seed}: {numbers:?}");
            assert_eq!(numbers.last() == Some(&99), link.is_some(), "seed {seed}");
            let mut kinds = worker.heard.downs.iter().map(|down| down.1.kind());
            assert!(kinds.all(|it| it == ErrorKind::PeerFailed), "seed {seed}");
        }
    }
}

#[test]
fn frames_keep_their_order_however_often_their_sockets_are_left() {
    for seed in 0..300 {
        let ((mut pair, links), mut sent, mut roll) = (crossed(), [0; 2], dice(seed));
        for _ in 0..40 {
            let side = roll(2);
            match roll(6) {
                0 => _ = pair[side].turn(),
                1 => _ = pair[side].lane.arm(),
                2 => pair[side].leave(),
                _ => {
                    let len = if roll(16) == 0 { 3000 } else { 8 };
                    let outcome = pair[side].try_send(links[side], sent[side], len);
                    sent[side] += u64::from(outcome == Sent::Done);
                }
            }
        }
        let [mut staying, leaving] = pair;
        drop(leaving);
        assert_eq!(staying.cause().kind(), ErrorKind::PeerFailed, "seed {seed}");
        assert!(staying.numbers().into_iter().eq(0..sent[1]), "seed {seed}");
    }
}

#[test]
fn a_link_without_a_socket_wakes_its_peer_and_hears_of_its_end() {
    let (mut a, mut b, link) = Worker::answered();
    a.send(link, 0, 8);
    for number in 1..4 {
        until(|| {
            a.leave();
            b.fall_asleep();
            a.fall_asleep();
            (a.sockets(), b.sockets(), b.is_readable()) == (0, 0, false)
        });
        a.send(link, number, CHUNK >> (5 * number));
        assert!(b.is_readable());
    }
    a.leave();
    b.fall_asleep();
    a.fall_asleep();
    assert_eq!(b.numbers(), [0, 1, 2, 3]);
    drop(b);
    assert!(a.is_readable());
    assert_eq!(a.cause().kind(), ErrorKind::PeerFailed);
}

#[test]
fn a_link_without_a_socket_finds_out_about_a_goodbye_that_never_came() {
    let (mut a, mut b, link) = Worker::answered();
    a.leave();
    b.fall_asleep();
    drop(a.lane.traffic.links.remove(link));
    until(|| a.turn().downs.is_empty() && !b.turn().downs.is_empty());
}

#[test]
fn a_dialler_that_has_left_its_socket_hears_that_it_gets_no_link() {
    let (mut a, mut b) = Worker::two();
    let mut wrong = b.me();
    wrong.secret = a.me().secret;
    a.lane.connect(&wrong, &b.lane.address(), 0).unwrap();
    a.leave();
    assert_eq!((a.sockets(), &*b.turn().order), (0, ""));
    assert_says(&a.cause(), ErrorKind::PermissionDenied, "secret");
    a.connect(&b, 0);
    a.leave();
    drop(b);
    assert_eq!(a.cause().kind(), ErrorKind::PeerFailed);
}

#[test]
fn a_dial_waits_for_room_in_the_backlog() {
    let (mut a, mut b) = Worker::two();
    rustix::net::listen(&*b.lane.setup.queue.listener, 0).unwrap();
    let [_, waiting] = [0, 1].map(|channel| a.connect(&b, channel));
    assert_eq!(a.try_send(waiting, 0, 8), Sent::NoRoom);
    assert!(matches!(a.lane.arm(), Armed::For(_)));
    assert!(a.lane.await_room(waiting));
    assert_eq!(b.turn().order, "u");
    until(|| a.turn().rooms == [waiting]);
    until(|| a.turn().downs.is_empty() && a.try_send(waiting, 0, 8) == Sent::Done);
    until(|| b.turn().order == "uuf");
}

#[test]
fn a_worker_that_has_ended_or_is_elsewhere_is_unreachable() {
    let (mut a, b) = Worker::two();
    let (peer, address) = (b.me(), b.lane.address());
    let mut far = peer;
    far.host.boot ^= 1;
    let cause = a.lane.connect(&far, &address, 0).unwrap_err();
    assert_says(&cause, ErrorKind::Unreachable, "another host");
    // As a forked child would.
    let listener = &b.lane.setup.queue.listener;
    let _held = listener.as_fd().try_clone_to_owned().unwrap();
    drop(b);
    let cause = a.lane.connect(&peer, &address, 0).unwrap_err();
    assert_eq!(cause.kind(), ErrorKind::Unreachable);
    assert_eq!(a.connections().count(), 0);
}
