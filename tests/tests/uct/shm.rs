//! The `shm` lane, as far as its contract shows. The tests of its insides are beside it.

use crate::heard::{Heard, assert_says};
use rucx_tests::{assert_pattern, pattern, wait_until};
use std::time::Duration;
use ucs::ErrorKind::PermissionDenied;
use ucs::event::wait_readable;
use ucs::{Error, Settings};
use uct::{Armed, Header, Identity, Lane, Link, Sent};

/// The longest body.
pub const CHUNK: usize = 32 << 10;

pub struct Worker {
    pub me: Identity,
    pub lane: Box<dyn Lane>,
    pub heard: Heard,
}

impl Worker {
    pub fn new() -> Self {
        let (lane, me) = crate::node::open("shm", Settings::default());
        let heard = Heard::default();
        Self { me, lane, heard }
    }

    /// Two workers, and the first one's link to the second, which has not looked yet.
    pub fn dialled() -> (Self, Self, Link) {
        let (mut a, b) = (Self::new(), Self::new());
        let link = a.connect(&b, 0);
        (a, b, link)
    }

    pub fn connect(&mut self, peer: &Self, channel: u32) -> Link {
        let link = self.lane.connect(&peer.me, &peer.lane.address(), channel);
        link.unwrap()
    }

    fn try_send(&mut self, link: Link, number: u64, len: usize) -> Sent {
        let (header, body) = (Header::new(7, [number]), pattern(number, len));
        match len <= self.lane.caps().send.short {
            true => self.lane.send_short(link, &header, body[..].into()),
            false => self.lane.send_bcopy(link, &header, body[..].into()),
        }
    }

    #[track_caller]
    pub fn send(&mut self, link: Link, number: u64, len: usize) {
        assert_eq!(self.try_send(link, number, len), Sent::Done);
    }

    pub fn is_readable(&self) -> bool {
        wait_readable(self.lane.descriptor().unwrap(), Some(Duration::ZERO))
    }

    pub fn turn(&mut self) -> &Heard {
        let readable = self.is_readable();
        self.lane.service(&mut self.heard, readable);
        self.lane.poll(&mut self.heard);
        &self.heard
    }

    pub fn fall_asleep(&mut self) {
        wait_until("the other side", || {
            self.turn();
            self.lane.arm() == Armed::Idle && !self.is_readable()
        });
    }

    /// Checks that the frames so far are numbered from zero, and that each has its own body.
    #[track_caller]
    fn assert_frames(&self, count: usize) {
        assert_eq!(self.heard.frames.len(), count);
        for (number, (_, _, words, body)) in (0..).zip(&self.heard.frames) {
            assert_eq!(words, &[number]);
            assert_pattern(number, body);
        }
    }

    /// Waits for a link to go down, and returns the cause.
    pub fn cause(&mut self) -> Error {
        wait_until("the other side", || !self.turn().downs.is_empty());
        self.heard.downs.remove(0).1
    }
}

#[test]
fn every_header_and_size_arrives_unchanged() {
    let (mut a, mut b, link) = Worker::dialled();
    for count in 0..=5 {
        for len in (0..=130).chain([2047, 2048, 2049, CHUNK - 1, CHUNK]) {
            let (words, kind) = ([1, 2, 3, u64::MAX], len as u8);
            let (header, bytes) = (Header { words, kind, count }, pattern(9, len));
            let fits = len + 8 * header.used().len().saturating_sub(1) <= 112;
            let short = a.lane.send_short(link, &header, bytes[..].into());
            assert_eq!(short, if fits { Sent::Done } else { Sent::Invalid });
            let bcopy = a.lane.send_bcopy(link, &header, bytes[..].into());
            assert_eq!(bcopy, Sent::Done);
            wait_until("the other side", || {
                b.turn().frames.len() == 1 + usize::from(fits)
            });
            for (_, kind, words, got) in b.heard.frames.drain(..) {
                let unchanged = (kind, &words[..], &got) == (header.kind, header.used(), &bytes);
                assert!(unchanged, "{count} words, {len} bytes");
            }
        }
    }
    assert_eq!(a.try_send(link, 0, CHUNK + 1), Sent::Invalid);
    assert_eq!(a.try_send(Link(9), 0, 8), Sent::Invalid);
}

#[test]
fn mixed_sizes_keep_their_order_over_many_laps() {
    let (mut a, mut b, link) = Worker::dialled();
    for number in 0..5000 {
        let len = [0, 49, 112, 113, 700, 2048, 2049, CHUNK][(number * number / 7 % 8) as usize];
        while a.try_send(link, number, len) == Sent::NoRoom {
            let before = b.heard.frames.len();
            wait_until("the other side", || b.turn().frames.len() > before);
        }
    }
    wait_until("the other side", || b.turn().frames.len() == 5000);
    b.assert_frames(5000);
}

#[test]
fn a_new_dial_is_not_taken_for_one_that_crossed() {
    for first in [0, 1] {
        let mut pair = [Worker::new(), Worker::new()];
        pair.sort_by_key(|worker| worker.me.id);
        pair.rotate_left(first);
        let [a, b] = &mut pair;
        a.connect(b, 0);
        for number in 0..3 {
            let link = b.connect(a, 0);
            b.send(link, number, CHUNK);
            if number < 2 {
                b.lane.disconnect(link);
            }
        }
        wait_until("the other side", || {
            pair.iter_mut().for_each(|worker| _ = worker.turn());
            let rests = |it: &mut Worker| it.lane.arm() != Armed::Busy && !it.is_readable();
            pair.iter_mut().all(rests)
        });
        assert_eq!(pair[0].heard.order, "fdufduf");
        assert_eq!(pair[1].heard.order, "");
        pair[0].assert_frames(3);
    }
}

#[test]
fn a_blocked_sender_is_woken_by_one_turn_of_its_receiver() {
    for len in [8, 1000, CHUNK] {
        let (mut a, mut b, link) = Worker::dialled();
        b.turn();
        for _ in 0..3 {
            assert!((0..10_000).any(|number| a.try_send(link, number, len) == Sent::NoRoom));
            a.fall_asleep();
            b.turn();
            assert!(a.is_readable());
            assert_eq!(a.lane.arm(), Armed::Busy);
            // Having been told once, a sender may give up and sleep.
            a.fall_asleep();
            b.fall_asleep();
            a.send(link, 0, len);
        }
    }
}

#[test]
fn a_dialler_with_the_wrong_secret_learns_that() {
    let (mut a, mut b) = (Worker::new(), Worker::new());
    let mut peer = b.me;
    peer.secret = a.me.secret;
    let link = a.lane.connect(&peer, &b.lane.address(), 0).unwrap();
    a.send(link, 0, 8);
    assert_eq!(b.turn().order, "");
    assert_says(&a.cause(), PermissionDenied, "secret");
}
