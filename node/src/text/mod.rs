//! Converts admin commands from and to text. What a session sends becomes a [`Command`], and its outcome becomes
//! a table, JSON or a typed answer. The code that runs a command sees only types.

mod output;
mod peek;
mod render;
mod words;

use serde_json::json;
use tickspool_wire::admin::{Answer, Command, CommandError};

use self::output::Output;
pub use self::peek::describe_message;
pub use self::render::render;
pub use self::words::{Encoding, View};

/// An answer in words travels in one event, which holds a little more than this.
const ANSWER_BYTES_MAX: usize = 64 << 20;

/// How a session wants the outcome of its command.
#[derive(Clone, Copy, Debug)]
pub enum Style {
    /// As one line of JSON, which our client reads back into its types.
    Typed,
    /// As BlazingMQ's tools expect it.
    Words(Encoding, View),
}

/// Reads a typed command as JSON, or else BlazingMQ's words. Without a command, the answer needs no broker.
pub fn parse(text: &str, is_typed: bool) -> (Style, Result<Option<Command>, CommandError>) {
    if !is_typed {
        let (encoding, words) = words::parse(text);
        let view = words.as_ref().map_or(View::Usual, |&(view, _)| view);
        return (Style::Words(encoding, view), words.map(|(_, command)| command).map_err(CommandError::Invalid));
    }
    let unknown =
        |error| format!("this broker does not know that command, so it may be older than its client: {error}");
    (Style::Typed, serde_json::from_str(text).map(Some).map_err(|error| CommandError::Invalid(unknown(error))))
}

/// The text that a session is sent. In words, a failure starts with `error: `, or is JSON with the one key `error`.
pub fn reply(outcome: Result<Answer, CommandError>, style: Style) -> String {
    match style {
        Style::Typed => serde_json::to_string(&outcome).expect("answers have text for keys") + "\n",
        Style::Words(encoding, view) => {
            bounded(outcome.map(|answer| render(&answer, view, encoding)), encoding, ANSWER_BYTES_MAX)
        }
    }
}

fn bounded(outcome: Result<String, CommandError>, encoding: Encoding, bytes_max: usize) -> String {
    let failure = |error: CommandError| Output::new(format!("error: {error}"), &json!({ "error": error.to_string() }));
    let answer = outcome.unwrap_or_else(|error| failure(error).encode(encoding));
    // A session that speaks JSON escapes the answer once more.
    let escaped_bytes = |byte: u8| match byte {
        b'"' | b'\\' | b'\n' => 2,
        ..b' ' => 6,
        _ => 1,
    };
    if answer.bytes().map(escaped_bytes).sum::<usize>() <= bytes_max {
        return answer;
    }
    let what = "MiB in one answer; ask for less, such as one domain".to_owned();
    failure(CommandError::Limit { limit: bytes_max as u64 >> 20, what }).encode(encoding)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_that_no_event_could_hold_becomes_an_error() {
        const { assert!(ANSWER_BYTES_MAX + 4096 <= tickspool_wire::DATA_EVENT_BYTES_MAX) };
        let encoded = |text: String| bounded(Ok(text), Encoding::Text, 1 << 20);
        assert_eq!(encoded("x".repeat(1 << 20)).len(), 1 << 20);
        for text in ["x".repeat((1 << 20) + 1), "\"".repeat(1 << 20), "\0".repeat(1 << 18)] {
            assert!(encoded(text).starts_with("error: the limit is 1 MiB in one answer"));
        }
    }
}
