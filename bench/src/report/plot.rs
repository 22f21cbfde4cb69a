//! Latency by percentile.
//!
//! Both axes are logarithmic. The horizontal one counts nines: 90% is at 1, 99% at 2, and so on.

use super::PERCENTILES;
use super::canvas::{Canvas, Pen};
use super::units::time;
use crate::Latency;

const POINTS: usize = 400;
const PERCENTS: [&str; 8] = ["0%", "90%", "99%", "99.9%", "99.99%", "99.999%", "99.9999%", "99.99999%"];

/// One line of a [`percentile_plot`].
#[derive(Debug, Clone, Copy)]
pub struct Curve<'a> {
    label: &'a str,
    latency: &'a Latency,
    dashed: bool,
}

impl<'a> Curve<'a> {
    /// A solid line.
    pub fn new(label: &'a str, latency: &'a Latency) -> Self {
        Self { label, latency, dashed: false }
    }

    /// A thin dashed line, for a floor.
    pub fn reference(label: &'a str, latency: &'a Latency) -> Self {
        Self { label, latency, dashed: true }
    }

    /// How many nines its values can resolve.
    fn nines(&self) -> f64 {
        (self.latency.count() as f64).log10().clamp(1.0, (PERCENTS.len() - 1) as f64)
    }

    fn nanoseconds_at(&self, percent: f64) -> f64 {
        self.latency.percentile(percent).as_nanos() as f64
    }
}

/// Draws the curves under a title and lines of notes, with a table of their percentiles as the legend.
pub fn percentile_plot(title: &str, notes: &[String], curves: &[Curve<'_>]) -> String {
    let curves: Vec<_> = curves.iter().filter(|curve| curve.latency.count() > 0).collect();
    let low_ns = curves.iter().map(|curve| curve.latency.0.min()).min().unwrap_or(0);
    let high_ns = curves.iter().map(|curve| curve.latency.0.max()).max().unwrap_or(0);
    let mut canvas = Canvas::new(title, notes, low_ns, high_ns);

    let nines_max = curves.iter().map(|curve| curve.nines()).fold(1.0, f64::max).ceil();
    let marks = PERCENTS[..=nines_max as usize].iter().enumerate().map(|(nines, &label)| (nines as f64, label));
    canvas.axis("percentile", marks.chain([(2f64.log10(), "50%")]).map(|(nines, label)| (nines / nines_max, label)));

    canvas.headings(&PERCENTILES.map(|(name, _)| name));
    for (index, curve) in curves.iter().enumerate() {
        let point = |step: usize| {
            let nines = curve.nines() * step as f64 / POINTS as f64;
            let percent = if step == POINTS { 100.0 } else { 100.0 * (1.0 - 10f64.powf(-nines)) };
            (nines / nines_max, curve.nanoseconds_at(percent))
        };
        let pen = Pen::new(index, curve.dashed);
        canvas.line(&pen, (0..=POINTS).map(point));
        canvas.row(&pen, curve.label, &PERCENTILES.map(|(_, percent)| time(curve.nanoseconds_at(percent))));
    }
    canvas.finish()
}
