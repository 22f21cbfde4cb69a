//! Each form of a report, read back by a parser that is not ours.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use base64::Engine;
use hdrhistogram::Histogram;
use hdrhistogram::serialization::Deserializer;
use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use tickspool_bench::{Curve, Latency, Rate, Report, Setup, Sweep, Transport, rate_plot};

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

/// Each interval's tag, its start in milliseconds, and its histogram.
fn intervals(log: &[u8]) -> Vec<(&str, u128, Histogram<u64>)> {
    let intervals = IntervalLogIterator::new(log).filter_map(|entry| {
        let LogEntry::Interval(interval) = entry.unwrap() else { return None };
        let bytes = base64::prelude::BASE64_STANDARD.decode(interval.encoded_histogram()).unwrap();
        let histogram = Deserializer::new().deserialize(&mut &bytes[..]).unwrap();
        Some((interval.tag().unwrap().as_str(), interval.start_timestamp().as_millis(), histogram))
    });
    intervals.collect()
}

fn words(svg: &str) -> Vec<String> {
    assert!(!svg.contains("NaN"));
    let image = roxmltree::Document::parse(svg).unwrap();
    let texts = image.descendants().filter(|node| node.has_tag_name("text")).filter_map(|node| node.text());
    texts.map(|text| text.trim().to_owned()).collect()
}

#[test]
fn a_spike_shows_in_the_second_in_which_it_ended() {
    // The tenth message is due after 0.9 s, and it and the next are held up until the second second.
    let mut workload = brief();
    (workload.rate, workload.duration) = (Rate::PerSecond(10), Duration::from_millis(1100));
    let mut report = report(Mishap::None);
    report.outcome = drive(&workload, Mishap::Stall(Duration::from_millis(150))).0;
    report.workload = workload;

    let mut log = Vec::new();
    report.write_histogram_log(&mut log).unwrap();
    let intervals = intervals(&log);
    let tags = Vec::from_iter(intervals.iter().map(|&(tag, start_ms, _)| (tag, start_ms)));
    assert_eq!(
        tags,
        [("relay", 0), ("synced_write", 0), ("ack", 0), ("delivery", 0), ("ack", 1000), ("delivery", 1000)]
    );
    let [relay, first, second] = [0, 3, 5].map(|index| &intervals[index].2);
    assert_eq!((relay.max(), first.len() + second.len()), (100, 11));
    assert!(second.len() >= 2 && second.max() >= 150_000_000);

    let json: serde_json::Value = serde_json::from_str(&report.json()).unwrap();
    let interval = &json["timeline_ns"][1];
    assert_eq!((&interval["start_seconds"], &interval["max"]), (&1.0.into(), &second.max().into()));
    let spike = tickspool_bench::units::time(first.max().max(second.max()) as f64);
    assert!(words(&report.timeline_svg()).contains(&spike));
    assert!(words_after(&report.text(false), "slowest").join(" ").starts_with(&spike));
}

/// Every step finishes 10,000 messages a second.
fn sweep(sizes: &[usize], rates: &[Rate], mishap: Mishap) -> Sweep {
    let mut step = report(mishap);
    step.outcome.messages_per_second = 10_000.0;
    let pairs = sizes.iter().flat_map(|&size| rates.iter().map(move |&rate| (size, rate)));
    let steps = pairs.map(|pair| {
        (step.workload.size, step.workload.rate) = pair;
        step.clone()
    });
    Sweep::new(steps.collect()).unwrap()
}

#[test]
fn a_sweep_marks_a_rate_that_was_not_sustained_and_fails_only_for_a_fault() {
    let rates = [Rate::Max, Rate::PerSecond(20_000), Rate::PerSecond(10_000)];
    let passed = sweep(&[64, 1024], &rates, Mishap::None);
    let (text, json) = (passed.text(), serde_json::from_str::<serde_json::Value>(&passed.json()).unwrap());
    assert_eq!(words_after(&text, "1,024")[..5], ["10,000", "10,000", "10.2", "1.50", "µs"]);
    assert_eq!((text.matches("not sustained").count(), &json["passed"]), (2, &true.into()));
    let sustained = json["steps"].as_array().unwrap().iter().map(|step| step["sustained"] == true);
    assert_eq!(Vec::from_iter(sustained), [true, false, true, true, false, true]);

    let mut log = Vec::new();
    passed.write_histogram_log(&mut log).unwrap();
    let tags = BTreeSet::from_iter(intervals(&log).into_iter().map(|(tag, ..)| tag));
    assert!(tags.len() == 6 * 4 && tags.contains("delivery-1024-20000") && tags.contains("ack-64-max"), "{tags:?}");

    let failed = sweep(&[64], &rates[..1], Mishap::CopyLost);
    assert_eq!(failed.failures(), ["64 bytes at max: 1 never delivered"]);
    assert!(failed.text().contains("FAILED"));
}

#[test]
fn a_sweep_is_plotted_against_what_varies() {
    let (slow, fast) = (Rate::PerSecond(10_000), Rate::PerSecond(20_000));
    let cases: [(&[usize], &[Rate], &[&str]); 4] = [
        (&[64, 1024], &[slow, fast], &["64 bytes", "1,024 bytes", "20,000"]),
        (&[64], &[slow, Rate::Max], &["64 bytes", "highest rate with 64 bytes: 10,000 a second"]),
        (&[64, 1024], &[slow], &["10,000 a second", "64", "1,024"]),
        (&[64, 1024], &[Rate::Max], &["messages a second, at the highest rate", "64", "1,024", "10,000"]),
    ];
    for (sizes, rates, expected) in cases {
        let words = words(&sweep(sizes, rates, Mishap::None).svg());
        assert!(expected.iter().all(|&part| words.contains(&part.into())), "{words:?}");
    }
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
            for form in [report.text(true), report.svg(), report.timeline_svg(), report.json()] {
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
    let words = words(&rate_plot("title", &[], &curves));
    let legend: Vec<_> = words.iter().skip_while(|&word| word != "<fast>").collect();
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
