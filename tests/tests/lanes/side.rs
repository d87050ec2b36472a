//! One rank's lane, driven as the contract says that a worker drives it.

use crate::log::{Frame, Log};
use rucx_tests::{Layout, PATIENCE, Patience, Rank, assert_same, pattern};
use std::sync::Arc;
use std::time::Duration;
use ucs::codec::Reader;
use ucs::event::wait_readable;
use ucs::{Error, Settings};
use uct::{Armed, Driver, Header, Identity, Lane, Link, Sent};

/// The lane under test.
pub struct Subject {
    pub layout: Layout,
    pub driver: fn(u64) -> Arc<dyn Driver>,
    /// The groups of cases that it gets.
    pub groups: &'static [&'static str],
}

/// A driver of this build. A missing device fails the test.
pub fn builtin(name: &str) -> Arc<dyn Driver> {
    driver(name, Settings::from_env().unwrap())
}

/// [`builtin`] with another tuning than this CPU's.
pub fn tuned(name: &str, tuning: &str) -> Arc<dyn Driver> {
    let mut settings = Settings::from_env().unwrap();
    settings.set("TUNING", tuning).unwrap();
    driver(name, settings)
}

fn driver(name: &str, mut settings: Settings) -> Arc<dyn Driver> {
    settings.set("TLS", &rucx_tests::transports(name)).unwrap();
    if std::env::var_os("UCX_MAX_RMA_RAILS").is_none() {
        settings.max_rma_rails = 2;
    }
    let mut probes = uct::probe(&settings).into_iter();
    let probe = probes.find(|probe| probe.name == name).unwrap();
    probe.driver.unwrap_or_else(|why| panic!("{name}: {why}"))
}

impl Subject {
    /// Runs `body` on workers that know each other's addresses and have no link yet.
    pub fn run(&self, count: usize, body: impl Fn(Side<'_>) + Sync) {
        self.layout
            .ranks(count)
            .run(|rank| body(Side::open(self, rank)));
    }

    /// Runs `body` on two workers with a link that has carried a frame. Both stay until both are done.
    pub fn linked(&self, body: impl Fn(&mut Side<'_>, Link) + Sync) {
        self.run(2, |mut side| {
            let link = side.link_up(0);
            body(&mut side, link);
            side.barrier();
            assert!(side.log.frames.is_empty(), "a frame too many");
        });
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Short,
    Bcopy,
    Zcopy,
}

pub struct Side<'a> {
    pub rank: &'a Rank,
    pub lane: Box<dyn Lane>,
    pub driver: Arc<dyn Driver>,
    pub log: Log,
    /// Every rank's identity and lane address.
    pub peers: Vec<(Identity, Vec<u8>)>,
    turns: usize,
}

impl<'a> Side<'a> {
    pub fn open(subject: &Subject, rank: &'a Rank) -> Self {
        let driver = (subject.driver)(rank.id() as u64);
        let identity = Identity::generate().unwrap();
        let lane = driver.open(&identity).unwrap();
        let mut ours = Vec::new();
        identity.write(&mut ours);
        let split = ours.len();
        ours.extend(lane.address());
        let parse = |bytes: Vec<u8>| {
            let identity = Identity::read(&mut Reader::new("identity", &bytes)).unwrap();
            (identity, bytes[split..].to_vec())
        };
        let peers = rank.all_gather(&ours).into_iter().map(parse).collect();
        Self {
            rank,
            lane,
            driver,
            log: Log::default(),
            peers,
            turns: 0,
        }
    }

    /// Whether it plays the first part. A lone worker plays both.
    pub fn is_sender(&self) -> bool {
        self.rank.id() == 0
    }

    pub fn is_receiver(&self) -> bool {
        self.rank.id() == self.rank.size() - 1
    }

    /// The rank at the other end of a pair.
    pub fn other(&self) -> usize {
        self.rank.size() - 1 - self.rank.id()
    }

    pub fn connect(&mut self, rank: usize, channel: u32) -> Link {
        let (peer, address) = &self.peers[rank];
        let link = self.lane.connect(peer, address, channel).unwrap();
        self.log.learn(link, peer.id, channel);
        link
    }

    pub fn disconnect(&mut self, link: Link) {
        self.lane.disconnect(link);
        self.log.forget(link);
    }

    /// The sender dials the receiver, and a frame goes each way.
    pub fn link_up(&mut self, channel: u32) -> Link {
        let link = if self.is_sender() {
            let link = self.connect(self.other(), channel);
            self.say(link, 1);
            link
        } else {
            self.until("a link", |log| log.ups.pop_front()).0
        };
        if self.is_receiver() {
            self.hear(link, 1);
            self.say(link, 2);
        }
        if self.is_sender() {
            self.hear(link, 2);
        }
        self.barrier();
        link
    }

    pub fn is_readable(&self, within: Duration) -> bool {
        let descriptor = self.lane.descriptor();
        descriptor.is_some_and(|descriptor| wait_readable(descriptor, Some(within)))
    }

    pub fn service(&mut self) -> usize {
        let readable = self.is_readable(Duration::ZERO);
        self.lane.service(&mut self.log, readable)
    }

    /// One turn of a worker, with no call that the contract does not promise the lane.
    pub fn turn(&mut self) -> usize {
        let mut events = 0;
        if !self.log.unwritten.is_empty() {
            self.lane.push(&mut self.log);
        }
        if !self.log.links.is_empty() {
            events += self.lane.poll(&mut self.log);
        }
        self.turns += 1;
        if self.turns.is_multiple_of(8) {
            events += self.service();
        }
        events
    }

    pub fn barrier(&mut self) {
        self.rank.barrier_with(|| self.turn());
    }

    /// Turns until `find` gives something.
    #[track_caller]
    pub fn drive<T>(&mut self, what: &str, mut find: impl FnMut(&mut Self) -> Option<T>) -> T {
        let mut patience = Patience::new(what);
        loop {
            if let Some(found) = find(self) {
                return found;
            }
            patience.turn(self.turn());
        }
    }

    /// Turns until `find` gives something, which must come before any link goes down.
    #[track_caller]
    pub fn until<T>(&mut self, what: &str, mut find: impl FnMut(&mut Log) -> Option<T>) -> T {
        self.drive(what, |side| {
            let found = find(&mut side.log);
            let downs = &side.log.downs;
            assert!(found.is_some() || downs.is_empty(), "{what}: {downs:?}");
            found
        })
    }

    /// Sleeps whenever the lane allows, until `find` gives something.
    #[track_caller]
    pub fn sleep_until<T>(&mut self, mut find: impl FnMut(&mut Self) -> Option<T>) -> T {
        let mut patience = Patience::new("something to wake for");
        loop {
            let events = self.turn();
            if let Some(found) = find(self) {
                return found;
            }
            patience.turn(events);
            match self.lane.arm() {
                Armed::Busy => continue,
                Armed::For(limit) => _ = self.is_readable(limit.min(PATIENCE)),
                Armed::Idle => assert!(self.is_readable(PATIENCE), "a wakeup was lost"),
            }
            patience.turn(self.service());
        }
    }

    #[track_caller]
    pub fn await_down(&mut self, link: Link) -> Error {
        let (gone, cause) = self.until("a link to go down", |log| log.downs.pop_front());
        assert_eq!(gone, link, "{cause}");
        cause
    }

    /// One attempt, and how much of the body it took.
    pub fn offer(&mut self, link: Link, form: Form, header: &Header, body: &[u8]) -> (Sent, usize) {
        // A copy that is spoilt at once: no send may use its body after the call.
        let mut copy = body.to_vec();
        let view = copy[..].into();
        let (sent, taken) = match form {
            Form::Short => (self.lane.send_short(link, header, view), body.len()),
            Form::Bcopy => (self.lane.send_bcopy(link, header, view), body.len()),
            Form::Zcopy => self.lane.send_zcopy(link, header, view),
        };
        copy.fill(0);
        if sent == Sent::Later {
            self.log.unwritten.insert(link);
        }
        (sent, taken)
    }

    /// Asks for a report of room on a link that has just had none, and says whether one will come.
    pub fn await_room(&mut self, link: Link) -> bool {
        let promised = self.lane.await_room(link);
        self.log.awaiting.extend(promised.then_some(link));
        promised
    }

    /// Repeats `attempt` for as long as there is no room. Like callers of both kinds, it mostly
    /// waits for a report, and sometimes just tries on every turn.
    #[track_caller]
    pub fn insist(&mut self, link: Link, mut attempt: impl FnMut(&mut Self) -> Sent) -> Sent {
        let (asks, mut waits) = (!self.turns.is_multiple_of(3), false);
        let sent = self.drive("room", |side| {
            if waits && side.log.awaiting.contains(&link) {
                return None;
            }
            let sent = attempt(side);
            waits = sent == Sent::NoRoom && asks && side.await_room(link);
            (sent != Sent::NoRoom).then_some(sent)
        });
        assert_ne!(sent, Sent::Invalid, "links down: {:?}", self.log.downs);
        sent
    }

    /// Sends a frame, or for zcopy as many as the body takes.
    #[track_caller]
    pub fn send(&mut self, link: Link, form: Form, header: &Header, mut body: &[u8]) {
        loop {
            let mut taken = 0;
            let _ = self.insist(link, |side| {
                let sent;
                (sent, taken) = side.offer(link, form, header, body);
                sent
            });
            assert!(taken > 0 || body.is_empty(), "taken, but none of it");
            body = &body[taken..];
            if body.is_empty() {
                return;
            }
        }
    }

    /// Checks that the next frames are what [`Side::send`] made of these arguments.
    #[track_caller]
    pub fn expect(&mut self, link: Link, form: Form, header: &Header, body: &[u8]) {
        let mut whole = Vec::new();
        loop {
            let frame = self.next_frame();
            assert_eq!(
                (frame.link, frame.header.kind, frame.header.used()),
                (link, header.kind, header.used())
            );
            assert_eq!(frame.in_pieces, form == Form::Zcopy);
            whole.extend_from_slice(&frame.body);
            if form != Form::Zcopy || whole.len() >= body.len() {
                return assert_same(&whole, body);
            }
        }
    }

    #[track_caller]
    pub fn next_frame(&mut self) -> Frame {
        self.until("a frame", |log| log.frames.pop_front())
    }

    /// Sends a small numbered frame.
    #[track_caller]
    pub fn say(&mut self, link: Link, number: u64) {
        let body = pattern(number, 8);
        self.send(link, Form::Short, &Header::new(1, [number]), &body);
    }

    #[track_caller]
    pub fn hear(&mut self, link: Link, number: u64) {
        let body = pattern(number, 8);
        self.expect(link, Form::Short, &Header::new(1, [number]), &body);
    }

    /// Waits until no frame needs a further call.
    #[track_caller]
    pub fn await_written(&mut self) {
        self.until("written", |log| log.unwritten.is_empty().then_some(()));
    }

    #[track_caller]
    pub fn await_delivered(&mut self, link: Link) {
        self.await_written();
        self.drive("delivery", |side| {
            side.lane.is_delivered(link).then_some(())
        });
    }

    /// Sends numbered frames to a peer that does not poll, until many tries in a row find no room.
    /// Returns how many were taken.
    pub fn fill(&mut self, link: Link) -> u64 {
        let (mut count, mut refusals) = (0, 0);
        while refusals < 20 {
            match self.offer_filler(link, count) {
                Sent::Done | Sent::Later => (count, refusals) = (count + 1, 0),
                Sent::NoRoom => refusals += 1,
                Sent::Invalid => panic!("links down: {:?}", self.log.downs),
            }
            assert!(count < 100_000, "the lane never fills");
            if refusals > 0 && self.rank.size() > 1 {
                self.turn();
            }
        }
        count
    }

    fn filler(&self, number: u64) -> (Header, Vec<u8>) {
        let len = self.lane.caps().send.bcopy.min(4000);
        (Header::new(2, [number]), pattern(number, len))
    }

    pub fn offer_filler(&mut self, link: Link, number: u64) -> Sent {
        let (header, body) = self.filler(number);
        self.offer(link, Form::Bcopy, &header, &body).0
    }

    /// Checks the frames of [`Side::fill`].
    #[track_caller]
    pub fn expect_fillers(&mut self, link: Link, count: u64) {
        for number in 0..count {
            let (header, body) = self.filler(number);
            self.expect(link, Form::Bcopy, &header, &body);
        }
    }

    /// Passes numbers from the sender to the receiver, outside the lane and without polling it.
    pub fn tell(&self, number: u64) {
        self.rank.send(self.other(), &number.to_ne_bytes());
    }

    pub fn learn(&self) -> u64 {
        u64::from_ne_bytes(self.rank.recv(self.other()).try_into().unwrap())
    }
}
