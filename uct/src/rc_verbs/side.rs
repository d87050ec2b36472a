//! The side channel: a private tcp lane whose reports wait in a queue, so that each can be acted
//! on after the RDMA completions that came before it.
//!
//! It is silent nearly always, so each service arms it. Until its descriptor is readable or it is
//! used again, it then costs nothing.

use crate::verbs::{Report, Reports};
use crate::{Armed, Header, Identity, Lane, Link, Sent, tcp::side_channel};
use ucs::{Result, Settings};

pub(super) struct Side {
    pub lane: Box<dyn Lane>,
    pub inbox: Reports,
    /// What it said when it was last armed, or `Busy` if it has been used since.
    rest: Armed,
}

impl Side {
    pub fn open(owner: &Identity, settings: &Settings) -> Result<Self> {
        let (lane, inbox) = (side_channel(owner, settings)?, Reports::default());
        let rest = Armed::Busy;
        Ok(Self { lane, inbox, rest })
    }

    /// The lane, for a call that may give it work.
    pub fn woken(&mut self) -> &mut dyn Lane {
        self.rest = Armed::Busy;
        &mut *self.lane
    }

    #[inline(always)]
    pub fn is_awake(&self) -> bool {
        matches!(self.rest, Armed::Busy)
    }

    #[inline]
    pub fn service(&mut self, readable: bool) {
        if readable || !matches!(self.rest, Armed::Idle) {
            self.lane.service(&mut self.inbox, readable);
            self.arm();
        }
    }

    /// Takes in what has arrived, unless older reports are waiting. All are taken out within one
    /// turn, so the lane's other calls never meet an index that the side channel has reused.
    #[inline]
    pub fn poll(&mut self) {
        if self.is_awake() && self.inbox.queue.is_empty() {
            // A tcp lane also pushes its frames when it is polled.
            self.lane.poll(&mut self.inbox);
        }
    }

    /// Sends a frame, and says whether there was room. If not, a report will tell when to try again.
    pub fn send(&mut self, link: Link, kind: u8, body: &[u8]) -> bool {
        let header = Header::new(kind, []);
        let sent = self.woken().send_bcopy(link, &header, body.into());
        if sent == Sent::NoRoom {
            self.lane.await_room(link);
        }
        matches!(sent, Sent::Done | Sent::Later)
    }

    /// Ends a link that has not been seen to go down, and forgets its reports.
    pub fn disconnect(&mut self, link: Link) {
        // If it has gone down meanwhile, the reports after that are of the next link with its index.
        let mut down = false;
        self.inbox.queue.retain(|(other, report)| {
            let keep = down || *other != link;
            down |= *other == link && matches!(report, Report::Down(_));
            keep
        });
        if !down {
            self.woken().disconnect(link);
        }
    }

    pub fn arm(&mut self) -> Armed {
        self.rest = match self.inbox.queue.is_empty() {
            true => self.lane.arm(),
            false => Armed::Busy,
        };
        self.rest
    }
}
