//! Solves Laplace's equation on a square by Jacobi's method, and checks that against a serial run.
//!
//! Each rank has a band of rows. It puts its outer rows into its neighbours' halos, and works on its
//! inner rows while those travel.
//!
//! `jacobi` joins its launcher's job or starts 3 local ranks; `jacobi NETWORK.json RANK` uses a file.
#![forbid(unsafe_code)]

use ucp::AtomicOp;
use ucp::job::{Element, Job, ReduceOp};

/// Points on a side, those of the fixed border included.
const SIDE: usize = 66;
const STEPS: usize = 100;
/// The signals: how many halos have come from each neighbour.
const FROM_ABOVE: usize = 0;
const FROM_BELOW: usize = 1;

/// A hot border around an uneven inside.
fn initial(row: usize, column: usize) -> f64 {
    match [row, column].iter().any(|&it| it == 0 || it == SIDE - 1) {
        true => 100.0,
        false => ((7 * row + 13 * column) % 50) as f64,
    }
}

fn average(old: impl Fn(usize) -> f64, at: usize) -> f64 {
    (old(at - SIDE) + old(at + SIDE) + old(at - 1) + old(at + 1)) / 4.0
}

fn inside(row: usize) -> std::ops::Range<usize> {
    row * SIDE + 1..(row + 1) * SIDE - 1
}

fn serial() -> Vec<f64> {
    let mut grid: Vec<_> = (0..SIDE * SIDE)
        .map(|at| initial(at / SIDE, at % SIDE))
        .collect();
    for _ in 0..STEPS {
        let old = grid.clone();
        (1..SIDE - 1)
            .flat_map(inside)
            .for_each(|at| grid[at] = average(|at| old[at], at));
    }
    grid
}

fn main() -> ucp::Result<()> {
    let job = Job::from_args(3)?;
    job.set_timeout(Some(std::time::Duration::from_secs(60)));
    let (rank, size) = (job.rank(), job.size());
    assert!(size <= SIDE - 2, "each rank needs a row");
    // A band's row 0 is the halo above it, and its row `rows + 1` the one below.
    let top = |rank: usize| rank * (SIDE - 2) / size;
    let rows_of = |rank| top(rank + 1) - top(rank);
    let (rows, len) = (rows_of(rank), ((SIDE - 2).div_ceil(size) + 2) * SIDE);
    let (grids, signals) = (
        [job.allocate::<f64>(len)?, job.allocate(len)?],
        job.allocate::<u64>(2)?,
    );
    for (at, point) in grids
        .iter()
        .flat_map(|grid| grid.local().iter().enumerate())
    {
        point.set(initial(top(rank) + at / SIDE, at % SIDE));
    }
    job.barrier()?;

    // Each neighbour, our row for it, its halo for that, its signal, and ours.
    let above = rank
        .checked_sub(1)
        .map(|to| (to, 1, rows_of(to) + 1, FROM_BELOW, FROM_ABOVE));
    let below = (rank + 1 < size).then_some((rank + 1, rows, 0, FROM_ABOVE, FROM_BELOW));
    for step in 0..STEPS {
        // A neighbour is at most a step ahead, and so writes only the grid that is not being read.
        let (old, new) = (&grids[step % 2], grids[1 - step % 2].local());
        for (to, row, halo, signal, _) in above.into_iter().chain(below) {
            let row: Vec<_> = old.local()[row * SIDE..][..SIDE]
                .iter()
                .map(Element::get)
                .collect();
            old.put_signal(to, halo * SIDE, &row, (&signals, signal), AtomicOp::Add, 1)?;
        }
        let old = old.local();
        let relax = |row| inside(row).for_each(|at| new[at].set(average(|at| old[at].get(), at)));
        (2..rows).for_each(relax);
        for (.., signal) in above.into_iter().chain(below) {
            signals.wait_until(signal, |count| count > step as u64)?;
        }
        [1, rows].into_iter().for_each(relax);
    }

    let (ours, expected) = (grids[STEPS % 2].local(), serial());
    let error = |at: usize| (ours[at].get() - expected[top(rank) * SIDE + at]).abs();
    let mut total = [(1..=rows).flat_map(inside).map(error).sum::<f64>()];
    job.all_reduce(ReduceOp::Sum, &mut total)?;
    assert_eq!(total, [0.0], "it differs from a serial run");
    if rank == 0 {
        println!("{STEPS} steps on {size} ranks agree with a serial run");
    }
    job.finish()
}
