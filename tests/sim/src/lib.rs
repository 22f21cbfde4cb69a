//! A deterministic simulator for the whole broker.
//!
//! Real shards, journals and clients run on one thread, over a fake clock, disk, network and host. A seed decides the
//! workload, the faults and every delay, so it replays a run exactly. `docs/simulator.md` states the fault model.
//!
//! | Module | Job |
//! |---|---|
//! | `plan`, `faults` | what a seed sets up, and what it breaks |
//! | `world`, `story` | the event loop, and the phases of a run |
//! | `member`, `clients`, `backup`, `network`, `fabric` | the actors, and what joins them |
//! | `checks` | the promises. A broken one panics, as a broken invariant in the broker does |

mod backup;
mod checks;
mod clients;
mod env;
mod fabric;
mod faults;
mod heap;
mod member;
mod network;
mod plan;
mod runner;
mod story;
mod tally;
#[cfg(test)]
mod tests;
mod world;

pub use runner::{Failure, Report, Scenario, Summary, run_seed, run_seeds};
pub use tally::Tally;
