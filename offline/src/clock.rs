//! Keeps a broker that has no peers to ask from expiring its messages because its clock is wrong.

use std::path::Path;

use tickspool_core::{PartitionId, Timestamp};
use tickspool_journal::{FileName, MemberFile, notes_in_manifest};
use tickspool_shard::clock_in_notes;

use crate::error::DirectoryError;
use crate::files::{Files, MANIFEST_BYTES_MAX, Recovered};

const DAY_NANOS: u64 = 24 * 3600 * 1_000_000_000;
/// A longer gap may mean that the clock is wrong.
const STOP_NANOS_MAX: u64 = 30 * DAY_NANOS;

/// Refuses a start at `now` if over 30 days seem to have passed and that would end a TTL or a retention. It only reads.
///
/// Directories in one process share a clock, so they are judged together. With `has_other_nodes`, a directory that has
/// had peers is not checked, since it takes its time from them. Nor is a damaged journal, which the start reports.
pub fn check_clock(directories: &[(&Path, MemberFile)], has_other_nodes: bool, now: u64) -> Result<(), DirectoryError> {
    let began_alone = directories.iter().filter(|(_, member)| !has_other_nodes || member.cluster_id != 0);
    let partitions = Vec::from_iter(began_alone.flat_map(|(path, member)| {
        (0..member.partition_count as u16).map(move |partition| (*path, member, PartitionId(partition)))
    }));
    let noted = partitions.iter().filter_map(|&(path, _, partition)| noted_clock(&Files::new(path, partition)));
    let (mut last_use, mut endangered) = (noted.max().unwrap_or(0), None);
    let is_recent = |last_use: u64| now.saturating_sub(last_use) <= STOP_NANOS_MAX;
    for &(path, member, partition) in &partitions {
        // The manifests nearly always settle it, so that a start does not have to read its logs twice.
        if is_recent(last_use) {
            break;
        }
        let Ok(Recovered { store, has_had_peers, .. }) = Files::new(path, partition).recover(member) else { continue };
        last_use = last_use.max(store.time().0);
        if store.would_expire(Timestamp(now)) && !(has_other_nodes && has_had_peers) {
            endangered = Some(path);
        }
    }
    match endangered.filter(|_| !is_recent(last_use)) {
        Some(path) => Err(DirectoryError::ClockAhead { path: path.to_owned(), days: (now - last_use) / DAY_NANOS }),
        None => Ok(()),
    }
}

fn noted_clock(files: &Files) -> Option<u64> {
    clock_in_notes(&notes_in_manifest(&files.read(FileName::ManifestA, 0, MANIFEST_BYTES_MAX).ok()?)?)
}
