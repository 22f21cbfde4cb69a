//! `tickspool post`: one message for each line of standard input.

mod json;
mod lines;
mod property;
mod tally;

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, bail};
use tickspool_client::{Config, Error, MessageError, PollClient, Post, Queue, QueueOptions, Uri, Value};

use self::json::Record;
use self::lines::Lines;
use self::property::Property;
use self::tally::{Failure, Tally};
use super::system::{self, SIGNAL_CHECK_INTERVAL};
use super::{Algorithm, connection};

const READ_BYTES: usize = 256 << 10;
/// No more input is read while this much awaits its ACK.
const UNACKED_MESSAGES_MAX: usize = 1 << 16;
const UNACKED_BYTES_MAX: usize = 16 << 20;

/// Post one message for each line of standard input
///
/// Empty lines are skipped. A line ends with LF, CRLF or the end of the input, and is posted byte for byte, except that
/// UTF-16 with a byte-order mark becomes UTF-8. The status is 0 once every line is ACKed. Otherwise standard error says
/// which lines failed, and why.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  echo 'VOD.L 300 @ 101.25' | tickspool post bmq://local.priority/trades
  tickspool post bmq://local.fanout/quotes --property venue=XLON --property lot=100 < quotes.txt
  tickspool post bmq://local.priority/files --raw < report.pdf
  tickspool post bmq://local.priority/trades --producer trades-0714 < trades-0714.txt")]
pub(crate) struct Args {
    /// The queue, such as bmq://local.priority/trades
    uri: Uri,

    #[command(flatten)]
    connection: connection::Args,

    /// Read each line as JSON: {"payload": "…", "properties": {"qty": 300, "sym": "VOD.L"}}
    ///
    /// Binary data, in a payload or a property, is {"base64": "…"}. Integers have 64 bits, unless they are written as
    /// {"int32": 7}, or with short or char. A line's properties win over --property.
    #[arg(long)]
    json: bool,

    /// Post all of the input as one message, byte for byte
    #[arg(long, conflicts_with = "json")]
    raw: bool,

    /// A property for every message; repeat it for more
    ///
    /// `true`, `false` and plain integers get those types, and the rest is a string. To choose, write NAME:TYPE=VALUE
    /// with bool, char, short, int32, int64, string or binary.
    #[arg(long = "property", value_name = "NAME=VALUE")]
    properties: Vec<Property>,

    /// Make the run safe to repeat: the queue stores each line number of this name once
    ///
    /// After a crash or an unknown result, run the command again with the same name and input, within the domain's
    /// deduplicationTimeMs. By default a partition remembers its last 2 million messages, so split longer input. Give
    /// other input another name, or its lines are taken for repeats.
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    producer: Option<String>,

    /// Compress payloads of 1 KiB or more
    #[arg(long, value_name = "ALGORITHM", default_value = "none")]
    compression: Algorithm,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let config = args.connection.config()?.posts_max(UNACKED_MESSAGES_MAX).post_bytes_max(UNACKED_BYTES_MAX);
    let mut client = PollClient::connect(args.producer.iter().fold(config, Config::producer))?;
    let queue = client.open(&args.uri, QueueOptions::writer())?;
    let lines = if args.raw { Lines::whole() } else { Lines::default() };
    let mut poster = Poster { client, queue, lines, tally: Tally::default() };

    let pumped = poster.pump(&args);
    let Poster { client, lines, tally, .. } = poster;
    let verdict = tally.finish();
    if client.unacked() == 0 {
        // Every line has its answer, which a failure to take leave cannot change.
        let _ = client.close();
    }
    match pumped {
        Err(error) if lines.taken() == 0 => bail!("{error:#}; nothing was posted"),
        Err(error) if !lines.is_exhausted() => bail!("{error:#}; nothing after line {} was posted", lines.taken()),
        Err(error) => Err(error),
        Ok(()) => verdict,
    }
}

struct Poster {
    client: PollClient,
    queue: Queue,
    lines: Lines,
    tally: Tally,
}

impl Poster {
    /// Waits on the input and the socket together, so that a line leaves at once however slowly the next one comes.
    fn pump(&mut self, args: &Args) -> anyhow::Result<()> {
        let properties: Vec<_> = args.properties.iter().map(Property::as_pair).collect();
        let (stop, mut watch) = (system::stop_flag()?, args.connection.watch());
        let mut input = File::from(io::stdin().as_fd().try_clone_to_owned().context("cannot read standard input")?);
        let mut chunk = vec![0; READ_BYTES];
        // Why the rest of the input stays unposted. The ACKs that are due are still awaited.
        let mut halt = None;
        loop {
            if stop.load(Relaxed) && !self.lines.is_exhausted() {
                halt.get_or_insert_with(|| anyhow::anyhow!("interrupted"));
            }
            let mut is_full = false;
            if halt.is_none() {
                match self.post_lines(&properties, args) {
                    Ok(full) => is_full = full,
                    Err(error) => halt = Some(error.into()),
                }
            }
            let polled = self.client.poll();
            let mut answered = false;
            while let Some(ack) = self.client.next_ack() {
                self.tally.answered(ack);
                answered = true;
            }
            self.tally.report_if_due();
            let moved = polled? || answered;
            watch.follow(|| self.client.next_event())?;

            let wants_input = halt.is_none() && !self.lines.is_exhausted();
            if !wants_input && self.client.unacked() == 0 {
                return halt.map_or(Ok(()), Err);
            }
            let socket_events = libc::POLLIN | if self.client.wants_write() { libc::POLLOUT } else { 0 };
            let timeout = if moved { Default::default() } else { self.client.timeout().min(SIGNAL_CHECK_INTERVAL) };
            let watched_input = (wants_input && !is_full).then(|| input.as_fd());
            let watched = [(watched_input, libc::POLLIN), (self.client.descriptor(), socket_events)];
            if let [true, _] = system::wait(watched, timeout).context("cannot wait for input")? {
                halt = self.read(&mut input, &mut chunk).context("cannot read standard input").err();
            }
        }
    }

    fn read(&mut self, input: &mut File, chunk: &mut [u8]) -> anyhow::Result<()> {
        match input.read(chunk) {
            Ok(0) => self.lines.end(),
            Ok(count) => self.lines.feed(&chunk[..count])?,
            Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    /// Posts the whole lines that have been read. Returns whether it had to stop because the client is full.
    fn post_lines(&mut self, properties: &[(&str, Value<'_>)], args: &Args) -> Result<bool, Error> {
        while let Some((number, line)) = self.lines.peek() {
            if args.json && line.as_ref().is_ok_and(|line| line.trim_ascii().is_empty()) {
                self.lines.advance();
                continue;
            }
            let mut post = |payload: &[u8], properties: &[(&str, Value<'_>)]| {
                let post = Post::new(payload).properties(properties).compression(args.compression.into());
                self.client.post(self.queue, if args.producer.is_some() { post.number(number) } else { post })
            };
            let posted = line.and_then(|line| {
                if !args.json {
                    return Ok(post(line, properties));
                }
                let record = Record::parse(line).map_err(Failure::Invalid)?;
                let own = Vec::from_iter(record.properties.iter().map(Property::as_pair));
                let shared = properties.iter().filter(|(name, _)| own.iter().all(|(taken, _)| taken != name));
                Ok(post(&record.payload, &Vec::from_iter(own.iter().chain(shared).copied())))
            });
            match posted {
                Ok(Ok(_)) => self.tally.posted(number),
                Ok(Err(Error::Full)) => return Ok(true),
                Ok(Err(Error::BadPost(MessageError::TooLarge(_)))) => self.tally.skipped(number, Failure::TooLong),
                // Otherwise the fault is in the flags, and every line would have it.
                Ok(Err(Error::BadPost(fault))) if args.json || args.raw => {
                    self.tally.skipped(number, Failure::Invalid(fault.to_string()));
                }
                Ok(Err(error)) => return Err(error),
                Err(failure) => self.tally.skipped(number, failure),
            }
            self.lines.advance();
        }
        Ok(false)
    }
}
