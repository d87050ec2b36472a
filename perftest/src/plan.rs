//! The list of tests to run. It is complete, and every mistake in it found, before the first starts.

use crate::input::batch::{self, Entry};
use crate::input::{Command, Layer, Mode, Spec};
use crate::lane;
use ucs::{Error, ErrorKind, Result, error};

/// What runs when no test is named.
const TOUR: [&str; 2] = ["ucp_put_bw", "ucp_get"];

/// One test at one size.
#[derive(Clone, Debug)]
pub struct Job {
    /// Its name in each batch file.
    pub names: Vec<String>,
    /// The jobs of one sweep share this number.
    pub series: usize,
    pub spec: Spec,
}

impl Job {
    /// Its name in the batch files, or else its test's.
    pub fn title(&self) -> String {
        match self.names.is_empty() {
            true => self.spec.test.name.into(),
            false => self.names.join("/"),
        }
    }
}

/// Expands batch files and sweeps into the tests that will run, and says why others will not. What
/// rucx or the lane lacks is skipped while a test remains.
pub fn plan(command: &Command) -> Result<(Vec<Job>, Vec<Error>)> {
    let mut entries = batch::expand(&command.draft, &command.batches)?;
    if command.is_tour() {
        entries = vec![entries[0].clone(); TOUR.len()];
        for (entry, test) in entries.iter_mut().zip(TOUR) {
            entry.draft.set('t', test)?;
        }
    }
    let (mut jobs, mut skipped) = (Vec::new(), Vec::new());
    for (series, entry) in entries.iter().enumerate() {
        match add(&mut jobs, command, series, entry).map_err(|cause| entry.blame(cause)) {
            Err(cause) if cause.kind() == ErrorKind::Unsupported => skipped.push(cause),
            other => other?,
        }
    }
    match skipped.first() {
        Some(cause) if jobs.is_empty() => Err(cause.clone()),
        _ => Ok((jobs, skipped)),
    }
}

fn add(jobs: &mut Vec<Job>, command: &Command, series: usize, entry: &Entry) -> Result<()> {
    let mut push = |spec: Spec| {
        if spec.test.layer == Layer::Lane {
            lane::check(&spec, command.mode == Mode::Loopback)?;
        }
        let names = entry.names.clone();
        jobs.push(Job {
            names,
            series,
            spec,
        });
        Ok(())
    };
    let (whole, mut draft) = (entry.draft.finish()?, entry.draft.clone());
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
