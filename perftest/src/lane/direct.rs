//! One-sided access on a lane with shared memory: the lane hands over a file, and every operation
//! is then the CPU's own access to its mapping.

use super::port::{Port, pages};
use crate::input::{Form, Operation, Spec};
use crate::measure::{Access, Bytes, Carrier, Meter, Round};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, compiler_fence, fence};
use ucs::Result;
use ucs::memory::{Mapping, SharedFile};

pub struct Direct {
    port: Port,
    size: usize,
    local: Mapping,
    exposed: Mapping,
    remote: Mapping,
}

/// Evaluates `$action` with `$word` as the atomic at the start of `$memory`.
macro_rules! on_word {
    ($self:ident.$memory:ident, |$word:ident| $action:expr) => {{
        let start = $self.$memory.as_ptr();
        if $self.size == 4 {
            // SAFETY: a mapping starts a page, and both sides touch this word only atomically.
            let $word = unsafe { AtomicU32::from_ptr(start.cast()) };
            u64::from($action)
        } else {
            // SAFETY: as above.
            let $word = unsafe { AtomicU64::from_ptr(start.cast()) };
            $action
        }
    }};
}

impl Direct {
    pub fn new(mut port: Port, spec: &Spec) -> Result<Self> {
        port.protocol = "direct";
        let len = spec.span().max(8);
        let file = SharedFile::create(c"rucx_perftest", len)?;
        let exposed = file.map(0, len, None)?.touched(len)?;
        port.send(|lane, link| lane.send_file(link, 0, &file))?;
        port.wait(|inbox| inbox.file.is_some())?;
        let theirs = port.inbox.file.take().expect("it has come");
        Ok(Self {
            port,
            size: spec.size,
            local: pages(len)?,
            exposed,
            remote: theirs.map(0, len, None)?,
        })
    }

    #[inline(always)]
    fn copy(&self, from: &Mapping, to: &Mapping, at: usize) -> Result<()> {
        let from = from.view().view().skip(at);
        let to = to.view().skip(at).take(self.size);
        // Huge copies then bypass the cache, as `ucp`'s zcopy does.
        if self.port.form == Form::Zcopy {
            to.stream_from(from);
        } else {
            to.copy_from(from);
        }
        // Otherwise the compiler may merge the copies of a loop into one.
        compiler_fence(SeqCst);
        Ok(())
    }
}

impl Access for Direct {
    fn carrier(&mut self) -> &mut impl Carrier {
        &mut self.port
    }

    fn local(&mut self) -> &mut impl Bytes {
        &mut self.local
    }

    fn exposed(&mut self) -> &mut impl Bytes {
        &mut self.exposed
    }

    #[inline(always)]
    fn exposed_word(&mut self, _: usize) -> Result<u64> {
        Ok(on_word!(self.exposed, |word| word.load(Acquire)))
    }

    #[inline(always)]
    fn put(&mut self, round: &Round, number: u64) -> Result<()> {
        fence(Release);
        self.copy(&self.local, &self.remote, round.offset(number))
    }

    fn put_all(&mut self, round: &Round, meter: &mut Meter<'_>) -> Result<()> {
        meter.run(
            #[inline(always)]
            |number| self.copy(&self.local, &self.remote, round.offset(number)),
        )
    }

    fn get_all(&mut self, round: &Round, meter: &mut Meter<'_>) -> Result<()> {
        meter.run(
            #[inline(always)]
            |number| self.copy(&self.remote, &self.local, round.offset(number)),
        )
    }

    #[inline(always)]
    fn add(&mut self) -> Result<()> {
        self.fetch(Operation::FetchAdd, 0).map(drop)
    }

    #[inline(always)]
    fn fetch(&mut self, operation: Operation, old: u64) -> Result<u64> {
        Ok(on_word!(self.remote, |word| match operation {
            Operation::Swap => word.swap((old + 1) as _, AcqRel),
            Operation::CompareSwap => word
                .compare_exchange(old as _, (old + 1) as _, AcqRel, Acquire)
                .unwrap_or_else(|found| found),
            _ => word.fetch_add(1, AcqRel),
        }))
    }

    fn flush(&mut self) -> Result<()> {
        fence(SeqCst);
        Ok(())
    }
}
