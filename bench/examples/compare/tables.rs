//! The results as Markdown, and every round as JSON.

use comfy_table::{Table, presets};
use serde_json::{Value, json};
use tickspool_bench::units::{grouped, time};

use crate::plan::Kind;
use crate::results::{Bound, Figure, Goal, Results, Round, Series, Verdict};

/// What the figures were measured with.
pub(crate) struct Conditions {
    pub(crate) machine: String,
    pub(crate) programs: String,
    pub(crate) method: String,
}

type Column = (&'static str, fn(&Series) -> Option<String>);

const LABEL: Column = ("System", |series| Some(series.case.label.clone()));
const OFFERED: Column = ("Offered", |series| series.offered_rate().map(grouped));
const RATE: Column = ("Messages a second", |series| {
    let rate = shown(Figure::Rate, series.median(|round| round.per_second)?);
    Some(if series.is_saturated() { format!("{rate} (saturated)") } else { rate })
});
const RATE_SPREAD: Column = ("Rounds", |series| {
    spread(series.rounds.iter().filter_map(|round| round.per_second), |rate| shown(Figure::Rate, rate))
});
const BYTES: Column = ("Payload MB/s", |series| {
    Some(format!("{:.1}", series.median(|round| round.per_second)? * series.case.workload.size as f64 / 1e6))
});
const P50: Column = ("p50", |series| series.median(|round| round.percentile_ns(50.0)).map(time));
const P90: Column = ("p90", |series| series.median(|round| round.percentile_ns(90.0)).map(time));
const P99: Column = ("p99", |series| series.median(|round| round.percentile_ns(99.0)).map(time));
const P999: Column = ("p99.9", |series| series.median(|round| round.percentile_ns(99.9)).map(time));
const SERVER: Column = ("Server CPU", |series| series.median(|round| round.server_cores).map(percent));
const COST: Column = ("CPU a message", |series| {
    series.median(|round| Some(1e9 * round.server_cores? / round.per_second?)).filter(|ns| ns.is_finite()).map(time)
});
const GENERATOR: Column = ("Generator busy", |series| series.median(|round| round.generator_busy).map(percent));
const OTHERS: Column = ("Others", |series| series.median(|round| Some(round.others_cores)).map(percent));
const WITHHELD: Column = ("Withheld", |series| {
    series.median(|round| Some(round.stolen?.as_millis() as f64)).map(|milliseconds| format!("{milliseconds:.0} ms"))
});

pub(crate) fn markdown(conditions: &Conditions, all: &[Results]) -> String {
    let Conditions { machine, programs, method } = conditions;
    let details: String = all.iter().map(details).collect();
    format!("# Comparison results\n\n- {machine}\n- {programs}\n- {method}\n{}{details}", targets(all))
}

pub(crate) fn targets(all: &[Results]) -> String {
    let rows = all.iter().flat_map(|results| {
        results.goals.iter().filter_map(|goal| Some(target_row(results.title, goal, &goal.verdict(&results.series)?)))
    });
    let headings = ["Workload", "Figure", "Ours", "Against", "Ratio", "Rounds", "Target", "Result"];
    section("Targets", &headings, rows.collect())
}

fn target_row(title: &str, goal: &Goal, verdict: &Verdict) -> Vec<String> {
    let figure = match goal.figure {
        Figure::Rate => "a second",
        Figure::P50 => "p50",
        Figure::P99 => "p99",
    };
    let (target, against) = match goal.bound {
        Bound::AtLeast(multiple) => (format!("at least {multiple}"), goal.against.join(" + ")),
        Bound::AtMost(multiple) => (format!("at most {multiple}"), goal.against.join(" + ")),
        Bound::Below(_) => ("below 1".into(), "a fixed limit".into()),
    };
    let result = if verdict.is_met { "met" } else { "**missed**" };
    let ratio = |ratio: f64| format!("{ratio:.2}");
    vec![
        title.into(),
        figure.into(),
        format!("{} ({})", shown(goal.figure, verdict.ours), goal.ours.trim_start_matches("Tickspool, ")),
        format!("{} ({})", shown(goal.figure, verdict.theirs), against.trim_start_matches("Tickspool, ")),
        ratio(verdict.ours / verdict.theirs),
        spread(verdict.ratios.iter().copied(), ratio).unwrap_or_default(),
        target,
        if verdict.is_disturbed { format!("{result}, but disturbed") } else { result.into() },
    ]
}

pub(crate) fn details(results: &Results) -> String {
    let columns: &[Column] = match results.kind {
        Kind::Rate => &[LABEL, RATE, RATE_SPREAD, BYTES, SERVER, COST, GENERATOR, OTHERS, WITHHELD],
        Kind::Latency => &[LABEL, P50, P90, P99, P999, RATE, SERVER, GENERATOR, OTHERS, WITHHELD],
        Kind::Sweep => &[LABEL, OFFERED, RATE, P50, P99, SERVER, GENERATOR, OTHERS, WITHHELD],
    };
    let row = |series| columns.iter().map(|(_, cell)| cell(series).unwrap_or_default()).collect();
    let headings: Vec<_> = columns.iter().map(|&(heading, _)| heading).collect();
    section(results.title, &headings, results.series.iter().map(row).collect())
}

/// Without rows there is no section.
fn section(title: &str, headings: &[&str], rows: Vec<Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(headings).add_rows(rows);
    if table.is_empty() { String::new() } else { format!("\n## {title}\n\n{table}\n") }
}

/// To three significant digits.
fn shown(figure: Figure, value: f64) -> String {
    let unit = 10f64.powi(value.max(100.0).log10() as i32 - 2);
    if figure == Figure::Rate { grouped(((value / unit).round() * unit) as u64) } else { time(value) }
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

fn spread(values: impl Iterator<Item = f64> + Clone, show: impl Fn(f64) -> String) -> Option<String> {
    Some(format!("{} to {}", show(values.clone().reduce(f64::min)?), show(values.reduce(f64::max)?)))
}

pub(crate) fn json(conditions: &Conditions, all: &[Results]) -> String {
    let workloads = all.iter().map(
        |results| json!({ "name": results.name, "cases": Vec::from_iter(results.series.iter().map(series_json)) }),
    );
    let Conditions { machine, programs, method } = conditions;
    let workloads = Vec::from_iter(workloads);
    format!("{:#}\n", json!({ "machine": machine, "programs": programs, "method": method, "workloads": workloads }))
}

fn series_json(Series { case, rounds }: &Series) -> Value {
    let round_json = |round: &Round| {
        let percentiles = [("p50", 50.0), ("p90", 90.0), ("p99", 99.0), ("p99.9", 99.9), ("max", 100.0)];
        json!({
            "messages_per_second": round.per_second,
            "latency_ns": Value::from_iter(percentiles.map(|(name, percent)| (name, round.percentile_ns(percent)))),
            "server_cores_used": round.server_cores,
            "generator_busy": round.generator_busy,
            "others_cores_used": round.others_cores,
            "stolen_seconds": round.stolen.map(|stolen| stolen.as_secs_f64()),
            "counts": round.counts,
        })
    };
    json!({
        "system": case.label,
        "rate": case.workload.rate,
        "size": case.workload.size,
        "in_flight": case.workload.in_flight(),
        "seconds": case.workload.duration.as_secs_f64(),
        "rounds": Vec::from_iter(rounds.iter().map(round_json)),
    })
}
