//! How frames move over an open `tcp` link, and how it ends.

use crate::heard::Appetite;
use crate::node::{HEADER, Node, wire};
use rucx_tests::{PATIENCE, wait_for, wait_until};
use std::io::Write;
use std::time::{Duration, Instant};
use ucs::event::wait_readable;
use ucs::{ErrorKind, View};
use uct::{Armed, Link, Sent};

fn open_pair() -> (Node, Link, Node) {
    let [mut a, mut b] = Node::two();
    let link = a.link_to(&b);
    a.say(link, b"", &mut b);
    b.until(|log| log.order == "uf");
    a.turn();
    (a, link, b)
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(4).fill(&mut bytes);
    bytes
}

/// Sends until the link has had no room for a while, and returns how many bytes it took.
fn fill(node: &mut Node, link: Link, zcopy: bool) -> usize {
    let (body, mut total) = (vec![7; 30_000], 0);
    wait_for("the other side", || {
        loop {
            let (sent, len) = match zcopy {
                true => node.lane.send_zcopy(link, &HEADER, body[..].into()),
                false => (node.offer(link, &body), body.len()),
            };
            if sent == Sent::NoRoom {
                node.turn();
                return (!node.wakes_within(Duration::from_millis(100))).then_some(total);
            }
            total += len;
        }
    })
}

#[test]
fn small_frames_after_the_first_gather_until_they_are_pushed() {
    let (mut a, link, mut b) = open_pair();
    let outcomes: Vec<_> = (0..64).map(|i| a.offer(link, &[i])).collect();
    assert!(outcomes[0] == Sent::Done && outcomes[1..] == [Sent::Later; 63]);
    b.until(|log| log.bytes == [0]);
    assert!(!a.lane.is_delivered(link) && a.log.written == 0);
    assert_eq!(a.lane.arm(), Armed::Busy);
    b.until(|log| log.bytes.iter().copied().eq(0..64));
    a.lane.push(&mut a.log);
    assert!(a.lane.is_delivered(link) && a.log.written == 1);
}

#[test]
fn a_mixed_stream_arrives_intact_also_from_the_worker_itself() {
    let data = noise(24 << 20);
    for to_itself in [false, true] {
        let [mut a, mut b] = Node::two();
        let target = if to_itself { &a } else { &b };
        let (peer, port) = (target.me, target.port());
        let link = a.link_via(&peer, port);
        let (mut random, mut rest) = (fastrand::Rng::with_seed(5), &data[..]);
        wait_until("the other side", || {
            while !rest.is_empty() {
                let len = random.usize(1..=1 << random.clone().u32(..22));
                let body = &rest[..len.min(rest.len())];
                let (sent, len) = match len > a.lane.caps().send.bcopy || random.u8(..4) == 0 {
                    true => a.lane.send_zcopy(link, &HEADER, body.into()),
                    false => (a.offer(link, body), body.len()),
                };
                if sent == Sent::NoRoom {
                    break;
                }
                rest = &rest[len..];
            }
            a.turn();
            b.turn();
            a.log.bytes.len() + b.log.bytes.len() == data.len()
        });
        assert!(data == if to_itself { a.log.bytes } else { b.log.bytes });
    }
}

#[test]
fn a_full_link_sleeps_and_is_woken_by_room() {
    for zcopy in [false, true] {
        let (mut a, link, mut b) = open_pair();
        let total = fill(&mut a, link, zcopy);
        assert!(!a.lane.is_delivered(link));
        let awake = || wait_readable(a.lane.descriptor().unwrap(), Some(Duration::ZERO));
        b.until(|_| awake());
        wait_until("the other side", || {
            a.turn();
            b.turn();
            b.log.bytes.len() == total && a.lane.is_delivered(link)
        });
        assert!(zcopy || a.log.written > 0);
        // The room may have come after the last turn, and is still to be announced once.
        a.turn();
        wait_until("the other side", || a.lane.arm() == Armed::Idle);
        assert!(!a.wakes_within(Duration::from_millis(20)));
    }
}

#[test]
fn a_full_socket_is_left_alone_until_the_event_set_finds_room() {
    let (mut a, link, mut b) = open_pair();
    fill(&mut a, link, false);
    assert!(a.offer(link, b"x") == Sent::NoRoom && a.lane.await_room(link));
    let (written, descriptor) = (a.log.written, a.lane.descriptor().unwrap());
    b.until(|_| wait_readable(descriptor, Some(Duration::ZERO)));
    a.lane.push(&mut a.log);
    assert_eq!(a.log.written, written);
    assert_eq!(a.lane.service(&mut a.log, true), 2);
    assert_eq!(a.log.written, written + 1);
}

#[test]
fn a_link_that_was_spun_on_still_wakes_a_sleeper() {
    let (mut a, link, mut b) = open_pair();
    assert_eq!((0..2000).map(|_| b.lane.poll(&mut b.log)).sum::<usize>(), 0);
    assert_ne!(b.lane.arm(), Armed::Busy);
    assert_eq!((0..2000).map(|_| b.lane.poll(&mut b.log)).sum::<usize>(), 0);
    assert_eq!(a.offer(link, b"x"), Sent::Done);
    assert!(wait_readable(b.lane.descriptor().unwrap(), Some(PATIENCE)));
}

#[test]
fn service_brings_back_a_link_that_went_dormant() {
    let (mut a, link, mut b) = open_pair();
    let start = Instant::now();
    (0..2000).for_each(|_| b.turn());
    b.until(|_| start.elapsed() > Duration::from_millis(100));
    assert_eq!(a.offer(link, b"x"), Sent::Done);
    assert!(wait_readable(b.lane.descriptor().unwrap(), Some(PATIENCE)));
    assert_eq!(b.lane.poll(&mut b.log), 0);
    assert_eq!(b.lane.service(&mut b.log, true), 1);
}

#[test]
fn what_the_peer_sent_is_delivered_although_our_write_fails_first() {
    let mut node = Node::new();
    let (mut stream, link) = node.admit(1, 1);
    let unread = node.offer(link, b"unread, so that closing resets");
    assert_eq!(unread, Sent::Done);
    stream.write_all(&wire(b"bye", 3, false)).unwrap();
    drop(stream);
    wait_until("the other side", || {
        node.offer(link, &[0; 9000]) == Sent::NoRoom
    });
    node.until(|log| log.order == "ufd");
    assert_eq!(node.log.downs[0].1.kind(), ErrorKind::PeerFailed);
    assert_eq!(node.offer(link, b""), Sent::Invalid);
}

#[test]
fn a_dropped_lane_delivers_its_frames_while_the_peer_writes_to_it() {
    let (mut a, link, mut b) = open_pair();
    let (total, back) = (fill(&mut a, link, true), b.log.ups[0]);
    let dropping = std::thread::spawn(move || drop(a));
    wait_until("the other side", || {
        let _ = b.offer(back, b"never read");
        b.turn();
        !b.log.downs.is_empty()
    });
    dropping.join().unwrap();
    assert_eq!(b.log.bytes.len(), total);
}

#[test]
fn a_sink_that_reads_nothing_holds_up_no_call_and_loses_nothing() {
    let mut node = Node::new();
    let (mut stream, _) = node.admit(1, 1);
    node.log.appetite = Appetite::Ignore;
    let frames = [wire(b"ab", 2, true), wire(b"c", 1, false)].concat();
    stream.write_all(&frames).unwrap();
    wait_until("the other side", || {
        node.lane.poll(&mut node.log) + node.lane.service(&mut node.log, true) == 0
            && node.lane.arm() == Armed::Busy
    });
    node.log.appetite = Appetite::Read;
    assert_eq!(node.lane.poll(&mut node.log), 2);
    assert_eq!(node.log.bytes, b"abc");
}

#[test]
fn an_unmapped_buffer_ends_the_link_with_an_error() {
    let mut node = Node::new();
    let (mut stream, _) = node.admit(1, 1);
    stream.write_all(&wire(b"a", 9, true)).unwrap();
    node.until(|log| log.bytes == b"a");
    node.log.appetite = Appetite::Unmapped;
    stream.write_all(&[0; 8]).unwrap();
    node.until(|log| log.order == "ud");

    let (_stream, link) = node.admit(2, 1);
    // SAFETY: only the kernel meets the pointer.
    let unmapped = unsafe { View::from_raw(8 as *const u8, 100) };
    let sent = node.lane.send_zcopy(link, &HEADER, unmapped);
    assert_eq!(sent, (Sent::NoRoom, 0));
    node.until(|log| log.order == "udud");
    assert!((node.log.downs.iter()).all(|down| down.1.kind() == ErrorKind::InvalidInput));
}
