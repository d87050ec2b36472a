//! A sink that queues what a lane reports, for an owner that acts on it later.

use crate::{Header, Incoming, Link, Sink, Token, WorkerId};
use std::collections::VecDeque;
use ucs::memory::SharedFile;
use ucs::{Error, View};

pub(crate) enum Report {
    Up(WorkerId, u32),
    Down(Error),
    Frame(u8, Vec<u8>),
    Room,
}

#[derive(Default)]
pub(crate) struct Reports {
    pub queue: VecDeque<(Link, Report)>,
    /// What the last operation to complete has fetched.
    pub fetched: Option<Vec<u8>>,
    /// The value of the last notification.
    pub notice: Option<u32>,
}

impl Sink for Reports {
    fn up(&mut self, link: Link, peer: WorkerId, channel: u32) {
        self.queue.push_back((link, Report::Up(peer, channel)));
    }

    fn down(&mut self, link: Link, cause: Error) {
        self.queue.push_back((link, Report::Down(cause)));
    }

    fn frame(&mut self, link: Link, header: &Header, body: View<'_>) {
        let frame = Report::Frame(header.kind, body.to_vec());
        self.queue.push_back((link, frame));
    }

    fn piece(&mut self, _: Link, _: &Header, body: &mut dyn Incoming) {
        body.discard();
    }

    fn room(&mut self, link: Link) {
        self.queue.push_back((link, Report::Room));
    }

    fn completed(&mut self, _: Token, fetched: View<'_>) {
        self.fetched = Some(fetched.to_vec());
    }

    fn notified(&mut self, _: Link, value: u32) {
        self.notice = Some(value);
    }

    fn written(&mut self, _: Link) {}
    fn file(&mut self, _: Link, _: u64, _: SharedFile) {}
}
