//! Opening and closing endpoints leaves nothing behind on either side. Rank 0 is the client.

use crate::heap::HEAP;
use crate::process::{descriptors, size};
use crate::side::{Lane, Side, run, worker};
use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use ucp::{Am, Endpoint, ErrorKind};

/// Enough rounds to fill what is kept on purpose, such as the last 64 reply endpoints.
const WARM_UP: usize = 70;

/// `dc` would add initiators whenever its links happen to be busy together.
fn ranks(lane: Lane) -> rucx_tests::Ranks {
    lane.ranks(2).env_all("UCX_DC_MLX5_NUM_DCI", "1")
}

/// Runs rounds until pools and tables are warm, and then many more that must add nothing.
fn assert_steady(lane: Lane, side: &Side<'_>, mut round: impl FnMut(usize)) {
    let link = side
        .worker
        .connect_channel(&side.addresses[side.other()], 1)
        .unwrap();
    let mut play = |rounds: usize| {
        (0..rounds).for_each(&mut round);
        side.greet(&link);
        side.barrier();
    };
    play(WARM_UP);
    let (census, open) = (side.worker.census(), descriptors().len());
    let (heap, resident) = (HEAP.in_use.load(Relaxed), size("VmRSS"));
    side.rank.barrier();
    play(if lane.has_device() { WARM_UP } else { 600 });
    side.until("all to be given back", || {
        let now = side.worker.census();
        (0..3).all(|index| now[index] <= census[index]) && descriptors().len() <= open
    });
    let growth = HEAP.in_use.load(Relaxed).saturating_sub(heap);
    assert!(growth < 4 << 10, "the heap grew by {growth} bytes");
    // A ring's pages are touched one by one.
    let growth = size("VmRSS").saturating_sub(resident);
    assert!(growth < 4 << 20, "resident memory grew by {growth} bytes");
}

/// Ends an endpoint in each of the three ways in turn.
fn end(endpoint: Endpoint, round: usize) {
    match round % 3 {
        0 => endpoint.close().unwrap(),
        1 => endpoint.force_close(),
        _ => drop(endpoint),
    }
}

pub fn plain_endpoints_leak_nothing(lane: Lane) {
    run(ranks(lane), |side| {
        assert_steady(lane, side, |round| {
            if side.is_first() {
                let endpoint = side.connect(1);
                endpoint.send_sync(1, "plain").unwrap();
                end(endpoint, round);
            } else {
                side.worker.recv(1, &mut [0; 8]).unwrap();
            }
        });
    });
}

pub fn endpoints_with_replies_leak_nothing(lane: Lane) {
    run(ranks(lane), |side| {
        let answer = |message: &mut ucp::Message<'_>| {
            message.reply_endpoint().unwrap().send(1, "pong").unwrap()
        };
        side.worker.on_message(1, answer).unwrap();
        assert_steady(lane, side, |round| {
            if side.is_first() {
                let endpoint = side.connect(1);
                endpoint.send_am(Am::new(1).with_reply(), "ping").unwrap();
                side.worker.recv(1, &mut [0; 8]).unwrap();
                end(endpoint, round);
            }
        });
    });
}

/// The client writes, the server answers, and both end; the client does not read all of the answer.
fn converse(side: &Side<'_>, endpoint: Endpoint, round: usize) {
    if side.is_first() {
        endpoint.stream_send("ping").unwrap();
        endpoint.stream_recv_all(&mut [0; 2]).unwrap();
    } else {
        endpoint.stream_recv_all(&mut [0; 4]).unwrap();
        endpoint.stream_send("pong").unwrap();
        assert_eq!(
            endpoint.stream_recv(&mut [0]).unwrap_err().kind(),
            ErrorKind::PeerFailed
        );
    }
    end(endpoint, round);
}

pub fn endpoints_with_streams_leak_nothing(lane: Lane) {
    run(ranks(lane), |side| {
        assert_steady(lane, side, |round| {
            converse(side, side.connect(side.other()), round)
        });
    });
}

pub fn endpoints_through_a_listener_leak_nothing(lane: Lane) {
    run(ranks(lane), |side| {
        let (listener, address) = (side.listen(), side.listener_address());
        assert_steady(lane, side, |round| {
            let endpoint = if side.is_first() {
                side.worker.dial(&address)
            } else {
                listener.accept()
            };
            converse(side, endpoint.unwrap(), round);
        });
    });
}

pub fn peers_that_come_and_go_leak_nothing(lane: Lane) {
    run(ranks(lane), |side| {
        let handled = Rc::new(Cell::new(false));
        let flag = handled.clone();
        let handle =
            move |message: &mut ucp::Message<'_>| flag.set(message.reply_endpoint().is_some());
        side.worker.on_message(1, handle).unwrap();
        assert_steady(lane, side, |_| {
            if side.is_first() {
                let worker = worker(&side.context).unwrap();
                let endpoint = worker.connect(&side.addresses[1]).unwrap();
                endpoint
                    .send_am(Am::new(1).with_reply(), &[1; 7000])
                    .unwrap();
                endpoint
                    .stream_send("unread")
                    .and(endpoint.send_sync(1, "bye"))
                    .unwrap();
            } else {
                // Two messages that wait together would take one more pooled buffer.
                side.until("the message", || handled.take());
                side.worker.recv(1, &mut [0; 8]).unwrap();
            }
        });
    });
}
