//! The course of one test on each side: warm-up, then the timed iterations, both cut into rounds
//! that the client announces. Both sides are ready before a round's clock starts.

use super::meter::{Figures, Meter};
use super::{Alarm, Bench, Peer, Round, Spin, Traffic};
use crate::control::{Channel, Message};
use crate::input::{Layer, Pattern::PingPong, Spec};
use crate::{lane, protocol};
use std::sync::Barrier;
use std::time::{Duration, Instant};
use ucs::{Result, error};

const ITERATIONS: u64 = 1_000_000;

fn open(spec: &Spec, peer: Peer<'_>, alarm: Alarm) -> Result<Box<dyn Bench>> {
    // Shared memory is promised freely and runs out only when touched, which kills the process.
    let machine = rustix::system::sysinfo();
    let total = (machine.totalram as usize).saturating_mul(machine.mem_unit as usize);
    let message = spec.extent();
    if message.saturating_mul(2 * spec.threads) > total {
        return Err(error!(
            Exhausted,
            "messages of {message} bytes do not fit this machine's {} MiB; lower -s",
            total >> 20
        ));
    }
    match spec.test.layer {
        Layer::Lane => lane::open(spec, peer),
        Layer::Protocol => protocol::open(spec, peer, alarm),
    }
}

/// One client thread's side of a test.
pub struct Leader<'a> {
    bench: Box<dyn Bench>,
    spec: &'a Spec,
    peer: Peer<'a>,
    next: u64,
}

impl<'a> Leader<'a> {
    pub fn open(spec: &'a Spec, peer: Peer<'a>, alarm: Alarm) -> Result<Self> {
        Ok(Self {
            bench: open(spec, peer, alarm)?,
            spec,
            peer,
            next: 0,
        })
    }

    /// Measures for `budget` if `-n` does not say. The threads' timed parts `start` together, and
    /// `report` hears the figures so far and the iterations to reach.
    pub fn lead(
        mut self,
        budget: Option<Duration>,
        start: &Barrier,
        report: impl Fn(Figures, u64),
    ) -> Result<(Figures, Traffic)> {
        let mut count = self.spec.iterations.unwrap_or(ITERATIONS);
        if let (None, Some(budget)) = (self.spec.iterations, budget) {
            count = self.calibrate(budget)?;
        } else {
            self.run(self.spec.warmup.min(count.div_ceil(10)), &mut |_| {})?;
        }
        let before = self.bench.carrier().traffic();
        start.wait();
        let figures = self.run(count, &mut |figures| report(figures, count))?;
        let traffic = self.bench.carrier().traffic().since(&before);
        if let Peer::Server(channel) = self.peer {
            // No progress from here on: the server may already be closing.
            channel.send(&Message::End)?;
            channel.receive()?;
        }
        Ok((figures, traffic))
    }

    fn run(&mut self, count: u64, report: &mut dyn FnMut(Figures)) -> Result<Figures> {
        let answered = matches!(self.peer, Peer::Server(_)) && self.spec.test.pattern == PingPong;
        let mut meter = Meter::new(self.spec, 1 + u32::from(answered), count, report);
        let end = self.next + count;
        while self.next < end {
            let round = Round::new(self.spec, self.peer, self.next..end);
            self.next = round.end;
            self.bench.prepare(&round)?;
            self.ask(&Message::Round(round.start..round.end))?;
            meter.start(round.start..round.end);
            self.bench.initiate(&round, &mut meter)?;
            meter.stop();
            self.ask(&Message::Done)?;
            if self.spec.verify && round.receives {
                self.bench.check(&round)?;
            }
        }
        Ok(meter.figures())
    }

    /// Warms up with ever longer runs, and returns how many iterations fill `budget`.
    fn calibrate(&mut self, budget: Duration) -> Result<u64> {
        let mut time = |count| -> Result<_> {
            let started = Instant::now();
            let figures = self.run(count, &mut |_| {})?;
            let measured = Duration::from_secs_f64(figures.seconds * count as f64);
            Ok((started.elapsed(), measured))
        };
        // The first iteration connects and touches pages, so it says little unless it is very slow.
        if time(1)?.0 > budget * 5 {
            return Ok(1);
        }
        let (mut count, mut fixed) = (1, Duration::MAX);
        loop {
            // Announcing a round costs the same at any count, and checking its bytes does not.
            let (whole, measured) = time(count)?;
            fixed = fixed.min(whole.saturating_sub(measured));
            let share = (whole - fixed).div_duration_f64(budget);
            if share > 0.125 {
                return Ok((count as f64 / share).ceil() as u64);
            }
            count *= 4;
        }
    }

    fn ask(&mut self, message: &Message) -> Result<()> {
        let Peer::Server(channel) = self.peer else {
            return Ok(());
        };
        channel.send(message)?;
        await_done(channel, &mut *self.bench)
    }
}

fn await_done(channel: &Channel, bench: &mut dyn Bench) -> Result<()> {
    match next(channel, bench)? {
        Message::Done => Ok(()),
        _ => Err(channel.out_of_turn()),
    }
}

fn next(channel: &Channel, bench: &mut dyn Bench) -> Result<Message> {
    let mut spin = Spin::default();
    channel.receive_while(|| bench.carrier().idle(&mut spin))
}

/// Runs the server's side.
pub fn follow(spec: &Spec, channel: &Channel, alarm: Alarm) -> Result<()> {
    let bench = &mut *open(spec, Peer::Client(channel), alarm)?;
    loop {
        match next(channel, bench)? {
            Message::Round(numbers) => {
                let round = Round::new(spec, Peer::Client(channel), numbers.clone());
                if numbers.is_empty() || round.end != numbers.end {
                    return Err(channel.out_of_turn());
                }
                bench.prepare(&round)?;
                channel.send(&Message::Done)?;
                bench.respond(&round)?;
                await_done(channel, bench)?;
                if spec.verify && round.receives {
                    bench.check(&round)?;
                }
                channel.send(&Message::Done)?;
            }
            Message::End => return channel.send(&Message::Done),
            _ => return Err(channel.out_of_turn()),
        }
    }
}
