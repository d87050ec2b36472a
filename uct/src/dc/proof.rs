//! The self-check: a small lane puts, gets and performs atomics on its own memory.
//!
//! Raw masked requests follow no public specification, so a width is offered only if the device
//! agrees with [`Atomic::apply`] on it, in memory and in the old value.

use super::initiator::Recipe;
use super::masked::Widths;
use super::mlx5::Mlx5;
use super::sessions::Sessions;
use crate::verbs::{Buffers, Fabric, PathSettings, Report, Reports, VerbsLane};
use crate::{Atomic, Identity, Lane, Sent, Target, Token, Wide};
use std::sync::Arc;
use std::time::{Duration, Instant};
use ucs::memory::Rights;
use ucs::{Error, Result, Settings, error};

const TIMEOUT: Duration = Duration::from_secs(5);
/// No word reads the same reversed, and adding to the first carries through the next two.
const START: Wide = [
    0xfedc_ba98_7654_3210,
    u64::MAX - 0x100,
    u64::MAX - 0x20_0000,
    0x0123_4567_89ab_cdef,
];

/// The fields are dropped in this order, the memory last.
struct Bench {
    lane: VerbsLane<Sessions>,
    memory: Buffers,
    owner: Identity,
    /// A failed link's successor gets a new channel.
    channel: u32,
}

fn bytes_of(value: &Wide) -> Vec<u8> {
    value.map(u64::to_ne_bytes).concat()
}

impl Bench {
    /// Runs an operation on the memory, and returns what it fetched.
    fn perform(&mut self, operation: impl Fn(&mut dyn Lane, &Target) -> Sent) -> Result<Vec<u8>> {
        let address = self.lane.address();
        let link = self.lane.connect(&self.owner, &address, self.channel)?;
        let target = Target {
            link,
            rail: 0,
            address: self.memory.get(0).as_ptr() as u64,
            key: self.memory.registration.remote_key(),
        };
        let (start, mut sent, mut heard) = (Instant::now(), Sent::NoRoom, Reports::default());
        loop {
            let late = start.elapsed() > TIMEOUT;
            if sent == Sent::NoRoom {
                sent = operation(&mut self.lane, &target);
            }
            self.lane.poll(&mut heard);
            let outcome = match heard.queue.pop_back() {
                Some((_, Report::Down(cause))) => Some(Err(cause)),
                _ => heard.fetched.take().map(Ok),
            };
            let result = match (outcome, sent) {
                (Some(result), _) => result,
                (None, Sent::Done) => Ok(Vec::new()),
                (None, Sent::Invalid) => Err(error!(Unsupported, "the device lacks the operation")),
                (None, _) if late => Err(error!(TimedOut, "it did not complete in {TIMEOUT:?}")),
                (None, _) => {
                    std::thread::yield_now();
                    continue;
                }
            };
            if result.is_err() {
                self.lane.disconnect(link);
                self.channel += 1;
            }
            return result;
        }
    }

    fn check_put_and_get(&mut self) -> Result<()> {
        let expected = bytes_of(&START);
        self.perform(|lane, at| lane.put_short(at, expected[..].into(), None))?;
        let fetched =
            self.perform(|lane, at| lane.get_bcopy(at, expected.len(), Token::default()))?;
        if fetched != expected || self.memory.get(0).view().to_vec() != expected {
            return Err(error!(Io, "the bytes were wrong"));
        }
        Ok(())
    }

    /// Checks atomics of one width, and says whether their old values come back reversed.
    fn check_atomics(&mut self, atomics: &[Atomic]) -> Result<bool> {
        let (mut straight, mut reversed) = (true, true);
        for atomic in atomics {
            self.memory.get(0).copy_from(bytes_of(&START)[..].into());
            let old = self.perform(|lane, at| lane.atomic(at, atomic, Token::default()))?;
            straight &= old == bytes_of(&START)[..atomic.width()];
            reversed &= old == bytes_of(&START.map(u64::swap_bytes))[..atomic.width()];
            let left = self.memory.get(0).view().to_vec();
            if !straight && !reversed || left != bytes_of(&atomic.apply(START)) {
                return Err(error!(Io, "the result of {atomic:x?} was wrong"));
            }
        }
        Ok(reversed)
    }
}

fn masked_cases(width: usize) -> Vec<Atomic> {
    let noise =
        |seed: u64| [1, 3, 5, 7].map(|odd: u64| seed.wrapping_mul(odd).rotate_left(odd as u32 * 8));
    let compare_mask = noise(0x0f0f_33cc_00ff_5a01);
    let (swap, swap_mask) = (noise(0x9e37_79b9_7f4a_7c15), noise(0xff00_f0f0_a5c3_0ff1));
    // It differs from the value wherever the mask says not to look.
    let matching: Wide = std::array::from_fn(|at| START[at] ^ !compare_mask[at]);
    let swap = |compare| Atomic::MaskedCompareSwap {
        width,
        compare,
        compare_mask,
        swap,
        swap_mask,
    };
    let add = |addend, boundaries| Atomic::MaskedAdd {
        width,
        addend,
        boundaries,
    };
    let ripple = [0x0200_0000_0000_0001, 0x100, 0x20_0000, 0];
    let mut cases = vec![
        swap(matching),
        add(ripple, [0; 4]),
        add(ripple, [1 << 63, 0, 0, 0]),
        add(ripple, [0, 1 << 20, 0, 0]),
        add(noise(0xd1b5_4a32_d192_ed03), noise(0x8000_0080_0010_8004)),
    ];
    cases.extend((0..width / 8).map(|word| {
        let mut compare = matching;
        compare[word] ^= 1 << compare_mask[word].trailing_zeros();
        swap(compare)
    }));
    cases
}

/// The recipe for the fabric's one port, with the masked widths that work. It fails unless puts,
/// gets and plain atomics do.
pub(super) fn run(fabric: &Arc<Fabric>, settings: &Settings) -> Result<Recipe> {
    let (port, mut settings) = (&fabric.ports[0], settings.clone());
    let mlx5 = Mlx5::for_port(port)?;
    if !port.has_atomics() {
        return Err(error!(Unsupported, "the device has no atomics"));
    }
    (settings.rc_tx_queue_len, settings.rc_rx_queue_len) = (4, 4);
    (settings.rc_tx_cq_len, settings.dc_num_dci) = (4, 1);
    let owner = Identity::generate()?;
    let memory = Buffers::new(fabric, fabric.all(), (1, size_of::<Wide>()), Rights::all())?;
    let recipe = |widths, read_depth| Recipe {
        mlx5,
        port: port.clone(),
        paths: PathSettings::new(&settings),
        widths,
        read_depth,
        known: Default::default(),
    };
    let open = |working, depth| {
        let recipes = [Some(Arc::new(recipe(
            Widths {
                working,
                reversed: 0,
            },
            depth,
        )))];
        let make = |engine: &mut _| Sessions::new(engine, &recipes, &owner, &settings);
        VerbsLane::open(fabric, owner.id, &settings, make).map(|lane| (lane, depth))
    };
    // An older libmlx5 has no raw requests, and only a recent one tells DC's own limit on reads.
    let open = |depth| open(Widths::EACH.iter().sum(), depth).or_else(|_| open(0, depth));
    let deepest = port.read_depth(port.address.read_depth);
    let lesser = [8, 4, 2, 1].into_iter().filter(|&depth| depth < deepest);
    let (lane, read_depth) =
        lesser.fold(open(deepest), |lane, depth| lane.or_else(|_| open(depth)))?;
    let mut bench = Bench {
        lane,
        memory,
        owner,
        channel: 0,
    };
    let failed = |what| move |why: Error| error!(Io, "the self-check of {what} failed: {why}");
    (bench.check_put_and_get()).map_err(failed("a put and a get"))?;
    let (add, compare, swap) = (Atomic::Add(0x1234_5678_9abc), START[0], 0x0102);
    let plain = [add, Atomic::CompareSwap { compare, swap }];
    if bench.check_atomics(&plain).map_err(failed("atomics"))? {
        let why = error!(Io, "the old value is not in host byte order");
        return Err(failed("atomics")(why));
    }
    let (mut widths, name) = (Widths::default(), &port.name);
    for width in Widths::EACH {
        match bench.check_atomics(&masked_cases(width)) {
            Ok(reversed) => {
                widths.working |= width;
                widths.reversed |= if reversed { width } else { 0 };
            }
            Err(why) => ucs::log!(INFO, "{name} has no masked atomics of {width} bytes: {why}"),
        }
    }
    Ok(recipe(widths, read_depth))
}
