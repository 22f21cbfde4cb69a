//! An operator who takes backups during the storm, restores each that completes, and has the ledger check it.

use tickspool_core::offline::{Restore, reconcile};
use tickspool_core::{PartitionId, Place, Store};
use tickspool_wire::Transcoder;
use tickspool_wire::admin::{Answer, Command};

use crate::checks::{BackedUp, Ledger};
use crate::env::{Env, MILLISECOND, NEVER};
use crate::member::{CommandState, Member};
use crate::plan::{Plan, uri};
use crate::tally::Count;

const POLL_NANOS: u64 = 2 * MILLISECOND;
/// It tries about this many times in a storm.
const ATTEMPTS: u64 = 3;

pub(crate) struct BackupOperator {
    due: u64,
    pause_max: u64,
    last_id: u64,
    attempt: Option<Attempt>,
}

struct Attempt {
    member: usize,
    began_at: u64,
    /// The number of the command that it waits for.
    command: u64,
    /// The bytes of the partitions that it has begun to read, in order.
    files: Vec<Vec<u8>>,
    partition_count: usize,
}

impl BackupOperator {
    /// Only odd seeds take backups, so that the others show the broker without any pinned segment.
    pub(crate) fn new(plan: &Plan) -> Self {
        let pause_max = 2 * plan.storm_length / ATTEMPTS + 1;
        Self { due: if plan.seed % 2 == 1 { pause_max / 4 } else { NEVER }, pause_max, last_id: 0, attempt: None }
    }

    pub(crate) fn due(&self) -> u64 {
        self.due
    }

    pub(crate) fn step(&mut self, plan: &Plan, env: &mut Env, members: &mut [Member], ledger: &Ledger) {
        let Some(attempt) = &mut self.attempt else { return self.begin(env, members) };
        let member = &mut members[attempt.member];
        // Now and then it is slow, so that checkpoints, compaction and faults overtake it.
        self.due = if env.one_in(16) { env.within(self.pause_max / 2 + 1) } else { env.now + POLL_NANOS };
        let is_complete = match member.command_state(attempt.command) {
            CommandState::Running => return,
            CommandState::Answered(Ok(answer)) => match attempt.take(answer, self.last_id) {
                Some(read) => return attempt.command = member.submit(read, env),
                None => true,
            },
            CommandState::Answered(Err(_)) | CommandState::Lost => false,
        };
        env.say(format_args!("backup {} is {}", self.last_id, if is_complete { "complete" } else { "given up" }));
        env.tally.note(if is_complete { Count::Backups } else { Count::FailedBackups });
        if is_complete {
            let messages = restore(&attempt.files, plan);
            env.tally.add(Count::BackedUpMessages, messages.len() as u64);
            ledger.check_backup(attempt.began_at, &messages);
        }
        member.submit(Command::EndBackup { id: self.last_id }, env);
        (self.attempt, self.due) = (None, env.within(self.pause_max));
    }

    fn begin(&mut self, env: &mut Env, members: &mut [Member]) {
        if !env.is_stormy {
            return self.due = env.now + self.pause_max.max(100 * MILLISECOND);
        }
        self.last_id += 1;
        let member = env.rng.usize(..members.len());
        env.say(format_args!("backup {} begins through node {}", self.last_id, member + 1));
        let command = members[member].submit(Command::BeginBackup { id: self.last_id }, env);
        self.attempt = Some(Attempt { member, began_at: env.now, command, files: Vec::new(), partition_count: 0 });
        self.due = env.now + POLL_NANOS;
    }
}

impl Attempt {
    /// Returns the next read, unless the backup is complete.
    fn take(&mut self, answer: Answer, id: u64) -> Option<Command> {
        let is_file_complete = match answer {
            Answer::BackupBegun(frozen) => {
                self.partition_count = frozen.len();
                true
            }
            Answer::BackupChunk(chunk) => {
                let file = self.files.last_mut().expect("a read has its file");
                file.extend_from_slice(&chunk.data.0);
                assert!(
                    !chunk.is_last || tickspool_wire::crc32c(file) == chunk.checksum,
                    "a backup fails its checksum"
                );
                chunk.is_last
            }
            other => panic!("a backup was answered {other:?}"),
        };
        if is_file_complete {
            if self.files.len() == self.partition_count {
                return None;
            }
            self.files.push(Vec::new());
        }
        let (partition, offset) = (PartitionId(self.files.len() as u16 - 1), self.files.last()?.len() as u64);
        Some(Command::ReadBackup { id, partition, offset })
    }
}

/// What a broker would hold in the plan's queues, if it were restored from these files.
fn restore(files: &[Vec<u8>], plan: &Plan) -> Vec<BackedUp> {
    let restore_partition = |file: &Vec<u8>| {
        // No batch may lie at place 0.
        let (mut restore, mut journal) = (Restore::new(u64::MAX), vec![0]);
        restore.feed(file);
        while let Some((address, batch)) = restore.next_batch().expect("a backup can be read") {
            restore.appended(address, &batch, Place(journal.len() as u64));
            journal.extend_from_slice(&batch);
        }
        (restore.finish().expect("a backup is whole"), journal)
    };
    let (mut stores, journals): (Vec<Store>, Vec<_>) = files.iter().map(restore_partition).unzip();
    reconcile(&mut stores);
    let (mut messages, mut transcoder) = (Vec::new(), Transcoder::new());
    for (store, journal) in stores.iter().zip(&journals) {
        for summary in store.summaries() {
            assert!(!summary.uri.contains("/partition-"), "the catalog of a backup lacks {}", summary.uri);
            let Some(queue) = (0..plan.queues.len()).find(|&queue| uri(queue) == summary.uri) else { continue };
            let apps = plan.queues[queue].settings().apps;
            for (address, _) in store.batches_of(summary.id) {
                let batch = &journal[address.place.0 as usize..][..address.length as usize];
                for stored in store.messages_in(address, batch).expect("a restored batch is intact") {
                    let (format, data) =
                        transcoder.expand(stored.message.format, stored.message.data).expect("it expands");
                    let properties = tickspool_wire::Properties::parse(data, format.style).expect("they were checked");
                    let slots = stored.pending().filter_map(|(name, _)| apps.iter().position(|app| app.name == name));
                    let pending_for = slots.map(|slot| 1 << slot).sum();
                    messages.push(BackedUp { queue, payload: data[properties.area_len()..].to_vec(), pending_for });
                }
            }
        }
    }
    messages
}
