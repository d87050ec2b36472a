//! How `tcp` links open, and who is kept out.

use crate::bare::{Kind, Mock, closed_port, last_words, visit};
use crate::heard::assert_says;
use crate::node::{Node, wire};
use rucx_tests::wait_until;
use std::io::Write;
use std::time::{Duration, Instant};
use ucs::{ErrorKind, Settings};
use uct::{Armed, Identity, Secret, Sent, WorkerId};

/// How many silent connections a port keeps.
const MAX_SILENT: usize = 128;

#[test]
fn the_first_send_dials_and_the_link_works_both_ways() {
    let [mut a, mut b] = Node::two();
    let link = a.link_to(&b);
    assert!(!b.wakes_within(Duration::from_millis(20)));
    a.say(link, b"ping", &mut b);
    b.until(|log| log.order == "uf");
    assert_eq!(b.link_to(&a), b.log.ups[0]);
    b.say(b.log.ups[0], b"pong", &mut a);
    a.until(|log| log.order == "f" && log.bytes == b"pong");
}

#[test]
fn crossing_dials_make_one_link_in_any_order_of_turns() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..200 {
        let [mut a, mut b] = Node::two();
        let links = [a.link_to(&b), b.link_to(&a)];
        let (mut nodes, mut sent) = ([a, b], [false; 2]);
        wait_until("the other side", || {
            let side = random.usize(..2);
            if random.bool() {
                nodes[side].turn();
            } else if !sent[side] {
                sent[side] = nodes[side].offer(links[side], b"x") == Sent::Done;
            }
            nodes.iter().all(|node| !node.log.order.is_empty())
        });
        for side in [0, 1, 0, 1] {
            nodes[side].turn();
            assert_eq!(nodes[side].log.order, "f", "{:?}", nodes[side].log.downs);
        }
    }
}

#[test]
fn the_dial_that_gets_through_wins_whichever_id_is_lower() {
    for blocked in 0..2 {
        let (mut nodes, sink_hole) = (Node::two(), Mock::new());
        nodes.swap(0, blocked);
        let [mut stuck, mut free] = nodes;
        let stuck_link = stuck.link_via(&free.me, sink_hole.address());
        assert_eq!(stuck.offer(stuck_link, b"x"), Sent::NoRoom);
        let free_link = free.link_to(&stuck);
        free.say(free_link, b"x", &mut stuck);
        stuck.say(stuck_link, b"x", &mut free);
        stuck.until(|log| log.order == "f");
        free.until(|log| log.order == "f");
    }
}

#[test]
fn a_refused_dial_yields_to_one_that_waits_in_our_accept_queue() {
    let ([mut a, mut b], (closed, _held)) = (Node::two(), closed_port());
    let (there, back) = (a.link_via(&b.me, closed), b.link_to(&a));
    assert_eq!(b.offer(back, b"x"), Sent::NoRoom);
    assert_eq!(a.offer(there, b"x"), Sent::NoRoom);
    a.lane.service(&mut a.log, false);
    a.say(there, b"x", &mut b);
    b.until(|log| log.order == "f");
    assert_eq!(a.log.order, "");
}

#[test]
fn a_new_dial_replaces_the_link_after_its_last_frames() {
    let [mut a, mut b] = Node::two();
    for _ in 0..2 {
        let link = a.link_to(&b);
        a.say(link, b"x", &mut b);
        a.lane.disconnect(link);
        let link = a.link_to(&b);
        assert_eq!(a.offer(link, b"x"), Sent::NoRoom);
    }
    b.until(|log| log.order == "ufdufdu");
}

#[test]
fn a_new_dial_replaces_a_link_whose_end_never_came() {
    let mut node = Node::new();
    let (_old, _) = node.admit(1, 5);
    let late_copy = visit(node.port(), &node.hello(1, 5));
    assert_eq!(last_words(&late_copy, || node.turn())[5], Kind::Again as u8);
    assert_eq!(node.log.order, "u");
    let mut serials = 6..;
    wait_until("the other side", || {
        let _new = visit(node.port(), &node.hello(1, serials.next().unwrap()));
        node.turn();
        node.log.order == "udu"
    });
}

#[test]
fn a_dial_says_what_it_tried_and_why_that_failed() {
    let [mut a, mut b] = Node::two();
    let (closed, _held) = closed_port();
    let (secret, id) = (Secret([0; 16]), WorkerId(1));
    let [other, guesser] = [Identity { id, ..b.me }, Identity { secret, ..b.me }];
    for (peer, at, kind, why) in [
        (b.me, closed, ErrorKind::Unreachable, "refused"),
        (b.me, a.port(), ErrorKind::Unreachable, "another worker"),
        (other, b.port(), ErrorKind::Unreachable, "another worker"),
        (guesser, b.port(), ErrorKind::PermissionDenied, "secret"),
    ] {
        let link = a.link_via(&peer, at);
        let cause = a.failure(link, || b.turn());
        assert_says(&cause, kind, why);
        assert_says(&cause, kind, &at.to_string());
    }
    assert_eq!(b.log.order, "");
}

#[test]
fn an_impostor_learns_no_secret_and_is_not_believed() {
    let ([mut a, b], impostor) = (Node::two(), Mock::new());
    let link = a.link_via(&b.me, impostor.address());
    assert_eq!(a.offer(link, b"x"), Sent::NoRoom);
    let (mut stream, hello) = impostor.answer(|| a.turn());
    assert!(!hello.windows(16).any(|bytes| bytes == b.me.secret.0));
    let echo = [&[0; 8], &hello[hello.len() - 16..]].concat();
    stream.write_all(&Kind::Accept.with(&echo)).unwrap();
    assert_eq!(a.failure(link, || ()).kind(), ErrorKind::Unreachable);
}

#[test]
fn a_recorded_hello_opens_no_second_link_however_many_have_come_since() {
    let [mut a, mut b] = Node::two();
    let recorded = b.hello(1, 1);
    drop(b.admit(1, 1));
    b.until(|log| !log.downs.is_empty());
    for others in [0, 100] {
        for dialler in 2..2 + others {
            let _stream = visit(b.port(), &b.hello(dialler, 0));
            b.turn();
        }
        let answer = last_words(&visit(b.port(), &recorded), || b.turn());
        assert_eq!((answer[5], b.log.ups.len()), (Kind::Stale as u8, 1));
    }
    // An honest dialler learns the new epoch.
    let link = a.link_to(&b);
    a.say(link, b"x", &mut b);
}

#[test]
fn a_hello_for_another_port_of_the_same_worker_is_not_taken() {
    let mut b = Node::new();
    let stray = visit(b.port(), &b.hello_at(b.port().port() ^ 1, 1, 1));
    assert_eq!(last_words(&stray, || b.turn()), Kind::Elsewhere.with(&[]));
}

#[test]
fn both_sides_learn_of_another_wire_version() {
    let ([mut a, b], newer) = (Node::two(), Mock::new());
    let answer = last_words(&visit(a.port(), b"rucx\x09"), || a.turn());
    assert!(answer.starts_with(b"rucx\x05"));
    let link = a.link_via(&b.me, newer.address());
    assert_eq!(a.offer(link, b"x"), Sent::NoRoom);
    let (mut stream, _) = newer.answer(|| a.turn());
    stream.write_all(b"rucx\x09").unwrap();
    let text = a.failure(link, || ()).to_string();
    let names_both = text.contains("version 9") && text.contains("version 5");
    assert!(names_both, "{text}");
}

#[test]
fn a_dialler_that_is_dropped_dials_again_but_not_for_ever() {
    let ([mut a, b], mock) = (Node::two(), Mock::new());
    let link = a.link_via(&b.me, mock.address());
    assert_eq!(a.offer(link, b"x"), Sent::NoRoom);
    for _ in 0..6 {
        let (mut stream, _) = mock.answer(|| a.turn());
        stream.write_all(&Kind::Again.with(&[])).unwrap();
    }
    let cause = a.failure(link, || drop(mock.try_accept()));
    assert_eq!(cause.kind(), ErrorKind::PeerFailed);
}

fn impatient() -> Node {
    let mut settings = Settings::default();
    settings.handshake_timeout = Duration::from_millis(30);
    Node::with(&settings)
}

#[test]
fn text_silence_and_oversized_frames_end_only_their_connection() {
    let (mut node, mut friend) = (impatient(), Node::new());
    let link = friend.link_to(&node);
    friend.say(link, b"x", &mut node);
    for (said, answer) in [
        (&b"G"[..], vec![]),
        (b"rucx\x05\x00\xff\xff", vec![]),
        (b"", Kind::Again.with(&[])),
        (b"rucx\x05", Kind::Again.with(&[])),
    ] {
        let stranger = visit(node.port(), said);
        assert_eq!(last_words(&stranger, || node.turn()), answer);
    }
    for zcopy in [false, true] {
        let (mut stream, _) = node.admit(1, 1 + u64::from(zcopy));
        stream.write_all(&wire(b"", 1 << 30, zcopy)).unwrap();
        last_words(&stream, || node.turn());
        assert_eq!(node.log.downs.pop().unwrap().1.kind(), ErrorKind::Malformed);
    }
    friend.say(link, b"x", &mut node);
    node.until(|log| log.order == "ufududf");
}

#[test]
fn a_hello_that_waited_for_a_busy_acceptor_is_still_admitted() {
    let mut node = impatient();
    let mut stream = visit(node.port(), b"");
    node.turn();
    stream.write_all(&node.hello(1, 1)).unwrap();
    wait_until("the other side", || {
        node.lane.arm() == Armed::For(Duration::ZERO)
    });
    node.lane.service(&mut node.log, false);
    assert_eq!(node.log.order, "u");
}

#[test]
fn silent_connections_are_capped_and_keep_nobody_out() {
    let [mut node, mut friend] = Node::two();
    let silent = |_| visit(node.port(), b"");
    let crowd: Vec<_> = (0..=MAX_SILENT).map(silent).collect();
    let start = Instant::now();
    assert_eq!(last_words(&crowd[0], || node.turn()), Kind::Again.with(&[]));
    assert!(start.elapsed() < Settings::default().handshake_timeout);
    let link = friend.link_to(&node);
    friend.say(link, b"x", &mut node);
    node.until(|log| log.order == "uf");
}
