//! Works out what a damaged directory can keep, and puts a sound one in its place.

use std::path::{Path, PathBuf};

use tickspool_core::PartitionId;
use tickspool_core::offline::{KnownNames, QueueOutcome, Rebuild, SurvivingRecords, plan_salvage};

use crate::directory::{Access, check_not_mid_salvage, lock_stopped, new_lone_member};
use crate::error::{About, DirectoryError};
use crate::files::Files;
use crate::finding::Finding;
use crate::inspect::{Inspection, Inspector};
use crate::scan::{self, FirstPass};
use crate::swap;
use crate::writer::JournalWriter;

/// What a directory turns out to need.
pub enum Salvage {
    /// Nothing. It has not been changed.
    Sound {
        /// Whether it is one of several replicas.
        is_replica: bool,
        /// Its partitions that are [without data](crate::PartitionSummary::lacks_data).
        without_data: Vec<PartitionId>,
    },
    /// An earlier salvage was cut short at its last step, which has now been done. The original is in this folder.
    Resumed(PathBuf),
    /// It is damaged or is to be detached, and has not been changed yet.
    Needed(Box<Plan>),
}

/// What a salvage would keep and lose. It holds the directory's lock.
pub struct Plan {
    /// What is wrong.
    pub damage: Vec<Finding>,
    /// What becomes of each queue.
    pub queues: Vec<QueueOutcome>,
    /// The partitions that have lost records other than messages, such as confirms.
    pub lacking_records: Vec<PartitionId>,
    /// Whether the number of partitions had to be worked out, because the member file is lost.
    pub is_member_deduced: bool,
    /// Whether it is one of several replicas, and will be a lone member.
    pub is_replica: bool,
    /// Its partitions that are [without data](crate::PartitionSummary::lacks_data).
    pub without_data: Vec<PartitionId>,
    inspector: Inspector,
    partitions: Vec<(FirstPass, Rebuild)>,
}

impl Salvage {
    /// Locks and examines a directory. It changes nothing, except that with `may_resume` it finishes an earlier salvage.
    /// With `detaches`, a replica needs a salvage even if it is sound.
    ///
    /// # Errors
    /// The directory is in use, cannot be opened, mixes files of two directories, or was written by a later release. Or
    /// it is to be detached, and holds nothing.
    pub fn examine(path: &Path, may_resume: bool, detaches: bool) -> Result<Self, DirectoryError> {
        let lock = lock_stopped(path, Access::Sole)?;
        if let Err(unfinished) = check_not_mid_salvage(path) {
            return if may_resume { swap::finish(path).about(path).map(Self::Resumed) } else { Err(unfinished) };
        }
        let inspector = Inspector::with_lock(path, lock)?;
        let Inspection { damage, is_replica, partitions, .. } = inspector.verify()?;
        let without_data = Vec::from_iter(partitions.iter().filter(|it| it.lacks_data).map(|it| it.id));
        if damage.is_empty() && !(detaches && is_replica) {
            Ok(Self::Sound { is_replica, without_data })
        } else if damage.is_empty() && without_data.len() == partitions.len() {
            Err(DirectoryError::NoData(path.to_owned()))
        } else {
            Ok(Self::Needed(Box::new(Plan::new(inspector, damage, is_replica, without_data)?)))
        }
    }
}

impl Plan {
    fn new(
        inspector: Inspector,
        damage: Vec<Finding>,
        is_replica: bool,
        without_data: Vec<PartitionId>,
    ) -> Result<Self, DirectoryError> {
        let (member, mut known) = (&inspector.member, KnownNames::default());
        let is_member_deduced = inspector.is_member_deduced();
        let files = |partition: usize| Files::new(&inspector.path, PartitionId(partition as u16));
        // The catalog's partition comes last: if it has lost a domain, the others have made that known by then.
        let partitions = (0..member.partition_count as usize).rev();
        let mut first_passes =
            partitions.map(|id| scan::first_pass(&files(id), member, &mut known)).collect::<Result<Vec<_>, _>>()?;
        first_passes.reverse();
        // The last folders may be gone along with the file that counted them.
        while is_member_deduced && first_passes.len() < known.partition_count() as usize {
            first_passes.push(scan::first_pass(&files(first_passes.len()), member, &mut known)?);
        }
        let second_pass = |(id, first_pass)| scan::second_pass(&files(id), member, &known, first_pass);
        let mut records = first_passes.iter_mut().enumerate().map(second_pass).collect::<Result<Vec<_>, _>>()?;
        let lacking = (0..).map(PartitionId).zip(&records).filter(|(_, records)| records.lacks_records());
        let lacking_records = lacking.map(|(id, _)| id).collect();
        let is_replica = is_replica || first_passes.iter().any(|first_pass| first_pass.names_peers);
        if is_replica {
            // The cluster's log may have gone on without it, so the sequence numbers that follow may have been used.
            records.iter_mut().for_each(SurvivingRecords::note_hole);
        }
        let folders = Vec::from_iter((0..first_passes.len()).map(files));
        let read = |PartitionId(id), place, length| {
            first_passes[usize::from(id)].read(&folders[usize::from(id)], place, length)
        };
        let (rebuilds, queues) = plan_salvage(&known, records, read).map_err(|(PartitionId(id), cause)| {
            DirectoryError::ChangedWhileRead { directory: folders[usize::from(id)].path().to_owned(), cause }
        })?;
        let partitions = first_passes.into_iter().zip(rebuilds).collect();
        Ok(Self { damage, queues, lacking_records, is_member_deduced, is_replica, without_data, inspector, partitions })
    }

    /// The folder that the damaged original will be in.
    pub fn original_folder(&self) -> PathBuf {
        swap::original_folder(&self.inspector.path)
    }

    /// Writes the new directory and puts it in place. `reports` are files to leave with the original, by name.
    ///
    /// # Errors
    /// The disk is full or failing. Nothing is lost by that, and the salvage can be run again.
    pub fn carry_out(self, reports: &[(&str, &str)]) -> Result<(), DirectoryError> {
        let path = &self.inspector.path;
        // With a new identity, no file of the original can pass for one of the new directory's, and a replica leaves
        // the cluster whose log it no longer has.
        let member = new_lone_member(self.partitions.len() as u32, self.inspector.member.segment_bytes)?;
        let draft = swap::Draft::begin(path).about(path)?;
        for (partition, (first_pass, mut rebuild)) in (0..).map(PartitionId).zip(self.partitions) {
            let (from, to) = (Files::new(path, partition), Files::new(&draft.new_directory(), partition));
            let mut writer = JournalWriter::new(to, &member, first_pass.term + 1, rebuild.time().0)?;
            let read = |place, length| first_pass.read(&from, place, length);
            let changed = |cause| DirectoryError::ChangedWhileRead { directory: from.path().to_owned(), cause };
            while let Some(entry) = rebuild.next_entry(read).map_err(changed)? {
                rebuild.appended(&entry, writer.append(entry.clone())?);
            }
            writer.finish(&rebuild.finish())?;
        }
        draft.commit(&member, reports).and_then(|()| swap::finish(path)).map(drop).about(path)
    }
}
