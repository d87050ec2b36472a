//! A sender that outruns its receiver is held back: the receiver stays small, and nothing is lost.

use crate::any_request::{AnyRequest, Requests};
use crate::heap::HEAP;
use crate::side::{Lane, Side, run};
use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use ucp::{Am, AtomicOp, Delivery, Endpoint, Message, TagMatch};

/// Runs the parts of ranks 0 and 1 under a small cap, on a link that has worked.
fn flood(
    lane: Lane,
    sender: impl Fn(&Side<'_>, &Endpoint) + Sync,
    receiver: impl Fn(&Side<'_>, &Endpoint) + Sync,
) {
    let ranks = lane.ranks(2).env_all("UCX_MAX_UNEXPECTED", "1M");
    run(ranks.env_all("UCX_SINGLE_COPY", "n"), |side| {
        let endpoint = side.link(side.other());
        match side.is_first() {
            true => sender(side, &endpoint),
            false => receiver(side, &endpoint),
        }
    });
}

fn begin<R: AnyRequest + 'static>(count: usize, start: impl Fn(usize) -> R) -> Requests {
    Vec::from_iter((0..count).map(|index| Box::new(start(index)) as _))
}

fn succeed(side: &Side<'_>, requests: Requests) {
    for mut request in requests {
        side.until("a request", || request.is_done());
        request.end().unwrap();
    }
}

/// Makes progress until the heap has grown by `least` and then stands still, and returns its growth.
fn growth(side: &Side<'_>, before: usize, least: usize) -> usize {
    let grown = || HEAP.in_use.load(Relaxed).saturating_sub(before);
    side.until("the flood", || grown() >= least);
    let stands = |_| {
        let so_far = (grown(), side.worker.unexpected_bytes());
        side.linger(Duration::from_millis(200));
        (grown(), side.worker.unexpected_bytes()) <= so_far
    };
    assert!((0..300).any(stands));
    grown()
}

fn numbered(index: usize, len: usize) -> Vec<u8> {
    index.to_le_bytes().repeat(len / 8)
}

/// A handler that checks the order of such messages, and their count.
fn counter() -> (impl Fn(&mut Message<'_>) + 'static, Rc<Cell<usize>>) {
    let count = Rc::new(Cell::new(0));
    let seen = count.clone();
    let check = move |message: &mut Message<'_>| {
        assert_eq!(
            message.data()[..8],
            numbered(seen.replace(seen.get() + 1), 8)
        )
    };
    (check, count)
}

pub fn envelopes_are_bounded(lane: Lane) {
    const COUNT: usize = 100_000;
    let sender = |side: &Side<'_>, endpoint: &Endpoint| {
        let sends = begin(COUNT, |index| endpoint.start_send(index as u64, vec![1; 8]));
        succeed(side, sends);
    };
    flood(lane, sender, |side, _| {
        side.until("the flood", || side.worker.probe(65_000).is_some());
        growth(side, 0, 0);
        assert!(side.worker.probe(COUNT as u64 - 1).is_none());
        for index in 0..COUNT as u64 {
            assert_eq!(
                side.worker.recv(TagMatch::ANY, &mut [0; 8]).unwrap().tag,
                index
            );
        }
    });
}

pub fn questions_are_bounded(lane: Lane) {
    const COUNT: usize = 100_000;
    let sender = |side: &Side<'_>, endpoint: &Endpoint| {
        let remote = endpoint.unpack(&side.hear()).unwrap();
        let mut requests = begin(64, |_| remote.start_get(0, vec![0; 1 << 20]));
        requests.extend(begin(COUNT / 2, |_| remote.start_get(0, vec![0; 8])));
        requests.extend(begin(COUNT / 2, |_| {
            remote.start_fetch(0, AtomicOp::Add, 1u64)
        }));
        succeed(side, requests);
        side.rank.send(1, b"done");
    };
    flood(lane, sender, |side, _| {
        let region = side.context.register(vec![0; 1 << 20]).unwrap();
        let before = HEAP.in_use.load(Relaxed);
        side.rank.send(0, &region.key());
        side.hear();
        // A queue keeps the largest size that it has had.
        assert!(growth(side, before, 0) < 3 << 20);
        assert_eq!(region.to_vec()[..8], numbered(COUNT / 2, 8));
    });
}

pub fn active_messages_behind_a_waiting_handler_are_bounded(lane: Lane) {
    const COUNT: usize = 2000;
    let sender = |side: &Side<'_>, endpoint: &Endpoint| {
        side.barrier();
        endpoint.send_am(2, "wait").unwrap();
        succeed(
            side,
            begin(COUNT, |it| endpoint.start_send_am(1, numbered(it, 8000))),
        );
    };
    flood(lane, sender, |side, _| {
        let ((check, count), before) = (counter(), HEAP.in_use.load(Relaxed));
        let worker = side.worker.clone();
        let wait = move |_: &mut Message<'_>| {
            let grown = || HEAP.in_use.load(Relaxed).saturating_sub(before);
            worker.progress_until(None, || grown() > 2 << 20).unwrap();
            let soon = std::time::Instant::now() + Duration::from_millis(500);
            assert!(
                worker
                    .progress_until(Some(soon), || grown() > 8 << 20)
                    .is_err()
            );
        };
        side.worker.on_message(1, check).unwrap();
        side.worker.on_message(2, wait).unwrap();
        side.barrier();
        side.until("the messages", || count.get() == COUNT);
    });
}

pub fn handlers_that_flood_each_other_and_wait_to_send_go_on(lane: Lane) {
    const COUNT: usize = 2000;
    let both = |side: &Side<'_>, endpoint: &Endpoint| {
        let ((check, count), back) = (counter(), endpoint.clone());
        let answer =
            move |message: &mut Message<'_>| back.send_am(2, &message.data()[..8]).unwrap();
        side.worker.on_message(1, answer).unwrap();
        side.worker.on_message(2, check).unwrap();
        side.rank.barrier();
        succeed(
            side,
            begin(COUNT, |it| endpoint.start_send_am(1, numbered(it, 8000))),
        );
        side.until("the answers", || count.get() == COUNT);
        side.barrier();
    };
    flood(lane, both, both);
}

pub fn active_messages_without_a_handler_are_bounded(lane: Lane) {
    const COUNT: usize = 8000;
    let sender = |side: &Side<'_>, endpoint: &Endpoint| {
        succeed(
            side,
            begin(COUNT, |it| endpoint.start_send_am(1, numbered(it, 8000))),
        );
    };
    flood(lane, sender, |side, _| {
        side.until("the flood", || side.worker.unexpected_bytes() >= 32 << 20);
        growth(side, 0, 0);
        assert!(side.worker.unexpected_bytes() < 40 << 20);
        let (check, count) = counter();
        side.worker.on_message(1, check).unwrap();
        side.until("the messages", || count.get() == COUNT);
    });
}

pub fn large_active_messages_are_fetched_a_few_at_a_time(lane: Lane) {
    const COUNT: usize = 64;
    let sender = |side: &Side<'_>, endpoint: &Endpoint| {
        let large = Am::new(1).delivery(Delivery::Rendezvous);
        let sends = begin(COUNT, |it| {
            endpoint.start_send_am(large, numbered(it, 1 << 20))
        });
        endpoint.send(1, "behind them").unwrap();
        succeed(side, sends);
    };
    flood(lane, sender, |side, _| {
        side.worker.recv(1, &mut [0; 16]).unwrap();
        let ((check, count), before) = (counter(), HEAP.in_use.load(Relaxed));
        side.worker.on_message(1, check).unwrap();
        side.until("the messages", || {
            assert!(HEAP.in_use.load(Relaxed) < before + (12 << 20));
            count.get() == COUNT
        });
    });
}

pub fn notifications_are_bounded(lane: Lane) {
    const COUNT: u32 = 650_000;
    let sender = |side: &Side<'_>, endpoint: &Endpoint| {
        let remote = endpoint.unpack(&side.hear()).unwrap();
        let is_held = |&value: &u32| {
            let mut put = remote.start_put_notify(0, Vec::new(), value);
            let patience = Duration::from_secs(if value < 1 << 19 { 60 } else { 1 });
            let soon = std::time::Instant::now() + patience;
            (side.worker.progress_until(Some(soon), || put.is_done())).is_err_and(|_| {
                side.rank.send(1, b"held");
                put.wait().0.is_ok()
            })
        };
        let held = (0..COUNT).find(is_held).unwrap();
        (held + 1..COUNT).for_each(|value| remote.put_notify(0, "", value).unwrap());
    };
    flood(lane, sender, |side, _| {
        let region = side.context.register(vec![0; 8]).unwrap();
        side.rank.send(0, &region.key());
        side.hear();
        (0..COUNT).for_each(|value| assert_eq!(side.worker.notification().unwrap().value, value));
    });
}
