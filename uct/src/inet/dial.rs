//! Takes a request to the first of several addresses that answers it.
//!
//! A silent address is not given up while its kernel answers, since the peer may only be busy: the
//! next one is tried beside it. An address that asks for it is dialled again, and so is one to which
//! there is no way for now, until `UCX_PEER_TIMEOUT` has passed.

use super::message::{Collector, Fault, Kind, Message};
use super::socket::Socket;
use super::timeout::PeerTimeout;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};
use ucs::event::{EventSet, Interest};
use ucs::{Detail, Error, ErrorKind, Result, error};

/// How long an address has to itself while it does not connect, and while it does not answer.
const CONNECT_ALONE: Duration = Duration::from_millis(250);
const ANSWER_ALONE: Duration = Duration::from_secs(1);
/// How soon an address is dialled again after there was no way to it.
const OUTAGE_PAUSE: Duration = Duration::from_millis(250);
/// How often an address may hang up without a word.
const MAX_HANG_UPS: u32 = 3;

/// What to say, and how.
pub struct Request {
    /// A whole message.
    pub message: Vec<u8>,
    /// Whether it must never be delivered twice.
    pub once: bool,
    pub source: Option<SocketAddr>,
    pub timeout: PeerTimeout,
    pub events: Arc<EventSet>,
    /// What `events` calls all the sockets of this dial.
    pub token: u64,
}

/// The connection and the address that answered, and what the judge made of the answer.
pub type Reached<T> = (Socket, SocketAddr, T);

struct Call {
    socket: Socket,
    sent: usize,
    answer: Collector,
}

enum Stage {
    Untried,
    Resting(Instant),
    Calling(Call),
    /// There was no way to it. It rests too, but the next address need not wait for it.
    CutOff(Instant, Error),
    Failed(Error),
}

struct Attempt {
    target: SocketAddr,
    stage: Stage,
    redials: u32,
    hang_ups: u32,
    /// Since when there has been no way to it.
    cut_since: Option<Instant>,
}

pub struct Dial {
    request: Request,
    attempts: Vec<Attempt>,
    last_start: Instant,
}

impl Request {
    fn open(&self, target: SocketAddr) -> Result<Socket> {
        let socket = Socket::new(target, &self.events).map_err(failure)?;
        self.timeout.apply(&socket).map_err(failure)?;
        // A request never fills a window, so here the kernel's own limit is safe. On loopback,
        // silence only means that a busy peer's backlog is full.
        let limit = (!target.ip().is_loopback()).then(|| self.timeout.limit());
        socket.set_tcp_user_timeout(limit).map_err(failure)?;
        if let Some(source) = self.source {
            (socket.set_reuse_address(true))
                .and_then(|()| socket.bind(&source.into()))
                .map_err(|cause| Error::os(format_args!("dial from {source}"), cause))?;
        }
        Ok(socket)
    }
}

fn failure(cause: io::Error) -> Error {
    match cause.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS) => {
            Error::os("open a socket", cause)
        }
        Some(libc::ETIMEDOUT) => error!(Unreachable, "silent for UCX_PEER_TIMEOUT"),
        code => Error::new(ErrorKind::Unreachable, cause)
            .with((code == Some(libc::ECONNREFUSED)).then_some(Detail::NobodyListens)),
    }
}

impl Call {
    fn new(socket: Socket, target: SocketAddr) -> io::Result<Self> {
        socket.connect(target)?;
        // The kernel may pick the very port that nobody listens on, and connect it to itself.
        if socket.local_addr().is_ok_and(|local| local == target) {
            return Err(io::Error::from_raw_os_error(libc::ECONNREFUSED));
        }
        Ok(Self {
            socket,
            sent: 0,
            answer: Collector::default(),
        })
    }

    fn advance(&mut self, request: &[u8]) -> Result<Option<Message>, Fault> {
        // Reading comes first: a request must not follow word that it comes too late.
        let answer = self.answer.collect(&self.socket)?;
        if answer.is_none() && self.sent < request.len() {
            let sent = self.socket.send(&request[self.sent..], &[]);
            self.sent += sent.map_err(Fault::Ended)?;
        }
        Ok(answer)
    }
}

impl Attempt {
    fn has_spoken(&self) -> bool {
        matches!(&self.stage, Stage::Calling(call) if call.sent > 0)
    }

    fn start(&mut self, request: &Request) {
        let opened = request.open(self.target);
        self.stage = match opened.map(|it| Call::new(it, self.target)) {
            Ok(Ok(call)) => Stage::Calling(call),
            Ok(Err(cause)) => self.after_end(cause, request, Instant::now()),
            Err(cause) => Stage::Failed(cause),
        };
    }

    fn rest(&mut self, now: Instant) -> Stage {
        let pause = Duration::from_millis(1 << self.redials.min(10));
        self.redials = self.redials.saturating_add(1);
        Stage::Resting(now + pause)
    }

    /// Moves on as far as it can. An error ends the whole dial.
    fn advance<T>(
        &mut self,
        request: &Request,
        now: Instant,
        judge: &mut impl FnMut(Message) -> Result<T>,
    ) -> Result<Option<Reached<T>>> {
        if matches!(self.stage, Stage::Resting(until) | Stage::CutOff(until, _) if until <= now) {
            self.start(request);
        }
        let mut call = match std::mem::replace(&mut self.stage, Stage::Untried) {
            Stage::Calling(call) => call,
            other => {
                self.stage = other;
                return Ok(None);
            }
        };
        let outcome = call.advance(&request.message);
        let asked = call.sent == request.message.len();
        self.stage = match outcome {
            Ok(None) => {
                let interest = match asked {
                    true => Interest::Read,
                    false => Interest::Both,
                };
                call.socket.watch(interest, request.token)?;
                Stage::Calling(call)
            }
            Ok(Some(answer)) if answer.kind == Kind::Again => {
                self.cut_since = None;
                self.rest(now)
            }
            Ok(Some(answer)) => match judge(answer) {
                Ok(verdict) => return Ok(Some((call.socket, self.target, verdict))),
                Err(cause) => Stage::Failed(cause),
            },
            Err(Fault::Foreign) => Stage::Failed(error!(Unreachable, "it does not speak rucx")),
            Err(Fault::Version(cause)) => Stage::Failed(cause),
            Err(Fault::Ended(cause)) if asked && request.once => {
                return Err(super::loss(self.target, cause));
            }
            Err(Fault::Ended(cause)) => self.after_end(cause, request, now),
        };
        Ok(None)
    }

    fn after_end(&mut self, cause: io::Error, request: &Request, now: Instant) -> Stage {
        use io::ErrorKind::*;
        match cause.kind() {
            HostUnreachable | NetworkUnreachable | NetworkDown
                if !self.target.ip().is_loopback()
                    && now < *self.cut_since.get_or_insert(now) + request.timeout.patience() =>
            {
                Stage::CutOff(now + OUTAGE_PAUSE, failure(cause))
            }
            TimedOut if self.target.ip().is_loopback() => self.rest(now),
            BrokenPipe | ConnectionReset | UnexpectedEof if self.hang_ups < MAX_HANG_UPS => {
                self.hang_ups += 1;
                self.rest(now)
            }
            _ if self.hang_ups > 0 => {
                Stage::Failed(error!(PeerFailed, "it hung up during the handshake"))
            }
            _ => Stage::Failed(failure(cause)),
        }
    }
}

impl Dial {
    /// Nothing happens before the first [`Dial::advance`].
    pub fn new(targets: &[SocketAddr], request: Request) -> Self {
        let attempt = |&target| Attempt {
            target,
            stage: Stage::Untried,
            redials: 0,
            hang_ups: 0,
            cut_since: None,
        };
        Self {
            request,
            attempts: targets.iter().map(attempt).collect(),
            last_start: Instant::now(),
        }
    }

    /// Whether someone may be acting on the request.
    pub fn has_spoken(&self) -> bool {
        self.attempts.iter().any(Attempt::has_spoken)
    }

    /// The local and the remote address of the latest open attempt.
    pub fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        self.attempts.iter().rev().find_map(|at| match &at.stage {
            Stage::Calling(call) => Some((call.socket.local_addr().ok()?, at.target)),
            _ => None,
        })
    }

    /// The next untried address, and when its turn comes.
    fn next_start(&self) -> Option<(usize, Instant)> {
        let any = |test: fn(&Stage) -> bool| self.attempts.iter().any(|at| test(&at.stage));
        let index = (self.attempts.iter()).position(|at| matches!(at.stage, Stage::Untried))?;
        let wait = if self.has_spoken() || any(|stage| matches!(stage, Stage::Resting(_))) {
            (!self.request.once).then_some(ANSWER_ALONE)?
        } else if any(|stage| matches!(stage, Stage::Calling(_))) {
            CONNECT_ALONE
        } else {
            Duration::ZERO
        };
        Some((index, self.last_start + wait))
    }

    /// When to advance even if no socket is ready.
    pub fn wake_at(&self) -> Option<Instant> {
        let rests = self.attempts.iter().filter_map(|at| match at.stage {
            Stage::Resting(until) | Stage::CutOff(until, _) => Some(until),
            _ => None,
        });
        rests.chain(self.next_start().map(|(_, at)| at)).min()
    }

    /// Moves on without waiting. `judge` reads each answer, and its error rules that address out.
    /// The dial is over once this returns something.
    pub fn advance<T>(
        &mut self,
        mut judge: impl FnMut(Message) -> Result<T>,
    ) -> Option<Result<Reached<T>>> {
        loop {
            let now = Instant::now();
            for index in 0..self.attempts.len() {
                let outcome = self.attempts[index].advance(&self.request, now, &mut judge);
                if let Some(outcome) = outcome.transpose() {
                    return Some(outcome);
                }
                if self.request.once && self.attempts[index].has_spoken() {
                    self.shelve_the_silent();
                }
            }
            let Some((index, _)) = self.next_start().filter(|(_, at)| *at <= now) else {
                return self.final_error().map(Err);
            };
            self.last_start = now;
            self.attempts[index].start(&self.request);
        }
    }

    fn shelve_the_silent(&mut self) {
        for attempt in &mut self.attempts {
            if !attempt.has_spoken() && !matches!(attempt.stage, Stage::Failed(_)) {
                attempt.stage = Stage::Untried;
            }
        }
    }

    /// What was tried, once everything has failed. Its kind is the most telling one.
    fn final_error(&self) -> Option<Error> {
        let (mut kind, mut detail, mut tried) = (ErrorKind::Unreachable, None, Vec::new());
        // A refusal settles it for a listener, whose addresses are one host's; a lane's may lead to others.
        let settles = |it: &Error| {
            it.kind() != ErrorKind::Unreachable || (self.request.once && it.detail().is_some())
        };
        let is_settled =
            (self.attempts.iter()).any(|at| matches!(&at.stage, Stage::Failed(it) if settles(it)));
        for attempt in self.attempts.iter().rev() {
            let cause = match &attempt.stage {
                Stage::Failed(cause) => cause,
                Stage::CutOff(_, cause) if is_settled => cause,
                _ => return None,
            };
            if cause.kind() != ErrorKind::Unreachable {
                kind = cause.kind();
            }
            detail = detail.or(cause.detail());
            tried.insert(0, format!("{} ({cause})", attempt.target));
        }
        let tried = tried.join(", ");
        let error = Error::new(kind, format!("cannot connect; tried {tried}"));
        Some(error.with(detail.filter(|_| kind == ErrorKind::Unreachable)))
    }
}
