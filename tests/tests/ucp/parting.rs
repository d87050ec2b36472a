//! What a close does with the sends that no receive has matched.

use crate::peer::{Subject, assert_fails, drive};
use rucx_tests::{assert_pattern, pattern};
use std::time::{Duration, Instant};
use ucp::ErrorKind::{TimedOut, Truncated};

pub fn a_close_leaves_unmatched_sends_with_their_receiver(subject: &Subject) {
    subject.pair(|peer| {
        let len = subject.large();
        if peer.is_initiator() {
            let endpoint = peer.connect();
            let large = [1, 2].map(|seed| endpoint.start_send(1, pattern(seed, len)));
            let mut sync = endpoint.start_send_sync(1, pattern(3, 8));
            endpoint.close().unwrap();
            large.into_iter().for_each(|send| send.wait().0.unwrap());
            assert!(!sync.is_done());
            peer.barrier();
            return sync.wait().0.unwrap();
        }
        peer.barrier();
        for (seed, len) in [(1, len), (2, len), (3, 8)] {
            let (info, bytes) = peer.worker.start_recv(1, vec![0; len]).wait();
            assert_eq!(info.unwrap().len, len);
            assert_pattern(seed, &bytes);
        }
    });
}

pub fn a_receive_may_come_at_any_stage_of_that(subject: &Subject) {
    subject.in_step(|sender, receiver| {
        let (workers, len) = ([sender, receiver], subject.large());
        for (turns, room) in (0..12).flat_map(|turns| [(turns, len), (turns, len / 3)]) {
            let endpoint = sender.connect(receiver.address()).unwrap();
            let mut send = endpoint.start_send(1, pattern(turns, len));
            drive(&workers, "the envelope", || receiver.probe(1).is_some());
            // The last handle closes it, and waits for nothing.
            drop(endpoint);
            (0..turns).for_each(|turn| _ = workers[turn as usize % 2].progress());
            let mut receive = receiver.start_recv(1, vec![0; room]);
            drive(&workers, "both", || send.is_done() && receive.is_done());
            let (outcome, bytes) = receive.wait();
            match room == len {
                true => assert_eq!(outcome.unwrap().len, len),
                false => assert_fails(outcome, Truncated),
            }
            assert!(bytes == pattern(turns, len)[..room]);
            send.wait().0.unwrap();
        }
    });
}

pub fn past_the_cap_the_close_waits_for_the_receive(subject: &Subject) {
    let len = subject.large();
    subject.with("MAX_UNEXPECTED", len).pair(|peer| {
        if peer.is_initiator() {
            let endpoint = peer.connect();
            let send = endpoint.start_send(1, pattern(1, len));
            let soon = Instant::now() + Duration::from_millis(50);
            assert_fails(endpoint.close_until(soon), TimedOut);
            assert_fails(send.wait().0, TimedOut);
        }
    });
}
