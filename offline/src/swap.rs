//! Exchanges the damaged files for the new ones, so that a crash at any point loses neither.
//!
//! The data directory may be a mount point, so all of it happens inside. One working folder holds the new files, under
//! `new/`, and takes in the old ones. Its name says how far things have come:
//!
//! | Name | State | If the salvage stops here |
//! |---|---|---|
//! | `salvage-draft` | the new files are being written | the original is as it was; the next salvage starts afresh |
//! | `salvage-moving-out` | they are durable, and the old ones are moving in here | only a salvage runs, and goes on |
//! | `salvage-moving-in` | the new ones are moving to their places | likewise |
//! | `damaged-N` | done | |

use std::path::{Path, PathBuf};
use std::{fs, io};

use tickspool_journal::MemberFile;

use crate::directory::{MEMBER, MOVING_IN, MOVING_OUT, partition_path, partitions_in};
use crate::durable::{make_folder, rename, sync_tree, unless_missing, write_durably};

const DRAFT: &str = "salvage-draft";
const NEW: &str = "new";

/// The working folder until it is committed. Dropping it gives its space back.
pub(crate) struct Draft {
    directory: PathBuf,
    path: PathBuf,
}

impl Draft {
    pub(crate) fn begin(directory: &Path) -> io::Result<Self> {
        let draft = Self { directory: directory.to_owned(), path: directory.join(DRAFT) };
        unless_missing(fs::remove_dir_all(&draft.path))?;
        make_folder(&draft.new_directory())?;
        Ok(draft)
    }

    pub(crate) fn new_directory(&self) -> PathBuf {
        self.path.join(NEW)
    }

    pub(crate) fn commit(self, member: &MemberFile, reports: &[(&str, &str)]) -> io::Result<()> {
        write_durably(&self.new_directory().join(MEMBER), &member.encode())?;
        reports.iter().try_for_each(|(name, text)| fs::write(self.path.join(name), text))?;
        sync_tree(&self.path, &self.directory.metadata()?)?;
        rename(&self.path, &self.directory.join(MOVING_OUT))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // After a commit there is nothing by this name. Whatever a failure leaves, the next salvage removes.
        let _ = fs::remove_dir_all(&self.path);
    }
}

/// Takes a committed draft through the remaining steps. Returns the folder that holds the original.
pub(crate) fn finish(directory: &Path) -> io::Result<PathBuf> {
    let (moving_out, moving_in) = (directory.join(MOVING_OUT), directory.join(MOVING_IN));
    if moving_out.exists() {
        move_data(directory, &moving_out)?;
        rename(&moving_out, &moving_in)?;
    }
    let new = moving_in.join(NEW);
    if new.exists() {
        move_data(&new, directory)?;
        fs::remove_dir(&new)?;
    }
    let original = original_folder(directory);
    rename(&moving_in, &original)?;
    Ok(original)
}

pub(crate) fn original_folder(directory: &Path) -> PathBuf {
    let mut names = (1u64..).map(|number| directory.join(format!("damaged-{number}")));
    names.find(|path| !path.exists()).expect("some number is free")
}

/// Moves whatever is still there of the member file and the partitions.
fn move_data(from: &Path, to: &Path) -> io::Result<()> {
    for partition in partitions_in(from)? {
        rename(&partition_path(from, partition), &partition_path(to, partition))?;
    }
    unless_missing(rename(&from.join(MEMBER), &to.join(MEMBER)))
}
