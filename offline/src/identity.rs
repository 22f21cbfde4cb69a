//! Finds out whose directory this is: from the member file or, if that is lost, from the files that repeat it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use tickspool_core::PartitionId;
use tickspool_journal::{BLOCK_BYTES, FileName, FormatError, JournalError, MemberFile, identify};
use tickspool_shard::runtime::list_files;

use crate::directory::{MEMBER, new_lone_member, partitions_in};
use crate::error::{About, DirectoryError};
use crate::files::{Files, MANIFEST_BYTES_MAX};
use crate::finding::Finding;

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
            let (incarnation, stated_size) = read_identity(&files, name)?.unzip();
            if let Some(incarnation) = incarnation {
                *incarnations.entry(incarnation).or_default() += 1;
            }
            let is_segment = matches!(name, FileName::Segment(_));
            if let Some(size) = if is_segment { u32::try_from(size).ok() } else { stated_size.flatten() } {
                *sizes.entry(size).or_default() += 1;
            }
        }
    }
    sizes.retain(|&size, _| {
        size.is_multiple_of(SEGMENT_BYTES_MIN) && (SEGMENT_BYTES_MIN..=SEGMENT_BYTES_MAX).contains(&size)
    });
    let member = new_lone_member(u32::from(last.0) + 1, commonest(sizes).unwrap_or(SEGMENT_BYTES_MIN))?;
    Ok(MemberFile { incarnation: commonest(incarnations).unwrap_or_default(), ..member })
}

/// Refuses a partition of which any file was written by a later release, however damaged the others are.
pub(crate) fn check_versions(directory: &Path, partition: PartitionId) -> Result<(), DirectoryError> {
    let files = Files::new(directory, partition);
    match list_files(files.path()) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        names => names.about(files.path())?.into_iter().try_for_each(|(name, _)| read_identity(&files, name).map(drop)),
    }
}

/// What [`identify`] makes of a file.
fn read_identity(files: &Files, name: FileName) -> Result<Option<(u128, Option<u32>)>, DirectoryError> {
    let length = if let FileName::Segment(_) = name { BLOCK_BYTES as usize } else { MANIFEST_BYTES_MAX };
    let bytes = match files.read(name, 0, length) {
        Ok(bytes) => bytes,
        Err(error) if error.raw_os_error() == Some(libc::EIO) => files.read_around_faults(name, 0, length),
        // A file that we may not read is not damaged, and must not be given up for lost.
        Err(error) => return Err(error).about(&files.path().join(name.to_string())),
    };
    identify(name, &bytes).map_err(|error| files.error(JournalError::Unsupported { file: name, error }))
}

/// The largest of the values with the most votes: a file is more often cut short than made longer.
fn commonest<T: Ord>(votes: BTreeMap<T, u32>) -> Option<T> {
    votes.into_iter().rev().min_by_key(|&(_, count)| Reverse(count)).map(|(value, _)| value)
}
