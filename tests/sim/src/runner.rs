//! Runs seeds, and says how to replay one that fails.

use std::cell::Cell;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, Once};

use crate::plan::Plan;
use crate::tally::Tally;
use crate::world::World;

/// One bug fails many seeds, and a few are enough to work from.
const FAILURES_MAX: usize = 20;

thread_local! {
    static RUNNING: Cell<Option<Scenario>> = const { Cell::new(None) };
}

/// All that decides a run.
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    /// The source of every choice.
    pub seed: u64,
    /// 1 for a lone broker, or the size of the cluster.
    pub members: usize,
    /// Whether the load is mostly on feeds, and not on queues.
    pub has_feeds: bool,
}

/// What a seed that passed did.
#[derive(Debug, PartialEq, Eq)]
pub struct Report {
    /// Covers the time and the order of every step, disk request, ACK and delivery.
    pub trace_hash: u64,
    /// What happened, and how often.
    pub tally: Tally,
}

/// A seed that broke a promise, or an invariant of the broker's.
#[derive(Debug)]
pub struct Failure {
    /// The run.
    pub scenario: Scenario,
    /// What went wrong.
    pub message: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "seed {}: {}\n  {}", self.scenario.seed, self.message, how_to_replay(self.scenario))
    }
}

/// What many seeds came to.
#[derive(Debug, Default)]
pub struct Summary {
    /// How many passed.
    pub passed: u64,
    /// The sum of their tallies.
    pub tally: Tally,
    /// The others, lowest seed first.
    pub failures: Vec<Failure>,
}

fn how_to_replay(Scenario { seed, members, has_feeds }: Scenario) -> String {
    let feeds = if has_feeds { " --feeds" } else { "" };
    format!("replay with: cargo run --example simulate -- --members {members}{feeds} --replay {seed}")
}

/// Runs one seed. With `narrate`, it prints its plan and all that happens.
///
/// # Errors
/// A check has failed, or the broker has panicked.
pub fn run_seed(scenario: Scenario, narrate: bool) -> Result<Report, Failure> {
    // A release build aborts at a panic, so the hook is the only place that is sure to name the seed.
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            usual(panic);
            RUNNING.get().into_iter().for_each(|scenario| eprintln!("{}", how_to_replay(scenario)));
        }));
    });
    RUNNING.set(Some(scenario));
    let outcome = std::panic::catch_unwind(|| {
        let plan = Plan::from_seed(scenario.seed, scenario.members);
        World::new(if scenario.has_feeds { plan.with_feeds() } else { plan.with_extras() }, narrate).play()
    });
    RUNNING.set(None);
    outcome.map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Failure { scenario, message: text.unwrap_or("a panic without a message").to_owned() }
    })
}

/// Runs each seed on one of `threads`. It stops early once twenty have failed.
pub fn run_seeds(seeds: Range<u64>, members: usize, has_feeds: bool, threads: usize) -> Summary {
    const UNPOISONED: &str = "a seed's panic is caught outside the lock";
    let (next, summary) = (AtomicU64::new(seeds.start), Mutex::new(Summary::default()));
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|seed| seeds.contains(seed)) {
            let outcome = run_seed(Scenario { seed, members, has_feeds }, false);
            let mut summary = summary.lock().expect(UNPOISONED);
            match outcome {
                Ok(report) => {
                    summary.passed += 1;
                    summary.tally.absorb(&report.tally);
                }
                Err(failure) => summary.failures.push(failure),
            }
            if summary.failures.len() >= FAILURES_MAX {
                return;
            }
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    let mut summary = summary.into_inner().expect(UNPOISONED);
    summary.failures.sort_by_key(|failure| failure.scenario.seed);
    summary
}
