//! Times `all_reduce`, for `perftest/compare all_reduce`.
//!
//! `all_reduce MILLISECONDS SIZE...` joins its launcher's job or starts 2 local ranks. For each size in
//! bytes it prints that and the nanoseconds of one sum of doubles.

use std::time::Instant;
use ucp::job::{Job, ReduceOp};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let numbers = std::env::args().skip(1).map(|word| word.parse());
    let numbers: Vec<usize> = numbers.collect::<Result<_, _>>()?;
    let (&milliseconds, sizes) = numbers
        .split_first()
        .ok_or("usage: all_reduce MILLISECONDS SIZE...")?;
    let job = Job::builder().or_local(2).join()?;
    for size in sizes {
        let mut data = vec![1.0; size / 8];
        // The shorter runs are the warm-up.
        for count in (0..40).map(|shift| 2u64 << shift) {
            job.barrier()?;
            let start = Instant::now();
            (0..count).try_for_each(|_| job.all_reduce(ReduceOp::Sum, &mut data))?;
            let took = job.broadcast(0, &start.elapsed())?;
            if count > 2 && took.as_millis() >= milliseconds as u128 / 2 {
                if job.rank() == 0 {
                    println!("{size} {:.2}", took.as_nanos() as f64 / count as f64);
                }
                break;
            }
        }
    }
    Ok(job.finish()?)
}
