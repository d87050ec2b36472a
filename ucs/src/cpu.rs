//! Which ways of moving bytes suit this CPU. No feature bit tells, so these come from measurements.

use std::sync::LazyLock;

/// What was measured on a kind of CPU. The default is safe on any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cpu {
    /// `rep movsb`, which libc uses, does not fetch the lines that it overwrites.
    pub moves_strings_well: bool,
    /// It also beats every loop, streaming or not, on lines that another CPU has just used.
    pub moves_shared_strings_well: bool,
    /// One core's streaming stores are a third slower than plain ones.
    pub streams_badly: bool,
    /// `prefetchw` takes a line that another CPU shares sooner than early stores do.
    pub prefetches_shared_lines_well: bool,
    /// Overwriting what another CPU has just read takes twice as long as what it read long ago.
    pub rewrites_fresh_lines_badly: bool,
}

/// The CPU that this process runs on.
pub static CPU: LazyLock<Cpu> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    #[allow(unused_unsafe, reason = "older compilers need it")]
    // SAFETY: every x86-64 CPU has these leaves.
    let (vendor, version) = unsafe {
        use std::arch::x86_64::__cpuid;
        (__cpuid(0).ebx, __cpuid(1).eax)
    };
    #[cfg(not(target_arch = "x86_64"))]
    let (vendor, version) = (0u32, 0);
    Cpu::identified(vendor.to_le_bytes(), version)
});

impl Cpu {
    /// From the start of the vendor's name and the version word, as `cpuid` gives them.
    fn identified(vendor: [u8; 4], version: u32) -> Self {
        const ZEN_3_AND_4: u32 = 0x19;
        const ZEN_5: u32 = 0x1a;
        /// Also Cascade Lake and Cooper Lake.
        const SKYLAKE_SERVER: (u32, u32) = (6, 0x55);
        let family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
        let model = (version >> 4 & 0xf) | (version >> 12 & 0xf0);
        let is_zen_4 = family == ZEN_3_AND_4 && matches!(model >> 4, 1 | 6 | 7 | 0xa);
        match &vendor {
            b"Genu" => Self {
                moves_strings_well: true,
                streams_badly: (family, model) == SKYLAKE_SERVER,
                ..Self::default()
            },
            b"Auth" if family >= ZEN_5 => Self {
                moves_strings_well: true,
                moves_shared_strings_well: true,
                prefetches_shared_lines_well: true,
                ..Self::default()
            },
            b"Auth" if is_zen_4 => Self {
                moves_strings_well: true,
                rewrites_fresh_lines_badly: true,
                ..Self::default()
            },
            _ => Self::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_measured_kinds_are_told_apart() {
        let (skylake, ice_lake) = (0x0005_0654, 0x0006_06a6);
        let (zen_3, zen_4, zen_5) = (0x00a0_0f11, 0x00a1_0f11, 0x00b0_0f21);
        assert!(Cpu::identified(*b"Genu", skylake).streams_badly);
        assert!(!Cpu::identified(*b"Genu", ice_lake).streams_badly);
        assert_eq!(Cpu::identified(*b"Auth", zen_3), Cpu::default());
        assert!(Cpu::identified(*b"Auth", zen_4).rewrites_fresh_lines_badly);
        assert!(Cpu::identified(*b"Auth", zen_5).moves_shared_strings_well);
        assert_eq!(Cpu::identified([0; 4], zen_5), Cpu::default());
    }
}
