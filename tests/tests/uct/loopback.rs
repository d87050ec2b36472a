//! The `self` lane.

use crate::heard::Heard;
use ucs::{ErrorKind, Settings, View};
use uct::{Armed, Header, Identity, Lane, Sent};

fn open() -> (Box<dyn Lane>, Identity) {
    crate::node::open("self", Settings::default())
}

#[test]
fn only_its_own_worker_is_reached_and_only_with_the_secret() {
    let ((mut lane, owner), (_, other)) = (open(), open());
    let mut refusal = |peer| lane.connect(&peer, &[], 0).unwrap_err().kind();
    assert_eq!(refusal(other), ErrorKind::Unreachable);
    let mut guesser = owner;
    guesser.secret = other.secret;
    assert_eq!(refusal(guesser), ErrorKind::PermissionDenied);
}

#[test]
fn a_full_queue_is_busy_until_a_poll_empties_it() {
    let ((mut lane, owner), mut heard) = (open(), Heard::default());
    let link = lane.connect(&owner, &[], 0).unwrap();
    for (len, room) in [(0, 512), (32 << 10, 4)] {
        let body = |n: usize| vec![n as u8; len];
        let mut send = |n| lane.send_bcopy(link, &Header::new(1, [n as u64]), body(n)[..].into());
        assert_eq!((0..=room).find(|&n| send(n) == Sent::NoRoom), Some(room));
        let states = (lane.arm(), lane.poll(&mut heard), lane.arm());
        assert_eq!(states, (Armed::Busy, room, Armed::Idle));
        let expected = (0..room).map(|n| (link, 1, vec![n as u64], body(n)));
        assert!(heard.frames.drain(..).eq(expected));
    }
}

#[test]
fn the_frames_of_a_closed_link_do_not_reach_its_successor() {
    let ((mut lane, owner), mut heard) = (open(), Heard::default());
    let [closed, kept] = [0, 1].map(|channel| lane.connect(&owner, &[], channel).unwrap());
    let header = Header::new(1, []);
    for (link, body) in [(closed, b"a"), (kept, b"b"), (closed, b"c")] {
        assert_eq!(lane.send_short(link, &header, body[..].into()), Sent::Done);
    }
    lane.disconnect(closed);
    assert_eq!(lane.send_short(closed, &header, View::EMPTY), Sent::Invalid);
    let links = [2, 1].map(|channel| lane.connect(&owner, &[], channel).unwrap());
    assert_eq!(links, [closed, kept]);
    lane.poll(&mut heard);
    assert_eq!(heard.frames, [(kept, 1, vec![], b"b".to_vec())]);
}
