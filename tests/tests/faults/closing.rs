//! What a close delivers, and how long it may take.

use crate::side::{Lane, Side};
use rucx_tests::{assert_pattern, pattern};
use std::time::{Duration, Instant};
use ucp::{AtomicOp, Endpoint, ErrorKind};

const SIZES: [usize; 5] = [0, 1, 100, 3000, 7000];

/// Receives the messages of `SIZES` and a stream's bytes after their sender has gone.
fn read_legacy(side: &Side<'_>, endpoint: &Endpoint) {
    side.until("the sender to leave", || endpoint.check().is_err());
    let mut bytes = vec![0; 8000];
    for len in SIZES {
        assert_eq!(side.worker.recv(1, &mut bytes).unwrap().len, len);
        assert_pattern(len as u64, &bytes[..len]);
    }
    assert_eq!(endpoint.stream_recv(&mut bytes).unwrap(), 500);
    assert_pattern(2, &bytes[..500]);
    assert!(endpoint.stream_recv(&mut bytes).is_err());
}

pub fn what_precedes_a_close_outlives_its_sender(lane: Lane) {
    lane.run(|side| {
        let endpoint = side.connect(side.other());
        let region = side.context.register(vec![0; 1 << 20]).unwrap();
        let remote = side.swap_keys(&endpoint, &region);
        if side.is_first() {
            read_legacy(side, &endpoint);
            return assert_pattern(3, &region.to_vec());
        }
        // Requests that are dropped run on, so only the close waits for these.
        drop(remote.start_put(0, pattern(3, 1 << 20)));
        for len in SIZES {
            drop(endpoint.start_send(1, pattern(len as u64, len)));
        }
        drop(endpoint.start_stream_send(pattern(2, 500)));
        endpoint.close().unwrap();
        side.rank.kill(1);
    });
}

pub fn completed_sends_outlive_an_immediate_exit(lane: Lane) {
    lane.ranks(2).run(|rank| {
        let side = Side::open(rank);
        let endpoint = side.link(side.other());
        side.barrier();
        if side.is_first() {
            // A device acknowledges for a worker that is not called, and so do the kernel and a ring.
            rank.barrier();
            return read_legacy(&side, &endpoint);
        }
        for len in SIZES {
            endpoint.send(1, &pattern(len as u64, len)).unwrap();
        }
        endpoint.stream_send(&pattern(2, 500)).unwrap();
    });
}

pub fn a_close_gives_up_at_its_deadline_and_a_forced_one_is_local(lane: Lane) {
    lane.run(|side| {
        let endpoint = side.link(side.other());
        let region = side.context.register(vec![0; 8]).unwrap();
        let remote = side.swap_keys(&endpoint, &region);
        side.barrier();
        if side.is_first() {
            side.rank.stop(1);
            let forced = side.connect(1);
            let sends = [&endpoint, &forced].map(|to| to.start_send(1, vec![0; 1 << 20]));
            remote.apply(0, AtomicOp::Add, 1u64).unwrap();
            let deadline = Instant::now() + Duration::from_millis(50);
            assert_eq!(
                endpoint.close_until(deadline).unwrap_err().kind(),
                ErrorKind::TimedOut
            );
            assert!(Instant::now() >= deadline);
            forced.force_close();
            let kinds = sends.map(|send| send.wait().0.unwrap_err().kind());
            assert_eq!(kinds, [ErrorKind::TimedOut, ErrorKind::Canceled]);
            assert_eq!(side.worker.census(), [1, 0, 0]);
            side.rank.resume(1);
        }
        side.link(side.other());
        assert_eq!(
            side.worker.probe(1),
            None,
            "a message outlived its forced close"
        );
    });
}

pub fn a_reader_hears_of_a_close_by_a_peer_that_never_wrote(lane: Lane) {
    lane.run(|side| {
        let endpoint = side.connect(side.other());
        if side.is_first() {
            let error = endpoint.stream_recv(&mut [0; 8]).unwrap_err();
            return assert_eq!(error.kind(), ErrorKind::PeerFailed);
        }
        endpoint.close().unwrap();
    });
}
