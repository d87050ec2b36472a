//! Stands in for the RDMA lanes in a build without them, and tells the user how to get them.

use crate::Driver;
use std::cell::Cell;
use std::sync::Arc;
use ucs::{Error, Result, Settings, error};

const REMEDY: &str = "rebuild rucx with `--features verbs` or `--features verbs-dlopen`";

fn unavailable() -> Error {
    error!(Unsupported, "this build has no RDMA support; {REMEDY}")
}

/// It knows whether a lane was asked for.
pub(crate) struct Rdma(Cell<bool>);

impl Rdma {
    pub fn new(_: &Settings) -> Self {
        Self(false.into())
    }

    /// Says why there is none, and warns if the machine has devices for one.
    pub fn driver(&self, _lane: &str) -> Result<Arc<dyn Driver>> {
        self.0.set(true);
        let names = crate::driver::listed_ports().join(", ");
        if !names.is_empty() {
            let text = format!("this build cannot use the RDMA devices {names}; {REMEDY}");
            ucs::log::warn_once(&text);
        }
        Err(unavailable())
    }

    pub fn usable_ports(&self) -> Option<Result<Vec<String>>> {
        self.0.get().then(|| Err(unavailable()))
    }
}
