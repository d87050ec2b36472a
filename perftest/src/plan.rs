//! The list of tests to run. It is complete, and every mistake in it found, before the first starts.

use crate::input::batch;
use crate::input::{Command, Draft, Layer, Mode, Spec};
use crate::lane;
use ucs::{Error, ErrorKind, Result, error};

/// What runs when no test is named.
const TOUR: [&str; 2] = ["ucp_put_bw", "ucp_get"];

/// Expands batch files and sweeps into the tests that will run, and says why others will not. What
/// rucx or the lane lacks is skipped while a test remains.
pub fn plan(command: &Command) -> Result<(Vec<Spec>, Vec<Error>)> {
    let mut entries = batch::expand(&command.draft, &command.batches)?;
    if command.is_tour() {
        entries = vec![entries[0].clone(); TOUR.len()];
        for (entry, test) in entries.iter_mut().zip(TOUR) {
            entry.set('t', test)?;
        }
    }
    let (mut specs, mut skipped) = (Vec::new(), Vec::new());
    for (series, entry) in entries.iter().enumerate() {
        match add(&mut specs, command, series, entry).map_err(|cause| entry.blame(cause)) {
            Err(cause) if cause.kind() == ErrorKind::Unsupported => skipped.push(cause),
            other => other?,
        }
    }
    match skipped.first() {
        Some(cause) if specs.is_empty() => Err(cause.clone()),
        _ => Ok((specs, skipped)),
    }
}

fn add(specs: &mut Vec<Spec>, command: &Command, series: usize, draft: &Draft) -> Result<()> {
    let mut push = |spec: Spec| {
        if spec.test.layer == Layer::Lane {
            lane::check(&spec, command.mode == Mode::Loopback)?;
        }
        specs.push(Spec { series, ..spec });
        Ok(())
    };
    let (whole, mut draft) = (draft.finish()?, draft.clone());
    match &command.sweep {
        None => push(whole),
        Some(_) if whole.test.operation.is_atomic() => Err(error!(
            Unsupported,
            "{} has no sizes to sweep, only -s 4 and -s 8", whole.test.name
        )),
        Some(sizes) => sizes.iter().try_for_each(|size| {
            draft.set('s', &size.to_string())?;
            push(draft.finish()?)
        }),
    }
}
