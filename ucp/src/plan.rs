//! Chooses a protocol by size. The thresholds are worked out once per lane, from its capabilities
//! and the settings.

use std::fmt;
use std::ops::RangeInclusive;
use ucs::Settings;
use ucs::settings::FenceMode;
use uct::{Caps, Features};

/// The most that is gathered or packed at once. What a zcopy frame leaves of it is staged again.
pub(crate) const MOST_STAGED: usize = 128 << 10;

/// With a registration cache, zcopy and rendezvous begin about where they do in UCX on a ConnectX.
const CACHED_ZCOPY: usize = 512;
const CACHED_RENDEZVOUS: usize = 24 << 10;

macro_rules! named {
    ($(#[$doc:meta])* $type:ident { $($(#[$each:meta])* $variant:ident = $name:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $type { $($(#[$each])* $variant,)+ }

        impl $type {
            /// Every one.
            pub const ALL: &[Self] = &[$(Self::$variant),+];
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $name,)+ })
            }
        }
    };
}

named! {
    /// A kind of operation.
    Operation {
        /// A write to a peer's region.
        Put = "put",
        /// A read from a peer's region.
        Get = "get",
        /// A 32- or 64-bit atomic.
        Atomic = "atomic",
        /// A masked atomic of 8, 16 or 32 bytes.
        MaskedAtomic = "masked atomic",
        /// A tagged message.
        Tag = "tag",
        /// An active message.
        ActiveMessage = "am",
        /// A write to a stream.
        Stream = "stream",
    }
}

named! {
    /// How an operation travels.
    Protocol {
        /// Inside the lane's own descriptor, or as a direct store.
        Short = "short",
        /// Copied through the lane's buffers, or straight into a mapping.
        Bcopy = "bcopy",
        /// From and into the user's memory.
        Zcopy = "zcopy",
        /// Only an envelope travels until the message is received.
        Rendezvous = "rendezvous",
        /// An atomic by the initiator's CPU, on a mapping.
        Direct = "direct",
        /// An atomic by the owner's CPU, on receiving a message.
        Message = "message",
        /// An atomic by the owner's RDMA device.
        Device = "device",
        /// A get, or the data of a rendezvous, that this side reads straight from the peer's
        /// process. Both count as gets. It is chosen by what the peer is doing, not by size.
        SingleCopy = "single copy",
    }
}

named! {
    /// Whose memory a region is.
    Memory {
        /// Allocated by rucx. Peers on the same host map it.
        Library = "library",
        /// The user's own, or allocated while descriptors were short. Only its owner, or the owner's device, writes it.
        User = "user",
    }
}

/// Whether a message waits for its receive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delivery {
    /// By its size and `UCX_RNDV_THRESH`.
    #[default]
    Auto,
    /// It travels at once.
    Eager,
    /// Only an envelope travels until the receiver asks for the data.
    Rendezvous,
}

/// What an operation of some size will use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Choice {
    /// The lane's name.
    pub lane: &'static str,
    /// The protocol.
    pub protocol: Protocol,
    /// The most bytes in one fragment.
    pub fragment: usize,
}

/// How an access reaches a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    Mapped,
    Device,
    Frames,
}

/// Where short ends and zcopy begins.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ranges {
    pub short_below: usize,
    pub zcopy_from: usize,
}

impl Ranges {
    /// Stores of up to this size need no call.
    const DIRECT_SHORT: usize = 32;
    const DIRECT_ZCOPY: usize = 8 << 10;

    fn new(settings: &Settings, short: usize, zcopy_from: Option<usize>) -> Self {
        let zcopy_from = zcopy_from.map(|auto| settings.zcopy_thresh.unwrap_or(auto).max(1));
        let zcopy_from = zcopy_from.unwrap_or(usize::MAX);
        let bcopy_from = settings.bcopy_thresh.unwrap_or(usize::MAX);
        let short_below = if short == 0 { 0 } else { short + 1 };
        Self {
            short_below: short_below.min(bcopy_from).min(zcopy_from),
            zcopy_from,
        }
    }

    /// For a put into a mapping, whatever the lane.
    pub fn mapped(settings: &Settings) -> Self {
        Self::new(settings, Self::DIRECT_SHORT, Some(Self::DIRECT_ZCOPY))
    }

    /// The same for a get, which has no short form.
    #[inline]
    pub fn for_get(mut self) -> Self {
        self.short_below = 0;
        self
    }

    #[inline]
    pub fn pick(&self, len: usize) -> Protocol {
        if len < self.short_below {
            Protocol::Short
        } else if len < self.zcopy_from {
            Protocol::Bcopy
        } else {
            Protocol::Zcopy
        }
    }
}

/// The sizes that travel whole in one frame, which is not zcopy. The default takes none.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Whole {
    pub short_below: usize,
    pub below: usize,
    /// From this size on, only if the caller is [`Prompt`](crate::raw::Prompt).
    pub lend_from: usize,
}

/// The accesses that are one request of a device, and need no registration. The default takes none.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WholeOnDevice {
    /// The most bytes of each.
    pub short_put: usize,
    pub get: usize,
    pub atomics: bool,
}

/// One open lane of a worker: what it can do, and which protocol each size takes on it.
#[derive(Clone, Debug)]
pub struct LanePlan {
    pub(crate) name: &'static str,
    pub(crate) caps: Caps,
    /// Whether its devices reach the memory that the context registers.
    pub(crate) native: bool,
    pub(crate) mapped: Ranges,
    pub(crate) device: Ranges,
    pub(crate) framed_put: Ranges,
    pub(crate) message: Ranges,
    pub(crate) rendezvous_from: usize,
    /// The size from which a device reads a message's frames from the user's buffer.
    pub(crate) lend_from: usize,
    /// The size from which a buffer is registered even if that lasts for one operation only.
    pub(crate) register_from: usize,
    /// Whether the context has a registration cache for it.
    pub(crate) cached: bool,
    /// How many rails an access may take, and a rendezvous.
    pub(crate) rails: (usize, usize),
    pub(crate) strong_fence: bool,
}

impl LanePlan {
    /// `native` lanes reach what the context registers, which may be `cached`.
    pub(crate) fn new(
        name: &'static str,
        caps: Caps,
        native: bool,
        cached: bool,
        settings: &Settings,
    ) -> Self {
        let native = native && caps.put.bcopy > 0 && caps.get.bcopy > 0;
        let cached = cached && native;
        let lowered = |size: usize, to| if cached { size.min(to) } else { size };
        let zcopy_from = lowered(caps.zcopy_from, CACHED_ZCOPY);
        let ranges =
            |short, zcopy: usize| Ranges::new(settings, short, (zcopy > 0).then_some(zcopy_from));
        let lends =
            cached && caps.features.contains(Features::REGISTERED_SENDS) && caps.send.zcopy == 0;
        let zcopy_thresh = settings.zcopy_thresh.unwrap_or(usize::MAX);
        let rendezvous_from = lowered(caps.rendezvous_from, CACHED_RENDEZVOUS);
        let rails = settings.max_rma_rails as usize;
        let within_host = Features::SHARED_MEMORY | Features::OWN_WORKER_ONLY;
        let rndv_thresh = settings.rndv_thresh_for(caps.features.intersects(within_host));
        Self {
            name,
            native,
            cached,
            strong_fence: settings.fence_mode == FenceMode::Strong,
            mapped: Ranges::mapped(settings),
            device: ranges(caps.put.short, caps.put.zcopy.min(caps.get.zcopy)),
            lend_from: ranges(0, lends.into()).zcopy_from,
            rails: (
                rails,
                settings
                    .max_rndv_rails
                    .map_or(rails.max(2), |it| it as usize),
            ),
            // A put's header has two further words.
            framed_put: ranges(caps.send.short.saturating_sub(2 * 8), caps.send.zcopy),
            message: ranges(caps.send.short, caps.send.zcopy),
            rendezvous_from: rndv_thresh.unwrap_or(rendezvous_from).max(1),
            register_from: settings.register_thresh.min(zcopy_thresh),
            caps,
        }
    }

    /// The lane's name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Its limits and abilities.
    pub fn caps(&self) -> &Caps {
        &self.caps
    }

    pub(crate) fn maps_memory(&self) -> bool {
        self.caps.features.contains(Features::SHARED_MEMORY)
    }

    /// The most that one frame carries of a transfer of `total` bytes.
    #[inline]
    pub(crate) fn frame_size(&self, protocol: Protocol, total: usize) -> usize {
        // Whole cache lines, which also keeps the elements of a user's datatype whole.
        let bcopy = self.caps.send.bcopy & !63;
        match (protocol, self.caps.pipeline) {
            (Protocol::Short, _) => total,
            (Protocol::Zcopy, _) if self.caps.send.zcopy > 0 => self.caps.send.zcopy,
            (_, 0) => bcopy,
            (_, least) => total.div_ceil(2).max(least).next_multiple_of(64).min(bcopy),
        }
    }

    /// How a message travels at once. If it `may_lend`, a device may read its frames in place.
    #[inline]
    pub(crate) fn eager(&self, len: usize, may_lend: bool) -> Protocol {
        match may_lend && len >= self.lend_from {
            true => Protocol::Zcopy,
            false => self.message.pick(len),
        }
    }

    /// How the bytes of a get or a rendezvous come back in frames.
    pub(crate) fn reply_protocol(&self, len: usize) -> Protocol {
        self.message.for_get().pick(len)
    }

    /// The protocol and frame size for the answer to a get or a pull of `total` bytes.
    #[inline]
    pub(crate) fn answer(&self, zcopy: bool, total: usize) -> (Protocol, usize) {
        let protocol = match zcopy && self.caps.send.zcopy > 0 {
            true => Protocol::Zcopy,
            false if total <= self.caps.send.short => Protocol::Short,
            false => Protocol::Bcopy,
        };
        (protocol, self.frame_size(protocol, total))
    }

    /// The sizes of `ranges` below `limit` that go in one frame.
    fn whole(&self, ranges: Ranges, limit: usize, lend_from: usize) -> Whole {
        let frame = self.frame_size(Protocol::Bcopy, 0).min(MOST_STAGED);
        let below = (frame + 1).min(ranges.zcopy_from).min(limit);
        let lend_from = lend_from.min(below);
        let short_below = ranges.short_below.min(lend_from);
        Whole {
            short_below,
            below,
            lend_from,
        }
    }

    pub(crate) fn whole_message(&self) -> Whole {
        self.whole(self.message, self.rendezvous_from, self.lend_from)
    }

    pub(crate) fn whole_put(&self) -> Whole {
        self.whole(self.framed_put, usize::MAX, usize::MAX)
    }

    pub(crate) fn whole_on_device(&self) -> WholeOnDevice {
        let whole = WholeOnDevice {
            short_put: self.device.short_below.saturating_sub(1),
            get: (self.caps.get.bcopy.min(MOST_STAGED))
                .min(self.device.zcopy_from.saturating_sub(1)),
            atomics: self.caps.features.contains(Features::ATOMICS),
        };
        if self.native && !self.maps_memory() {
            whole
        } else {
            Default::default()
        }
    }

    pub(crate) fn choose_by(&self, operation: Operation, way: Way, len: usize) -> Choice {
        use Operation::*;
        let get = operation == Get;
        let sized = |ranges: Ranges| if get { ranges.for_get() } else { ranges }.pick(len);
        let framed = |protocol| (protocol, self.frame_size(protocol, len));
        let (protocol, fragment) = match (operation, way) {
            (Put | Get, Way::Mapped) => (sized(self.mapped), len),
            (Put | Get, Way::Device) => {
                let limits = if get { self.caps.get } else { self.caps.put };
                match sized(self.device) {
                    Protocol::Short => (Protocol::Short, len),
                    Protocol::Zcopy if self.cached || len >= self.register_from => {
                        (Protocol::Zcopy, limits.zcopy)
                    }
                    _ => (Protocol::Bcopy, limits.bcopy),
                }
            }
            (Put | Get, Way::Frames) => framed(sized(self.framed_put)),
            (Atomic | MaskedAtomic, Way::Device) => (Protocol::Device, len),
            (Atomic | MaskedAtomic, Way::Mapped) if len <= 8 => (Protocol::Direct, len),
            (Atomic | MaskedAtomic, _) => (Protocol::Message, len),
            (Tag | ActiveMessage, _) if len >= self.rendezvous_from => {
                (Protocol::Rendezvous, framed(self.reply_protocol(len)).1)
            }
            _ => framed(self.eager(len, operation != Stream)),
        };
        Choice {
            lane: self.name,
            protocol,
            fragment,
        }
    }

    /// What `operation` on `len` bytes of an unregistered buffer uses. `memory` is the kind of the
    /// peer's region, and atomics are those of a `cpu` region. On an RDMA lane, a blocking put or send
    /// is copied if it fits one frame, and so is a buffer that the registration cache passes over.
    pub fn choose(&self, operation: Operation, memory: Memory, len: usize) -> Choice {
        let way = match operation {
            _ if memory == Memory::Library && self.maps_memory() => Way::Mapped,
            Operation::Put | Operation::Get if self.native => Way::Device,
            _ => Way::Frames,
        };
        self.choose_by(operation, way, len)
    }

    /// The sizes that each protocol of `operation` takes, from 0 to `usize::MAX`.
    pub fn ranges(
        &self,
        operation: Operation,
        memory: Memory,
    ) -> Vec<(RangeInclusive<usize>, Protocol)> {
        let mut starts = vec![
            0,
            9,
            self.rendezvous_from,
            self.register_from,
            self.lend_from,
        ];
        for ranges in [self.mapped, self.device, self.framed_put, self.message] {
            starts.extend([ranges.short_below, ranges.zcopy_from]);
        }
        starts.retain(|&start| start != usize::MAX);
        starts.sort_unstable();
        let protocol = |len| self.choose(operation, memory, len).protocol;
        starts.dedup_by_key(|start| protocol(*start));
        let ends = starts[1..].iter().map(|next| next - 1).chain([usize::MAX]);
        let range = |(&start, end)| (start..=end, protocol(start));
        starts.iter().zip(ends).map(range).collect()
    }
}
