//! What the tests of the lanes' insides share: waiting, and a sink that keeps all it hears.

use crate::{Header, Incoming, Link, Sink, Token, WorkerId};
use std::time::{Duration, Instant};
use ucs::memory::SharedFile;
use ucs::{Error, ErrorKind, View};

#[track_caller]
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    let (start, mut turns) = (Instant::now(), 0);
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "waited in vain");
        std::thread::sleep(Duration::from_micros((turns / 8).min(1000)));
        turns += 1;
    }
}

/// Checks an error's kind, and that its message has these words.
#[track_caller]
pub fn assert_says(cause: &Error, kind: ErrorKind, words: &str) {
    let says = cause.to_string().contains(words);
    assert!(cause.kind() == kind && says, "{cause:?}");
}

/// All that a lane has reported.
#[derive(Default)]
pub struct Heard {
    /// `u` for up, `f` for a whole frame and `d` for down, in order.
    pub order: String,
    pub ups: Vec<Link>,
    pub rooms: Vec<Link>,
    pub downs: Vec<(Link, Error)>,
    pub frames: Vec<(Link, u8, Vec<u64>, Vec<u8>)>,
    pub files: Vec<(u64, SharedFile)>,
}

impl Sink for Heard {
    fn up(&mut self, link: Link, _: WorkerId, _: u32) {
        self.ups.push(link);
        self.order.push('u');
    }

    fn down(&mut self, link: Link, cause: Error) {
        self.downs.push((link, cause));
        self.order.push('d');
    }

    fn frame(&mut self, link: Link, header: &Header, body: View<'_>) {
        let words = header.used().to_vec();
        self.frames.push((link, header.kind, words, body.to_vec()));
        self.order.push('f');
    }

    fn piece(&mut self, _: Link, header: &Header, _: &mut dyn Incoming) {
        panic!("{header:?} came in pieces");
    }

    fn written(&mut self, _: Link) {}

    fn completed(&mut self, token: Token, _: View<'_>) {
        panic!("{token:?} completed");
    }

    fn notified(&mut self, _: Link, value: u32) {
        panic!("{value} was notified");
    }

    fn file(&mut self, _: Link, name: u64, file: SharedFile) {
        self.files.push((name, file));
    }

    fn room(&mut self, link: Link) {
        self.rooms.push(link);
    }
}
