//! The report for programs: JSON, and an HdrHistogram interval log.

use std::io::{self, Write};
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
        let (workload, outcome) = (&self.workload, &self.outcome);
        let latencies: Map<_, _> = self.distributions().map(|each| (each.key.into(), summary(each.latency))).collect();
        let ratios: Map<_, _> = self.ratios().iter().map(|ratio| (ratio.key.into(), ratio.multiple.into())).collect();
        let report = json!({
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
            },
            "passed": self.failures().is_empty(),
            "faults": self.failures(),
            "notes": self.caveats(),
            "elections": self.elections,
            "counts": outcome.counts,
            "messages_per_second": outcome.messages_per_second,
            "relay_messages_per_second": self.relay.as_ref().map(|relay| relay.messages_per_second),
            "latency_ns": latencies,
            "p50_over_floor": ratios,
            "broker_cpu_ns_per_message": outcome.server_cpu_ns_per_message(),
            "broker_cores_used": outcome.server_cores_used,
            "stolen_seconds": outcome.stolen.as_secs_f64(),
            "generator_busy": outcome.generator_busy,
            "generator_lateness_ns": (outcome.lateness.count() > 0).then(|| summary(&outcome.lateness)),
        });
        format!("{report:#}\n")
    }

    /// Writes an HdrHistogram log with one tagged interval, in nanoseconds, for each distribution.
    pub fn write_histogram_log(&self, output: &mut impl Write) -> io::Result<()> {
        let mut serializer = V2DeflateSerializer::new();
        let mut log = IntervalLogWriterBuilder::new()
            .add_comment(&self.headline())
            .with_start_time(self.started)
            .with_base_time(self.started)
            .with_max_value_divisor(Duration::from_millis(1).as_nanos() as f64)
            .begin_log_with(output, &mut serializer)?;
        self.distributions().try_for_each(|each| {
            let length =
                if each.is_floor { self.workload.duration.min(floor::DURATION_MAX) } else { self.workload.duration };
            log.write_histogram(&each.latency.0, self.workload.warmup, length, Tag::new(each.key))
                .map_err(|error| io::Error::other(error.to_string()))
        })
    }
}

fn summary(latency: &Latency) -> Value {
    let percentiles = PERCENTILES.map(|(name, at)| (name, latency.percentile(at).as_nanos() as u64));
    let rest = [("count", latency.count()), ("min", latency.0.min()), ("mean", latency.mean().as_nanos() as u64)];
    percentiles.into_iter().chain(rest).collect()
}
