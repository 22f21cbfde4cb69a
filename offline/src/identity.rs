//! Finds out whose directory this is: from the member file or, if that is lost, from the files that repeat it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use tickspool_core::PartitionId;
use tickspool_journal::{FileName, FormatError, JournalError, MemberFile};

use crate::Finding;
use crate::directory::{MEMBER, partitions_in};
use crate::error::{About, DirectoryError};
use crate::files::Files;
use tickspool_shard::runtime::list_files;
use tickspool_shard::runtime::random;

// Offsets from `docs/format.md`. The journal reads no file without the member's identity, which may be what is lost.
const CHECKSUM_AT: usize = 8;
const LENGTH_AT: usize = 12;
const VERSION_AT: usize = 16;
const FEATURES_AT: usize = 20;
const BODY_AT: usize = 24;
const MANIFEST_SEGMENT_BYTES_AT: usize = 44;

/// The most that a manifest takes.
const ENVELOPE_BYTES_MAX: usize = 2 << 20;
const SEGMENT_BYTES_MIN: u32 = 1 << 20;
const SEGMENT_BYTES_MAX: u32 = 128 << 20;

/// The member file. If it is damaged or missing: one that fits the partitions, and what is wrong.
pub(crate) fn member(directory: &Path) -> Result<(MemberFile, Option<Finding>), DirectoryError> {
    let path = directory.join(MEMBER);
    let cause = match fs::read(&path).map(|bytes| MemberFile::decode(&bytes)) {
        Ok(Ok(member)) => return Ok((member, None)),
        Ok(Err(cause @ (FormatError::Magic | FormatError::Damaged))) => cause.to_string(),
        Ok(Err(cause)) => return Err(DirectoryError::Member { path, cause }),
        Err(error) if error.kind() == ErrorKind::NotFound => "the file is missing".to_owned(),
        Err(error) if error.raw_os_error() == Some(libc::EIO) => error.to_string(),
        Err(error) => return Err(error).about(&path),
    };
    Ok((deduce(directory)?, Some(Finding { file: MEMBER.into(), offset: 0, cause })))
}

fn deduce(directory: &Path) -> Result<MemberFile, DirectoryError> {
    let partitions = partitions_in(directory).about(directory)?;
    let Some(last) = partitions.last() else { return Err(DirectoryError::NotDataDirectory(directory.to_owned())) };
    let (mut incarnations, mut sizes) = (BTreeMap::<_, u32>::new(), BTreeMap::<_, u32>::new());
    for files in partitions.iter().map(|&partition| Files::new(directory, partition)) {
        for (name, size) in list_files(files.path()).about(files.path())? {
            let is_segment = matches!(name, FileName::Segment(_));
            // Both kinds of file have the incarnation after the envelope, and a manifest has the segment size.
            let bytes = read_envelope(&files, name)?.unwrap_or_default();
            if let Some(incarnation) = field(&bytes, BODY_AT).map(u128::from_le_bytes) {
                *incarnations.entry(incarnation).or_default() += 1;
            }
            let stated = field(&bytes, MANIFEST_SEGMENT_BYTES_AT).map(u32::from_le_bytes);
            if let Some(size) = if is_segment { u32::try_from(size).ok() } else { stated } {
                *sizes.entry(size).or_default() += 1;
            }
        }
    }
    sizes.retain(|&size, _| {
        size.is_multiple_of(SEGMENT_BYTES_MIN) && (SEGMENT_BYTES_MIN..=SEGMENT_BYTES_MAX).contains(&size)
    });
    Ok(MemberFile {
        cluster_id: random().map_err(DirectoryError::Random)?,
        member_id: 1,
        incarnation: commonest(incarnations).unwrap_or_default(),
        partition_count: u32::from(last.0) + 1,
        segment_bytes: commonest(sizes).unwrap_or(SEGMENT_BYTES_MIN),
        formatted: true,
    })
}

/// Refuses a partition of which any file was written by a later release, however damaged the others are.
pub(crate) fn check_versions(directory: &Path, partition: PartitionId) -> Result<(), DirectoryError> {
    let files = Files::new(directory, partition);
    match list_files(files.path()) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        names => names.about(files.path())?.into_iter().try_for_each(|(name, _)| read_envelope(&files, name).map(drop)),
    }
}

/// The intact envelope that a file starts with, and its body.
fn read_envelope(files: &Files, name: FileName) -> Result<Option<Vec<u8>>, DirectoryError> {
    let start = match files.read(name, 0, BODY_AT) {
        // A file that we may not read is not damaged, and must not be given up for lost.
        Err(error) if error.raw_os_error() != Some(libc::EIO) => {
            return Err(error).about(&files.path().join(name.to_string()));
        }
        start => start.unwrap_or_default(),
    };
    let length = field(&start, LENGTH_AT).map_or(0, u32::from_le_bytes) as usize;
    if !start.starts_with(b"TSPL") || !(BODY_AT..=ENVELOPE_BYTES_MAX).contains(&length) {
        return Ok(None);
    }
    let bytes = files.read_around_faults(name, 0, length);
    let word = |offset| field(&bytes, offset).map_or(0, u32::from_le_bytes);
    let newest_version = if matches!(name, FileName::Segment(_)) { 1 } else { 2 };
    let error = match (word(VERSION_AT), word(FEATURES_AT)) {
        _ if word(CHECKSUM_AT) != tickspool_wire::crc32c(&bytes[LENGTH_AT..]) => return Ok(None),
        (0, _) => return Ok(None),
        (version, _) if version > newest_version => FormatError::NewerVersion(version),
        (_, 0) => return Ok(Some(bytes)),
        (_, features) => FormatError::UnknownFeatures(features),
    };
    Err(files.error(JournalError::Unsupported { file: name, error }))
}

pub(crate) fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

/// The largest of the values with the most votes: a file is more often cut short than made longer.
fn commonest<T: Ord>(votes: BTreeMap<T, u32>) -> Option<T> {
    votes.into_iter().rev().min_by_key(|&(_, count)| Reverse(count)).map(|(value, _)| value)
}
