//! A point in time, as it is typed on the command line.

use std::time::SystemTime;

use jiff::fmt::rfc2822;
use jiff::fmt::temporal::DateTimeParser;
use jiff::tz::{Disambiguation, TimeZone};
use jiff::{Span, Timestamp};

const AMBIGUOUS: &str = "a time without a zone is ambiguous; give a date and a zone, as in 2026-03-02T09:30:00Z for UTC, \
                         2026-03-02T09:30:00-05:00 or '2026-03-02T09:30[America/New_York]'";

/// A local time that a change of the clocks skips or repeats names no one moment.
static PARSER: DateTimeParser = DateTimeParser::new().disambiguation(Disambiguation::Reject);

/// Reads a time with its zone, or how long before `now` it was. `None` means that the text is nothing like either.
pub(crate) fn parse(text: &str, now: SystemTime) -> Option<Result<SystemTime, String>> {
    let timestamp = if text.contains('[') {
        PARSER.parse_zoned_datetime(text).map(|time| time.timestamp())
    } else if let Ok(timestamp) = PARSER.parse_timestamp(text) {
        Ok(timestamp)
    } else if let Ok(time) = rfc2822::parse(text) {
        Ok(time.timestamp())
    } else if PARSER.parse_datetime(text).is_ok() || PARSER.parse_time(text).is_ok() {
        return Some(Err(AMBIGUOUS.to_owned()));
    } else if text.contains([':', '+']) {
        // As spans, 9:30:00 would be nine and a half hours ago, and +10m would be in the past.
        return None;
    } else if let Ok(span) = text.parse::<Span>() {
        let now = Timestamp::try_from(now).map(|now| now.to_zoned_datetime(TimeZone::UTC));
        now.and_then(|now| now.checked_sub(span.abs())).map(|time| time.timestamp())
    } else {
        return None;
    };
    Some(timestamp.and_then(SystemTime::try_from).map_err(|error| error.to_string()))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// 2026-03-02T09:30:00Z.
    const OPEN_SECONDS: u64 = 1_772_443_800;

    fn read(text: &str) -> Option<Result<SystemTime, String>> {
        parse(text, SystemTime::UNIX_EPOCH + Duration::from_secs(OPEN_SECONDS + 86_400))
    }

    #[test]
    fn the_usual_spellings_of_one_moment_agree() {
        let spellings = [
            "2026-03-02T09:30:00Z",
            "2026-03-02 09:30Z",
            "2026-03-02t09:30:00.000z",
            "20260302T093000Z",
            "2026-03-02T04:30:00-05:00",
            "2026-03-02T15:00:00+0530",
            "2026-03-02T09:30[UTC]",
            "Mon, 02 Mar 2026 09:30:00 +0000",
            "1d",
            "23h 60m",
            "1440 minutes ago",
            "PT24H",
        ];
        for text in spellings {
            assert_eq!(read(text), Some(Ok(SystemTime::UNIX_EPOCH + Duration::from_secs(OPEN_SECONDS))), "{text}");
        }
    }

    #[test]
    fn a_time_without_a_zone_is_ambiguous_and_other_text_is_no_time() {
        for text in ["2026-03-02T09:30:00", "2026-03-02 09:30", "2026-03-02", "09:30", "09:30:00"] {
            assert!(read(text).unwrap().unwrap_err().contains("ambiguous"), "{text}");
        }
        for text in ["", "noon", "+10m", "9:30:00", "2026-02-30T09:30:00Z"] {
            assert_eq!(read(text), None, "{text}");
        }
        assert!(read("2026-03-02T09:30[Nowhere/Land]").unwrap().is_err());
        assert!(read("19000 years").unwrap().is_err());
    }
}
