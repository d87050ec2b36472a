//! Draws each sweep as two SVG panels, time and bandwidth against size on logarithmic axes, with
//! a band behind the curve for each protocol.

use super::{MEBIBYTE, Outcome};
use ucs::settings::format_size;

const PANEL: (f64, f64) = (520.0, 340.0);
/// The area within the axes: left, top, right and bottom.
const FRAME: [f64; 4] = [64.0, 58.0, 500.0, 290.0];
const CURVE: &str = "#1f5fa8";

/// The whole picture, one sweep below the other.
pub fn draw(outcomes: &[Outcome]) -> String {
    let sweeps: Vec<_> = outcomes
        .chunk_by(|a, b| a.job.series == b.job.series)
        .collect();
    let (width, height) = (2.0 * PANEL.0, sweeps.len() as f64 * PANEL.1);
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">
<rect width="{width}" height="{height}" fill="white"/>
"#
    );
    for (row, sweep) in sweeps.into_iter().enumerate() {
        let time = match sweep[0].job.spec.measures_latency() {
            true => "latency (µs)",
            false => "time per message (µs)",
        };
        let panels = [
            panel(sweep, time, |outcome| outcome.figures.overall.seconds * 1e6),
            panel(sweep, "bandwidth (MiB/s)", |outcome| {
                outcome.figures.overall.rate * outcome.job.spec.size as f64 / MEBIBYTE
            }),
        ];
        for (column, panel) in panels.iter().enumerate() {
            let (x, y) = (column as f64 * PANEL.0, row as f64 * PANEL.1);
            svg += &format!("<g transform=\"translate({x} {y})\">\n{panel}</g>\n");
        }
    }
    svg + "</svg>\n"
}

/// Maps values to pixels by their logarithm.
struct Axis {
    values: (f64, f64),
    pixels: (f64, f64),
}

impl Axis {
    fn place(&self, value: f64) -> f64 {
        let share = (value / self.values.0).ln() / (self.values.1 / self.values.0).ln();
        self.pixels.0 + share.clamp(0.0, 1.0) * (self.pixels.1 - self.pixels.0)
    }
}

fn panel(sweep: &[Outcome], quantity: &str, value: impl Fn(&Outcome) -> f64) -> String {
    let [left, top, right, bottom] = FRAME;
    let (first, last) = (&sweep[0], &sweep[sweep.len() - 1]);
    let across = Axis {
        values: (
            first.job.spec.size as f64 / 1.5,
            last.job.spec.size as f64 * 1.5,
        ),
        pixels: (left, right),
    };
    let decades = sweep
        .iter()
        .map(|outcome| value(outcome).log10().floor() as i32);
    let (low, high) = (
        decades.clone().min().unwrap_or(0),
        decades.max().unwrap_or(0) + 1,
    );
    let up = Axis {
        values: (10f64.powi(low), 10f64.powi(high)),
        pixels: (bottom, top),
    };
    let title = format!("{} on {}: {quantity}", first.job.title(), first.route.lane);
    let middle = (left + right) / 2.0;
    let mut svg = text(
        middle,
        24.0,
        r#"text-anchor="middle" font-size="15" font-weight="bold""#,
        &title,
    );
    svg += &bands(&ranges(sweep), &across);
    for decade in low..=high {
        let (tick, digits) = (10f64.powi(decade), (-decade).max(0) as usize);
        let y = up.place(tick);
        svg += &rule([left, y, right, y]);
        svg += &text(
            left - 6.0,
            y + 4.0,
            r#"text-anchor="end""#,
            &format!("{tick:.digits$}"),
        );
    }
    for outcome in sweep.iter().step_by(sweep.len().div_ceil(8)) {
        let size = outcome.job.spec.size;
        let x = across.place(size as f64);
        svg += &rule([x, top, x, bottom + 4.0]);
        svg += &text(
            x,
            bottom + 18.0,
            r#"text-anchor="middle""#,
            &format_size(size),
        );
    }
    svg += &text(
        middle,
        bottom + 38.0,
        r#"text-anchor="middle""#,
        "message size (bytes)",
    );
    let mut points = String::new();
    for outcome in sweep {
        let (x, y) = (
            across.place(outcome.job.spec.size as f64),
            up.place(value(outcome)),
        );
        points += &format!("{x:.1},{y:.1} ");
        svg += &format!("<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"2.5\" fill=\"{CURVE}\"/>\n");
    }
    svg + &format!(
        "<polyline points=\"{points}\" fill=\"none\" stroke=\"{CURVE}\" stroke-width=\"2\"/>\n"
    )
}

/// Each protocol, and the size from which it is used. A lane-level test knows only its own size's.
fn ranges(sweep: &[Outcome]) -> Vec<(String, usize)> {
    let mut ranges = sweep[0].route.ranges.clone();
    for pair in sweep
        .windows(2)
        .filter(|pair| pair[0].route.ranges != pair[1].route.ranges)
    {
        let size = pair[1].job.spec.size;
        ranges.push((pair[1].route.protocol(size).into(), size));
    }
    ranges
}

/// A coloured band with a name for each protocol whose sizes are in the picture.
fn bands(ranges: &[(String, usize)], across: &Axis) -> String {
    const LETTER: f64 = 6.5;
    let [_, top, right, bottom] = FRAME;
    let edges: Vec<_> = ranges
        .iter()
        .map(|range| across.place(range.1 as f64))
        .chain([right])
        .collect();
    let (mut svg, mut labels_end) = (String::new(), f64::MIN);
    for ((name, _), edges) in ranges.iter().zip(edges.windows(2)) {
        let colour = match name.as_str() {
            "short" => "#e3eefa",
            "bcopy" => "#fcefdc",
            "zcopy" => "#e4f4e4",
            _ => "#f1e6f5",
        };
        let (x, width, height) = (edges[0], edges[1] - edges[0], bottom - top);
        if width > 0.0 {
            svg += &format!(
                "<rect x=\"{x:.1}\" y=\"{top}\" width=\"{width:.1}\" height=\"{height}\" fill=\"{colour}\"/>\n"
            );
            // A name that would run into the one before goes a line higher.
            let (middle, reach) = (x + width / 2.0, name.len() as f64 * LETTER / 2.0);
            let raised = middle - reach < labels_end;
            labels_end = if raised { labels_end } else { middle + reach };
            svg += &text(
                middle,
                top - if raised { 18.0 } else { 5.0 },
                r#"text-anchor="middle""#,
                name,
            );
        }
    }
    svg
}

fn rule([x1, y1, x2, y2]: [f64; 4]) -> String {
    format!(
        "<line x1=\"{x1:.1}\" y1=\"{y1:.1}\" x2=\"{x2:.1}\" y2=\"{y2:.1}\" stroke=\"#c4c4c4\" stroke-width=\"0.7\"/>\n"
    )
}

fn text(x: f64, y: f64, style: &str, words: &str) -> String {
    let words = words
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;");
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" {style}>{words}</text>\n")
}
