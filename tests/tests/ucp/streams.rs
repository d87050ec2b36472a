//! Streams: ordered bytes between the two ends of an endpoint.

use crate::peer::{Subject, assert_fails};
use crate::rma::{gathered, scattered};
use rucx_tests::{Rng, assert_pattern, assert_same, pattern};
use ucp::ErrorKind;

pub fn bytes_keep_their_order_however_they_are_cut(subject: &Subject) {
    subject.pair(|peer| {
        let (endpoints, total) = ([peer.connect(), peer.connect()], 2 * subject.large());
        let mut dice = Rng::with_seed(peer.id());
        let mut cut = |left: usize| {
            let most = subject.sizes()[[1, 1, 2, 2, 3, 3, 4][dice.usize(..7)]];
            dice.usize(1..=most).min(left)
        };
        let data = |rank: u64| [0, 1].map(|stream| pattern(2 * rank + stream, total));
        let (ours, theirs, mut sends) = (data(peer.id()), data(peer.other()), Vec::new());
        let (mut written, mut read) = ([0; 2], [0; 2]);
        while written != [total; 2] {
            for (stream, at) in written.iter_mut().enumerate() {
                let len = cut(total - *at);
                sends
                    .push(endpoints[stream].start_stream_send(ours[stream][*at..][..len].to_vec()));
                *at += len;
            }
            peer.worker.progress();
        }
        while read != [total; 2] {
            for (stream, at) in read.iter_mut().enumerate() {
                let (endpoint, room) = (&endpoints[stream], cut(total - *at));
                let mut len = 0;
                let found = scattered(room, |into| {
                    len = if room % 2 == 0 {
                        endpoint.stream_recv_all(into)
                    } else {
                        endpoint.stream_recv(into)
                    }
                    .unwrap();
                });
                assert!(len == room || (room % 2 == 1 && len > 0));
                assert_same(&found[..len], &theirs[stream][*at..][..len]);
                *at += len;
            }
        }
        sends.into_iter().for_each(|send| send.wait().0.unwrap());
    });
}

pub fn a_receive_waits_for_all_only_if_asked(subject: &Subject) {
    subject.pair(|peer| {
        let (endpoint, data) = (&peer.endpoint, pattern(1, 30));
        let write = |range: std::ops::Range<usize>| {
            endpoint.stream_send(&gathered(&data[range])[..]).unwrap();
            endpoint.send(1, &[]).unwrap();
            peer.worker.recv(1, &mut []).unwrap();
        };
        write(0..5);
        let mut into = [0; 20];
        let len = endpoint.stream_recv(&mut into).unwrap();
        assert_eq!(into[..len], data[..5]);

        let mut all = endpoint.start_stream_recv_all(vec![0; 20]);
        peer.barrier();
        write(5..24);
        assert!(!all.is_done());
        peer.barrier();
        write(24..30);
        let (len, into) = all.wait();
        assert_eq!((len.unwrap(), &into[..]), (20, &data[5..25]));
        assert_eq!(endpoint.stream_waiting(), 5);

        // A cancel loses none of what a receive has taken.
        let (len, into) = endpoint.start_stream_recv_all(vec![0; 20]).cancel();
        assert_eq!(into[..len.unwrap()], data[25..]);
    });
}

pub fn a_stream_is_read_to_its_end_after_a_close(subject: &Subject) {
    subject.pair(|peer| {
        let (endpoint, len) = (peer.connect(), subject.sizes()[3]);
        if peer.is_initiator() {
            endpoint.stream_send(&pattern(1, len)).unwrap();
            endpoint.close().unwrap();
            return peer.barrier();
        }
        peer.barrier();
        assert_pattern(1, &endpoint.start_stream_recv_all(vec![0; len]).wait().1);
        assert_fails(endpoint.stream_recv(&mut [0]), ErrorKind::PeerFailed);
        assert_fails(endpoint.stream_send("more"), ErrorKind::PeerFailed);
    });
}
