//! One lane with one link, driven the way a worker would drive it.

use crate::input::{Form, Spec};
use crate::measure::{Bytes, Carrier, Peer, Spin, Traffic};
use std::time::Duration;
use ucs::clock::Pacer;
use ucs::codec::Reader;
use ucs::memory::{Mapping, SharedFile};
use ucs::{Error, Result, View, ViewMut, error};
use uct::{Driver, Header, Identity, Incoming, Lane, Link, Sent, Sink, Token, WorkerId};
use zerocopy::IntoBytes;

/// What the lane has reported.
#[derive(Default)]
pub struct Inbox {
    /// How many whole messages have arrived.
    pub messages: u64,
    /// How many operations with a token have completed.
    pub completions: u64,
    /// The start of what the last completion fetched.
    pub fetched: [u8; 8],
    pub file: Option<SharedFile>,
    /// Where messages and fetched data go. A completion's token holds its offset.
    pub buffer: Option<Mapping>,
    /// The offset of the next message.
    pub at: usize,
    /// How far that offset moves on after each message.
    pub stride: usize,
    /// The bytes in a message's body, which zcopy may bring in several frames.
    pub body_len: usize,
    filled: usize,
    /// Whether frames wait for a push.
    unwritten: bool,
    failure: Option<Error>,
}

impl Inbox {
    fn place(&self, at: usize) -> ViewMut<'_> {
        match &self.buffer {
            Some(buffer) => buffer.view().skip(at),
            None => ViewMut::from(&mut [][..]),
        }
    }

    /// Keeps the header only when it will be compared, and returns where the body goes.
    fn place_body(&self, header: &Header) -> ViewMut<'_> {
        let (place, words) = (self.place(self.at), header.used().as_bytes());
        if self.stride != 0 {
            place.copy_from(words.into());
        }
        place.skip(words.len())
    }

    fn arrived(&mut self) {
        self.messages += 1;
        self.at += self.stride;
        self.filled = 0;
    }
}

impl Sink for Inbox {
    fn up(&mut self, _: Link, _: WorkerId, _: u32) {}

    fn down(&mut self, _: Link, cause: Error) {
        self.failure = Some(cause);
    }

    fn frame(&mut self, _: Link, header: &Header, body: View<'_>) {
        if self.stride != 0 {
            self.place_body(header).copy_from(body);
        }
        self.arrived();
    }

    fn piece(&mut self, _: Link, header: &Header, body: &mut dyn Incoming) {
        let whole = self.place_body(header).take(self.body_len);
        let place = whole.skip(self.filled);
        if body.remaining() > place.len() {
            self.failure = Some(error!(Malformed, "a frame is longer than its message"));
            return body.discard();
        }
        self.filled += body.read(place);
        if self.filled == self.body_len {
            self.arrived();
        }
    }

    fn written(&mut self, _: Link) {
        self.unwritten = false;
    }

    fn completed(&mut self, token: Token, fetched: View<'_>) {
        ViewMut::from(&mut self.fetched[..]).copy_from(fetched);
        self.place(token.0 as usize).copy_from(fetched);
        self.completions += 1;
    }

    fn notified(&mut self, _: Link, _: u32) {}

    fn file(&mut self, _: Link, _: u64, file: SharedFile) {
        self.file = Some(file);
    }
}

/// A lane and its link to the peer. The lane is dropped before the memory that it may touch.
pub struct Port {
    pub lane: Box<dyn Lane>,
    pub link: Link,
    pub inbox: Inbox,
    pub form: Form,
    /// What the report calls the way in which the test hands over its data.
    pub protocol: &'static str,
    pub name: &'static str,
    pacer: Pacer,
}

impl Port {
    pub fn connect(driver: &dyn Driver, spec: &Spec, peer: Peer<'_>) -> Result<Self> {
        let identity = Identity::generate()?;
        let mut lane = driver.open(&identity)?;
        let mut address = Vec::new();
        identity.write(&mut address);
        address.extend(lane.address());
        let address = peer.exchange(address)?;
        let mut reader = Reader::new("lane address", &address);
        let link = lane.connect(&Identity::read(&mut reader)?, reader.rest(), 0)?;
        let form = super::form(spec, driver.name(), lane.caps())?;
        Ok(Self {
            lane,
            link,
            inbox: Inbox::default(),
            form,
            protocol: form.name(),
            name: driver.name(),
            pacer: Pacer::default(),
        })
    }

    /// Turns the lane until `done` holds.
    #[inline(always)]
    pub fn wait(&mut self, done: impl Fn(&Inbox) -> bool) -> Result<()> {
        let mut spin = Spin::default();
        while !done(&self.inbox) {
            spin.turn(self.progress()?);
        }
        Ok(())
    }

    /// Repeats `operation` until the lane takes it, and says whether it answered [`Sent::Later`].
    #[inline(always)]
    pub fn post(&mut self, mut operation: impl FnMut(&mut dyn Lane, Link) -> Sent) -> Result<bool> {
        let mut spin = Spin::default();
        loop {
            match operation(&mut *self.lane, self.link) {
                Sent::Done => return Ok(false),
                Sent::Later => return Ok(true),
                Sent::NoRoom => spin.turn(self.progress()?),
                Sent::Invalid => break,
            }
        }
        let name = self.name;
        Err(error!(Unsupported, "the {name} lane refused the operation"))
    }

    /// [`Port::post`] for a frame.
    #[inline(always)]
    pub fn send(&mut self, operation: impl FnMut(&mut dyn Lane, Link) -> Sent) -> Result<()> {
        if self.post(operation)? {
            self.inbox.unwritten = true;
        }
        Ok(())
    }
}

impl Carrier for Port {
    #[inline]
    fn progress(&mut self) -> Result<bool> {
        if self.inbox.unwritten {
            self.lane.push(&mut self.inbox);
        }
        let mut events = self.lane.poll(&mut self.inbox);
        if self.pacer.due() {
            let is_readable = |fd| ucs::event::wait_readable(fd, Some(Duration::ZERO));
            let readable = self.lane.descriptor().is_some_and(is_readable);
            events += self.lane.service(&mut self.inbox, readable);
        }
        self.inbox.failure.take().map_or(Ok(events > 0), Err)
    }

    fn traffic(&self) -> Traffic {
        Traffic {
            lane: self.name.into(),
            used: Vec::new(),
            ranges: vec![(self.protocol.into(), 0)],
        }
    }
}

/// `len` private bytes whose pages exist.
pub fn pages(len: usize) -> Result<Mapping> {
    Mapping::private(len.max(8), None)?.touched(len.max(8))
}

impl Bytes for Mapping {
    #[inline(always)]
    fn store(&mut self, at: usize, bytes: &[u8]) -> Result<()> {
        self.view().skip(at).copy_from(bytes.into());
        Ok(())
    }

    #[inline(always)]
    fn load(&self, at: usize, bytes: &mut [u8]) -> Result<()> {
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        ViewMut::from(bytes).copy_from(self.view().view().skip(at));
        Ok(())
    }
}
