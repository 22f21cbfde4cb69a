//! Numbers and tables as people read them.

use comfy_table::{CellAlignment, Row, Table, presets};

/// A table without rules, with labels in its first column and figures aligned right in the others.
pub fn table(heading: impl Into<Row>, rows: impl IntoIterator<Item: Into<Row>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(heading).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2)).set_cell_alignment(if index == 0 {
            CellAlignment::Left
        } else {
            CellAlignment::Right
        });
    }
    table.trim_fmt()
}

/// `1234567` as `1,234,567`.
pub fn grouped(number: u64) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", grouped(number / 1000), number % 1000) }
}

pub(crate) fn plural(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", grouped(count as u64), if count == 1 { "" } else { "s" })
}

/// A time to three significant digits, such as `1.50 ms`.
pub fn time(nanoseconds: f64) -> String {
    let (value, unit) = scaled(nanoseconds);
    let decimals = if unit == "ns" { 0 } else { usize::from(value < 99.95) + usize::from(value < 9.995) };
    format!("{value:.decimals$} {unit}")
}

/// One of the [`round_times`] or [`even_times`], without trailing zeros.
pub(crate) fn round_time(nanoseconds: u64) -> String {
    let (value, unit) = scaled(nanoseconds as f64);
    format!("{value} {unit}")
}

fn scaled(nanoseconds: f64) -> (f64, &'static str) {
    let fitting = [(1.0, "ns"), (1e3, "µs"), (1e6, "ms")].into_iter().find(|(scale, _)| nanoseconds / scale < 999.5);
    let (scale, unit) = fitting.unwrap_or((1e9, "s"));
    (nanoseconds / scale, unit)
}

/// Round times, about evenly spaced on a logarithmic scale, from one at or below `low` to one above `high`. They are
/// the finest that number `count_max` or fewer.
pub(crate) fn round_times(low: u64, high: u64, count_max: usize) -> Vec<u64> {
    const STEPS: [&[u64]; 5] =
        [&[10, 12, 15, 20, 25, 30, 40, 50, 60, 80], &[10, 15, 20, 30, 50, 70], &[10, 20, 50], &[10, 30], &[10]];
    let mut times = Vec::new();
    for steps in STEPS {
        times = (0..14).flat_map(|decade| steps.iter().map(move |step| step * 10u64.pow(decade))).collect();
        times.truncate(times.partition_point(|&time| time <= high).max(1) + 1);
        times.drain(..times.partition_point(|&time| time <= low).saturating_sub(1));
        if times.len() <= count_max {
            break;
        }
    }
    times
}

/// Evenly spaced round times, from the first above `low` to the first above `high`. They are the finest that number
/// `count_max` or fewer, and at least 10 ns apart.
pub(crate) fn even_times(low: u64, high: u64, count_max: usize) -> Vec<u64> {
    let mut steps = (1..19).flat_map(|decade| [1, 2, 5].map(|step| step * 10u64.pow(decade)));
    let step = steps.find(|step| high / step - low / step < count_max as u64).unwrap_or(u64::MAX);
    (low / step..=high / step).map(|multiple| (multiple + 1).saturating_mul(step)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_keep_three_digits_across_units() {
        let times = [0.0, 999.4, 999.6, 9_996.0, 23_440.0, 99_960.0, 1_500_000.0, 3.6e12].map(time);
        assert_eq!(times, ["0 ns", "999 ns", "1.00 µs", "10.0 µs", "23.4 µs", "100 µs", "1.50 ms", "3600 s"]);
        assert_eq!([0, 999, 1000, 12_005_060].map(grouped), ["0", "999", "1,000", "12,005,060"]);
    }

    #[test]
    fn even_times_are_as_fine_as_their_count_allows() {
        assert_eq!(even_times(995, 1020, 4), [1000, 1010, 1020, 1030]);
        assert_eq!(even_times(995, 1030, 4), [1000, 1020, 1040]);
        assert_eq!(even_times(0, 0, 4), [10]);
    }

    #[test]
    fn round_times_enclose_their_range() {
        assert_eq!(round_times(130, 200, 8), [120, 150, 200, 250]);
        assert_eq!(round_times(130, 9000, 8), [100, 200, 500, 1000, 2000, 5000, 10_000]);
        assert_eq!(round_times(0, 0, 8), [10, 12]);
    }
}
