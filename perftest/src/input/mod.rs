//! What the user asked for: the command line and batch files, checked before anything runs.

pub mod batch;
mod catalog;
mod command;
mod spec;

pub use catalog::{Layer, Operation, Pattern};
pub use command::{Command, LOCAL_SERVER, Mode};
pub use spec::{Draft, Form, MAX_THREADS, Spec};

use std::{fmt::Display, ops::RangeInclusive, str::FromStr};
use ucs::{Result, error};

/// Turns the user's input down.
fn refuse<T>(why: impl Display) -> Result<T> {
    Err(error!(InvalidInput, "{why}"))
}

/// Turns down `text` as the value of the option `name`.
fn expected<T>(name: &str, text: &str, what: impl Display) -> Result<T> {
    refuse(format!("{name} {text:?}: expected {what}"))
}

/// The whole number `text`, which the option `name` wants within `range`.
fn number<T: FromStr + Ord + Display>(
    name: &str,
    text: &str,
    range: RangeInclusive<T>,
) -> Result<T> {
    let (low, high) = (range.start(), range.end());
    match text.trim().parse() {
        Ok(value) if range.contains(&value) => Ok(value),
        _ => expected(name, text, format!("a whole number from {low} to {high}")),
    }
}

/// The finite size `text`, such as `4096` or `4k`, for the option `name`.
fn size(name: &str, text: &str) -> Result<usize> {
    const LARGEST: usize = 1 << 40;
    match ucs::settings::parse_size(text) {
        Ok(size) if size <= LARGEST => Ok(size),
        Ok(_) => refuse(format!("{name} {text:?}: at most 1 TiB")),
        Err(why) => refuse(format!("{name} {why}")),
    }
}

/// The value that `text` names among the `choices` of the option `name`.
fn choice<T: Copy>(name: &str, text: &str, choices: &[(&str, T)]) -> Result<T> {
    let names: Vec<_> = choices.iter().map(|c| c.0).collect();
    match choices.iter().find(|c| c.0.eq_ignore_ascii_case(text)) {
        Some(&(_, value)) => Ok(value),
        None => expected(name, text, format!("one of {}", names.join(", "))),
    }
}

fn misuse(cause: lexopt::Error) -> ucs::Error {
    error!(InvalidInput, "{cause}; rucx_perftest -h lists the options")
}

/// The value of the option that `parser` has just returned.
fn value(parser: &mut lexopt::Parser) -> Result<String> {
    use lexopt::ValueExt;
    parser.value().and_then(|v| v.string()).map_err(misuse)
}
