//! One line of the log, as text or as JSON.

use std::time::SystemTime;

use serde::Serialize;
use tickspool_wire::printable;
use tracing::Level;

use super::Format;

const TEXT_BYTES_MAX: usize = 4096;

#[derive(Debug)]
pub(super) struct Line {
    time: SystemTime,
    pub(super) level: Level,
    /// `CODE: what happened`, or only the latter.
    pub(super) text: String,
    /// How many lines like it this one stands for, itself included, if they were held back.
    pub(super) repeats: Option<u64>,
}

#[derive(Serialize)]
struct Json<'a> {
    time: String,
    level: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    code: Option<&'a str>,
    message: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    repeats: Option<u64>,
}

impl Line {
    pub(super) fn new(level: Level, text: &str) -> Self {
        let kept = &text[..text.floor_char_boundary(TEXT_BYTES_MAX)];
        let text = if kept.len() < text.len() { format!("{kept}…") } else { kept.to_owned() };
        Self { time: SystemTime::now(), level, text, repeats: None }
    }

    /// With its line feed, and with no other.
    pub(super) fn render(&self, format: Format) -> String {
        let time = humantime::format_rfc3339_micros(self.time).to_string();
        match format {
            Format::Text => {
                let repeats = self.repeats.map(|count| format!(" (the last of {count} more like it)"));
                format!("{time} {:>5} {}{}\n", self.level, printable(&self.text), repeats.unwrap_or_default())
            }
            Format::Json => {
                let is_code = |word: &str| word.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_');
                let coded = self.text.split_once(": ").filter(|(code, _)| is_code(code));
                let (code, message) = coded.map_or((None, &*self.text), |(code, message)| (Some(code), message));
                let json =
                    Json { time, level: self.level.as_str().to_lowercase(), code, message, repeats: self.repeats };
                serde_json::to_string(&json).expect("text and numbers are always JSON") + "\n"
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\nFAKE: \"b\"\r\u{1b}[2J\u{9b}\u{202e}é";

    #[test]
    fn no_text_can_forge_a_line_or_steer_a_terminal() {
        let line = Line::new(Level::WARN, HOSTILE).render(Format::Text);
        assert!(line.ends_with("Z  WARN a\\nFAKE: \"b\"\\r\\u{1b}[2J\\u{9b}\\u{202e}é\n"), "{line}");
    }

    #[test]
    fn json_has_the_code_apart_and_the_text_as_it_was() {
        for (text, code) in [(format!("QUEUE_STUCK: {HOSTILE}"), Some("QUEUE_STUCK")), (HOSTILE.to_owned(), None)] {
            let line = Line::new(Level::ERROR, &text).render(Format::Json);
            let json: serde_json::Value = serde_json::from_str(&line).unwrap();
            assert_eq!(line.lines().count(), 1);
            assert_eq!((json["code"].as_str(), json["message"].as_str()), (code, Some(HOSTILE)));
            assert_eq!(json["level"], "error");
        }
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        let line = Line::new(Level::INFO, &"€".repeat(TEXT_BYTES_MAX));
        assert_eq!(line.text, "€".repeat(TEXT_BYTES_MAX / 3) + "…");
    }
}
