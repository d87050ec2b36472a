//! A link that no endpoint uses is freed, and nobody can tell.

use crate::process::descriptors;
use crate::side::{Lane, Side, run, unaided};
use std::time::Duration;
use ucp::ErrorKind::PeerFailed;

/// Longer than a link stays unused before it is offered.
const LINGER: Duration = Duration::from_millis(2300);

fn await_release(side: &Side<'_>) {
    side.until("the link to go", || side.worker.census()[0] == 0);
    side.barrier();
}

pub fn an_unused_link_is_freed_and_endpoints_pair_as_before(lane: Lane) {
    lane.run(|side| {
        let before = descriptors().len();
        side.rank.barrier();
        let first = side.link(side.other());
        if side.is_first() {
            side.connect(1).close().unwrap();
        }
        side.barrier();
        first.close().unwrap();
        await_release(side);
        assert!(lane.has_device() || descriptors().len() == before);
        side.rank.barrier();
        if !side.is_first() {
            let late = side.connect(0).stream_recv(&mut [0; 8]);
            assert_eq!(late.unwrap_err().kind(), PeerFailed);
        }
        let (third, mut word) = (side.connect(side.other()), [0; 5]);
        third.stream_send("third").unwrap();
        third.stream_recv_all(&mut word).unwrap();
        assert_eq!(&word, b"third");
    });
}

pub fn a_link_stays_while_either_side_has_an_endpoint(lane: Lane) {
    lane.run(|side| {
        let kept = Some(side.link(side.other())).filter(|_| side.is_first());
        side.linger(LINGER);
        side.barrier();
        assert_eq!(side.worker.census()[0], 1);
        match kept {
            Some(endpoint) => endpoint.send_sync(1, "still").unwrap(),
            None => _ = side.worker.recv(1, &mut [0; 8]).unwrap(),
        }
        await_release(side);
    });
}

/// Rank 0 offers its link to a peer that is not looking, and then makes endpoints of both kinds.
fn during_an_offer(lane: Lane, peer_keeps: bool) {
    run(unaided(lane.ranks(2), 1), |side| {
        if side.is_first() {
            let listener = side.listen();
            side.connect(1).send_sync(1, "first").unwrap();
            let request = listener.request().unwrap();
            side.barrier();
            side.linger(LINGER);
            let (connected, accepted) = (side.connect(1), side.worker.accept(request).unwrap());
            let sends = [&connected, &accepted].map(|it| it.start_stream_send(b"later".to_vec()));
            side.rank.barrier();
            sends.into_iter().for_each(|send| send.wait().0.unwrap());
            return side.barrier();
        }
        let client = side.worker.dial(side.listener_address()).unwrap();
        side.worker.recv(1, &mut [0; 8]).unwrap();
        let kept = peer_keeps.then(|| side.connect(0));
        side.barrier();
        side.rank.barrier();
        side.linger(Duration::from_millis(50));
        let _first = kept.unwrap_or_else(|| side.connect(0));
        for endpoint in [side.connect(0), client] {
            let mut word = [0; 5];
            endpoint.stream_recv_all(&mut word).unwrap();
            assert_eq!(&word, b"later");
        }
        side.barrier();
    });
}

pub fn a_stream_that_crosses_an_offer_is_kept_for_its_reader(lane: Lane) {
    run(unaided(lane.ranks(2), 1), |side| {
        if side.is_first() {
            side.connect(1).send_sync(1, "first").unwrap();
            side.linger(LINGER);
            side.barrier();
            side.barrier();
            let mut word = [0; 5];
            return assert!(
                side.connect(1).stream_recv_all(&mut word).is_ok() && &word == b"later"
            );
        }
        side.worker.recv(1, &mut [0; 8]).unwrap();
        side.rank.barrier();
        let [_first, second] = [(); 2].map(|()| side.connect(0));
        let _sent = (
            second.start_stream_send(b"later".to_vec()),
            second.start_close(),
        );
        side.linger(Duration::from_millis(50));
        side.barrier();
    });
}

pub fn endpoints_made_during_an_offer_get_a_new_link(lane: Lane) {
    during_an_offer(lane, false);
}

pub fn endpoints_made_during_an_offer_that_is_declined_use_the_old_link(lane: Lane) {
    during_an_offer(lane, true);
}
