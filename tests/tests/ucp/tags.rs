//! Tagged messages: matching, synchronous sends, probes, truncation, lists and callbacks.

use crate::peer::{Peer, Subject, assert_fails};
use crate::rma::{gathered, scattered};
use rucx_tests::{GUARD, Guarded, Rng, assert_pattern, assert_same, pattern};
use std::collections::VecDeque;
use std::time::Instant;
use ucp::{
    Destination, Error, ErrorKind, Pack, Packed, Request, Result, Source, TagInfo, TagMatch, Unpack,
};

/// No receive of the model takes it.
const MARKER: u64 = 1 << 40;

/// Lets the target go on only once all that the initiator has sent is there, or its envelope.
pub fn catch_up(peer: &Peer<'_>) {
    let marker = peer
        .is_initiator()
        .then(|| peer.endpoint.start_send(MARKER, Vec::new()));
    if peer.is_target() {
        peer.worker.recv(MARKER, &mut []).unwrap();
    }
    marker.into_iter().for_each(|send| send.wait().0.unwrap());
}

#[derive(Clone, Copy)]
struct Sent {
    tag: u64,
    len: usize,
    seed: u64,
}

struct Posted {
    tag: u64,
    mask: u64,
    request: Request<TagInfo, Vec<u8>>,
}

/// Matching in its plainest form. With one sender, its result does not depend on whether a
/// message or its receive comes first.
#[derive(Default)]
struct Model {
    waiting: VecDeque<Sent>,
    posted: VecDeque<Posted>,
    matched: Vec<(Posted, Sent)>,
}

impl Model {
    fn first(&self, tag: u64, mask: u64) -> Option<usize> {
        self.waiting
            .iter()
            .position(|sent| (sent.tag ^ tag) & mask == 0)
    }

    fn arrive(&mut self, sent: Sent) {
        match self
            .posted
            .iter()
            .position(|posted| (sent.tag ^ posted.tag) & posted.mask == 0)
        {
            Some(index) => self
                .matched
                .push((self.posted.remove(index).unwrap(), sent)),
            None => self.waiting.push_back(sent),
        }
    }

    fn post(&mut self, peer: &Peer<'_>, tag: u64, mask: u64) {
        let request = peer
            .worker
            .start_recv(TagMatch::masked(tag, mask), vec![0; peer.subject.large()]);
        let posted = Posted { tag, mask, request };
        match self.first(tag, mask) {
            Some(index) => self
                .matched
                .push((posted, self.waiting.remove(index).unwrap())),
            None => self.posted.push_back(posted),
        }
    }

    fn check(&mut self) {
        for (posted, sent) in self.matched.drain(..) {
            let (info, buffer) = posted.request.wait();
            assert_eq!(
                info.map(|info| (info.tag, info.len)).unwrap(),
                (sent.tag, sent.len)
            );
            assert_pattern(sent.seed, &buffer[..sent.len]);
        }
        assert!(
            self.posted
                .iter_mut()
                .all(|posted| !posted.request.is_done())
        );
    }
}

pub fn check_matching(peer: &Peer<'_>, rounds: usize) {
    let (mut dice, mut model, mut sends) = (Rng::with_seed(7), Model::default(), Vec::new());
    let random_tag = |dice: &mut Rng| dice.u64(..4) | dice.u64(..3) << 62;
    let random_mask =
        |dice: &mut Rng| [u64::MAX, u64::MAX, u64::MAX, 3, 1, 3 << 62, 0][dice.usize(..7)] | MARKER;
    for round in 0..rounds {
        // Some rounds have mostly sends and some mostly receives, so that both queues grow long.
        let sending = [50, 90, 10, 10, 90][round % 5];
        for _ in 0..30 {
            let (tag, mask, seed) = (random_tag(&mut dice), random_mask(&mut dice), dice.u64(..));
            let len = peer.subject.sizes()[[0, 1, 1, 1, 1, 2, 2, 2, 3, 3, 4][dice.usize(..11)]];
            let (send, sync) = (dice.u8(..100) < sending, dice.u8(..8) == 0);
            if send && peer.is_initiator() {
                sends.push(match sync {
                    true => peer.endpoint.start_send_sync(tag, pattern(seed, len)),
                    false => peer.endpoint.start_send(tag, pattern(seed, len)),
                });
            }
            match (peer.is_target(), send) {
                (true, true) => model.arrive(Sent { tag, len, seed }),
                (true, false) => model.post(peer, tag, mask),
                (false, _) => {}
            }
            (0..dice.u8(..3)).for_each(|_| _ = peer.worker.progress());
        }
        catch_up(peer);
        let (tag, mask, pick) = (
            random_tag(&mut dice),
            random_mask(&mut dice),
            dice.usize(..100),
        );
        model.check();
        if peer.is_target() {
            let expected = model.first(tag, mask).map(|index| model.waiting[index]);
            let found = peer.worker.probe(TagMatch::masked(tag, mask));
            assert_eq!(
                found.map(|info| (info.tag, info.len)),
                expected.map(|sent| (sent.tag, sent.len))
            );
        }
        if let Some(posted) = model.posted.remove(pick % model.posted.len().max(1)) {
            assert_fails(posted.request.cancel().0, ErrorKind::Canceled);
        }
        peer.barrier();
    }
    while !model.waiting.is_empty() {
        model.post(peer, 0, MARKER);
    }
    model.check();
    sends.into_iter().for_each(|send| send.wait().0.unwrap());
}

pub fn matching_follows_a_plain_model_under_random_orders(subject: &Subject) {
    subject.pair(|peer| check_matching(peer, subject.layout.scaled(40)));
}

/// A search through all that wait would take minutes, and miss the test's deadline.
pub fn exact_tags_are_found_among_100_000(subject: &Subject) {
    subject.pair(|peer| {
        let (tags, worker) = (0..100_000u64, &peer.worker);
        let send = |tag: u64| peer.endpoint.send(tag, &tag.to_ne_bytes()).unwrap();
        let receives: Vec<_> = tags
            .clone()
            .map(|tag| worker.start_recv(tag, vec![0; 8]))
            .collect();
        tags.clone().rev().for_each(send);
        for (tag, receive) in tags.clone().zip(receives) {
            assert_eq!(receive.wait().1, tag.to_ne_bytes());
        }
        tags.clone().for_each(send);
        catch_up(peer);
        for tag in tags.rev() {
            assert_eq!(
                worker.start_recv(tag, vec![0; 8]).wait().1,
                tag.to_ne_bytes()
            );
        }
        assert_eq!(worker.unexpected_bytes(), 0);
    });
}

pub fn a_synchronous_send_waits_for_its_receive(subject: &Subject) {
    subject.pair(|peer| {
        for len in subject.sizes() {
            let mut send = peer
                .is_initiator()
                .then(|| peer.endpoint.start_send_sync(1, pattern(1, len)));
            catch_up(peer);
            peer.endpoint.flush().unwrap();
            peer.barrier();
            assert!(
                send.as_mut().is_none_or(|send| !send.is_done()),
                "{len} bytes"
            );
            peer.barrier();
            if peer.is_target() {
                assert_pattern(1, &peer.worker.start_recv(1, vec![0; len]).wait().1);
            }
            send.into_iter().for_each(|send| send.wait().0.unwrap());
        }
    });
}

pub fn a_claimed_message_is_hidden_from_other_receives(subject: &Subject) {
    subject.pair(|peer| {
        for len in subject.sizes() {
            let start = |seed| peer.endpoint.start_send_sync(5, pattern(seed, len));
            let sends: Vec<_> = (0..3).filter(|_| peer.is_initiator()).map(start).collect();
            if peer.is_target() {
                let (first, second) = (
                    peer.worker.claim(5).unwrap(),
                    peer.worker.claim(TagMatch::ANY).unwrap(),
                );
                assert_eq!((first.info().tag, first.info().len), (5, len));
                let mut into = Guarded::new(len, 0);
                peer.worker.recv(5, &mut into[..]).unwrap();
                assert_pattern(2, &into);
                assert!(peer.worker.probe(5).is_none() && peer.worker.try_claim(5).is_none());
                assert_eq!(second.recv(&mut into[..]).unwrap().len, len);
                assert_pattern(1, &into);
                // Its sender must complete although the message is thrown away.
                drop(first);
            }
            sends.into_iter().for_each(|send| send.wait().0.unwrap());
            peer.barrier();
        }
        assert_eq!(peer.worker.unexpected_bytes(), 0);
    });
}

/// Sends with `send`, and has `receive` run either before the message is there or after.
fn exchange(
    peer: &Peer<'_>,
    early: bool,
    source: Source<'_>,
    into: Destination<'_>,
) -> [Result<()>; 2] {
    let mut received = Ok(());
    let sent = peer.worker.scope(|scope| {
        let mut into = Some(into).filter(|_| peer.is_target());
        let posted = into.take_if(|_| early).map(|into| scope.recv(1, into));
        peer.barrier();
        let started = if peer.is_initiator() {
            scope.send(&peer.endpoint, 1, source)
        } else {
            Ok(())
        };
        catch_up(peer);
        if let Some(ticket) = posted.or_else(|| Some(scope.recv(1, into?))) {
            received = ticket.and_then(|ticket| ticket.wait()).map(drop);
        }
        started
    });
    [sent, received]
}

fn orders(subject: &Subject) -> impl Iterator<Item = (usize, bool)> {
    let sizes = subject.sizes().into_iter();
    sizes.flat_map(|len| [(len, true), (len, false)])
}

pub fn truncation_is_an_error_that_overruns_nothing(subject: &Subject) {
    subject.pair(|peer| {
        for (len, early) in orders(subject).filter(|order| order.0 > 0) {
            for room in [0, 1, len - 1, len + 1] {
                let (data, mut into) = (pattern(room as u64, len), Guarded::new(room, 1));
                let [sent, received] =
                    exchange(peer, early, (&data).into(), (&mut into[..]).into());
                sent.unwrap();
                if peer.is_target() {
                    let failure = received.err().map(|error| error.kind());
                    assert_eq!(failure, (room < len).then_some(ErrorKind::Truncated));
                    assert_same(&into, &[&data[..], &[GUARD]].concat()[..room]);
                }
            }
        }
    });
}

/// Packs its bytes in uneven pieces, or unpacks onto their end, until it reaches `fails_at`.
pub struct Codec {
    pub bytes: Vec<u8>,
    pub len: usize,
    pub fails_at: usize,
}

impl Codec {
    pub fn packing(len: usize) -> Self {
        Self {
            bytes: pattern(1, len),
            len,
            fails_at: usize::MAX,
        }
    }

    pub fn unpacking(len: usize) -> Self {
        Self {
            bytes: Vec::new(),
            len,
            fails_at: usize::MAX,
        }
    }

    fn reach(&self, end: usize) -> Result<()> {
        if end > self.fails_at {
            Err(Error::new(ErrorKind::Io, "the callback failed"))
        } else {
            Ok(())
        }
    }
}

impl Pack for Codec {
    fn packed_len(&self) -> usize {
        self.len
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<usize> {
        let len = (out.len() - out.len() / (offset % 3 + 2) * (offset % 2)).min(offset * 7 + 3);
        out[..len].copy_from_slice(&self.bytes[offset..][..len]);
        self.reach(offset + len).map(|()| len)
    }
}

impl Unpack for Codec {
    fn capacity(&self) -> usize {
        self.len
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        assert_eq!(offset, self.bytes.len());
        self.bytes.extend_from_slice(bytes);
        self.reach(self.bytes.len())
    }
}

pub fn lists_and_callbacks_carry_messages(subject: &Subject) {
    subject.pair(|peer| {
        for ((len, early), form) in
            orders(subject).flat_map(|order| [0, 1, 2].map(|form| (order, form)))
        {
            let (data, mut packer, mut unpacker) =
                (pattern(1, len), Codec::packing(len), Codec::unpacking(len));
            let list = gathered(&data);
            let run = |source, into: Destination<'_>| {
                exchange(peer, early, source, into).map(Result::unwrap)
            };
            let found = match form {
                0 => scattered(len, |into| _ = run(list[..].into(), into.into())),
                1 => scattered(len, |into| {
                    _ = run(Source::packed(&mut packer), into.into())
                }),
                _ => {
                    run((&data).into(), Destination::unpacked(&mut unpacker));
                    unpacker.bytes
                }
            };
            if peer.is_target() {
                assert_same(&found, &data);
            }
        }
        let len = subject.large();
        let send = peer
            .endpoint
            .start_send(2, Packed::new(Codec::packing(len)));
        let (received, unpacker) = peer
            .worker
            .start_recv(2, Packed::new(Codec::unpacking(len)))
            .wait();
        assert_eq!((received.unwrap().len, send.wait().0.unwrap()), (len, ()));
        assert_pattern(1, &unpacker.into_inner().bytes);
    });
}

pub fn a_failing_callback_fails_only_its_message(subject: &Subject) {
    subject.pair(|peer| {
        for (len, early) in orders(subject).filter(|order| order.0 > 0) {
            let (data, mut unpacker) = (
                pattern(1, len),
                Codec {
                    fails_at: len / 2,
                    ..Codec::unpacking(len)
                },
            );
            let [sent, received] = exchange(
                peer,
                early,
                (&data).into(),
                Destination::unpacked(&mut unpacker),
            );
            sent.unwrap();
            assert_eq!(
                received.err().map(|error| error.kind()),
                peer.is_target().then_some(ErrorKind::Io)
            );

            // The first few bytes do leave, so a receive that is there has matched.
            let receive = peer
                .is_target()
                .then(|| peer.worker.start_recv(3, vec![0; len]));
            peer.barrier();
            if peer.is_initiator() {
                let mut packer = Codec {
                    fails_at: len - 1,
                    ..Codec::packing(len)
                };
                assert_fails(
                    peer.endpoint.send(3, Source::packed(&mut packer)),
                    ErrorKind::Io,
                );
            }
            receive
                .into_iter()
                .for_each(|receive| assert_fails(receive.wait().0, ErrorKind::Canceled));
        }
        peer.barrier();
        assert_eq!(peer.worker.unexpected_bytes(), 0);
    });
}

/// Borrowed receives start with no request, and get one whenever anything unusual happens.
pub fn borrowed_receives_end_once_however_they_are_left(subject: &Subject) {
    const MANY: usize = 100;
    subject.pair(|peer| {
        for order in [[0, 1, 2, 3], [3, 1, 0, 2]] {
            let (mut few, mut many) = ([[0; 8]; 5], [[0; 8]; MANY]);
            let send = || {
                peer.barrier();
                let tags = order.into_iter().chain([9; MANY]).enumerate();
                for (seed, tag) in tags.filter(|_| peer.is_initiator()) {
                    let data = pattern(seed as u64, 8 + usize::from(tag == 3));
                    peer.endpoint.send(tag, &data).unwrap();
                }
            };
            if !peer.is_target() {
                send();
                continue;
            }
            // Neither an early return nor a deadline leaves a receive behind to take a message.
            let worker = &peer.worker;
            let left = worker.scope(|scope| {
                drop(scope.recv(TagMatch::ANY, &mut few[4])?);
                Err::<(), _>(Error::new(ErrorKind::Io, "early"))
            });
            assert_fails(left, ErrorKind::Io);
            let soon = Instant::now();
            let late = worker.scope_until(soon, |scope| scope.recv(0, &mut few[4])?.wait());
            assert_fails(late, ErrorKind::TimedOut);
            worker
                .scope(|scope| {
                    let [a, b, c, d, e] = &mut few;
                    assert_fails(scope.recv(0, e)?.cancel(), ErrorKind::Canceled);
                    let (a, b, d) = (scope.recv(0, a)?, scope.recv(1, b)?, scope.recv(3, d)?);
                    drop(scope.recv(2, c)?);
                    assert!(!a.is_done());
                    send();
                    peer.until("the message", || b.is_done());
                    assert_eq!((b.cancel()?.tag, a.wait()?.len), (1, 8));
                    assert_fails(d.wait(), ErrorKind::Truncated);
                    many.iter_mut()
                        .try_for_each(|into| scope.recv(9, into).map(drop))
                })
                .unwrap();
            for (seed, tag) in order.into_iter().enumerate() {
                assert_pattern(seed as u64, &few[tag as usize]);
            }
            (4..)
                .zip(&many)
                .for_each(|(seed, bytes)| assert_pattern(seed, bytes));
            assert_eq!(few[4], [0; 8]);
        }
    });
}
