//! A broker of the benchmark's own: a child process that cannot outlive it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use rustix::process::{self, Pid, Signal};
use serde::Serialize;
use serde_json::json;
use tempfile::TempDir;
use tickspool_client::Config;
use tickspool_transport::Address;

use crate::error::cannot;
use crate::{Certificates, Control, Cores, Error, Mode, Rate, Transport, Workload, host};

const CHECK_INTERVAL: Duration = Duration::from_millis(10);
const STOP_TIMEOUT: Duration = Duration::from_secs(30);
/// A dying process closes its sockets a moment before it has a status.
const DEATH_TIMEOUT: Duration = Duration::from_millis(200);
const LOG_TAIL_BYTES: u64 = 4096;
const SOCKET_NAME: &str = "ipc";

/// What an ACK and a delivery wait for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Durability {
    /// A synced write on a majority of replicas
    Quorum,
    /// The leader's synced write
    Disk,
    /// The leader's append; the write follows within a millisecond
    Memory,
    /// Nothing: messages never reach the journal
    InMemory,
}

impl Durability {
    /// The name that the command line uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Quorum => "quorum",
            Self::Disk => "disk",
            Self::Memory => "memory",
            Self::InMemory => "in-memory",
        }
    }

    /// Whether a synced write is part of each message's latency.
    pub fn waits_for_disk(self) -> bool {
        matches!(self, Self::Quorum | Self::Disk)
    }
}

/// How to start a [`LocalBroker`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ServeOptions {
    /// The `tickspool` binary.
    pub program: PathBuf,
    /// The cores of its shards.
    pub cores: Cores,
    /// The level of its one domain.
    pub durability: Durability,
    /// Whether that domain keeps the newest message of each of the workload's keys.
    pub keeps_last_values: bool,
    /// Its disk budget. By default, enough to hold the whole run.
    pub journal_bytes: Option<u64>,
    /// More arguments for `serve`.
    pub arguments: Vec<OsString>,
}

impl ServeOptions {
    /// The options for a broker at `quorum`.
    pub fn new(program: impl Into<PathBuf>, cores: Cores) -> Self {
        Self {
            program: program.into(),
            cores,
            durability: Durability::Quorum,
            keeps_last_values: false,
            journal_bytes: None,
            arguments: vec![],
        }
    }
}

/// A `tickspool serve` on a free loopback port. It is killed when this is dropped, or when the thread that started it
/// ends, however that happens.
#[derive(Debug)]
pub struct LocalBroker {
    child: Child,
    address: SocketAddr,
    /// The socket for shared memory has a folder of its own, since the data's path may be too long for a socket.
    socket_folder: Option<TempDir>,
    /// With these, its only listener for clients is the one for TLS.
    certificates: Option<Certificates>,
    log: PathBuf,
}

impl LocalBroker {
    /// The name of its one domain.
    pub const DOMAIN: &str = "bench";

    /// Starts a broker for `workload` with its data, domain file and log in `folder`, and waits until it listens.
    pub fn start(options: &ServeOptions, folder: &Path, workload: &Workload, control: &Control) -> Result<Self, Error> {
        let (domains, log) = (folder.join("domains"), folder.join("broker.log"));
        let definition = domain_file(workload, options);
        let log_file = fs::create_dir_all(&domains)
            .and_then(|()| fs::write(domains.join(format!("{}.json", Self::DOMAIN)), definition))
            .and_then(|()| File::create(&log))
            .map_err(cannot(format!("write the broker's files in {folder:?}")))?;
        let journal_bytes = options.journal_bytes.unwrap_or_else(|| journal_bytes(workload, options));

        let mut command = Command::new(&options.program);
        command.args(["serve", "--cores", &options.cores.to_string()]);
        let certificates = (workload.transport == Transport::Tls).then(|| Certificates::create(folder)).transpose()?;
        if let Some(Certificates { certificate, key, .. }) = &certificates {
            command.args(["--listen", "off", "--tls-listen", "127.0.0.1:0"]);
            command.arg("--tls-cert").arg(certificate).arg("--tls-key").arg(key);
        } else {
            command.args(["--listen", "127.0.0.1:0"]);
        }
        command.args(["--admin-listen", "127.0.0.1:0", "--shutdown-timeout", "0s"]);
        command.arg("--data-dir").arg(folder.join("data")).arg("--domains").arg(domains);
        command.args(["--journal-bytes", &journal_bytes.to_string()]).args(&options.arguments);
        let socket_folder = (workload.transport == Transport::Ipc).then(|| TempDir::with_prefix("tickspool-bench-"));
        let socket_folder = socket_folder.transpose().map_err(cannot("make a folder for the broker's socket"))?;
        if let Some(folder) = &socket_folder {
            command.arg("--listen-ipc").arg(folder.path().join(SOCKET_NAME));
        }
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log_file);
        tie_to_this_thread(&mut command);
        host::raise_descriptor_limit();
        let child = command.spawn().map_err(cannot(format!("start {:?}", options.program)))?;

        let mut broker = Self { child, address: ([127, 0, 0, 1], 0).into(), socket_folder, certificates, log };
        broker.address = broker.await_address(control)?;
        Ok(broker)
    }

    /// Where it listens for TCP, or for TLS if it was started for that.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where it serves `/metrics`, as its log says.
    pub fn http_address(&self) -> Result<SocketAddr, Error> {
        let log = fs::read_to_string(&self.log).map_err(cannot(format!("read {:?}", self.log)))?;
        let address = log.split_once("http://").and_then(|(_, rest)| rest.split('/').next()?.parse().ok());
        address.ok_or_else(|| self.failure("did not say where it serves HTTP".into()))
    }

    /// The authority that has signed its certificate, if it was started for TLS.
    pub fn authority(&self) -> Option<&Path> {
        self.certificates.as_ref().map(|certificates| &*certificates.authority)
    }

    /// The settings of a client that uses the transport of the workload that it was started for.
    pub fn client_config(&self) -> Config {
        match (&self.socket_folder, self.authority()) {
            (Some(folder), _) => Config::new(Address::Ipc(folder.path().join(SOCKET_NAME))),
            (None, Some(authority)) => Config::new(Address::Tls(self.address.to_string())).tls_ca(authority),
            (None, None) => Config::new(self.address),
        }
    }

    /// Its process id.
    pub fn process_id(&self) -> u32 {
        self.child.id()
    }

    /// The CPU time that all its threads have used so far.
    pub fn cpu_time(&self) -> Option<Duration> {
        host::cpu_time(self.process_id())
    }

    /// Replaces a client's error with the broker's own, if the broker has died.
    pub fn explain(&mut self, error: Error) -> Error {
        match error {
            Error::Client(_) => self.await_exit(DEATH_TIMEOUT).map_or(error, |status| self.ended(status)),
            _ => error,
        }
    }

    /// Stops it as an operator would, and fails unless it ends cleanly.
    pub fn stop(mut self) -> Result<(), Error> {
        // Once a child has been waited for, its id may be another process's.
        if self.await_exit(Duration::ZERO).is_none() {
            process::kill_process(Pid::from_child(&self.child), Signal::TERM).map_err(cannot("stop the broker"))?;
        }
        match self.await_exit(STOP_TIMEOUT) {
            Some(status) if status.success() => Ok(()),
            Some(status) => Err(self.ended(status)),
            None => Err(self.failure("did not stop when asked".into())),
        }
    }

    fn await_address(&mut self, control: &Control) -> Result<SocketAddr, Error> {
        let mut output = BufReader::new(self.child.stdout.take().expect("standard output is piped"));
        let (sender, first_line) = mpsc::channel();
        std::thread::spawn(move || {
            let mut line = String::new();
            let _ = output.by_ref().take(1024).read_line(&mut line);
            let _ = sender.send(line);
            // The broker must never find its output closed or full.
            io::copy(&mut output, &mut io::sink())
        });
        // There is no deadline, because `--preallocate` takes as long as the disk needs.
        let line = loop {
            match first_line.recv_timeout(CHECK_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => control.check()?,
                line => break line.unwrap_or_default(),
            }
        };
        let address = line
            .trim_end()
            .strip_prefix("listening on ")
            .and_then(|address| address.trim_start_matches("tls://").parse().ok());
        address.ok_or_else(|| self.failure("did not start".into()))
    }

    fn await_exit(&mut self, timeout: Duration) -> Option<ExitStatus> {
        let deadline = Instant::now() + timeout;
        loop {
            match self.child.try_wait() {
                Ok(None) if Instant::now() < deadline => std::thread::sleep(CHECK_INTERVAL),
                status => return status.ok().flatten(),
            }
        }
    }

    fn ended(&self, status: ExitStatus) -> Error {
        self.failure(format!("ended with {status}"))
    }

    pub(crate) fn failure(&self, what: String) -> Error {
        let mut tail = Vec::new();
        let _ = File::open(&self.log).and_then(|mut log| {
            log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(LOG_TAIL_BYTES)))?;
            log.read_to_end(&mut tail)
        });
        let tail = String::from_utf8_lossy(&tail);
        // A refused argument and a panic are each followed by lines of advice.
        let is_advice =
            |line: &&str| ["Usage:", "For more", "tip:", "note:"].iter().any(|start| line.starts_with(start));
        let last = tail.lines().map(str::trim).rfind(|line| !line.is_empty() && !is_advice(line));
        Error::Broker { what, last_log_line: last.unwrap_or("none").into() }
    }
}

impl Drop for LocalBroker {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Has the kernel kill the command's process when the thread that starts it ends, however that happens.
pub fn tie_to_this_thread(command: &mut Command) {
    let parent = process::getpid();
    let tie = move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // The parent may have died before that took effect.
        if process::getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(tie) };
    // In a group of its own it does not get the terminal's Ctrl-C, which would look like a crash.
    command.process_group(0);
}

fn domain_file(workload: &Workload, options: &ServeOptions) -> String {
    let durability = options.durability;
    let mode = if workload.mode == Mode::Fanout { json!({ "appIDs": workload.apps }) } else { json!({}) };
    let storage = if durability == Durability::InMemory { "inMemory" } else { "fileBacked" };
    let consistency = if durability == Durability::Quorum { "strong" } else { "eventual" };
    let limits = json!({ "messages": 1u64 << 32, "bytes": 1u64 << 40 });
    let mut parameters = json!({
        "mode": { workload.mode.name(): mode },
        "storage": { "config": { storage: {} }, "domainLimits": limits, "queueLimits": limits },
        "consistency": { consistency: {} },
        "messageTtl": 86_400,
    });
    if durability == Durability::Memory {
        parameters["durability"] = "memory".into();
    }
    if let Some((name, _)) = workload.properties.keys() {
        parameters["key"] = name.into();
        parameters["lastValue"] = options.keeps_last_values.into();
    }
    json!({ "definition": { "location": "local", "parameters": parameters } }).to_string()
}

/// A budget that holds the whole run even if nothing is reclaimed. The broker takes it only as needed.
fn journal_bytes(workload: &Workload, options: &ServeOptions) -> u64 {
    // Above what one shard reaches, and what a disk syncs.
    const MESSAGES_PER_SECOND: f64 = 10e6;
    const BYTES_PER_SECOND: f64 = 4e9;
    const FRAMES_PER_SECOND: f64 = 50e3;
    const RECORD_OVERHEAD_BYTES: f64 = 64.0;
    const FRAME_PADDING_BYTES: f64 = 4096.0;
    const PARTITION_BYTES_MIN: f64 = (256 << 20) as f64;
    const PARTITION_BYTES_MAX: f64 = (1u64 << 40) as f64;

    let rate = match workload.rate {
        _ if options.durability == Durability::InMemory => 0.0,
        Rate::PerSecond(rate) => rate as f64,
        Rate::Max => MESSAGES_PER_SECOND,
    };
    let message_bytes = (workload.size + workload.properties.encoded_bytes()) as f64;
    // At a low rate, each message and each confirm has a frame to itself.
    let per_second = (rate * (message_bytes + RECORD_OVERHEAD_BYTES)).min(BYTES_PER_SECOND)
        + (2.0 * rate).min(FRAMES_PER_SECOND) * FRAME_PADDING_BYTES;
    let run = per_second * (workload.warmup + workload.duration).as_secs_f64();
    // The journal keeps a reserve, and its segments, a sixteenth of it each, must hold a message.
    let partition = (run * 2.0).max(message_bytes * 64.0).clamp(PARTITION_BYTES_MIN, PARTITION_BYTES_MAX);
    // One partition may get all the load.
    (partition as u64).next_multiple_of(1 << 20) * options.cores.as_slice().len() as u64
}
