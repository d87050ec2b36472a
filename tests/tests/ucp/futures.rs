//! Requests as futures, and what becomes of one that is dropped, forgotten or cancelled half-way.

use crate::peer::{Subject, drive, read};
use crate::stage::{Stage, at_every_stage};
use rucx_tests::{GUARD, PATIENCE, Patience, assert_pattern, pattern};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;
use ucp::{AtomicOp, Destination, ErrorKind, Memory, OwnedDestination, OwnedSource};
use ucp::{Request, Source};

pub fn every_operation_is_a_future_for_any_executor(subject: &Subject) {
    subject.pair(|peer| {
        let (len, worker) = (subject.large(), &peer.worker);
        let (_region, remote) = peer.window(Memory::User, len);
        let program = async |seed| {
            let endpoint = peer.connect();
            let (result, data) = remote.start_put_notify(0, pattern(seed, len), 1).await;
            result?;
            assert_eq!(worker.notification_async().await?.value, 1);
            peer.endpoint.start_flush().await?;
            assert_pattern(seed, &remote.start_get(0, vec![0; len]).await.1);
            let old = remote.start_fetch(0, AtomicOp::Swap, 1u32).await?;
            assert_eq!(remote.start_compare_swap(0, 1, old).await?, 1);
            remote.start_masked_fetch_add(0, [0], [0]).await?;
            let send = endpoint.start_send_sync(1, data);
            assert_pattern(
                seed,
                &worker
                    .claim_async(1)
                    .await?
                    .start_recv(vec![0; len])
                    .await
                    .1,
            );
            let (result, data) = send.await;
            result?;
            let send = endpoint.start_stream_send(data);
            assert_pattern(seed, &endpoint.start_stream_recv_all(vec![0; len]).await.1);
            send.await.0?;
            worker.start_flush().await?;
            endpoint.start_close().await
        };
        worker.block_on(program(1)).unwrap();
        peer.barrier();

        // An executor that knows nothing of the worker.
        let (mut future, mut patience) = (std::pin::pin!(program(2)), Patience::new("the future"));
        let result = loop {
            match (0..8)
                .map(|_| {
                    future
                        .as_mut()
                        .poll(&mut Context::from_waker(Waker::noop()))
                })
                .find(Poll::is_ready)
            {
                Some(Poll::Ready(result)) => break result,
                _ => patience.turn(0),
            }
        };
        result.unwrap();
        peer.barrier();
    });
}

/// A buffer that shows when it is dropped, and spoils its bytes then. They stay allocated, so that
/// a write after that shows too.
struct Tracked {
    bytes: Vec<u8>,
    grave: Arc<std::sync::Mutex<Option<Vec<u8>>>>,
}

impl Tracked {
    fn new(bytes: Vec<u8>) -> (Self, Arc<std::sync::Mutex<Option<Vec<u8>>>>) {
        let grave = Arc::default();
        (
            Self {
                bytes,
                grave: Arc::clone(&grave),
            },
            grave,
        )
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        self.bytes.fill(0);
        *self.grave.lock().unwrap() = Some(std::mem::take(&mut self.bytes));
    }
}

// SAFETY: the bytes are on the heap, and change only on drop.
unsafe impl OwnedSource for Tracked {
    fn source(&mut self) -> Source<'_> {
        (&self.bytes).into()
    }
}

// SAFETY: as for `OwnedSource`.
unsafe impl OwnedDestination for Tracked {
    fn destination(&mut self) -> Destination<'_> {
        (&mut self.bytes).into()
    }
}

pub fn a_future_may_be_dropped_at_any_stage(subject: &Subject) {
    subject.in_step(|ours, theirs| {
        let stage = Stage::new(ours, theirs, subject.large());
        let [endpoint, back] = &stage.endpoints;
        let abandon = |start: &dyn Fn(Tracked) -> Request<(), Tracked>, bytes, turns| {
            let (buffer, grave) = Tracked::new(bytes);
            let mut request = start(buffer);
            let ended = stage.advance(&mut request, turns);
            drop(request);
            drive(&stage.workers, "the buffer to be freed", || {
                grave.lock().unwrap().is_some()
            });
            stage.flush();
            let bytes = grave.lock().unwrap().take().unwrap();
            assert!(bytes == vec![0; bytes.len()], "a freed buffer was written");
            ended
        };
        at_every_stage(subject, |len, turns| {
            let seed = (len + turns) as u64;
            let ended = abandon(
                &|data| stage.remote.start_put(0, data),
                pattern(seed, len),
                turns,
            );
            assert_pattern(seed, &read(&stage.region, 0, len));
            ended
        });
        at_every_stage(subject, |len, turns| {
            abandon(
                &|into| stage.remote.start_get(0, into),
                vec![GUARD; len],
                turns,
            )
        });
        at_every_stage(subject, |len, turns| {
            let receive = theirs.start_recv(1, vec![0; len]);
            let ended = abandon(&|data| endpoint.start_send(1, data), pattern(1, len), turns);
            assert_pattern(1, &stage.finish(receive).1);
            ended
        });
        at_every_stage(subject, |len, turns| {
            let receive = back.start_stream_recv_all(vec![0; len]);
            let ended = abandon(
                &|data| endpoint.start_stream_send(data),
                pattern(2, len),
                turns,
            );
            assert_pattern(2, &stage.finish(receive).1);
            ended
        });
        at_every_stage(subject, |len, turns| {
            let (buffer, grave) = Tracked::new(vec![GUARD; len]);
            let mut receive = theirs.start_recv(3, buffer);
            let sends = [
                endpoint.start_send(3, pattern(3, len)),
                endpoint.start_send(3, vec![7]),
            ];
            let ended = stage.advance(&mut receive, turns);
            drop(receive);
            if !ended {
                assert_pattern(3, &stage.finish(theirs.start_recv(3, vec![0; len])).1);
            }
            assert_eq!(stage.finish(theirs.start_recv(3, vec![0])).1, [7]);
            sends
                .into_iter()
                .for_each(|send| stage.finish(send).0.unwrap());
            drive(&stage.workers, "the buffer to be freed", || {
                grave.lock().unwrap().is_some()
            });
            ended
        });
        stage.assert_no_request_is_left();

        let (buffer, grave) = Tracked::new(pattern(4, subject.large()));
        std::mem::forget(stage.remote.start_put(0, buffer));
        stage.flush();
        assert_pattern(4, &stage.region.to_vec());
        assert!(grave.lock().unwrap().is_none());
    });
}

pub fn cancel_gives_the_true_outcome_and_the_buffer_at_any_stage(subject: &Subject) {
    subject.pair(|peer| {
        let (worker, endpoint) = (&peer.worker, &peer.endpoint);
        for (len, turns) in subject
            .sizes()
            .into_iter()
            .flat_map(|len| [0, 1, 3, 10, 100].map(|turns| (len, turns)))
        {
            let take_turns = || (0..turns).for_each(|_| _ = worker.progress());

            // A receive is cancelled and its message stays, or it has the message.
            let send = endpoint.start_send(1, pattern(1, len));
            let receive = worker.start_recv(1, vec![GUARD; len]);
            take_turns();
            let (result, mut buffer) = receive.cancel();
            if let Err(error) = result {
                assert_eq!(error.kind(), ErrorKind::Canceled);
                assert!(buffer == vec![GUARD; len]);
                worker.recv(1, &mut buffer).unwrap();
            }
            assert_pattern(1, &buffer);
            send.wait().0.unwrap();
            peer.barrier();

            // A send is cancelled and never received, or it is received whole.
            let receive = worker.start_recv(2, vec![0; len]);
            let send = endpoint.start_send(2, pattern(2, len));
            take_turns();
            let (result, mut buffer) = send.cancel();
            assert_pattern(2, &buffer);
            buffer.fill(0);
            assert!(
                result
                    .as_ref()
                    .err()
                    .is_none_or(|error| error.kind() == ErrorKind::Canceled)
            );
            endpoint.send(3, &[result.is_ok().into()]).unwrap();
            if worker.start_recv(3, vec![0]).wait().1 == [1] {
                let (result, buffer) = receive.wait_until(Instant::now() + PATIENCE).unwrap();
                assert_eq!(result.unwrap().len, len);
                assert_pattern(2, &buffer);
            } else {
                assert!(receive.cancel().0.is_err());
            }
            peer.barrier();
            assert_eq!(worker.probe(2), None);
            peer.barrier();
        }
    });
}
