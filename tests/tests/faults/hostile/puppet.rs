//! A lane in memory that reports whatever it is told to, within the contract of a lane.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use ucs::{Result, View, ViewMut, error};
use uct::{
    Armed, Caps, Device, Driver, Header, Identity, Incoming, Lane, Limits, Link, Sent, Sink,
    WorkerId,
};

pub enum Report {
    Frame(Header, Vec<u8>),
    /// A zcopy frame.
    Pieces(Header, Body),
    Down,
}

/// A body of which `step` more bytes arrive with each poll.
pub struct Body {
    bytes: Vec<u8>,
    step: usize,
    read: usize,
    arrived: usize,
}

impl Body {
    pub fn new(bytes: Vec<u8>, step: usize) -> Self {
        Self {
            bytes,
            step,
            read: 0,
            arrived: 0,
        }
    }
}

impl Incoming for Body {
    fn offset(&self) -> usize {
        self.read
    }

    fn remaining(&self) -> usize {
        self.bytes.len() - self.read
    }

    fn read(&mut self, to: ViewMut<'_>) -> usize {
        let got = to.copy_from(self.bytes[self.read..self.arrived].into());
        self.read += got;
        got
    }

    fn discard(&mut self) {
        (self.read, self.arrived) = (self.bytes.len(), self.bytes.len());
    }
}

/// The strings of the puppet. A link's number is its channel.
#[derive(Default)]
pub struct Wire {
    pub reports: BTreeMap<u32, VecDeque<Report>>,
    pub up: BTreeSet<u32>,
    /// The words that the worker has sent, among them the names of its requests.
    pub heard: Vec<u64>,
    /// How many more frames it takes, if that is limited.
    pub room: Option<usize>,
    /// Whether frames wait to be written.
    pub gathers: bool,
    unwritten: BTreeSet<u32>,
}

/// The driver. All its lanes share one wire, which leads to `peer`.
#[derive(Clone)]
pub struct Puppet {
    wire: Arc<Mutex<Wire>>,
    peer: WorkerId,
    caps: Caps,
}

impl Puppet {
    pub fn new(peer: WorkerId) -> Self {
        let mut caps = Caps::default();
        caps.send = Limits {
            short: 48,
            bcopy: 256,
            zcopy: 1024,
        };
        (caps.zcopy_from, caps.rendezvous_from) = (600, 2000);
        Self {
            wire: Arc::default(),
            peer,
            caps,
        }
    }

    pub fn wire(&self) -> MutexGuard<'_, Wire> {
        self.wire.lock().unwrap()
    }

    fn send(&self, link: Link, header: &Header, body: View<'_>, limit: usize) -> Sent {
        let mut wire = self.wire();
        assert!(body.len() <= limit, "{header:?} exceeds the lane's limit");
        if !wire.up.contains(&link.0) {
            return Sent::Invalid;
        }
        if wire.room == Some(0) {
            return Sent::NoRoom;
        }
        wire.room = wire.room.map(|room| room - 1);
        // An envelope starts with its request's name.
        let first = body.to_vec().first_chunk().copied().map(u64::from_le_bytes);
        wire.heard.extend(header.used().iter().chain(&first));
        if !wire.gathers {
            return Sent::Done;
        }
        wire.unwritten.insert(link.0);
        Sent::Later
    }
}

impl Driver for Puppet {
    fn name(&self) -> &'static str {
        "puppet"
    }

    fn devices(&self) -> Vec<Device> {
        Vec::new()
    }

    fn open(&self, _: &Identity) -> Result<Box<dyn Lane>> {
        Ok(Box::new(self.clone()))
    }
}

// SAFETY: no call keeps a view, and the lane has no puts or gets.
unsafe impl Lane for Puppet {
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn connect(&mut self, _: &Identity, _: &[u8], channel: u32) -> Result<Link> {
        self.wire().up.insert(channel);
        Ok(Link(channel))
    }

    fn disconnect(&mut self, link: Link) {
        let mut wire = self.wire();
        wire.up.remove(&link.0);
        wire.unwritten.remove(&link.0);
        wire.reports.remove(&link.0);
    }

    fn send_short(&mut self, link: Link, header: &Header, body: View<'_>) -> Sent {
        let limit = self.caps.send.short - 8 * header.used().len().saturating_sub(1);
        self.send(link, header, body, limit)
    }

    fn send_bcopy(&mut self, link: Link, header: &Header, body: View<'_>) -> Sent {
        self.send(link, header, body, self.caps.send.bcopy)
    }

    fn send_zcopy(&mut self, link: Link, header: &Header, body: View<'_>) -> (Sent, usize) {
        (
            self.send(link, header, body, self.caps.send.zcopy),
            body.len().min(700),
        )
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> usize {
        let (wire, mut count) = (&mut *self.wire(), 0);
        for (&channel, reports) in &mut wire.reports {
            let (link, Some(report)) = (Link(channel), reports.pop_front()) else {
                continue;
            };
            if wire.up.insert(channel) {
                sink.up(link, self.peer, channel);
            }
            count += 1;
            match report {
                Report::Frame(header, body) => sink.frame(link, &header, body[..].into()),
                Report::Pieces(header, mut body) => {
                    body.arrived = body.bytes.len().min(body.arrived + body.step);
                    sink.piece(link, &header, &mut body);
                    if body.remaining() > 0 {
                        reports.push_front(Report::Pieces(header, body));
                    }
                }
                Report::Down => {
                    wire.up.remove(&channel);
                    wire.unwritten.remove(&channel);
                    sink.down(link, error!(PeerFailed, "the puppet has died"));
                }
            }
        }
        count
    }

    fn push(&mut self, sink: &mut dyn Sink) {
        let mut wire = self.wire();
        if wire.room != Some(0) {
            let links = std::mem::take(&mut wire.unwritten);
            links.into_iter().for_each(|link| sink.written(Link(link)));
        }
    }

    fn service(&mut self, _: &mut dyn Sink, _: bool) -> usize {
        0
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn arm(&mut self) -> Armed {
        Armed::Busy
    }
}
