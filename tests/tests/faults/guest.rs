//! What a library must leave alone in its process, and in a forked one.

use crate::process::{Child, descriptor_flags, descriptors, output, status, threads};
use crate::side::{Lane, Side, worker};
use rucx_tests::{assert_pattern, pattern, wait_until};
use ucp::{Am, Context, Delivery};

fn signals() -> [String; 3] {
    ["SigCgt", "SigIgn", "SigBlk"].map(status)
}

pub fn signals_output_and_descriptors_are_left_as_found(lane: Lane) {
    lane.ranks(2).run(|rank| {
        // SAFETY: the default action needs no handler. Rust's start-up had it ignored.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let before = (signals(), output(), descriptors(), threads().len());
        let side = Side::open(rank);
        let (listener, region) = (side.listen(), side.context.allocate(1 << 20).unwrap());
        let client = side.worker.dial(side.listener_address()).unwrap();
        let (request, endpoint) = (listener.request().unwrap(), side.link(side.other()));
        let remote = side.swap_keys(&endpoint, &region);
        remote
            .put(0, &[1; 100_000])
            .and(endpoint.send_am(1, &[1; 7000]))
            .unwrap();
        side.greet(&endpoint);
        for &fd in descriptors().difference(&before.2) {
            assert_eq!(descriptor_flags(fd), libc::FD_CLOEXEC, "descriptor {fd}");
        }
        side.barrier();
        if !side.is_first() {
            rank.await_death();
        }
        rank.kill(1);
        // Each of these writes to a connection whose other end has gone.
        let eager = Am::new(1).delivery(Delivery::Eager);
        endpoint
            .send_am(eager, &vec![0; lane.overflow()])
            .unwrap_err();
        drop((
            side.worker.accept(request),
            client,
            listener,
            remote,
            endpoint,
            region,
        ));
        assert_eq!((signals(), threads().len()), (before.0, before.3 + 1));
        drop(side);
        wait_until("the helper to be gone", || threads().len() == before.3);
        assert_eq!(output(), before.1);
        assert!(lane.has_device() || descriptors() == before.2);
    });
}

pub fn a_forked_child_drops_what_it_inherited_and_starts_afresh(lane: Lane) {
    lane.ranks(2).run(|rank| {
        let side = Side::open(rank);
        let (endpoint, region) = (
            side.link(side.other()),
            side.context.allocate(4096).unwrap(),
        );
        let remote = side.swap_keys(&endpoint, &region);
        if !side.is_first() {
            let address = side.listener_address();
            let client = side.worker.dial(&address).unwrap();
            let offer = endpoint.start_send(3, pattern(3, 1 << 20));
            side.worker.recv(1, &mut [0; 16]).unwrap();
            side.barrier();
            offer.wait().0.and(client.stream_send("first")).unwrap();
            side.worker
                .dial(&address)
                .unwrap()
                .stream_send("second")
                .unwrap();
            remote.put_notify(0, &pattern(4, 4096), 4).unwrap();
            endpoint.send(2, "parent").unwrap();
            return side.barrier();
        }
        let listener = side.listen();
        let (request, claimed) = (listener.request().unwrap(), side.worker.claim(3).unwrap());
        let (receive, peer) = (
            side.worker.start_recv(2, vec![0; 6]),
            side.addresses[1].clone(),
        );
        let mut estate = Some((
            side, endpoint, region, remote, listener, request, claimed, receive,
        ));
        let child = Child::fork(|| {
            drop(estate.take());
            let worker = worker(&Context::new().unwrap()).unwrap();
            worker
                .connect(&peer)
                .unwrap()
                .send_sync(1, "child")
                .unwrap();
        });
        assert_eq!(child.wait(), 0);
        let (side, endpoint, region, _, listener, request, claimed, receive) = estate.unwrap();
        side.barrier();
        let first = side.worker.accept(request).unwrap();
        assert_pattern(3, &claimed.start_recv(vec![0; 1 << 20]).wait().1);
        assert_eq!(first.stream_recv(&mut [0; 8]).unwrap(), 5);
        assert_eq!(
            listener.accept().unwrap().stream_recv(&mut [0; 8]).unwrap(),
            6
        );
        assert_eq!(endpoint.notification().unwrap().value, 4);
        assert_pattern(4, &region.to_vec());
        assert_eq!(receive.wait().1, b"parent");
        side.barrier();
    });
}
