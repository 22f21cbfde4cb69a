//! `tickspool queue peek`: asks for one page of messages after another, and prints each as it comes.

use std::io::{self, BufWriter, Write};

use anyhow::Context;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::Deserialize;
use serde_json::{Map, Value};
use tickspool_node::runtime::preview;
use tickspool_wire::{Uri, printable};

use super::session::Session;

/// One message, as the broker describes it.
type Entry = Map<String, Value>;

pub(super) fn run(session: &mut Session, uri: &Uri, offset: i64, count: u64, is_json: bool) -> anyhow::Result<()> {
    let about = format!("DOMAINS DOMAIN {} QUEUE {} PEEK {}", uri.domain(), uri.queue(), uri.app_id().unwrap_or("*"));
    let mut printer = Printer { out: BufWriter::new(io::stdout().lock()), is_json, printed: 0 };
    // Later pages start at a sequence, so that messages which are confirmed meanwhile shift nothing.
    let (mut start, mut parts) = (Some(offset.to_string()), Vec::new());
    while let Some(from) = start {
        let answer =
            session.run(&format!("ENCODING JSON_COMPACT {about} {from} {}", count.saturating_sub(printer.printed)))?;
        let mut page: Vec<Entry> = serde_json::from_str(&answer).context("the answer is not one of this release")?;
        let next = page.last_mut().and_then(|last| last.remove("continue_from"));
        start = next.as_ref().and_then(Value::as_str).map(str::to_owned);
        let page = join_parts(page, &mut parts).context("the parts of a large message do not fit together")?;
        if let Err(error) = printer.print(&page, start.is_none()) {
            return super::unless_reader_left(error);
        }
    }
    Ok(())
}

/// A message that is too large for one answer comes as parts of its JSON, each alone on a page. They gather in `parts`,
/// and the page that brings the last one is replaced by the message.
fn join_parts(page: Vec<Entry>, parts: &mut Vec<u8>) -> anyhow::Result<Vec<Entry>> {
    #[derive(Deserialize)]
    struct Part<'a> {
        offset: usize,
        total: usize,
        base64: &'a str,
    }
    let Some(part) = page.first().and_then(|entry| entry.get("part")) else { return Ok(page) };
    let Part { offset, total, base64 } = Part::deserialize(part)?;
    // This drops what is left of an earlier message, which may have been consumed before its last part was asked for.
    parts.truncate(offset);
    BASE64.decode_vec(base64, parts)?;
    Ok(if parts.len() < total { Vec::new() } else { vec![serde_json::from_slice(parts)?] })
}

/// Prints the pages as one table, or one JSON array.
struct Printer<W> {
    out: W,
    is_json: bool,
    printed: u64,
}

impl<W: Write> Printer<W> {
    fn print(&mut self, page: &[Entry], is_last: bool) -> io::Result<()> {
        if self.printed == 0 && !self.is_json && (is_last || !page.is_empty()) {
            self.row(["SEQUENCE", "GUID", "ARRIVAL", "BYTES", "PAYLOAD"].map(String::from))?;
        }
        for entry in page {
            if self.is_json {
                let before = if self.printed == 0 { "[" } else { "," };
                write!(self.out, "{before}\n  {}", serde_json::to_string_pretty(entry)?.replace('\n', "\n  "))?;
            } else {
                let cell =
                    |key| entry.get(key).map_or(String::new(), |it| it.as_str().map_or(it.to_string(), printable));
                self.row([cell("sequence"), cell("guid"), cell("arrival"), cell("bytes"), payload_cell(entry)])?;
            }
            self.printed += 1;
        }
        if is_last && self.is_json {
            writeln!(self.out, "{}", if self.printed == 0 { "[]" } else { "\n]" })?;
        }
        self.out.flush()
    }

    /// The widths are fixed, since later pages are not known yet.
    fn row(&mut self, [sequence, guid, arrival, bytes, payload]: [String; 5]) -> io::Result<()> {
        writeln!(self.out, "{sequence:<10}  {guid:<32}  {arrival:<27}  {bytes:<8}  {payload}")
    }
}

fn payload_cell(entry: &Entry) -> String {
    match (entry.get("payload"), entry.get("unreadable").and_then(Value::as_str)) {
        (Some(Value::String(text)), _) => preview(text.as_bytes()),
        (Some(binary), _) => preview(&BASE64.decode(binary["base64"].as_str().unwrap_or("")).unwrap_or_default()),
        (None, cause) => format!("(unreadable: {})", printable(cause.unwrap_or("the broker gave no payload"))),
    }
}
