//! How endpoints begin and end: the choice of lane, deadlines, closes and a peer's death.

use crate::peer::{Peer, Subject, addresses, assert_fails, worker};
use rucx_tests::{GUARD, Ranks, assert_pattern, pattern};
use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};
use ucp::ErrorKind::{Canceled, Closed, Malformed, TimedOut, Unreachable};
use ucp::{Address, Am, AtomicOp, Context, Memory};

const SOON: Duration = Duration::from_millis(20);

fn with_lanes(lanes: &str) -> ucp::Worker {
    worker(&Context::builder().set("UCX_TLS", lanes).build().unwrap())
}

#[test]
fn the_best_lane_that_both_sides_have_is_chosen() {
    Ranks::new(2).run(|rank| {
        let cases = [
            (["all", "all"], "shm"),
            (["sm,tcp,self", "^posix,sysv,ib"], "tcp"),
            (["cuda,tcp", "all"], "tcp"),
        ];
        for (lanes, best) in cases {
            let worker = with_lanes(lanes[rank.id()]);
            let endpoint = worker
                .connect(&addresses(rank, worker.address())[1 - rank.id()])
                .unwrap();
            assert_eq!(endpoint.lane(), Some(best));
            endpoint.send(1, best).unwrap();
            assert_eq!(worker.start_recv(1, vec![0; 3]).wait().1, best.as_bytes());
            rank.barrier_with(|| worker.progress());
        }
        let worker = with_lanes("all");
        assert_eq!(
            worker.connect(worker.address()).unwrap().lane(),
            Some("self")
        );
    });
}

#[test]
fn a_peer_that_no_lane_reaches_is_an_error() {
    for (ours, theirs) in [("shm", "tcp"), ("self", "self")] {
        assert_fails(
            with_lanes(ours).connect(with_lanes(theirs).address()),
            Unreachable,
        );
    }
}

#[test]
fn a_damaged_address_is_refused_when_it_is_read() {
    let bytes = with_lanes("all").address().as_bytes().to_vec();
    for index in 0..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[index] ^= 0x10;
        assert_fails(Address::from_bytes(&damaged), Malformed);
        assert_fails(Address::from_bytes(&bytes[..index]), Malformed);
    }
}

pub fn a_deadline_ends_a_wait_and_frees_its_buffer(subject: &Subject) {
    subject.pair(|peer| {
        let (worker, soon, mut into) = (&peer.worker, || Instant::now() + SOON, [GUARD; 4]);
        let receive = worker
            .start_recv(1, vec![0; 4])
            .wait_until(soon())
            .unwrap_err();
        assert_fails(worker.progress_until(Some(soon()), || false), TimedOut);
        assert_fails(
            worker.scope_until(soon(), |scope| scope.recv(2, &mut into).map(drop)),
            TimedOut,
        );
        peer.barrier();

        // A send whose envelope has left takes its endpoint with it, and no other.
        let (doomed, patience) = (peer.connect(), worker.timeout());
        worker.set_timeout(Some(SOON));
        assert_fails(worker.recv(2, &mut into), TimedOut);
        assert_fails(doomed.send(3, &pattern(1, subject.large())), TimedOut);
        worker.set_timeout(patience);
        peer.barrier();

        for tag in [1, 2] {
            peer.endpoint.send(tag, "late").unwrap();
        }
        assert_eq!(receive.wait().1, b"late");
        assert_eq!(worker.start_recv(2, vec![0; 4]).wait().1, b"late");
        assert_eq!(into, [GUARD; 4]);
    });
}

pub fn closed_endpoints_leave_nothing_behind(subject: &Subject) {
    subject.pair(|peer| {
        peer.worker
            .on_message(1, |message| {
                message.reply_endpoint().unwrap().send(1, &[]).unwrap()
            })
            .unwrap();
        for round in (0..subject.layout.scaled(1000)).filter(|_| peer.is_initiator()) {
            let endpoint = peer.connect();
            endpoint.send_am(Am::new(1).with_reply(), &[]).unwrap();
            peer.worker.recv(1, &mut []).unwrap();
            match round % 3 {
                0 => endpoint.close().unwrap(),
                1 => endpoint.force_close(),
                _ => drop(endpoint),
            }
        }
        peer.barrier();
        // The last few reply endpoints outlast their other ends, for handlers that answer late.
        let kept = if peer.is_initiator() { 1 } else { 1 + 64 };
        peer.until("the endpoints to go", || {
            peer.worker.census() == [1, kept, 0]
        });
    });
}

pub fn a_forced_close_needs_no_peer(subject: &Subject) {
    subject.unaided().pair(|peer| {
        let (region, _) = peer.window(Memory::User, 8);
        let key = peer.swap(&region.key());
        peer.endpoint.send(1, &[]).unwrap();
        peer.worker.recv(1, &mut []).unwrap();
        peer.barrier();
        peer.rank.barrier();
        if peer.is_initiator() {
            for deadline in [None, Some(Instant::now() + SOON)] {
                let endpoint = peer.connect();
                let fetch = endpoint
                    .unpack(&key)
                    .unwrap()
                    .start_fetch(0, AtomicOp::Add, 1u64);
                let (send, receive) = (
                    endpoint.start_send(2, pattern(1, subject.large())),
                    endpoint.start_stream_recv(vec![0]),
                );
                match deadline {
                    None => endpoint.clone().force_close(),
                    Some(deadline) => {
                        assert_fails(endpoint.clone().close_until(deadline), TimedOut)
                    }
                }
                let kind = deadline.map_or(Canceled, |_| TimedOut);
                assert_fails(fetch.wait(), kind);
                assert_fails(send.wait().0, kind);
                assert_fails(receive.wait().0, Canceled);
                assert_fails(endpoint.send(1, &[]), Closed);
            }
        }
        peer.rank.barrier();
        peer.endpoint.send(3, "alive").unwrap();
        assert_eq!(peer.worker.start_recv(3, vec![0; 5]).wait().1, b"alive");
    });
}

pub fn completed_sends_arrive_after_their_worker_is_dropped(subject: &Subject) {
    subject.layout.ranks(2).run(|rank| {
        let (peer, len) = (
            Peer::join(subject, rank, subject.context(0)),
            subject.sizes()[2],
        );
        rank.barrier();
        if peer.is_initiator() {
            return (0..60).for_each(|tag| peer.endpoint.send(tag, &pattern(tag, len)).unwrap());
        }
        peer.until("the peer to leave", || peer.endpoint.check().is_err());
        for tag in 0..60 {
            assert_eq!(peer.worker.probe(tag).map(|info| info.len), Some(len));
            assert_pattern(tag, &peer.worker.start_recv(tag, vec![0; len]).wait().1);
        }
    });
}

pub fn a_killed_peer_fails_each_request_once(subject: &Subject) {
    subject.unaided().pair(|peer| {
        let ((_region, remote), len) =
            (peer.window(Memory::User, subject.large()), subject.large());
        remote.get(0, &mut [0]).unwrap();
        let offer = peer.endpoint.start_send(1, pattern(1, len));
        let offered = peer.worker.claim(1).unwrap();
        peer.barrier();
        peer.rank.barrier();
        if peer.is_target() {
            peer.rank.await_death();
        }
        let calls = Rc::new(Cell::new(0));
        let counted = calls.clone();
        peer.endpoint
            .on_failure(move |_| counted.set(counted.get() + 1))
            .unwrap();
        let fetch = remote.start_fetch(0, AtomicOp::Add, 1u64);
        let (stream, send) = (
            peer.endpoint.start_stream_recv(vec![0]),
            peer.endpoint.start_send_sync(2, vec![0]),
        );
        peer.rank.kill(1);
        let (get, put) = (
            remote.start_get(0, vec![0; len]),
            remote.start_put(0, pattern(1, len)),
        );
        let results = [
            peer.endpoint.start_flush().wait(),
            fetch.wait().map(drop),
            stream.wait().0.map(drop),
            send.wait().0,
            get.wait().0,
            offered.recv(&mut vec![0; len]).map(drop),
            offer.wait().0,
            remote.put(0, &[1]),
        ];
        // It may have been copied into the lane before the death was seen; the flush has told of it.
        assert_eq!(put.wait().1.len(), len);
        assert!(
            results
                .iter()
                .all(|result| result.as_ref().is_err_and(|error| error.kind() != TimedOut)),
            "{results:?}"
        );
        peer.until("the handler", || calls.get() > 0);
        assert_eq!((calls.get(), peer.worker.census()), (1, [0, 1, 0]));
    });
}
