//! Every rank but the first sends four bytes into one buffer of rank 0.
//!
//! `gather` joins its launcher's job or starts 3 local ranks; `gather NETWORK.json RANK` uses a file.

use ucp::job::Job;

const TAG: u32 = 0;

fn main() -> ucp::Result<()> {
    let job = Job::from_args(3)?;
    if job.rank() == 0 {
        let mut buffer = vec![0; 4 * (job.size() - 1)];
        job.gather(TAG, (1..).zip(buffer.chunks_mut(4)))?;
        println!("{buffer:?}");
        let expected: Vec<_> = (1..job.size()).flat_map(|rank| [rank as u8; 4]).collect();
        assert_eq!(buffer, expected);
    } else {
        job.send(0, TAG, &[job.rank() as u8; 4])?;
    }
    job.finish()
}
