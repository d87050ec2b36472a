//! One-sided access on a lane whose device performs it, between registered buffers.

use super::port::{Port, pages};
use crate::input::{Form, Operation, Spec};
use crate::measure::{Access, Bytes, Carrier, Meter, Peer, Round};
use ucs::codec::Reader;
use ucs::memory::{Mapping, Rights};
use ucs::{Result, ViewMut, error};
use uct::{Atomic, Caps, Domain, Features, Lane, MemoryKey, Registration, Sent, Target, Token};

/// The token of an operation whose fetched data goes nowhere in the buffer.
const UNPLACED: Token = Token(u64::MAX, 0);

/// Fields drop in order: the lane stops, then memory is deregistered, and then it is unmapped.
pub struct Device {
    port: Port,
    _registrations: Vec<Box<dyn Registration>>,
    /// The source of puts and the destination of zcopy gets. Other gets land in the port's buffer.
    local: Mapping,
    exposed: Mapping,
    local_key: MemoryKey,
    /// The start of the peer's exposed memory.
    target: Target,
    size: usize,
    window: u64,
    /// How many operations were posted with a token.
    posted: u64,
}

/// Says why the device cannot perform the atomic of `spec`, if it cannot.
pub fn check_atomic(spec: &Spec, lane: &str, caps: &Caps) -> Result<()> {
    let lacks = if !caps.features.contains(Features::ATOMICS) {
        "atomics"
    } else if spec.size != 8 {
        "32-bit atomics"
    } else if spec.test.operation == Operation::Swap && caps.masked_widths & 8 == 0 {
        "swap"
    } else {
        return Ok(());
    };
    Err(error!(
        Unsupported,
        "the {lane} lane has no {lacks} of its own; the ucp tests run every atomic over it"
    ))
}

impl Device {
    pub fn new(mut port: Port, domain: &dyn Domain, spec: &Spec, peer: Peer<'_>) -> Result<Self> {
        let (local, exposed) = (pages(spec.span())?, pages(spec.span())?);
        let register = |memory: &Mapping, rights| {
            // SAFETY: here and in `Self` the registration drops first, and only views read the memory.
            unsafe { domain.register(memory.as_ptr(), memory.view().len(), true, rights) }
        };
        let ours = register(&local, Rights::empty())?;
        let open = register(&exposed, Rights::all())?;
        let mut place = (exposed.as_ptr() as u64).to_le_bytes().to_vec();
        open.remote_key().write(&mut place);
        let place = peer.exchange(place)?;
        let mut reader = Reader::new("memory key", &place);
        let target = Target {
            link: port.link,
            rail: 0,
            address: reader.u64()?,
            key: MemoryKey::read(&mut reader)?,
        };
        if spec.test.operation == Operation::Get && port.form != Form::Zcopy {
            port.inbox.buffer = Some(pages(spec.span())?);
        }
        Ok(Self {
            port,
            local_key: ours.local_key(),
            _registrations: vec![ours, open],
            local,
            exposed,
            target,
            size: spec.size,
            window: spec.window as u64,
            posted: 0,
        })
    }

    /// Posts an operation on the message at `at`, and waits until at most `open` are incomplete.
    #[inline(always)]
    fn post(
        &mut self,
        at: usize,
        open: u64,
        operation: impl Fn(&mut dyn Lane, &Target, ViewMut<'_>) -> Sent,
    ) -> Result<()> {
        let mut target = self.target;
        target.address = target.address.wrapping_add(at as u64);
        let message = self.local.view().skip(at).take(self.size);
        let later = self.port.post(|lane, _| operation(lane, &target, message));
        self.posted += u64::from(later?);
        let posted = self.posted;
        self.port.wait(|inbox| inbox.completions + open >= posted)
    }

    #[inline(always)]
    fn post_put(&mut self, at: usize, open: u64) -> Result<()> {
        let (form, key) = (self.port.form, self.local_key);
        self.post(at, open, |lane, to, data| match form {
            Form::Short => lane.put_short(to, data.view(), None),
            Form::Bcopy => lane.put_bcopy(to, data.view(), None),
            // SAFETY: the data lies in `local`, which is registered under `key` and outlives the lane.
            Form::Zcopy => unsafe { lane.put_zcopy(to, data.view(), key, None, UNPLACED) },
        })
    }
}

impl Access for Device {
    fn carrier(&mut self) -> &mut impl Carrier {
        &mut self.port
    }

    fn local(&mut self) -> &mut impl Bytes {
        self.port.inbox.buffer.as_mut().unwrap_or(&mut self.local)
    }

    fn exposed(&mut self) -> &mut impl Bytes {
        &mut self.exposed
    }

    fn put(&mut self, round: &Round, number: u64) -> Result<()> {
        self.post_put(round.offset(number), 0)
    }

    fn put_all(&mut self, round: &Round, meter: &mut Meter<'_>) -> Result<()> {
        meter.run(|number| self.post_put(round.offset(number), self.window - 1))
    }

    fn get_all(&mut self, round: &Round, meter: &mut Meter<'_>) -> Result<()> {
        let (form, key) = (self.port.form, self.local_key);
        meter.run(|number| {
            let at = round.offset(number);
            self.post(at, self.window - 1, |lane, from, into| match form {
                // SAFETY: as for a zcopy put.
                Form::Zcopy => unsafe { lane.get_zcopy(from, into, key, UNPLACED) },
                _ => lane.get_bcopy(from, into.len(), Token(at as u64, 0)),
            })
        })
    }

    fn add(&mut self) -> Result<()> {
        // With a window of one the caller waits for the answer, not for the completion.
        let open = (self.window - 1).max(1);
        self.post(0, open, |lane, at, _| {
            lane.atomic(at, &Atomic::Add(1), UNPLACED)
        })
    }

    fn fetch(&mut self, operation: Operation, old: u64) -> Result<u64> {
        let atomic = match operation {
            Operation::Swap => Atomic::MaskedCompareSwap {
                width: 8,
                compare: [0; 4],
                compare_mask: [0; 4],
                swap: [old + 1, 0, 0, 0],
                swap_mask: [u64::MAX, 0, 0, 0],
            },
            Operation::CompareSwap => Atomic::CompareSwap {
                compare: old,
                swap: old + 1,
            },
            _ => Atomic::Add(1),
        };
        self.post(0, self.window - 1, |lane, at, _| {
            lane.atomic(at, &atomic, UNPLACED)
        })?;
        Ok(u64::from_ne_bytes(self.port.inbox.fetched))
    }

    fn flush(&mut self) -> Result<()> {
        self.post(0, 0, |lane, at, _| lane.flush(at.link, UNPLACED))
    }
}
