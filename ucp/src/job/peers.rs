//! The ranks as this one knows them: an endpoint each, made on first use, and who is gone.
//!
//! A new endpoint carries a greeting, because some lanes notice a death only on a link that has
//! been used. A rank says goodbye to all that it has greeted, so one that has greeted us and ends
//! without a goodbye has died. That news is passed on over every endpoint, and each rank greets its
//! two neighbours when it joins, so that somebody is there to notice.

use crate::{Address, Claimed, Endpoint, Error, Request, Result, Worker};
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::fmt::Display;
use std::os::fd::AsFd;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};
use ucs::{codec::Reader, error, event::wait_readable};

/// The active message that carries news of a rank: what, then whose.
const NEWS: u16 = u16::MAX;
const GREETS: u8 = 0;
const LEAVES: u8 = 1;
const DIED: u8 = 2;

/// How long a rank that leaves waits for what it has sent to get out.
const LINGER: Duration = Duration::from_secs(10);
/// Bounds the search for a departed rank's last messages while others keep sending.
const LAST_LOOKS: usize = 1024;
/// How many copies of non-blocking puts are held before the next put waits for the oldest.
const MAX_PUTS: usize = 1024;

/// A send or put that owns its bytes.
pub(super) type Sending = Request<(), Vec<u8>>;

#[derive(Default)]
struct Peer {
    endpoint: OnceCell<Result<Endpoint>>,
    /// The application's endpoint, which it may close or give a handler of its own.
    lent: OnceCell<Endpoint>,
    greeting: RefCell<Option<Sending>>,
    greeted_us: Cell<bool>,
    left: Cell<bool>,
    died: Cell<bool>,
    /// Set only once all that it sent has been taken in.
    gone: OnceCell<Error>,
}

impl Peer {
    fn is_greeted(&self) -> bool {
        let mut greeting = self.greeting.borrow_mut();
        greeting.as_mut().is_none_or(Request::is_done)
    }
}

pub(super) struct Peers {
    pub rank: usize,
    pub worker: Worker,
    addresses: Vec<Address>,
    all: Vec<Peer>,
    this: Weak<Self>,
    pid: u32,
    /// The ranks that have an endpoint, this one aside.
    connected: RefCell<Vec<usize>>,
    /// The endpoints of flows.
    channels: RefCell<Vec<Endpoint>>,
    /// The ranks that have ended, but whose last messages may not have been taken in.
    departing: RefCell<Vec<(usize, Error)>>,
    gone: Cell<usize>,
    deaths: RefCell<Vec<usize>>,
    /// The deaths that no receive has reported yet.
    pub unreported: RefCell<VecDeque<usize>>,
    watches_all: Cell<bool>,
    puts: RefCell<VecDeque<(usize, Sending)>>,
    /// The first failure among the puts that are no longer listed.
    lost_put: RefCell<Option<Error>>,
    has_left: Cell<bool>,
    /// Where reductions receive.
    pub scratch: Cell<Vec<u64>>,
}

/// Puts `context` before the message of an error, which keeps its kind.
#[cold]
pub(super) fn within(context: impl Display, cause: &Error) -> Error {
    Error::new(cause.kind(), format_args!("{context}: {cause}"))
}

/// For `map_err`: says which rank an error is about.
#[inline]
pub(super) fn blame(rank: usize) -> impl Fn(Error) -> Error {
    move |cause| within(format_args!("rank {rank}"), &cause)
}

/// The bytes of a message from `rank`, however many.
pub(super) fn take(rank: usize, message: Claimed) -> Result<Vec<u8>> {
    let (len, mut bytes) = (message.info().len, Vec::new());
    let full = |_| error!(Exhausted, "no memory for {len} bytes from rank {rank}");
    bytes.try_reserve_exact(len).map_err(full)?;
    bytes.resize(len, 0);
    message.recv(&mut bytes).map_err(blame(rank))?;
    Ok(bytes)
}

fn tell(endpoint: &Endpoint, what: u8, rank: usize) -> Sending {
    let news = [&[what][..], &(rank as u32).to_le_bytes()].concat();
    endpoint.start_send_am(NEWS, news)
}

impl Peers {
    /// Returns once this rank and its two neighbours have greeted each other.
    pub fn join(
        worker: Worker,
        rank: usize,
        addresses: Vec<Address>,
        deadline: Instant,
    ) -> Result<Rc<Self>> {
        let peers = Rc::new_cyclic(|this| Self {
            rank,
            worker,
            all: addresses.iter().map(|_| Peer::default()).collect(),
            addresses,
            this: this.clone(),
            pid: std::process::id(),
            connected: RefCell::default(),
            channels: RefCell::default(),
            departing: RefCell::default(),
            gone: 0.into(),
            deaths: RefCell::default(),
            unreported: RefCell::default(),
            watches_all: false.into(),
            puts: RefCell::default(),
            lost_put: RefCell::default(),
            has_left: false.into(),
            scratch: Cell::default(),
        });
        let (this, size) = (peers.this.clone(), peers.size());
        peers.worker.on_message(NEWS, move |message| {
            if let Some(Err(cause)) = this.upgrade().map(|peers| peers.hear(message.data())) {
                ucs::log!(WARN, "ignoring news of a rank: {cause}");
            }
        })?;
        let neighbours = [(rank + 1) % size, (rank + size - 1) % size];
        neighbours.iter().for_each(|&other| peers.watch(other));
        for other in neighbours.into_iter().filter(|&other| other != rank) {
            let peer = &peers.all[other];
            peers.wait_for(other, Some(deadline), || {
                (peer.greeted_us.get() && peer.is_greeted()).then_some(())
            })?;
        }
        Ok(peers)
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.all.len()
    }

    /// When a call that starts now must end.
    pub fn deadline(&self) -> Option<Instant> {
        Instant::now().checked_add(self.worker.timeout()?)
    }

    #[inline]
    pub fn check_rank(&self, rank: usize) -> Result<()> {
        let size = self.size();
        if rank >= size {
            return Err(error!(
                InvalidInput,
                "there is no rank {rank} in a job of {size}"
            ));
        }
        Ok(())
    }

    /// The job's own endpoint to `rank`.
    #[inline]
    pub fn endpoint(&self, rank: usize) -> Result<&Endpoint> {
        self.check_rank(rank)?;
        let endpoint = match self.all[rank].endpoint.get() {
            Some(endpoint) => endpoint,
            None => self.connect(rank)?,
        };
        endpoint.as_ref().map_err(Error::clone).map_err(blame(rank))
    }

    /// As [`Peers::endpoint`], unless `rank` is known to be gone: its worker may outlast it, and
    /// would take messages that nobody receives.
    #[inline]
    pub fn recipient(&self, rank: usize) -> Result<&Endpoint> {
        self.check_rank(rank)?;
        match self.gone(rank) {
            Some(cause) => Err(cause.clone()),
            None => self.endpoint(rank),
        }
    }

    #[cold]
    fn connect(&self, rank: usize) -> Result<&Result<Endpoint>> {
        self.check_present()?;
        let (peer, address) = (&self.all[rank], &self.addresses[rank]);
        let made = peer.endpoint.get_or_init(|| self.worker.connect(address));
        match made {
            Ok(_) if rank == self.rank => {}
            Ok(endpoint) => {
                self.connected.borrow_mut().push(rank);
                let this = self.this.clone();
                endpoint.on_failure(move |cause| {
                    if let Some(peers) = this.upgrade() {
                        peers.departing.borrow_mut().push((rank, cause));
                    }
                })?;
                let greeting = tell(endpoint, GREETS, self.rank);
                peer.greeting.replace(Some(greeting));
                let deaths = self.deaths.borrow().clone();
                for dead in deaths {
                    drop(tell(endpoint, DIED, dead));
                }
            }
            Err(cause) => self.departing.borrow_mut().push((rank, cause.clone())),
        }
        Ok(made)
    }

    /// The application's endpoint to `rank`. It is always made second, so that both sides pair alike.
    pub fn lend(&self, rank: usize) -> Result<&Endpoint> {
        self.endpoint(rank)?;
        let (peer, address) = (&self.all[rank], &self.addresses[rank]);
        if let Some(lent) = peer.lent.get() {
            return Ok(lent);
        }
        let made = self.worker.connect(address).map_err(blame(rank))?;
        Ok(peer.lent.get_or_init(|| made))
    }

    /// A new endpoint to `rank` on one of the worker's channels.
    pub fn connect_channel(&self, rank: usize, channel: u16) -> Result<Endpoint> {
        self.endpoint(rank)?;
        let made = self.worker.connect_channel(&self.addresses[rank], channel);
        let made = made.map_err(blame(rank))?;
        self.channels.borrow_mut().push(made.clone());
        Ok(made)
    }

    /// Makes sure that the end of `rank` will be noticed.
    #[inline]
    pub fn watch(&self, rank: usize) {
        // A rank that cannot be reached is listed as departing.
        drop(self.endpoint(rank));
    }

    pub fn watch_all(&self) {
        if !self.watches_all.replace(true) {
            (0..self.size()).for_each(|rank| self.watch(rank));
        }
    }

    /// Why nothing more will come from a watched rank, if so.
    #[inline]
    pub fn gone(&self, rank: usize) -> Option<&Error> {
        self.all[rank].gone.get()
    }

    /// As [`Peers::gone`], for a rank that has said goodbye.
    pub fn left(&self, rank: usize) -> Option<&Error> {
        self.gone(rank).filter(|_| self.all[rank].left.get())
    }

    /// Why `ranks` can no longer be counted on: one has died, or all but this one are gone.
    pub fn deserted_by(&self, ranks: &[usize]) -> Option<Error> {
        let deaths = self.deaths.borrow();
        if let Some(dead) = deaths.iter().find(|dead| ranks.binary_search(dead).is_ok()) {
            return Some(error!(PeerFailed, "rank {dead} has died"));
        }
        let is_out = |&rank: &usize| rank == self.rank || self.gone(rank).is_some();
        (ranks.len() > 1 && ranks.iter().all(is_out))
            .then(|| error!(PeerFailed, "no other member is left"))
    }

    pub fn is_alone(&self) -> bool {
        self.gone.get() + 1 >= self.size()
    }

    /// Fails once this rank has left.
    pub fn check_present(&self) -> Result<()> {
        match self.has_left.get() {
            true => Err(error!(Closed, "this rank has left the job")),
            false => Ok(()),
        }
    }

    fn hear(&self, news: &[u8]) -> Result<()> {
        let mut news = Reader::new("news", news);
        let (what, rank) = (news.u8()?, news.u32()? as usize);
        self.check_rank(rank)?;
        match what {
            _ if rank == self.rank => {}
            GREETS => {
                self.all[rank].greeted_us.set(true);
                self.watch(rank);
            }
            LEAVES => {
                self.all[rank].left.set(true);
                let cause = error!(PeerFailed, "it has left the job");
                self.departing.borrow_mut().push((rank, cause));
            }
            DIED => self.note_death(rank),
            _ => return Err(error!(Malformed, "its kind is {what}")),
        }
        Ok(())
    }

    fn note_death(&self, rank: usize) {
        let peer = &self.all[rank];
        if peer.left.get() || peer.died.replace(true) {
            return;
        }
        self.deaths.borrow_mut().push(rank);
        self.unreported.borrow_mut().push_back(rank);
        let connected = self.connected.borrow().clone();
        for endpoint in connected.iter().flat_map(|&other| self.endpoint(other)) {
            drop(tell(endpoint, DIED, rank));
        }
    }

    /// Takes in all that has reached this host, on links that are not yet accepted too.
    pub fn settle(&self) {
        let worker = &self.worker;
        (0..LAST_LOOKS).find(|_| {
            worker.progress() == 0
                && worker.arm()
                && !wait_readable(worker.as_fd(), Some(Duration::ZERO))
        });
    }

    /// Our dial to a rank can fail while what it sent over its own dial is still unread.
    #[cold]
    fn see_off(&self) {
        let departing = self.departing.take();
        self.settle();
        for (rank, cause) in departing {
            let peer = &self.all[rank];
            let cause = match peer.left.get() {
                true => error!(PeerFailed, "rank {rank} has left the job"),
                false => within(format_args!("rank {rank} is gone"), &cause),
            };
            if peer.gone.set(cause).is_ok() && rank != self.rank {
                self.gone.set(self.gone.get() + 1);
            }
            if peer.greeted_us.get() {
                self.note_death(rank);
            }
        }
    }

    /// Makes progress once, and takes note of the ranks that have ended.
    pub fn poll(&self) {
        self.worker.progress();
        if !self.departing.borrow().is_empty() {
            self.see_off();
        }
    }

    /// Makes progress until `ready` gives a result. It is asked again whenever a rank has gone.
    pub fn wait<T>(
        &self,
        deadline: Option<Instant>,
        awaited: impl Fn() -> String,
        mut ready: impl FnMut() -> Option<Result<T>>,
    ) -> Result<T> {
        self.check_present()?;
        loop {
            let mut result = None;
            let waited = self.worker.progress_until(deadline, || {
                result = ready();
                result.is_some() || !self.departing.borrow().is_empty()
            });
            waited.map_err(|cause| within(format_args!("waiting for {}", awaited()), &cause))?;
            match result {
                Some(result) => return result,
                None => self.see_off(),
            }
        }
    }

    /// Waits for something that only `rank` can bring about.
    pub fn wait_for<T>(
        &self,
        rank: usize,
        deadline: Option<Instant>,
        mut ready: impl FnMut() -> Option<T>,
    ) -> Result<T> {
        self.check_rank(rank)?;
        self.watch(rank);
        let gone = || self.gone(rank).cloned().map(Err);
        let outcome = || ready().map(Ok).or_else(gone);
        self.wait(deadline, || format!("rank {rank}"), outcome)
    }

    /// Keeps a put to `rank` until it has ended, for [`Peers::wait_all`] to report.
    pub fn keep_put(&self, rank: usize, mut put: Sending) -> Result<()> {
        if put.is_done() {
            return put.wait().0.map_err(blame(rank));
        }
        self.puts.borrow_mut().push_back((rank, put));
        self.end_puts(MAX_PUTS);
        Ok(())
    }

    /// Lets go of the oldest puts that have ended, and waits until at most `kept` are left.
    fn end_puts(&self, kept: usize) {
        let next = || {
            let mut puts = self.puts.borrow_mut();
            let due = puts.len() > kept || puts.front_mut()?.1.is_done();
            due.then(|| puts.pop_front())?
        };
        while let Some((rank, put)) = next() {
            if let Err(cause) = put.wait().0.map_err(blame(rank)) {
                self.lost_put.borrow_mut().get_or_insert(cause);
                // Each of the others would take a whole time-out more.
                self.puts.borrow_mut().retain(|put| put.0 != rank);
            }
        }
    }

    pub fn wait_all(&self) -> Result<()> {
        self.end_puts(0);
        let flushed = self.worker.flush();
        self.lost_put.take().map_or(flushed, Err)
    }

    /// Says goodbye, and waits for what has been sent to leave this host.
    pub fn leave(&self) {
        if self.has_left.replace(true) || self.pid != std::process::id() {
            return;
        }
        let deadline = Instant::now() + LINGER;
        // The goodbye travels on another link than the flows, and must not overtake them.
        close_all(self.channels.take(), deadline);
        let mut open = Vec::new();
        for rank in self.connected.take() {
            let (peer, Ok(endpoint)) = (&self.all[rank], self.endpoint(rank)) else {
                continue;
            };
            // A rank that never answered the dial has nothing to lose, and may be busy for long.
            if peer.greeted_us.get() || peer.is_greeted() {
                drop(tell(endpoint, LEAVES, self.rank));
                open.extend(peer.lent.get().into_iter().chain([endpoint]).cloned());
            }
        }
        close_all(open, deadline);
    }
}

fn close_all(endpoints: Vec<Endpoint>, deadline: Instant) {
    let closes: Vec<_> = endpoints.into_iter().map(Endpoint::start_close).collect();
    for close in closes {
        if let Ok(Err(cause)) = close.wait_until(deadline) {
            ucs::log!(DEBUG, "leaving the job: {cause}");
        }
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        // To the others, a rank that panics has died.
        if !std::thread::panicking() {
            self.leave();
        }
    }
}
