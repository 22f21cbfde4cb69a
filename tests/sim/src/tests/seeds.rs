//! The seeds that `cargo test` runs.

use crate::tally::Count;
use crate::{run_seed, run_seeds};

const SEEDS: u64 = 300;
/// Each hard case must come up this often, or the seeds prove little about it.
const SIGHTINGS_MIN: u64 = 3;

#[test]
fn every_promise_holds_and_every_hard_case_is_reached() {
    let summary = run_seeds(0..SEEDS, std::thread::available_parallelism().map_or(1, usize::from));
    let failures: Vec<_> = summary.failures.iter().map(ToString::to_string).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert_eq!(summary.passed, SEEDS);

    let hard_cases = [
        Count::NacksForQuota,
        Count::NacksForSpace,
        Count::Redeliveries,
        Count::DeadLetters,
        Count::SealedConfirms,
        Count::DroppedUnacked,
        Count::QuotaProbes,
        Count::CutsInRecovery,
        Count::CutsInCheckpoint,
        Count::CutsInPublication,
        Count::CutsInCompaction,
        Count::Kills,
        Count::StopsForDiskError,
        Count::StopsForDamage,
        Count::CutFiles,
        Count::Leftovers,
        Count::ShardCountChanges,
        Count::RecycledSegments,
        Count::ReadBacks,
        Count::Notice("TORN_TAIL"),
        Count::Notice("STORAGE_FREED"),
    ];
    for case in hard_cases {
        assert!(summary.tally.get(case) >= SIGHTINGS_MIN, "the seeds seldom reach {case:?}:\n{}", summary.tally);
    }
}

#[test]
fn a_seed_replays_exactly() {
    let run = |seeds: Vec<u64>| seeds.into_iter().map(|seed| run_seed(seed, false).unwrap()).collect::<Vec<_>>();
    let first = run((0..12).collect());
    // On another thread and in another order, so that no address, hasher's key or earlier run is the same.
    let mut second = std::thread::spawn(move || run((0..12).rev().collect())).join().unwrap();
    second.reverse();
    assert_eq!(first, second);
    assert!(first.windows(2).all(|pair| pair[0].trace_hash != pair[1].trace_hash));
}
