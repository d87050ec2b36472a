//! The accept queue: a listening socket, and its connections that have not been answered yet.
//!
//! Silent connections are capped and timed out. One is put out only after a last look at it, and
//! its owner then dials again, so neither a slow dialler nor a slow acceptor loses anything. One
//! dialler's requests come out in the order of its dials.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};
use ucs::event::{Interest, Watched};
use ucs::{Error, Result, Settings};

/// The event token of the listener and of every connection in its queue. No link has this number.
pub const TOKEN: u64 = 1 << 32;
/// The most connections that one call accepts.
pub const BATCH: usize = 64;
/// How long the listener is left alone when no connection can be accepted.
const RETRY: Duration = Duration::from_millis(10);
/// From this age a silent connection gives up its descriptor to one that waits for it.
const DISPENSABLE_AFTER: Duration = Duration::from_millis(100);

/// A listening socket that knows what its diallers must say first.
pub trait Listener: AsFd {
    /// A connection whose request is not whole yet.
    type Silent;
    /// A connection with a good request.
    type Arrival;
    const MAX_SILENT: usize;
    /// A dialler needs a moment between connecting and speaking, whatever the settings say.
    const MIN_TIMEOUT: Duration;

    /// A second listening socket, from which it accepts too.
    fn second(&mut self) -> Option<&mut Watched<OwnedFd>> {
        None
    }

    /// Accepts a connection, and returns it unless it was turned away at once.
    fn accept(&self) -> io::Result<Option<Self::Silent>>;

    /// Reads from a connection. After the `last` look it must not stay silent.
    fn hear(&self, connection: Self::Silent, last: bool) -> Hearing<Self>;
}

/// What came of reading from a connection.
pub enum Hearing<L: Listener + ?Sized> {
    /// It is watched under [`TOKEN`].
    Silent(L::Silent),
    Arrived(L::Arrival),
    Gone,
}

pub struct AcceptQueue<L: Listener> {
    pub listener: Watched<L>,
    pub arrivals: VecDeque<L::Arrival>,
    /// Since when, and why, waiting connections cannot be accepted.
    pub starved: Option<(Instant, Error)>,
    retry_at: Instant,
    timeout: Duration,
    /// Oldest first, each with the time when it was accepted.
    silent: VecDeque<(L::Silent, Instant)>,
}

impl<L: Listener> AcceptQueue<L> {
    pub fn new(listener: Watched<L>, settings: &Settings) -> Result<Self> {
        let longest = Duration::from_secs(86_400);
        let mut queue = Self {
            listener,
            arrivals: VecDeque::new(),
            starved: None,
            retry_at: Instant::now(),
            timeout: settings.handshake_timeout.clamp(L::MIN_TIMEOUT, longest),
            silent: VecDeque::new(),
        };
        queue.watch().map(|()| queue)
    }

    fn watch(&mut self) -> Result<()> {
        self.listener.watch(Interest::Read, TOKEN)?;
        (self.listener.second()).map_or(Ok(()), |it| it.watch(Interest::Read, TOKEN))
    }

    fn has_dialler(&mut self) -> bool {
        self.listener.is_readable() || self.listener.second().is_some_and(|it| it.is_readable())
    }

    /// When [`AcceptQueue::admit`] is due even if no event says so.
    pub fn wake_at(&self) -> Option<Instant> {
        let retry = self.starved.as_ref().map(|_| self.retry_at);
        retry.or(self.silent.front().map(|first| first.1 + self.timeout))
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.wake_at().is_some_and(|at| at <= now)
    }

    /// Accepts a batch, sorts out those that have spoken or are overdue, and says whether more may wait.
    pub fn admit(&mut self) -> bool {
        let accepted = self.accept();
        for _ in 0..self.silent.len() {
            self.hear_oldest(false);
        }
        while self.silent.len() > L::MAX_SILENT || self.oldest_has_waited(self.timeout) {
            self.hear_oldest(true);
        }
        match accepted.and_then(|more| self.watch().map(|()| more)) {
            Ok(true) => return true,
            Ok(false) => self.starved = None,
            Err(cause) => {
                self.listener.unwatch();
                self.listener.second().map(Watched::unwatch);
                self.retry_at = Instant::now() + RETRY;
                self.starved.get_or_insert_with(|| {
                    ucs::log!(WARN, "peers have to wait: {cause}");
                    (Instant::now(), cause)
                });
            }
        }
        false
    }

    /// Has a last look at all silent connections.
    pub fn hear_last(&mut self) {
        (0..self.silent.len()).for_each(|_| self.hear_oldest(true));
    }

    fn accept(&mut self) -> Result<bool> {
        for _ in 0..BATCH {
            match self.listener.accept().map_err(|it| (it.kind(), it)) {
                Ok(new) => self.silent.extend(new.map(|it| (it, Instant::now()))),
                Err((ErrorKind::WouldBlock, _)) => return Ok(false),
                Err((ErrorKind::ConnectionAborted | ErrorKind::Interrupted, _)) => {}
                // The kernel looks for a free descriptor before it looks for a connection.
                Err(_) if !self.has_dialler() => return Ok(false),
                Err(_) if self.oldest_has_waited(DISPENSABLE_AFTER) => self.hear_oldest(true),
                Err((_, cause)) => return Err(Error::os("accept a connection", cause)),
            }
        }
        Ok(true)
    }

    fn oldest_has_waited(&self, span: Duration) -> bool {
        self.silent.front().is_some_and(|it| it.1.elapsed() >= span)
    }

    /// A connection that stays silent goes to the back.
    fn hear_oldest(&mut self, last: bool) {
        if let Some((connection, since)) = self.silent.pop_front() {
            match self.listener.hear(connection, last) {
                Hearing::Silent(it) if !last => self.silent.push_back((it, since)),
                Hearing::Arrived(arrival) => self.arrivals.push_back(arrival),
                _ => {}
            }
        }
    }
}
