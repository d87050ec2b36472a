//! What a service needs: to know its clients, to hear of their end, and to share an event loop.

use crate::active::Inbox;
use crate::peer::{Peer, Subject, worker};
use rucx_tests::{PATIENCE, pattern};
use std::collections::HashSet;
use std::os::fd::AsFd;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Poll, Waker};
use std::time::Duration;
use ucp::{Address, Am, AtomicOp, Context, ErrorKind, IntoResult, Memory, Operation};

pub fn a_message_names_its_sender_even_after_that_has_gone(subject: &Subject) {
    subject.layout.ranks(2).run(|rank| {
        let peer = Peer::join(subject, rank, subject.context(0));
        let (worker, sender) = (&peer.worker, peer.address.worker());
        if peer.is_target() {
            peer.barrier();
            for len in subject.sizes().into_iter().chain([1]) {
                peer.endpoint.send(1, &pattern(0, len)).unwrap();
            }
            peer.endpoint.send_am(1, "").unwrap();
            return peer.endpoint.close().unwrap();
        }
        let receives = subject
            .sizes()
            .map(|len| worker.start_recv(1, vec![0; len]));
        peer.barrier();
        receives
            .into_iter()
            .for_each(|it| assert_eq!(it.wait().0.unwrap().peer, sender));
        let causes = [(); 2].map(|()| worker.block_on(peer.endpoint.failure()).kind());
        assert_eq!(causes, [peer.endpoint.check().unwrap_err().kind(); 2]);
        assert_eq!(worker.probe(1).unwrap().peer, sender);
        assert_eq!(worker.recv(1, &mut [0]).unwrap().peer, sender);
        let (senders, handler) = Inbox::of(|message| message.peer());
        worker.on_message(1, handler).unwrap();
        assert_eq!(senders.next(worker), sender);
    });
}

pub fn a_worker_counts_the_accesses_that_it_serves(subject: &Subject) {
    subject.with("SINGLE_COPY", "n").pair(|peer| {
        let (len, sizes) = (subject.large(), &subject.sizes()[1..]);
        let (_region, remote) = peer.window(Memory::User, len);
        for &len in sizes {
            remote.put(0, &pattern(0, len)).unwrap();
            remote.get(0, &mut vec![0; len]).unwrap();
        }
        remote.fetch(0, AtomicOp::Add, 1u32).unwrap();
        peer.endpoint.flush().unwrap();
        peer.barrier();
        let served = [Operation::Put, Operation::Get, Operation::Atomic]
            .map(|it| peer.worker.counters().served(it));
        // A device serves by itself.
        let moved = if subject.is_rdma() {
            (0, 0)
        } else {
            (4, sizes.iter().sum::<usize>() as u64)
        };
        assert_eq!(
            served.map(|it| (it.operations, it.bytes)),
            [moved, moved, (1, 4)]
        );
    });
}

fn on_tokio<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    runtime
        .unwrap()
        .block_on(async { tokio::time::timeout(PATIENCE, future).await.unwrap() })
}

#[test]
fn a_client_is_known_by_its_id_and_its_endpoint() {
    let worker = worker(&Context::new().unwrap());
    let listener = worker.listen("127.0.0.1:0").unwrap();
    let client = worker.dial_as(77, listener.local_addr()).unwrap();
    let request = listener.request().unwrap();
    assert_eq!(request.client_id(), 77);
    let accepted = worker.accept(request).unwrap();
    #[expect(clippy::mutable_key_type, reason = "only its identity is hashed")]
    let known = HashSet::from([accepted.clone(), accepted]);
    let (replies, handler) = Inbox::of(|message| message.reply_endpoint().unwrap());
    worker.on_message(1, handler).unwrap();
    client.send_am(Am::new(1).with_reply(), "").unwrap();
    assert!(known.len() == 1 && known.contains(&replies.next(&worker)) && !known.contains(&client));
}

#[test]
fn a_wait_for_a_failure_holds_no_close_up_and_leaves_nothing() {
    let worker = worker(&Context::new().unwrap());
    let endpoint = worker.connect(worker.address()).unwrap();
    let (mut dropped, mut kept) = (Box::pin(endpoint.failure()), pin!(endpoint.failure()));
    let task = &mut std::task::Context::from_waker(Waker::noop());
    assert!(dropped.as_mut().poll(task).is_pending() && kept.as_mut().poll(task).is_pending());
    drop(dropped);
    assert_eq!(worker.census()[2], 1);
    endpoint.clone().close().unwrap();
    assert_eq!(worker.block_on(kept).kind(), ErrorKind::Closed);
}

#[test]
fn an_address_goes_through_serde_and_damage_is_an_error() {
    let worker = worker(&Context::new().unwrap());
    let mut json = serde_json::to_value(worker.address()).unwrap();
    assert_eq!(
        serde_json::from_value::<Address>(json.clone()).unwrap(),
        *worker.address()
    );
    json.as_array_mut().unwrap().pop();
    let cause = serde_json::from_value::<Address>(json).unwrap_err();
    assert!(cause.to_string().contains("worker address"), "{cause}");
}

#[test]
fn receives_that_lose_a_select_lose_no_message() {
    on_tokio(async {
        let worker = Context::new().unwrap().shared_worker().unwrap();
        tokio::spawn(worker.drive());
        let endpoint = worker.connect(worker.address()).unwrap();
        for number in 0..200 {
            endpoint
                .start_send(number % 2, vec![number as u8])
                .await
                .into_result()
                .unwrap();
            endpoint
                .start_stream_send(vec![number as u8])
                .await
                .into_result()
                .unwrap();
        }
        let mut got = [const { Vec::new() }; 3];
        while got.iter().map(Vec::len).sum::<usize>() < 400 {
            tokio::select! {
                (_, byte) = worker.start_recv(0, vec![0]) => got[0].extend(byte),
                (_, byte) = worker.start_recv(1, vec![0]) => got[1].extend(byte),
                (_, byte) = endpoint.start_stream_recv(vec![0]) => got[2].extend(byte),
            }
        }
        assert_eq!(
            got,
            [(0, 2), (1, 2), (0, 1)]
                .map(|(first, step)| Vec::from_iter((first..200).step_by(step)))
        );
    });
}

#[test]
fn a_loop_of_ready_futures_starves_no_timer() {
    on_tokio(async {
        let context = Context::new().unwrap();
        let (worker, region) = (
            context.shared_worker().unwrap(),
            context.allocate(8).unwrap(),
        );
        let remote = worker
            .connect(worker.address())
            .unwrap()
            .unpack(&region.key())
            .unwrap();
        for selects in [false, true] {
            let (timer, start) = (
                tokio::spawn(tokio::time::sleep(Duration::from_millis(1))),
                std::time::Instant::now(),
            );
            while !timer.is_finished() {
                assert!(start.elapsed() < PATIENCE, "the timer has starved");
                tokio::select! {
                    _ = remote.start_put(0, "ready") => {}
                    _ = remote.start_put(0, "too"), if selects => {}
                }
            }
        }
    });
}

#[test]
fn a_request_that_is_not_new_never_yields() {
    let worker = worker(&Context::new().unwrap());
    let (endpoint, task) = (
        worker.connect(worker.address()).unwrap(),
        &mut std::task::Context::from_waker(Waker::noop()),
    );
    let mut receives: Vec<_> = (0..256).map(|_| worker.start_recv(1, vec![0])).collect();
    assert!(
        receives
            .iter_mut()
            .all(|it| pin!(it).poll(task).is_pending())
    );
    for receive in receives {
        let mut send = endpoint.start_send(1, "x");
        worker.progress();
        assert!(
            send.is_done()
                && pin!(send).poll(task).is_ready()
                && pin!(receive).poll(task).is_ready()
        );
    }
}

#[test]
fn a_handler_s_panic_loses_its_message_but_not_the_driver() {
    on_tokio(async {
        let worker = Context::new().unwrap().shared_worker().unwrap();
        let endpoint = worker.connect(worker.address()).unwrap();
        let (driver, echo) = (tokio::spawn(worker.drive()), endpoint.clone());
        tokio::task::yield_now().await;
        let handler = move |message: &mut ucp::Message<'_, _>| match message.data() {
            b"bad" => std::panic::resume_unwind(Box::new(())),
            data => echo.send(1, data).unwrap(),
        };
        worker.on_message(1, handler).unwrap();
        ["bad", "good"]
            .into_iter()
            .for_each(|word| endpoint.send_am(1, word).unwrap());
        assert_eq!(worker.start_recv(1, vec![0; 4]).await.1, b"good");
        drop(worker);
        driver.await.unwrap().unwrap();
    });
}

#[test]
fn another_event_loop_drives_a_worker_without_spinning() {
    let context = Context::new().unwrap();
    let (worker, polls) = (
        context.shared_worker().unwrap(),
        Arc::new(AtomicUsize::new(0)),
    );
    let descriptor = async_io::Async::new(worker.as_fd().try_clone_to_owned().unwrap()).unwrap();
    let (address, sleeps) = (worker.address().clone(), polls.clone());
    let sender = std::thread::spawn(move || {
        rucx_tests::wait_for("the driver to sleep", || {
            (sleeps.load(Relaxed) > 0).then_some(())
        });
        std::thread::sleep(Duration::from_millis(200));
        let worker = crate::peer::worker(&context);
        worker
            .connect(&address)
            .unwrap()
            .send_sync(1, "late")
            .unwrap();
    });
    let mut driver = pin!(worker.drive_with(|task| descriptor.poll_readable(task)));
    let mut receive = worker.start_recv(1, vec![0; 4]);
    let (_, bytes) = async_io::block_on(std::future::poll_fn(|task| -> Poll<_> {
        polls.fetch_add(1, Relaxed);
        assert!(driver.as_mut().poll(task).is_pending());
        pin!(&mut receive).poll(task)
    }));
    assert_eq!(bytes, b"late");
    assert!(polls.load(Relaxed) < 500, "{polls:?} polls");
    sender.join().unwrap();
}
