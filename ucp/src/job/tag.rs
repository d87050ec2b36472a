//! The tags of a job's messages. From the top: a set bit, the topic (2 bits), the topic's label
//! (41) and the sender (20).

use crate::TagMatch;

const RANK_BITS: u32 = 20;
const LABEL_BITS: u32 = 41;
const SIGNATURE_BITS: u32 = LABEL_BITS - u32::BITS;

/// The most ranks that a job can have.
pub(super) const MAX_SIZE: usize = 1 << RANK_BITS;
const SENDER: u64 = MAX_SIZE as u64 - 1;

/// What a message is about. Those of one topic and sender keep their order.
#[derive(Clone, Copy)]
pub(super) enum Topic {
    /// The application's own, with its tag.
    User(u32),
    /// A step of one of this team's collectives, and that collective's signature.
    Step(u32, u16),
    /// Why the sender will take no more steps with this team.
    Broken(u32),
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
            Self::Step(team, signature) => {
                (1, u64::from(team) << SIGNATURE_BITS | u64::from(signature))
            }
            Self::Broken(team) => (2, team.into()),
            Self::Offer(channel) => (3, channel.into()),
            Self::End(channel) => (3, 1 << 16 | u64::from(channel)),
        };
        ((4 | topic) << LABEL_BITS | label) << RANK_BITS | sender as u64
    }

    pub fn by_anyone(self) -> TagMatch {
        TagMatch::masked(self.by(0), !SENDER)
    }
}

/// The next step of `sender` in a team, whichever collective that belongs to.
#[inline]
pub(super) fn any_step(team: u32, sender: usize) -> TagMatch {
    let signature = ((1 << SIGNATURE_BITS) - 1) << RANK_BITS;
    TagMatch::masked(Topic::Step(team, 0).by(sender), !signature)
}

pub(super) fn sender(tag: u64) -> usize {
    (tag & SENDER) as usize
}
