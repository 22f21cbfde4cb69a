//! Latency by percentile, as an SVG image that needs no particular font.
//!
//! Both axes are logarithmic. The horizontal one counts nines: 90% is at 1, 99% at 2, and so on.

use super::units::{round_time, round_times, time};
use crate::Latency;

const WIDTH: f64 = 960.0;
const MARGIN: f64 = 32.0;
const LEFT: f64 = 92.0;
const RIGHT: f64 = WIDTH - 48.0;
const PLOT_HEIGHT: f64 = 340.0;
const LINE_HEIGHT: f64 = 20.0;
const POINTS: usize = 400;
const PERCENTS: [&str; 8] = ["0%", "90%", "99%", "99.9%", "99.99%", "99.999%", "99.9999%", "99.99999%"];
/// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLORS: [&str; 6] = ["#56b4e9", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#0072b2"];
const INK: &str = "#1f2933";
const FAINT_INK: &str = "#616e7c";
const GRID: &str = "#e4e7eb";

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

    fn stroke(&self, index: usize) -> String {
        // The first line is wider, so that it still shows where the second lies on top of it.
        let (width, dashes) = if self.dashed { (1.5, "5 4") } else { (if index == 0 { 4.5 } else { 2.0 }, "none") };
        let color = COLORS[index % COLORS.len()];
        format!(r#"fill="none" stroke="{color}" stroke-width="{width}" stroke-dasharray="{dashes}""#)
    }
}

/// Places values on the image.
struct Axes {
    top: f64,
    nines: usize,
    times: Vec<u64>,
}

impl Axes {
    fn x(&self, nines: f64) -> f64 {
        LEFT + (RIGHT - LEFT) * nines / self.nines as f64
    }

    fn y(&self, nanoseconds: f64) -> f64 {
        let (low, high) = (self.times[0] as f64, self.times[self.times.len() - 1] as f64);
        self.top + PLOT_HEIGHT * (1.0 - (nanoseconds.max(low) / low).ln() / (high / low).ln())
    }

    fn draw(&self, parts: &mut Vec<String>) {
        let bottom = self.top + PLOT_HEIGHT;
        for &time in &self.times {
            let y = self.y(time as f64);
            parts.push(format!(r#"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="{GRID}"/>"#));
            parts.push(text(LEFT - 10.0, y + 4.0, "end", FAINT_INK, &round_time(time)));
        }
        let marks = PERCENTS[..=self.nines].iter().enumerate().map(|(nines, &label)| (nines as f64, label));
        for (nines, label) in marks.chain([(2f64.log10(), "50%")]) {
            let x = self.x(nines);
            parts.push(format!(r#"<path d="M{x:.1} {}V{bottom}" stroke="{GRID}"/>"#, self.top));
            parts.push(text(x, bottom + LINE_HEIGHT, "middle", FAINT_INK, label));
        }
        parts.push(format!(r#"<path d="M{LEFT} {bottom}H{RIGHT}" stroke="{FAINT_INK}"/>"#));
        parts.push(text((LEFT + RIGHT) / 2.0, bottom + 2.0 * LINE_HEIGHT, "middle", FAINT_INK, "percentile"));
    }

    fn trace(&self, curve: &Curve<'_>) -> String {
        let point = |step: usize| {
            let nines = curve.nines() * step as f64 / POINTS as f64;
            let percent = if step == POINTS { 100.0 } else { 100.0 * (1.0 - 10f64.powf(-nines)) };
            format!("{:.1},{:.1}", self.x(nines), self.y(curve.latency.percentile(percent).as_nanos() as f64))
        };
        (0..=POINTS).map(point).collect::<Vec<_>>().join(" ")
    }
}

/// Draws the curves under a title and lines of notes, with a table of their percentiles as the legend.
pub fn percentile_plot(title: &str, notes: &[String], curves: &[Curve<'_>]) -> String {
    let curves: Vec<_> = curves.iter().filter(|curve| curve.latency.count() > 0).collect();
    let low = curves.iter().map(|curve| curve.latency.0.min()).min().unwrap_or(0);
    let high = curves.iter().map(|curve| curve.latency.0.max()).max().unwrap_or(0);
    let axes = Axes {
        top: 68.0 + LINE_HEIGHT * notes.len() as f64,
        nines: curves.iter().map(|curve| curve.nines()).fold(1.0, f64::max).ceil() as usize,
        times: round_times(low, high, 13),
    };
    let table_top = axes.top + PLOT_HEIGHT + 3.6 * LINE_HEIGHT;
    let height = table_top + (LINE_HEIGHT + 2.0) * curves.len() as f64 + MARGIN;

    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}""#
        ),
        r#" font-family="Helvetica, Arial, sans-serif" font-size="13" stroke-linejoin="round" role="img">"#.into(),
        format!("<title>{}</title>", escaped(title)),
        format!(r#"<rect width="{WIDTH}" height="{height}" fill="white"/>"#),
        format!(r#"<g font-size="19" font-weight="bold">{}</g>"#, text(MARGIN, 40.0, "start", INK, title)),
    ];
    for (index, note) in notes.iter().enumerate() {
        parts.push(text(MARGIN, 64.0 + LINE_HEIGHT * index as f64, "start", FAINT_INK, note));
    }
    axes.draw(&mut parts);

    let column_x = |column: usize| RIGHT - 100.0 * (super::PERCENTILES.len() - 1 - column) as f64;
    for (column, (name, _)) in super::PERCENTILES.iter().enumerate() {
        parts.push(text(column_x(column), table_top, "end", FAINT_INK, name));
    }
    for (index, curve) in curves.iter().enumerate() {
        let (y, stroke) = (table_top + (LINE_HEIGHT + 2.0) * (index + 1) as f64, curve.stroke(index));
        parts.push(format!(r#"<polyline points="{}" {stroke}/>"#, axes.trace(curve)));
        parts.push(format!(r#"<path d="M{LEFT} {:.1}h32" {stroke}/>"#, y - 4.5));
        parts.push(text(LEFT + 42.0, y, "start", INK, curve.label));
        for (column, &(_, at)) in super::PERCENTILES.iter().enumerate() {
            parts.push(text(column_x(column), y, "end", INK, &time(curve.latency.percentile(at).as_nanos() as f64)));
        }
    }
    parts.push("</svg>\n".into());
    parts.join("\n")
}

fn text(x: f64, y: f64, anchor: &str, color: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" fill="{color}">{}</text>"#, escaped(words))
}

/// XML has no way at all to write most control characters.
fn escaped(words: &str) -> String {
    let is_forbidden = |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}');
    words.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace(is_forbidden, "\u{fffd}")
}
