//! Tickspool's open-loop load generator.
//!
//! A [`Workload`] says what to send, a [`Target`] carries it, and [`run`] drives the two from one busy-polling thread.
//! The [`Outcome`] holds the latencies and an account of every message. A [`Report`] renders it.
//!
//! ```
//! use std::time::Duration;
//! use tickspool_bench::{Control, Rate, Relay, Workload, run};
//!
//! let mut workload = Workload::default();
//! workload.rate = Rate::PerSecond(1000);
//! (workload.warmup, workload.duration) = (Duration::ZERO, Duration::from_millis(50));
//!
//! let mut target = Relay::start(&workload, None)?; // or `Clients::connect`, for a broker
//! let outcome = run(&workload, &mut target, &Control::default())?;
//! assert!(outcome.faults().is_empty());
//! println!("p99: {:?}", outcome.delivery.percentile(99.0));
//! # Ok::<(), tickspool_bench::Error>(())
//! ```
//!
//! This crate is a part of the `tickspool` program, and its API may change in any release.

mod broker;
mod certificates;
mod clients;
mod cluster;
mod control;
mod delivery;
mod error;
mod floor;
mod host;
mod latency;
mod payload;
mod properties;
mod report;
mod run;
mod timeline;
mod topology;
mod tracker;
pub mod units;
mod workload;
mod yielder;

pub use broker::{Durability, LocalBroker, ServeOptions, tie_to_this_thread};
pub use certificates::Certificates;
pub use clients::Clients;
pub use cluster::{ClusterStatus, Link, LocalCluster, Replicas};
pub use control::Control;
pub use delivery::DeliveryRates;
pub use error::Error;
pub use floor::{Relay, relay_floor, sequential_write_floor, synced_write_floor};
pub use host::{Cores, Host, cpu_time, on_core, scratch_folder};
pub use latency::Latency;
pub use properties::PropertyPlan;
pub use report::{Curve, Report, Setup, Sweep, percentile_plot, rate_plot};
pub use run::{Outcome, Target, run};
pub use timeline::{Interval, Timeline};
pub use topology::{Reader, Stream, Topology};
pub use tracker::{Counts, Sample, Tracker};
pub use workload::{Mode, Rate, Transport, Workload};
pub use yielder::Yielder;
