//! One line on standard error that says what is running, only where that is a terminal.

use crate::plan::Job;
use std::io::{IsTerminal, Write};
use ucs::settings::format_size;

const BAR: usize = 20;

pub struct Progress {
    enabled: bool,
    visible: bool,
    jobs: usize,
    label: String,
}

impl Progress {
    pub fn new(jobs: usize) -> Self {
        let dumb = std::env::var_os("TERM").is_some_and(|kind| kind == "dumb");
        Self {
            enabled: std::io::stderr().is_terminal() && !dumb,
            visible: false,
            jobs,
            label: String::new(),
        }
    }

    pub fn begin(&mut self, place: usize, job: &Job) {
        let (name, size) = (job.spec.test.name, format_size(job.spec.size));
        self.label = format!("[{}/{}] {name} -s {size}", place + 1, self.jobs);
        self.draw("...");
    }

    /// Shows that this `share` of the running test is done.
    pub fn advance(&mut self, share: f64) {
        let bar = "#".repeat((share * BAR as f64) as usize);
        self.draw(&format!("[{bar:BAR$}] {:.0}%", share * 100.0));
    }

    /// Makes room for other output.
    pub fn clear(&mut self) {
        if std::mem::take(&mut self.visible) {
            let _ = write!(std::io::stderr(), "\r\x1b[K");
        }
    }

    fn draw(&mut self, state: &str) {
        if self.enabled {
            let _ = write!(std::io::stderr(), "{} {state}\r", self.label);
            self.visible = true;
        }
    }
}
