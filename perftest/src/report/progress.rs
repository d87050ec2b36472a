//! One line on standard error that says what is running, only where that is a terminal.

use crate::input::spec::Spec;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ucs::settings::format_size;

/// The bar of the test at `place` among `count`. It clears itself when dropped. Nothing ticks it,
/// so no thread competes with the measuring ones.
pub fn bar(spec: &Spec, place: usize, count: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} [{bar:20}] {percent}%");
    let style = style.expect("the template is valid").progress_chars("# ");
    let bar = ProgressBar::no_length().with_style(style);
    let (name, size) = (spec.test.name, format_size(spec.size));
    bar.set_message(format!("[{}/{count}] {name} -s {size}", place + 1));
    bar.with_finish(ProgressFinish::AndClear)
}
