//! Sums an array over all ranks around a ring, in chunked flows on two channels.
//!
//! Each channel takes half of the array, in one segment per rank. A segment goes round once
//! collecting every rank's part, and once more to hand the sum out.
//!
//! `ring_allreduce` joins its launcher's job or starts 3 local ranks; `ring_allreduce NETWORK.json
//! RANK` uses a file.

use std::ops::Range;
use std::time::{Duration, Instant};
use ucp::{Region, job::Job};

const CHANNELS: u16 = 2;
/// In bytes. An unoptimised build adds too slowly to measure anything, and takes small ones.
const CHUNK: usize = if cfg!(debug_assertions) { 2 } else { 64 } << 10;
const SEGMENT: usize = 4 * CHUNK;
const RUN: Duration = Duration::from_millis(200);

/// Adds the words at `from` in `scratch` to those at `to` in `data`.
fn add(scratch: &Region, from: Range<usize>, data: &Region, to: usize) -> ucp::Result<()> {
    let [mut theirs, mut ours] = [(); 2].map(|()| vec![0u32; from.len() / 4]);
    scratch.read(from.start, bytemuck::cast_slice_mut(&mut theirs))?;
    data.read(to, bytemuck::cast_slice_mut(&mut ours))?;
    for (sum, part) in ours.iter_mut().zip(theirs) {
        *sum = sum.wrapping_add(part);
    }
    data.write(to, bytemuck::cast_slice(&ours))
}

fn allreduce(job: &Job, data: &Region, scratch: &Region) -> ucp::Result<()> {
    let (rank, size) = (job.rank(), job.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let nth = |index: usize| index * SEGMENT..(index + 1) * SEGMENT;
    // What a step sends is what the step before received.
    let segment =
        |channel, step| nth(usize::from(channel) * size + (rank + 2 * size - step) % size);

    for step in 0..2 * (size - 1) {
        let summing = step < size - 1;
        let (mut inflows, mut outflows) = (Vec::new(), Vec::new());
        for channel in 0..CHANNELS {
            inflows.push(match summing {
                true => job.recv_flow(previous, channel, scratch, nth(channel.into()))?,
                false => job.recv_flow(previous, channel, data, segment(channel, step + 1))?,
            });
        }
        for channel in 0..CHANNELS {
            let mut outflow = job.send_flow(next, channel)?;
            outflow.start_send(data, segment(channel, step), CHUNK)?;
            outflows.push(outflow);
        }
        // Each chunk is summed as it lands, while later ones are under way.
        for _ in 0..SEGMENT / CHUNK {
            for (channel, inflow) in (0..).zip(&mut inflows) {
                let chunk = inflow.next_chunk()?.expect("the flow has this many chunks");
                if summing {
                    let to = segment(channel, step + 1).start + chunk.place.start % SEGMENT;
                    add(scratch, chunk.place, data, to)?;
                }
            }
        }
        outflows.into_iter().try_for_each(|flow| flow.finish())?;
        for inflow in inflows {
            assert_eq!(inflow.finish()?, SEGMENT);
        }
    }
    Ok(())
}

fn main() -> ucp::Result<()> {
    let job = Job::from_args(3)?;
    let (size, channels) = (job.size(), usize::from(CHANNELS));
    let data = job.context().allocate(channels * size * SEGMENT)?;
    let scratch = job.context().allocate(channels * SEGMENT)?;
    let multiples = |factor: usize| -> Vec<u32> {
        let words = 1..=data.len() / 4;
        words.map(|word| word.wrapping_mul(factor) as u32).collect()
    };
    let (input, sum) = (multiples(job.rank() + 1), multiples(size * (size + 1) / 2));

    let run = || {
        data.write(0, bytemuck::cast_slice(&input))?;
        job.barrier()?;
        let start = Instant::now();
        allreduce(&job, &data, &scratch)?;
        let time = start.elapsed();
        let right = data.to_vec() == bytemuck::cast_slice::<_, u8>(&sum);
        assert!(right, "rank {} has a wrong sum", job.rank());
        job.all_gather(&time)
            .map(|times| times.into_iter().fold(time, Duration::max))
    };
    // The first run connects the channels.
    run()?;
    let (mut runs, mut time) = (0, Duration::ZERO);
    while time < RUN && runs < 1000 {
        (runs, time) = (runs + 1, time + run()?);
    }
    if job.rank() == 0 {
        let moved = (runs * data.len() * 2 * (size - 1) / size) as f64;
        let rate = moved / time.as_secs_f64() / 1e6;
        println!(
            "{} bytes on {size} ranks: bus bandwidth {rate:.1} MB/s",
            data.len()
        );
    }
    job.finish()
}
