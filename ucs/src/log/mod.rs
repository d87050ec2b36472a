//! rucx's `tracing` events. A subscriber is the user's code, so it is kept off the helper thread.

mod output;

pub use output::{divert, print, start};

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Arguments;
use std::sync::Mutex;
use tracing::{Level, level_filters::LevelFilter};

/// The most lines that are held for one worker.
const MOST_HELD: usize = 64;

type Emit = fn(Arguments<'_>);

thread_local! {
    static HOLDING: RefCell<Option<Held>> = const { RefCell::new(None) };
}

/// `log!(WARN, "...")` is a `tracing` event, unless the line is [held](log::Held::during).
#[doc(hidden)]
#[macro_export]
macro_rules! log {
    ($level:ident, $($text:tt)+) => {
        $crate::log::line(tracing::Level::$level, format_args!($($text)+), |text| {
            tracing::event!(tracing::Level::$level, "{text}")
        })
    };
}

#[doc(hidden)]
#[cold]
pub fn line(level: Level, text: Arguments<'_>, emit: Emit) {
    let hold = |holding: &RefCell<Option<Held>>| {
        let held = &mut *holding.borrow_mut();
        match held {
            Some(_) if level > LevelFilter::current() => {}
            Some(held) if held.lines.len() < MOST_HELD => held.lines.push((text.to_string(), emit)),
            Some(held) => held.dropped += 1,
            None => {}
        }
        held.is_some()
    };
    if HOLDING.try_with(hold) != Ok(true) {
        emit(text);
    }
}

/// Lines that wait for a thread of the user's.
#[doc(hidden)]
#[derive(Debug, Default)]
pub struct Held {
    lines: Vec<(String, Emit)>,
    dropped: usize,
}

impl Held {
    /// Adds what `work` logs on this thread. It must not unwind.
    pub fn during<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let outer = HOLDING.replace(Some(std::mem::take(self)));
        let value = work();
        *self = HOLDING.replace(outer).unwrap_or_default();
        value
    }

    pub fn release(self) {
        for (text, emit) in self.lines {
            emit(format_args!("{text}"));
        }
        let dropped = self.dropped;
        if dropped > 0 {
            tracing::warn!("{dropped} more lines of the helper thread were dropped");
        }
    }
}

/// Warns of a mistake in the settings, unless this process has done so: each of its contexts finds it.
pub fn warn_once(text: &str) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let said = || crate::sync::lock(&SAID);
    if said().insert(text.into()) {
        crate::log!(WARN, "{text}");
    }
}
