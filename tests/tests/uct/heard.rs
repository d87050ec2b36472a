//! A sink that keeps all it hears.

use ucs::memory::SharedFile;
use ucs::{Error, ErrorKind, View, ViewMut};
use uct::{Header, Incoming, Link, Sink, Token, WorkerId};

/// Checks an error's kind, and that its message has these words.
#[track_caller]
pub fn assert_says(cause: &Error, kind: ErrorKind, words: &str) {
    let says = cause.to_string().contains(words);
    assert!(cause.kind() == kind && says, "{cause:?}");
}

/// What a sink does with a zcopy body.
#[derive(Clone, Copy, Default)]
pub enum Appetite {
    #[default]
    Read,
    Ignore,
    Unmapped,
}

/// All that a lane has reported.
#[derive(Default)]
pub struct Heard {
    /// `u` for up, `f` for a whole frame and `d` for down, in order.
    pub order: String,
    pub ups: Vec<Link>,
    pub downs: Vec<(Link, Error)>,
    pub frames: Vec<(Link, u8, Vec<u64>, Vec<u8>)>,
    /// The bodies of all frames and pieces.
    pub bytes: Vec<u8>,
    pub written: usize,
    pub appetite: Appetite,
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
        body.append_to(&mut self.bytes);
        self.order.push('f');
    }

    fn piece(&mut self, _: Link, _: &Header, body: &mut dyn Incoming) {
        let mut part = vec![0; body.remaining().min(256 << 10)];
        let got = match self.appetite {
            Appetite::Read => body.read((&mut part[..]).into()),
            Appetite::Ignore => 0,
            // SAFETY: only the kernel meets the pointer, since the tests that ask for this have
            // emptied the batch first.
            Appetite::Unmapped => body.read(unsafe { ViewMut::from_raw(8 as *mut u8, 8) }),
        };
        self.bytes.extend_from_slice(&part[..got]);
    }

    fn written(&mut self, _: Link) {
        self.written += 1;
    }

    fn completed(&mut self, token: Token, _: View<'_>) {
        panic!("{token:?} completed");
    }

    fn notified(&mut self, _: Link, value: u32) {
        panic!("{value} was notified");
    }

    fn file(&mut self, _: Link, name: u64, _: SharedFile) {
        panic!("file {name} came");
    }
}
