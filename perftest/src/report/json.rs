//! The results as one JSON document. Users store it: fields may be added, but none changes its
//! name or meaning while `format_version` stays.

use super::Outcome;
use crate::input::Layer;
use serde_json::{Value, json};
use ucs::Error;

const FORMAT_VERSION: u32 = 1;

pub fn document(outcomes: &[Outcome], skipped: &[Error], failure: Option<&Error>) -> Value {
    json!({
        "format_version": FORMAT_VERSION,
        "rucx_version": env!("CARGO_PKG_VERSION"),
        "results": outcomes.iter().map(result).collect::<Vec<_>>(),
        "skipped": skipped.iter().map(Error::to_string).collect::<Vec<_>>(),
        "error": failure.map(Error::to_string),
    })
}

fn result(outcome: &Outcome) -> Value {
    let (spec, figures, traffic) = (&outcome.spec, &outcome.figures, &outcome.traffic);
    let nanoseconds = |seconds: f64| (seconds * 1e12).round() / 1e3;
    json!({
        "test": spec.test.name,
        "batch": outcome.spec.draft.names,
        "layer": match spec.test.layer {
            Layer::Lane => "uct",
            Layer::Protocol => "ucp",
        },
        "size": spec.size,
        "iterations": figures.iterations,
        "window": spec.window,
        "threads": spec.threads,
        "verified": spec.verify,
        "is_latency": spec.measures_latency(),
        "mean_ns": nanoseconds(figures.seconds),
        "percentile_rank": spec.rank,
        "percentile_ns": nanoseconds(figures.percentile),
        "percentile_samples": figures.samples,
        "messages_per_second": figures.rate,
        "bytes_per_second": figures.rate * spec.size as f64,
        "lane": traffic.lane,
        "protocol": traffic.protocol(spec.size),
        "counters": traffic.used.iter().map(|(protocol, count)| json!({
            "protocol": protocol,
            "operations": count.operations,
            "bytes": count.bytes,
            "fragments": count.fragments,
            "queued": count.queued,
        })).collect::<Value>(),
    })
}
