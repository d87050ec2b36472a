//! The side channel: a private tcp lane whose reports wait in a queue, so that each can be acted
//! on after the RDMA completions that came before it.

use crate::{Armed, Header, Identity, Incoming, Lane, Link, Sent, Sink, Token, WorkerId};
use std::collections::VecDeque;
use ucs::memory::SharedFile;
use ucs::{Error, Result, Settings, View};

pub(super) enum Report {
    Up(WorkerId, u32),
    Down(Error),
    Frame(u8, Vec<u8>),
    Room,
}

#[derive(Default)]
struct Inbox {
    reports: VecDeque<(Link, Report)>,
}

impl Sink for Inbox {
    fn up(&mut self, link: Link, peer: WorkerId, channel: u32) {
        self.reports.push_back((link, Report::Up(peer, channel)));
    }

    fn down(&mut self, link: Link, cause: Error) {
        self.reports.push_back((link, Report::Down(cause)));
    }

    fn frame(&mut self, link: Link, header: &Header, body: View<'_>) {
        self.reports
            .push_back((link, Report::Frame(header.kind, body.to_vec())));
    }

    fn piece(&mut self, _: Link, _: &Header, body: &mut dyn Incoming) {
        body.discard();
    }

    fn room(&mut self, link: Link) {
        self.reports.push_back((link, Report::Room));
    }

    fn written(&mut self, _: Link) {}
    fn completed(&mut self, _: Token, _: View<'_>) {}
    fn notified(&mut self, _: Link, _: u32) {}
    fn file(&mut self, _: Link, _: u64, _: SharedFile) {}
}

pub(super) struct Side {
    pub lane: Box<dyn Lane>,
    inbox: Inbox,
}

impl Side {
    pub fn open(owner: &Identity, settings: &Settings) -> Result<Self> {
        Ok(Self {
            lane: crate::tcp::side_channel(owner, settings)?,
            inbox: Inbox::default(),
        })
    }

    /// Takes in what has arrived, unless older reports are waiting. All are taken out within one
    /// turn, so the lane's other calls never meet an index that the side channel has reused.
    #[inline]
    pub fn poll(&mut self) {
        if self.inbox.reports.is_empty() {
            // A tcp lane also pushes its frames when it is polled.
            self.lane.poll(&mut self.inbox);
        }
    }

    pub fn service(&mut self, readable: bool) {
        self.lane.service(&mut self.inbox, readable);
    }

    #[inline]
    pub fn next_report(&mut self) -> Option<(Link, Report)> {
        self.inbox.reports.pop_front()
    }

    /// Sends a frame, and says whether there was room. If not, a report will tell when to try again.
    pub fn send(&mut self, link: Link, kind: u8, body: &[u8]) -> bool {
        let sent = self
            .lane
            .send_bcopy(link, &Header::new(kind, []), body.into());
        if sent == Sent::NoRoom {
            self.lane.await_room(link);
        }
        matches!(sent, Sent::Done | Sent::Later)
    }

    /// Ends a link that has not been seen to go down, and forgets its reports.
    pub fn disconnect(&mut self, link: Link) {
        // If it has gone down meanwhile, the reports after that are of the next link with its index.
        let mut down = false;
        self.inbox.reports.retain(|(other, report)| {
            let keep = down || *other != link;
            down |= *other == link && matches!(report, Report::Down(_));
            keep
        });
        if !down {
            self.lane.disconnect(link);
        }
    }

    pub fn arm(&mut self) -> Armed {
        if self.inbox.reports.is_empty() {
            self.lane.arm()
        } else {
            Armed::Busy
        }
    }
}
