//! The side that waits for one client, and is the target of whatever tests it announces.

use crate::control::{Control, Message, dial};
use crate::input::command::{Command, Mode};
use crate::input::spec::{Draft, Spec};
use crate::measure::rounds;
use crate::report;
use crate::supervise::{Event, Events, watch};
use ucs::Result;

/// Serves until the client says goodbye.
pub fn run(command: &Command) -> Result<()> {
    let local = command.mode == Mode::LocalServer;
    let socket = if local {
        dial::inherit()?
    } else {
        dial::accept(command)?
    };
    let (events, inbox) = Events::new();
    let left = events.clone();
    let control = Control::start(socket, "client", move |how| left.post(Event::Left(how)))?;
    let (ours, cpus) = (control.clone(), command.cpus.clone().unwrap_or_default());
    events.spawn(move |events| {
        loop {
            let spec = next_test(&ours)?;
            if !local {
                report::print(report::banner(&spec))?;
            }
            events.each_thread(spec.threads, &cpus, |thread| {
                rounds::follow(&spec, &ours.channel(thread), events.alarm())
            })?;
        }
    })?;
    let outcome = watch(&inbox, None, |_| Ok(()));
    outcome
        .map(drop)
        .inspect_err(|cause| control.leave(Some(cause)))
}

fn next_test(control: &Control) -> Result<Spec> {
    let channel = control.channel(0);
    let Message::Test(options) = channel.receive()? else {
        return Err(channel.out_of_turn());
    };
    let mut draft = Draft::default();
    draft.extend(&options)?;
    draft.finish()
}
