//! Decides which segments a scan reads, and how far each is known to have been written.

use std::collections::BTreeMap;

use crate::format::manifest::Manifest;
use crate::format::segment::{SegmentHeader, SegmentKey};
use crate::format::{Geometry, Identity};
use crate::reader::Reader;
use crate::recovery::directory::Directory;
use crate::task::Io;
use crate::{BLOCK_BYTES, FileName, JournalError, SegmentId, SegmentKind};

pub(super) struct Plan {
    pub(super) key: SegmentKey,
    pub(super) file: FileName,
    /// The manifest, or the header of the next segment, shows that whole frames were durable up to here.
    pub(super) known_end: u32,
    /// Whether frames after `known_end` count.
    pub(super) may_go_on: bool,
    /// Whether the log runs unbroken into this segment from the last log segment scanned.
    pub(super) follows_on: bool,
    /// If replay starts in this segment: the offset, and the checkpoint's index.
    pub(super) replay_start: Option<(u32, u64)>,
    previous: Option<(SegmentId, u32)>,
}

impl Plan {
    fn new(key: SegmentKey, file: FileName, header: Option<SegmentHeader>) -> Self {
        let previous = header.filter(|header| header.key == key).and_then(|header| header.previous);
        Self { key, file, known_end: 0, may_go_on: true, follows_on: false, replay_start: None, previous }
    }
}

pub(super) async fn from_manifest(io: &Io, manifest: &Manifest) -> Result<Vec<Plan>, JournalError> {
    let index = manifest.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.meta.index);
    let mut plans = Vec::new();
    for listed in &manifest.segments {
        let (key, file, start) = (listed.key, listed.file.name(), manifest.start);
        let header = Reader::new(io, file, manifest.geometry, BLOCK_BYTES).tolerant().segment_header().await?;
        plans.push(Plan {
            known_end: listed.end,
            may_go_on: key.kind == SegmentKind::Log && key.id >= start.segment,
            follows_on: key.id > start.segment,
            replay_start: (key.id == start.segment).then_some((start.offset, index)),
            ..Plan::new(key, file, header)
        });
    }
    Ok(link(plans, manifest.geometry))
}

/// Learns what each file holds from its header or, failing that, from its first intact frame.
pub(super) async fn from_files(
    io: &Io,
    directory: &Directory,
    identity: Identity,
    geometry: Geometry,
) -> Result<Vec<Plan>, JournalError> {
    let mut found = BTreeMap::new();
    for file in directory.slots().map(FileName::Segment) {
        let mut reader = Reader::new(io, file, geometry, geometry.segment_bytes).tolerant();
        let header = reader.segment_header().await?;
        if header.is_some_and(|header| header.identity != identity) {
            continue;
        }
        let mut key_and_boot = header.map(|header| (header.key, 0));
        for block in (BLOCK_BYTES..geometry.segment_bytes).step_by(BLOCK_BYTES as usize) {
            if let Some((frame, _)) = reader.any_frame_header(block).await?
                && header.is_none_or(|header| header.key == frame.key)
            {
                key_and_boot = Some((frame.key, frame.boot));
                break;
            }
        }
        // A number recurs only if no manifest ever listed its earlier use.
        if let Some((key, boot)) = key_and_boot
            && found.get(&key.id).is_none_or(|(other_boot, _)| *other_boot < boot)
        {
            found.insert(key.id, (boot, Plan::new(key, file, header)));
        }
    }
    Ok(link(found.into_values().map(|(_, plan)| plan).collect(), geometry))
}

/// Applies what each segment's header says about the one before it.
fn link(mut plans: Vec<Plan>, geometry: Geometry) -> Vec<Plan> {
    for at in 0..plans.len() {
        // Even without a header: if no number is skipped since the last log segment, none lay between them.
        let last_log = plans[..at].iter().rposition(|plan| plan.key.kind == SegmentKind::Log);
        plans[at].follows_on |=
            last_log.is_some_and(|last| plans[at].key.id.0 - plans[last].key.id.0 == (at - last) as u64);
        let Some((id, end)) = plans[at].previous else { continue };
        let Ok(before) = plans.binary_search_by_key(&id, |plan| plan.key.id) else { continue };
        plans[at].follows_on = true;
        if plans[before].may_go_on && end <= geometry.segment_bytes && end.is_multiple_of(BLOCK_BYTES) {
            plans[before].known_end = plans[before].known_end.max(end);
        }
    }
    plans
}
