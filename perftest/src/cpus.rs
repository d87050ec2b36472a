//! Which CPUs the measuring threads run on.

use ucs::{Error, Result, error};

/// The CPUs that the calling thread may use.
fn allowed() -> Vec<usize> {
    // SAFETY: a CPU set is plain data, the call is told its size, and each index is within it.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&set), &mut set);
        let all = 0..libc::CPU_SETSIZE as usize;
        all.filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect()
    }
}

/// Pins the calling thread, the `index`th of its side, to its turn of `cpus`, if there are any.
pub fn pin(cpus: &[usize], index: usize) -> Result<()> {
    let Some(&cpu) = cpus.iter().cycle().nth(index) else {
        return Ok(());
    };
    // SAFETY: a CPU set is plain data, the call is told its size, and `CPU_SET` checks the index.
    let failed = unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::CPU_SET(cpu, &mut set);
        libc::sched_setaffinity(0, size_of_val(&set), &set) != 0
    };
    match failed.then(std::io::Error::last_os_error) {
        None => Ok(()),
        Some(cause) if cause.raw_os_error() == Some(libc::EINVAL) => Err(error!(
            InvalidInput,
            "-c: there is no CPU {cpu} to run on; this process may use {:?}",
            allowed()
        )),
        Some(cause) => Err(Error::os(format_args!("pin to CPU {cpu}"), cause)),
    }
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
