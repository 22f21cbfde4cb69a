//! Draws the figures and their history.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use ratatui::Frame;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, RenderDirection, Row, Sparkline, Table};
use tickspool_client::admin::QueueSummary;

use super::figures::{Figures, LATENCIES, QueueRow, Sample, percentile};
use tickspool_wire::printable;

/// A quarter of the widest terminal.
const HISTORY_MAX: usize = 256;
/// From this age on, the figures are marked as old.
const STALE_AGE: Duration = Duration::from_secs(5);
/// From this share of its quota on, a queue stands out.
const QUOTA_HIGH: f64 = 0.8;
const PAGE_ROWS: usize = 10;

#[derive(Clone, Copy, Default)]
enum Order {
    #[default]
    Backlog,
    Rate,
    Name,
}

#[derive(Default)]
pub(super) struct Screen {
    latest: Option<Sample>,
    figures: Figures,
    /// PUTs and PUSHes a second, stored messages, and the p99 to an ACK in seconds. The newest is first.
    history: VecDeque<[f64; 4]>,
    trouble: Option<String>,
    order: Order,
    first_row: usize,
}

impl Screen {
    pub(super) fn update(&mut self, sample: anyhow::Result<Sample>) {
        self.trouble = sample.as_ref().err().map(|error| printable(format!("{error:#}")));
        let Ok(sample) = sample else { return };
        self.figures = Figures::between(self.latest.as_ref().unwrap_or(&sample), &sample);
        self.latest = Some(sample);
        let total = |of: fn(&QueueRow) -> f64| self.figures.queues.iter().map(of).fold(0.0, |sum, it| sum + it);
        let (stored, ack) = (total(|it| it.summary.stored.messages as f64), percentile(&self.figures.latencies[0], 99));
        self.history.push_front([total(|it| it.puts), total(|it| it.pushes), stored, ack.unwrap_or(0.0)]);
        self.history.truncate(HISTORY_MAX);
        self.sort();
    }

    pub(super) fn press(&mut self, key: KeyCode) {
        match key {
            KeyCode::Char('s') => {
                self.order = match self.order {
                    Order::Backlog => Order::Rate,
                    Order::Rate => Order::Name,
                    Order::Name => Order::Backlog,
                };
                self.first_row = 0;
                self.sort();
            }
            KeyCode::Down => self.first_row += 1,
            KeyCode::PageDown => self.first_row += PAGE_ROWS,
            KeyCode::Up => self.first_row = self.first_row.saturating_sub(1),
            KeyCode::PageUp => self.first_row = self.first_row.saturating_sub(PAGE_ROWS),
            _ => {}
        }
    }

    pub(super) fn draw(&mut self, frame: &mut Frame<'_>, now: Instant) {
        // Many shards get up to a third of the screen.
        let rows = self.figures.shards.len().min(usize::from(frame.area().height) / 3).max(LATENCIES.len());
        let heights = [Length(1), Length(5), Length(rows as u16 + 3), Fill(1)];
        let [header, charts, middle, lists] = Layout::vertical(heights).areas(frame.area());
        let [latency, shards] = Layout::horizontal([Length(33), Fill(1)]).areas(middle);
        frame.render_widget(self.header(now), header);
        self.draw_charts(frame, charts);
        frame.render_widget(self.latency_table(), latency);
        frame.render_widget(self.shard_table(), shards);
        // Feeds get up to half of what is left.
        let feed_count = self.figures.queues.iter().filter(|row| row.summary.is_feed()).count();
        let feed_rows = if feed_count == 0 { 0 } else { (feed_count + 3).min(usize::from(lists.height) / 2) };
        let [queues, feeds] = Layout::vertical([Fill(1), Length(feed_rows as u16)]).areas(lists);
        self.draw_queues(frame, queues);
        self.draw_feeds(frame, feeds);
    }

    fn sort(&mut self) {
        let weight = |row: &QueueRow| match self.order {
            Order::Backlog => row.summary.stored.messages as f64,
            Order::Rate => row.puts + row.pushes,
            Order::Name => 0.0,
        };
        self.figures.queues.sort_by(|a, b| {
            let by_name = || (&a.summary.domain, &a.summary.name).cmp(&(&b.summary.domain, &b.summary.name));
            weight(b).total_cmp(&weight(a)).then_with(by_name)
        });
    }

    fn header(&self, now: Instant) -> Line<'_> {
        let age = self.latest.as_ref().map_or(Duration::ZERO, |sample| now.duration_since(sample.at));
        let clients: u64 = self.figures.shards.iter().map(|shard| shard.connections).sum();
        let state = match &self.trouble {
            Some(trouble) => format!("{} s old: {trouble}", age.as_secs()).red(),
            None if age >= STALE_AGE => format!("{} s old", age.as_secs()).yellow(),
            None => format!("{} queues, {clients} connections", self.figures.queues.len()).into(),
        };
        Line::from(vec![" tickspool top  ".bold(), state])
    }

    fn draw_charts(&self, frame: &mut Frame<'_>, area: Rect) {
        let [puts, pushes, stored, ack] = self.history.front().copied().unwrap_or_default();
        let charts = [
            (format!(" In {}/s ", count(puts)), Color::Green),
            (format!(" Out {}/s ", count(pushes)), Color::Cyan),
            (format!(" Stored {} ", count(stored)), Color::Yellow),
            (format!(" ACK p99 {} ", bound(Some(ack).filter(|&seconds| seconds > 0.0))), Color::Magenta),
        ];
        let areas = Layout::horizontal([Fill(1); 4]).areas::<4>(area);
        for (index, ((title, color), area)) in charts.into_iter().zip(areas).enumerate() {
            let shown =
                || self.history.iter().take(area.width.saturating_sub(2).into()).map(|point| point[index].min(1e15));
            let peak = shown().fold(f64::MIN_POSITIVE, f64::max);
            // Any value above zero gets at least the lowest bar.
            let steps = u64::from(area.height.saturating_sub(2)) * 8;
            let bars = shown().map(|value| (value / peak * steps as f64).ceil() as u64);
            let chart = Sparkline::default().data(bars).max(steps).direction(RenderDirection::RightToLeft);
            frame.render_widget(chart.style(color).block(panel(title)), area);
        }
    }

    fn latency_table(&self) -> Table<'static> {
        let rows = LATENCIES.iter().zip(&self.figures.latencies);
        let rows = rows
            .map(|(name, times)| row([name.to_string(), bound(percentile(times, 50)), bound(percentile(times, 99))]));
        table([("", 0), ("P50", 7), ("P99", 7)], rows).block(panel(" Latency ".to_owned()))
    }

    fn shard_table(&self) -> Table<'static> {
        let rows = self.figures.shards.iter().map(|it| {
            let (busy, turn) = (percent(it.busy_share), time(it.longest_turn_seconds));
            row([it.name.clone(), it.connections.to_string(), busy, turn, percent(it.journal_share)])
        });
        let columns = [("NODE/SHARD", 0), ("CONNS", 6), ("BUSY", 5), ("MAX TURN", 9), ("JOURNAL", 8)];
        table(columns, rows).block(panel(format!(" Shards: {} ", self.figures.shards.len())))
    }

    /// They scroll with the queues.
    fn draw_feeds(&self, frame: &mut Frame<'_>, area: Rect) {
        let feeds = Vec::from_iter(self.figures.queues.iter().map(|row| &row.summary).filter(|it| it.is_feed()));
        let room = usize::from(area.height.saturating_sub(3));
        let shown = feeds.iter().skip(self.first_row.min(feeds.len().saturating_sub(room))).take(room);
        let columns =
            [("QUEUE", 0), ("RETAINED", 8), ("BYTES", 6), ("FIRST", 11), ("SINCE", 12), ("KEYS", 6), ("LAG", 6)];
        frame.render_widget(table(columns, shown.map(|it| feed_cells(it))).block(panel(" Feeds ".to_owned())), area);
    }

    fn draw_queues(&mut self, frame: &mut Frame<'_>, area: Rect) {
        let room = usize::from(area.height.saturating_sub(3));
        self.first_row = self.first_row.min(self.figures.queues.len().saturating_sub(room));
        let rows = Vec::from_iter(self.figures.queues.iter().skip(self.first_row).take(room).map(queue_cells));
        let columns = [
            ("QUEUE", 0),
            ("IN/S", 6),
            ("OUT/S", 6),
            ("NACK/S", 6),
            ("STORED", 6),
            ("BYTES", 6),
            ("QUOTA", 5),
            ("OLDEST", 6),
            ("W/R", 5),
        ];
        let order = match self.order {
            Order::Backlog => "backlog",
            Order::Rate => "rate",
            Order::Name => "name",
        };
        let keys = Line::from(" s sort  ↑↓ scroll  q quit ").right_aligned();
        frame
            .render_widget(table(columns, rows).block(panel(format!(" Queues, by {order} ")).title_bottom(keys)), area);
    }
}

fn queue_cells(QueueRow { summary, puts, pushes, nacks }: &QueueRow) -> Row<'static> {
    let share = |used: u64, limit: u64| used as f64 / limit.max(1) as f64;
    let (stored, limit) = (summary.stored, summary.limit);
    let mut charged = stored;
    charged += summary.last_values.unwrap_or_default();
    let quota = share(charged.messages, limit.messages).max(share(charged.bytes, limit.bytes));
    let cells = row([
        printable(format!("{}/{}", summary.domain, summary.name)),
        count(*puts),
        count(*pushes),
        count(*nacks),
        count(stored.messages as f64),
        ByteSize(stored.bytes).display().iec_short().to_string(),
        percent(quota),
        summary.oldest_age_ms.map_or("-".to_owned(), |millis| time(millis as f64 / 1e3)),
        format!("{}/{}", summary.producers, summary.consumers),
    ]);
    match (*nacks > 0.0, quota >= QUOTA_HIGH) {
        (true, _) => cells.red(),
        (false, true) => cells.yellow(),
        (false, false) => cells,
    }
}

fn feed_cells(summary: &QueueSummary) -> Row<'static> {
    let (retained, or_dash) = (summary.retained, |cell: Option<String>| cell.unwrap_or_else(|| "-".to_owned()));
    let arrival = retained.and_then(|it| jiff::Timestamp::from_nanosecond(it.oldest_arrival_ns?.into()).ok());
    row([
        printable(format!("{}/{}", summary.domain, summary.name)),
        or_dash(retained.map(|it| count(it.usage.messages as f64))),
        or_dash(retained.map(|it| ByteSize(it.usage.bytes).display().iec_short().to_string())),
        or_dash(retained.filter(|it| it.usage.messages > 0).map(|it| it.oldest.to_string())),
        or_dash(arrival.map(|time| time.strftime("%m-%d %H:%MZ").to_string())),
        or_dash(summary.last_values.map(|it| count(it.messages as f64))),
        or_dash(summary.reader_lag_max.map(|lag| count(lag as f64))),
    ])
}

fn panel(title: String) -> Block<'static> {
    Block::bordered().border_style(Style::new().dim()).title(title.bold().not_dim())
}

/// The first column takes the room that the others, of these widths, leave.
fn table<const N: usize>(columns: [(&str, u16); N], rows: impl IntoIterator<Item = Row<'static>>) -> Table<'static> {
    let widths = columns.map(|(_, width)| if width == 0 { Fill(1) } else { Length(width) });
    Table::new(rows, widths).header(row(columns.map(|(heading, _)| heading.to_owned())).bold())
}

/// A name, and then figures.
fn row<const N: usize>(cells: [String; N]) -> Row<'static> {
    let lines = cells.into_iter().map(Line::from).enumerate();
    Row::new(lines.map(|(column, line)| if column == 0 { line } else { line.right_aligned() }))
}

fn count(number: f64) -> String {
    scaled(number, &[(1e9, "G"), (1e6, "M"), (1e3, "k")]).unwrap_or_else(|| format!("{:.0}", number.ceil()))
}

fn time(seconds: f64) -> String {
    let units = [(86_400.0, "d"), (3600.0, "h"), (60.0, "m"), (1.0, "s"), (1e-3, "ms"), (1e-6, "µs")];
    scaled(seconds, &units).unwrap_or_else(|| "0".to_owned())
}

/// A percentile is known only to its bucket.
fn bound(seconds: Option<f64>) -> String {
    seconds.map_or("-".to_owned(), |seconds| {
        if seconds.is_finite() { format!("≤{}", time(seconds)) } else { ">34s".to_owned() }
    })
}

fn scaled(number: f64, units: &[(f64, &str)]) -> Option<String> {
    let (size, unit) = units.iter().find(|(size, _)| number >= *size)?;
    Some(format!("{:.*}{unit}", usize::from(number / size < 99.95), number / size))
}

fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}
