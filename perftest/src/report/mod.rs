//! What the user sees: results on standard output, in one format, and all else on standard error.

mod json;
mod plot;
mod table;

pub use table::banner;

use crate::input::{Command, Spec};
use crate::measure::{Figures, Traffic};
use crate::supervise::Event;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use table::Table;
use ucs::{Error, Result, event::failed, settings::format_size};

/// The bytes in the unit that `ucx_perftest` calls MB.
const MEBIBYTE: f64 = 1_048_576.0;

/// Writes a line to standard output.
pub fn print(line: impl Display) -> Result<()> {
    writeln!(std::io::stdout(), "{line}")
        .map_err(|cause| ucs::error!(Io, "cannot write the results: {cause}"))
}

/// Writes a line to standard error, if that is possible. It may quote the other side or a file, so
/// its control characters are kept from the terminal.
pub fn note(line: impl Display) {
    let line = line.to_string().replace(char::is_control, " ");
    let _ = std::io::stderr().write_all(format!("rucx_perftest: {line}\n").as_bytes());
}

/// A finished test.
pub struct Outcome {
    pub spec: Spec,
    pub figures: Figures,
    pub traffic: Traffic,
}

/// The results of a run, printed as they come where the format allows.
pub struct Report<'a> {
    command: &'a Command,
    specs: &'a [Spec],
    table: Option<Table<'a>>,
    /// The test that has begun and not ended, and its progress.
    running: Option<(&'a Spec, ProgressBar)>,
    outcomes: Vec<Outcome>,
    skipped: Vec<Error>,
}

/// One line on standard error, only where that is a terminal, for the test at `place` among `count`.
/// It clears itself when dropped. Nothing ticks it, so no thread competes with the measuring ones.
fn bar(spec: &Spec, place: usize, count: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} [{bar:20}] {percent}%");
    let style = style.expect("the template is valid").progress_chars("# ");
    let bar = ProgressBar::no_length().with_style(style);
    let (name, size) = (spec.test.name, format_size(spec.size));
    bar.set_message(format!("[{}/{count}] {name} -s {size}", place + 1));
    bar.with_finish(ProgressFinish::AndClear)
}

impl<'a> Report<'a> {
    /// A report on `specs`. A plot that cannot be written is an error now, not after them.
    pub fn new(command: &'a Command, specs: &'a [Spec]) -> Result<Self> {
        if let Some(path) = &command.plot {
            let existed = path.symlink_metadata().is_ok();
            let opened = File::options().append(true).create(true).open(path);
            opened.map_err(failed(&format!("write {}", path.display())))?;
            if !existed {
                let _ = std::fs::remove_file(path);
            }
        }
        Ok(Self {
            command,
            specs,
            table: (!command.json).then(|| Table::new(command, specs)),
            running: None,
            outcomes: Vec::new(),
            skipped: Vec::new(),
        })
    }

    pub fn show(&mut self, event: Event) -> Result<()> {
        if !matches!(event, Event::Interim(..)) {
            self.running = None;
        }
        let table = self.table.as_mut();
        match (event, &self.running) {
            (Event::Begin(place), _) => {
                let spec = &self.specs[place];
                table.map_or(Ok(()), |table| table.begin(spec))?;
                self.running = Some((spec, bar(spec, place, self.specs.len())));
            }
            (Event::Interim(thread, figures, total), Some((spec, bar))) => {
                bar.suspend(|| table.map_or(Ok(()), |it| it.interim(spec, thread, &figures)))?;
                bar.set_length(total);
                bar.set_position(figures.iterations);
            }
            (Event::Result(outcome), _) => {
                let (spec, figures) = (&outcome.spec, &outcome.figures);
                table.map_or(Ok(()), |it| it.result(spec, figures, &outcome.traffic))?;
                self.outcomes.push(*outcome);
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
    pub fn finish(self, failure: Option<&Error>) -> Result<()> {
        drop(self.running);
        if self.command.json {
            let document = json::document(&self.outcomes, &self.skipped, failure);
            print(format_args!("{document:#}"))?;
        }
        match &self.command.plot {
            Some(path) if !self.outcomes.is_empty() => plot::draw(&self.outcomes)
                .and_then(|svg| std::fs::write(path, svg))
                .map_err(failed(&format!("write {}", path.display()))),
            _ => Ok(()),
        }
    }
}
