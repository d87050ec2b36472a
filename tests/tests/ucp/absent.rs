//! A worker whose owner makes no call. The ranks' own barriers make no progress.

use crate::peer::{MEMORIES, Peer, Subject, addresses, guarded, worker};
use rucx_tests::{Layout, Rank, assert_pattern, forbid, pattern};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::thread::ThreadId;
use std::time::{Duration, Instant};
use ucp::{AtomicOp, Endpoint, Memory, Operation, OwnedSource, Pack, Packed, Protocol};
use ucp::{RegionOptions, Source, Unpack};

/// Rank 1 has a worker that only posts receives, and one that only posts sends.
fn be_absent(subject: &Subject, rank: &Rank) {
    let (context, sizes) = (subject.context(1), subject.sizes());
    let [receiver, sender] = [(); 2].map(|()| worker(&context));
    let [theirs, _] = [&receiver, &sender].map(|it| addresses(rank, it.address()).remove(0));
    let mut regions = Vec::new();
    for memory in MEMORIES {
        for &mode in subject.atomic_modes() {
            let options = RegionOptions::default().atomics(mode);
            regions.push(guarded(&context, memory, subject.large(), options));
            rank.send(0, &regions.last().unwrap().key());
        }
    }
    let endpoint = sender.connect(&theirs).unwrap();
    let receives = [sizes, sizes].concat().into_iter();
    let receives: Vec<_> = receives
        .map(|len| receiver.start_recv(1, vec![0; len]))
        .collect();
    let sends = sizes.map(|len| endpoint.start_send(2, pattern(2, len)));
    let written = endpoint.start_stream_send(pattern(3, subject.large()));
    let read = endpoint.start_stream_recv_all(vec![0; subject.large()]);
    rank.barrier();
    rank.barrier();

    for region in &regions {
        assert_pattern(subject.large() as u64, &region.to_vec());
        assert_eq!(receiver.notification().unwrap().value, 7);
    }
    for (outcome, bytes) in receives.into_iter().map(|receive| receive.wait()) {
        assert_eq!(outcome.unwrap().len, bytes.len());
        assert_pattern(1, &bytes);
    }
    for send in sends.into_iter().chain([written]) {
        send.wait().0.unwrap();
    }
    assert_pattern(4, &read.wait().1);
    rank.barrier_with(|| receiver.progress() + sender.progress());
}

fn access(subject: &Subject, endpoint: &Endpoint, key: &[u8]) {
    let remote = endpoint.unpack(key).unwrap();
    remote.put_notify(0, &[0; 8], 7).unwrap();
    endpoint.fence().unwrap();
    remote.apply(0, AtomicOp::Add, 5u64).unwrap();
    endpoint.fence().unwrap();
    assert_eq!(remote.fetch(0, AtomicOp::Add, 1u64).unwrap(), 5);
    assert_eq!(remote.compare_swap(0, 6u64, 9).unwrap(), 6);
    for len in subject.sizes() {
        let (seed, mut bytes) = (len as u64, vec![0; len]);
        remote.put(0, &pattern(seed, len)).unwrap();
        endpoint.flush().unwrap();
        remote.get(0, &mut bytes).unwrap();
        assert_pattern(seed, &bytes);
    }
}

/// Rank 0 connects, does every operation and closes. It returns how many were single-copy reads.
fn do_everything(subject: &Subject, rank: &Rank) -> u64 {
    let worker = worker(&subject.context(0));
    let [receiver, sender] = [(); 2].map(|()| addresses(rank, worker.address()).remove(1));
    let keys = (0..MEMORIES.len() * subject.atomic_modes().len()).map(|_| rank.recv(1));
    let keys: Vec<_> = keys.collect();
    rank.barrier();
    let endpoint = worker.connect(&receiver).unwrap();
    keys.iter().for_each(|key| access(subject, &endpoint, key));
    for len in subject.sizes() {
        endpoint.send(1, &pattern(1, len)).unwrap();
    }
    for len in subject.sizes() {
        endpoint.send_sync(1, &pattern(1, len)).unwrap();
        let (outcome, bytes) = worker.start_recv(2, vec![0; len]).wait();
        assert_eq!(outcome.unwrap().len, len);
        assert_pattern(2, &bytes);
    }
    let (stream, mut bytes) = (worker.connect(&sender).unwrap(), vec![0; subject.large()]);
    stream.stream_recv_all(&mut bytes).unwrap();
    assert_pattern(3, &bytes);
    stream.stream_send(&pattern(4, bytes.len())).unwrap();
    stream.close().and(endpoint.close()).unwrap();
    rank.barrier();
    rank.barrier_with(|| worker.progress());
    let reads = worker.counters().get(Operation::Get, Protocol::SingleCopy);
    reads.operations
}

/// Each rank first calls `prepare`, which says whether it is to make single-copy reads.
fn against_an_absent_target(subject: &Subject, prepare: impl Fn() -> bool + Sync) {
    subject
        .layout
        .ranks(2)
        .run(|rank| match (prepare(), rank.id()) {
            (single_copy, 0) => assert_eq!(do_everything(subject, rank) > 0, single_copy),
            _ => be_absent(subject, rank),
        });
}

pub fn a_target_that_never_calls_serves_every_operation(subject: &Subject) {
    against_an_absent_target(subject, || {
        subject.lane == "shm" && uct::check_single_copy().is_ok()
    });
}

pub fn a_target_that_never_calls_needs_no_single_copy(subject: &Subject) {
    against_an_absent_target(&subject.with("SINGLE_COPY", "n"), || false);
}

#[test]
fn where_the_system_forbids_single_copy_the_helper_serves() {
    for errno in [libc::EPERM, libc::ENOSYS] {
        against_an_absent_target(&Subject::new("shm", Layout::Processes), || {
            forbid(&[libc::SYS_process_vm_readv], errno);
            false
        });
    }
}

/// Which of the user's functions have run, and on which thread.
#[derive(Default)]
struct Log(Mutex<Vec<(&'static str, ThreadId)>>);

impl Log {
    fn note(&self, what: &'static str) {
        let entry = (what, std::thread::current().id());
        self.0.lock().unwrap().push(entry);
    }

    fn take(&self) -> Vec<(&'static str, ThreadId)> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

impl Wake for Log {
    fn wake(self: Arc<Self>) {
        self.note("waker");
    }
}

/// Bytes that note every use.
struct Spy(Vec<u8>, Arc<Log>);

impl Pack for Spy {
    fn packed_len(&self) -> usize {
        self.0.len()
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> ucp::Result<usize> {
        self.1.note("pack");
        let len = out.len().min(self.0.len() - offset);
        out[..len].copy_from_slice(&self.0[offset..][..len]);
        Ok(len)
    }
}

impl Unpack for Spy {
    fn capacity(&self) -> usize {
        self.0.len()
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> ucp::Result<()> {
        self.1.note("unpack");
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }
}

// SAFETY: the bytes are on the heap, and nothing else reaches them.
unsafe impl OwnedSource for Spy {
    fn source(&mut self) -> Source<'_> {
        (&self.0).into()
    }
}

impl Drop for Spy {
    fn drop(&mut self) {
        self.1.note("destructor");
    }
}

/// The target's part: it leaves work of every kind that ends in a function of its own.
fn leave_user_code(peer: &Peer<'_>, mortal: &Endpoint) {
    let (worker, log, large) = (&peer.worker, Arc::new(Log::default()), peer.subject.large());
    let spy = |bytes| Spy(bytes, log.clone());
    let (handled, failed) = (log.clone(), log.clone());
    worker
        .on_message(1, move |_| handled.note("handler"))
        .unwrap();
    mortal.on_failure(move |_| failed.note("failure")).unwrap();
    let unpacked = [5, large].map(|len| worker.start_recv(1, Packed::new(spy(vec![0; len]))));
    let packed = peer
        .endpoint
        .start_send(2, Packed::new(spy(pattern(2, large))));
    drop(peer.endpoint.start_send(3, spy(pattern(3, large))));
    // What is queued behind a packed message would wait with it.
    peer.endpoint.flush().unwrap();
    let (mut awaited, waker) = (worker.start_recv(4, vec![0]), Waker::from(log.clone()));
    let polled = Pin::new(&mut awaited).poll(&mut std::task::Context::from_waker(&waker));
    assert!(polled.is_pending());
    log.take();
    peer.rank.barrier();
    peer.rank.barrier();
    assert_eq!(log.take(), []);

    let mut due = vec![
        "handler",
        "failure",
        "unpack",
        "pack",
        "destructor",
        "waker",
    ];
    peer.until("the user's functions to run", || {
        for (what, thread) in log.take() {
            assert_eq!(thread, std::thread::current().id(), "{what}");
            due.retain(|other| *other != what);
        }
        due.is_empty()
    });
    for (outcome, spy) in unpacked.map(|receive| receive.wait()) {
        assert_pattern(1, &spy.into_inner().0[..outcome.unwrap().len]);
    }
    packed.wait().0.and(awaited.wait().0).unwrap();
    assert!(
        log.take()
            .iter()
            .all(|it| it.1 == std::thread::current().id())
    );
}

pub fn no_user_code_runs_on_the_helper(subject: &Subject) {
    subject.pair(|peer| {
        let (endpoint, large) = (&peer.endpoint, subject.large());
        let (_region, remote) = peer.window(Memory::User, 8);
        let mortal = worker(&peer.context);
        let address = addresses(peer.rank, mortal.address()).remove(0);
        if peer.is_target() {
            let mortal = peer.worker.connect(&address).unwrap();
            mortal.send_sync(1, &[]).unwrap();
            // Wakers are kept only while somebody drives the worker.
            return peer
                .worker
                .block_on(async { leave_user_code(peer, &mortal) });
        }
        mortal.recv(1, &mut []).unwrap();
        peer.rank.barrier();
        drop(mortal);
        endpoint
            .send_am(1, "due")
            .and(endpoint.send(4, &[4]))
            .unwrap();
        let sends = [5, large].map(|len| endpoint.start_send(1, pattern(1, len)));
        let mut packed = peer.worker.start_recv(2, vec![0; large]);
        // Flat buffers and accesses are not held up, and show that the helper has seen the rest.
        assert_pattern(3, &peer.worker.start_recv(3, vec![0; large]).wait().1);
        for _ in 0..10 {
            remote.fetch(0, AtomicOp::Add, 1u64).unwrap();
        }
        assert!(!packed.is_done());
        peer.rank.barrier();
        assert_pattern(2, &packed.wait().1);
        for send in sends {
            send.wait().0.unwrap();
        }
    });
}

pub fn what_waits_for_an_absent_owner_is_bounded_and_not_lost(subject: &Subject) {
    /// Beyond the helper's share of the cap and all that a lane holds.
    const MOST: usize = 32 << 20;
    subject.with("MAX_UNEXPECTED", "1M").pair(|peer| {
        let (len, count) = (subject.sizes()[3], Arc::new(Mutex::new(0u64)));
        let (counted, (_region, remote)) = (count.clone(), peer.window(Memory::User, 8));
        let check = move |message: &mut ucp::Message<'_>| {
            let mut count = counted.lock().unwrap();
            assert_pattern(*count, message.data());
            *count += 1;
        };
        peer.worker.on_message(1, check).unwrap();
        peer.barrier();
        peer.rank.barrier();
        if peer.is_target() {
            let sent = u64::from_le_bytes(peer.rank.recv(0).try_into().unwrap());
            peer.until("the messages", || *count.lock().unwrap() == sent);
            return (0..2).for_each(|_| peer.rank.barrier());
        }
        // Active messages need no credit, so only the lane holds them back.
        let blocked = (0..(MOST / len) as u64).find_map(|number| {
            let send = peer.endpoint.start_send_am(1, pattern(number, len));
            let send = send.wait_until(Instant::now() + Duration::from_millis(200));
            send.err().map(|send| (number + 1, send))
        });
        let (sent, send) = blocked.expect("the sender to be held back");
        peer.rank.send(1, &sent.to_le_bytes());
        send.wait().0.unwrap();
        // What has been collected no longer counts.
        peer.barrier();
        peer.endpoint.send_am(1, &pattern(sent, 1)).unwrap();
        for _ in 0..3 {
            remote.fetch(0, AtomicOp::Add, 1u64).unwrap();
        }
        peer.rank.barrier();
    });
}
