//! An operator who takes backups during the storm, restores each that completes, and has the ledger check it.

use tickspool_core::offline::{Restore, StoredMessage, reconcile};
use tickspool_core::{BatchAddress, PartitionId, Place, Store};
use tickspool_wire::Transcoder;
use tickspool_wire::admin::{Answer, Command};

use crate::checks::feed::{FeedLedger, RestoredFeed};
use crate::checks::{BackedUp, Ledger};
use crate::env::{Env, MILLISECOND, NEVER};
use crate::member::{CommandState, Member};
use crate::plan::{Plan, feed_uri, uri};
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

    pub(crate) fn step(
        &mut self,
        plan: &Plan,
        env: &mut Env,
        members: &mut [Member],
        (ledger, feeds): (&Ledger, Option<&mut FeedLedger>),
    ) {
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
            let partitions = restore(&attempt.files);
            let messages = pending_in(&partitions, plan);
            env.tally.add(Count::BackedUpMessages, messages.len() as u64);
            ledger.check_backup(attempt.began_at, &messages);
            if let Some(feeds) = feeds {
                feeds_in(&partitions, plan).into_iter().for_each(|feed| feeds.restored(attempt.began_at, feed, env));
            }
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

/// The store and the journal of each partition of a broker that is restored from these files.
fn restore(files: &[Vec<u8>]) -> Vec<(Store, Vec<u8>)> {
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
    stores.into_iter().zip(journals).collect()
}

fn read(journal: &[u8], address: BatchAddress) -> &[u8] {
    &journal[address.place.0 as usize..][..address.length as usize]
}

fn payload_of(stored: &StoredMessage<'_>) -> Vec<u8> {
    let mut transcoder = Transcoder::new();
    let (format, data) = transcoder.expand(stored.message.format, stored.message.data).expect("it expands");
    data[tickspool_wire::Properties::parse(data, format.style).expect("they were checked").area_len()..].to_vec()
}

fn feeds_in(partitions: &[(Store, Vec<u8>)], plan: &Plan) -> Vec<RestoredFeed> {
    let (mut feeds, contents) = (Vec::new(), |stored: StoredMessage<'_>| (stored.sequence.0, payload_of(&stored)));
    for (store, journal) in partitions {
        for summary in store.summaries().into_iter().filter(|summary| summary.is_journaled) {
            let Some(feed) = (0..plan.feeds.len()).find(|&feed| feed_uri(feed) == summary.uri) else { continue };
            let mut retained = Vec::new();
            for (address, _) in store.retained_of(summary.id) {
                let batches = address.extract(&read(journal, address).to_vec().into()).expect("none is missing");
                retained.extend(store.messages_in(address, &batches).expect("they are intact").map(contents));
            }
            let values = store.last_values_of(summary.id).into_iter().map(contents).collect();
            feeds.push(RestoredFeed { feed, next: summary.next.0, retained, values });
        }
    }
    feeds
}

fn pending_in(partitions: &[(Store, Vec<u8>)], plan: &Plan) -> Vec<BackedUp> {
    let mut messages = Vec::new();
    for (store, journal) in partitions {
        for summary in store.summaries() {
            assert!(!summary.uri.contains("/partition-"), "the catalog of a backup lacks {}", summary.uri);
            let Some(queue) = (0..plan.queues.len()).find(|&queue| uri(queue) == summary.uri) else { continue };
            let apps = plan.queues[queue].settings().apps;
            for (address, _) in store.batches_of(summary.id) {
                for stored in store.messages_in(address, read(journal, address)).expect("a restored batch is intact") {
                    let slots = stored.pending().filter_map(|(name, _)| apps.iter().position(|app| app.name == name));
                    let pending_for = slots.map(|slot| 1 << slot).sum();
                    messages.push(BackedUp { queue, payload: payload_of(&stored), pending_for });
                }
            }
        }
    }
    messages
}
