//! A peer is killed at each stage. Rank 0 survives, rank 1 dies, and rank 2 must not be affected.

use crate::any_request::Requests;
use crate::process::Orphan;
use crate::side::{Lane, Side, failures, run, unaided};
use rucx_tests::{Ranks, assert_pattern, pattern};
use std::time::{Duration, Instant};
use ucp::{
    Am, AtomicOp, Delivery, Destination, Endpoint, Error, ErrorKind, Operation, Pack, Protocol,
    RemoteRegion, Source, Unpack,
};

/// The guarantee is one second. This allows for a machine that runs other tests too.
const DETECTION: Duration = Duration::from_secs(10);
const VICTIM: usize = 1;

/// Runs the two parts. The victim makes no call after its own, and waits to be killed.
fn stage(ranks: Ranks, victim: impl Fn(&Side<'_>) + Sync, survivor: impl Fn(&Side<'_>) + Sync) {
    run(ranks, |side| match side.rank.id() {
        0 => {
            let bystander = side.link(2);
            survivor(side);
            side.until("the dead peer to be forgotten", || {
                side.worker.census() == [1, 1, 0]
            });
            side.greet(&bystander);
            assert_eq!(side.worker.unexpected_bytes(), 0);
        }
        VICTIM => {
            victim(side);
            side.rank.await_death()
        }
        _ => side.greet(&side.link(0)),
    });
}

/// A stage on a link that has worked, with a victim whose user memory the survivor can reach, and for
/// which nothing moves once it has stopped calling.
fn against_a_busy_peer(lane: Lane, survivor: impl Fn(&Side<'_>, &RemoteRegion) + Sync) {
    let victim = |side: &Side<'_>| {
        let _endpoint = side.link(0);
        let region = side.context.register(vec![0; lane.overflow()]).unwrap();
        side.rank.send(0, &region.key());
        side.rank.await_death()
    };
    stage(unaided(lane.ranks(3), VICTIM), victim, |side| {
        survivor(side, &side.link(VICTIM).unpack(&side.hear()).unwrap());
    });
}

#[track_caller]
fn assert_fatal(error: &Error) {
    use ErrorKind::{PeerFailed, TimedOut, Unreachable};
    // A device reports silence, but a blocking call's own time-out is a hang.
    let silence = error.kind() == TimedOut && !error.to_string().contains("deadline");
    assert!(
        silence || matches!(error.kind(), PeerFailed | Unreachable),
        "{error:?}"
    );
}

/// Kills the victim, and waits for the requests, which must be under way, and for `also`.
fn kill(side: &Side<'_>, mut requests: Requests, also: impl Fn() -> bool) {
    side.linger(Duration::from_millis(5));
    for (index, request) in requests.iter_mut().enumerate() {
        assert!(!request.is_done(), "request {index} ended too early");
    }
    let start = Instant::now();
    side.rank.kill(VICTIM);
    side.until("the death to be noticed", || {
        also() && requests.iter_mut().all(|request| request.is_done())
    });
    let took = start.elapsed();
    eprintln!("noticed after {} ms", took.as_millis());
    assert!(took < DETECTION);
    requests
        .into_iter()
        .for_each(|request| assert_fatal(&request.end().unwrap_err()));
}

/// As [`kill`]; the endpoint's handler must fire once, and later calls must fail.
fn bereave(side: &Side<'_>, endpoint: &Endpoint, requests: Requests) {
    let heard = failures(endpoint);
    kill(side, requests, || !heard.borrow().is_empty());
    for outcome in [
        endpoint.send(1, "late"),
        endpoint.stream_send("late"),
        endpoint.flush(),
    ] {
        assert_fatal(&outcome.unwrap_err());
    }
    side.linger(Duration::from_millis(5));
    assert_eq!(heard.borrow().len(), 1);
    assert_fatal(&heard.borrow()[0]);
}

/// A message, or room for one, whose process hangs when it comes to `stop`.
struct Stalling {
    bytes: Vec<u8>,
    stop: usize,
}

impl Stalling {
    fn reach(&self, offset: usize) {
        if offset >= self.stop {
            loop {
                std::thread::park();
            }
        }
    }
}

impl Pack for Stalling {
    fn packed_len(&self) -> usize {
        self.bytes.len()
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> ucp::Result<usize> {
        self.reach(offset);
        let len = out.len().min(32 << 10);
        out[..len].copy_from_slice(&self.bytes[offset..][..len]);
        Ok(len)
    }
}

impl Unpack for Stalling {
    fn capacity(&self) -> usize {
        self.bytes.len()
    }

    fn unpack(&mut self, offset: usize, _: &[u8]) -> ucp::Result<()> {
        self.reach(offset);
        Ok(())
    }
}

pub fn a_peer_dies_before_it_answers(lane: Lane) {
    stage(
        lane.ranks(3),
        |_| (),
        |side| {
            let endpoint = side.connect(VICTIM);
            let requests = requests![
                endpoint.start_send_sync(1, vec![1; 8]),
                endpoint.start_stream_recv(vec![0; 8]),
            ];
            bereave(side, &endpoint, requests);
        },
    );
}

/// Nothing is sent on any of the three channels, so a lane that connects late has had no cause to.
pub fn a_peer_dies_that_was_only_listened_to(lane: Lane) {
    stage(
        lane.ranks(3),
        |_| (),
        |side| {
            let connect = |channel| {
                side.worker
                    .connect_channel(&side.addresses[VICTIM], channel)
            };
            let [watched, read, notifying] = [0, 1, 2].map(|channel| connect(channel).unwrap());
            let heard = failures(&watched);
            let requests = requests![read.start_stream_recv(vec![0; 8])];
            kill(side, requests, || !heard.borrow().is_empty());
            assert_fatal(&notifying.notification().unwrap_err());
        },
    );
}

pub fn a_peer_that_is_dead_already_is_an_error(lane: Lane) {
    stage(
        lane.ranks(3),
        |_| (),
        |side| {
            side.rank.kill(VICTIM);
            let endpoint = side.worker.connect(&side.addresses[VICTIM]);
            assert_fatal(
                &endpoint
                    .and_then(|to| to.send_sync(1, "anyone?"))
                    .unwrap_err(),
            );
        },
    );
}

pub fn a_first_flush_finds_that_the_worker_has_ended(lane: Lane) {
    lane.run(|side| {
        let ended = side.context.worker().unwrap().address().clone();
        let addresses = side.rank.all_gather(ended.as_bytes());
        let ended = ucp::Address::from_bytes(&addresses[side.other()]).unwrap();
        let flushed = side.worker.connect(&ended).and_then(|it| it.flush());
        assert!(flushed.is_err());
        side.connect(side.other()).flush().unwrap();
    });
}

pub fn a_listener_dies_before_it_accepts(lane: Lane) {
    let victim = |side: &Side<'_>| {
        let listener = side.listen();
        let _request = listener.request().unwrap();
        side.rank.send(0, b"asked");
        side.rank.await_death()
    };
    stage(lane.ranks(3), victim, |side| {
        let endpoint = side.worker.dial(side.listener_address()).unwrap();
        let requests = requests![
            endpoint.start_send(1, vec![1; 8]),
            endpoint.start_stream_recv(vec![0; 8]),
            endpoint.start_flush(),
        ];
        side.hear();
        bereave(side, &endpoint, requests);
    });
}

pub fn a_client_dies_before_it_is_accepted(lane: Lane) {
    let victim = |side: &Side<'_>| {
        let _endpoint = side.worker.dial(side.listener_address()).unwrap();
        side.hear();
    };
    stage(lane.ranks(3), victim, |side| {
        let listener = side.listen();
        let request = listener.request().unwrap();
        side.rank.kill(VICTIM);
        let accepted = side.worker.accept(request);
        assert_fatal(
            &accepted
                .and_then(|client| client.stream_recv(&mut [0; 8]))
                .unwrap_err(),
        );
    });
}

pub fn a_receiver_dies_between_fragments(lane: Lane) {
    against_a_busy_peer(lane, |side, remote| {
        let (endpoint, eager) = (remote.endpoint(), Am::new(1).delivery(Delivery::Eager));
        let requests = requests![
            endpoint.start_send_am(eager, vec![0; lane.overflow()]),
            endpoint.start_send(1, vec![1; 8]),
            endpoint.start_stream_send(vec![1; 8]),
            remote.start_put(0, vec![1; 8]),
            side.worker.start_flush(),
        ];
        bereave(side, endpoint, requests);
    });
}

pub fn a_receiver_dies_before_it_takes_a_rendezvous(lane: Lane) {
    against_a_busy_peer(lane, |side, remote| {
        let (endpoint, offered) = (remote.endpoint(), Am::new(1).delivery(Delivery::Rendezvous));
        let requests = requests![
            endpoint.start_send(1, vec![0; 1 << 20]),
            endpoint.start_send_am(offered, vec![0; 100]),
            endpoint.start_send_sync(1, vec![1; 8]),
        ];
        bereave(side, endpoint, requests);
    });
}

pub fn a_receiver_dies_in_a_rendezvous(lane: Lane) {
    let victim = |side: &Side<'_>| {
        let mut room = Stalling {
            bytes: vec![0; lane.overflow()],
            stop: 1,
        };
        let outcome = side.worker.recv(1, Destination::unpacked(&mut room));
        panic!("the receive ended with {outcome:?}");
    };
    stage(lane.ranks(3), victim, |side| {
        let endpoint = side.connect(VICTIM);
        let requests = requests![endpoint.start_send(1, vec![0; lane.overflow()])];
        side.until("data to leave", || {
            side.worker
                .counters()
                .get(Operation::Tag, Protocol::Rendezvous)
                .fragments
                > 0
        });
        bereave(side, &endpoint, requests);
    });
}

pub fn a_sender_dies_after_its_envelope(lane: Lane) {
    let victim = |side: &Side<'_>| side.connect(0).send(1, &vec![0; 1 << 20]).unwrap();
    stage(lane.ranks(3), victim, |side| {
        let message = side.worker.claim(1).unwrap();
        side.rank.kill(VICTIM);
        assert_fatal(&message.recv(&mut vec![0; 1 << 20]).unwrap_err());
    });
}

pub fn a_sender_dies_while_its_close_hands_a_message_over(lane: Lane) {
    const LEN: usize = 2 << 20;
    let victim = |side: &Side<'_>| {
        let mut message = Stalling {
            bytes: pattern(1, LEN),
            stop: LEN / 2,
        };
        let endpoint = side.link(0);
        let closed = side.worker.scope(|scope| {
            scope.send(&endpoint, 1, Source::packed(&mut message))?;
            endpoint.clone().close()
        });
        closed.unwrap();
    };
    stage(lane.ranks(3), victim, |side| {
        let (endpoint, held) = (side.link(VICTIM), || side.worker.unexpected_bytes());
        side.until("room to be taken for it", || held() >= LEN);
        bereave(side, &endpoint, Requests::new());
        assert!(held() < 1024);
        assert_fatal(&side.worker.recv(1, &mut vec![0; LEN]).unwrap_err());
    });
}

fn half_received(ranks: Ranks) {
    const LEN: usize = 2 << 20;
    let victim = |side: &Side<'_>| {
        let mut message = Stalling {
            bytes: pattern(1, LEN),
            stop: LEN / 2,
        };
        side.link(0).send(1, Source::packed(&mut message)).unwrap();
    };
    stage(ranks, victim, |side| {
        let room = side.context.register(vec![0; LEN]).unwrap();
        let requests = requests![side.worker.start_recv(1, room.part(..).unwrap())];
        let (endpoint, mut first) = (side.link(VICTIM), [0]);
        side.until("data to arrive", || {
            room.read(0, &mut first).is_ok() && first != [0]
        });
        bereave(side, &endpoint, requests);
        let bytes = room.to_vec();
        let (filled, rest) = bytes.split_at(bytes.partition_point(|&byte| byte != 0));
        assert_pattern(1, filled);
        assert!(rest.len() > LEN / 4 && rest == vec![0; rest.len()]);
    });
}

pub fn a_sender_dies_with_a_rendezvous_half_received(lane: Lane) {
    half_received(lane.ranks(3));
}

pub fn a_sender_dies_with_an_eager_message_half_received(lane: Lane) {
    half_received(lane.ranks(3).env_all("UCX_RNDV_THRESH", "inf"));
}

pub fn a_target_dies_during_a_get_and_a_put(lane: Lane) {
    against_a_busy_peer(lane, |side, remote| {
        let requests = requests![
            remote.start_get(0, vec![0; 8]),
            remote.start_get(0, vec![0; lane.overflow()]),
            remote.start_put(0, vec![0; lane.overflow()]),
        ];
        bereave(side, remote.endpoint(), requests);
    });
}

pub fn a_target_dies_before_a_flush_is_answered(lane: Lane) {
    against_a_busy_peer(lane, |side, remote| {
        remote.apply(0, AtomicOp::Add, 1u64).unwrap();
        let requests = requests![
            remote.endpoint().start_flush(),
            remote.start_fetch(0, AtomicOp::Add, 1u64),
            side.worker.start_flush(),
        ];
        bereave(side, remote.endpoint(), requests);
    });
}

pub fn a_target_dies_just_before_puts_and_gets(lane: Lane) {
    against_a_busy_peer(lane, |side, remote| {
        side.rank.kill(VICTIM);
        let put = remote.start_put(0, vec![0; 1 << 20]);
        let get = remote.start_get(0, vec![0; 1 << 20]);
        assert_fatal(&put.wait().0.and(remote.endpoint().flush()).unwrap_err());
        assert_fatal(&get.wait().0.unwrap_err());
    });
}

pub fn a_peer_dies_during_a_close(lane: Lane) {
    against_a_busy_peer(lane, |side, remote| {
        let heard = failures(remote.endpoint());
        remote.apply(0, AtomicOp::Add, 1u64).unwrap();
        let requests = requests![
            remote.endpoint().start_send_sync(1, vec![1; 8]),
            remote.endpoint().clone().start_close(),
        ];
        kill(side, requests, || true);
        assert!(heard.borrow().is_empty(), "a handler ran after its close");
    });
}

pub fn a_stopped_peer_has_not_failed(lane: Lane) {
    run(lane.ranks(2).env_all("UCX_PEER_TIMEOUT", "2s"), |side| {
        let (endpoint, eager) = (
            side.link(side.other()),
            Am::new(1).delivery(Delivery::Eager),
        );
        if !side.is_first() {
            let check = |message: &mut ucp::Message<'_>| assert_pattern(2, message.data());
            side.worker.on_message(1, check).unwrap();
            return side.greet(&endpoint);
        }
        let heard = failures(&endpoint);
        side.rank.stop(VICTIM);
        let mut send = endpoint.start_send_am(eager, pattern(2, lane.overflow()));
        side.linger(Duration::from_millis(2500));
        assert!(!send.is_done());
        side.rank.resume(VICTIM);
        send.wait().0.unwrap();
        side.greet(&endpoint);
        assert!(heard.borrow().is_empty());
    });
}

/// As a training process does, whose data loaders are forked and never call `exec`.
pub fn a_peer_dies_and_its_forked_child_lives_on(lane: Lane) {
    let victim = |side: &Side<'_>| {
        let _endpoint = side.link(0);
        let listener = side.worker.listen("127.0.0.1:0").unwrap();
        let orphan = Orphan::fork(2 * DETECTION);
        side.rank.send(0, &orphan.to_le_bytes());
        side.rank
            .send(0, listener.local_addr().to_string().as_bytes());
        side.rank.await_death()
    };
    stage(lane.ranks(3), victim, |side| {
        let endpoint = side.link(VICTIM);
        let _orphan = Orphan::adopt(i32::from_le_bytes(side.hear().try_into().unwrap()));
        let address = side.listener_address();
        let waiting = endpoint.start_stream_recv(vec![0; 1]);
        bereave(side, &endpoint, vec![Box::new(waiting)]);
        side.until("the dead peer's port to be free", || {
            side.worker.listen(&address).is_ok()
        });
    });
}
