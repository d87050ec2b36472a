//! Every rank adds to random cells of a table that is spread over all ranks' symmetric memory.
//!
//! `histogram` joins its launcher's job or starts 3 local ranks; `histogram NETWORK.json RANK` uses
//! a file.

use std::time::{Duration, Instant};
use ucp::{AtomicOp, job::Job};

const CELLS_PER_RANK: usize = 1 << 10;
/// How many updates a rank begins before it waits for them. Batches grow, so that a slow lane ends
/// in time.
const FIRST_BATCH: usize = 64;
const LARGEST_BATCH: usize = 1 << 12;
const RUN: Duration = Duration::from_millis(200);

/// The rank and index of each cell that `rank` updates. Any rank can replay them.
fn updates(rank: usize, size: usize) -> impl Iterator<Item = (usize, usize)> {
    let mut random = fastrand::Rng::with_seed(rank as u64);
    std::iter::repeat_with(move || (random.usize(..size), random.usize(..CELLS_PER_RANK)))
}

fn main() -> ucp::Result<()> {
    let job = Job::from_args(3)?;
    let table = job.allocate::<u64>(CELLS_PER_RANK)?;
    let (mut mine, mut count) = (updates(job.rank(), job.size()), 0);

    job.barrier()?;
    let start = Instant::now();
    while count == 0 || start.elapsed() < RUN {
        let batch = count.clamp(FIRST_BATCH, LARGEST_BATCH);
        for (rank, index) in mine.by_ref().take(batch) {
            table.apply(rank, index, AtomicOp::Add, 1)?;
        }
        job.wait_all()?;
        count += batch;
    }
    let counts = job.all_gather(&count)?;
    let seconds = start.elapsed().as_secs_f64();

    let mut expected = vec![0; CELLS_PER_RANK];
    for (sender, &count) in counts.iter().enumerate() {
        for (rank, index) in updates(sender, job.size()).take(count) {
            expected[index] += u64::from(rank == job.rank());
        }
    }
    assert!(
        table.to_vec() == expected,
        "rank {} has wrong counts",
        job.rank()
    );
    table.release()?;
    if job.rank() == 0 {
        let (total, size) = (counts.iter().sum::<usize>(), job.size());
        let rate = total as f64 / seconds;
        println!("{total} updates on {size} ranks: {rate:.0} updates per second");
    }
    job.finish()
}
