//! `tickspool post`: one message for each line of standard input.

mod json;
mod lines;
mod poster;
mod resume;
mod tally;

use anyhow::{anyhow, bail};
use tickspool_client::{Config, PollClient, QueueOptions, Uri};

use self::lines::Lines;
use self::poster::Poster;
use self::resume::Mismatch;
use super::{Algorithm, connection};
use crate::commands::property::Property;
use crate::terminal::warn;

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

    /// Read each line as JSON: {"payload": "…", "properties": {"qty": 300, "px": 101.25, "sym": "VOD.L"}}
    ///
    /// Binary data, in a payload or a property, is {"base64": "…"}. Integers have 64 bits, unless they are written as
    /// {"int32": 7}, or with short or char. A number with a fraction is an exact decimal, but 300.0 is an integer unless
    /// it is written as {"decimal": 300.0}. A line's properties win over --property.
    #[arg(long)]
    json: bool,

    /// Post all of the input as one message, byte for byte
    #[arg(long, conflicts_with = "json")]
    raw: bool,

    /// A property for every message; repeat it for more
    ///
    /// `true`, `false`, plain integers and decimals such as 101.25 get those types, and the rest is a string. To choose,
    /// write NAME:TYPE=VALUE with bool, char, short, int32, int64, decimal, string or binary.
    #[arg(long = "property", value_name = "NAME=VALUE")]
    properties: Vec<Property>,

    /// Make the run safe to repeat: it goes on after the last line that this name has posted to the queue
    ///
    /// The broker remembers that line for good. Give the same input again, or one that extends it; any other is an
    /// error, and nothing is posted. The run stops at a line that is invalid or refused, so that the next can go on
    /// from there. It needs a Tickspool broker.
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    producer: Option<String>,

    /// Forget what --producer has posted, and post this input from its first line
    #[arg(long, requires = "producer")]
    restart: bool,

    /// Compress payloads of 1 KiB or more
    #[arg(long, value_name = "ALGORITHM", default_value = "none")]
    compression: Algorithm,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let config = args.connection.config()?.posts_max(UNACKED_MESSAGES_MAX).post_bytes_max(UNACKED_BYTES_MAX);
    let mut client = PollClient::connect(args.producer.iter().fold(config, Config::producer))?;
    let options = if args.producer.is_some() { QueueOptions::writer().resumable() } else { QueueOptions::writer() };
    let queue = client.open(&args.uri, options)?;
    let mut lines = if args.raw { Lines::whole() } else { Lines::default() };
    let mut poster = Poster::new(&args, client, queue);

    let pumped = poster.pump(&mut lines);
    let Poster { client, resume, mut tally, .. } = poster;
    let verdict = tally.finish();
    if client.unacked() == 0 {
        // Every line has its answer, which a failure to disconnect cleanly cannot change.
        let _ = client.close();
    }
    let Some(resume) = resume else {
        return match pumped {
            Err(error) if lines.taken() == 0 => bail!("{error:#}; nothing was posted"),
            Err(error) if !lines.is_exhausted() => bail!("{error:#}; nothing after line {} was posted", lines.taken()),
            Err(error) => Err(error),
            Ok(()) => verdict,
        };
    };
    // Once a line of a restart is stored, the old progress is gone, and a second restart would post that line again.
    let again = if args.restart && tally.has_stored() { "again without --restart" } else { "again" };
    match (pumped, tally.stopped_at()) {
        (Err(error), _) if error.is::<Mismatch>() => Err(error),
        (Err(error), _) => {
            Err(anyhow!("{error:#}; run the command {again} to go on after the last line that is stored"))
        }
        (Ok(()), Some(_)) if resume.is_catching_up() => Err(resume.mismatch("differs from").into()),
        (Ok(()), Some(line)) => bail!("stopped at line {line}; run the command {again} to go on from there"),
        (Ok(()), None) if resume.is_catching_up() => Err(resume.mismatch("is shorter than").into()),
        (Ok(()), None) => {
            if args.restart && !tally.has_stored() {
                warn("the input is empty, so --restart has forgotten nothing");
            }
            Ok(())
        }
    }
}
