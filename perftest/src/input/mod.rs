//! What the user asked for: the command line and batch files, checked before anything runs.

pub mod batch;
pub mod catalog;
pub mod command;
pub mod spec;

use std::ops::RangeInclusive;
use ucs::{Result, error};

/// The whole number `text`, which the option `name` wants within `range`.
fn number(name: &str, text: &str, range: RangeInclusive<u64>) -> Result<u64> {
    let (low, high) = (range.start(), range.end());
    let value = text.trim().parse().ok().filter(|n| range.contains(n));
    value.ok_or_else(|| {
        error!(
            InvalidInput,
            "{name} {text:?}: expected a whole number from {low} to {high}"
        )
    })
}

/// The finite size `text`, such as `4096` or `4k`, for the option `name`.
fn size(name: &str, text: &str) -> Result<usize> {
    const LARGEST: usize = 1 << 40;
    match ucs::settings::parse_size(text) {
        Ok(size) if size <= LARGEST => Ok(size),
        Ok(_) => Err(error!(InvalidInput, "{name} {text:?}: at most 1 TiB")),
        Err(why) => Err(error!(InvalidInput, "{name} {why}")),
    }
}

/// The value that `text` names among the `choices` of the option `name`.
fn choice<T: Copy>(name: &str, text: &str, choices: &[(&str, T)]) -> Result<T> {
    let found = choices.iter().find(|c| c.0.eq_ignore_ascii_case(text));
    found.map(|c| c.1).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|c| c.0).collect();
        error!(
            InvalidInput,
            "{name} {text:?}: expected one of {}",
            names.join(", ")
        )
    })
}

fn misuse(cause: lexopt::Error) -> ucs::Error {
    error!(InvalidInput, "{cause}; rucx_perftest -h lists the options")
}

/// The value of the option that `parser` has just returned.
fn value(parser: &mut lexopt::Parser) -> Result<String> {
    use lexopt::ValueExt;
    parser.value().and_then(|v| v.string()).map_err(misuse)
}
