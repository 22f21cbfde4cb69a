//! `tickspool queue peek`: asks for one page of messages after another, and prints each as it comes.

use std::io::{self, BufWriter, Write};

use anyhow::bail;
use tickspool_client::admin::{AdminClient, Answer, Command, PeekStart, StoredMessage};
use tickspool_node::text::describe_message;
use tickspool_wire::{Transcoder, Uri};

use crate::message_json::with_contents;
use crate::terminal::{unless_reader_left, warn};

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
    let mut is_empty = true;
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
        is_empty &= page.messages.is_empty();
    }
    if is_empty {
        point_to_feed(admin, uri)?;
    }
    Ok(())
}

/// A peek shows only pending messages, and a feed that has none must not pass for an empty queue.
fn point_to_feed(admin: &mut AdminClient, uri: &Uri) -> anyhow::Result<()> {
    let (domain, queue) = (uri.domain().to_owned(), uri.queue().to_owned());
    let Answer::Queue(detail) = admin.run(&Command::DescribeQueue { domain, queue })? else { return Ok(()) };
    let retained = (detail.summary.retained.map(|it| it.usage), "retained message(s)", "start");
    for (usage, what, start) in [retained, (detail.summary.last_values, "last value(s)", "last-values")] {
        if let Some(count @ 1..) = usage.map(|usage| usage.messages) {
            let uri = uri.canonical();
            warn(format_args!(
                "a peek leaves out {count} {what}; `tickspool consume {uri} --from {start} --until now` shows them"
            ));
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

    fn print(&mut self, message: &StoredMessage) -> io::Result<()> {
        if message.data.is_none() {
            Err(io::Error::other("the broker gave no contents"))
        } else if self.is_json {
            writeln!(self.out, "{}", describe_message(message, &mut self.transcoder, with_contents).0)
        } else {
            let (_, row) = describe_message(message, &mut self.transcoder, |line, _, _| line);
            self.row(row)
        }
    }

    /// The widths are fixed, since later pages are not known yet.
    fn row(&mut self, [sequence, guid, arrival, bytes, payload]: [String; 5]) -> io::Result<()> {
        writeln!(self.out, "{sequence:<10}  {guid:<32}  {arrival:<27}  {bytes:<8}  {payload}")
    }
}
