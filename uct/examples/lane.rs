//! Sends a frame between two lanes of one kind, with no `ucp`: `lane [shm|tcp]`.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};
use ucs::memory::SharedFile;
use ucs::{Error, Settings, View};
use uct::{Header, Identity, Incoming, Link, Sent, Sink, Token, WorkerId};

/// Keeps the first frame, or why a link has failed.
#[derive(Default)]
struct Inbox(Option<ucs::Result<(u64, Vec<u8>)>>);

impl Sink for Inbox {
    fn frame(&mut self, _: Link, header: &Header, body: View<'_>) {
        self.0 = Some(Ok((header.words[0], body.to_vec())));
    }

    fn down(&mut self, _: Link, cause: Error) {
        self.0 = Some(Err(cause));
    }

    fn piece(&mut self, _: Link, _: &Header, body: &mut dyn Incoming) {
        body.discard();
    }

    fn up(&mut self, _: Link, _: WorkerId, _: u32) {}
    fn written(&mut self, _: Link) {}
    fn completed(&mut self, _: Token, _: View<'_>) {}
    fn notified(&mut self, _: Link, _: u32) {}
    fn file(&mut self, _: Link, _: u64, _: SharedFile) {}
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let name = std::env::args().nth(1).unwrap_or("shm".into());
    let probe = uct::probe(&Settings::from_env()?)
        .into_iter()
        .find(|it| it.name == name);
    let driver = probe.ok_or("there is no such lane")?.driver?;
    let (ours, theirs) = (Identity::generate()?, Identity::generate()?);
    let (mut sender, mut receiver) = (driver.open(&ours)?, driver.open(&theirs)?);
    let link = sender.connect(&theirs, &receiver.address(), 0)?;

    // A lane never queues or waits. Until the link is open it has no room, and the caller tries again.
    let (mut sent, mut inbox, start) = (Sent::NoRoom, Inbox::default(), Instant::now());
    while inbox.0.is_none() && start.elapsed() < Duration::from_secs(60) {
        if sent == Sent::NoRoom {
            sent = sender.send_short(link, &Header::new(1, [42]), b"hello"[..].into());
        }
        for lane in [&mut sender, &mut receiver] {
            lane.push(&mut inbox);
            lane.poll(&mut inbox);
            lane.service(&mut inbox, true);
        }
    }
    let (word, body) = inbox.0.ok_or("nothing has come")??;
    println!("{word} and {:?} came over {name}", String::from_utf8(body)?);
    Ok(())
}
