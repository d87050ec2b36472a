//! The `self` lane: a worker's frames to itself, through a bounded queue.
//!
//! A frame comes back on the link that it was sent on. Once the queue has grown, nothing is allocated.

use crate::links::LinkTable;
use crate::room::RoomReports;
use crate::{Armed, Caps, Device, Driver, Features, Header};
use crate::{Identity, Lane, Limits, Link, Sent, Sink};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use ucs::event::failed;
use ucs::memory::SharedFile;
use ucs::{Result, View, error};

const SHORT: usize = 256;
const BCOPY: usize = 32 << 10;
const MAX_BYTES: usize = 128 << 10;
const MAX_FRAMES: usize = 512;
/// Each takes a descriptor while it waits.
const MAX_FILES: usize = 16;

pub(crate) fn driver() -> Arc<dyn Driver> {
    let caps = Caps {
        features: Features::SHARED_MEMORY | Features::OWN_WORKER_ONLY,
        send: Limits::new(SHORT, BCOPY, 0),
        rendezvous_from: 64 << 10,
        latency_ns: 10,
        bytes_per_ns: 20,
        ..Caps::default()
    };
    let open = move |owner: &Identity| {
        Ok(Box::new(Loopback {
            caps: caps.clone(),
            owner: *owner,
            links: LinkTable::default(),
            frames: Vec::new(),
            bodies: Vec::new(),
            files: Vec::new(),
            room: RoomReports::new(),
        }) as _)
    };
    crate::driver::builtin("self", vec![Device::new("memory", Vec::new())], None, open)
}

/// A sink cannot send, so each poll empties the queue and it never has to wrap.
struct Loopback {
    caps: Caps,
    owner: Identity,
    links: LinkTable<()>,
    /// Each with the place of its body.
    frames: Vec<(Link, Header, Range<usize>)>,
    bodies: Vec<u8>,
    /// A file that could not be copied takes its link down.
    files: Vec<(Link, u64, Result<SharedFile>)>,
    room: RoomReports,
}

impl Loopback {
    #[inline]
    fn is_open(&self, link: Link) -> bool {
        self.links.get(link).is_some()
    }

    #[inline]
    fn send(&mut self, link: Link, header: &Header, body: View<'_>, limit: usize) -> Sent {
        if body.len() > limit || !self.is_open(link) {
            return Sent::Invalid;
        }
        let (start, len) = (self.bodies.len(), body.len());
        if self.frames.len() == MAX_FRAMES || start + len > MAX_BYTES {
            return Sent::NoRoom;
        }
        let mut header = *header;
        header.count = header.used().len() as u8;
        self.frames.push((link, header, start..start + len));
        body.append_to(&mut self.bodies);
        Sent::Done
    }

    #[cold]
    fn deliver_files(&mut self, sink: &mut dyn Sink) {
        while !self.files.is_empty() {
            match self.files.remove(0) {
                (link, name, Ok(file)) => sink.file(link, name, file),
                (link, _, Err(cause)) => {
                    self.disconnect(link);
                    sink.down(link, cause);
                }
            }
        }
    }
}

// SAFETY: it has no zcopy operation, and copies every body before the call returns.
unsafe impl Lane for Loopback {
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn connect(&mut self, peer: &Identity, _address: &[u8], channel: u32) -> Result<Link> {
        if peer.id != self.owner.id {
            return Err(error!(Unreachable, "the peer is another worker"));
        }
        self.owner.check(peer.secret)?;
        let key = (peer.id, channel);
        let link = self.links.find(key).unwrap_or(self.links.vacant());
        self.links.insert(link, Some(key), ());
        Ok(link)
    }

    fn disconnect(&mut self, link: Link) {
        self.links.remove(link);
        self.room.forget(link);
        self.frames.retain(|frame| frame.0 != link);
        self.files.retain(|file| file.0 != link);
        let used = self.frames.last().map_or(0, |last| last.2.end);
        self.bodies.truncate(used);
    }

    fn send_short(&mut self, link: Link, header: &Header, body: View<'_>) -> Sent {
        let further_words = header.used().len().saturating_sub(1);
        self.send(link, header, body, SHORT - 8 * further_words)
    }

    fn send_bcopy(&mut self, link: Link, header: &Header, body: View<'_>) -> Sent {
        self.send(link, header, body, BCOPY)
    }

    fn send_file(&mut self, link: Link, name: u64, file: &SharedFile) -> Sent {
        if !self.is_open(link) {
            return Sent::Invalid;
        }
        if self.files.len() == MAX_FILES {
            return Sent::NoRoom;
        }
        let copy = file.as_fd().try_clone_to_owned();
        let copy = (copy.map_err(failed("pass shared memory"))).and_then(SharedFile::adopt);
        let sent = copy.as_ref().map_or(Sent::NoRoom, |_| Sent::Done);
        self.files.push((link, name, copy));
        sent
    }

    fn await_room(&mut self, link: Link) -> bool {
        if self.is_open(link) {
            self.room.promise(link);
            self.room.gain(link);
        }
        self.is_open(link)
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> usize {
        let reported = self.room.deliver(sink) + self.frames.len() + self.files.len();
        if reported == 0 {
            return 0;
        }
        for (link, header, place) in self.frames.drain(..) {
            sink.frame(link, &header, self.bodies[place].into());
        }
        self.bodies.clear();
        if !self.files.is_empty() {
            self.deliver_files(sink);
        }
        reported
    }

    fn service(&mut self, _sink: &mut dyn Sink, _readable: bool) -> usize {
        0
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn arm(&mut self) -> Armed {
        let idle = self.frames.is_empty() && self.files.is_empty() && !self.room.any_due();
        if idle { Armed::Idle } else { Armed::Busy }
    }
}
