//! What belongs to a whole process: state that a forked child starts afresh, warnings, and rucx's own threads.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::thread::JoinHandle;
use ucs::Result;

const STACK: usize = 512 << 10;
/// The shortest time slice that Linux grants, in nanoseconds.
const TIME_SLICE: u64 = 100_000;

/// A value that a forked child makes anew, since its parent's may have been locked.
pub(crate) struct PerProcess<T>(AtomicPtr<(u32, T)>, PhantomData<T>);

impl<T: Default + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    pub fn get(&'static self) -> &'static T {
        let pid = std::process::id();
        loop {
            let latest = self.0.load(Ordering::Acquire);
            // SAFETY: it is null, or was leaked below.
            if let Some((_, value)) = unsafe { latest.as_ref() }.filter(|it| it.0 == pid) {
                return value;
            }
            let new = Box::leak(Box::new((pid, T::default())));
            _ = (self.0).compare_exchange(latest, new, Ordering::Release, Ordering::Relaxed);
        }
    }
}

/// Logs a warning the first time that the process comes to this place.
macro_rules! warn_once {
    ($($text:tt)+) => {{
        static ONCE: std::sync::Once = std::sync::Once::new();
        ONCE.call_once(|| ucs::log!(WARN, $($text)+));
    }};
}
pub(crate) use warn_once;

/// From Linux 6.12, a thread with the shorter time slice displaces a computing one as it wakes.
fn shorten_time_slice() {
    let size = size_of::<libc::sched_attr>();
    // SAFETY: zeroes are valid for the plain structure, and the calls use no more than its size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0 {
            attributes.sched_runtime = TIME_SLICE;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// Starts a thread that others wait for, with every signal blocked from its first instruction.
pub(crate) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let builder = std::thread::Builder::new().name(name.into());
    let body = move || {
        shorten_time_slice();
        body();
    };
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    let thread = unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
        let thread = builder.stack_size(STACK).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        thread
    };
    thread.map_err(|cause| {
        ucs::error!(
            Exhausted,
            "cannot start a thread: {cause}; check `ulimit -u` and `ulimit -v`"
        )
    })
}
