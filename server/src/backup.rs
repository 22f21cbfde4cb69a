//! `tickspool backup`: copies a running broker or cluster to a local folder.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use bytesize::ByteSize;
use tickspool_client::admin::{AdminClient, AdminError, Answer, Command, CommandError, PartitionId};
use tickspool_offline::BackupWriter;

use crate::backup_contents;
use crate::broker_address::BrokerAddress;
use crate::terminal::{print, warn};

const ATTEMPTS_MAX: u32 = 3;
/// An election is over within this time.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Copy a running broker or cluster, with its messages, domains and users, to a folder on this machine
///
/// It needs the admin right for *. An earlier backup in the folder is replaced once the new one is complete.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tickspool backup ./backup --broker 127.0.0.1:30114")]
pub(crate) struct Args {
    /// The folder, which is made if it does not exist
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    #[command(flatten)]
    broker: BrokerAddress,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let mut attempts = 0;
    let writer = loop {
        let mut admin = args.broker.connect_admin()?;
        let id = tickspool_shard::runtime::random().context("cannot get random bytes")? as u64;
        attempts += 1;
        let outcome = download(&mut admin, id, &args.folder);
        // If this fails, the broker drops the backup by itself a little later.
        let _ = admin.run(&Command::EndBackup { id });
        match outcome {
            Err(error) if attempts < ATTEMPTS_MAX && is_transient(&error) => {
                warn(format_args!("starting again: {error}"))
            }
            outcome => break outcome?,
        }
        std::thread::sleep(RETRY_DELAY);
    };
    let bytes = ByteSize(writer.finish()?);
    // Only its files show how many retained messages gave way meanwhile.
    let summary =
        tickspool_offline::restore(&args.folder, None).context("the backup is written, but cannot be read back")?;
    print(&format!("wrote a backup of {bytes} to {:?}\n{}", args.folder, backup_contents::totals(&summary)))
}

fn download(admin: &mut AdminClient, id: u64, folder: &Path) -> anyhow::Result<BackupWriter> {
    let Answer::BackupBegun(frozen) = admin.run(&Command::BeginBackup { id })? else {
        bail!("the broker did not begin a backup")
    };
    let mut writer = BackupWriter::create(folder, id, &frozen)?;
    // The partitions take turns, so that none sits idle for long enough to drop the backup.
    let mut unfinished = VecDeque::from_iter((0..frozen.len() as u16).map(PartitionId));
    while let Some(partition) = unfinished.pop_front() {
        let read = Command::ReadBackup { id, partition, offset: writer.offset(partition) };
        let Answer::BackupChunk(chunk) = admin.run(&read)? else {
            bail!("the broker did not send a part of the backup")
        };
        writer.append(partition, &chunk)?;
        unfinished.extend((!chunk.is_last).then_some(partition));
    }
    Ok(writer)
}

/// A partition cannot start again alone, since its new moment could miss a dead letter that has since left it.
fn is_transient(error: &anyhow::Error) -> bool {
    use CommandError::{BackupDropped, BackupOverwritten, NoAnswer, NoLeader, Stopping};
    match error.downcast_ref() {
        Some(AdminError::Command(error)) => {
            matches!(error, BackupDropped(_) | BackupOverwritten(_) | NoAnswer(_) | NoLeader(_) | Stopping)
        }
        other => other.is_some(),
    }
}
