//! Corners that ordinary traffic does not reach: nested waits, last words, and calls that unwind.

use std::time::{Duration, Instant};
use ucp::{Context, ErrorKind, Mode, Worker};

const PATIENCE: Duration = Duration::from_secs(30);

fn soon() -> Instant {
    Instant::now() + PATIENCE
}

fn context(lane: &str) -> Context {
    Context::builder().set("TLS", lane).build().unwrap()
}

/// Receives inside the condition of a wait that has already slept.
fn wait_inside_a_wait<M: Mode>(worker: &Worker<M>) {
    worker.set_timeout(Some(PATIENCE));
    let endpoint = worker.connect(worker.address()).unwrap();
    let (signaller, start) = (worker.signaller(), Instant::now());
    let quiet = Duration::from_millis(100);
    let waker = std::thread::spawn(move || {
        std::thread::sleep(2 * quiet);
        signaller.signal();
    });
    let mut inner = None;
    let outer = worker.progress_until(Some(soon()), || {
        if start.elapsed() > quiet {
            endpoint.send(1, "x").unwrap();
            inner = Some(worker.recv(1, &mut [0; 1]));
        }
        inner.is_some()
    });
    waker.join().unwrap();
    outer.unwrap();
    assert_eq!(inner.unwrap().unwrap().len, 1);
}

#[test]
fn the_condition_of_a_wait_may_wait_itself() {
    wait_inside_a_wait(&context("self").worker().unwrap());
    wait_inside_a_wait(&context("self").shared_worker().unwrap());
}

/// Two workers that move only in their turns, and endpoints that have carried a message each way.
struct Two {
    a: Worker,
    b: Worker,
    to_b: ucp::Endpoint,
    to_a: ucp::Endpoint,
}

impl Two {
    fn unspoken(lane: &str) -> Self {
        let builder = Context::builder().set("HELPER_THREAD", "n");
        let context = builder.set("TLS", lane).build().unwrap();
        let (a, b) = (context.worker().unwrap(), context.worker().unwrap());
        let to_b = a.connect(b.address()).unwrap();
        let to_a = b.connect(a.address()).unwrap();
        Self { a, b, to_b, to_a }
    }

    fn new(lane: &str) -> Self {
        let two = Self::unspoken(lane);
        for (endpoint, receiver) in [(&two.to_b, &two.b), (&two.to_a, &two.a)] {
            let mut send = endpoint.start_send(0, Vec::new());
            let mut receive = receiver.start_recv(0, Vec::new());
            turn(&[&two.a, &two.b], || send.is_done() && receive.is_done());
        }
        two
    }
}

#[track_caller]
fn turn(workers: &[&Worker], mut done: impl FnMut() -> bool) {
    let deadline = soon();
    while !done() {
        assert!(Instant::now() < deadline, "it never happened");
        workers.iter().for_each(|worker| _ = worker.progress());
        std::thread::yield_now();
    }
}

#[test]
fn a_received_synchronous_send_completes_without_its_receiver() {
    let Two { a, b, to_b, .. } = &Two::new("tcp");
    let mut sends = [1, 2].map(|tag| to_b.start_send_sync(tag, vec![7]));
    turn(&[a, b], || b.probe(2).is_some());
    for tag in [1, 2] {
        b.recv(tag, &mut [0; 1]).unwrap();
    }
    turn(&[a], || sends.iter_mut().all(|send| send.is_done()));
}

#[test]
fn a_finished_close_reaches_the_peer_with_no_further_call() {
    for lane in ["shm", "tcp"] {
        let Two { a, b, to_b, to_a } = Two::new(lane);
        let _send = to_b.start_send_sync(1, vec![7]);
        let (mut close, _receive) = (to_b.start_close(), b.start_recv(1, vec![0]));
        let mut read = to_a.start_stream_recv(vec![0]);
        turn(&[&b, &a], || close.is_done());
        turn(&[&b], || read.is_done());
        assert_eq!(read.wait().0.unwrap_err().kind(), ErrorKind::PeerFailed);
    }
}

#[test]
fn a_forced_close_ends_a_graceful_one_that_waits_for_its_peer() {
    let two = Two::new("tcp");
    let region = two.b.context().register(vec![0; 8]).unwrap();
    let remote = two.to_b.unpack(&region.key()).unwrap();
    remote.put(0, "lost").unwrap();
    let mut send = two.to_b.start_send_sync(1, vec![7]);
    let mut close = two.to_b.clone().start_close();
    two.to_b.force_close();
    turn(&[&two.a], || send.is_done() && close.is_done());
    assert_eq!(send.wait().0.unwrap_err().kind(), ErrorKind::Canceled);
    assert_eq!(close.wait().unwrap_err().kind(), ErrorKind::Canceled);
}

#[test]
fn a_reader_hears_of_a_peer_that_closes_without_a_word() {
    for (lane, early) in [("shm", true), ("shm", false), ("tcp", true), ("tcp", false)] {
        let Two { a, b, to_b, to_a } = Two::unspoken(lane);
        let mut read = to_a.start_stream_recv(vec![0]);
        if !early {
            let (_send, mut receive) = (to_a.start_send(1, vec![7]), a.start_recv(1, vec![0]));
            turn(&[&a, &b], || receive.is_done());
        }
        drop(to_b);
        turn(&[&a, &b], || read.is_done());
        assert_eq!(read.wait().0.unwrap_err().kind(), ErrorKind::PeerFailed);
    }
}

#[test]
fn waiting_on_an_unused_endpoint_ends_when_its_peer_has_gone() {
    for (lane, stream) in [("shm", true), ("shm", false), ("tcp", true), ("tcp", false)] {
        let Two { a, b, to_a, .. } = Two::unspoken(lane);
        drop(a);
        b.set_timeout(Some(PATIENCE));
        let error = match stream {
            true => to_a.stream_recv(&mut [0; 1]).unwrap_err(),
            false => to_a.notification().unwrap_err(),
        };
        assert_ne!(error.kind(), ErrorKind::TimedOut, "{lane}: {error}");
    }
}

/// Its first call panics with a value that panics again when it is dropped.
struct Treacherous(usize);

impl ucp::Pack for Treacherous {
    fn packed_len(&self) -> usize {
        8
    }

    fn pack(&mut self, _: usize, out: &mut [u8]) -> ucp::Result<usize> {
        struct Again;
        impl Drop for Again {
            fn drop(&mut self) {
                panic!("again");
            }
        }
        self.0 += 1;
        if self.0 == 1 {
            std::panic::panic_any(Again);
        }
        Ok(out.len())
    }
}

#[test]
fn a_panic_that_leaves_the_worker_leaves_no_borrow_behind() {
    let worker = context("self").worker().unwrap();
    let endpoint = worker.connect(worker.address()).unwrap();
    let mut packer = Treacherous(0);
    let send = || endpoint.send(1, ucp::Source::packed(&mut packer));
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(send)).is_err());
    let later = endpoint.start_send(2, vec![7]);
    worker.progress();
    assert_eq!(packer.0, 1);
    assert_eq!(later.cancel().0.unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn a_packer_of_impossible_length_fails_only_its_own_send() {
    struct Endless;
    impl ucp::Pack for Endless {
        fn packed_len(&self) -> usize {
            usize::MAX
        }

        fn pack(&mut self, _: usize, out: &mut [u8]) -> ucp::Result<usize> {
            Ok(out.len())
        }
    }
    let worker = context("self").worker().unwrap();
    worker.set_timeout(Some(PATIENCE));
    let endpoint = worker.connect(worker.address()).unwrap();
    let eager = ucp::Am::new(1)
        .header(b"head")
        .delivery(ucp::Delivery::Eager);
    for sent in [
        endpoint.send_am(eager, ucp::Source::packed(&mut Endless)),
        endpoint.send(1, ucp::Source::packed(&mut Endless)),
    ] {
        assert_eq!(sent.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    endpoint.check().unwrap();
}

#[test]
fn a_claimed_message_that_its_worker_never_finished_fails() {
    let context = Context::builder()
        .set("TLS", "shm")
        .set("RNDV_THRESH", "inf");
    let context = context.build().unwrap();
    let (a, b) = (context.worker().unwrap(), context.worker().unwrap());
    let _send = a
        .connect(b.address())
        .unwrap()
        .start_send(1, vec![0; 16 << 20]);
    turn(&[&a, &b], || b.probe(1).is_some());
    let claimed = b.try_claim(1).unwrap();
    drop(b);
    let mut receive = claimed.start_recv(vec![0; 16 << 20]);
    assert!(receive.is_done());
    assert_eq!(receive.wait().0.unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn a_message_that_crosses_a_close_leaves_no_reply_endpoint() {
    let Two { a, b, .. } = &Two::new("shm");
    let listener = b.listen("127.0.0.1:0").unwrap();
    let (client, mut request) = (a.dial(listener.local_addr()).unwrap(), None);
    turn(&[a, b], || {
        request = listener.try_request();
        request.is_some()
    });
    let before = b.census()[1];
    let server = b.accept(request.unwrap()).unwrap();
    turn(&[a, b], || client.lane().is_some());
    let seen = std::rc::Rc::new(std::cell::Cell::new(false));
    let flag = seen.clone();
    b.on_message(1, move |_| flag.set(true)).unwrap();
    server.force_close();
    client
        .send_am(ucp::Am::new(1).with_reply(), "late")
        .unwrap();
    turn(&[a, b], || seen.get() && b.census()[1] == before);
}

#[test]
fn a_thread_that_arms_does_not_swallow_the_wakeup_of_a_blocked_one() {
    let worker = context("self").shared_worker().unwrap();
    worker.set_timeout(Some(PATIENCE));
    let (endpoint, deadline) = (worker.connect(worker.address()).unwrap(), soon());
    for _ in 0..40 {
        std::thread::scope(|threads| {
            threads.spawn(|| worker.recv(1, &mut [0; 1]).unwrap());
            // Long enough for it to fall asleep, as a rule.
            std::thread::sleep(Duration::from_millis(5));
            // The condition runs under the lock, which keeps the calls close together.
            let steal = || {
                endpoint.send(1, "x").unwrap();
                worker.progress();
                worker.arm();
                true
            };
            worker.progress_until(None, steal).unwrap();
        });
        assert!(Instant::now() < deadline, "only its time-out woke it");
    }
}
