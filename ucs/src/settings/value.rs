//! Reads and shows the values of settings the way that people type them.

use crate::{Result, error};
use std::ops::RangeInclusive;
use std::time::Duration;
use tracing::level_filters::LevelFilter;

pub(super) trait Value: Sized {
    fn parse(text: &str) -> Result<Self, String>;
    fn show(&self) -> String;
}

pub(super) trait Bounded {
    fn cut(&self, low: u32, high: u32) -> Self;
}

/// Who performs the atomics on a region. A NIC's atomics are not atomic against a CPU's, so all
/// initiators must use the same one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AtomicMode {
    /// A CPU: the initiator's where it maps the region, otherwise the owner's.
    #[default]
    Cpu,
    /// The owner's RDMA device, also for initiators on the owner's host.
    Device,
}

/// What a fence does on an RDMA lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum FenceMode {
    /// Nothing, where one queue keeps the order.
    #[default]
    Auto,
    /// It waits until the earlier accesses have taken effect.
    Strong,
}

/// Whether a RoCE port reaches peers in other IP subnets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reachability {
    /// If its interface has a route through a gateway.
    #[default]
    Route,
    /// Never.
    LocalSubnet,
    /// Always.
    All,
}

/// Splits `1.5 MB` into `1.5` and `mb`.
fn number_and_unit(text: &str) -> (&str, String) {
    let text = text.trim();
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    (&text[..text.len() - unit.len()], unit.trim().to_lowercase())
}

/// Reads a size such as `8k`, `8 KB`, `1.5MiB` or `inf`. Units are powers of 1024, as in UCX.
pub fn parse_size(text: &str) -> Result<usize> {
    size(text).map_err(|why| error!(InvalidInput, "{text:?}: {why}"))
}

/// Shows a size exactly, in the largest unit that divides it: `8K`, `1000`, `inf`.
pub fn format_size(size: usize) -> String {
    let units = [(40, 'T'), (30, 'G'), (20, 'M'), (10, 'K')];
    let unit = units.iter().find(|unit| size.trailing_zeros() >= unit.0);
    match (size, unit) {
        (usize::MAX, _) => "inf".into(),
        (1.., Some((shift, letter))) => format!("{}{letter}", size >> shift),
        _ => size.to_string(),
    }
}

fn size(text: &str) -> Result<usize, String> {
    const EXPECTED: &str = "expected a size such as 512, 8k, 1MiB or inf";
    let (number, unit) = number_and_unit(text);
    let shift = match unit.as_str() {
        "inf" | "infinity" | "unlimited" if number.is_empty() => return Ok(usize::MAX),
        "" | "b" | "byte" | "bytes" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        "t" | "tb" | "ti" | "tib" => 40,
        _ => return Err(EXPECTED.into()),
    };
    let size = match (number.parse::<usize>(), number.parse::<f64>()) {
        (Ok(whole), _) => whole.checked_mul(1 << shift),
        // Without a unit, `1.024` may well mean 1024.
        (_, Ok(fraction)) if shift > 0 => {
            Some((fraction * (1u64 << shift) as f64) as usize).filter(|&n| n < usize::MAX)
        }
        _ => return Err(EXPECTED.into()),
    };
    size.ok_or_else(|| "the size is too large; inf means no limit".into())
}

impl Value for usize {
    fn parse(text: &str) -> Result<Self, String> {
        size(if text == "-1" { "inf" } else { text })
    }

    fn show(&self) -> String {
        format_size(*self)
    }
}

impl Value for bool {
    fn parse(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "y" | "yes" | "on" | "true" | "1" | "try" | "maybe" => Ok(true),
            "n" | "no" | "off" | "false" | "0" => Ok(false),
            _ => Err("expected y or n".into()),
        }
    }

    fn show(&self) -> String {
        if *self { "y" } else { "n" }.into()
    }
}

impl Value for u32 {
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.to_ascii_lowercase();
        let number = match text.strip_prefix("0x") {
            Some(digits) => Self::from_str_radix(digits, 16),
            None if matches!(&*text, "inf" | "-1") => Ok(Self::MAX),
            None => (text.parse::<u64>()).map(|it| it.try_into().unwrap_or(Self::MAX)),
        };
        number.map_err(|_| "expected a whole number".into())
    }

    fn show(&self) -> String {
        match *self {
            Self::MAX => "inf".into(),
            number => number.to_string(),
        }
    }
}

impl Value for String {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.into())
    }

    fn show(&self) -> String {
        self.clone()
    }
}

impl Value for RangeInclusive<u16> {
    fn parse(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let [first, last] = [first, last].map(|it| it.trim().parse::<u32>().ok());
        let last = last.map(|last| last.try_into().unwrap_or(u16::MAX));
        match (first.and_then(|first| first.try_into().ok()), last) {
            (Some(first), Some(last)) if first <= last => Ok(first..=last),
            _ => Err("expected a port, or a range such as 20000-20099".into()),
        }
    }

    fn show(&self) -> String {
        match (self.start(), self.end()) {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        }
    }
}

impl Value for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        // A number may have an exponent, so here the unit is what is looked for.
        let text = text.to_lowercase();
        let number = text.trim_end_matches(char::is_alphabetic);
        let nanoseconds = match &text[number.len()..] {
            "inf" if number.is_empty() => return Ok(Self::MAX),
            "ns" => 1.0,
            "us" | "µs" => 1e3,
            "ms" => 1e6,
            "" | "s" | "sec" => 1e9,
            "m" | "min" => 60e9,
            "h" => 3600e9,
            _ => f64::NAN,
        } * number.trim().parse().unwrap_or(f64::NAN);
        if nanoseconds.is_nan() || nanoseconds < 0.0 {
            return Err("expected a time such as 500ms, 20s or 2m".into());
        }
        Ok(Duration::from_nanos(nanoseconds.round() as u64))
    }

    fn show(&self) -> String {
        match *self {
            Self::MAX => "inf".into(),
            _ => format!("{self:?}").replace('µ', "u"),
        }
    }
}

impl<T: Value> Value for Option<T> {
    fn parse(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("auto") {
            return Ok(None);
        }
        T::parse(text).map(Some).map_err(|why| why + ", or auto")
    }

    fn show(&self) -> String {
        self.as_ref().map_or("auto".into(), T::show)
    }
}

/// The first word of each value is the one that is shown.
macro_rules! keywords {
    ($($type:ty, $expected:literal: $($value:ident = $word:literal $(| $alias:literal)*),+;)+) => {$(
        impl Value for $type {
            fn parse(text: &str) -> Result<Self, String> {
                match text.to_ascii_lowercase().as_str() {
                    $($word $(| $alias)* => Ok(Self::$value),)+
                    _ => Err(concat!("expected ", $expected).into()),
                }
            }

            fn show(&self) -> String {
                match self { $(Self::$value => $word.into(),)+ }
            }
        }
    )+};
}

keywords! {
    AtomicMode, "cpu or device": Cpu = "cpu" | "guess", Device = "device";
    FenceMode, "auto or strong": Auto = "auto" | "weak" | "ep_based", Strong = "strong";
    Reachability, "route, local_subnet or all": Route = "route", LocalSubnet = "local_subnet", All = "all";
}

impl Value for LevelFilter {
    fn parse(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "off" => Ok(Self::OFF),
            "fatal" | "error" => Ok(Self::ERROR),
            "warn" | "warning" | "diag" => Ok(Self::WARN),
            "info" => Ok(Self::INFO),
            "debug" => Ok(Self::DEBUG),
            "trace" | "req" | "data" | "async" | "func" | "poll" => Ok(Self::TRACE),
            _ => Err("expected off, error, warn, info, debug or trace".into()),
        }
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

impl Bounded for u32 {
    fn cut(&self, low: u32, high: u32) -> Self {
        (*self).clamp(low, high)
    }
}

pub(super) fn within(time: Duration, low: u32, high: u32) -> Result<(), String> {
    let fits = (time.cut(low, high) == time).then_some(());
    fits.ok_or_else(|| format!("expected {low} to {high} seconds"))
}

impl Bounded for Duration {
    fn cut(&self, low: u32, high: u32) -> Self {
        (*self).clamp(Self::from_secs(low.into()), Self::from_secs(high.into()))
    }
}

impl<T: Bounded> Bounded for Option<T> {
    fn cut(&self, low: u32, high: u32) -> Self {
        self.as_ref().map(|value| value.cut(low, high))
    }
}
