//! Says what a backup holds, for `backup` and `restore`.

use bytesize::ByteSize;
use tickspool_core::Usage;
use tickspool_offline::BackupSummary;

/// A line for each queue that is on disk.
pub(crate) fn each_queue(summary: &BackupSummary) -> String {
    let amount = |what: &str, usage: Usage| format!("{} {what}, {}", usage.messages, ByteSize(usage.bytes));
    let lines = summary.queues.iter().filter(|queue| queue.is_journaled).map(|queue| {
        let retained = queue.retained.map(|retained| amount("retained", retained.usage));
        let values = queue.last_values.map(|values| amount("last values", values));
        let parts = Vec::from_iter([amount("messages", queue.usage)].into_iter().chain(retained).chain(values));
        format!("{}: {}\n", queue.uri, parts.join("; "))
    });
    lines.collect()
}

/// A line of totals, and another if the backup lacks retained messages.
pub(crate) fn totals(summary: &BackupSummary) -> String {
    let queues = || summary.queues.iter();
    let pending = queues().map(|queue| queue.usage.messages).sum::<u64>();
    let retained = queues().filter_map(|queue| queue.retained).map(|it| it.usage.messages).sum::<u64>();
    let values = queues().filter_map(|queue| queue.last_values).map(|it| it.messages).sum::<u64>();
    let totals = format!("in all: {pending} pending messages, {retained} retained, {values} last values\n");
    match summary.retained_missing {
        0 => totals,
        count => totals + &format!("note: {count} older retained messages gave way while the backup was taken\n"),
    }
}
