//! Joining a job: finds this process's rank, and every rank's address.

mod dial;
mod frame;
mod launcher;
mod local;
mod network;
mod pmi;
mod pmix;
mod root;

pub(super) use local::Children;
pub use network::{Host, NetworkFile};
#[cfg(fuzzing)]
pub use {frame::fuzz_startup, network::fuzz_network_file, pmi::fuzz_pmi};

use super::{Job, Team, peers::Peers, peers::within, tag::MAX_SIZE};
use crate::{Context, Result, Settings};
use frame::Secret;
use launcher::{detect, expected, variable};
use std::net::{IpAddr, Ipv4Addr, TcpStream};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use ucs::{error, event::wait_readable};

const SECRET: &str = "RUCX_JOB_SECRET";
const TIMEOUT: &str = "RUCX_JOB_TIMEOUT";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 86_400);
/// The least time for greeting the neighbours, when the last rank came just before the deadline.
const GREETING: Duration = Duration::from_secs(10);
/// The least time for getting the addresses from a launcher, once all ranks have come.
const GETTING: Duration = Duration::from_secs(60);

/// Where rank 0 awaits the others, and who this process is among them.
#[derive(Clone, Debug)]
struct Meeting {
    host: String,
    /// The port that the job was given, by which it is told from its neighbours.
    port: u16,
    /// The ports on which rank 0 may listen, in the order that it tries them.
    ports: Vec<u16>,
    rank: usize,
    size: usize,
}

impl Meeting {
    fn new(host: &str, port: u16, rank: usize, size: usize) -> Self {
        Self {
            host: host.trim().trim_matches(['[', ']']).into(),
            port,
            ports: vec![port],
            rank,
            size,
        }
    }

    /// The address of rank 0, if its name means this host on every host.
    fn loopback(&self) -> Option<IpAddr> {
        if self.host.eq_ignore_ascii_case("localhost") {
            return Some(Ipv4Addr::LOCALHOST.into());
        }
        self.host.parse().ok().filter(IpAddr::is_loopback)
    }
}

fn check_place(rank: usize, size: usize) -> Result<()> {
    let why = if !(1..=MAX_SIZE).contains(&size) {
        format!("a job has from 1 to {MAX_SIZE} ranks, not {size}")
    } else if rank >= size {
        format!("there is no rank {rank} in a job of {size}; ranks count from 0")
    } else {
        return Ok(());
    };
    Err(error!(InvalidInput, "{why}"))
}

/// How this process finds the others.
#[derive(Clone, Debug)]
enum Way {
    Pmi(pmi::Server),
    /// As this rank of so many.
    Pmix(usize, usize),
    Meet(Meeting),
    /// It starts this many ranks, less itself.
    Spawn(usize),
}

#[derive(Clone, Debug, Default)]
enum Origin {
    #[default]
    Launcher,
    LauncherOrLocal(usize),
    Local(usize),
    File(PathBuf, usize),
    Given(Meeting),
}

/// Chooses how to join a [`Job`]. By default that is the job of the process's launcher:
///
/// - PMI-1, as MPICH's `mpiexec` and Slurm provide it;
/// - PMIx, as Open MPI's `mpirun` provides it;
/// - `RANK` and `WORLD_SIZE`, or Open MPI's or Slurm's variables, with `MASTER_ADDR` and `MASTER_PORT`.
#[derive(Clone, Default, derive_more::Debug)]
#[debug("JobBuilder({origin:?})")]
#[must_use]
pub struct JobBuilder {
    origin: Origin,
    context: Option<Context>,
    secret: Option<String>,
    timeout: Option<Duration>,
    pub(super) warns: bool,
}

impl JobBuilder {
    fn from(self, origin: Origin) -> Self {
        Self { origin, ..self }
    }

    /// Joins as `rank` the job that a [`NetworkFile`] describes.
    pub fn network_file(self, path: impl Into<PathBuf>, rank: usize) -> Self {
        self.from(Origin::File(path.into(), rank))
    }

    /// Joins as `rank` of `size` the job whose rank 0 listens on `port` of `host`.
    pub fn meet_at(self, host: &str, port: u16, rank: usize, size: usize) -> Self {
        self.from(Origin::Given(Meeting::new(host, port, rank, size)))
    }

    /// Makes this process rank 0 of `size` on this host. The others are this program, started again
    /// with the same arguments; in them this call joins instead.
    pub fn local(self, size: usize) -> Self {
        self.from(Origin::Local(size))
    }

    /// As [`JobBuilder::local`], unless a launcher started this process.
    pub fn or_local(self, size: usize) -> Self {
        self.from(Origin::LauncherOrLocal(size))
    }

    /// Uses this context instead of a new one. A network file's `ibdev` then has no effect.
    pub fn context(mut self, context: Context) -> Self {
        self.context = Some(context);
        self
    }

    /// Admits only ranks that have the same secret, instead of that of `RUCX_JOB_SECRET`. It is
    /// never sent. PMI and PMIx need none.
    pub fn secret(mut self, secret: impl Into<String>) -> Self {
        self.secret = Some(secret.into());
        self
    }

    /// How long to wait for the other ranks, instead of the seconds of `RUCX_JOB_TIMEOUT`, or 120.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Waits, asleep, until all ranks have come. A time-out names those that have not.
    pub fn join(self) -> Result<Job> {
        let timeout = self.timeout.map_or_else(timeout_from_env, Ok)?;
        let deadline = Instant::now() + timeout.min(LONGEST_TIMEOUT);
        let mut secret = self.secret.clone().or_else(|| variable(SECRET));
        let is_given = matches!(self.origin, Origin::File(..) | Origin::Given(_));
        let (way, device) = match local::parent()? {
            Some((meeting, theirs)) if !is_given => {
                secret = Some(theirs);
                (Way::Meet(meeting), None)
            }
            _ => self.way()?,
        };
        let worker = self.make_context(device)?.worker()?;
        let (own, mut children) = (worker.address(), Children::default());
        let (rank, addresses) = match way {
            Way::Pmi(server) => pmi::exchange(&server, own, deadline)?,
            Way::Pmix(rank, size) => (rank, pmix::exchange(rank, size, own, deadline)?),
            Way::Spawn(size) => (0, children.start(size, own, deadline)?),
            Way::Meet(meeting) => {
                check_place(meeting.rank, meeting.size)?;
                let secret = Secret::new(&secret.unwrap_or_default());
                let addresses = match meeting.rank {
                    _ if meeting.size == 1 => vec![own.clone()],
                    _ if meeting.port == 0 => {
                        return Err(error!(InvalidInput, "rank 0 needs a port other than 0"));
                    }
                    0 => root::Root::open(&meeting, secret, own)?.admit(deadline, None)?,
                    _ => dial::join(&meeting, secret, own, deadline)?,
                };
                (meeting.rank, addresses)
            }
        };
        let deadline = deadline.max(Instant::now() + GREETING);
        let peers = Peers::join(worker, rank, addresses, deadline);
        let peers = peers.inspect_err(|_| children.kill())?;
        Ok(Job {
            world: Team::new(&peers, (0..peers.size()).collect(), 0),
            peers,
            teams: Default::default(),
            channels: Default::default(),
            children,
        })
    }

    /// The way in, and the RDMA device that it names.
    fn way(&self) -> Result<(Way, Option<String>)> {
        let way = match &self.origin {
            Origin::Launcher => detect()?.ok_or_else(|| {
                error!(
                    InvalidInput,
                    "no launcher started this process; use mpiexec, mpirun, srun or torchrun, or set RANK, \
                     WORLD_SIZE, MASTER_ADDR and MASTER_PORT"
                )
            })?,
            &Origin::LauncherOrLocal(size) => detect()?.unwrap_or(Way::Spawn(size)),
            &Origin::Local(size) => Way::Spawn(size),
            Origin::Given(meeting) => Way::Meet(meeting.clone()),
            &Origin::File(ref path, rank) => {
                let file = NetworkFile::read(path)?;
                let hosts = file.hosts();
                check_place(rank, hosts.len()).map_err(|cause| within(path.display(), &cause))?;
                let meeting = Meeting::new(&hosts[0].hostname, hosts[0].port, rank, hosts.len());
                return Ok((Way::Meet(meeting), hosts[rank].ibdev.clone()));
            }
        };
        Ok((way, None))
    }

    /// A context whose RDMA lanes use `device`, if it is there and the settings choose none.
    fn make_context(&self, device: Option<String>) -> Result<Context> {
        if let Some(context) = &self.context {
            return Ok(context.clone());
        }
        let mut settings = Settings::from_env()?;
        if self.warns && settings.log_level.is_none() {
            settings.set("LOG_LEVEL", "warn")?;
        }
        let builder = || Context::builder().settings(settings.clone());
        let plain = builder().build()?;
        let Some(device) = device.filter(|_| settings.net_devices.items().is_empty()) else {
            return Ok(plain);
        };
        let devices = |context: &Context, lanes: &[&str]| -> Vec<String> {
            let all = context.lanes().into_iter();
            let chosen = all.filter(|lane| lanes.contains(&lane.name));
            let devices = chosen.flat_map(|lane| lane.devices);
            devices.map(|device| device.name).collect()
        };
        // The same setting chooses the interfaces of TCP, which must stay as they are.
        let wanted = [vec![device.clone()], devices(&plain, &["tcp"])].concat();
        match builder().set("NET_DEVICES", wanted.join(",")).build() {
            Ok(context) if !devices(&context, &["rc_verbs", "dc"]).is_empty() => Ok(context),
            _ => {
                ucs::log!(
                    WARN,
                    "the network file's ibdev {device} is absent or unusable; going on without it"
                );
                Ok(plain)
            }
        }
    }
}

fn timeout_from_env() -> Result<Duration> {
    let Some(text) = variable(TIMEOUT) else {
        return Ok(DEFAULT_TIMEOUT);
    };
    let seconds = text.trim_end_matches('s').trim().parse().ok();
    let timeout = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    timeout.ok_or_else(|| expected(TIMEOUT, &text, "a number of seconds"))
}

/// The time until `deadline`, unless it has passed.
fn time_left(deadline: Instant) -> Option<Duration> {
    Some(deadline.saturating_duration_since(Instant::now())).filter(|left| !left.is_zero())
}

/// Sleeps until `socket` is readable, and says whether that was before `deadline`.
fn readable_by(socket: &TcpStream, deadline: Instant) -> bool {
    std::iter::from_fn(|| time_left(deadline)).any(|left| wait_readable(socket.as_fd(), Some(left)))
}
