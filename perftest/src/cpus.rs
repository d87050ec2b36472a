//! Which CPUs the measuring threads run on.

use rustix::io::Errno;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use ucs::{Error, Result, error};

/// The CPUs that the calling thread may use.
fn allowed() -> Vec<usize> {
    let set = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&it| set.is_set(it)).collect()
}

/// Pins the calling thread, the `index`th of its side, to its turn of `cpus`, if there are any.
pub fn pin(cpus: &[usize], index: usize) -> Result<()> {
    let Some(&cpu) = cpus.iter().cycle().nth(index) else {
        return Ok(());
    };
    let mut set = CpuSet::new();
    set.set(cpu);
    sched_setaffinity(None, &set).map_err(|cause| match cause {
        Errno::INVAL => error!(
            InvalidInput,
            "-c: there is no CPU {cpu} to run on; this process may use {:?}",
            allowed()
        ),
        _ => Error::os(format_args!("pin to CPU {cpu}"), cause.into()),
    })
}

/// The CPUs of the client and of the server under `--local`.
pub fn split(chosen: Option<&[usize]>, threads: usize) -> (Vec<usize>, Vec<usize>) {
    let cpus = chosen.map_or_else(|| apart(2 * threads), Vec::from);
    match cpus.split_at(cpus.len() / 2) {
        ([], only) => (only.into(), only.into()),
        (client, server) => (client.into(), server.into()),
    }
}

/// Up to `count` CPUs, on different cores as far as there are any.
fn apart(count: usize) -> Vec<usize> {
    let mut cores = std::collections::HashSet::new();
    let (mut first, siblings): (Vec<_>, Vec<_>) = allowed().into_iter().partition(|cpu| {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        std::fs::read_to_string(path).map_or(true, |core| cores.insert(core))
    });
    first.extend(siblings);
    first.truncate(count);
    first
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sides_get_different_cpus_unless_told_otherwise() {
        let (client, server) = split(None, 1);
        assert_eq!(client != server, allowed().len() > 1);
        assert_eq!(split(Some(&[5]), 1), (vec![5], vec![5]));
        assert_eq!(split(Some(&[1, 2, 3, 4]), 2), (vec![1, 2], vec![3, 4]));
        assert_eq!(split(Some(&[]), 1), (vec![], vec![]));
    }
}
