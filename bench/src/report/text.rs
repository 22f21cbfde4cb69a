//! The report for a terminal: histograms, percentiles, floors and the verdict.

use std::iter::{once, repeat};

use console::Style;

use super::{Distribution, Ratio, Report};
use crate::latency::PERCENTILES;
use crate::units::{even_times, grouped, round_time, round_times, table, time};
use crate::{Latency, Rate, Transport};

const ROWS_MAX: usize = 18;
/// The rows that follow evenly spaced ones, for the slowest tenth of the messages.
const TAIL_ROWS_MAX: usize = 8;
const BAR_CELLS: usize = 22;
const EIGHTHS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];

struct Palette {
    plain: Style,
    strong: Style,
    faint: Style,
    good: Style,
    bad: Style,
    wary: Style,
    series: [Style; 2],
}

impl Palette {
    /// The lines of a table, each row in its style. A table without rows has none.
    fn styled<'a>(&'a self, table: &str, rows: impl Iterator<Item = &'a Style>) -> Vec<String> {
        let lines = table.lines().zip(once(&self.strong).chain(rows)).filter(|_| table.contains('\n'));
        lines.map(|(line, style)| style.apply_to(line).to_string()).collect()
    }
}

impl Report {
    /// The report as lines of text, with ANSI colours if `colored`.
    pub fn text(&self, colored: bool) -> String {
        let plain = || Style::new().force_styling(colored);
        let palette = Palette {
            plain: Style::new(),
            strong: plain().bold(),
            faint: plain().dim(),
            good: plain().green(),
            bad: plain().red().bold(),
            wary: plain().yellow(),
            series: [plain().cyan(), plain().magenta()],
        };
        let heading = vec![palette.strong.apply_to(self.headline()).to_string(), self.parties(), self.machine()];
        let sections = [
            heading,
            self.histograms(&palette),
            self.percentiles(&palette),
            self.floors(&palette),
            self.totals(&palette),
        ];
        let sections = sections.iter().filter(|lines| !lines.is_empty());
        let joined =
            |lines: &Vec<String>| lines.iter().map(|line| format!("{}\n", line.trim_end())).collect::<String>();
        sections.map(joined).collect::<Vec<_>>().join("\n")
    }

    /// The two distributions side by side, on one scale.
    fn histograms(&self, palette: &Palette) -> Vec<String> {
        let shown: Vec<_> = self.distributions().filter(|distribution| !distribution.is_floor).collect();
        let Some(edges) = &self.histogram_edges(&shown) else { return vec![] };
        let columns: Vec<_> = shown.iter().map(|shown| shares(shown.latency, edges)).collect();
        let widest = columns.iter().flatten().copied().fold(0.0, f64::max);

        let labels: Vec<_> = edges.iter().map(|&edge| format!("< {}", round_time(edge))).collect();
        let width = labels.iter().map(|label| label.chars().count()).fold(9, usize::max);
        let mut lines = vec![" ".repeat(width)];
        lines.extend(labels.iter().map(|label| format!("{label:>width$}")));
        for ((shown, column), style) in shown.iter().zip(&columns).zip(&palette.series) {
            lines[0] += &format!("  {}", style.apply_to(format!("{:<1$}", shown.label, BAR_CELLS + 9)).bold());
            for (line, &share) in lines[1..].iter_mut().zip(column) {
                let bar = style.apply_to(format!("{:<BAR_CELLS$}", bar(share / widest)));
                *line += &format!(" {}{bar} {:>8}", palette.faint.apply_to("│"), percent(share));
            }
        }
        lines
    }

    /// The upper edge of each row, on a logarithmic scale. Over shared memory most messages would share one such row,
    /// so there the rows from p1 to p90 are evenly spaced.
    fn histogram_edges(&self, shown: &[Distribution<'_>]) -> Option<Vec<u64>> {
        let each = |percent| shown.iter().map(move |shown| shown.latency.percentile(percent).as_nanos() as u64);
        let (lowest, highest) = (shown.iter().map(|shown| shown.latency.0.min()).min()?, each(100.0).max()?);
        if self.workload.transport != Transport::Ipc {
            return Some(round_times(lowest, highest, ROWS_MAX + 1).split_off(1));
        }
        let mut edges = even_times(each(1.0).min()?, each(90.0).max()?, ROWS_MAX);
        if let Some(&last) = edges.last().filter(|&&last| last <= highest) {
            edges.extend(&round_times(last, highest, TAIL_ROWS_MAX + 1)[1..]);
        }
        Some(edges)
    }

    fn percentiles(&self, palette: &Palette) -> Vec<String> {
        let rows = self.distributions().map(|Distribution { label, latency, .. }| {
            once(label.to_owned()).chain(PERCENTILES.map(|(_, at)| time(latency.percentile_ns(at)))).collect::<Vec<_>>()
        });
        let styles = self.distributions().map(|each| if each.is_floor { &palette.faint } else { &palette.plain });
        palette.styled(&table(Vec::from_iter(once("latency").chain(PERCENTILES.map(|(name, _)| name))), rows), styles)
    }

    fn floors(&self, palette: &Palette) -> Vec<String> {
        let row =
            |Ratio { label, floor_ns, multiple, .. }| [label.to_owned(), time(floor_ns), format!("{multiple:.2}×")];
        let text = table(["floor", "p50", "delivery / floor"], self.ratios().into_iter().map(row));
        palette.styled(&text, repeat(&palette.plain))
    }

    fn totals(&self, palette: &Palette) -> Vec<String> {
        let (outcome, counts) = (&self.outcome, &self.outcome.counts);
        let mut lines = Vec::new();
        let mut add = |style: &Style, label: &str, text: String| {
            lines.push(format!("{}{text}", style.apply_to(format!("{label:<12}"))));
        };

        let rate = grouped(outcome.messages_per_second.round() as u64);
        let megabytes = outcome.messages_per_second * self.workload.size as f64 / 1e6;
        add(&palette.strong, "throughput", format!("{rate} messages a second, {megabytes:.1} MB/s"));
        if let Some((share, relay)) = self.share_of_relay_rate().zip(self.relay.as_ref()) {
            let rate = grouped(relay.messages_per_second.round() as u64);
            add(&palette.strong, "", format!("{:.1}% of the bare relay's {rate}", share * 100.0));
        }
        if let Some((ns, cores)) = outcome.server_cpu_ns_per_message().zip(outcome.server_cores_used) {
            add(&palette.strong, "broker CPU", format!("{} a message, {:.0}% of a core", time(ns), cores * 100.0));
        }
        let mut generator = format!("{:.0}% busy", outcome.generator_busy * 100.0);
        if outcome.lateness.count() > 0 {
            let late = |at| time(outcome.lateness.percentile_ns(at));
            generator += &format!(", behind schedule by {} at p50 and {} at p99", late(50.0), late(99.0));
        } else if self.workload.rate != Rate::Max {
            generator += ", and sent none of the messages that were to be measured";
        }
        add(&palette.strong, "generator", generator);
        if let Some(slowest) = self.over_time().slowest() {
            add(&palette.strong, "slowest", slowest);
        }
        if let Some(elections) = self.elections {
            add(if elections == 0 { &palette.strong } else { &palette.wary }, "elections", elections.to_string());
        }

        let [sent, acked, received, expected] =
            [counts.sent, counts.acked, counts.received, counts.expected].map(grouped);
        add(&palette.strong, "messages", format!("{sent} sent, {acked} ACKed, {received} of {expected} received"));
        if self.workload.properties.expression().is_some() {
            add(&palette.strong, "filter", format!("{} left out", grouped(counts.filtered_out)));
        }
        match &self.failures()[..] {
            [] => add(&palette.good, "passed", "nothing lost, duplicated or out of order".into()),
            faults => add(&palette.bad, "FAILED", faults.join(", ")),
        }
        self.caveats().into_iter().for_each(|caveat| add(&palette.wary, "note", caveat));
        lines
    }
}

/// The share of the values that lie below each edge and not below the one before.
fn shares(latency: &Latency, edges: &[u64]) -> Vec<f64> {
    let mut shares = vec![0.0; edges.len()];
    for value in latency.0.iter_recorded() {
        let row = edges.partition_point(|&edge| edge <= value.value_iterated_to()).min(edges.len() - 1);
        shares[row] += value.count_at_value() as f64 / latency.count() as f64;
    }
    shares
}

/// Rounds up, so that the rarest latency still leaves a mark.
fn bar(fullness: f64) -> String {
    let eighths = (fullness * (BAR_CELLS * 8) as f64).ceil() as usize;
    "█".repeat(eighths / 8) + EIGHTHS[eighths % 8]
}

fn percent(share: f64) -> String {
    match share * 100.0 {
        0.0 => String::new(),
        ..0.001 => "<0.001%".into(),
        percent => format!("{percent:.3}%"),
    }
}
