//! `tickspool restore`: makes a new data directory from a backup.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tickspool_offline::BackupSummary;

use crate::backup_contents;
use crate::terminal::unless_reader_left;

/// Make a new data directory from a backup, for a lone broker that a cluster can grow from
///
/// It checks the whole backup first, and overwrites nothing. If it is cut short, run it again.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  tickspool restore ./backup --data-dir ./restored\n  tickspool restore ./backup --dry-run"
)]
pub(crate) struct Args {
    /// The folder that `tickspool backup` wrote
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// The data directory to make. It must be empty or not exist
    #[arg(long, value_name = "NEW", required_unless_present = "dry_run")]
    data_dir: Option<PathBuf>,
    /// Check the backup and list its queues, and write nothing
    #[arg(long)]
    dry_run: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let data_directory = args.data_dir.as_deref().filter(|_| !args.dry_run);
    let summary = tickspool_offline::restore(&args.folder, data_directory)?;
    write_summary(&mut io::stdout().lock(), &summary, data_directory).or_else(unless_reader_left)
}

fn write_summary(out: &mut impl Write, summary: &BackupSummary, data_directory: Option<&Path>) -> io::Result<()> {
    write!(out, "{}{}", backup_contents::each_queue(summary), backup_contents::totals(summary))?;
    let BackupSummary { time, partition_count, journal_bytes_min, .. } = summary;
    writeln!(out, "the backup of {time} is whole, and has {partition_count} partition(s)")?;
    let Some(path) = data_directory else { return writeln!(out, "this was a dry run; nothing was written") };
    let mebibytes = journal_bytes_min.div_ceil(1 << 20);
    writeln!(
        out,
        "`tickspool serve --data-dir {path:?}` can start now, with a --journal-bytes of at least {mebibytes}MiB"
    )
}
