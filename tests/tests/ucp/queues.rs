//! What waits in a worker's queues goes on when it can, and is found in the right order.

use super::peer::worker;
use rucx_tests::{Tiny, wait_until};
use std::sync::Arc;
use ucp::{AtomicMode, AtomicOp, Context, ErrorKind, RegionOptions, Settings, TagMatch};

fn context(lanes: &str) -> Context {
    Context::builder().set("TLS", lanes).build().unwrap()
}

#[test]
fn a_device_atomic_waits_for_room_on_another_link_than_its_endpoints() {
    let mut settings = Settings::default();
    settings.set("TLS", "shm").unwrap();
    let [near, far] = [1, 2].map(|seed| {
        let shm = uct::probe(&settings)
            .into_iter()
            .find(|probe| probe.name == "shm");
        let builder = Context::builder().driver(shm.unwrap().driver.unwrap());
        builder
            .driver(Arc::new(Tiny::rdma(seed).slowest()))
            .build()
            .unwrap()
    });
    let (initiator, target) = (worker(&near), worker(&far));
    let region = far
        .allocate_with(8, RegionOptions::default().atomics(AtomicMode::Device))
        .unwrap();
    let endpoint = initiator.connect(target.address()).unwrap();
    let remote = endpoint.unpack(&region.key()).unwrap();
    assert_eq!(endpoint.lane(), Some("shm"));
    for expected in 0..300 {
        let mut add = remote.start_fetch(0, AtomicOp::Add, 1u64);
        wait_until("the atomic", || {
            initiator.progress();
            target.progress();
            add.is_done()
        });
        assert_eq!(add.wait().unwrap(), expected);
    }
}

#[test]
fn a_cancelled_send_that_waited_for_credit_holds_nothing_back() {
    // A helper would grant credit in the silent worker's place.
    let builder = Context::builder()
        .set("TLS", "shm")
        .set("HELPER_THREAD", "n");
    let context = builder.build().unwrap();
    let (sender, silent, region) = (
        worker(&context),
        worker(&context),
        context.allocate(8).unwrap(),
    );
    let endpoint = sender.connect(silent.address()).unwrap();
    let remote = endpoint.unpack(&region.key()).unwrap();
    let mut greeting = endpoint.start_send(1, vec![0]);
    wait_until("the link", || {
        sender.progress() + silent.progress() == 0 && greeting.is_done()
    });
    // These use up the credit before they fill the ring.
    let mut sends = (0..200).map(|_| endpoint.start_send(1, vec![0; 1000]));
    let waiting = sends
        .find_map(|mut send| (!send.is_done()).then_some(send))
        .unwrap();
    let mut put = remote.start_put(0, vec![7; 8]);
    wait_until("the question", || sender.progress() == 0);
    assert!(!put.is_done());
    assert_eq!(waiting.cancel().0.unwrap_err().kind(), ErrorKind::Canceled);
    put.wait().0.unwrap();
    assert_eq!(region.to_vec(), [7; 8]);
}

#[test]
fn a_backlog_is_read_in_order_under_more_masks_than_are_indexed() {
    let (worker, mut random) = (worker(&context("self")), fastrand::Rng::with_seed(12));
    let endpoint = worker.connect(worker.address()).unwrap();
    for _ in 0..3 {
        let mut model: Vec<_> = (0..200u8)
            .map(|number| (random.u64(..4096), number))
            .collect();
        model
            .iter()
            .for_each(|&(tag, number)| endpoint.send(tag, &[number]).unwrap());
        wait_until("the backlog", || worker.progress() == 0);
        while !model.is_empty() {
            let (tag, mask) = (
                model[random.usize(..model.len())].0,
                !(1 << random.u32(..12)),
            );
            let oldest = model
                .iter()
                .position(|(its, _)| (its ^ tag) & mask == 0)
                .unwrap();
            let mut number = [0];
            let info = worker
                .recv(TagMatch::masked(tag, mask), &mut number)
                .unwrap();
            assert_eq!((info.tag, number[0]), model.remove(oldest));
        }
    }
    assert_eq!(worker.unexpected_bytes(), 0);
}
