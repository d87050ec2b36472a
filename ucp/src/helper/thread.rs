//! The helper's loop: it sleeps until a task's time has come or one of its descriptors has news.
//!
//! The helper may have displaced the holder of a mutex. std's then sleeps, whereas `parking_lot`'s would yield,
//! and the helper would not run again before the scheduler's next tick.

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::thread::{MembarrierCommand, membarrier};
use std::collections::BTreeSet;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use ucs::Result;
use ucs::event::{EventSet, Interest, Timer, failed};
use ucs::slab::{Handle, Slab};
use ucs::sync::lock;

pub(super) trait Task: Send + Sync {
    /// Its time, which was `due`, has come; or else one of its descriptors has news.
    fn run(&self, agenda: &Agenda, due: Option<Instant>);
}

#[derive(Default)]
struct Tasks {
    all: Slab<Weak<dyn Task>>,
    times: BTreeSet<(Instant, u64)>,
    /// What the timer has been set for.
    alarm: Option<Instant>,
    stopped: bool,
}

pub(super) struct Agenda {
    events: EventSet,
    timer: Timer,
    epoch: Instant,
    tasks: Mutex<Tasks>,
}

impl Agenda {
    pub fn new() -> Result<Self> {
        let (events, timer) = (EventSet::new()?, Timer::new()?);
        events.add(timer.as_fd(), Interest::Read, Handle::NONE.to_bits())?;
        Ok(Self {
            events,
            timer,
            epoch: Instant::now(),
            tasks: Mutex::default(),
        })
    }

    pub fn add(&self, task: Weak<dyn Task>) -> Handle {
        lock(&self.tasks).all.insert(task)
    }

    /// Gives a task a set of descriptors, which is not heard yet.
    pub fn add_set(&self, set: &EventSet, task: Handle) -> Result<()> {
        let data = EventData::new_u64(task.to_bits());
        epoll::add(&self.events, set, data, EventFlags::ET).map_err(failed("watch a worker"))
    }

    /// A set is heard by its edges, since a worker's stays readable for as long as its owner has
    /// something to collect.
    pub fn hear(&self, set: &EventSet, task: Handle, heard: bool) {
        let mut flags = EventFlags::ET;
        flags.set(EventFlags::IN, heard);
        // It fails only for a set that was never added.
        _ = epoll::modify(&self.events, set, EventData::new_u64(task.to_bits()), flags);
    }

    pub fn remove<'a>(&self, task: Handle, sets: impl Iterator<Item = &'a EventSet>) {
        sets.for_each(|set| self.events.remove(set.as_fd()));
        lock(&self.tasks).all.remove(task);
    }

    /// A time about `pause` from now. Tasks with the same pause get the same, and so share a wake-up.
    pub fn after(&self, pause: Duration) -> Instant {
        let earliest = (self.epoch.elapsed() + pause / 2).as_nanos() as u64;
        self.epoch
            + Duration::from_nanos(earliest.next_multiple_of((pause.as_nanos() as u64).max(1)))
    }

    pub fn reschedule(&self, task: Handle, old: Option<Instant>, new: Option<Instant>) {
        let tasks = &mut *lock(&self.tasks);
        if old != new {
            old.map(|old| tasks.times.remove(&(old, task.to_bits())));
            tasks.times.extend(new.map(|new| (new, task.to_bits())));
            self.set_alarm(tasks);
        }
    }

    fn set_alarm(&self, tasks: &mut Tasks) {
        let first = tasks.times.first().map(|first| first.0);
        if !tasks.stopped && std::mem::replace(&mut tasks.alarm, first) != first {
            self.timer
                .set(first.map(|at| at.saturating_duration_since(Instant::now())));
        }
    }

    pub fn stop(&self) {
        let mut tasks = lock(&self.tasks);
        tasks.stopped = true;
        self.timer.set(Some(Duration::ZERO));
    }

    fn run_task(&self, id: u64, due: Option<Instant>) {
        let task = lock(&self.tasks).all.get(Handle::from_bits(id)).cloned();
        let task = task.as_ref().and_then(Weak::upgrade);
        task.inspect(|task| task.run(self, due));
    }

    fn next_due(&self, now: Instant) -> Option<(Instant, u64)> {
        let times = &mut lock(&self.tasks).times;
        times.first().filter(|first| first.0 <= now)?;
        times.pop_first()
    }

    fn run(&self) {
        let mut space = [MaybeUninit::uninit(); 16];
        loop {
            match epoll::wait(&self.events, &mut space, None) {
                Ok((events, _)) => events
                    .iter()
                    .for_each(|it| self.run_task(it.data.u64(), None)),
                // A debugger has stopped the process.
                Err(rustix::io::Errno::INTR) => {}
                Err(cause) => return tracing::warn!("the helper thread has stopped: {cause}"),
            }
            let now = Instant::now();
            while let Some((due, id)) = self.next_due(now) {
                self.run_task(id, Some(due));
            }
            let tasks = &mut *lock(&self.tasks);
            if tasks.stopped {
                return;
            }
            self.set_alarm(tasks);
        }
    }
}

pub(super) fn spawn(agenda: Arc<Agenda>) -> Result<JoinHandle<()>> {
    crate::process::spawn("rucx-helper", move || {
        // This takes milliseconds, and so must not wait until a worker is borrowed.
        _ = membarrier(MembarrierCommand::RegisterPrivateExpedited);
        agenda.run();
    })
}
