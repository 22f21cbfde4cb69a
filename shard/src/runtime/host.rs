//! The host thread: it starts and stops the shards, and does for them whatever may block.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::net::sockopt;
use rustix::time::ClockId;
use tickspool_core::{Notice, PartitionId, PeerRequest, Severity, ShardId, StoreLimits};
use tickspool_journal::{OpenMode, Options};

use super::directory::DataDirectory;
use super::doorbell::Doorbell;
use super::error::{BrokerError, Describe};
use super::executor::{Doorbells, ShardThread};
use super::sockets::Sockets;
use super::{BrokerConfig, domains, letters, machine};
use crate::config::ShardConfig;
use crate::message::{FromHost, ToHost};
use crate::partition::PartitionPlan;
use crate::shard::{HostLink, connect_shards};

const RING_SLOTS: usize = 1024;
/// The kernel lowers this to `net.core.somaxconn`.
const LISTEN_BACKLOG: i32 = 65_535;
/// How soon to try again when a ring is full or `accept` has failed.
const RETRY_NANOS: u64 = 10_000_000;
/// A checkpoint holds the GUID history, and two must fit the journal's reserve.
const HISTORY_SHARE_OF_BUDGET: u64 = 64;

/// A broker whose shards have recovered and are ready for clients.
pub struct Broker {
    config: BrokerConfig,
    listener: TcpListener,
    directory: DataDirectory,
    sockets: Sockets,
    shards: Vec<ShardHandle>,
    stopper: Stopper,
    next_shard: usize,
    has_accept_failed: bool,
    failure: Option<BrokerError>,
}

struct ShardHandle {
    link: HostLink<TcpStream>,
    /// `None` once it has been joined.
    thread: Option<JoinHandle<io::Result<()>>>,
    has_ended: Arc<AtomicBool>,
    is_ready: bool,
}

/// Stops a broker from another thread.
#[derive(Clone)]
pub struct Stopper {
    is_wanted: Arc<AtomicBool>,
    doorbells: Arc<Doorbells>,
}

impl Stopper {
    /// Has [`Broker::run`] close the journals and return.
    pub fn stop(&self) {
        self.is_wanted.store(true, Ordering::Relaxed);
        self.doorbells.host.ring();
    }
}

impl Broker {
    /// Checks the machine, opens the data directory and waits for every partition to recover.
    ///
    /// # Errors
    /// The machine, the settings or the data directory do not allow a start.
    pub fn start(config: BrokerConfig) -> Result<Self, BrokerError> {
        machine::check(&config.cores)?;
        machine::raise_open_files_limit();
        if let Some(path) = &config.domains {
            path.read_dir().map_err(|cause| BrokerError::Domains { path: path.clone(), cause })?;
        }
        let listener = listen(config.listen).map_err(|cause| BrokerError::Listen { address: config.listen, cause })?;
        let shard_count = config.cores.len() as u16;
        let partitions = config.partitions.unwrap_or(shard_count);
        let directory = DataDirectory::open_or_make(&config.data_dir, partitions, config.journal_bytes)?;
        if config.partitions.is_some_and(|wanted| u32::from(wanted) != directory.member.partition_count) {
            return Err(BrokerError::PartitionCount { made: directory.member.partition_count });
        }
        machine::avoid_cores(&config.cores)?;

        let (sockets, doorbells) = signals(shard_count).doing("cannot set up epoll")?;
        let stopper = Stopper { is_wanted: Arc::default(), doorbells: Arc::new(doorbells) };
        let shards = Vec::new();
        let mut broker = Self {
            config,
            listener,
            directory,
            sockets,
            shards,
            stopper,
            next_shard: 0,
            has_accept_failed: false,
            failure: None,
        };
        let started = broker.spawn_shards().and_then(|()| {
            broker.serve_until(false, |broker| broker.failure.is_some() || broker.shards.iter().all(|it| it.is_ready))
        });
        let started =
            started.and_then(|()| broker.failure.take().map_or_else(|| broker.directory.mark_formatted(), Err));
        match started {
            Ok(()) => Ok(broker),
            Err(error) => broker.stop_shards().and(Err(error)),
        }
    }

    /// Where it listens.
    ///
    /// # Errors
    /// The system will not say.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// A handle that ends [`run`](Self::run).
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Serves clients until it is stopped.
    ///
    /// # Errors
    /// A disk has failed or stored data is damaged. The other partitions are closed in good order first.
    pub fn run(mut self) -> Result<(), BrokerError> {
        let (shards, partitions) = (self.shards.len(), self.directory.member.partition_count as usize);
        tracing::info!(
            "serving {partitions} partitions from {:?} on CPUs {:?}",
            self.directory.path(),
            self.config.cores
        );
        if partitions < shards {
            tracing::warn!(
                "the data directory was made with {partitions} partitions, so only that many shards hold queues"
            );
        }
        self.sockets.wake_on(&self.listener).doing("cannot watch the listener")?;
        let is_over = |broker: &Self| broker.failure.is_some() || broker.stopper.is_wanted.load(Ordering::Relaxed);
        let served = self.serve_until(true, is_over);
        let stopped = self.stop_shards();
        self.failure.take().map_or(served.and(stopped), Err)
    }

    fn spawn_shards(&mut self) -> Result<(), BrokerError> {
        let shard_count = self.config.cores.len() as u16;
        for (index, (links, link)) in connect_shards(shard_count, RING_SLOTS).into_iter().enumerate() {
            let config = ShardConfig {
                shard: ShardId(index as u16),
                shard_count,
                partition_count: self.directory.member.partition_count as u16,
                heartbeat_interval: self.config.heartbeat_interval,
                queue_keepalive: self.config.queue_keepalive,
                seed: machine::random()? as u64,
            };
            let owned = self.directory.partitions().filter(|&partition| config.owner_of(partition) == config.shard);
            let partitions = owned.map(|id| Ok((self.plan(id)?, self.directory.partition_path(id))));
            let (doorbells, has_ended) = (Arc::clone(&self.stopper.doorbells), Arc::<AtomicBool>::default());
            let shard = ShardThread {
                core: self.config.cores[index],
                config,
                partitions: partitions.collect::<Result<_, BrokerError>>()?,
                links,
                doorbells: Arc::clone(&doorbells),
                spins: self.config.poll,
            };
            let ended = Arc::clone(&has_ended);
            let thread = std::thread::Builder::new().name(format!("blocking-{index}")).spawn(move || {
                // A broken invariant must end the process in every build, not leave the other shards serving.
                let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| shard.run()));
                let outcome = outcome.unwrap_or_else(|_| std::process::abort());
                ended.store(true, Ordering::Release);
                doorbells.host.ring();
                outcome
            });
            let thread = Some(thread.doing("cannot start a thread")?);
            self.shards.push(ShardHandle { link, thread, has_ended, is_ready: false });
        }
        Ok(())
    }

    fn plan(&self, id: PartitionId) -> Result<PartitionPlan, BrokerError> {
        let member = &self.directory.member;
        let budget_bytes = self.config.journal_bytes / u64::from(member.partition_count);
        let mut journal = Options::new(member, id.0.into(), budget_bytes, machine::random()? as u64);
        journal.preallocate = self.config.preallocate;
        journal.write_interval_min = self.config.write_interval_min.as_nanos() as u64;
        let history_bytes_max = self.config.deduplication_bytes.min(budget_bytes / HISTORY_SHARE_OF_BUDGET);
        Ok(PartitionPlan {
            id,
            journal,
            mode: if member.formatted { OpenMode::Existing } else { OpenMode::New },
            limits: StoreLimits { cache_bytes_max: self.config.cache_bytes, history_bytes_max },
        })
    }

    fn stop_shards(&mut self) -> Result<(), BrokerError> {
        self.shards.iter_mut().for_each(|shard| shard.link.send(FromHost::Stop));
        self.serve_until(false, |broker| broker.shards.iter().all(|shard| shard.thread.is_none()))
    }

    fn serve_until(&mut self, accepts: bool, is_done: impl Fn(&Self) -> bool) -> Result<(), BrokerError> {
        let doorbells = Arc::clone(&self.stopper.doorbells);
        loop {
            if accepts {
                self.accept();
            }
            (0..self.shards.len()).for_each(|index| self.hear_from(index));
            for (shard, doorbell) in self.shards.iter_mut().zip(&doorbells.shards) {
                if shard.link.flush() {
                    doorbell.ring();
                }
            }
            if is_done(self) {
                return Ok(());
            }
            if self.has_accept_failed || self.shards.iter().any(|shard| shard.link.overflow_len() > 0) {
                let now = machine::nanos(ClockId::Monotonic);
                self.sockets.wake_by(now + RETRY_NANOS, now).doing("cannot set a timer")?;
            }
            let has_news = |shard: &ShardHandle| shard.link.inbound_len() > 0 || shard.awaits_join();
            if doorbells.host.may_sleep(|| is_done(self) || self.shards.iter().any(has_news)) {
                self.sockets.changes(true).doing("cannot wait for events")?.for_each(drop);
            }
            doorbells.host.woke();
        }
    }

    fn accept(&mut self) {
        loop {
            match self.listener.accept() {
                Ok((socket, address)) => {
                    self.has_accept_failed = false;
                    // It fails only for a client that has gone already.
                    if prepare(&socket).is_ok() {
                        self.next_shard = (self.next_shard + 1) % self.shards.len();
                        self.shards[self.next_shard].link.send(FromHost::Accept(socket, address.to_string()));
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return self.has_accept_failed = false,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if !std::mem::replace(&mut self.has_accept_failed, true) {
                        tracing::error!("ACCEPT_FAILED: new clients have to wait: {error}; check `ulimit -n`");
                    }
                    return;
                }
            }
        }
    }

    fn hear_from(&mut self, index: usize) {
        // Looked at first, so that nothing which the shard said before it ended is left unread.
        let has_ended = self.shards[index].awaits_join();
        for _ in 0..self.shards[index].link.inbound_len() {
            let Some(message) = self.shards[index].link.receive() else { break };
            let (partition, answer) = match message {
                ToHost::ReadDomain(name) => {
                    let found = Box::new(domains::find(self.config.domains.as_deref(), &name));
                    (PartitionId::CATALOG, PeerRequest::DomainRead { name, found })
                }
                ToHost::SaveLetter(letter) => {
                    let saved = letters::save(self.directory.path(), &letter).map_err(|error| error.to_string());
                    (letter.source.partition, letter.answer(saved))
                }
                news => {
                    self.take_news(index, news);
                    continue;
                }
            };
            self.shards[index].link.send(FromHost::Answer(partition, answer));
        }
        if let Some(Ok(Err(error))) = self.shards[index].thread.take_if(|_| has_ended).map(JoinHandle::join) {
            self.failure.get_or_insert(BrokerError::Shard { core: self.config.cores[index], cause: error.to_string() });
        }
    }

    fn take_news(&mut self, index: usize, news: ToHost) {
        match news {
            ToHost::Ready => self.shards[index].is_ready = true,
            ToHost::Failed(partition, cause) => {
                let directory = self.directory.partition_path(partition);
                self.failure.get_or_insert(BrokerError::Partition { directory, cause });
            }
            ToHost::Notice(Notice { severity: Severity::Info, code, text }) => tracing::info!("{code}: {text}"),
            ToHost::Notice(Notice { severity: Severity::Warning, code, text }) => tracing::warn!("{code}: {text}"),
            ToHost::Notice(Notice { severity: Severity::Alarm, code, text }) => tracing::error!("{code}: {text}"),
            _ => {}
        }
    }
}

impl ShardHandle {
    fn awaits_join(&self) -> bool {
        self.thread.is_some() && self.has_ended.load(Ordering::Acquire)
    }
}

fn signals(shard_count: u16) -> io::Result<(Sockets, Doorbells)> {
    let shards = (0..shard_count).map(|_| Doorbell::new()).collect::<io::Result<_>>()?;
    let (sockets, host) = (Sockets::new()?, Doorbell::new()?);
    sockets.wake_on(&host)?;
    Ok((sockets, Doorbells { shards, host }))
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address)?;
    rustix::net::listen(&listener, LISTEN_BACKLOG)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

fn prepare(socket: &TcpStream) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    socket.set_nodelay(true)?;
    // The Java SDK cannot take heartbeats, so this is all that notices when its machine is gone.
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(15))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(5))?;
    Ok(sockopt::set_tcp_keepcnt(socket, 3)?)
}
