//! One line of the log, as text or as JSON.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tickspool_core::{Notice, Severity};
use tickspool_wire::printable;

const TEXT_BYTES_MAX: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Format {
    #[default]
    Text,
    Json,
}

#[derive(Debug)]
pub(super) struct Line {
    time: SystemTime,
    pub(super) notice: Notice,
    /// How many lines like it this one stands for, itself included, if they were held back.
    pub(super) repeats: Option<u64>,
}

#[derive(Serialize)]
struct Json<'a> {
    time: String,
    level: String,
    code: String,
    message: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    repeats: Option<u64>,
}

impl Line {
    pub(super) fn new(mut notice: Notice) -> Self {
        if notice.text.len() > TEXT_BYTES_MAX {
            notice.text.replace_range(notice.text.floor_char_boundary(TEXT_BYTES_MAX).., "…");
        }
        Self { time: SystemTime::now(), notice, repeats: None }
    }

    /// The line as it is written. It ends in a line feed, and holds no other.
    pub(super) fn render(&self, format: Format) -> String {
        let (time, Notice { severity, code, text }) =
            (humantime::format_rfc3339_micros(self.time).to_string(), &self.notice);
        let level = match severity {
            Severity::Info => "INFO",
            Severity::Warning => "WARN",
            Severity::Alarm => "ERROR",
        };
        match format {
            Format::Text => {
                let repeats = self.repeats.map(|count| format!(" (the last of {count} more like it)"));
                format!("{time} {level:>5} {code}: {}{}\n", printable(text), repeats.unwrap_or_default())
            }
            Format::Json => {
                let json = Json {
                    time,
                    level: level.to_lowercase(),
                    code: code.to_string(),
                    message: text,
                    repeats: self.repeats,
                };
                serde_json::to_string(&json).expect("text and numbers are always JSON") + "\n"
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tickspool_core::Code;

    use super::*;

    const HOSTILE: &str = "a\nFAKE: \"b\"\r\u{1b}[2J\u{9b}\u{202e}é";

    #[test]
    fn no_text_can_forge_a_line_or_steer_a_terminal() {
        let line = Line::new(Notice::warning(Code::PutRefused, HOSTILE.to_owned())).render(Format::Text);
        assert!(line.ends_with("Z  WARN PUT_REFUSED: a\\nFAKE: \"b\"\\r\\u{1b}[2J\\u{9b}\\u{202e}é\n"), "{line}");
    }

    #[test]
    fn json_has_the_code_apart_and_the_text_as_it_was() {
        let line = Line::new(Notice::alarm(Code::QueueStuck, HOSTILE.to_owned())).render(Format::Json);
        let json: serde_json::Value = serde_json::from_str(&line).unwrap();
        assert_eq!(line.lines().count(), 1);
        assert_eq!((json["code"].as_str(), json["message"].as_str()), (Some("QUEUE_STUCK"), Some(HOSTILE)));
        assert_eq!(json["level"], "error");
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        let line = Line::new(Notice::info(Code::Started, "€".repeat(TEXT_BYTES_MAX)));
        assert_eq!(line.notice.text, "€".repeat(TEXT_BYTES_MAX / 3) + "…");
    }
}
