//! Memory that the application owns, as a region and as a buffer.

use crate::peer::{Subject, assert_fails};
use bytes::{Bytes, BytesMut};
use rucx_tests::{assert_pattern, pattern};
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use ucp::{Context, ErrorKind, IntoResult, OwnedDestination, OwnedSource, Rights, Typed};

pub fn any_owner_is_reached_in_place_and_comes_back(subject: &Subject) {
    subject.pair(|peer| {
        fn check<T: ucp::Pod, O: AsMut<[T]> + Send + 'static>(
            peer: &crate::peer::Peer<'_>,
            owner: O,
        ) {
            let region = peer
                .context
                .register_owner(owner, Default::default())
                .unwrap();
            let remote = peer.endpoint.unpack(&peer.swap(&region.key())).unwrap();
            remote.put_notify(0, &pattern(1, 64), 0).unwrap();
            peer.endpoint.notification().unwrap();
            let receive = peer.worker.start_recv(9, region.part(..).unwrap());
            let region = region.into_owner().err().expect("a request holds it");
            drop(receive);
            let mut owner = region.into_owner().unwrap();
            assert_pattern(1, bytemuck::cast_slice(owner.as_mut()));
            peer.barrier();
        }
        check(peer, Box::<[f64]>::from([0.0; 8]));
        check(peer, BytesMut::zeroed(64));
        check(peer, [0u32; 16]);

        let shared = Bytes::from(pattern(2, 64));
        let region = peer.context.register_read_only(shared.clone()).unwrap();
        let remote = peer.endpoint.unpack(&peer.swap(&region.key())).unwrap();
        assert_pattern(2, &remote.start_get(0, vec![0; 64]).wait().1);
        assert_eq!(
            (region.as_ptr().cast_const(), remote.rights()),
            (shared.as_ptr(), Rights::READ)
        );
        let part = region.part(..).unwrap();
        assert_fails(region.write(0, &[0]), ErrorKind::PermissionDenied);
        assert_fails(region.atomic_u32(0), ErrorKind::PermissionDenied);
        assert_fails(remote.get(0, &part), ErrorKind::Unsupported);
        peer.endpoint.send(1, &part).unwrap();
        assert_fails(peer.worker.recv(1, &part), ErrorKind::PermissionDenied);
        assert_pattern(2, &shared);
        peer.barrier();
    });
}

#[test]
fn a_file_is_a_region_with_the_rights_that_it_was_opened_with() {
    let path = format!(
        "{}/mapped.{}",
        env!("CARGO_TARGET_TMPDIR"),
        std::process::id()
    );
    let context = Context::new().unwrap();
    let map = |file: File| context.map_file(&file, Default::default());
    assert_fails(
        map(File::create(&path).unwrap()),
        ErrorKind::PermissionDenied,
    );
    assert!(map(File::open(&path).unwrap()).unwrap().is_empty());
    std::fs::write(&path, "a cold file").unwrap();
    let readable = map(File::open(&path).unwrap()).unwrap();
    let writable = map(File::options().read(true).write(true).open(&path).unwrap()).unwrap();
    writable.write(2, b"warm").unwrap();
    assert_fails(readable.write(0, b"A"), ErrorKind::PermissionDenied);
    assert_eq!(readable.into_vec().unwrap(), b"a warm file");
    assert_eq!(std::fs::read(&path).unwrap(), b"a warm file");
    std::fs::remove_file(path).unwrap();
}

#[test]
fn a_refused_into_vec_copies_nothing() {
    let region = Context::new().unwrap().allocate(1 << 20).unwrap();
    let (_clone, before) = (region.clone(), rucx_tests::allocations());
    assert!(region.into_vec().is_err());
    assert_eq!(rucx_tests::allocations(), before);
}

#[test]
fn every_kind_of_buffer_carries_a_message() {
    let worker = Context::new().unwrap().worker().unwrap();
    let endpoint = worker.connect(worker.address()).unwrap();
    fn pass<D: OwnedDestination>(
        ends: (&ucp::Worker, &ucp::Endpoint),
        data: impl OwnedSource,
        into: D,
    ) -> D {
        let receive = ends.0.start_recv(1, into);
        ends.1.start_send(1, data).wait().into_result().unwrap();
        receive.wait().into_result().unwrap().1
    }
    let ends = (&worker, &endpoint);
    assert_eq!(*pass(ends, "ab", Box::<[u8]>::from([0; 2])), *b"ab");
    assert_eq!(
        pass(ends, Arc::new(b"cd".to_vec()), BytesMut::zeroed(2)),
        "cd"
    );
    assert_eq!(pass(ends, Bytes::from("ef"), vec![0; 2]), b"ef");
    assert_eq!(pass(ends, BytesMut::from("gh"), vec![0; 2]), b"gh");
    assert_eq!(pass(ends, Box::<[u8]>::from(*b"ij"), vec![0; 2]), b"ij");
    assert_eq!(
        *pass(ends, Typed(vec![0.5f32]), Typed(Box::<[f32]>::from([0.0]))).0,
        [0.5]
    );
    assert_eq!(
        pass(ends, Typed(Arc::<[i64]>::from([-1])), Typed(vec![0i64])).0,
        [-1]
    );

    let (mut words, mut bytes) = ([0u16; 2], BytesMut::zeroed(3));
    endpoint.send(1, Typed(&vec![1u16, 2])).unwrap();
    assert_eq!(worker.recv(1, Typed(&mut words)).unwrap().len, 4);
    // Bare numbers are still bytes.
    endpoint.send(1, &[1, 2, 3][..]).unwrap();
    worker.recv(1, &mut bytes).unwrap();
    assert_eq!((words, &bytes[..]), ([1, 2], &[1, 2, 3][..]));
}

#[test]
fn a_read_that_races_with_a_write_sees_old_or_new_bytes() {
    let region = Context::new().unwrap().register(vec![1; 70_000]).unwrap();
    for len in [8, 33, 2047, 70_000] {
        let (stop, mut seen) = (AtomicBool::new(false), vec![0; len]);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for byte in [1, 2]
                    .into_iter()
                    .cycle()
                    .take_while(|_| !stop.load(Relaxed))
                {
                    region.write(0, &vec![byte; len]).unwrap();
                    std::thread::yield_now();
                }
            });
            let (mut changes, mut sound) = (0, true);
            rucx_tests::wait_for("changes", || {
                let last = seen[len - 1];
                region.read(0, &mut seen).unwrap();
                sound &= seen.iter().all(|byte| [1, 2].contains(byte));
                changes += usize::from(seen[len - 1] != last);
                (changes > 10).then(|| stop.store(true, Relaxed))
            });
            assert!(sound);
        });
    }
}
