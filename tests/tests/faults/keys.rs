//! Keys that no longer, or never did, describe a region. Rank 0 accesses rank 1's memory.

use crate::side::{Lane, Side, forge};
use rucx_tests::rdma::double::expect_refusals;
use rucx_tests::{GUARD, Guarded, assert_same, pattern, wait_until};
use ucp::{AtomicOp, ErrorKind, Region, RegionOptions, RemoteRegion, Result};

const LEN: usize = 256 << 10;

/// Unmaps a region, and makes another at its address.
type Reuse<'a> = &'a dyn Fn(Region) -> Result<Region>;

/// Every kind of access at an offset, each followed to its end.
const ACCESSES: [fn(&RemoteRegion, usize) -> Result<()>; 5] = [
    |remote, at| remote.put(at, &[1; 8]),
    |remote, at| remote.put(at, &vec![1; LEN]),
    |remote, at| remote.get(at, &mut [0; 64]),
    |remote, at| remote.apply(at, AtomicOp::Swap, 1u64),
    |remote, at| remote.fetch(at, AtomicOp::Swap, 1u64).map(drop),
];

/// Has every access through the key that the owner sends fail. Each has a link of its own, because
/// a device ends the link of an access that it refuses.
fn be_refused(lane: Lane, side: &Side<'_>, first_channel: u16, offset: usize, kind: ErrorKind) {
    expect_refusals();
    let key = side.hear();
    let open = |channel| {
        side.worker
            .connect_channel(&side.addresses[1], channel)?
            .unpack(&key)
    };
    let remotes: Vec<_> = (first_channel..).take(ACCESSES.len()).map(open).collect();
    side.barrier();
    side.barrier();
    for (access, remote) in ACCESSES.iter().zip(remotes) {
        let remote = remote.unwrap();
        let error = access(&remote, offset)
            .and(remote.endpoint().flush())
            .unwrap_err();
        assert!(error.kind() == kind || lane.has_device(), "{error:?}");
    }
    side.barrier();
}

/// Sends a key, does `meanwhile` once it is unpacked, and serves the accesses.
fn be_accessed<T>(side: &Side<'_>, key: &[u8], meanwhile: impl FnOnce() -> T) -> T {
    side.rank.send(0, key);
    side.barrier();
    let kept = meanwhile();
    side.barrier();
    side.barrier();
    kept
}

pub fn a_stale_key_never_touches_the_next_owner_of_its_address(lane: Lane) {
    lane.run(|side| {
        if side.is_first() {
            for channel in [10, 20] {
                be_refused(lane, side, channel, 0, ErrorKind::StaleKey);
            }
        } else {
            let context = &side.context;
            let reuses: [(Region, Reuse<'_>); 2] = [
                (context.register(vec![0; LEN]).unwrap(), &|old| {
                    context.register(old.into_vec().unwrap())
                }),
                (context.allocate(LEN).unwrap(), &|old| {
                    let place = RegionOptions::default().at(old.as_ptr().addr());
                    drop(old);
                    context.allocate_with(LEN, place)
                }),
            ];
            for (old, reuse) in reuses {
                let (key, start) = (old.key(), old.as_ptr());
                let new = be_accessed(side, &key, || reuse(old).unwrap());
                assert_eq!(new.as_ptr(), start);
                assert_same(&new.to_vec(), &[0; LEN]);
            }
        }
        side.link(side.other());
    });
}

pub fn a_forged_length_reaches_nothing_beyond_user_memory(lane: Lane) {
    /// Where a key's payload has its length.
    const LENGTH: std::ops::Range<usize> = 18..26;
    lane.run(|side| {
        if side.is_first() {
            return be_refused(lane, side, 0, 4096, ErrorKind::OutOfBounds);
        }
        let mut memory = Guarded::new(2 * LEN, 0);
        // SAFETY: the region is dropped before the memory is looked at.
        let region = unsafe {
            side.context
                .register_raw(memory.as_mut_ptr(), 4096, RegionOptions::default())
        };
        let lengthen = |key: &mut [u8]| key[LENGTH].copy_from_slice(&(2 * LEN).to_le_bytes());
        be_accessed(
            side,
            &forge(&region.as_ref().unwrap().key(), lengthen),
            || (),
        );
        drop(region);
        assert_same(&memory, &vec![GUARD; 2 * LEN]);
    });
}

pub fn unmapping_from_another_thread_ends_a_transfer(lane: Lane) {
    lane.run(|side| {
        expect_refusals();
        for channel in 0..if lane.has_device() { 2 } else { 8 } {
            if side.is_first() {
                let endpoint = side
                    .worker
                    .connect_channel(&side.addresses[1], channel)
                    .unwrap();
                let (remote, mut data) = (endpoint.unpack(&side.hear()).unwrap(), pattern(1, LEN));
                let round = || {
                    remote.put(0, &data).and(endpoint.flush())?;
                    remote
                        .get(0, &mut data)
                        .map(|()| assert_same(&data, &pattern(1, LEN)))
                };
                let mut rounds = std::iter::repeat_with(round).take(1 << 24);
                let error = rounds.find_map(Result::err).expect("the region to go");
                assert!(
                    error.kind() == ErrorKind::StaleKey || lane.has_device(),
                    "{error:?}"
                );
                side.barrier();
                continue;
            }
            let region = match channel % 2 {
                0 => side.context.register(vec![0; LEN]).unwrap(),
                _ => side.context.allocate(LEN).unwrap(),
            };
            side.rank.send(0, &region.key());
            let unmapper = std::thread::spawn(move || {
                let mut first = [0];
                wait_until("a put", || {
                    region.read(0, &mut first).is_ok() && first != [0]
                });
                let mut bytes = region.into_vec().unwrap();
                bytes.fill(GUARD);
                bytes
            });
            side.barrier();
            assert_same(&unmapper.join().unwrap(), &[GUARD; LEN]);
        }
    });
}
