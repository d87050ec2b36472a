//! Receives and gets that are dropped, given up or timed out half-way lose nothing and fail nobody.

use crate::peer::{Subject, assert_fails, drive};
use crate::stage::{Stage, at_every_stage};
use rucx_tests::{GUARD, PATIENCE, Rng, assert_pattern, pattern};
use std::time::Duration;
use ucp::{Blocks, ErrorKind, IntoResult, Request, Vectored, Worker};

/// Lets each worker take up to `turns` turns, whether or not anything happens.
fn take_turns(stage: &Stage<'_>, turns: usize) {
    (stage.workers.iter().cycle().take(turns)).for_each(|worker| _ = worker.progress());
}

/// Gives a request up, which must not need its peer unless a device has its buffer.
fn give_up<T, B>(
    subject: &Subject,
    stage: &Stage<'_>,
    mut request: Request<T, B>,
) -> (ucp::Result<T>, B) {
    request.give_up();
    assert!(request.is_done() || subject.is_rdma());
    stage.finish(request)
}

/// Also with a cap that leaves all data at its sender, and without single-copy reads.
fn variants(subject: &Subject) -> [Subject; 3] {
    [
        subject.clone(),
        subject.with("MAX_UNEXPECTED", "1K"),
        subject.unaided(),
    ]
}

pub fn a_receive_that_is_given_up_leaves_its_message_for_the_next(subject: &Subject) {
    for subject in &variants(subject) {
        subject.in_step(|ours, theirs| {
            let stage = Stage::new(ours, theirs, 8);
            at_every_stage(subject, |len, turns| {
                let send = stage.endpoints[0].start_send(1, pattern(1, len));
                let mut first = theirs.start_recv(1, vec![GUARD; len]);
                let ended = stage.advance(&mut first, turns);
                // The message goes straight to a receive that has been posted meanwhile.
                let second = theirs.start_recv(1, Vectored::new(vec![vec![0; 3], vec![0; len]]));
                let (mut info, mut bytes) = give_up(subject, &stage, first);
                if let Err(cause) = &info {
                    assert_eq!(cause.kind(), ErrorKind::Canceled);
                    let pieces;
                    (info, pieces) = stage.finish(second);
                    bytes = pieces.into_inner().concat();
                }
                let info = info.unwrap();
                assert_eq!((info.len, info.peer), (len, ours.address().worker()));
                assert_pattern(1, &bytes[..len]);
                stage.finish(send).0.unwrap();
                ended
            });
            stage.assert_no_request_is_left();
            assert_eq!(theirs.unexpected_bytes(), 0);
        });
    }
}

/// Begins a few receives, lets them run for a while, keeps the oldest if they have ended, and drops
/// the others in any order. `keep` says whether more are to come.
fn drop_at_random<T>(
    (stage, random): (&Stage<'_>, &mut Rng),
    mut begin: impl FnMut(&mut Rng) -> Request<T, Vec<u8>>,
    mut keep: impl FnMut(T, Vec<u8>) -> bool,
) {
    let mut more = true;
    drive(&[], "all to be received", || {
        let mut receives: Vec<_> = (0..random.usize(1..4)).map(|_| begin(random)).collect();
        take_turns(stage, random.usize(..5));
        while random.bool() && receives.first_mut().is_some_and(Request::is_done) {
            let (value, bytes) = receives.remove(0).wait().into_result().unwrap();
            more = keep(value, bytes);
        }
        random.shuffle(&mut receives);
        !more
    });
}

pub fn messages_keep_their_order_however_their_receives_are_dropped(subject: &Subject) {
    for subject in &variants(subject) {
        subject.in_step(|ours, theirs| {
            let (stage, mut random) = (Stage::new(ours, theirs, 8), Rng::with_seed(18));
            let lens: Vec<_> = (0..24)
                .map(|_| subject.sizes()[random.usize(..5)])
                .collect();
            let send = |(number, &len)| stage.endpoints[0].start_send(1, pattern(number, len));
            let (sends, mut next): (Vec<_>, _) = ((0..).zip(&lens).map(send).collect(), 0);
            let begin = |_: &mut Rng| theirs.start_recv(1, vec![0; subject.large()]);
            drop_at_random((&stage, &mut random), begin, |info, bytes| {
                assert_eq!(info.len, lens[next], "message {next}");
                assert_pattern(next as u64, &bytes[..info.len]);
                next += 1;
                next < lens.len()
            });
            sends
                .into_iter()
                .for_each(|send| stage.finish(send).0.unwrap());
            stage.assert_no_request_is_left();
            assert_eq!((theirs.probe(1), theirs.unexpected_bytes()), (None, 0));
        });
    }
}

pub fn a_stream_keeps_its_bytes_however_its_receives_are_dropped(subject: &Subject) {
    for subject in &variants(subject)[..2] {
        subject.in_step(|ours, theirs| {
            let (stage, mut random) = (Stage::new(ours, theirs, 8), Rng::with_seed(19));
            let [writer, reader] = &stage.endpoints;
            let (all, mut read) = (pattern(5, 2 * subject.large()), Vec::new());
            let chunks = all.chunks(subject.large() / 3);
            let sends: Vec<_> = chunks
                .map(|it| writer.start_stream_send(it.to_vec()))
                .collect();
            let (most, left) = (subject.large() / 8, std::cell::Cell::new(all.len()));
            let begin = |random: &mut Rng| match random.usize(1..most) {
                len if len <= left.get() && random.bool() => {
                    reader.start_stream_recv_all(vec![0; len])
                }
                len => reader.start_stream_recv(vec![0; len]),
            };
            drop_at_random((&stage, &mut random), begin, |len, bytes| {
                read.extend_from_slice(&bytes[..len]);
                left.set(all.len() - read.len());
                left.get() > 0
            });
            assert_pattern(5, &read);
            sends
                .into_iter()
                .for_each(|send| stage.finish(send).0.unwrap());
            stage.assert_no_request_is_left();
        });
    }
}

pub fn a_blocking_receive_that_times_out_loses_nothing(subject: &Subject) {
    subject
        .with("MAX_UNEXPECTED", "1K")
        .in_step(|ours, theirs| {
            let (stage, len) = (Stage::new(ours, theirs, 8), subject.large());
            let [writer, reader] = &stage.endpoints;
            let sends = [
                writer.start_send(1, pattern(1, len)),
                writer.start_stream_send(pattern(2, len)),
            ];
            let (mut message, mut stream, mut read) = (vec![0; len], vec![0; len], 0);
            let is_late = |cause: ucp::Error| assert_eq!(cause.kind(), ErrorKind::TimedOut);
            theirs.set_timeout(Some(Duration::ZERO));
            drive(&[ours], "the message", || {
                theirs.recv(1, &mut message).map_err(is_late).is_ok()
            });
            drive(&[ours], "the stream", || {
                read += reader
                    .stream_recv_all(&mut stream[read..])
                    .map_err(is_late)
                    .unwrap_or(0);
                read == len
            });
            theirs.set_timeout(Some(PATIENCE));
            assert_pattern(1, &message);
            assert_pattern(2, &stream);
            sends
                .into_iter()
                .for_each(|send| stage.finish(send).0.unwrap());
        });
}

pub fn a_get_that_is_given_up_frees_its_buffer_and_spares_its_endpoint(subject: &Subject) {
    subject.unaided().in_step(|ours, theirs| {
        let stage = Stage::new(ours, theirs, subject.large());
        stage.region.write(0, &pattern(3, subject.large())).unwrap();
        for in_blocks in [false, true] {
            at_every_stage(subject, |len, turns| {
                let halves =
                    Blocks::new([len / 2..len, 0..len / 2].map(|it| (it.clone(), it))).unwrap();
                let begin = || match in_blocks {
                    true => stage.remote.start_get_blocks(&halves, vec![0; len]),
                    false => stage.remote.start_get(0, vec![0; len]),
                };
                let mut get = begin();
                let ended = stage.advance(&mut get, turns);
                let (result, mut bytes) = give_up(subject, &stage, get);
                match result {
                    Ok(()) => assert_pattern(3, &bytes),
                    failed => assert_fails(failed, ErrorKind::Canceled),
                }
                bytes.fill(GUARD);
                assert_pattern(3, &stage.finish(begin()).into_result().unwrap().1);
                stage.flush();
                assert!(
                    bytes == vec![GUARD; len],
                    "a buffer was written after its end"
                );
                ended
            });
        }
        stage.assert_no_request_is_left();
    });
}

#[test]
fn a_claimed_message_comes_back_ahead_of_a_deep_backlog() {
    let worker: Worker = ucp::Context::new().unwrap().worker().unwrap();
    let endpoint = worker.connect(worker.address()).unwrap();
    (0..100u8).for_each(|number| endpoint.send(u64::from(number / 2), &[number]).unwrap());
    drop(worker.claim(49).unwrap().start_recv(vec![0]));
    drop(worker.start_recv(30, vec![0]));
    for number in (0..50).rev().flat_map(|tag| [2 * tag, 2 * tag + 1]) {
        assert_eq!(
            worker.start_recv(u64::from(number / 2), vec![0]).wait().1,
            [number]
        );
    }
}

#[test]
fn a_later_write_neither_passes_an_abandoned_pull_nor_hides_its_failure() {
    const LEN: usize = 32 << 20;
    let subject = Subject::new("shm", rucx_tests::Layout::Processes);
    subject
        .with("MAX_UNEXPECTED", "64K")
        .in_step(|ours, theirs| {
            for fails in [false, true] {
                let (stage, all) = (Stage::new(ours, theirs, 8), pattern(7, LEN + 8));
                let [writer, reader] = &stage.endpoints;
                let large = writer.start_stream_send(all[..LEN].to_vec());
                drive(&stage.workers, "its envelope", || {
                    reader.stream_waiting() == LEN
                });
                // What is left of the bytes that came at once is taken by the receive that is dropped.
                let mut read = Vec::new();
                while theirs.unexpected_bytes() > 40 << 10 {
                    read.extend(reader.start_stream_recv_all(vec![0; 1000]).wait().1);
                }
                drop(reader.start_stream_recv_all(vec![0; LEN - read.len()]));
                let (kept, small) = (
                    reader.stream_waiting(),
                    writer.start_stream_send(all[LEN..].to_vec()),
                );
                drive(&stage.workers, "the later write", || {
                    reader.stream_waiting() > kept
                });
                assert_eq!(
                    reader.stream_waiting(),
                    kept + 8,
                    "the pull has ended too soon"
                );
                if fails {
                    writer.clone().force_close();
                    drive(&stage.workers, "the failure", || reader.check().is_err());
                }
                let wanted = if fails { kept } else { LEN + 8 - read.len() };
                read.extend(
                    stage
                        .finish(reader.start_stream_recv_all(vec![0; wanted]))
                        .into_result()
                        .unwrap()
                        .1,
                );
                assert!(all.starts_with(&read));
                assert!(!fails || reader.stream_recv(&mut [0; 8]).is_err());
                drop((stage.finish(large), stage.finish(small)));
            }
        });
}
