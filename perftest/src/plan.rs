//! The list of tests to run. It is complete, and every mistake in it found, before the first starts.

use crate::input::batch::{self, Entry};
use crate::input::catalog::Layer;
use crate::input::command::{Command, Mode};
use crate::input::spec::Spec;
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

/// The tests that will run, and why others will not.
pub struct Plan {
    pub jobs: Vec<Job>,
    pub skipped: Vec<Error>,
}

impl Plan {
    /// Expands batch files and sweeps. What rucx or the lane lacks is skipped while a test remains.
    pub fn new(command: &Command) -> Result<Self> {
        let mut entries = batch::expand(&command.draft, &command.batches)?;
        if command.is_tour() {
            entries = vec![entries[0].clone(); TOUR.len()];
            for (entry, test) in entries.iter_mut().zip(TOUR) {
                entry.draft.set('t', test)?;
            }
        }
        let mut plan = Self {
            jobs: Vec::new(),
            skipped: Vec::new(),
        };
        for (series, entry) in entries.iter().enumerate() {
            match plan.add(command, series, entry) {
                Err(cause) if cause.kind() == ErrorKind::Unsupported => {
                    plan.skipped.push(entry.blame(cause))
                }
                other => other.map_err(|cause| entry.blame(cause))?,
            }
        }
        match plan.skipped.first() {
            Some(cause) if plan.jobs.is_empty() => Err(cause.clone()),
            _ => Ok(plan),
        }
    }

    fn add(&mut self, command: &Command, series: usize, entry: &Entry) -> Result<()> {
        let mut draft = entry.draft.clone();
        let whole = draft.finish()?;
        let sizes = match &command.sweep {
            None => vec![None],
            Some(_) if whole.test.operation.is_atomic() => {
                let name = whole.test.name;
                return Err(error!(
                    Unsupported,
                    "{name} has no sizes to sweep, only -s 4 and -s 8"
                ));
            }
            Some(sizes) => sizes.iter().map(Some).collect(),
        };
        for size in sizes {
            if let Some(size) = size {
                draft.set('s', &size.to_string())?;
            }
            let spec = draft.finish()?;
            if spec.test.layer == Layer::Lane {
                lane::check(&spec, command.mode == Mode::Loopback)?;
            }
            let names = entry.names.clone();
            self.jobs.push(Job {
                names,
                series,
                spec,
            });
        }
        Ok(())
    }
}
