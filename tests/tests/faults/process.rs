//! What the kernel knows of this process, and changes to it. Only ranks may make those.

use rucx_tests::wait_for;
use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

/// A number from the environment.
pub fn variable(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a number"))
}

/// The open descriptors.
pub fn descriptors() -> BTreeSet<i32> {
    let number =
        |entry: std::io::Result<std::fs::DirEntry>| entry.ok()?.file_name().to_str()?.parse().ok();
    let mut all: BTreeSet<i32> = std::fs::read_dir("/proc/self/fd")
        .unwrap()
        .filter_map(number)
        .collect();
    // One of them was the listing's own.
    all.retain(|&fd| descriptor_flags(fd) >= 0);
    all
}

pub fn descriptor_flags(fd: i32) -> i32 {
    // SAFETY: the call takes no pointer and changes nothing.
    unsafe { libc::fcntl(fd, libc::F_GETFD) }
}

/// A field of `/proc/thread-self/status`.
pub fn status(name: &str) -> String {
    status_of("/proc/thread-self".as_ref(), name)
}

/// A field of the status of the thread with this folder.
pub fn status_of(thread: &Path, name: &str) -> String {
    let text = std::fs::read_to_string(thread.join("status")).unwrap();
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap().trim().into()
}

/// Each thread's name and its folder in `/proc`, but for those that last as long as the process: the
/// registration cache's, and the one that stands in for a NIC.
pub fn threads() -> Vec<(String, PathBuf)> {
    let tasks = std::fs::read_dir("/proc/self/task")
        .unwrap()
        .map(|task| task.unwrap().path());
    let named = tasks.filter_map(|task| {
        Some((
            std::fs::read_to_string(task.join("comm"))
                .ok()?
                .trim()
                .to_owned(),
            task,
        ))
    });
    named
        .filter(|(name, _)| name != "mlx5-double" && name != "rucx-unmaps")
        .collect()
}

/// A size in `/proc/thread-self/status`, in bytes.
pub fn size(name: &str) -> usize {
    status(name)
        .trim_end_matches(" kB")
        .parse::<usize>()
        .unwrap()
        << 10
}

/// All that this rank has written to its standard output and error, which are one file.
pub fn output() -> String {
    let file = File::from(std::io::stderr().as_fd().try_clone_to_owned().unwrap());
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    String::from_utf8(bytes).unwrap()
}

/// Runs `body` under a lower soft limit.
pub fn limited<T>(resource: u32, limit: usize, body: impl FnOnce() -> T) -> T {
    let mut old = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the pointer is to a local value of the right type.
    assert_eq!(unsafe { libc::getrlimit(resource as _, &mut old) }, 0);
    // SAFETY: as above.
    let set = |limits| assert_eq!(unsafe { libc::setrlimit(resource as _, &limits) }, 0);
    set(libc::rlimit {
        rlim_cur: limit as _,
        ..old
    });
    let value = body();
    set(old);
    value
}

/// A forked child. It is killed when this is dropped, or when its parent ends.
pub struct Child(Option<libc::pid_t>);

impl Child {
    /// The child runs `body` and exits. The parent keeps what `body` borrows.
    pub fn fork(body: impl FnOnce()) -> Self {
        // SAFETY: a rank's other threads are the test runner's, which waits and holds no lock, and the
        // helper, whose locks a child does not take.
        unsafe {
            let pid = libc::fork();
            assert!(pid >= 0, "{}", std::io::Error::last_os_error());
            if pid == 0 {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
            }
            Self(Some(pid))
        }
    }

    /// Its wait status, if it has ended. That is given once.
    pub fn try_wait(&mut self) -> Option<i32> {
        let (pid, mut status) = (self.0?, 0);
        // SAFETY: the pointer is to a local value, and the process is our child.
        let ended = unsafe { libc::waitpid(pid, &mut status, libc::WNOHANG) } == pid;
        self.0.take_if(|_| ended).map(|_| status)
    }

    pub fn wait(mut self) -> i32 {
        wait_for("a child to end", || self.try_wait())
    }

    /// Kills it, and returns its wait status.
    pub fn kill(&mut self) -> Option<i32> {
        let (pid, mut status) = (self.0.take()?, 0);
        // SAFETY: the pointer is to a local value, and the process is our child until it is reaped.
        unsafe {
            libc::kill(pid, libc::SIGKILL);
            libc::waitpid(pid, &mut status, 0);
        }
        Some(status)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A forked child that only sleeps, and outlives its parent. It is killed when this is dropped.
pub struct Orphan(libc::pid_t);

impl Orphan {
    /// Starts one that ends by itself after `life`, and returns its id.
    pub fn fork(life: std::time::Duration) -> libc::pid_t {
        // SAFETY: the child only sleeps and exits.
        unsafe {
            let pid = libc::fork();
            assert!(pid >= 0, "{}", std::io::Error::last_os_error());
            if pid == 0 {
                std::thread::sleep(life);
                libc::_exit(0);
            }
            // A rank is killed with its whole group.
            assert_eq!(libc::setpgid(pid, pid), 0);
            pid
        }
    }

    /// Takes charge of one that another rank has just started.
    pub fn adopt(pid: libc::pid_t) -> Self {
        Self(pid)
    }
}

impl Drop for Orphan {
    fn drop(&mut self) {
        // After a failure it may have ended already, and its id may be another's.
        if !std::thread::panicking() {
            // SAFETY: the call takes no pointer.
            assert_eq!(unsafe { libc::kill(self.0, libc::SIGKILL) }, 0);
        }
    }
}
