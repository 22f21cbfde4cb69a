//! SVG plots with a logarithmic vertical axis, and a table as their legend.

use std::error::Error;

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use tickspool_wire::printable;

use crate::Latency;
use crate::latency::PERCENTILES;
use crate::units::{grouped, round_time, round_times, time};

const WIDTH: u32 = 960;
const CHART_HEIGHT: u32 = 400;
const ROW_HEIGHT: u32 = 22;
/// The width between the ends of the horizontal axis, and about that of a digit under it.
const AXIS_WIDTH: f64 = 820.0;
const DIGIT_WIDTH: f64 = 8.0;
const POINTS: u32 = 400;
/// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLORS: [[u8; 3]; 6] =
    [[86, 180, 233], [213, 94, 0], [0, 158, 115], [204, 121, 167], [230, 159, 0], [0, 114, 178]];
const PERCENTS: [&str; 8] = ["0%", "90%", "99%", "99.9%", "99.99%", "99.999%", "99.9999%", "99.99999%"];

/// One system in a plot, and its row of the legend. A point is a place on the horizontal axis and a value,
/// which is mostly a time in nanoseconds.
#[derive(Debug, Clone, Default)]
pub struct Curve {
    label: String,
    cells: Vec<String>,
    solid: Vec<(f64, f64)>,
    dashed: Vec<(f64, f64)>,
    /// In a [`rate_plot`]: for each solid point, whether the system failed to keep up with that rate.
    saturated: Vec<bool>,
}

impl Curve {
    /// A curve without points, for [`Self::push_rate`].
    pub fn new(label: &str) -> Self {
        Self { label: label.into(), ..Self::default() }
    }

    /// A curve for a [`percentile_plot`], dashed if it is a floor. The percentile `p` lies at `1 / (1 - p)`.
    pub fn of_percentiles(label: &str, latency: &Latency, is_floor: bool) -> Self {
        let nines = (latency.count() as f64).log10().clamp(1.0, (PERCENTS.len() - 1) as f64);
        let points = (0..=POINTS).filter(|_| latency.count() > 0).map(|step| {
            let x = 10f64.powf(nines * f64::from(step) / f64::from(POINTS));
            (x, latency.percentile_ns(if step == POINTS { 100.0 } else { 100.0 - 100.0 / x }))
        });
        let (dashed, solid) = points.partition(|_| is_floor);
        let cells = PERCENTILES.map(|(_, percent)| time(latency.percentile_ns(percent))).into();
        Self { cells, solid, dashed, ..Self::new(label) }
    }

    /// A plain line, with these cells in its row of the legend.
    pub(super) fn line(label: &str, points: Vec<(f64, f64)>, cells: Vec<String>) -> Self {
        Self { solid: points, cells, ..Self::new(label) }
    }

    /// The same with a dot at each point.
    pub(super) fn dotted(self) -> Self {
        Self { saturated: vec![false; self.solid.len()], ..self }
    }

    /// Adds the latencies at the next higher rate of a [`rate_plot`].
    pub fn push_rate(&mut self, rate: u64, p50_ns: f64, p99_ns: f64, is_saturated: bool) {
        self.solid.push((rate.max(1) as f64, p50_ns));
        self.dashed.push((rate.max(1) as f64, p99_ns));
        self.saturated.push(is_saturated);
        if !is_saturated {
            self.cells = vec![grouped(rate), time(p50_ns), time(p99_ns)];
        }
    }

    fn points(&self) -> impl Iterator<Item = &(f64, f64)> {
        self.solid.iter().chain(&self.dashed)
    }
}

/// Draws the curves under a title and lines of notes. The legend gives their percentiles.
pub fn percentile_plot(title: &str, notes: &[String], mut curves: Vec<Curve>) -> String {
    curves.retain(|curve| curve.points().next().is_some());
    let nines = curves.iter().flat_map(Curve::points).map(|(x, _)| x.log10()).fold(1.0, f64::max).ceil() as u32;
    let marks = (0..=nines).zip(PERCENTS).map(|(nines, label)| (10u64.pow(nines), label)).chain([(2, "50%")]);
    let marks = marks.map(|(x, label)| (x as f64, label.to_owned())).collect();
    let axes = Axes { caption: "percentile", marks, is_linear: false, value_label: round_time };
    plot(title, notes, axes, &PERCENTILES.map(|(name, _)| name), &curves)
}

/// Draws each curve's p50 and p99 under a title and lines of notes. The legend gives its highest sustained rate.
pub fn rate_plot(title: &str, notes: &[String], curves: &[Curve]) -> String {
    let axes = Axes::at_points("messages offered a second (solid: p50; dashed: p99; cross: not sustained)", curves);
    plot(title, notes, axes, &["sustained", "p50 there", "p99 there"], curves)
}

/// How a plot's axes are scaled and labelled.
pub(super) struct Axes {
    /// What the horizontal axis shows.
    pub(super) caption: &'static str,
    /// Its labels, with their places. It runs from the lowest to the highest of them.
    pub(super) marks: Vec<(f64, String)>,
    /// Whether it is linear from 0, and not logarithmic.
    pub(super) is_linear: bool,
    /// Writes a label of the vertical axis.
    pub(super) value_label: fn(u64) -> String,
}

impl Axes {
    /// Times against a logarithmic axis that has a mark at each point.
    pub(super) fn at_points(caption: &'static str, curves: &[Curve]) -> Self {
        let marks = curves.iter().flat_map(Curve::points).map(|&(x, _)| (x, grouped(x as u64))).collect();
        Self { caption, marks, is_linear: false, value_label: round_time }
    }

    /// Maps a place to the chart's own scale, which is logarithmic. The exponential makes that linear again.
    fn scale(&self) -> impl Fn(f64) -> f64 + use<> {
        let length = self.is_linear.then(|| self.marks.iter().map(|&(x, _)| x).fold(f64::MIN_POSITIVE, f64::max));
        move |x| length.map_or(x, |length| (x / length).exp())
    }

    /// The marks on the chart's scale, in order. A label that would run into the one before it is blank.
    fn scaled_marks(&self) -> Vec<(f64, &str)> {
        let scale = self.scale();
        let mut marks = Vec::from_iter(self.marks.iter().map(|(x, label)| (scale(*x), label.as_str())));
        marks.sort_by(|one, other| one.0.total_cmp(&other.0));
        marks.dedup();
        let [(left, _), .., (right, _)] = marks[..] else { return marks };
        let mut taken = f64::MIN;
        for (x, label) in &mut marks {
            let (middle, half) = (AXIS_WIDTH * (*x / left).log(right / left), DIGIT_WIDTH * label.len() as f64 / 2.0);
            if middle - half < taken { *label = "" } else { taken = middle + half }
        }
        marks
    }
}

/// Draws the curves under a title and lines of notes. `headings` are those of the legend's cells.
pub(super) fn plot(title: &str, notes: &[String], axes: Axes, headings: &[&str], curves: &[Curve]) -> String {
    draw(title, notes, axes, headings, curves).expect("it draws to memory")
}

fn draw(
    title: &str,
    notes: &[String],
    axes: Axes,
    headings: &[&str],
    curves: &[Curve],
) -> Result<String, Box<dyn Error>> {
    let (mut svg, top) = (String::new(), 56 + ROW_HEIGHT * notes.len() as u32);
    let height = top + CHART_HEIGHT + ROW_HEIGHT * (curves.len() as u32 + 2);
    let root = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
    root.fill(&WHITE)?;
    let font = |size: f64| ("Helvetica, Arial, sans-serif", size).into_font().color(&RGBColor(31, 41, 51));
    // XML has no way at all to write most control characters, U+FFFE or U+FFFF.
    let write = |words: &str, size, side, x: u32, y: u32| {
        let style = font(size).pos(Pos::new(side, VPos::Center));
        root.draw_text(
            &printable(words).to_string().replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}"),
            &style,
            (x as i32, y as i32),
        )
    };
    write(title, 24.0, HPos::Left, 32, 32)?;
    for (note, row) in notes.iter().zip(0..) {
        write(note, 16.0, HPos::Left, 32, 58 + ROW_HEIGHT * row)?;
    }

    let values = || curves.iter().flat_map(Curve::points).map(|&(_, nanoseconds)| nanoseconds as u64);
    let times = round_times(values().min().unwrap_or(0), values().max().unwrap_or(0), 13);
    let (lowest, highest) = (times[0] as f64, times[times.len() - 1] as f64);
    let (marks, scale) = (axes.scaled_marks(), axes.scale());
    let [left, right] = [marks.first(), marks.last()].map(|mark| mark.map_or(1.0, |&(x, _)| x));
    let (left, right) = if left < right { (left, right) } else { (left / 2.0, right * 2.0) };
    let x_axis = (left..right).log_scale().with_key_points(marks.iter().map(|&(x, _)| x).collect());
    let y_axis = (lowest..highest).log_scale().with_key_points(times.iter().map(|&time| time as f64).collect());
    let area = root.clone().shrink((0, top), (WIDTH - 48, CHART_HEIGHT));
    let mut chart = ChartBuilder::on(&area)
        .margin_top(8)
        .x_label_area_size(48)
        .y_label_area_size(92)
        .build_cartesian_2d(x_axis, y_axis)?;
    let mut mesh = chart.configure_mesh();
    mesh.label_style(font(16.0)).bold_line_style(RGBColor(228, 231, 235)).x_desc(axes.caption);
    let mark_label = |x: &f64| marks.iter().find(|mark| mark.0 == *x).map_or("", |mark| mark.1).to_owned();
    mesh.x_label_formatter(&mark_label).y_label_formatter(&|y| (axes.value_label)(*y as u64)).draw()?;

    let row_y = |row: usize| top + CHART_HEIGHT + ROW_HEIGHT * row as u32 + 18;
    let write_cells = |row: usize, cells: &[&str]| {
        let mut columns = cells.iter().zip((0..cells.len() as u32).rev());
        columns.try_for_each(|(cell, column)| write(cell, 16.0, HPos::Right, WIDTH - 48 - 88 * column, row_y(row)))
    };
    write_cells(0, headings)?;
    for (index, curve) in curves.iter().enumerate() {
        let [red, green, blue] = COLORS[index % COLORS.len()];
        // The first line is wider, so that it still shows where the second lies on top of it.
        let pen = RGBColor(red, green, blue).stroke_width(if index == 0 { 4 } else { 2 });
        let thin = pen.stroke_width(1);
        let [solid, dashed] =
            [&curve.solid, &curve.dashed].map(|line| line.iter().map(|&(x, y)| (scale(x), y.max(lowest))));
        chart.draw_series(DashedLineSeries::new(dashed, 5, 4, thin))?;
        chart.draw_series(LineSeries::new(solid.clone(), pen))?;
        for (point, &is_saturated) in solid.zip(&curve.saturated) {
            let mark =
                if is_saturated { Cross::new(point, 6, pen).into_dyn() } else { Circle::new(point, 2, pen).into_dyn() };
            chart.plotting_area().draw(&mark)?;
        }
        let y = row_y(index + 1);
        root.draw(&PathElement::new(
            [(92, y as i32), (124, y as i32)],
            if curve.solid.is_empty() { thin } else { pen },
        ))?;
        write(&curve.label, 16.0, HPos::Left, 134, y)?;
        write_cells(index + 1, &Vec::from_iter(curve.cells.iter().map(String::as_str)))?;
    }
    root.present()?;
    drop((chart, area, root));
    Ok(svg)
}
