//! The tags of a job's messages. From the top: a set bit, the topic (2 bits), the topic's label
//! (41) and the sender (20).

use crate::TagMatch;

const RANK_BITS: u32 = 20;
const LABEL_BITS: u32 = 41;

/// The most ranks that a job can have.
pub(super) const MAX_SIZE: usize = 1 << RANK_BITS;
const SENDER: u64 = MAX_SIZE as u64 - 1;

/// What a message is about. Those of one topic and sender keep their order.
#[derive(Clone, Copy)]
pub(super) enum Topic {
    /// The application's own, with its tag.
    User(u32),
    /// A step of one of this team's collectives.
    Step(u64),
    /// Why the sender will take no more steps with this team.
    Broken(u64),
    /// Where the next flow on this channel goes.
    Offer(u16),
    /// How a flow on this channel ended.
    End(u16),
}

impl Topic {
    /// The tag under which `sender` sends it.
    #[inline]
    pub fn by(self, sender: usize) -> u64 {
        let (topic, label) = match self {
            Self::User(tag) => (0, tag.into()),
            Self::Step(team) => (1, team),
            Self::Broken(team) => (2, team),
            Self::Offer(channel) => (3, channel.into()),
            Self::End(channel) => (3, 1 << 16 | u64::from(channel)),
        };
        let label = label & ((1 << LABEL_BITS) - 1);
        ((4 | topic) << LABEL_BITS | label) << RANK_BITS | sender as u64
    }

    pub fn by_anyone(self) -> TagMatch {
        TagMatch::masked(self.by(0), !SENDER)
    }
}

pub(super) fn sender(tag: u64) -> usize {
    (tag & SENDER) as usize
}
