//! The command line: `ucx_perftest`'s letters, and long options for what goes beyond it.

use super::catalog::{Layer, TESTS};
use super::spec::{Draft, VERIFY};
use super::{expected, misuse, number, refuse, size, value};
use lexopt::Arg::{Long, Short, Value};
use std::net::IpAddr;
use std::path::PathBuf;
use ucs::{Result, error};

/// Makes a process the server half of `--local`, with its client on standard input.
pub const LOCAL_SERVER: &str = "local-server";
const VERSION: &str = concat!("rucx_perftest ", env!("CARGO_PKG_VERSION"));
const FULL_SWEEP: &str = "8:64M";

/// Which part this process plays.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Server,
    Client(String),
    Local,
    LocalServer,
    Loopback,
    /// It only prints this text.
    Print(String),
}

/// The whole command line.
#[derive(Clone, Debug, Default)]
pub struct Command {
    pub mode: Mode,
    pub draft: Draft,
    pub batches: Vec<PathBuf>,
    /// The sizes of `--sweep`.
    pub sweep: Option<Vec<usize>>,
    /// `-c`. An empty list is `off`.
    pub cpus: Option<Vec<usize>>,
    pub port: u16,
    pub ipv6: bool,
    pub bind: Option<IpAddr>,
    pub csv: bool,
    pub json: bool,
    pub final_only: bool,
    pub separators: bool,
    pub quiet: bool,
    pub plot: Option<PathBuf>,
}

impl Command {
    /// Reads this process's arguments.
    pub fn parse() -> Result<Self> {
        let mut command = Self {
            port: 13337,
            ..Self::default()
        };
        let parser = &mut lexopt::Parser::from_env();
        while let Some(word) = parser.next().map_err(misuse)? {
            match word {
                Short('h') | Long("help") => return Ok(command.only(help().trim_end())),
                Long("version") => return Ok(command.only(VERSION)),
                Short(letter) if Draft::has(letter) => command.draft.read(letter, parser)?,
                Long("verify") => command.draft.set(VERIFY, "")?,
                Value(host) => command.play(Mode::Client(host.to_string_lossy().into()))?,
                Long("local") => command.play(Mode::Local)?,
                Long(LOCAL_SERVER) => command.play(Mode::LocalServer)?,
                Short('l') => command.play(Mode::Loopback)?,
                Short('b') => command.batches.push(parser.value().map_err(misuse)?.into()),
                Long("sweep") => {
                    let range = parser.optional_value().unwrap_or(FULL_SWEEP.into());
                    command.sweep = Some(sweep(&range.to_string_lossy())?);
                }
                Short('c') => command.cpus = Some(cpus(&value(parser)?)?),
                Short('p') => command.port = number("-p", &value(parser)?, 0..=u16::MAX)?,
                Short('6') => command.ipv6 = true,
                Long("bind") => command.bind = Some(address(&value(parser)?)?),
                Short('v') if !command.json => command.csv = true,
                Long("json") if !command.csv => command.json = true,
                Short('v') | Long("json") => return refuse("give either -v or --json"),
                Short('f') => command.final_only = true,
                Short('N') => command.separators = true,
                Short('q') => command.quiet = true,
                Short('X') => {}
                Long("plot") => command.plot = Some(parser.value().map_err(misuse)?.into()),
                Short('K') | Long("daemon-local" | "daemon-remote") => {
                    return refuse(
                        "rucx has no set-up over MADs or through a daemon; name the server's host",
                    );
                }
                other => return Err(misuse(other.unexpected())),
            }
        }
        command.settle()
    }

    fn only(self, text: &str) -> Self {
        let mode = Mode::Print(text.into());
        Self { mode, ..self }
    }

    fn play(&mut self, mode: Mode) -> Result<()> {
        match (&self.mode, &mode) {
            (old, new) if *old == Mode::Server || old == new => self.mode = mode,
            (_, Mode::Client(word)) | (Mode::Client(word), _) => {
                return refuse(format!(
                    "{word:?} reads as the server's host; give one host, or --local, or -l"
                ));
            }
            _ => return refuse("give either --local or -l"),
        }
        Ok(())
    }

    fn settle(mut self) -> Result<Self> {
        let (sized, plots) = (self.draft.sets('s'), self.plot.is_some());
        if self.mode == Mode::Server && plots {
            return refuse("only a client has results to plot; add --local, or the server's host");
        }
        if sized && self.sweep.is_some() {
            return refuse("--sweep chooses the sizes; replace -s with --sweep=FROM:TO");
        }
        if sized && plots {
            return refuse("--plot draws a sweep; replace -s with --sweep=FROM:TO");
        }
        let implied = plots || self.is_tour() && !sized;
        if implied && self.sweep.is_none() {
            self.sweep = Some(sweep(FULL_SWEEP)?);
        }
        Ok(self)
    }

    /// Whether no test is named where put and get are then meant.
    pub fn is_tour(&self) -> bool {
        let unnamed = !self.draft.sets('t') && self.batches.is_empty();
        unnamed && (self.mode == Mode::Local || self.sweep.is_some() || self.plot.is_some())
    }
}

/// The text of `-h`.
fn help() -> String {
    let mut tests = String::new();
    for test in TESTS {
        let layer = match test.layer {
            Layer::Lane => "lane",
            Layer::Protocol => "ucp",
        };
        tests += &format!("  {:14} {layer} {}\n", test.name, test.title);
    }
    include_str!("help.txt").replace("{tests}", &tests)
}

fn sweep(text: &str) -> Result<Vec<usize>> {
    let bad = || error!(InvalidInput, "--sweep={text}: expected FROM:TO, as in 8:1M");
    let (from, to) = text.split_once(':').ok_or_else(bad)?;
    let (from, to) = (size("--sweep", from)?, size("--sweep", to)?);
    if from == 0 || from > to {
        return Err(bad());
    }
    let doubling = std::iter::successors(Some(from), |size| Some(size * 2));
    Ok(doubling.take_while(|&size| size < to).chain([to]).collect())
}

fn cpus(text: &str) -> Result<Vec<usize>> {
    let mut cpus = Vec::new();
    let last = rustix::thread::CpuSet::MAX_CPU - 1;
    for item in text.split(',').filter(|_| text != "off") {
        let (from, to) = item.split_once('-').unwrap_or((item, item));
        let from = number("-c", from, 0..=last)?;
        cpus.extend(from..=number("-c", to, from..=last)?);
    }
    Ok(cpus)
}

fn address(text: &str) -> Result<IpAddr> {
    let parsed = text.trim_matches(['[', ']']).parse();
    parsed.or_else(|_| expected("--bind", text, "an IP address"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_lists_take_ranges_and_off() {
        assert_eq!(cpus("4-6,1").unwrap(), [4, 5, 6, 1]);
        assert!(cpus("off").unwrap().is_empty());
        assert!(cpus("3-1").is_err());
    }
}
