//! Tells the layer above that a link which had no room may have some: through its sink if it asked
//! for that, and otherwise by keeping it awake once.

use crate::links::{LinkSet, link_set};
use crate::{Link, Sink};

pub struct RoomReports {
    promised: LinkSet,
    due: LinkSet,
    /// Whether a link has gained room that no report will tell of.
    unreported: bool,
}

impl RoomReports {
    pub fn new() -> Self {
        Self {
            promised: link_set(),
            due: link_set(),
            unreported: false,
        }
    }

    /// The link's next gain of room is to be reported.
    pub fn promise(&mut self, link: Link) {
        self.promised.insert(link);
    }

    pub fn is_promised(&self, link: Link) -> bool {
        self.promised.contains(&link)
    }

    /// A retry on the link has become worth making.
    pub fn gain(&mut self, link: Link) {
        match self.promised.swap_remove(&link) {
            true => _ = self.due.insert(link),
            false => self.unreported = true,
        }
    }

    /// The link has ended, and must not be mentioned again.
    pub fn forget(&mut self, link: Link) {
        self.promised.swap_remove(&link);
        self.due.swap_remove(&link);
    }

    #[inline]
    pub fn any_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// Makes the reports that are due, and returns how many.
    #[inline]
    pub fn deliver(&mut self, sink: &mut dyn Sink) -> usize {
        let count = self.due.len();
        if count > 0 {
            std::iter::from_fn(|| self.due.pop()).for_each(|link| sink.room(link));
        }
        count
    }

    /// Whether the worker must stay awake. Room that was not asked about keeps it so only once, so
    /// that a caller which has given up its operation can sleep.
    pub fn keep_awake(&mut self) -> bool {
        std::mem::take(&mut self.unreported) || self.any_due()
    }
}
