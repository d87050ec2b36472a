//! A turn in the place of an owner that is away. It only moves bytes: what is due to the user stays
//! queued, and the owner's next turn reports that something has happened.

use super::Core;
use crate::helper::Turn;
use crate::net::OVERHEAD;
use ucs::clock::{MICROSECOND, cycles};

/// So many arrivals in one turn mean that their senders may have had no room.
const CROWD: usize = 16;
/// How long it keeps polling for a peer that it has helped, whose next request would cost a wake-up.
const LINGER: u64 = 10 * MICROSECOND;
/// While turns keep moving bytes, only one in so many looks at the descriptors.
const TURNS_PER_SERVICE: u8 = 16;

#[derive(Default)]
pub(super) struct StandIn {
    /// Whether there has been such a turn since the owner's last service.
    pending: bool,
    /// Set by a new link and by bulk data, behind which a peer waits.
    pub unblocked: bool,
    /// In cycles.
    helped_at: u64,
    turns: u8,
}

impl Core {
    /// If it finds nothing to do, it may `arm` the lanes.
    pub(crate) fn stand_in(&mut self, arm: bool) -> Turn {
        self.pacer.hurry();
        (self.stand_in.pending, self.stand_in.unblocked) = (true, false);
        self.net.tools.helping = true;
        let turn = self.move_bytes(arm);
        self.net.tools.helping = false;
        turn
    }

    fn move_bytes(&mut self, arm: bool) -> Turn {
        let deferred = self.net.deferred();
        let backlog = self.net.tools.staged + (self.net.notices.len() + deferred) * OVERHEAD;
        let has_room = self.net.budget.has_room_for(backlog);
        let (mut sent, mut heard, mut readable) = (self.send_waiting(), 0, false);
        if has_room {
            // A peer that waits is answered before any system call.
            heard = self.poll_lanes();
            sent += self.send_waiting();
            let now = cycles();
            if heard + sent == 0
                && self.net.deferred() == deferred
                && now.wrapping_sub(self.stand_in.helped_at) < LINGER
            {
                self.signs
                    .board
                    .iter()
                    .for_each(|board| board.show_idle(now));
                self.sleep.interrupt();
                return Turn::Unsettled;
            }
            self.stand_in.turns = (self.stand_in.turns + 1) % TURNS_PER_SERVICE;
            if heard + sent == 0 || self.stand_in.turns == 0 {
                let serviced;
                (serviced, readable) = self.read_descriptors();
                (heard, sent) = (heard + serviced, sent + self.send_waiting());
            }
        }
        heard += self.net.deferred() - deferred;
        if heard + sent > 0 {
            self.net.unreported = 1;
            self.sleep.report();
            if sent == 0 && heard < CROWD && !self.stand_in.unblocked {
                return Turn::Heard;
            }
            self.stand_in.helped_at = cycles();
            return Turn::Helped;
        }
        // The turn has disarmed the lanes, on which a sleeper may rely.
        let armed = has_room && (arm || self.sleep.is_armed()) && self.arm_lanes();
        if !armed {
            self.sleep.interrupt();
        }
        match () {
            _ if !has_room => Turn::Saturated,
            _ if readable || (arm && !armed) => Turn::Unsettled,
            _ if arm => Turn::Armed,
            _ => Turn::Quiet,
        }
    }

    /// The owner is making progress again.
    pub(super) fn take_back(&mut self) {
        if std::mem::take(&mut self.stand_in.pending) {
            self.net.resume();
            if !self.sleep.is_armed() {
                self.net.lanes().iter_mut().for_each(|lane| lane.disarm());
            }
        }
    }
}
