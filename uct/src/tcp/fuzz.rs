//! Feeds arbitrary bytes to the parsers of this lane and of listeners.

use super::address::Interfaces;
use super::handshake::Hello;
use super::inbox::{BATCH_LEN, Inbox};
use super::spares::Spares;
use crate::inet::message::{Collector, Kind};
use crate::inet::socket::Source;
use crate::{Header, Host, Identity, Incoming, Link, Secret, Sink, Token, WorkerId};
use std::cell::Cell;
use std::io;
use ucs::memory::SharedFile;
use ucs::{Error, View, ViewMut};

/// A stream that arrives `step` bytes at a time.
struct Trickle<'a> {
    rest: Cell<&'a [u8]>,
    step: usize,
}

impl Source for Trickle<'_> {
    fn receive(&self, to: ViewMut<'_>) -> io::Result<usize> {
        assert!(!to.is_empty(), "an empty read would look like the end");
        let got = to.take(self.step).copy_from(self.rest.get().into());
        self.rest.set(&self.rest.get()[got..]);
        match got {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            got => Ok(got),
        }
    }
}

/// Writes down all that it is given. A zcopy frame's kind says how to treat its body.
#[derive(Default)]
struct Transcript {
    bytes: Vec<u8>,
    /// Whether the header of the open body is written down.
    in_body: bool,
    dawdled: bool,
}

impl Transcript {
    fn note(&mut self, header: &Header) {
        self.bytes.push(header.kind);
        (self.bytes).extend(header.used().iter().flat_map(|word| word.to_le_bytes()));
    }
}

impl Sink for Transcript {
    fn frame(&mut self, _: Link, header: &Header, body: View<'_>) {
        self.note(header);
        body.append_to(&mut self.bytes);
    }

    fn piece(&mut self, _: Link, header: &Header, body: &mut dyn Incoming) {
        if !self.in_body {
            self.note(header);
        }
        self.dawdled = !self.dawdled && header.kind % 4 == 1;
        if header.kind.is_multiple_of(4) {
            body.discard();
        } else if !self.dawdled {
            let mut part = vec![0; usize::from(header.kind) * 16];
            let got = body.read((&mut part[..]).into());
            self.bytes.extend(&part[..got]);
        }
        self.in_body = body.remaining() > 0;
    }

    fn up(&mut self, _: Link, _: WorkerId, _: u32) {}
    fn down(&mut self, _: Link, _: Error) {}
    fn written(&mut self, _: Link) {}
    fn completed(&mut self, _: Token, _: View<'_>) {}
    fn notified(&mut self, _: Link, _: u32) {}
    fn file(&mut self, _: Link, _: u64, _: SharedFile) {}
}

fn transcribe(stream: &[u8], step: usize) -> Vec<u8> {
    let rest = Cell::new(stream);
    let (source, mut inbox) = (Trickle { rest, step }, Inbox::default());
    let (mut batch, mut spares) = (vec![0; BATCH_LEN], Spares::default());
    let mut sink = Transcript::default();
    for _ in 0..2 * stream.len() + 4 {
        let progress = inbox.receive(&source, (&mut batch, &mut spares), Link(0), &mut sink);
        if progress.end.is_some() {
            return sink.bytes;
        }
    }
    panic!("the stream never ended");
}

/// Parses all but the first byte as frames, whole and in pieces of a size that the first byte
/// picks. It panics if the two ways deliver different things.
pub fn fuzz_tcp_frames(bytes: &[u8]) {
    if let Some((&step, stream)) = bytes.split_first() {
        assert!(transcribe(stream, usize::MAX) == transcribe(stream, usize::from(step) + 1));
    }
}

/// Parses the bytes as a hello, a greeting, an answer to either and a lane's address. It panics if
/// they pass for signed with a secret that they cannot know.
pub fn fuzz_tcp_handshake(bytes: &[u8]) {
    let host = |boot| Host { boot, network: 1 };
    let owner = Identity {
        id: WorkerId(0),
        secret: Secret(*b"sixteen of bytes"),
        host: host(1),
    };
    let targets = Interfaces::default().targets(&owner.host, &host(2), bytes);
    assert!((targets.iter().flatten()).all(|target| !target.ip().is_loopback()));

    let (rest, mut collector) = (Cell::new(bytes), Collector::default());
    let Ok(Some(message)) = collector.collect(&Trickle { rest, step: 3 }) else {
        return;
    };
    assert!(bytes.starts_with(&message.kind.with(&message.payload)));
    let verdict = Hello::check(&message.payload, &owner, 0);
    assert!(matches!(verdict, Err(Kind::Reject | Kind::Elsewhere)));
    let hello = Hello {
        target: owner.id,
        dialler: WorkerId(1),
        channel: 0,
        serial: 1,
        refuses: 0,
        port: 0,
        epoch: 0,
    };
    assert!(hello.judge(owner.secret, &message).is_err());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tcp::frame::write_head;

    #[test]
    fn frames_parse_the_same_however_they_are_cut_or_damaged() {
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..300 {
            let mut bytes = vec![random.u8(..)];
            for _ in 0..8 {
                let mut header = Header::new(random.u8(..), [random.u64(..); 4]);
                header.count = random.u8(..5);
                let len = random.usize(1..if round % 50 == 0 { 32_769 } else { 300 });
                write_head(&mut bytes, &header, len, random.bool());
                bytes.extend(std::iter::repeat_with(|| random.u8(..)).take(len));
            }
            assert!(!transcribe(&bytes[1..], 7).is_empty());
            fuzz_tcp_frames(&bytes);
            let place = random.usize(..bytes.len().min(1 << (round % 10)));
            bytes[place] = random.u8(..);
            fuzz_tcp_frames(&bytes[..random.usize(..bytes.len())]);
        }
    }

    #[test]
    fn made_up_handshakes_never_pass() {
        let mut random = fastrand::Rng::with_seed(2);
        for len in 0..80 {
            for kind in [Kind::Hello, Kind::Accept, Kind::Crossed, Kind::Stale] {
                let mut bytes = kind.with(&vec![0; len]);
                fuzz_tcp_handshake(&bytes);
                bytes[random.usize(..8 + len)] = random.u8(..);
                fuzz_tcp_handshake(&bytes);
            }
        }
    }
}
