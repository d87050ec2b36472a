//! The order in which a device sees our accesses, by the rules of rdma-core's `udma_barrier.h`.
//!
//! No model of a device can show that one of these is missing, so each use names its reason.

macro_rules! barriers {
    ($($(#[$doc:meta])* $name:ident: $x86:literal, $arm:literal;)+) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub(super) fn $name() {
            // SAFETY: it changes nothing. The compiler moves no access to memory across it.
            #[cfg(target_arch = "x86_64")]
            unsafe { std::arch::asm!($x86, options(nostack, preserves_flags)) };
            // SAFETY: as above.
            #[cfg(target_arch = "aarch64")]
            unsafe { std::arch::asm!($arm, options(nostack, preserves_flags)) };
        }
    )+};
}

barriers! {
    /// The device sees earlier stores to memory before later ones. x86 keeps that order by itself.
    to_device: "", "dmb oshst";
    /// As [`to_device`], and earlier loads have their values before the device sees later stores.
    hand_back: "", "dmb osh";
    /// Later loads see all that the device wrote before what earlier loads have seen.
    from_device: "lfence", "dmb oshld";
    /// Earlier stores, to memory or to a register, have left the CPU before later ones. Registers are
    /// write-combining, so x86 orders them neither with memory nor with each other.
    drain: "sfence", "dsb st";
}
