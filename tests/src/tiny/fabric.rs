//! What lies between the test lanes of a process: their links, and the work on its way.

use super::memory::Memory;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use ucs::event::Signal;
use ucs::memory::Rights;
use ucs::{Error, View, ViewMut, error};
use uct::{Atomic, Header, Link, MemoryKey, Secret, Target, Token, WorkerId};

/// How many frames and notifications a link may have on their way.
const WINDOW: usize = 6;
/// How much work a rail holds.
const DEPTH: usize = 4;

/// What a lane will tell its sink.
pub(super) enum Report {
    Up,
    Down(Error),
    Frame(Header, Vec<u8>),
    /// A zcopy frame, and how much of it has been read.
    Pieces(Header, Vec<u8>, usize),
    Notified(u32),
    Completed(Token, Vec<u8>),
}

/// The caller's memory, which is touched as late as possible.
#[derive(Clone, Copy)]
pub(super) struct Borrowed {
    pub start: usize,
    pub len: usize,
    pub key: MemoryKey,
    pub token: Token,
}

pub(super) enum Work {
    Deliver(Report),
    Put(Target, Vec<u8>, Option<u32>),
    PutFrom(Target, Borrowed, Option<u32>),
    Get(Target, usize, Token),
    GetInto(Target, Borrowed),
    Atomic(Target, Atomic, Token),
}

impl Work {
    pub fn takes_credit(&self) -> bool {
        matches!(
            self,
            Self::Deliver(_) | Self::Put(.., Some(_)) | Self::PutFrom(.., Some(_))
        )
    }
}

/// One side of a link.
pub(super) struct End {
    pub peer: WorkerId,
    pub channel: u32,
    /// The peer's name for the link, until it fails.
    pub far: Option<Link>,
    /// Whether the lane's caller has been given the link.
    pub known: bool,
    pub credits_used: usize,
    /// The rail on which the last operation found no room.
    pub blocked: Option<usize>,
    /// The rails on which room is to be reported, one bit each.
    pub awaited: u8,
    /// Frames that wait for `push`.
    pub gathered: Vec<Work>,
    pub owes_written: bool,
    /// Work with its serial number.
    pub rails: [VecDeque<(u64, Work)>; 2],
    /// Each waits for the work up to a serial number.
    pub flushes: VecDeque<(u64, Token)>,
    pub serial: u64,
}

impl End {
    pub fn has_room(&self, rail: usize) -> bool {
        self.far.is_some() && self.credits_used < WINDOW && self.rails[rail].len() < DEPTH
    }

    pub fn has_awaited_room(&self) -> bool {
        (0..self.rails.len()).any(|rail| self.awaited & 1 << rail != 0 && self.has_room(rail))
    }

    pub fn post(&mut self, rail: usize, work: Work) {
        self.serial += 1;
        self.rails[rail].push_back((self.serial, work));
    }

    pub fn post_gathered(&mut self) {
        for work in std::mem::take(&mut self.gathered) {
            self.post(0, work);
        }
    }

    pub fn is_working(&self) -> bool {
        self.rails.iter().any(|rail| !rail.is_empty())
    }
}

/// One lane's share of the fabric.
pub(super) struct Station {
    pub secret: Secret,
    pub memory: Option<Arc<Memory>>,
    pub signal: Arc<Signal>,
    pub armed: bool,
    pub ends: BTreeMap<u32, End>,
    pub reports: VecDeque<(Link, Report)>,
}

impl Station {
    pub fn add(&mut self, peer: WorkerId, channel: u32) -> Link {
        let free = (0..).find(|index| !self.ends.contains_key(index));
        let link = Link(free.expect("a free index"));
        let end = End {
            peer,
            channel,
            far: None,
            known: false,
            credits_used: 0,
            blocked: None,
            awaited: 0,
            gathered: Vec::new(),
            owes_written: false,
            rails: Default::default(),
            flushes: VecDeque::new(),
            serial: 0,
        };
        self.ends.insert(link.0, end);
        link
    }

    pub fn report(&mut self, link: Link, report: Report) {
        self.reports.push_back((link, report));
        self.wake();
    }

    fn wake(&mut self) {
        if std::mem::take(&mut self.armed) {
            self.signal.raise();
        }
    }
}

pub(super) struct Fabric {
    pub stations: BTreeMap<WorkerId, Station>,
}

pub(super) fn fabric() -> MutexGuard<'static, Fabric> {
    static FABRIC: Mutex<Fabric> = Mutex::new(Fabric {
        stations: BTreeMap::new(),
    });
    FABRIC.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts the thread that stands for the device, which gets on with work that nobody polls for.
pub(super) fn start_device() {
    static ONCE: std::sync::Once = std::sync::Once::new();
    let run = || loop {
        std::thread::sleep(Duration::from_millis(2));
        let mut fabric = fabric();
        for id in fabric.stations.keys().copied().collect::<Vec<_>>() {
            for link in fabric.working(id) {
                (0..2).rev().for_each(|rail| fabric.drain(id, link, rail));
            }
        }
    };
    ONCE.call_once(|| {
        std::thread::spawn(move || {
            let _: std::thread::Result<()> = std::panic::catch_unwind(run);
            std::process::exit(101);
        });
    });
}

impl Fabric {
    pub fn station(&mut self, id: WorkerId) -> &mut Station {
        self.stations.get_mut(&id).expect("an open lane")
    }

    pub fn end(&mut self, id: WorkerId, link: Link) -> &mut End {
        self.station(id).ends.get_mut(&link.0).expect("a link")
    }

    pub fn working(&self, id: WorkerId) -> Vec<Link> {
        let ends = self.stations[&id].ends.iter();
        let working = ends.filter(|(_, end)| end.is_working());
        working.map(|(&index, _)| Link(index)).collect()
    }

    /// Gives the sender of a frame or notification that arrived on `link` its credit back.
    pub fn refund(&mut self, id: WorkerId, link: Link) {
        let End { peer, far, .. } = *self.end(id, link);
        if let Some(far) = far {
            let sender = self.end(peer, far);
            sender.credits_used -= 1;
            if sender.blocked.is_some() || sender.awaited != 0 {
                self.station(peer).wake();
            }
        }
    }

    /// Drops the work of both ends, and has each report the link down after what has arrived.
    pub fn fail(&mut self, id: WorkerId, link: Link, cause: Error) {
        let end = self.end(id, link);
        let Some(far) = end.far.take() else { return };
        let peer = end.peer;
        (end.rails, end.flushes, end.gathered) = Default::default();
        end.owes_written = false;
        self.station(id).report(link, Report::Down(cause.clone()));
        self.fail(peer, far, cause);
    }

    pub fn drain(&mut self, id: WorkerId, link: Link, rail: usize) {
        while !self.end(id, link).rails[rail].is_empty() {
            self.step(id, link, rail);
        }
    }

    /// Performs the first work of a rail.
    pub fn step(&mut self, id: WorkerId, link: Link, rail: usize) {
        let Some((_, work)) = self.end(id, link).rails[rail].pop_front() else {
            return;
        };
        if self.perform(id, link, work).is_none() {
            return self.fail(id, link, error!(PeerFailed, "remote access error"));
        }
        let end = self.end(id, link);
        let firsts = end.rails.iter().flat_map(VecDeque::front);
        let oldest = firsts.map(|first| first.0).min().unwrap_or(u64::MAX);
        let done = end.flushes.partition_point(|flush| flush.0 < oldest);
        for (_, token) in end.flushes.drain(..done).collect::<Vec<_>>() {
            let report = Report::Completed(token, Vec::new());
            self.station(id).report(link, report);
        }
    }

    /// Gives nothing if the target's key does not allow the work.
    fn perform(&mut self, id: WorkerId, link: Link, work: Work) -> Option<()> {
        let End { peer, far, .. } = *self.end(id, link);
        let [ours, theirs] = [id, peer].map(|id| self.stations[&id].memory.clone());
        let borrow = |local: Borrowed, write| {
            ours.as_ref()?
                .check(local.key, local.start, local.len, write);
            // SAFETY: the caller of the zcopy operation keeps the bytes valid until it completes.
            Some(unsafe { ViewMut::from_raw(local.start as *mut u8, local.len) })
        };
        let write = |at: &Target, data: View<'_>| {
            let memory = theirs.as_ref()?;
            memory.access(at, data.len(), Rights::WRITE, |to| to.copy_from(data))
        };
        let read = |at: &Target, len| {
            let memory = theirs.as_ref()?;
            memory.access(at, len, Rights::READ, |from| from.view().to_vec())
        };
        let (arrival, completion) = match work {
            Work::Deliver(report) => (Some(report), None),
            Work::Put(at, data, notify) => {
                write(&at, data[..].into())?;
                (notify.map(Report::Notified), None)
            }
            Work::PutFrom(at, local, notify) => {
                write(&at, borrow(local, false)?.view())?;
                let completion = (local.token, Vec::new());
                (notify.map(Report::Notified), Some(completion))
            }
            Work::Get(at, len, token) => (None, Some((token, read(&at, len)?))),
            Work::GetInto(at, local) => {
                borrow(local, true)?.copy_from(read(&at, local.len)?[..].into());
                (None, Some((local.token, Vec::new())))
            }
            Work::Atomic(at, atomic, token) => {
                let update = |word: ViewMut<'_>| apply(&atomic, word);
                let memory = theirs.as_ref()?;
                let old = memory.access(&at, atomic.width(), Rights::ATOMIC, update)?;
                (None, Some((token, old)))
            }
        };
        if let Some(report) = arrival {
            self.station(peer).report(far?, report);
        }
        if let Some((token, fetched)) = completion {
            let report = Report::Completed(token, fetched);
            self.station(id).report(link, report);
        }
        Some(())
    }
}

/// Like a device's, it is atomic against other such calls and not against a CPU's atomics.
fn apply(atomic: &Atomic, target: ViewMut<'_>) -> Vec<u8> {
    let (old, mut words) = (target.view().to_vec(), [0; 4]);
    for (word, bytes) in words.iter_mut().zip(old.as_chunks().0) {
        *word = u64::from_ne_bytes(*bytes);
    }
    let new = atomic.apply(words).map(u64::to_ne_bytes);
    target.copy_from(new.as_flattened().into());
    old
}
