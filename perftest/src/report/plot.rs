//! Draws each sweep as two SVG panels, time and bandwidth against size on logarithmic axes, with
//! a band behind the curve for each protocol.

use super::{MEBIBYTE, Outcome};
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use std::io;
use ucs::settings::format_size;

const PANEL: (u32, u32) = (520, 340);
const FONT: &str = "sans-serif";
const CURVE: RGBColor = RGBColor(0x1f, 0x5f, 0xa8);

/// The whole picture, one sweep below the other.
pub fn draw(outcomes: &[Outcome]) -> io::Result<String> {
    let sweeps = outcomes.chunk_by(|a, b| a.spec.series == b.spec.series);
    let (rows, mut svg) = (sweeps.clone().count(), String::new());
    let picture = SVGBackend::with_string(&mut svg, (2 * PANEL.0, rows as u32 * PANEL.1));
    let panels = picture.into_drawing_area().split_evenly((rows, 2));
    let drawn = sweeps.zip(panels.chunks(2)).try_for_each(|(sweep, row)| {
        let time = match sweep[0].spec.measures_latency() {
            true => "latency (µs)",
            false => "time per message (µs)",
        };
        panel(&row[0], sweep, time, |it| it.figures.seconds * 1e6)?;
        panel(&row[1], sweep, "bandwidth (MiB/s)", |it| {
            it.figures.rate * it.spec.size as f64 / MEBIBYTE
        })
    });
    // The document is closed when the last panel goes.
    drop(panels);
    drawn.map_err(io::Error::other)?;
    // The back end puts line breaks inside each label, which some viewers show as spaces.
    Ok(svg.replace("\n</text>", "</text>").replace("\">\n", "\">"))
}

fn panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    sweep: &[Outcome],
    quantity: &str,
    value: fn(&Outcome) -> f64,
) -> Result<(), DrawingAreaErrorKind<io::Error>> {
    let point = |it: &Outcome| (it.spec.size as f64, value(it));
    let points: Vec<_> = sweep.iter().map(point).collect();
    let (left, right) = (points[0].0 / 1.5, points[points.len() - 1].0 * 1.5);
    let sizes = points.chunks(points.len().div_ceil(8)).map(|it| it[0].0);
    let decades = points.iter().map(|it| it.1.log10().floor() as i32);
    let decades = decades.clone().min().unwrap_or(0)..=decades.max().unwrap_or(0) + 1;
    let ticks: Vec<f64> = decades.map(|decade| 10f64.powi(decade)).collect();
    let (bottom, top) = (ticks[0], ticks[ticks.len() - 1]);

    let Outcome { spec, traffic, .. } = &sweep[0];
    let title = format!("{} on {}: {quantity}", spec.title(), traffic.lane);
    area.fill(&WHITE)?;
    let area = area.margin(10, 10, 0, 20);
    let area = area.titled(&title, (FONT, 19, FontStyle::Bold))?;
    let mut chart = ChartBuilder::on(&area)
        .margin_top(32)
        .x_label_area_size(42)
        .y_label_area_size(70)
        .build_cartesian_2d(
            (left..right).log_scale().with_key_points(sizes.collect()),
            (bottom..top).log_scale().with_key_points(ticks),
        )?;
    let canvas = chart.plotting_area();
    let label = TextStyle::from((FONT, 15)).pos(Pos::new(HPos::Center, VPos::Bottom));
    let bands = bands(sweep, left, right);
    // Where a band is narrower than a name may be, the names take turns on two lines.
    let is_narrow = |&(_, from, to): &(_, f64, f64)| (to / from).log(right / left) < 0.12;
    let lines = 1 + usize::from(bands.iter().any(is_narrow));
    for (index, (name, from, to)) in bands.into_iter().enumerate() {
        let corners = [(from, top), (to, bottom)];
        canvas.draw(&Rectangle::new(corners, shade(name).filled()))?;
        let name = Text::new(name.to_owned(), (0, [-2, -15][index % lines]), &label);
        canvas.draw(&(EmptyElement::at(((from * to).sqrt(), top)) + name))?;
    }
    chart
        .configure_mesh()
        .label_style((FONT, 15))
        .x_desc("message size (bytes)")
        .x_label_formatter(&|size| format_size(*size as usize))
        .y_label_formatter(&|tick| (*tick as f32).to_string())
        .draw()?;
    chart.draw_series(points.iter().map(|&at| Circle::new(at, 3, CURVE.filled())))?;
    chart.draw_series(LineSeries::new(points, CURVE.stroke_width(2)))?;
    Ok(())
}

/// Each protocol that is chosen for sizes between `left` and `right`, and from where to where.
fn bands(sweep: &[Outcome], left: f64, right: f64) -> Vec<(&str, f64, f64)> {
    let ranges = sweep[0].traffic.ranges.iter();
    let mut starts: Vec<_> = ranges.map(|(name, from)| (name.as_str(), *from)).collect();
    // A lane-level test knows only the protocol of its own size.
    for (before, Outcome { spec, traffic, .. }) in sweep.iter().zip(&sweep[1..]) {
        if before.traffic.ranges != traffic.ranges {
            starts.push((traffic.protocol(spec.size), spec.size));
        }
    }
    let edges = starts.iter().map(|it| (it.1 as f64).clamp(left, right));
    let edges: Vec<_> = edges.chain([right]).collect();
    let bands = starts.iter().zip(edges.windows(2));
    let bands = bands.map(|(start, edges)| (start.0, edges[0], edges[1]));
    bands.filter(|(_, from, to)| from < to).collect()
}

fn shade(protocol: &str) -> RGBColor {
    match protocol {
        "short" => RGBColor(0xe3, 0xee, 0xfa),
        "bcopy" => RGBColor(0xfc, 0xef, 0xdc),
        "zcopy" => RGBColor(0xe4, 0xf4, 0xe4),
        _ => RGBColor(0xf1, 0xe6, 0xf5),
    }
}
