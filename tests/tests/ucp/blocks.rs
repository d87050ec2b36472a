//! Puts and gets of many blocks.

use crate::peer::{MEMORIES, Subject, assert_fails, read};
use crate::stage::Stage;
use rucx_tests::{GUARD, Rng, assert_pattern, pattern};
use std::io::IoSlice;
use std::ops::Range;
use ucp::{Blocks, ErrorKind, IntoResult, Operation, Rights};

type Pairs = Vec<(Range<usize>, Range<usize>)>;

/// Blocks of up to `most` bytes that overlap on neither side, in a different order on each, within `len`.
fn scatter(random: &mut Rng, len: usize, most: usize) -> Pairs {
    let mut pairs: Pairs = Vec::new();
    let (mut local, mut remote) = (random.usize(..9), 1);
    while pairs.len() < 700 && local + most <= len {
        let size = random.usize(..=most);
        pairs.push((local..local + size, 0..0));
        local += size + random.usize(..2);
    }
    pairs.pop();
    random.shuffle(&mut pairs);
    for (here, there) in &mut pairs {
        (*there, remote) = (remote..remote + here.len(), remote + here.len());
    }
    random.shuffle(&mut pairs);
    pairs
}

pub fn blocks_of_any_size_land_exactly_and_then_notify(subject: &Subject) {
    subject.pair(|peer| {
        let (len, mut random) = (subject.large(), Rng::with_seed(4));
        for (memory, most) in MEMORIES
            .into_iter()
            .flat_map(|it| [3, 70, len / 40, len / 3].map(|most| (it, most)))
        {
            let (region, remote) = peer.window(memory, len);
            let (pairs, data) = (scatter(&mut random, len, most), pattern(most as u64, len));
            let (mut there, mut back) = (vec![GUARD; len], vec![0; len]);
            for (local, remote) in pairs.iter().cloned() {
                there[remote].copy_from_slice(&data[local.clone()]);
                back[local.clone()].copy_from_slice(&data[local]);
            }
            let blocks = Blocks::new(pairs).unwrap();
            remote.put_blocks(&blocks.clone().notify(1), &data).unwrap();
            assert_eq!(peer.endpoint.notification().unwrap().value, 1);
            assert!(region.to_vec() == there, "{blocks:?}");
            peer.barrier();

            // Once it has been told, the owner may use the blocks again.
            let get = remote.start_get_blocks(&blocks.clone().notify(2), vec![0; len]);
            let later = remote.start_put_blocks(&Blocks::new([]).unwrap().notify(3), "");
            assert_eq!(
                [(); 2].map(|()| peer.endpoint.notification().unwrap().value),
                [2, 3]
            );
            region.write(0, &vec![GUARD; len]).unwrap();
            assert!(get.wait().into_result().unwrap().1 == back, "{blocks:?}");
            later.wait().0.unwrap();
            peer.barrier();

            // From and into registered memory, behind a fence.
            let [from, into] = [data, vec![0; len]].map(|it| peer.context.register(it).unwrap());
            let parts = [&from, &into].map(|it| it.part(..).unwrap());
            let both = peer.worker.scope(|scope| {
                scope.put_blocks(&remote, &blocks, &parts[0])?;
                peer.endpoint.fence()?;
                scope.get_blocks(&remote, &blocks, &parts[1])
            });
            assert!(
                both.is_ok() && into.to_vec() == back,
                "{both:?} with {blocks:?}"
            );
            peer.barrier();
        }
    });
}

pub fn the_blocks_of_two_endpoints_may_interleave(subject: &Subject) {
    subject.in_step(|ours, theirs| {
        let (len, size) = (subject.large() / 600 * 600, subject.large() / 600);
        let stage = Stage::new(ours, theirs, len);
        let other = ours
            .connect(theirs.address())
            .unwrap()
            .unpack(&stage.region.key())
            .unwrap();
        let remotes = [stage.remote.clone(), other];
        let every_other = |start| {
            Blocks::strided(
                (start..start + size, start..start + size),
                (2 * size, 2 * size),
                300,
            )
            .unwrap()
        };
        let blocks = [every_other(0), every_other(size)];
        let puts = [0, 1]
            .map(|i| remotes[i].start_put_blocks(&blocks[i].clone().notify(0), pattern(6, len)));
        let mut heard = 0;
        crate::peer::drive(&stage.workers, "both notifications", || {
            heard += theirs.try_notification().iter().count();
            heard == 2
        });
        puts.into_iter()
            .for_each(|put| stage.finish(put).0.unwrap());
        assert_pattern(6, &stage.region.to_vec());
        let into = ours.context().register(vec![0; len]).unwrap();
        let gets = [0, 1].map(|i| remotes[i].start_get_blocks(&blocks[i], into.part(..).unwrap()));
        gets.into_iter()
            .for_each(|get| stage.finish(get).0.unwrap());
        assert_pattern(6, &into.to_vec());
        if !subject.is_rdma() {
            let served = [Operation::Put, Operation::Get].map(|it| theirs.counters().served(it));
            assert_eq!((served[0].operations, served[0].bytes), (2, len as u64));
            assert!(served[1].bytes >= len as u64, "{served:?}");
        }
    });
}

pub fn bad_blocks_are_refused_and_change_nothing(subject: &Subject) {
    subject.pair(|peer| {
        for memory in MEMORIES {
            let (region, remote) = peer.window(memory, 100);
            let two = |local: usize, remote: usize| {
                Blocks::new([(0..8, 0..8), (local..local + 8, remote..remote + 8)]).unwrap()
            };
            assert_fails(
                remote.put_blocks(&two(8, 93), &[0; 16]),
                ErrorKind::OutOfBounds,
            );
            assert_fails(
                remote.put_blocks(&two(9, 50), &[0; 16]),
                ErrorKind::OutOfBounds,
            );
            assert_fails(
                remote.get_blocks(&two(8, usize::MAX - 8), &mut [0; 16]),
                ErrorKind::OutOfBounds,
            );
            assert_fails(
                remote.put_blocks(&two(8, 50), &[IoSlice::new(&[0; 8]); 2][..]),
                ErrorKind::Unsupported,
            );
            let readable = peer
                .endpoint
                .unpack(&peer.swap(&region.key_for(.., Rights::READ).unwrap()))
                .unwrap();
            assert_fails(
                readable.put_blocks(&two(8, 50), &[0; 16]),
                ErrorKind::PermissionDenied,
            );
            peer.endpoint.flush().unwrap();
            peer.barrier();
            assert_eq!(read(&region, 0, 100), [GUARD; 100]);
            drop(region);
            peer.barrier();
            // A device's refusal fails the endpoint.
            if !subject.is_rdma() {
                assert_fails(
                    remote.get_blocks(&two(8, 50).notify(1), &mut [0; 16]),
                    ErrorKind::StaleKey,
                );
                let put = remote.put_blocks(&two(8, 50).notify(1), &[0; 16]);
                assert_fails(
                    put.and_then(|()| peer.endpoint.flush()),
                    ErrorKind::StaleKey,
                );
                peer.barrier();
                assert_eq!(peer.worker.try_notification(), None);
            }
        }
    });
}

#[test]
fn a_list_that_makes_no_sense_is_named() {
    #[expect(clippy::reversed_empty_ranges)]
    for pair in [(0..4, 0..5), (4..0, 0..0), (0..0, 4..0)] {
        let cause = Blocks::new([(0..1, 0..1), pair]).unwrap_err();
        assert!(cause.to_string().starts_with("block 1 pairs"), "{cause}");
    }
    assert_fails(
        Blocks::new([(0..usize::MAX, 0..usize::MAX)]),
        ErrorKind::InvalidInput,
    );
    assert_fails(
        Blocks::strided((0..1, 0..1), (1, usize::MAX), 2),
        ErrorKind::OutOfBounds,
    );
    assert_eq!(
        Blocks::strided((0..0, 0..0), (0, 0), usize::MAX)
            .unwrap()
            .size(),
        0
    );
}
