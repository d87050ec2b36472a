//! Puts and gets: what is refused, what waits, and what flush, fence and notification promise.

use crate::peer::{MEMORIES, Peer, Subject, assert_fails, guarded, read};
use rucx_tests::{GUARD, Guarded, assert_pattern, assert_same, fill, pattern};
use std::io::{IoSlice, IoSliceMut};
use ucp::ErrorKind::{Malformed, Misaligned, OutOfBounds, PeerFailed, PermissionDenied, StaleKey};
use ucp::{AtomicOp, Memory, Operation, RegionOptions, Rights, Vectored};

pub fn any_alignment_and_no_bytes_at_all_work(subject: &Subject) {
    subject.pair(|peer| {
        for memory in MEMORIES {
            let (region, remote) = peer.window(memory, 9 * 9 * 128);
            let mut model = region.to_vec();
            let lengths = [0, 1, 3, 7, 8, 9, 17, 33, 65];
            let cases = (0..9).flat_map(|skew| lengths.map(|len| (skew, len)));
            for (index, (skew, len)) in cases.enumerate() {
                let (offset, mut data) = (128 * index + skew, Guarded::new(len, 8 - skew));
                fill(index as u64, &mut data);
                model[offset..][..len].copy_from_slice(&data);
                remote.put(offset, &data[..]).unwrap();
                peer.endpoint.fence().unwrap();
                let mut back = Guarded::new(len, index % 8);
                remote.get(offset, &mut back[..]).unwrap();
                assert_same(&back, &data);
            }
            remote.put(remote.len(), &[]).unwrap();
            peer.barrier();
            assert_same(&region.to_vec(), &model);

            let (_empty, remote) = peer.window(memory, 0);
            remote.put(0, &[]).unwrap();
            remote.get(0, &mut []).unwrap();
            assert_fails(remote.put(0, &[1]), OutOfBounds);
            peer.endpoint.flush().unwrap();
            peer.barrier();
        }
    });
}

pub fn a_refused_access_changes_nothing(subject: &Subject) {
    subject.pair(|peer| {
        let unpack = |key: Vec<u8>| peer.endpoint.unpack(&peer.swap(&key)).unwrap();
        for memory in MEMORIES {
            let (region, whole) = peer.window(memory, 256);
            let part = unpack(region.key_for(64..128, Rights::all()).unwrap());
            let mut into = Guarded::new(8, 0);
            for remote in [&whole, &part] {
                let end = remote.len();
                for offset in [end - 7, end, usize::MAX, usize::MAX - 7, 1 << 32] {
                    assert_fails(remote.put(offset, &[1; 8]), OutOfBounds);
                    assert_fails(remote.get(offset, &mut into[..]), OutOfBounds);
                }
                assert_fails(remote.put(end + 1, &[]), OutOfBounds);
                assert_fails(remote.start_put(0, vec![1; end + 1]).wait().0, OutOfBounds);
                assert_fails(remote.fetch(end, AtomicOp::Add, 1u32), OutOfBounds);
                assert_fails(remote.apply(4, AtomicOp::Add, 1u64), Misaligned);
                assert_fails(remote.compare_swap(2, 0u32, 1), Misaligned);
                let odd = 8 + remote.base() as usize % 16;
                assert_fails(remote.masked_fetch_add(odd, [1; 2], [0; 2]), Misaligned);
            }
            for right in Rights::all() {
                let rest = Rights::all() - right;
                let (limited, by_region) =
                    peer.window_with(memory, 8, RegionOptions::default().rights(rest));
                for remote in [by_region, unpack(region.key_for(.., rest).unwrap())] {
                    let result = match right {
                        Rights::READ => remote.get(0, &mut into[..]),
                        Rights::WRITE => remote.put(0, &[1]),
                        _ => remote.apply(0, AtomicOp::Swap, 1u64),
                    };
                    assert_fails(result, PermissionDenied);
                }
                peer.barrier();
                assert_eq!(limited.to_vec(), [GUARD; 8]);
            }
            assert_fails(region.key_for(200..257, Rights::all()), OutOfBounds);
            let key = peer.swap(&region.key());
            for index in 0..key.len() {
                let mut damaged = key.clone();
                damaged[index] ^= 0x10;
                assert_fails(peer.endpoint.unpack(&damaged), Malformed);
                assert_fails(peer.endpoint.unpack(&key[..index]), Malformed);
            }

            part.put(63, &[7]).unwrap();
            peer.endpoint.flush().unwrap();
            peer.barrier();
            let mut model = [GUARD; 256];
            model[127] = 7;
            assert_same(&region.to_vec(), &model);
            assert_eq!(*into, [GUARD; 8]);
        }
    });
}

pub fn puts_posted_before_any_progress_wait_their_turn(subject: &Subject) {
    let count = subject
        .layout
        .scaled(if subject.is_tiny() { 5000 } else { 100_000 });
    subject.pair(|peer| {
        let ((region, remote), data) =
            (peer.window(Memory::User, 8 * count), pattern(1, 8 * count));
        peer.rank.barrier();
        if peer.is_initiator() {
            let (_, counted) = peer.counted(Operation::Put, || {
                let posted = peer.worker.scope(|scope| {
                    for (index, word) in data.chunks(8).enumerate() {
                        scope.put(&remote, 8 * index, word)?;
                    }
                    peer.rank.barrier();
                    scope.flush(&peer.endpoint)
                });
                posted.unwrap();
            });
            assert_eq!(counted.operations, count as u64);
            assert!(counted.queued > 0, "the lane never filled");
        } else {
            peer.rank.barrier();
        }
        peer.barrier();
        if peer.is_target() {
            assert_same(&region.to_vec(), &data);
        }
    });
}

/// Rounds of a large put, a fence and a flag, which the target watches; then a fence between each
/// other pair of accesses. The flag's region is of the other kind, so it may go another way.
pub fn check_fences(peer: &Peer<'_>, len: usize) {
    for (data_memory, flag_memory) in MEMORIES.into_iter().zip(MEMORIES.into_iter().rev()) {
        let (data, remote) = peer.window(data_memory, len);
        let (flag, remote_flag) = peer.window(flag_memory, 8);
        for round in 1..=2 {
            let (bytes, mark) = (pattern(round.into(), len), [round]);
            let result = peer.worker.scope(|scope| {
                if peer.is_initiator() {
                    scope.put(&remote, 0, &bytes)?;
                    if round == 1 {
                        peer.endpoint.fence()
                    } else {
                        peer.worker.fence()
                    }?;
                    scope.put(&remote_flag, 0, &mark)?;
                }
                if peer.is_target() {
                    peer.until("the flag", || read(&flag, 0, 1) == mark);
                    assert_same(&data.to_vec(), &bytes);
                }
                Ok(())
            });
            result.unwrap();
            peer.barrier();
        }
        if peer.is_initiator() {
            let (last, fence) = ((len - 8) & !7, || peer.endpoint.fence().unwrap());
            let before = remote.start_get(0, vec![0; len]);
            fence();
            let put = remote.start_put(last, 5u64.to_ne_bytes().to_vec());
            fence();
            let add = remote.start_fetch(last, AtomicOp::Add, 2u64);
            fence();
            let after = remote.start_get(last, vec![0; 8]);
            assert_eq!(after.wait().1, 7u64.to_ne_bytes());
            assert_eq!(add.wait().unwrap(), 5);
            put.wait().0.unwrap();
            assert_pattern(2, &before.wait().1);
        }
        peer.barrier();
    }
}

pub fn a_fence_orders_accesses_of_every_kind(subject: &Subject) {
    subject.pair(|peer| check_fences(peer, subject.large()));
}

pub fn a_workers_flush_and_a_close_cover_earlier_puts(subject: &Subject) {
    subject.pair(|peer| {
        let len = subject.sizes()[3];
        for (memory, close) in MEMORIES
            .into_iter()
            .flat_map(|memory| [(memory, false), (memory, true)])
        {
            let region = guarded(&peer.context, memory, 3 * len, RegionOptions::default());
            let (key, data) = (peer.swap(&region.key()), pattern(1, 3 * len));
            let connect = |channel| peer.worker.connect_channel(&peer.address, channel).unwrap();
            let endpoints = [0, 0, 1].map(connect);
            for (index, endpoint) in endpoints.iter().enumerate() {
                // Nothing but the flush or the close waits for these.
                let part = data[index * len..][..len].to_vec();
                drop(endpoint.unpack(&key).unwrap().start_put(index * len, part));
            }
            match close {
                true => endpoints
                    .into_iter()
                    .for_each(|endpoint| endpoint.close().unwrap()),
                false => peer.worker.flush().unwrap(),
            }
            // It has the bytes as soon as it hears of the flush, without another turn.
            peer.rank.send(peer.other() as usize, &[]);
            peer.until("the peer's flush", || {
                peer.rank.try_recv(peer.other() as usize).is_some()
            });
            assert_same(&region.to_vec(), &data);
            peer.barrier();
        }
    });
}

pub fn a_notification_comes_in_order_after_its_whole_put(subject: &Subject) {
    subject.pair(|peer| {
        let (sizes, large) = (subject.sizes(), subject.large());
        for memory in MEMORIES {
            let (region, remote) = peer.window(memory, sizes.len() * large);
            let cases = (0..).zip(sizes.into_iter().rev());
            let start = |(index, len): (usize, usize)| {
                remote.start_put_notify(index * large, pattern(len as u64, len), !(index as u32))
            };
            let puts: Vec<_> = cases
                .clone()
                .filter(|_| peer.is_initiator())
                .map(start)
                .collect();
            for (index, len) in cases.filter(|_| peer.is_target()) {
                let heard = match index % 2 {
                    0 => peer.worker.notification().unwrap(),
                    _ => peer.endpoint.notification().unwrap(),
                };
                assert_eq!(
                    (heard.value, heard.peer),
                    (!(index as u32), peer.address.worker())
                );
                assert_pattern(len as u64, &read(&region, index * large, len));
            }
            puts.into_iter().for_each(|put| put.wait().0.unwrap());
            peer.barrier();
            assert_eq!(peer.worker.try_notification(), None);
            peer.barrier();
        }
    });
}

/// The lengths of a list of `len` bytes, with empty entries at its start, middle and end.
pub fn cuts(len: usize) -> [usize; 7] {
    let (first, second) = (len.min(1), len / 3);
    [0, first, second, 0, 0, len - first - second, 0]
}

pub fn gathered(data: &[u8]) -> [IoSlice<'_>; 7] {
    let mut rest = data;
    cuts(data.len()).map(|len| IoSlice::new(rest.split_off(..len).unwrap()))
}

/// Has `receive` fill a list of guarded buffers, and returns their bytes.
pub fn scattered(len: usize, receive: impl FnOnce(&mut [IoSliceMut<'_>])) -> Vec<u8> {
    let mut buffers = cuts(len).map(|len| Guarded::new(len, 1));
    buffers.reverse();
    receive(&mut buffers.each_mut().map(|buffer| IoSliceMut::new(buffer)));
    buffers.each_ref().map(|buffer| &buffer[..]).concat()
}

pub fn lists_are_gathered_and_scattered(subject: &Subject) {
    subject.pair(|peer| {
        for memory in MEMORIES {
            let (_region, remote) = peer.window(memory, subject.large() + 1);
            for len in subject.sizes().into_iter().filter(|_| peer.is_initiator()) {
                let data = pattern(len as u64, len);
                remote.put(1, &gathered(&data)[..]).unwrap();
                peer.endpoint.fence().unwrap();
                assert_same(&scattered(len, |list| remote.get(1, list).unwrap()), &data);
                let owned = Vectored::new(cuts(len + 1).map(|len| vec![0; len]).into());
                let (result, owned) = remote.start_get(0, owned).wait();
                result.unwrap();
                assert_same(
                    &owned.into_inner().concat(),
                    &[&[GUARD], &data[..]].concat(),
                );
            }
            peer.barrier();
        }
    });
}

pub fn a_stale_key_fails_and_touches_nothing(subject: &Subject) {
    subject.pair(|peer| {
        rucx_tests::rdma::double::expect_refusals();
        let cases = MEMORIES
            .into_iter()
            .flat_map(|memory| [0, 1, 2].map(|access| (memory, access)));
        for (channel, (memory, access)) in (1..).zip(cases) {
            // A device that meets a bad key ends the link, so each case has its own.
            let endpoint = peer.worker.connect_channel(&peer.address, channel).unwrap();
            let old = guarded(&peer.context, memory, 4096, RegionOptions::default());
            let remote = endpoint.unpack(&peer.swap(&old.key())).unwrap();
            peer.barrier();
            let (address, bytes) = (old.as_ptr(), old.into_vec().unwrap());
            let new = match memory {
                Memory::User => peer.context.register(bytes).unwrap(),
                // The threads of the test lane's ranks could take each other's address.
                _ if subject.is_tiny() => {
                    guarded(&peer.context, memory, 4096, RegionOptions::default())
                }
                _ => guarded(
                    &peer.context,
                    memory,
                    4096,
                    RegionOptions::default().at(address.addr()),
                ),
            };
            peer.barrier();
            let mut into = [0; 8];
            if peer.is_initiator() {
                let result = match access {
                    0 => remote.put(0, &[1; 8]).and_then(|()| endpoint.flush()),
                    1 => remote.get(0, &mut into),
                    _ => remote.fetch(0, AtomicOp::Add, 1u64).map(drop),
                };
                let error = result.unwrap_err();
                let by_device = subject.is_rdma() && access < 2;
                let kinds = [StaleKey, PermissionDenied, PeerFailed];
                assert!(
                    kinds[..if by_device { 3 } else { 1 }].contains(&error.kind()),
                    "{error:?}"
                );
            }
            peer.barrier();
            assert_eq!(into, [0; 8]);
            assert_same(&new.to_vec(), &[GUARD; 4096]);
        }
        peer.endpoint.send(1, "alive").unwrap();
        peer.worker.recv(1, &mut [0; 5]).unwrap();
    });
}
