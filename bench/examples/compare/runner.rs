//! One run of one case: a new server in a new folder on one core, and the generator on another.

use std::fs::File;
use std::io;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tickspool_bench::{
    Clients, Control, Cores, DeliveryRates, Durability, LocalBroker, Outcome, Relay, Workload, on_core, scratch_folder,
    sequential_write_floor, synced_write_floor,
};
use tickspool_client::{PollClient, QueueOptions};

use crate::drivers::{CoreNats, Driven, Driver, JetStream, Redis};
use crate::plan::{Case, Generator, STEADY_RATE};
use crate::results::Round;
use crate::rig::Rig;
use crate::rival::RivalServer;
use crate::system::{Placement, System};
use crate::usage::{others_seconds, wait_until_quiet};

pub(crate) struct Runner {
    pub(crate) rig: Rig,
    pub(crate) journal_bytes: u64,
}

/// A row of `tickspool queue list --json`.
#[derive(Deserialize)]
struct ListedQueue {
    name: String,
    partition: u16,
    stored: Stored,
}

#[derive(Deserialize)]
struct Stored {
    messages: u64,
}

impl Runner {
    /// Fails unless every message is ACKed, delivered once and in order, and confirmed.
    pub(crate) fn measure(&self, case: &Case) -> Result<Round> {
        match case.generator {
            Generator::AsGiven => self.measure_here(case),
            Generator::Spinning => self.spinning(self.server_core(), self.rig.generator_core).measure_here(case),
            Generator::SpinningWithCoresSwapped => {
                self.spinning(self.rig.generator_core, self.server_core()).measure_here(case)
            }
        }
    }

    /// A runner on these cores whose generator never yields.
    fn spinning(&self, server_core: usize, generator_core: usize) -> Self {
        let (mut control, mut options) = (Control::default(), self.rig.options.clone());
        (control.stop, control.never_yields) = (self.rig.control.stop.clone(), true);
        options.cores = server_core.into();
        Self { rig: Rig { control, options, generator_core, dir: self.rig.dir.clone() }, ..*self }
    }

    fn measure_here(&self, case: &Case) -> Result<Round> {
        let folder = scratch_folder(self.rig.dir.as_deref())?;
        // What the last run left unwritten must not be charged to this one.
        rustix::fs::syncfs(File::open(folder.path())?)?;
        let measure = || self.measure_in(folder.path(), case.system, &case.workload);
        let (began, others_before) = (Instant::now(), others_seconds()?);
        let round = match case.system {
            System::TwoShards(..) => measure(),
            // Every thread of a server inherits this core.
            _ => on_core(self.server_core(), || Ok(measure()))?,
        };
        let others_cores = (others_seconds()? - others_before).max(0.0) / began.elapsed().as_secs_f64();
        Ok(Round { others_cores, ..round.with_context(|| format!("cannot measure {}", case.label))? })
    }

    fn measure_in(&self, folder: &Path, system: System, workload: &Workload) -> Result<Round> {
        let outcome = match system {
            System::Tickspool { level, polls } => {
                let broker = self.start_broker(folder, self.server_core().into(), level, polls, workload)?;
                let outcome =
                    self.drive_clients(Clients::connect_local(&broker, workload, &self.rig.control)?, workload)?;
                self.check_empty(&broker).map(|()| outcome)?
            }
            System::TwoShards(level, placement) => self.drive_two_shards(folder, level, placement, workload)?,
            System::AtMostOnce => {
                let broker =
                    self.start_broker(folder, self.server_core().into(), Durability::Quorum, false, workload)?;
                let rate =
                    || Ok(DeliveryRates::at_most_once(&broker.client_config(), folder, workload, &self.rig.control)?);
                return self.rig.generate(rate).map(Round::of_rate);
            }
            System::Redis | System::SyncedRedis | System::SyncedRedisInTransactions => {
                let server = RivalServer::redis(folder, system != System::Redis)?;
                let driver = Redis::connect(server.address, system == System::SyncedRedisInTransactions);
                self.drive_rival(&server, driver, workload)?
            }
            System::JetStream | System::SyncedJetStream => {
                let server = RivalServer::jetstream(folder, system == System::SyncedJetStream)?;
                self.drive_rival(&server, JetStream::connect(server.address), workload)?
            }
            System::CoreNats => {
                let server = RivalServer::core_nats(folder, None)?;
                self.drive_rival(&server, CoreNats::connect(server.address, None, workload), workload)?
            }
            System::StandIn(protocol) => {
                std::thread::scope(|scope| self.rig.run(workload, &mut Driven::stand_in(protocol, scope, workload)?))?
            }
            System::Relay => self.rig.run(workload, &mut Relay::start(workload, None)?)?,
            System::SyncedWrite => {
                return Ok(Round::of_serial_writes(synced_write_floor(folder, workload.duration, &self.rig.control)?));
            }
            System::SequentialWrite => {
                let bytes_per_second = sequential_write_floor(folder, workload.duration, &self.rig.control)?;
                return Ok(Round::of_rate(bytes_per_second / workload.size as f64));
            }
        };
        Ok(outcome.into())
    }

    pub(crate) fn server_core(&self) -> usize {
        self.rig.options.cores.first()
    }

    fn drive_rival(
        &self,
        server: &RivalServer,
        driver: io::Result<impl Driver + 'static>,
        workload: &Workload,
    ) -> Result<Outcome> {
        let drive = || -> Result<Outcome> {
            let mut target = Driven { driver: Box::new(driver?), process: Some(server.process_id()) };
            let outcome = self.rig.run(workload, &mut target)?;
            target.driver.finish().context("not every confirm was taken").map(|()| outcome)
        };
        drive().with_context(|| server.last_log_line())
    }

    fn start_broker(
        &self,
        folder: &Path,
        cores: Cores,
        level: Durability,
        polls: bool,
        workload: &Workload,
    ) -> Result<LocalBroker> {
        let mut options = self.rig.options.clone();
        options.cores = cores;
        (options.durability, options.journal_bytes) = (level, level.waits_for_disk().then_some(self.journal_bytes));
        options.arguments.extend(polls.then(|| "--poll".into()));
        let broker = LocalBroker::start(&options, folder, workload, &self.rig.control)?;
        wait_until_quiet(broker.process_id(), &self.rig.control).map(|()| broker)
    }

    fn drive_clients(&self, mut clients: Clients, workload: &Workload) -> Result<Outcome> {
        let outcome = self.rig.run(workload, &mut clients)?;
        Ok(clients.close().map(|()| outcome)?)
    }

    /// A connection moves to the shard of the first queue that it opens, so each first opens an idle one.
    fn drive_two_shards(
        &self,
        folder: &Path,
        level: Durability,
        placement: Placement,
        workload: &Workload,
    ) -> Result<Outcome> {
        ensure!(self.server_core() < self.rig.generator_core, "two shards need a --core below the --generator-core");
        let cores = format!("{},{}", self.server_core(), self.rig.generator_core).parse()?;
        let broker = self.start_broker(folder, cores, level, false, workload)?;
        let open = |client: &mut PollClient, name: &str| {
            client.open(format!("bmq://{}/{name}", LocalBroker::DOMAIN), QueueOptions::writer()).map(drop)
        };

        // New queues are dealt to the two shards in turn. The list shows whether they still are.
        let mut opener = PollClient::connect(broker.address())?;
        ["home", "away"].into_iter().try_for_each(|name| open(&mut opener, name))?;
        let is_away = [placement != Placement::Together, placement == Placement::BothAway];
        let clients = Clients::connect_prepared(&broker, workload, &self.rig.control, |index, client| {
            open(client, if is_away[index] { "away" } else { "home" })
        })?;
        open(&mut opener, "away-too")?;
        let mut load = workload.clone();
        (load.rate, load.in_flight_max) = (STEADY_RATE, None);
        let connect = || Clients::connect_local(&broker, &load, &self.rig.control);
        let neighbours = (placement == Placement::ProducerAwayBesideLoad).then(connect).transpose()?;
        for ListedQueue { name, partition, .. } in self.list_queues(&broker)? {
            ensure!(partition == u16::from(name.starts_with("away")), "the queue {name:?} is on partition {partition}");
        }
        opener.close()?;

        let outcome = std::thread::scope(|scope| {
            let loaded = neighbours.map(|neighbours| scope.spawn(|| self.drive_clients(neighbours, &load)));
            let outcome = self.drive_clients(clients, workload);
            loaded.map(|thread| thread.join().expect("the load does not panic")).transpose().and(outcome)
        })?;
        self.check_empty(&broker).map(|()| outcome)
    }

    fn check_empty(&self, broker: &LocalBroker) -> Result<()> {
        let left: u64 = self.list_queues(broker)?.iter().map(|queue| queue.stored.messages).sum();
        ensure!(left == 0, "the broker still holds {left} messages that were confirmed");
        Ok(())
    }

    fn list_queues(&self, broker: &LocalBroker) -> Result<Vec<ListedQueue>> {
        let arguments = ["queue", "list", "--json", "--broker", &broker.address().to_string()];
        let output = Command::new(&self.rig.options.program).args(arguments).output()?;
        ensure!(output.status.success(), "cannot list the queues: {}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(serde_json::from_slice(&output.stdout)?)
    }
}
