//! The workloads and brokers of the scenarios that compare transports.

use std::time::Duration;

use anyhow::Result;
use tempfile::TempDir;
use tickspool_bench::{Clients, Durability, LocalBroker, Outcome, Rate, Transport, Workload};

use crate::rig::Rig;

/// The load under which latency is measured.
pub(crate) fn paced(transport: Transport, duration: Duration) -> Workload {
    let mut workload = Workload::default();
    (workload.transport, workload.rate) = (transport, Rate::PerSecond(100_000));
    (workload.warmup, workload.duration) = (Duration::from_millis(300), duration);
    workload
}

/// A new broker for one workload.
pub(crate) struct Subject {
    pub(crate) broker: LocalBroker,
    _folder: TempDir,
}

impl Subject {
    /// In memory, and with `--poll`.
    pub(crate) fn polling(rig: &Rig, workload: &Workload) -> Result<Self> {
        Self::start(rig, workload, Durability::InMemory, true)
    }

    /// With `--poll` only if the command line asks for it.
    pub(crate) fn as_given(rig: &Rig, workload: &Workload, durability: Durability) -> Result<Self> {
        Self::start(rig, workload, durability, rig.options.arguments.iter().any(|argument| argument == "--poll"))
    }

    pub(crate) fn start(rig: &Rig, workload: &Workload, durability: Durability, polls: bool) -> Result<Self> {
        let (folder, mut options) = (rig.folder()?, rig.options.clone());
        options.durability = durability;
        options.arguments.retain(|argument| argument != "--poll");
        options.arguments.extend(polls.then(|| "--poll".into()));
        Ok(Self { broker: LocalBroker::start(&options, folder.path(), workload, &rig.control)?, _folder: folder })
    }

    pub(crate) fn run(&self, rig: &Rig, workload: &Workload) -> Result<Outcome> {
        rig.run(workload, &mut Clients::connect_local(&self.broker, workload, &rig.control)?)
    }
}
