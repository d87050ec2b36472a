//! Tests of the lane's insides, with both ends in one process.

mod dials;
mod frames;
mod hostile;
#[cfg(loom)]
mod interleavings;
mod processes;
mod sleep;

use super::lane::Shm;
use crate::{Armed, Header, Identity, Incoming, Lane, Link, Sent, Sink, Token, WorkerId};
use std::time::{Duration, Instant};
use ucs::event::wait_readable;
use ucs::memory::SharedFile;
use ucs::{Error, View};

/// All that a lane has reported.
#[derive(Default)]
pub struct Heard {
    /// `u` for up, `f` for a frame and `d` for down, in order.
    pub order: String,
    pub ups: Vec<Link>,
    pub rooms: Vec<Link>,
    pub downs: Vec<(Link, Error)>,
    pub frames: Vec<(Link, u8, Vec<u64>, Vec<u8>)>,
    pub files: Vec<(u64, SharedFile)>,
}

impl Sink for Heard {
    fn up(&mut self, link: Link, _: WorkerId, _: u32) {
        self.order.push('u');
        self.ups.push(link);
    }

    fn down(&mut self, link: Link, cause: Error) {
        self.order.push('d');
        self.downs.push((link, cause));
    }

    fn frame(&mut self, link: Link, header: &Header, body: View<'_>) {
        self.order.push('f');
        self.frames
            .push((link, header.kind, header.used().to_vec(), body.to_vec()));
    }

    fn room(&mut self, link: Link) {
        self.rooms.push(link);
    }

    fn file(&mut self, _: Link, name: u64, file: SharedFile) {
        self.files.push((name, file));
    }

    fn piece(&mut self, _: Link, _: &Header, _: &mut dyn Incoming) {
        panic!("the lane has no zcopy");
    }

    fn written(&mut self, _: Link) {
        panic!("the lane never answers `Later`");
    }

    fn completed(&mut self, _: Token, _: View<'_>) {
        panic!("the lane takes no token");
    }

    fn notified(&mut self, _: Link, _: u32) {
        panic!("the lane has no put");
    }
}

/// A lane and what it has reported.
pub struct Worker {
    lane: Shm,
    heard: Heard,
}

/// Repeats `step` until it says that it is done.
#[track_caller]
fn until(mut step: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !step() {
        assert!(Instant::now() < deadline, "the deadline passed");
        std::thread::yield_now();
    }
}

/// The body of the frame that carries `number`.
fn body(number: u64, len: usize) -> Vec<u8> {
    let mut bytes = number
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .to_le_bytes()
        .repeat(len / 8 + 1);
    bytes.truncate(len);
    bytes
}

impl Worker {
    fn new() -> Self {
        Self::with_timeout(Duration::from_secs(600))
    }

    fn with_timeout(handshake: Duration) -> Self {
        let mut settings = ucs::Settings::default();
        settings.handshake_timeout = handshake;
        Self {
            lane: Shm::open(&Identity::generate().unwrap(), &settings).unwrap(),
            heard: Heard::default(),
        }
    }

    /// Two workers, and the first one's link to the second, which has not looked yet.
    fn dialled() -> (Self, Self, Link) {
        let (mut a, b) = (Self::new(), Self::new());
        let link = a.connect(&b, 0);
        (a, b, link)
    }

    fn connect(&mut self, peer: &Self, channel: u32) -> Link {
        self.lane
            .connect(&peer.lane.owner, &peer.lane.address(), channel)
            .unwrap()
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
        (0..10_000)
            .find(|&number| self.try_send(link, number, len) == Sent::NoRoom)
            .unwrap()
    }

    fn is_readable(&self) -> bool {
        wait_readable(self.lane.descriptor().unwrap(), Some(Duration::ZERO))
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
            self.lane.arm() == Armed::Idle && !self.is_readable()
        });
    }

    /// The numbers of the frames so far, each of which must have its own body.
    fn numbers(&self) -> Vec<u64> {
        let check = |(_, _, words, bytes): &(Link, u8, Vec<u64>, Vec<u8>)| {
            assert!(
                *bytes == body(words[0], bytes.len()),
                "frame {} has a wrong body",
                words[0]
            );
            words[0]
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
