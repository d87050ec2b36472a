//! A job of local processes: rank 0 starts this program again for each of the others.

use super::frame::Secret;
use super::{Meeting, check_place, launcher::variable, root::Root, time_left};
use crate::{Address, Error, Result};
use serde_json::json;
use std::env::{args_os, current_exe};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use ucs::{error, event::failed};

/// Tells a started process its rank, the size, the port of rank 0 and the secret, as a JSON list.
const PARENT: &str = "RUCX_JOB_PARENT";
const HOST: &str = "127.0.0.1";
const NAP: Duration = Duration::from_millis(10);

/// The meeting and secret of the job that started this process, if one did.
pub(super) fn parent() -> Result<Option<(Meeting, String)>> {
    let Some(text) = variable(PARENT) else {
        return Ok(None);
    };
    let (rank, size, port, secret) = serde_json::from_str(&text)
        .map_err(|_| error!(InvalidInput, "{PARENT} is rucx's own variable; unset it"))?;
    Ok(Some((Meeting::new(HOST, port, rank, size), secret)))
}

/// The processes that this one has started, from rank 1 up.
#[derive(Default)]
pub(in crate::job) struct Children(Vec<Child>);

impl Children {
    /// Starts them, and returns every rank's address. If that fails, none is left running.
    pub(super) fn start(
        &mut self,
        size: usize,
        own: &Address,
        deadline: Instant,
    ) -> Result<Vec<Address>> {
        check_place(0, size)?;
        if size == 1 {
            return Ok(vec![own.clone()]);
        }
        let secret = format!("{:x}", u128::from_ne_bytes(ucs::random::bytes()?));
        let root = Root::open(&Meeting::new(HOST, 0, 0, size), Secret::new(&secret), own)?;
        let mut command = Command::new(current_exe().map_err(failed("find this program"))?);
        command.args(args_os().skip(1)).stdin(Stdio::null());
        let started = (1..size).try_for_each(|rank| {
            command.env(PARENT, json!([rank, size, root.port, secret]).to_string());
            let child = command.spawn().map(|child| self.0.push(child));
            child.map_err(failed(&format!("start rank {rank}")))
        });
        started
            .and_then(|()| root.admit(deadline, Some(&mut || self.check_running())))
            .inspect_err(|_| self.kill())
    }

    fn check_running(&mut self) -> Result<()> {
        for (rank, child) in (1..).zip(&mut self.0) {
            if let Ok(Some(status)) = child.try_wait() {
                return Err(error!(
                    PeerFailed,
                    "rank {rank} ended before it had joined ({status})"
                ));
            }
        }
        Ok(())
    }

    pub(super) fn kill(&mut self) {
        for mut child in self.0.drain(..) {
            // Both fail only for a process that is gone already.
            let _ = child.kill().and_then(|()| child.wait());
        }
    }

    /// Waits for all to exit, and fails unless each did so with success.
    pub fn wait(&mut self, deadline: Option<Instant>) -> Result<()> {
        let mut result = Ok(());
        for (rank, child) in (1..).zip(&mut self.0) {
            while let (Some(deadline), Ok(None)) = (deadline, child.try_wait()) {
                let late = || error!(TimedOut, "rank {rank} has finished, but not exited");
                std::thread::sleep(time_left(deadline).ok_or_else(late)?.min(NAP));
            }
            result = result.and(match child.wait() {
                Ok(status) if status.success() => Ok(()),
                Ok(status) => Err(error!(PeerFailed, "rank {rank} failed ({status})")),
                Err(cause) => Err(Error::os(format_args!("wait for rank {rank}"), cause)),
            });
        }
        result
    }
}
