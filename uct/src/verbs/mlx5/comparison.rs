//! For tests: posts the same requests through libmlx5 and directly, and compares the two rings, the
//! completions and what the device has done.

use super::request::{BLOCK, Blocks};
use super::{INLINE, Mlx5, Register, SendRing};
use crate::verbs::buffers::{BUFFER, Buffers};
use crate::verbs::completions::Completion;
use crate::verbs::queues::{Queues, SILENT};
use crate::verbs::send_queue::{Record, SendQueue};
use crate::verbs::sizes::Sizes;
use crate::verbs::sys::{ibv_qp_state as State, ibv_wc_status as Status};
use crate::verbs::wire::Prefix;
use crate::verbs::work::{piece, remote};
use crate::verbs::{Aim, Data, Fabric, PortQueues, QueuePair, Verb, Work};
use crate::{Atomic, Header};
use fastrand::Rng;
use std::any::Any;
use std::collections::HashSet;
use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use ucs::memory::Rights;
use ucs::slab::{Handle, Slab};
use ucs::{Settings, View};

const DEPTH: u32 = 4;
const PATIENCE: Duration = Duration::from_secs(30);
const SPAN: usize = 2 * BUFFER;

/// How the requests of a queue pair come back to its own port's queues.
pub(crate) struct Circuit {
    pub aim: Option<Aim>,
    /// The number of the pair that receives.
    pub receiver: u32,
    /// Whatever else must live as long.
    pub _rest: Box<dyn Any>,
}

/// Makes a pair of this depth, and its circuit.
pub(crate) type Connect = fn(&PortQueues, u32, &Settings) -> (QueuePair, Circuit);

/// A completion, without what differs between two sets of queues.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Sent,
    Failed { silent: bool, status: Status::Type },
    Message(u32, Vec<u8>),
    Notice(u32),
    Spoilt(Status::Type),
}

/// One path. The fields are dropped in this order.
struct Side {
    sends: Slab<SendQueue>,
    handle: Handle,
    blocks: Blocks,
    circuit: Circuit,
    queues: PortQueues,
    direct: bool,
}

impl Side {
    fn new(bench: &Bench, connect: Connect, direct: bool) -> Self {
        let sizes = Sizes::new(&bench.fabric, &bench.settings);
        let mut queues = PortQueues::new(&bench.fabric, 0, &sizes, direct).unwrap();
        let (pair, circuit) = connect(&queues, DEPTH, &bench.settings);
        let (mlx5, number) = (Mlx5::for_port(&queues.port).unwrap(), pair.number());
        // SAFETY: all stay together. The first ring is only looked at.
        let view = unsafe { SendRing::new(mlx5, &pair, DEPTH, &Register::default()) };
        // SAFETY: as above.
        let ring = unsafe { queues.ring_of(&pair, DEPTH) };
        let mut sends = Slab::default();
        let handle = sends.insert(SendQueue::new((pair, ring.unwrap()), 0, None, DEPTH));
        queues.pairs.insert(number.into(), handle);
        Self {
            sends,
            handle,
            blocks: view.unwrap().blocks,
            circuit,
            queues,
            direct,
        }
    }

    fn pair(&self) -> &QueuePair {
        &self.sends.get(self.handle).unwrap().pair
    }

    fn post(&mut self, work: &Work<'_>, signalled: bool) {
        let queue = self.sends.get_mut(self.handle).unwrap();
        let (who, aim) = ((self.handle, self.direct), self.circuit.aim.as_ref());
        // SAFETY: at most two requests are outstanding, and their memory outlives the pair.
        unsafe { queue.post(who, (work, aim), signalled.then(Record::default)) }.unwrap();
    }

    /// Waits for so many completions. Those of sends come first.
    fn events(&mut self, count: usize) -> Vec<Event> {
        let (mut events, start, direct) = (Vec::new(), Instant::now(), self.direct);
        while events.len() < count {
            assert!(start.elapsed() < PATIENCE, "only {events:?} came");
            std::thread::yield_now();
            let (any, queues) = (self.queues.poll(direct), &mut self.queues);
            let names = (&mut queues.pairs, &self.sends);
            // SAFETY: they were made so.
            let take = || unsafe { queues.completions.take(direct, names) };
            if let Some(completion) = any.then(take).flatten() {
                events.push(self.read(completion));
                self.queues.completions.publish();
                self.queues.receives.publish(direct);
            }
        }
        events.sort();
        events
    }

    fn read(&mut self, completion: Completion) -> Event {
        let (receives, own) = (&mut self.queues.receives, self.handle.to_bits());
        let (at, event) = match completion {
            Completion::Sent(handle) if handle == self.handle => return Event::Sent,
            Completion::SendFailed(id, status) if id & !SILENT == own => {
                let silent = id != own;
                return Event::Failed { silent, status };
            }
            Completion::Message(at, label, len, held) => {
                // SAFETY: the device has put so many bytes there.
                let bytes = unsafe {
                    let room = held.map_or_else(|| receives.room(at.buffer), |it| it.as_ptr());
                    View::from_raw(room, len as usize)
                };
                (at, Event::Message(label, bytes.to_vec()))
            }
            Completion::Notice(at, value) => (at, Event::Notice(value)),
            Completion::Spoilt(at, status) => (at, Event::Spoilt(status)),
            stray => panic!("{stray:?} names no queue"),
        };
        assert_eq!(at.pair, self.circuit.receiver);
        // SAFETY: this was its receive's completion.
        unsafe { receives.recycle(at.buffer, self.direct) };
        event
    }

    /// The whole ring, which is idle.
    fn ring(&mut self) -> &mut [u8] {
        let len = (self.blocks.mask as usize + 1) * BLOCK;
        // SAFETY: the pair is live, and the device only reads it.
        unsafe { std::slice::from_raw_parts_mut(self.blocks.start, len) }
    }

    /// The request that starts at block `first`, with its pairs' numbers checked and then cleared.
    fn request(&mut self, first: usize) -> Vec<u8> {
        let number = self.pair().number();
        let target = self.circuit.aim.as_ref().map(|it| it.target);
        let mut bytes = self.ring().to_vec();
        bytes.rotate_left(first * BLOCK);
        bytes.truncate(usize::from(bytes[7]) * 16);
        for (at, number) in [(4, Some(number)), (25, target)] {
            if let Some(number) = number {
                assert_eq!(bytes[at..at + 3], number.to_be_bytes()[1..]);
                bytes[at..at + 3].fill(0);
            }
        }
        bytes
    }
}

/// Memory to send from and memory to aim at. The double's failures are a process's, so there is one at a time.
struct Bench {
    memory: Buffers,
    fabric: Arc<Fabric>,
    settings: Settings,
    _turn: MutexGuard<'static, ()>,
}

impl Bench {
    fn new() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = ucs::sync::lock(&TURN);
        let mut settings = Settings::from_env().unwrap();
        (settings.rc_rx_queue_len, settings.rc_tx_cq_len) = (16, 16);
        let fabric = Fabric::open(&settings).unwrap().only(0);
        let memory = Buffers::new(&fabric, 0..1, (2, SPAN), Rights::all()).unwrap();
        Self {
            memory,
            fabric,
            settings,
            _turn,
        }
    }

    fn sides(&self, connect: Connect) -> [Side; 2] {
        [false, true].map(|direct| Side::new(self, connect, direct))
    }

    fn registered(&self, offset: usize, len: usize) -> crate::verbs::sys::ibv_sge {
        let bytes = self.memory.get(0).view().skip(offset).take(len);
        piece(bytes, &self.memory.key, 0)
    }

    fn work<'a>(&self, verb: Verb<'a>, offset: usize, data: Data<'a>) -> Work<'a> {
        let address = self.memory.get(1).skip(offset).as_ptr() as u64;
        let key = self.memory.registration.remote_key();
        Work::new(verb, remote((address, &key), 0), data)
    }

    fn read(&self) -> Work<'static> {
        let data = Data::Registered(self.registered(SPAN - 8, 8), None);
        self.work(Verb::Read, 0, data)
    }
}

fn any_atomic(dice: &mut Rng, masked: bool) -> Atomic {
    let (width, kind) = (8 << dice.usize(..3), dice.u8(..if masked { 4 } else { 2 }));
    let [a, b, c, d] = [(); 4].map(|()| [(); 4].map(|()| dice.u64(..)));
    match kind {
        0 => Atomic::Add(a[0]),
        1 => Atomic::CompareSwap {
            compare: a[0],
            swap: b[0],
        },
        2 => Atomic::MaskedAdd {
            width,
            addend: a,
            boundaries: b,
        },
        _ => Atomic::MaskedCompareSwap {
            width,
            compare: a,
            compare_mask: b.map(|it| it & 1),
            swap: c,
            swap_mask: d,
        },
    }
}

/// Every kind of request, of many sizes, from every block of the ring. If the circuit's library takes
/// `masked` atomics, those too: it has no builder for them, but lays ours into its ring.
pub(crate) fn compare_requests(connect: Connect, masked: bool) {
    let (bench, mut dice) = (Bench::new(), Rng::with_seed(15));
    let (mut sides, mut first, mut seen) = (bench.sides(connect), 0, HashSet::new());
    let blocks = sides[0].blocks.mask as usize + 1;
    let mut noise = vec![0; SPAN + INLINE];
    dice.fill(&mut noise);
    for turn in 0..6000 {
        let (kind, value, atomic) = (dice.u8(..9), dice.u32(..), any_atomic(&mut dice, masked));
        let words = [(); Header::MAX_WORDS].map(|()| dice.u64(..));
        let prefix = match kind {
            0 => Prefix {
                signature: sides[0].circuit.aim.as_ref().map(|_| dice.u64(..)),
                words: &words[..dice.usize(..=words.len())],
            },
            _ => Prefix::NONE,
        };
        let most = [40, 100, INLINE - prefix.len()][turn % 3];
        let inline = Data::Inline(prefix, noise[1..=dice.usize(..=most)].into());
        let len = dice.usize(..1 << (turn % 13));
        let second = (kind == 1 && dice.bool()).then(|| bench.registered(5000, dice.usize(..100)));
        let registered = Data::Registered(bench.registered(dice.usize(..64), len), second);
        let result = Data::Registered(bench.registered(64, atomic.width()), None);
        let (verb, data) = match kind {
            0 => (Verb::Send(value), inline),
            1 => (Verb::Send(value), registered),
            2 => (Verb::Write, inline),
            3 => (Verb::Write, registered),
            4 => (Verb::WriteAndNotify(value), inline),
            5 => (Verb::WriteAndNotify(value), registered),
            6 => (Verb::Read, registered),
            _ => (Verb::Atomic(&atomic), result),
        };
        let work = bench.work(verb, 32 * dice.usize(..64), data);
        let signalled = kind == 8 || masked && kind == 7 || dice.bool();
        let arrives = matches!(verb, Verb::Send(_) | Verb::WriteAndNotify(_));
        let [theirs, ours] = sides.each_mut().map(|side| {
            let halves = [0, 1].map(|half| bench.memory.get(half));
            halves[0].copy_from(noise[..].into());
            halves[1].copy_from(noise[7..].into());
            side.ring().fill(0);
            side.post(&work, signalled);
            if !signalled {
                side.post(&bench.read(), true);
            }
            let events = side.events(1 + usize::from(arrives));
            let effect = halves.map(|half| half.view().take(BUFFER).to_vec());
            (side.request(first), events, effect)
        });
        let what = format!("request {turn}, of kind {kind}, at block {first}");
        assert_eq!(ours.0, theirs.0, "the bytes of {what}");
        assert_eq!(ours.1, theirs.1, "the completions of {what}");
        assert_eq!(ours.1[0], Event::Sent, "the outcome of {what}");
        assert!(ours.2 == theirs.2, "the effect of {what}");
        seen.insert((kind, first));
        first = (first + ours.0.len().div_ceil(BLOCK)) % blocks;
        if !signalled {
            first = (first + sides[1].request(first).len().div_ceil(BLOCK)) % blocks;
        }
    }
    assert_eq!(seen.len(), 9 * blocks, "each kind starts at each block");
}

fn set_double(name: &CStr, value: impl ToString) {
    type Set = unsafe extern "C" fn(*const c_char, *const c_char) -> c_int;
    let process = libloading::os::unix::Library::this();
    let value = CString::new(value.to_string()).unwrap();
    // SAFETY: that is the function's type, and both are C strings.
    let code = unsafe {
        let set = process.get::<Set>(b"mlx5_double_set");
        set.expect("the mlx5 double is loaded")(name.as_ptr(), value.as_ptr())
    };
    assert_eq!(code, 0);
}

/// Every failure that mlx5 can report of a request, signalled or not; a flush; and a message that is too long.
pub(crate) fn compare_failures(connect: Connect) {
    let bench = Bench::new();
    let failed = |silent, status| Event::Failed { silent, status };
    let flushed = || failed(false, Status::IBV_WC_WR_FLUSH_ERR);
    let statuses = [1, 2, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 16, 21].into_iter();
    for (status, silent) in statuses.flat_map(|it| [(it, false), (it, true)]) {
        for mut side in bench.sides(connect) {
            for _ in 0..status {
                side.post(&bench.read(), true);
                assert_eq!(side.events(1), [Event::Sent]);
            }
            set_double(c"FAIL_STATUS", status);
            set_double(c"FAIL_NTH", 1);
            side.post(&bench.read(), !silent);
            side.post(&bench.read(), true);
            let mut wanted = [failed(silent, status), flushed()];
            wanted.sort();
            assert_eq!(side.events(2), wanted, "direct: {}", side.direct);
        }
    }
    for mut side in bench.sides(connect) {
        side.pair().enter(State::IBV_QPS_ERR).unwrap();
        side.post(&bench.read(), true);
        assert_eq!(side.events(1), [flushed()]);
    }
    set_double(c"ABORT", 0);
    for mut side in bench.sides(connect) {
        let data = Data::Registered(bench.registered(0, BUFFER + 1), None);
        side.post(&bench.work(Verb::Send(1), 0, data), true);
        let wanted = [
            failed(false, Status::IBV_WC_REM_INV_REQ_ERR),
            Event::Spoilt(Status::IBV_WC_LOC_LEN_ERR),
        ];
        assert_eq!(side.events(2), wanted);
    }
    set_double(c"ABORT", 1);
}

/// On either path, what a pair has received names no pair once that is destroyed, since the next
/// may get its number. `connect` makes a pair that sends to itself.
pub(crate) fn check_last_receives(connect: fn(&PortQueues, u32, &Settings) -> QueuePair) {
    let bench = Bench::new();
    for direct in [false, true] {
        let sizes = Sizes::new(&bench.fabric, &bench.settings);
        let mut queues = Queues::new(&bench.fabric, sizes, direct).unwrap();
        let create = |port: &_, depth| Ok(connect(port, depth, &bench.settings));
        let handle = queues.add(0, None, create).unwrap();
        let queue = queues.sends.get_mut(handle).unwrap();
        let work = bench.work(Verb::Send(1), 0, Data::Inline(Prefix::NONE, View::EMPTY));
        queue.pay(&mut queues.stock);
        // SAFETY: the queue is empty, and the request has no memory.
        unsafe { queue.post((handle, direct), (&work, None), Some(Record::default())) }.unwrap();
        assert!(queues.wait_for(handle, PATIENCE));
        queues.destroy(handle);
        let pairs = queues.ports[0].polled.iter().filter_map(|it| match it {
            Completion::Message(at, ..) => Some(at.pair),
            _ => None,
        });
        assert_eq!(Vec::from_iter(pairs), [u32::MAX]);
    }
}
