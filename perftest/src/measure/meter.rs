//! Times iterations at almost no cost to them: the clock is read once in a batch of many.
//!
//! Averages come from the whole time. A latency percentile comes from single iterations, timed at
//! irregular distances, less the cost of reading the clock. In a burst no iteration has a time of
//! its own, so there the percentile is taken over the means of short batches.

use crate::input::Spec;
use hdrhistogram::Histogram;
use std::ops::Range;
use std::time::{Duration, Instant};
use ucs::Result;

/// A batch lasts as long as this many readings of the clock, which are slow on some machines.
const READINGS_PER_BATCH: u32 = 1000;
const SHORTEST_BATCH: Duration = Duration::from_micros(20);
const INTERVAL: Duration = Duration::from_secs(1);
/// How many samples should lie beyond the percentile.
const TAIL: f64 = 128.0;

/// The state of a measurement.
#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    pub iterations: u64,
    /// Seconds per message at the chosen rank.
    pub percentile: f64,
    /// How many timings the percentile rests on.
    pub samples: u64,
    /// Seconds per message, and messages per second.
    pub seconds: f64,
    pub rate: f64,
    /// The same since the previous report.
    pub recent_seconds: f64,
    pub recent_rate: f64,
}

impl Figures {
    /// The figures of threads that ran side by side: rates add up, and times are averaged.
    pub fn combine(threads: &[Self]) -> Self {
        let sum = |of: fn(&Self) -> f64| threads.iter().map(of).sum::<f64>();
        let mean = |of| sum(of) / threads.len() as f64;
        Self {
            iterations: threads.iter().map(|it| it.iterations).sum(),
            samples: threads.iter().map(|it| it.samples).sum(),
            percentile: mean(|it| it.percentile),
            seconds: mean(|it| it.seconds),
            rate: sum(|it| it.rate),
            recent_seconds: mean(|it| it.recent_seconds),
            recent_rate: sum(|it| it.recent_rate),
        }
    }
}

/// Measures a known number of iterations, in one or more rounds.
pub struct Meter<'a> {
    total: u64,
    /// The messages in one iteration.
    trips: f64,
    rank: f64,
    /// Whether single iterations are timed.
    singles: bool,
    /// In a burst a batch is whole windows: part of one would time only the posting.
    step: u64,
    longest_batch: u64,
    batch: Duration,
    clock_cost: Duration,
    /// Picoseconds per iteration.
    histogram: Histogram<u64>,
    samples: u64,
    done: u64,
    /// The time of the rounds that have ended.
    banked: Duration,
    round: Range<u64>,
    round_start: Instant,
    batch_start: Instant,
    /// The iterations and the time at the previous report.
    reported: (u64, Duration),
    report: &'a mut dyn FnMut(Figures),
}

impl<'a> Meter<'a> {
    /// A meter for `total` iterations of `trips` messages each, which calls `report` every second.
    pub fn new(spec: &Spec, trips: u32, total: u64, report: &'a mut dyn FnMut(Figures)) -> Self {
        let singles = spec.measures_latency();
        let tail = spec.rank.min(100.0 - spec.rank) / 100.0;
        let mut readings = [(); 31].map(|()| Instant::now().elapsed());
        readings.sort();
        let clock_cost = readings[readings.len() / 2];
        Self {
            total,
            trips: trips.into(),
            rank: spec.rank,
            singles,
            step: spec.window as u64,
            longest_batch: match singles {
                true => (total as f64 * tail / TAIL) as u64,
                false => u64::MAX,
            },
            batch: SHORTEST_BATCH.max(clock_cost * READINGS_PER_BATCH),
            clock_cost,
            // Up to an hour, allocated now so that recording never does.
            histogram: Histogram::new_with_max(1 << 52, 3).expect("the bounds are valid"),
            samples: 0,
            done: 0,
            banked: Duration::ZERO,
            round: 0..0,
            round_start: Instant::now(),
            batch_start: Instant::now(),
            reported: (0, Duration::ZERO),
            report,
        }
    }

    /// Starts the clock for `round`.
    pub fn start(&mut self, round: Range<u64>) {
        (self.round, self.round_start) = (round, Instant::now());
    }

    /// Stops the clock, once the round's data has arrived.
    pub fn stop(&mut self) {
        self.banked += self.round_start.elapsed();
    }

    /// Calls `iteration` with each number of the round.
    #[inline(always)]
    pub fn run(&mut self, mut iteration: impl FnMut(u64) -> Result<()>) -> Result<()> {
        let (mut next, end, mut batch) = (self.round.start, self.round.end, self.step);
        self.batch_start = Instant::now();
        while next < end {
            let count = batch.min(end - next);
            for number in next..next + count {
                iteration(number)?;
            }
            next += count;
            batch = self.lap(count);
        }
        Ok(())
    }

    /// Ends a batch of `count` iterations, and returns the length of the next.
    #[inline(never)]
    fn lap(&mut self, count: u64) -> u64 {
        let now = Instant::now();
        self.done += count;
        if count == 1 || !self.singles {
            let took = (now - self.batch_start).saturating_sub(self.clock_cost);
            let weight = if self.singles { 1 } else { count };
            let each = (took.as_nanos() as u64).saturating_mul(1000) / count;
            self.histogram.saturating_record_n(each, weight);
            self.samples += 1;
        }
        let elapsed = self.banked + (now - self.round_start);
        if elapsed - self.reported.1 >= INTERVAL && self.done < self.total {
            let figures = self.figures_at(elapsed);
            (self.report)(figures);
            self.reported = (self.done, elapsed);
        }
        let fitting = self.batch.div_duration_f64(elapsed) * self.done as f64;
        let fitting = (fitting as u64).min(self.longest_batch);
        let next = match (self.singles, count) {
            (false, _) => fitting.max(1).next_multiple_of(self.step),
            // A fixed distance could keep meeting, or missing, something periodic in a lane.
            (true, 1) => {
                fitting + (self.samples.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 61).min(fitting)
            }
            (true, _) => 1,
        };
        let is_timed_alone = self.singles && next <= 1;
        self.batch_start = if is_timed_alone { Instant::now() } else { now };
        next.max(1)
    }

    /// The figures of the rounds that have ended.
    pub fn figures(&self) -> Figures {
        self.figures_at(self.banked)
    }

    fn figures_at(&self, elapsed: Duration) -> Figures {
        let each = |iterations: u64, time: Duration| {
            time.as_secs_f64().max(1e-9) / (iterations.max(1) as f64 * self.trips)
        };
        let seconds = each(self.done, elapsed);
        let recent_seconds = each(self.done - self.reported.0, elapsed - self.reported.1);
        Figures {
            iterations: self.done,
            percentile: self.histogram.value_at_percentile(self.rank) as f64 * 1e-12 / self.trips,
            samples: self.samples,
            seconds,
            rate: 1.0 / seconds,
            recent_seconds,
            recent_rate: 1.0 / recent_seconds,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::input::Draft;

    fn measure(test: &str, rank: &str, total: u64, mut each: impl FnMut(u64)) -> Figures {
        let mut draft = Draft::default();
        draft.set('t', test).unwrap();
        draft.set('R', rank).unwrap();
        let report = &mut |_| {};
        let mut meter = Meter::new(&draft.finish().unwrap(), 1, total, report);
        meter.start(0..total);
        let iteration = |number| {
            each(number);
            Ok(())
        };
        meter.run(iteration).unwrap();
        meter.stop();
        meter.figures()
    }

    #[test]
    fn every_iteration_runs_once_and_in_order() {
        for test in ["ucp_get", "ucp_put_bw"] {
            let mut seen = Vec::new();
            let figures = measure(test, "50", 5000, |number| seen.push(number));
            assert!(seen.into_iter().eq(0..5000));
            assert_eq!(figures.iterations, 5000);
        }
    }

    #[test]
    fn the_highest_rank_sees_a_single_slow_iteration() {
        let pause = Duration::from_millis(20);
        let figures = measure("ucp_get", "100", 5000, |number| {
            if number == 3217 {
                std::thread::sleep(pause);
            }
        });
        assert_eq!(figures.samples, 5000);
        assert!(figures.percentile >= pause.as_secs_f64() * 0.99);
    }
}
