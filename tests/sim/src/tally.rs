//! Counts what happened, so that a simulator which has stopped reaching the hard cases is noticed.

use std::collections::BTreeMap;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Count {
    Steps,
    Acks,
    AckedBytes,
    NacksForQuota,
    NacksForSpace,
    NacksForHistory,
    /// Resent posts that a trimmed history could not tell from repeats.
    TooOldToJudge,
    /// Posts of the named producer that it learnt of only from the broker's progress.
    StoredUnheard,
    Deliveries,
    Redeliveries,
    DeadLetters,
    SealedConfirms,
    /// Posts whose result nobody learnt, and which turned out not to be stored.
    DroppedUnacked,
    QuotaProbes,
    PowerCuts,
    CutsInRecovery,
    CutsInCheckpoint,
    CutsInPublication,
    CutsInCompaction,
    /// Power cuts while several of one log's writes were in flight.
    CutsInOverlappingWrites,
    /// Writes of a log that completed ahead of an earlier one.
    ReorderedWrites,
    Kills,
    CleanStops,
    StopsForDiskError,
    StopsForDamage,
    FlippedBits,
    CutFiles,
    Leftovers,
    ShardCountChanges,
    LostConnections,
    PeerConnections,
    Splits,
    OneWayBlocks,
    Pauses,
    Wipes,
    RebuildsForDamage,
    AlteredBytes,
    OldCopies,
    /// Old copies that were put back while no running member could know.
    UnwitnessedCopies,
    RebuildsForDistrust,
    StartsWithWrongClock,
    Removals,
    /// A queue could not be made, because the journal was full.
    RefusedOpens,
    /// A node's learner was dropped because the directory that votes was heard from again.
    DroppedLearners,
    /// A message that was delivered, lost with its leader and then resent.
    StoredAnew,
    Backups,
    FailedBackups,
    BackedUpMessages,
    BudgetsRaised,
    /// Admin commands whose outcome the operator never learnt.
    CommandsInDoubt,
    /// Changes that could lose messages, and had no consent.
    ChangesRefused,
    AppsRemoved,
    AliasChanges,
    NamesRemoved,
    UserPosts,
    /// Posts of a user who lacked the right, which were not taken.
    RevokedPosts,
    /// The operator's messages that had to be there at the end.
    BacklogsChecked,
    KeyedDeliveries,
    /// A key's message went to another worker than the one before it.
    KeyHandovers,
    JoinsWhileKeysAreHeld,
    LeavesHoldingKeys,
    /// A message that had failed came again after later ones of its key had gone out.
    RetriesBehindLater,
    /// A message that was posted just behind the REJECT of an earlier one of its key.
    PostsBehindReject,
    /// A worker was sent again what it still held.
    KeysKeptUnderNewLeader,
    FiltersRefused,
    FeedDeliveries,
    /// Open readers of feeds that lost a connection.
    ReadersResumed,
    /// A reader was given a message of a new epoch right after one of an older.
    ReadsAcrossEpochs,
    ReplaysEnded,
    StartsNotKept,
    /// Starts at a message that the feed had lost in a crash.
    StartsUnknown,
    LossesTold,
    Rewinds,
    /// A reader missed retained messages, and this was the first cause that could explain it.
    DroppedForBytes,
    DroppedForAge,
    DroppedForRoom,
    /// Snapshots, and readers' views at the end, that were held against a log which was known in full.
    SnapshotsChecked,
    ViewsChecked,
    SnapshotsRepeated,
    KeysLeft,
    KeysDeleted,
    /// Messages that a conflating reader was spared for a newer one.
    ValuesConflated,
    FeedPurges,
    RetainedInBackups,
    ValuesInBackups,
    Checkpoints,
    CompactionWrites,
    RecycledSegments,
    ReadBacks,
    /// A line of the broker's log, by its code.
    Notice(tickspool_core::Code),
}

/// How often each thing of interest happened.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tally(BTreeMap<Count, u64>);

impl Tally {
    pub(crate) fn add(&mut self, count: Count, amount: u64) {
        *self.0.entry(count).or_default() += amount;
    }

    pub(crate) fn note(&mut self, count: Count) {
        self.add(count, 1);
    }

    pub(crate) fn get(&self, count: Count) -> u64 {
        self.0.get(&count).copied().unwrap_or(0)
    }

    pub(crate) fn absorb(&mut self, other: &Self) {
        other.0.iter().for_each(|(&count, &amount)| self.add(count, amount));
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(count, amount)| match count {
            Count::Notice(code) => writeln!(f, "{amount:>14}  {code}"),
            count => writeln!(f, "{amount:>14}  {count:?}"),
        })
    }
}
