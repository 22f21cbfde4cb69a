//! Latency against the offered rate, on logarithmic axes.

use std::collections::BTreeSet;

use super::canvas::{Canvas, Pen};
use super::units::{grouped, time};

/// One system's lines in a [`rate_plot`].
#[derive(Debug, Clone)]
pub struct RateCurve<'a> {
    label: &'a str,
    steps: Vec<Step>,
}

#[derive(Debug, Clone, Copy)]
struct Step {
    rate: u64,
    p50_ns: f64,
    p99_ns: f64,
    is_saturated: bool,
}

impl<'a> RateCurve<'a> {
    /// A curve without steps.
    pub fn new(label: &'a str) -> Self {
        Self { label, steps: Vec::new() }
    }

    /// Adds the latencies at the next higher rate. Saturated means that the system did not keep up with it.
    pub fn push(&mut self, rate: u64, p50_ns: f64, p99_ns: f64, is_saturated: bool) {
        self.steps.push(Step { rate: rate.max(1), p50_ns, p99_ns, is_saturated });
    }
}

/// Draws each curve's p50 and p99 under a title and lines of notes. The legend gives its highest sustained step.
pub fn rate_plot(title: &str, notes: &[String], curves: &[RateCurve<'_>]) -> String {
    let steps = || curves.iter().flat_map(|curve| &curve.steps);
    let low_ns = steps().map(|step| step.p50_ns as u64).min().unwrap_or(0);
    let mut canvas = Canvas::new(title, notes, low_ns, steps().map(|step| step.p99_ns as u64).max().unwrap_or(0));

    let rates: BTreeSet<_> = steps().map(|step| step.rate).collect();
    let [low, high] = [rates.first(), rates.last()].map(|rate| *rate.unwrap_or(&1) as f64);
    let share = |rate: u64| if high > low { (rate as f64 / low).ln() / (high / low).ln() } else { 0.5 };
    let name = "messages offered a second (solid: p50; dashed: p99; cross: not sustained)";
    canvas.axis(name, rates.iter().map(|&rate| (share(rate), grouped(rate))));

    canvas.headings(&["sustained", "p50 there", "p99 there"]);
    for (index, RateCurve { label, steps }) in curves.iter().enumerate() {
        let (pen, median) = (Pen::new(index, false), |step: &Step| (share(step.rate), step.p50_ns));
        canvas.line(&Pen::new(index, true), steps.iter().map(|step| (share(step.rate), step.p99_ns)));
        canvas.line(&pen, steps.iter().map(median));
        for step in steps {
            let mark = if step.is_saturated { Canvas::cross } else { Canvas::dot };
            mark(&mut canvas, &pen, median(step));
        }
        let best = steps.iter().rfind(|step| !step.is_saturated);
        let cells = best.map(|step| [grouped(step.rate), time(step.p50_ns), time(step.p99_ns)]);
        canvas.row(&pen, label, &cells.unwrap_or_default());
    }
    canvas.finish()
}
