//! `tickspool salvage`: replaces a damaged data directory with what is intact in it, and says what was not.

use std::fmt::{self, Display, Formatter};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde_json::{Value as Json, json};
use tickspool_core::offline::{QueueOutcome, RetainedOutcome, ValuesOutcome};
use tickspool_core::{PartitionId, Sequence};
use tickspool_offline::{Plan, Salvage};
use tickspool_wire::printable;

use crate::inspect::{findings_json, no_data_note};
use crate::terminal::print;

const TEXT_REPORT: &str = "report.txt";
const JSON_REPORT: &str = "report.json";
/// The text shows this many ranges, GUIDs and keys for each queue. The JSON has them all.
const SHOWN_MAX: usize = 20;

/// Rebuild a damaged data directory from all that is intact, and say what was lost
///
/// The damaged files are moved, unchanged, to DIR/damaged-N. The disk needs room for a second copy of the stored
/// messages. A sound directory is left alone. If the command is cut short, run it again.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  tickspool salvage --dry-run ./tickspool-data\n  tickspool salvage ./tickspool-data"
)]
pub(crate) struct Args {
    /// The broker's --data-dir
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// Say what would be lost, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Make a replica a lone broker's directory even if it is sound. The last resort when a majority of disks is lost
    #[arg(long)]
    detach: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let report = match Salvage::examine(&args.directory, !args.dry_run, args.detach)? {
        Salvage::Sound { is_replica, without_data } => {
            let advice =
                is_replica.then(|| "this is one replica of several; --detach makes it a lone broker's".to_owned());
            let notes = Vec::from_iter(without_data.iter().map(no_data_note).chain(advice));
            match args.json {
                true => format!("{:#}\n", report_json(None, &notes, None)),
                false => {
                    String::from_iter(notes.iter().map(|note| format!("note: {note}\n")))
                        + "no damage found; nothing was changed\n"
                }
            }
        }
        Salvage::Resumed(original) => {
            let path = original.join(if args.json { JSON_REPORT } else { TEXT_REPORT });
            std::fs::read_to_string(&path)
                .with_context(|| format!("the salvage is done, but {path:?} cannot be read"))?
        }
        Salvage::Needed(plan) => {
            let original = (!args.dry_run).then(|| plan.original_folder());
            let text = Report { plan: &plan, original: original.as_deref() }.to_string();
            let json = format!("{:#}\n", report_json(Some(&plan), &caveats(&plan), original.as_deref()));
            if !args.dry_run {
                plan.carry_out(&[(TEXT_REPORT, &text), (JSON_REPORT, &json)])?;
            }
            if args.json { json } else { text }
        }
    };
    print(&report)
}

struct Report<'a> {
    plan: &'a Plan,
    /// `None` in a dry run.
    original: Option<&'a Path>,
}

impl Display for Report<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Plan { damage, queues, .. } = self.plan;
        damage.iter().try_for_each(|damage| writeln!(f, "DAMAGED: {damage}"))?;
        queues.iter().try_for_each(|queue| write_queue(f, queue))?;
        caveats(self.plan).iter().try_for_each(|caveat| writeln!(f, "note: {caveat}"))?;
        let (kept, lost) = totals(queues);
        let is_open = queues.iter().any(|queue| queue.unknown_from.is_some() || !queue.unaccounted.is_empty());
        let more = if is_open { ", and perhaps more as noted above" } else { "" };
        writeln!(f, "in all: {kept} messages kept, {lost} lost{more}")?;
        write_feed_totals(f, queues)?;
        match self.original {
            Some(folder) => writeln!(
                f,
                "`tickspool serve` can start now. The old files are in {folder:?}, unchanged, with this report; \
                 delete that folder once you no longer need it"
            ),
            None => writeln!(f, "this was a dry run; nothing was changed"),
        }
    }
}

fn write_queue(f: &mut Formatter<'_>, queue: &QueueOutcome) -> fmt::Result {
    writeln!(f, "{}: {} kept, {} lost", queue.uri, queue.kept, queue.lost_count())?;
    if queue.is_renamed {
        writeln!(f, "  its own name is lost, or belongs to a removed domain")?;
    }
    if !queue.lost.is_empty() {
        writeln!(f, "  lost sequences: {}", shown(queue.lost.iter().map(range_text)))?;
    }
    if !queue.lost_guids.is_empty() {
        let guids = queue.lost_guids.iter().map(|(sequence, guid)| format!("{guid} ({sequence})"));
        writeln!(f, "  their GUIDs, as far as they can be read: {}", shown(guids))?;
    }
    if !queue.unaccounted.is_empty() {
        writeln!(f, "  either confirmed long ago or lost: {}", shown(queue.unaccounted.iter().map(range_text)))?;
    }
    queue.retained.iter().try_for_each(|retained| write_retained(f, retained))?;
    queue.last_values.iter().try_for_each(|values| write_values(f, values))?;
    if let Some(sequence) = queue.unknown_from {
        writeln!(f, "  if it had messages from sequence {sequence} on, those are lost without trace")?;
    }
    if queue.has_new_epoch { writeln!(f, "  its next message starts a new epoch") } else { Ok(()) }
}

fn write_retained(f: &mut Formatter<'_>, retained: &RetainedOutcome) -> fmt::Result {
    let range = if retained.kept.is_empty() { String::new() } else { format!(" ({})", range_text(&retained.kept)) };
    writeln!(
        f,
        "  retained: {} kept{range}, {} lost",
        retained.kept_count(),
        retained.lost_count() + retained.cut_off
    )?;
    if !retained.lost.is_empty() {
        writeln!(f, "    damaged or gone: {}", shown(retained.lost.iter().map(range_text)))?;
    }
    if retained.cut_off > 0 {
        writeln!(f, "    intact, but dropped because a replay can have no gap: {} older ones", retained.cut_off)?;
    }
    if retained.is_start_unknown {
        writeln!(f, "    the record of where they began is lost, so older ones may be missing, or purged ones back")?;
    }
    Ok(())
}

fn write_values(f: &mut Formatter<'_>, values: &ValuesOutcome) -> fmt::Result {
    let ValuesOutcome { kept, doubtful, dropped, is_incomplete } = values;
    writeln!(f, "  last values: {kept} kept, of which {} may be stale; {} lost", doubtful.len(), dropped.len())?;
    if !dropped.is_empty() {
        writeln!(f, "    dropped, since their newest message is damaged: {}", shown(dropped.iter().map(printable)))?;
    }
    if !doubtful.is_empty() {
        let keys = shown(doubtful.iter().map(printable));
        writeln!(f, "    a lost record may have replaced, deleted or purged: {keys}")?;
    }
    if *is_incomplete {
        writeln!(f, "    other keys may be missing, if only a lost record had them")?;
    }
    Ok(())
}

fn write_feed_totals(f: &mut Formatter<'_>, queues: &[QueueOutcome]) -> fmt::Result {
    let retained = Vec::from_iter(queues.iter().filter_map(|queue| queue.retained.as_ref()));
    if !retained.is_empty() {
        let kept = retained.iter().map(|it| it.kept_count()).sum::<u64>();
        let lost = retained.iter().map(|it| it.lost_count() + it.cut_off).sum::<u64>();
        let more = if retained.iter().any(|it| it.is_start_unknown) { ", and perhaps more" } else { "" };
        writeln!(f, "in all: {kept} retained messages kept, {lost} lost{more}")?;
    }
    let values = Vec::from_iter(queues.iter().filter_map(|queue| queue.last_values.as_ref()));
    if !values.is_empty() {
        let kept = values.iter().map(|it| it.kept).sum::<u64>();
        let doubtful = values.iter().map(|it| it.doubtful.len()).sum::<usize>();
        let lost = values.iter().map(|it| it.dropped.len()).sum::<usize>();
        let more = if values.iter().any(|it| it.is_incomplete) { ", and perhaps more" } else { "" };
        writeln!(f, "in all: {kept} last values kept, of which {doubtful} may be stale; {lost} lost{more}")?;
    }
    Ok(())
}

/// What cannot be known, and what follows from that.
fn caveats(plan: &Plan) -> Vec<String> {
    let mut caveats = Vec::from_iter(plan.without_data.iter().map(no_data_note));
    if plan.is_replica {
        caveats.push(
            "this replica becomes a lone broker's directory, with node id 1, and cannot rejoin its cluster. It lacks any \
             ACKed message that only the others had, and may have some that were never ACKed. If a majority of the \
             replicas is sound, start this one unsalvaged instead: they rebuild it with nothing lost"
                .to_owned(),
        );
    }
    for partition in &plan.lacking_records {
        caveats.push(format!(
            "partition {partition} may have lost records other than messages. Messages whose confirm is lost are \
             delivered again, or counted as lost if they are gone; counts of attempts may be too low, a dead letter may \
             arrive twice, a purge may be undone, and a queue of which no record is left is not listed"
        ));
    }
    if plan.lacking_records.contains(&PartitionId::CATALOG) {
        caveats.push(
            "the catalog may have lost its latest changes, such as a right that was revoked; check `tickspool domain \
             list` and `tickspool user list`"
                .to_owned(),
        );
    }
    if plan.is_member_deduced {
        caveats.push("the member file is made anew, with as many partitions as could be traced".to_owned());
    }
    caveats
}

fn report_json(plan: Option<&Plan>, notes: &[String], original: Option<&Path>) -> Json {
    let ranges =
        |ranges: &[Range<Sequence>]| Json::from_iter(ranges.iter().map(|it| json!([it.start.0, it.end.0 - 1])));
    let retained = |it: &RetainedOutcome| {
        json!({
            "kept": it.kept_count(),
            "oldest": (!it.kept.is_empty()).then_some(it.kept.start.0),
            "lost": it.lost_count() + it.cut_off,
            "lost_ranges": ranges(&it.lost),
            "cut_off": it.cut_off,
            "start_unknown": it.is_start_unknown,
        })
    };
    let values = |it: &ValuesOutcome| json!({ "kept": it.kept, "doubtful": it.doubtful, "dropped": it.dropped, "incomplete": it.is_incomplete });
    let queue = |queue: &QueueOutcome| {
        let guids = queue.lost_guids.iter().map(|(at, guid)| json!({ "sequence": at.0, "guid": guid.to_string() }));
        json!({
            "uri": queue.uri,
            "partition": queue.address.partition.0,
            "renamed": queue.is_renamed,
            "kept": queue.kept,
            "lost": queue.lost_count(),
            "lost_ranges": ranges(&queue.lost),
            "lost_guids": Json::from_iter(guids),
            "unaccounted_ranges": ranges(&queue.unaccounted),
            "unknown_from": queue.unknown_from.map(|sequence| sequence.0),
            "new_epoch": queue.has_new_epoch,
            "retained": queue.retained.as_ref().map(retained),
            "last_values": queue.last_values.as_ref().map(values),
        })
    };
    json!({
        "damage": findings_json(plan.map_or(&[], |plan| &plan.damage)),
        "queues": Json::from_iter(plan.iter().flat_map(|plan| &plan.queues).map(queue)),
        "partitions_lacking_records": Json::from_iter(plan.iter().flat_map(|it| &it.lacking_records).map(|id| id.0)),
        "notes": notes,
        "original": original.map(Path::to_string_lossy),
    })
}

fn totals(queues: &[QueueOutcome]) -> (u64, u64) {
    (queues.iter().map(|queue| queue.kept).sum(), queues.iter().map(QueueOutcome::lost_count).sum())
}

fn range_text(range: &Range<Sequence>) -> String {
    let (first, last) = (range.start.0, range.end.0 - 1);
    if first == last { first.to_string() } else { format!("{first}-{last}") }
}

fn shown(items: impl ExactSizeIterator<Item = String>) -> String {
    let hidden = items.len().checked_sub(SHOWN_MAX).filter(|&count| count > 0);
    let rest = hidden.map(|count| format!("and {count} more in the JSON report"));
    items.take(SHOWN_MAX).chain(rest).collect::<Vec<_>>().join(", ")
}
