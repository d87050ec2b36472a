//! The self-check: a small lane sends to itself, and puts, gets and performs atomics on its own memory.
//!
//! Neither the direct path nor a masked atomic follows a public specification, so each is offered
//! only if the device does what it should.

use super::buffers::Buffers;
use super::{Fabric, Report, Reports, Widths};
use crate::{Armed, Atomic, Features, Header, Identity, Lane, Sent, Target, Token, Wide};
use std::time::{Duration, Instant};
use ucs::event::wait_readable;
use ucs::memory::Rights;
use ucs::{Error, Result, Settings, error};

const TIMEOUT: Duration = Duration::from_secs(5);
/// Within either half of a completion, within a doorbell, inline, and in a bounce buffer.
const SIZES: [usize; 5] = [8, 48, 150, 333, 1000];
/// No word reads the same reversed, and adding to the first carries through the next two.
const START: Wide = [
    0xfedc_ba98_7654_3210,
    u64::MAX - 0x100,
    u64::MAX - 0x20_0000,
    0x0123_4567_89ab_cdef,
];

/// The fields are dropped in this order, the memory last.
pub(crate) struct Proof {
    lane: Box<dyn Lane>,
    memory: Buffers,
    owner: Identity,
    /// A failed link's successor gets a new channel.
    channel: u32,
    heard: Reports,
}

fn bytes_of(value: &Wide) -> Vec<u8> {
    value.map(u64::to_ne_bytes).concat()
}

fn wrong_unless(right: bool) -> Result<()> {
    (right.then_some(())).ok_or_else(|| error!(Io, "the bytes were wrong"))
}

/// What has arrived: a frame's body, a notification's value or an operation's result.
fn arrival(heard: &mut Reports) -> Option<Result<Vec<u8>>> {
    match heard.queue.pop_front() {
        Some((_, Report::Down(cause))) => Some(Err(cause)),
        Some((_, Report::Frame(_, body))) => Some(Ok(body)),
        _ => (heard.notice.take().map(|it| it.to_ne_bytes().to_vec()))
            .or_else(|| heard.fetched.take())
            .map(Ok),
    }
}

impl Proof {
    /// Checks the lane that `open` makes on a fabric of one port, and returns the masked widths that
    /// work. It fails unless all else does.
    pub fn run(
        fabric: &Fabric,
        settings: &Settings,
        open: impl FnOnce(&Identity, &Settings) -> Result<Box<dyn Lane>>,
    ) -> Result<Widths> {
        // With the smallest queues, the first check goes round every ring more than once.
        let (owner, mut settings) = (Identity::generate()?, settings.clone());
        (settings.rc_tx_queue_len, settings.rc_rx_queue_len) = (4, 4);
        (settings.rc_tx_cq_len, settings.dc_num_dci) = (4, 1);
        let memory = Buffers::new(fabric, fabric.all(), (1, SIZES[4]), Rights::all())?;
        let mut proof = Self {
            lane: open(&owner, &settings)?,
            memory,
            owner,
            channel: 0,
            heard: Reports::default(),
        };
        let failed = |what| move |why: Error| error!(Io, "the self-check of {what} failed: {why}");
        let mut transfers = SIZES.iter().chain(&SIZES[1..4]).zip(0..);
        (transfers.try_for_each(|(&len, seed)| proof.check_transfers(len, seed)))
            .map_err(failed("a put, a get and a message"))?;
        let mut widths = Widths::default();
        if proof.lane.caps().features.contains(Features::ATOMICS) {
            widths = (proof.check_all_atomics(&fabric.ports[0].name)).map_err(failed("atomics"))?;
        }
        proof.check_waking().map_err(failed("waking"))?;
        Ok(widths)
    }

    fn check_all_atomics(&mut self, name: &str) -> Result<Widths> {
        let (add, compare, swap) = (Atomic::Add(0x1234_5678_9abc), START[0], 0x0102);
        let plain = [add, Atomic::CompareSwap { compare, swap }];
        if self.check_atomics(&plain)? {
            return Err(error!(Io, "the old value is not in host byte order"));
        }
        let mut widths = Widths::default();
        for width in Widths::EACH {
            match self.check_atomics(&masked_cases(width)) {
                Ok(reversed) => {
                    widths.working |= width;
                    widths.reversed |= if reversed { width } else { 0 };
                }
                Err(why) => ucs::log!(INFO, "{name} has no masked atomics of {width} bytes: {why}"),
            }
        }
        Ok(widths)
    }

    fn is_readable(&self, wait: Duration) -> bool {
        (self.lane.descriptor()).is_some_and(|it| wait_readable(it, Some(wait)))
    }

    /// Runs an operation on the memory, and returns the one thing that arrives for it.
    fn perform(
        &mut self,
        mut operation: impl FnMut(&mut Self, &Target) -> Sent,
    ) -> Result<Vec<u8>> {
        let address = self.lane.address();
        let link = self.lane.connect(&self.owner, &address, self.channel)?;
        let key = self.memory.registration.remote_key();
        let target = Target::first_rail(link, self.memory.get(0).as_ptr() as u64, &key);
        let (start, mut sent) = (Instant::now(), Sent::NoRoom);
        loop {
            let late = start.elapsed() > TIMEOUT;
            if sent == Sent::NoRoom {
                sent = operation(self, &target);
            }
            let readable = self.is_readable(Duration::ZERO);
            self.lane.service(&mut self.heard, readable);
            let result = match (arrival(&mut self.heard), sent) {
                (Some(result), _) => result,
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

    fn check_transfers(&mut self, len: usize, seed: u32) -> Result<()> {
        let bytes = Vec::from_iter((0..len).map(|at| (at * 7 + seed as usize + 1) as u8));
        let (data, header, token) = (bytes[..].into(), Header::new(0, [1]), Token::default());
        let notice = self.perform(|it, at| match len <= it.lane.caps().put.short {
            true => it.lane.put_short(at, data, Some(!seed)),
            false => it.lane.put_bcopy(at, data, Some(!seed)),
        })?;
        wrong_unless(notice == (!seed).to_ne_bytes())?;
        wrong_unless(self.memory.get(0).view().take(len).to_vec() == bytes)?;
        wrong_unless(self.perform(|it, at| it.lane.get_bcopy(at, len, token))? == bytes)?;
        wrong_unless(self.perform(|it, at| it.lane.send_bcopy(at.link, &header, data))? == bytes)
    }

    /// It comes last, and leaves its event unread.
    fn check_waking(&mut self) -> Result<()> {
        let (mut target, token) = (None, Token::default());
        self.perform(|it, &at| it.lane.get_bcopy(target.insert(at), 8, token))?;
        let start = Instant::now();
        while self.lane.arm() == Armed::Busy && start.elapsed() < TIMEOUT {
            self.lane.service(&mut self.heard, false);
        }
        let sent = target.map(|at| self.lane.get_bcopy(&at, 8, token));
        // If it has found no room, a request before it is yet to complete.
        let woken = sent != Some(Sent::Invalid) && self.is_readable(TIMEOUT);
        (woken.then_some(())).ok_or_else(|| error!(TimedOut, "a completion raised no event"))
    }

    /// Checks atomics of one width, and says whether their old values come back reversed.
    fn check_atomics(&mut self, atomics: &[Atomic]) -> Result<bool> {
        let (mut straight, mut reversed) = (true, true);
        for atomic in atomics {
            self.memory.get(0).copy_from(bytes_of(&START)[..].into());
            let old = self.perform(|it, at| it.lane.atomic(at, atomic, Token::default()))?;
            straight &= old == bytes_of(&START)[..atomic.width()];
            reversed &= old == bytes_of(&START.map(u64::swap_bytes))[..atomic.width()];
            let left = self.memory.get(0).view().take(size_of::<Wide>()).to_vec();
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
    let (bits, swap_mask) = (noise(0x9e37_79b9_7f4a_7c15), noise(0xff00_f0f0_a5c3_0ff1));
    // It differs from the value wherever the mask says not to look.
    let matching: Wide = std::array::from_fn(|at| START[at] ^ !compare_mask[at]);
    let swap = |compare, compare_mask, swap| Atomic::MaskedCompareSwap {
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
        swap(matching, compare_mask, bits),
        swap([0; 4], [0; 4], ripple),
        add(swap_mask, [u64::MAX; 4]),
        add(ripple, [0; 4]),
        add(ripple, [1 << 63, 0, 0, 0]),
        add(ripple, [0, 1 << 20, 0, 0]),
        add(noise(0xd1b5_4a32_d192_ed03), noise(0x8000_0080_0010_8004)),
    ];
    cases.extend((0..width / 8).map(|word| {
        let mut compare = matching;
        compare[word] ^= 1 << compare_mask[word].trailing_zeros();
        swap(compare, compare_mask, bits)
    }));
    cases
}
