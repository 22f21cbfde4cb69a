//! An answer in the two forms that are printed.

use std::io::Write;

use serde::Serialize;
use serde_json::Value as Json;
use tabwriter::TabWriter;

use super::words::Encoding;

/// An answer, ready to be printed.
pub(super) struct Output {
    /// For people.
    pub(super) text: String,
    /// For scripts.
    pub(super) json: Json,
}

impl Output {
    /// The text in one form.
    pub(super) fn encode(self, encoding: Encoding) -> String {
        match encoding {
            Encoding::Text => self.text,
            Encoding::JsonCompact => self.json.to_string(),
            Encoding::JsonPretty => format!("{:#}", self.json),
        }
    }

    pub(super) fn new(text: impl Into<String>, json: &impl Serialize) -> Self {
        Self { text: text.into(), json: serde_json::to_value(json).expect("answers have text for keys") }
    }
}

/// Lines up columns under their headings.
pub(super) fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    const IN_MEMORY: &str = "a table is text in memory";
    let mut table = TabWriter::new(Vec::new()).minwidth(0).padding(2);
    for row in std::iter::once(headings.map(String::from)).chain(rows) {
        writeln!(table, "{}", row.map(|cell| cell.replace(['\t', '\n'], " ")).join("\t")).expect(IN_MEMORY);
    }
    let text = String::from_utf8(table.into_inner().expect(IN_MEMORY)).expect(IN_MEMORY);
    text.lines().flat_map(|line| [line.trim_end(), "\n"]).collect()
}
