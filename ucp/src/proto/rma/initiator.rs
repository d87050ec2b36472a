//! The initiator's side of all accesses: keys, the way to their regions, and what each peer has been told.

use super::Place;
use crate::memory::buffer::Buffer;
use crate::memory::key::{Description, Key, Mapped};
use crate::net::{Net, PerPeer};
use crate::plan::{LanePlan, Operation, Ranges, Way};
use crate::request::{EndpointId, Path, PeerId, Remote, RequestId};
use crate::wire::{self, Frame};
use foldhash::HashMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Once, OnceLock, Weak};
use ucs::memory::{Mapping, Rights, SharedFile};
use ucs::{ErrorKind, Result, Settings, error};
use uct::MemoryKey;

/// By region, the keys that wait for its file.
type Wanted = HashMap<u64, Vec<(Description, Weak<OnceLock<Mapping>>)>>;

/// The most regions that a worker maps: half of the mappings that Linux allows a process by default.
const MOST_MAPPED: usize = 1 << 15;

pub(crate) struct Initiator {
    /// By region, the latest mapping, which its keys share; and in how many more to forget those that are gone.
    mappings: HashMap<u64, Weak<OnceLock<Mapping>>>,
    sweep_in: usize,
    /// The protocols of an access to a mapping.
    pub(super) mapped: Ranges,
    /// The region and the endpoint of the last `Put` frame to each peer.
    pub(super) aims: PerPeer<Option<(u64, u32)>>,
    /// The put whose table of blocks each peer has.
    pub(super) tables: PerPeer<RequestId>,
    wanted: PerPeer<Wanted>,
}

/// How `operation` on `len` bytes reaches the key's region.
#[inline(always)]
pub(crate) fn way(
    net: &Net,
    endpoint: EndpointId,
    key: &Key,
    operation: Operation,
    len: usize,
) -> Way {
    let native = || device_key(net, endpoint, key).is_some();
    match operation {
        Operation::Put | Operation::Get if key.is_direct() => Way::Mapped,
        Operation::Put | Operation::Get if native() => Way::Device,
        Operation::Put | Operation::Get => Way::Frames,
        _ if key.has_device_atomics() => Way::Device,
        _ if key.is_direct() && len <= 8 => Way::Mapped,
        _ => Way::Frames,
    }
}

/// What the endpoint's device needs to reach the key's region, if it can.
#[inline(always)]
pub(super) fn device_key<'a>(
    net: &Net,
    endpoint: EndpointId,
    key: &'a Key,
) -> Option<&'a MemoryKey> {
    let found = key.description.device.as_ref()?;
    net.endpoints.get(endpoint)?.is_native().then_some(found)
}

/// The cell for the mapping of a key that is not direct, if it could be.
#[inline(always)]
pub(super) fn awaited_mapping<'a>(net: &Net, at: Place<'a>) -> Option<&'a Mapped> {
    let cell = at.key.mapped.as_ref()?;
    (!at.key.is_direct() && net.plan(at.endpoint)?.maps_memory()).then_some(cell)
}

impl Initiator {
    pub fn new(settings: &Settings) -> Self {
        Self {
            mappings: HashMap::default(),
            sweep_in: 0,
            mapped: Ranges::mapped(settings),
            aims: PerPeer::default(),
            tables: PerPeer::default(),
            wanted: PerPeer::default(),
        }
    }

    /// Reads a key, and maps its region. If that needs the owner's help, it is asked.
    pub fn unpack(&mut self, net: &mut Net, endpoint: EndpointId, bytes: &[u8]) -> Result<Key> {
        let mut description = Description::parse(bytes)?;
        let maps = net.plan(endpoint).is_some_and(LanePlan::maps_memory);
        description
            .facts
            .take_if(|_| !maps || net.tools.board.is_none());
        let mut key = Key::new(description);
        let known = self.mappings.get(&key.region()).and_then(Weak::upgrade);
        let serves = |cell: &Mapped| cell.get().is_some_and(|it| description.is_served_by(it));
        if let Some(cell) = known.filter(|cell| maps && serves(cell)) {
            key.mapped = Some(cell);
            key.go_direct();
        } else if maps && key.mapped.is_some() && !self.has_room() {
            key.mapped = None;
        } else if let (true, Some(part), Some(cell)) = (maps, description.shared, &key.mapped) {
            self.mappings.insert(key.region(), Arc::downgrade(cell));
            match SharedFile::open(part.file).and_then(|file| key.description.map(&file)) {
                Ok(mapping) => drop(cell.set(mapping)),
                Err(cause) => {
                    static ONCE: Once = Once::new();
                    ONCE.call_once(|| {
                        ucs::log!(
                            INFO,
                            "a region is reached by messages until its owner sends its file: {cause}"
                        )
                    });
                    if let Some(peer) = net.endpoints.get(endpoint).map(|it| it.peer()) {
                        self.ask_for_file(net, peer, &key, cell);
                    }
                }
            }
            key.go_direct();
        }
        Ok(key)
    }

    /// Whether another region may be mapped.
    fn has_room(&mut self) -> bool {
        self.sweep_in = self.sweep_in.saturating_sub(1);
        if self.sweep_in == 0 {
            self.mappings.retain(|_, cell| cell.strong_count() > 0);
            self.sweep_in = self.mappings.len() / 4 + 16;
        }
        self.mappings.len() < MOST_MAPPED
    }

    fn ask_for_file(&mut self, net: &mut Net, peer: PeerId, key: &Key, cell: &Mapped) {
        if net.peers.get(peer).is_none() || key.asked.swap(true, Ordering::Relaxed) {
            return;
        }
        let (wanted, region) = (self.wanted.entry(peer), key.region());
        if wanted.len() == wanted.capacity() {
            wanted.retain(|_, keys| keys.iter().any(|(_, cell)| cell.strong_count() > 0));
            wanted.reserve(wanted.len());
        }
        let keys = wanted.entry(region).or_default();
        if keys.len() == keys.capacity() {
            keys.retain(|(_, cell)| cell.strong_count() > 0);
            keys.reserve(keys.len());
        }
        keys.push((key.description, Arc::downgrade(cell)));
        net.peers.tell(peer, Frame::WantFile { region });
    }

    /// Asks the owner for a region's file, and switches to the mapping once it has come.
    #[cold]
    fn map_late(&mut self, net: &mut Net, at: Place<'_>, cell: &Mapped) -> Result<()> {
        let endpoint = net.endpoints.usable(at.endpoint)?;
        if at.key.go_direct() {
            // What went in frames must not be overtaken.
            endpoint.set_fence_open(true);
        } else {
            let peer = endpoint.peer();
            self.ask_for_file(net, peer, at.key, cell);
        }
        Ok(())
    }

    pub fn file_arrived(&mut self, peer: PeerId, region: u64, file: &SharedFile) {
        let keys = self
            .wanted
            .get_mut(peer)
            .and_then(|wanted| wanted.remove(&region));
        for (description, cell) in keys.unwrap_or_default() {
            match (cell.upgrade(), description.map(file)) {
                (Some(cell), Ok(mapping)) => drop(cell.set(mapping)),
                (_, Err(cause)) => ucs::log!(DEBUG, "a region stays reached by messages: {cause}"),
                (None, _) => {}
            }
        }
    }

    pub fn forget(&mut self, peer: PeerId) {
        self.aims.take(peer);
        self.tables.take(peer);
        self.wanted.take(peer);
    }

    /// [`Initiator::locate`] for a put or a get, which take memory and no callbacks.
    #[inline(always)]
    pub fn locate_bytes(
        &mut self,
        net: &mut Net,
        at: Place<'_>,
        operation: Operation,
        local: &Buffer,
    ) -> Result<Remote> {
        if local.has_callbacks() {
            return Err(error!(
                Unsupported,
                "puts and gets take no pack or unpack callbacks, and a get no read-only region"
            ));
        }
        self.locate(net, at, operation, local.len())
    }

    /// Checks an access and finds its path, behind any fence that the path needs.
    #[inline(always)]
    pub(super) fn locate(
        &mut self,
        net: &mut Net,
        at: Place<'_>,
        operation: Operation,
        len: usize,
    ) -> Result<Remote> {
        let (endpoint, key, address) = (at.endpoint, at.key, at.address);
        let right = match operation {
            Operation::Put => Rights::WRITE,
            Operation::Get => Rights::READ,
            _ => Rights::ATOMIC,
        };
        net.endpoints.usable(endpoint)?;
        key.check(address, len, right)?;
        if let Some(cell) = awaited_mapping(net, at) {
            self.map_late(net, at, cell)?;
        }
        let path = match way(net, endpoint, key, operation, len) {
            Way::Mapped => {
                let bytes = key
                    .direct(address, len, right)
                    .ok_or_else(|| wire::failure(ErrorKind::StaleKey))?;
                Path::Mapped {
                    start: bytes.as_ptr(),
                    _keeps: key.mapped.clone(),
                }
            }
            Way::Device => {
                let lacking = || error!(Malformed, "the key lacks its device's part");
                Path::Device(key.description.device.ok_or_else(lacking)?)
            }
            Way::Frames => Path::Frames,
        };
        if !matches!(path, Path::Frames) {
            net.enforce_fence(endpoint)?;
        }
        Ok(Remote {
            region: key.region(),
            address,
            path,
        })
    }
}
