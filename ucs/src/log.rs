//! Shows rucx's `tracing` events on standard error, for programs that have no subscriber.

use tracing::level_filters::LevelFilter;

/// Writes events up to `level` to standard error, unless the process already has a subscriber.
pub fn to_stderr(level: LevelFilter) {
    let subscriber = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(level)
        .log_internal_errors(false)
        .finish();
    // An earlier subscriber is the application's choice, and stays.
    let _ = tracing::subscriber::set_global_default(subscriber);
}
