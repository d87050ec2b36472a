//! Which ways of moving bytes suit this CPU. No feature bit tells, so these come from measurements.

use super::value::{Value, format_size};
use std::fmt;
use std::sync::LazyLock;

bitflags::bitflags! {
    /// The decisions of a [`Tuning`]. `docs/performance.md` says what they gain.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Tricks: u16 {
        /// An AVX2 loop copies long runs of bytes that another CPU has just used.
        const LOOP_SHARED = 1;
        /// It also copies those that no other CPU has.
        const LOOP_PRIVATE = 1 << 1;
        /// A link writes its chunks past the cache while it finds that faster.
        const BYPASS_CACHE = 1 << 2;
        /// A stream takes its coming ring slots from the receiver's cache by `prefetchw`.
        const PREFETCH_SLOTS = 1 << 4;
        /// The lines of a body of up to 4 KiB are fetched ahead, on both sides.
        const PREFETCH_SHORT = 1 << 5;
        /// So are those of any body.
        const PREFETCH_LONG = 1 << 6;
        /// The chunk that has been free for longest is used first.
        const ROTATE_CHUNKS = 1 << 7;
        /// While an awaited frame is delivered, the slot for its answer is fetched.
        const PREFETCH_ANSWER = 1 << 8;
    }
}

impl Tricks {
    /// The longest body whose lines are fetched ahead.
    pub fn longest_prefetched(self) -> usize {
        match self.contains(Self::PREFETCH_LONG) {
            true => usize::MAX,
            false => usize::from(self.contains(Self::PREFETCH_SHORT)) * (4 << 10),
        }
    }
}

/// How bytes are copied, and moved between the caches of CPUs. It changes speed and nothing else.
///
/// It shows as the text that `UCX_TUNING` takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tuning {
    #[doc(hidden)]
    pub tricks: Tricks,
    /// The size from which a copy bypasses the cache.
    pub(crate) stream_from: usize,
}

impl Tuning {
    /// The name of each kind of CPU's tuning, and what it stands for.
    #[doc(hidden)]
    pub const PRESETS: [(&str, &str); 6] = [
        ("none", ""),
        (
            "skylake",
            "loop_shared,prefetch_slots,prefetch_long,prefetch_answer",
        ),
        ("intel", "skylake,bypass_cache,stream"),
        ("zen3", "intel,loop_private"),
        ("zen4", "intel,rotate_chunks"),
        (
            "zen5",
            "prefetch_slots,prefetch_short,prefetch_answer,stream",
        ),
    ];

    /// What suits the CPU that this process runs on.
    pub(super) fn detect() -> Self {
        static DETECTED: LazyLock<Tuning> = LazyLock::new(|| {
            #[cfg(target_arch = "x86_64")]
            #[allow(unused_unsafe, reason = "older compilers need it")]
            // SAFETY: every x86-64 CPU has these leaves.
            let (vendor, version) = unsafe {
                use std::arch::x86_64::__cpuid;
                (__cpuid(0).ebx, __cpuid(1).eax)
            };
            #[cfg(not(target_arch = "x86_64"))]
            let (vendor, version) = (0u32, 0);
            Tuning::for_cpu(vendor.to_le_bytes(), version)
        });
        *DETECTED
    }

    /// From the start of the vendor's name and the version word, as `cpuid` gives them.
    fn for_cpu(vendor: [u8; 4], version: u32) -> Self {
        let family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
        let model = (version >> 4 & 0xf) | (version >> 12 & 0xf0);
        let text = match (&vendor, family, model) {
            // Also Cascade Lake and Cooper Lake. Their streaming stores are slow.
            (b"Genu", 6, 0x55) => "skylake",
            (b"Genu", 6, _) => "intel",
            (b"Auth", 0x19, 0x10..0x20 | 0x60..0x80 | 0xa0..0xb0) => "zen4",
            (b"Auth", 0x19, _) => "zen3",
            (b"Auth", 0x1a, _) => "zen5",
            _ => "none",
        };
        Self::parse(text).expect("a unit test parses every preset")
    }

    fn add(mut self, item: &str) -> Result<Self, String> {
        let trick = Tricks::from_name(&item.to_uppercase());
        let preset = Self::PRESETS.iter().find(|preset| preset.0 == item);
        match (trick, preset, item.strip_prefix("stream=")) {
            (Some(trick), ..) => self.tricks |= trick,
            (_, Some((_, items)), _) => {
                return items.split_terminator(',').try_fold(self, Self::add);
            }
            (.., Some(size)) => self.stream_from = usize::parse(size)?,
            _ if item == "claim_slots" => self.tricks |= Tricks::PREFETCH_SLOTS,
            _ if item == "stream" => self.stream_from = half_the_cache(),
            _ => {
                self.tricks = Tricks::all();
                let presets = Self::PRESETS.map(|preset| preset.0).join(", ");
                return Err(format!("expected {presets}, or some of {self},stream=SIZE"));
            }
        }
        Ok(self)
    }
}

/// The size from which a copy's source and destination together outgrow the last-level cache.
fn half_the_cache() -> usize {
    let size = |index| {
        let path = format!("/sys/devices/system/cpu/cpu0/cache/index{index}/size");
        usize::parse(&std::fs::read_to_string(path).ok()?).ok()
    };
    (2..4).rev().find_map(size).map_or(usize::MAX, |it| it / 2)
}

impl Value for Tuning {
    fn parse(text: &str) -> Result<Self, String> {
        let none = Self {
            tricks: Tricks::empty(),
            stream_from: usize::MAX,
        };
        let text = text.to_lowercase();
        text.split(',').map(str::trim).try_fold(none, Self::add)
    }

    fn show(&self) -> String {
        let names = self.tricks.iter_names().map(|it| it.0.to_lowercase());
        let stream = (self.stream_from < usize::MAX).then(|| format_size(self.stream_from));
        let items = Vec::from_iter(names.chain(stream.map(|it| format!("stream={it}"))));
        match items.is_empty() {
            true => "none".into(),
            false => items.join(","),
        }
    }
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.show())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_measured_kinds_are_told_apart() {
        let [skylake, ice_lake] = [0x5_0654, 0x6_06a6].map(|it| Tuning::for_cpu(*b"Genu", it));
        let amd = [0x83_0f10, 0xa0_0f11, 0xa1_0f11, 0xb0_0f21];
        let [zen_2, zen_3, zen_4, zen_5] = amd.map(|it| Tuning::for_cpu(*b"Auth", it));
        assert_eq!(skylake.stream_from, usize::MAX);
        assert_eq!(ice_lake.stream_from, half_the_cache());
        assert!(zen_3.tricks.contains(Tricks::LOOP_PRIVATE));
        assert!(zen_4.tricks.contains(Tricks::ROTATE_CHUNKS));
        assert!(!zen_5.tricks.contains(Tricks::LOOP_SHARED));
        let unknown = Tuning::for_cpu([0; 4], amd[3]);
        assert_eq!([zen_2, unknown].map(|it| it.show()), ["none"; 2]);
        for tuning in [skylake, ice_lake, zen_2, zen_3, zen_4, zen_5] {
            assert_eq!(Tuning::parse(&tuning.show()), Ok(tuning));
        }
    }
}
