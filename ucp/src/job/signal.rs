//! A put that sets a word behind it, and the wait for such a word.

use super::peers::{blame, within};
use super::{Pod, Symmetric};
use crate::{AtomicOp, ErrorKind, Result, Word};
use bytemuck::cast_slice;
use std::time::{Duration, Instant};
use ucs::error;

/// A store into a mapping wakes nobody. So a wait spins and yields at first, and then naps for an
/// eighth of the time that it has taken.
const AWAKE: Duration = Duration::from_micros(200);
const LONGEST_NAP: Duration = Duration::from_millis(10);

impl<T: Pod> Symmetric<T> {
    /// Writes `data` at `index` of the array of `rank`, and then applies `op` to the element `at` of
    /// that rank's `signals`. Whoever sees that change sees all of the data.
    ///
    /// It returns once `data` is free. [`Job::wait_all`](super::Job::wait_all) waits for the effect.
    ///
    /// ```
    /// # let job = ucp::job::Job::builder().or_local(1).join()?;
    /// let (halo, step) = (job.allocate::<f64>(2)?, job.allocate::<u64>(1)?);
    /// let next = (job.rank() + 1) % job.size();
    /// halo.put_signal(next, 0, &[0.5, 1.5], (&step, 0), ucp::AtomicOp::Add, 1)?;
    /// step.wait_until(0, |step| step >= 1)?;
    /// assert_eq!(halo.to_vec(), [0.5, 1.5]);
    /// # Ok::<(), ucp::Error>(())
    /// ```
    pub fn put_signal<W: Pod + Word>(
        &self,
        rank: usize,
        index: usize,
        data: &[T],
        (signals, at): (&Symmetric<W>, usize),
        op: AtomicOp,
        operand: W,
    ) -> Result<()> {
        let (remote, offset) = (self.remote(rank)?, self.offset(index, data.len())?);
        let (signal, word) = (signals.remote(rank)?, signals.offset(at, 1)?);
        if remote.endpoint() != signal.endpoint() {
            return Err(error!(InvalidInput, "the signals belong to another job"));
        }
        (remote.put(offset, cast_slice::<T, u8>(data)))
            .and_then(|()| remote.endpoint().fence())
            .and_then(|()| signal.apply(word, op, operand))
            .map_err(blame(rank))?;
        // A lane may have gathered the signal, and the caller is about to compute.
        self.team().peers.worker.progress();
        Ok(())
    }
}

impl<T: Pod + Word> Symmetric<T> {
    /// Waits until `is_ready` holds for an element of this rank's array, and returns that value. It
    /// fails if a member of the team has died, or all the others have left.
    ///
    /// Once it has waited for a while it sleeps, and may be late by an eighth of its time, up to 10 ms.
    pub fn wait_until(&self, index: usize, mut is_ready: impl FnMut(T) -> bool) -> Result<T> {
        let (peers, ranks, mut word) = (&self.team().peers, self.team().ranks(), [T::zeroed()]);
        let mut look = || {
            let read = self.read(index, &mut word).map(|()| word[0]);
            Some(read).filter(|read| read.as_ref().map_or(true, |&word| is_ready(word)))
        };
        if let Some(result) = look() {
            return result;
        }
        let (start, deadline) = (Instant::now(), peers.deadline());
        let until = |span| deadline.into_iter().chain([Instant::now() + span]).min();
        let awaited = || format!("element {index}");
        match peers.wait(until(AWAKE), awaited, &mut look) {
            Err(cause) if cause.kind() == ErrorKind::TimedOut => {}
            result => return result,
        }
        let mut watching = false;
        loop {
            if start.elapsed() > LONGEST_NAP && !std::mem::replace(&mut watching, true) {
                ranks.iter().for_each(|&rank| peers.watch(rank));
            }
            peers.poll();
            let is_late = deadline.is_some_and(|it| it <= Instant::now());
            let late = || is_late.then(|| error!(TimedOut, "the deadline has passed"));
            let failure = peers.deserted_by(ranks).or_else(late);
            if let Some(result) = look() {
                return result;
            } else if let Some(cause) = failure {
                return Err(within(format_args!("waiting for {}", awaited()), &cause));
            }
            let nap = LONGEST_NAP.min(start.elapsed() / 8);
            peers.worker.wait(until(nap));
        }
    }
}
