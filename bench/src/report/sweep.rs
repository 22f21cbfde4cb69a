//! The report on several runs that differ in the size of their messages and in their rate.

use std::collections::BTreeSet;
use std::io::{self, Write};

use serde_json::json;

use super::plot::{Axes, Curve, plot, rate_plot};
use super::{Report, data};
use crate::Rate;
use crate::units::{grouped, plural, table, time};

/// A step that finishes less than this share of the offered rate has not sustained it.
const SUSTAINED_SHARE: f64 = 0.95;
const PERCENTILES: [f64; 4] = [50.0, 99.0, 99.9, 100.0];

/// Runs at several sizes and rates, and otherwise alike.
#[derive(Debug, Clone)]
pub struct Sweep {
    steps: Vec<Report>,
}

impl Sweep {
    /// There is no sweep without a step.
    pub fn new(mut steps: Vec<Report>) -> Option<Self> {
        steps.sort_by_key(|step| (step.workload.size, step.workload.rate));
        (!steps.is_empty()).then_some(Self { steps })
    }

    /// The [faults](crate::Outcome::faults) of all steps. A rate that is not sustained is a finding, and no failure.
    pub fn failures(&self) -> Vec<String> {
        self.steps
            .iter()
            .flat_map(|step| step.outcome.faults().into_iter().map(|fault| at_step(step, &fault)))
            .collect()
    }

    /// A table with a row for each step.
    pub fn text(&self) -> String {
        let heading =
            ["bytes", "offered", "messages/s", "MB/s", "p50", "p99", "p99.9", "max", "p50/floor", "CPU each", ""];
        let first = &self.steps[0];
        let mut lines = vec![first.service(), first.parties(), first.machine(), String::new()];
        lines.extend([table(heading, self.steps.iter().map(row)), String::new()]);
        lines.push("Latencies are from post to delivery.".into());
        lines.push(match &self.failures()[..] {
            [] => "passed: nothing lost, duplicated or out of order".into(),
            faults => format!("FAILED: {}", faults.join(", ")),
        });
        lines.extend(self.caveats().iter().map(|caveat| format!("note: {caveat}")));
        lines.join("\n") + "\n"
    }

    /// A JSON object with each step's own report.
    pub fn json(&self) -> String {
        let steps = self.steps.iter().map(|step| {
            let mut report = step.json_value();
            report["sustained"] = is_sustained(step).into();
            report
        });
        let faults = self.failures();
        format!("{:#}\n", json!({ "passed": faults.is_empty(), "faults": faults, "steps": Vec::from_iter(steps) }))
    }

    /// Writes one HdrHistogram log of all the steps. Each tag ends in its step's size and rate.
    pub fn write_histogram_log(&self, output: &mut impl Write) -> io::Result<()> {
        let suffix = |step: &Report| match step.workload.rate {
            Rate::PerSecond(rate) => format!("-{}-{rate}", step.workload.size),
            Rate::Max => format!("-{}-max", step.workload.size),
        };
        let runs = Vec::from_iter(self.steps.iter().map(|step| (step, suffix(step))));
        data::write_histogram_log(&self.steps[0].service(), &runs, output)
    }

    /// Plots latency against the rate; or against the size if only that varies; or else the highest rate of each size.
    pub fn svg(&self) -> String {
        let first = &self.steps[0];
        let (title, mut notes) = (first.service(), vec![first.parties(), first.machine()]);
        // The latencies at the highest rate only show the wait behind the other messages in flight.
        let (highest, paced): (Vec<_>, Vec<_>) = self.steps.iter().partition(|step| offered(step).is_none());
        if paced.is_empty() {
            return highest_rate_plot(&title, &notes, &highest);
        }
        notes.extend(highest.iter().map(|step| {
            format!("highest rate with {}: {} a second", plural(step.workload.size, "byte"), throughput(step))
        }));
        let curve = |label: String, steps: &[&Report], place: fn(&Report) -> u64| {
            let mut curve = Curve::new(&label);
            for step in steps.iter().filter(|step| step.outcome.delivery.count() > 0) {
                let [p50_ns, p99_ns] = [50.0, 99.0].map(|percent| step.outcome.delivery.percentile_ns(percent));
                curve.push_rate(place(step), p50_ns, p99_ns, !is_sustained(step));
            }
            curve
        };
        if paced.len() > 1 && paced.iter().all(|step| step.workload.rate == paced[0].workload.rate) {
            let curves = [curve(format!("{} a second", offered_text(paced[0])), &paced, |it| it.workload.size as u64)];
            let axes = Axes::at_points("bytes in a payload (solid: p50; dashed: p99; cross: not sustained)", &curves);
            return plot(&title, &notes, axes, &["sustained", "p50 there", "p99 there"], &curves);
        }
        let curves = paced.chunk_by(|one, next| one.workload.size == next.workload.size).map(|steps| {
            curve(plural(steps[0].workload.size, "byte"), steps, |step| offered(step).unwrap_or_default())
        });
        rate_plot(&title, &notes, &Vec::from_iter(curves))
    }

    /// What holds for every step is said once.
    fn caveats(&self) -> Vec<String> {
        let mut shared = BTreeSet::from_iter(self.steps[0].caveats());
        shared.retain(|caveat| self.steps.iter().all(|step| step.caveats().contains(caveat)));
        let mut caveats = Vec::from_iter(shared.iter().cloned());
        for step in &self.steps {
            let elections = step.elections.filter(|&count| count > 0).map(|count| plural(count as usize, "election"));
            let own = step.caveats().into_iter().filter(|caveat| !shared.contains(caveat));
            caveats.extend(own.chain(elections).map(|caveat| at_step(step, &caveat)));
        }
        caveats
    }
}

fn highest_rate_plot(title: &str, notes: &[String], steps: &[&Report]) -> String {
    let points = steps.iter().map(|step| (step.workload.size as f64, step.outcome.messages_per_second)).collect();
    let (smallest, largest) = (throughput(steps[0]), throughput(steps[steps.len() - 1]));
    let curves = [Curve::line("messages a second, at the highest rate", points, vec![smallest, largest]).dotted()];
    let axes = Axes { value_label: grouped, ..Axes::at_points("bytes in a payload", &curves) };
    plot(title, notes, axes, &["smallest", "largest"], &curves)
}

fn row(step: &Report) -> Vec<String> {
    let (outcome, size) = (&step.outcome, step.workload.size);
    let megabytes = outcome.messages_per_second * size as f64 / 1e6;
    let mut cells = vec![grouped(size as u64), offered_text(step), throughput(step), format!("{megabytes:.1}")];
    let percentile = |percent| (outcome.delivery.count() > 0).then(|| time(outcome.delivery.percentile_ns(percent)));
    let over_floor = step.ratios().last().map(|ratio| format!("{:.2}×", ratio.multiple));
    let figures =
        PERCENTILES.map(percentile).into_iter().chain([over_floor, outcome.server_cpu_ns_per_message().map(time)]);
    cells.extend(figures.map(|figure| figure.unwrap_or("-".into())));
    let remark = if !outcome.faults().is_empty() {
        "FAILED"
    } else if is_sustained(step) {
        ""
    } else {
        "not sustained"
    };
    cells.push(remark.into());
    cells
}

fn offered(step: &Report) -> Option<u64> {
    if let Rate::PerSecond(rate) = step.workload.rate { Some(rate) } else { None }
}

fn offered_text(step: &Report) -> String {
    offered(step).map_or("max".into(), grouped)
}

fn throughput(step: &Report) -> String {
    grouped(step.outcome.messages_per_second.round() as u64)
}

fn is_sustained(step: &Report) -> bool {
    let keeps_up = |rate| step.outcome.messages_per_second >= SUSTAINED_SHARE * rate as f64;
    step.failures().is_empty() && offered(step).is_none_or(keeps_up)
}

fn at_step(step: &Report, what: &str) -> String {
    format!("{} at {}: {what}", plural(step.workload.size, "byte"), offered_text(step))
}
