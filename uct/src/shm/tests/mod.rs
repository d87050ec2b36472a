//! Tests of the lane's insides, with both ends in one process.

mod dials;
mod frames;
mod hostile;
#[cfg(loom)]
mod interleavings;
mod processes;
mod sleep;

use super::lane::Shm;
use super::link::Connection;
use super::socket::Socket;
use crate::tests::{Heard, assert_says, wait_until as until};
use crate::{Armed, Header, Identity, Lane, Link, Sent};
use std::time::Duration;
use ucs::event::wait_readable;
use ucs::memory::SharedFile;
use ucs::{Error, ErrorKind, View};

/// A lane and what it has reported.
pub struct Worker {
    lane: Shm,
    heard: Heard,
}

/// The body of the frame that carries `number`.
fn body(number: u64, len: usize) -> Vec<u8> {
    let word = number.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes();
    word.repeat(len / 8 + 1)[..len].into()
}

impl Worker {
    fn new() -> Self {
        Self::with_timeout(Duration::from_secs(600))
    }

    fn with_timeout(handshake: Duration) -> Self {
        let mut settings = ucs::Settings::default();
        settings.handshake_timeout = handshake;
        let owner = Identity::generate().unwrap();
        let lane = Shm::open(&owner, &settings, Default::default()).unwrap();
        let heard = Heard::default();
        Self { lane, heard }
    }

    fn two() -> (Self, Self) {
        (Self::new(), Self::new())
    }

    /// Two workers, and the first one's link to the second, which has not looked yet.
    fn dialled() -> (Self, Self, Link) {
        let (mut a, b) = Self::two();
        let link = a.connect(&b, 0);
        (a, b, link)
    }

    /// The same, once it has: the link's first frame then makes its ring.
    fn answered() -> (Self, Self, Link) {
        let (a, mut b, link) = Self::dialled();
        b.turn();
        (a, b, link)
    }

    fn me(&self) -> Identity {
        self.lane.setup.home.owner
    }

    fn connect(&mut self, peer: &Self, channel: u32) -> Link {
        let link = self.lane.connect(&peer.me(), &peer.lane.address(), channel);
        link.unwrap()
    }

    fn connection(&mut self, link: Link) -> &mut Connection {
        self.lane.traffic.links.get_mut(link).unwrap()
    }

    fn socket(&mut self, link: Link) -> &Socket {
        self.connection(link).wire.main().unwrap()
    }

    fn connections(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.lane.traffic.links.iter_mut()
    }

    fn sockets(&mut self) -> usize {
        self.connections().map(|it| it.wire.sockets.len()).sum()
    }

    /// Leaves the sockets of all its links, as a process does that is short of descriptors.
    fn leave(&mut self) {
        self.lane.setup.home.release_reserve();
        self.connections().for_each(|it| it.wire.shed());
        self.lane.setup.home.restore_reserve();
    }

    fn try_send(&mut self, link: Link, number: u64, len: usize) -> Sent {
        let (header, body) = (Header::new(7, [number]), body(number, len));
        match len <= self.lane.caps().send.short {
            true => self.lane.send_short(link, &header, body[..].into()),
            false => self.lane.send_bcopy(link, &header, body[..].into()),
        }
    }

    #[track_caller]
    fn send(&mut self, link: Link, number: u64, len: usize) {
        assert_eq!(self.try_send(link, number, len), Sent::Done);
    }

    /// Sends frames numbered from zero until there is no room, and returns how many.
    fn fill(&mut self, link: Link, len: usize) -> u64 {
        let is_refused = |&number: &u64| self.try_send(link, number, len) == Sent::NoRoom;
        (0..10_000).find(is_refused).unwrap()
    }

    fn wakes_within(&self, limit: Duration) -> bool {
        wait_readable(self.lane.descriptor().unwrap(), Some(limit))
    }

    fn is_readable(&self) -> bool {
        self.wakes_within(Duration::ZERO)
    }

    fn turn(&mut self) -> &Heard {
        let readable = self.is_readable();
        self.lane.service(&mut self.heard, readable);
        self.lane.poll(&mut self.heard);
        &self.heard
    }

    /// Turns until the lane is armed for good.
    fn fall_asleep(&mut self) {
        until(|| {
            self.turn();
            let probes = self.lane.traffic.links.any_bare;
            let is_asleep = match self.lane.arm() {
                Armed::For(span) => probes && span > Duration::from_millis(100),
                armed => armed == Armed::Idle,
            };
            is_asleep && !self.is_readable()
        });
    }

    /// The numbers of the frames so far, each of which must have its own body.
    fn numbers(&self) -> Vec<u64> {
        let check = |(_, _, words, bytes): &(Link, u8, Vec<u64>, Vec<u8>)| {
            let (number, len) = (words[0], bytes.len());
            assert!(*bytes == body(number, len), "body {number} is wrong");
            number
        };
        self.heard.frames.iter().map(check).collect()
    }

    /// Waits for a link to go down, and returns the cause.
    fn cause(&mut self) -> Error {
        until(|| !self.turn().downs.is_empty());
        self.heard.downs.remove(0).1
    }
}

/// A seeded sequence of numbers below the bound given to each call.
fn dice(seed: u64) -> impl FnMut(usize) -> usize {
    let mut random = fastrand::Rng::with_seed(seed);
    move |bound| random.usize(..bound)
}
