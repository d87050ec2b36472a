//! The cap on what a worker holds for messages and stream data that nobody has received.

use crate::peer::{Peer, Subject};
use rucx_tests::{assert_pattern, assert_same, pattern};
use ucp::{Operation, Protocol};

const CAP: usize = 256 << 10;
/// What a peer may send before it has heard from its receiver, in pooled buffers of up to twice the size.
const FIRST_CREDIT: usize = 2 * (128 << 10);
/// The bookkeeping of one envelope.
const ENVELOPE: usize = 256;

/// How many messages of which size add up to several times the cap, none a rendezvous by its size.
fn flood(subject: &Subject) -> (u64, usize) {
    if subject.is_tiny() {
        (700, 400)
    } else {
        (150, 10_000)
    }
}

fn assert_capped(peer: &Peer<'_>, envelopes: u64) {
    let held = peer.worker.unexpected_bytes();
    assert!(
        held > CAP / 4 && held <= CAP + FIRST_CREDIT + envelopes as usize * ENVELOPE,
        "{held}"
    );
}

fn count(peer: &Peer<'_>, operation: Operation) -> (u64, u64) {
    let counters = peer.worker.counters();
    let all = counters.iter().filter(|count| count.0 == operation);
    (
        all.map(|count| count.2.operations).sum(),
        counters.get(operation, Protocol::Rendezvous).operations,
    )
}

pub fn past_the_cap_sends_wait_and_the_last_message_can_come_first(subject: &Subject) {
    subject.with("MAX_UNEXPECTED", CAP).pair(|peer| {
        let (messages, len) = flood(subject);
        let start = |tag| peer.endpoint.start_send(tag, pattern(tag, len));
        let mut sends: Vec<_> = (0..messages)
            .filter(|_| peer.is_initiator())
            .map(start)
            .collect();
        let receive =
            |tag| assert_pattern(tag, &peer.worker.start_recv(tag, vec![0; len]).wait().1);
        if peer.is_target() {
            receive(messages - 1);
        }
        peer.barrier();
        let envelopes = count(peer, Operation::Tag).1;
        if peer.is_initiator() {
            let waiting = sends[..messages as usize - 1]
                .iter_mut()
                .map(|send| !send.is_done());
            assert_eq!(waiting.map(u64::from).sum::<u64>(), envelopes - 1);
            assert!(envelopes > messages / 4, "{envelopes}");
        }
        let envelopes = u64::from_ne_bytes(peer.swap(&envelopes.to_ne_bytes()).try_into().unwrap());
        if peer.is_target() {
            assert_capped(peer, envelopes);
            (0..messages - 1).for_each(receive);
            assert_eq!(peer.worker.unexpected_bytes(), 0);
        }
        sends.into_iter().for_each(|send| send.wait().0.unwrap());
        peer.barrier();

        // With room again, a send completes without its receive.
        peer.endpoint.send(0, &pattern(0, len)).unwrap();
        peer.barrier();
        receive(0);
    });
}

pub fn unread_stream_data_is_capped_and_not_lost(subject: &Subject) {
    subject.with("MAX_UNEXPECTED", CAP).pair(|peer| {
        let (writes, len) = flood(subject);
        let data = pattern(1, writes as usize * len);
        let start = |chunk: &[u8]| peer.endpoint.start_stream_send(chunk.to_vec());
        let mut sends: Vec<_> = data
            .chunks(len)
            .filter(|_| peer.is_initiator())
            .map(start)
            .collect();
        // A flush does not wait for what awaits its receive.
        peer.endpoint.flush().unwrap();
        if peer.is_target() {
            peer.until("all to be announced", || {
                peer.endpoint.stream_waiting() == data.len()
            });
            assert_capped(peer, writes);
        }
        peer.barrier();
        assert!(sends.last_mut().is_none_or(|last| !last.is_done()));
        assert_eq!(count(peer, Operation::Stream).0, sends.len() as u64);
        peer.barrier();
        if peer.is_target() {
            for chunk in data.chunks(3 * len + 7) {
                assert_same(
                    &peer
                        .endpoint
                        .start_stream_recv_all(vec![0; chunk.len()])
                        .wait()
                        .1,
                    chunk,
                );
            }
            assert_eq!(peer.worker.unexpected_bytes(), 0);
        }
        sends.into_iter().for_each(|send| send.wait().0.unwrap());
    });
}
