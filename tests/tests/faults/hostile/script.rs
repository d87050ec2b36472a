//! Reads any bytes as a script: frames from a peer that follows no protocol, between the worker's
//! own calls. The fuzz target `frames` runs this too.
//!
//! Whatever the script, nothing panics, no byte lands outside a buffer or the region, and once the
//! peer has gone every request has ended and the worker holds nothing.

use super::puppet::{Body, Puppet, Report};
use crate::any_request::{AnyRequest, Requests};
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use ucp::{
    Address, Am, AtomicOp, Blocks, Context, Delivery, Destination, Endpoint, ErrorKind,
    OwnedDestination, Region, RegionOptions, RemoteRegion, Result, TagMatch, Worker, WorkerId,
};
use uct::Header;

const MARGIN: usize = 32;
const UNTOUCHED: u8 = 0xAA;
/// The kinds of frame that carry a label, whose low bits are a handler's id.
const LABELLED: [u8; 2] = [15, 16];
/// From this kind on, a body may be a table of blocks.
const TABLES: u8 = 35;
const KINDS: u8 = 39;

/// A buffer between guard bytes, which are checked when it is dropped.
struct Fenced(Vec<u8>);

impl Fenced {
    fn new(len: usize) -> Self {
        Self(vec![UNTOUCHED; len + 2 * MARGIN])
    }

    fn inside(&mut self) -> &mut [u8] {
        let end = self.0.len() - MARGIN;
        &mut self.0[MARGIN..end]
    }
}

// SAFETY: the bytes are on the heap, where moving the vector leaves them.
unsafe impl OwnedDestination for Fenced {
    fn destination(&mut self) -> Destination<'_> {
        self.inside().into()
    }
}

impl Drop for Fenced {
    fn drop(&mut self) {
        let guards = [&self.0[..MARGIN], &self.0[self.0.len() - MARGIN..]];
        assert_eq!(guards, [[UNTOUCHED; MARGIN]; 2]);
    }
}

struct Input<'a>(&'a [u8]);

impl Input<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn size(&mut self) -> usize {
        match usize::from(self.byte()) {
            small @ ..160 => small,
            large => (large - 159) * 40,
        }
    }
}

pub fn context(puppet: &Puppet, cap: &str) -> Context {
    let builder = Context::builder().settings(ucp::Settings::default());
    let builder = builder
        .set("MAX_UNEXPECTED", cap)
        .driver(Arc::new(puppet.clone()));
    builder.build().unwrap()
}

pub static PEER: LazyLock<Address> = LazyLock::new(|| {
    let worker = context(&Puppet::new(WorkerId(0)), "inf").worker();
    worker.unwrap().address().clone()
});

struct Stage<'a> {
    input: Input<'a>,
    puppet: Puppet,
    worker: Worker,
    region: Option<Region>,
    key: Vec<u8>,
    peers: Vec<RemoteRegion>,
    /// The requests that the peer's death must end, and the receives that may never have matched.
    requests: Rc<RefCell<Requests>>,
    receives: Requests,
    /// Each endpoint that was not closed, and how often its error handler has run.
    watched: Vec<Rc<Cell<usize>>>,
}

impl Stage<'_> {
    /// Mostly a word that means something: a request's name, the region, a length with flags.
    fn word(&mut self) -> u64 {
        let (choice, input) = (self.input.byte(), &mut self.input);
        let in_key = |at: usize| u64::from_le_bytes(*self.key[at..].first_chunk().unwrap());
        match choice % 16 {
            0..3 => (choice >> 4).into(),
            3..8 => {
                let heard = &self.puppet.wire().heard;
                let index = heard.len().wrapping_sub(1 + usize::from(choice >> 4));
                heard.get(index).copied().unwrap_or(0)
            }
            8 => in_key(8),
            9 => in_key(16).wrapping_add(input.size() as u64).wrapping_sub(8),
            10..13 => input.size() as u64 | u64::from(choice >> 6) << 62,
            13 => u32::from_le_bytes([0; 4].map(|_| input.byte())).into(),
            14 => u64::MAX - u64::from(choice >> 4),
            _ => u64::from_le_bytes([0; 8].map(|_| input.byte())),
        }
    }

    fn frame(&mut self, form: u8) {
        let mut header = Header::new(self.input.byte() % KINDS, [0; 4].map(|_| self.word()));
        if LABELLED.contains(&header.kind) {
            header.words[0] &= !0xFFFC;
        }
        let body = match form % 3 {
            0 => vec![form; self.input.size()],
            1 => [self.word(), self.word(), 0, 0, 0]
                .map(u64::to_le_bytes)
                .concat(),
            _ if header.kind >= TABLES => [self.input.size(), self.input.size()]
                .map(usize::to_le_bytes)
                .concat(),
            _ => Vec::new(),
        };
        self.report(
            form >> 7,
            match form & 0x70 {
                0 if !body.is_empty() => {
                    let step = body.len().div_ceil(3);
                    Report::Pieces(header, Body::new(body, step))
                }
                _ => Report::Frame(header, body),
            },
        );
    }

    fn report(&self, channel: u8, report: Report) {
        self.puppet
            .wire()
            .reports
            .entry(channel.into())
            .or_default()
            .push_back(report);
        self.turn();
    }

    /// Makes progress, and says whether nothing is left to do.
    fn turn(&self) -> bool {
        // A lane with no link is otherwise looked at by the clock, and no script would repeat.
        if self.puppet.wire().up.is_empty() {
            self.worker.arm();
        }
        self.worker.progress() == 0
    }

    fn connect(&mut self, channel: u8) {
        let endpoint = self.worker.connect_channel(&PEER, channel.into()).unwrap();
        let calls = Rc::new(Cell::new(0));
        self.watched.push(calls.clone());
        let count = move |_| calls.set(calls.get() + 1);
        endpoint.on_failure(count).unwrap();
        self.peers.push(endpoint.unpack(&self.key).unwrap());
    }

    fn begin(&mut self, choice: u8) -> Option<Box<dyn AnyRequest>> {
        let (size, which) = (self.input.size(), usize::from(choice >> 6));
        let index = self.peers.len().checked_sub(1 + which)?;
        let (remote, data) = (&self.peers[index], || vec![choice; size]);
        let (endpoint, am) = (remote.endpoint(), Am::new(1).header(b"head").with_reply());
        let blocks = || {
            Blocks::strided((0..1, 0..1), (2, 1), size / 2)
                .unwrap()
                .notify(1)
        };
        Some(match choice % 16 {
            0 => Box::new(endpoint.start_send(1, data())),
            1 => Box::new(endpoint.start_send_sync(1, data())),
            2 => Box::new(endpoint.start_send_am(am, data())),
            3 => Box::new(endpoint.start_send_am(am.delivery(Delivery::Rendezvous), data())),
            4 => Box::new(endpoint.start_stream_send(vec![choice; size * 40])),
            5 => Box::new(endpoint.start_stream_recv(Fenced::new(size))),
            6 => Box::new(endpoint.start_stream_recv_all(Fenced::new(size))),
            7 => Box::new(remote.start_put_notify(0, data(), 1)),
            8 if size % 2 == 1 => Box::new(remote.start_put_blocks(&blocks(), data())),
            8 => Box::new(remote.start_put(0, data())),
            9 if size % 2 == 1 => Box::new(remote.start_get_blocks(&blocks(), Fenced::new(size))),
            9 => Box::new(remote.start_get(0, Fenced::new(size))),
            10 => Box::new(remote.start_fetch(size & !7, AtomicOp::Add, 1u64)),
            11 => Box::new(remote.start_masked_fetch_add(0, [1; 2], [0; 2])),
            12 => Box::new(endpoint.start_flush()),
            13 => Box::new(endpoint.fence().map(|()| self.worker.start_flush()).ok()?),
            14 => Box::new(self.take_endpoint(index).start_close()),
            _ => {
                self.take_endpoint(index).force_close();
                return None;
            }
        })
    }

    fn take_endpoint(&mut self, index: usize) -> Endpoint {
        self.watched.remove(index);
        self.peers.remove(index).endpoint().clone()
    }

    fn act(&mut self) {
        let (action, detail) = (self.input.byte(), self.input.byte());
        match action % 32 {
            0..12 => self.frame(detail),
            12..20 => {
                let request = self.begin(detail);
                self.requests.borrow_mut().extend(request);
            }
            20..23 => {
                let which = TagMatch::masked((detail & 3).into(), (detail >> 6).into());
                let into = Fenced::new(self.input.size());
                self.receives.push(match self.worker.try_claim(which) {
                    Some(message) if action > 127 => Box::new(message.start_recv(into)),
                    _ => Box::new(self.worker.start_recv(which, into)),
                });
            }
            23 => {
                let mut requests = self.requests.borrow_mut();
                let list = if action > 127 {
                    &mut self.receives
                } else {
                    &mut *requests
                };
                let index = usize::from(detail).checked_rem(list.len());
                let request = index.map(|index| list.remove(index));
                drop(requests);
                if let Some(request) = request.filter(|_| detail < 128) {
                    let _outcome = request.end();
                }
            }
            24 | 25 => self.connect(detail >> 7),
            26 => self.puppet.wire().room = (detail < 128).then_some((detail % 4).into()),
            27 => self.puppet.wire().gathers = detail < 128,
            28 if detail < 64 => self.report(detail & 1, Report::Down),
            29 if detail < 16 => self.region = None,
            _ => _ = self.turn(),
        }
    }

    /// Handler 0 takes whole messages, 1 answers them, 2 takes envelopes, and 3 comes late.
    fn set_handlers(&self) -> Result<()> {
        let (replies, fetches) = (self.requests.clone(), self.requests.clone());
        self.worker
            .on_message(0, |message| drop(message.take_data()))?;
        self.worker.on_message(1, move |message| {
            if let Some(endpoint) = message.reply_endpoint() {
                let reply =
                    endpoint.start_send_am(Am::new(0).header(message.header()), vec![1; 300]);
                replies.borrow_mut().push(Box::new(reply));
            }
        })?;
        self.worker.on_message_or_rendezvous(2, move |message| {
            if let Some(data) = message.rendezvous() {
                fetches
                    .borrow_mut()
                    .push(Box::new(data.start_recv(Fenced::new(100))));
            }
        })
    }

    fn settle(&self) {
        let quiet = (0..100_000).any(|_| self.turn());
        assert!(quiet, "the worker never comes to rest");
    }

    fn finish(mut self) {
        self.worker.on_message(3, |_| ()).unwrap();
        self.settle();
        (0..2).for_each(|channel| self.report(channel, Report::Down));
        self.settle();
        for mut request in self.requests.take() {
            assert!(request.is_done(), "a request has outlived its peer");
        }
        for receive in self.receives.drain(..) {
            let kind = receive.end().map_err(|error| error.kind());
            assert_ne!(kind, Err(ErrorKind::TimedOut), "a receive hangs");
        }
        assert!(self.watched.iter().all(|calls| calls.get() == 1));
        self.peers.clear();
        while self.worker.try_claim(TagMatch::ANY).is_some() {}
        self.settle();
        assert_eq!(self.worker.census(), [0; 3]);
        assert_eq!(self.worker.unexpected_bytes(), 0);
    }
}

/// Plays one script. The process must refuse large allocations, since a peer may announce any size.
pub fn play(script: &[u8]) {
    let (mut input, puppet) = (Input(script), Puppet::new(PEER.worker()));
    let context = context(&puppet, ["128M", "1K"][usize::from(input.byte() % 2)]);
    let mut memory = Fenced::new(4000);
    let start = memory.inside().as_mut_ptr();
    // SAFETY: the stage drops the region before `memory` is used again.
    let region = unsafe { context.register_raw(start, 4000, RegionOptions::default()) }.unwrap();
    let mut stage = Stage {
        input,
        puppet,
        worker: context.worker().unwrap(),
        key: region.key(),
        region: Some(region),
        peers: Vec::new(),
        requests: Rc::default(),
        receives: Vec::new(),
        watched: Vec::new(),
    };
    stage.worker.set_timeout(Some(Duration::ZERO));
    stage.set_handlers().unwrap();
    stage.connect(0);
    while !stage.input.0.is_empty() {
        stage.act();
    }
    stage.finish();
}
