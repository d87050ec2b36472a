//! The subscriber for programs that have none, and the place that it writes to.

use crate::Settings;
use std::fmt::{Debug, Write as _};
use std::fs::File;
use std::io::{self, Write};
use std::sync::OnceLock;
use tracing::field::Field;
use tracing::{Event, Metadata, Subscriber, level_filters::LevelFilter};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::{Registry, fmt, reload};

/// Shown each line, and says whether it has taken it.
type Taker = fn(&Metadata<'_>, &str) -> bool;

static TAKER: OnceLock<Taker> = OnceLock::new();
/// Standard error until it is set, and with no file standard output.
static PLACE: OnceLock<Option<File>> = OnceLock::new();

fn writer() -> Box<dyn Write> {
    match PLACE.get() {
        None => Box::new(io::stderr()),
        Some(None) => Box::new(io::stdout()),
        Some(Some(file)) => Box::new(file),
    }
}

/// Writes to the log's place, at any level and on any thread.
pub fn print(text: &str) {
    // There is nowhere else to say that it failed.
    let _ = writer().write_all(text.as_bytes());
}

/// Has `taker` see the lines of our subscriber before they are written.
pub fn divert(taker: Taker) {
    TAKER.get_or_init(|| taker);
}

struct Diversion;

impl<S: Subscriber> Layer<S> for Diversion {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        TAKER.get().is_none_or(|take| {
            let mut text = String::new();
            event.record(&mut |_: &Field, value: &dyn Debug| _ = write!(text, "{value:?}"));
            !take(event.metadata(), &text)
        })
    }
}

/// Logs as the settings say, by default warnings, unless the process has a subscriber of its own. The
/// last level that is named holds for the process, and the first file.
pub fn start(settings: &Settings) {
    static LEVEL: OnceLock<reload::Handle<LevelFilter, Registry>> = OnceLock::new();
    let level = LEVEL.get_or_init(|| {
        let (filter, level) = reload::Layer::new(LevelFilter::WARN);
        let lines = fmt::layer().with_writer(writer).log_internal_errors(false);
        let subscriber = Registry::default().with(filter).with(lines).with(Diversion);
        // An earlier subscriber is the application's choice, and stays.
        let _ = tracing::subscriber::set_global_default(subscriber);
        level
    });
    settings.log_level.map(|new| level.reload(new));
    match &*settings.log_file {
        _ if PLACE.get().is_some() => {}
        "stderr" => {}
        "stdout" => _ = PLACE.set(None),
        name => {
            let path = file_name(name.strip_prefix("file:").unwrap_or(name));
            // The ranks of a job may all be given one name.
            match File::options().append(true).create(true).open(&path) {
                Ok(file) => _ = PLACE.set(Some(file)),
                Err(cause) => {
                    super::warn_once(&format!("UCX_LOG_FILE: cannot open {path}: {cause}"))
                }
            }
        }
    }
}

fn file_name(template: &str) -> String {
    let mut parts = template.split('%');
    let mut name = String::from(parts.next().unwrap_or(""));
    for part in parts {
        match part.chars().next().and_then(fact) {
            Some(fact) => name.extend([&fact, &part[1..]]),
            None => name.extend(["%", part]),
        }
    }
    name
}

/// What `%` and this letter stand for.
fn fact(letter: char) -> Option<String> {
    let user_id = || rustix::process::geteuid().as_raw().to_string();
    Some(match letter {
        'p' => std::process::id().to_string(),
        'i' => user_id(),
        'u' => std::env::var("USER").unwrap_or_else(|_| user_id()),
        'e' => std::env::current_exe().ok()?.file_name()?.to_str()?.into(),
        'h' => {
            let system = rustix::system::uname();
            system.nodename().to_str().ok()?.split('.').next()?.into()
        }
        'c' => {
            let cpus = rustix::thread::sched_getaffinity(None).ok()?;
            let first = (0..rustix::thread::CpuSet::MAX_CPU).find(|&cpu| cpus.is_set(cpu))?;
            format!("{first:02}")
        }
        't' => {
            let (mut text, format) = ([0u8; 32], c"%Y-%m-%d-%H-%M-%S".as_ptr());
            // SAFETY: zeroes are a valid `tm`, and each call writes only the place that it is given.
            let len = unsafe {
                let (now, mut local) = (libc::time(std::ptr::null_mut()), std::mem::zeroed());
                libc::localtime_r(&now, &mut local);
                libc::strftime(text.as_mut_ptr().cast(), text.len(), format, &local)
            };
            String::from_utf8_lossy(&text[..len]).into()
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_name_is_filled_in_and_other_percent_signs_stay() {
        let process = std::process::id();
        assert_eq!(file_name("a-%p%p.%x%"), format!("a-{process}{process}.%x%"));
        assert!(!file_name("%h %u %i %e %c %t").contains('%'));
    }
}
