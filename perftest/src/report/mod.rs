//! What the user sees: results on standard output, in one format, and all else on standard error.

mod json;
mod plot;
mod progress;
mod table;

pub use table::banner;

use crate::input::command::{Command, Format};
use crate::measure::Route;
use crate::measure::meter::Figures;
use crate::plan::Job;
use crate::supervise::Event;
use progress::Progress;
use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use table::Table;
use ucs::{Error, Result};

/// The bytes in the unit that `ucx_perftest` calls MB.
const MEBIBYTE: f64 = 1_048_576.0;

/// Writes a line to standard output.
pub fn print(line: impl Display) -> Result<()> {
    writeln!(std::io::stdout(), "{line}")
        .map_err(|cause| ucs::error!(Io, "cannot write the results: {cause}"))
}

/// Writes a line to standard error, if that is possible.
pub fn note(line: impl Display) {
    let _ = std::io::stderr().write_all(format!("rucx_perftest: {line}\n").as_bytes());
}

/// A finished test.
pub struct Outcome {
    job: Job,
    figures: Figures,
    route: Route,
}

/// The results of a run, printed as they come where the format allows.
pub struct Report<'a> {
    command: &'a Command,
    table: Option<Table<'a>>,
    progress: Progress,
    running: Option<Box<Job>>,
    outcomes: Vec<Outcome>,
    skipped: Vec<Error>,
}

impl<'a> Report<'a> {
    /// A report on `jobs`. A plot that cannot be written is an error now, not after them.
    pub fn new(command: &'a Command, jobs: &[Job]) -> Result<Self> {
        if let Some(path) = &command.plot {
            let existed = path.symlink_metadata().is_ok();
            let opened = File::options().append(true).create(true).open(path);
            opened.map_err(|cause| Error::os(format_args!("write {}", path.display()), cause))?;
            if !existed {
                let _ = std::fs::remove_file(path);
            }
        }
        Ok(Self {
            command,
            table: (command.format != Format::Json).then(|| Table::new(command, jobs)),
            progress: Progress::new(jobs.len()),
            running: None,
            outcomes: Vec::new(),
            skipped: Vec::new(),
        })
    }

    pub fn show(&mut self, event: Event) -> Result<()> {
        self.progress.clear();
        let table = self.table.as_mut();
        match (event, self.running.take()) {
            (Event::Begin(place, job), _) => {
                table.map_or(Ok(()), |table| table.begin(&job))?;
                self.progress.begin(place, &job);
                self.running = Some(job);
            }
            (Event::Interim(thread, figures, total), Some(job)) => {
                table.map_or(Ok(()), |table| table.interim(&job, thread, &figures))?;
                self.progress
                    .advance(figures.iterations as f64 / total as f64);
                self.running = Some(job);
            }
            (Event::Result(figures, route), Some(job)) => {
                let outcome = Outcome {
                    job: *job,
                    figures,
                    route,
                };
                table.map_or(Ok(()), |table| table.result(&outcome))?;
                self.outcomes.push(outcome);
            }
            (Event::Skipped(why), _) => {
                note(format_args!("skipped {why}"));
                self.skipped.push(why);
            }
            _ => {}
        }
        Ok(())
    }

    /// Writes what waits for the end. The results that came before a `failure` are kept.
    pub fn finish(mut self, failure: Option<&Error>) -> Result<()> {
        self.progress.clear();
        if self.command.format == Format::Json {
            print(format_args!(
                "{:#}",
                json::document(&self.outcomes, &self.skipped, failure)
            ))?;
        }
        match &self.command.plot {
            Some(path) if !self.outcomes.is_empty() => {
                std::fs::write(path, plot::draw(&self.outcomes))
                    .map_err(|cause| Error::os(format_args!("write {}", path.display()), cause))
            }
            _ => Ok(()),
        }
    }
}
