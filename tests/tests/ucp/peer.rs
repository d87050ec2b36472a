//! One rank's context, worker and endpoint on the lane under test.

use rucx_tests::{GUARD, Layout, PATIENCE, Patience, Rank, Tiny};
use std::fmt::Debug;
use std::sync::Arc;
use ucp::{Address, AtomicMode, Context, ContextBuilder, Count, Endpoint, ErrorKind, Memory};
use ucp::{LanePlan, Operation, Protocol, Region, RegionOptions, RemoteRegion, Worker};

pub const MEMORIES: [Memory; 2] = [Memory::Library, Memory::User];

/// The lane under test, and settings for it.
#[derive(Clone)]
pub struct Subject {
    pub lane: &'static str,
    pub layout: Layout,
    settings: Vec<(&'static str, String)>,
}

impl Subject {
    pub const fn new(lane: &'static str, layout: Layout) -> Self {
        Self {
            lane,
            layout,
            settings: Vec::new(),
        }
    }

    pub fn with(&self, name: &'static str, value: impl ToString) -> Self {
        let mut subject = self.clone();
        subject.settings.push((name, value.to_string()));
        subject
    }

    /// The same, but nothing moves for a worker unless it is called.
    pub fn unaided(&self) -> Self {
        self.with("HELPER_THREAD", "n").with("SINGLE_COPY", "n")
    }

    pub fn is_tiny(&self) -> bool {
        self.layout == Layout::Threads
    }

    pub fn is_rdma(&self) -> bool {
        self.layout == Layout::Devices || self.lane == "tiny_rdma"
    }

    /// A size that takes many fragments, zcopy where there is one, and a rendezvous.
    pub fn large(&self) -> usize {
        match self.layout {
            Layout::Threads => 3001,
            Layout::Devices => 270_001,
            Layout::Alone | Layout::Processes => 1_500_001,
        }
    }

    /// Sizes for one short frame, one bcopy frame, several, and a rendezvous.
    pub fn sizes(&self) -> [usize; 5] {
        match self.layout {
            Layout::Threads => [0, 5, 60, 333, self.large()],
            _ => [0, 5, 1000, 50_001, self.large()],
        }
    }

    pub fn atomic_modes(&self) -> &'static [AtomicMode] {
        &[AtomicMode::Cpu, AtomicMode::Device][..1 + usize::from(self.is_rdma())]
    }

    /// With this subject's settings, but no choice of lane.
    pub fn builder(&self) -> ContextBuilder {
        let mut builder = Context::builder();
        if self.is_tiny() {
            builder = builder.set("REGISTER_THRESH", 300);
        }
        let settings = self.settings.iter();
        settings.fold(builder, |builder, (name, value)| builder.set(name, value))
    }

    pub fn context(&self, seed: u64) -> Context {
        let builder = match self.lane {
            "tiny" => self.builder().driver(Arc::new(Tiny::frames(seed))),
            "tiny_rdma" => self.builder().driver(Arc::new(Tiny::rdma(seed))),
            lane => self.builder().set("TLS", rucx_tests::transports(lane)),
        };
        builder.build().unwrap()
    }

    /// Runs `body` on `count` workers, which stay until all are done. Rank 0's endpoint leads to the
    /// last rank, and every other's to rank 0.
    pub fn run(&self, count: usize, body: impl Fn(&Peer<'_>) + Sync) {
        self.layout.ranks(count).run(|rank| {
            let peer = Peer::join(self, rank, self.context(rank.id() as u64));
            body(&peer);
            peer.barrier();
        });
    }

    pub fn pair(&self, body: impl Fn(&Peer<'_>) + Sync) {
        self.run(2, body);
    }

    /// Runs `body` on two workers of one thread, so that it decides when each makes progress.
    pub fn in_step(&self, body: impl Fn(&Worker, &Worker) + Sync) {
        self.layout.ranks(1).run(|_| {
            let subject = self.with("HELPER_THREAD", "n");
            let first = worker(&subject.context(0));
            match self.layout {
                Layout::Alone => body(&first, &first),
                _ => body(&first, &worker(&subject.context(1))),
            }
        });
    }
}

/// A worker whose blocking calls fail rather than hang.
pub fn worker(context: &Context) -> Worker {
    let worker = context.worker().unwrap();
    worker.set_timeout(Some(PATIENCE));
    worker
}

/// Every rank's address.
pub fn addresses(rank: &Rank, ours: &Address) -> Vec<Address> {
    let all = rank.all_gather(ours.as_bytes());
    let parse = |bytes: &Vec<u8>| Address::from_bytes(bytes).unwrap();
    all.iter().map(parse).collect()
}

/// Makes progress on all the workers until `done` holds.
#[track_caller]
pub fn drive(workers: &[&Worker], what: &str, mut done: impl FnMut() -> bool) {
    let mut patience = Patience::new(what);
    while !done() {
        patience.turn(workers.iter().map(|worker| worker.progress()).sum());
    }
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: ucp::Result<T>, kind: ErrorKind) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
}

/// A region that is full of guard bytes.
pub fn guarded(context: &Context, memory: Memory, len: usize, options: RegionOptions) -> Region {
    if memory == Memory::User {
        return context.register_with(vec![GUARD; len], options).unwrap();
    }
    let region = context.allocate_with(len, options).unwrap();
    region.write(0, &vec![GUARD; len]).unwrap();
    region
}

pub fn read(region: &Region, offset: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    region.read(offset, &mut bytes).unwrap();
    bytes
}

pub struct Peer<'a> {
    pub subject: &'a Subject,
    pub rank: &'a Rank,
    pub context: Context,
    pub worker: Worker,
    pub endpoint: Endpoint,
    /// The address of the worker at the endpoint's other end.
    pub address: Address,
}

impl<'a> Peer<'a> {
    pub fn join(subject: &'a Subject, rank: &'a Rank, context: Context) -> Self {
        let worker = worker(&context);
        let address = addresses(rank, worker.address()).remove(Self::other_of(rank));
        let endpoint = worker.connect(&address).unwrap();
        assert_eq!(endpoint.lane(), Some(subject.lane));
        Self {
            subject,
            rank,
            context,
            worker,
            endpoint,
            address,
        }
    }

    fn other_of(rank: &Rank) -> usize {
        if rank.id() == 0 { rank.size() - 1 } else { 0 }
    }

    /// Whether it plays the first part. A lone worker plays both.
    pub fn is_initiator(&self) -> bool {
        self.rank.id() == 0
    }

    pub fn is_target(&self) -> bool {
        self.rank.id() == self.rank.size() - 1
    }

    pub fn id(&self) -> u64 {
        self.rank.id() as u64
    }

    pub fn other(&self) -> u64 {
        Self::other_of(self.rank) as u64
    }

    pub fn plan(&self) -> &LanePlan {
        let mut plans = self.worker.lanes().iter();
        plans.find(|plan| plan.name() == self.subject.lane).unwrap()
    }

    pub fn connect(&self) -> Endpoint {
        self.worker.connect(&self.address).unwrap()
    }

    pub fn barrier(&self) {
        self.rank.barrier_with(|| self.worker.progress());
    }

    #[track_caller]
    pub fn until(&self, what: &str, done: impl FnMut() -> bool) {
        drive(&[&self.worker], what, done);
    }

    /// Every rank offers bytes, and gets those of the rank at its endpoint's other end.
    pub fn swap(&self, bytes: &[u8]) -> Vec<u8> {
        self.barrier();
        self.rank.all_gather(bytes).remove(self.other() as usize)
    }

    /// A region of guard bytes here, and the way to its like at the other end.
    pub fn window(&self, memory: Memory, len: usize) -> (Region, RemoteRegion) {
        self.window_with(memory, len, RegionOptions::default())
    }

    pub fn window_with(
        &self,
        memory: Memory,
        len: usize,
        options: RegionOptions,
    ) -> (Region, RemoteRegion) {
        let region = guarded(&self.context, memory, len, options);
        let remote = self.endpoint.unpack(&self.swap(&region.key())).unwrap();
        (region, remote)
    }

    /// The one protocol of `operation` that `work` used, and how much.
    #[track_caller]
    pub fn counted(&self, operation: Operation, work: impl FnOnce()) -> (Protocol, Count) {
        let before = self.worker.counters();
        work();
        let after = self.worker.counters();
        let growth = |&protocol: &Protocol| {
            let (old, mut new) = (
                before.get(operation, protocol),
                after.get(operation, protocol),
            );
            new.operations -= old.operations;
            new.bytes -= old.bytes;
            new.fragments -= old.fragments;
            new.queued -= old.queued;
            (new != Count::default()).then_some((protocol, new))
        };
        let used: Vec<_> = Protocol::ALL.iter().filter_map(growth).collect();
        assert_eq!(used.len(), 1, "{operation}: {used:?}");
        used[0]
    }
}
