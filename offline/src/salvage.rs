//! Works out what a damaged directory can keep, and puts a sound one in its place.

use std::path::{Path, PathBuf};

use tickspool_core::PartitionId;
use tickspool_core::offline::{QueueFate, Rebuild, Remains, Survey, reckon};
use tickspool_journal::MemberFile;

use crate::directory::{Access, check_not_mid_salvage, lock_stopped};
use crate::error::{About, DirectoryError};
use crate::files::Files;
use crate::gather::{self, Outline};
use crate::{Finding, Inspection, Inspector, rewrite, swap};
use tickspool_shard::runtime::random;

/// What a directory turns out to need.
pub enum Salvage {
    /// Nothing. It has not been changed.
    Sound {
        /// Whether it is one of several replicas.
        is_replica: bool,
        /// Its partitions that are [hollow](crate::PartitionSummary::is_hollow).
        hollow: Vec<PartitionId>,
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
    pub queues: Vec<QueueFate>,
    /// The partitions that have lost records other than messages, such as confirms.
    pub lacking_records: Vec<PartitionId>,
    /// Whether the number of partitions had to be worked out, because the member file is lost.
    pub is_member_deduced: bool,
    /// Whether it is one of several replicas, and will be a lone member.
    pub is_replica: bool,
    /// Its partitions that are [hollow](crate::PartitionSummary::is_hollow).
    pub hollow: Vec<PartitionId>,
    inspector: Inspector,
    partitions: Vec<(Outline, Rebuild)>,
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
        let hollow = Vec::from_iter(partitions.iter().filter(|it| it.is_hollow).map(|it| it.id));
        if damage.is_empty() && !(detaches && is_replica) {
            Ok(Self::Sound { is_replica, hollow })
        } else if damage.is_empty() && hollow.len() == partitions.len() {
            Err(DirectoryError::Hollow(path.to_owned()))
        } else {
            Ok(Self::Needed(Box::new(Plan::new(inspector, damage, is_replica, hollow)?)))
        }
    }
}

impl Plan {
    fn new(
        inspector: Inspector,
        damage: Vec<Finding>,
        is_replica: bool,
        hollow: Vec<PartitionId>,
    ) -> Result<Self, DirectoryError> {
        let (member, mut survey) = (&inspector.member, Survey::default());
        let is_member_deduced = inspector.is_member_deduced();
        let files = |partition: usize| Files::new(&inspector.path, PartitionId(partition as u16));
        // The catalog's partition comes last: if it has lost a domain, the others have made that known by then.
        let partitions = (0..member.partition_count as usize).rev();
        let mut outlines =
            partitions.map(|id| gather::outline(&files(id), member, &mut survey)).collect::<Result<Vec<_>, _>>()?;
        outlines.reverse();
        // The last folders may be gone along with the file that counted them.
        while is_member_deduced && outlines.len() < survey.partition_count() as usize {
            outlines.push(gather::outline(&files(outlines.len()), member, &mut survey)?);
        }
        let gather = |(id, outline)| gather::remains(&files(id), member, &survey, outline);
        let mut remains = outlines.iter_mut().enumerate().map(gather).collect::<Result<Vec<_>, _>>()?;
        let lacking = (0..).map(PartitionId).zip(&remains).filter(|(_, remains)| remains.lacks_records());
        let lacking_records = lacking.map(|(id, _)| id).collect();
        let is_replica = is_replica || outlines.iter().any(|outline| outline.names_peers);
        if is_replica {
            // The cluster's log may have gone on without it, so the sequence numbers that follow may have been used.
            remains.iter_mut().for_each(Remains::note_hole);
        }
        let (rebuilds, queues) = reckon(&survey, remains);
        let partitions = outlines.into_iter().zip(rebuilds).collect();
        Ok(Self { damage, queues, lacking_records, is_member_deduced, is_replica, hollow, inspector, partitions })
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
        // With an incarnation of its own, no file of the original can ever pass for one of the new directory's.
        let (incarnation, partition_count) = (random().map_err(DirectoryError::Random)?, self.partitions.len() as u32);
        // Its log is no longer the cluster's either, so what was a replica becomes a lone member.
        let member = MemberFile {
            incarnation,
            partition_count,
            cluster_id: random().map_err(DirectoryError::Random)?,
            member_id: 1,
            ..self.inspector.member
        };
        let draft = swap::Draft::begin(path).about(path)?;
        for (partition, (outline, rebuild)) in (0..).map(PartitionId).zip(self.partitions) {
            let (from, to) = (Files::new(path, partition), Files::new(&draft.new_directory(), partition));
            rewrite::rewrite(&from, &outline, rebuild, &to, &member)?;
        }
        draft.commit(&member, reports).and_then(|()| swap::finish(path)).map(drop).about(path)
    }
}
