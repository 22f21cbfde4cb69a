//! The latency of deliveries second by second, where a spike shows.

use std::ops::Range;
use std::time::Duration;

use serde_json::{Value, json};

use super::plot::{Axes, Curve, plot};
use crate::Timeline;
use crate::units::{even_times, round_time, time};

const LINES: [(&str, f64); 3] = [("max", 100.0), ("p99", 99.0), ("p50", 50.0)];
const MARKS_MAX: usize = 12;

/// One interval's deliveries.
struct Summary {
    time: Range<Duration>,
    count: u64,
    /// In the order of [`LINES`].
    values_ns: [f64; 3],
}

pub(super) struct OverTime(Vec<Summary>);

impl OverTime {
    pub(super) fn of(timeline: &Timeline) -> Self {
        let summaries = timeline.intervals().map(|interval| Summary {
            count: interval.latency.count(),
            values_ns: LINES.map(|(_, percent)| interval.latency.percentile_ns(percent)),
            time: interval.time,
        });
        Self(summaries.collect())
    }

    /// When the slowest delivery came, unless there is only one interval.
    pub(super) fn slowest(&self) -> Option<String> {
        let Summary { time: Range { start, end }, values_ns, .. } = self.highest(0).filter(|_| self.0.len() > 1)?;
        Some(format!("{}, delivered between {start:?} and {end:?} after the warm-up", time(values_ns[0])))
    }

    pub(super) fn json(&self) -> Value {
        let interval = |Summary { time, count, values_ns }: &Summary| {
            let mut interval = json!({ "start_seconds": time.start.as_secs_f64(), "count": count });
            for ((name, _), &nanoseconds) in LINES.into_iter().zip(values_ns) {
                interval[name] = (*count > 0).then_some(nanoseconds as u64).into();
            }
            interval
        };
        self.0.iter().map(interval).collect()
    }

    /// Each value is a level step across its interval.
    pub(super) fn svg(&self, title: &str, notes: &[String]) -> String {
        let curves = LINES.into_iter().enumerate().filter_map(|(line, (label, _))| {
            let step = |it: &Summary| [it.time.start, it.time.end].map(|edge| (edge.as_secs_f64(), it.values_ns[line]));
            let lowest = self.busy().map(|it| it.values_ns[line]).reduce(f64::min)?;
            let highest = self.highest(line)?;
            let cells =
                vec![time(lowest), time(highest.values_ns[line]), format!("{} s", highest.time.start.as_secs())];
            Some(Curve::line(label, self.busy().flat_map(step).collect(), cells))
        });
        let end_ns = self.0.last().map_or(0, |last| last.time.end.as_nanos() as u64);
        let inner = even_times(0, end_ns, MARKS_MAX).into_iter().filter(|&mark_ns| mark_ns < end_ns);
        let marks = inner.chain([0, end_ns]).map(|mark_ns| mark_ns as f64 / 1e9).map(|x| (x, x.to_string())).collect();
        let caption = "seconds after the warm-up (from post to delivery, by when the delivery came)";
        let axes = Axes { caption, marks, is_linear: true, value_label: round_time };
        plot(title, notes, axes, &["lowest", "highest", "from"], &Vec::from_iter(curves))
    }

    fn busy(&self) -> impl Iterator<Item = &Summary> {
        self.0.iter().filter(|summary| summary.count > 0)
    }

    fn highest(&self, line: usize) -> Option<&Summary> {
        self.busy().max_by(|one, other| one.values_ns[line].total_cmp(&other.values_ns[line]))
    }
}
