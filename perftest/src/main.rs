//! `rucx_perftest`: measures rucx between two processes, with the command line of `ucx_perftest`.
//!
//! `input` and `plan` turn options into tests, which `client` announces to `server` over `control`.
//! `measure` times them, `lane` and `protocol` hold each layer's loops, and `report` prints.

mod client;
mod control;
mod cpus;
mod input;
mod lane;
mod measure;
mod plan;
mod protocol;
mod report;
mod server;
mod supervise;

use input::{Command, Mode};
use std::process::ExitCode;
use ucs::{Result, Settings};

fn main() -> ExitCode {
    const MISUSE: u8 = 2;
    let command = match Command::parse() {
        Ok(command) => command,
        Err(cause) => {
            report::note(cause);
            return ExitCode::from(MISUSE);
        }
    };
    let Err(cause) = run(&command) else {
        return ExitCode::SUCCESS;
    };
    // The server of `--local` has told its client, which shares the terminal.
    if !command.quiet && command.mode != Mode::LocalServer {
        report::note(cause);
    }
    ExitCode::FAILURE
}

fn run(command: &Command) -> Result<()> {
    if let Mode::Print(text) = &command.mode {
        return report::print(text);
    }
    ucs::log::start(&Settings::from_env()?);
    match command.mode {
        Mode::Server | Mode::LocalServer => server::run(command),
        _ => client::run(command),
    }
}
