//! A sink that records what a lane reports, and fails on any report that the contract forbids.

use rucx_tests::{Guarded, Rng};
use std::collections::{HashMap, HashSet, VecDeque};
use ucs::memory::SharedFile;
use ucs::{Error, View};
use uct::{Header, Incoming, Link, Sink, Token, WorkerId};

/// A zcopy frame of this kind is discarded after its first few bytes.
pub const UNWANTED: u8 = 0xDD;

pub struct Frame {
    pub link: Link,
    pub header: Header,
    pub body: Vec<u8>,
    pub in_pieces: bool,
}

#[derive(Default)]
pub struct Log {
    /// The links that this side may use.
    pub links: HashMap<Link, (WorkerId, u32)>,
    /// The links with frames that were `Later`.
    pub unwritten: HashSet<Link>,
    /// The links for which the lane has promised to report room.
    pub awaiting: HashSet<Link>,
    /// The tokens that must complete, by their first word.
    pub outstanding: HashMap<u64, Link>,
    pub ups: VecDeque<(Link, WorkerId, u32)>,
    pub downs: VecDeque<(Link, Error)>,
    pub frames: VecDeque<Frame>,
    pub completions: VecDeque<(u64, Vec<u8>)>,
    pub notifications: VecDeque<u32>,
    pub files: Vec<(u64, SharedFile)>,
    partial: HashMap<Link, (Frame, usize)>,
    dice: Option<Rng>,
}

impl Log {
    /// Records a link that `connect` returned or `up` announced.
    pub fn learn(&mut self, link: Link, peer: WorkerId, channel: u32) {
        for (&other, &ends) in &self.links {
            let same = ends == (peer, channel);
            assert_eq!(other == link, same, "{link:?} beside {other:?} to {ends:?}");
        }
        self.links.insert(link, (peer, channel));
    }

    /// Nothing more may be reported of this link.
    pub fn forget(&mut self, link: Link) {
        self.check(link);
        self.links.remove(&link);
        self.unwritten.remove(&link);
        self.awaiting.remove(&link);
        self.partial.remove(&link);
        self.outstanding.retain(|_, on| *on != link);
    }

    #[track_caller]
    fn check(&self, link: Link) {
        assert!(self.links.contains_key(&link), "{link:?} is not up");
    }
}

impl Sink for Log {
    fn up(&mut self, link: Link, peer: WorkerId, channel: u32) {
        assert!(!self.links.contains_key(&link), "{link:?} is up already");
        self.learn(link, peer, channel);
        self.ups.push_back((link, peer, channel));
    }

    fn down(&mut self, link: Link, cause: Error) {
        self.forget(link);
        self.downs.push_back((link, cause));
    }

    fn frame(&mut self, link: Link, header: &Header, body: View<'_>) {
        self.check(link);
        assert!(!self.partial.contains_key(&link), "a frame passed a piece");
        self.frames.push_back(Frame {
            link,
            header: *header,
            body: body.to_vec(),
            in_pieces: false,
        });
    }

    fn piece(&mut self, link: Link, header: &Header, body: &mut dyn Incoming) {
        self.check(link);
        let (mut frame, len) = self.partial.remove(&link).unwrap_or_else(|| {
            let frame = Frame {
                link,
                header: *header,
                body: Vec::new(),
                in_pieces: true,
            };
            (frame, body.remaining())
        });
        let first = frame.header;
        assert_eq!((header.kind, header.used()), (first.kind, first.used()));
        let dice = self.dice.get_or_insert_with(|| Rng::with_seed(1));
        // Sometimes nothing, sometimes less than has come, sometimes room beyond the body's end.
        for _ in 0..dice.u8(..4) {
            let done = frame.body.len();
            assert_eq!((body.offset(), body.remaining()), (done, len - done));
            let room = [1, 7, 100, 5000, len + 9][dice.usize(..5)];
            let mut buffer = Guarded::new(room, 1);
            let read = body.read((&mut buffer[..]).into());
            assert!(read <= len - done, "a read went past the body");
            frame.body.extend_from_slice(&buffer[..read]);
        }
        if header.kind == UNWANTED && frame.body.len() < len {
            body.discard();
        } else if frame.body.len() < len {
            self.partial.insert(link, (frame, len));
            return;
        }
        self.frames.push_back(frame);
    }

    fn written(&mut self, link: Link) {
        self.check(link);
        self.unwritten.remove(&link);
    }

    fn room(&mut self, link: Link) {
        assert!(self.awaiting.remove(&link), "{link:?} awaits no room");
    }

    fn completed(&mut self, token: Token, fetched: View<'_>) {
        assert_eq!(token.1, !token.0, "a token came back changed");
        let link = self.outstanding.remove(&token.0);
        assert!(link.is_some(), "{token:?} is not outstanding");
        self.completions.push_back((token.0, fetched.to_vec()));
    }

    fn notified(&mut self, link: Link, value: u32) {
        self.check(link);
        self.notifications.push_back(value);
    }

    fn file(&mut self, link: Link, name: u64, file: SharedFile) {
        self.check(link);
        self.files.push((name, file));
    }
}
