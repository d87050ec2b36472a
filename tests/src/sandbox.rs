//! A system-call filter, such as container runtimes install.

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

/// Makes these system calls fail with `errno`, on this thread and those that it starts.
pub fn forbid(calls: &[libc::c_long], errno: i32) {
    let filter = SeccompFilter::new(
        calls.iter().map(|&call| (call, Vec::new())).collect(),
        SeccompAction::Allow,
        SeccompAction::Errno(errno as u32),
        std::env::consts::ARCH.try_into().unwrap(),
    );
    let program: BpfProgram = filter.unwrap().try_into().unwrap();
    seccompiler::apply_filter(&program).unwrap();
}
