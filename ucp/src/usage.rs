//! Tells the log whether rucx carries a program's traffic, and how. Being loaded proves nothing: Open MPI
//! makes a context and a worker even if it then takes a transport of its own.

use crate::plan::{LanePlan, Memory, Operation};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use ucs::Settings;
use ucs::settings::glob;

/// Whether any context of this process has had an endpoint.
static IN_USE: AtomicBool = AtomicBool::new(false);

/// A bit for each lane on which a context has had one.
#[derive(Default)]
pub(crate) struct Usage(AtomicU32);

impl Usage {
    /// An endpoint has taken this lane of its worker.
    pub fn note(&self, lane: usize, plan: &LanePlan, settings: &Settings) {
        let bit = 1 << lane;
        if self.0.load(Relaxed) & bit != 0 || self.0.fetch_or(bit, Relaxed) & bit != 0 {
            return;
        }
        IN_USE.store(true, Relaxed);
        let (version, name) = (crate::VERSION, plan.name);
        ucs::log!(INFO, "rucx {version} is in use, on the lane {name}");
        let pattern = match &*settings.proto_info.to_lowercase() {
            "n" | "no" | "off" | "false" | "0" => return,
            "y" | "yes" | "on" | "true" | "1" | "used" => "*".into(),
            pattern => pattern.to_string(),
        };
        let mut table = String::new();
        for &operation in Operation::ALL {
            for (whose, protocols) in plan.describe(operation) {
                if glob(&pattern, &format!("{operation} host"))
                    || glob(&pattern, &operation.to_string())
                {
                    table += &format!("rucx {name}: {operation}{whose}: {protocols}\n");
                }
            }
        }
        ucs::log::print(&table);
    }
}

impl Drop for Usage {
    fn drop(&mut self) {
        if !IN_USE.load(Relaxed) {
            ucs::log!(
                INFO,
                "a context ends, and rucx has carried nothing so far: no endpoint was made"
            );
        }
    }
}

impl LanePlan {
    /// The size from which each protocol is chosen: once, or for each kind of the peer's memory if that matters.
    #[doc(hidden)]
    pub fn describe(&self, operation: Operation) -> Vec<(&'static str, String)> {
        let [library, user] = [Memory::Library, Memory::User].map(|memory| {
            let ranges = self.ranges(operation, memory).into_iter();
            let used = ranges.filter(|it| operation != Operation::Atomic || *it.0.start() <= 8);
            let starts = used.map(|(sizes, protocol)| match sizes.start() {
                0 => protocol.to_string(),
                start => format!("{protocol} from {start}"),
            });
            starts.collect::<Vec<_>>().join(", ")
        });
        match library == user {
            true => vec![("", library)],
            false => vec![(", library memory", library), (", user memory", user)],
        }
    }
}
