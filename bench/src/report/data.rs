//! The report for programs: JSON, and an HdrHistogram interval log.

use std::io::{self, Write};
use std::ops::Range;
use std::time::{Duration, SystemTime};

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};
use serde_json::{Map, Value, json};

use super::Report;
use crate::latency::PERCENTILES;
use crate::{Latency, Mode, Rate, floor};

impl Report {
    /// The report as a JSON object.
    pub fn json(&self) -> String {
        format!("{:#}\n", self.json_value())
    }

    pub(super) fn json_value(&self) -> Value {
        let (workload, outcome) = (&self.workload, &self.outcome);
        let latencies: Map<_, _> = self.distributions().map(|each| (each.key.into(), summary(each.latency))).collect();
        let ratios: Map<_, _> = self.ratios().iter().map(|ratio| (ratio.key.into(), ratio.multiple.into())).collect();
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "started_unix_seconds": self.started.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs(),
            "host": self.host,
            "setup": self.setup,
            "workload": {
                "mode": workload.mode,
                "transport": workload.transport,
                "rate": workload.rate,
                "size": workload.size,
                "warmup_seconds": workload.warmup.as_secs_f64(),
                "duration_seconds": workload.duration.as_secs_f64(),
                "queues": workload.queues,
                "producers": workload.producers,
                "consumers": workload.consumers,
                "apps": (workload.mode == Mode::Fanout).then_some(&workload.apps),
                "in_flight": (workload.rate == Rate::Max).then(|| workload.in_flight()),
                "compression": workload.compression_name(),
                "properties": workload.properties.names(),
                "keys": workload.properties.keys().map(|(_, count)| count),
                "deduplication_keys": workload.has_deduplication_keys,
                "subscription": workload.properties.expression(),
            },
            "passed": self.failures().is_empty(),
            "faults": self.failures(),
            "notes": self.caveats(),
            "elections": self.elections,
            "counts": outcome.counts,
            "messages_per_second": outcome.messages_per_second,
            "relay_messages_per_second": self.relay.as_ref().map(|relay| relay.messages_per_second),
            "latency_ns": latencies,
            "timeline_ns": self.over_time().json(),
            "p50_over_floor": ratios,
            "broker_cpu_ns_per_message": outcome.server_cpu_ns_per_message(),
            "broker_cores_used": outcome.server_cores_used,
            "stolen_seconds": outcome.stolen.as_secs_f64(),
            "generator_busy": outcome.generator_busy,
            "generator_lateness_ns": (outcome.lateness.count() > 0).then(|| summary(&outcome.lateness)),
        })
    }

    /// Writes an HdrHistogram log in nanoseconds, with a tagged interval for each floor, and one for each second's ACKs
    /// and for its deliveries.
    pub fn write_histogram_log(&self, output: &mut impl Write) -> io::Result<()> {
        write_histogram_log(&self.headline(), &[(self, String::new())], output)
    }
}

/// Each run comes with the end of its tags. Times are counted from the start of the earliest.
pub(super) fn write_histogram_log(
    comment: &str,
    runs: &[(&Report, String)],
    output: &mut impl Write,
) -> io::Result<()> {
    let base = runs.iter().map(|(run, _)| run.started).min().unwrap_or(SystemTime::UNIX_EPOCH);
    let mut serializer = V2DeflateSerializer::new();
    let mut log = IntervalLogWriterBuilder::new()
        .add_comment(comment)
        .with_start_time(base)
        .with_base_time(base)
        .with_max_value_divisor(Duration::from_millis(1).as_nanos() as f64)
        .begin_log_with(output, &mut serializer)?;
    for (run, suffix) in runs {
        let measured_from = run.started.duration_since(base).unwrap_or_default() + run.workload.warmup;
        let mut write = |key: &str, latency: &Latency, time: Range<Duration>| {
            let tag = format!("{key}{suffix}");
            log.write_histogram(&latency.0, measured_from + time.start, time.end - time.start, Tag::new(&tag))
                .map_err(|error| io::Error::other(error.to_string()))
        };
        for each in run.distributions().filter(|each| each.is_floor) {
            write(each.key, each.latency, Duration::ZERO..run.workload.duration.min(floor::DURATION_MAX))?;
        }
        for (acks, deliveries) in run.outcome.ack_timeline.intervals().zip(run.outcome.delivery_timeline.intervals()) {
            write("ack", &acks.latency, acks.time)?;
            write("delivery", &deliveries.latency, deliveries.time)?;
        }
    }
    Ok(())
}

fn summary(latency: &Latency) -> Value {
    let percentiles = PERCENTILES.map(|(name, at)| (name, latency.percentile(at).as_nanos() as u64));
    let rest = [("count", latency.count()), ("min", latency.0.min()), ("mean", latency.mean().as_nanos() as u64)];
    percentiles.into_iter().chain(rest).collect()
}
