//! Connecting by socket address and host name.

use crate::peer::{Subject, assert_fails, worker};
use rucx_tests::{Namespace, Rank, Ranks, assert_pattern, pattern};
use ucp::{Context, Endpoint, ErrorKind, Listener, Worker};

/// Rank 0 listens on `host`, and tells the others its port.
fn meet(rank: &Rank, worker: &Worker, host: &str) -> (Option<Listener>, u16) {
    let listener = (rank.id() == 0).then(|| worker.listen((host, 0)).unwrap());
    let port = listener
        .as_ref()
        .map_or(0, |listener| listener.local_addr().port());
    rank.barrier_with(|| worker.progress());
    (
        listener,
        u16::from_ne_bytes(
            rank.all_gather(&port.to_ne_bytes())[0][..]
                .try_into()
                .unwrap(),
        ),
    )
}

/// Connects the two ranks. Each writes before it knows that the other is there.
fn converse(rank: &Rank, worker: &Worker, host: &str, len: usize) -> Endpoint {
    let (listener, port) = meet(rank, worker, host);
    let endpoint = listener
        .map_or_else(|| worker.dial((host, port)), |listener| listener.accept())
        .unwrap();
    let send = endpoint.start_stream_send(pattern(rank.id() as u64, len));
    assert_pattern(
        1 - rank.id() as u64,
        &endpoint.start_stream_recv_all(vec![0; len]).wait().1,
    );
    send.wait().0.unwrap();
    assert!(endpoint.peer_addr().unwrap().ip().is_loopback());
    rank.barrier_with(|| worker.progress());
    endpoint
}

pub fn clients_are_accepted_and_rejected(subject: &Subject) {
    subject.layout.ranks(2).run(|rank| {
        let worker = worker(&subject.context(rank.id() as u64));
        for (closer, host) in [(0, "127.0.0.1"), (1, "localhost")] {
            let endpoint = converse(rank, &worker, host, subject.large());
            assert_eq!(endpoint.lane(), Some(subject.lane));
            if rank.id() == closer {
                endpoint.close().unwrap();
            } else {
                assert_fails(endpoint.stream_recv(&mut [0]), ErrorKind::PeerFailed);
            }
        }
        let (listener, port) = meet(rank, &worker, "127.0.0.1");
        match &listener {
            Some(listener) => listener.request().unwrap().reject(),
            None => assert_fails(
                worker.dial(("127.0.0.1", port)).unwrap().send(1, "hello"),
                ErrorKind::Rejected,
            ),
        }
        rank.barrier_with(|| worker.progress());
        assert_eq!(worker.probe(1), None);
    });
}

#[test]
fn endpoints_from_a_listener_get_the_best_lane() {
    Ranks::new(2).run(|rank| {
        let worker = worker(&Context::new().unwrap());
        assert_eq!(
            converse(rank, &worker, "127.0.0.1", 100).lane(),
            Some("shm")
        );
    });
}

#[test]
fn another_worker_may_accept_a_listeners_client() {
    let context = Context::new().unwrap();
    let [door, server, client] = [(); 3].map(|()| worker(&context));
    let listener = door.listen("127.0.0.1:0").unwrap();
    let endpoint = client.dial(listener.local_addr()).unwrap();
    let (mut request, send) = (None, endpoint.start_send(1, vec![7]));
    crate::peer::drive(&[&door, &client], "a client", || {
        request = listener.try_request();
        request.is_some()
    });
    let (_accepted, mut receive) = (
        server.accept(request.unwrap()).unwrap(),
        server.start_recv(1, vec![0]),
    );
    crate::peer::drive(&[&server, &client], "its message", || receive.is_done());
    assert_eq!((receive.wait().1, send.wait().0.unwrap()), (vec![7], ()));
    assert_eq!(endpoint.peer(), Some(server.address().worker()));
}

/// In a namespace, IPv6 is there whatever the host has, and nobody else can take the port.
#[test]
#[ignore = "needs root"]
fn ipv6_works_and_a_restarted_server_binds_its_port_at_once() {
    let namespace = Namespace::create();
    let ranks = Ranks::new(2)
        .wrap(0, namespace.wrapper())
        .wrap(1, namespace.wrapper());
    ranks.run(|rank| {
        let context = Context::builder().set("TLS", "tcp").build().unwrap();
        converse(rank, &worker(&context), "::1", 100);
        for _ in 0..3 {
            let worker = worker(&context);
            let listener = (rank.id() == 0).then(|| worker.listen("127.0.0.1:7000").unwrap());
            rank.barrier();
            assert_fails(worker.listen("127.0.0.1:7000"), ErrorKind::Busy);
            let endpoint = listener
                .as_ref()
                .map_or_else(|| worker.dial("127.0.0.1:7000"), Listener::accept)
                .unwrap();
            endpoint.send(1, &[]).unwrap();
            worker.recv(1, &mut []).unwrap();
            rank.barrier_with(|| worker.progress());
        }
        rank.barrier();
        assert_fails(
            worker(&context).dial("127.0.0.1:7000").unwrap().flush(),
            ErrorKind::Unreachable,
        );
    });
}
