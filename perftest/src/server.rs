//! The side that waits for one client, and is the target of whatever tests it announces.

use crate::control::{self, Message, dial};
use crate::input::{Command, Draft, Mode};
use crate::measure::follow;
use crate::report;
use crate::supervise::{Events, watch};
use ucs::Result;

/// Serves until the client says goodbye.
pub fn run(command: &Command) -> Result<()> {
    let local = command.mode == Mode::LocalServer;
    let socket = match local {
        true => dial::inherit()?,
        false => dial::accept(command)?,
    };
    let (events, inbox) = Events::new();
    let control = control::start(socket, "client", events.clone())?;
    let (ours, cpus) = (control.clone(), command.cpus.clone().unwrap_or_default());
    events.spawn(move |events| {
        while let Message::Test(given) = ours[0].receive()? {
            let mut draft = Draft::default();
            draft.extend(&given)?;
            let spec = draft.finish()?;
            if !local {
                report::print(report::banner(&spec))?;
            }
            events.each_thread(spec.threads, &cpus, |thread| {
                follow(&spec, &ours[thread], events.alarm())
            })?;
        }
        Err(ours[0].out_of_turn())
    })?;
    let outcome = watch(&inbox, None, |_| Ok(())).map(drop);
    outcome.inspect_err(|cause| control[0].leave(Some(cause)))
}
