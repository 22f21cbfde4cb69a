//! The seeds that `cargo test` runs.

use tickspool_core::Code;

use crate::tally::Count;
use crate::{Scenario, run_seed, run_seeds};

/// Each hard case must come up this often, or the seeds prove little about it.
const SIGHTINGS_MIN: u64 = 3;

/// What the operator's commands must meet, on one node and on three.
const OPERATOR_CASES: [Count; 8] = [
    Count::CommandsInDoubt,
    Count::ChangesRefused,
    Count::AppsRemoved,
    Count::AliasChanges,
    Count::NamesRemoved,
    Count::RevokedPosts,
    Count::BacklogsChecked,
    Count::Notice(Code::DomainChangeHeldBack),
];

/// What the keyed workers must meet, likewise.
const KEYED_CASES: [Count; 5] = [
    Count::KeyHandovers,
    Count::JoinsWhileKeysAreHeld,
    Count::LeavesHoldingKeys,
    Count::RetriesBehindLater,
    Count::PostsBehindReject,
];

/// What the readers of feeds must meet, on one node and on three.
const FEED_CASES: [Count; 17] = [
    Count::ReadersResumed,
    Count::ReadsAcrossEpochs,
    Count::ReplaysEnded,
    Count::StartsNotKept,
    Count::LossesTold,
    Count::DroppedForBytes,
    Count::DroppedForAge,
    Count::DroppedForRoom,
    Count::SnapshotsChecked,
    Count::ViewsChecked,
    Count::SnapshotsRepeated,
    Count::KeysLeft,
    Count::KeysDeleted,
    Count::ValuesConflated,
    Count::FeedPurges,
    Count::RetainedInBackups,
    Count::ValuesInBackups,
];

fn check_seeds(seeds: u64, members: usize, hard_cases: &[Count]) {
    check_scenarios(seeds, members, false, hard_cases);
}

fn check_scenarios(seeds: u64, members: usize, has_feeds: bool, hard_cases: &[Count]) {
    let summary = run_seeds(0..seeds, members, has_feeds, std::thread::available_parallelism().map_or(1, usize::from));
    let failures: Vec<_> = summary.failures.iter().map(ToString::to_string).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert_eq!(summary.passed, seeds);
    for &case in hard_cases {
        assert!(summary.tally.get(case) >= SIGHTINGS_MIN, "the seeds seldom reach {case:?}:\n{}", summary.tally);
    }
}

#[test]
fn a_lone_member_keeps_every_promise_in_every_hard_case() {
    let hard_cases = [
        Count::NacksForQuota,
        Count::NacksForSpace,
        Count::NacksForHistory,
        Count::StoredUnheard,
        Count::Redeliveries,
        Count::DeadLetters,
        Count::SealedConfirms,
        Count::DroppedUnacked,
        Count::QuotaProbes,
        Count::CutsInRecovery,
        Count::CutsInCheckpoint,
        Count::CutsInPublication,
        Count::CutsInCompaction,
        Count::CutsInOverlappingWrites,
        Count::ReorderedWrites,
        Count::Kills,
        Count::StopsForDiskError,
        Count::StopsForDamage,
        Count::CutFiles,
        Count::Leftovers,
        Count::ShardCountChanges,
        Count::RecycledSegments,
        Count::ReadBacks,
        Count::Backups,
        Count::FailedBackups,
        Count::Notice(Code::TornTail),
        Count::Notice(Code::StorageFreed),
    ];
    check_seeds(200, 1, &[&hard_cases[..], &OPERATOR_CASES, &KEYED_CASES].concat());
}

#[test]
fn three_members_keep_every_promise_in_every_hard_case() {
    let faults = [Count::Splits, Count::OneWayBlocks, Count::Pauses, Count::Wipes, Count::RebuildsForDamage];
    let notices =
        [Code::LeadLost, Code::RolledBack, Code::SnapshotSent, Code::Membership, Code::StorageFull].map(Count::Notice);
    let deceptions = [Count::Notice(Code::BadFrame), Count::RebuildsForDistrust, Count::Notice(Code::ClockSkew)];
    let repeats = [Count::NacksForHistory, Count::StoredUnheard, Count::Backups, Count::FailedBackups];
    let keyed = [&KEYED_CASES[..], &[Count::KeysKeptUnderNewLeader]].concat();
    check_seeds(60, 3, &[&faults[..], &notices, &deceptions, &repeats, &OPERATOR_CASES, &keyed].concat());
}

#[test]
fn five_members_keep_every_promise() {
    check_seeds(25, 5, &[Count::Splits, Count::Wipes, Count::Notice(Code::SnapshotSent)]);
}

#[test]
fn a_lone_member_keeps_every_promise_of_its_feeds() {
    let cases = [Count::Rewinds, Count::CutsInCheckpoint, Count::CompactionWrites, Count::Notice(Code::RetentionCut)];
    check_scenarios(60, 1, true, &[&cases[..], &FEED_CASES].concat());
}

#[test]
fn three_members_keep_every_promise_of_their_feeds() {
    let cases = [Count::Wipes, Count::Notice(Code::LeadLost), Count::Notice(Code::SnapshotSent)];
    check_scenarios(30, 3, true, &[&cases[..], &FEED_CASES].concat());
}

#[test]
fn a_seed_replays_exactly() {
    let scenario = |seed| Scenario { seed, members: [1, 1, 3, 5][seed as usize % 4], has_feeds: seed >= 9 };
    let run = move |seeds: Vec<u64>| {
        seeds.into_iter().map(|seed| run_seed(scenario(seed), false).unwrap()).collect::<Vec<_>>()
    };
    let first = run((0..12).collect());
    // On another thread and in another order, so that no address, hasher's key or earlier run is the same.
    let mut second = std::thread::spawn(move || run((0..12).rev().collect())).join().unwrap();
    second.reverse();
    assert_eq!(first, second);
    assert!(first.windows(2).all(|pair| pair[0].trace_hash != pair[1].trace_hash));
}
