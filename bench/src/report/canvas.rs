//! What every plot has: a title and notes, a logarithmic axis of time, and a table as its legend.
//!
//! The image is SVG that needs no particular font.

use super::units::{round_time, round_times};

const WIDTH: f64 = 960.0;
const MARGIN: f64 = 32.0;
const LEFT: f64 = 92.0;
const RIGHT: f64 = WIDTH - 48.0;
const PLOT_HEIGHT: f64 = 340.0;
const LINE_HEIGHT: f64 = 20.0;
const ROW_HEIGHT: f64 = 22.0;
/// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLORS: [&str; 6] = ["#56b4e9", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#0072b2"];
const INK: &str = "#1f2933";
const FAINT_INK: &str = "#616e7c";
const GRID: &str = "#e4e7eb";

/// A share of the plot's width, and a time in nanoseconds.
pub(super) type Point = (f64, f64);

/// How one line is drawn.
pub(super) struct Pen(String);

impl Pen {
    /// The pen for the plot's curve number `index`.
    pub(super) fn new(index: usize, dashed: bool) -> Self {
        // The first line is wider, so that it still shows where the second lies on top of it.
        let (width, dashes) = if dashed { (1.5, "5 4") } else { (if index == 0 { 4.5 } else { 2.0 }, "none") };
        let color = COLORS[index % COLORS.len()];
        Self(format!(r#"fill="none" stroke="{color}" stroke-width="{width}" stroke-dasharray="{dashes}""#))
    }
}

pub(super) struct Canvas {
    title: String,
    parts: Vec<String>,
    top: f64,
    times: Vec<u64>,
    /// The baseline of the legend's last row.
    row_y: f64,
}

impl Canvas {
    /// A canvas for times from `low_ns` to `high_ns`.
    pub(super) fn new(title: &str, notes: &[String], low_ns: u64, high_ns: u64) -> Self {
        let top = 68.0 + LINE_HEIGHT * notes.len() as f64;
        let mut canvas = Self {
            title: escaped(title),
            parts: vec![format!(
                r#"<g font-size="19" font-weight="bold">{}</g>"#,
                text(MARGIN, 40.0, "start", INK, title)
            )],
            top,
            times: round_times(low_ns, high_ns, 13),
            row_y: top + PLOT_HEIGHT + 3.6 * LINE_HEIGHT,
        };
        for (index, note) in notes.iter().enumerate() {
            canvas.parts.push(text(MARGIN, 64.0 + LINE_HEIGHT * index as f64, "start", FAINT_INK, note));
        }
        for &time in &canvas.times {
            let y = canvas.y(time as f64);
            canvas.parts.push(format!(r#"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="{GRID}"/>"#));
            canvas.parts.push(text(LEFT - 10.0, y + 4.0, "end", FAINT_INK, &round_time(time)));
        }
        canvas
    }

    /// Draws the horizontal axis, with each mark at a share of its width.
    pub(super) fn axis<S: AsRef<str>>(&mut self, name: &str, marks: impl IntoIterator<Item = (f64, S)>) {
        let bottom = self.top + PLOT_HEIGHT;
        for (share, label) in marks {
            self.parts.push(format!(r#"<path d="M{:.1} {}V{bottom}" stroke="{GRID}"/>"#, x(share), self.top));
            self.parts.push(text(x(share), bottom + LINE_HEIGHT, "middle", FAINT_INK, label.as_ref()));
        }
        self.parts.push(format!(r#"<path d="M{LEFT} {bottom}H{RIGHT}" stroke="{FAINT_INK}"/>"#));
        self.parts.push(text(x(0.5), bottom + 2.0 * LINE_HEIGHT, "middle", FAINT_INK, name));
    }

    pub(super) fn line(&mut self, Pen(pen): &Pen, points: impl Iterator<Item = Point>) {
        let points: Vec<_> = points.map(|(share, time)| format!("{:.1},{:.1}", x(share), self.y(time))).collect();
        self.parts.push(format!(r#"<polyline points="{}" {pen}/>"#, points.join(" ")));
    }

    pub(super) fn dot(&mut self, Pen(pen): &Pen, (share, time): Point) {
        self.parts.push(format!(r#"<circle cx="{:.1}" cy="{:.1}" r="2" {pen}/>"#, x(share), self.y(time)));
    }

    pub(super) fn cross(&mut self, Pen(pen): &Pen, (share, time): Point) {
        self.parts.push(format!(r#"<path d="M{:.1} {:.1}m-6 -6l12 12m0 -12l-12 12" {pen}/>"#, x(share), self.y(time)));
    }

    /// Names the legend's columns. It comes before the rows.
    pub(super) fn headings(&mut self, names: &[&str]) {
        self.cells(FAINT_INK, names);
    }

    pub(super) fn row(&mut self, Pen(pen): &Pen, label: &str, cells: &[String]) {
        self.row_y += ROW_HEIGHT;
        self.parts.push(format!(r#"<path d="M{LEFT} {:.1}h32" {pen}/>"#, self.row_y - 4.5));
        self.parts.push(text(LEFT + 42.0, self.row_y, "start", INK, label));
        self.cells(INK, cells);
    }

    pub(super) fn finish(self) -> String {
        let (Self { title, parts, .. }, height) = (&self, self.row_y + MARGIN);
        let head = [
            format!(
                r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}""#
            ),
            r#" font-family="Helvetica, Arial, sans-serif" font-size="13" stroke-linejoin="round" role="img">"#.into(),
            format!("<title>{title}</title>"),
            format!(r#"<rect width="{WIDTH}" height="{height}" fill="white"/>"#),
        ];
        format!("{}\n{}\n</svg>\n", head.join("\n"), parts.join("\n"))
    }

    fn cells(&mut self, color: &str, cells: &[impl AsRef<str>]) {
        for (from_right, cell) in cells.iter().enumerate().map(|(index, cell)| (cells.len() - 1 - index, cell)) {
            self.parts.push(text(RIGHT - 88.0 * from_right as f64, self.row_y, "end", color, cell.as_ref()));
        }
    }

    fn y(&self, nanoseconds: f64) -> f64 {
        let (low, high) = (self.times[0] as f64, self.times[self.times.len() - 1] as f64);
        self.top + PLOT_HEIGHT * (1.0 - (nanoseconds.max(low) / low).ln() / (high / low).ln())
    }
}

fn x(share: f64) -> f64 {
    LEFT + (RIGHT - LEFT) * share
}

fn text(x: f64, y: f64, anchor: &str, color: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" fill="{color}">{}</text>"#, escaped(words))
}

/// XML has no way at all to write most control characters.
fn escaped(words: &str) -> String {
    let is_forbidden = |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}');
    words.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace(is_forbidden, "\u{fffd}")
}
