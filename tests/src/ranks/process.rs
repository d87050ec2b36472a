//! A rank's process, with whatever its wrapper started. None of it outlives this value or the
//! thread that made it.

use std::fs::File;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

#[derive(Debug)]
pub(super) struct Process {
    /// Leads its own process group. It is reaped only on drop, so that the id stays ours.
    child: Child,
    output: File,
}

/// Asks for this process to be killed when the thread that started it ends.
pub(super) fn die_with_parent() {
    // SAFETY: the call takes no pointer.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
}

impl Process {
    /// The socket becomes the standard input, which every wrapper passes on.
    pub fn start(mut command: Command, socket: UnixStream) -> Self {
        // SAFETY: the name is a C string.
        let fd = unsafe { libc::memfd_create(c"output".as_ptr(), libc::MFD_CLOEXEC) };
        assert!(fd >= 0, "{}", std::io::Error::last_os_error());
        // SAFETY: the descriptor is new, and `fcntl` takes no pointer.
        let output = unsafe {
            libc::fcntl(fd, libc::F_SETFL, libc::O_APPEND);
            File::from_raw_fd(fd)
        };
        let copy = || output.try_clone().expect("a free descriptor");
        command.stdin(OwnedFd::from(socket)).process_group(0);
        command.stdout(copy()).stderr(copy());
        // SAFETY: the hook makes one system call, and neither allocates nor locks.
        unsafe {
            command.pre_exec(|| {
                die_with_parent();
                Ok(())
            })
        };
        let child = command
            .spawn()
            .unwrap_or_else(|cause| panic!("cannot start {command:?}: {cause}"));
        Self { child, output }
    }

    /// Sends a signal, and waits for a kill or a stop to take effect.
    pub fn signal(&self, signal: i32) {
        // SAFETY: the call takes no pointer, and the group is ours until its leader is reaped.
        unsafe { libc::killpg(self.child.id() as _, signal) };
        match signal {
            libc::SIGKILL => self.observe(libc::WEXITED),
            libc::SIGSTOP => self.observe(libc::WEXITED | libc::WSTOPPED),
            _ => None,
        };
    }

    /// Whether it has ended, and if so whether well or how not.
    pub fn outcome(&self) -> Option<Result<(), String>> {
        Some(match self.observe(libc::WEXITED | libc::WNOHANG)? {
            (libc::CLD_EXITED, 0) => Ok(()),
            (libc::CLD_EXITED, status) => Err(format!("exited with status {status}")),
            (_, signal) => Err(format!("died of signal {signal}")),
        })
    }

    fn observe(&self, options: i32) -> Option<(i32, i32)> {
        // SAFETY: zeroes are a valid `siginfo_t`, and `waitid` fills the fields that are read.
        unsafe {
            let mut facts: libc::siginfo_t = std::mem::zeroed();
            let options = options | libc::WNOWAIT;
            libc::waitid(libc::P_PID, self.child.id(), &mut facts, options);
            (facts.si_pid() != 0).then(|| (facts.si_code, facts.si_status()))
        }
    }

    /// What it printed, without the test runner's greeting.
    pub fn output(&self) -> String {
        let len = self.output.metadata().map_or(0, |facts| facts.len());
        let mut bytes = vec![0; len as usize];
        self.output
            .read_exact_at(&mut bytes, 0)
            .expect("a readable file");
        let text = String::from_utf8_lossy(&bytes);
        text.replacen("running 1 test\n", "", 1).trim().into()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(libc::SIGKILL);
        self.child.wait().expect("our own child");
    }
}
