//! The rivals' servers: finding them, and running one as a child that cannot outlive the comparison.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tickspool_bench::{Certificates, tie_to_this_thread};

const START_TIMEOUT: Duration = Duration::from_secs(20);
pub(crate) const REDIS: &str = "redis-server";
pub(crate) const NATS: &str = "nats-server";

/// What a program says that it is. This also shows that it can be run.
pub(crate) fn version(program: &Path) -> Result<String> {
    let output = Command::new(program).arg("--version").output()?;
    ensure!(output.status.success(), "`--version` ended with {}", output.status);
    // Redis goes on about its build.
    Ok(String::from_utf8_lossy(&output.stdout).split(" sha=").next().unwrap_or_default().trim().into())
}

/// A server on a free loopback port, with its files in a folder of its own and on the cores of the thread that starts
/// it.
pub(crate) struct RivalServer {
    child: Child,
    pub(crate) address: SocketAddr,
    log: PathBuf,
}

impl RivalServer {
    pub(crate) fn redis(folder: &Path, syncs: bool) -> Result<Self> {
        // Snapshots and rewrites would fork, and take from the server's one core.
        let mut arguments = vec!["--bind", "127.0.0.1", "--save", "", "--auto-aof-rewrite-percentage", "0"];
        arguments.extend(["--appendonly", if syncs { "yes" } else { "no" }, "--appendfsync", "always"]);
        Self::start(REDIS, &arguments, folder, "Ready to accept connections")
    }

    pub(crate) fn core_nats(folder: &Path, tls: Option<&Certificates>) -> Result<Self> {
        let settings = tls.map(|Certificates { certificate, key, .. }| {
            format!("tls {{\ncert_file: {certificate:?}\nkey_file: {key:?}\n}}\n")
        });
        Self::nats(folder, &settings.unwrap_or_default())
    }

    pub(crate) fn jetstream(folder: &Path, syncs: bool) -> Result<Self> {
        let interval = if syncs { "sync_interval: always\n" } else { "" };
        Self::nats(folder, &format!("jetstream {{\nstore_dir: \"store\"\n{interval}}}\n"))
    }

    fn nats(folder: &Path, settings: &str) -> Result<Self> {
        fs::write(folder.join("nats.conf"), format!("host: \"127.0.0.1\"\n{settings}"))?;
        Self::start(NATS, &["--config", "nats.conf"], folder, "Server is ready")
    }

    /// Waits for `ready` in the log before anyone connects: if another process took the port meanwhile, it never comes.
    fn start(program: &str, arguments: &[&str], folder: &Path, ready: &str) -> Result<Self> {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let log = folder.join("server.log");
        let output = File::create(&log)?;
        let mut command = Command::new(program);
        command.args(arguments).args(["--port", &address.port().to_string()]).current_dir(folder);
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        tie_to_this_thread(&mut command);
        let child = command.spawn().with_context(|| format!("cannot start {program}"))?;

        let (mut server, deadline) = (Self { child, address, log }, Instant::now() + START_TIMEOUT);
        while !server.log().contains(ready) {
            if server.child.try_wait()?.is_some() || Instant::now() > deadline {
                bail!("{program} did not start; {}", server.last_log_line());
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(server)
    }

    pub(crate) fn process_id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn last_log_line(&self) -> String {
        format!("its log ends with {:?}", self.log().lines().last().unwrap_or_default())
    }

    fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }
}

impl Drop for RivalServer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
