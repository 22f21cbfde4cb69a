//! `tickspool queue peek`: asks for one page of messages after another, and prints each as it comes.

use std::io::{self, BufWriter, Write};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::bail;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::json;
use tickspool_client::admin::{AdminClient, Answer, Command, PeekStart, StoredMessage};
use tickspool_node::text::{Contents, preview};
use tickspool_wire::{Transcoder, Uri, printable};

use crate::message_json::with_contents;
use crate::terminal::unless_reader_left;

pub(super) fn run(
    admin: &mut AdminClient,
    uri: &Uri,
    offset: i64,
    mut count: u64,
    is_json: bool,
) -> anyhow::Result<()> {
    let mut printer = Printer {
        out: BufWriter::new(io::stdout().lock()),
        transcoder: Transcoder::new(),
        is_json,
        has_heading: is_json,
    };
    // Later pages start at a sequence, so that messages which are confirmed meanwhile shift nothing.
    let mut next = Some(PeekStart::Offset(offset));
    while let Some(start) = next {
        let (domain, queue, app) = (uri.domain().to_owned(), uri.queue().to_owned(), uri.app_id().map(str::to_owned));
        let Answer::Messages(page) = admin.run(&Command::Peek { domain, queue, app, start, count, with_data: true })?
        else {
            bail!("the broker's answer is not one to a peek");
        };
        (next, count) = (page.next.map(PeekStart::Sequence), count.saturating_sub(page.messages.len() as u64));
        if let Err(error) = printer.print_page(&page.messages) {
            return unless_reader_left(error);
        }
    }
    Ok(())
}

/// Prints the pages as one table, or as a line of JSON for each message.
struct Printer<W> {
    out: W,
    transcoder: Transcoder,
    is_json: bool,
    has_heading: bool,
}

impl<W: Write> Printer<W> {
    fn print_page(&mut self, messages: &[StoredMessage]) -> io::Result<()> {
        if !std::mem::replace(&mut self.has_heading, true) {
            self.row(["SEQUENCE", "GUID", "ARRIVAL", "BYTES", "PAYLOAD"].map(String::from))?;
        }
        messages.iter().try_for_each(|message| self.print(message))?;
        self.out.flush()
    }

    fn print(&mut self, StoredMessage { sequence, guid, arrival_ns, bytes, data }: &StoredMessage) -> io::Result<()> {
        let Some((format, data)) = data else { return Err(io::Error::other("the broker gave no contents")) };
        let arrival = humantime::format_rfc3339_micros(UNIX_EPOCH + Duration::from_nanos(*arrival_ns)).to_string();
        let contents = Contents::of(&mut self.transcoder, *format, &data.0);
        if !self.is_json {
            let shown =
                contents.map_or_else(|cause| format!("(unreadable: {})", printable(cause)), |it| preview(it.payload));
            return self.row([sequence.to_string(), guid.to_string(), arrival, bytes.to_string(), shown]);
        }
        let mut line = json!({ "sequence": sequence, "guid": guid.to_string(), "arrival": arrival, "bytes": bytes });
        match contents {
            Ok(Contents { properties, payload }) => line = with_contents(line, properties, payload),
            Err(cause) => {
                (line["unreadable"], line["data"]) = (cause.into(), json!({ "base64": BASE64.encode(&data.0) }))
            }
        }
        writeln!(self.out, "{line}")
    }

    /// The widths are fixed, since later pages are not known yet.
    fn row(&mut self, [sequence, guid, arrival, bytes, payload]: [String; 5]) -> io::Result<()> {
        writeln!(self.out, "{sequence:<10}  {guid:<32}  {arrival:<27}  {bytes:<8}  {payload}")
    }
}
