//! A worker's board: shared words on which it shows the peers on its host whether it is polling,
//! whether its helper thread listens, and which of its buffers they may read by themselves.
//!
//! Peers can write all of it. That can slow the worker down, or change the outcome of its messages
//! to other peers, and nothing more.

use rustix::thread::{CapabilitySet, capabilities};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use ucs::event::EventSet;
use ucs::memory::{Mapping, SharedFile};
use ucs::{Error, Result, ViewMut, error};

// Places are in words. The file's first 4 KiB are left to the lane, and words that different CPUs
// write have a pair of cache lines each.
const IDLE_AT: usize = 512;
const LISTENING: usize = IDLE_AT + 16;
/// Where the owner has mapped [`NAME`], or zero if it must not be read.
const HOME: usize = LISTENING + 16;
const NAME: usize = HOME + 1;
const OFFERS: usize = HOME + 16;
const WORDS: usize = 4096;
pub(crate) const FILE_SIZE: usize = 8 * WORDS;

/// The states of an offer, beside the top half of its token. A free place is zero.
const OPEN: u64 = 1;
const CLAIMED: u64 = 2;

struct Words(Mapping);

impl Words {
    fn map(file: &SharedFile) -> Result<Self> {
        file.map(0, FILE_SIZE, None).map(Self)
    }

    #[inline(always)]
    fn all(&self) -> &[AtomicU64; WORDS] {
        // SAFETY: the mapping is aligned, has that size and lives as long as `self`.
        unsafe { &*self.0.as_ptr().cast() }
    }

    /// The place of an offer, by the low half of its token, and the other half.
    fn offer(&self, token: u64) -> Option<(&AtomicU64, u64)> {
        let place = self.all()[OFFERS..].get(token as u32 as usize)?;
        Some((place, token >> 32 << 32))
    }

    /// Changes an offer that is open to `next(top half)`, and says whether it was.
    fn close(&self, token: u64, next: fn(u64) -> u64) -> bool {
        self.offer(token).is_some_and(|(place, top)| {
            let swapped = place.compare_exchange(top | OPEN, next(top), SeqCst, SeqCst);
            swapped.is_ok()
        })
    }
}

/// The owner's side.
pub struct Board {
    words: Words,
    nudges: Arc<EventSet>,
}

impl Board {
    /// Starts a board in a zeroed file. Only with a `name`, which no other board has, do peers read buffers.
    pub(crate) fn new(file: &SharedFile, name: Option<u64>, nudges: Arc<EventSet>) -> Result<Self> {
        let words = Words::map(file)?;
        if let Some(name) = name {
            let all = words.all();
            all[NAME].store(name, Relaxed);
            all[HOME].store(all[NAME].as_ptr().addr() as u64, Release);
        }
        Ok(Self { words, nudges })
    }

    /// Shows that the owner has polled and found nothing at `now`, in [cycles](ucs::clock::cycles).
    /// A time to come says that it is at work for a peer, and is likely to poll by then.
    #[inline(always)]
    pub fn show_idle(&self, now: u64) {
        self.words.all()[IDLE_AT].store(now, Relaxed);
    }

    /// Invites one nudge, or none.
    pub fn listen(&self, listening: bool) {
        self.words.all()[LISTENING].store(listening.into(), Relaxed);
    }

    /// What a nudge makes readable.
    pub fn nudges(&self) -> &Arc<EventSet> {
        &self.nudges
    }

    /// Lets a peer claim the buffer that `token` stands for, if there is a place for that. No two
    /// offers that stand may share the low half of their tokens, which should be small.
    pub fn offer(&self, token: u64) -> bool {
        let open = |(place, top): &(&AtomicU64, u64)| place.store(top | OPEN, Release);
        self.words.offer(token).inspect(open).is_some()
    }

    /// Ends an offer unless a peer has claimed it, and says whether it has ended.
    pub fn withdraw(&self, token: u64) -> bool {
        self.words.close(token, |_| 0)
    }

    /// Ends an offer. A read that sees the buffer change after this fails.
    pub fn revoke(&self, token: u64) {
        if let Some((place, _)) = self.words.offer(token) {
            place.store(0, Relaxed);
            // Pairs with the fence in `Neighbour::read_offer`.
            fence(Release);
        }
    }
}

/// A peer's board, and the way into its process.
pub struct Neighbour {
    words: Words,
    /// Zero if it cannot be read.
    pid: i32,
}

/// Copies each range of the process `pid` to its view, in order.
fn read_process<const N: usize>(pid: i32, parts: [(u64, ViewMut<'_>); N]) -> std::io::Result<bool> {
    let vector = |start: *mut u8, iov_len| libc::iovec {
        iov_base: start.cast(),
        iov_len,
    };
    let here = parts.map(|(_, to)| vector(to.as_ptr(), to.len()));
    let there =
        parts.map(|(at, to)| vector(std::ptr::without_provenance_mut(at as usize), to.len()));
    // SAFETY: the kernel writes only the views, and checks the other process's addresses.
    let got =
        unsafe { libc::process_vm_readv(pid, here.as_ptr(), N as _, there.as_ptr(), N as _, 0) };
    let got = usize::try_from(got).map_err(|_| std::io::Error::last_os_error())?;
    Ok(got == parts.iter().map(|(_, to)| to.len()).sum())
}

impl Neighbour {
    /// `pid` is zero for a process that has no id here.
    pub(crate) fn new(file: &SharedFile, pid: i32) -> Result<Self> {
        Words::map(file).map(|words| Self { words, pid })
    }

    /// The time that its owner has last [shown](Board::show_idle).
    #[inline]
    pub fn idle_at(&self) -> u64 {
        self.words.all()[IDLE_AT].load(Relaxed)
    }

    /// Takes its helper's invitation to a nudge, if there is one.
    pub(crate) fn take_invitation(&self) -> bool {
        let word = &self.words.all()[LISTENING];
        word.load(Relaxed) != 0 && word.swap(0, Relaxed) != 0
    }

    /// Whether the peer allows reads, and the system has not refused one.
    pub fn is_readable(&self) -> bool {
        self.pid != 0 && self.words.all()[HOME].load(Acquire) != 0
    }

    /// Fills `into` from `address`, and says whether the word at `witness` held `seal` afterwards.
    /// If not, the bytes were not the peer's to give any more, and `into` is zeroed.
    pub fn read(&mut self, address: u64, into: ViewMut<'_>, (witness, seal): (u64, u64)) -> bool {
        let (mut found, pid) = ([0; 8], self.pid);
        let parts = [(address, into), (witness, found[..].as_mut().into())];
        match read_process(pid, parts) {
            Ok(true) if u64::from_ne_bytes(found) == seal => return true,
            Ok(_) => wipe(into),
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EFAULT | libc::ESRCH)) => {}
            Err(cause) => {
                ucs::log!(DEBUG, "process {pid} cannot be read directly: {cause}");
                self.pid = 0;
            }
        }
        false
    }

    /// Keeps the peer from withdrawing an offer, and says whether that stood.
    pub fn claim(&self, token: u64) -> bool {
        self.words.close(token, |top| top | CLAIMED)
    }

    /// [`Neighbour::read`] from the buffer of an offer that has been claimed.
    pub fn read_offer(&mut self, token: u64, address: u64, into: ViewMut<'_>) -> bool {
        // The board's name, read through the process, shows that the id still means that process.
        let [home, name] = [HOME, NAME].map(|at| self.words.all()[at].load(Relaxed));
        if !self.read(address, into, (home, name)) {
            return false;
        }
        // Pairs with the fence in `Board::revoke`.
        fence(Acquire);
        let place = self.words.offer(token);
        let stands = place.is_some_and(|(place, top)| place.load(Relaxed) == top | CLAIMED);
        if !stands {
            wipe(into);
        }
        stands
    }
}

#[cold]
fn wipe(bytes: ViewMut<'_>) {
    static ZEROES: [u8; 4096] = [0; 4096];
    for at in (0..bytes.len()).step_by(ZEROES.len()) {
        bytes.skip(at).copy_from(ZEROES[..].into());
    }
}

/// Says why this process could not read another of its user's that is not its descendant.
pub fn check_single_copy() -> Result<()> {
    let (from, mut into) = ([1u8], [0]);
    let address = from.as_ptr().expose_provenance() as u64;
    let part = (address, into[..].as_mut().into());
    read_process(std::process::id() as i32, [part])
        .map_err(|cause| Error::os("call process_vm_readv", cause))?;
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let may_trace =
        capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::SYS_PTRACE));
    match scope.trim() {
        "" | "0" => Ok(()),
        "1" | "2" if may_trace => Ok(()),
        scope => Err(error!(
            PermissionDenied,
            "kernel.yama.ptrace_scope is {scope}"
        )),
    }
}
