//! A lane with memory that its peers may access. One process may drive many.

use crate::{Patience, assert_same, pattern};
use std::collections::VecDeque;
use std::time::Duration;
use ucs::codec::Reader;
use ucs::event::wait_readable;
use ucs::memory::{Mapping, Rights, SharedFile};
use ucs::{Error, Result, View, ViewMut};
use uct::{
    Driver, Header, Identity, Incoming, Lane, Link, MemoryKey, Registration, Sent, Sink, Target,
    Token, WorkerId,
};

/// What a lane has reported.
#[derive(Default)]
pub struct Heard {
    /// The links that came up.
    pub ups: Vec<Link>,
    /// The links that went down, and why.
    pub downs: Vec<(Link, Error)>,
    /// Each frame's link and first header word.
    pub frames: VecDeque<(Link, u64)>,
    /// What each completion fetched.
    pub completions: VecDeque<Vec<u8>>,
    /// The values of notifications.
    pub notifications: Vec<u32>,
}

impl Sink for Heard {
    fn up(&mut self, link: Link, _: WorkerId, _: u32) {
        self.ups.push(link);
    }

    fn down(&mut self, link: Link, cause: Error) {
        self.downs.push((link, cause));
    }

    fn frame(&mut self, link: Link, header: &Header, body: View<'_>) {
        assert_same(&body.to_vec(), &pattern(header.words[0], body.len()));
        self.frames.push_back((link, header.words[0]));
    }

    fn completed(&mut self, _: Token, fetched: View<'_>) {
        self.completions.push_back(fetched.to_vec());
    }

    fn notified(&mut self, _: Link, value: u32) {
        self.notifications.push(value);
    }

    fn piece(&mut self, _: Link, _: &Header, _: &mut dyn Incoming) {
        panic!("an RDMA lane has no zcopy frames");
    }

    fn written(&mut self, _: Link) {
        panic!("an RDMA lane holds no frame back");
    }

    fn file(&mut self, _: Link, _: u64, _: SharedFile) {
        panic!("an RDMA lane carries no files");
    }
}

/// A lane, and zeroed memory with all rights.
pub struct Station {
    /// The lane.
    pub lane: Box<dyn Lane>,
    /// What it has reported.
    pub heard: Heard,
    /// Its worker.
    pub identity: Identity,
    registration: Box<dyn Registration>,
    mapping: Mapping,
}

/// Turns all the stations until `find` gives something.
#[track_caller]
pub fn drive<T>(
    stations: &mut [Station],
    what: &str,
    mut find: impl FnMut(&mut [Station]) -> Option<T>,
) -> T {
    let mut patience = Patience::new(what);
    loop {
        if let Some(found) = find(stations) {
            return found;
        }
        patience.turn(stations.iter_mut().map(Station::turn).sum());
    }
}

impl Station {
    /// Opens a lane, and registers `size` bytes.
    pub fn open(driver: &dyn Driver, size: usize) -> Result<Self> {
        let (identity, mapping) = (Identity::generate()?, Mapping::private(size, None)?);
        let domain = driver.domain().expect("an RDMA lane has a domain");
        Ok(Self {
            lane: driver.open(&identity)?,
            heard: Heard::default(),
            identity,
            // SAFETY: the memory is dropped last, and reached only through views.
            registration: unsafe { domain.register(mapping.as_ptr(), size, true, Rights::all()) }?,
            mapping,
        })
    }

    /// Ends the registration of its memory, and makes a new one.
    pub fn register_anew(&mut self, driver: &dyn Driver) -> Result<()> {
        let domain = driver.domain().expect("an RDMA lane has a domain");
        // The old one must be gone before the new one is made, and an empty one stands in.
        for len in [0, self.memory().len()] {
            // SAFETY: as in `open`.
            self.registration =
                unsafe { domain.register(self.mapping.as_ptr(), len, true, Rights::all()) }?;
        }
        Ok(())
    }

    /// Its memory.
    pub fn memory(&self) -> ViewMut<'_> {
        self.mapping.view()
    }

    /// What [`Station::connect`] takes.
    pub fn card(&self) -> Vec<u8> {
        let mut card = Vec::new();
        self.identity.write(&mut card);
        card.extend((self.mapping.as_ptr() as u64).to_le_bytes());
        self.registration.remote_key().write(&mut card);
        card.extend(self.lane.address());
        card
    }

    /// Makes a link, and returns the start of the peer's memory.
    pub fn connect(&mut self, card: &[u8], channel: u32) -> Target {
        let mut card = Reader::new("card", card);
        let (peer, address) = (Identity::read(&mut card).unwrap(), card.u64().unwrap());
        let key = MemoryKey::read(&mut card).unwrap();
        let link = self.lane.connect(&peer, card.rest(), channel).unwrap();
        Target {
            link,
            rail: 0,
            address,
            key,
        }
    }

    /// Services and polls the lane.
    pub fn turn(&mut self) -> usize {
        let readable = wait_readable(self.lane.descriptor().unwrap(), Some(Duration::ZERO));
        self.lane.service(&mut self.heard, readable) + self.lane.poll(&mut self.heard)
    }

    /// Turns until `find` gives something, which must come before any link goes down.
    #[track_caller]
    pub fn until<T>(&mut self, what: &str, mut find: impl FnMut(&mut Self) -> Option<T>) -> T {
        let known = self.heard.downs.len();
        drive(std::slice::from_mut(self), what, |one| {
            let (found, downs) = (find(&mut one[0]), &one[0].heard.downs);
            assert!(found.is_some() || downs.len() == known, "{what}: {downs:?}");
            found
        })
    }

    /// Repeats an operation for as long as there is no room.
    #[track_caller]
    pub fn insist(&mut self, mut attempt: impl FnMut(&mut dyn Lane) -> Sent) -> Sent {
        let sent = self.until("room", |it| {
            Some(attempt(&mut *it.lane)).filter(|&sent| sent != Sent::NoRoom)
        });
        assert_ne!(sent, Sent::Invalid, "{:?}", self.heard.downs);
        sent
    }

    /// Runs an operation that takes a token, with no other outstanding, and returns what it fetched.
    #[track_caller]
    pub fn complete(&mut self, mut attempt: impl FnMut(&mut dyn Lane, Token) -> Sent) -> Vec<u8> {
        match self.insist(|lane| attempt(lane, Token::default())) {
            Sent::Done => Vec::new(),
            _ => self.until("a completion", |it| it.heard.completions.pop_front()),
        }
    }

    /// Tries once to send a frame with this number, and its pattern as the body.
    pub fn offer(&mut self, link: Link, number: u64, len: usize) -> Sent {
        self.lane.send_bcopy(
            link,
            &Header::new(0, [number]),
            pattern(number, len)[..].into(),
        )
    }

    /// Starts zcopy puts or gets between `len` bytes at `offset` of its memory and the same offset
    /// of the peer's, in pieces as large as the lane allows. Returns how many.
    #[track_caller]
    pub fn transfer(&mut self, put: bool, peer: Target, offset: usize, len: usize) -> usize {
        let (limit, key) = (self.lane.caps().put.zcopy, self.registration.local_key());
        let whole = self.memory().skip(offset).take(len);
        // SAFETY: the memory outlives the lane.
        let whole = unsafe { ViewMut::from_raw(whole.as_ptr(), whole.len()) };
        for start in (0..len).step_by(limit) {
            let (piece, address) = (
                whole.skip(start).take(limit),
                peer.address + (offset + start) as u64,
            );
            let target = Target { address, ..peer };
            // SAFETY: the piece is registered under `key`, and outlives the lane.
            let _ = self.insist(|lane| unsafe {
                match put {
                    true => lane.put_zcopy(&target, piece.view(), key, None, Token::default()),
                    false => lane.get_zcopy(&target, piece, key, Token::default()),
                }
            });
        }
        len.div_ceil(limit)
    }

    /// Waits for exactly this many completions, and then for a flush.
    #[track_caller]
    pub fn settle(&mut self, link: Link, completions: usize) {
        self.until("completions", |it| {
            (it.heard.completions.len() == completions).then_some(())
        });
        self.heard.completions.clear();
        self.complete(|lane, token| lane.flush(link, token));
    }
}
