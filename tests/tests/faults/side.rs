//! One rank's worker, and the little that most cases do with it.

use rucx_tests::{PATIENCE, Rank, Ranks, assert_pattern, pattern};
use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};
use ucp::{Address, Context, Endpoint, Error, ErrorKind, Listener, Region, RemoteRegion, Worker};
use ucs::codec::{Seal, seal, unseal};

const GREETING: u64 = u64::MAX;

/// The name of the lane under test.
#[derive(Clone, Copy)]
pub struct Lane(pub &'static str);

impl Lane {
    /// Whether it runs on RDMA devices, which may be emulated and slow.
    pub fn has_device(self) -> bool {
        matches!(self.0, "rc_verbs" | "dc")
    }

    /// More bytes than the lane holds for a peer that takes none.
    pub fn overflow(self) -> usize {
        if self.0 == "tcp" { 24 << 20 } else { 4 << 20 }
    }

    pub fn ranks(self, count: usize) -> Ranks {
        Ranks::new(count).env_all("UCX_TLS", rucx_tests::transports(self.0))
    }

    /// Runs `body` on two workers that know each other's addresses.
    pub fn run(self, body: impl Fn(&Side<'_>) + Sync) {
        run(self.ranks(2), body);
    }
}

/// Runs `body` on each rank's worker. All stay until all are done.
pub fn run(ranks: Ranks, body: impl Fn(&Side<'_>) + Sync) {
    ranks.run(|rank| {
        let side = Side::open(rank);
        body(&side);
        side.barrier();
    });
}

/// Makes sure that nothing moves for one rank unless it calls its worker.
pub fn unaided(ranks: Ranks, rank: usize) -> Ranks {
    ranks
        .env(rank, "UCX_HELPER_THREAD", "n")
        .env(rank, "UCX_SINGLE_COPY", "n")
}

/// A worker whose blocking calls cannot hang.
pub fn worker(context: &Context) -> ucp::Result<Worker> {
    context
        .worker()
        .inspect(|worker| worker.set_timeout(Some(PATIENCE)))
}

pub struct Side<'a> {
    pub rank: &'a Rank,
    pub context: Context,
    pub worker: Worker,
    pub addresses: Vec<Address>,
}

impl<'a> Side<'a> {
    pub fn open(rank: &'a Rank) -> Self {
        let context = Context::new().unwrap();
        let worker = worker(&context).unwrap();
        let all = rank.all_gather(worker.address().as_bytes());
        let addresses = all
            .iter()
            .map(|bytes| Address::from_bytes(bytes).unwrap())
            .collect();
        Self {
            rank,
            context,
            worker,
            addresses,
        }
    }

    pub fn is_first(&self) -> bool {
        self.rank.id() == 0
    }

    /// Rank 0 for the others, and rank 1 for it.
    pub fn other(&self) -> usize {
        self.is_first().into()
    }

    pub fn connect(&self, peer: usize) -> Endpoint {
        self.worker.connect(&self.addresses[peer]).unwrap()
    }

    /// An endpoint that has carried a message each way. The peer calls this too.
    pub fn link(&self, peer: usize) -> Endpoint {
        let endpoint = self.connect(peer);
        self.greet(&endpoint);
        endpoint
    }

    /// Exchanges a message with a peer that calls this too.
    pub fn greet(&self, endpoint: &Endpoint) {
        let tag = |worker: ucp::WorkerId| GREETING ^ worker.0 >> 1;
        let receive = self
            .worker
            .start_recv(tag(endpoint.peer().unwrap()), vec![0; 100]);
        endpoint
            .send(tag(self.worker.address().worker()), &pattern(1, 100))
            .unwrap();
        let (outcome, bytes) = receive.wait();
        outcome.unwrap();
        assert_pattern(1, &bytes);
    }

    /// Swaps keys with the other rank, which calls this too.
    pub fn swap_keys(&self, endpoint: &Endpoint, region: &Region) -> RemoteRegion {
        self.rank.send(self.other(), &region.key());
        endpoint.unpack(&self.hear()).unwrap()
    }

    /// A listener on loopback, whose address goes to the other rank.
    pub fn listen(&self) -> Listener {
        let listener = self.worker.listen("127.0.0.1:0").unwrap();
        self.rank
            .send(self.other(), listener.local_addr().to_string().as_bytes());
        listener
    }

    /// The address of the other rank's listener.
    pub fn listener_address(&self) -> String {
        String::from_utf8(self.hear()).unwrap()
    }

    /// The other rank's next bytes, making progress meanwhile.
    pub fn hear(&self) -> Vec<u8> {
        self.rank.recv_with(self.other(), || self.worker.progress())
    }

    pub fn barrier(&self) {
        self.rank.barrier_with(|| self.worker.progress());
    }

    /// Makes progress, asleep whenever it can be, until `holds`.
    #[track_caller]
    pub fn until(&self, what: &str, holds: impl FnMut() -> bool) {
        let outcome = self
            .worker
            .progress_until(Some(Instant::now() + PATIENCE), holds);
        assert!(
            outcome.is_ok(),
            "waited in vain for {what}, holding {:?}",
            self.worker.census()
        );
    }

    /// Makes progress for a while.
    pub fn linger(&self, span: Duration) {
        let outcome = self
            .worker
            .progress_until(Some(Instant::now() + span), || false);
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::TimedOut);
    }
}

/// What the error handler of an endpoint is told.
pub fn failures(endpoint: &Endpoint) -> Rc<RefCell<Vec<Error>>> {
    let all = Rc::new(RefCell::new(Vec::new()));
    let list = all.clone();
    endpoint
        .on_failure(move |cause| list.borrow_mut().push(cause))
        .unwrap();
    all
}

/// An address or a key whose payload has been changed, with its checksums made right.
pub fn forge(sealed: &[u8], change: impl FnOnce(&mut [u8])) -> Vec<u8> {
    let kind = Seal {
        tag: sealed[0],
        name: "original",
    };
    let mut payload = unseal(kind, sealed).unwrap().rest().to_vec();
    change(&mut payload);
    seal(kind, &payload).unwrap()
}

/// Fails unless the error is of this kind and has these words.
#[track_caller]
pub fn assert_says(error: &Error, kind: ErrorKind, words: &str) {
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "{error:?}"
    );
}
