//! Transfers of many fragments, and of more bytes than 32 bits can count.

use crate::peer::{Peer, Subject, read};
use rucx_tests::{PATIENCE, assert_pattern, pattern};
use ucp::{Context, Memory, Operation, Region, RegionOptions};
use ucs::memory::{Mapping, SharedFile};

pub fn twenty_mebibytes_go_there_and_back(subject: &Subject) {
    const LEN: usize = (20 << 20) + 1;
    subject.pair(|peer| {
        let (_region, remote) = peer.window(Memory::User, LEN);
        if peer.is_initiator() {
            let (mut data, choice) = (pattern(1, LEN), remote.choice(Operation::Put, LEN).unwrap());
            let (_, count) = peer.counted(Operation::Put, || remote.put(0, &data).unwrap());
            assert!(count.fragments >= LEN.div_ceil(choice.fragment) as u64);
            data.fill(0);
            peer.endpoint.fence().unwrap();
            remote.get(0, &mut data).unwrap();
            assert_pattern(1, &data);
        }
        peer.barrier();
    });
}

const TILE: usize = 4 << 20;
const TILES: usize = 1026;
/// The tiles that have memory of their own: around the start, 2 GiB and 4 GiB.
const MARKED: [usize; 6] = [0, 511, 512, 1023, 1024, 1025];

/// More than 4 GiB of addresses in a few megabytes: the tiles that are not marked are all one.
struct Tiled {
    region: Region,
    _tiles: Vec<Mapping>,
}

impl Tiled {
    fn new(context: &Context) -> Self {
        let file = SharedFile::create(c"tiles", (MARKED.len() + 1) * TILE).unwrap();
        let start = Mapping::private(TILES * TILE, None).unwrap().as_ptr();
        let map = |tile| {
            let own = MARKED.iter().position(|&marked| marked == tile);
            let offset = own.unwrap_or(MARKED.len()) * TILE;
            file.map(offset, TILE, Some(start.addr() + tile * TILE))
                .unwrap()
        };
        let tiles: Vec<_> = (0..TILES).map(map).collect();
        // SAFETY: the range is mapped, and keeps its bytes. One call is cheaper than a million faults.
        unsafe { libc::madvise(start.cast(), TILES * TILE, libc::MADV_POPULATE_READ) };
        // SAFETY: the tiles cover the range, outlive the region, and are never borrowed as slices.
        let region = unsafe {
            context.register_raw(tiles[0].as_ptr(), TILES * TILE, RegionOptions::default())
        };
        Self {
            region: region.unwrap(),
            _tiles: tiles,
        }
    }
}

fn mark(region: &Region, seed: u64) {
    for tile in MARKED.into_iter().chain([1]) {
        region
            .write(tile * TILE, &pattern(seed + tile as u64, TILE))
            .unwrap();
    }
}

#[track_caller]
fn assert_marked(region: &Region, seed: u64) {
    for tile in MARKED.into_iter().chain([1]) {
        assert_pattern(seed + tile as u64, &read(region, tile * TILE, TILE));
    }
}

pub fn a_put_and_a_get_reach_beyond_4_gib(subject: &Subject) {
    let ranks = subject.layout.ranks(2).deadline(10 * PATIENCE);
    ranks.run(|rank| {
        let peer = Peer::join(subject, rank, subject.context(0));
        peer.worker.set_timeout(None);
        let Tiled { region, .. } = &Tiled::new(&peer.context);
        let sparse = peer.context.allocate(TILES * TILE).unwrap();
        let [remote, mapped] = [region, &sparse]
            .map(|region| peer.endpoint.unpack(&peer.swap(&region.key())).unwrap());
        if peer.is_initiator() {
            let whole = region.part(..).unwrap();
            mark(region, 0);
            let (_, count) = peer.counted(Operation::Put, || remote.put(0, &whole).unwrap());
            assert_eq!((count.operations, count.bytes), (1, (TILES * TILE) as u64));
            peer.endpoint.flush().unwrap();
            mark(region, 5000);
            remote.get(0, &whole).unwrap();
        }
        // Library memory cannot be tiled, so only its bytes around 4 GiB are touched.
        let across = (1 << 32) - 5;
        mapped.put(across, &pattern(1, 100)).unwrap();
        assert_pattern(1, &mapped.start_get(across, vec![0; 100]).wait().1);
        peer.barrier();
        assert_marked(region, 0);
        assert_pattern(1, &read(&sparse, across, 100));
    });
}
