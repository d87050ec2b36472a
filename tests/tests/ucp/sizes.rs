//! Every threshold and fragment boundary, plus and minus one. Guard bytes show that nothing else
//! changed, and counters which protocol ran.

use crate::peer::{MEMORIES, Peer, Subject, read};
use rucx_tests::{GUARD, Guarded, assert_pattern, assert_same, pattern};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use ucp::Protocol::{Bcopy, Rendezvous, Short, Zcopy};
use ucp::{Choice, Count, Memory, Operation, Protocol};

const MARGIN: usize = 67;

/// The sizes around each change of protocol, and around the ends of the first fragments after it.
fn edges(peer: &Peer<'_>, operation: Operation, memory: Memory) -> BTreeSet<usize> {
    let (plan, large) = (peer.plan(), peer.subject.large());
    let mut edges = vec![large - 1, plan.caps().send.bcopy, plan.caps().pipeline];
    for (range, _) in plan.ranges(operation, memory) {
        let start = *range.start();
        edges.push(start);
        for len in [start.max(1), large.min(*range.end())] {
            let fragment = plan.choose(operation, memory, len).fragment.clamp(1, large);
            let first = len.next_multiple_of(fragment);
            edges.extend(
                [first, first + fragment]
                    .into_iter()
                    .filter(|&edge| edge < large),
            );
        }
    }
    edges.retain(|&edge| edge < large);
    let around = |edge: usize| edge.saturating_sub(1)..=edge + 1;
    edges.into_iter().flat_map(around).collect()
}

/// The protocols that each lane must use by default, from small to large.
fn expected(peer: &Peer<'_>, operation: Operation, memory: Memory) -> Vec<Protocol> {
    let subject = peer.subject;
    let lent = peer.context.registration_cache().is_ok() && operation != Operation::Stream;
    let by_frames = matches!(subject.lane, "tcp" | "tiny");
    let mapped = matches!(subject.lane, "self" | "shm") && memory == Memory::Library;
    let access = matches!(operation, Operation::Put | Operation::Get);
    let protocols = [
        // The three words of a put's header leave the test lane's short frame no room.
        (
            Short,
            operation != Operation::Get && !(access && subject.lane == "tiny"),
        ),
        (Bcopy, true),
        (
            Zcopy,
            by_frames || lent || (access && (mapped || subject.is_rdma())),
        ),
        (Rendezvous, !access && operation != Operation::Stream),
    ];
    let used = protocols.into_iter().filter(|protocol| protocol.1);
    used.map(|protocol| protocol.0).collect()
}

#[track_caller]
fn check(len: usize, choice: Choice, (protocol, count): (Protocol, Count)) -> Protocol {
    let facts = format!("{len} bytes: {choice:?}, but {protocol} {count:?}");
    assert_eq!(protocol, choice.protocol, "{facts}");
    assert_eq!((count.operations, count.bytes), (1, len as u64), "{facts}");
    let fragments = len.div_ceil(choice.fragment.max(1)) as u64;
    match protocol {
        // The receiver's device may do the work of a rendezvous.
        _ if len == 0 || protocol == Rendezvous => {}
        // A lane may take less of a zcopy frame than it is offered.
        Zcopy => assert!(count.fragments >= fragments, "{facts}"),
        _ => assert_eq!(count.fragments, fragments, "{facts}"),
    }
    protocol
}

/// Puts each size and checks it, and returns the protocols.
pub fn put_each(peer: &Peer<'_>, memory: Memory, sizes: &BTreeSet<usize>) -> Vec<Protocol> {
    let (region, remote) = peer.window(
        memory,
        sizes.iter().map(|len| len + MARGIN).sum::<usize>() + MARGIN,
    );
    let (mut protocols, mut model) = (Vec::new(), vec![GUARD; MARGIN]);
    for &len in sizes {
        let data = pattern(len as u64, len);
        if peer.is_initiator() {
            // A blocking put would be copied where it fits one of a device's frames.
            let put = || {
                remote
                    .start_put(model.len(), data.clone())
                    .wait()
                    .0
                    .unwrap()
            };
            let counted = peer.counted(Operation::Put, put);
            protocols.push(check(
                len,
                remote.choice(Operation::Put, len).unwrap(),
                counted,
            ));
        }
        model.extend_from_slice(&data);
        model.extend([GUARD; MARGIN]);
    }
    peer.endpoint.flush().unwrap();
    peer.barrier();
    if peer.is_target() {
        assert_same(&region.to_vec(), &model);
    }
    protocols
}

pub fn get_each(peer: &Peer<'_>, memory: Memory, sizes: &BTreeSet<usize>) -> Vec<Protocol> {
    let size = sizes.last().unwrap() + MARGIN;
    let (region, remote) = peer.window(memory, size);
    let (mut protocols, model) = (Vec::new(), pattern(1, size));
    region.write(0, &model).unwrap();
    peer.barrier();
    for &len in sizes.iter().filter(|_| peer.is_initiator()) {
        let (mut into, offset) = (Guarded::new(len, len % 7), len % MARGIN);
        let counted = peer.counted(Operation::Get, || {
            remote.get(offset, &mut into[..]).unwrap()
        });
        assert_same(&into, &model[offset..][..len]);
        protocols.push(check(
            len,
            remote.choice(Operation::Get, len).unwrap(),
            counted,
        ));
    }
    peer.barrier();
    assert_same(&read(&region, 0, size), &model);
    protocols
}

/// Sends each size as a tagged message, an active message or a write to the stream.
pub fn send_each(peer: &Peer<'_>, operation: Operation, sizes: &BTreeSet<usize>) -> Vec<Protocol> {
    let (worker, endpoint, mut protocols) = (&peer.worker, &peer.endpoint, Vec::new());
    let inbox = Rc::new(RefCell::new(Vec::new()));
    let handed = inbox.clone();
    let keep = move |message: &mut ucp::Message<'_>| handed.borrow_mut().push(message.take_data());
    worker.on_message(1, keep).unwrap();
    peer.barrier();
    for &len in sizes {
        let (tag, mut into) = (len as u64, Guarded::new(len, len % 7));
        let mut transfer = || {
            let data = pattern(tag, len);
            let sending = peer.is_initiator().then(|| match operation {
                Operation::Tag => endpoint.start_send(tag, data),
                Operation::Stream => endpoint.start_stream_send(data),
                _ => endpoint.start_send_am(1, data),
            });
            if peer.is_target() {
                let received = match operation {
                    Operation::Tag => worker.recv(tag, &mut into[..]).unwrap().len,
                    Operation::Stream => endpoint.stream_recv_all(&mut into[..]).unwrap(),
                    _ => {
                        peer.until("a message", || !inbox.borrow().is_empty());
                        into.copy_from_slice(&inbox.borrow_mut().remove(0));
                        len
                    }
                };
                assert_eq!(received, len);
                assert_pattern(tag, &into);
            }
            sending.into_iter().for_each(|send| send.wait().0.unwrap());
        };
        if peer.is_initiator() {
            let (protocol, mut count) = peer.counted(operation, transfer);
            let choice = endpoint.choice(operation, len).unwrap();
            if operation == Operation::Stream && len > choice.fragment.min(4096) {
                // A stream's fragments are also cut to the credit that is left.
                count.fragments = count.fragments.min(len.div_ceil(choice.fragment) as u64);
            }
            protocols.push(check(len, choice, (protocol, count)));
        } else {
            transfer();
        }
    }
    protocols
}

fn sweep(
    peer: &Peer<'_>,
    operation: Operation,
    memory: Memory,
    sizes: &BTreeSet<usize>,
) -> Vec<Protocol> {
    match operation {
        Operation::Put => put_each(peer, memory, sizes),
        Operation::Get => get_each(peer, memory, sizes),
        _ => send_each(peer, operation, sizes),
    }
}

fn sweep_edges(subject: &Subject, cases: &[(Operation, Memory)]) {
    subject.pair(|peer| {
        for &(operation, memory) in cases {
            let mut protocols = sweep(peer, operation, memory, &edges(peer, operation, memory));
            protocols.dedup();
            if peer.is_initiator() {
                let expected = expected(peer, operation, memory);
                assert_eq!(protocols, expected, "{operation} on {memory} memory");
            }
        }
    });
}

pub fn puts_are_exact_at_every_threshold_and_fragment_boundary(subject: &Subject) {
    sweep_edges(subject, &MEMORIES.map(|memory| (Operation::Put, memory)));
}

pub fn gets_are_exact_at_every_threshold_and_fragment_boundary(subject: &Subject) {
    // Whether a get is a single-copy read depends on what its target is doing.
    let subject = &subject.with("SINGLE_COPY", "n");
    sweep_edges(subject, &MEMORIES.map(|memory| (Operation::Get, memory)));
}

pub fn messages_are_exact_at_every_threshold_and_fragment_boundary(subject: &Subject) {
    let operations = [Operation::Tag, Operation::ActiveMessage, Operation::Stream];
    sweep_edges(
        subject,
        &operations.map(|operation| (operation, Memory::User)),
    );
}

pub fn thresholds_follow_their_settings(subject: &Subject) {
    let tuned = subject
        .with("UCX_SINGLE_COPY", "n")
        .with("UCX_BCOPY_THRESH", 4)
        .with("UCX_ZCOPY_THRESH", "1k");
    tuned.with("UCX_RNDV_THRESH", "2 KB").pair(|peer| {
        let sizes = BTreeSet::from([3, 4, 1023, 1024, 2047, 2048]);
        let operations = [Operation::Put, Operation::Get, Operation::Tag];
        for (operation, memory) in operations
            .into_iter()
            .flat_map(|op| MEMORIES.map(|memory| (op, memory)))
        {
            let offered = expected(peer, operation, memory);
            let or = |wanted, other| {
                if offered.contains(&wanted) {
                    wanted
                } else {
                    other
                }
            };
            let (small, large) = (or(Short, Bcopy), or(Zcopy, Bcopy));
            let protocols = sweep(peer, operation, memory, &sizes);
            let expected = [small, Bcopy, Bcopy, large, large, or(Rendezvous, large)];
            assert!(
                !peer.is_initiator() || protocols == expected,
                "{operation}: {protocols:?}"
            );
        }
    });
}
