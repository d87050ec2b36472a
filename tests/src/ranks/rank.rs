//! What a rank can do: talk to the others outside rucx, meet them, and signal them.

use super::channel::{self, Channel, Kind};
use crate::{PATIENCE, Patience};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::unix::net::UnixStream;

/// One participant of [`Ranks::run`](crate::Ranks::run).
///
/// The calls whose names end in `_with` keep calling `progress`, which returns how many things
/// happened. The others sleep.
#[derive(Debug)]
pub struct Rank {
    id: usize,
    size: usize,
    mail: RefCell<Mail>,
}

#[derive(Debug)]
struct Mail {
    channel: Channel,
    from: Vec<VecDeque<Vec<u8>>>,
    may_proceed: bool,
}

impl Mail {
    fn collect(&mut self) {
        while let Some(message) = self.channel.receive() {
            match message.kind {
                Kind::Bytes => self.from[message.rank].push_back(message.bytes),
                _ => self.may_proceed = true,
            }
        }
        assert!(self.channel.is_open(), "the test has ended");
    }

    fn proceed(&mut self) -> Option<()> {
        std::mem::take(&mut self.may_proceed).then_some(())
    }
}

impl Rank {
    pub(super) fn new(id: usize, size: usize, referee: UnixStream) -> Self {
        let mail = RefCell::new(Mail {
            channel: Channel::new(referee),
            from: vec![VecDeque::new(); size],
            may_proceed: false,
        });
        Self { id, size, mail }
    }

    /// Which rank this is, from 0.
    pub fn id(&self) -> usize {
        self.id
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Sends bytes to a rank, which may be this one. It does not wait for the receiver.
    pub fn send(&self, to: usize, bytes: &[u8]) {
        self.post(Kind::Bytes, to, bytes);
    }

    /// The next bytes from a rank, if they have come.
    pub fn try_recv(&self, from: usize) -> Option<Vec<u8>> {
        self.look(|mail| mail.from[from].pop_front())
    }

    /// The next bytes from a rank.
    pub fn recv(&self, from: usize) -> Vec<u8> {
        self.sleep(|mail| mail.from[from].pop_front())
    }

    /// [`Rank::recv`], making progress meanwhile.
    #[track_caller]
    pub fn recv_with(&self, from: usize, progress: impl FnMut() -> usize) -> Vec<u8> {
        self.spin("a rank's bytes", progress, |mail| {
            mail.from[from].pop_front()
        })
    }

    /// Sends `bytes` to every rank, and returns what each sent, in rank order.
    pub fn all_gather(&self, bytes: &[u8]) -> Vec<Vec<u8>> {
        (0..self.size).for_each(|to| self.send(to, bytes));
        (0..self.size).map(|from| self.recv(from)).collect()
    }

    /// Waits for all ranks that have not finished or been killed.
    pub fn barrier(&self) {
        self.post(Kind::Barrier, 0, &[]);
        self.sleep(Mail::proceed);
    }

    /// [`Rank::barrier`], making progress meanwhile.
    #[track_caller]
    pub fn barrier_with(&self, progress: impl FnMut() -> usize) {
        self.post(Kind::Barrier, 0, &[]);
        self.spin("a barrier", progress, Mail::proceed);
    }

    /// Kills a rank, which may be this one, and waits until it is gone. Its death fails no test.
    pub fn kill(&self, rank: usize) {
        self.signal(rank, libc::SIGKILL);
    }

    /// Stops a rank as a debugger would, and waits until it has stopped.
    pub fn stop(&self, rank: usize) {
        self.signal(rank, libc::SIGSTOP);
    }

    /// Lets a stopped rank continue.
    pub fn resume(&self, rank: usize) {
        self.signal(rank, libc::SIGCONT);
    }

    /// Sleeps until another rank kills this one.
    pub fn await_death(&self) -> ! {
        self.sleep(|_| None::<std::convert::Infallible>);
        unreachable!("nothing ends that sleep")
    }

    pub(super) fn finish(self) {
        self.post(Kind::Finished, 0, &[]);
    }

    fn signal(&self, rank: usize, signal: i32) {
        self.post(Kind::Signal, rank, &[signal as u8]);
        self.sleep(Mail::proceed);
    }

    fn post(&self, kind: Kind, rank: usize, bytes: &[u8]) {
        assert!(rank < self.size, "there is no rank {rank}");
        let mut mail = self.mail.borrow_mut();
        mail.channel.queue(kind, rank, bytes);
        while !mail.channel.flush() {
            channel::wait([&mail.channel], PATIENCE);
            mail.collect();
        }
    }

    fn look<T>(&self, take: impl Fn(&mut Mail) -> Option<T>) -> Option<T> {
        let mut mail = self.mail.borrow_mut();
        mail.collect();
        take(&mut mail)
    }

    fn sleep<T>(&self, take: impl Fn(&mut Mail) -> Option<T>) -> T {
        loop {
            match self.look(&take) {
                Some(value) => return value,
                None => channel::wait([&self.mail.borrow().channel], PATIENCE),
            }
        }
    }

    #[track_caller]
    fn spin<T>(
        &self,
        what: &str,
        mut progress: impl FnMut() -> usize,
        take: impl Fn(&mut Mail) -> Option<T>,
    ) -> T {
        // The others may have much to do first, and the referee keeps the test's deadline.
        let mut patience = Patience::lasting(std::time::Duration::MAX, what);
        loop {
            if let Some(value) = self.look(&take) {
                return value;
            }
            (0..8).for_each(|_| patience.turn(progress()));
        }
    }
}
