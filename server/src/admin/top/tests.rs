//! The screen, drawn from made-up samples.

use std::time::{Duration, Instant};

use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::KeyCode;
use serde_json::{from_value, json};
use tickspool_client::admin::{Histogram, Latencies, LeaderSample, QueueCounters, QueueSummary, Stages};
use tickspool_wire::admin::{Retained, Usage};

use super::figures::Sample;
use super::screen::Screen;

fn queue(name: &str, puts: u64, stored: u64) -> QueueSummary {
    let summary = json!({
        "domain": "trades", "name": name, "partition": 0, "id": 1, "mode": "priority", "apps": [],
        "stored": { "messages": stored, "bytes": stored * 1024 }, "limit": { "messages": 1000, "bytes": 1 << 30 },
        "oldest_age_ms": 90_000, "producers": 1, "consumers": 2,
        "counters": QueueCounters { puts, pushes: puts / 2, ..QueueCounters::default() },
    });
    from_value(summary).unwrap()
}

/// Each ACK is a time in nanoseconds, and how many took it.
fn sample(at: Instant, busy_seconds: f64, acks: &[(u64, u64)], queues: Vec<QueueSummary>) -> Sample {
    let mut leader = LeaderSample { latencies: Latencies::default(), stages: Stages::default() };
    acks.iter().for_each(|&(nanos, count)| leader.latencies.ack.record(nanos, count));
    let shard = json!({
        "node": 1, "shard": 0, "connections": 7, "sessions": {}, "hops": 0, "longest_turn_seconds": 0.0004,
        "turns": Histogram { sum_seconds: busy_seconds, ..Histogram::default() },
        "partitions": [{
            "partition": 0, "budget_bytes": 100, "allocated_bytes": 50, "live_bytes": 10,
            "retained_bytes": 40, "writes": 0, "leader": leader,
            "written_bytes": 0, "padding_bytes": 0, "checkpoints": 0, "no_quorum_nacks": 0, "deduplication": [],
            "domains": [],
        }],
    });
    Sample { at, shards: vec![from_value(shard).unwrap()], queues }
}

/// Two seconds in the life of a broker, and the time at their end.
fn busy_screen() -> (Screen, Instant) {
    let (mut screen, start) = (Screen::default(), Instant::now());
    let (end, slow) = (start + Duration::from_secs(2), (1_000_000_000, 5000));
    screen.update(Ok(sample(start, 10.0, &[slow], vec![queue("fx", 1000, 0), queue("stuck", 900, 900)])));
    let queues = vec![queue("fx", 25_000, 3), queue("stuck", 900, 900), queue("a\u{1b}[2J", 0, 0)];
    screen.update(Ok(sample(end, 10.5, &[slow, (200_000, 98), (3_000_000, 2)], queues)));
    (screen, end)
}

/// The text of the screen, with each run of spaces reduced to one.
fn drawn(screen: &mut Screen, now: Instant, width: u16, height: u16) -> String {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| screen.draw(frame, now)).unwrap();
    Vec::from_iter(terminal.backend().to_string().split(' ').filter(|word| !word.is_empty())).join(" ")
}

#[track_caller]
fn assert_in_order(text: &str, parts: &[&str]) {
    parts.iter().fold(text, |rest, part| rest.split_once(part).unwrap_or_else(|| panic!("no {part:?} in\n{text}")).1);
}

#[test]
fn a_small_terminal_shows_what_happened_since_the_sample_before() {
    let (mut screen, now) = busy_screen();
    let expected = [
        "3 queues, 7 connections",
        "In 12.0k/s",
        "Out 6.0k/s",
        "Stored 903",
        "ACK p99 ≤4.2ms",
        "█",
        "PUT to ACK ≤262µs ≤4.2ms",
        "1/0 7 25% 400µs 10%",
        "sync - -",
        "trades/stuck 0 0 0 900 900.0K 90% 1.5m 1/2",
        "trades/fx 12.0k 6.0k 0 3 3.0K",
        "trades/a\\u{1b}[2J",
    ];
    assert_in_order(&drawn(&mut screen, now, 80, 24), &expected);
}

#[test]
fn a_feed_shows_what_it_retains_and_its_last_values_count_against_its_quota() {
    let (mut screen, now) = busy_screen();
    assert!(!drawn(&mut screen, now, 80, 24).contains("Feeds"));
    let usage = Usage { messages: 2_500_000, bytes: 3 << 30 };
    let feed = QueueSummary {
        retained: Some(Retained { oldest: 1_234_567, oldest_arrival_ns: Some(1_772_443_800_000_000_000), usage }),
        last_values: Some(Usage { messages: 500, bytes: 1 << 20 }),
        reader_lag_max: Some(42),
        ..queue("quotes", 0, 0)
    };
    screen.update(Ok(sample(now, 10.5, &[], vec![feed])));
    let expected =
        ["1/0 7 0% 400µs 10%", "trades/quotes", "50%", "Feeds", "trades/quotes 2.5M 3.0G 1234567 03-02 09:30Z 500 42"];
    assert_in_order(&drawn(&mut screen, now, 80, 24), &expected);
}

#[test]
fn keys_sort_and_scroll() {
    let (mut screen, now) = busy_screen();
    screen.press(KeyCode::Char('s'));
    assert_in_order(&drawn(&mut screen, now, 80, 24), &["by rate", "trades/fx", "trades/stuck"]);
    screen.press(KeyCode::Char('s'));
    screen.press(KeyCode::PageDown);
    let text = drawn(&mut screen, now, 80, 20);
    assert_in_order(&text, &["by name", "trades/fx", "trades/stuck"]);
    assert!(!text.contains("trades/a"), "{text}");
}

#[test]
fn a_lost_broker_is_shown_and_its_fresh_totals_give_no_false_rate() {
    let (mut screen, then) = busy_screen();
    let now = then + Duration::from_secs(9);
    assert_in_order(&drawn(&mut screen, now, 80, 24), &["9 s old"]);
    screen.update(Err(anyhow::anyhow!("it hung up")));
    assert_in_order(&drawn(&mut screen, now, 80, 24), &["9 s old: it hung up", "trades/fx"]);
    screen.update(Ok(sample(now, 0.1, &[], vec![queue("fx", 10, 0)])));
    assert_in_order(&drawn(&mut screen, now, 80, 24), &["7 connections", "In 0/s", "ACK p99 -", "1/0 7 0%"]);
}

#[test]
fn no_terminal_is_too_small() {
    let (mut screen, now) = busy_screen();
    for (width, height) in [1, 2, 7, 40].into_iter().flat_map(|width| [0, 1, 3, 16].map(|height| (width, height))) {
        let text = drawn(&mut screen, now, width, height);
        assert!(width < 40 || height < 16 || text.contains("tickspool top"), "{text}");
    }
}
