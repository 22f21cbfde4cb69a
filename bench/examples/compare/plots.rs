//! A workload's plot: latency by percentile at one rate, or against the offered rate.

use tickspool_bench::{Curve, Latency, percentile_plot, rate_plot};

use crate::plan::Kind;
use crate::results::{Figure, Results, Series};
use crate::tables::Conditions;

/// A workload at the highest rate has none, since its latencies only show the wait behind the other messages in flight.
pub(crate) fn plot(conditions: &Conditions, results: &Results) -> Option<String> {
    let Series { case, rounds } = results.series.first()?;
    let notes = |summary: &str| {
        let (size, rounds, duration) = (case.workload.size, rounds.len(), case.workload.duration.as_secs_f64());
        let what = format!(
            "From a {size}-byte message's due time to its delivery; {summary} {rounds} rounds of {duration:.2} s"
        );
        [what, conditions.programs.clone(), conditions.machine.clone()]
    };
    match results.kind {
        Kind::Rate => None,
        Kind::Latency => Some(by_percentile(results, &notes("all messages of"))),
        Kind::Sweep => Some(by_rate(results, &notes("medians of"))),
    }
}

fn by_percentile(results: &Results, notes: &[String]) -> String {
    let curves = results.series.iter().map(|Series { case, rounds }| {
        let pooled: Latency = rounds.iter().filter_map(|round| round.latency.as_ref()).sum();
        Curve::of_percentiles(&case.label, &pooled, case.system.is_floor())
    });
    percentile_plot(results.title, notes, curves.collect())
}

fn by_rate(results: &Results, notes: &[String]) -> String {
    let curves = results.series.chunk_by(|one, next| one.case.label == next.case.label).map(|steps| {
        let mut curve = Curve::new(&steps[0].case.label);
        for step in steps {
            let [p50, p99] = [Figure::P50, Figure::P99].map(|figure| step.median(|round| figure.of(round)));
            if let (Some(rate), Some(p50_ns), Some(p99_ns)) = (step.offered_rate(), p50, p99) {
                curve.push_rate(rate, p50_ns, p99_ns, step.is_saturated());
            }
        }
        curve
    });
    rate_plot(results.title, notes, &curves.collect::<Vec<_>>())
}
