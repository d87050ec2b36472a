//! Two workers of one thread, each with a context of its own.

use crate::{Patience, assert_same, pattern};
use ucp::{Context, Endpoint, Worker};

/// The first worker has an endpoint to the second. Neither has a helper thread.
pub struct Pair {
    /// From the first to the second.
    pub endpoint: Endpoint,
    /// Both.
    pub workers: [Worker; 2],
}

impl Pair {
    /// A worker whose context has the environment's settings and then these.
    pub fn worker(lanes: &str, changes: &[(&str, &str)]) -> Worker {
        let builder = Context::builder()
            .set("TLS", crate::transports(lanes))
            .set("HELPER_THREAD", "n");
        let builder = (changes.iter()).fold(builder, |it, (name, value)| it.set(name, value));
        builder.build().unwrap().worker().unwrap()
    }

    /// Two workers with the same settings.
    pub fn new(lanes: &str, changes: &[(&str, &str)]) -> Self {
        Self::of([(); 2].map(|()| Self::worker(lanes, changes)))
    }

    /// Connects the first worker to the second.
    pub fn of(workers: [Worker; 2]) -> Self {
        let endpoint = workers[0].connect(workers[1].address()).unwrap();
        Self { endpoint, workers }
    }

    /// Makes progress on both until `done` holds.
    #[track_caller]
    pub fn until(&self, what: &str, mut done: impl FnMut() -> bool) {
        let mut patience = Patience::new(what);
        while !done() {
            patience.turn(self.workers.iter().map(Worker::progress).sum());
        }
    }

    /// Sends a message from the first worker to the second.
    #[track_caller]
    pub fn send(&self, from: &[u8], into: &mut [u8]) {
        let [sender, receiver] = &self.workers;
        let result = receiver.scope(|outer| {
            let receive = outer.recv(1, into)?;
            sender.scope(|inner| {
                let requests = sender.census()[2];
                inner.send(&self.endpoint, 1, from)?;
                self.until("a message", || {
                    receive.is_done() && sender.census()[2] <= requests
                });
                Ok(())
            })
        });
        result.unwrap();
    }

    /// Sends a message of `len` bytes, and checks it.
    #[track_caller]
    pub fn check(&self, len: usize) {
        let (sent, mut received) = (pattern(len as u64, len), vec![0; len]);
        self.send(&sent, &mut received);
        assert_same(&received, &sent);
    }

    /// Flushes the endpoint.
    #[track_caller]
    pub fn flush(&self) -> ucp::Result<()> {
        let mut flush = self.endpoint.start_flush();
        self.until("a flush", || flush.is_done());
        flush.wait()
    }
}
