//! `tickspool consume --exactly-once`: the lines and the record of their messages are committed together.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, ensure};
use tickspool_client::Error;
use tickspool_client::modes::{ExactlyOnce, OutputFile, Source};

use super::Args;
use crate::terminal::{self, SIGNAL_CHECK_INTERVAL, warn};

/// A batch is one set of syncs, so it needs a wide window to be fast.
const WINDOW: u32 = 32_768;

pub(super) fn run(args: &Args, path: &Path) -> anyhow::Result<()> {
    let output = OutputFile::open(path)?;
    // What the file held before its first use must not run into our first line.
    let last_byte = output.last_byte().with_context(|| format!("cannot read {path:?}"))?;
    let lacks_line_feed = args.format.has_lines() && last_byte.is_some_and(|it| it != b'\n');

    let subscriptions = args.subscriptions(args.max_unconfirmed.unwrap_or(WINDOW).into());
    let mut source = subscriptions.into_iter().fold(Source::from(&args.uri), Source::subscribe);
    if args.accept_new_queue {
        source = source.accept_new_queue();
    }
    let mut consumer = ExactlyOnce::open(args.connection.config()?, source, output)?;
    if args.count.is_some_and(|count| count > 0 && consumer.total() >= count) {
        warn(format_args!("{path:?} has had {} messages already, and --count covers all runs", consumer.total()));
    }
    let stop = terminal::stop_flag()?;

    let pumped = pump(&mut consumer, args, &stop, lacks_line_feed);
    // The state lists every confirm that the broker may have missed, so a failure to disconnect cleanly costs nothing.
    let _ = consumer.close();
    pumped
}

fn pump(
    consumer: &mut ExactlyOnce<OutputFile>,
    args: &Args,
    stop: &AtomicBool,
    mut lacks_line_feed: bool,
) -> anyhow::Result<()> {
    let (mut watch, mut unreadable) = (args.connection.watch(), 0);
    while !stop.load(Relaxed) {
        watch.follow(|| consumer.next_event())?;
        let wanted = args.count.unwrap_or(u64::MAX).saturating_sub(consumer.total());
        if wanted == 0 {
            if consumer.settle(SIGNAL_CHECK_INTERVAL)? {
                break;
            }
            continue;
        }
        let mut batch = match consumer.receive(wanted.try_into().unwrap_or(usize::MAX), SIGNAL_CHECK_INTERVAL) {
            Ok(Some(batch)) => batch,
            Ok(None) => continue,
            Err(error @ Error::Unreadable { .. }) => {
                warn(format_args!("skipped a message without confirming it: {error}"));
                unreadable += 1;
                continue;
            }
            Err(error) => return Err(error.into()),
        };
        if std::mem::take(&mut lacks_line_feed) {
            batch.transaction.append(b"\n");
        }
        for message in batch.messages {
            args.format.print(message, |bytes| batch.transaction.append(bytes));
        }
        batch.acknowledge()?;
    }
    ensure!(unreadable == 0, "unreadable messages were left in the queue: {unreadable}");
    Ok(())
}
