//! An answer in the two forms that are printed.

use comfy_table::{Table, presets};
use serde::Serialize;
use serde_json::Value as Json;

use super::words::Encoding;

/// An answer, ready to be printed.
pub struct Output {
    /// For people.
    pub text: String,
    /// For scripts.
    pub json: Json,
}

impl Output {
    /// The text in one form.
    pub fn encode(self, encoding: Encoding) -> String {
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
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(headings).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt() + "\n"
}
