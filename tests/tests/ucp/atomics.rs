//! Atomics of every width, under both mechanisms.

use crate::peer::{MEMORIES, Peer, Subject, assert_fails, guarded, read};
use rucx_tests::rdma::by_bits;
use rucx_tests::{GUARD, Rng, assert_same};
use std::sync::atomic::Ordering::Relaxed;
use ucp::AtomicOp::{Add, And, Or, Swap, Xor};
use ucp::{
    AtomicMode, AtomicOp, ErrorKind, Memory, Operation, Protocol, Region, RegionOptions,
    RemoteRegion,
};
use uct::{Atomic, Wide};

pub const OPS: [AtomicOp; 5] = [Add, And, Or, Xor, Swap];

/// The low bits of the result hold for a narrower word too.
pub fn apply(op: AtomicOp, old: u64, operand: u64) -> u64 {
    match op {
        Add => old.wrapping_add(operand),
        And => old & operand,
        Or => old | operand,
        Xor => old ^ operand,
        _ => operand,
    }
}

fn options(mode: AtomicMode) -> RegionOptions {
    RegionOptions::default().atomics(mode)
}

fn kinds(subject: &Subject) -> impl Iterator<Item = (Memory, AtomicMode)> {
    let modes = subject.atomic_modes().iter();
    modes.flat_map(|&mode| MEMORIES.map(|memory| (memory, mode)))
}

fn route(subject: &Subject, memory: Memory, mode: AtomicMode, width: usize) -> Protocol {
    match (mode, memory, subject.lane) {
        (AtomicMode::Device, ..) => Protocol::Device,
        (_, Memory::Library, "self" | "shm") if width <= 8 => Protocol::Direct,
        _ => Protocol::Message,
    }
}

/// Runs every operation on the word at `offset`, and leaves the model's word as it should be.
macro_rules! exercise {
    ($word:ty, $remote:expr, $model:expr, $offset:expr) => {{
        let (bytes, mut dice) = (
            &mut $model[$offset..][..size_of::<$word>()],
            Rng::with_seed($offset),
        );
        let mut value = <$word>::from_ne_bytes((&*bytes).try_into().unwrap());
        for op in OPS {
            // The largest operand carries out of the word, which must not reach its neighbour.
            for (operand, fetch) in [
                (<$word>::MAX, true),
                (dice.u64(..) as $word, false),
                (dice.u64(..) as $word, true),
            ] {
                if fetch {
                    assert_eq!(
                        $remote.fetch($offset, op, operand).unwrap(),
                        value,
                        "{op:?}"
                    );
                } else {
                    $remote.apply($offset, op, operand).unwrap();
                    $remote.endpoint().fence().unwrap();
                }
                value = apply(op, value as u64, operand as u64) as $word;
            }
        }
        assert_eq!($remote.compare_swap($offset, value ^ 1, 0).unwrap(), value);
        assert_eq!(
            $remote
                .start_compare_swap($offset, value, !value)
                .wait()
                .unwrap(),
            value
        );
        bytes.copy_from_slice(&(!value).to_ne_bytes());
    }};
}

pub fn every_atomic_matches_the_model(subject: &Subject) {
    subject.pair(|peer| {
        for (memory, mode) in kinds(subject) {
            let ((region, remote), mut model) =
                (peer.window_with(memory, 64, options(mode)), [GUARD; 64]);
            let (protocol, count) = peer.counted(Operation::Atomic, || {
                exercise!(u64, remote, model, 8);
                exercise!(u32, remote, model, 24);
                exercise!(i32, remote, model, 36);
            });
            assert_eq!(
                (protocol, count.operations),
                (route(subject, memory, mode, 8), 3 * 17)
            );
            assert_eq!(
                remote.choice(Operation::Atomic, 8).unwrap().protocol,
                protocol
            );
            peer.barrier();
            assert_same(&region.to_vec(), &model);
        }
        if !subject.is_rdma() {
            let refused = peer.context.allocate_with(8, options(AtomicMode::Device));
            assert_fails(refused, ErrorKind::Unsupported);
        }
    });
}

/// The last rank's zeroed region, and every rank's way to it. The owner takes its best lane.
fn arena(peer: &Peer<'_>, memory: Memory, mode: AtomicMode) -> (Region, RemoteRegion) {
    let region = guarded(&peer.context, memory, 128, options(mode));
    region.write(0, &[0; 128]).unwrap();
    peer.barrier();
    let key = peer.rank.all_gather(&region.key()).pop().unwrap();
    let owner = crate::peer::addresses(peer.rank, peer.worker.address())
        .pop()
        .unwrap();
    let remote = peer.worker.connect(&owner).unwrap().unpack(&key).unwrap();
    (region, remote)
}

pub fn the_owner_and_a_peer_lose_no_update_of_one_word(subject: &Subject) {
    subject.layout.ranks(2).run(|rank| {
        // With `self` beside an RDMA lane, the owner's atomics must still go through the device.
        let context = match subject.is_tiny() {
            true => subject.context(rank.id() as u64),
            false => subject
                .builder()
                .set(
                    "TLS",
                    format!("self,{}", rucx_tests::transports(subject.lane)),
                )
                .build()
                .unwrap(),
        };
        let (peer, rounds) = (
            Peer::join(subject, rank, context),
            subject.layout.scaled(400) as u64,
        );
        for (memory, mode) in kinds(subject) {
            let (region, remote) = arena(&peer, memory, mode);
            for round in 0..rounds {
                remote.apply(0, Add, 1u64).unwrap();
                // Halves of one word, which a device updates by rewriting all of it.
                remote
                    .apply(8 + 4 * (round as usize % 2), Add, 1u32)
                    .unwrap();
                match region.atomic_u64(0) {
                    Ok(word) if peer.is_target() => word.fetch_add(1, Relaxed),
                    _ => remote.fetch(0, Add, 1u64).unwrap(),
                };
            }
            assert_eq!(region.atomic_u64(0).is_ok(), mode == AtomicMode::Cpu);
            remote.endpoint().flush().unwrap();
            peer.barrier();
            if peer.is_target() {
                let total = rounds * rank.size() as u64;
                assert_eq!(read(&region, 0, 8), (2 * total).to_ne_bytes());
                assert_eq!(
                    read(&region, 8, 8),
                    (total as u32 / 2).to_ne_bytes().repeat(2)
                );
            }
        }
        peer.barrier();
    });
}

fn masked<const N: usize>(
    remote: &RemoteRegion,
    offset: usize,
    atomic: Atomic,
) -> ucp::Result<Vec<u64>> {
    let cut = |wide: Wide| std::array::from_fn::<_, N, _>(|index| wide[index]);
    let old = match atomic {
        Atomic::MaskedAdd {
            addend, boundaries, ..
        } => remote.masked_fetch_add(offset, cut(addend), cut(boundaries)),
        Atomic::MaskedCompareSwap {
            compare,
            compare_mask,
            swap,
            swap_mask,
            ..
        } => remote.masked_compare_swap(
            offset,
            cut(compare),
            cut(compare_mask),
            cut(swap),
            cut(swap_mask),
        ),
        _ => unreachable!("it is masked"),
    };
    old.map(Vec::from)
}

/// The first offset after some guard bytes that suits the widest atomic.
fn aligned(base: u64) -> usize {
    ((base + 1).next_multiple_of(32) - base) as usize
}

/// Whether the lane has a way for masked atomics of this width whose operands take `operands` of it.
fn is_offered(peer: &Peer<'_>, mode: AtomicMode, width: usize, operands: usize) -> bool {
    match mode {
        AtomicMode::Device => peer.plan().caps().masked_widths & width != 0,
        _ => operands * width <= peer.plan().caps().send.bcopy,
    }
}

/// Holds random masked atomics of each width against the model, and returns how many were performed.
pub fn check_masked(peer: &Peer<'_>, memory: Memory, mode: AtomicMode) -> u64 {
    let (region, remote) = peer.window_with(memory, 128, options(mode));
    let (mut value, mut dice, mut performed) =
        ([u64::from_ne_bytes([GUARD; 8]); 4], Rng::with_seed(1), 0);
    for (width, round) in [8, 16, 32]
        .into_iter()
        .flat_map(|width| (0..16).map(move |round| (width, round)))
    {
        let mut wide = |bits: u32| -> Wide {
            std::array::from_fn(|_| (0..bits).fold(0, |word, _| word | 1 << dice.u32(..64)))
        };
        let (atomic, operands) = if round % 2 == 0 {
            (
                Atomic::MaskedAdd {
                    width,
                    addend: wide(150),
                    boundaries: wide(round / 4),
                },
                2,
            )
        } else {
            let compare = if round % 4 == 1 { value } else { wide(40) };
            (
                Atomic::MaskedCompareSwap {
                    width,
                    compare,
                    compare_mask: wide(round),
                    swap: wide(40),
                    swap_mask: wide(40),
                },
                4,
            )
        };
        let call = [masked::<1>, masked::<2>, masked::<4>][width / 16];
        let run = || call(&remote, aligned(remote.base()), atomic);
        if !is_offered(peer, mode, width, operands) {
            assert_fails(run(), ErrorKind::Unsupported);
            continue;
        }
        let (protocol, _) = peer.counted(Operation::MaskedAtomic, || {
            assert_eq!(run().unwrap(), value[..width / 8], "{atomic:x?}")
        });
        assert_eq!(protocol, route(peer.subject, memory, mode, width));
        (value, performed) = (by_bits(&atomic, value), performed + 1);
    }
    peer.barrier();
    let mut model = [GUARD; 128];
    model[aligned(region.as_ptr().addr() as u64)..][..32]
        .copy_from_slice(value.map(u64::to_ne_bytes).as_flattened());
    assert_same(&region.to_vec(), &model);
    performed
}

pub fn masked_atomics_match_a_bit_by_bit_model(subject: &Subject) {
    subject.pair(|peer| {
        for (memory, mode) in kinds(subject) {
            let performed = check_masked(peer, memory, mode);
            assert!(performed > 0 || mode == AtomicMode::Device);
        }
    });
}

pub fn three_contenders_lose_no_masked_update(subject: &Subject) {
    subject.run(3, |peer| {
        let rounds = subject.layout.scaled(200) as u64;
        for &mode in subject
            .atomic_modes()
            .iter()
            .filter(|&&mode| is_offered(peer, mode, 16, 4))
        {
            let (region, remote) = arena(peer, Memory::Library, mode);
            let (all, mut seen) = ([u64::MAX; 2], [0; 2]);
            for _ in 0..rounds {
                let old = remote.masked_fetch_add(32, [1, 2], [1 << 63; 2]).unwrap();
                assert_eq!(old[1], 2 * old[0], "a torn value");
                loop {
                    let old = remote
                        .masked_compare_swap(0, seen, all, seen.map(|word| word + 1), all)
                        .unwrap();
                    assert_eq!(old[0], old[1], "a torn value");
                    if std::mem::replace(&mut seen, old) == old {
                        break;
                    }
                }
            }
            peer.barrier();
            if peer.is_target() {
                let words = [3, 3, 0, 0, 3, 6].map(|each| (each * rounds).to_ne_bytes());
                assert_eq!(read(&region, 0, 48), words.as_flattened());
            }
        }
    });
}
