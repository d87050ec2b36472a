//! What the lock needs of the system. Under loom a model stands in for this file.

use rustix::thread::{MembarrierCommand, membarrier, membarrier_query};
use std::sync::LazyLock;
use std::sync::atomic::{Ordering, compiler_fence};
use std::time::Duration;

pub use std::sync::Mutex;
pub use std::sync::atomic::{AtomicPtr, AtomicUsize};

/// How often in a row a thread takes the mutex before it gets the bias. That costs several times
/// what losing the bias again does.
pub const STREAK: u32 = 4096;

/// A number that no other living thread has, and that is not zero.
#[inline(always)]
pub fn thread() -> usize {
    let id;
    // In a shared library the address of a thread-local costs a call, and the thread pointer a load.
    #[cfg(target_arch = "x86_64")]
    // SAFETY: by the ELF ABI the thread's control block starts with its own address.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) id, options(nostack, readonly, pure, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    {
        thread_local!(static MARK: u8 = const { 0 });
        id = MARK.with(|mark| std::ptr::from_ref(mark).addr());
    }
    id
}

#[inline(always)]
pub fn is_thread(id: &usize) -> bool {
    let own = thread();
    *id == own
}

/// Against [`heavy_barrier`], and only against that, it acts as a full fence.
#[inline(always)]
pub fn light_barrier() {
    compiler_fence(Ordering::SeqCst);
}

pub fn has_heavy_barrier() -> bool {
    static KNOWN: LazyLock<bool> =
        LazyLock::new(|| membarrier_query().contains_command(MembarrierCommand::PrivateExpedited));
    *KNOWN
}

/// Makes every running thread of the process pass a full fence, if the process has registered for that.
pub fn try_heavy_barrier() -> rustix::io::Result<()> {
    membarrier(MembarrierCommand::PrivateExpedited)
}

/// The same without fail.
pub fn heavy_barrier() {
    // Registering takes milliseconds, which a process whose threads share no worker is spared.
    let register = |_| membarrier(MembarrierCommand::RegisterPrivateExpedited);
    let pass = |()| try_heavy_barrier();
    if let Err(cause) = pass(()).or_else(|cause| register(cause).and_then(pass)) {
        // The bias is gone already, so that not even unwinding would leave the lock sound.
        eprintln!(
            "rucx: threads cannot share a worker, since membarrier has stopped working: {cause}"
        );
        std::process::abort();
    }
}

/// Waits for a holder, who leaves with a plain store and so wakes nobody.
pub fn wait_until(done: impl Fn() -> bool) {
    for turn in (0u64..).map(|turn| turn.min(2000)).take_while(|_| !done()) {
        match turn {
            ..100 => std::hint::spin_loop(),
            100..1000 => std::thread::yield_now(),
            _ => std::thread::sleep(Duration::from_micros(turn - 1000)),
        }
    }
}
