//! Each form of a report, read back by a parser that is not ours.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use base64::Engine;
use hdrhistogram::Histogram;
use hdrhistogram::serialization::Deserializer;
use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use tickspool_bench::{Curve, Latency, Report, Setup, Transport, rate_plot};

use crate::model::{Mishap, brief, drive};

/// Values below 2,048 are kept exactly.
fn latency(nanoseconds: impl IntoIterator<Item = u64>) -> Latency {
    let mut latency = Latency::default();
    nanoseconds.into_iter().for_each(|value| latency.record(value));
    latency
}

fn report(mishap: Mishap) -> Report {
    let (mut outcome, _) = drive(&brief(), mishap);
    let mut relay = outcome.clone();
    (outcome.ack, outcome.delivery, relay.delivery) = (latency(1..=1000), latency(1001..=2000), latency([100]));
    let mut report = Report::new(brief(), Setup::default(), SystemTime::now(), outcome);
    (report.relay, report.synced_write) = (Some(relay), Some(latency([500])));
    report
}

fn words_after<'a>(text: &'a str, label: &str) -> Vec<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(label)).unwrap().split_whitespace().collect()
}

#[test]
fn the_text_gives_percentiles_ratios_and_the_verdict() {
    let text = report(Mishap::None).text(false);
    assert_eq!(words_after(&text, "post to ACK")[..6], ["500", "ns", "900", "ns", "990", "ns"]);
    assert_eq!(words_after(&text, "sum of the two"), ["600", "ns", "2.50×"]);
    assert!(text.contains("\npassed") && !text.contains('\x1b'));
    assert_eq!(words_after(&report(Mishap::CopyLost).text(false), "FAILED"), ["1", "never", "delivered"]);
}

#[test]
fn time_withheld_by_a_hypervisor_is_noted() {
    let mut report = report(Mishap::None);
    for (milliseconds, noted) in [(0, false), (10, true)] {
        report.outcome.stolen = Duration::from_millis(milliseconds);
        assert_eq!(report.text(false).contains("hypervisor"), noted);
    }
}

#[test]
fn each_histogram_accounts_for_every_value() {
    let mut report = report(Mishap::None);
    for transport in [Transport::Tcp, Transport::Ipc] {
        report.workload.transport = transport;
        let text = report.text(false);
        for column in 1..=2 {
            let cells = text.lines().filter_map(|line| line.split('│').nth(column)?.split_whitespace().last());
            let total: f64 = cells.map(|cell| cell.trim_end_matches('%').parse::<f64>().unwrap()).sum();
            assert!((total - 100.0).abs() < 0.01, "{text}");
        }
    }
}

#[test]
fn every_form_resolves_tens_of_nanoseconds_over_shared_memory_despite_an_outlier() {
    let mut report = report(Mishap::None);
    report.workload.transport = Transport::Ipc;
    let values = || latency((1001..1100).chain([5_000_000]));
    (report.outcome.ack, report.outcome.delivery) = (values(), values());
    let (text, svg) = (report.text(false), report.svg());
    for label in ["< 1.02 µs", "< 1.03 µs"] {
        assert!(words_after(&text, label).contains(&"10.000%"), "{text}");
    }
    assert_eq!(words_after(&text, "post to delivery")[..4], ["1.05", "µs", "1.09", "µs"]);
    for part in ["shared memory", "bare polled ring", "1.05 µs", "1.09 µs"] {
        assert!(text.contains(part) && svg.contains(part), "{part}");
    }
    let json: serde_json::Value = serde_json::from_str(&report.json()).unwrap();
    assert_eq!((&json["workload"]["transport"], &json["latency_ns"]["delivery"]["p90"]), (&"ipc".into(), &1090.into()));
}

#[test]
fn the_json_gives_the_same_figures() {
    let json: serde_json::Value = serde_json::from_str(&report(Mishap::CopyLost).json()).unwrap();
    assert_eq!(json["latency_ns"]["delivery"]["p50"], 1500);
    assert_eq!(json["latency_ns"]["ack"]["max"], 1000);
    assert_eq!(json["p50_over_floor"], serde_json::json!({ "relay": 15.0, "synced_write": 3.0, "sum": 2.5 }));
    assert_eq!((&json["passed"], &json["counts"]["received"]), (&false.into(), &199.into()));
}

#[test]
fn the_log_holds_each_whole_histogram() {
    let mut log = Vec::new();
    report(Mishap::None).write_histogram_log(&mut log).unwrap();
    let intervals = IntervalLogIterator::new(&log).filter_map(|entry| {
        let LogEntry::Interval(interval) = entry.unwrap() else { return None };
        let bytes = base64::prelude::BASE64_STANDARD.decode(interval.encoded_histogram()).unwrap();
        let histogram: Histogram<u64> = Deserializer::new().deserialize(&mut &bytes[..]).unwrap();
        Some((interval.tag().unwrap().as_str(), histogram.len(), histogram.max()))
    });
    let expected = [("ack", 1000, 1000), ("delivery", 1000, 2000), ("relay", 1, 100), ("synced_write", 1, 500)];
    assert_eq!(intervals.collect::<Vec<_>>(), expected);
}

#[test]
fn the_plot_is_well_formed_and_keeps_names_as_text() {
    let mut report = report(Mishap::None);
    report.setup.domain = "<b>&amp;".into();
    report.host.cpu = "\x07\u{ffff}]]>".into();
    let svg = report.svg();
    let image = roxmltree::Document::parse(&svg).unwrap();
    let lines = image.descendants().filter(|node| node.has_tag_name("polyline"));
    let colors = BTreeSet::from_iter(lines.map(|line| line.attribute("stroke").unwrap()));
    assert_eq!(colors.len(), 4 + 1, "one for each curve, and one for the axes");
    assert!(image.descendants().any(|node| node.text().is_some_and(|text| text.contains("<b>&amp;"))));
}

#[test]
fn extreme_and_empty_distributions_still_render() {
    for values in [&[][..], &[0], &[1000], &[0, u64::MAX]] {
        let mut report = report(Mishap::None);
        (report.outcome.ack, report.outcome.delivery) = (latency(values.iter().copied()), Latency::default());
        (report.relay, report.synced_write) = (None, None);
        for transport in [Transport::Tcp, Transport::Ipc] {
            report.workload.transport = transport;
            for form in [report.text(true), report.svg(), report.json()] {
                assert!(!form.contains("NaN") && !form.contains("inf"), "{form}");
            }
        }
    }
}

#[test]
fn the_rate_plot_names_each_curves_highest_sustained_step() {
    let mut curves = ["<fast>", "hopeless", "empty"].map(Curve::new);
    for (rate, p50_ns, is_saturated) in [(1000, 100.0, false), (2000, 150.0, false), (5000, 1e9, true)] {
        curves[0].push_rate(rate, p50_ns, 2.0 * p50_ns, is_saturated);
    }
    curves[1].push_rate(1000, 0.0, 1e9, true);
    let svg = rate_plot("title", &[], &curves);
    let image = roxmltree::Document::parse(&svg).unwrap();
    let words =
        image.descendants().filter(|node| node.has_tag_name("text")).filter_map(|node| node.text()).map(str::trim);
    let legend: Vec<_> = words.skip_while(|&word| word != "<fast>").collect();
    assert_eq!(legend, ["<fast>", "2,000", "150 ns", "300 ns", "hopeless", "empty"]);
    for first in 0..=curves.len() {
        assert!(!rate_plot("title", &[], &curves[first..]).contains("NaN"));
    }
}

#[test]
fn pooled_latencies_hold_every_value() {
    let pooled: Latency = [latency(1..=100), latency(101..=1000)].iter().sum();
    assert_eq!((pooled.count(), pooled.percentile(50.0)), (1000, Duration::from_nanos(500)));
}
