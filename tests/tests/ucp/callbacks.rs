//! Calls into a worker from its own callbacks.

use crate::active::Inbox;
use crate::peer::{Peer, Subject, addresses, assert_fails, worker};
use rucx_tests::{Ranks, assert_pattern, pattern};
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use ucp::{Address, AtomicOp, Context, ErrorKind, Memory, Pack, Source, Worker};

/// Uses all of the API against a peer that does the same.
fn use_everything(worker: &Worker, address: &Address, key: &[u8], len: usize) -> ucp::Result<()> {
    let endpoint = worker.connect(address)?;
    let (remote, data, mut into) = (endpoint.unpack(key)?, pattern(1, len), vec![0; len]);
    endpoint.on_failure(|cause| panic!("{cause}"))?;
    remote.put_notify(0, &data, 3)?;
    assert_eq!(worker.notification()?.value, 3);
    endpoint.fence()?;
    remote.get(0, &mut into)?;
    assert_pattern(1, &into);
    let old = remote.fetch(0, AtomicOp::Swap, 1u64)?;
    assert_eq!(remote.compare_swap(0, 1, old)?, 1);
    assert_eq!(remote.masked_fetch_add(0, [0], [0])?, [old]);
    worker.scope(|scope| {
        scope.send_sync(&endpoint, 1, &data)?;
        scope.stream_send(&endpoint, &data)?;
        assert_eq!(worker.claim(1)?.recv(&mut into)?.len, len);
        assert_eq!(endpoint.stream_recv_all(&mut into)?, len);
        Ok(())
    })?;
    assert_fails(
        worker.start_recv(2, vec![0; 8]).cancel().0,
        ErrorKind::Canceled,
    );
    worker.block_on(endpoint.start_flush())?;
    endpoint.send_am(2, "behind")?;
    drop((worker.context().allocate(8)?, worker.listen("127.0.0.1:0")?));
    worker.progress();
    worker.fence()?;
    worker.flush()?;
    worker.connect(address)?.force_close();
    endpoint.close()
}

pub fn a_handler_may_make_every_call(subject: &Subject) {
    subject.pair(|peer| {
        let (region, _) = peer.window(Memory::User, subject.large());
        let (address, key, len) = (peer.address.clone(), peer.swap(&region.key()), region.len());
        let running = Rc::new(Cell::new(false));
        let inside = running.clone();
        let (behind, handler) = Inbox::of(move |_| assert!(!inside.get(), "handlers overlap"));
        let mut next = Some(handler);
        let (done, handler) = Inbox::of(move |message| {
            let worker = message.worker().unwrap();
            running.set(true);
            worker.on_message(2, next.take().unwrap()).unwrap();
            worker.remove_message_handler(1).unwrap();
            use_everything(&worker, &address, &key, len).unwrap();
            running.set(false);
        });
        peer.worker.on_message(1, handler).unwrap();
        peer.endpoint.send_am(1, &[]).unwrap();
        done.next(&peer.worker);
        behind.next(&peer.worker);
        peer.barrier();
    });
}

pub fn a_panicking_handler_leaves_the_worker_usable(subject: &Subject) {
    subject.pair(|peer| {
        let (seen, handler) = Inbox::of(|message| match message.data() {
            [0] => std::panic::resume_unwind(Box::new(())),
            data => data[0],
        });
        peer.worker.on_message(1, handler).unwrap();
        peer.barrier();
        peer.rank.barrier();
        let sends = [0, 1].map(|number| peer.endpoint.start_send_am(1, vec![number]));
        // The receive is under way when the panic passes, and must let go of its buffer.
        let waited = catch_unwind(AssertUnwindSafe(|| peer.worker.recv(5, &mut [0; 4])));
        assert!(waited.is_err());
        assert_eq!(seen.next(&peer.worker), 1);
        sends.into_iter().for_each(|send| send.wait().0.unwrap());
        peer.barrier();
        peer.endpoint.send(5, "late").unwrap();
        assert_eq!(peer.worker.start_recv(5, vec![0; 4]).wait().1, b"late");
    });
}

pub fn a_failure_handler_may_call_its_worker(subject: &Subject) {
    subject.layout.ranks(2).run(|rank| {
        let peer = Peer::join(subject, rank, subject.context(0));
        peer.endpoint.send(1, &[]).unwrap();
        peer.worker.recv(1, &mut []).unwrap();
        let (calls, endpoint, worker) = (
            Rc::new(Cell::new(0)),
            peer.endpoint.clone(),
            peer.worker.clone(),
        );
        let (counted, receive) = (calls.clone(), peer.worker.start_recv(2, vec![0; 8]));
        let handler = move |cause: ucp::Error| {
            assert_fails(endpoint.send(1, "too late"), cause.kind());
            assert_fails(receive.cancel().0, ErrorKind::Canceled);
            endpoint.close().unwrap();
            let own = worker.connect(worker.address()).unwrap();
            own.send(3, "alive").unwrap();
            assert_eq!(worker.recv(3, &mut [0; 8]).unwrap().len, 5);
            counted.set(counted.get() + 1);
        };
        if peer.is_initiator() {
            peer.endpoint.on_failure(handler).unwrap();
            peer.barrier();
            peer.until("the handler", || calls.get() > 0);
            peer.until("the requests to go", || peer.worker.census()[2] == 0);
            assert_eq!(calls.get(), 1);
        } else {
            peer.barrier();
        }
    });
}

#[test]
fn a_pack_callback_that_calls_its_worker_is_refused() {
    struct Meddler(Worker<ucp::Shared>, ucp::Endpoint<ucp::Shared>);
    impl Pack for Meddler {
        fn packed_len(&self) -> usize {
            1
        }

        fn pack(&mut self, _: usize, out: &mut [u8]) -> ucp::Result<usize> {
            assert_fails(self.1.send(1, "inside"), ErrorKind::Busy);
            assert_fails(self.0.recv(1, &mut [0]), ErrorKind::Busy);
            assert_fails(self.0.flush(), ErrorKind::Busy);
            assert_eq!(self.0.progress(), 0);
            out[0] = 7;
            Ok(1)
        }
    }
    let worker = Context::new().unwrap().shared_worker().unwrap();
    let endpoint = worker.connect(worker.address()).unwrap();
    let mut meddler = Meddler(worker.clone(), endpoint.clone());
    endpoint.send(1, Source::packed(&mut meddler)).unwrap();
    assert_eq!(worker.start_recv(1, vec![0; 8]).wait().1[..2], [7, 0]);
}

#[test]
fn a_handler_may_drop_its_worker() {
    Ranks::new(1).run(|rank| {
        let first = worker(&Context::new().unwrap());
        let endpoint = first.connect(&addresses(rank, first.address())[0]).unwrap();
        let (receive, again) = (first.start_recv(1, vec![0; 8]), first.clone());
        let mut last = Some(first);
        again.on_message(1, move |_| drop(last.take())).unwrap();
        drop(again);
        endpoint.send_am(1, &[]).unwrap();
        assert_fails(receive.wait().0, ErrorKind::Closed);
        assert_fails(endpoint.send(1, &[]), ErrorKind::Closed);
    });
}
