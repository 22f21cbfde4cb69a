//! `tickspool consume`: prints each payload, and confirms it once it is written.

mod exactly_once;
mod feed;
mod format;
mod notes;
mod output;

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, ensure};
use clap::value_parser;
use tickspool_client::{Client, Delivery, Error, FeedEvent, Queue, QueueOptions, Start, Subscription, Update, Uri};

use self::format::Format;
use self::notes::Notes;
use self::output::Output;
use super::connection;
use crate::terminal::{self, warn};

const WINDOW: u32 = 1000;

/// Print each message of a queue on a line, then confirm it
///
/// A message is confirmed only after its whole line is written, and then synced in a file or read from a pipe. Any other
/// stays in the queue. A reader such as `head` takes more than it shows, so use --count in its place. After a crash or a
/// lost connection, some may be printed twice, unless --exactly-once is given. Ctrl-C or a hang-up stops it cleanly.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  tickspool consume bmq://local.priority/trades --count 10
  tickspool consume bmq://local.priority/trades --json | jq .properties
  tickspool consume 'bmq://local.fanout/quotes?id=a' --subscription 'lot >= 100' --output quotes.txt
  tickspool consume bmq://local.priority/trades --exactly-once --output trades.txt
  tickspool consume bmq://local.feed/quotes --from last-values --conflate
  tickspool consume bmq://local.feed/quotes --from 2026-03-02T09:30:00Z --until now --json")]
pub(crate) struct Args {
    /// The queue, such as bmq://local.priority/trades; for a fanout queue, add ?id=APP
    uri: Uri,

    #[command(flatten)]
    connection: connection::Args,

    #[command(flatten)]
    format: Format,

    /// Stop after this many messages; with --exactly-once, those of earlier runs count too
    #[arg(long, value_name = "N")]
    count: Option<u64>,

    /// Append to this file, and sync it before confirming
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Append each message to the --output file once and in order, whatever is killed and run again
    ///
    /// The progress is kept in FILE.state. The queue's domain must have the durability level `quorum`, and the queue or
    /// app no other consumer: it waits up to 45 s for one to leave.
    #[arg(long, requires = "output")]
    exactly_once: bool,

    /// Go on with a broker that has lost the queue or is another broker, which is otherwise an error
    #[arg(long, requires = "exactly_once")]
    accept_new_queue: bool,

    /// Take only messages whose properties match, such as 'qty >= 1000'; repeat it to take those that match any
    ///
    /// @FILE reads the expression from a file, which suits a long list such as 'sym in ("BP.L", "VOD.L")'.
    #[arg(long = "subscription", value_name = "EXPRESSION", value_parser = super::subscription::parse)]
    subscriptions: Vec<String>,

    /// Only the consumers with the highest priority are served
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    priority: i32,

    /// How many messages the broker may send ahead of the confirms [default: 1000, or 32768 with --exactly-once]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_unconfirmed: Option<u32>,

    #[command(flatten)]
    feed: feed::Args,
}

impl Args {
    /// Messages beyond `--count` would only be kept from other consumers. Those `held` for good need room on top.
    fn window(&self, held: u64) -> u64 {
        self.count.unwrap_or(u64::MAX).min(self.max_unconfirmed.unwrap_or(WINDOW).into()) + held
    }

    /// A program that reads the JSON of a plain consumer expects a message on every line.
    fn prints_events(&self) -> bool {
        self.format.is_json() && self.feed.is_used()
    }

    fn subscriptions(&self, window: u64) -> Vec<Subscription> {
        let all = self.subscriptions.is_empty().then(Subscription::all);
        let chosen = self.subscriptions.iter().map(Subscription::matching).chain(all);
        chosen.map(|subscription| subscription.priority(self.priority).max_unconfirmed_messages(window)).collect()
    }
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    if let Some(path) = args.output.as_deref().filter(|_| args.exactly_once) {
        return exactly_once::run(&args, path);
    }
    args.feed.check()?;
    let mut output =
        args.output.as_deref().map_or_else(Output::standard, |path| Output::append_to(path, args.format))?;
    output.set_replay(args.feed.start().is_some());
    let mut client = Client::connect(args.connection.config()?)?;
    let options = args.subscriptions(args.window(0)).into_iter().fold(args.feed.reader(), QueueOptions::subscribe);
    let queue = client.open(&args.uri, options)?;
    let stop = terminal::stop_flag()?;

    let notes = Notes::new(args.prints_events());
    let mut consumer = Consumer {
        client,
        queue,
        output,
        notes,
        written: VecDeque::new(),
        unreadable: 0,
        has_gap: false,
        has_ended: false,
    };
    let pumped = consumer.pump(&args, &stop);
    let finished = consumer.finish();
    // A clean close gives back what was not printed without counting a failed attempt against it.
    let closed = consumer.client.close();
    pumped.and(finished)?;
    if let Some(start) = args.feed.start() {
        // A new snapshot makes up for what a reader of last values has lost.
        ensure!(
            !consumer.has_gap || start == Start::LastValues,
            "the replay is not complete, since messages were lost"
        );
    } else {
        closed.context("the last messages printed may be delivered again")?;
    }
    ensure!(consumer.written.is_empty(), "the broker is away, so the last messages printed will be delivered again");
    ensure!(consumer.unreadable == 0, "unreadable messages were left in the queue: {}", consumer.unreadable);
    Ok(())
}

struct Consumer {
    client: Client,
    queue: Queue,
    output: Output,
    notes: Notes,
    /// The messages that are printed and not yet confirmed. They outlast a turn only while the client reconnects.
    written: VecDeque<Delivery>,
    unreadable: u64,
    has_gap: bool,
    /// Whether --until has been reached.
    has_ended: bool,
}

impl Consumer {
    fn pump(&mut self, args: &Args, stop: &AtomicBool) -> anyhow::Result<()> {
        let mut watch = args.connection.watch();
        let mut wanted = args.count.unwrap_or(u64::MAX);
        while !stop.load(Relaxed) && ((wanted > 0 && !self.has_ended) || !self.written.is_empty()) {
            if !self.client.wait(self.output.patience())? {
                self.output.check_open()?;
            }
            watch.follow(|| self.client.next_event())?;
            let unreadable = self.unreadable;
            wanted -= self.gather(wanted, args);
            let flushed = self.output.flush(stop, &mut self.written);
            self.confirm()?;
            flushed?;
            if self.unreadable > unreadable {
                self.client.configure(self.queue, args.subscriptions(args.window(self.unreadable)))?;
            }
        }
        Ok(())
    }

    /// Confirms whatever else has arrived, however the run has ended.
    fn finish(&mut self) -> anyhow::Result<()> {
        let finished = self.output.finish(&mut self.written);
        self.confirm()?;
        finished
    }

    /// Moves up to `wanted` of the messages that have arrived into the output's batch, and counts them.
    fn gather(&mut self, wanted: u64, args: &Args) -> u64 {
        let mut gathered = 0;
        while gathered < wanted && !self.output.is_full() {
            match self.client.next_update() {
                Some(Ok(Update::Message(message))) if message.has_left_filter() && !args.prints_events() => {
                    notes::warn_of_leaving(&message);
                }
                Some(Ok(Update::Message(message))) => {
                    self.output.add(&message, args.format);
                    gathered += 1;
                }
                Some(Ok(Update::Event(_, event))) => {
                    self.has_gap |= matches!(event, FeedEvent::Lost { .. });
                    self.has_ended |= event == FeedEvent::End;
                    self.notes.event(event);
                    if args.prints_events() {
                        self.output.add_event(event);
                    }
                }
                Some(Err(error)) => {
                    warn(format_args!("skipped a message without confirming it: {error}"));
                    self.unreadable += 1;
                }
                None => break,
            }
        }
        gathered
    }

    fn confirm(&mut self) -> Result<(), Error> {
        while let Some(&delivery) = self.written.front() {
            match self.client.confirm(delivery) {
                Ok(()) => drop(self.written.pop_front()),
                Err(Error::NotConnected | Error::Full) => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
