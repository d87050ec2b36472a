//! When the helper looks at a worker, and what may wake it in between.
//!
//! A wake-up costs the owner's CPU up to 50 µs on a virtual machine. So each one that was of no use
//! doubles the pause before the next look, up to 33 ms, and one that spared a peer a long wait makes
//! the pause short again. While the owner stays away the helper has no timer, and sleeps on the lanes.

use std::time::{Duration, Instant};

const SHORTEST_PAUSE: Duration = Duration::from_micros(64);
const MOST_DOUBLINGS: u32 = 9;
/// Help for an owner that is back sooner costs more than it spares: a reward brings nine wake-ups.
const WORTHWHILE: Duration = Duration::from_micros(500);
/// How long one worker may keep the helper from the others.
const SLICE: Duration = Duration::from_micros(500);
/// The first slice of an absence. An owner on the same CPU cannot come back until it has ended.
const FIRST_SLICE: Duration = Duration::from_micros(50);
/// How often in a row it wakes for messages that could have waited, before it takes a pause.
const SPARE_WAKEUPS: u8 = 2;

/// What came of a turn for an absent owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Turn {
    /// The owner is inside the worker.
    Refused,
    /// A thread is blocked in the worker, and wakes for whatever comes.
    Attended,
    /// Something has moved that a peer was waiting for.
    Helped,
    /// Something has arrived that could have waited.
    Heard,
    /// Nothing has moved, but another turn is due.
    Unsettled,
    /// There is nothing to do, and the lanes were not to be armed.
    Quiet,
    /// There is nothing to do until the worker's descriptor says so.
    Armed,
    /// Nothing more may be taken until the owner has collected what waits.
    Saturated,
}

/// What wakes the helper besides its timer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Hearing {
    Nothing,
    /// Peers on this host that have waited for some microseconds.
    Nudges,
    /// Every event of the worker.
    Everything,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    /// The pause is over, and the owner has or has not just been polling.
    Timer {
        polled: bool,
    },
    Event,
}

pub(super) struct Policy {
    pub hearing: Hearing,
    /// The longest that the next look may be put off.
    pub pause: Option<Duration>,
    doublings: u32,
    spare: u8,
    /// When the helper's first look ended, unless the owner has been back since.
    since: Option<Instant>,
    /// Whether it has helped, in a way that has not been rewarded.
    helped: bool,
    /// Whether help has earned it a second nudge after one that finds the owner inside, and perhaps about to leave.
    retries: bool,
}

impl Policy {
    pub fn new() -> Self {
        Self {
            hearing: Hearing::Nudges,
            pause: Some(SHORTEST_PAUSE * (1 << MOST_DOUBLINGS)),
            doublings: MOST_DOUBLINGS,
            spare: SPARE_WAKEUPS,
            since: None,
            helped: false,
            retries: false,
        }
    }

    fn back_off(&mut self, hearing: Hearing) {
        self.doublings = (self.doublings + 1).min(MOST_DOUBLINGS);
        (self.hearing, self.pause) = (hearing, Some(SHORTEST_PAUSE * (1 << self.doublings)));
    }

    /// Rewards help once the owner has stayed away for long enough, and says whether it has.
    fn weigh(&mut self, now: Instant) -> bool {
        let long = self.since.is_some_and(|since| now - since >= WORTHWHILE);
        if long && std::mem::take(&mut self.helped) {
            self.doublings = 0;
        }
        long
    }

    /// Looks at the worker. `turn` takes one, and is told whether to arm the lanes if they are quiet.
    pub fn look(
        &mut self,
        cause: Cause,
        now: impl Fn() -> Instant,
        mut turn: impl FnMut(bool) -> Turn,
    ) {
        match cause {
            Cause::Timer { polled: true } if self.since.is_none() => {
                return self.back_off(Hearing::Nudges);
            }
            Cause::Timer { .. } => self.spare = SPARE_WAKEUPS,
            Cause::Event if self.hearing == Hearing::Nothing => return,
            Cause::Event => {}
        }
        let nudged = cause == Cause::Event && self.hearing == Hearing::Nudges;
        let otherwise = if nudged {
            Hearing::Nothing
        } else {
            Hearing::Nudges
        };
        let (start, mut heard, mut helped) = (now(), false, false);
        self.weigh(start);
        let first = self.since.is_none();
        (self.hearing, self.pause) = loop {
            let turn = turn(helped || (!nudged && (!heard || self.spare > 0)));
            let end = now();
            if first && turn != Turn::Refused {
                self.since = Some(end);
            }
            match turn {
                Turn::Attended if !nudged => break (Hearing::Nudges, None),
                Turn::Refused if nudged && std::mem::take(&mut self.retries) => {
                    return self.back_off(Hearing::Nudges);
                }
                Turn::Refused | Turn::Quiet | Turn::Attended => return self.back_off(otherwise),
                Turn::Helped => {
                    (helped, self.helped, self.retries) = (true, true, true);
                    self.spare = SPARE_WAKEUPS;
                }
                Turn::Heard => heard = true,
                Turn::Unsettled => {}
                Turn::Armed => break (Hearing::Everything, None),
                Turn::Saturated => break (Hearing::Nothing, None),
            }
            match end - start > if first { FIRST_SLICE } else { SLICE } {
                true if first && (helped || !nudged) => {
                    break (Hearing::Nothing, Some(2 * FIRST_SLICE));
                }
                true if helped => break (Hearing::Nudges, Some(Duration::ZERO)),
                true => return self.back_off(otherwise),
                false => {}
            }
        };
        self.spare = self.spare.saturating_sub((heard && !helped).into());
    }

    /// The owner has come back.
    pub fn owner_returns(&mut self, now: Instant) {
        let hearing = match self.weigh(now) {
            true => self.hearing.min(Hearing::Nudges),
            false => Hearing::Nothing,
        };
        (self.since, self.helped) = (None, false);
        self.back_off(hearing);
    }
}

#[cfg(test)]
mod tests {
    use super::{Cause::Event, Hearing::*, Turn::*, *};

    const LONGEST: Option<Duration> = Some(Duration::from_micros(32_768));
    const ABSENT: Cause = Cause::Timer { polled: false };

    /// A new policy, on a clock that stands still. Each step returns the hearing and the pause.
    struct Trial(Policy, Instant);

    impl Trial {
        fn new() -> Self {
            Self(Policy::new(), Instant::now())
        }

        /// A look in which `moves` come first, and then the lanes are quiet.
        fn look(&mut self, cause: Cause, moves: &[Turn]) -> (Hearing, Option<Duration>) {
            let mut moves = moves.iter().copied();
            let turn = |arm| moves.next().unwrap_or(if arm { Armed } else { Quiet });
            self.0.look(cause, || self.1, turn);
            assert_eq!(moves.next(), None);
            (self.0.hearing, self.0.pause)
        }

        fn ignores(&mut self, cause: Cause) -> (Hearing, Option<Duration>) {
            self.0.look(cause, || self.1, |_| panic!("it took a turn"));
            (self.0.hearing, self.0.pause)
        }

        fn back_after(&mut self, away: Duration) -> (Hearing, Option<Duration>) {
            self.0.owner_returns(self.1 + away);
            (self.0.hearing, self.0.pause)
        }
    }

    #[test]
    fn a_polling_owner_is_left_alone_and_an_absent_one_needs_no_timer() {
        let (mut trial, polling) = (Trial::new(), Cause::Timer { polled: true });
        assert_eq!(trial.ignores(polling), (Nudges, LONGEST));
        assert_eq!(trial.look(ABSENT, &[]), (Everything, None));
    }

    #[test]
    fn a_blocked_owner_needs_no_timer_until_it_wakes() {
        let mut trial = Trial::new();
        assert_eq!(trial.look(ABSENT, &[Attended]), (Nudges, None));
        assert_eq!(trial.back_after(WORTHWHILE), (Nudges, LONGEST));
    }

    #[test]
    fn a_useless_nudge_is_the_last_until_the_timer() {
        for moves in [&[][..], &[Refused], &[Attended], &[Heard]] {
            let mut trial = Trial::new();
            assert_eq!(trial.look(Event, moves), (Nothing, LONGEST));
            trial.ignores(Event);
        }
    }

    #[test]
    fn help_earns_one_more_nudge_that_finds_the_owner_inside() {
        let mut trial = Trial::new();
        trial.look(Event, &[Helped]);
        trial.back_after(WORTHWHILE);
        assert_eq!(trial.look(Event, &[Refused]).0, Nudges);
        assert_eq!(trial.look(Event, &[Refused]).0, Nothing);
    }

    #[test]
    fn help_shortens_the_pause_only_if_the_owner_stayed_away() {
        for (away, expected) in [
            (WORTHWHILE, (Nudges, Some(2 * SHORTEST_PAUSE))),
            (WORTHWHILE / 2, (Nothing, LONGEST)),
        ] {
            let mut trial = Trial::new();
            assert_eq!(trial.look(Event, &[Helped]), (Everything, None));
            assert_eq!(trial.back_after(away), expected);
        }
    }

    #[test]
    fn an_owner_that_was_only_displaced_soon_gets_its_cpu_back() {
        let (mut trial, spent) = (Trial::new(), std::cell::Cell::new(Duration::ZERO));
        let endless = |_| {
            spent.set(spent.get() + FIRST_SLICE / 2);
            Helped
        };
        trial.0.look(Event, || trial.1 + spent.get(), endless);
        assert_eq!(trial.ignores(Event), (Nothing, Some(2 * FIRST_SLICE)));
        assert!(spent.get() < 2 * FIRST_SLICE);
        let away = spent.get() + WORTHWHILE / 2;
        assert_eq!(trial.back_after(away), (Nothing, LONGEST));
    }

    #[test]
    fn messages_that_could_wait_soon_stop_waking_it() {
        let mut trial = Trial::new();
        trial.look(ABSENT, &[]);
        for _ in 0..SPARE_WAKEUPS {
            assert_eq!(trial.look(Event, &[Heard]), (Everything, None));
        }
        assert_eq!(trial.look(Event, &[Heard]), (Nudges, LONGEST));
    }
}
